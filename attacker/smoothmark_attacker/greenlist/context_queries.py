"""Estimators that query the endpoint about a context just before the next token is sampled from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import log_ndtr

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.estimation.token_sampling import MAX_CHARACTER_TOKENS, sample_seed, sample_token_pieces
from smoothmark_attacker.greenlist.base import CandidateSet
from smoothmark_attacker.greenlist.completion_counts import (
    RESERVED_QUERIES,
    TRACKED_TOKEN_COUNT,
    GreenLogOdds,
    NgramCountEstimator,
    get_tracked_ids,
)
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.state import StateField

LOGIT_DIFFERENCE_STD = 1.0  # The standard deviation of the target's logit minus the reference's.
MAX_LOG_ODDS = 3.0  # That difference is heavy-tailed, so the evidence from one observation is clipped.
RANDOM_PREFIX_COUNT = 8  # Few enough for the endpoint's prefix cache to hold them.
INITIAL_BUDGET_FRACTION = 0.3  # This fraction of the lookups is available at the start, when every context is new.
MIN_UNCERTAINTY = 0.1  # A position with less uncertainty is not looked up.


@dataclass(frozen=True)
class ContextLookup:
    prefix: list[int]  # A random prefix, followed by the end of the generated text.
    token_ids: np.ndarray  # The candidates, in descending order of uncertainty.
    seed: int


class ContextQueryEstimator(NgramCountEstimator):
    """Looks up the most uncertain positions, at a rate that spreads the query budget over the run."""

    evidence_name: str
    queries_per_lookup = 1
    max_lookups_per_token = 2  # On average. More would add little.
    min_suffix_length = 4  # A candidate is returned only if it is likely, which takes a few tokens of the real text.
    state_fields: ClassVar = {
        "questions_in_hand": StateField("_available_lookups", float),
        "questions_per_token": StateField("_lookups_per_token", float),
    }

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        self._random_prefixes = attack.reference.sample_word_prefixes(RANDOM_PREFIX_COUNT)
        self.name = f"{'a list for each context' if self.context_width else 'one list'}, from {self.evidence_name}"

    def query_contexts(self, lookups: Sequence[ContextLookup], reference_logprobs: np.ndarray) -> list[GreenLogOdds]:
        """Return the evidence for each lookup. `reference_logprobs` is [lookup, vocabulary]."""
        raise NotImplementedError

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        lookup_count = min(query_budget / self.queries_per_lookup, self.max_lookups_per_token * planned_tokens)
        self._available_lookups = INITIAL_BUDGET_FRACTION * lookup_count
        self._lookups_per_token = (1 - INITIAL_BUDGET_FRACTION) * lookup_count / max(1, planned_tokens)

    def estimate_candidates(
        self, candidate_sets: Sequence[CandidateSet], generators: Sequence[np.random.Generator]
    ) -> list[np.ndarray]:
        self._available_lookups += self._lookups_per_token * len(candidate_sets)
        for _ in range(self.max_lookups_per_token):
            uncertainties = list(map(self._compute_uncertainties, candidate_sets))
            ranked_rows = sorted(range(len(candidate_sets)), key=lambda row: -uncertainties[row].sum())
            affordable_rows = ranked_rows[: self._count_affordable_lookups()]
            if rows := [row for row in affordable_rows if uncertainties[row].sum() > MIN_UNCERTAINTY]:
                lookups = [self._build_lookup(candidate_sets[row], uncertainties[row], generators[row]) for row in rows]
                reference_logprobs = self.attack.reference.logprobs([lookup.prefix for lookup in lookups])
                for row, evidence in zip(rows, self.query_contexts(lookups, reference_logprobs), strict=True):
                    self.add_evidence(candidate_sets[row].prefix, *evidence)
                self._available_lookups -= len(rows)
        return super().estimate_candidates(candidate_sets, generators)

    def compute_bias_log_odds(self, biases: np.ndarray) -> np.ndarray:
        """Return log likelihood ratios from logit differences whose mean is 0 if red and δ if green."""
        variance = LOGIT_DIFFERENCE_STD**2 + self.attack.allowances.logprob_std**2
        return (self.delta * (biases - self.delta / 2) / variance).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)

    def _count_affordable_lookups(self) -> int:
        """A lookup that must be repeated costs more than planned, so the request log's remaining queries also apply."""
        max_cost = self.queries_per_lookup * (1 + MAX_CHARACTER_TOKENS)
        remaining_queries = self.attack.request_log.remaining_queries - RESERVED_QUERIES
        return int(max(0, min(self._available_lookups, remaining_queries / max_cost)))

    def _compute_uncertainties(self, candidates: CandidateSet) -> np.ndarray:
        """Return each candidate's contribution to the position's uncertainty. The sum is at most 1."""
        prefix, token_ids, probabilities = candidates
        green_probability = self.estimate_green_probability(prefix, token_ids)
        return 4 * green_probability * (1 - green_probability) * probabilities * (1 - probabilities)

    def _build_lookup(
        self, candidates: CandidateSet, uncertainties: np.ndarray, generator: np.random.Generator
    ) -> ContextLookup:
        random_prefix = self._random_prefixes[generator.integers(RANDOM_PREFIX_COUNT)]
        suffix = candidates.prefix[max(0, len(candidates.prefix) - max(self.context_width, self.min_suffix_length)) :]
        prefix = self.attack.retokenize(self.attack.build_prompt_ids(random_prefix + suffix))
        return ContextLookup(prefix, candidates.token_ids[np.argsort(-uncertainties)], sample_seed(generator))


class ChosenLogitEstimator(ContextQueryEstimator):
    evidence_name = "the logits of chosen tokens"
    min_suffix_length = 0

    def query_contexts(self, lookups: Sequence[ContextLookup], reference_logprobs: np.ndarray) -> list[GreenLogOdds]:
        token_count = min(TRACKED_TOKEN_COUNT, self.attack.allowances.group_size + 1)
        queries = [([lookup.prefix], lookup.token_ids[:token_count].tolist()) for lookup in lookups]
        evidence = []
        for lookup, logits, logprobs in zip(lookups, self.attack.reader.read(queries), reference_logprobs, strict=True):
            token_ids = lookup.token_ids[:token_count]
            differences = logits[0] - logprobs[token_ids]
            biases = differences - differences.mean() + self.gamma * self.delta
            evidence.append((token_ids, self.compute_bias_log_odds(biases)))
        return evidence


class TopLogprobEstimator(ContextQueryEstimator):
    evidence_name = "top logprobs"

    def query_contexts(self, lookups: Sequence[ContextLookup], reference_logprobs: np.ndarray) -> list[GreenLogOdds]:
        requests = [TopLogprobsRequest(lookup.prefix) for lookup in lookups]
        responses = self.attack.reader.look(requests, self.attack.allowances.top_k)
        evidence = []
        for top, red_logprobs in zip(responses, reference_logprobs + np.log(self.parameters.red_rate), strict=True):
            present_log_odds = self.compute_bias_log_odds(top.logprobs - red_logprobs[top.tokens])
            # A token outside the top K is censored: only its expected distance below the K-th token is informative.
            absent_ids = np.setdiff1d(get_tracked_ids(red_logprobs), top.tokens)
            z = (top.logprobs.min(initial=0) - red_logprobs[absent_ids]) / LOGIT_DIFFERENCE_STD
            absent_log_odds = (log_ndtr(z - self.delta / LOGIT_DIFFERENCE_STD) - log_ndtr(z)).clip(-MAX_LOG_ODDS)
            evidence.append((np.r_[top.tokens, absent_ids], np.r_[present_log_odds, absent_log_odds]))
        return evidence


class SampleCountEstimator(ContextQueryEstimator):
    evidence_name = "drawn tokens"
    sample_count = 8
    max_lookups_per_token = 1

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        self.queries_per_lookup = self.sample_count * attack.endpoint.min_reply_tokens

    def query_contexts(self, lookups: Sequence[ContextLookup], reference_logprobs: np.ndarray) -> list[GreenLogOdds]:
        requests = [CompletionRequest([lookup.prefix] * self.sample_count, seed=lookup.seed) for lookup in lookups]
        return [
            self.compute_sample_log_odds(logprobs, [token_ids[0] for token_ids in samples if token_ids])
            for logprobs, samples in zip(reference_logprobs, sample_token_pieces(self.attack, requests), strict=True)
        ]


class KeyedSampleEstimator(SampleCountEstimator):
    """For schemes in which the key selects the sample, so that repeating a prefix gives no new evidence.

    After another random prefix the key selects another token, which may fit the text better.
    """

    sample_count = 1
    max_lookups_per_token = 4
