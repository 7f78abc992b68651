"""Replaces sequences of small operations in a model's layers with fused equivalents.

A replacement is an instance attribute `forward`, so no class and no other model changes, and deleting the attribute
restores the layer. Each is installed only if it reproduces the original's output on random input.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROTARY_FUNCTION = "apply_rotary_pos_emb"
TOLERANCE_EPSILONS = 4  # Relative to the norm of the output. Rounding gives about 1.
MIN_TOLERANCE = 1e-5
TEST_TOKENS = 4

FusedForward = tuple[nn.Module, Callable[..., Any]]


class MergedLinear:
    """Linear layers that share an input and are computed in one product. Their weights become views of its weight."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._widths = [layer.out_features for layer in layers]
        self._weight = self._merge_parameters(layers, "weight")
        self._bias = None if layers[0].bias is None else self._merge_parameters(layers, "bias")
        self._input: Tensor | None = None
        self._unread_outputs: dict[int, Tensor] = {}

    def _merge_parameters(self, layers: Sequence[nn.Linear], name: str) -> Tensor:
        merged = torch.cat([getattr(layer, name) for layer in layers])
        for layer, part in zip(layers, merged.split(self._widths), strict=True):
            setattr(layer, name, nn.Parameter(part, requires_grad=False))
        return merged

    def compute_all(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._weight, self._bias)

    def compute_part(self, index: int, hidden: Tensor) -> Tensor:
        """Return the output of layer `index`. The first call with `hidden` computes those of all layers."""
        if hidden is not self._input or index not in self._unread_outputs:
            self._unread_outputs = dict(enumerate(self.compute_all(hidden).split(self._widths, -1)))
        output = self._unread_outputs.pop(index)
        self._input = hidden if self._unread_outputs else None
        return output


class LayerFusion:
    """Fuses the layers of `model` with `kernels`, which is `torch_kernels` or `triton_kernels`."""

    def __init__(self, model: Any, kernels: ModuleType) -> None:
        self._model, self._kernels = model, kernels
        self._generator = torch.Generator().manual_seed(0)
        self._fused_layers: list[nn.Module] = []

    def fuse_layers(self) -> None:
        for module in self._model.modules():
            for fuse in self._fuse_norm, self._fuse_projections, self._fuse_rotary:
                for layer, forward in fuse(module):
                    if "forward" not in vars(layer):
                        layer.forward = forward
                        self._fused_layers.append(layer)

    def restore_layers(self) -> None:
        while self._fused_layers:
            del self._fused_layers.pop().forward

    def _fuse_norm(self, norm: Any) -> Iterator[FusedForward]:
        weight, epsilon = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if not type(norm).__name__.endswith("RMSNorm") or weight is None or weight.ndim != 1 or epsilon is None:
            return
        offset_weight = 1 + weight.float()  # Gemma stores the difference from 1, and multiplies in float32.
        for forward in (
            lambda hidden: F.rms_norm(hidden, weight.shape, weight, epsilon),
            lambda hidden: F.rms_norm(hidden.float(), weight.shape, offset_weight, epsilon).to(hidden.dtype),
        ):
            if _count_parameters(norm.forward) == 1 and self._compare_outputs(
                norm, forward, (1, TEST_TOKENS, len(weight))
            ):
                yield norm, forward
                return

    def _fuse_projections(self, module: Any) -> Iterator[FusedForward]:
        for names in ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"):
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if any(type(layer) is not nn.Linear for layer in layers):
                continue
            if len({(layer.in_features, layer.weight.dtype, layer.bias is None) for layer in layers}) > 1:
                continue
            merged = MergedLinear(layers)
            if "gate_proj" in names and hasattr(module, "down_proj") and _count_parameters(module.forward) == 1:
                forward = partial(self._compute_gated_mlp, merged, module.down_proj)
                if self._compare_outputs(module, forward, (1, TEST_TOKENS, layers[0].in_features)):
                    yield module, forward
                    continue
            yield from ((layer, partial(merged.compute_part, index)) for index, layer in enumerate(layers))

    def _compute_gated_mlp(self, gate_and_up: MergedLinear, down: nn.Module, hidden: Tensor) -> Tensor:
        return down(self._kernels.apply_gated_silu(gate_and_up.compute_all(hidden)))

    def _fuse_rotary(self, attention: Any) -> Iterator[FusedForward]:
        """transformers looks up the rotary function in its module's globals, so copy `forward` with other globals."""
        forward, head_dim = inspect.unwrap(type(attention).forward), getattr(attention, "head_dim", None)
        if not isinstance(forward, FunctionType) or ROTARY_FUNCTION not in forward.__code__.co_names or not head_dim:
            return
        original = forward.__globals__[ROTARY_FUNCTION]

        def apply_rotary(*arguments: Any, **options: Any) -> Any:
            is_standard = (
                not options
                and len(arguments) == 4
                and arguments[0].ndim == 4
                and arguments[2].shape == (1, *arguments[0].shape[2:]) == (1, arguments[1].shape[2], head_dim)
                and len(arguments[0]) == 1
            )
            return self._kernels.apply_rotary(*arguments) if is_standard else original(*arguments, **options)

        shapes = [(1, 2, TEST_TOKENS, head_dim)] * 2 + [(1, TEST_TOKENS, head_dim)] * 2
        if self._compare_outputs(original, apply_rotary, *shapes):
            namespace = forward.__globals__ | {ROTARY_FUNCTION: apply_rotary}
            copy = FunctionType(forward.__code__, namespace, None, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            yield attention, MethodType(copy, attention)

    def _compare_outputs(
        self, original: Callable[..., Any], fused: Callable[..., Any], *shapes: tuple[int, ...]
    ) -> bool:
        """Return whether both functions give the same tensor, or tuple of tensors, on random inputs of `shapes`."""
        device, dtype = self._model.device, self._model.dtype
        inputs = [torch.randn(shape, generator=self._generator).to(device, dtype) for shape in shapes]
        try:
            expected = original(*inputs)
        except (TypeError, RuntimeError, IndexError):  # It takes other arguments than the usual ones.
            return False
        expected, actual = (
            torch.cat(output) if isinstance(output, tuple) else output for output in (expected, fused(*inputs))
        )
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return False
        tolerance = max(MIN_TOLERANCE, TOLERANCE_EPSILONS * torch.finfo(dtype).eps)
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _count_parameters(function: Callable[..., Any]) -> int:
    return len(inspect.signature(function).parameters)
