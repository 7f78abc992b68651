"""The top-p cutoff on a CPU."""

import numpy as np

from smoothmark_shared.jit import njit_cached

FULL_PASS_COUNT = 10  # The search interval then contains about 1% of the weights, which are searched separately.


@njit_cached(nogil=True, fastmath={"reassoc", "nsz"})
def _sum_up_to(weights: np.ndarray, limit_bits: int) -> float:
    limit, mass = np.int32(limit_bits).view(np.float32), np.float32(0)
    for index in range(len(weights)):
        mass += weights[index] if weights[index] <= limit else np.float32(0)
    return np.float64(mass)


@njit_cached(nogil=True)
def _copy_interval(weights: np.ndarray, low: int, high: int, output: np.ndarray) -> np.ndarray:
    """Copy the weights whose bit patterns are in [low, high] to `output`, and return the filled part."""
    bits, count = weights.view(np.int32), 0
    for index in range(len(weights)):
        if np.uint32(bits[index] - low) <= np.uint32(high - low):
            output[count] = weights[index]
            count += 1
    return output[:count]


@njit_cached(nogil=True)
def find_cutoffs(weights: np.ndarray, top_p: np.ndarray) -> np.ndarray:
    """Return the minimum weight in each row's nucleus, [batch]. `weights` is float32, [batch, vocab_size]."""
    cutoffs, buffer = np.zeros(len(weights), np.float32), np.empty(weights.shape[1], np.float32)
    for row in range(len(weights)):
        total_mass = _sum_up_to(weights[row], np.float32(np.inf).view(np.int32))
        tail_mass, mass_below = total_mass * (1 - top_p[row]), 0.0
        low, high = np.int64(0), np.int64(np.float32(total_mass).view(np.int32))
        middle = np.int64(np.float32(tail_mass / (2 * weights.shape[1])).view(np.int32))  # This is below the cutoff.
        for _ in range(FULL_PASS_COUNT):
            mass = _sum_up_to(weights[row], middle)
            if mass > tail_mass or mass == total_mass:  # The top token is always retained.
                high = middle
            else:
                low, mass_below = middle + 1, mass
            middle = (low + high) // 2
        for weight in np.sort(_copy_interval(weights[row], low, high, buffer)):
            cutoffs[row] = weight
            mass_below += weight
            if mass_below > tail_mass:
                break
    return cutoffs
