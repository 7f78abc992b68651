"""Variants of a watermark: settings that change its scores, but that its project's configuration does not record.

The detector tests each variant that the configuration leaves open, and divides the false-positive rate among them.
"""

from dataclasses import dataclass
from typing import Any

from smoothmark_server.watermarks.options import WatermarkOptions

# Multiprocessors × threads per multiprocessor. The default of `generator_threads` is that of an H100 SXM or H200.
SMALLER_GPU_THREADS = {"A100": 221_184, "RTX 4090": 196_608, "L4": 89_088, "T4": 40_960}
SMALLER_GPU_WEIGHT = 0.05
# A GPU with fewer threads agrees on the first `generator_threads` entries, which are the most frequent tokens. If it
# agrees on this fraction of the entries, its text is detected without a variant of its own.
MIN_AGREEING_FRACTION = 0.75


@dataclass(frozen=True)
class Variant:
    config: dict[str, Any]  # the fields to add to `watermark_config`, none of which is secret
    weight: float = 1.0  # relative to the other variants, for dividing the false-positive rate

    def format_description(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.config.items())


def list_device_variants(options: WatermarkOptions, list_size: int, hash_table_size: int = 0) -> list[Variant]:
    """List the devices that `options` leave open, starting with the one that they select.

    Args:
        options: The scheme's options.
        list_size: The number of random values that determine a green list or a sampling table.
        hash_table_size: The size of a permutation that is used as a hash table. Every entry of it depends on the GPU.
    """
    has_device, has_threads = (name in options.model_fields_set for name in ("generator_device", "generator_threads"))
    if has_device and (has_threads or options.generator_device == "cpu"):
        return [Variant({})]
    cuda_config = {} if has_device else {"generator_device": "cuda"}
    smaller_gpus = [
        Variant(cuda_config | {"generator_threads": thread_count}, SMALLER_GPU_WEIGHT)
        for thread_count in SMALLER_GPU_THREADS.values()
        if not has_threads and thread_count < max(hash_table_size, MIN_AGREEING_FRACTION * list_size)
    ]
    return [*([] if has_device else [Variant({"generator_device": "cpu"})]), Variant(cuda_config), *smaller_gpus]
