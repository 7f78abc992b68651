"""SynthID-Text's g-values and tournament sampling.

A linear congruential generator hashes the context, the token and one layer's key. In transformers, the hash indexes a
sampling table of random bits, and that bit is the token's g-value in the layer. DeepMind's current code and SGLang mix
the hash further and take one of its bits instead. An empty `sampling_table` selects that function.
"""

import hashlib

import numpy as np

from smoothmark_shared.jit import njit_cached

MIXING_ROUNDS, MIXING_SHIFT, G_VALUE_BIT = 12, 5, 30


def hash_layer_keys(keys: np.ndarray) -> int:
    """Return the initial state of DeepMind's hash. That of transformers' is 1."""
    return int.from_bytes(hashlib.sha256(keys.astype("<i8").tobytes()).digest()) % (2**63 - 1)


@njit_cached(inline="always")
def _accumulate_hash(state: int, value: int) -> int:
    return (state + value) * 6364136223846793005 + 1  # wraps around in int64


@njit_cached(inline="always")
def _fill_g_values(g_values: np.ndarray, states: np.ndarray, key: int, sampling_table: np.ndarray) -> None:
    """Store one layer's g-value for each of `states` in `g_values`."""
    size = len(sampling_table)
    if size == 0:
        for row in range(len(states)):
            state = _accumulate_hash(states[row], key)
            for _ in range(MIXING_ROUNDS):
                state = _accumulate_hash(state, 1) >> MIXING_SHIFT
            g_values[row] = (state >> G_VALUE_BIT) & 1
        return
    for row in range(len(states)):
        index = _accumulate_hash(states[row], key)
        g_values[row] = sampling_table[np.uint64(index & (size - 1) if size & (size - 1) == 0 else index % size)]


@njit_cached(nogil=True)
def hash_ngrams(contexts: np.ndarray, tokens: np.ndarray, initial_state: int) -> np.ndarray:
    """Return the hash of each n-gram, shape [token_count]. A single context is broadcast over `tokens`."""
    states, state = np.empty(len(tokens), np.int64), initial_state
    for row in range(len(tokens)):
        if row < len(contexts):
            state = initial_state
            for token in contexts[row]:
                state = _accumulate_hash(state, token)
        states[row] = _accumulate_hash(state, tokens[row])
    return states


@njit_cached(nogil=True)
def compute_mean_g_values(
    states: np.ndarray, keys: np.ndarray, sampling_table: np.ndarray, layer_weights: np.ndarray
) -> np.ndarray:
    """Return each n-gram's weighted mean g-value, shape [token_count], from its `hash_ngrams` state."""
    sums, g_values = np.zeros(len(states)), np.empty(len(states))
    for layer in range(len(keys)):
        _fill_g_values(g_values, states, keys[layer], sampling_table)
        for row in range(len(states)):
            sums[row] += layer_weights[layer] * g_values[row]
    return sums / layer_weights.sum()


@njit_cached(nogil=True, fastmath={"reassoc", "nsz"})
def apply_tournament(
    probabilities: np.ndarray, states: np.ndarray, keys: np.ndarray, sampling_table: np.ndarray, leaf_count: int
) -> np.ndarray:
    """Compute the distribution of the tournament's winner. Each layer keeps the highest g-value of its samples.

    Args:
        probabilities: The candidates' probabilities, which need not sum to 1, shape [candidate_count].
        states: The candidates' `hash_ngrams` values, shape [candidate_count].
        keys: One key per layer, shape [depth].
        sampling_table: Random bits, shape [sampling_table_size].
        leaf_count: The number of samples in each match. More than 2 distorts the distribution.

    Returns:
        Probabilities that sum to 1, shape [candidate_count].
    """
    win_probabilities, g_values = probabilities / probabilities.sum(), np.empty(len(states))
    for key in keys:
        _fill_g_values(g_values, states, key, sampling_table)
        g_mass = 0.0
        for row in range(len(states)):
            g_mass += g_values[row] * win_probabilities[row]
        # With r = 1 − g_mass, a g-value of 0 has the factor r^(N − 1), and one of 1 the factor 1 + r + … + r^(N − 1).
        remainder, loser_factor, winner_factor = max(0.0, 1 - g_mass), 1.0, 1.0  # Rounding can make `g_mass` exceed 1.
        for _ in range(leaf_count - 1):
            loser_factor *= remainder
            winner_factor += loser_factor
        for row in range(len(states)):
            win_probabilities[row] *= winner_factor if g_values[row] else loser_factor
    return win_probabilities
