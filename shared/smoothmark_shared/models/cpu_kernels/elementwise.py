"""SIMD activation functions and normalization."""

import math
from typing import Any, NamedTuple

import numpy as np

from smoothmark_shared.models.cpu_kernels.architectures import LANES
from smoothmark_shared.models.cpu_kernels.openmp import barrier, get_thread_range, kernel
from smoothmark_shared.models.cpu_kernels.simd import (
    broadcast,
    clamp_vector,
    load_vector,
    power_of_two,
    reduce_sum,
    round_nearest,
    store_vector,
)

EXPONENT_LIMIT = 60.0  # e^-60 is negligible, but products with it are not subnormal, which would be slow.
LOG_2_HIGH = 0.693359375  # It has nine significant bits, so its integer multiples are exact.
LOG_2_LOW = math.log(2) - LOG_2_HIGH
GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # Hendrycks and Gimpel's tanh approximation.


class NormWeights(NamedTuple):
    scales: np.ndarray  # [norm, hidden_size]: two norms per layer, then the final norm.
    biases: np.ndarray
    epsilon: float
    subtracts_mean: bool  # True for LayerNorm, and False for RMSNorm.


@kernel
def exp(x: Any) -> Any:
    """Compute e^x as 2^n e^r with |r| < 0.35, where the Taylor series to r^7 has float32 accuracy."""
    x = clamp_vector(x, -EXPONENT_LIMIT, EXPONENT_LIMIT)
    n = round_nearest(x * (1 / math.log(2)))
    r = x - n * LOG_2_HIGH - n * LOG_2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * power_of_two(n)


@kernel
def silu(x: Any) -> Any:
    return x / (1 + exp(0 - x))


@kernel
def gelu(x: Any) -> Any:
    return x / (1 + exp(-GELU_SLOPE * (x + GELU_CUBIC * x * x * x)))


@kernel
def normalize_rows(
    hidden: np.ndarray, rows: np.ndarray, norms: NormWeights, norm_index: int, normed: np.ndarray
) -> None:
    """Write `hidden[rows[i]]`, normalized with norm `norm_index`, to `normed[i]`."""
    hidden_size = norms.scales.shape[1]
    start, end = get_thread_range(len(rows))
    for index in range(start, end):
        row, sums, squares = rows[index], broadcast(0), broadcast(0)
        for column in range(0, hidden_size if norms.subtracts_mean else 0, LANES):
            sums += load_vector(hidden, (row, column))
        mean = reduce_sum(sums) / hidden_size
        for column in range(0, hidden_size, LANES):
            centered = load_vector(hidden, (row, column)) - mean
            squares += centered * centered
        inverse_std = 1 / math.sqrt(reduce_sum(squares) / hidden_size + norms.epsilon)
        for column in range(0, hidden_size, LANES):
            scaled = (
                (load_vector(hidden, (row, column)) - mean)
                * inverse_std
                * load_vector(norms.scales, (norm_index, column))
            )
            store_vector(normed, (index, column), scaled + load_vector(norms.biases, (norm_index, column)))
    barrier()
