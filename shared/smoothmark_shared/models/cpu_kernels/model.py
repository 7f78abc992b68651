"""The compiled backend's model. Each weight is freed as it is packed, so the model is never in memory twice."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smoothmark_shared.models.attention import Segment
from smoothmark_shared.models.cpu_kernels.architectures import (
    LANES,
    PANEL_WIDTH,
    Architecture,
    Linear,
    build_rotary_table,
)
from smoothmark_shared.models.cpu_kernels.attention import HeadConfig, TokenLayout
from smoothmark_shared.models.cpu_kernels.elementwise import NormWeights
from smoothmark_shared.models.cpu_kernels.forward import Activations, ModelWeights, forward
from smoothmark_shared.models.cpu_kernels.gemm import CACHE_LINE_BYTES, GATE, GELU, TILE_ROWS, PackedWeights
from smoothmark_shared.models.fast_layers import fits_half

NO_WINDOW = 1 << 40
ROW_PADDING = 16  # A power-of-two row stride would cause cache conflict misses.


class FusedCpuModel:
    """A `PagedModel` that runs the fused forward pass. It frees the weights of `model` as it packs them."""

    def __init__(self, model: Any, architecture: Architecture, capacity: int, max_length: int) -> None:
        embedding, lm_head = model.get_input_embeddings().weight, model.get_output_embeddings()
        self._vocab_size, self._hidden_size = embedding.shape
        self._attention_size, self._intermediate_size = (
            projections[0][0].weight.shape[1] for projections in (architecture.out, architecture.down)
        )
        as_half = all(fits_half(weight) for weight in model.parameters() if weight.ndim == 2)
        gated = len(architecture.up[0]) == 2
        self._weights = ModelWeights(
            norms=_pack_norms(architecture),
            heads=_build_head_config(architecture, self._attention_size // architecture.head_dim, max_length),
            qkv=pack_weights(architecture.qkv, as_half=as_half),
            out=pack_weights(architecture.out, as_half=as_half),
            up=pack_weights(architecture.up, as_half=as_half, gated=gated),
            activation=GATE if gated else GELU,
            down=pack_weights(architecture.down, as_half=as_half),
            lm_head=pack_weights([[Linear(lm_head.weight, lm_head.bias)]], as_half=as_half),
        )
        is_tied = embedding.data_ptr() == lm_head.weight.data_ptr()
        self._embedding = (
            self._weights.lm_head if is_tied else pack_weights([[Linear(embedding, None)]], as_half=as_half)
        )
        positions = architecture.position_embeddings
        self._position_embeddings = None if positions is None else positions.numpy().copy()
        self._kv_cache = allocate_aligned(
            len(architecture.qkv), 2, capacity, architecture.kv_head_count * architecture.head_dim
        )

    @property
    def output_embeddings(self) -> Tensor:
        return to_tensor(self._weights.lm_head.panels)[0].mT.flatten(0, 1)[: self._vocab_size].float()

    def compute_logits(
        self, input_ids: list[int], positions: list[int], logits_indices: list[int], segments: Sequence[Segment]
    ) -> Tensor:
        lengths = np.array([len(segment.slot_mapping) for segment in segments])
        starts = (lengths.cumsum() - lengths).repeat([segment.new_token_count for segment in segments])
        layout = TokenLayout(
            np.array(positions), starts, np.concatenate([segment.slot_mapping for segment in segments])
        )
        buffers = self._allocate_activations(len(input_ids), lengths.max())
        buffers.hidden[:, : self._hidden_size] = self._embed_tokens(np.array(input_ids), layout.positions)
        logits = torch.empty(len(logits_indices), self._vocab_size)
        forward(
            self._weights,
            layout,
            self._kv_cache,
            buffers,
            np.arange(len(input_ids)),
            np.array(logits_indices),
            logits.numpy(),
        )
        return logits

    def _embed_tokens(self, input_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if not 0 <= input_ids.min() <= input_ids.max() < self._vocab_size:
            raise IndexError(f"token ids must be from 0 to {self._vocab_size - 1}")
        embedded = to_tensor(self._embedding.panels).numpy()[0, input_ids // PANEL_WIDTH, :, input_ids % PANEL_WIDTH]
        return embedded if self._position_embeddings is None else embedded + self._position_embeddings[positions]

    def _allocate_activations(self, token_count: int, max_length: int) -> Activations:
        qkv_width, thread_count = self._attention_size + 2 * self._kv_cache.shape[-1], torch.get_num_threads()
        widths = self._hidden_size, self._hidden_size, qkv_width, self._attention_size, self._intermediate_size
        hidden, normed, qkv, attention_output, intermediate = (
            allocate_aligned(token_count, width + ROW_PADDING) for width in widths
        )
        scores = allocate_aligned(thread_count, self._weights.heads.query_count, (max_length // LANES + 2) * LANES)
        return Activations(
            hidden,
            normed,
            qkv,
            attention_output,
            intermediate,
            scores,
            allocate_aligned(thread_count, TILE_ROWS, PANEL_WIDTH),
        )


def _pack_norms(architecture: Architecture) -> NormWeights:
    scales = torch.stack([norm.weight for norm in architecture.norms])
    subtracts_mean = isinstance(architecture.norms[0], torch.nn.LayerNorm)
    biases = torch.stack([norm.bias for norm in architecture.norms]) if subtracts_mean else torch.zeros_like(scales)
    return NormWeights(scales.numpy(), biases.numpy(), float(architecture.epsilon), subtracts_mean)


def _build_head_config(architecture: Architecture, head_count: int, max_length: int) -> HeadConfig:
    windows = np.array([window or NO_WINDOW for window in architecture.windows])
    rotary = build_rotary_table(architecture, max_length).numpy()
    key_columns = np.arange(head_count) // (head_count // architecture.kv_head_count) * architecture.head_dim
    return HeadConfig(head_count, architecture.head_dim, key_columns, architecture.scale, windows, rotary)


def allocate_aligned(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Return `np.empty(shape, dtype)` aligned to a cache line. Pages that are never written use no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


def pack_weights(layers: Sequence[Sequence[Linear]], *, as_half: bool, gated: bool = False) -> PackedWeights:
    """Pack one projection of every layer, in float16 if `as_half`. The input weights are invalid afterwards."""
    out_features, in_features = sum(len(part.weight) for part in layers[0]), layers[0][0].weight.shape[1]
    panel_count, full_count = -(-out_features // PANEL_WIDTH), out_features // PANEL_WIDTH
    panels = allocate_aligned(
        len(layers), panel_count, in_features, PANEL_WIDTH, dtype=np.uint16 if as_half else np.float32
    )
    biases = np.zeros((len(layers), panel_count * PANEL_WIDTH), np.float32)
    for parts, layer, bias in zip(layers, to_tensor(panels), torch.from_numpy(biases), strict=True):
        weight = _concatenate_outputs([part.weight for part in parts], gated)
        layer[:full_count] = weight[: full_count * PANEL_WIDTH].unflatten(0, (full_count, PANEL_WIDTH)).mT
        if full_count < panel_count:
            layer[full_count] = 0
            layer[full_count, :, : out_features % PANEL_WIDTH] = weight[full_count * PANEL_WIDTH :].T
        projection_biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        bias[:out_features] = _concatenate_outputs(projection_biases, gated)
        for part in parts:
            _release_pages(part.weight)
    return PackedWeights(panels, biases)


def to_tensor(panels: np.ndarray) -> Tensor:
    return torch.from_numpy(panels.view(np.float16) if panels.dtype == np.uint16 else panels)


def _concatenate_outputs(parts: list[Tensor], gated: bool) -> Tensor:
    if gated:
        return torch.stack([part.unflatten(0, (-1, LANES)) for part in parts], 1).flatten(0, 2)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _release_pages(weight: Tensor) -> None:
    """Release the pages of `weight`. A memory-mapped checkpoint is otherwise freed only with its last tensor."""
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = max(0, weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
