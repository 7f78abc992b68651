"""Recovers the watermark key, and then debiases with the exact green lists."""

from typing import Any, ClassVar

import numpy as np

from smoothmark_attacker.declarations import Need
from smoothmark_attacker.key_search.estimator import KeyEstimator
from smoothmark_attacker.key_search.keys import RecoveredKey
from smoothmark_attacker.key_search.search import KeySearcher
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.removal.debiasing import DebiasingAttack
from smoothmark_attacker.state import NamedArrays, StateField


class KeyRecoveryAttack(DebiasingAttack):
    """Recovers the key of a published green-list scheme, and subtracts δ exactly."""

    needs = Need.CONTINUATION | Need.LOGPROBS
    depends_on = frozenset({"max_seeds"})
    saves_inference = True
    state_fields: ClassVar = {"whole_search_seconds": StateField("_full_search_seconds", float, optional=True)}
    key: RecoveredKey
    _full_search_seconds: float | None = None  # The estimated duration of a search over all seeds.

    def prepare(self, planned_tokens: int) -> None:
        searcher = KeySearcher(self.attack, probe_watermark(self.attack))
        self._set_key(searcher.find_key())
        self._full_search_seconds = searcher.seed_search.estimated_total_seconds

    def load_estimate(self, estimate: NamedArrays) -> bool:
        if has_key := RecoveredKey.is_stored_in(estimate):
            self.restore(estimate)
        return has_key

    def get_green_scores(self) -> np.ndarray | None:
        return None if self.key.context_width or self.key.top_candidates_only else self.key.get_green_mask([]) - 0.5

    def get_summary(self) -> dict[str, Any]:
        summary = super().get_summary() | self.key.model_dump(include={"construction", "key_source", "context_width"})
        if self._full_search_seconds is not None:
            summary["whole_search_seconds"] = self._full_search_seconds
        return summary

    def restore(self, state: NamedArrays) -> None:
        self._set_key(RecoveredKey.from_arrays(state))
        super().restore(state)

    def _set_key(self, key: RecoveredKey) -> None:
        self.key = key
        self.set_estimator(KeyEstimator(self.attack, key))
