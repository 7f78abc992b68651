"""Loads a checkpoint's files. A checkpoint's own code is never run, and every failure becomes a one-line error."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import logging

from smoothmark_shared.errors import InputError

MIN_REGULAR_TOKENS = 16  # Without tokenizer files, transformers builds a tokenizer of a few placeholder tokens.
MAX_WEIGHT_FRACTION = 0.9  # Of a GPU's free memory. The rest is for the KV cache and activations.
QUANTIZATION_PACKAGES = {
    "awq": "gptqmodel",
    "gptq": "gptqmodel optimum",
    "fp8": "kernels",
    "mxfp4": "kernels",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
}


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `MODEL@REVISION`. A Hub model id cannot contain "@", but a directory's path can."""
    model, separator, revision = name.rpartition("@")
    if not separator or Path(name).is_dir():
        return name, None
    if Path(model).is_dir():
        raise InputError(f"revision {revision!r} applies only to a Hub model, but {model!r} is a directory")
    return model, revision


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    model, revision = split_revision(name)
    return loader.from_pretrained(model, revision=revision or "main", trust_remote_code=False, **options)


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (InputError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # tokenizers raises a plain Exception, and the other libraries share no base class.
        raise InputError(f"cannot load model {name!r}: {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs custom code, which is never run; upgrade transformers, or use a checkpoint in its format"
    if "ignore_mismatched_sizes" in str(error):
        return "the shapes of its weights differ from those in config.json"
    first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if isinstance(error, SafetensorError):
        return f"a weights file is truncated or corrupt, so download it again ({first_line})"
    return first_line


def load_tokenizer(name: str) -> Any:
    tokenizer = load_pretrained(transformers.AutoTokenizer, name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"cannot load model {name!r}: its {type(tokenizer).__name__} needs a tokenizer.json")
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < MIN_REGULAR_TOKENS:
        raise InputError(f"cannot load model {name!r}: it has no tokenizer; add its tokenizer.json")
    return tokenizer


def load_language_model(name: str, dtype: torch.dtype | str, device: str, *, may_shard: bool = False) -> Any:
    """Load a model onto `device`. If `may_shard` and its weights exceed that GPU, split its layers across all GPUs."""
    with translate_load_errors(name):
        config = load_pretrained(transformers.AutoConfig, name)
        loader = _select_model_class(name, config)
        may_shard = may_shard and torch.cuda.device_count() > 1
        if quantization := getattr(config, "quantization_config", None):
            with _translate_quantization_errors(name, quantization.get("quant_method", "bitsandbytes")):
                return _load_weights(loader, name, dtype=dtype, device_map="sequential" if may_shard else device)
        model = _load_weights(loader, name, dtype=dtype)  # The weights are memory-mapped.
        if may_shard and (max_memory := plan_gpu_memory(name, model.get_memory_footprint())):
            del model
            return _load_weights(loader, name, dtype=dtype, device_map="balanced", max_memory=max_memory)
        return model.to(device)


def plan_gpu_memory(name: str, weight_bytes: int) -> dict[int, int] | None:
    """Return the bytes that the weights may use on each GPU, or None if they fit on the current one."""
    limits = {
        index: int(MAX_WEIGHT_FRACTION * torch.cuda.mem_get_info(index)[0])
        for index in range(torch.cuda.device_count())
    }
    if weight_bytes > sum(limits.values()):
        raise InputError(
            f"the weights of {name!r} need {weight_bytes >> 20:,} MiB, but {len(limits)} GPUs have "
            f"{sum(limits.values()) >> 20:,} MiB for them: use a half-precision --dtype or a smaller model"
        )
    return limits if weight_bytes > limits[torch.cuda.current_device()] else None


def _select_model_class(name: str, config: Any) -> Any:
    """A multimodal model is loaded whole, and is given only text."""
    if not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise InputError(f"cannot load model {name!r}: its type {config.model_type!r} is not a causal language model")


@contextmanager
def _translate_quantization_errors(name: str, method: str) -> Iterator[None]:
    if method not in (*QUANTIZATION_PACKAGES, *transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        # transformers would ignore the method, and use the quantized values as weights.
        raise InputError(f"cannot load model {name!r}: transformers does not support its quantization {method!r}")
    try:
        yield
    except ImportError as error:
        packages = QUANTIZATION_PACKAGES.get(method)
        advice = f"run `pip install {packages}`" if packages else _describe_error(error)
        raise InputError(f"cannot load model {name!r}: it is quantized with {method}; {advice}") from error


def _load_weights(loader: Any, name: str, **options: Any) -> Any:
    model, loading_info = load_pretrained(loader, name, output_loading_info=True, **options)
    if missing_names := sorted(loading_info["missing_keys"]):  # transformers initializes these randomly.
        raise InputError(
            f"cannot load model {name!r}: the checkpoint lacks {len(missing_names)} of its weights, "
            f"such as {missing_names[0]}"
        )
    return model
