"""Batched logits processors: watermarks, logit bias, penalties and token masks.

The rows of a batch belong to different requests, so each row has its own parameters and watermark key.
All logits have the shape [batch, vocabulary], and no function modifies its input.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.watermarks import Watermark
from smoothmark_shared.models.transfer import to_device

SparseUpdate = tuple[int, np.ndarray, np.ndarray]  # A row index, distinct token ids, and one value for each id.
BatchMethod = Callable[[Sequence[Sequence[int]], Sequence[int], Tensor], Tensor]  # Like `Watermark.mark_replies`.


class BatchRow(NamedTuple):
    """The context and parameters of one row of logits."""

    prefix: Sequence[int]
    output_length: int  # The number of trailing tokens of `prefix` that were generated.
    watermark: Watermark | None
    params: SamplingParams

    @classmethod
    def from_sequence(cls, sequence: SequenceState) -> Self:
        return cls(sequence.token_ids, len(sequence.outputs), sequence.next_watermark, sequence.params)

    @property
    def watermarks_after_truncation(self) -> bool:
        return self.watermark is not None and self.watermark.marks_last

    @property
    def sampling_watermark(self) -> Watermark | None:
        """The watermark, if it transforms this row's probabilities before sampling."""
        if self.watermark and (
            self.watermark.changes_sampling if self.params.temperature else self.watermark.transforms_greedy_decoding
        ):
            return self.watermark
        return None


def apply_watermarks(rows: Sequence[BatchRow], logits: Tensor, row_mask: Sequence[bool] | None = None) -> Tensor:
    """Apply each row's watermark to its logits, in all rows or in those where `row_mask` is true."""
    watermarks = [row.watermark if row_mask is None or row_mask[index] else None for index, row in enumerate(rows)]
    methods = [watermark.mark_replies if watermark else None for watermark in watermarks]
    return _apply_in_groups(rows, methods, logits)


def apply_sampling_watermarks(rows: Sequence[BatchRow], probabilities: Tensor) -> Tensor:
    """Transform the probabilities of each row that has a sampling watermark."""
    methods = [row.sampling_watermark.steer_batch if row.sampling_watermark else None for row in rows]
    return _apply_in_groups(rows, methods, probabilities)


def _apply_in_groups(rows: Sequence[BatchRow], methods: Sequence[BatchMethod | None], batch: Tensor) -> Tensor:
    """Call each distinct method once, on the rows of `batch` that it belongs to."""
    indices_by_method = defaultdict(list)
    for index, method in enumerate(methods):
        if method:
            indices_by_method[method].append(index)
    result = batch
    for method, indices in indices_by_method.items():
        contexts = [rows[index].prefix for index in indices], [rows[index].output_length for index in indices]
        if len(indices) == len(rows):
            return method(*contexts, batch)
        if result is batch:
            result = batch.clone()
        device_indices = to_device(indices, batch.device)
        result.index_copy_(0, device_indices, method(*contexts, batch[device_indices]))
    return result


def apply_bias_and_penalties(rows: Sequence[BatchRow], logits: Tensor) -> Tensor:
    """Apply the logit bias, the repetition penalty, then the frequency and presence penalties, in vLLM's order."""
    biases: list[SparseUpdate] = []
    factors: list[SparseUpdate] = []
    penalties: list[SparseUpdate] = []
    for index, (prefix, output_length, _, params) in enumerate(rows):
        if len(params.bias_ids):
            biases.append((index, params.bias_ids, params.bias_values))
        if params.repetition_penalty != 1:
            token_ids = np.unique(prefix)
            factors.append((index, token_ids, np.full(len(token_ids), params.repetition_penalty)))
        if (params.presence_penalty or params.frequency_penalty) and output_length:
            token_ids, counts = np.unique(prefix[-output_length:], return_counts=True)
            penalties.append((index, token_ids, counts * params.frequency_penalty + params.presence_penalty))
    if not (biases or factors or penalties):
        return logits
    logits = logits.clone()
    if biases:
        indices, values = _concatenate_updates(biases, logits)
        logits[indices] += values
    if factors:
        indices, values = _concatenate_updates(factors, logits)
        selected = logits[indices]
        # An extreme penalty can overflow to +inf, which softmax would turn into NaN.
        logits[indices] = torch.where(selected < 0, selected * values, selected / values).nan_to_num(neginf=-torch.inf)
    if penalties:
        indices, values = _concatenate_updates(penalties, logits)
        logits[indices] -= values
    return logits


def mask_token_ids(logits: Tensor, row_mask: Sequence[bool], token_ids: Sequence[int]) -> Tensor:
    """Set the logits of `token_ids` to -inf in the rows where `row_mask` is true."""
    if not (token_ids and any(row_mask)):
        return logits
    updates = [(int(row), np.array(token_ids), np.full(len(token_ids), -np.inf)) for row in np.flatnonzero(row_mask)]
    return logits.index_put(*_concatenate_updates(updates, logits))


def _concatenate_updates(updates: Sequence[SparseUpdate], logits: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return (row indices, token ids) and the values, as flat tensors on the device of `logits`."""
    rows, token_ids, values = zip(*updates, strict=True)
    indices = np.stack([np.repeat(rows, list(map(len, token_ids))), np.concatenate(token_ids)])
    row_indices, column_indices = to_device(indices, logits.device)
    return (row_indices, column_indices), to_device(np.concatenate(values), logits.device, logits.dtype)
