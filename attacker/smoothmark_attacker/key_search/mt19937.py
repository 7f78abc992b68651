"""Test many seeds of torch's `randperm`, whose PRNG is the Mersenne Twister (MT19937).

Draw i of the shuffle selects the token i + output mod (size − i), and that token is green: either it is swapped into
the list now, or an earlier draw has swapped it there. A wrong seed therefore soon selects tokens known to be red.

Draw i needs only the words i, i + 1 and i + 397 of the PRNG's state, and each word follows from the previous one. Two
words per seed therefore replace the state, and thousands of seeds advance in parallel in SIMD lanes.
"""

import random

import numpy as np
from numba import uint32

from smoothmark_attacker.key_search.seed_batch import (
    DRAWS_PER_COMPACTION,
    MIN_LOG_LIKELIHOOD_RATIO,
    SEED_BATCH_SIZE,
    compact_in_place,
    find_surviving_indices,
    inlined,
    kernel,
    multiply_uint32,
)

TWIST_OFFSET = 397  # The distance between the two state words that are kept.
MAX_BATCHED_DRAWS = 624 - TWIST_OFFSET - 1  # Later draws depend on words that earlier ones have overwritten.
WORDS_PER_PASS = 6  # This many words are computed in a register between a load and a store. It divides 396.


@inlined
def _compute_next_word(word: int, index: int) -> int:
    return np.add(multiply_uint32(1812433253, word ^ (word >> uint32(30))), uint32(index))


@inlined
def _twist_and_temper(word: int, next_word: int, offset_word: int) -> int:
    mixed = uint32((word & uint32(0x80000000)) | (next_word & uint32(0x7FFFFFFF)))
    output = uint32(offset_word ^ (mixed >> uint32(1)) ^ multiply_uint32(mixed & uint32(1), 0x9908B0DF))
    output = uint32(output ^ (output >> uint32(11)))
    output = uint32(output ^ ((output << uint32(7)) & uint32(0x9D2C5680)))
    output = uint32(output ^ ((output << uint32(15)) & uint32(0xEFC60000)))
    return uint32(output ^ (output >> uint32(18)))


@inlined
def _compute_remainder(dividend: float, divisor: float) -> float:
    """SIMD units have no integer division. Adding 0.5 keeps rounding errors from changing the quotient."""
    return dividend - divisor * np.floor((dividend + 0.5) * (1 / divisor))


@kernel
def _compute_offset_words(seeds: np.ndarray) -> np.ndarray:
    words = np.empty_like(seeds)
    for lane in range(len(seeds)):
        words[lane] = _compute_next_word(seeds[lane], 1)
    for start in range(2, TWIST_OFFSET + 1, WORDS_PER_PASS):
        for lane in range(len(words)):
            word = words[lane]
            for index in range(start, start + WORDS_PER_PASS):
                word = _compute_next_word(word, index)
            words[lane] = word
    return words


@kernel
def _select_tokens(words: np.ndarray, offset_words: np.ndarray, draw_index: int, size: int, tokens: np.ndarray) -> None:
    """Write the token that draw `draw_index` selects in each lane to `tokens`, and advance both state words."""
    for lane in range(len(words)):
        next_word = _compute_next_word(words[lane], draw_index + 1)
        output = _twist_and_temper(words[lane], next_word, offset_words[lane])
        tokens[lane] = draw_index + np.int32(_compute_remainder(np.float64(output), np.float64(size - draw_index)))
        words[lane], offset_words[lane] = (
            next_word,
            _compute_next_word(offset_words[lane], draw_index + TWIST_OFFSET + 1),
        )


@kernel
def filter_seeds(seeds: np.ndarray, log_ratios: np.ndarray, draw_count: int) -> np.ndarray:
    """Return the uint32 `seeds` that are not pruned within `draw_count` draws, or MAX_BATCHED_DRAWS if that is less.

    `log_ratios` is the float32 [vocabulary] log of P(green) / γ.
    """
    matches, count = np.empty_like(seeds), 0
    tokens = np.empty(SEED_BATCH_SIZE, np.uint32)
    for start in range(0, len(seeds), SEED_BATCH_SIZE):
        survivors = seeds[start : start + SEED_BATCH_SIZE].copy()
        words, offset_words, scores = (
            survivors.copy(),
            _compute_offset_words(survivors),
            np.zeros(len(survivors), np.float32),
        )
        for draw_index in range(min(draw_count, MAX_BATCHED_DRAWS)):
            _select_tokens(words, offset_words, draw_index, len(log_ratios), tokens)
            for lane in range(len(survivors)):
                scores[lane] += log_ratios[tokens[lane]]
            if (draw_index + 1) % DRAWS_PER_COMPACTION == 0:
                surviving_indices = find_surviving_indices(scores)
                survivors, scores = (
                    compact_in_place(survivors, surviving_indices),
                    compact_in_place(scores, surviving_indices),
                )
                words, offset_words = (
                    compact_in_place(words, surviving_indices),
                    compact_in_place(offset_words, surviving_indices),
                )
                if len(survivors) == 0:
                    break
        for seed in survivors:
            matches[count] = seed
            count += 1
    return matches[:count]


@kernel
def score_seeds(seeds: np.ndarray, log_ratios: np.ndarray, draw_count: int) -> np.ndarray:
    """Return each seed's log likelihood ratio over any `draw_count`, without SIMD. Pruned seeds stop early."""
    size = len(log_ratios)
    scores, last_selecting_row = np.zeros(len(seeds), np.float32), np.full(size, -1)
    for row, seed in enumerate(seeds):
        random.seed(seed)  # numba's PRNG is also MT19937, and is thread-local.
        for draw_index in range(draw_count):
            token = draw_index + uint32(random.getrandbits(32)) % uint32(size - draw_index)
            if last_selecting_row[token] != row:
                last_selecting_row[token] = row
                scores[row] += log_ratios[token]
                if scores[row] < MIN_LOG_LIKELIHOOD_RATIO:
                    break
    return scores


@kernel
def filter_seeds_by_ratio(
    seeds: np.ndarray, size: int, indices: tuple[int, int], products: tuple[int, int]
) -> np.ndarray:
    """Return the `seeds` whose permutation's entries at `indices` may have the ratio of `products`, modulo `size`."""
    matches, count = np.empty_like(seeds), 0
    selected, is_match = np.empty((indices[1] + 1, SEED_BATCH_SIZE), np.uint32), np.empty(SEED_BATCH_SIZE, np.bool_)
    for start in range(0, len(seeds), SEED_BATCH_SIZE):
        batch = seeds[start : start + SEED_BATCH_SIZE]
        words, offset_words = batch.copy(), _compute_offset_words(batch)
        for draw_index in range(indices[1] + 1):
            _select_tokens(words, offset_words, draw_index, size, selected[draw_index])
        first, second = selected[indices[0]], selected[indices[1]]
        for lane in range(len(batch)):
            cross_product = np.float64(first[lane]) * products[1] - np.float64(second[lane]) * products[0]
            is_match[lane] = _compute_remainder(cross_product, np.float64(size)) == 0
        for index in indices:  # A slot selected twice holds another token by then, so the seed cannot be excluded.
            for earlier_index in range(index):
                for lane in range(len(batch)):
                    is_match[lane] |= selected[earlier_index, lane] == selected[index, lane]
        for lane in range(len(batch)):
            if is_match[lane]:
                matches[count] = batch[lane]
                count += 1
    return matches[:count]


@kernel
def compute_first_entries(seeds: np.ndarray, size: int, count: int) -> np.ndarray:
    """Return [seed, count]: the first entries of each seed's permutation of `size` tokens."""
    entries, order, slots = np.empty((len(seeds), count), np.int64), np.arange(size), np.empty(count, np.int64)
    for row, seed in enumerate(seeds):
        random.seed(seed)
        for draw_index in range(count):
            slots[draw_index] = slot = draw_index + uint32(random.getrandbits(32)) % uint32(size - draw_index)
            entries[row, draw_index], order[slot] = order[slot], order[draw_index]
        order[slots] = slots
    return entries
