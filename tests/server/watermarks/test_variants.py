"""CUDA's random numbers on a CPU, and detection where a configuration does not name the variant."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_server.detection import Document, TextDetector
from smoothmark_server.keys.registration import record_served_watermark
from smoothmark_server.serve import build_engine, serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.primitives.cuda_permutations import CudaPermutations
from smoothmark_server.watermarks.settings import WatermarkSettings
from support import KEY, ROOT, TARGET, ServerHandle, read_json_lines
from watermark_support import build_watermark

CUDA_TEXTS = read_json_lines(ROOT / "tests/data/cuda-texts.jsonl")
LAYERS = {"keys": list(range(1, 31)), "ngram_len": 3}


def test_cuda_permutations_match_those_of_a_gpu():
    for row in read_json_lines(ROOT / "tests/data/cuda-randperm.jsonl"):
        permutations = CudaPermutations(row["size"], row["multiprocessors"] * row["threads_each"])
        permutation = permutations.get_prefix(row["seed"], row["size"])
        assert hashlib.sha256(permutation.astype("<i8").tobytes()).hexdigest() == row["sha256"]


@given(st.integers(2, 3000), st.floats(0, 1), st.integers(0, 2**64 - 1), st.sampled_from([256, 4096]))
def test_cuda_membership_and_mask_match_the_permutation(size, fraction, seed, max_threads):
    permutations, count, tokens = CudaPermutations(size, max_threads), int(fraction * size), np.arange(size + 2)
    expected = np.isin(tokens, permutations.get_prefix(seed, count))
    assert (permutations.is_in_prefix(np.full(len(tokens), seed, np.uint64), tokens, count) == expected).all()
    assert (permutations.get_prefix_mask(seed, count) == expected[:size]).all()


def test_cuda_membership_is_exact_if_sort_keys_tie_at_the_boundary():
    permutations, tokens = CudaPermutations(4, 256), np.arange(4)
    for seed in range(300):  # Each pair of the 7-bit sort keys is equal under one seed in 128.
        expected = np.isin(tokens, permutations.get_prefix(seed, 2))
        assert (permutations.is_in_prefix(np.full(4, seed, np.uint64), tokens, 2) == expected).all()
        assert (permutations.get_prefix_mask(seed, 2) == expected).all()


@pytest.mark.parametrize("index", range(0, len(CUDA_TEXTS), 2))
def test_gpu_texts_are_flagged_by_default_with_transformers_z(index):
    rows = CUDA_TEXTS[index : index + 2]  # Consecutive rows share a configuration.
    detector = TextDetector(TARGET, rows[0]["scheme"], watermark_config=rows[0]["config"])
    assert all(verdict.watermarked for verdict in detector.detect([row["text"] for row in rows]))
    for row, verdict in zip(rows, detector.detect([Document(token_ids=row["token_ids"]) for row in rows]), strict=True):
        assert verdict.variant.endswith("generator_device cuda")
        assert verdict.original_score == pytest.approx(row.get("z", verdict.original_score))


@pytest.mark.parametrize(
    ("scheme", "config", "variant"),
    [
        ("transformers", {"bias": 3}, {"generator_device": "cuda"}),
        ("kgw", {"vocab_size": 50_000, "delta": 8}, {"generator_device": "cuda", "generator_threads": 40_960}),
        ("dipmark", {"prefix_length": 2}, {"seed_derivation": "string", "generator_device": "cuda"}),
        ("synthid", LAYERS, {"hash_function": "deepmind"}),
    ],
)
def test_served_variant_is_found_and_named(tiny, tmp_path, monkeypatch, scheme, config, variant):
    key, gamma = None if scheme == "synthid" else KEY, 0.5
    settings = ServerSettings(model=tiny, watermark=scheme, key=key, gamma=gamma, watermark_config=config | variant)
    with serve_engine(engine := build_engine(settings)) as url:
        server = ServerHandle(url, engine)
        options = {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        tokens = server.post(prompt=[7], max_tokens=100, seed=3, **options).json()["choices"][0]["logprobs"]["tokens"]
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", str(tmp_path / "other.json"))
    document = Document(token_ids=[int(token.removeprefix("token_id:")) for token in tokens])
    (verdict,) = TextDetector(tiny, scheme, key, gamma, watermark_config=config).detect(document)
    assert verdict.watermarked
    assert verdict.variant == ", ".join(f"{name} {value}" for name, value in variant.items())


@pytest.mark.parametrize(
    ("scheme", "config", "count"),
    [
        ("2gram", {}, 0),
        ("vllm", {}, 0),
        ("transformers", {"generator_device": "cpu"}, 1),
        ("transformers", {"bias": 2}, 2),
        ("transformers", {"vocab_size": 151_936}, 4),
        ("kgw", {"generator_device": "cuda", "generator_threads": 40_960}, 1),
        ("synthid", {"ngram_len": 3}, 4),
        ("synthid", {"ngram_len": 3, "sampling_table_seed": 0}, 3),
        ("synthid", {"ngram_len": 3, "top_k": 40, "device": "cpu"}, 2),
        ("sglang", {"ngram_len": 3}, 0),
    ],
)
def test_configuration_excludes_variants(scheme, config, count):
    assert len(build_watermark(scheme, config, key=KEY).list_variants()) == count


def test_variants_share_the_false_positive_rate_unless_a_server_recorded_the_watermark(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", str(tmp_path / "key.json"))
    key = record_served_watermark(WatermarkSettings(watermark="kgw"), tiny).key
    watermark, ids = build_watermark("kgw", None, tiny, key=key), [0]
    for step in range(60):
        ids.append(int(np.flatnonzero(watermark.green_list((ids[-1],)))[step]))

    def get_p_value(**settings):
        return TextDetector(tiny, **settings).detect(Document(token_ids=ids))[0].p_value

    recorded_p_value = get_p_value()
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", str(tmp_path / "other.json"))
    assert get_p_value(watermark="kgw", key=key, watermark_config={"generator_device": "cpu"}) == recorded_p_value
    assert get_p_value(watermark="kgw", key=key) == pytest.approx(2 * recorded_p_value, abs=0)
