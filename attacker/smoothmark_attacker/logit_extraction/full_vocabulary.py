"""Extraction from full-vocabulary logprobs, at one query per prefix."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from cachetools import LRUCache

from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint, TokenIds
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.logit_extraction.base import (
    MIN_LOGPROB,
    LogitExtractor,
    LogitQuery,
    TopLogprobs,
    TopLogprobsRequest,
)
from smoothmark_shared.models.sampling import create_rng, sample_tokens
from smoothmark_shared.wire import ALL_LOGPROBS

CACHE_BYTES = 64 << 20
# These limits per request keep a response to about 10 MB.
MAX_PACKED_LOGPROBS, MAX_JSON_LOGPROBS = 1 << 21, 1 << 18
CHAT_CONNECTIONS = 4  # A chat request holds one prefix, so concurrent requests let the server batch them.


def fetch_full_logprobs(endpoint: Endpoint, packed: bool, prefixes: Sequence[TokenIds]) -> np.ndarray:
    """Request logprobs of shape [prefix, vocabulary], as base64 if `packed` is true."""
    vocab_size = endpoint.vocabulary.size
    rows = np.full((len(prefixes), vocab_size), MIN_LOGPROB, np.float32)
    batch_size = max(1, (MAX_PACKED_LOGPROBS if packed else MAX_JSON_LOGPROBS) // vocab_size)
    requests = [
        CompletionRequest(prefixes[start : start + batch_size], logprobs=ALL_LOGPROBS if packed else vocab_size)
        for start in range(0, len(prefixes), batch_size)
    ]
    positions = request_first_positions(endpoint, requests, CHAT_CONNECTIONS if endpoint.chat_template else 1)
    for row, position in zip(rows, chain.from_iterable(positions), strict=True):
        if position.full_logprobs is None:
            row[list(position.logprobs)] = list(position.logprobs.values())
        else:
            row[: len(position.full_logprobs)] = position.full_logprobs[:vocab_size]
    return rows.clip(min=MIN_LOGPROB, out=rows)


class FullVocabularyExtractor(LogitExtractor):
    """If `capabilities` describes a more restricted endpoint, `look` returns only that endpoint's top K."""

    def __init__(
        self,
        fetch_logprobs: Callable[[Sequence[TokenIds]], np.ndarray],
        vocab_size: int,
        capabilities: EndpointCapabilities,
    ) -> None:
        super().__init__(vocab_size, capabilities)
        self._fetch_logprobs = fetch_logprobs
        self._row_cache: LRUCache[tuple[int, ...], np.ndarray] = LRUCache(max(1, CACHE_BYTES // (4 * vocab_size)))

    def get_full_logprobs(
        self, prefixes: Sequence[TokenIds], on_progress: Callable[[int], None] = lambda tokens: None
    ) -> np.ndarray:
        rows = np.stack(self._get_cached_rows(prefixes))
        on_progress(rows.size)
        return rows

    def read(self, readings: Sequence[LogitQuery]) -> list[np.ndarray]:
        rows = iter(self._get_cached_rows([prefix for prefixes, _ in readings for prefix in prefixes]))
        selected_logits = [np.array([next(rows)[tokens] for _ in prefixes]) for prefixes, tokens in readings]
        return [logits - logits[:, :1] for logits in selected_logits]

    def look(self, looks: Sequence[TopLogprobsRequest], depth: int = 0) -> list[TopLogprobs]:
        rows = torch.from_numpy(self.get_full_logprobs([request.prefix for request in looks])).log_softmax(-1)
        top = rows.topk(depth or self._capabilities.top_k)
        tokens, logprobs = top.indices.numpy(), top.values.double().numpy()
        return [TopLogprobs(request, tokens[row], logprobs[row], None) for row, request in enumerate(looks)]

    def sample_tail_tokens(
        self, tail_requests: Sequence[tuple[TopLogprobs, int, int]]
    ) -> list[list[tuple[int, float]]]:
        samples = []
        for row, (result, count, seed) in zip(
            self._get_cached_rows([result.look.prefix for result, *_ in tail_requests]), tail_requests, strict=True
        ):
            logprobs = torch.from_numpy(row).log_softmax(-1)
            tail = logprobs.index_fill(0, torch.from_numpy(result.tokens), -torch.inf).softmax(-1)
            tokens = sample_tokens(tail.expand(count, -1), [create_rng(seed)] * count).tolist()
            samples.append([(token, float(logprobs[token])) for token in tokens])
        return samples

    def _get_cached_rows(self, prefixes: Sequence[TokenIds]) -> list[np.ndarray]:
        keys = [tuple(prefix) for prefix in prefixes]
        rows = {key: self._row_cache[key] for key in keys if key in self._row_cache}
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in rows]:
            rows.update(zip(missing_keys, map(np.copy, self._fetch_logprobs(missing_keys)), strict=True))
            self._row_cache.update(rows)
        return [rows[key] for key in keys]
