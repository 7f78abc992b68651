"""The kernels of the static backend in plain torch. They define the results that `triton_kernels` must reproduce."""

import torch
import torch.nn.functional as F
from torch import Tensor


def store_kv(keys: Tensor, values: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Write `key` and `value`, [token, kv_head, head_dim], to the `slots` of the caches `keys` and `values`."""
    keys.index_copy_(0, slots, key)
    values.index_copy_(0, slots, value)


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
    """Return causal attention for `query`, [token, head, head_dim]. No tile has more than `tile_tokens` tokens."""
    output = query.new_empty(*query.shape[:2], values.shape[2])
    for first_row, token_count, first_position, table_offset in tiles[tiles[:, 1] > 0].tolist():
        rows, positions = slice(first_row, first_row + token_count), torch.arange(first_position + token_count)
        slots = slot_table[table_offset : table_offset + len(positions)]
        distance = (positions[first_position:, None] - positions).to(query.device)
        mask = (distance >= 0) & (distance < (window or len(positions)))
        tile_query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query[rows], keys[slots], values[slots]))
        tile_output = F.scaled_dot_product_attention(tile_query, key, value, mask, scale=scale, enable_gqa=True)
        output[rows] = tile_output[0].transpose(0, 1)
    return output


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key`, [1, head, token, head_dim], by `cos` and `sin`, [1, token, head_dim]."""

    def rotate_heads(heads: Tensor) -> Tensor:
        first_half, second_half = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second_half, first_half], -1) * sin

    return rotate_heads(query), rotate_heads(key)


def apply_gated_silu(gate_and_up: Tensor) -> Tensor:
    """Return SiLU of the first half of the last dimension, times the second half."""
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up
