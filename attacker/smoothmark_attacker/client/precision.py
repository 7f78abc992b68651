"""Estimation of the noise and rounding in an endpoint's logprobs, from repeats of one request."""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_shared.wire import LOGPROB_SENTINEL

DECIMAL_STEPS = 10.0 ** -np.arange(4)
# The steps range from bfloat16's at a logit of 256 to float16's at a logit of 8.
BINARY_STEPS = 2.0 ** -np.arange(-1, 8)
BINARY_TOLERANCE = 1e-4  # The float32 error in a difference of two logprobs.
DECIMAL_TOLERANCE = 2e-6  # The float32 error in a rounded logprob.
MIN_VALUE_COUNT = 4  # Fewer values can lie on a coarse grid by chance.
# The required fraction of pairwise differences on the finest grid. A green list shifts half the tokens off the grid,
# and 3% of differences are on it by chance.
MIN_GRID_FRACTION = 0.3
MIN_RELATIVE_FRACTION = 0.9  # A grid with twice the true step contains only half as many differences.


def estimate_noise(repeats: Sequence[PositionLogprobs]) -> float:
    """Return the standard deviation of a token's logprob across `repeats`."""
    if len(repeats) < 2:
        return 0.0
    common_ids = set.intersection(*(set(position.logprobs) for position in repeats))
    variances = [np.var([position.logprobs[token] for position in repeats], ddof=1) for token in common_ids]
    return round(float(np.mean(variances) ** 0.5), 6) if variances else 0.0


def detect_decimal_step(repeats: Sequence[PositionLogprobs]) -> float:
    """Return the decimal step to which the API rounds logprobs, or 0 if it does not round."""
    values = np.array([value for position in repeats for value in position.logprobs.values()])
    steps = (step for step in DECIMAL_STEPS.tolist() if _is_on_grid(values, step, DECIMAL_TOLERANCE).all())
    return next(steps, 0.0) if len(values) else 0.0


def detect_binary_step(logprobs: np.ndarray) -> float:
    """Return the step of half-precision logits, or 0 if none is detected.

    `logprobs` has shape [token]. Logprobs are logits minus a constant, so their differences lie on the logits' grid.
    """
    if len(logprobs := logprobs[logprobs > LOGPROB_SENTINEL]) < MIN_VALUE_COUNT:
        return 0.0
    differences = np.subtract.outer(logprobs, logprobs)[np.triu_indices(len(logprobs), 1)]
    grid_fractions = np.array([_is_on_grid(differences, step, BINARY_TOLERANCE).mean() for step in BINARY_STEPS])
    return (
        float(BINARY_STEPS[(grid_fractions >= MIN_RELATIVE_FRACTION * grid_fractions[-1]).argmax()])
        if grid_fractions[-1] > MIN_GRID_FRACTION
        else 0.0
    )


def _is_on_grid(values: np.ndarray, step: float, tolerance: float) -> np.ndarray:
    return np.abs(values - step * np.round(values / step)) <= tolerance
