"""Detect a sampling watermark from text. Its keyed noise replaces the seed, so samples after one prefix collide."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations, cycle
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from smoothmark_attacker.errors import RequestRefused
from smoothmark_attacker.probing.result import ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.sample_tests import MAX_GUMBEL_KEYS
from smoothmark_attacker.probing.text.client import (
    BudgetedProbeClient,
    NoEquivalentTokens,
    ProbeBudgetExhausted,
    compute_mean_collisions,
)
from smoothmark_attacker.probing.undertrained_tokens import build_substitutions

MAX_CONTEXT_WIDTH = 8
VARIANT_COUNT, SAMPLES_PER_PREFIX, MIN_ROUNDS, MAX_ROUNDS = 4, 5, 2, 6
# The collision rates by chance, under any sampling watermark, and under Gumbel-max (even with a second key).
TARGET_COLLISION_RATE, MIN_SAMPLER_RATE, MIN_GUMBEL_RATE = 0.025, 0.22, 0.8
MIN_COLLISION_RATIO = 5  # A green list multiplies the collision rate by at most 1/γ.
HIGH_TEMPERATURE, HIGH_TEMPERATURE_PREFIXES = 1.6, 4  # At this temperature every model's entropy is high.
MIN_POSTERIOR, MAX_BISECTION_STEPS = 0.99, 100
# The collision rate after different contexts, and the range assumed for that after the same context.
DIFFERENT_CONTEXT_RATE, SAME_CONTEXT_RATE_RANGE = 0.08, (0.35, 0.97)
PHRASE_REPEATS, COPYING_TOP_P = 4, 0.7  # A phrase repeated so often is copied with more than this probability.
PHRASE_LENGTH = MAX_CONTEXT_WIDTH + 2  # The first tokens are always in the prompt, since they are often miscopied.
# The test of later positions: the phrases that it may try, the completions per phrase, and the rounds that decide.
MAX_LATE_PHRASES, LATE_SCREENING_SAMPLES, LATE_SAMPLES, LATE_ROUNDS = 8, 3, 7, 3
MAX_LATE_NEGATIVE_ROUNDS, FIRST_TOKEN_SAMPLES = 2, 24
MIN_LATE_RATE = 0.45  # A tournament under top-p has a collision rate of 0.5 to 0.85, and Gumbel-max more.
# A tournament has one winner in about 60% of contexts, and three in about 25%. So many further contexts exclude it.
SINGLE_WINNER_CONTEXTS, TWO_WINNER_CONTEXTS = 4, 10
PHRASE_CHANGE_RATE = 0.65  # The collision rate after a word outside the context is replaced, which the model notices.


class CopyRound(NamedTuple):
    phrase: list[int]
    words: list[int]  # These follow the repetitions of `phrase` in the prompt.
    samples: list[int]  # The word after each completion's copy of `phrase`.
    chance_rate: float  # The collision rate of first tokens after `phrase`.


def find_sampler(client: BudgetedProbeClient) -> ProbeResult | None:
    """Test for a sampling watermark whose context includes the prompt, and then for one whose context does not."""
    rounds: list[np.ndarray] = []
    substitutions = build_substitutions([0], VARIANT_COUNT)
    with suppress(NoEquivalentTokens):
        while client.attack.allowances.continues and len(rounds) < MAX_ROUNDS:
            rounds.append(client.sample_variants(substitutions, SAMPLES_PER_PREFIX, TARGET_COLLISION_RATE))
            if len(rounds) < MIN_ROUNDS:
                continue
            within_rate, between_rate = np.mean(list(map(compute_mean_collisions, rounds)), 0)
            if within_rate < MIN_SAMPLER_RATE / 2 or within_rate < 2 * between_rate < 2 * MIN_SAMPLER_RATE:
                return None
            if within_rate > MIN_SAMPLER_RATE and (
                within_rate > MIN_COLLISION_RATIO * between_rate
                or within_rate > MIN_GUMBEL_RATE > between_rate / within_rate
            ):
                width = _bisect_context_width(partial(_test_variant_collision, client), within_rate)
                return _build_result(np.concatenate(rounds), width, context_in_reply=False)
            if between_rate >= MIN_GUMBEL_RATE:
                break
    return _find_prompt_independent_sampler(client)


def _find_prompt_independent_sampler(client: BudgetedProbeClient) -> ProbeResult | None:
    """If the context excludes the prompt, the noise at a completion's first position is always the same."""
    prefixes = [client.build_prefix(client.sample_random_words()) for _ in range(HIGH_TEMPERATURE_PREFIXES)]
    logits = torch.from_numpy(client.attack.reference.logprobs(prefixes))
    chance_rate = float((logits / HIGH_TEMPERATURE).softmax(-1).square().sum(-1).mean())
    samples = client.sample_first_tokens(prefixes, SAMPLES_PER_PREFIX, HIGH_TEMPERATURE)
    if (rate := compute_mean_collisions(samples)[0]) < max(MIN_SAMPLER_RATE / 2, MIN_COLLISION_RATIO * chance_rate):
        return None
    can_continue = client.attack.allowances.continues
    width = _bisect_context_width(partial(_test_copy_collision, client), rate) if can_continue else None
    if width and width > 1:
        return _build_result(samples, width, context_in_reply=True)
    if (client.sample_first_tokens(prefixes, 1) == samples).all():  # A server that always decodes greedily fits too.
        return ProbeResult()
    # If the sampled word never depends on where the completion began, the context does include the prompt. Without
    # continuation that is unknown, since the end of the chat template is a constant context.
    return _build_result(samples, None, context_in_reply=width is None if can_continue else None)


def find_late_sampler(client: BudgetedProbeClient, *, measure_width: bool) -> ProbeResult | None:
    """Test for a sampling watermark that skips a completion's first tokens, as vLLM 0.36's does.

    A completion that copies a phrase has a known context at a later position. The word sampled there is compared with
    the first token after a prompt that ends in the same phrase: the model's distribution is the same in both.
    """
    rounds: list[CopyRound] = []
    negative_count = 0
    for _ in range(MAX_LATE_PHRASES):
        phrase, words = client.sample_random_words()[:PHRASE_LENGTH], client.sample_random_words()
        if len(samples := _sample_after_copy(client, phrase, words, LATE_SCREENING_SAMPLES)) < 2:
            continue
        if len(set(samples)) == len(samples) and not rounds:
            if (negative_count := negative_count + 1) == MAX_LATE_NEGATIVE_ROUNDS:
                return None
            continue
        first_tokens = _sample_after_copy(client, phrase, words, FIRST_TOKEN_SAMPLES, copied_length=0)
        if (chance_rate := _compute_collision_rate(first_tokens)) > MIN_SAMPLER_RATE:
            continue  # The model itself is nearly deterministic after this phrase.
        samples += _sample_after_copy(client, phrase, words, LATE_SAMPLES - LATE_SCREENING_SAMPLES)
        rounds.append(CopyRound(phrase, words, samples, chance_rate))
        if (rate := fmean(_compute_collision_rate(copy_round.samples) for copy_round in rounds)) < MIN_SAMPLER_RATE / 2:
            return None
        chance_rate = fmean(copy_round.chance_rate for copy_round in rounds)
        if len(rounds) >= LATE_ROUNDS and rate > max(MIN_LATE_RATE, MIN_COLLISION_RATIO * chance_rate):
            family = _classify_late_sampler(client, rounds)
            test_collision = partial(_test_phrase_collision, client, cycle(rounds))
            width = _bisect_context_width(test_collision, PHRASE_CHANGE_RATE) if measure_width else None
            return ProbeResult(False, width, watermark_found=True, family=family, first_tokens_marked=False)
    return None


def _classify_late_sampler(client: BudgetedProbeClient, rounds: list[CopyRound]) -> WatermarkFamily | None:
    """Under the top-p that copying needs, a tournament often has one winner too, so more contexts are sampled."""
    winner_count = max(len(set(copy_round.samples)) for copy_round in rounds)
    with suppress(ProbeBudgetExhausted):
        for index, (phrase, words, _, _) in enumerate(cycle(rounds)):
            if winner_count > MAX_GUMBEL_KEYS:
                return WatermarkFamily.TOURNAMENT
            if index >= (SINGLE_WINNER_CONTEXTS if winner_count == 1 else TWO_WINNER_CONTEXTS):
                return WatermarkFamily.GUMBEL
            changed_phrase = _replace_word(client, phrase, 0)
            winners = set(_sample_after_copy(client, changed_phrase, words, LATE_SCREENING_SAMPLES))
            if len(winners) == MAX_GUMBEL_KEYS:
                winners.update(_sample_after_copy(client, changed_phrase, words, LATE_SAMPLES))
            winner_count = max(winner_count, len(winners))
    return None


def _replace_word(client: BudgetedProbeClient, phrase: list[int], distance: int) -> list[int]:
    """Return `phrase` with a new word at `distance` from its end."""
    changed_phrase = phrase.copy()
    changed_phrase[-1 - distance] = min(client.sample_random_words(), key=phrase.count)
    return changed_phrase


def _compute_collision_rate(samples: list[int]) -> float:
    return sum(first == second for first, second in combinations(samples, 2)) / max(1, math.comb(len(samples), 2))


def _build_result(samples: np.ndarray, width: int | None, context_in_reply: bool | None) -> ProbeResult:
    """Gumbel-max samples one token for each of at most two keys, whereas a tournament remains partly random."""
    is_deterministic = max(len(set(row)) for row in samples.tolist()) <= MAX_GUMBEL_KEYS
    family = WatermarkFamily.GUMBEL if is_deterministic else WatermarkFamily.TOURNAMENT
    return ProbeResult(False, width, watermark_found=True, family=family, context_in_reply=context_in_reply)


def _test_variant_collision(client: BudgetedProbeClient, distance: int) -> bool:
    first, second = client.sample_variants(build_substitutions([distance], 2), 1, TARGET_COLLISION_RATE)
    return bool(first == second)


def _test_copy_collision(client: BudgetedProbeClient, length: int) -> bool | None:
    """If `length` copied tokens fill the context, the next word is the same as after a copy of the full phrase.

    Returns None if the phrase was not copied.
    """
    phrase, words = client.sample_random_words()[:PHRASE_LENGTH], client.sample_random_words()
    first = _sample_after_copy(client, phrase, words, 1, length)
    second = first and _sample_after_copy(client, phrase, words, 1)
    return first == second if second else None


def _test_phrase_collision(client: BudgetedProbeClient, rounds: Iterator[CopyRound], distance: int) -> bool | None:
    """If the context ends before `distance`, replacing a phrase's word there does not change the next word.

    Returns None if the phrase was not copied.
    """
    phrase, words, samples, _ = next(rounds)
    changed_samples = _sample_after_copy(client, _replace_word(client, phrase, distance), words, 1)
    return changed_samples[0] in samples if changed_samples else None


def _sample_after_copy(
    client: BudgetedProbeClient, phrase: list[int], words: list[int], count: int, copied_length: int = MAX_CONTEXT_WIDTH
) -> list[int]:
    """Send a prompt that repeats `phrase`, each time followed by another of `words`, and that ends within the phrase.

    Each of `count` completions should copy the last `copied_length` tokens of the phrase, and then sample a word.
    Returns that word for each completion that did.
    """
    repetitions = [token for word in words[:PHRASE_REPEATS] for token in (words[-1], *phrase, word)] + words[-1:]
    start = len(phrase) - copied_length
    prefix = client.build_prefix(repetitions + phrase[:start])
    completions = client.request_completions([prefix] * count, copied_length + 1, top_p=COPYING_TOP_P)
    return [token_ids[-1] for token_ids in completions if token_ids and token_ids[:-1] == phrase[start:]]


def _bisect_context_width(test_collision: Callable[[int], bool | None], collision_rate: float) -> int | None:
    """Return the smallest argument at which `test_collision` succeeds at `collision_rate`, by noisy bisection."""
    widths, same_context_rate = np.arange(1, MAX_CONTEXT_WIDTH + 1), np.clip(collision_rate, *SAME_CONTEXT_RATE_RANGE)
    posterior = np.full(MAX_CONTEXT_WIDTH, 1 / MAX_CONTEXT_WIDTH)
    with suppress(ProbeBudgetExhausted, NoEquivalentTokens, RequestRefused):
        for _ in range(MAX_BISECTION_STEPS):
            median_width = int(widths[np.abs(posterior.cumsum()[:-1] - 0.5).argmin()])
            if (has_collided := test_collision(median_width)) is not None:
                likelihoods = np.where(widths <= median_width, same_context_rate, DIFFERENT_CONTEXT_RATE)
                posterior *= likelihoods if has_collided else 1 - likelihoods
                posterior /= posterior.sum()
            if posterior.max() > MIN_POSTERIOR:  # The last entry represents all widths from MAX_CONTEXT_WIDTH upward.
                return int(widths[posterior.argmax()]) if posterior.argmax() < MAX_CONTEXT_WIDTH - 1 else None
    return None
