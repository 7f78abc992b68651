"""Continuous batching on one model thread. Each step schedules a batch, runs the model and samples.

With an asynchronous runner the steps are pipelined. A step queues its forward pass before the previous step's tokens
reach the host, so scheduling, detokenization and the watermark's host work all overlap the device's work.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.engine.kernel_check import prepare_kernels
from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.one_token_cache import CachedPrefix, OneTokenCache, RawLogitsCache
from smoothmark_server.engine.pending_outputs import PendingOutputs
from smoothmark_server.engine.sampler import Sampler
from smoothmark_server.engine.scheduler import Scheduler
from smoothmark_server.engine.sequence import SequenceState, TokenOutput
from smoothmark_server.engine.thread_limiter import ThreadLimiter
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks import Watermark
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import create_rng
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.vocabulary import Vocabulary

COST_DOUBLING_TOKENS = 1024  # At this context length, attention on a CPU costs as much as the linear layers.
MIN_PREFILL_CHUNK = 64  # A smaller chunk would be bound by reading the weights.
PROMPT_LOGPROBS_PER_STEP = 128  # Each position holds the logits of the full vocabulary.
ONE_TOKEN_CACHE_MB = 256  # About 1,300 prompts at GPT-2's vocabulary size.
ONE_TOKEN_CACHE_FRACTION = 0.25  # The maximum size relative to `cache_mb`, if that is set.

CacheSampler = Callable[[Sequence[SequenceState], Sequence[CachedPrefix]], list[TokenOutput] | None]

logger = logging.getLogger(__name__)


class PendingStep(NamedTuple):
    sequences: list[SequenceState]
    outputs: PendingOutputs

    def select_token_ids(self, sequences: Sequence[SequenceState]) -> Tensor:
        """Return the pending token of each of `sequences`, on the device."""
        if sequences == self.sequences:
            return self.outputs.token_ids
        rows, token_ids = {sequence: row for row, sequence in enumerate(self.sequences)}, self.outputs.token_ids
        return token_ids[to_device([rows[sequence] for sequence in sequences], token_ids.device)]


class Engine:
    """`noise_seed` seeds what no client may predict: the logprob noise, and the key that watermarks each sequence."""

    def __init__(
        self,
        runner: ModelRunner,
        vocabulary: Vocabulary,
        watermark: Watermark,
        settings: ServerSettings,
        noise_seed: int | None = None,
    ) -> None:
        self.runner, self.vocabulary, self.watermark, self.settings = runner, vocabulary, watermark, settings
        logprob_policy = LogprobPolicy(settings, noise_seed)
        self._key_rng = np.random.default_rng() if noise_seed is None else create_rng(noise_seed, 0)
        self._sampler = Sampler(logprob_policy, vocabulary.end_ids)
        prepare_kernels(watermark.key_watermarks[0], vocabulary.size, runner.device)
        self._pending_step: PendingStep | None = None
        cache_mb = min(ONE_TOKEN_CACHE_MB, (settings.cache_mb or math.inf) * ONE_TOKEN_CACHE_FRACTION)
        self._one_token_cache = OneTokenCache(vocabulary.size, logprob_policy, int(cache_mb * 2**20))
        self._raw_logits_cache = RawLogitsCache(runner)
        self._scheduler = Scheduler(settings.max_running, runner.cache_tokens)
        self._condition = threading.Condition()  # Protects the scheduler, and wakes the model thread.
        self._is_stopping = False
        self.torch_thread_count = torch.get_num_threads()
        self._thread = threading.Thread(target=self._run_busy_loop, name="model", daemon=True)

    @property
    def queue_depth(self) -> int:
        with self._condition:
            return len(self._scheduler)

    def start_thread(self) -> None:
        self._thread.start()

    def stop_thread(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify()
        self._thread.join()

    def add_request(self, sequences: Sequence[SequenceState]) -> None:
        """Finish one request's sequences immediately from the one-token cache, or queue them."""
        if sequences[0].params.is_watermarked:
            for sequence in sequences:
                sequence.watermark = self.watermark.select_for_request(self._key_rng)
                if sequence.watermark.keeps_state:
                    sequence.watermark = sequence.watermark.start_reply(sequence.rng)
        if self._try_sample_cached(sequences, self._one_token_cache.try_sample_sparse):
            return
        with self._condition:
            if self.queue_depth + len(sequences) > self.settings.max_queue:
                raise ApiError("the request queue is full", status=503, code="overloaded", retry_after=1)
            self._scheduler.add_request(sequences)
            self._condition.notify()

    def abort_request(self, sequences: Sequence[SequenceState]) -> None:
        with self._condition:
            for sequence in sequences:
                sequence.is_aborted = True
            self._scheduler.remove_aborted()

    def _try_sample_cached(self, sequences: Sequence[SequenceState], sample_outputs: CacheSampler) -> bool:
        if not self._one_token_cache.can_handle(sequences[0]):
            return False
        entries = list(filter(None, map(self._one_token_cache.get_entry, sequences)))
        if len(entries) < len(sequences) or not (outputs := sample_outputs(sequences, entries)):
            return False
        for sequence, output in zip(sequences, outputs, strict=True):
            sequence.has_started = True
            sequence.append_output(output, self.vocabulary)
        return True

    @torch.inference_mode()
    def _run_busy_loop(self) -> None:
        torch.set_num_threads(self.torch_thread_count)
        # Only the compiled backend's logits are independent of the thread count.
        limiter = ThreadLimiter(torch.get_num_threads()) if self.runner.backend_name == "compiled" else None
        while (batch := self._wait_for_batch()) is not None:
            if limiter:
                limiter.update_thread_count(time.monotonic())
            active = dict.fromkeys(batch + (self._pending_step.sequences if self._pending_step else []))
            try:
                self._run_step(batch)
            except Exception:
                logger.exception("an engine step failed")
                self._pending_step = None
                for sequence in active:
                    sequence.has_failed = sequence.finish_reason is None
            # The event loop is woken only after the step is queued, because it competes for the GIL.
            for sequence in active:
                if sequence.is_finished or (sequence.params.stream and sequence.outputs):
                    sequence.on_update()

    def _wait_for_batch(self) -> list[SequenceState] | None:
        """Block until a batch can be scheduled or a step is pending. Return None once the engine is stopping."""
        with self._condition:
            while not self._is_stopping:
                if (batch := self._scheduler.schedule_batch()) or self._pending_step:
                    return batch
                self._condition.wait()
            return None

    def _run_step(self, batch: list[SequenceState]) -> None:
        if echo_sequence := next((sequence for sequence in batch if sequence.has_pending_prompt_logprobs), None):
            self._extend_prompt_logprobs(echo_sequence)
        uncached = []
        for sequence in batch:
            # A preempted sequence can be finished by its pending token.
            if sequence.has_pending_prompt_logprobs or sequence.is_finished:
                continue
            if sequence.params.max_tokens == 0:
                sequence.has_started, sequence.finish_reason = True, "length"
            elif not self._try_sample_cached([sequence], self._one_token_cache.sample_outputs):
                uncached.append(sequence)
        if prefilled := self._run_prefill(uncached):
            self._run_decode(prefilled)
        else:
            self._append_pending_outputs()

    def _run_prefill(self, sequences: list[SequenceState]) -> list[SequenceState]:
        """Prefill chunks within the step's token budget, and return the sequences that can be decoded now."""
        # Prefill is chunked, so that a long prompt does not stall decoding.
        token_budget = step_tokens = self.runner.max_batched_tokens
        # Shortest first, so that a short prompt never waits for a long one.
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.token_ids)):
            if sequence.is_prefilled or token_budget <= 0:
                continue
            cached_length = self.runner.get_cached_length(sequence.token_ids)
            new_tokens = len(sequence.token_ids) - cached_length
            token_cost = 1 if self.runner.is_asynchronous else 1 + cached_length // COST_DOUBLING_TOKENS
            token_budget -= new_tokens * token_cost
            if new_tokens > (chunk_size := max(MIN_PREFILL_CHUNK, step_tokens // token_cost)):
                self.runner.compute_next_logits([sequence.token_ids[: cached_length + chunk_size]])
                # If the batch exceeds the KV cache, the chunk could be evicted before every next step. Finish it now.
                if self.runner.cache_tokens > sum(len(other.token_ids) for other in sequences):
                    continue
            sequence.has_started = sequence.is_prefilled = True
        return [sequence for sequence in sequences if sequence.is_prefilled]

    def _run_decode(self, sequences: list[SequenceState]) -> None:
        """Sample one token for each sequence, and append the previous step's tokens."""
        continuing = [sequence for sequence in sequences if sequence.has_pending_output]
        others = [sequence for sequence in sequences if not sequence.has_pending_output]
        cacheable = [sequence for sequence in others if self._one_token_cache.can_handle(sequence)]
        regular = continuing + [sequence for sequence in others if not self._one_token_cache.can_handle(sequence)]
        pending_ids = self._pending_step.select_token_ids(continuing) if self._pending_step and continuing else None
        logits = self._raw_logits_cache.compute_next_logits(regular + cacheable, len(regular), pending_ids)
        self._append_pending_outputs()
        self._launch_sampling(regular, logits[: len(regular)])
        if not self.runner.is_asynchronous:
            self._append_pending_outputs()
        if cacheable:
            entries, outputs = self._one_token_cache.add_entries(cacheable, logits[len(regular) :]), []
            for _, request_pairs in groupby(zip(cacheable, entries, strict=True), lambda pair: id(pair[0].params)):
                outputs += self._one_token_cache.sample_outputs(*zip(*request_pairs, strict=True))
            for sequence, output in zip(cacheable, outputs, strict=True):
                sequence.append_output(output, self.vocabulary)

    def _launch_sampling(self, sequences: list[SequenceState], logits: Tensor) -> None:
        """Queue the sampling of the sequences that did not finish during their forward pass."""
        if not (rows := [row for row, sequence in enumerate(sequences) if not sequence.is_finished]):
            return
        if len(rows) < len(sequences):
            sequences, logits = [sequences[row] for row in rows], logits[to_device(rows, logits.device)]
        self._pending_step = PendingStep(sequences, self._sampler.launch_sampling(sequences, logits))
        for sequence in sequences:
            sequence.has_pending_output = True

    def _append_pending_outputs(self) -> None:
        if step := self._pending_step:
            self._pending_step = None
            for sequence, output in zip(step.sequences, step.outputs.wait_for_outputs(), strict=True):
                sequence.has_pending_output = False
                sequence.append_output(output, self.vocabulary)

    def _extend_prompt_logprobs(self, sequence: SequenceState) -> None:
        start = len(sequence.prompt_outputs)
        end = min(len(sequence.prompt_token_ids), start + PROMPT_LOGPROBS_PER_STEP)
        sequence.has_started = True
        logits = self.runner.compute_last_logits(sequence.prompt_token_ids[: end - 1], end - start)
        sequence.prompt_outputs += self._sampler.compute_prompt_logprobs(sequence, start, logits)
