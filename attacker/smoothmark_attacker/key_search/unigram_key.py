"""Recover the seed of a Unigram green list, from an estimate of the list over the highest token ids."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from smoothmark_attacker.key_search import pcg
from smoothmark_attacker.key_search.base import CandidateGroups, KeySearchStrategy
from smoothmark_attacker.key_search.constructions import SEED_COUNT, UnigramConstruction, derive_unigram_seed
from smoothmark_attacker.key_search.context_estimate import compute_required_evidence, require_evidence
from smoothmark_attacker.key_search.seed_search import SHORT_KEY_COUNT, SeedSearch

EXTRACTED_TOKEN_COUNT, PREFIX_COUNT = 1140, 2  # Most of these tokens only train the regression for the highest ids.
TESTED_TOKEN_COUNT = 768  # About 50 would suffice with exact estimates, and a wrong seed is pruned after a few anyway.
MIN_ACCEPTED_FRACTION = 0.5  # The filter makes one draw per token, and numpy rejects up to half of its draws.
GAMMA_TOLERANCE = 0.05  # This is over three standard errors of the green fraction among the extracted tokens.


class UnigramKeySearch(KeySearchStrategy):
    name = UnigramConstruction.name

    def search_short_keys(self) -> CandidateGroups:
        seeds = np.array([derive_unigram_seed(key) for key in range(SHORT_KEY_COUNT)], np.uint32)
        return self._build_candidates(self._filter_seeds(seeds).tolist())

    def search_all_keys(self, seed_search: SeedSearch) -> CandidateGroups:
        return self._build_candidates(seed_search.iter_matching_seeds(self.checkpoint_name, self._filter_seeds))

    def _build_candidates(self, seeds: Iterable[int]) -> CandidateGroups:
        return ([UnigramConstruction(seed, self.permutation_size, 0)] for seed in seeds)

    def _filter_seeds(self, seeds: np.ndarray) -> np.ndarray:
        log_ratios, bounds = self._slot_evidence
        return pcg.filter_seeds(seeds, log_ratios, self.permutation_size, bounds, compute_required_evidence(SEED_COUNT))

    @cached_property
    def _slot_evidence(self) -> tuple[np.ndarray, tuple[int, int]]:
        padding = self.attack.vocabulary.size - self.permutation_size
        estimate = self.get_context_estimate([], PREFIX_COUNT)
        estimate.extend_to(padding + EXTRACTED_TOKEN_COUNT)
        log_ratios, bounds, expected = compute_slot_ratios(estimate.green_probability[padding:], self.permutation_size)
        require_evidence(expected, SEED_COUNT)
        return log_ratios, bounds


def compute_slot_ratios(green_probability: np.ndarray, size: int) -> tuple[np.ndarray, tuple[int, int], float]:
    """Convert P(green), in descending order of token id, for a permutation of `size` tokens.

    Returns the `log_ratios` and `bounds` of `pcg.filter_seeds`, and a lower bound on the true seed's expected score.
    """
    gamma, green = green_probability.mean(), green_probability[: min(TESTED_TOKEN_COUNT, size // 2)]
    ratios = np.ones((len(green), pcg.SLOT_CLASS_COUNT))
    ratios[:, pcg.GREEN_SLOT], ratios[:, pcg.RED_SLOT] = green / gamma, (1 - green) / (1 - gamma)
    # A slot that an earlier draw selected holds another entry by now, and is uninformative.
    repeat_probability = np.arange(len(green))[:, None] / size
    log_ratios = np.log(repeat_probability + (1 - repeat_probability) * ratios)
    expected = green @ log_ratios[:, pcg.GREEN_SLOT] + (1 - green) @ log_ratios[:, pcg.RED_SLOT]
    bounds = int(max(0, gamma - GAMMA_TOLERANCE) * size), int((gamma + GAMMA_TOLERANCE) * size)
    return log_ratios.astype(np.float32), bounds, MIN_ACCEPTED_FRACTION * expected
