"""Paged attention for a batch of sequences that are concatenated into one row and share a KV cache.

transformers calls `paged_attention` in each layer, so the model's other layers run unmodified.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from smoothmark_shared.models.transfer import to_device

ATTENTION_NAME = "smoothmark_paged"
SPARSE_MAX_NEW_TOKENS = 8  # With more queries per sequence, gathering the keys is faster.
warnings.filterwarnings("ignore", message="Sparse CSR tensor support is in beta")


class UnsupportedAttention(Exception):
    """The model needs more than causal scaled dot-product attention with an optional sliding window."""


@dataclass(frozen=True)
class Segment:
    """One sequence in a packed batch."""

    slot_mapping: np.ndarray  # The KV cache slot of every token in the sequence.
    new_token_count: int  # The number of final tokens that this forward pass computes.
    first_row: int  # The index of the first new token in the packed batch.


class KVCache:
    """Keys and values by layer, each [slot, kv_head, head_dim]. On a CPU, unwritten slots use no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_token(self) -> int:
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self.layers.values())

    def allocate_like(self, template: "KVCache") -> None:
        """Allocate every layer now, with the shapes of `template`, instead of during the first request."""
        for layer, (keys, values) in template.layers.items():
            self._allocate_layer(layer, keys, values)

    def _allocate_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.layers[layer] = (
            key.new_empty(self.capacity, *key.shape[1:]),
            value.new_empty(self.capacity, *value.shape[1:]),
        )

    def store_layer(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self._allocate_layer(layer, key, value)
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


class SparseGroup:
    """Attention for decoding on a CPU. Sparse products read the KV cache in place, whereas a gather would copy it."""

    def __init__(self, segments: Sequence[Segment], window: int | None, head_count: int, keys: Tensor) -> None:
        capacity, kv_head_count = keys.shape[:2]
        self.rows = torch.tensor(
            [segment.first_row + i for segment in segments for i in range(segment.new_token_count)]
        )
        context_slots = [
            np.sort(segment.slot_mapping[max(0, end - (window or end)) : end])
            for segment in segments
            for end in range(len(segment.slot_mapping) - segment.new_token_count + 1, len(segment.slot_mapping) + 1)
        ]
        kv_head_indices = (np.arange(head_count) // (head_count // kv_head_count))[:, None]
        self._columns = torch.from_numpy(
            np.concatenate([(slots * kv_head_count + kv_head_indices).ravel() for slots in context_slots])
        )
        lengths = np.repeat([len(slots) for slots in context_slots], head_count)
        self._offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        self._pattern = torch.sparse_csr_tensor(
            self._offsets,
            self._columns,
            torch.zeros(len(self._columns)),
            (len(lengths), capacity * kv_head_count),
            check_invariants=False,
        )
        self._padded_scores = torch.full((len(lengths), lengths.max()), -torch.inf)
        self._score_indices = torch.from_numpy(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))

    def compute_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        flat_query, flat_keys = query.flatten(0, 1), keys.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(self._pattern, flat_query, flat_keys.T, alpha=scale).values()
        weights = self._padded_scores.put_(self._score_indices, scores).softmax(-1).take(self._score_indices)
        output = F.embedding_bag(
            self._columns,
            values.flatten(0, 1),
            self._offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return output.view(*query.shape[:2], -1)


class DenseGroup:
    """Attention for segments with equal `new_token_count`. Their keys and values are gathered and padded."""

    def __init__(self, segments: Sequence[Segment], window: int | None, device: torch.device) -> None:
        new_token_count, lengths = (
            segments[0].new_token_count,
            np.array([len(segment.slot_mapping) for segment in segments]),
        )
        self.rows = to_device([segment.first_row + i for segment in segments for i in range(new_token_count)], device)
        # Padding repeats a written slot, because an unwritten slot may hold NaN, which masking does not remove.
        slots = np.stack(
            [
                np.pad(segment.slot_mapping, (0, lengths.max() - len(segment.slot_mapping)), mode="edge")
                for segment in segments
            ]
        )
        self._slots = to_device(slots, device)
        positions = lengths[:, None] - new_token_count + np.arange(new_token_count)
        distance = positions[:, None, :, None] - np.arange(lengths.max())  # [segment, 1, query, key]
        self._mask = to_device((distance >= 0) & (distance < (window or np.inf)), device)

    def compute_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        def gather_slots(kv_cache: Tensor) -> Tensor:
            return kv_cache.index_select(0, self._slots.view(-1)).unflatten(0, self._slots.shape).transpose(1, 2)

        batched_query = query.unflatten(0, (len(self._slots), -1)).transpose(1, 2)
        output = F.scaled_dot_product_attention(
            batched_query, gather_slots(keys), gather_slots(values), self._mask, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).flatten(0, 1)


class PackedBatch:
    """The attention metadata of one forward pass, computed once and shared by all layers."""

    def __init__(self, segments: Sequence[Segment], kv_cache: KVCache, device: torch.device) -> None:
        self._segments, self._kv_cache = segments, kv_cache
        self._new_slots = to_device(
            np.concatenate([segment.slot_mapping[-segment.new_token_count :] for segment in segments]), device
        )
        self._groups: dict[tuple[int | None, int, int], list[SparseGroup | DenseGroup]] = {}

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store `key` and `value`, and return the attention output. All tensors are [token, head, head_dim]."""
        keys, values = self._kv_cache.store_layer(layer, self._new_slots, key, value)
        shape = (window, query.shape[1], key.shape[1])
        if shape not in self._groups:
            self._groups[shape] = self._group_segments(window, query.shape[1], keys)
        groups = self._groups[shape]
        if len(groups) == 1:
            return groups[0].compute_attention(query, keys, values, scale)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for group in groups:
            output.index_copy_(
                0, group.rows, group.compute_attention(query.index_select(0, group.rows), keys, values, scale)
            )
        return output

    def _group_segments(self, window: int | None, head_count: int, keys: Tensor) -> list[SparseGroup | DenseGroup]:
        sparse_limit = SPARSE_MAX_NEW_TOKENS if keys.is_cpu and keys.dtype == torch.float32 else 0
        buckets = defaultdict(list)
        for segment in self._segments:
            if segment.new_token_count > sparse_limit:
                buckets[segment.new_token_count, len(segment.slot_mapping).bit_length()].append(segment)
        groups: list[SparseGroup | DenseGroup] = [
            DenseGroup(bucket, window, keys.device) for bucket in buckets.values()
        ]
        if sparse_segments := [segment for segment in self._segments if segment.new_token_count <= sparse_limit]:
            groups.append(SparseGroup(sparse_segments, window, head_count, keys))
        return groups


def _has_sliding_window(module: Any) -> bool:
    """Return whether the config gives the attention layer `module` a window that is shorter than the context."""
    config = getattr(module, "config", None)
    if not 0 < (getattr(config, "sliding_window", None) or 0) < getattr(config, "max_position_embeddings", np.inf):
        return False
    layer_types = getattr(config, "layer_types", None)
    return not layer_types or layer_types[module.layer_idx] == "sliding_attention"


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Implement transformers' `AttentionInterface`: [1, head, token, head_dim] in, [1, token, head, head_dim] out."""
    batch = options.get("packed_batch")
    if batch is None or attention_mask is not None or options.get("softcap") or options.get("s_aux") is not None:
        raise UnsupportedAttention
    if not options.get("sliding_window") and _has_sliding_window(module):
        raise UnsupportedAttention  # PhiMoE and Qwen2-MoE apply their window only through the attention mask.
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return batch.compute_attention(module.layer_idx, query, key, value, scale, options.get("sliding_window"))[
        None
    ], None


AttentionInterface.register(ATTENTION_NAME, paged_attention)
