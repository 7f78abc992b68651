"""Runs compiled kernels on torch's OpenMP threads.

A separate numba thread pool would compete with them for the cores, because idle OpenMP threads spin.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from smoothmark_shared.jit import njit_cached
from smoothmark_shared.models.cpu_kernels.architectures import LANES
from smoothmark_shared.models.cpu_kernels.simd import INT32, emit_call

# Kernels do not allocate, so reference counting, which would cause contention between threads, is disabled.
JIT_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = njit(no_cpython_wrapper=True, **JIT_OPTIONS)


def run_parallel(thread_kernel: Any) -> Callable[..., None]:
    """Return a Python function that runs `thread_kernel` once on each thread, with the GIL released."""
    # numba's cache key covers only the cached function's file and closure, so `version` hashes all kernel sources.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    version = f"{thread_kernel.__name__} {LANES} {hashlib.sha256(sources).hexdigest()}"
    _KERNELS[version] = thread_kernel

    @njit_cached(nogil=True, **JIT_OPTIONS)
    def launch_kernel(thread_count: int, arguments: tuple[Any, ...]) -> None:
        _run_parallel_region(version, thread_count, arguments)

    return lambda *arguments: launch_kernel(torch.get_num_threads(), arguments)


# Kernels are looked up by version, because a kernel in the closure would change the cache key in every process.
_KERNELS: dict[str, Any] = {}


@intrinsic(prefer_literal=True)
def _run_parallel_region(typing_context: Any, version: Any, thread_count: Any, arguments: Any) -> Any:
    thread_kernel = _KERNELS[version.literal_value]
    thread_kernel.compile(tuple(arguments))
    compiled = thread_kernel.overloads[tuple(arguments)]

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        arguments_pointer = cgutils.alloca_once_value(builder, values[2])
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [arguments_pointer.type]), "on_each_thread")
        entry.linkage = "internal"
        entry_builder = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(entry_builder, entry_builder.load(entry.args[0]))
        context.call_internal_no_propagate(entry_builder, compiled.fndesc, compiled.signature, unpacked)
        entry_builder.ret_void()
        emit_call(
            builder, "GOMP_parallel", ir.VoidType(), entry, arguments_pointer, builder.trunc(values[1], INT32), INT32(0)
        )

    return types.none(version, thread_count, arguments), codegen


barrier = types.ExternalFunction("GOMP_barrier", types.void())
get_thread_index = types.ExternalFunction("omp_get_thread_num", types.int32())
get_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())


@kernel
def get_thread_range(count: int) -> tuple[int, int]:
    """Return the start and end of the calling thread's partition of `range(count)`."""
    return count * get_thread_index() // get_thread_count(), count * (get_thread_index() + 1) // get_thread_count()
