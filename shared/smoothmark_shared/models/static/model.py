"""A transformers model whose forward passes have static shapes and read their inputs from static buffers."""

import logging
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smoothmark_shared.models.attention import KVCache, Segment
from smoothmark_shared.models.memory import MAX_CACHE_TOKENS
from smoothmark_shared.models.static import graphs
from smoothmark_shared.models.static.layout import (
    MAX_LOGITS_ROWS,
    MAX_PASS_TOKENS,
    ForwardPass,
    PassInputs,
    PassShape,
    list_shapes,
    split_batch,
)

TILE_ROWS = 64  # The (token, head) pairs of one KV head in a prefill tile.
MAX_TABLE_SIZE = MAX_CACHE_TOKENS  # The total length of the sequences in one pass. Any single sequence fits.
MAX_PENDING_IDS = 4096

logger = logging.getLogger(__name__)


class StaticBatch:
    """The counterpart of `PackedBatch` whose metadata is in device tensors, so that a replay reads new values."""

    def __init__(self, inputs: PassInputs[Tensor], tile_tokens: int, kv_cache: KVCache, kernels: ModuleType) -> None:
        self._inputs, self._tile_tokens, self._kv_cache, self._kernels = inputs, tile_tokens, kv_cache, kernels

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        inputs, (keys, values) = self._inputs, self._kv_cache.layers[layer]
        self._kernels.store_kv(keys, values, inputs.new_slots, key, value)
        return self._kernels.compute_attention(
            query, keys, values, inputs.tiles, inputs.slot_table, self._tile_tokens, scale, window
        )


class StaticModel:
    """A `PagedModel` that never waits for the device. The last slot of `kv_cache` is reserved for padding."""

    def __init__(self, model: Any, kv_cache: KVCache, kernels: ModuleType) -> None:
        self._model, self._device, self._kv_cache, self._kernels = model, model.device, kv_cache, kernels
        self.output_embeddings: Tensor = model.get_output_embeddings().weight.detach()
        for module in model.modules():  # GPT-2 reads its input ids on the host, only to print this warning.
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        self._embedding_count = len(model.get_input_embeddings().weight)
        kv_head_count = min(keys.shape[1] for keys, _ in kv_cache.layers.values())
        self._tile_tokens = max(1, TILE_ROWS * kv_head_count // model.config.get_text_config().num_attention_heads)
        shapes = list_shapes(self._tile_tokens)
        buffer_size = max(shape.compute_offsets()[-1] for shape in shapes) + MAX_TABLE_SIZE + MAX_PASS_TOKENS
        self._buffer = torch.empty(buffer_size, dtype=torch.int64, device=self._device)
        self._pending_ids, self._pending_count = self._buffer.new_zeros(MAX_PENDING_IDS), 0
        self._logits: Tensor | None = None
        self.graphs: dict[PassShape, torch.cuda.CUDAGraph] = {}

    def capture_graphs(self) -> None:
        """Capture every shape on the current CUDA device, unless the model's layers synchronize with the host."""
        pool = graphs.GraphPool()
        for shape in list_shapes(self._tile_tokens):
            self._upload_inputs(ForwardPass(0, 0, [], []), shape, np.empty(0, np.int64))
            run_model = partial(self._run_model, shape)
            if graphs.synchronizes_host(run_model):
                logger.warning("%s runs without CUDA graphs: its layers synchronize with the host", self._model_name)
                return
            self.graphs[shape] = pool.capture_graph(run_model)

    @property
    def _model_name(self) -> str:
        return self._model.name_or_path or self._model.config.model_type

    def set_pending_ids(self, token_ids: Tensor | None) -> None:
        """From now on, the input id `~index` stands for `token_ids[index]`, which may not be computed yet."""
        self._pending_count = 0 if token_ids is None else len(token_ids)
        if token_ids is not None:
            self._pending_ids[: len(token_ids)].copy_(token_ids, non_blocking=True)

    def compute_logits(
        self, input_ids: list[int], positions: list[int], logits_indices: list[int], segments: Sequence[Segment]
    ) -> Tensor:
        id_array, outputs = np.array(input_ids), []
        # On a GPU, an invalid index would make every later CUDA call of the process fail.
        if id_array.min() < -self._pending_count or id_array.max() >= self._embedding_count:
            raise IndexError(f"token ids must be in the range 0 to {self._embedding_count - 1}")
        for forward_pass in split_batch(segments, logits_indices, MAX_TABLE_SIZE):
            shape = forward_pass.select_shape(self._tile_tokens)
            self._upload_inputs(forward_pass, shape, id_array)
            with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
                self.graphs[shape].replay() if shape in self.graphs else self._run_model(shape)
            assert self._logits is not None
            outputs.append(self._logits[: len(forward_pass.logits_indices)].to(torch.float32, copy=True))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _upload_inputs(self, forward_pass: ForwardPass, shape: PassShape, input_ids: np.ndarray) -> None:
        # torch reuses a pinned block only after the copy from it has finished.
        staging = torch.empty(forward_pass.count_elements(shape), dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        forward_pass.write_inputs(PassInputs(staging.numpy(), shape), shape, input_ids, self._kv_cache.capacity - 1)
        self._buffer[: len(staging)].copy_(staging, non_blocking=True)

    def _run_model(self, shape: PassShape) -> None:
        inputs = PassInputs(self._buffer, shape)
        pending_ids = self._pending_ids.index_select(0, (~inputs.input_ids).clamp_(min=0))
        logits = self._model(
            input_ids=inputs.input_ids.where(inputs.input_ids >= 0, pending_ids)[None],
            position_ids=inputs.positions[None],
            logits_to_keep=inputs.logits_indices,
            use_cache=False,
            packed_batch=StaticBatch(inputs, shape.tile_tokens, self._kv_cache, self._kernels),
        ).logits[0]
        if self._logits is None:  # All graphs share this output, which is allocated outside their memory pool.
            self._logits = logits.new_empty(MAX_LOGITS_ROWS, logits.shape[1])
        self._logits[: len(logits)] = logits
