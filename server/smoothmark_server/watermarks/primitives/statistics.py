"""The null distributions of sums of token scores."""

import math
from typing import Any

import numpy as np
from scipy import special


def compute_z_score(total: float, count: float, mean: float, std: float) -> float:
    return (total - count * mean) / (std * math.sqrt(count))


def compute_binomial_tails(successes: float, trials: float, probability: float) -> tuple[float, float]:
    """Return P(X ≥ successes) and P(X ≤ successes). Weighted scores make both counts fractional."""
    failures = trials - successes
    upper_tail = special.betainc(successes, failures + 1, probability) if successes > 0 else 1.0
    lower_tail = special.betainc(failures, successes + 1, 1 - probability) if failures > 0 else 1.0
    return upper_tail, lower_tail


def compute_gamma_tails(total: float, count: float, null_variances: float = 1.0) -> tuple[float, float]:
    """Return both tails of a sum of `count` scores of mean 1. They are exact for Exp(1) scores."""
    return special.gammaincc(count / null_variances, total / null_variances), special.gammainc(
        count / null_variances, total / null_variances
    )


def compute_skewed_tails(z: float, skewness: float) -> tuple[float, float]:
    """Return both normal tails of `z`. On the skewed side, a gamma distribution's tail is used if it is larger."""
    if skewness < 0:
        return compute_skewed_tails(-z, -skewness)[::-1]
    upper_tail, lower_tail = special.ndtr(-z), special.ndtr(z)
    if skewness > 0 and z > 0:
        shape = 4 / skewness**2
        upper_tail = max(upper_tail, special.gammaincc(shape, shape + z * math.sqrt(shape)))
    return upper_tail, lower_tail


def estimate_null_moments(scores: np.ndarray) -> tuple[float, float]:
    """Return an upper bound (two standard errors) on the standard deviation of sampled `scores`, and their skewness."""
    deviations = scores - scores.mean()
    squares = deviations * deviations
    variance = float(squares.mean() + 2 * squares.std() / math.sqrt(len(scores)))
    return math.sqrt(variance), float((squares * deviations).mean()) / variance**1.5


def build_greenlist_report(
    is_green: np.ndarray, weights: np.ndarray, gamma: float, z_threshold: float
) -> dict[str, Any] | None:
    """Run Kirchenbauer et al.'s z-test, which counts repeats. `is_green` and `weights` have shape [token_count]."""
    if not (scored_count := int(np.count_nonzero(weights))):
        return None
    z = float(weights @ is_green - gamma * weights.sum()) / math.sqrt(gamma * (1 - gamma) * float(weights @ weights))
    counts = {"tokens_scored": scored_count, "green_tokens": int(np.count_nonzero(is_green * weights))}
    return {"score": z, "z": z, "p_value": float(special.ndtr(-z)), **counts, "verdict": z > z_threshold}
