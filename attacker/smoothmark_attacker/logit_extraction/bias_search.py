"""Logit extraction without logprobs (Carlini et al.): bias many tokens to a near tie and observe the argmax."""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint, TokenIds
from smoothmark_attacker.errors import EndpointError
from smoothmark_attacker.logit_extraction.base import LogitExtractor, LogitQuery, partition_tokens
from smoothmark_attacker.logit_extraction.top_k import BATCH_CONNECTIONS
from smoothmark_shared.wire import MAX_BIAS

MAX_GROUP_SIZE = 128  # The work per round is quadratic in the group size.
MAX_LOGIT_RANGE = 64.0  # Logits are searched down to this distance below the top token's logit.
CONCURRENT_SEARCHES = 32  # This is enough for the server to batch the requests.
# This is ten times the typical cost. It ends a search that noise prevents from converging.
MAX_QUERIES_PER_TOKEN = 30


class LogitBounds:
    """Bounds on every pairwise difference in a group of logits. Index 0 is the anchor, the overall top token."""

    def __init__(self, size: int) -> None:
        self._upper_bounds = np.full(
            (size, size), MAX_LOGIT_RANGE
        )  # Entry [i, j] is an upper bound on logit i minus logit j.
        self._upper_bounds[:, 0] = 0
        np.fill_diagonal(self._upper_bounds, 0)
        self.round_count = 0

    @property
    def logit_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds of each logit relative to the anchor, each with shape [token]."""
        return -self._upper_bounds[0], self._upper_bounds[:, 0]

    def compute_next_bias(self, precision: float) -> np.ndarray | None:
        """Return a bias that makes each unresolved token about equally likely to be the argmax.

        Return None once all intervals are within `precision`, or the round limit is reached.
        """
        low, high = self.logit_bounds
        is_unresolved = high - low > precision
        if not (count := is_unresolved.sum()) or self.round_count > MAX_QUERIES_PER_TOKEN * len(low):
            return None
        # If logits are uniform within their bounds, the anchor is the argmax with probability 1 / (count + 1).
        return np.where(is_unresolved, -low - (high - low) * (count + 1) ** (-1 / count), 0).round(5)

    def record_argmax(self, bias: np.ndarray, argmax_index: int | None) -> None:
        self.round_count += 1
        if argmax_index is not None:
            argmax_bounds = (self._upper_bounds + (bias[argmax_index] - bias)).min(1)
            np.minimum(
                self._upper_bounds, argmax_bounds[:, None] + self._upper_bounds[argmax_index], out=self._upper_bounds
            )


class BiasSearchExtractor(LogitExtractor):
    def __init__(
        self, endpoint: Endpoint, capabilities: EndpointCapabilities, precision: float = LogitExtractor.precision
    ) -> None:
        super().__init__(endpoint.vocabulary.size, capabilities)
        self._endpoint, self._group_size = endpoint, min(MAX_GROUP_SIZE, capabilities.max_logit_bias)
        self._anchors: dict[tuple[int, ...], int] = {}
        self.precision = precision

    def with_precision(self, precision: float) -> LogitExtractor:
        return BiasSearchExtractor(self._endpoint, self._capabilities, precision)

    def read(self, readings: Sequence[LogitQuery]) -> list[np.ndarray]:
        results = [
            np.array([self._search_logits(prefix, tokens) for prefix in prefixes]) for prefixes, tokens in readings
        ]
        return [logits - logits[:, :1] for logits in results]

    def _search_logits(self, prefix: TokenIds, tokens: Sequence[int]) -> list[float]:
        """Return the logit of each of `tokens` relative to the top token's logit."""
        anchor, token_texts = self._select_anchor([prefix]), self._endpoint.token_resolver.token_texts
        logits_by_token = {token: 0.0 if token == anchor else -MAX_LOGIT_RANGE for token in [anchor, *tokens]}
        # A token with the anchor's text cannot be distinguished from the anchor.
        other_ids = [token for token in tokens if token_texts[token] != token_texts[anchor]]
        groups = partition_tokens(other_ids, self._group_size, token_texts.__getitem__)
        for start in range(0, len(groups), CONCURRENT_SEARCHES):
            group_batch = [[anchor, *group] for group in groups[start : start + CONCURRENT_SEARCHES]]
            for group, bounds in zip(group_batch, self._narrow_bounds(prefix, group_batch), strict=True):
                logits_by_token.update(zip(group, np.mean(bounds.logit_bounds, 0).tolist(), strict=True))
        return [logits_by_token[token] for token in tokens]

    def _narrow_bounds(self, prefix: TokenIds, group_batch: list[list[int]]) -> list[LogitBounds]:
        token_texts = self._endpoint.token_resolver.token_texts
        indices_by_text = [{token_texts[token]: index for index, token in enumerate(group)} for group in group_batch]
        group_bounds = [LogitBounds(len(group)) for group in group_batch]
        while active_searches := [
            (group_index, bias)
            for group_index, bounds in enumerate(group_bounds)
            if (bias := bounds.compute_next_bias(self.precision)) is not None
        ]:
            biases = [
                {token: value for token, value in zip(group_batch[group_index], bias.tolist(), strict=True) if value}
                for group_index, bias in active_searches
            ]
            batch_outputs = self._endpoint.request_all(
                [CompletionRequest([prefix], bias, temperature=0) for bias in biases], BATCH_CONNECTIONS
            )
            for (group_index, bias), (output,) in zip(active_searches, batch_outputs, strict=True):
                group_bounds[group_index].record_argmax(bias, indices_by_text[group_index].get(output.text))
        return group_bounds

    def _select_anchor(self, prefixes: Sequence[TokenIds]) -> int:
        key = tuple(prefixes[0])
        if key not in self._anchors:
            text = self._endpoint.request_completions(CompletionRequest([key], temperature=0))[0].text
            candidate_ids = [
                token
                for token, token_text in enumerate(self._endpoint.token_resolver.token_texts)
                if token_text == text
            ]
            # If several tokens have that text, the anchor is the one whose ban changes the completion.
            ban_requests = (CompletionRequest([key], {token: -MAX_BIAS}, temperature=0) for token in candidate_ids)
            effective_bans = (
                next(iter(request.bias))
                for request in ban_requests
                if self._endpoint.request_completions(request)[0].text != text
            )
            if (anchor := candidate_ids[0] if len(candidate_ids) == 1 else next(effective_bans, None)) is None:
                raise EndpointError(f"the endpoint's completion {text!r} matches no unique token id")
            self._anchors[key] = anchor
        return self._anchors[key]
