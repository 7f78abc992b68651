"""A numba type for one SIMD register of float32 values, with arithmetic, loads and stores.

LLVM does not reliably auto-vectorize loops as short as one attention head, so the kernels are vectorized explicitly.
Each `@intrinsic` returns its signature and a `codegen` function that emits its LLVM instructions.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from smoothmark_shared.models.cpu_kernels.architectures import LANES

FLOAT, INT32 = ir.FloatType(), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)


class VectorType(types.Type):
    pass


vector_type = VectorType("smoothmark_vector")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic, or to a function in a library that the process has loaded."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(VECTOR(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))


def emit_load(builder: Any, pointer: Any, dtype: Any) -> Any:
    """Emit a vector load. numba has no float16 type, so a uint16 `dtype` means float16, which is widened to float32."""
    storage_type = ir.VectorType(ir.HalfType(), LANES) if dtype == types.uint16 else VECTOR
    loaded = builder.load(builder.bitcast(pointer, storage_type.as_pointer()), align=1)
    return loaded if storage_type is VECTOR else builder.fpext(loaded, VECTOR)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    read_access, l2_locality, data_cache = INT32(0), INT32(2), INT32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, l2_locality, data_cache)


def _emit_item_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of `array[index]`, for an intrinsic whose arguments start with those two. No bounds check."""
    numba_type, index = signature.args[:2]
    typed_indices = zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True)
    indices = [context.cast(builder, index_value, index_type, types.intp) for index_value, index_type in typed_indices]
    return cgutils.get_item_pointer(
        context, builder, numba_type, context.make_array(numba_type)(context, builder, values[0]), indices
    )


def _emit_vector_arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return the intrinsic's arguments as vectors, with each scalar broadcast to all lanes."""
    return [
        value
        if numba_type == vector_type
        else emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))
        for value, numba_type in zip(values, signature.args, strict=True)
    ]


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, *call: Any) -> Any:
        return emit_load(builder, _emit_item_pointer(context, builder, *call), array.dtype)

    return vector_type(array, index), codegen


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_emit_item_pointer(context, builder, signature, values), VECTOR.as_pointer())
        builder.store(values[2], pointer, align=1)

    return types.none(array, index, vector_type), codegen


@intrinsic
def prefetch_item(_: Any, array: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, *call: Any) -> None:
        emit_prefetch(builder, _emit_item_pointer(context, builder, *call))

    return types.none(array, index), codegen


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    return vector_type(scalar), lambda *call: _emit_vector_arguments(*call)[0]


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = emit_call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(-0.0), values[0])
        total.fastmath.add("reassoc")  # Allow a tree reduction instead of a sequential one.
        return total

    return types.float32(vector_type), codegen


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return types.float32(vector_type), lambda _, builder, __, values: emit_call(builder, name, FLOAT, *values)


@intrinsic
def clamp_vector(_: Any, vector: Any, low: Any, high: Any) -> Any:
    def codegen(context: Any, builder: Any, *call: Any) -> Any:
        value, minimum, maximum = _emit_vector_arguments(context, builder, *call)
        value = builder.select(builder.fcmp_ordered("<", value, minimum), minimum, value)
        return builder.select(builder.fcmp_ordered(">", value, maximum), maximum, value)

    return vector_type(vector_type, low, high), codegen


@intrinsic
def round_nearest(_: Any, vector: Any) -> Any:
    return vector_type(vector_type), lambda _, builder, __, values: emit_call(
        builder, f"llvm.rint.v{LANES}f32", VECTOR, *values
    )


@intrinsic
def power_of_two(_: Any, exponents: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = ir.VectorType(INT32, LANES)
        exponent_bias, mantissa_bits = integers([127] * LANES), integers([23] * LANES)
        biased_exponents = builder.add(builder.fptosi(values[0], integers), exponent_bias)
        return builder.bitcast(builder.shl(biased_exponents, mantissa_bits), VECTOR)

    return vector_type(vector_type), codegen


def _register_operator(operation: Any, instruction: str) -> None:
    def codegen(context: Any, builder: Any, *call: Any) -> Any:
        return getattr(builder, instruction)(*_emit_vector_arguments(context, builder, *call), flags=["contract"])

    type_callable(operation)(lambda _: lambda left, right: vector_type if vector_type in (left, right) else None)
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(operation, *operands)(codegen)


for name, instruction in {"add": "fadd", "iadd": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, name), instruction)
