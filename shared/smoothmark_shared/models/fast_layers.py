"""Replaces the layers of a model on the CPU with faster equivalents.

In a half-precision model, a matrix product is accumulated in float32 and then rounded, as on a GPU.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

PACKING_BATCH_SIZE = 16  # The batch size for which oneDNN optimizes the weight layout.
CHUNK_ELEMENTS = 1 << 17  # A chunk fits in the CPU cache, and `fits_half` stops at the first lossy chunk.
MAX_UNDERFLOW_ERROR = 2.0**-25  # The maximum error of a tiny bfloat16 weight in float16.


class PackedLinear(nn.Module):
    """A linear layer whose weight is packed for oneDNN once, instead of on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), PACKING_BATCH_SIZE)
        self.bias = None if bias is None else bias.detach()
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden.float(), self.weight, self.bias, "none", [], "").to(hidden.dtype)


class HalfStoredLinear(nn.Module):
    """A linear layer with float16 weights and float32 arithmetic, which halves the memory traffic of decoding."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden.float(), self._packed).to(hidden.dtype)


def fits_half(weight: Tensor) -> bool:
    """Return whether float16 represents `weight` without loss, as for a checkpoint that was saved in half precision."""
    chunks = weight.split(max(1, CHUNK_ELEMENTS // weight.shape[1]))
    return all(chunk.half().float().sub_(chunk).abs_().max() <= MAX_UNDERFLOW_ERROR for chunk in chunks)


def _create_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    weight, bias = weight.float(), None if bias is None else bias.float()
    has_kernel = "fbgemm" in torch.backends.quantized.supported_engines
    return (HalfStoredLinear if has_kernel and fits_half(weight) else PackedLinear)(weight, bias)


def can_optimize_layers(model: Any) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # If the CPU has bfloat16 instructions, torch's layers are already fast.
    return not (model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def optimize_layers(model: nn.Module) -> None:
    layer: Any
    for name, layer in model.named_children():
        if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
            setattr(model, name, _create_linear(layer.weight, layer.bias))
        elif type(layer) is Conv1D:
            setattr(model, name, _create_linear(layer.weight.T, layer.bias))
        elif type(layer) is NewGELUActivation:
            setattr(model, name, nn.GELU(approximate="tanh"))
        else:
            optimize_layers(layer)
