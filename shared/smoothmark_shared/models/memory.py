"""The size of the KV cache."""

import gc

import torch

from smoothmark_shared.errors import InputError

# On a CPU, the default KV cache has the smaller of these two sizes. Each holds 16 full GPT-2 contexts.
DEFAULT_CACHE_BYTES, DEFAULT_CACHE_TOKENS = 3584 << 20, 24_576
MAX_CACHE_TOKENS = 1 << 20  # Above this, a tiny model's prefix trie would use more memory than its KV cache.
# On a GPU, the default is half of the free memory, so that an attacker's model still fits beside a server's.
GPU_MEMORY_FRACTION = 0.5
MAX_GPU_CONTEXTS, MAX_GPU_CACHE_TOKENS = 64, 1 << 19  # A small model needs far less than half of a GPU.
GPU_WORKSPACE_BYTES = 768 << 20  # Left free for activations, CUDA graphs and sampling.
MIN_GPU_CACHE_TOKENS = 1024


def get_free_gpu_bytes(device: torch.device) -> int:
    """Return the memory that is free after torch has released its unused blocks and any discarded model."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def compute_cache_capacity(
    bytes_per_token: int, context_length: int, cache_bytes: int | None, free_gpu_bytes: int | None
) -> int:
    """Return the size of the KV cache in tokens. `free_gpu_bytes` is None unless the model is on a GPU."""
    if cache_bytes is not None:
        capacity = min(max(1, cache_bytes // bytes_per_token), MAX_CACHE_TOKENS)
    elif free_gpu_bytes is None:
        capacity = min(DEFAULT_CACHE_BYTES // bytes_per_token, DEFAULT_CACHE_TOKENS)
    else:
        budget_tokens = int(GPU_MEMORY_FRACTION * (free_gpu_bytes - GPU_WORKSPACE_BYTES)) // bytes_per_token
        capacity = min(budget_tokens, MAX_GPU_CONTEXTS * context_length, MAX_GPU_CACHE_TOKENS)
        capacity = max(capacity, min(MIN_GPU_CACHE_TOKENS, context_length))
    if free_gpu_bytes is not None and capacity * bytes_per_token + GPU_WORKSPACE_BYTES > free_gpu_bytes:
        raise InputError(
            f"the GPU has {free_gpu_bytes >> 20:,} MiB free after loading the model, but a KV cache of {capacity:,} "
            f"tokens needs {capacity * bytes_per_token >> 20:,} MiB and activations {GPU_WORKSPACE_BYTES >> 20} MiB: "
            "use a smaller --cache-mb, a smaller model or another --device"
        )
    return capacity
