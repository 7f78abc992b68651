"""Locating a watermarked passage in a long text.

By the union bound, the probability that any of several tests is significant is at most the sum of their probabilities,
however they overlap. So the search tests a grid of windows that depends only on the text's length, and applies a
Bonferroni correction to each window's p-value. Boundaries are fitted afterwards, and do not affect the verdict.
"""

import math
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from smoothmark_server.detection.contrast import ContrastTest
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks.z_test import TokenEvidence
from smoothmark_shared.jit import njit_cached

MIN_SEARCH_TOKENS = 256  # In a shorter text, the full-text test detects any passage that the search would.
MIN_MULTI_KEY_SEARCH_TOKENS = 96  # With several keys, two short completions can each have a different key.
MIN_WINDOW_LENGTH = 48  # A shorter window is rarely significant after the correction.
LENGTH_RATIO, STEPS_PER_WINDOW = 1.5, 8  # On this grid, some window has at least 85% of a passage's z.
# Lengths near this get most of the false-positive rate: longer windows need less, and shorter ones have little power.
TYPICAL_PASSAGE_LENGTH = 200
MIN_WINDOW_Z = 3.0  # No window with a lower z is significant after the correction.
CONTRAST_WINDOW_COUNT = 4  # The contrast test ranks windows slightly differently from z, so it is run on several.
REPEAT_DISTANCE = 64  # When boundaries are fitted, a repeated n-gram counts again after this many tokens.
MAX_TOKEN_Z = 3.0  # Standardized scores are clipped, so that one outlier cannot move a boundary far.
EDGE_PRIOR_NATS = 3.0  # the prior log odds that a boundary is at an end of the text instead of at a given inner token


class Window(NamedTuple):
    p_value: float  # corrected for the search
    start: int
    stop: int
    key_index: int  # into `PassageSearch.evidence_by_key`


class PassageSearch:
    def __init__(self, detector: TokenDetector, evidence: TokenEvidence) -> None:
        self._detector, self.evidence_by_key = detector, (evidence, *evidence.other_keys)
        self._contrast_tests: dict[int, ContrastTest] = {}

    @cached_property
    def windows(self) -> list[Window]:
        """The best windows of each length and key, by ascending p-value."""
        token_count, windows = len(self.evidence_by_key[0].ids), []
        for key_index, evidence in enumerate(self.evidence_by_key):
            arrays = evidence.centered_scores, evidence.null_variances, evidence.previous_indices
            for length, alpha_fraction in _allocate_window_lengths(token_count).items():
                if not len(z := compute_window_z(*arrays, length, MIN_WINDOW_Z)):
                    continue
                window_count = CONTRAST_WINDOW_COUNT if ContrastTest.is_applicable(evidence, length) else 1
                for index in np.argsort(-z)[:window_count].tolist():
                    if z[index] > MIN_WINDOW_Z:
                        start = index * length // STEPS_PER_WINDOW
                        stop = min(start + length, token_count)
                        p_value = self.compute_p_value(start, stop, key_index) * len(z) / alpha_fraction
                        windows.append((-z[index], Window(p_value, start, stop, key_index)))
        # Several p-values can underflow to 0, so z breaks ties.
        return [window for _, window in sorted(windows, key=lambda pair: (pair[1].p_value, pair[0]))]

    def compute_p_value(self, start: int, stop: int, key_index: int) -> float:
        """Return the p-value of one token range, without the correction for the search."""
        if ContrastTest.is_applicable(self.evidence_by_key[key_index], stop - start):
            if key_index not in self._contrast_tests:
                self._contrast_tests[key_index] = ContrastTest(self.evidence_by_key[key_index])
            return self._contrast_tests[key_index].compute_p_value(start, stop) * len(self.evidence_by_key)
        detection = self._detector.evaluate_single_key(self.evidence_by_key[key_index], start, stop)
        return 1.0 if detection.too_short or detection.p_value is None else detection.p_value


def _allocate_window_lengths(token_count: int) -> dict[int, float]:
    """Return each window length, and its fraction of the search's false-positive rate."""
    return _allocate_powers(math.ceil(math.log(token_count / MIN_WINDOW_LENGTH, LENGTH_RATIO) - 0.5))


@cache
def _allocate_powers(length_count: int) -> dict[int, float]:
    powers = range(length_count)
    lengths = [STEPS_PER_WINDOW * round(MIN_WINDOW_LENGTH * LENGTH_RATIO**power / STEPS_PER_WINDOW) for power in powers]
    weights = [1 / (1 + math.log2(length / TYPICAL_PASSAGE_LENGTH) ** 2) for length in lengths]
    return {length: weight / sum(weights) for length, weight in zip(lengths, weights, strict=True)}


@njit_cached(nogil=True, error_model="numpy")
def compute_window_z(
    centered_scores: np.ndarray, null_variances: np.ndarray, previous_indices: np.ndarray, length: int, min_z: float
) -> np.ndarray:
    """Compute the z of every window of `length` tokens, counting each n-gram once per window.

    A position counts in a contiguous range of windows: those that contain it and start after its previous occurrence.
    Adding its value at the start of that range, and subtracting it after the end, gives all sums in one pass.

    Args:
        centered_scores: Shape [token_count].
        null_variances: Shape [token_count].
        previous_indices: The previous position of each n-gram, or -1, shape [token_count].
        length: A multiple of `STEPS_PER_WINDOW`. The stride is `length // STEPS_PER_WINDOW`.
        min_z: Most texts have no window above this z, and need no further work.

    Returns:
        Shape [window_count], or [0] if no z is above `min_z`.
    """
    stride = length // STEPS_PER_WINDOW
    count = -((length - len(centered_scores)) // stride) + 1
    z, variance_changes = np.zeros(count + STEPS_PER_WINDOW + 1), np.zeros(count + STEPS_PER_WINDOW + 1)
    for step in range(count + STEPS_PER_WINDOW - 1):
        earliest_window = max(step - STEPS_PER_WINDOW + 1, 0)
        step_total = step_variance = 0.0
        for position in range(step * stride, min((step + 1) * stride, len(centered_scores))):
            step_total += centered_scores[position]
            step_variance += null_variances[position]
            if previous_indices[position] >= earliest_window * stride:
                first_window = previous_indices[position] // stride + 1
                z[earliest_window] -= centered_scores[position]
                z[first_window] += centered_scores[position]
                variance_changes[earliest_window] -= null_variances[position]
                variance_changes[first_window] += null_variances[position]
        z[earliest_window] += step_total
        z[step + 1] -= step_total
        variance_changes[earliest_window] += step_variance
        variance_changes[step + 1] -= step_variance
    total, variance, max_z = 0.0, 0.0, -np.inf
    for index in range(count):  # `z` holds the changes of the sum until this loop replaces them.
        total, variance = total + z[index], variance + variance_changes[index]
        z[index] = total / math.sqrt(variance) if variance > 1e-6 else 0.0
        max_z = max(max_z, z[index])
    return z[: count if max_z > min_z else 0]


def fit_boundaries(evidence: TokenEvidence, start: int, stop: int) -> list[tuple[int, int]]:
    """Refit the range `start` to `stop`, and return it with every other range that is about as strongly watermarked.

    If a watermarked token of weight w has a mean standardized score of μw, its score x adds μw·(x − μw/2) to the log
    odds that it is watermarked. A passage is then a long rise of the cumulative sum.
    """
    token_count = len(evidence.ids)
    is_counted = (evidence.weights > 0) & (
        (evidence.previous_indices < 0) | (np.arange(token_count) - evidence.previous_indices > REPEAT_DISTANCE)
    )
    scores = (evidence.scores - evidence.watermark.null_mean) / evidence.watermark.null_std
    weights = is_counted * evidence.weights
    scores, variances = weights * np.minimum(scores, MAX_TOKEN_Z), weights**2
    if stop - start == token_count <= MIN_SEARCH_TOKENS:  # No window was searched, so the seed can include human text.
        start, stop = _trim_to_likeliest_range(scores, variances)
    mean_score = max(float(scores[start:stop].sum()) / (float(variances[start:stop].sum()) or 1), 0)
    log_odds = mean_score * (scores - mean_score * variances / 2)
    log_odds[[0, -1]] += EDGE_PRIOR_NATS
    # By chance, the cumulative sum has an excursion of about log(token_count) in the wrong direction.
    rises = list(_find_rises([0.0, *log_odds.cumsum().tolist()], math.log(token_count) + EDGE_PRIOR_NATS))
    return (
        rises
        if any(min_index < stop and start < max_index for min_index, max_index in rises)
        else sorted([*rises, (start, stop)])
    )


def _trim_to_likeliest_range(scores: np.ndarray, variances: np.ndarray) -> tuple[int, int]:
    """Return the range with the highest z²/2, its profile log-likelihood, plus the prior for each end of the text."""
    totals, counts = np.append(0, scores.cumsum()), np.append(0, variances.cumsum())
    sums, lengths = totals - totals[:, None], counts - counts[:, None]  # [start, stop]
    log_odds = np.where(lengths > 0, sums.clip(0) ** 2 / (2 * np.where(lengths > 0, lengths, 1)), -np.inf)
    log_odds[0] += EDGE_PRIOR_NATS
    log_odds[:, -1] += EDGE_PRIOR_NATS
    start, stop = np.unravel_index(log_odds.argmax(), log_odds.shape)
    return (int(start), int(stop)) if stop > start else (0, len(scores))


def _find_rises(totals: list[float], min_rise: float) -> Iterator[tuple[int, int]]:
    """Yield (minimum, maximum) index pairs of `totals` that rise by over `min_rise`, ignoring any smaller decline."""
    min_index, max_index = 0, None
    for position, total in enumerate(totals):
        if max_index is None:
            if total <= totals[min_index]:
                min_index = position
            elif total - totals[min_index] > min_rise:
                max_index = position
        elif total > totals[max_index]:
            max_index = position
        elif totals[max_index] - total > min_rise:
            yield min_index, max_index
            min_index, max_index = position, None
    if max_index is not None:
        yield min_index, max_index
