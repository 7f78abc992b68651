"""Exact green lists, computed from a recovered key."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.greenlist.base import CandidateSet, GreenlistEstimator
from smoothmark_attacker.key_search.keys import RecoveredKey
from smoothmark_attacker.probing.result import ProbeResult

MAX_CACHED_LISTS = 256  # The largest batch size.
MAX_SELF_HASH_CANDIDATES = 24  # Under Self-Hash, each candidate costs one permutation of the vocabulary.


class KeyEstimator(GreenlistEstimator):
    name = "every list, from the key"
    uses_logits = False
    state_records: ClassVar = {"key": RecoveredKey}

    def __init__(self, attack: Attack, key: RecoveredKey) -> None:
        parameters = key.model_dump(include={"context_width", "delta", "gamma", "entropy_gate"})
        super().__init__(attack, ProbeResult(head_only=key.top_candidates_only, **parameters))
        self.key, self._get_green_mask = key, lru_cache(MAX_CACHED_LISTS)(key.get_green_mask)
        self.is_estimated[:] = True

    def get_default_green_probability(self, prefix: TokenIds) -> np.ndarray:
        if self.top_candidates_only:
            return self.default_green_probability
        return self.estimate_green_probability(prefix, np.arange(self.attack.vocabulary.size))

    def estimate_green_probability(self, prefix: TokenIds, token_ids: np.ndarray) -> np.ndarray:
        context = tuple(prefix[max(0, len(prefix) - self.context_width) :])
        if self.top_candidates_only:
            return self.key.is_green(context, token_ids).astype(np.float32)
        return self._get_green_mask(context)[token_ids].astype(np.float32)

    def estimate_candidates(
        self, candidate_sets: Sequence[CandidateSet], generators: Sequence[np.random.Generator]
    ) -> list[np.ndarray]:
        """Return γ for the candidates that are too costly to compute, and after a prefix shorter than the context."""
        count = MAX_SELF_HASH_CANDIDATES if self.top_candidates_only else None
        estimates = [np.full(len(candidates.token_ids), self.gamma) for candidates in candidate_sets]
        for green_probability, (prefix, token_ids, _) in zip(estimates, candidate_sets, strict=True):
            if len(prefix) >= self.context_width:
                green_probability[:count] = self.estimate_green_probability(prefix, token_ids[:count])
        return estimates
