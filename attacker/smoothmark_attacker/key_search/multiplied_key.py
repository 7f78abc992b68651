"""Recover the key of a green list that is seeded with key × n mod (2^64 − 1), where n is the sum of the context's ids.

Three values of n decompose it:
- n = 0 gives the seed 0 under any key, so the construction is recognized before any search.
- n = 2^r rotates the key's 64 bits left by r. The PRNG then uses its low 32 − r bits and its top r, so all keys below
  2^(64 − r) map to 2^(32 − r) seeds.
- An odd n then gives the other r of the low 32 bits.

What remains is the number of times that key × n wraps, since each wrap adds 1 to the seed. That number is
⌊n × key / (2^64 − 1)⌋, and bisection on further values of n narrows the key until it is determined for every context.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cached_property

import numpy as np

from smoothmark_attacker.key_search.base import CandidateGroups, KeySearchStrategy
from smoothmark_attacker.key_search.constructions import MODULUS, SEED_COUNT, KeyTimesSum
from smoothmark_attacker.key_search.seed_search import SHORT_KEY_COUNT, SeedSearch, build_seed_range

# The fraction of the vocabulary that is estimated for the exhaustive search. Estimating all of it would double the
# queries, and save a quarter of the time.
ESTIMATED_VOCABULARY_FRACTION = 0.5
MAX_FILLER_ATTEMPTS = 256  # Through a chat API, only some contexts with a given sum can be sent as text.
# Bisection splits the key's interval at the first of these points whose context can be sent.
SPLIT_POINTS = (Fraction(1, 2), Fraction(1, 3), Fraction(2, 3), Fraction(1, 5), Fraction(4, 5))


class MultipliedKeySearch(KeySearchStrategy):
    name = KeyTimesSum.name

    def can_send_contexts(self) -> bool:
        return bool(self._rotation_bits)

    def matches_construction(self) -> bool | None:
        return self._find_seed(0, np.zeros(1, int)) is not None if self._build_context(0) else None

    def search_short_keys(self) -> CandidateGroups:
        """The end of the seed range holds the negative keys of small magnitude."""
        ranges = [build_seed_range(0, SHORT_KEY_COUNT), build_seed_range(SEED_COUNT - SHORT_KEY_COUNT, SEED_COUNT)]
        seed = self._find_seed(2**self._rotation_bits, self._rotate_left(np.concatenate(ranges)))
        return self._complete_keys([] if seed is None else [seed])

    def search_all_keys(self, seed_search: SeedSearch) -> CandidateGroups:
        estimate = self.get_context_estimate(self._build_context(2**self._rotation_bits))
        estimate.extend_to(int(ESTIMATED_VOCABULARY_FRACTION * self.permutation_size))
        estimate.collect_evidence(SEED_COUNT)
        return self._complete_keys(
            seed_search.iter_matching_seeds(
                self.checkpoint_name,
                lambda indices: estimate.filter_seeds(self._rotate_left(indices), self.permutation_size, SEED_COUNT),
            )
        )

    @cached_property
    def _rotation_bits(self) -> int:
        """The largest r for which a context with n = 2^r can be sent, or 0."""
        exponents = reversed(range(1, (self.permutation_size - 1).bit_length()))
        return next((exponent for exponent in exponents if self._build_context(2**exponent)), 0)

    def _rotate_left(self, indices: np.ndarray) -> np.ndarray:
        """Map uint32 `indices` to seeds in order of the key's top bits, so that a 63-bit key is in the first half."""
        return indices << self._rotation_bits | indices >> (32 - self._rotation_bits)

    def _complete_keys(self, seeds: Iterable[int]) -> CandidateGroups:
        max_sum = self.context_width * (self.permutation_size - 1)
        for seed in seeds:
            if (key := complete_key(seed, self._rotation_bits, max_sum, self._build_context, self._find_seed)) is None:
                raise self.build_inconsistency_error()
            yield [KeyTimesSum(key, self.permutation_size, self.context_width)]

    def _find_seed(self, context_sum: int, seeds: np.ndarray) -> int | None:
        return self.get_context_estimate(self._build_context(context_sum)).find_seed(seeds, self.permutation_size)

    def _build_context(self, context_sum: int) -> list[int]:
        """Return a context that can be sent and whose ids add up to `context_sum`, or an empty list."""
        mean_id, filler_count = context_sum // self.context_width, self.context_width - 1
        for filler in range(mean_id, -1, -1)[: MAX_FILLER_ATTEMPTS if filler_count else 1]:
            context = [filler] * filler_count + [context_sum - filler * filler_count]
            if context[-1] < self.permutation_size and self.build_prefixes(context):
                return context
        return []


def complete_key(
    seed: int,
    rotation_bits: int,
    max_sum: int,
    can_send_sum: Callable[[int], object],
    find_seed: Callable[[int, np.ndarray], int | None],
) -> int | None:
    """Return a key that gives the true seed for every n up to `max_sum`, from the `seed` at n = 2^`rotation_bits`.

    `find_seed(n, seeds)` returns the member of `seeds` that the endpoint uses at n. If there is none, so is the result.
    """
    top_bits, shift = seed % 2**rotation_bits, 64 - rotation_bits
    min_key, max_key = top_bits << shift, min((top_bits + 1) << shift, MODULUS) - 1
    low_bits = (seed >> rotation_bits) + (np.arange(2**rotation_bits) << (32 - rotation_bits))  # All possible values.
    n = next(filter(can_send_sum, range(1, max_sum + 1, 2)), None)
    while n:
        wrap_counts = np.arange(min_key * n // MODULUS, max_key * n // MODULUS + 1)
        seeds = (low_bits[:, None] * n + wrap_counts) % SEED_COUNT  # [low bits, wrap count]
        if (true_seed := find_seed(n, seeds.ravel())) is None:
            return None
        row, column = np.argwhere(seeds == true_seed)[0]
        low_bits, wrap_count = low_bits[row : row + 1], int(wrap_counts[column])
        min_key = max(min_key, -(-wrap_count * MODULUS // n))
        max_key = min(max_key, ((wrap_count + 1) * MODULUS - 1) // n)
        n = next(filter(can_send_sum, _iter_splitting_sums(min_key, max_key, max_sum)), None)
    return min_key + (int(low_bits[0]) - min_key) % SEED_COUNT


def _iter_splitting_sums(min_key: int, max_key: int, max_sum: int) -> Iterable[int]:
    """Yield values of n at which the keys from `min_key` to `max_key` do not all have the same wrap count."""
    for point in SPLIT_POINTS:
        n = ((min_key + point * (max_key - min_key)) / MODULUS).limit_denominator(max_sum).denominator
        if min_key * n // MODULUS < max_key * n // MODULUS:
            yield n
