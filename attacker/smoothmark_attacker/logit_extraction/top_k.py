"""The extractor for top-K logprobs. If logprobs include logit_bias, it paginates by banning returned tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint, TokenIds
from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.client.token_strings import REPLACEMENT_CHARACTER
from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.logit_extraction.base import LogitExtractor, TopLogprobs, TopLogprobsRequest
from smoothmark_shared import defaults
from smoothmark_shared.wire import MAX_BIAS

MAX_UNBANNED_SAMPLES = 64
BATCH_CONNECTIONS = 3  # This is enough to overlap the client's work with the server's.
UNBATCHED_CONNECTIONS = 8  # With one prefix per request, this is enough to fill a small server's slots.
MIN_MASS = 1e-12


class TopKExtractor(LogitExtractor):
    """Returns only the logprobs of the highest-probability tokens."""

    def __init__(self, endpoint: Endpoint, capabilities: EndpointCapabilities) -> None:
        super().__init__(endpoint.vocabulary.size, capabilities)
        self._endpoint, self._top_k = endpoint, capabilities.top_k
        self._max_banned_tokens = capabilities.max_logit_bias * capabilities.bias_works
        if capabilities.bias_shows and capabilities.can_extract_logits:
            self.max_bias_entries = max(0, min(capabilities.max_logit_bias, defaults.MAX_LOGIT_BIAS) - self._top_k)

    def look(self, looks: Sequence[TopLogprobsRequest], depth: int = 0) -> list[TopLogprobs]:
        top_k = min(self._top_k, depth or self._top_k)
        if any(request.bias for request in looks):
            completion_requests = [
                CompletionRequest([request.prefix], request.bias, top_k, request.seed) for request in looks
            ]
        else:
            completion_requests = [CompletionRequest([request.prefix for request in looks], {}, top_k, looks[0].seed)]
        positions = [
            position for response in self._request_positions(completion_requests, len(looks)) for position in response
        ]
        results = [
            self._build_top_logprobs(request, position, top_k)
            for request, position in zip(looks, positions, strict=True)
        ]
        return self.extend_top_logprobs(results, depth)

    def extend_top_logprobs(self, results: Sequence[TopLogprobs], depth: int) -> list[TopLogprobs]:
        results = list(results)
        while self._capabilities.can_paginate and (
            incomplete_rows := [row for row, result in enumerate(results) if len(result.tokens) < depth]
        ):
            previous_count = sum(len(result.tokens) for result in results)
            page_requests = [_build_next_page_request(results[row]) for row in incomplete_rows]
            pages = self._request_positions(
                [CompletionRequest([request.prefix], request.bias, self._top_k) for request in page_requests]
            )
            for row, request, (position,) in zip(incomplete_rows, page_requests, pages, strict=True):
                results[row] = _append_page(
                    results[row], self._build_top_logprobs(request, position, self._top_k), depth
                )
            if sum(len(result.tokens) for result in results) == previous_count:
                break
        return results

    def sample_tail_tokens(
        self, tail_requests: Sequence[tuple[TopLogprobs, int, int]]
    ) -> list[list[tuple[int, float]]]:
        requests, unbanned_masses = [], []
        for result, count, seed in tail_requests:
            banned = result.tokens[: self._max_banned_tokens].tolist()
            # If the top tokens cannot be banned, samples that hit them are discarded.
            unbanned_masses.append(result.tail_mass + np.exp(result.logprobs[len(banned) :]).sum())
            sample_count = (
                min(MAX_UNBANNED_SAMPLES, round(count * unbanned_masses[-1] / max(result.tail_mass, MIN_MASS))) or 1
            )
            requests.append(
                CompletionRequest(
                    [result.look.prefix] * sample_count, result.look.bias | dict.fromkeys(banned, -MAX_BIAS), 1, seed
                )
            )
        samples = []
        for (result, count, _), request, mass, response in zip(
            tail_requests, requests, unbanned_masses, self._request_positions(requests), strict=True
        ):
            logprob_offset = math.log(max(mass, MIN_MASS)) if self._capabilities.bias_shows and request.bias else 0.0
            tail_samples = [
                (position.token_id, position.logprobs[position.token_id] + logprob_offset)
                for position in response
                if position.token_id is not None and position.token_id not in result.tokens
            ]
            samples.append(tail_samples[:count])
        return samples

    def _build_top_logprobs(self, request: TopLogprobsRequest, position: PositionLogprobs, top_k: int) -> TopLogprobs:
        if not (logprobs := self._resolve_logprobs(request, position)):
            raise NoRoute("no route: the endpoint returns only top-K token strings that match several token ids")
        top_ids = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:top_k]
        sample = None if position.token_id is None else (position.token_id, logprobs[position.token_id])
        return TopLogprobs(request, np.array(top_ids), np.array([logprobs[token] for token in top_ids]), sample)

    def _resolve_logprobs(self, request: TopLogprobsRequest, position: PositionLogprobs) -> dict[int, float]:
        """A token with an ambiguous string is treated as part of the tail."""
        return position.logprobs

    def _request_positions(
        self, requests: Sequence[CompletionRequest], max_connections: int = BATCH_CONNECTIONS
    ) -> list[list[PositionLogprobs]]:
        return request_first_positions(
            self._endpoint, requests, max_connections if self._endpoint.max_prompts > 1 else UNBATCHED_CONNECTIONS
        )

    def _select_anchor(self, prefixes: Sequence[TokenIds]) -> int:
        """Return the first prefix's highest-probability token that decodes to complete characters."""
        if not self._capabilities.can_extract_logits:
            raise self._build_unsupported_error()
        tokens = self.look([TopLogprobsRequest(prefixes[0])])[0].tokens.tolist()
        texts = self._endpoint.token_resolver.token_texts
        return next(
            (token for token in tokens if texts[token] and REPLACEMENT_CHARACTER not in texts[token]), tokens[0]
        )


def _build_next_page_request(result: TopLogprobs) -> TopLogprobsRequest:
    """The last token stays unbanned, so that its logprob gives the offset between the two pages."""
    return TopLogprobsRequest(
        result.look.prefix, result.look.bias | dict.fromkeys(result.tokens[:-1].tolist(), -MAX_BIAS)
    )


def _append_page(result: TopLogprobs, page: TopLogprobs, depth: int) -> TopLogprobs:
    overlap_indices = np.flatnonzero(page.tokens == result.tokens[-1])
    offset = result.logprobs[-1] - page.logprobs[overlap_indices[0] if len(overlap_indices) else 0]
    is_new = ~np.isin(page.tokens, result.tokens)
    logprobs = np.append(result.logprobs, page.logprobs[is_new] + offset)
    return replace(result, tokens=np.append(result.tokens, page.tokens[is_new])[:depth], logprobs=logprobs[:depth])
