"""Helpers of the SIMD seed filters, which test one seed per lane and prune the seeds whose scores are too low."""

import numpy as np
from numba import njit, uint32

from smoothmark_shared.jit import njit_cached

SEED_BATCH_SIZE = 2048  # A batch's PRNG states and scores fit in the L1 cache.
DRAWS_PER_COMPACTION = 6  # Compacting the seed arrays costs about as much as one PRNG draw.
MIN_LOG_LIKELIHOOD_RATIO = -6.0  # The true seed's score ever falls this low with a probability below e^−6.

kernel = njit_cached(nogil=True, error_model="numpy")
inlined = njit(forceinline=True, error_model="numpy")


@inlined
def multiply_uint32(first: int, second: int) -> int:
    """Multiply modulo 2^32. numba's `*` would widen to 64 bits, which halves the number of SIMD lanes."""
    return np.multiply(uint32(first), uint32(second))


@kernel
def find_surviving_indices(scores: np.ndarray) -> np.ndarray:
    indices, count = np.empty(len(scores), np.uint32), np.uint64(0)
    for index in range(len(scores)):  # This is branchless, since a branch would be mispredicted half of the time.
        indices[count] = index
        count += np.uint64(scores[index] > MIN_LOG_LIKELIHOOD_RATIO)
    return indices[:count]


@kernel
def compact_in_place(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]` as a view of `values`, which is overwritten. `indices` must be ascending."""
    for position in range(len(indices)):
        values[position] = values[indices[position]]
    return values[: len(indices)]
