"""Estimates a context-dependent green list from logits extracted after random prefixes that end in the same context."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy.special import expit, logit

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.greenlist.base import DecodingStep, TokenLogprobs
from smoothmark_attacker.greenlist.log_odds_table import ContextKey, LogOddsTable
from smoothmark_attacker.greenlist.logit_difference_model import LogitDifferenceModel, LogitFeatures
from smoothmark_attacker.greenlist.online import OnlineEstimator, to_batch
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.state import StateField
from smoothmark_shared import defaults
from smoothmark_shared.models.sampling import create_rng

EMBEDDING_COMPONENT_COUNT = 32  # More components improve accuracy by about 2% and are slower to fit.
# A smaller δ needs more random prefixes: 3 at δ = 2 and 5 at δ = 1. More gain little, as their noise is correlated.
PREFIX_COUNT_TIMES_DELTA, MIN_PREFIX_COUNT, MAX_PREFIX_COUNT = 4.8, 2, 6
PREFIXES_PER_NOISE_VARIANCE = 8  # Additional prefixes per unit of variance in the returned logprobs.
MAX_UNCACHED_FRACTION = 0.03  # No logits are extracted if the table misses at most this fraction of the top-K mass.
PROBABILITY_EPSILON = 1e-6  # Keeps log odds finite.
# Approximate costs per generated token: queries for the top K and for tail samples, and rounds of logit extraction.
SAMPLING_QUERIES_PER_TOKEN, EXTRACTIONS_PER_TOKEN = 3.0, 1.4
MAX_CACHED_CONTEXTS = 8192  # Frequent contexts occur early, and the limit keeps checkpoints small.
OFFSET_PRIOR_WEIGHT = 2.0  # The noise of one observation has about twice the variance of the token offsets.
TABLE_ROW_DTYPE = [("key", "i8"), ("token", "i4"), ("odds", "f8")]


class ContextualEstimator(OnlineEstimator):
    """Caches estimates by context, and learns each token's offset: its mean residual over all contexts."""

    name = "a green list for each context, read on demand"
    tail_batch_size = 8
    model: LogitDifferenceModel
    state_fields: ClassVar = {
        "memory": StateField(
            "_table",
            encode=lambda table: np.array(table.to_rows(), TABLE_ROW_DTYPE),
            decode=lambda rows: LogOddsTable.from_rows(rows.tolist()),
        ),
        # Format 1 stored no token offsets.
        "habit_sums": StateField("_offset_sums", optional=True),
        "sightings": StateField("_observation_counts", optional=True),
    }

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        capabilities = attack.allowances
        group_size = capabilities.top_k - 1
        # The anchor token plus a whole number of groups of K − 1.
        self.top_k = 1 + group_size * ((defaults.MAX_LOGPROBS - 1) // group_size if capabilities.can_paginate else 1)
        prefix_count = min(max(math.ceil(PREFIX_COUNT_TIMES_DELTA / self.delta), MIN_PREFIX_COUNT), MAX_PREFIX_COUNT)
        prefix_count += min(MAX_PREFIX_COUNT, round(PREFIXES_PER_NOISE_VARIANCE * capabilities.logprob_std**2))
        self._random_prefixes = list(map(attack.build_prompt_ids, attack.reference.sample_long_prefixes(prefix_count)))
        queries_per_extraction = prefix_count * max(1, capabilities.queries_per_logit * self.top_k)
        self.queries_per_token = SAMPLING_QUERIES_PER_TOKEN + EXTRACTIONS_PER_TOKEN * queries_per_extraction
        self._embeddings = attack.reference.embedding_components[:, :EMBEDDING_COMPONENT_COUNT]
        self.model = LogitDifferenceModel(prefix_count, self._embeddings.shape[1], self.delta, self.gamma)
        self.default_green_probability = (create_rng(0).random(attack.vocabulary.size) < self.gamma).astype(np.float32)
        self._table = LogOddsTable()
        self._offset_sums, self._observation_counts = np.zeros((2, attack.vocabulary.size), np.float32)

    def estimate_green_probability(self, prefix: TokenIds, token_ids: np.ndarray) -> np.ndarray:
        prior_log_odds = logit(self.gamma) + self.delta / 2  # A token that the target ranks highly is more often green.
        return expit(self._table.get_log_odds(self._get_context_key(prefix), token_ids, prior_log_odds))

    def estimate_top_tokens(self, steps: Sequence[DecodingStep]) -> list[np.ndarray]:
        uncached_steps = [step for step in steps if self.has_context(step) and self._is_top_k_uncached(step)]
        self._extract_top_features(uncached_steps)
        self.update_model(uncached_steps)
        return [self._compute_posterior(step, step.top_logprobs.tokens, step.features) for step in steps]

    def estimate_tail_tokens(self, steps: Sequence[DecodingStep], samples: Sequence[TokenLogprobs]) -> list[np.ndarray]:
        rows = [
            row
            for row, step in enumerate(steps)
            if self.has_context(step) and self._get_uncached_mask(step, samples[row][0]).any()
        ]
        # Extract the top-K tokens first: their logit differences estimate the position's intercept.
        self._extract_top_features([steps[row] for row in rows if not steps[row].features])
        features = self._extract_features([steps[row] for row in rows], [samples[row] for row in rows])
        features_by_row = dict(zip(rows, features, strict=True))
        return [
            self._compute_posterior(step, samples[row][0], features_by_row.get(row, ()))
            for row, step in enumerate(steps)
        ]

    def _get_context_key(self, prefix: TokenIds) -> ContextKey:
        context = tuple(prefix[-self.context_width :])
        return (sum(context) if self.probe_result.additive else hash(context),)

    def _get_uncached_mask(self, step: DecodingStep, token_ids: np.ndarray) -> np.ndarray:
        return np.isnan(self._table.get_log_odds(self._get_context_key(step.prefix), token_ids))

    def _is_top_k_uncached(self, step: DecodingStep) -> bool:
        is_uncached = self._get_uncached_mask(step, step.top_logprobs.tokens)
        return bool(np.average(is_uncached, weights=np.exp(step.top_logprobs.logprobs)) > MAX_UNCACHED_FRACTION)

    def _build_query_prefixes(self, step: DecodingStep) -> list[list[int]]:
        """Return each random prefix, followed by a context that has the same green list as `step`."""
        context = list(step.prefix[-self.context_width :])
        if not self.probe_result.additive:
            return [self.attack.retokenize(prefix + context) for prefix in self._random_prefixes]
        # Other token ids with the same sum select the same list, and remove what the target predicts from the context.
        pair_sum, max_id = sum(context[-2:]), self.attack.vocabulary.size - 1
        grid = np.linspace(max(0, pair_sum - max_id), min(pair_sum, max_id), len(self._random_prefixes) + 2)
        return [
            [*prefix, *context[:-2], first_id, pair_sum - first_id]
            for prefix, first_id in zip(self._random_prefixes, grid[1:-1].astype(int).tolist(), strict=True)
        ]

    def _extract_top_features(self, steps: Sequence[DecodingStep]) -> None:
        top_tokens = [(step.top_logprobs.tokens, step.top_logprobs.logprobs) for step in steps]
        for step, features in zip(steps, self._extract_features(steps, top_tokens), strict=True):
            step.features = features

    def _extract_features(
        self, steps: Sequence[DecodingStep], requested_tokens: Sequence[TokenLogprobs]
    ) -> list[LogitFeatures]:
        """Query the logits of each step's requested tokens, which come with their logprobs after its real prefix."""
        if not steps:
            return []
        prefix_groups = list(map(self._build_query_prefixes, steps))
        # The top-1 token is the anchor of every extraction for a step, so that all of them share one intercept.
        queried_ids = [
            list(dict.fromkeys([int(step.top_logprobs.tokens[0]), *token_ids.tolist()]))
            for step, (token_ids, _) in zip(steps, requested_tokens, strict=True)
        ]
        with self.attack.request_log.enter_phase("colour"):
            target_logits = self.attack.reader.read(list(zip(prefix_groups, queried_ids, strict=True)))
        reference_logprobs = self.compute_reference_logprobs(prefix_groups)
        features = []
        for row, (step, (token_ids, logprobs)) in enumerate(zip(steps, requested_tokens, strict=True)):
            column_by_id = {token_id: column for column, token_id in enumerate(queried_ids[row])}
            columns = [column_by_id[token_id] for token_id in token_ids.tolist()]
            weights = self._observation_counts[token_ids] + np.float32(OFFSET_PRIOR_WEIGHT)
            step_features = LogitFeatures(
                target_logits=target_logits[row][:, columns].T.astype(np.float32),
                reference_logprobs=np.vstack(
                    [reference_logprobs[row][:, token_ids], step.reference_logprobs[token_ids]]
                ).T,
                embeddings=self._embeddings[token_ids],
                token_offsets=np.column_stack([self._offset_sums[token_ids] / weights, OFFSET_PRIOR_WEIGHT / weights]),
                logit_margins=(logprobs - step.top_logprobs.logprobs.min()).clip(0).astype(np.float32),
            )
            features.append(step_features)
        return features

    def _compute_posterior(
        self, step: DecodingStep, token_ids: np.ndarray, features: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """Return P(green) of `token_ids` from their `features`, or from the table if there are none."""
        if not self.has_context(step):
            return np.zeros(len(token_ids))
        if not features:
            return self.estimate_green_probability(step.prefix, token_ids)
        with torch.no_grad():
            posterior = self.model.compute_posterior(to_batch(features), to_batch(step.features))
        green_probability, residuals = (tensor[0].double().numpy() for tensor in posterior)
        if self.is_learning:
            # A cached token would repeat its observation, since the random prefixes and the context are the same.
            is_new = self._get_uncached_mask(step, token_ids)
            self._offset_sums[token_ids[is_new]] += (residuals + LogitFeatures(*features).token_offsets[:, 0])[is_new]
            self._observation_counts[token_ids[is_new]] += 1
            if (context := self._get_context_key(step.prefix)) in self._table or len(self._table) < MAX_CACHED_CONTEXTS:
                log_odds = logit(green_probability.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON))
                self._table.set_log_odds(context, token_ids, log_odds)
        return green_probability
