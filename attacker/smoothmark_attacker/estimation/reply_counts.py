"""Count the tokens of ordinary completions, which every endpoint returns. Each token is a sample at a new position."""

from collections.abc import Iterator, Sequence

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.estimation.replacements import compute_reply_logprobs
from smoothmark_attacker.estimation.token_counts import TokenCounts
from smoothmark_attacker.estimation.token_sampling import sample_seed
from smoothmark_shared.models.sampling import create_rng

BATCH_SIZE, REPLY_LENGTH = 8, 32  # Many short replies cover many topics, and therefore many distinct tokens.
PROMPT_WORD_COUNT = 3  # This is enough to set a topic.
PROBE_STREAM, ESTIMATE_STREAM, CHECK_STREAM = range(3)  # Independent random streams of prompts.
CHECK_BATCH_SIZE, MAX_CHECK_BATCHES = 2, 4
# The log odds at which the sequential check stops. With accurate counts, one batch reaches a threshold.
CHANGED_LOG_ODDS, UNCHANGED_LOG_ODDS = -6.0, 4.0
PromptAndReply = tuple[list[int], list[int]]


def iter_reply_batches(
    attack: Attack, max_queries: float, stream: int, batch_size: int = BATCH_SIZE
) -> Iterator[list[PromptAndReply]]:
    """Yield as many batches as are certain to fit in `max_queries`. Each `stream` has different prompts."""
    length = max(REPLY_LENGTH, attack.endpoint.min_reply_tokens)
    generator = create_rng(attack.settings.seed, 20, stream)
    words = sorted({token for prefix in attack.reference.sample_word_prefixes(REPLY_LENGTH) for token in prefix})
    while (max_queries := max_queries - batch_size * length) >= 0:
        rows = generator.choice(words, (batch_size, PROMPT_WORD_COUNT)).tolist()
        prompts = [attack.retokenize(attack.build_prompt_ids(row)) for row in rows]
        request = CompletionRequest(prompts, seed=sample_seed(generator), max_tokens=length)
        yield [
            (prompt, completion.token_ids[:length])
            for prompt, completion in zip(prompts, attack.endpoint.request_completions(request), strict=True)
            if completion.token_ids
        ]


def estimate_count_check_queries(attack: Attack) -> int:
    """Return the maximum number of queries that `are_counts_current` makes."""
    return MAX_CHECK_BATCHES * CHECK_BATCH_SIZE * max(REPLY_LENGTH, attack.endpoint.min_reply_tokens)


def count_reply_tokens(attack: Attack, token_counts: TokenCounts, replies: Sequence[PromptAndReply]) -> None:
    for prompt, tokens in replies:
        token_counts.add_samples(
            np.exp(compute_reply_logprobs(attack.reference, prompt, tokens)), [[token] for token in tokens]
        )


def collect_token_counts(attack: Attack, token_counts: TokenCounts, max_queries: float) -> None:
    """Add up to `max_queries` sampled tokens to `token_counts`, and refit its parameters whenever they double."""
    for batch_count, replies in enumerate(iter_reply_batches(attack, max_queries, ESTIMATE_STREAM), 1):
        count_reply_tokens(attack, token_counts, replies)
        if batch_count.bit_count() == 1:
            token_counts.fit_parameters()


def are_counts_current(attack: Attack, token_counts: TokenCounts) -> bool:
    """Return False if new replies are far more likely with no green list than with the one in `token_counts`."""
    if not token_counts.counts.any():
        return True
    rates, log_odds = token_counts.compute_rates(), 0.0
    for replies in iter_reply_batches(attack, estimate_count_check_queries(attack), CHECK_STREAM, CHECK_BATCH_SIZE):
        for prompt, tokens in replies:
            normalizers = np.exp(compute_reply_logprobs(attack.reference, prompt, tokens)) @ rates
            log_odds += np.log(rates[tokens] / normalizers).sum()
        if not CHANGED_LOG_ODDS < log_odds < UNCHANGED_LOG_ODDS:
            break
    return bool(log_odds > CHANGED_LOG_ODDS)
