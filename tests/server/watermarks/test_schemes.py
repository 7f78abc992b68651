import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks import WATERMARKS, WatermarkParams, make_watermark
from smoothmark_server.watermarks.base import PUBLISHED_KEY_WEAKNESS, SHORT_SEED_WEAKNESS
from smoothmark_server.watermarks.primitives.contexts import find_previous_occurrences
from smoothmark_server.watermarks.primitives.permutations import Permutations
from smoothmark_server.watermarks.validation import validate_detector
from smoothmark_shared.errors import InputError
from support import KEY, ROOT, TARGET, create_watermark, read_json_lines, start_server
from watermark_support import build_watermark, replay_distributions

SCHEMES = [name for name in WATERMARKS.names if name != "none"]
LONG_KEY = 4481891911369680483


@pytest.mark.parametrize("row", read_json_lines(ROOT / "tests/data/green-lists.jsonl"), ids=lambda row: row["scheme"])
def test_green_lists_match_reference_implementations(row):
    watermark = make_watermark(row["scheme"], WatermarkParams(row["vocab_size"], row["key"], row["gamma"]))
    tokens = np.arange(40 if row["scheme"] == "selfhash" else row["vocab_size"])
    green = np.flatnonzero(watermark.score(np.tile(np.array(row["context"], int), (len(tokens), 1)), tokens))
    if row["scheme"] == "selfhash":
        assert green.tolist() == row["green_among_ids_0_to_39"]
        return
    assert (len(green), green.sum(), green[:8].tolist()) == (row["green_count"], row["green_sum"], row["lowest_green"])
    biased = watermark.mark([[5, *row["context"]]], torch.zeros(1, len(tokens)))[0].nonzero()[:, 0]
    assert biased.tolist() == green.tolist()


@pytest.mark.parametrize(
    ("scheme", "scores", "winner"),
    [("synthid", [14 / 30, 15 / 30, 20 / 30, 16 / 30], 2), ("gumbel", [1.603194, 1.046763, 0.442737, 0.818911], 0)],
)
def test_sampling_watermarks_match_release_1_values(scheme, scores, winner):
    watermark, context = create_watermark(TARGET, scheme, LONG_KEY), [9, 22, 33, 1000]
    detections = TokenDetector(watermark).detect_sequences([[*context, token] for token in range(4)])
    unweighted_scores = [detection.original_score or 1 + detection.z for detection in detections]
    assert unweighted_scores == pytest.approx(scores, abs=1e-6)
    assert watermark.steer(context, 0, torch.tensor([0.4, 0.3, 0.2, 0.1]))[winner] == 1


@given(st.integers(1, 3000), st.floats(0, 1), st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=3), st.data())
def test_permutations_match_torch_randperm(size, fraction, seeds, data):
    emulated, count = Permutations(size), int(fraction * size)
    prefixes = {seed: torch.randperm(size, generator=torch.Generator().manual_seed(seed))[:count] for seed in seeds}
    assert emulated.get_prefix(seeds[0], count).tolist() == prefixes[seeds[0]].tolist()
    rows = data.draw(st.lists(st.tuples(st.sampled_from(seeds), st.integers(0, size + 1)), max_size=40))
    row_seeds, tokens = np.array([seed for seed, _ in rows], np.uint64), np.array([token for _, token in rows], int)
    expected = [token in prefixes[seed] for seed, token in rows]
    assert emulated.is_in_prefix(row_seeds, tokens, count).tolist() == expected


def test_multithreaded_membership_test_matches_permutations(monkeypatch):
    permutations, (seeds, tokens) = Permutations(900), np.random.default_rng(0).integers(900, size=(2, 3000))
    expected = [token in permutations.get_prefix(seed, 300) for seed, token in zip(seeds, tokens, strict=True)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert permutations.is_in_prefix(seeds, tokens, 300).tolist() == expected


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans())))
def test_previous_occurrences_match_brute_force(rows):
    expected = [
        max(
            (earlier_index for earlier_index in range(index) if present and rows[earlier_index] == (value, True)),
            default=-1,
        )
        for index, (value, present) in enumerate(rows)
    ]
    ids, present = np.array([row[0] for row in rows], int), np.array([row[1] for row in rows], bool)
    assert find_previous_occurrences(ids, present).tolist() == expected


def test_selfhash_biases_only_top_41_candidates():
    watermark, logits = create_watermark(TARGET, "selfhash"), -torch.arange(50257.0)[None]
    biased = (watermark.mark([[22, 33, 1000]], logits) - logits)[0]
    assert biased[:41].tolist() == (2 * watermark.score(np.tile([22, 33, 1000], (41, 1)), np.arange(41))).tolist()
    assert not biased[41:].any()


@pytest.mark.parametrize("width", [0, 1, 5])
def test_keyed_bias_matches_scores_and_depends_on_all_key_bits(width):
    def compute_green_mask(key):
        watermark = build_watermark("keyed", {"context_width": width}, key=key, gamma=0.25)
        green = watermark.mark([[1, 2, 3, 4, 5]], torch.zeros(1, 50257))[0].numpy() / 2
        assert (green == watermark.score(np.tile(np.arange(6 - width, 6), (50257, 1)), np.arange(50257))).all()
        return green

    green = compute_green_mask(LONG_KEY)
    assert green.mean() == pytest.approx(0.25, abs=0.01)
    for bit in (0, 31, 32, 63):
        assert abs(np.corrcoef(green, compute_green_mask(LONG_KEY ^ 1 << bit))[0, 1]) < 0.02


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_gpu_output_matches_cpu(scheme):
    watermark, logits, prefix = create_watermark(TARGET, scheme), torch.randn(1, 50257), [4, 9, 22, 33, 1000]
    watermarked_logits = watermark.mark([prefix], logits.cuda()).cpu()
    assert torch.allclose(watermarked_logits.softmax(-1), watermark.mark([prefix], logits).softmax(-1), atol=1e-6)
    probabilities = logits[0].softmax(-1)
    transformed = watermark.steer(prefix, 0, probabilities.cuda()).cpu()
    assert torch.allclose(transformed, watermark.steer(prefix, 0, probabilities), atol=1e-4)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_served_text_is_flagged_with_its_key_only(tiny, scheme):
    with start_server(tiny, scheme) as server:
        # The one-token prompt is shorter than most schemes' contexts.
        options = {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        response = server.post(prompt=[7], max_tokens=200, seed=3, top_p=0.95, **options).json()
    ids = [int(token.removeprefix("token_id:")) for token in response["choices"][0]["logprobs"]["tokens"]]
    for key in (KEY, KEY + 2):
        watermark = build_watermark(scheme, model=tiny, key=key, gamma=0.5)
        assert TokenDetector(watermark).detect_sequences([ids])[0].watermarked == (key == KEY)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme_passes_validation_and_batched_scores_match_single_scores(tiny, scheme):
    watermark = create_watermark(tiny, scheme, gamma=0.3)
    validate_detector(watermark, scheme)
    rows = np.random.default_rng(0).integers(12, size=(200, watermark.context_width + 1))
    expected = [watermark.score(row[None, :-1], row[-1:])[0] for row in rows]
    assert watermark.score(rows[:, :-1], rows[:, -1]) == pytest.approx(expected)
    by_id = dict(zip(ids := watermark.ngram_ids(rows[:, :-1], rows[:, -1]), expected, strict=True))
    assert [by_id[ngram_id] for ngram_id in ids] == expected, "n-grams with equal ids must have equal scores"


@pytest.mark.parametrize("scheme", ["synthid", "gumbel", "sglang", "vllm", "dipmark"])
def test_distortion_free_watermarks_preserve_mean_distribution(tiny, scheme):
    watermark, model_probabilities = create_watermark(tiny, scheme), torch.zeros(400)
    model_probabilities[:3] = torch.tensor([0.5, 0.3, 0.2])
    distributions = replay_distributions(watermark, [], list(range(400)), model_probabilities.log().expand(400, -1))
    total = distributions.sum(0).double().numpy()
    assert not total[3:].any()
    assert chisquare(total[:3], total.sum() * np.array([0.5, 0.3, 0.2])).pvalue > 0.001
    assert (distributions - model_probabilities).abs().sum(1).mean() > 0.5, (
        "each individual distribution must be watermarked"
    )
    looping = replay_distributions(watermark, [], [1, 2, 3, 4, 5] * 2 + [0], model_probabilities.log().expand(11, -1))
    assert torch.allclose(looping[-1], model_probabilities), "a repeated context must not be watermarked"


def test_output_contexts_follow_padding_and_prompt_rules():
    def get_contexts(scheme, **config):
        return build_watermark(scheme, config, key=KEY).get_reply_contexts([5, 6, 7, 8], 3)[:-1].tolist()

    assert get_contexts("unigram") == [[], [], []]
    assert get_contexts("3gram") == [[5, 6], [6, 7]]
    assert get_contexts("sglang", context_window=2) == [[-1, 5], [5, 6], [6, 7]]
    assert get_contexts("vllm", context_width=2) == [[-1, -1], [-1, 6], [6, 7]]
    assert get_contexts("synthid", ngram_len=3) == [[0, 0], [0, 6], [6, 7]]


def test_key_with_constant_seed_is_rejected():
    with pytest.raises(InputError, match="multiple of 2"):
        create_watermark(TARGET, "2gram", 3 << 32)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weaknesses_name_short_seeds_and_published_keys(tiny, scheme):
    has_short_seed = scheme in ("unigram", "2gram", "3gram", "selfhash", "transformers", "kgw", "sweet", "ewd")
    assert create_watermark(tiny, scheme, LONG_KEY).list_weaknesses() == [SHORT_SEED_WEAKNESS] * has_short_seed
    assert PUBLISHED_KEY_WEAKNESS in create_watermark(tiny, scheme, 42).list_weaknesses()
    assert "small number" in create_watermark(tiny, scheme, 20251231).list_weaknesses()[0]
