"""Removes a green-list watermark that is visible in logprobs: estimates the list, and subtracts δ from its tokens."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.method import TokenMethod
from smoothmark_attacker.removal.debiasing_sampler import DebiasingSampler
from smoothmark_attacker.state import StateField


class DebiasingAttack(TokenMethod):
    state_fields: ClassVar = {"strength_sums": StateField("_sampler.strength_solver.residual_sums")}
    state_children = ("_estimator",)

    def __init__(self, attack: Attack, estimator: GreenlistEstimator | None = None) -> None:
        """Without `estimator`, a subclass must call `set_estimator` before the first token is sampled."""
        super().__init__(attack)
        if estimator:
            self.set_estimator(estimator)

    def set_estimator(self, estimator: GreenlistEstimator) -> None:
        self._estimator, self._sampler = estimator, DebiasingSampler(self.attack, estimator)
        self.queries_per_token = estimator.queries_per_token

    def prepare(self, planned_tokens: int) -> None:
        self._estimator.prepare(planned_tokens, self.attack.request_log.remaining_queries)

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        return self._sampler.sample_next_tokens(prefixes, generators, temperatures)

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        return self._sampler.compute_effective_logits(prefixes)

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        """Return None if a green token is revealed only under `logit_bias`, which the evaluator's logits lack."""
        return None if self._estimator.uses_logits and self._estimator.top_candidates_only else self.logits(prefixes)

    def get_green_scores(self) -> np.ndarray | None:
        return self._estimator.scores

    def get_summary(self) -> dict[str, Any]:
        estimator = self._estimator
        summary = {"route": f"{self.attack.allowances.access}; {estimator.name}", "delta": estimator.delta}
        return summary | ({"gamma": estimator.gamma, "shift": self._sampler.effective_delta} if estimator.delta else {})
