"""Watermarks that the probe must not deny or assign to the wrong family."""

import json
from contextlib import contextmanager
from copy import copy

import numpy as np
import pytest
import torch

from smoothmark_attacker import generate, probe
from smoothmark_attacker.probing.result import COMMON_FAMILIES, ProbeResult, WatermarkFamily
from smoothmark_attacker.reference import ReferenceModel
from smoothmark_attacker.settings import AttackSettings
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks import Watermark, WatermarkParams
from smoothmark_server.watermarks.ngram import TwoGram
from smoothmark_server.watermarks.unigram import Unigram
from support import KEY, PROMPTS, REFERENCE, TARGET, load_runner, load_vocabulary, start_server

VLLM_POLICY = {"unmarked_tokens": 4, "unmarked_greedy": True, "allow_opt_out": True, "logprobs_mode": "raw"}


class KeySequence(Watermark):
    """Exponential minimum sampling along a key sequence, from a random shift in each reply (Kuditipudi et al.)."""

    shift, length = 0, 256

    def select_for_request(self, random):
        shifted = copy(self)
        shifted.shift = int(random.integers(self.length))
        return shifted

    def steer(self, tokens, generated, probabilities):
        generator = np.random.default_rng([self.params.key, (self.shift + generated) % self.length])
        token = (probabilities / torch.from_numpy(generator.exponential(size=len(probabilities)))).argmax()
        return torch.zeros_like(probabilities).index_fill(0, token, 1)


class EntropyScaledList(TwoGram):
    reads_logits = True

    def mark(self, prefixes, logits):
        entropy = torch.special.entr(logits.softmax(-1)).sum(-1, keepdim=True)
        return logits + (super().mark(prefixes, logits) - logits) * entropy / 5


@contextmanager
def serve_watermark(model, watermark_class, **params):
    watermark = watermark_class(WatermarkParams(load_vocabulary(model).size, KEY, **params))
    with serve_engine(
        Engine(load_runner(model), load_vocabulary(model), watermark, ServerSettings(model=model))
    ) as url:
        yield url


@pytest.fixture(params=["tiny", pytest.param("gpt2", marks=pytest.mark.slow)])
def model_pair(request, tiny):
    return (tiny, tiny) if request.param == "tiny" else (TARGET, REFERENCE)


def test_vllm_watermark_is_found_from_later_positions():
    with start_server(TARGET, "vllm", **VLLM_POLICY) as server:
        report = probe(url=server.url, reference=REFERENCE)
    assert (report["watermark_found"], report["first_tokens_marked"], report["families_not_found"]) == (
        True,
        False,
        None,
    )
    assert report["family"] == WatermarkFamily.GUMBEL
    assert [report["opt_outs"][name] for name in ("field", "short_replies", "logprobs")] == [True] * 3


def test_context_dependence_of_the_model_is_not_a_watermark(model_pair):
    target, reference = model_pair
    with start_server(target, "none", **VLLM_POLICY) as server:
        report = probe(url=server.url, reference=reference)
    assert report["watermark_found"] is None
    assert WatermarkFamily.GUMBEL in report["families_not_found"]


def test_fixed_list_is_found_when_all_undertrained_tokens_are_red(model_pair):
    target, reference = model_pair
    undertrained_ids = ReferenceModel.from_settings(AttackSettings(reference=reference)).undertrained_tokens

    class RedUndertrainedUnigram(Unigram):
        def green_list(self, context):
            return super().green_list(context) & ~np.isin(np.arange(self.params.vocab_size), undertrained_ids)

    with serve_watermark(target, RedUndertrainedUnigram, gamma=0.25) as url:
        report = probe(url=url, reference=reference)
    assert (report["watermark_found"], report["family"], report["entropy_gate"]) == (
        True,
        WatermarkFamily.FIXED_LIST,
        None,
    )
    assert report["delta"] == pytest.approx(2, rel=0.15)


def test_key_sequence_gives_null_and_names_the_families_tested(model_pair):
    target, reference = model_pair
    with serve_watermark(target, KeySequence) as url:
        report = probe(url=url, reference=reference)
        summary = generate(PROMPTS[:1], url=url, reference=reference, max_tokens=2).summary
    for result in (report, summary):
        assert (result["watermark_found"], result["families_not_found"]) == (None, list(WatermarkFamily))
    (note,) = summary["notes"]
    assert note.startswith(f"None of the families tested was found ({', '.join(WatermarkFamily)}).")


def test_delta_that_grows_with_entropy_is_not_a_gate():
    with serve_watermark(TARGET, EntropyScaledList) as url:
        report = probe(url=url, reference=REFERENCE)
    assert (report["family"], report["entropy_gate"], report["delta_varies"]) == (
        WatermarkFamily.CONTEXT_LIST,
        None,
        True,
    )


def test_stored_negative_result_loads_as_null():
    result = ProbeResult.from_json(json.dumps({"green_list": False, "watermark_found": False}).encode())
    assert (result.watermark_found, result.green_list) == (None, False)
    assert result.families_not_found == list(COMMON_FAMILIES)
