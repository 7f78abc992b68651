"""The batched model runner that the server, the attacker and the audit share."""

import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from smoothmark_shared.errors import InputError
from smoothmark_shared.models.backends import LogitsRequest
from smoothmark_shared.models.loading import load_language_model
from smoothmark_shared.models.prefix_cache import TokenSequence
from smoothmark_shared.models.selection import select_backend
from smoothmark_shared.models.static.backend import StaticBackend
from smoothmark_shared.models.static.graphs import CAPTURE_LOCK
from smoothmark_shared.models.static.model import MAX_PENDING_IDS
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.vocabulary import get_context_length

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class ModelRunner:
    """Computes float32 logits for batches of token sequences, with prefix caching. Threads take turns on its lock."""

    def __init__(self, load_model: Callable[[], Any], cache_bytes: int | None = None, backend: str = "auto") -> None:
        """`load_model` returns a new transformers model at each call. The runner may modify it or free its weights."""
        model = load_model()
        self.device: torch.device = model.device
        self.tokens_computed = 0
        self.vocab_size = self._model_vocab_size = model.config.get_text_config().vocab_size
        with CAPTURE_LOCK:
            self._backend = select_backend(model, load_model, cache_bytes, backend)
        self._lock = threading.Lock()
        self.backend_name = self._backend.name
        # Whether `pending_ids` stay on the device, so that a step can be launched before the previous one finishes.
        self.is_asynchronous = isinstance(self._backend, StaticBackend)
        self.max_batched_tokens = self._backend.max_batched_tokens
        self.cache_tokens = self._backend.capacity
        self.max_length = min(get_context_length(model.config), self.cache_tokens)

    @classmethod
    def from_pretrained(
        cls, name: str, device: str = "auto", dtype: str = "auto", cache_bytes: int | None = None, backend: str = "auto"
    ) -> "ModelRunner":
        """Load a checkpoint, select a backend and allocate its KV cache.

        Args:
            name: A checkpoint directory, a Hugging Face model id, or `MODEL@REVISION`.
            device: A torch device. `auto` is one GPU, or all if the model needs them, and otherwise the CPU.
            dtype: A key of `DTYPES`. `auto` is float32 on the CPU, and the checkpoint's dtype elsewhere.
            cache_bytes: The size of the KV cache. None selects the default size.
            backend: `static`, `compiled`, `paged` or `transformers`. `auto` is the first of these that supports the
                model, but `static` only on a GPU.
        """
        if is_auto_device := device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"cannot use device {device!r}: {error}") from error
        if dtype not in (*DTYPES, "auto"):
            raise InputError(f"unknown dtype {dtype!r}: choose from auto, {', '.join(DTYPES)}")
        torch_dtype = DTYPES.get(dtype, torch.float32 if device == "cpu" else "auto")

        def load_model() -> Any:
            if device != "cpu":
                gc.collect()  # Fused layers form reference cycles, so a discarded model may still hold GPU memory.
            return load_language_model(name, torch_dtype, device, may_shard=is_auto_device)

        try:
            return cls(load_model, cache_bytes, backend)
        except MemoryError as error:
            raise InputError(f"{name!r} and its KV cache do not fit in memory: try a smaller --cache-mb") from error
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{name!r} and its KV cache do not fit on device {device!r}: "
                "use a smaller --cache-mb, a half-precision --dtype or a smaller model"
            ) from error

    def with_vocab_size(self, vocab_size: int) -> "ModelRunner":
        """Return a view of this runner for a differently padded vocabulary. It shares the model and the cache.

        An id that the model lacks gets the lowest logit of its row, and is read as the model's last id.
        """
        resized = copy(self)
        resized.vocab_size = vocab_size
        return resized

    @property
    def output_embeddings(self) -> Tensor:
        """The LM head's weight, [vocab_size, hidden_size]. Each access may make a copy."""
        return self._resize_columns(self._backend.output_embeddings.T, torch.mean).T

    def get_cached_length(self, token_ids: Sequence[int]) -> int:
        """Return the number of leading `token_ids` that need no prefill."""
        with self._lock:
            return self._backend.get_cached_length(token_ids)

    def clear_cache(self) -> None:
        with self._lock:
            self._backend.clear_cache()

    def compute_next_logits(self, prefixes: Sequence[Sequence[int]], pending_ids: Tensor | None = None) -> Tensor:
        """Return each prefix's next-token logits, [len(prefixes), vocab_size]. Duplicates are computed once.

        Args:
            prefixes: Token ids. A `TokenSequence` is extended in constant time, however long it is.
            pending_ids: One more token for each of the first `len(pending_ids)` prefixes, on the model's device. If
                such a prefix is a `TokenSequence`, the next token appended to it must be that one.
        """
        pending_count = 0 if pending_ids is None else len(pending_ids)
        if pending_ids is not None and not (self.is_asynchronous and pending_count <= MAX_PENDING_IDS):
            extended = [[*prefixes[row], token_id] for row, token_id in enumerate(pending_ids.tolist())]
            return self.compute_next_logits([*extended, *prefixes[pending_count:]])
        keys: list[Hashable] = [
            row if row < pending_count or (isinstance(prefix, TokenSequence) and prefix.path) else tuple(prefix)
            for row, prefix in enumerate(prefixes)
        ]
        unique_prefixes = dict(zip(keys, prefixes, strict=True))
        logits = self._run_model([(prefix, 1) for prefix in unique_prefixes.values()], pending_ids)
        if len(unique_prefixes) == len(keys):
            return logits
        rows = {key: row for row, key in enumerate(unique_prefixes)}
        return logits[to_device([rows[key] for key in keys], self.device)]

    def compute_last_logits(self, token_ids: Sequence[int], count: int) -> Tensor:
        """Return the next-token logits at each of the last `count` positions, [count, vocab_size]."""
        return self._run_model([(tuple(token_ids), count)])

    def _run_model(self, requests: list[LogitsRequest], pending_ids: Tensor | None = None) -> Tensor:
        pending_count = 0 if pending_ids is None else len(pending_ids)
        for row, (token_ids, _) in enumerate(requests):
            if not 0 < (length := len(token_ids) + (row < pending_count)) <= self.max_length:
                raise InputError(f"the model takes 1 to {self.max_length} tokens, not {length}")
        if self.vocab_size > (id_count := self._model_vocab_size):
            requests = [([min(token_id, id_count - 1) for token_id in ids], count) for ids, count in requests]
        with self._lock, torch.inference_mode():
            if pending_ids is not None and isinstance(self._backend, StaticBackend):
                batches = self._backend.run_pending_requests(requests, pending_ids)
            else:
                batches = self._backend.run_requests(requests)
            logits, token_counts = zip(*batches, strict=True)
            self.tokens_computed += sum(token_counts)
        return self._resize_columns((logits[0] if len(logits) == 1 else torch.cat(logits)).float(), torch.amin)

    def _resize_columns(self, values: Tensor, reduce_row: Callable[..., Tensor]) -> Tensor:
        """Truncate `values` to `vocab_size` columns, or pad each row with its `reduce_row`."""
        if (padding := self.vocab_size - self._model_vocab_size) > 0:
            return torch.cat([values, reduce_row(values, 1, keepdim=True).expand(-1, padding)], 1)
        return values[:, : self.vocab_size].contiguous() if padding else values
