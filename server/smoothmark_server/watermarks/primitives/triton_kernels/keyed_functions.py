"""The second step of each keyed function: the variate of every token under every context's state."""

# mypy: allow-untyped-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from smoothmark_shared.models.transfer import to_device

BLOCK_SIZE = 1024


def compute_uniforms(function_name: str, states: np.ndarray, tokens: Tensor) -> Tensor:
    """Return float64 variates, [context_count, token_count]. `states` has the shape [context_count, word_count]."""
    uniforms = torch.empty(len(states), len(tokens), dtype=torch.float64, device=tokens.device)
    device_states = to_device(np.ascontiguousarray(states, np.int64), tokens.device)
    with torch.cuda.device_of(tokens):
        _compute_uniforms[len(states), triton.cdiv(len(tokens), BLOCK_SIZE)](
            device_states, tokens, uniforms, len(tokens), states.shape[1], function_name, BLOCK_SIZE
        )
    return uniforms


@triton.jit
def _compute_uniforms(
    states, tokens, uniforms, token_count, WORD_COUNT: tl.constexpr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    state, token_ids = states + row * WORD_COUNT, tl.load(tokens + columns, columns < token_count, 0)
    if FUNCTION == "splitmix":
        values = _compute_splitmix_uniforms(state, token_ids.to(tl.uint64))
    elif FUNCTION == "philox":
        values = _compute_philox_uniforms(state, token_ids.to(tl.uint32))
    elif FUNCTION == "textseal":
        values = _compute_textseal_uniforms(state, token_ids)
    else:
        values = _compute_murmur_uniforms(state, token_ids.to(tl.uint32), WORD_COUNT)
    tl.store(uniforms + row * token_count + columns, values, columns < token_count)


@triton.jit
def _compute_splitmix_uniforms(state, token_ids):
    bits = tl.load(state).to(tl.uint64) + token_ids * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def _compute_philox_uniforms(state, token_ids):
    """`state` holds the last three words of the counter, then the 64-bit key."""
    zeros = tl.zeros_like(token_ids)
    first, second, third, fourth = tl.philox(
        tl.load(state + 3),
        token_ids >> 2,
        zeros + tl.load(state).to(tl.uint32),
        zeros + tl.load(state + 1).to(tl.uint32),
        zeros + tl.load(state + 2).to(tl.uint32),
    )
    is_even = (token_ids & 1) == 0
    words = tl.where((token_ids & 2) == 0, tl.where(is_even, first, second), tl.where(is_even, third, fourth))
    return (((words >> 8) + 1).to(tl.float64) / tl.full([], 2**24 + 1, tl.float64)).to(tl.float32).to(tl.float64)


@triton.jit
def _compute_textseal_uniforms(state, token_ids):
    hashes = (tl.load(state) + token_ids * 100_000_007) * (15_485_863 * 40_499)
    remainders = (hashes ^ (hashes >> 13)) % 8191  # The arithmetic shift cancels the sign bit.
    return (remainders.to(tl.float64) / 8191).to(tl.float32).to(tl.float64)


@triton.jit
def _update_murmur_state(state, word):
    word *= 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64


@triton.jit
def _compute_murmur_uniforms(prefix, token_ids, WORD_COUNT: tl.constexpr):
    state = tl.zeros_like(token_ids)
    for index in tl.static_range(WORD_COUNT):
        state = _update_murmur_state(state, tl.load(prefix + index).to(tl.uint32))
    state = _update_murmur_state(state, token_ids) ^ (4 * WORD_COUNT + 4)
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return ((state ^ (state >> 16)).to(tl.float64) + 0.5) * 2.0**-32
