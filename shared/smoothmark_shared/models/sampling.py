"""Truncation and sampling. `weights` are unnormalized probabilities, [batch, vocab_size], on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.triton_support import supports_triton

BLOCK_SIZE = 256  # About the square root of a vocabulary size, which minimizes the random variates per sample.
MAX_SORTED_SIZE = 2048  # On a CPU, sorting a row of this size takes too little time to justify importing numba.


class TruncationParams(NamedTuple):
    """Truncation parameters, in the order in which transformers applies them. The defaults disable truncation."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def compute_top_p_cutoff(weights: Tensor, top_p: float | Tensor) -> Tensor:
    """Return the minimum weight in each row's nucleus, [batch, 1]. `top_p` is a scalar or [batch, 1]."""
    if weights.dtype == torch.float32 and supports_triton(weights.device):
        from smoothmark_shared.models.top_p import triton_kernel

        row_top_p = weights.new_zeros(len(weights), 1).add_(top_p)
        return triton_kernel.find_cutoffs(weights.contiguous(), row_top_p)[:, None]
    if weights.dtype == torch.float32 and weights.is_cpu and weights.shape[1] > MAX_SORTED_SIZE:
        from smoothmark_shared.models.top_p import numba_kernel

        host_top_p = np.full((len(weights), 1), top_p, np.float64)[:, 0]
        return torch.from_numpy(numba_kernel.find_cutoffs(weights.contiguous().numpy(), host_top_p))[:, None]
    # On a CPU, numpy's SIMD sort is many times faster than torch's sort.
    ascending = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values
    cumulative = ascending.cumsum(-1)
    cutoff_index = torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - top_p), right=True)
    return ascending.gather(-1, cutoff_index.clamp(max=weights.shape[-1] - 1))


def apply_top_p(weights: Tensor, top_p: float | Tensor) -> Tensor:
    """Return the normalized probabilities after top-p truncation."""
    return _renormalize_above(compute_top_p_cutoff(weights, top_p), weights)


def apply_truncation(weights: Tensor, params: Sequence[TruncationParams]) -> Tensor:
    """Truncate and normalize row i under `params[i]`. Ties at a cutoff are retained.

    If no row is truncated, `weights` is returned unchanged.
    """
    if all(row_params == TruncationParams() for row_params in params):
        return weights
    top_k, top_p, min_p = zip(*params, strict=True)
    device, vocab_size = weights.device, weights.shape[1]
    if active_top_k := [k for k in top_k if 0 < k < vocab_size]:
        kth_index = to_device([k - 1 if 0 < k < vocab_size else -1 for k in top_k], device)[:, None]
        kth_weight = weights.topk(max(active_top_k)).values.gather(1, kth_index.clamp(min=0)) * (kth_index >= 0)
        weights = weights * (weights >= kth_weight)
    cutoffs = weights.new_zeros(len(weights), 1)
    if any(min_p):
        cutoffs = weights.amax(-1, keepdim=True) * to_device(min_p, device, weights.dtype)[:, None]
    if min(top_p) < 1:
        cutoffs = cutoffs.maximum(compute_top_p_cutoff(weights, to_device(top_p, device, weights.dtype)[:, None]))
    return _renormalize_above(cutoffs, weights)


def _renormalize_above(cutoffs: Tensor, weights: Tensor) -> Tensor:
    retained = torch.ge(weights, cutoffs, out=torch.empty_like(weights)).mul_(weights)  # A boolean mask is slower.
    return retained.div_(retained.sum(-1, keepdim=True))


def sample_tokens(weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Sample one token id per row, [batch]. Row i uses only `generators[i]`, so it is independent of its batch.

    This is the Gumbel-max trick with exponential noise, applied first to blocks of tokens and then within the selected
    block. Unlike inverse-CDF sampling, it is almost never affected by rounding differences between batch sizes.
    """
    blocks = F.pad(weights, (0, -weights.shape[1] % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))
    noise = np.array([draw_sampling_noise(generator, blocks.shape[1]) for generator in generators])
    inverse_noise = to_device(1 / noise, weights.device, torch.float32)
    block_indices = (blocks.sum(-1) * inverse_noise[:, BLOCK_SIZE:]).argmax(-1)
    selected_blocks = blocks[torch.arange(len(blocks), device=blocks.device), block_indices]
    return block_indices * BLOCK_SIZE + (selected_blocks * inverse_noise[:, :BLOCK_SIZE]).argmax(-1)


def draw_sampling_noise(generator: np.random.Generator, block_count: int) -> np.ndarray:
    """Return the variates of one sample: one for each index within a block, then one for each block."""
    return generator.standard_exponential(BLOCK_SIZE + block_count)


def create_rng(seed: int, *spawn_key: int) -> np.random.Generator:
    """Return an independent generator for each `spawn_key` under `seed`, which may be negative."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=spawn_key))
