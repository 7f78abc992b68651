import copy
import logging
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from smoothmark_shared.errors import InputError
from smoothmark_shared.models import memory
from smoothmark_shared.models.attention import Segment
from smoothmark_shared.models.prefix_cache import PrefixCache, TokenSequence
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.static import layout, torch_kernels

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=requires_gpu)
DEVICES = ["cpu", CUDA]
BASE_CONFIG = {
    "vocab_size": 400,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
GQA_OPTIONS = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
# The configuration, and the number of layers in each block that have a fused `forward`.
FAMILIES = {
    "gpt2": ({}, 0),
    "llama": (GQA_OPTIONS, 7),  # Two norms, q, k, v, the rotary embedding and the MLP.
    "mistral": (GQA_OPTIONS | {"sliding_window": 6}, 7),
    "qwen2": (GQA_OPTIONS, 7),
    "qwen3": (GQA_OPTIONS, 9),
    "gemma3_text": (GQA_OPTIONS | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, 12),
    "cohere": (GQA_OPTIONS, 4),  # Its rotary embedding is interleaved, and its norm is not an RMS norm.
    "mixtral": (GQA_OPTIONS | {"num_local_experts": 2}, 6),
}


def create_model(family, device="cpu"):
    options = BASE_CONFIG | FAMILIES[family][0] | {"initializer_range": 0.15, "max_position_embeddings": 4096}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # The initial norm weights and biases would hide a wrong replacement.
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.to(device)


def create_runner(model, backend="static", cache_bytes=4 << 20):
    return ModelRunner(lambda: copy.deepcopy(model), cache_bytes, backend)


def compute_expected_logits(model, token_ids):
    return model(torch.tensor([list(token_ids)], device=model.device)).logits[0]


def assert_logits_match(model, prefixes, logits):
    expected = torch.stack([compute_expected_logits(model, prefix)[-1] for prefix in prefixes])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_layers_reproduce_prefill_and_decode_logits(family, device):
    model, rng = create_model(family, device), np.random.default_rng(0)
    fused_model = copy.deepcopy(model)
    runner = ModelRunner(lambda: fused_model, 1 << 20, "static")
    block_layers = [layer for name, layer in fused_model.named_modules() if ".0." in name]
    assert sum("forward" in vars(layer) for layer in block_layers) == FAMILIES[family][1]
    assert bool(runner._backend.model.graphs) == (device == "cuda") or family == "mixtral"
    prefixes = [rng.integers(400, size=length).tolist() for length in (1, 7, 150)]
    for batch in prefixes, [[*prefix, 5] for prefix in prefixes], [[*prefixes[2][:100], 1, 2, 3]]:
        assert_logits_match(model, batch, runner.compute_next_logits(batch))


@pytest.mark.parametrize("device", DEVICES)
def test_batch_beyond_the_largest_bucket_is_split(device):
    model, token_ids = create_model("llama", device), np.random.default_rng(0).integers(400, size=2400).tolist()
    runner, expected = create_runner(model), compute_expected_logits(model, token_ids)
    torch.testing.assert_close(runner.compute_last_logits(token_ids, 300), expected[-300:], rtol=0, atol=1e-3)
    logits = runner.compute_next_logits([token_ids[:length] for length in range(1, 301)])
    torch.testing.assert_close(logits, expected[:300], rtol=0, atol=1e-3)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 2500), st.integers(1, 300)), min_size=1, max_size=5))
def test_passes_cover_each_row_once_within_the_limits(requests):
    segments, logits_indices, row_count = [], [], 0
    for cached_count, new_count, logits_count in requests:
        segments.append(Segment(np.arange(-cached_count, new_count) + row_count, new_count, row_count))
        row_count += new_count
        logits_indices += range(row_count - min(logits_count, new_count), row_count)
    written_slots, selected_ids = [], []
    for forward_pass in layout.split_batch(segments, logits_indices, 3000):
        shape = forward_pass.select_shape(16)
        assert shape in layout.list_shapes(16)
        inputs = layout.PassInputs(np.empty(forward_pass.count_elements(shape), np.int64), shape)
        forward_pass.write_inputs(inputs, shape, np.arange(row_count), padding_slot=-100)
        assert inputs.tiles[:, 1].sum() == shape.token_count
        assert (inputs.slot_table != -100).sum() <= 3000
        written_slots += inputs.new_slots[inputs.new_slots != -100].tolist()
        selected_ids += inputs.input_ids[inputs.logits_indices[: len(forward_pass.logits_indices)]].tolist()
    assert (written_slots, selected_ids) == (list(range(row_count)), logits_indices)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("backend", "cache_bytes"), [("static", 1 << 20), ("static", 6000), ("paged", 6000)])
def test_pending_ids_extend_their_prefixes_also_under_eviction(backend, cache_bytes, device):
    model, rng = create_model("llama", device), np.random.default_rng(0)
    runner = create_runner(model, backend, cache_bytes)
    sequences = [TokenSequence(token_ids) for token_ids in ([1, 2, 3], [1, 2, 3], [4], [1, 2])]
    runner.compute_next_logits(sequences)
    for _ in range(10):
        pending_ids, prompt = rng.integers(1, 3, len(sequences)).tolist(), rng.integers(1, 3, 6).tolist()
        initial_count = runner.tokens_computed
        logits = runner.compute_next_logits([*sequences, prompt], torch.tensor(pending_ids, device=device))
        for sequence, token_id in zip(sequences, pending_ids, strict=True):
            sequence.append(token_id)
        assert_logits_match(model, [*sequences, prompt], logits)
        assert cache_bytes < 1 << 20 or runner.tokens_computed - initial_count <= len(sequences) + len(prompt)


def test_extending_a_token_sequence_traverses_only_its_new_tokens(monkeypatch):
    cache, sequence, traversed_ids = PrefixCache(2000), TokenSequence(range(1000)), []
    expected_slots = cache.allocate_slots(sequence)[0].tolist()
    cache.release_slots()
    monkeypatch.setattr(cache, "find_cached_slots", lambda token_ids, node: traversed_ids.extend(token_ids))
    sequence.append(7)
    slots, cached_count = cache.allocate_slots(sequence)
    assert (slots[:-1].tolist(), cached_count, traversed_ids) == (expected_slots, 1000, [7])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("token_id", [-1, 400])
def test_invalid_token_id_is_rejected_on_the_host(token_id, device):
    model = create_model("gpt2", device)
    runner = create_runner(model)
    with pytest.raises(IndexError, match="0 to 399"):
        runner.compute_next_logits([[1, token_id]])
    assert_logits_match(model, [[1, 2]], runner.compute_next_logits([[1, 2]]))


@pytest.mark.parametrize("device", DEVICES)
def test_runners_load_and_run_concurrently(device):
    model = create_model("llama", device)
    shared_runner, token_ids = create_runner(model), list(range(1, 41))
    expected = compute_expected_logits(model, token_ids)

    def compute_all_logits(loads_runner):
        runner = create_runner(model) if loads_runner else shared_runner
        for _ in range(1 if device == "cpu" or loads_runner else 50):
            logits = torch.cat([runner.compute_next_logits([token_ids[:length]]) for length in range(1, 41)])
            torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(compute_all_logits, [False, False, True, True]))


def break_attention(monkeypatch, kernels):
    compute_attention = kernels.compute_attention
    monkeypatch.setattr(kernels, "compute_attention", lambda *arguments: compute_attention(*arguments) * 1.1)


def test_failed_parity_check_restores_the_model(monkeypatch):
    model = create_model("llama")
    expected = compute_expected_logits(model, [1, 2, 3])
    break_attention(monkeypatch, torch_kernels)
    with pytest.raises(InputError, match="backend 'static' cannot run llama: its logits differ"):
        ModelRunner(lambda: model, backend="static")
    assert not any("forward" in vars(layer) for layer in model.modules())
    torch.testing.assert_close(compute_expected_logits(model, [1, 2, 3]), expected)


@requires_gpu
def test_cuda_falls_back_with_a_warning_if_the_parity_check_fails(monkeypatch, caplog):
    model = create_model("llama", "cuda")
    break_attention(monkeypatch, import_module("smoothmark_shared.models.static.triton_kernels"))
    with caplog.at_level(logging.WARNING):
        runner = create_runner(model, "auto")
    assert runner.backend_name == "paged"
    assert "backend 'static' cannot run llama: its logits differ" in caplog.text
    assert_logits_match(model, [[1, 2, 3]], runner.compute_next_logits([[1, 2, 3]]))


@requires_gpu
def test_cuda_model_that_synchronizes_runs_without_graphs(caplog):
    model = create_model("llama", "cuda")
    model.model.norm.register_forward_hook(lambda layer, inputs, output: output if output.isfinite().all() else None)
    runner = create_runner(model)
    assert not runner._backend.model.graphs
    assert "runs without CUDA graphs" in caplog.text
    assert_logits_match(model, [[1, 2, 3]], runner.compute_next_logits([[1, 2, 3]]))


@requires_gpu
@pytest.mark.parametrize(("head_count", "kv_head_count", "head_dim"), [(32, 8, 128), (14, 2, 80), (4, 1, 256)])
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("new_counts", [(1, 1, 1), (1, 70, 300)])
def test_cuda_attention_kernel_matches_torch(new_counts, window, head_count, kv_head_count, head_dim, device="cuda"):
    triton_kernels, rng = import_module("smoothmark_shared.models.static.triton_kernels"), np.random.default_rng(0)
    first_rows, row_count = np.cumsum([0, *new_counts]), sum(new_counts)
    segments = list(map(Segment, [rng.permutation(4200)[:length] for length in (1, 4000, 333)], new_counts, first_rows))
    forward_pass = layout.ForwardPass(0, row_count, segments, [])
    shape = forward_pass.select_shape(64 * kv_head_count // head_count)
    buffer = np.empty(forward_pass.count_elements(shape), np.int64)
    forward_pass.write_inputs(layout.PassInputs(buffer, shape), shape, np.zeros(row_count), 0)
    inputs = layout.PassInputs(torch.from_numpy(buffer).to(device), shape)
    torch.manual_seed(0)
    query = torch.randn(shape.token_count, head_count, head_dim, device=device, dtype=torch.float16)
    keys, values = torch.randn(2, 4200, kv_head_count, head_dim, device=device, dtype=torch.float16)
    metadata = inputs.tiles, inputs.slot_table, shape.tile_tokens, 3 * head_dim**-0.5, window
    expected = torch_kernels.compute_attention(query.float(), keys.float(), values.float(), *metadata)
    actual = triton_kernels.compute_attention(query, keys, values, *metadata)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=5e-3)


def test_gpu_cache_is_sized_from_free_memory():
    free_bytes = memory.GPU_WORKSPACE_BYTES + (8 << 30)
    assert memory.compute_cache_capacity(128 << 10, 8192, None, free_bytes) == 32_768
    assert memory.compute_cache_capacity(128 << 10, 256, None, free_bytes) == 64 * 256
    assert memory.compute_cache_capacity(128 << 10, 8192, 8 << 30, free_bytes) == 65_536
    with pytest.raises(InputError, match=r"8,960 MiB free .* 73,728 tokens needs 9,216 MiB"):
        memory.compute_cache_capacity(128 << 10, 8192, 9 << 30, free_bytes)
    with pytest.raises(InputError, match=r"100 MiB free .* 1,024 tokens"):
        memory.compute_cache_capacity(128 << 10, 8192, None, 100 << 20)


@requires_gpu
def test_cuda_model_beyond_the_memory_limit_is_rejected_at_load(tiny):
    memory.get_free_gpu_bytes(torch.device("cuda"))
    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (64 << 20)) / total_bytes)
    try:
        with pytest.raises(InputError, match="do not fit on device 'cuda'"):
            ModelRunner.from_pretrained(tiny, "cuda", cache_bytes=1 << 30)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
