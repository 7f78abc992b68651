"""Backend selection. An optimized backend is used only if it reproduces the logits of the unmodified model."""

import logging
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from smoothmark_shared.errors import InputError
from smoothmark_shared.models import attention
from smoothmark_shared.models.backends import PagedBackend, PagedModel, PagedTransformersModel, TransformersBackend
from smoothmark_shared.models.fast_layers import can_optimize_layers, optimize_layers
from smoothmark_shared.models.memory import compute_cache_capacity, get_free_gpu_bytes
from smoothmark_shared.models.static import torch_kernels
from smoothmark_shared.models.static.backend import StaticBackend
from smoothmark_shared.models.static.fusion import LayerFusion
from smoothmark_shared.models.static.model import StaticModel
from smoothmark_shared.models.vocabulary import get_context_length
from smoothmark_shared.settings import BackendName

PARITY_TOKEN_IDS = range(300, 312)  # Not special tokens: a run of those increases the rounding error tenfold.
STATIC_PARITY_TOKEN_IDS = range(300, 380)  # Enough for a prefill bucket, and for two blocks of the attention kernel.
PARITY_CACHE_TOKENS = 96
ABSOLUTE_TOLERANCE = 1e-3  # In logits. Rounding error is far below it, and the error of a wrong layer is far above.
# Relative to the largest logit, because rounding error grows with it. Pythia's logits are all near 1,000.
FLOAT32_RELATIVE_TOLERANCE = 1e-5
HALF_TOLERANCE_EPSILONS = 4  # The relative tolerance in half precision: 3.1% in bfloat16 and 0.39% in float16.
# On a GPU, rounding error in half precision depends on the kernels and grows with depth. So it is measured too, as the
# difference between two of transformers' own attention implementations, and a backend may differ by this multiple.
MEASURED_ERROR_MULTIPLE = 3

logger = logging.getLogger(__name__)


class UnsupportedBackend(Exception):
    """A backend cannot run the model. The message is the reason."""


class ParityCheck(NamedTuple):
    token_ids: tuple[int, ...]
    expected_logits: Tensor  # [vocab_size], from the unmodified model's forward pass
    dtype: torch.dtype
    measured_error: float = 0.0

    def is_passed_by(self, model: PagedModel) -> bool:
        """Prefill all but the last token, decode that one in a batch of two, and compare its logits."""
        backend = PagedBackend(model, PARITY_CACHE_TOKENS)
        try:
            list(backend.run_requests([(self.token_ids[:-1], 1)]))
            [(logits, _)] = backend.run_requests([(self.token_ids[3:6], 1), (self.token_ids, 1)])
        except (attention.UnsupportedAttention, TypeError, AttributeError):
            return False
        half_tolerance = HALF_TOLERANCE_EPSILONS * torch.finfo(self.dtype).eps
        relative_tolerance = FLOAT32_RELATIVE_TOLERANCE if self.dtype == torch.float32 else half_tolerance
        tolerance = max(ABSOLUTE_TOLERANCE, relative_tolerance * float(self.expected_logits.abs().max()))
        tolerance = max(tolerance, MEASURED_ERROR_MULTIPLE * self.measured_error)
        return torch.allclose(logits[-1].float(), self.expected_logits.float(), rtol=0, atol=tolerance)


class BackendFactory:
    """Creates each type of backend for one model. A method raises `UnsupportedBackend` if its type does not apply."""

    def __init__(self, model: Any, load_model: Callable[[], Any], cache_bytes: int | None) -> None:
        self._model, self._load_model, self._cache_bytes = model.eval().requires_grad_(False), load_model, cache_bytes

    def create_static_backend(self) -> StaticBackend:
        model, original_attention = self._model, self._model.config._attn_implementation
        if model.device.type not in ("cpu", "cuda"):
            raise UnsupportedBackend("it needs a CUDA device or the CPU")
        parity_check = self._create_parity_check(STATIC_PARITY_TOKEN_IDS)
        kv_template = self._enable_paged_attention(parity_check).kv_cache
        capacity = self._compute_capacity(kv_template.bytes_per_token)
        fusion = None
        try:
            kernels = torch_kernels
            if is_cuda := model.device.type == "cuda":  # Only the CUDA build of torch for Linux installs Triton.
                kernels = import_module("smoothmark_shared.models.static.triton_kernels")
            with torch.cuda.device(model.device.index if is_cuda else -1):
                fusion = LayerFusion(model, kernels)
                fusion.fuse_layers()
                kv_cache = attention.KVCache(max(capacity, PARITY_CACHE_TOKENS) + 1)
                kv_cache.allocate_like(kv_template)
                static_model = StaticModel(model, kv_cache, kernels)
                if is_cuda:
                    static_model.capture_graphs()
            if parity_check.is_passed_by(static_model):
                return StaticBackend(static_model, capacity)
            reason = "its logits differ from those of transformers"
        except Exception as error:  # Triton needs a C compiler and a recent GPU, and its errors share no base class.
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if fusion:
            fusion.restore_layers()
        model.set_attn_implementation(original_attention)
        raise UnsupportedBackend(reason)

    def create_compiled_backend(self) -> PagedBackend:
        model = self._model
        if model.device.type != "cpu" or model.dtype != torch.float32:
            raise UnsupportedBackend(f"it needs float32 on the CPU, not {model.dtype} on {model.device}")
        # These imports are deferred, so that no other backend loads numba or the kernels.
        from smoothmark_shared.models.cpu_kernels import architectures

        if not architectures.IS_PLATFORM_SUPPORTED:
            raise UnsupportedBackend("it needs Linux, a CPU with AVX2 and a torch build with GNU OpenMP")
        if not (architecture := architectures.get_supported_architecture(model)):
            raise UnsupportedBackend(architectures.MODEL_REQUIREMENTS)
        parity_check = self._create_parity_check()
        from smoothmark_shared.models.cpu_kernels.model import FusedCpuModel

        capacity = self._compute_capacity(architecture.kv_bytes_per_token)
        slot_count = max(capacity, PARITY_CACHE_TOKENS)
        fused_model = FusedCpuModel(model, architecture, slot_count, min(slot_count, get_context_length(model.config)))
        if not parity_check.is_passed_by(fused_model):
            self._reload_model()  # FusedCpuModel has freed the original weights.
            raise UnsupportedBackend("its logits differ from those of transformers")
        return PagedBackend(fused_model, capacity, "compiled")

    def create_paged_backend(self) -> PagedBackend:
        parity_check = self._create_parity_check()
        test_model = self._enable_paged_attention(parity_check)
        capacity = self._compute_capacity(test_model.kv_cache.bytes_per_token)
        # This reads the LM head's weight, so it must precede `optimize_layers`, which replaces that layer.
        paged_model = PagedTransformersModel(self._model, capacity)
        if can_optimize_layers(self._model):
            optimize_layers(self._model)
            if not parity_check.is_passed_by(test_model):
                self._reload_model()
                self._model.set_attn_implementation(attention.ATTENTION_NAME)
                paged_model = PagedTransformersModel(self._model, capacity)
        paged_model.kv_cache.allocate_like(test_model.kv_cache)
        return PagedBackend(paged_model, capacity)

    def create_transformers_backend(self) -> TransformersBackend:
        config = self._model.config.get_text_config()
        bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * self._model.dtype.itemsize
        return TransformersBackend(self._model, self._compute_capacity(bytes_per_token))

    def _reload_model(self) -> None:
        self._model = self._load_model().eval().requires_grad_(False)

    def _enable_paged_attention(self, parity_check: ParityCheck) -> PagedTransformersModel:
        """Switch the model to paged attention, and return it with a small KV cache that has the layers' shapes."""
        original_attention = self._model.config._attn_implementation
        self._model.set_attn_implementation(attention.ATTENTION_NAME)
        test_model = PagedTransformersModel(self._model, PARITY_CACHE_TOKENS)
        if not parity_check.is_passed_by(test_model):
            self._model.set_attn_implementation(original_attention)
            raise UnsupportedBackend("paged attention does not reproduce the logits of transformers")
        return test_model

    def _create_parity_check(self, parity_ids: range = PARITY_TOKEN_IDS) -> ParityCheck:
        """Record the model's logits, after rejecting the incompatibilities that a short sequence cannot reveal."""
        model, config = self._model, self._model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if layer_types or not model._supports_attention_backend:
            raise UnsupportedBackend("the model's layers do not support paged attention")
        if len({weight.device for weight in model.parameters()}) > 1:
            raise UnsupportedBackend("it needs the whole model on one device")
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            raise UnsupportedBackend("the model's RoPE scaling depends on the longest sequence in a batch")
        vocab_size = len(model.get_input_embeddings().weight)
        token_ids = tuple(token_id % vocab_size for token_id in parity_ids[: get_context_length(config)])
        input_ids = torch.tensor([token_ids], device=model.device)
        logits, measured_error = model(input_ids=input_ids).logits[0, -1], 0.0
        if logits.is_cuda and model.dtype != torch.float32 and model.config._attn_implementation == "sdpa":
            model.set_attn_implementation("eager")
            measured_error = float((model(input_ids=input_ids).logits[0, -1] - logits).nan_to_num(0, 0, 0).abs().max())
            model.set_attn_implementation("sdpa")
        return ParityCheck(token_ids, logits, model.dtype, measured_error)

    def _compute_capacity(self, bytes_per_token: int) -> int:
        device, context_length = self._model.device, get_context_length(self._model.config)
        free_gpu_bytes = None
        if device.type == "cuda":
            gpus = {device, *(weight.device for weight in self._model.parameters() if weight.is_cuda)}
            free_gpu_bytes = sum(map(get_free_gpu_bytes, gpus))
        return compute_cache_capacity(bytes_per_token, context_length, self._cache_bytes, free_gpu_bytes)


@torch.inference_mode()
def select_backend(
    model: Any, load_model: Callable[[], Any], cache_bytes: int | None, backend_name: str
) -> PagedBackend | TransformersBackend:
    """Return the backend `backend_name` or, for `auto`, the fastest one that supports `model`.

    `load_model` is called again if a failed attempt has modified `model`.
    """
    if backend_name not in get_args(BackendName):
        raise InputError(f"unknown backend {backend_name!r}: choose from {', '.join(get_args(BackendName))}")
    factory = BackendFactory(model, load_model, cache_bytes)
    is_cuda, model_name = model.device.type == "cuda", model.name_or_path or model.config.model_type
    if is_cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans again for each new shape, which halves the speed.
    creators: dict[str, Callable[[], PagedBackend]] = {
        "static": factory.create_static_backend,
        "compiled": factory.create_compiled_backend,
        "paged": factory.create_paged_backend,
    }
    candidates = ["static" if is_cuda else "compiled", "paged"] if backend_name == "auto" else [backend_name]
    for name in filter(creators.__contains__, candidates):
        try:
            return creators[name]()
        except UnsupportedBackend as reason:
            message = f"backend {name!r} cannot run {model_name}: {reason}"
            if backend_name == name:
                raise InputError(f"{message}; use --backend auto") from None
            logger.log(logging.WARNING if is_cuda else logging.INFO, "%s; using a slower backend", message)
    return factory.create_transformers_backend()
