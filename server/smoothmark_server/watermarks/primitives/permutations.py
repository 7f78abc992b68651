"""A fast equivalent of `torch.randperm(size)` with a seeded generator, from which most schemes take their green list.

On a CPU it is a Fisher-Yates shuffle: step i swaps entry i with entry i + r mod (size − i), where r is the next output
of MT19937, and entry i is then final. So the first `count` entries need only `count` steps, whose swap indices can be
vectorized. A membership test for one token needs no swaps: the token is in the prefix as soon as a step selects it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from smoothmark_shared.jit import njit_cached
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.triton_support import supports_triton

MIN_LISTS_PER_THREAD = 256
STATE_WORDS, TWIST_OFFSET = 624, 397  # MT19937's n and m
MAX_TRACED_TOKENS = 12  # For up to this many tokens under one seed, tracing each is faster than shuffling.


class Permutations:
    """Emulates torch's CPU generator, which uses only the low 32 bits of a seed."""

    seed_mask = 2**32 - 1

    def __init__(self, size: int) -> None:
        self.size = size
        self._reciprocals = 1 / np.arange(size, 0, -1.0)  # 1 / (size − i) for each step i

    def get_prefix(self, seed: int, count: int) -> np.ndarray:
        """Return the first `count` entries of the permutation for `seed`."""
        return _compute_prefix(seed & self.seed_mask, count, self._reciprocals)

    def get_prefix_mask(self, seed: int, count: int) -> np.ndarray:
        """Return whether each id is among the first `count` entries, shape [size]."""
        return create_mask(self.get_prefix(seed, count), self.size)

    def is_in_prefix(self, seeds: np.ndarray, tokens: np.ndarray, count: int) -> np.ndarray:
        """Return whether `tokens[i]` is among the first `count` entries for `seeds[i]`, shape [token_count]."""
        order = np.argsort(seeds)
        seeds, tokens = seeds[order].astype(np.uint64), tokens[order].astype(np.int64)
        is_member = np.empty(len(order), bool)
        bounds = np.flatnonzero(np.r_[True, seeds[1:] != seeds[:-1], len(seeds) > 0])  # delimit runs of equal seeds

        def process_runs(runs: slice) -> None:
            run_bounds = bounds[runs.start : runs.stop + 1]
            is_member[order[run_bounds[0] : run_bounds[-1]]] = self._test_membership(seeds, tokens, run_bounds, count)

        run_in_slices(process_runs, len(bounds) - 1)
        return is_member

    # The batch methods return tensors on a model's device, and use a GPU kernel if this generator has one.

    def _get_kernels(self, device: torch.device) -> ModuleType | None:
        if type(self) is not Permutations or not supports_triton(device):
            return None
        from smoothmark_server.watermarks.primitives.triton_kernels import permutations

        return permutations

    def compute_batch_masks(self, seeds: np.ndarray, count: int, device: torch.device) -> Tensor | None:
        """Return `get_prefix_mask` for each seed, [seed_count, size], or None if there is no kernel."""
        kernels = self._get_kernels(device)
        return kernels.compute_prefix_masks(seeds, self.size, count, device) if kernels else None

    def compute_batch_permutations(self, seeds: np.ndarray, device: torch.device) -> Tensor:
        """Return the whole permutation for each seed, int64 of shape [seed_count, size]."""
        if kernels := self._get_kernels(device):
            return kernels.compute_prefixes(seeds, self.size, self.size, device)
        return to_device([self.get_prefix(seed, self.size) for seed in seeds.tolist()], device).long()

    def compute_batch_memberships(self, seeds: Tensor, tokens: Tensor, count: int) -> Tensor:
        """Return `is_in_prefix` in the shape of `tokens`. `seeds` has that shape too, and is viewed as int64."""
        if kernels := self._get_kernels(tokens.device):
            return kernels.compute_memberships(seeds, tokens, self.size, count)
        is_member = self.is_in_prefix(seeds.cpu().numpy().ravel().view(np.uint64), tokens.cpu().numpy().ravel(), count)
        return to_device(is_member, tokens.device).view(tokens.shape)

    def _test_membership(self, seeds: np.ndarray, tokens: np.ndarray, bounds: np.ndarray, count: int) -> np.ndarray:
        return _test_membership(seeds, tokens, bounds, count, self._reciprocals)


def run_in_slices(function: Callable[[slice], None], list_count: int) -> None:
    """Call `function` on slices that partition `range(list_count)`, in parallel if there are enough green lists."""
    thread_count = min(torch.get_num_threads(), list_count // MIN_LISTS_PER_THREAD)
    if thread_count < 2:
        return function(slice(0, list_count))
    slice_size = -(-list_count // thread_count)
    with ThreadPoolExecutor(thread_count) as pool:
        list(
            pool.map(
                function,
                [slice(start, min(list_count, start + slice_size)) for start in range(0, list_count, slice_size)],
            )
        )


@njit_cached(inline="always")
def _twist_word(word: np.uint32, next_word: np.uint32, offset_word: np.uint32) -> np.uint32:
    combined = np.uint32((word & np.uint32(0x80000000)) | (next_word & np.uint32(0x7FFFFFFF)))
    return np.uint32(offset_word ^ (combined >> np.uint32(1)) ^ ((next_word & np.uint32(1)) * np.uint32(0x9908B0DF)))


@njit_cached(inline="always")
def _temper_word(word: np.uint32) -> np.uint32:
    word = np.uint32(word ^ (word >> np.uint32(11)))
    word = np.uint32(word ^ ((word << np.uint32(7)) & np.uint32(0x9D2C5680)))
    word = np.uint32(word ^ ((word << np.uint32(15)) & np.uint32(0xEFC60000)))
    return np.uint32(word ^ (word >> np.uint32(18)))


@njit_cached(nogil=True, fastmath={"contract"})
def _fill_swap_indices(seed: int, words: np.ndarray, swap_indices: np.ndarray, reciprocals: np.ndarray) -> None:
    """Fill `swap_indices` with each step's swap target. `words` is scratch space for consecutive MT19937 states."""
    word = words[0] = np.uint32(seed)
    for index in range(1, STATE_WORDS):
        word = words[index] = np.uint32(np.uint32(1812433253) * np.uint32(word ^ (word >> np.uint32(30))) + index)
    for index in range(len(swap_indices)):
        words[index + STATE_WORDS] = _twist_word(words[index], words[index + 1], words[index + TWIST_OFFSET])
    size = len(reciprocals)
    for step in range(len(swap_indices)):
        # Compute the remainder without a division. Adding 0.5 keeps an integer quotient from being rounded down.
        output = np.float64(_temper_word(words[step + STATE_WORDS]))
        quotient = np.floor((output + 0.5) * reciprocals[step])
        swap_indices[step] = np.int32(step) + np.int32(output - quotient * np.float64(np.int32(size - step)))


@njit_cached(nogil=True)
def _shuffle_prefix(swap_indices: np.ndarray, size: int) -> np.ndarray:
    entries = np.arange(size, dtype=np.int32)
    prefix = np.empty(len(swap_indices), np.int32)
    for step in range(len(swap_indices)):
        swap_index = np.uint32(swap_indices[step])  # An unsigned index skips numba's check for negative indices.
        prefix[step], entries[swap_index] = entries[swap_index], entries[step]
    return prefix


@njit_cached(nogil=True)
def _compute_prefix(seed: int, count: int, reciprocals: np.ndarray) -> np.ndarray:
    swap_indices = np.empty(count, np.int32)
    _fill_swap_indices(seed, np.empty(count + STATE_WORDS, np.uint32), swap_indices, reciprocals)
    return _shuffle_prefix(swap_indices, len(reciprocals))


@njit_cached(nogil=True)
def create_mask(ids: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, np.bool_)
    for token in ids:
        mask[np.uint32(token)] = True
    return mask


@njit_cached(nogil=True)
def _trace_token(token: int, swap_indices: np.ndarray) -> bool:
    """Trace `token` through the swaps, and return whether any step selects it for the prefix."""
    position, start = np.int32(token), 0
    while True:
        steps, is_selected = swap_indices[start : position + 1], np.int32(0)
        for index in range(len(steps)):
            is_selected = np.int32(is_selected | np.int32(steps[index] == position))
        if is_selected or position >= len(swap_indices):
            return bool(is_selected)
        position, start = (
            swap_indices[position],
            position + 1,
        )  # The step at its index moved the token to a later index.


@njit_cached(nogil=True)
def _test_membership(
    seeds: np.ndarray, tokens: np.ndarray, bounds: np.ndarray, count: int, reciprocals: np.ndarray
) -> np.ndarray:
    size = len(reciprocals)
    words, swap_indices = np.empty(count + STATE_WORDS, np.uint32), np.empty(count, np.int32)
    is_member = np.zeros(bounds[-1] - bounds[0], np.bool_)
    for run in range(len(bounds) - 1):
        start, stop = bounds[run], bounds[run + 1]
        _fill_swap_indices(np.int64(np.uint32(seeds[start])), words, swap_indices, reciprocals)
        should_shuffle = stop - start > MAX_TRACED_TOKENS
        mask = create_mask(_shuffle_prefix(swap_indices, size), size) if should_shuffle else is_member[:0]
        for row in range(start, stop):
            if tokens[row] < size:
                is_member[row - bounds[0]] = (
                    mask[tokens[row]] if should_shuffle else _trace_token(tokens[row], swap_indices)
                )
    return is_member
