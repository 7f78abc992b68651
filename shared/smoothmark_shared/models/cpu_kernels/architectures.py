"""The platforms and models that the kernels support, and the location of each architecture's weights."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
IS_PLATFORM_SUPPORTED = (
    sys.platform == "linux" and CPU_CAPABILITY in ("AVX2", "AVX512") and hasattr(ctypes.CDLL(None), "GOMP_parallel")
)
LANES = 16 if CPU_CAPABILITY == "AVX512" else 8  # The float32 values in one vector register.
PANEL_WIDTH = 2 * LANES  # The output features in one panel of a packed weight matrix.
MODEL_REQUIREMENTS = (
    "it needs an unquantized GPT-2, Llama, Mistral or Qwen2 model with the standard activation, whose head, hidden "
    f"and intermediate sizes are multiples of {PANEL_WIDTH}"
)


class Linear(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None


@dataclass(frozen=True)
class Architecture:
    """Each list has one entry per layer. Projections in one entry share their input, and are fused into one GEMM."""

    norms: list[Any]  # Modules: two per layer, then the final norm.
    epsilon: float
    qkv: list[list[Linear]]
    out: list[list[Linear]]
    up: list[list[Linear]]  # One projection before a GELU, or a gate projection and an up projection.
    down: list[list[Linear]]
    head_dim: int
    kv_head_count: int
    scale: float
    windows: list[int | None]
    position_embeddings: Tensor | None = None
    rotary: Any = None  # The RoPE module.

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self.qkv) * 2 * self.kv_head_count * self.head_dim * torch.float32.itemsize


def get_supported_architecture(model: Any) -> Architecture | None:
    """Return None for an unsupported model. The parity check detects the variants that this function misses."""
    config = model.config
    if getattr(config, "quantization_config", None):
        return None
    if config.model_type == "gpt2" and config.activation_function in ("gelu_new", "gelu_pytorch_tanh"):
        architecture = _describe_gpt2(model.transformer)
    elif config.model_type in ("llama", "mistral", "qwen2") and config.hidden_act == "silu":
        architecture = _describe_llama(model.model)
    else:
        return None
    sizes = (architecture.head_dim, *architecture.down[0][0].weight.shape)
    return None if any(size % PANEL_WIDTH for size in sizes) else architecture


def _describe_gpt2(base_model: Any) -> Architecture:
    def get_projections(name: str) -> list[list[Linear]]:
        return [
            [Linear(module.weight.T, module.bias)] for module in (block.get_submodule(name) for block in base_model.h)
        ]

    attention = base_model.h[0].attn
    return Architecture(
        norms=[*(norm for block in base_model.h for norm in (block.ln_1, block.ln_2)), base_model.ln_f],
        epsilon=base_model.ln_f.eps,
        qkv=get_projections("attn.c_attn"),
        out=get_projections("attn.c_proj"),
        up=get_projections("mlp.c_fc"),
        down=get_projections("mlp.c_proj"),
        head_dim=attention.head_dim,
        kv_head_count=attention.num_heads,
        scale=attention.head_dim**-0.5,
        windows=[None] * len(base_model.h),
        position_embeddings=base_model.wpe.weight,
    )


def _describe_llama(base_model: Any) -> Architecture:
    def get_projections(*names: str) -> list[list[Linear]]:
        return [
            [Linear(module.weight, module.bias) for module in map(layer.get_submodule, names)]
            for layer in base_model.layers
        ]

    attention = base_model.layers[0].self_attn
    # Mistral has one sliding window in its config, and Qwen2 has one per layer.
    window = base_model.config.sliding_window if base_model.config.model_type == "mistral" else None
    return Architecture(
        norms=[
            *(norm for layer in base_model.layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)),
            base_model.norm,
        ],
        epsilon=base_model.norm.variance_epsilon,
        qkv=get_projections("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out=get_projections("self_attn.o_proj"),
        up=get_projections("mlp.gate_proj", "mlp.up_proj"),
        down=get_projections("mlp.down_proj"),
        head_dim=attention.head_dim,
        kv_head_count=base_model.config.num_key_value_heads,
        scale=attention.scaling,
        windows=[getattr(layer.self_attn, "sliding_window", window) for layer in base_model.layers],
        rotary=base_model.rotary_emb,
    )


def build_rotary_table(architecture: Architecture, length: int) -> Tensor:
    """Return the model's RoPE table, [position, head_dim]: the cosines, then the sines. It is empty without RoPE."""
    if architecture.rotary is None:
        return torch.empty(0, 0)
    cosines, sines = architecture.rotary(torch.empty(0), torch.arange(length)[None])
    half = architecture.head_dim // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)
