"""Estimates a fixed green list: extracts the logits of frequent tokens in advance, and of other tokens on demand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.estimation.greenlist_regression import GreenlistRegression
from smoothmark_attacker.greenlist.base import DecodingStep, GreenlistEstimator, TokenLogprobs
from smoothmark_attacker.greenlist.smoothing_scores import TokenScores
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.state import NamedArrays, StateField
from smoothmark_shared.progress import show_progress

MIN_SCANNED_TOKENS = 768  # Fewer tokens are not enough to fit the regression.
FREQUENT_TOKEN_DIVISOR = (
    8  # The most frequent eighth of the scanned tokens has most of the mass, and gets more prefixes.
)
MAX_EXTRA_PREFIXES = 16
PREFIXES_PER_NOISE_VARIANCE = 8  # Additional prefixes per unit of variance in the returned logprobs.
MAX_BUDGET_FRACTION = 0.5  # The scan uses at most this fraction of the query budget.
TOKENS_PER_EXTRACTION = 4864  # A multiple of K − 1 for K = 5 and K = 20.


@dataclass(frozen=True)
class ScanBudget:
    """The size of the scan, which depends on how many queries a logit costs."""

    base_prefix_count: int  # For every scanned token.
    extra_prefix_count: int  # For the most frequent tokens at δ = 1. It is divided by δ².
    scanned_per_planned_token: float
    queries_per_token: float  # An approximation, for generation after the scan.
    min_logprob: float  # A top-K token that was not scanned is extracted only above this logprob.


GROUPED_BUDGET, SINGLE_TOKEN_BUDGET = ScanBudget(2, 20, 16, 2.0, -math.inf), ScanBudget(3, 6, 0.4, 8.0, math.log(0.01))


class VocabularyScanEstimator(GreenlistEstimator):
    name = "one green list, surveyed"
    scores: np.ndarray
    state_fields: ClassVar = {
        "order": StateField("_ids_by_frequency"),
        "stems": StateField("_random_prefixes", encode=np.array, decode=np.ndarray.tolist),
        "plan": StateField("_group_sizes"),  # [group, 2]: the prefix count and the token count of each regression.
        "logits": StateField("_logits"),  # [prefix, vocabulary], NaN where not extracted.
        "green_probability": StateField("default_green_probability"),
    }

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        self._budget = GROUPED_BUDGET if attack.allowances.can_extract_groups else SINGLE_TOKEN_BUDGET
        self.queries_per_token = self._budget.queries_per_token

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        """Extract many tokens after a few random prefixes, and then the most frequent tokens after more prefixes."""
        attack, budget = self.attack, self._budget
        base_count = budget.base_prefix_count + round(PREFIXES_PER_NOISE_VARIANCE * attack.allowances.logprob_std**2)
        extra_count = min(MAX_EXTRA_PREFIXES, math.ceil(budget.extra_prefix_count / self.delta**2))
        extra_count += base_count - GROUPED_BUDGET.base_prefix_count
        token_count = frequent_count = int(attack.reference.extractable_mask.sum())
        if queries_per_logit := attack.allowances.queries_per_logit:
            logits_per_token = base_count + extra_count / FREQUENT_TOKEN_DIVISOR
            affordable_count = MAX_BUDGET_FRACTION * query_budget / queries_per_logit / logits_per_token
            requested_count = min(planned_tokens * budget.scanned_per_planned_token, affordable_count)
            token_count = int(min(token_count, max(MIN_SCANNED_TOKENS, requested_count)))
            frequent_count = min(token_count, max(token_count // FREQUENT_TOKEN_DIVISOR, MIN_SCANNED_TOKENS // 2))
        self._ids_by_frequency = np.argsort(-attack.reference.token_frequencies)
        self._random_prefixes = attack.reference.sample_token_prefixes(base_count + extra_count)
        self._group_sizes = np.array([[base_count, token_count], [base_count + extra_count, frequent_count]])
        self._logits = np.full((base_count + extra_count, attack.vocabulary.size), np.nan, np.float32)
        logit_count = base_count * token_count + extra_count * frequent_count
        with show_progress("Scanning the vocabulary", logit_count, attack.format_query_count) as advance:
            for rows, count in ((slice(base_count), token_count), (slice(base_count, None), frequent_count)):
                for start in range(0, count, TOKENS_PER_EXTRACTION):
                    token_ids = self._ids_by_frequency[start : min(count, start + TOKENS_PER_EXTRACTION)]
                    advance(self._extract_logits(rows, token_ids))
        self.rebuild_derived_state()

    def estimate_top_tokens(self, steps: Sequence[DecodingStep]) -> list[np.ndarray]:
        self._estimate_new_tokens(
            [step.top_logprobs.tokens[step.top_logprobs.logprobs > self._budget.min_logprob] for step in steps]
        )
        return super().estimate_top_tokens(steps)

    def estimate_tail_tokens(self, steps: Sequence[DecodingStep], samples: Sequence[TokenLogprobs]) -> list[np.ndarray]:
        snapshot = None if self.is_learning else (self.default_green_probability.copy(), self.is_estimated.copy())
        self._estimate_new_tokens([token_ids for token_ids, _ in samples])
        green_probabilities = super().estimate_tail_tokens(steps, samples)
        if snapshot:
            self.default_green_probability, self.is_estimated = snapshot
        return green_probabilities

    def state(self) -> NamedArrays:
        """Add the scores, which `infer` returns and the paper's method can load."""
        return super().state() | TokenScores.from_scores(self.scores).to_arrays()

    def rebuild_derived_state(self) -> None:
        """Fit one regression per group, and score every token whose logits have been extracted."""
        self.scores = np.zeros_like(self.default_green_probability)
        self.is_estimated[:] = False
        self._base_regression, frequent_regression = [self._fit_group(*sizes) for sizes in self._group_sizes]
        self.delta, self.gamma = frequent_regression.mixture.delta, frequent_regression.mixture.gamma
        self.default_green_probability[~self.is_estimated] = self.gamma
        self._score_tokens(np.flatnonzero(~self.is_estimated & ~np.isnan(self._logits[0])))

    def _fit_group(self, prefix_count: int, token_count: int) -> GreenlistRegression:
        token_ids = self._ids_by_frequency[:token_count]
        prefixes = list(map(self.attack.build_prompt_ids, self._random_prefixes[:prefix_count]))
        regression = GreenlistRegression(
            self.attack.reference, prefixes, token_ids, self._logits[:prefix_count, token_ids], self.probe_result.delta
        )
        self._store_scores(regression, token_ids, regression.scores)
        return regression

    def _extract_logits(self, rows: slice, token_ids: np.ndarray) -> int:
        """Fill `_logits[rows, token_ids]`, relative to the most frequent token, and return the number of logits."""
        prefixes = list(map(self.attack.build_prompt_ids, self._random_prefixes[rows]))
        anchor_id = int(self._ids_by_frequency[0])
        other_ids = token_ids[token_ids != anchor_id]
        self._logits[rows, anchor_id] = 0
        self._logits[rows, other_ids] = self.attack.reader.read([(prefixes, [anchor_id, *other_ids.tolist()])])[0][
            :, 1:
        ]
        return len(prefixes) * len(token_ids)

    def _estimate_new_tokens(self, token_id_arrays: Sequence[np.ndarray]) -> None:
        token_ids = np.concatenate(token_id_arrays)
        if len(new_ids := np.unique(token_ids[~self.is_estimated[token_ids]])):
            with self.attack.request_log.enter_phase("colour"):
                self._extract_logits(slice(self._group_sizes[0, 0]), new_ids)
            self._score_tokens(new_ids)

    def _score_tokens(self, token_ids: np.ndarray) -> None:
        scores = self._base_regression.score_tokens(token_ids, self._logits[: self._group_sizes[0, 0], token_ids])
        self._store_scores(self._base_regression, token_ids, scores)

    def _store_scores(self, regression: GreenlistRegression, token_ids: np.ndarray, scores: np.ndarray) -> None:
        mixture = regression.mixture
        self.default_green_probability[token_ids] = mixture.compute_green_probability(scores)
        self.is_estimated[token_ids], self.scores[token_ids] = True, scores - mixture.red_mean - mixture.delta / 2
