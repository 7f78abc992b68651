"""Capability discovery, which costs about a dozen queries. A rejected request costs none."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint, TokenIds
from smoothmark_attacker.client.handshake import (
    build_tokenizer_mismatch_error,
    perform_handshake,
    supports_continuation,
    try_completion,
)
from smoothmark_attacker.client.parsing import CompletionOutput, PositionLogprobs
from smoothmark_attacker.client.positions import MissingLogprobs, request_first_positions
from smoothmark_attacker.client.precision import detect_binary_step, detect_decimal_step, estimate_noise
from smoothmark_attacker.errors import RequestRefused
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared import defaults
from smoothmark_shared.wire import ALL_LOGPROBS, MAX_BIAS

SEARCH_LIMIT = 1024  # Some versions of vLLM shut down on a logit_bias with more entries.
NOISE_REPEATS = 3
FORCED_WORD_COUNT = 16  # DiPmark gives half the tokens zero probability, but all 16 with probability 1 / 65,536.
# This is above a rare word's unbiased logprob, and below the top forced word's even under noise.
MIN_FORCED_LOGPROB = -5.0
COMPARED_WORD_COUNT = 4  # Four pairs of samples match by chance with probability about 1e-4.


def discover_capabilities(endpoint: Endpoint, settings: AttackSettings) -> EndpointCapabilities:
    """Perform the handshake, which configures `endpoint`, and measure the endpoint's limits and precision."""
    prefix = perform_handshake(endpoint, settings.api)
    if (vocab_size := _discover_vocab_size(endpoint, prefix)) < endpoint.vocabulary.size:
        endpoint.set_vocabulary(endpoint.vocabulary.with_size(vocab_size))
    max_logprobs, packed = _discover_max_logprobs(endpoint, prefix, settings.top_logprobs)
    count = defaults.MAX_LOGPROBS if max_logprobs == ALL_LOGPROBS else min(max_logprobs, defaults.MAX_LOGPROBS)
    outputs = [
        endpoint.request_completions(CompletionRequest([prefix], logprobs=count, seed=seed))[0]
        for seed in range(NOISE_REPEATS * bool(count))
    ]
    for output in outputs:
        _validate_token_strings(endpoint, output)
    repeats = [output.positions[0] for output in outputs if output.positions]
    if repeats and repeats[0].logprobs:
        endpoint.baseline_logprobs = CompletionRequest([prefix], logprobs=count), repeats[0]
    max_bias = _find_max_accepted(
        lambda entry_count: bool(
            try_completion(endpoint, CompletionRequest([prefix], dict.fromkeys(range(entry_count), -1.0)))
        ),
        min(SEARCH_LIMIT, endpoint.vocabulary.size) * endpoint.dialect.accepts_logit_bias,
        defaults.MAX_LOGIT_BIAS,
    )
    bias_works, bias_shows = _measure_bias_effect(endpoint, prefix, count, max_bias) if max_bias else (False, False)
    rounding = detect_decimal_step(repeats)
    return EndpointCapabilities(
        max_logprobs,
        packed,
        max_bias,
        bias_works,
        bias_shows,
        estimate_noise(repeats),
        rounding,
        supports_continuation(endpoint, prefix),
        logit_step=detect_binary_step(np.array([*repeats[0].logprobs.values()])) if repeats and not rounding else 0.0,
        chosen_logprobs=_discover_chosen_logprobs(endpoint, prefix) if count and settings.top_logprobs is None else 0,
        greedy=bool(try_completion(endpoint, CompletionRequest([prefix], temperature=0)))
        if bias_works and not count
        else None,
        min_reply_tokens=endpoint.min_reply_tokens,
        dialect=endpoint.dialect.name,
    )


def _find_max_accepted(is_accepted: Callable[[int], bool], limit: int, guess: int) -> int:
    """Return the largest accepted value up to `limit`.

    The likely values are tried before bisection. Trying 1 early avoids a series of rejected requests at a guard that
    accepts nothing.
    """
    low, high = 0, limit
    guesses = [guess + 1, guess, 1, limit]
    while low < high:
        guesses = [value for value in guesses if low < value <= high]
        value = guesses.pop(0) if guesses else (low + high + 1) // 2
        low, high = (value, high) if is_accepted(value) else (low, value - 1)
    return low


def _discover_vocab_size(endpoint: Endpoint, prefix: TokenIds) -> int:
    """Return how many of the configured token ids the endpoint accepts. Its model may have less padding."""
    vocabulary = endpoint.vocabulary
    if (padding := vocabulary.size - vocabulary.tokenizer_size) <= 0:
        return vocabulary.size

    def is_accepted(token_id: int, in_prompt: bool) -> bool:
        request = CompletionRequest([[*prefix, token_id]]) if in_prompt else CompletionRequest([prefix], {token_id: -1})
        return try_completion(endpoint, request) is not None

    for in_prompt, is_supported in (
        (False, endpoint.dialect.accepts_logit_bias),
        (True, endpoint.accepts_token_ids and not endpoint.chat_template),
    ):
        if is_supported and is_accepted(vocabulary.size - 1, in_prompt):
            break
        if is_supported and is_accepted(prefix[-1], in_prompt):
            # The search starts below `tokenizer_size`, because the last added tokens may have no logits either.
            token_ids = range(max(0, vocabulary.tokenizer_size - padding), vocabulary.size - 1)
            return token_ids.start + bisect_left(token_ids, True, key=lambda token: not is_accepted(token, in_prompt))
    return vocabulary.size


def _try_first_position(endpoint: Endpoint, request: CompletionRequest) -> PositionLogprobs | None:
    """Return None if `request` is rejected, and a position without logprobs if its `logprobs` is ignored."""
    try:
        return request_first_positions(endpoint, [request])[0][0]
    except RequestRefused:
        return None
    except MissingLogprobs:
        return PositionLogprobs(None)


def _discover_max_logprobs(endpoint: Endpoint, prefix: TokenIds, requested_limit: int | None) -> tuple[int, bool]:
    """Return the endpoint's K, and whether it returns full-vocabulary logprobs as base64."""
    vocab_size, dialect = endpoint.vocabulary.size, endpoint.dialect

    def count_entries(count: int) -> int | None:
        position = _try_first_position(endpoint, CompletionRequest([prefix], logprobs=count))
        return None if position is None else position.entry_count

    if not (endpoint.chat_template or dialect.accepts_token_ids):
        return 0, False
    if (
        requested_limit is None
        and dialect.packs_logprobs
        and _try_first_position(endpoint, CompletionRequest([prefix], logprobs=ALL_LOGPROBS))
    ):
        return ALL_LOGPROBS, True
    requested_count = min(requested_limit or dialect.max_logprobs or vocab_size, vocab_size)
    if (count := count_entries(requested_count)) is None:
        return _find_max_accepted(
            lambda count: bool(count_entries(count)), min(requested_count, SEARCH_LIMIT), defaults.MAX_LOGPROBS
        ), False
    if count > vocab_size / 2:  # Without token ids, many of the token strings would be ambiguous.
        return ALL_LOGPROBS if endpoint.token_resolver.returns_token_ids else min(count, SEARCH_LIMIT), False
    # Some servers truncate the list instead of rejecting the request.
    return requested_count if count and count >= requested_count - 1 else count, False


def _discover_chosen_logprobs(endpoint: Endpoint, prefix: TokenIds) -> int:
    """Return the supported length of `logprob_token_ids`, or 0. Older versions of vLLM ignore the field."""
    if not (token_ids := list(range(min(endpoint.dialect.max_logprob_token_ids, endpoint.vocabulary.size)))):
        return 0
    position = _try_first_position(
        endpoint, CompletionRequest([prefix], logprobs=1, fields={"logprob_token_ids": token_ids})
    )
    return len(token_ids) if position and position.logprobs.keys() >= set(token_ids) else 0


def _validate_token_strings(endpoint: Endpoint, output: CompletionOutput) -> None:
    """Raise `TokenizerMismatch` if the token strings in `output` contradict the configured tokenizer."""
    resolver = endpoint.token_resolver
    for position in output.positions:
        token_text = None if position.token_id is None else resolver.token_texts[position.token_id]
        unknown_count = sum(not ids for ids in map(resolver.get_candidate_ids, position.unresolved_strings))
        has_different_text = token_text and output.text.isascii() and token_text.strip() != output.text.strip()
        if unknown_count > position.entry_count / 2 or has_different_text:
            raise build_tokenizer_mismatch_error(endpoint)


def _measure_bias_effect(endpoint: Endpoint, prefix: TokenIds, logprob_count: int, max_bias: int) -> tuple[bool, bool]:
    """Force rare words with logit_bias. Return whether one is sampled, and whether the logprobs rank it first."""
    resolver = endpoint.token_resolver
    texts, words = resolver.token_texts, list(islice(resolver.iter_rare_words(), FORCED_WORD_COUNT))
    for group in [words[:1], *(words[start : start + max_bias] for start in range(1, len(words), max_bias))]:
        output = try_completion(
            endpoint, CompletionRequest([prefix], dict.fromkeys(group, MAX_BIAS), logprob_count or None)
        )
        if output is None:  # The token id is outside the endpoint's vocabulary.
            raise build_tokenizer_mismatch_error(endpoint)
        if output.text.strip() in {texts[word].strip() for word in group}:
            top_logprobs = output.positions[0].logprobs if output.positions else {}
            top_token = max(top_logprobs, key=top_logprobs.__getitem__, default=None)
            return True, top_token is not None and top_token in group and top_logprobs[top_token] > MIN_FORCED_LOGPROB
    if _detect_remapped_ids(endpoint, prefix, words[:COMPARED_WORD_COUNT]):
        raise build_tokenizer_mismatch_error(endpoint)
    return False, False


def _detect_remapped_ids(endpoint: Endpoint, prefix: TokenIds, words: Sequence[int]) -> bool:
    """Return whether forcing each id always yields a distinct text, which implies a different tokenizer."""
    completion_texts: set[str] = set()
    for word in words:
        first_text, second_text = (
            output.text for output in endpoint.request_completions(CompletionRequest([prefix] * 2, {word: MAX_BIAS}))
        )
        if first_text != second_text or first_text in completion_texts:
            return False
        completion_texts.add(first_text)
    return True
