"""Recover the key of MarkLLM's KGW, whose seed is key × table[context] mod V, for a vocabulary of V tokens.

There are only V green lists, so each context's seed is found by testing them all. The table is a permutation seeded
with the key's low 32 bits. Two contexts' seeds have the ratio of their table entries, whatever the key is mod V, and
the first entries come from the PRNG's first draws. That ratio filters the low 32 bits, and the key mod V follows.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from smoothmark_attacker.key_search import mt19937
from smoothmark_attacker.key_search.base import CandidateGroups, KeySearchStrategy
from smoothmark_attacker.key_search.constructions import KGW_CONSTRUCTIONS, SEED_COUNT, KgwConstruction, KgwTime
from smoothmark_attacker.key_search.seed_search import SHORT_KEY_COUNT, SeedSearch, build_seed_range

# Each context after the first determines about 15 of the 32 bits, or fewer if the key shares a factor with V.
CONTEXT_COUNT = 6


class KgwKeySearch(KeySearchStrategy):
    name = KgwTime.name

    def can_send_contexts(self) -> bool:
        return bool(self._constructions_by_indices)

    def matches_construction(self) -> bool | None:
        return self._find_context_seed(self._query_contexts[0]) is not None

    def search_short_keys(self) -> CandidateGroups:
        return self._complete_keys(self._filter_low_bits(build_seed_range(0, SHORT_KEY_COUNT)).tolist())

    def search_all_keys(self, seed_search: SeedSearch) -> CandidateGroups:
        return self._complete_keys(seed_search.iter_matching_seeds(self.checkpoint_name, self._filter_low_bits))

    @cached_property
    def _query_contexts(self) -> list[list[int]]:
        contexts = ([token] * self.context_width for token in range(mt19937.MAX_BATCHED_DRAWS))
        return [context for context in contexts if self.build_prefixes(context)][:CONTEXT_COUNT]

    @cached_property
    def _constructions_by_indices(self) -> dict[tuple[int, ...], list[type[KgwConstruction]]]:
        """The constructions, grouped by the contexts' table indices, whose first two indices the filter can reach."""
        groups: dict[tuple[int, ...], list[type[KgwConstruction]]] = {}
        for cls in KGW_CONSTRUCTIONS if len(self._query_contexts) == CONTEXT_COUNT else ():
            indices = tuple(cls.reduce_context(context) % self.permutation_size for context in self._query_contexts)
            if indices[0] < indices[1] < mt19937.MAX_BATCHED_DRAWS:
                groups.setdefault(indices, []).append(cls)
        return groups

    @cached_property
    def _context_seeds(self) -> np.ndarray:
        if None in (seeds := [self._find_context_seed(context) for context in self._query_contexts]):
            raise self.build_inconsistency_error()
        return np.array(seeds)

    def _find_context_seed(self, context: list[int]) -> int | None:
        size = self.permutation_size
        return self.get_context_estimate(context).find_seed(build_seed_range(0, size), size)

    def _filter_low_bits(self, low_bits: np.ndarray) -> np.ndarray:
        """Return the values of the key's low 32 bits under which the contexts' seeds have their entries' ratios."""
        matches, seeds, size = [], self._context_seeds, self.permutation_size
        for indices in self._constructions_by_indices:
            survivors = mt19937.filter_seeds_by_ratio(low_bits, size, indices[:2], tuple(seeds[:2].tolist()))
            products = self._compute_entries(survivors, indices)[:, :, None] * seeds % size  # [survivor, entry, seed]
            matches.append(survivors[(products == products.transpose(0, 2, 1)).all((1, 2))])
        return np.unique(np.concatenate(matches))

    def _compute_entries(self, low_bits: np.ndarray, indices: tuple[int, ...]) -> np.ndarray:
        return mt19937.compute_first_entries(low_bits, self.permutation_size, max(indices) + 1)[:, indices]

    def _complete_keys(self, matches: Iterable[int]) -> CandidateGroups:
        """Yield, for each value of the low 32 bits in `matches`, the keys that reproduce all the contexts' seeds."""
        size = self.permutation_size
        for low_bits in matches:
            keys = low_bits + SEED_COUNT * np.arange(size)
            keys = keys[np.unique(keys % size, return_index=True)[1]]  # The smallest key for each remainder.
            group: list[KgwConstruction] = []
            for indices, classes in self._constructions_by_indices.items():
                entries = self._compute_entries(np.array([low_bits], np.uint32), indices)
                consistent_keys = keys[(keys[:, None] % size * entries % size == self._context_seeds).all(1)]
                group += [cls(key, size, self.context_width) for key in consistent_keys.tolist() for cls in classes]
            yield group
