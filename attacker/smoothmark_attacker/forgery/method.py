"""Generates text with the reference model, biased toward the tokens that are estimated to be green."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.greenlist.base import CandidateSet, GreenlistEstimator
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.temperature import scale_probabilities
from smoothmark_shared.models.sampling import apply_top_p

GREEN_BIAS = 5.0  # The logit difference between P(green) = 1 and P(green) = 0.
INVERSE_TEMPERATURE = 1.15  # Offsets part of the perplexity that the bias adds.
# A small model tends to loop, and repeated n-grams add nothing to z, so a repetition this long is penalized.
REPETITION_LENGTH, REPETITION_PENALTY = 5, 1e-3
MAX_CANDIDATES = 512  # The nucleus is rarely larger.


class GreenBiasedGeneration(Method):
    goal = Goal.FORGE
    token_by_token = True
    queries_per_token = 0.0  # The estimator limits its own queries, so the texts are completed under any budget.
    state_children = ("_estimator",)

    def __init__(
        self, attack: Attack, estimator: GreenlistEstimator, max_queries: int, excluded_ids: Sequence[int] = ()
    ) -> None:
        """`excluded_ids` are never generated."""
        super().__init__(attack)
        self._excluded_ids = list(excluded_ids)
        self._estimator, self._max_queries = estimator, max_queries

    def prepare(self, planned_tokens: int) -> None:
        self._estimator.prepare(planned_tokens, max(0, self._max_queries - self.attack.request_log.queries))

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        prefixes = [sequence.prompt + sequence.tokens for sequence in drafts]
        probabilities = torch.from_numpy(self.attack.reference.logprobs(prefixes)).exp()
        probabilities[:, self._excluded_ids] = 0
        for row, sequence in zip(probabilities, drafts, strict=True):
            row[_find_repeating_ids(sequence.tokens, REPETITION_LENGTH)] *= REPETITION_PENALTY
        top = apply_top_p(probabilities, self.settings.top_p).topk(min(MAX_CANDIDATES, probabilities.shape[1]))
        candidate_sets = [
            CandidateSet(prefix, token_ids[weights > 0], weights[weights > 0])
            for prefix, token_ids, weights in zip(prefixes, top.indices.numpy(), top.values.numpy(), strict=True)
        ]
        generators = list(map(self.create_rng, drafts))
        estimates = self._estimator.estimate_candidates(candidate_sets, generators)
        return [[token_id] for token_id in map(self._sample_candidate, drafts, candidate_sets, estimates, generators)]

    def get_summary(self) -> dict[str, Any]:
        return {"route": self._estimator.name}

    def is_estimate_current(self) -> bool:
        return self._estimator.is_estimate_current()

    def _sample_candidate(
        self,
        sequence: GenerationState,
        candidates: CandidateSet,
        green_probability: np.ndarray,
        generator: np.random.Generator,
    ) -> int:
        # The temperature applies after top-p, so that a low one does not remove the green candidates.
        token_ids = candidates.token_ids
        weights = scale_probabilities(candidates.probabilities.astype(float), sequence.temperature)
        # A detector scores each n-gram once, so repeats keep their probability and the bias applies among the rest.
        is_new = ~np.isin(token_ids, _find_repeating_ids(sequence.tokens, self._estimator.context_width))
        biases = GREEN_BIAS * (green_probability - 0.5)
        if self._estimator.context_width == 0:
            # A frequent token is scored once, whereas avoiding it would lower the quality at every occurrence.
            biases /= 1 + self.attack.reference.token_frequencies[token_ids] * self.settings.max_tokens
        biased_weights = weights[is_new] ** INVERSE_TEMPERATURE * np.exp(biases[is_new])
        weights[is_new] = biased_weights * weights[is_new].sum() / (biased_weights.sum() + 1e-30)
        return int(generator.choice(token_ids, p=weights / weights.sum()))


def _find_repeating_ids(token_ids: list[int], context_width: int) -> list[int]:
    """Return the token ids that followed earlier occurrences of the last `context_width` tokens."""
    context = token_ids[len(token_ids) - context_width :]
    return [
        token_ids[index]
        for index in range(context_width, len(token_ids))
        if token_ids[index - context_width : index] == context
    ]
