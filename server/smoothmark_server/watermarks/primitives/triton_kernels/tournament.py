"""Tournament sampling on a GPU.

A layer scales a token's probability by a factor that depends only on its g-value. So the tokens are binned by their
g-values in ten layers, and those layers run on the 1,024 bins: one pass over the tokens replaces ten.
"""

# mypy: allow-untyped-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from smoothmark_shared.models.transfer import to_device

LAYERS_PER_PASS, BIN_COUNT = tl.constexpr(10), tl.constexpr(1024)
BLOCK_SIZE = tl.constexpr(1024)
LAYERS_PER_WORD = 30  # The g-values of this many layers are packed into an int32.


def apply_tournament(
    probabilities: Tensor,
    token_ids: Tensor | None,
    context_states: np.ndarray,
    keys: Tensor,
    sampling_table: Tensor,
    leaf_count: int,
) -> Tensor:
    """Return the distribution of each row's winner, with the row's mass unchanged.

    Args:
        probabilities: Shape [batch_size, candidate_count].
        token_ids: The candidates in that shape, or None if they are the full vocabulary.
        context_states: The hash of each row's context, shape [batch_size].
        keys: One key per layer, shape [depth].
        sampling_table: Random bits, or an empty tensor for DeepMind's hash.
        leaf_count: The number of samples in each match.
    """
    result = (probabilities if len(keys) <= LAYERS_PER_WORD else probabilities.double()).contiguous()
    states, (row_count, width) = to_device(context_states, result.device), result.shape
    grid = row_count, triton.cdiv(width, BLOCK_SIZE.value)
    with torch.cuda.device_of(result):
        for word_keys in keys.split(LAYERS_PER_WORD):
            g_values = _compute_packed_g_values(states, token_ids, width, word_keys, sampling_table)
            pass_count = triton.cdiv(len(word_keys), LAYERS_PER_PASS.value)
            bins = torch.zeros(row_count, pass_count, BIN_COUNT.value, dtype=torch.float64, device=result.device)
            for index in range(pass_count):
                _apply_factors[grid](result, g_values, bins, None, width, index, pass_count)
                _convert_masses_to_factors[(row_count,)](bins, index, pass_count, leaf_count)
            result, source = torch.empty_like(result), result
            _apply_factors[grid](source, g_values, bins, result, width, pass_count, pass_count)
    return result.to(probabilities.dtype)


def _compute_packed_g_values(
    states: Tensor, token_ids: Tensor | None, width: int, keys: Tensor, sampling_table: Tensor
) -> Tensor:
    """Return int32 words whose bit i is the g-value in layer i, [batch_size, width]."""
    table_size = len(sampling_table)
    if token_ids is None and 0 < table_size < len(states) * width and table_size & (table_size - 1) == 0:
        # The g-values then depend only on the sum of the state and the token id, modulo the table size.
        words = _compute_packed_g_values(states.new_zeros(1), None, table_size, keys, sampling_table)[0]
        windows = words.repeat(triton.cdiv(width, table_size) + 1).unfold(0, width, 1)
        return windows[states & (table_size - 1)]  # `index_select` can copy all of the overlapping windows.
    words = torch.empty(len(states), width, dtype=torch.int32, device=states.device)
    _pack_g_values[len(states), triton.cdiv(width, BLOCK_SIZE.value)](
        states, token_ids, keys, sampling_table if table_size else None, words, width, len(keys), table_size
    )
    return words


@triton.jit
def _accumulate_hash(state, value):
    return (state + value) * 6364136223846793005 + 1


@triton.jit
def _pack_g_values(states, token_ids, keys, sampling_table, words, width, DEPTH: tl.constexpr, SIZE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    candidates = columns if token_ids is None else tl.load(token_ids + row * width + columns, columns < width, 0)
    ngram_states, bits = _accumulate_hash(tl.load(states + row), candidates), tl.zeros([BLOCK_SIZE], tl.int32)
    for layer in range(DEPTH):
        hashes = _accumulate_hash(ngram_states, tl.load(keys + layer))
        if SIZE == 0:
            for _ in tl.static_range(12):
                hashes = _accumulate_hash(hashes, 1) >> 5
            g_values = (hashes >> 30) & 1
        else:
            remainders = hashes % SIZE  # This has the sign of the dividend.
            g_values = tl.load(sampling_table + tl.where(remainders < 0, remainders + SIZE, remainders))
        bits |= g_values.to(tl.int32) << layer
    tl.store(words + row * width + columns, bits, columns < width)


@triton.jit
def _apply_factors(probabilities, g_values, bins, output, width, PASS: tl.constexpr, PASS_COUNT: tl.constexpr):
    """Apply the factors of the passes before `PASS`. Add the result to the bins of `PASS`, or finally store it."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    weights = tl.load(probabilities + row * width + columns, columns < width, 0.0).to(tl.float64)
    bits = tl.load(g_values + row * width + columns, columns < width, 0)
    bins += row * PASS_COUNT * BIN_COUNT
    for _ in tl.static_range(PASS):
        weights *= tl.load(bins + (bits & (BIN_COUNT - 1)), weights > 0, 0.0)
        bins += BIN_COUNT
        bits >>= LAYERS_PER_PASS
    if PASS < PASS_COUNT:
        tl.atomic_add(bins + (bits & (BIN_COUNT - 1)), weights, weights > 0, sem="relaxed")
    else:
        tl.store(output + row * width + columns, weights, columns < width)


@triton.jit
def _convert_masses_to_factors(bins, PASS: tl.constexpr, PASS_COUNT: tl.constexpr, LEAF_COUNT: tl.constexpr):
    """Run one pass's layers on its bins. An unused layer has only g-values of 0, so it changes nothing."""
    indices = tl.arange(0, BIN_COUNT)
    bins += (tl.program_id(0) * PASS_COUNT + PASS) * BIN_COUNT
    masses, factors = tl.load(bins + indices), tl.full([BIN_COUNT], 1, tl.float64)
    masses /= tl.sum(masses)
    for layer in tl.static_range(LAYERS_PER_PASS):
        is_winner = ((indices >> layer) & 1) == 1
        remainder = tl.maximum(1 - tl.sum(tl.where(is_winner, masses * factors, 0.0)), 0.0)
        loser_factor, winner_factor = remainder, 1 + remainder
        for _ in range(LEAF_COUNT - 2):
            loser_factor *= remainder
            winner_factor += loser_factor
        factors *= tl.where(is_winner, winner_factor, loser_factor)
    tl.store(bins + indices, factors)
