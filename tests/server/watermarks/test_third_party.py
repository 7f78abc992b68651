"""Third-party schemes, compared with texts that their projects generated and with transformers itself."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    SynthIDTextWatermarkingConfig,
    WatermarkDetector,
    WatermarkingConfig,
)

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.serve import build_engine, serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.base import PUBLISHED_KEY_WEAKNESS
from smoothmark_server.watermarks.primitives.keyed_functions import emulate_cuda_randint
from smoothmark_shared.errors import InputError
from support import (
    REFERENCE,
    ROOT,
    TARGET,
    ServerHandle,
    compute_reference_logits,
    create_tiny_checkpoint,
    load_vocabulary,
    read_json_lines,
    start_server,
)
from watermark_support import build_watermark, replay_distributions

THIRD_PARTY_TEXTS = read_json_lines(ROOT / "tests/data/foreign-texts.jsonl")
SCHEME_NAMES = {"synthid": "synthid", "KGW": "kgw", "SWEET": "sweet", "EWD": "ewd", "DIP": "dipmark"}
# Under transformers' selfhash of width 1 there is one fixed list, and this text has 35 green among 84 distinct tokens.
WEAK_ROW_INDEX = 5


@cache
def _build_cached_watermark(scheme, config):
    return build_watermark(scheme, config)


def get_row_watermark(row):
    return _build_cached_watermark(SCHEME_NAMES.get(row["scheme"], row["source"]), json.dumps(row["config"]))


@pytest.mark.parametrize("row", THIRD_PARTY_TEXTS, ids=lambda row: f"{row['source']}-{row['scheme']}")
def test_third_party_texts_are_flagged_and_reference_scores_reproduced(row):
    (detection,), reference = (
        TokenDetector(get_row_watermark(row)).detect_sequences([row["token_ids"]]),
        row["their_detector"],
    )
    assert detection.original_score == pytest.approx(reference.get("score", reference.get("z")), abs=1e-5)
    for name in reference.keys() & detection.original.keys() - {"score", "z"}:
        assert reference[name] is None or detection.original[name] == pytest.approx(reference[name], rel=1e-4, abs=0)
    assert detection.watermarked or (row is THIRD_PARTY_TEXTS[WEAK_ROW_INDEX] and detection.p_value < 0.02)
    if deduplicated := reference.get("with_ignore_repeated_ngrams"):
        watermark = build_watermark("transformers", row["config"] | {"ignore_repeated_ngrams": True})
        assert TokenDetector(watermark).detect_sequences([row["token_ids"]])[0].original_score == pytest.approx(
            deduplicated["z"]
        )


@pytest.mark.parametrize("row", [THIRD_PARTY_TEXTS[index] for index in (12, 16, 20, 36)], ids=lambda row: row["scheme"])
def test_third_party_tokens_have_nonzero_probability(row):
    """Gumbel-max is deterministic, and DiPmark gives probability 0 to about half of the mass."""
    prompt, tokens = row["prompt_ids"], row["token_ids"]
    logits = compute_reference_logits(TARGET, prompt + tokens[:-1])[-len(tokens) :]
    token_probabilities = replay_distributions(get_row_watermark(row), prompt, tokens, logits)[
        torch.arange(len(tokens)), tokens
    ]
    assert (token_probabilities > 0).float().mean() > 0.97


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("seeding", ["lefthash", "selfhash"])
@pytest.mark.parametrize("key", [7, 2**62 + 12345, -99])
def test_green_list_logits_and_scores_match_transformers(tiny, seeding, width, key):
    config = WatermarkingConfig(0.4, 1.5, key, seeding, width)
    watermark, rng = build_watermark("transformers", config.to_dict(), tiny), torch.Generator().manual_seed(0)
    reference = WatermarkDetector(AutoConfig.from_pretrained(tiny), "cpu", config)
    ids, logits = torch.randint(0, 30, (1, 60), generator=rng), torch.randn(1, 400, generator=rng)
    for length in (2, 3, 60):
        assert torch.equal(
            watermark.mark(ids[:, :length].tolist(), logits), reference.processor(ids[:, :length], logits)
        )
    for ids[0, 0] in (0, 1):  # transformers drops a leading BOS token, whose id is 0.
        (detection,) = TokenDetector(watermark).detect_sequences(ids.tolist())
        assert detection.original_score == pytest.approx(reference(ids, return_dict=True).z_score[0])


@pytest.mark.parametrize(
    "config",
    [
        {"ngram_len": 3},
        {"ngram_len": 2, "context_history_size": 2, "sampling_table_size": 1001, "sampling_table_seed": 9},
        {"ngram_len": 4, "skip_first_ngram_calls": True},
    ],
)
def test_synthid_distributions_and_scores_match_transformers(tiny, config):
    config = SynthIDTextWatermarkingConfig(keys=[11, -5, 2**40 + 1, 77], **config)
    watermark, reference = build_watermark("synthid", config.to_dict(), tiny), config.construct_processor(400, "cpu")
    rng, prompt = torch.Generator().manual_seed(0), [5, 6, 7]
    ids, logits = torch.randint(0, 4, (1, 40), generator=rng), torch.randn(40, 400, generator=rng)
    tokens = ids[0].tolist()
    expected = torch.cat([reference(torch.tensor([prompt + tokens[:step]]), logits[step, None]) for step in range(40)])
    assert torch.allclose(replay_distributions(watermark, prompt, tokens, logits), expected.softmax(-1), atol=1e-6)
    masked_g_values = reference.compute_g_values(ids)[reference.compute_context_repetition_mask(ids)]
    assert TokenDetector(watermark).detect_sequences([tokens])[0].original_score == pytest.approx(
        float(masked_g_values.double().mean())
    )


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ("transformers", WatermarkingConfig(hashing_key=7)),
        ("transformers", WatermarkingConfig(hashing_key=7, seeding_scheme="selfhash", context_width=2)),
        ("synthid", SynthIDTextWatermarkingConfig(keys=[11, 22, 33, 44], ngram_len=3)),
    ],
)
def test_greedy_output_matches_transformers(tiny, scheme, config):
    model, prompt = AutoModelForCausalLM.from_pretrained(tiny), [5, 6, 7]
    reference = model.generate(torch.tensor([prompt]), watermarking_config=config, max_new_tokens=30)[0, 3:].tolist()
    settings = ServerSettings(model=tiny, watermark=scheme, watermark_config=config.to_dict())
    with serve_engine(engine := build_engine(settings)) as url:
        for length in (1, len(reference)):
            options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
            response = ServerHandle(url, engine).post(prompt=prompt, max_tokens=length, **options).json()
            assert response["choices"][0]["logprobs"]["tokens"] == [f"token_id:{token}" for token in reference[:length]]


def test_detection_interoperates_with_transformers_in_both_directions():
    config = WatermarkingConfig(greenlist_ratio=0.5, bias=3.0, hashing_key=2**50 + 3)
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0, "no_repeat_ngram_size": 2, "min_new_tokens": 80, "max_new_tokens": 80}
    model = AutoModelForCausalLM.from_pretrained(REFERENCE)
    reference = model.generate(torch.tensor([[464]]), watermarking_config=config, **sampling)
    assert (
        TokenDetector(build_watermark("transformers", config.to_dict()))
        .detect_sequences(reference.tolist())[0]
        .watermarked
    )
    with start_server(REFERENCE, "transformers", config.hashing_key, delta=3.0) as server:
        response = server.post(prompt="The", max_tokens=80, ignore_eos=True, seed=0, frequency_penalty=1).json()
    ids = load_vocabulary(REFERENCE).encode(response["choices"][0]["text"])
    assert WatermarkDetector(model.config, "cpu", config)(torch.tensor([ids]), z_threshold=4)[0]


def test_cuda_sampling_table_is_emulated_with_philox():
    # Random123's test vector for a zero key and counter begins 0x6627e8d5. The other bits detected GPU-generated texts.
    assert "".join(map(str, emulate_cuda_randint(np.uint64(0), 32, 256))) == "11101011010100000101011101001101"
    config = THIRD_PARTY_TEXTS[8]["config"]
    on_gpu = build_watermark("synthid", config | {"generator_device": "cuda"})
    assert not TokenDetector(on_gpu).detect_sequences([THIRD_PARTY_TEXTS[8]["token_ids"]])[0].watermarked
    assert on_gpu.list_weaknesses() == [PUBLISHED_KEY_WEAKNESS]


def test_markllm_uses_tokenizer_size_and_extra_logits_are_red(tmp_path):
    watermark = build_watermark("kgw", {"hash_key": 5}, create_tiny_checkpoint("opt", tmp_path))
    biases = watermark.mark([[3]], torch.zeros(1, 408))[0]
    assert (biases[:400].count_nonzero(), biases[400:].count_nonzero()) == (200, 0)
    assert not watermark.score(np.array([[3]]), np.array([407]))[0]


def test_entropy_uses_sliding_window_beyond_context_length(tiny):
    watermark, ids = build_watermark("ewd", {"hash_key": 5}, tiny), np.random.default_rng(0).integers(400, size=600)
    max_probabilities = watermark.map_distributions(ids, lambda probabilities: probabilities.amax(-1))
    assert len(max_probabilities) == 599
    for start, position in ((0, 1), (0, 256), (128, 257), (384, 599)):
        expected = compute_reference_logits(tiny, ids[start:position].tolist())[-1].softmax(-1).max()
        assert max_probabilities[position - 1] == pytest.approx(float(expected), rel=1e-3)
    with pytest.raises(InputError, match="no token 400"):
        TokenDetector(watermark).detect_sequences([[1, 400]])


def test_sweet_skips_low_entropy_positions(tiny):
    logits = torch.zeros(2, 400)
    logits[0, 9] = 20
    low_entropy_bias, high_entropy_bias = (
        build_watermark("sweet", {"hash_key": 5}, tiny).mark([[3], [3]], logits) - logits
    )
    assert (low_entropy_bias.count_nonzero(), high_entropy_bias.count_nonzero()) == (0, 200)


@pytest.mark.parametrize(
    ("scheme", "config", "tokens", "generated", "is_watermarked"),
    [
        ("vllm", {}, [1, 2, 1, 2], 4, False),
        ("vllm", {}, [1, 2, 1, 2], 2, True),
        ("vllm", {"deduplicate_contexts": "none"}, [1, 2, 3, 4], 1, False),
        ("vllm", {"skip_first_tokens": False}, [1, 2, 3, 4], 1, True),
        ("vllm", {"deduplicate_contexts": "none"}, [1, 2, 1, 2], 4, True),
        ("vllm", {"deduplicate_contexts_max_history": 1}, [1, 2, 1, 2], 4, True),
        ("vllm", {"deduplicate_contexts": "all"}, [1, 2, 1, 2], 2, False),
        ("vllm", {"deduplicate_contexts": "all"}, [1, 2, 3, 4], 1, False),
        ("vllm", {"deduplicate_contexts": "all"}, [1, 2, 3, 4], 2, True),
        ("sglang", {}, [1], 0, True),
        ("sglang", {}, [1, 2, 1, 2], 2, False),
        ("sglang", {"max_probability": 0.5}, [1], 0, False),
        ("sglang", {}, list(range(4096)), 4095, True),
        ("sglang", {}, list(range(4097)), 4096, False),
    ],
)
def test_context_deduplication_options_select_watermarked_positions(scheme, config, tokens, generated, is_watermarked):
    base_config = {"key": 1, "context_width": 2} if scheme == "vllm" else {"key": "1", "context_window": 2}
    assert (
        build_watermark(scheme, base_config | config).steer(tokens, generated, torch.tensor([0.6, 0.4])).max() == 1
    ) == is_watermarked
