"""Comparison with vLLM's, SGLang's and MarkLLM's code, under settings that the stored texts do not cover."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from support import HUMAN_TEXT, REFERENCE, ServerHandle, load_runner, load_vocabulary
from third_party_code import create_markllm_watermark, import_third_party
from watermark_support import build_watermark

pytestmark = pytest.mark.slow
LOGITS = torch.randn(1, 50257, generator=torch.Generator().manual_seed(0)) * 3


def generate_token_ids(watermark):
    """Return a completion from the server, retokenized as a third-party detector would."""
    engine = Engine(load_runner(REFERENCE), load_vocabulary(REFERENCE), watermark, ServerSettings(model=REFERENCE))
    with serve_engine(engine) as url:
        response = ServerHandle(url, engine).post(prompt="Yesterday", max_tokens=80, ignore_eos=True, seed=1).json()
    return load_vocabulary(REFERENCE).encode(response["choices"][0]["text"])


@pytest.mark.parametrize(
    "config",
    [
        {"key": 2**64 - 59},
        {"key": 77, "context_width": 1},
        {"key": 2**40 + 7, "context_width": 6, "algorithm": "dual_key_gumbel", "alpha": 0.3},
    ],
)
def test_vllm_detector_and_sampler_agree(config):
    watermark = build_watermark("vllm", config | {"skip_first_tokens": False}, REFERENCE)
    gumbel = import_third_party("vllm.v1.watermarking.gumbel")
    settings, ids = (
        import_third_party("vllm.config.watermarking").WatermarkConfig(**config),
        generate_token_ids(watermark),
    )
    assert settings.__dict__ == watermark.options.model_dump(include=set(settings.__dict__))
    arguments = {name: value for name, value in config.items() if name != "algorithm"}
    detector = gumbel.DualKeyGumbelWatermarkDetector if "alpha" in config else gumbel.GumbelWatermarkDetector
    reference, (detection,) = (
        detector(**arguments).detect(ids * 2),
        TokenDetector(watermark).detect_sequences([ids * 2]),
    )
    assert reference.p_value < 1e-9
    assert (detection.original_score, detection.original["p_value"]) == pytest.approx(
        (reference.score, reference.p_value), abs=0, rel=1e-7
    )
    watermarker = import_third_party("vllm.v1.watermarking.factory").create_watermarker(settings)
    watermarker = getattr(watermarker, "draft_watermarker", watermarker)  # key A, which has the higher probability
    for generated in range(8):
        context = torch.tensor([([-1] * 6 + list(range(generated)))[-settings.context_width :]])
        transformed = watermark.steer([9, *range(generated)], generated, LOGITS[0].softmax(-1))
        assert transformed.argmax() == watermarker.sample(LOGITS, context).token_ids[0]


@pytest.mark.parametrize(
    "config",
    [
        {"key": "0xFFFFFFFF00000005"},
        {"key": "7b", "key_b": "8000000000000001", "mixing_probability": 0.3, "context_window": 2},
    ],
)
def test_sglang_detector_and_sampler_agree(config):
    package = "sglang.srt.sampling.watermarking"
    watermark, detector, core = (
        build_watermark("sglang", config, REFERENCE),
        import_third_party(f"{package}.detector"),
        import_third_party(f"{package}.core"),
    )
    ids = generate_token_ids(watermark)
    for text in (ids * 2, list(range(5000))):  # The second exceeds SGLang's limit on contexts.
        reference, (detection,) = (
            detector.detect(text, **config).combined,
            TokenDetector(watermark).detect_sequences([text]),
        )
        assert (detection.original_score, detection.original["z"]) == pytest.approx(
            (reference.score, reference.z_score)
        )
    assert detector.detect(ids, **config).combined.p_value < 1e-9
    keys = [torch.tensor([core.parse_watermark_key(config[name])]) for name in ("key", "key_b") if name in config]
    keys += [torch.tensor([int(0.3 * 2**32)])] * ("key_b" in config)
    for length in range(1, 12):
        context = torch.tensor([detector.hash_context(list(range(length))[-watermark.context_width :])])
        winner = core.select_watermark_tokens_torch(LOGITS.softmax(-1), context, *keys)
        assert watermark.steer(list(range(length)), 0, LOGITS[0].softmax(-1)).argmax() == winner[0]


@pytest.mark.parametrize(
    "config",
    [
        *(
            {"algorithm_name": "KGW", "prefix_length": 3, "f_scheme": rule, "window_scheme": window}
            for rule in ("time", "additive", "skip", "min")
            for window in ("left", "self")
        ),
        {"algorithm_name": "SWEET", "prefix_length": 2, "entropy_threshold": 5.63},
        {"algorithm_name": "EWD", "prefix_length": 3},
        {"algorithm_name": "Unigram"},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
def test_markllm_logits_and_scores_agree(tiny, tmp_path, config):
    name, path = config["algorithm_name"], tmp_path / "config.json"
    path.write_text(json.dumps(config | {"gamma": 0.3, "delta": 1.5, "hash_key": 2**35 + 11, "z_threshold": 4.0}))
    reference = create_markllm_watermark(
        name, path, AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    )
    watermark, text = build_watermark(name.lower(), path, tiny), HUMAN_TEXT[:150]
    ids = load_vocabulary(tiny).encode(text)
    # A random model's entropies are so similar that rounding errors affect EWD's weights.
    tolerance = 1e-3 if name == "EWD" else 1e-5
    assert TokenDetector(watermark).detect_sequences([ids])[0].original_score == pytest.approx(
        reference.detect_watermark(text)["score"], abs=tolerance
    )
    for length, logit_scale in ((2, 0.1), (9, 0.1), (20, 1)):
        logits = LOGITS[:, :400] * logit_scale
        expected = reference.logits_processor(torch.tensor([ids[:length]]), logits.clone())
        assert np.allclose(watermark.mark([ids[:length]], logits), expected)
