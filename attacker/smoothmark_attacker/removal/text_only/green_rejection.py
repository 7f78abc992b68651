"""Removal of a fixed green list by rejection sampling: sample until a token is probably red.

Every sample is also added to the token counts, so estimating the green list costs no extra queries. A rare token never
gets a reliable estimate, and is probably green if it is sampled. Common tokens must therefore be red more often than
in unwatermarked text, by the amount that compensates for this.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy.special import expit

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.estimation.reply_counts import are_counts_current, collect_token_counts
from smoothmark_attacker.estimation.token_counts import DEFAULT_PARAMETERS, TokenCounts
from smoothmark_attacker.estimation.token_sampling import (
    MIN_REFERENCE_PROBABILITY,
    TokenPiece,
    sample_by_vote,
    sample_seed,
    sample_token_pieces,
)
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.state import StateField
from smoothmark_attacker.temperature import scale_logits
from smoothmark_shared.models.sampling import apply_top_p

WARM_UP_QUERIES = 512  # These estimate the most common tokens before the first one is generated.
SAMPLES_PER_ROUND = (1,) * 8 + (2,) * 8  # The sample count of each successive request for one token.
SUFFICIENT_WEIGHT = 0.3  # Sampling stops at this total weight. A token that is certainly red has weight 1.
MIN_EXPECTED_GAIN = 0.025  # The weight that one more sample must be expected to add.
# A green token's penalty in nats: its initial value, its limit, and its increase per excess green token.
INITIAL_PENALTY, MAX_PENALTY, PENALTY_FEEDBACK = 8.0, 12.0, 0.15
GAIN_DECAY_RATE = 0.4  # A higher penalty lowers every weight, so the required gain decays by this rate per nat.
TOP_P_EXPONENT = 0.5  # Widens top-p, which is applied after the watermark and so truncates red tokens first.
RARITY_EXPONENT = 0.5  # Known red tokens are common ones, so without this weight the text would lose its rare words.
TYPICAL_SAMPLES_PER_TOKEN = 8.0  # At γ = 0.5 and δ = 2.
REFIT_GROWTH_FACTOR = 1.5  # γ and δ are fitted again whenever the total count has grown by this factor.
EPSILON = np.float32(1e-30)  # At a low temperature, most probabilities underflow.


class GreenRejectionAttack(Method):
    needs = Need.CONTINUATION
    token_by_token = True
    state_fields: ClassVar = {
        "green_surplus": StateField("_green_surplus", float),
        "fitted_at": StateField("_total_at_last_fit", float),
    }
    state_children = ("_token_counts",)

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self._token_counts = TokenCounts(attack.vocabulary.size)
        self._green_surplus = 0.0  # The estimated green tokens generated so far, minus those of unwatermarked text.

    def prepare(self, planned_tokens: int) -> None:
        collect_token_counts(self.attack, self._token_counts, WARM_UP_QUERIES)
        self._total_at_last_fit = float(self._token_counts.counts.sum())
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        self.queries_per_token = TYPICAL_SAMPLES_PER_TOKEN * self._red_scarcity * self.attack.endpoint.min_reply_tokens

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        prefixes = [self.attack.retokenize(sequence.prompt + sequence.tokens) for sequence in drafts]
        generators = list(map(self.create_rng, drafts))
        penalty = float(np.clip(INITIAL_PENALTY + PENALTY_FEEDBACK * self._green_surplus, 0, MAX_PENALTY))
        temperatures = [sequence.temperature for sequence in drafts]
        reference = scale_logits(self.attack.reference.logprobs(prefixes), temperatures).softmax(-1).numpy() + EPSILON
        samples = self._sample_candidates(prefixes, generators, temperatures, reference, penalty)
        sampled_ids = [[piece[0] for piece in pieces] for pieces in samples]
        self._update_counts(reference, sampled_ids)
        green_probability, weights = self._token_counts.compute_green_probability(), self._compute_weights(penalty)
        selected_pieces = [
            sample_by_vote(pieces, weights[ids] * row[ids].clip(MIN_REFERENCE_PROBABILITY) ** -RARITY_EXPONENT, rng)
            for row, pieces, ids, rng in zip(reference, samples, sampled_ids, generators, strict=True)
        ]
        expected_green = apply_top_p(torch.from_numpy(reference), self.settings.top_p).numpy() @ green_probability
        selected_green = green_probability[[piece[0] for piece in selected_pieces]]
        self._green_surplus += float(selected_green.sum() - expected_green.sum())
        return selected_pieces

    def get_green_scores(self) -> np.ndarray | None:
        return self._token_counts.compute_log_odds()

    def is_estimate_current(self) -> bool:
        return are_counts_current(self.attack, self._token_counts)

    @property
    def _red_scarcity(self) -> float:
        """The factor by which red tokens are rarer than under the default γ and δ, which the constants assume."""
        return max(1.0, DEFAULT_PARAMETERS.red_rate / self._token_counts.parameters.red_rate)

    def _compute_weights(self, penalty: float) -> np.ndarray:
        """Return [vocabulary] weights. The prior is 1/2, not γ: even at a low γ, a sampled token is probably green."""
        return np.exp(-penalty * expit(self._token_counts.compute_log_odds()))

    def _sample_candidates(
        self,
        prefixes: list[list[int]],
        generators: list[np.random.Generator],
        temperatures: list[float],
        reference: np.ndarray,
        penalty: float,
    ) -> list[list[TokenPiece]]:
        """Sample after each prefix while another sample is worth its query. `reference` is [prefix, vocabulary]."""
        scarcity = self._red_scarcity
        top_p = self.settings.top_p ** (TOP_P_EXPONENT / scarcity)
        min_gain = MIN_EXPECTED_GAIN * np.exp(GAIN_DECAY_RATE * (INITIAL_PENALTY - penalty)) / scarcity
        weights, watermarked = self._compute_weights(penalty), reference * self._token_counts.compute_rates()
        samples: list[list[TokenPiece]] = [[] for _ in prefixes]
        rows = list(range(len(prefixes)))
        for count in SAMPLES_PER_ROUND:
            sample_count = round(count * scarcity)
            requests = [
                CompletionRequest(
                    [prefixes[row]] * sample_count,
                    seed=sample_seed(generators[row]),
                    temperature=temperatures[row],
                    top_p=top_p,
                )
                for row in rows
            ]
            for row, pieces in zip(rows, sample_token_pieces(self.attack, requests), strict=True):
                samples[row] += filter(None, pieces)
            rows = [row for row in rows if _estimate_sample_gain(samples[row], watermarked[row], weights) > min_gain]
        return samples

    def _update_counts(self, reference: np.ndarray, sampled_ids: list[list[int]]) -> None:
        self._token_counts.add_samples(reference, sampled_ids)
        if (total := float(self._token_counts.counts.sum())) > REFIT_GROWTH_FACTOR * self._total_at_last_fit:
            self._token_counts.fit_parameters()
            self._total_at_last_fit = total


def _estimate_sample_gain(samples: list[TokenPiece], watermarked: np.ndarray, weights: np.ndarray) -> float:
    """Return the weight that one more sample is expected to add.

    `watermarked` is the estimate of the endpoint's distribution, and `weights` has each token's weight. Both are
    [vocabulary]. By the Good-Turing estimator, the probability of a new token is the fraction of tokens seen once.
    """
    if not samples:
        return np.inf
    seen_ids, counts = np.unique([piece[0] for piece in samples], return_counts=True)
    if weights[seen_ids] @ counts >= SUFFICIENT_WEIGHT:
        return 0.0
    unseen = watermarked.copy()
    unseen[seen_ids] = 0
    return float(min(1, ((counts == 1).sum() + 0.5) / len(samples)) * (unseen @ weights) / unseen.sum())
