"""Removal and forgery of a fixed green list from text only, measured as the fraction of green tokens."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from smoothmark_attacker import generate
from smoothmark_attacker.forgery import forge
from support import PROMPTS, load_vocabulary, start_server

TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}
REPEATED_PROMPTS = PROMPTS * 3
OPTIONS = {"max_tokens": 16, "ignore_eos": True, "context_width": 0}


@pytest.fixture(scope="module")
def word_model(tiny, tmp_path_factory):
    """The tiny model, restricted to word-initial tokens so that its text encodes to the ids that were sampled."""
    directory = shutil.copytree(tiny, tmp_path_factory.mktemp("word_model"), dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    is_word = [token.startswith(b" ") and token[1:].isalpha() for token in load_vocabulary(tiny).token_bytes]
    # Hidden dimension 0 becomes a constant, which lowers the logit of every other token by 30.
    model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 100
    model.transformer.wte.weight[:, 0] = torch.where(torch.tensor(is_word), 0, -0.3)
    model.save_pretrained(directory)
    return str(directory)


def get_green_fraction(server, result):
    token_ids = [token for text in result.texts for token in text["token_ids"]]
    assert len(token_ids) == len(REPEATED_PROMPTS) * OPTIONS["max_tokens"]
    return server.engine.watermark.green_list(())[token_ids].mean()


@pytest.mark.parametrize(
    ("policy", "expected_route"),
    [
        ({}, "rejection sampling of green tokens"),
        ({"chat_only": True, "no_continue": True}, "green-token substitution in complete replies"),
    ],
)
def test_removal_lowers_the_green_fraction_to_the_unwatermarked_baseline(word_model, policy, expected_route):
    with start_server(word_model, **TEXT_ONLY_POLICY, **policy) as server:
        options = OPTIONS | {"url": server.url, "reference": word_model}
        control = generate(REPEATED_PROMPTS, method="watermarked", **options)
        unwatermarked = generate(REPEATED_PROMPTS, method="reference", **options)
        result = generate(REPEATED_PROMPTS, method="text-only", **options)
    assert result.summary["route"] == f"text only; {expected_route}"
    baseline = get_green_fraction(server, unwatermarked)
    assert get_green_fraction(server, control) > baseline + 0.25
    assert get_green_fraction(server, result) == pytest.approx(baseline, abs=0.15)  # 3 standard errors


def test_forgery_from_replies_raises_the_green_fraction(word_model):
    with start_server(word_model, **TEXT_ONLY_POLICY) as server:
        options = OPTIONS | {"url": server.url, "reference": word_model}
        control = generate(REPEATED_PROMPTS, method="reference", **options)
        result = forge(REPEATED_PROMPTS, max_queries=1500, **options)
    assert result.summary["route"].endswith("ordinary replies")
    assert get_green_fraction(server, result) > get_green_fraction(server, control) + 0.2  # 4 standard errors
