"""Baselines that sample from the reference model, alone or mixed with the target."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.reference_text import generate_reference_texts
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.declarations import Goal, Need
from smoothmark_attacker.logit_extraction import TopLogprobs, TopLogprobsRequest
from smoothmark_attacker.method import GenerationState, TokenMethod
from smoothmark_attacker.state import StateField

CALIBRATION_PREFIX_COUNT = 200
EPSILON = 1e-30


class ReferenceControl(TokenMethod):
    """Control: text from the reference model, which has neither the watermark nor the target's quality."""

    goal = Goal.CONTROL
    needs = Need.NOTHING
    depends_on = frozenset()
    queries_per_token = 0.0

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        return self.attack.reference.logprobs(prefixes)

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        self.token_by_token = self.attack.has_matching_reference
        if self.token_by_token:
            return super().continue_texts(drafts)
        return generate_reference_texts(self.attack, ReferenceControl(self.attack.with_reference_vocabulary()), drafts)

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        return self.logits(prefixes) if self.attack.has_matching_reference else None


class LogitAverageBaseline(TokenMethod):
    """The paper's naive baseline: the mean of the target's and the reference's logits."""

    needs = Need.CONTINUATION | Need.WHOLE_DISTRIBUTIONS
    depends_on = frozenset()

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self.queries_per_token = attack.queries_per_distribution

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        return (self.attack.whole(prefixes) + self.attack.reference.logprobs(prefixes)) / 2


class ConfidenceBaseline(TokenMethod):
    """The authors' later method: sample from the target where it is confident, and so hardly watermarked."""

    needs = Need.CONTINUATION | Need.LOGPROBS
    depends_on = frozenset()
    state_fields: ClassVar = {"range": StateField("_confidence_range")}

    def prepare(self, planned_tokens: int) -> None:
        prefixes = self.attack.reference.get_natural_prefixes(CALIBRATION_PREFIX_COUNT)
        requests = [TopLogprobsRequest(self.attack.build_prompt_ids(prefix)) for prefix in prefixes]
        confidences = list(map(_compute_confidence, self.attack.reader.look(requests)))
        self._confidence_range = np.array([min(confidences), max(confidences)])

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        target_weight, target, reference = self._compute_mixture(prefixes)
        uses_target = np.array([[generator.random()] for generator in generators]) < target_weight
        return self.sample_tokens(np.log(np.where(uses_target, target, reference) + EPSILON), generators, temperatures)

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        target_weight, target, reference = self._compute_mixture(prefixes)
        return np.log(target_weight * target + (1 - target_weight) * reference + EPSILON)

    def _compute_mixture(self, prefixes: Sequence[TokenIds]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the target's [prefix, 1] mixture weight, and each model's [prefix, vocabulary] top-K distribution."""
        top_logprobs = self.attack.reader.look([TopLogprobsRequest(prefix) for prefix in prefixes])
        reference = np.exp(self.attack.reference.logprobs(prefixes))
        target = np.zeros_like(reference)
        for row, top in enumerate(top_logprobs):
            target[row, top.tokens] = np.exp(top.logprobs)
            reference[row, reference[row] < np.partition(reference[row], -len(top.tokens))[-len(top.tokens)]] = 0
        target_weight = np.interp([[_compute_confidence(top)] for top in top_logprobs], self._confidence_range, [0, 1])
        return target_weight, target / target.sum(1, keepdims=True), reference / reference.sum(1, keepdims=True)


def _compute_confidence(top_logprobs: TopLogprobs) -> float:
    """Return the collision probability Σp² over the top-K tokens."""
    return float(np.exp(2 * top_logprobs.logprobs).sum())
