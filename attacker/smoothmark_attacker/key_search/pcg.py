"""Test many seeds of numpy's `default_rng(seed).shuffle`, which generates Unigram's green list.

The mask starts with its green entries first, and is shuffled from the end. The last token therefore gets the value of
the first slot drawn, the token before it that of the second, and so on, so a few draws test a seed.

The PRNG is PCG64, seeded through numpy's SeedSequence. Both are reimplemented here, so that seeds advance in parallel
in SIMD lanes.
"""

import numpy as np
from numba import uint32, uint64

from smoothmark_attacker.key_search.seed_batch import (
    DRAWS_PER_COMPACTION,
    SEED_BATCH_SIZE,
    compact_in_place,
    find_surviving_indices,
    inlined,
    kernel,
    multiply_uint32,
)

SLOT_CLASS_COUNT = 4
GREEN_SLOT, BOUNDARY_SLOT, RED_SLOT, REJECTED_SLOT = range(SLOT_CLASS_COUNT)

# SeedSequence's hashes step through these multipliers, whatever the seed.
POOL_FACTORS = tuple(np.uint32(0x43B0D7E5 * 0x931E8875**step % 2**32) for step in range(17))
STATE_FACTORS = tuple(np.uint32(0x8B51F9DD * 0x58F38DED**step % 2**32) for step in range(9))
MULTIPLIER_HIGH, MULTIPLIER_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
HALF_BITS, LOW_MASK = np.uint64(32), np.uint64(0xFFFFFFFF)

Uint128 = tuple[int, int]  # The high and the low 64 bits.


@inlined
def _hash_word(word: int, factors: tuple[int, ...], step: int) -> int:
    word = multiply_uint32(word ^ factors[step], factors[step + 1])
    return uint32(word ^ (word >> uint32(16)))


@inlined
def _mix_words(word: int, source: int, step: int) -> int:
    word = np.subtract(
        multiply_uint32(0xCA01F9DD, word), multiply_uint32(0x4973F715, _hash_word(source, POOL_FACTORS, step))
    )
    return uint32(word ^ (word >> uint32(16)))


@inlined
def _compute_entropy_pool(seed: int) -> tuple[int, int, int, int]:
    a, b = _hash_word(seed, POOL_FACTORS, 0), _hash_word(uint32(0), POOL_FACTORS, 1)
    c, d = _hash_word(uint32(0), POOL_FACTORS, 2), _hash_word(uint32(0), POOL_FACTORS, 3)
    b, c, d = _mix_words(b, a, 4), _mix_words(c, a, 5), _mix_words(d, a, 6)
    a, c, d = _mix_words(a, b, 7), _mix_words(c, b, 8), _mix_words(d, b, 9)
    a, b, d = _mix_words(a, c, 10), _mix_words(b, c, 11), _mix_words(d, c, 12)
    return _mix_words(a, d, 13), _mix_words(b, d, 14), _mix_words(c, d, 15), d


@inlined
def _generate_uint64(low: int, high: int, step: int) -> int:
    return uint64(_hash_word(low, STATE_FACTORS, step)) | uint64(_hash_word(high, STATE_FACTORS, step + 1)) << HALF_BITS


@inlined
def _add_uint128(first: Uint128, second: Uint128) -> Uint128:
    low = first[1] + second[1]
    return first[0] + second[0] + uint64(low < second[1]), low


@inlined
def _advance_state(state: Uint128, increment: Uint128) -> Uint128:
    high, low = state
    upper, lower = low >> HALF_BITS, low & LOW_MASK
    middle = upper * (MULTIPLIER_LOW & LOW_MASK) + (lower * (MULTIPLIER_LOW & LOW_MASK) >> HALF_BITS)
    second_middle = lower * (MULTIPLIER_LOW >> HALF_BITS) + (middle & LOW_MASK)
    carry = upper * (MULTIPLIER_LOW >> HALF_BITS) + (middle >> HALF_BITS) + (second_middle >> HALF_BITS)
    return _add_uint128((carry + high * MULTIPLIER_LOW + low * MULTIPLIER_HIGH, low * MULTIPLIER_LOW), increment)


@kernel
def _seed_generators(seeds: np.ndarray, generators: np.ndarray) -> None:
    """Initialize the [4, lane] `generators`, whose rows are the two halves of the state and of the increment."""
    state_high, state_low, increment_high, increment_low = generators[0], generators[1], generators[2], generators[3]
    for lane in range(len(seeds)):
        a, b, c, d = _compute_entropy_pool(seeds[lane])
        high, low = _generate_uint64(a, b, 4), _generate_uint64(c, d, 6)
        increment = high << uint64(1) | low >> uint64(63), low << uint64(1) | uint64(1)
        state_high[lane], state_low[lane] = _advance_state(
            _add_uint128((_generate_uint64(a, b, 0), _generate_uint64(c, d, 2)), increment), increment
        )
        increment_high[lane], increment_low[lane] = increment


@kernel
def _generate_outputs(generators: np.ndarray, lane_count: int, outputs: np.ndarray) -> None:
    """Write the low and the high 32 bits of each generator's next output to the [2, lane] `outputs`."""
    state_high, state_low, increment_high, increment_low = generators[0], generators[1], generators[2], generators[3]
    first, second = outputs[0], outputs[1]
    for lane in range(lane_count):
        high, low = _advance_state((state_high[lane], state_low[lane]), (increment_high[lane], increment_low[lane]))
        state_high[lane], state_low[lane] = high, low
        folded, rotation = high ^ low, high >> uint64(58)
        output = folded >> rotation | folded << (-rotation & uint64(63))
        first[lane], second[lane] = uint32(output), uint32(output >> HALF_BITS)


@kernel
def _classify_slots(outputs: np.ndarray, assigned_counts: np.ndarray, size: int, bounds: tuple[int, int]) -> None:
    """Replace `outputs` with indices into the flat table of log ratios, and update each lane's `assigned_counts`.

    numpy masks an output to the bit length of the last unassigned slot, and rejects it if it exceeds that slot.
    """
    max_mask = uint32(2 ** np.ceil(np.log2(size)) - 1)
    for lane in range(len(assigned_counts)):
        last_slot = uint32(size - 1 - assigned_counts[lane])
        slot = uint32(outputs[lane] & (max_mask if last_slot > max_mask >> uint32(1) else max_mask >> uint32(1)))
        slot_class = uint32(slot >= uint32(bounds[0])) + uint32(slot >= uint32(bounds[1]))
        outputs[lane] = multiply_uint32(SLOT_CLASS_COUNT, assigned_counts[lane]) + (
            uint32(REJECTED_SLOT) if slot > last_slot else slot_class
        )
        assigned_counts[lane] += uint32(slot <= last_slot)


@kernel
def filter_seeds(
    seeds: np.ndarray, log_ratios: np.ndarray, size: int, bounds: tuple[int, int], threshold: float
) -> np.ndarray:
    """Return the uint32 `seeds` whose log likelihood ratio over the highest token ids exceeds `threshold`.

    `log_ratios` is [token in descending order, slot class]. Of the `size` slots, the green ones end between `bounds`.
    """
    matches, count, table = np.empty_like(seeds), 0, log_ratios.ravel()
    generators, outputs = np.empty((4, SEED_BATCH_SIZE), np.uint64), np.empty((2, SEED_BATCH_SIZE), np.uint32)
    for start in range(0, len(seeds), SEED_BATCH_SIZE):
        survivors = seeds[start : start + SEED_BATCH_SIZE].copy()
        _seed_generators(survivors, generators)
        assigned_counts, scores = np.zeros(len(survivors), np.uint32), np.zeros(len(survivors), np.float32)
        for output_count in range(1, len(log_ratios) // 2 + 1):
            _generate_outputs(generators, len(survivors), outputs)
            for half in range(2):
                table_indices = outputs[half]
                _classify_slots(table_indices, assigned_counts, size, bounds)
                for lane in range(len(survivors)):
                    scores[lane] += table[table_indices[lane]]
            if 2 * output_count % DRAWS_PER_COMPACTION == 0:
                surviving_indices = find_surviving_indices(scores)
                survivors, assigned_counts, scores = (
                    compact_in_place(survivors, surviving_indices),
                    compact_in_place(assigned_counts, surviving_indices),
                    compact_in_place(scores, surviving_indices),
                )
                for row in range(len(generators)):
                    compact_in_place(generators[row], surviving_indices)
                if len(survivors) == 0:
                    break
        for seed in survivors[scores > threshold]:
            matches[count] = seed
            count += 1
    return matches[:count]
