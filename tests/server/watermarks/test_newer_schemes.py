"""DeepMind's SynthID, SGLang's SynthID and TextSeal, and the newer configurations of vLLM and MarkLLM."""

import hashlib
import json

import numpy as np
import pytest
import torch

from smoothmark_server.detection import Document, TextDetector
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError, validate_model
from support import KEY, ROOT, TARGET, compute_reference_logits, read_json_lines
from watermark_support import build_watermark, replay_distributions

ROWS = read_json_lines(ROOT / "tests/data/more-foreign-texts.jsonl")
PROBABILITIES = torch.tensor([0.4, 0.3, 0.2, 0.1])


def get_scheme(row):
    return "synthid" if row["source"] == "synthid-text" else row["source"]


@pytest.mark.parametrize("index", range(0, len(ROWS), 3))
def test_reference_scores_are_reproduced_and_texts_flagged(index):
    rows = ROWS[index : index + 3]  # Consecutive rows share a configuration.
    detector = TextDetector(TARGET, get_scheme(rows[0]), watermark_config=rows[0]["config"])
    for row, verdict in zip(rows, detector.detect([Document(token_ids=row["token_ids"]) for row in rows]), strict=True):
        assert verdict.original_score == pytest.approx(row["score"], abs=1e-5)
        for name in row["their_detector"].keys() & verdict.original.keys():
            assert verdict.original[name] == pytest.approx(row["their_detector"][name], rel=2e-4, abs=0)
        assert verdict.watermarked or row["their_detector"]["tokens_scored"] < 20  # Three texts decay into newlines.


@pytest.mark.parametrize("row", [ROWS[index] for index in (3, 6, 9, 12)], ids=get_scheme)
def test_reference_tokens_are_likelier_with_the_watermark(row):
    prompt, tokens = row["prompt_ids"], row["token_ids"][:40]
    logits = compute_reference_logits(row["model"], prompt + tokens[:-1])[-len(tokens) :]
    logits[:, -1] = -torch.inf  # The texts were generated without the EOS token.
    distributions = replay_distributions(build_watermark(get_scheme(row), row["config"]), prompt, tokens, logits)
    assert distributions[range(len(tokens)), tokens].median() > 0.29


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ("synthid", {"keys": list(range(20)), "ngram_len": 3, "top_k": 40}),
        ("textseal", {"watermark_type": "textseal", "secret_key": 5, "secret_key_b": 5}),
        ("textseal", {"watermark_type": "textseal", "secret_key": 5, "mixing_alpha": 0.3, "ngram": 3}),
    ],
)
def test_null_z_is_standard_normal_despite_correlated_keys(scheme, config):
    texts = list(np.random.default_rng(1).integers(50_000, size=(1000, 40)))
    z = [detection.z for detection in TokenDetector(build_watermark(scheme, config)).detect_sequences(texts)]
    assert (np.mean(z), np.std(z)) == pytest.approx((0, 1), abs=0.1)


def test_distortionary_mode_uses_num_leaves_and_watermarks_repeated_contexts():
    def steer(mode, tokens):
        config = {"keys": [3], "ngram_len": 2, "watermark_mode": mode, "num_leaves": 3}
        watermark = build_watermark("synthid", config)
        return watermark.steer(tokens, len(tokens), PROBABILITIES), watermark.score(np.array([[9]]), np.arange(4))

    distribution, g_values = steer("distortionary", [9, 9])
    mass = float(g_values @ PROBABILITIES.numpy())
    assert 0 < mass < 0.99
    factors = np.where(g_values, (1 - (1 - mass) ** 3) / mass, (1 - mass) ** 2)
    assert distribution.tolist() == pytest.approx(PROBABILITIES.numpy() * factors)
    assert steer("non-distortionary", [9])[0].tolist() == pytest.approx(PROBABILITIES.numpy() * (1 + g_values - mass))
    assert torch.equal(steer("non-distortionary", [9, 9])[0], PROBABILITIES)


@pytest.mark.parametrize(
    ("mode", "support_sizes"), [("reuse", [2, 2, 2]), ("skip", [2, 400, 400]), ("per_key", [2, 1, 400])]
)
def test_textseal_repeated_windows(mode, support_sizes):
    watermark = build_watermark("textseal", {"watermark_type": "textseal", "repeated_windows": mode}, key=KEY)
    probabilities = torch.full((400,), 1 / 400)
    first_token, second_token = watermark.steer([500], 0, probabilities).nonzero()[:, 0].tolist()
    tokens = [500, first_token, 500, second_token, 500]
    distributions = [watermark.steer(tokens[: count + 1], count, probabilities) for count in (0, 2, 4)]
    assert [int(distribution.count_nonzero()) for distribution in distributions] == support_sizes
    assert distributions[1][second_token] > 0


@pytest.mark.parametrize("secret", [8841200193, "8841200193", "007", "a phrase", -5, 2**80])
def test_dipmark_hash_key_is_hashed_as_a_string(secret):
    watermark = build_watermark("dipmark", {"hash_key": secret, "key": 42, "prefix_length": 1, "vocab_size": 100})
    seed = int.from_bytes(hashlib.sha256((7).to_bytes(8, "little") + str(secret).encode()).digest()) % (2**32 - 1)
    expected = torch.randperm(100, generator=torch.Generator().manual_seed(seed))[49:]
    assert np.flatnonzero(watermark.score(np.full((100, 1), 7), np.arange(100))).tolist() == sorted(expected.tolist())


def test_vllm_key_file_is_equivalent_to_key(tmp_path):
    (path := tmp_path / "key").write_text(f" {2**64 - 1}\r\n")
    settings = WatermarkSettings(watermark="vllm", watermark_config={"key_file": str(path), "enforce": True})
    assert settings == WatermarkSettings(watermark="vllm", watermark_config={"key": 2**64 - 1, "enforce": True})


@pytest.mark.parametrize(
    ("scheme", "config", "cause"),
    [
        ("vllm", {"algorithm": "sbw"}, "sbw is not supported"),
        ("vllm", {"key": 1, "key_file": "key"}, "one of key and key_file"),
        ("vllm", {"key_file": "/missing"}, "cannot read key_file"),
        ("vllm", {"key_file": __file__}, "1 to 20 decimal digits"),
        ("sglang", {"keys": [1, 1]}, "distinct"),
        ("sglang", {"keys": [1], "context_window": 2}, "no field 'context_window'"),
        ("textseal", {"watermark_type": "textseal2"}, "textseal2 is not supported"),
        ("textseal", {"prf": "hires"}, "hires is not supported"),
    ],
)
def test_unsupported_configuration_is_rejected_by_name(scheme, config, cause):
    with pytest.raises(InputError, match=cause):
        validate_model(WatermarkSettings, {"watermark": scheme, "watermark_config": json.dumps(config)})
