"""The inputs of a forward pass with static shapes, packed into one int64 buffer so that one copy uploads them.

A pass is padded to the next bucket size. Attention works on tiles: consecutive new tokens of one sequence.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from smoothmark_shared.models.attention import Segment

DECODE_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
PREFILL_BUCKETS = (64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 1792, 2048)
MAX_PASS_TOKENS, MAX_LOGITS_ROWS = PREFILL_BUCKETS[-1], DECODE_BUCKETS[-1]
MAX_UNTILED_TOKENS = 32  # A prefill up to this size uses the decode buckets, with one token per tile.
TILE_FIELDS = 4  # The first row in the pass, the token count, the first position, and the offset in the slot table.
ALIGNMENT = 2  # In elements. Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.

Buffer = TypeVar("Buffer", np.ndarray, Tensor)


class PassInputs(Generic[Buffer]):
    """Views of the buffer, on the host or on the device."""

    def __init__(self, buffer: Buffer, shape: "PassShape") -> None:
        offsets = shape.compute_offsets()
        self.input_ids: Buffer = buffer[offsets[0] :][: shape.token_count]
        self.positions: Buffer = buffer[offsets[1] :][: shape.token_count]
        self.new_slots: Buffer = buffer[offsets[2] :][: shape.token_count]
        self.logits_indices: Buffer = buffer[offsets[3] :][: shape.logits_count]
        self.tiles: Buffer = buffer[offsets[4] : offsets[5]].reshape(-1, TILE_FIELDS)
        self.slot_table: Buffer = buffer[offsets[5] :]  # The slot mappings of all segments, concatenated.


class PassShape(NamedTuple):
    """The key of a CUDA graph."""

    token_count: int
    tile_tokens: int

    @property
    def logits_count(self) -> int:
        return min(self.token_count, MAX_LOGITS_ROWS)

    @property
    def tile_count(self) -> int:
        """Each segment adds at most one partial tile. Only a split one and the padding have no row of logits."""
        return min(self.token_count, self.token_count // self.tile_tokens + MAX_LOGITS_ROWS + 2)

    def compute_offsets(self) -> list[int]:
        """Return the offset of each field of `PassInputs`."""
        offsets = [0]
        for size in (*[self.token_count] * 3, self.logits_count, self.tile_count * TILE_FIELDS):
            offsets.append(offsets[-1] + size + -size % ALIGNMENT)
        return offsets


class ForwardPass(NamedTuple):
    """The rows `start` to `end` of a packed batch."""

    start: int
    end: int
    segments: list[Segment]  # Their `first_row` is relative to `start`, and so are the `logits_indices`.
    logits_indices: list[int]

    def select_shape(self, tile_tokens: int) -> PassShape:
        token_count = self.end - self.start
        if token_count <= MAX_UNTILED_TOKENS or token_count == len(self.segments) <= DECODE_BUCKETS[-1]:
            return PassShape(DECODE_BUCKETS[bisect_left(DECODE_BUCKETS, token_count)], 1)
        return PassShape(PREFILL_BUCKETS[bisect_left(PREFILL_BUCKETS, token_count)], tile_tokens)

    def count_elements(self, shape: PassShape) -> int:
        padding = shape.token_count - (self.end - self.start)
        return shape.compute_offsets()[-1] + sum(len(segment.slot_mapping) for segment in self.segments) + padding

    def write_inputs(
        self, inputs: PassInputs[np.ndarray], shape: PassShape, input_ids: np.ndarray, padding_slot: int
    ) -> None:
        """Fill `inputs` from the batch's `input_ids`. Padding tokens form a sequence that uses only `padding_slot`."""
        token_count = self.end - self.start
        padding = shape.token_count - token_count
        segments = [*self.segments, Segment(np.full(padding, padding_slot), padding, token_count)]
        lengths, new_counts, first_rows = np.array(
            [(len(segment.slot_mapping), segment.new_token_count, segment.first_row) for segment in segments]
        ).T
        np.concatenate([segment.slot_mapping for segment in segments], out=inputs.slot_table)
        row_segments = np.repeat(np.arange(len(segments)), new_counts)
        indices_in_segment = np.arange(shape.token_count) - first_rows[row_segments]
        positions = (lengths - new_counts)[row_segments] + indices_in_segment
        table_offsets = (lengths.cumsum() - lengths)[row_segments]
        inputs.new_slots[:] = inputs.slot_table[table_offsets + positions]
        inputs.input_ids[:token_count], inputs.input_ids[token_count:] = input_ids[self.start : self.end], 0
        inputs.positions[:token_count], inputs.positions[token_count:] = positions[:token_count], 0
        inputs.logits_indices[:] = 0
        inputs.logits_indices[: len(self.logits_indices)] = self.logits_indices
        rows = np.flatnonzero(indices_in_segment % shape.tile_tokens == 0)
        tile_sizes = np.minimum(new_counts[row_segments[rows]] - indices_in_segment[rows], shape.tile_tokens)
        inputs.tiles[: len(rows)] = np.stack([rows, tile_sizes, positions[rows], table_offsets[rows]], 1)
        inputs.tiles[len(rows) :] = 0


def list_shapes(tile_tokens: int) -> list[PassShape]:
    """Return every shape, largest first, so that later CUDA graphs reuse the memory of earlier ones."""
    shapes = {PassShape(size, 1) for size in DECODE_BUCKETS}
    return sorted(shapes | {PassShape(size, tile_tokens) for size in PREFILL_BUCKETS}, reverse=True)


def split_batch(segments: Sequence[Segment], logits_indices: list[int], max_table_size: int) -> Iterator[ForwardPass]:
    """Split a packed batch into passes within the limits on tokens, rows of logits and slot table size.

    A token attends only to earlier rows and to cached slots, so the batch may be split at any row.
    """
    start = segment_index = 0
    while segment_index < len(segments):
        first_logits = bisect_left(logits_indices, start)
        limit = start + MAX_PASS_TOKENS
        if first_logits + MAX_LOGITS_ROWS < len(logits_indices):
            limit = min(limit, logits_indices[first_logits + MAX_LOGITS_ROWS])
        parts: list[Segment] = []
        end, table_size = start, 0
        while segment_index < len(segments) and end < limit:
            segment = segments[segment_index]
            if (table_size := table_size + len(segment.slot_mapping)) > max_table_size and parts:
                break
            segment_end = segment.first_row + segment.new_token_count
            part_end = min(segment_end, limit)
            length = len(segment.slot_mapping) - (segment_end - part_end)
            parts.append(Segment(segment.slot_mapping[:length], part_end - end, end - start))
            end, segment_index = part_end, segment_index + (part_end == segment_end)
        indices = logits_indices[first_logits : bisect_left(logits_indices, end)]
        yield ForwardPass(start, end, parts, [index - start for index in indices])
        start = end
