"""Schemes from a user's own file, module or class."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import smoothmark
from smoothmark import ExternalWatermark, InputError, WatermarkParams
from smoothmark_server.keys.storage import get_key_path
from smoothmark_server.watermarks.external.loading import get_source_digest, load_schemes
from smoothmark_server.watermarks.external.messages import compute_bit_accuracy, normalize_message
from smoothmark_server.watermarks.external.validation import infer_resolution
from support import HUMAN_TEXT, KEY, PROMPTS, ROOT, load_vocabulary

EXAMPLES = ROOT / "examples"
MY_SCHEME = f"{EXAMPLES}/my_scheme.py:MyScheme"
CLIENT = httpx.Client()
HUMAN_PASSAGE = HUMAN_TEXT[300:600]


class Uniform(ExternalWatermark):
    def create_logits_processor(self, rng):
        return lambda input_ids, scores: scores

    def compute_p_value(self, token_ids):
        return np.random.default_rng(token_ids).random()


class Stateful(Uniform):
    def create_logits_processor(self, rng):
        lengths = []

        def add_noise(input_ids, scores):
            lengths.append(input_ids.shape[1])
            assert lengths == list(range(lengths[0], lengths[0] + len(lengths)))
            scores += torch.from_numpy(rng.normal(size=scores.shape)) * len(lengths)
            return scores

        return add_noise


class StatefulLast(Stateful):
    marks_last = True


class Coarse(Uniform):
    """A permutation test with 200 permutations, which does not declare its resolution."""

    def compute_p_value(self, token_ids):
        is_watermarked = self.params.vocabulary.decode(token_ids).startswith("WATERMARKED")
        return (1 if is_watermarked else np.ceil(super().compute_p_value(token_ids) * 201)) / 201


def request_completion(server, prompt, **fields):
    body = {"model": server.model, "prompt": prompt, "max_tokens": 120, "ignore_eos": True, "seed": 1} | fields
    response = CLIENT.post(f"{server.url}/completions", json=body, timeout=120)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize(
    ("reference", "settings"),
    [
        (MY_SCHEME, {}),
        (f"{EXAMPLES}/multi_bit.py:MultiBit", {"watermark_config": {"message": "1101"}}),
        (f"{EXAMPLES}/multi_bit.py:MultiBit", {"watermark_config": {"message": "1101"}, "key_count": 2}),
        (f"{EXAMPLES}/exp_edit.py:ExpEdit", {"watermark_config": {"sequence_length": 128, "max_tokens": 128}}),
        pytest.param(f"{EXAMPLES}/semantic.py:Semantic", {}, marks=pytest.mark.slow),
    ],
)
def test_example_is_served_and_detected_with_the_recorded_key(tiny, reference, settings):
    with smoothmark.serve(model=tiny, watermark=reference, delta=5, **settings) as server:
        text = request_completion(server, PROMPTS[0])["text"]
    marked, human = smoothmark.detect([text, HUMAN_PASSAGE], watermark=reference, false_positive_rate=0.01)
    assert (marked.finding, marked.z, marked.spans, human.watermarked) == ("watermarked", None, (), False)
    assert marked.message == settings.get("watermark_config", {}).get("message")


@pytest.mark.parametrize("scheme", [Stateful, StatefulLast])
def test_batching_caching_and_preemption_do_not_change_a_stateful_scheme(tiny, scheme, monkeypatch):
    monkeypatch.setattr("smoothmark_server.engine.scheduler.TIME_SLICE_TOKENS", 4)
    requests = [(prompt, {"max_tokens": 40, "seed": seed}) for seed, prompt in enumerate(PROMPTS)]
    with smoothmark.serve(model=tiny, watermark=scheme, key=KEY) as server:
        expected = [request_completion(server, prompt, **fields)["text"] for prompt, fields in requests]
        first_tokens = [
            request_completion(server, PROMPTS[0], max_tokens=1, temperature=0, seed=seed)["text"] for seed in range(12)
        ]
        assert len(set(first_tokens)) > 1  # Each greedy token depends on its own reply's `rng`.
        with_echo = request_completion(server, PROMPTS[0], **requests[0][1], echo=True, logprobs=2)
        assert with_echo["text"] == PROMPTS[0] + expected[0]
    with (
        smoothmark.serve(model=tiny, watermark=scheme, key=KEY, max_running=2) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        choices = pool.map(lambda request: request_completion(server, request[0], **request[1]), requests * 2)
        assert [choice["text"] for choice in choices] == expected * 2


@pytest.mark.parametrize("text", [HUMAN_PASSAGE, f"“{HUMAN_PASSAGE}”\u200b", HUMAN_TEXT[:9000]])
def test_p_value_is_reported_unchanged(tiny, text):
    expected = Uniform(WatermarkParams(400, KEY)).compute_p_value(load_vocabulary(tiny).encode(text, as_prompt=False))
    assert smoothmark.detect(text, model=tiny, watermark=Uniform, key=KEY).p_value == expected


@pytest.mark.parametrize("suffix", ["", " “quoted”\u200b"])
def test_smallest_p_value_of_a_permutation_test_is_not_reported_as_no_evidence(tiny, suffix):
    text, settings = f"WATERMARKED {HUMAN_PASSAGE}{suffix}", {"model": tiny, "watermark": Coarse, "key": KEY}
    verdict = smoothmark.detect(text, **settings)
    assert (verdict.finding, verdict.watermarked, verdict.p_value) == ("inconclusive", None, 1 / 201)
    assert "at least 0.005" in verdict.sentence
    assert smoothmark.detect(text, **settings, false_positive_rate=verdict.min_false_positive_rate).watermarked


@pytest.mark.parametrize("denominator", [20, 101, 501, 5001])
def test_resolution_is_inferred_only_for_a_lattice(denominator):
    uniforms = np.random.default_rng(denominator).random(20)
    assert (
        infer_resolution((np.ceil(uniforms * denominator) / denominator).astype("f4").astype(float)) == 1 / denominator
    )
    assert infer_resolution(uniforms) == 0


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"compute_p_value": lambda self, ids: Uniform.compute_p_value(self, ids) ** 9}, "random token ids"),
        ({"compute_p_value": lambda self, ids: 1e-9 if self.params.vocabulary.decode(ids).isascii() else 1}, "human"),
        ({"compute_p_value": lambda self, ids: 4.2}, r"in \[0, 1\], but returned 4.2"),
        ({"__init__": lambda self: None}, r"Invalid\(params\) raised TypeError"),
        ({"compute_p_value": lambda self, ids: np.nan}, "but returned nan"),
        ({"compute_p_value": lambda self, ids: 1 / 0}, r"ZeroDivisionError at .*test_external.py, line \d+"),
        ({"compute_p_value": ExternalWatermark.compute_p_value}, "must implement compute_p_value"),
        ({"create_logits_processor": lambda self, rng: lambda ids, scores: None}, r"shape \[1, 400\], not NoneType"),
        ({"create_logits_processor": lambda self, rng: lambda ids, scores: scores * np.nan}, "returned NaN"),
    ],
)
def test_invalid_scheme_is_refused(tiny, methods, message):
    with pytest.raises(InputError, match=message):
        smoothmark.detect(HUMAN_PASSAGE, model=tiny, watermark=type("Invalid", (Uniform,), methods), key=KEY)


@pytest.mark.parametrize(
    ("content", "reference", "message"),
    [
        ("", "missing.py:Scheme", "cannot read missing.py"),
        ("def broken(:", "scheme.py:Scheme", "SyntaxError"),
        ("import not_installed", "scheme.py:Scheme", "scheme.py, line 1: No module named 'not_installed'"),
        ("class Scheme: pass", "scheme.py:Scheme", "subclass of smoothmark.ExternalWatermark"),
        ((EXAMPLES / "my_scheme.py").read_text(), "scheme.py:Other", "no class Other; its schemes are: MyScheme"),
        ("", "not_installed:Scheme", "No module named 'not_installed'"),
    ],
    ids=range(6),
)
def test_invalid_reference_names_the_cause(tmp_path, monkeypatch, content, reference, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("scheme.py").write_text(content)
    with pytest.raises(InputError, match=message):
        smoothmark.detect(HUMAN_PASSAGE, watermark=reference, key=KEY)


def test_options_may_have_any_name_and_init_may_omit_super(tiny):
    class Layered(Uniform):
        class Options(smoothmark.WatermarkOptions):
            keys: tuple[int, ...] = ()

        def __init__(self, params):
            self.layer_count = len(params.options.keys)

    verdict = smoothmark.detect(HUMAN_PASSAGE, model=tiny, watermark=Layered, key=KEY, watermark_config={"keys": [1]})
    assert verdict.finding == "no evidence"


def test_key_record_never_loads_code(tiny, tmp_path):
    (tmp_path / "scheme.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    with smoothmark.serve(model=tiny, watermark=Uniform):
        content = get_key_path().read_text()
    get_key_path().write_text(content.replace('"Uniform"', json.dumps(f"{tmp_path}/scheme.py:Scheme")))
    assert len(smoothmark.list_keys()) == 1
    with pytest.raises(InputError, match="cannot test"):
        smoothmark.detect(HUMAN_PASSAGE)
    assert not (tmp_path / "executed").exists()


def test_digest_of_a_notebook_class_follows_its_code_and_globals():
    def compute_digest(expression, delta):
        namespace = {"__name__": "notebook", "Uniform": Uniform, "DELTA": delta}
        exec(f"class Scheme(Uniform):\n def get_bias(self): return [{expression} for _ in range(2)]", namespace)
        return get_source_digest(load_schemes([namespace["Scheme"]])[namespace["Scheme"]])

    assert compute_digest("DELTA", 1) == compute_digest("DELTA", 1)
    assert len({compute_digest("DELTA", 1), compute_digest("DELTA", 2), compute_digest("DELTA + 1", 1)}) == 3


@pytest.mark.parametrize(
    ("expected", "decoded", "accuracy"),
    [([1, 0, 1, 1], "1001", 0.75), (b"A", "C", 0.875), ("0011", 3, 1), (np.array([True, False]), None, 0.5)],
)
def test_bit_accuracy(expected, decoded, accuracy):
    assert compute_bit_accuracy(normalize_message(expected), normalize_message(decoded)) == accuracy
