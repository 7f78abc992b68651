"""Extractors that get the logprobs of low-probability tokens through `logprob_token_ids` or `logit_bias`."""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_attacker.logit_extraction.base import MIN_LOGPROB, LogitQuery, TopLogprobsRequest, partition_tokens
from smoothmark_attacker.logit_extraction.top_k import TopKExtractor
from smoothmark_shared.wire import MAX_BIAS

# This exceeds the range of logits, and leaves a margin below MAX_BIAS for the anchor's extra bias.
PROMOTION_BIAS = 80
# The anchor must be the sampled token, because some servers require that token to be decodable.
ANCHOR_EXTRA_BIAS = 10
GROUPS_PER_SLICE = 128  # With this size, under 1% of queries are for partly filled groups.
# Only partial characters have more ids per string. They are too numerous to extract and rarely probable.
MAX_AMBIGUOUS_IDS = 3


class GroupedExtractor(TopKExtractor):
    """Extracts one group of logits per query, relative to an anchor token."""

    anchor_extra_bias = 0.0  # The anchor's bias minus the other tokens' bias.

    def read(self, readings: Sequence[LogitQuery]) -> list[np.ndarray]:
        plans = [self._plan_groups(tokens) for _, tokens in readings]
        requests = [
            self._build_request(prefixes, group)
            for (prefixes, _), plan in zip(readings, plans, strict=True)
            for group in plan
        ]
        responses = iter(self._request_positions(requests))
        results = []
        for (prefixes, tokens), plan in zip(readings, plans, strict=True):
            logits = {tokens[0]: np.zeros(len(prefixes))}  # Each value has shape [prefix].
            for anchor, *group in plan:
                logprobs = np.array([_get_group_logprobs(position, [anchor, *group]) for position in next(responses)]).T
                logits.update(
                    zip(group, logprobs[1:] - logprobs[0] + self.anchor_extra_bias + logits[anchor], strict=True)
                )
            results.append(np.array([logits[token] for token in tokens]).T)
        return results

    def _plan_groups(self, tokens: Sequence[int]) -> list[list[int]]:
        """Return groups whose first id is the anchor, which is `tokens[0]` or a member of an earlier group."""
        resolver, group_size = self._endpoint.token_resolver, self._capabilities.group_size
        get_key = resolver.get_collision_key
        anchor, other_ids = tokens[0], [token for token in tokens if token != tokens[0]]
        if resolver.returns_token_ids:
            return [[anchor, *group] for group in partition_tokens(other_ids, group_size)]
        # A token whose string collides with the anchor's is extracted relative to another anchor.
        colliding_ids = [token for token in other_ids if get_key(token) == get_key(anchor)]
        other_ids = [token for token in other_ids if token not in colliding_ids]
        if colliding_ids and not other_ids:
            other_ids = [next(word for word in resolver.iter_rare_words() if get_key(word) != get_key(anchor))]
        groups = [[anchor, *group] for group in partition_tokens(other_ids, group_size, get_key)]
        return groups + [[other_ids[0], token] for token in colliding_ids]

    def _build_request(self, prefixes: Sequence[TokenIds], group: list[int]) -> CompletionRequest:
        raise NotImplementedError

    def _get_slice_count(self) -> int:
        return max(1, self.vocab_size // (self._capabilities.group_size * GROUPS_PER_SLICE))


class ChosenLogprobsExtractor(GroupedExtractor):
    """Uses vLLM's `logprob_token_ids`, which works for any K and whether or not logprobs include the bias."""

    def _build_request(self, prefixes: Sequence[TokenIds], group: list[int]) -> CompletionRequest:
        return CompletionRequest(prefixes, logprobs=1, fields={"logprob_token_ids": group})


class LogitBiasExtractor(GroupedExtractor):
    """Moves K tokens into the top K with a large logit_bias (Carlini et al.)."""

    anchor_extra_bias = ANCHOR_EXTRA_BIAS

    def _build_request(self, prefixes: Sequence[TokenIds], group: list[int]) -> CompletionRequest:
        return CompletionRequest(
            prefixes,
            dict.fromkeys(group[1:], PROMOTION_BIAS) | {group[0]: PROMOTION_BIAS + ANCHOR_EXTRA_BIAS},
            len(group),
        )

    def _resolve_logprobs(self, request: TopLogprobsRequest, position: PositionLogprobs) -> dict[int, float]:
        """If a token string matches a few ids, as with SentencePiece on SGLang, extract the logit of each."""
        candidate_sets = (
            self._endpoint.token_resolver.get_candidate_ids(token_string)
            for token_string in position.unresolved_strings
        )
        ambiguous_ids = {token for tokens in candidate_sets if len(tokens) <= MAX_AMBIGUOUS_IDS for token in tokens}
        if position.token_id is None or not (tokens := sorted(ambiguous_ids - {position.token_id})):
            return position.logprobs
        (logits,) = self.read([([request.prefix], [position.token_id, *tokens])])[0]
        log_normalizer = position.logprobs[position.token_id] - request.bias.get(position.token_id, 0)
        token_logits = zip(tokens, logits[1:].tolist(), strict=True)
        return position.logprobs | {
            token: log_normalizer + logit + request.bias.get(token, 0) for token, logit in token_logits
        }


class ForcedTokenExtractor(TopKExtractor):
    """Forces one token per query, for endpoints that return the sampled token's logprob without the bias."""

    def read(self, readings: Sequence[LogitQuery]) -> list[np.ndarray]:
        requests = [
            CompletionRequest(prefixes, {token: MAX_BIAS}, 1) for prefixes, tokens in readings for token in tokens
        ]
        responses = iter(self._request_positions(requests))
        columns = [
            np.array([[position.logprobs.get(token, MIN_LOGPROB) for position in next(responses)] for token in tokens])
            for _, tokens in readings
        ]
        return [(logits - logits[0]).T for logits in columns]


def _get_group_logprobs(position: PositionLogprobs, tokens: Sequence[int]) -> list[float]:
    """A token that is missing from the top K gets the lowest returned logprob, which is an upper bound."""
    try:
        return [position.logprobs[token] for token in tokens]
    except KeyError:
        min_logprob = min(position.logprobs.values(), default=0.0)
        return [position.logprobs.get(token, min_logprob) for token in tokens]
