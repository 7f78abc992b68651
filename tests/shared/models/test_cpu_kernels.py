import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from smoothmark_shared.errors import InputError
from smoothmark_shared.models.cpu_kernels.architectures import IS_PLATFORM_SUPPORTED
from smoothmark_shared.models.runner import ModelRunner

# These tests are never skipped in CI, so that the build fails if the compiled backend is unavailable.
pytestmark = pytest.mark.skipif(
    not (IS_PLATFORM_SUPPORTED or os.environ.get("CI")), reason="the kernels need Linux and AVX2"
)

GQA_OPTIONS = {"num_key_value_heads": 1, "intermediate_size": 160}
SCALED_ROTARY = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", GQA_OPTIONS | {"tie_word_embeddings": True}),
    "llama with biases": ("llama", GQA_OPTIONS | {"head_dim": 64, "attention_bias": True, "mlp_bias": True}),
    "llama with scaled rotary": ("llama", GQA_OPTIONS | {"rope_parameters": SCALED_ROTARY}),
    "mistral": ("mistral", GQA_OPTIONS | {"sliding_window": 14}),  # The window exceeds the parity check's length.
    "qwen2": ("qwen2", GQA_OPTIONS | {"use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1}),
}
# With few distinct token ids, prefixes are often shared. Id 402 is in the LM head's partial panel.
PREFIXES = st.lists(st.lists(st.sampled_from([1, 2, 402]), min_size=1, max_size=40), min_size=1, max_size=10)


def create_random_model(family, checkpoint_dtype=torch.float32, **options):
    shape = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 64}
    config = AutoConfig.for_model(family, vocab_size=403, bos_token_id=0, eos_token_id=0, **shape, **options)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # This includes the biases and norms, which are initialized to 0 and 1.
        weight.copy_((weight + 0.1 * torch.randn_like(weight)).to(checkpoint_dtype))
    return model


def create_runner(model, cache_bytes=None, backend="auto"):
    return ModelRunner(lambda: copy.deepcopy(model), cache_bytes, backend)


def compute_expected_logits(model, prefixes):
    return torch.stack([model(torch.tensor([prefix])).logits[0, -1] for prefix in prefixes])


def test_compiled_backend_is_available():
    assert IS_PLATFORM_SUPPORTED, (
        f"it needs Linux, AVX2 and torch's GNU OpenMP: {torch.backends.cpu.get_cpu_capability()=}"
    )
    assert create_runner(create_random_model("gpt2"), backend="compiled").backend_name == "compiled"


@pytest.mark.parametrize("checkpoint_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_under_cache_eviction(variant, checkpoint_dtype):
    family, options = VARIANTS[variant]
    model = create_random_model(family, checkpoint_dtype, **options)
    runner = create_runner(model, cache_bytes=70_000)
    assert runner.backend_name == "compiled"
    assert runner._backend.model._weights.up.panels.itemsize == checkpoint_dtype.itemsize
    assert torch.allclose(runner.output_embeddings, model.lm_head.weight, rtol=0, atol=1e-7)

    @settings(max_examples=12)
    @given(PREFIXES)
    def check_logits(prefixes):
        for step in (prefixes, [[*prefix, 2] for prefix in prefixes]):
            assert (runner.compute_next_logits(step) - compute_expected_logits(model, step)).abs().max() < 1e-4

    check_logits()
    token_ids = list(range(40))
    assert (runner.compute_last_logits(token_ids, 40) - model(torch.tensor([token_ids])).logits[0]).abs().max() < 1e-4


def test_logits_are_bitwise_invariant_to_batch_and_thread_count():
    runner, thread_count = create_runner(create_random_model("llama", **GQA_OPTIONS)), torch.get_num_threads()
    prefixes = [list(range(start, 3 * start)) for start in range(1, 20)]
    unbatched_logits = torch.cat([runner.compute_next_logits([prefix]) for prefix in prefixes])
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            runner.clear_cache()
            assert torch.equal(runner.compute_next_logits(prefixes), unbatched_logits)
            assert torch.equal(runner.compute_next_logits(prefixes[-1:]), unbatched_logits[-1:])
    finally:
        torch.set_num_threads(thread_count)


def test_failed_parity_check_reloads_the_model_or_rejects_an_explicit_backend():
    model, prefixes = create_random_model("gpt2", scale_attn_by_inverse_layer_idx=True), [[1, 2, 3, 4]]
    runner = create_runner(model)
    assert runner.backend_name == "paged"
    with pytest.raises(InputError, match="its logits differ"):
        create_runner(model, backend="compiled")
    assert (runner.compute_next_logits(prefixes) - compute_expected_logits(model, prefixes)).abs().max() < 1e-4


@pytest.mark.parametrize("token_id", [-1, 403])
def test_out_of_range_token_id_is_rejected_without_corrupting_the_cache(token_id):
    model = create_random_model("gpt2")
    runner = create_runner(model)
    with pytest.raises(IndexError):
        runner.compute_next_logits([[1, 2, token_id]])
    assert (runner.compute_next_logits([[1, 2, 3]]) - compute_expected_logits(model, [[1, 2, 3]])).abs().max() < 1e-4


@pytest.mark.slow
def test_kernels_with_avx2():
    avx2_environment = {"ATEN_CPU_CAPABILITY": "avx2", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not avx2"]
    subprocess.run(command, env=os.environ | avx2_environment, check=True)
