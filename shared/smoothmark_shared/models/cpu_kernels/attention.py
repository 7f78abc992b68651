"""Paged attention that reads each sequence's keys and values in place from the KV cache."""

from typing import NamedTuple

import numpy as np

from smoothmark_shared.models.cpu_kernels.architectures import LANES
from smoothmark_shared.models.cpu_kernels.elementwise import exp
from smoothmark_shared.models.cpu_kernels.openmp import (
    barrier,
    get_thread_count,
    get_thread_index,
    get_thread_range,
    kernel,
)
from smoothmark_shared.models.cpu_kernels.simd import (
    broadcast,
    clamp_vector,
    load_vector,
    prefetch_item,
    reduce_max,
    reduce_sum,
    store_vector,
)

PREFETCH_DISTANCE = 8  # In slots. It covers the latency of main memory.


class HeadConfig(NamedTuple):
    query_count: int
    head_dim: int
    key_columns: np.ndarray  # [head]: the offset of its key and value in a slot. Grouped heads share one.
    scale: float
    windows: np.ndarray  # [layer]: the sliding window in tokens.
    rotary: np.ndarray  # [position, head_dim]: cosines, then sines. It is empty without RoPE.


class TokenLayout(NamedTuple):
    """Row r is the token at `positions[r]` of the sequence whose slot mapping starts at `slot_mapping[starts[r]]`."""

    positions: np.ndarray
    starts: np.ndarray
    slot_mapping: np.ndarray


@kernel
def rotate_and_store(
    qkv: np.ndarray, heads: HeadConfig, layout: TokenLayout, keys: np.ndarray, values: np.ndarray
) -> None:
    """Apply RoPE to the queries and keys in place, and write the keys and values to the KV cache.

    Each row of `qkv` holds a token's queries, keys and values. `keys` and `values` are one layer's KV cache,
    [slot, kv_head_count * head_dim].
    """
    query_width, key_width, half = heads.query_count * heads.head_dim, keys.shape[1], heads.head_dim // 2
    start, end = get_thread_range(len(qkv))
    for row in range(start, end):
        position = layout.positions[row]
        for head in range(0, query_width + key_width if len(heads.rotary) else 0, heads.head_dim):
            for offset in range(0, half, LANES):
                cos, sin = (
                    load_vector(heads.rotary, (position, offset)),
                    load_vector(heads.rotary, (position, half + offset)),
                )
                x, y = load_vector(qkv, (row, head + offset)), load_vector(qkv, (row, head + half + offset))
                store_vector(qkv, (row, head + offset), x * cos - y * sin)
                store_vector(qkv, (row, head + half + offset), y * cos + x * sin)
        slot = layout.slot_mapping[layout.starts[row] + position]
        for offset in range(0, key_width, LANES):
            store_vector(keys, (slot, offset), load_vector(qkv, (row, query_width + offset)))
            store_vector(values, (slot, offset), load_vector(qkv, (row, query_width + key_width + offset)))
    barrier()


@kernel
def compute_attention(
    qkv: np.ndarray,
    heads: HeadConfig,
    window: int,
    layout: TokenLayout,
    keys: np.ndarray,
    values: np.ndarray,
    scratch: np.ndarray,
    output: np.ndarray,
) -> None:
    """Write each token's attention output to `output`, [token, query_count * head_dim].

    Rows are assigned to threads round-robin, because later rows have longer contexts. If there are fewer rows than
    threads, each row is also split by heads. `scratch` is [thread, head, context length].
    """
    partition_count = min(heads.query_count, (get_thread_count() + len(qkv) - 1) // len(qkv))
    weights = scratch[get_thread_index()]
    for task in range(get_thread_index(), len(qkv) * partition_count, get_thread_count()):
        row, partition = task // partition_count, task % partition_count
        first_head, end_head = (
            heads.query_count * partition // partition_count,
            heads.query_count * (partition + 1) // partition_count,
        )
        end = layout.starts[row] + layout.positions[row] + 1
        context_slots = layout.slot_mapping[max(layout.starts[row], end - window) : end]
        _compute_scores(qkv[row], heads, first_head, end_head, keys, context_slots, weights)
        for head in range(first_head, end_head):
            _apply_softmax(weights[head], len(context_slots), heads.scale)
        _sum_values(weights, heads, first_head, end_head, values, context_slots, output[row])
    barrier()


@kernel
def _get_four_slots(slots: np.ndarray, index: int) -> tuple[int, int, int, int]:
    """Return four slots from `index`, to fill the CPU pipeline. Past the end, the last slot is repeated."""
    end = len(slots) - 1
    return slots[min(index, end)], slots[min(index + 1, end)], slots[min(index + 2, end)], slots[min(index + 3, end)]


@kernel
def _prefetch_slots(
    cache: np.ndarray, heads: HeadConfig, first_head: int, end_head: int, context_slots: np.ndarray, token: int
) -> None:
    """Prefetch four slots from index `token`. The hardware prefetcher cannot predict non-contiguous slots."""
    for slot in context_slots[token : token + 4]:
        for offset in range(heads.key_columns[first_head], heads.key_columns[end_head - 1] + heads.head_dim, LANES):
            prefetch_item(cache, (slot, offset))


@kernel
def _compute_scores(
    query: np.ndarray,
    heads: HeadConfig,
    first_head: int,
    end_head: int,
    keys: np.ndarray,
    context_slots: np.ndarray,
    scores: np.ndarray,
) -> None:
    for token in range(0, len(context_slots), 4):
        a, b, c, d = _get_four_slots(context_slots, token)
        _prefetch_slots(keys, heads, first_head, end_head, context_slots, token + PREFETCH_DISTANCE)
        for head in range(first_head, end_head):
            dot_a = dot_b = dot_c = dot_d = broadcast(0)
            for offset in range(0, heads.head_dim, LANES):
                query_vector, column = (
                    load_vector(query, (head * heads.head_dim + offset,)),
                    heads.key_columns[head] + offset,
                )
                dot_a += query_vector * load_vector(keys, (a, column))
                dot_b += query_vector * load_vector(keys, (b, column))
                dot_c += query_vector * load_vector(keys, (c, column))
                dot_d += query_vector * load_vector(keys, (d, column))
            scores[head, token], scores[head, token + 1] = reduce_sum(dot_a), reduce_sum(dot_b)
            scores[head, token + 2], scores[head, token + 3] = reduce_sum(dot_c), reduce_sum(dot_d)


@kernel
def _apply_softmax(scores: np.ndarray, count: int, scale: float) -> None:
    store_vector(scores, (count,), broadcast(-np.inf))  # Mask the repeated slots and the last vector's padding.
    maxima, sums = broadcast(-np.inf), broadcast(0)
    for token in range(0, count, LANES):
        maxima = clamp_vector(load_vector(scores, (token,)), maxima, np.inf)
    maximum = reduce_max(maxima)
    for token in range(0, count, LANES):
        weights = exp((load_vector(scores, (token,)) - maximum) * scale)
        store_vector(scores, (token,), weights)
        sums += weights
    inverse_sum = 1 / reduce_sum(sums)
    for token in range(0, count, LANES):
        store_vector(scores, (token,), load_vector(scores, (token,)) * inverse_sum)


@kernel
def _sum_values(
    weights: np.ndarray,
    heads: HeadConfig,
    first_head: int,
    end_head: int,
    values: np.ndarray,
    context_slots: np.ndarray,
    output: np.ndarray,
) -> None:
    for offset in range(first_head * heads.head_dim, end_head * heads.head_dim, LANES):
        store_vector(output, (offset,), broadcast(0))
    for token in range(0, len(context_slots), 4):
        a, b, c, d = _get_four_slots(context_slots, token)
        _prefetch_slots(values, heads, first_head, end_head, context_slots, token + PREFETCH_DISTANCE)
        for head in range(first_head, end_head):
            weight_a, weight_b = weights[head, token], weights[head, token + 1]
            weight_c, weight_d = weights[head, token + 2], weights[head, token + 3]
            for offset in range(0, heads.head_dim, LANES):
                output_column, column = head * heads.head_dim + offset, heads.key_columns[head] + offset
                weighted_sum = weight_a * load_vector(values, (a, column)) + weight_b * load_vector(values, (b, column))
                weighted_sum += weight_c * load_vector(values, (c, column)) + weight_d * load_vector(
                    values, (d, column)
                )
                store_vector(output, (output_column,), load_vector(output, (output_column,)) + weighted_sum)
