"""Point estimates with their sample sizes and 95% confidence intervals.

Texts that share a key or one run of an attack have correlated errors. `groups` gives each text's cluster, and an
interval is the wider of the per-text interval and the cluster-robust one.

Where texts are added until an interval is decisive, `look_count` is the number of interim analyses. The 5% error rate
is divided among them (Bonferroni), so the interval holds at whichever sample size the audit stops.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from smoothmark_audit.results.metrics import Estimate

TAIL_PROBABILITY = 0.025  # The probability of each tail.
CRITICAL_Z = -float(special.ndtri(TAIL_PROBABILITY))
AUC_GRID_SIZE = 10_001
ROC_POINTS = 200  # More points would not be visible in a plot.
ClusterIndices = Sequence[int] | None


def estimate_mean(values: Sequence[float], groups: ClusterIndices = None, *, look_count: int = 1) -> Estimate | None:
    """Estimate the mean of `values` with Student's t interval. Returns None for no values."""
    if not len(values):
        return None
    value = float(np.mean(values))
    return _build_estimate(value, np.asarray(values) - value, groups, look_count)


def estimate_positive_mean(
    values: Sequence[float], groups: ClusterIndices = None, lower_bound: float = 0, *, look_count: int = 1
) -> Estimate | None:
    """Estimate the mean of a skewed quantity of at least `lower_bound`, with the interval on a log scale."""
    mean = estimate_mean(values, groups, look_count=look_count)
    if mean is None or mean.high is None or mean.value <= lower_bound:
        return mean
    factor = math.exp(mean.high / mean.value - 1)
    return mean.model_copy(update={"low": max(lower_bound, mean.value / factor), "high": mean.value * factor})


def estimate_ratio(
    numerators: Sequence[float], denominators: Sequence[float], groups: ClusterIndices = None, *, look_count: int = 1
) -> Estimate | None:
    """Estimate `sum(numerators) / sum(denominators)`, with the interval of the delta method."""
    if math.isclose(sum(denominators), 0, abs_tol=1e-6):
        return None
    value = sum(numerators) / sum(denominators)
    return _build_estimate(
        value, (np.array(numerators) - value * np.array(denominators)) / np.mean(denominators), groups, look_count
    )


def estimate_proportion(
    flags: Sequence[bool], groups: ClusterIndices = None, *, look_count: int = 1
) -> Estimate | None:
    """Estimate the fraction of true `flags`, with Wilson's interval at the effective sample size of the clusters."""
    if not flags:
        return None
    value, effective_size = sum(flags) / len(flags), float(len(flags))
    quantile = -float(special.ndtri(TAIL_PROBABILITY / look_count))
    if cluster_half_width := _compute_half_width(np.array(flags) - value, groups, look_count):
        effective_size = min(effective_size, value * (1 - value) * (quantile / cluster_half_width) ** 2)
    shrinkage = quantile**2 / effective_size
    center, half_width = (
        (value + shrinkage / 2) / (1 + shrinkage),
        math.sqrt(shrinkage * (value * (1 - value) + shrinkage / 4)) / (1 + shrinkage),
    )
    return Estimate(value=value, low=max(0.0, center - half_width), high=min(1.0, center + half_width), n=len(flags))


def estimate_auc(scores: np.ndarray, is_green: np.ndarray) -> Estimate:
    """Estimate the ROC AUC of [token] `scores` for the mask `is_green`, with Hanley and McNeil's interval."""
    green_count, red_count = int(is_green.sum()), int((~is_green).sum())
    rank_sum = float(stats.rankdata(scores.astype(np.float64))[is_green].sum())
    pair_count = green_count * red_count
    auc = (rank_sum - green_count * (green_count + 1) / 2) / pair_count
    covariance = (green_count - 1) * (auc / (2 - auc) - auc**2) + (red_count - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    half_width = CRITICAL_Z * math.sqrt(max(0.0, (auc * (1 - auc) + covariance) / pair_count))
    return Estimate(value=auc, low=max(0.0, auc - half_width), high=min(1.0, auc + half_width), n=len(scores))


def estimate_auroc(scores: np.ndarray, is_positive: np.ndarray) -> Estimate:
    """Estimate the AUC of [text] `scores` with Newcombe's score interval, which has a positive width at an AUC of 1."""
    auc, size = estimate_auc(scores, is_positive).value, len(scores) / 2 - 1
    candidates = np.linspace(0, 1, AUC_GRID_SIZE)
    correlations = (1 - candidates) / (2 - candidates) + candidates / (1 + candidates)
    variances = candidates * (1 - candidates) * (1 + size * correlations) / (is_positive.sum() * (~is_positive).sum())
    accepted = [auc, *candidates[(candidates - auc) ** 2 <= CRITICAL_Z**2 * variances]]
    return Estimate(value=auc, low=min(accepted), high=max(accepted), n=len(scores))


def estimate_geometric_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """Estimate the ratio of two independent samples' geometric means, with a conservative Welch interval."""
    if (min_size := min(len(numerators), len(denominators))) < 2:
        return None
    first, second = np.log(numerators), np.log(denominators)
    standard_error = math.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    factor = math.exp(special.stdtrit(min_size - 1, 1 - TAIL_PROBABILITY) * standard_error)
    value = math.exp(first.mean() - second.mean())
    return Estimate(value=value, low=value / factor, high=value * factor, n=len(first))


def compute_roc(scores: np.ndarray, is_green: np.ndarray) -> list[list[float]]:
    """Return [false-positive rates, true-positive rates] at no more than `ROC_POINTS` corners of the ROC curve."""
    order = np.argsort(-scores, kind="stable")
    tie_ends = np.r_[np.flatnonzero(np.diff(scores[order])), len(scores) - 1]
    true_positives = np.cumsum(is_green[order])[tie_ends]
    counts = np.stack([tie_ends + 1 - true_positives, true_positives])
    is_corner = np.r_[True, np.diff(counts, 2).any(0), True][: len(tie_ends)]
    rates = np.pad(counts[:, is_corner], ((0, 0), (1, 0))) / counts[:, -1:]
    return rates[:, np.unique(np.linspace(0, rates.shape[1] - 1, ROC_POINTS).astype(int))].round(4).tolist()


def _build_estimate(value: float, residuals: np.ndarray, groups: ClusterIndices, look_count: int) -> Estimate:
    if (half_width := _compute_half_width(residuals, range(len(residuals)), look_count)) is None:
        return Estimate(value=value, n=len(residuals))
    half_width = max(half_width, _compute_half_width(residuals, groups, look_count) or 0)
    return Estimate(value=value, low=value - half_width, high=value + half_width, n=len(residuals))


def _compute_half_width(residuals: np.ndarray, groups: ClusterIndices, look_count: int) -> float | None:
    """Return the cluster-robust half-width. With one text in each group, it is that of the t interval."""
    if groups is None or (group_count := len(set(groups))) < 2:
        return None
    standard_error = math.sqrt(group_count / (group_count - 1) * np.square(np.bincount(groups, residuals)).sum()) / len(
        residuals
    )
    return float(special.stdtrit(group_count - 1, 1 - TAIL_PROBABILITY / look_count)) * standard_error
