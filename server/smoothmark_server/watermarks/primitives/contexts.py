"""Extracting n-grams from token sequences, and finding repeated ones."""

from collections.abc import Sequence

import numpy as np

from smoothmark_server.watermarks.primitives.keyed_functions import PADDING_ID, mix_splitmix64
from smoothmark_shared.jit import njit_cached


def extract_ngrams(texts: Sequence[np.ndarray], width: int, first_index: int) -> np.ndarray:
    """Return the n-grams that end at index `first` or later in each text, shape [ngram_count, width + 1].

    A context that starts before its text is left-padded with `PADDING_ID`.
    """
    lengths = np.array([len(ids) for ids in texts], np.int64)
    return _extract_flat_ngrams(np.concatenate(texts).astype(np.int64, copy=False), lengths, width, first_index)


@njit_cached(nogil=True)
def _extract_flat_ngrams(flat_ids: np.ndarray, lengths: np.ndarray, width: int, first_index: int) -> np.ndarray:
    ngrams = np.empty((np.maximum(lengths - first_index, 0).sum(), width + 1), np.int64)
    row = start = 0
    for length in lengths:
        for position in range(first_index, length):
            for column in range(width + 1):
                source_index = position - width + column
                ngrams[row, column] = flat_ids[start + source_index] if source_index >= 0 else PADDING_ID
            row += 1
        start += length
    return ngrams


def has_repeated_suffix(ids: list[int], width: int) -> bool:
    """Return whether the last `width` ids also occur earlier. `list.index` is faster than conversion to an array."""
    if width == 0:
        return bool(ids)
    suffix, end = ids[-width:], width - 1
    while (end := ids.index(suffix[-1], end) + 1) < len(ids):
        if ids[end - width : end] == suffix:
            return True
    return False


@njit_cached(nogil=True)
def hash_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of `matrix`, shape [row_count]."""
    ids = np.empty(len(matrix), np.int64)
    for row in range(len(matrix)):
        state = np.uint64(0)
        for value in matrix[row]:
            state = mix_splitmix64(state + np.uint64(value) + np.uint64(1))
        ids[row] = np.int64(state)
    return ids


@njit_cached(nogil=True)
def find_previous_occurrences(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the index of the previous equal id for each position, or -1. Positions outside `mask` are ignored."""
    slot_count = 1
    while slot_count < 2 * len(ids):
        slot_count *= 2
    last_positions = np.full(slot_count, -1)  # a hash table of positions, with linear probing
    previous_indices = np.full(len(ids), -1)
    for position in range(len(ids)):
        if mask[position]:
            slot = np.int64(mix_splitmix64(np.uint64(ids[position]))) & (slot_count - 1)
            while last_positions[slot] >= 0 and ids[last_positions[slot]] != ids[position]:
                slot = (slot + 1) & (slot_count - 1)
            previous_indices[position], last_positions[slot] = last_positions[slot], position
    return previous_indices


@njit_cached(nogil=True)
def compute_repeated_fraction(ids: np.ndarray) -> float:
    """Return the fraction of the distinct `ids` that occur more than once."""
    previous_indices, distinct_count, repeated_count = find_previous_occurrences(ids, np.ones(len(ids), np.bool_)), 0, 0
    for previous_index in previous_indices:
        distinct_count += previous_index < 0
        repeated_count += previous_index >= 0 and previous_indices[previous_index] < 0
    return repeated_count / max(distinct_count, 1)


@njit_cached(nogil=True)
def has_new_context(ids: np.ndarray, width: int, first_index: int, history: int) -> np.ndarray:
    """Return the repetition mask from `first_index` on: True if a context is not among the previous `history`."""
    contexts = hash_rows(_extract_flat_ngrams(ids, np.array([len(ids)]), width, first_index)[:, :width])
    previous_indices = find_previous_occurrences(contexts, np.ones(len(contexts), np.bool_))
    return (previous_indices < 0) | (np.arange(len(previous_indices)) - previous_indices > history)
