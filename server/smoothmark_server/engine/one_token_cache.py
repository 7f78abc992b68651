"""Caches of next-token logits, which answer requests with `max_tokens=1` without a forward pass."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from smoothmark_server.engine.biased_distribution import (
    CACHED_TOP_K,
    BiasedDistribution,
    CachedDistribution,
    SteeredCandidates,
    summarize_logits,
)
from smoothmark_server.engine.logits_processors import BatchRow, apply_watermarks
from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.sampler import select_tokens
from smoothmark_server.engine.sequence import SamplingParams, SequenceState, TokenOutput
from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.sparse_steering import SparseSteering
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import BLOCK_SIZE, TruncationParams

MAX_RAW_LOGITS_ROWS = 64  # A client that resamples does so immediately, for the few texts that it is generating.

PrefixCacheKey = tuple[Watermark | None, tuple[int, ...]]


@dataclass
class CachedPrefix:
    sampling_distribution: CachedDistribution
    reported_distribution: CachedDistribution  # The source of the returned logprobs.
    # The model thread creates this for the first request that has a sampling watermark.
    steering: SparseSteering | None = None


class OneTokenCache:
    """Watermarked distributions, for greedy requests and for untruncated sampling at temperature 1.

    The model thread writes the cache, and the event loop reads it.
    """

    def __init__(self, vocab_size: int, logprob_policy: LogprobPolicy, max_bytes: int) -> None:
        self._logprob_policy, self._lock = logprob_policy, threading.Lock()
        entry_bytes = (4 * vocab_size + 8 * (CACHED_TOP_K + vocab_size // BLOCK_SIZE)) * (
            1 if logprob_policy.includes_watermark else 2
        )
        self._entries: LRUCache[PrefixCacheKey, CachedPrefix] = LRUCache(max(1, max_bytes // entry_bytes))

    def can_handle(self, sequence: SequenceState) -> bool:
        params, watermark = sequence.params, sequence.next_watermark
        if params.max_tokens != 1 or params.echo or params.repetition_penalty != 1 or sequence.suppresses_eos:
            return False
        if watermark and watermark.keeps_state:
            return False
        if len(params.bias_ids) and watermark and watermark.marks_last and watermark.reads_logits:
            return False  # The watermark's output would depend on the bias.
        fits_top_k = len(params.bias_ids) + (0 if params.full_logprobs else params.logprobs or 0) < CACHED_TOP_K
        if params.temperature == 0:
            return fits_top_k
        is_unmodified = params.temperature == 1 and params.truncation_params == TruncationParams()
        return is_unmodified and (fits_top_k or params.full_logprobs)

    def get_entry(self, sequence: SequenceState) -> CachedPrefix | None:
        with self._lock:
            return self._entries.get(_get_cache_key(sequence))

    def add_entries(self, sequences: Sequence[SequenceState], raw_logits: Tensor) -> list[CachedPrefix]:
        """Cache and return an entry for each sequence. `raw_logits` has the shape [sequence, vocabulary]."""
        watermarked = summarize_logits(apply_watermarks(list(map(BatchRow.from_sequence, sequences)), raw_logits))
        reported = watermarked if self._logprob_policy.includes_watermark else summarize_logits(raw_logits)
        entries = list(map(CachedPrefix, watermarked, reported))
        with self._lock:
            self._entries.update(zip(map(_get_cache_key, sequences), entries, strict=True))
        return entries

    def sample_outputs(self, sequences: Sequence[SequenceState], entries: Sequence[CachedPrefix]) -> list[TokenOutput]:
        """Sample one token from each entry. `sequences` must belong to one request, and so share their `params`."""
        for sequence, entry in zip(sequences, entries, strict=True):
            if entry.steering is None and (watermark := BatchRow.from_sequence(sequence).sampling_watermark):
                logits = entry.sampling_distribution.logits
                entry.steering = watermark.create_sparse_steering(sequence.prompt_token_ids, logits, CACHED_TOP_K)
        if outputs := self.try_sample_sparse(sequences, entries):
            return outputs
        params, rows = sequences[0].params, list(map(BatchRow.from_sequence, sequences))
        distributions = _apply_request_bias(entries, params)
        probabilities = np.exp(list(map(BiasedDistribution.get_full_logprobs, distributions)), dtype=np.float32)
        token_ids = select_tokens(rows, torch.from_numpy(probabilities), [sequence.rng for sequence in sequences])
        return self._build_outputs(token_ids.tolist(), entries, distributions, params)

    def try_sample_sparse(
        self, sequences: Sequence[SequenceState], entries: Sequence[CachedPrefix]
    ) -> list[TokenOutput] | None:
        """Like `sample_outputs`, but None if that needs a pass over the vocabulary. The event loop calls this."""
        params, rngs = sequences[0].params, (sequence.rng for sequence in sequences)
        distributions = _apply_request_bias(entries, params)
        if BatchRow.from_sequence(sequences[0]).sampling_watermark:
            steered = [
                candidates
                for distribution, entry in zip(distributions, entries, strict=True)
                if entry.steering and (candidates := distribution.apply_steering(entry.steering))
            ]
            if len(steered) < len(entries) or len(params.bias_ids) > CACHED_TOP_K:
                return None
            if params.temperature == 0:
                token_ids = list(map(SteeredCandidates.find_argmax, steered))
            else:
                token_ids = list(map(BiasedDistribution.sample_steered_token, distributions, steered, rngs))
        elif params.temperature == 0:
            token_ids = [int(distribution.get_top_logprobs(1)[0][0]) for distribution in distributions]
        else:
            token_ids = list(map(BiasedDistribution.sample_token, distributions, rngs))
        return self._build_outputs(token_ids, entries, distributions, params)

    def _build_outputs(
        self,
        token_ids: list[int],
        entries: Sequence[CachedPrefix],
        distributions: Sequence[BiasedDistribution],
        params: SamplingParams,
    ) -> list[TokenOutput]:
        if params.logprobs is None:
            return list(map(TokenOutput, token_ids))
        if not self._logprob_policy.includes_bias:
            distributions = [
                BiasedDistribution(entry.reported_distribution, params.bias_ids[:0], params.bias_values[:0])
                for entry in entries
            ]
        if params.full_logprobs:
            full_logprobs = map(BiasedDistribution.get_full_logprobs, distributions)
            return list(map(self._logprob_policy.build_full_output, token_ids, full_logprobs))
        top_ids, top_logprobs = zip(
            *(distribution.get_top_logprobs(params.logprobs) for distribution in distributions), strict=True
        )
        token_logprobs = list(map(BiasedDistribution.get_logprob, distributions, token_ids))
        return self._logprob_policy.build_outputs(*map(np.array, (token_ids, token_logprobs, top_ids, top_logprobs)))


class RawLogitsCache:
    """The model's logits for recent one-token requests that `OneTokenCache` cannot handle. Model thread only."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._logits: LRUCache[tuple[int, ...], Tensor] = LRUCache(MAX_RAW_LOGITS_ROWS)

    def compute_next_logits(
        self, sequences: Sequence[SequenceState], store_count: int, pending_ids: Tensor | None = None
    ) -> Tensor:
        """Return logits of shape [sequence, vocabulary]. Only the first `store_count` rows are added to the cache.

        `pending_ids` are the pending tokens of the leading sequences.
        """
        keys = {row: tuple(state.token_ids) for row, state in enumerate(sequences) if state.params.max_tokens == 1}
        hits = {row: self._logits[key] for row, key in keys.items() if key in self._logits}
        misses = [state.token_ids for row, state in enumerate(sequences) if row not in hits]
        if hits:
            computed = iter(self._runner.compute_next_logits(misses, pending_ids) if misses else ())
            logits = torch.stack([hits[row] if row in hits else next(computed) for row in range(len(sequences))])
        else:
            logits = self._runner.compute_next_logits(misses, pending_ids)
        new_rows = {key: row for row, key in keys.items() if row < store_count and row not in hits}
        self._logits.update((key, logits[row].clone()) for key, row in new_rows.items())
        return logits


def _apply_request_bias(entries: Sequence[CachedPrefix], params: SamplingParams) -> list[BiasedDistribution]:
    return [BiasedDistribution(entry.sampling_distribution, params.bias_ids, params.bias_values) for entry in entries]


def _get_cache_key(sequence: SequenceState) -> PrefixCacheKey:
    return sequence.next_watermark, tuple(sequence.prompt_token_ids)
