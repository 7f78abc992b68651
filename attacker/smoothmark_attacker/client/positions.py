"""Requests for first-position logprobs, with retries for servers that omit them after some sampled tokens."""

from collections.abc import Sequence
from dataclasses import replace

from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint
from smoothmark_attacker.client.parsing import CompletionOutput, PositionLogprobs
from smoothmark_attacker.errors import EndpointError

MAX_RETRIES = 8
SEED_STRIDE = 1000  # This exceeds the number of prefixes in a request, so no two retries share a seed.


class MissingLogprobs(EndpointError):
    """The endpoint accepts a request for logprobs, but its response has none."""


def request_first_positions(
    endpoint: Endpoint, requests: Sequence[CompletionRequest], max_connections: int = 1
) -> list[list[PositionLogprobs]]:
    """Return the logprobs of each completion's first position, indexed as [request][prefix]."""
    return [
        [
            output.positions[0]
            if output.positions
            else _retry_first_position(endpoint, replace(request, prefixes=[prefix]), output)
            for prefix, output in zip(request.prefixes, outputs, strict=True)
        ]
        for request, outputs in zip(requests, endpoint.request_all(requests, max_connections), strict=True)
    ]


def _retry_first_position(
    endpoint: Endpoint, request: CompletionRequest, first_output: CompletionOutput
) -> PositionLogprobs:
    """Retry with other seeds until the response has logprobs.

    llama-server and Ollama omit logprobs when the sampled token is a partial character. Ollama also omits them when the
    sampled token ends the completion.
    """
    for attempt in range(1, MAX_RETRIES + 1):
        retry = replace(
            request, seed=request.seed + SEED_STRIDE * attempt, temperature=endpoint.dialect.retry_temperature
        )
        for position in endpoint.request_completions(retry)[0].positions:
            # Report the token of `first_output`, since the retry's token is a biased sample.
            end_ids = [
                token for token in position.logprobs if first_output.is_stopped and token in endpoint.vocabulary.end_ids
            ]
            return replace(position, token_id=max(end_ids, key=position.logprobs.__getitem__, default=None))
    raise MissingLogprobs(f"the endpoint returned no logprobs in {MAX_RETRIES} retries")
