"""Logits and loading errors for the layouts of published checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from model_families import QWEN3_TEMPLATE, create_family_checkpoint
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.backends import TransformersBackend
from smoothmark_shared.models.loading import plan_gpu_memory
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.vocabulary import Vocabulary
from support import load_runner, start_server

WINDOW = 100  # Longer than every parity check, as a published model's window is.
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
LAYOUTS = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": WINDOW},
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 2},
    "qwen2_moe": {"sliding_window": WINDOW, "use_sliding_window": True, "num_experts": 4}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen2": {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4},
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "mistral3": {"model_type": "mistral", "vision": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}},
    "qwen3_vl": {"rope_parameters": MROPE, "vision": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}},
}


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("family", LAYOUTS)
def test_logits_match_a_forward_pass_of_each_prefix_past_the_window(family, tiny, tmp_path):
    name = create_family_checkpoint(tiny, tmp_path, family, **LAYOUTS[family])
    loader = AutoModelForImageTextToText if "vision" in LAYOUTS[family] else AutoModelForCausalLM
    model, runner = loader.from_pretrained(name), ModelRunner.from_pretrained(name, "cpu", cache_bytes=1 << 20)
    if family in ("qwen2", "qwen3", "gemma3_text"):
        assert runner.backend_name == "paged"
    token_ids = torch.randint(1, 400, [WINDOW + 30], generator=torch.Generator().manual_seed(0)).tolist()
    lengths = [*range(WINDOW - 1, WINDOW + 3), len(token_ids)]
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([token_ids[:length]])).logits[0, -1] for length in lengths])
    stepwise = torch.cat([runner.compute_next_logits([token_ids[:length]]) for length in lengths])
    runner.compute_next_logits([token_ids[: WINDOW - 2]])
    last_logits = runner.compute_last_logits(token_ids, 32)[[0, 1, 2, 3, -1]]
    for logits in (stepwise, last_logits):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


def test_transformers_backend_computes_only_the_requested_logits(tiny):
    model, row_counts = AutoModelForCausalLM.from_pretrained(tiny), []
    model.lm_head.register_forward_hook(lambda _, inputs, output: row_counts.append(output.shape[1]))
    [(logits, _)] = TransformersBackend(model, 256).run_requests([(range(100), 3)])
    assert row_counts == [3]
    assert logits.untyped_storage().nbytes() == 3 * 400 * 4


@pytest.mark.parametrize("vocab_size", [390, 416])
def test_resized_runner_keeps_the_shared_logits(vocab_size, tiny):
    runner, shared_count = load_runner(tiny), min(vocab_size, 400)
    resized = runner.with_vocab_size(vocab_size)
    logits, expected = resized.compute_next_logits([[1, 2]]), runner.compute_next_logits([[1, 2]])
    torch.testing.assert_close(logits[:, :shared_count], expected[:, :shared_count])
    assert (logits[0, shared_count:] <= expected.min() + 1e-5).all()
    assert resized.compute_last_logits([1, vocab_size - 1], 2).shape == (2, vocab_size)
    assert resized.output_embeddings.shape == (vocab_size, 32)


def test_added_special_tokens_are_not_written_and_one_without_logits_is_refused(tiny, tmp_path):
    name = create_family_checkpoint(tiny, tmp_path, "llama", 401, ["<|start_header_id|>", "<image_soft_token>"])
    assert Vocabulary(name).special_ids == {0, 400}
    with start_server(name) as server:
        assert server.post(prompt="The", max_tokens=2, logit_bias={400: 100}).json()["choices"][0]["text"] == ""
        assert server.post(prompt="A <image_soft_token>").status_code == 400
        messages = [{"role": "user", "content": "<image_soft_token>"}]
        assert server.post("chat/completions", messages=messages).status_code == 400


@pytest.mark.parametrize("content", ["It is", "", "It is ", "\nIt", "<think>\nSo", "<think>\nSo\n</think>\n\nIt"])
def test_continued_message_is_rendered_as_transformers_renders_it(content, checkpoint):
    (checkpoint / "chat_template.jinja").write_text(QWEN3_TEMPLATE)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": content}]
    expected = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(messages, continue_final_message=True)
    assert Vocabulary(str(checkpoint)).encode_chat(messages, continue_final=True) == expected["input_ids"]


def test_missing_or_truncated_weights_are_refused(checkpoint):
    path = checkpoint / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if "h.1.mlp.c_fc.weight" not in name}
    save_file(weights, path)
    with pytest.raises(InputError, match=r"lacks 1 of its weights, such as transformer.h.1.mlp.c_fc.weight"):
        ModelRunner.from_pretrained(str(checkpoint))
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match="truncated"):
        ModelRunner.from_pretrained(str(checkpoint))


@pytest.mark.parametrize("model_type", ["gpt2", "gemma3_text", "qwen2", "llama"])
def test_directory_without_a_tokenizer_is_refused(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(InputError, match=r"cannot load model .*tokenizer"):
        Vocabulary(str(tmp_path))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "pip install gptqmodel"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "pip install gptqmodel"),
        ({"quantization_config": {"quant_method": "exl2"}}, "does not support its quantization 'exl2'"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "needs custom code"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
        ({"n_embd": 64}, "shapes of its weights"),
    ],
)
def test_unsupported_checkpoint_gets_one_line_and_no_prompt(values, message, checkpoint, capsys):
    update_config(checkpoint, **values)
    with pytest.raises(InputError, match=message) as raised:
        ModelRunner.from_pretrained(str(checkpoint))
    assert "\n" not in str(raised.value)
    assert not capsys.readouterr().out


def test_weights_are_sharded_only_if_they_exceed_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (1000, 1000))
    assert plan_gpu_memory("model", 800) is None
    assert plan_gpu_memory("model", 1500) == {0: 900, 1: 900}
    with pytest.raises(InputError, match="2 GPUs"):
        plan_gpu_memory("model", 1900)
