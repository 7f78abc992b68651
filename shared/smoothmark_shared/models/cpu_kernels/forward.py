"""The fused forward pass. Every thread runs every stage on its partition of the work, and then waits at a barrier."""

from typing import NamedTuple

import numpy as np

from smoothmark_shared.models.cpu_kernels.attention import HeadConfig, TokenLayout, compute_attention, rotate_and_store
from smoothmark_shared.models.cpu_kernels.elementwise import NormWeights, normalize_rows
from smoothmark_shared.models.cpu_kernels.gemm import ADD, STORE, PackedWeights, run_gemm
from smoothmark_shared.models.cpu_kernels.openmp import kernel, run_parallel


class ModelWeights(NamedTuple):
    norms: NormWeights
    heads: HeadConfig
    qkv: PackedWeights
    out: PackedWeights
    up: PackedWeights
    activation: np.int64  # The GEMM epilogue: GELU or GATE.
    down: PackedWeights
    lm_head: PackedWeights  # It has a single layer.


class Activations(NamedTuple):
    """Buffers with one row per token, except `scores` and `tiles`, which are per-thread scratch space."""

    hidden: np.ndarray
    normed: np.ndarray
    qkv: np.ndarray
    attention_output: np.ndarray
    intermediate: np.ndarray
    scores: np.ndarray
    tiles: np.ndarray


@run_parallel
@kernel
def forward(
    weights: ModelWeights,
    layout: TokenLayout,
    kv_cache: np.ndarray,
    buffers: Activations,
    all_rows: np.ndarray,
    logits_indices: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Compute the `logits` at `logits_indices` from the input embeddings in `buffers.hidden`.

    `kv_cache` is [layer, 2, slot, kv_head_count * head_dim], and `all_rows` is `arange(token_count)`.
    """
    for layer in range(len(kv_cache)):
        keys, values, window = kv_cache[layer, 0], kv_cache[layer, 1], weights.heads.windows[layer]
        normalize_rows(buffers.hidden, all_rows, weights.norms, 2 * layer, buffers.normed)
        run_gemm(buffers.normed, weights.qkv, layer, buffers.qkv, STORE, buffers.tiles)
        rotate_and_store(buffers.qkv, weights.heads, layout, keys, values)
        compute_attention(
            buffers.qkv, weights.heads, window, layout, keys, values, buffers.scores, buffers.attention_output
        )
        run_gemm(buffers.attention_output, weights.out, layer, buffers.hidden, ADD, buffers.tiles)
        normalize_rows(buffers.hidden, all_rows, weights.norms, 2 * layer + 1, buffers.normed)
        run_gemm(buffers.normed, weights.up, layer, buffers.intermediate, weights.activation, buffers.tiles)
        run_gemm(buffers.intermediate, weights.down, layer, buffers.hidden, ADD, buffers.tiles)
    normalize_rows(buffers.hidden, logits_indices, weights.norms, 2 * len(kv_cache), buffers.normed)
    run_gemm(buffers.normed[: len(logits_indices)], weights.lm_head, np.int64(0), logits, STORE, buffers.tiles)
