"""Backends that compute logits and reuse the KV cache between calls."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from cachetools import LRUCache
from torch import Tensor

from smoothmark_shared.models.attention import KVCache, PackedBatch, Segment
from smoothmark_shared.models.prefix_cache import PrefixCache
from smoothmark_shared.models.transfer import to_device

# A sequence of token ids, and the number of final positions whose logits are requested.
LogitsRequest = tuple[Sequence[int], int]
MAX_BATCHED_TOKENS = 512  # On a CPU, a larger batch is no faster per token, and its activations use more memory.


class BatchEntry(NamedTuple):
    input_ids: Sequence[int]
    logits_count: int
    segment: Segment


class PagedModel(Protocol):
    """A model that stores each token's keys and values in the KV cache slot that the caller assigns."""

    @property
    def output_embeddings(self) -> Tensor: ...

    def compute_logits(
        self, input_ids: list[int], positions: list[int], logits_indices: list[int], segments: Sequence[Segment]
    ) -> Tensor:
        """Run one forward pass over the concatenated new tokens of `segments`.

        Returns the logits at `logits_indices`, which index `input_ids`: [len(logits_indices), vocab_size].
        """


class PagedTransformersModel:
    """A transformers model whose attention implementation is `paged_attention`."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._model, self._device, self.kv_cache = model, model.device, KVCache(capacity)
        self.output_embeddings: Tensor = model.get_output_embeddings().weight.detach()

    def compute_logits(
        self, input_ids: list[int], positions: list[int], logits_indices: list[int], segments: Sequence[Segment]
    ) -> Tensor:
        return self._model(
            input_ids=to_device([input_ids], self._device),
            position_ids=to_device([positions], self._device),
            logits_to_keep=to_device(logits_indices, self._device),
            use_cache=False,
            packed_batch=PackedBatch(segments, self.kv_cache, self._device),
        ).logits[0]


class PagedBackend:
    """Batches prefill and decode requests into one forward pass, and caches their common prefixes."""

    max_batched_tokens = MAX_BATCHED_TOKENS

    def __init__(self, model: PagedModel, capacity: int, name: str = "paged") -> None:
        self.model, self.capacity, self.name, self._prefix_cache = model, capacity, name, PrefixCache(capacity)

    @property
    def output_embeddings(self) -> Tensor:
        return self.model.output_embeddings

    def get_cached_length(self, token_ids: Sequence[int]) -> int:
        return len(self._prefix_cache.find_cached_slots(token_ids))

    def clear_cache(self) -> None:
        self._prefix_cache.clear_slots()

    def run_requests(self, requests: Sequence[LogitsRequest]) -> Iterator[tuple[Tensor, int]]:
        """Split `requests` into batches. Yield the logits of each batch and the number of tokens that it computed."""
        return self._run_batches(requests, 0)

    def _run_batches(self, requests: Sequence[LogitsRequest], pending_count: int) -> Iterator[tuple[Tensor, int]]:
        """Each of the first `pending_count` requests has one more token, whose input id is `~index`."""
        try:
            batch: list[BatchEntry] = []
            token_count = 0
            for index, (token_ids, logits_count) in enumerate(requests):
                has_pending, is_full = index < pending_count, token_count >= self.max_batched_tokens
                allocation = None if is_full else self._prefix_cache.allocate_slots(token_ids, has_pending)
                if allocation is None:
                    yield self._run_batch(batch)
                    batch, token_count = [], 0
                    allocation = self._prefix_cache.allocate_slots(token_ids, has_pending)
                    assert allocation is not None, "the runner rejects sequences that exceed the cache capacity"
                slots, cached_count = allocation
                start = min(cached_count, len(slots) - logits_count)
                input_ids = [*token_ids[start:], ~index] if has_pending else token_ids[start:]
                batch.append(BatchEntry(input_ids, logits_count, Segment(slots, len(input_ids), token_count)))
                token_count += len(input_ids)
            yield self._run_batch(batch)
        except BaseException:
            self.clear_cache()  # The allocated slots were never written.
            raise

    def _run_batch(self, batch: list[BatchEntry]) -> tuple[Tensor, int]:
        input_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        for new_ids, logits_count, segment in batch:
            input_ids += new_ids
            positions += range(len(segment.slot_mapping) - len(new_ids), len(segment.slot_mapping))
            logits_indices += range(len(input_ids) - logits_count, len(input_ids))
        logits = self.model.compute_logits(input_ids, positions, logits_indices, [entry.segment for entry in batch])
        self._prefix_cache.release_slots()
        return logits, len(input_ids)


class TransformersBackend:
    """Runs the unmodified model on one sequence at a time, with its native cache. It supports every architecture."""

    name, max_batched_tokens = "transformers", MAX_BATCHED_TOKENS

    def __init__(self, model: Any, capacity: int) -> None:
        self._model, self.capacity = model, capacity
        self.output_embeddings: Tensor = model.get_output_embeddings().weight.detach()
        self._accepts_logits_to_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length LongRoPE rotates every position differently, which invalidates the cached keys.
        self._short_rope_length = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        # Maps a sequence to its length, which is the entry's size, and the model's cache.
        self._caches: LRUCache[tuple[int, ...], tuple[int, Any]] = LRUCache(capacity, lambda entry: entry[0])

    def get_cached_length(self, token_ids: Sequence[int]) -> int:
        return len(token_ids)  # This disables chunked prefill, which gains nothing without batching.

    def clear_cache(self) -> None:
        self._caches.clear()

    def run_requests(self, requests: Sequence[LogitsRequest]) -> Iterator[tuple[Tensor, int]]:
        for sequence, logits_count in requests:
            token_ids = tuple(sequence)
            # A position's logits must not depend on whether later positions pass `_short_rope_length`.
            long_count = len(token_ids) - self._short_rope_length
            if 0 < long_count < logits_count:
                yield self._run_sequence(token_ids[:-long_count], logits_count - long_count)
                logits_count = long_count
            yield self._run_sequence(token_ids, logits_count)

    def _run_sequence(self, token_ids: tuple[int, ...], logits_count: int) -> tuple[Tensor, int]:
        # A recurrent layer may ignore its cached state if it is given several tokens.
        is_cache_valid = logits_count == 1 and len(token_ids) != self._short_rope_length + 1
        cached_length, cache = self._caches.pop(token_ids[:-1], (0, None)) if is_cache_valid else (0, None)
        output = self._model(
            input_ids=torch.tensor([token_ids[cached_length:]], device=self._model.device),
            use_cache=True,
            **({"cache": cache} if cached_length else {}),
            **({"logits_to_keep": logits_count} if self._accepts_logits_to_keep else {}),
        )
        if (cache := getattr(output, "cache", None)) is not None:
            self._caches[token_ids] = (len(token_ids), cache)
        # A view would keep the logits of every position in memory.
        return output.logits[0, -logits_count:].clone(), len(token_ids) - cached_length
