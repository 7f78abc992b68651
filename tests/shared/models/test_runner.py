import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_shared.errors import InputError
from smoothmark_shared.models import selection
from smoothmark_shared.models.cpu_kernels.architectures import IS_PLATFORM_SUPPORTED
from smoothmark_shared.models.fast_layers import optimize_layers
from smoothmark_shared.models.runner import ModelRunner
from support import (
    FAMILIES,
    HUMAN_TEXT,
    SMOL,
    TARGET,
    compute_reference_logits,
    create_tiny_checkpoint,
    load_runner,
    load_vocabulary,
)

# With few distinct token ids, prefixes are often shared.
BATCHES = st.lists(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=24), min_size=1, max_size=6), max_size=4)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
DEFAULT_BACKENDS = {"cpu": "paged", "cuda": "static"}


def assert_matches_transformers(name, prefixes, logits, tolerance=1e-3):
    expected = torch.stack([compute_reference_logits(name, prefix)[-1] for prefix in prefixes])
    assert (logits.cpu().log_softmax(-1) - expected.log_softmax(-1)).abs().max() < tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_for_any_batch_under_cache_eviction(family, device, tmp_path):
    name = create_tiny_checkpoint(family, tmp_path)
    model = ModelRunner.from_pretrained(name, device, "float32", cache_bytes=20_000)
    assert model.backend_name == ("transformers" if family in ("gemma2", "bloom") else DEFAULT_BACKENDS[device])

    @given(BATCHES)
    def check_logits(batches):
        for prefixes in batches:
            for step in (prefixes, [[*prefix, 2] for prefix in prefixes]):
                assert_matches_transformers(name, step, model.compute_next_logits(step))

    check_logits()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.02)])
def test_half_precision_uses_the_default_backend_and_rounds_logits(dtype, tolerance, family, device, tmp_path):
    name = create_tiny_checkpoint(family, tmp_path)
    model = ModelRunner.from_pretrained(name, device, dtype)
    assert model.backend_name == DEFAULT_BACKENDS[device]
    for prefixes in ([[1, 2, 3], [4, 5]], [[1, 2, 3, 9], [4, 5, 9]]):
        logits = model.compute_next_logits(prefixes)
        assert_matches_transformers(name, prefixes, logits, tolerance)
        assert torch.equal(logits, logits.to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("name", [TARGET, SMOL])
def test_pretrained_models_match_transformers_and_compute_a_prefix_once(name):
    model, ids = load_runner(name), load_vocabulary(name).encode(HUMAN_TEXT[:600])
    assert model.backend_name == ("compiled" if IS_PLATFORM_SUPPORTED else "paged")
    model.clear_cache()
    initial_count, prefixes = model.tokens_computed, [ids[:80], ids[:81], [*ids[:40], 7], ids[:80]]
    assert_matches_transformers(name, prefixes, model.compute_next_logits(prefixes))
    assert model.tokens_computed - initial_count == 82
    assert (
        model.compute_last_logits(ids, 5).log_softmax(-1) - compute_reference_logits(name, ids)[-5:].log_softmax(-1)
    ).abs().max() < 1e-3


@pytest.mark.slow
def test_model_with_large_logits_passes_the_parity_check():
    name = "EleutherAI/pythia-70m"
    model, ids = load_runner(name), load_vocabulary(name).encode(HUMAN_TEXT[:200])
    assert model.backend_name == "paged"
    assert_matches_transformers(name, [ids], model.compute_next_logits([ids]), tolerance=0.05)


@pytest.mark.parametrize("checkpoint_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("max_weight", [1.0, 1e6])
def test_optimized_layer_loses_no_precision(checkpoint_dtype, max_weight):
    torch.manual_seed(0)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(64, 32)).to(checkpoint_dtype).float(), torch.randn(1, 5, 64)
    with torch.inference_mode():
        model[0].weight[-1, -1] = max_weight
        expected = model(inputs)
        optimize_layers(model)
        assert torch.allclose(model(inputs), expected, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("fault", ["wrong values", "missing attribute"])
def test_optimized_layers_that_fail_the_parity_check_are_not_used(fault, tiny, monkeypatch):
    def break_layer(model):
        if fault == "wrong values":
            model.transformer.ln_f.weight.mul_(1.01)
        else:
            del model.transformer.ln_f.weight

    monkeypatch.setattr(selection, "can_optimize_layers", lambda model: True)
    monkeypatch.setattr(selection, "optimize_layers", break_layer)
    model = ModelRunner.from_pretrained(tiny, "cpu")
    assert model.backend_name == "paged"
    assert_matches_transformers(tiny, [[1, 2, 3]], model.compute_next_logits([[1, 2, 3]]))


@pytest.mark.parametrize(("dtype", "relative_error"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_half_precision_parity_check_tolerates_only_rounding(dtype, relative_error):
    expected = torch.linspace(-10, 10, 50).to(dtype)
    parity_check = selection.ParityCheck(tuple(selection.PARITY_TOKEN_IDS), expected, dtype)

    def check_parity(error):
        return parity_check.is_passed_by(
            SimpleNamespace(compute_logits=lambda *_: expected.float()[None] * (1 + error))
        )

    assert check_parity(torch.finfo(dtype).eps)
    assert not check_parity(relative_error)


def test_invalid_model_device_or_length_raises_input_error(tiny, tmp_path):
    with pytest.raises(InputError, match="cannot load model"):
        ModelRunner.from_pretrained(str(tmp_path))
    with pytest.raises(InputError, match="cannot use device"):
        ModelRunner.from_pretrained(tiny, "abacus")
    with pytest.raises(InputError, match="1 to 256 tokens"):
        load_runner(tiny).compute_next_logits([[1] * 257])


@pytest.mark.parametrize("backend", ["paged", "transformers"])
def test_explicit_backend_is_used(backend, tiny):
    runner = ModelRunner.from_pretrained(tiny, "cpu", backend=backend)
    assert runner.backend_name == backend
    for prefixes, token_count in ([[1, 2, 3]], 3), ([[1, 2, 3, 4]], 4):
        assert_matches_transformers(tiny, prefixes, runner.compute_next_logits(prefixes))
        assert runner.tokens_computed == token_count


@pytest.mark.parametrize(
    ("family", "dtype", "backend", "message"),
    [
        ("opt", "float32", "compiled", "backend 'compiled' cannot run .*: it needs"),
        ("gpt2", "bfloat16", "compiled", "float32 on the CPU, not torch.bfloat16"),
        ("bloom", "float32", "paged", "backend 'paged' cannot run .*paged attention"),
        ("gpt2", "float32", "vllm", "unknown backend 'vllm': choose from auto, compiled"),
    ],
)
def test_unavailable_backend_raises_input_error(family, dtype, backend, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ModelRunner.from_pretrained(create_tiny_checkpoint(family, tmp_path), "cpu", dtype, backend=backend)


IMPORT_SCRIPT = """
import sys, torch
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p

for options in ({"backend": "paged"}, {"backend": "transformers"}, {"dtype": "bfloat16"}):
    logits = ModelRunner.from_pretrained(sys.argv[1], **options).compute_next_logits([[1, 2]])
    apply_top_p(logits.cpu().softmax(-1), 0.9)
print([name for name in sys.modules if "cpu_kernels" in name or name == "numba"])
"""


def test_other_backends_do_not_import_the_cpu_kernels(tiny):
    process = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, tiny], capture_output=True, text=True)
    assert process.stdout == "[]\n", process.stderr
