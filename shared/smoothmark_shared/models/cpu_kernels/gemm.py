"""Matrix multiplication (GEMM) with weights that are packed once, in the order in which they are read.

A weight matrix is split into panels of PANEL_WIDTH outputs. A tile multiplies a few input rows by one panel with all
accumulators in registers, while it prefetches the next panel, so that computation overlaps memory access. With very few
rows, a tile spans several distant panels instead, because a core reads several streams faster than one. Each dot
product is summed in input order, whatever the other rows or the thread count, so the logits are batch-invariant.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from smoothmark_shared.models.cpu_kernels.architectures import LANES, PANEL_WIDTH
from smoothmark_shared.models.cpu_kernels.elementwise import gelu, silu
from smoothmark_shared.models.cpu_kernels.openmp import barrier, get_thread_index, get_thread_range, kernel
from smoothmark_shared.models.cpu_kernels.simd import (
    VECTOR,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_prefetch,
    load_vector,
    store_vector,
)

TILE_ROWS = 8 if LANES == 16 else 6  # Two accumulators per row must fit in 32 (AVX-512) or 16 (AVX2) registers.
SUMMATION_BLOCK = 64  # In inputs. A single running sum would have about three times the rounding error.
CACHE_LINE_BYTES = 64
INDEX = cgutils.intp_t
PREFETCH_BYTES = 8192  # The prefetch distance when one tile holds all rows. It covers the memory latency.
STREAM_COUNT, STREAM_PREFETCH_BYTES = 3, 1024  # The panels in a tile of very few rows, and its prefetch distance.
MAX_STREAMED_ROWS = TILE_ROWS // STREAM_COUNT
# The GEMM epilogues. For GATE, a panel holds LANES gate outputs followed by the corresponding LANES up outputs.
STORE, ADD, GELU, GATE = map(np.int64, range(4))


class PackedWeights(NamedTuple):
    """The packed weights of one projection, for all layers."""

    panels: np.ndarray  # [layer, panel, in_features, PANEL_WIDTH]: float32, or float16 viewed as uint16.
    biases: np.ndarray  # [layer, out_features], padded to a multiple of PANEL_WIDTH.


class Tile(NamedTuple):
    """The first `row_count` input rows, times `panel_count` panels that are `panel_stride` panels apart."""

    row_count: int
    panel_count: int  # 1 or STREAM_COUNT
    panel_stride: int
    prefetch_offset: int  # In bytes from a panel's start. Each input feature advances it by `prefetch_step`.
    prefetch_step: int


@intrinsic
def _add_tile(_: Any, inputs: Any, panels: Any, sums: Any, tile: Any) -> Any:
    """Add the product of input row r and the tile's panel p to `sums[p * tile.row_count + r]`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [context.make_array(signature.args[index])(context, builder, values[index]) for index in range(3)]
        fields = Tile(*cgutils.unpack_tuple(builder, values[3]))
        for panel_count in 1, STREAM_COUNT:  # Emit a specialized loop for each shape.
            with builder.if_then(builder.icmp_signed("==", fields.panel_count, INDEX(panel_count))):
                for row_count in range(1, TILE_ROWS // panel_count + 1):
                    with builder.if_then(builder.icmp_signed("==", fields.row_count, INDEX(row_count))):
                        shaped_tile = fields._replace(row_count=row_count, panel_count=panel_count)
                        _emit_tile(builder, shaped_tile, panels.dtype, *arrays)

    return types.none(inputs, panels, sums, tile), codegen


def _emit_tile(builder: Any, tile: Tile, dtype: Any, inputs: Any, panels: Any, sums: Any) -> None:
    """The counts of `tile` are Python integers, and its other fields are LLVM values."""

    def emit_offset(pointer: Any, index: Any, stride: Any = None) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride) if stride else index])

    row_length, in_features = builder.extract_value(inputs.shape, 1), builder.extract_value(panels.shape, 1)
    panel_stride = builder.mul(builder.mul(tile.panel_stride, in_features), INDEX(PANEL_WIDTH))
    panel_pointers = [emit_offset(panels.data, INDEX(panel), panel_stride) for panel in range(tile.panel_count)]
    line_count = max(1, PANEL_WIDTH * dtype.bitwidth // 8 // CACHE_LINE_BYTES)
    registers = [cgutils.alloca_once(builder, VECTOR) for _ in range(2 * tile.row_count * tile.panel_count)]
    with cgutils.for_range_slice(builder, INDEX(0), in_features, INDEX(SUMMATION_BLOCK)) as (start, _):
        for register in registers:
            builder.store(VECTOR(None), register)
        end = emit_call(builder, "llvm.smin.i64", INDEX, in_features, builder.add(start, INDEX(SUMMATION_BLOCK)))
        with cgutils.for_range_slice(builder, start, end, INDEX(1)) as (index, _):
            next_register = iter(registers).__next__
            for panel_pointer in panel_pointers:
                prefetch_base = emit_offset(builder.bitcast(panel_pointer, cgutils.voidptr_t), tile.prefetch_offset)
                for line in range(line_count):
                    line_offset = builder.udiv(builder.mul(tile.prefetch_step, INDEX(line)), INDEX(line_count))
                    emit_prefetch(
                        builder, emit_offset(emit_offset(prefetch_base, line_offset), index, tile.prefetch_step)
                    )
                weight_pointer = emit_offset(panel_pointer, index, INDEX(PANEL_WIDTH))
                weights = [emit_load(builder, emit_offset(weight_pointer, INDEX(lane)), dtype) for lane in (0, LANES)]
                for row in range(tile.row_count):
                    input_pointer = emit_offset(emit_offset(inputs.data, index), INDEX(row), row_length)
                    value = emit_broadcast(builder, builder.load(input_pointer))
                    for weight in weights:
                        terms = value, weight, builder.load(register := next_register())
                        builder.store(emit_call(builder, f"llvm.fma.v{LANES}f32", VECTOR, *terms), register)
        for register_index, register in enumerate(registers):
            pointer = emit_offset(builder.bitcast(sums.data, VECTOR.as_pointer()), INDEX(register_index))
            builder.store(builder.fadd(builder.load(pointer, align=1), builder.load(register)), pointer, align=1)


@kernel
def run_gemm(
    inputs: np.ndarray, weights: PackedWeights, layer: int, outputs: np.ndarray, epilogue: np.int64, tiles: np.ndarray
) -> None:
    """Multiply `inputs` by the weights of `layer`, add the bias, and write the result to `outputs` through `epilogue`.

    Each thread computes a partition of the panels. `tiles` is scratch space, [thread, TILE_ROWS, PANEL_WIDTH].
    """
    panels, biases, sums = weights.panels[layer], weights.biases[layer], tiles[get_thread_index()]
    tile_count = (len(inputs) + TILE_ROWS - 1) // TILE_ROWS
    panel_bytes, input_stride = panels.strides[0], panels.strides[1]
    start_panel, end_panel = get_thread_range(len(panels))
    stream_length = (end_panel - start_panel) // STREAM_COUNT if len(inputs) <= MAX_STREAMED_ROWS else 0
    for panel in range(start_panel, start_panel + stream_length):
        tile = Tile(len(inputs), STREAM_COUNT, stream_length, STREAM_PREFETCH_BYTES, input_stride)
        _run_tile(inputs, panels, biases, panel, tile, outputs, epilogue, sums)
    for panel in range(start_panel + STREAM_COUNT * stream_length, end_panel):
        for index in range(tile_count):
            start_row, end_row = len(inputs) * index // tile_count, len(inputs) * (index + 1) // tile_count
            prefetch_offset = PREFETCH_BYTES if tile_count == 1 else panel_bytes + panel_bytes * index // tile_count
            tile = Tile(end_row - start_row, 1, 0, prefetch_offset, (input_stride + tile_count - 1) // tile_count)
            _run_tile(inputs[start_row:], panels, biases, panel, tile, outputs[start_row:], epilogue, sums)
    barrier()


@kernel
def _run_tile(
    inputs: np.ndarray,
    panels: np.ndarray,
    biases: np.ndarray,
    first_panel: int,
    tile: Tile,
    outputs: np.ndarray,
    epilogue: np.int64,
    sums: np.ndarray,
) -> None:
    for stream in range(tile.panel_count):
        column = (first_panel + stream * tile.panel_stride) * PANEL_WIDTH
        for sum_row in range(stream * tile.row_count, (stream + 1) * tile.row_count):
            store_vector(sums, (sum_row, 0), load_vector(biases, (column,)))
            store_vector(sums, (sum_row, LANES), load_vector(biases, (column + LANES,)))
    _add_tile(inputs, panels[first_panel:], sums, tile)
    for stream in range(tile.panel_count):
        column = (first_panel + stream * tile.panel_stride) * PANEL_WIDTH
        for row in range(tile.row_count):
            sum_row = stream * tile.row_count + row
            left, right = load_vector(sums, (sum_row, 0)), load_vector(sums, (sum_row, LANES))
            if epilogue == GATE:
                store_vector(outputs, (row, column // 2), silu(left) * right)
                continue
            if epilogue == GELU:
                left, right = gelu(left), gelu(right)
            elif epilogue == ADD:
                left += load_vector(outputs, (row, column))
                right += load_vector(outputs, (row, column + LANES))
            if column + PANEL_WIDTH <= outputs.shape[1]:
                store_vector(outputs, (row, column), left)
                store_vector(outputs, (row, column + LANES), right)
            else:  # The LM head's last panel may be partial.
                store_vector(sums, (sum_row, 0), left)
                store_vector(sums, (sum_row, LANES), right)
                for index in range(outputs.shape[1] - column):
                    outputs[row, column + index] = sums[sum_row, index]
