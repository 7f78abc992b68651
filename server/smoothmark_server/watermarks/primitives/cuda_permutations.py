"""An emulation of `torch.randperm(size)` with a seeded CUDA generator, which runs on any machine.

CUDA gives each entry a random sort key from Philox, sorts the entries, and shuffles each run of equal sort keys. A
token's sort key is cheap to compute by itself, and its quantile estimates the token's rank. So a membership test needs
the other entries' sort keys only for the few tokens that are near the end of the prefix.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.primitives.keyed_functions import WORD_BITS, WORD_MASK, run_philox_rounds
from smoothmark_server.watermarks.primitives.permutations import Permutations, create_mask
from smoothmark_shared.jit import njit_cached

BLOCK_SIZE = 256  # threads per CUDA block
# By Hoeffding's inequality, a rank is further than this × √size from its estimate with probability below 1e-10.
RANK_MARGIN = 3.4
BOUNDARY_CACHE_SIZE = 1 << 16


class CudaPermutations(Permutations):
    """CUDA's generator uses all 64 bits of a seed. `max_threads` is the number of threads that the GPU runs at once."""

    seed_mask = 2**64 - 1

    def __init__(self, size: int, max_threads: int) -> None:
        self.size, self.thread_count = size, min(max_threads, -(-size // BLOCK_SIZE) * BLOCK_SIZE)
        # torch uses enough bits for all sort keys to be distinct with probability 0.9.
        self.sort_key_bits = min(64, math.ceil(math.log2(size - (6 * size**2 + 1) / (12 * math.log(0.9)))))
        self._sort_key_mask = np.uint64(2**self.sort_key_bits - 1)
        self._get_cached_boundary = lru_cache(BOUNDARY_CACHE_SIZE)(self._compute_boundary)

    def get_prefix(self, seed: int, count: int) -> np.ndarray:
        sort_keys = self._compute_sort_keys(seed)
        order = np.argsort(sort_keys).astype(np.int32)
        first_counter = (self.size - 1) // (2 * self.thread_count) + 1
        _shuffle_ties(np.uint64(seed & self.seed_mask), sort_keys[order], order, first_counter)
        return order[:count]

    def get_prefix_mask(self, seed: int, count: int) -> np.ndarray:
        sort_keys = self._compute_sort_keys(seed)
        if (boundary := _find_boundary(sort_keys, count)) is None:
            return create_mask(self.get_prefix(seed, count), self.size)
        return sort_keys < boundary

    def compute_batch_masks(self, seeds: np.ndarray, count: int, device: torch.device) -> Tensor | None:
        if not self._matches_device(device):
            return None
        masks = torch.zeros(len(seeds), self.size, dtype=torch.uint8, device=device)
        return masks.scatter_(1, self.compute_batch_permutations(seeds, device)[:, :count], 1)

    def compute_batch_permutations(self, seeds: np.ndarray, device: torch.device) -> Tensor:
        if not self._matches_device(device):
            return super().compute_batch_permutations(seeds, device)
        generator = torch.Generator(device)
        return torch.stack(
            [torch.randperm(self.size, generator=generator.manual_seed(seed), device=device) for seed in seeds.tolist()]
        )

    def _matches_device(self, device: torch.device) -> bool:
        """Whether `torch.randperm` on `device` uses `thread_count` threads, and so gives these permutations."""
        if device.type != "cuda" or torch.version.hip:
            return False
        properties = torch.cuda.get_device_properties(device)
        block_count = properties.multi_processor_count * (properties.max_threads_per_multi_processor // BLOCK_SIZE)
        return self.thread_count == BLOCK_SIZE * min(block_count, -(-self.size // BLOCK_SIZE))

    def _test_membership(self, seeds: np.ndarray, tokens: np.ndarray, bounds: np.ndarray, count: int) -> np.ndarray:
        seeds, tokens = seeds[bounds[0] : bounds[-1]], tokens[bounds[0] : bounds[-1]]
        sort_keys = _compute_token_sort_keys(seeds, tokens, self.thread_count, self._sort_key_mask)
        rank_offsets = np.where(tokens < self.size, sort_keys / 2.0**self.sort_key_bits * self.size - count, np.inf)
        is_member = rank_offsets < 0
        for row in np.flatnonzero(np.abs(rank_offsets) <= RANK_MARGIN * math.sqrt(self.size) + 2).tolist():
            seed = int(seeds[row])
            if (boundary := self._get_cached_boundary(seed, count)) is None:
                is_member[row] = tokens[row] in self.get_prefix(seed, count)
            else:
                is_member[row] = sort_keys[row] < boundary
        return is_member

    def _compute_boundary(self, seed: int, count: int) -> np.uint64 | None:
        return _find_boundary(self._compute_sort_keys(seed), count)

    def _compute_sort_keys(self, seed: int) -> np.ndarray:
        return _compute_all_sort_keys(
            np.uint64(seed & self.seed_mask), self.size, self.thread_count, self._sort_key_mask
        )


def create_permutations(device: str, size: int, max_threads: int) -> Permutations:
    return Permutations(size) if device == "cpu" else CudaPermutations(size, max_threads)


def _find_boundary(sort_keys: np.ndarray, count: int) -> np.uint64 | None:
    """Return the value that exactly `count` of `sort_keys` are below, or None if there is none because of a tie."""
    if count >= len(sort_keys):
        return None
    boundary = np.partition(sort_keys, count)[count]
    return boundary if np.count_nonzero(sort_keys < boundary) == count else None


@njit_cached(inline="always")
def _generate_words(seed: np.uint64, counter: int, thread: int) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    zero = np.uint64(0)
    block = (np.uint64(counter) & WORD_MASK, zero, np.uint64(thread) & WORD_MASK, zero)
    return run_philox_rounds(block, seed & WORD_MASK, seed >> WORD_BITS)


@njit_cached(inline="always")
def _compute_sort_key(seed: np.uint64, turn: int, thread: int, mask: np.uint64) -> np.uint64:
    """A thread fills one entry per turn, and one Philox call provides the 64-bit numbers of two turns."""
    words = _generate_words(seed, turn >> 1, thread)
    number = (words[2] << WORD_BITS | words[3]) if turn & 1 else (words[0] << WORD_BITS | words[1])
    # Sort keys of up to 32 bits come from an int32 tensor, whose range has 2³² − 1 values.
    return (number if mask > WORD_MASK else number % WORD_MASK) & mask


@njit_cached(nogil=True)
def _compute_all_sort_keys(seed: np.uint64, size: int, thread_count: int, mask: np.uint64) -> np.ndarray:
    sort_keys = np.empty(size, np.uint64)
    for turn in range(-(-size // thread_count)):
        turn_keys = sort_keys[turn * thread_count : (turn + 1) * thread_count]
        for thread in range(len(turn_keys)):
            turn_keys[thread] = _compute_sort_key(seed, turn, thread, mask)
    return sort_keys


@njit_cached(nogil=True)
def _compute_token_sort_keys(seeds: np.ndarray, tokens: np.ndarray, thread_count: int, mask: np.uint64) -> np.ndarray:
    sort_keys = np.empty(len(tokens), np.uint64)
    for row in range(len(tokens)):
        sort_keys[row] = _compute_sort_key(seeds[row], tokens[row] // thread_count, tokens[row] % thread_count, mask)
    return sort_keys


@njit_cached(nogil=True)
def _shuffle_ties(seed: np.uint64, sorted_keys: np.ndarray, order: np.ndarray, first_counter: int) -> None:
    """Shuffle each run of equal `sorted_keys` in `order`, in place, starting from ascending entries."""
    start = 0
    for stop in range(1, len(order) + 1):
        if stop < len(order) and sorted_keys[stop] == sorted_keys[start]:
            continue
        for index in range(start + 1, stop):  # An insertion sort, since a run rarely has more than two entries.
            while index > start and order[index - 1] > order[index]:
                order[index - 1], order[index] = order[index], order[index - 1]
                index -= 1
        for draw in range(stop - start - 1):
            last = stop - 1 - draw
            word = _generate_words(seed, first_counter + (draw >> 2), start)[draw & 3]
            other = start + np.int64(word) % (last - start + 1)
            order[last], order[other] = order[other], order[last]
        start = stop
