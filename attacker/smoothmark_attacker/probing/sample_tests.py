"""Detect a watermark that is omitted from the logprobs, from many samples of a completion's first token."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import rel_entr
from scipy.stats import chi2

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.logit_extraction.grouped import PROMOTION_BIAS
from smoothmark_attacker.probing.prefixes import build_random_prefixes, select_high_entropy_prefixes
from smoothmark_attacker.probing.result import WatermarkFamily
from smoothmark_attacker.probing.undertrained_tokens import UndertrainedTokens
from smoothmark_shared.models.sampling import create_rng

# The G-test uses two prefixes, since the 8 tokens of one can be all green or all red by chance.
CANDIDATE_COUNT, G_TEST_PREFIXES, G_TEST_SAMPLES, BIN_COUNT = 32, 2, 80, 8
FALSE_POSITIVE_RATE = 1e-5
MIN_TAIL_MASS = 0.01  # Under noise, the top-K probabilities can sum to more than 1.
SAMPLER_PREFIXES, SAMPLER_SAMPLES = 5, 24
MAX_GUMBEL_KEYS = 2  # vLLM and SGLang can mix two keys, each of which determines one token.
# A green list makes a token at most 1/γ times more likely. Under a tournament, several prefixes each have a token
# whose count is at least MIN_WINNER_COUNT, and MIN_COUNT_RATIO times its expected count.
MIN_COUNT_RATIO, MIN_WINNER_COUNT, MIN_WINNER_PREFIXES = 10, 5, 2
PROMOTED_TOKEN_COUNT = 16  # Samples among so many collide at a rate of 1/16, and of 1/4 under a strong fixed list.
MIN_COLLISION_RATE = 0.3
CONCURRENT_REQUESTS = 4


def detect_sample_mismatch(attack: Attack) -> bool | None:
    """Return whether the endpoint's samples deviate from its logprobs by a G-test, or None if it has no bins."""
    candidates = list(map(attack.build_prompt_ids, attack.reference.get_natural_prefixes(CANDIDATE_COUNT)))
    top_probabilities = np.sort(np.exp(attack.reference.logprobs(candidates)))[:, -BIN_COUNT:]
    evenness = top_probabilities.sum(1) - 2 * top_probabilities[:, -1]  # This is high if several tokens share the mass.
    prefixes = [candidates[index] for index in evenness.argsort()[-G_TEST_PREFIXES:]]
    samples = _sample_first_positions(attack, prefixes, G_TEST_SAMPLES)
    statistic, degrees_of_freedom = np.sum(
        [_compute_g_statistic(attack, *pair) for pair in zip(prefixes, samples, strict=True)], axis=0
    )
    return bool(chi2.sf(statistic, degrees_of_freedom) < FALSE_POSITIVE_RATE) if degrees_of_freedom else None


def classify_sampler(attack: Attack) -> WatermarkFamily | None:
    """Even at high entropy, a Gumbel watermark samples one token per key, and a tournament only a few."""
    samples = _sample_first_positions(attack, select_high_entropy_prefixes(attack, SAMPLER_PREFIXES), SAMPLER_SAMPLES)
    counters = [Counter(position.token_id for position in positions) for positions in samples]
    if all(len(counter) <= MAX_GUMBEL_KEYS for counter in counters):
        return WatermarkFamily.GUMBEL
    winner_prefix_count = sum(
        any(
            position.token_id is not None
            and counter[position.token_id]
            >= max(MIN_WINNER_COUNT, MIN_COUNT_RATIO * SAMPLER_SAMPLES * np.exp(position.logprobs[position.token_id]))
            for position in positions
        )
        for counter, positions in zip(counters, samples, strict=True)
    )
    return WatermarkFamily.TOURNAMENT if winner_prefix_count >= MIN_WINNER_PREFIXES else None


def detect_reply_only_context(attack: Attack) -> bool | None:
    """A sampling watermark that ignores the prompt selects the same under-trained tokens after every prompt."""
    capabilities, tokens = attack.allowances, UndertrainedTokens(attack).token_ids[:PROMOTED_TOKEN_COUNT]
    if not (capabilities.bias_works and capabilities.continues) or capabilities.max_logit_bias < len(tokens):
        return None
    request = CompletionRequest(build_random_prefixes(attack, len(tokens)), dict.fromkeys(tokens, PROMOTION_BIAS), 1)
    (positions,) = request_first_positions(attack.endpoint, [request], CONCURRENT_REQUESTS)
    counter = Counter(position.token_id for position in positions if position.token_id is not None)
    pair_count = max(1, counter.total() * (counter.total() - 1))
    return sum(count * (count - 1) for count in counter.values()) / pair_count > MIN_COLLISION_RATE


def _sample_first_positions(attack: Attack, prefixes: Sequence[TokenIds], count: int) -> list[list[PositionLogprobs]]:
    seeds = create_rng(attack.settings.seed).integers(2**30, size=len(prefixes)).tolist()
    requests = [
        CompletionRequest([prefix] * count, logprobs=attack.allowances.top_k, seed=seed)
        for prefix, seed in zip(prefixes, seeds, strict=True)
    ]
    return request_first_positions(attack.endpoint, requests, CONCURRENT_REQUESTS)


def _compute_g_statistic(attack: Attack, prefix: TokenIds, samples: list[PositionLogprobs]) -> tuple[float, int]:
    """Return the G statistic of the top tokens' counts in `samples`, and its degrees of freedom."""
    logprobs = samples[0].logprobs
    top_tokens = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: attack.allowances.top_k]
    # Some servers apply a repetition penalty by default, after they compute the logprobs.
    tokens = [token for token in top_tokens if token not in prefix][:BIN_COUNT]
    counts = np.array([sum(sample.token_id == token for sample in samples) for token in tokens])
    probabilities = np.exp(
        [np.mean([sample.logprobs[token] for sample in samples if token in sample.logprobs]) for token in tokens]
    )
    tail_count, tail_mass = len(samples) - counts.sum(), max(1 - probabilities.sum(), MIN_TAIL_MASS)
    # Only an excess of tail samples is evidence, since a server may truncate the tail by default.
    if tail_count > tail_mass * len(samples):
        counts, probabilities = np.append(counts, tail_count), np.append(probabilities, tail_mass)
    if len(counts) < 2:
        return 0.0, 0
    expected = probabilities / probabilities.sum() * counts.sum()
    overdispersion = 1 + expected.max() * attack.allowances.rounding**2 / 12
    return float(2 * rel_entr(counts, expected).sum() / overdispersion), len(counts) - 1
