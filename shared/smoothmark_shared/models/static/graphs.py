"""Capturing functions as CUDA graphs while other threads use the same GPU."""

import gc
import threading
import warnings
from collections.abc import Callable

import torch

# Held while a runner loads. Synchronizing the device or emptying torch's cache would invalidate another's capture.
CAPTURE_LOCK = threading.RLock()


def synchronizes_host(function: Callable[[], object]) -> bool:
    """Call `function`, and return whether it waited for the GPU. Such a function cannot be captured."""
    thread_ids: list[int] = []
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = lambda *_, **__: thread_ids.append(threading.get_ident())
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return threading.get_ident() in thread_ids


class GraphPool:
    """Captures graphs on the current device. They share their memory, so they must not be replayed concurrently."""

    def __init__(self) -> None:
        # cuBLAS allocates a workspace for each stream. A stream of its own keeps that workspace in this pool.
        self._memory_pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture_graph(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Capture `function`, whose kernels must be compiled already."""
        was_gc_enabled = gc.isenabled()
        gc.disable()  # Destroying a discarded runner's graph would invalidate the capture.
        try:
            # A capture allocates the state of torch's generator, which must stay usable outside inference mode.
            with CAPTURE_LOCK, torch.inference_mode(False):
                graph = torch.cuda.CUDAGraph()
                capture = torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local")
                with capture, torch.inference_mode():
                    function()
        finally:
            if was_gc_enabled:
                gc.enable()
        return graph
