"""Detect a green list from text: a context-dependent one by the substitution test, and a fixed one by token counts."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from smoothmark_attacker.estimation.reply_counts import PROBE_STREAM, count_reply_tokens, iter_reply_batches
from smoothmark_attacker.estimation.token_counts import TokenCounts
from smoothmark_attacker.probing.result import ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.text.client import (
    VARIANT_COUNT,
    BudgetedProbeClient,
    NoEquivalentTokens,
    ProbeBudgetExhausted,
    compute_collision_rates,
    compute_mean_collisions,
)
from smoothmark_attacker.probing.text.samplers import MAX_CONTEXT_WIDTH
from smoothmark_attacker.probing.undertrained_tokens import Substitution, build_substitutions

# From distances to the minimum number of rounds. The screening tests substitute two tokens, since a min-hash often
# ignores a change of one. Some hashes use only the oldest id.
SCREENING_TESTS = {(0, 2): 3, (1, 3): 2}
SAMPLES_PER_VARIANT, TARGET_COLLISION_RATE = 16, 0.1
MAX_NULL_EFFECT = 0.04  # Slight differences between the input tokens can have this effect on an unwatermarked target.
MIN_LIST_EFFECT = 0.2  # A screening test must exclude this: the effect of δ = 1, if temperature does not amplify it.
POSITIVE_SIGMAS, NEGATIVE_SIGMAS = 3.5, 1.5
POSITION_SIGMAS = 3.0  # The threshold for one position, once a list has been detected.
MIN_ROUNDS, MAX_ROUNDS = 3, 5  # One round can miss an effect, if its few top tokens are all green or all red.
SINGLE_TOKEN_EFFECT_RATIO = 0.3  # One token in the context has at least this fraction of the screening test's effect.
GRID_SIZE, SAMPLES_PER_GRID_POINT, MIN_GRID_ROUNDS, MAX_GRID_ROUNDS = 4, 7, 2, 8
GRID_STANDARD_ERROR = 0.015  # Of a collision rate in one round, as measured under 3gram.
STOPPING_SIGMAS, DECISION_SIGMAS = 1.5, 0.5  # The distance from the decision boundary between the two families.
# The fraction of the effect that remains if part of the context is shared is 0.38 under a min-hash, and otherwise 0.
MIN_HASH_THRESHOLD = 0.18
POSITIVE_LOG_ODDS, NEGATIVE_LOG_ODDS = 6.0, -2.0  # The disagreement between two models alone gives up to 3.


class CollisionTestResult(NamedTuple):
    """The effect is the excess of collisions after one variant over those between variants, relative to chance.

    Under a green list it is about the variance of e^(δ·green) over its squared mean: 0.58 at γ = 0.5 and δ = 2.
    """

    has_effect: bool | None
    effect_size: float
    standard_error: float  # Under the null hypothesis.


def find_context_list(client: BudgetedProbeClient) -> ProbeResult:
    outcomes = []
    for distances, min_rounds in SCREENING_TESTS.items():
        test = _run_collision_test(client, distances, MIN_LIST_EFFECT, min_rounds, POSITIVE_SIGMAS)
        if test.has_effect:
            return _classify_context_list(client, test.effect_size)
        outcomes.append(test.has_effect)
    return ProbeResult(green_list=None if None in outcomes else False)


def find_fixed_list(client: BudgetedProbeClient) -> ProbeResult:
    token_counts, log_odds = TokenCounts(client.attack.vocabulary.size), 0.0
    for replies in iter_reply_batches(client.attack, client.remaining_queries, PROBE_STREAM):
        count_reply_tokens(client.attack, token_counts, replies)
        if (log_odds := token_counts.fit_parameters()) > POSITIVE_LOG_ODDS:
            return ProbeResult(True, 0, watermark_found=True, family=WatermarkFamily.FIXED_LIST)
    return ProbeResult(green_list=False if log_odds < NEGATIVE_LOG_ODDS else None)


def _run_collision_test(
    client: BudgetedProbeClient,
    distances: tuple[int, ...],
    min_effect: float = 0,
    min_rounds: int = 0,
    sigmas: float = POSITION_SIGMAS,
) -> CollisionTestResult:
    """Test sequentially whether substitutions at `distances` change the distribution of the next token.

    The test is positive at `sigmas` standard errors, and negative once `min_rounds` rounds exclude `min_effect`.
    """
    totals, substitutions = np.zeros(3), build_substitutions(distances, VARIANT_COUNT)
    for round_count in range(1, MAX_ROUNDS + 1):
        samples = client.sample_variants(substitutions, SAMPLES_PER_VARIANT, TARGET_COLLISION_RATE)
        totals += _compute_collision_excess(samples)
        excess, variance, scale = totals
        effect_size, error = float(excess / (scale + 1e-9)), float(variance**0.5 / scale) if scale else np.inf
        if effect_size > MAX_NULL_EFFECT + sigmas * error:
            return CollisionTestResult(True, effect_size, error)
        if round_count >= min_rounds and effect_size + NEGATIVE_SIGMAS * error < min_effect:
            return CollisionTestResult(False, effect_size, error)
    return CollisionTestResult(None, effect_size, error)


def _compute_collision_excess(samples: np.ndarray) -> tuple[float, float, float]:
    """Return the excess collision rate within the rows of [variant, sample] `samples`, its variance, and its scale."""
    within_rate, between_rate = compute_mean_collisions(samples)
    frequencies = np.unique(samples, return_counts=True)[1] / samples.size
    pair_rate, triple_rate = (frequencies**2).sum(), (frequencies**3).sum()
    pair_count = (len(samples) - 1) * samples.shape[1] * (samples.shape[1] - 1)
    variance = 2 * (pair_rate - 2 * triple_rate + pair_rate**2) / pair_count
    return within_rate - between_rate, variance, pair_rate * (1 - pair_rate)


def _classify_context_list(client: BudgetedProbeClient, screening_effect: float) -> ProbeResult:
    width, family = None, None
    with suppress(ProbeBudgetExhausted, NoEquivalentTokens):
        if distances := _find_context_distances(client, screening_effect):
            width = max(distances) + 1
            family = _classify_hash(client, width) if len(distances) > 1 else WatermarkFamily.CONTEXT_LIST
            # Under a min-hash one id has an effect only occasionally, so the end of the context is tested again.
            if family is WatermarkFamily.SELF_HASH and _run_collision_test(client, (width,)).has_effect:
                width += 1
    return ProbeResult(watermark_found=True, green_list=True, family=family, context_width=width)


def _find_context_distances(client: BudgetedProbeClient, screening_effect: float) -> list[int]:
    """Return the distances with an effect. Some hashes skip the latest ids, so only a later negative ends the search.

    Distance 0 is tested only if it changes the conclusion, which leaves queries for `_classify_hash`.
    """
    min_effect = min(MIN_LIST_EFFECT, SINGLE_TOKEN_EFFECT_RATIO * screening_effect)

    def has_effect(distance: int) -> bool:
        outcome, effect_size, error = _run_collision_test(client, (distance,), min_effect, MIN_ROUNDS)
        return effect_size > MAX_NULL_EFFECT + NEGATIVE_SIGMAS * error if outcome is None else outcome

    distances = [1] if has_effect(1) else [0] if has_effect(0) else []
    for distance in range(2, MAX_CONTEXT_WIDTH):
        if has_effect(distance):
            distances.append(distance)
        elif distances or distance >= max(map(max, SCREENING_TESTS)):
            return [0, 1] if distances == [1] and has_effect(0) else distances
    return []


def _classify_hash(client: BudgetedProbeClient, width: int) -> WatermarkFamily | None:
    """Sample a grid of contexts, in which a row shares its last token and a column an older one.

    Contexts that share one token collide more often under a min-hash, but not under a hash of all ids.
    """
    points = np.array(list(np.ndindex(GRID_SIZE, GRID_SIZE)))
    grid: list[Substitution] = [
        {0: VARIANT_COUNT - 1 - row, min(2, width - 1): column} for row, column in points.tolist()
    ]
    shared_counts = (points[:, None] == points).sum(2)
    rate_sums = np.zeros(3)  # The collision rates between contexts that share no, one and both tokens.
    round_count, z_score = 0, 0.0
    with suppress(ProbeBudgetExhausted):
        while round_count < MIN_GRID_ROUNDS or (abs(z_score) < STOPPING_SIGMAS and round_count < MAX_GRID_ROUNDS):
            rates = compute_collision_rates(client.sample_variants(grid, SAMPLES_PER_GRID_POINT, TARGET_COLLISION_RATE))
            rate_sums += [rates[shared_counts == count].mean() for count in range(3)]
            round_count += 1
            excess = rate_sums[1] - rate_sums[0] - MIN_HASH_THRESHOLD * (rate_sums[2] - rate_sums[0])
            z_score = excess / (GRID_STANDARD_ERROR * round_count**0.5)
    if abs(z_score) < DECISION_SIGMAS:
        return None
    return WatermarkFamily.SELF_HASH if z_score > 0 else WatermarkFamily.CONTEXT_LIST
