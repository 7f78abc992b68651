"""The kernels of the static backend for a GPU. `torch_kernels` documents their arguments."""

# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_DOT_SIZE = 16  # The minimum of each dimension in `tl.dot`.
KEY_BLOCK_BYTES, MAX_KEY_BLOCK = 16 << 10, 64  # Keeps the pipelined keys and values within 99 KiB of shared memory.
# A small batch is split along the sequence until it has this many programs, about 4 for each multiprocessor.
TARGET_PROGRAM_COUNT, MAX_SPLITS = 512, 32
NO_WINDOW = 1 << 30
ELEMENTWISE_BLOCK = 1024


@triton.jit
def _store_kv_kernel(
    keys,
    values,
    slots,
    key,
    value,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, index = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    mask = index < HEAD_COUNT * KEY_DIM
    source = key + token * key_token_stride + index // KEY_DIM * key_head_stride + index % KEY_DIM
    tl.store(keys + slot * (HEAD_COUNT * KEY_DIM) + index, tl.load(source, mask), mask)
    mask = index < HEAD_COUNT * VALUE_DIM
    source = value + token * value_token_stride + index // VALUE_DIM * value_head_stride + index % VALUE_DIM
    tl.store(values + slot * (HEAD_COUNT * VALUE_DIM) + index, tl.load(source, mask), mask)


def store_kv(keys: Tensor, values: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    key, value = _make_rows_contiguous(key), _make_rows_contiguous(value)
    token_count, head_count, key_dim = key.shape
    grid = token_count, triton.cdiv(head_count * max(key_dim, value.shape[2]), ELEMENTWISE_BLOCK)
    strides = *key.stride()[:2], *value.stride()[:2]
    _store_kv_kernel[grid](
        keys, values, slots, key, value, *strides, key_dim, value.shape[2], head_count, ELEMENTWISE_BLOCK
    )


@triton.jit(do_not_specialize=["window"])
def _attention_kernel(
    query,
    keys,
    values,
    tiles,
    slot_table,
    output,
    log_sums,
    token_stride,
    head_stride,
    log2_scale,
    window,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM_BLOCK: tl.constexpr,
    VALUE_DIM_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    IS_SPLIT: tl.constexpr,
):
    """FlashAttention for one KV head, one tile and one split of its context. A query row is a (token, head) pair."""
    kv_head, tile, split, split_count = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    token_count = tl.load(tiles + 4 * tile + 1).to(tl.int32)
    if token_count > 0:
        first_position = tl.load(tiles + 4 * tile + 2).to(tl.int32)
        context_slots = slot_table + tl.load(tiles + 4 * tile + 3)
        rows, key_dims, value_dims = (
            tl.arange(0, QUERY_BLOCK),
            tl.arange(0, KEY_DIM_BLOCK),
            tl.arange(0, VALUE_DIM_BLOCK),
        )
        is_row, is_key_dim, is_value_dim = rows < token_count * GROUP_SIZE, key_dims < KEY_DIM, value_dims < VALUE_DIM
        tokens, heads = tl.load(tiles + 4 * tile) + rows // GROUP_SIZE, kv_head * GROUP_SIZE + rows % GROUP_SIZE
        positions = first_position + rows // GROUP_SIZE
        query_offsets = (tokens * token_stride + heads * head_stride)[:, None] + key_dims[None, :]
        queries = tl.load(query + query_offsets, is_row[:, None] & is_key_dim[None, :], 0.0)

        start, end = tl.maximum(first_position + 1 - window, 0), first_position + token_count
        if IS_SPLIT:
            split_size = tl.cdiv(tl.cdiv(end - start, split_count), KEY_BLOCK) * KEY_BLOCK
            start += split * split_size
            end = tl.minimum(end, start + split_size)
        # The maximum starts finite, so that a row with no visible key in a block gets weights of 0, not NaN.
        maximum, total = tl.full([QUERY_BLOCK], -1e30, tl.float32), tl.zeros([QUERY_BLOCK], tl.float32)
        accumulator = tl.zeros([QUERY_BLOCK, VALUE_DIM_BLOCK], tl.float32)
        for block_start in range(start, end, KEY_BLOCK):
            columns = block_start + tl.arange(0, KEY_BLOCK)
            is_column = columns < end
            cache_rows = (tl.load(context_slots + columns, is_column, 0) * KV_HEAD_COUNT + kv_head)[:, None]
            key_block = tl.load(
                keys + cache_rows * KEY_DIM + key_dims[None, :], is_column[:, None] & is_key_dim[None, :], 0.0
            )
            value_block = tl.load(
                values + cache_rows * VALUE_DIM + value_dims[None, :], is_column[:, None] & is_value_dim[None, :], 0.0
            )
            distance = positions[:, None] - columns[None, :]
            scores = tl.dot(queries, tl.trans(key_block), input_precision="ieee") * log2_scale
            scores = tl.where(is_column[None, :] & (distance >= 0) & (distance < window), scores, -float("inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
            total, maximum = total * decay + tl.sum(weights, 1), new_maximum
            accumulator = tl.dot(
                weights.to(value_block.dtype), value_block, accumulator * decay[:, None], input_precision="ieee"
            )

        total = tl.maximum(total, 1e-30)  # A split may be empty.
        output_rows = (tokens * (KV_HEAD_COUNT * GROUP_SIZE) + heads) * split_count + split
        output_offsets = output_rows[:, None] * VALUE_DIM + value_dims[None, :]
        tl.store(output + output_offsets, accumulator / total[:, None], is_row[:, None] & is_value_dim[None, :])
        if IS_SPLIT:
            tl.store(log_sums + output_rows, maximum + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["split_count"])
def _merge_splits_kernel(
    partials, log_sums, output, split_count, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr
):
    """Average one head's partial outputs, each weighted by its softmax denominator."""
    row, splits, dims = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    partial_rows, is_split, is_dim = row * split_count + splits, splits < split_count, dims < DIM
    log_weights = tl.load(log_sums + partial_rows, is_split, -float("inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    block = tl.load(partials + partial_rows[:, None] * DIM + dims[None, :], is_split[:, None] & is_dim[None, :], 0.0)
    tl.store(output + row * DIM + dims, tl.sum(block * weights[:, None], 0) / tl.sum(weights, 0), is_dim)


def compute_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    slot_table: Tensor,
    tile_tokens: int,
    scale: float,
    window: int | None,
) -> Tensor:
    query = _make_rows_contiguous(query)
    (token_count, head_count, key_dim), (_, kv_head_count, value_dim) = query.shape, values.shape
    group_size, value_dim_block = head_count // kv_head_count, _round_up_block(value_dim)
    key_bytes = max(_round_up_block(key_dim), value_dim_block) * query.itemsize
    split_count = min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAM_COUNT, token_count * kv_head_count))
    split_count = split_count if tile_tokens == 1 else 1
    output = partials = log_sums = query.new_empty(token_count, head_count, value_dim)
    if split_count > 1:
        partials = query.new_empty(token_count, head_count, split_count, value_dim, dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:3])
    _attention_kernel[kv_head_count, len(tiles), split_count](
        query,
        keys,
        values,
        tiles,
        slot_table,
        partials,
        log_sums,
        *query.stride()[:2],
        scale * math.log2(math.e),
        window or NO_WINDOW,
        KV_HEAD_COUNT=kv_head_count,
        GROUP_SIZE=group_size,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_DIM_BLOCK=_round_up_block(key_dim),
        VALUE_DIM_BLOCK=value_dim_block,
        QUERY_BLOCK=_round_up_block(tile_tokens * group_size),
        KEY_BLOCK=max(MIN_DOT_SIZE, min(MAX_KEY_BLOCK, KEY_BLOCK_BYTES // key_bytes)),
        IS_SPLIT=split_count > 1,
    )
    if split_count > 1:
        _merge_splits_kernel[(token_count * head_count,)](
            partials, log_sums, output, split_count, value_dim, value_dim_block, MAX_SPLITS
        )
    return output


@triton.jit
def _rotate_heads(
    source,
    target,
    cos,
    sin,
    head_stride,
    HEAD_COUNT: tl.constexpr,
    HALF_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    is_dim = dims < HALF_DIM
    mask = (heads < HEAD_COUNT) & is_dim
    first = tl.load(source + heads * head_stride + dims, mask).to(tl.float32)
    second = tl.load(source + heads * head_stride + HALF_DIM + dims, mask).to(tl.float32)
    targets = target + (tl.program_id(0) * HEAD_COUNT + heads) * (2 * HALF_DIM) + dims
    factors = tl.program_id(0) * (2 * HALF_DIM) + dims
    tl.store(targets, first * tl.load(cos + factors, is_dim) - second * tl.load(sin + factors, is_dim), mask)
    factors += HALF_DIM
    tl.store(targets + HALF_DIM, second * tl.load(cos + factors, is_dim) + first * tl.load(sin + factors, is_dim), mask)


@triton.jit
def _rotary_kernel(
    query,
    key,
    rotated_query,
    rotated_key,
    cos,
    sin,
    query_token_stride,
    query_head_stride,
    key_token_stride,
    key_head_stride,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HALF_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    query += tl.program_id(0) * query_token_stride
    key += tl.program_id(0) * key_token_stride
    _rotate_heads(query, rotated_query, cos, sin, query_head_stride, HEAD_COUNT, HALF_DIM, HEAD_BLOCK, DIM_BLOCK)
    _rotate_heads(key, rotated_key, cos, sin, key_head_stride, KV_HEAD_COUNT, HALF_DIM, HEAD_BLOCK, DIM_BLOCK)


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = (_make_rows_contiguous(heads[0].transpose(0, 1)) for heads in (query, key))
    rotated_query, rotated_key = query.new_empty(query.shape), key.new_empty(key.shape)
    token_count, head_count, head_dim = query.shape
    dim_block = triton.next_power_of_2(head_dim // 2)
    head_block = max(1, ELEMENTWISE_BLOCK // dim_block)
    _rotary_kernel[token_count, triton.cdiv(head_count, head_block)](
        query,
        key,
        rotated_query,
        rotated_key,
        cos.contiguous(),
        sin.contiguous(),
        *query.stride()[:2],
        *key.stride()[:2],
        HEAD_COUNT=head_count,
        KV_HEAD_COUNT=key.shape[1],
        HALF_DIM=head_dim // 2,
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
    )
    return rotated_query.transpose(0, 1)[None], rotated_key.transpose(0, 1)[None]


@triton.jit
def _gated_silu_kernel(gate_and_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, index = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_and_up + 2 * row * WIDTH + index, index < WIDTH).to(tl.float32)
    up = tl.load(gate_and_up + (2 * row + 1) * WIDTH + index, index < WIDTH).to(tl.float32)
    tl.store(output + row * WIDTH + index, gate * tl.sigmoid(gate) * up, index < WIDTH)


def apply_gated_silu(gate_and_up: Tensor) -> Tensor:
    width = gate_and_up.shape[-1] // 2
    output = gate_and_up.new_empty(*gate_and_up.shape[:-1], width)
    grid = output.numel() // width, triton.cdiv(width, ELEMENTWISE_BLOCK)
    _gated_silu_kernel[grid](gate_and_up.contiguous(), output, width, ELEMENTWISE_BLOCK)
    return output


def _make_rows_contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _round_up_block(size: int) -> int:
    return max(MIN_DOT_SIZE, triton.next_power_of_2(size))
