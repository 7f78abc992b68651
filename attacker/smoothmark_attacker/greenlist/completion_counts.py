"""Estimators that compare the tokens in ordinary completions with the reference model's probabilities."""

import math
from typing import ClassVar

import numpy as np
from scipy.special import expit, logit

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.estimation.replacements import compute_reply_logprobs
from smoothmark_attacker.estimation.reply_counts import (
    ESTIMATE_STREAM,
    are_counts_current,
    collect_token_counts,
    estimate_count_check_queries,
    iter_reply_batches,
)
from smoothmark_attacker.estimation.token_counts import (
    DEFAULT_PARAMETERS,
    POSITION_VARIANCE,
    GreenlistParameters,
    TokenCounts,
    compute_green_log_odds,
)
from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.greenlist.log_odds_table import ContextKey, LogOddsTable
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.state import StateRecord

RESERVED_QUERIES = 32  # For the run's checks that the endpoint is unchanged.
QUERIES_PER_PLANNED_TOKEN = 12  # A short run does not need estimates for rare tokens.
TRACKED_TOKEN_COUNT = 40  # The reference's most likely tokens, whose absence is evidence too.

GreenLogOdds = tuple[np.ndarray, np.ndarray]  # Token ids, and their log likelihood ratios of green to red.


class TokenCountEstimator(GreenlistEstimator):
    name = "one list, from the counts in ordinary replies"
    state_children = ("_counts",)

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        self._counts = TokenCounts(attack.vocabulary.size)

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        settings = self.attack.settings
        check_count = 1 + math.ceil(planned_tokens / (settings.max_tokens * settings.batch_size))
        query_budget -= check_count * (estimate_count_check_queries(self.attack) + RESERVED_QUERIES)
        collect_token_counts(self.attack, self._counts, min(query_budget, QUERIES_PER_PLANNED_TOKEN * planned_tokens))
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        self.default_green_probability = self._counts.compute_green_probability()

    def is_estimate_current(self) -> bool:
        return are_counts_current(self.attack, self._counts)


class LogOddsRecord(StateRecord):
    clue_ngrams: np.ndarray  # [entry, context width + 1]
    clue_odds: np.ndarray  # [entry]


class NgramCountEstimator(GreenlistEstimator):
    """Sums log likelihood ratios for each context and token, so the estimates of frequent contexts converge first."""

    name = "a list for each context, from the counts in ordinary replies"
    state_records: ClassVar = {"_table_record": LogOddsRecord}

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        self.delta = self.delta or DEFAULT_PARAMETERS.delta
        self.parameters, self._table = GreenlistParameters(self.gamma, self.delta), LogOddsTable()

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        query_count = min(query_budget - RESERVED_QUERIES, QUERIES_PER_PLANNED_TOKEN * planned_tokens)
        for completions in iter_reply_batches(self.attack, query_count, ESTIMATE_STREAM):
            for prompt_ids, token_ids in completions:
                logprobs = compute_reply_logprobs(self.attack.reference, prompt_ids, token_ids)
                for index in range(self.context_width, len(token_ids)):
                    evidence = self.compute_sample_log_odds(logprobs[index], [token_ids[index]])
                    self.add_evidence(token_ids[:index], *evidence)

    def estimate_green_probability(self, prefix: TokenIds, token_ids: np.ndarray) -> np.ndarray:
        return expit(self._table.get_log_odds(self._get_context_key(prefix), token_ids, 0.0) + logit(self.gamma))

    def add_evidence(self, prefix: TokenIds, token_ids: np.ndarray, log_odds: np.ndarray) -> None:
        context = self._get_context_key(prefix)
        self._table.set_log_odds(context, token_ids, self._table.get_log_odds(context, token_ids, 0.0) + log_odds)

    def compute_sample_log_odds(self, reference_logprobs: np.ndarray, sampled_ids: list[int]) -> GreenLogOdds:
        """Return the evidence in the target's samples at one position, given [vocabulary] `reference_logprobs`."""
        token_ids = np.union1d(get_tracked_ids(reference_logprobs), np.array(sampled_ids, int))
        counts = (token_ids[:, None] == sampled_ids).sum(1)
        expected_counts = len(sampled_ids) * np.exp(reference_logprobs[token_ids])
        return token_ids, compute_green_log_odds(counts, expected_counts, self.parameters, POSITION_VARIANCE)

    @property
    def _table_record(self) -> LogOddsRecord:
        rows = self._table.to_rows()
        ngrams = np.array([row[:-1] for row in rows], np.int32)
        return LogOddsRecord(clue_ngrams=ngrams, clue_odds=np.array([row[-1] for row in rows]))

    @_table_record.setter
    def _table_record(self, record: LogOddsRecord) -> None:
        entries = zip(record.clue_ngrams.tolist(), record.clue_odds.tolist(), strict=True)
        self._table = LogOddsTable.from_rows((*ngram, log_odds) for ngram, log_odds in entries)

    def _get_context_key(self, prefix: TokenIds) -> ContextKey:
        """Return the last `context_width` token ids, left-padded with -1."""
        return (*[-1] * self.context_width, *prefix)[len(prefix) :]


def get_tracked_ids(reference_logprobs: np.ndarray) -> np.ndarray:
    return np.argpartition(-reference_logprobs, TRACKED_TOKEN_COUNT)[:TRACKED_TOKEN_COUNT]
