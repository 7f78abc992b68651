"""Rejection sampling of the token at one position.

Each trial selects the top K in proportion to its debiased weight, or the tail in proportion to its mass under the
endpoint. The top K yields a token immediately. The tail yields a proposal, which is accepted with probability e^−δ if
it is green, and a rejection starts a new trial. Every token is thus sampled in proportion to its debiased weight.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from smoothmark_attacker.greenlist.base import DecodingStep, TokenLogprobs
from smoothmark_shared.models.sampling import sample_tokens

MIN_TOP_K_PROBABILITY = 1e-6  # numpy's geometric distribution requires a positive probability.
MIN_PIVOT_RATIO = 1e-3  # Above temperature 1, a token this much rarer than the K-th is sampled too seldom.


def compute_acceptance_probability(
    step: DecodingStep, token_ids: np.ndarray, green_probability: np.ndarray, delta: float
) -> np.ndarray:
    """Return each token's debiasing factor, net of the `logit_bias` that the request already applied."""
    return np.exp(-delta * green_probability - step.get_logit_bias(token_ids))


@dataclass
class RejectionSampler:
    """All weights are on the scale of the probabilities that the endpoint returned."""

    step: DecodingStep
    generator: np.random.Generator
    weights: np.ndarray  # The debiased weights of the top-K tokens, 0 outside the nucleus.
    cutoff: float  # The smallest weight in the nucleus.
    tail_mass: float  # 0 if the nucleus lies within the top K.
    token_id: int | None = None  # The result.
    proposals: list[tuple[int, float]] = field(default_factory=list)  # Tail token ids with their logprobs.
    # A tail token of debiased weight w is also accepted with probability (w / pivot) ** exponent.
    exponent: float = 0.0
    pivot: float = 1.0

    def apply_temperature(self, inverse_temperature: float) -> None:
        """Sample in proportion to the debiased weights to the power of `inverse_temperature`.

        The pivot is the tail weight at which the additional acceptance probability is highest: the K-th probability
        below temperature 1, and the cutoff above it.
        """
        self.exponent, self.pivot = inverse_temperature - 1, float(np.exp(self.step.top_logprobs.logprobs.min()))
        if self.exponent < 0:
            self.pivot = max(self.cutoff, MIN_PIVOT_RATIO * self.pivot)
        self.pivot, max_weight = max(self.pivot, 1e-30), float(self.weights.max())
        self.weights = max_weight * (self.weights.astype(np.float64) / max_weight) ** inverse_temperature
        self.tail_mass *= float(
            np.exp(min(self.exponent * np.log(self.pivot / max_weight), -np.log(MIN_TOP_K_PROBABILITY)))
        )

    def propose_response_sample(self) -> None:
        """Use the token that the endpoint sampled along with the top logprobs as the first trial."""
        top, sample = self.step.top_logprobs, self.step.top_logprobs.drawn
        if sample and (ranks := np.flatnonzero(top.tokens == sample[0])).size:
            if self.generator.random() * np.exp(top.logprobs[ranks[0]]) < self.weights[ranks[0]]:
                self.token_id = sample[0]
        elif sample and self.tail_mass:
            self.proposals.append(sample)

    def sample_tail_count(self, max_count: int) -> int:
        """Return the number of consecutive trials that select the tail, up to `max_count`."""
        top_weight = self.weights.sum()
        top_probability = max(top_weight / (top_weight + self.tail_mass + 1e-30), MIN_TOP_K_PROBABILITY)
        return min(max_count, int(self.generator.geometric(top_probability)) - 1)

    def sample_from_top_tokens(self) -> None:
        # Sample by token id, since rounding errors can swap the ranks of two tokens.
        weights = np.zeros_like(self.step.reference_logprobs)
        weights[self.step.top_logprobs.tokens] = self.weights / self.weights.max()
        self.token_id = int(sample_tokens(torch.from_numpy(weights)[None], [self.generator]))

    def pop_feasible_proposals(self) -> TokenLogprobs:
        """Clear the proposals, and return those that would lie in the nucleus if they were red."""
        feasible = [(token_id, logprob) for token_id, logprob in self.proposals if np.exp(logprob) >= self.cutoff]
        self.proposals = []
        return np.array([token_id for token_id, _ in feasible]), np.array([logprob for _, logprob in feasible])

    def accept_proposal(
        self, token_ids: np.ndarray, logprobs: np.ndarray, green_probability: np.ndarray, delta: float
    ) -> None:
        """Set `token_id` to the first proposal, if any, that passes the acceptance test and lies in the nucleus."""
        acceptance = compute_acceptance_probability(self.step, token_ids, green_probability, delta)
        weights = np.exp(logprobs) * acceptance
        acceptance = acceptance * np.exp(np.minimum(0, self.exponent * np.log(weights / self.pivot + 1e-30)))
        is_accepted = (self.generator.random(len(token_ids)) < acceptance) & (weights >= self.cutoff)
        if is_accepted.any():
            self.token_id = int(token_ids[is_accepted.argmax()])
