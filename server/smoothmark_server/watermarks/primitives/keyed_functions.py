"""Pseudorandom functions of a key, a context and a token.

Each function first hashes the context to a state, and then the state and a token to a number, so scoring a whole
vocabulary under one context repeats only the second step. 32-bit words are stored in uint64, which numba preserves.

`tokens` is either an array, which is paired with the contexts, or a tensor on a device that supports Triton. Each token
of a tensor is evaluated under every context, so that result has the shape [context_count, token_count].
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from torch import Tensor

from smoothmark_shared.jit import njit_cached

PADDING_ID = -1  # left-pads an incomplete context
EMPTY_PREFIX = np.empty(0, np.int64)
WORD_MASK, WORD_BITS = np.uint64(0xFFFFFFFF), np.uint64(32)
PhiloxCounter = tuple[np.uint64, np.uint64, np.uint64, np.uint64]
HostOrDeviceArray = TypeVar("HostOrDeviceArray", np.ndarray, Tensor)


def derive_key(secret: int, purpose: str) -> int:
    """Derive a 63-bit key that does not reveal `secret`. It is odd, because an even multiplier loses bits."""
    digest = hashlib.sha256(f"{purpose} {secret}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1 | 1


def hash_context_bytes(contexts: np.ndarray, hash_function: Callable[[bytes], int]) -> np.ndarray:
    """Apply `hash_function` to each context's little-endian int64 bytes, once per run of equal contexts."""
    is_run_start = np.ones(len(contexts), bool)
    is_run_start[1:] = (contexts[1:] != contexts[:-1]).any(1)
    content, row_bytes = contexts[is_run_start].astype("<i8").tobytes(), 8 * contexts.shape[1]
    states = [hash_function(content[row * row_bytes : (row + 1) * row_bytes]) for row in range(is_run_start.sum())]
    return np.array(states, np.uint64)[is_run_start.cumsum() - 1]


def _compute_device_uniforms(function_name: str, states: np.ndarray, tokens: Tensor) -> Tensor:
    from smoothmark_server.watermarks.primitives.triton_kernels.keyed_functions import compute_uniforms

    return compute_uniforms(function_name, states, tokens)


# The built-in schemes' function: BLAKE2b of the key and the context, then SplitMix64 at the token id.


def compute_blake_states(key: int, contexts: np.ndarray, purpose: bytes = b"") -> np.ndarray:
    prefix = purpose + (key % 2**64).to_bytes(8, "little")
    return hash_context_bytes(
        contexts, lambda context: int.from_bytes(hashlib.blake2b(prefix + context, digest_size=8).digest(), "little")
    )


@njit_cached(inline="always")
def mix_splitmix64(state: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@njit_cached(inline="always")
def _compute_splitmix_uniform(state: np.uint64, token: int) -> float:
    bits = mix_splitmix64(state + np.uint64(token) * np.uint64(0x9E3779B97F4A7C15))
    return (np.float64(bits >> np.uint64(12)) + 0.5) / 2.0**52


def compute_splitmix_uniforms(states: np.ndarray, tokens: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return a variate in (0, 1) for each token, shape [token_count]. A single state is broadcast over `tokens`."""
    if isinstance(tokens, Tensor):
        return _compute_device_uniforms("splitmix", states[:, None], tokens)
    return _compute_splitmix_uniforms(states, tokens)


@njit_cached(nogil=True)
def _compute_splitmix_uniforms(states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    uniforms = np.empty(len(tokens))
    for row in range(len(tokens)):
        uniforms[row] = _compute_splitmix_uniform(states[min(row, len(states) - 1)], tokens[row])
    return uniforms


@njit_cached(nogil=True)
def compute_splitmix_mask(state: np.uint64, vocab_size: int, fraction: float) -> np.ndarray:
    """Return whether each token's variate is below `fraction`, shape [vocab_size]."""
    mask = np.empty(vocab_size, np.bool_)
    for token in range(vocab_size):
        mask[token] = _compute_splitmix_uniform(state, token) < fraction
    return mask


# Philox4x32-10 (Salmon et al.), which vLLM's watermark and CUDA's generator use.


@njit_cached(inline="always")
def run_philox_rounds(counter: PhiloxCounter, low_key: np.uint64, high_key: np.uint64) -> PhiloxCounter:
    first, second, third, fourth = counter
    for _ in range(10):
        left, right = first * np.uint64(0xD2511F53), third * np.uint64(0xCD9E8D57)
        first, third = (right >> WORD_BITS) ^ second ^ low_key, (left >> WORD_BITS) ^ fourth ^ high_key
        second, fourth = right & WORD_MASK, left & WORD_MASK
        low_key, high_key = (
            (low_key + np.uint64(0x9E3779B9)) & WORD_MASK,
            (high_key + np.uint64(0xBB67AE85)) & WORD_MASK,
        )
    return first, second, third, fourth


@njit_cached(inline="always")
def _get_block_word(context: np.ndarray, offset: int, slot: int) -> np.uint64:
    return np.uint64(context[offset + slot] if offset + slot < len(context) else -1 - slot) & WORD_MASK


def compute_philox_uniforms(key: np.uint64, contexts: np.ndarray, tokens: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return vLLM's variate for each token, shape [token_count]. A single context is broadcast over `tokens`."""
    states = _compute_philox_states(key, contexts)
    if isinstance(tokens, Tensor):
        return _compute_device_uniforms("philox", states, tokens)
    return _compute_philox_uniforms(states, tokens)


@njit_cached(nogil=True)
def _compute_philox_states(key: np.uint64, contexts: np.ndarray) -> np.ndarray:
    """Return the last three counter words and the 64-bit key of each context's second step, [context_count, 4]."""
    low_key, high_key, zero = key & WORD_MASK, key >> WORD_BITS, np.uint64(0)
    states = np.empty((len(contexts), 4), np.uint64)
    for row in range(len(contexts)):
        context, state = contexts[row], (np.uint64(0x574D4358), np.uint64(contexts.shape[1]), zero, zero)
        for offset in range(0, len(context), 4):
            counter = (
                state[0] ^ _get_block_word(context, offset, 0),
                state[1] ^ _get_block_word(context, offset, 1),
                state[2] ^ _get_block_word(context, offset, 2),
                state[3] ^ _get_block_word(context, offset, 3),
            )
            state = run_philox_rounds(counter, low_key ^ np.uint64(offset), high_key)
        states[row, 0], states[row, 1], states[row, 2] = state[:3]
        states[row, 3] = key ^ state[3] ^ (np.uint64(0x574D544B) << WORD_BITS)
    return states


@njit_cached(nogil=True)
def _compute_philox_uniforms(states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    uniforms = np.empty(len(tokens))
    for row in range(len(tokens)):
        index = min(row, len(states) - 1)
        counter = (np.uint64(tokens[row] >> 2), states[index, 0], states[index, 1], states[index, 2])
        key = states[index, 3]
        word = run_philox_rounds(counter, key & WORD_MASK, key >> WORD_BITS)[tokens[row] & 3]
        uniforms[row] = np.float32((np.float64(word >> np.uint64(8)) + 1) / (2**24 + 1))
    return uniforms


@njit_cached(nogil=True)
def emulate_cuda_randint(seed: np.uint64, count: int, max_threads: int) -> np.ndarray:
    """Emulate `torch.randint(0, 2, (count,))` on a GPU, whose threads fill the entries in turn from Philox streams."""
    random_bits, zero = np.empty(count, np.uint8), np.uint64(0)
    for index in range(count):
        turn, thread = divmod(index, max_threads)
        counter = (np.uint64(turn >> 2), zero, np.uint64(thread), zero)
        random_bits[index] = run_philox_rounds(counter, seed & WORD_MASK, seed >> WORD_BITS)[turn & 3] & np.uint64(1)
    return random_bits


# TextSeal's 13-bit hash.

TEXTSEAL_TOKEN_WEIGHT, TEXTSEAL_MULTIPLIER, TEXTSEAL_MODULUS = 100_000_007, 15_485_863 * 40_499, 8191
TEXTSEAL_MIN_UNIFORM = 1e-30  # replaces a variate of 0, whose logarithm is not finite


def compute_textseal_uniforms(states: np.ndarray, tokens: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return a variate for each token. `states` are the int64 weighted sums of each context and the key."""
    if isinstance(tokens, Tensor):
        return _compute_device_uniforms("textseal", states[:, None], tokens).clamp_(min=TEXTSEAL_MIN_UNIFORM)
    hashes = (states + TEXTSEAL_TOKEN_WEIGHT * tokens.astype(np.int64)) * TEXTSEAL_MULTIPLIER  # wraps around in int64
    uniforms = ((hashes ^ (hashes >> 13)) % TEXTSEAL_MODULUS).astype(np.float32) / np.float32(TEXTSEAL_MODULUS)
    return uniforms.astype(float).clip(min=TEXTSEAL_MIN_UNIFORM)


# MurmurHash3 x86-32 with seed 0, which SGLang's watermark uses.


@njit_cached(inline="always")
def _rotate_left(word: np.uint64, bits: int) -> np.uint64:
    return ((word << np.uint64(bits)) | (word >> np.uint64(32 - bits))) & WORD_MASK


@njit_cached(inline="always")
def _update_murmur_state(state: np.uint64, word: int) -> np.uint64:
    mixed = (
        _rotate_left((np.uint64(word) * np.uint64(0xCC9E2D51)) & WORD_MASK, 15) * np.uint64(0x1B873593)
    ) & WORD_MASK
    return (_rotate_left(state ^ mixed, 13) * np.uint64(5) + np.uint64(0xE6546B64)) & WORD_MASK


def compute_murmur_uniforms(prefixes: np.ndarray, tokens: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return the hash of each row of `prefixes` and its token, scaled to (0, 1). A single row is broadcast."""
    if isinstance(tokens, Tensor):
        return _compute_device_uniforms("murmur", prefixes, tokens)
    if len(prefixes) == 1:
        return (compute_murmur3(prefixes[0], tokens[:, None]) + 0.5) / 2**32
    return (compute_murmur3(EMPTY_PREFIX, np.column_stack([prefixes, tokens])) + 0.5) / 2**32


@njit_cached(nogil=True)
def compute_murmur3(prefix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Hash `prefix` followed by each row's words, skipping `PADDING_ID`. The result has shape [row_count]."""
    prefix_state, hashes = np.uint64(0), np.empty(len(rows), np.int64)
    for word in prefix:
        prefix_state = _update_murmur_state(prefix_state, word)
    for row in range(len(rows)):
        state, word_count = prefix_state, len(prefix)
        for word in rows[row]:
            if word != PADDING_ID:
                state, word_count = _update_murmur_state(state, word), word_count + 1
        state ^= np.uint64(4 * word_count)
        state = ((state ^ (state >> np.uint64(16))) * np.uint64(0x85EBCA6B)) & WORD_MASK
        state = ((state ^ (state >> np.uint64(13))) * np.uint64(0xC2B2AE35)) & WORD_MASK
        hashes[row] = state ^ (state >> np.uint64(16))
    return hashes
