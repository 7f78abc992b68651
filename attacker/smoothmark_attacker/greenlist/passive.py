"""Estimates a fixed green list without `logit_bias`, from the tokens that appear in the top logprobs."""

from typing import ClassVar

import numpy as np

from smoothmark_attacker.estimation.mixture import fit_mixture
from smoothmark_attacker.estimation.token_offsets import MIN_OBSERVATION_COUNT, estimate_token_offsets
from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.state import StateField

# Two positions are observed per planned token, up to a third of the query budget, and then clipped to these bounds.
POSITIONS_PER_TOKEN, BUDGET_DIVISOR, MIN_POSITIONS, MAX_POSITIONS = 2, 3, 1280, 10_000


class PassiveEstimator(GreenlistEstimator):
    name = "one green list, learnt by watching"
    queries_per_token = 8.0
    state_fields: ClassVar = {
        "green_probability": StateField("default_green_probability"),
        "estimates": StateField("_delta_and_gamma"),
    }

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        position_count = min(POSITIONS_PER_TOKEN * planned_tokens, query_budget / BUDGET_DIVISOR)
        fit = estimate_token_offsets(self.attack, int(np.clip(position_count, MIN_POSITIONS, MAX_POSITIONS)))
        offsets, counts = fit.offsets, fit.observation_counts
        mixture = fit.mixture or fit_mixture(offsets[counts >= MIN_OBSERVATION_COUNT], self.delta)
        # A rarely observed token has a noisier offset than the tokens that the mixture was fitted to.
        scale_factors = np.sqrt(1 + MIN_OBSERVATION_COUNT / 2 / counts.clip(1e-3))
        green_probability = np.where(
            counts > 0, mixture.compute_green_probability(offsets, scale_factors), mixture.gamma
        )
        self.default_green_probability = green_probability.astype(np.float32)
        self.delta, self.gamma = mixture.delta, mixture.gamma

    @property
    def _delta_and_gamma(self) -> np.ndarray:
        return np.array([self.delta, self.gamma])

    @_delta_and_gamma.setter
    def _delta_and_gamma(self, values: np.ndarray) -> None:
        self.delta, self.gamma = values.tolist()
