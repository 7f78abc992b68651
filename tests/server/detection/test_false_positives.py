"""The detector's statistics, and its false-positive rate on human text."""

import inspect
import re
import statistics
import typing
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, gamma, norm

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.threshold import Threshold
from smoothmark_server.watermarks.key_bias import (
    MAX_KEY_BIAS,
    adjust_z,
    count_effective_ids,
    estimate_shared_fraction,
    estimate_word_fraction,
)
from smoothmark_server.watermarks.primitives.contexts import extract_ngrams, hash_rows
from smoothmark_server.watermarks.primitives.token_weights import estimate_entropy_weights
from smoothmark_server.watermarks.z_test import compute_weighted_tails
from smoothmark_shared.errors import InputError
from support import HUMAN_TEXT, KEY, TARGET, create_watermark, load_vocabulary
from watermark_support import build_watermark

pytestmark = pytest.mark.quick
KEYS = (np.random.default_rng(0).integers(2**62, size=40) | 1).tolist()
SCHEMES = [
    *((name, {}) for name in ("unigram", "2gram", "3gram", "selfhash", "keyed", "synthid", "gumbel", "sglang")),
    ("keyed", {"context_width": 0}),
    ("transformers", {"seeding_scheme": "selfhash"}),
    ("transformers", {"seeding_scheme": "selfhash", "context_width": 4}),
    ("transformers", {"context_width": 4}),
    ("vllm", {"algorithm": "dual_key_gumbel", "context_width": 1}),
    ("kgw", {"f_scheme": "min", "prefix_length": 4}),
    ("kgw", {"f_scheme": "skip", "prefix_length": 3, "window_scheme": "self"}),
    ("dipmark", {"prefix_length": 2}),
]
SMALL_VOCABULARY = 4099  # makes green lists fast to compute


@pytest.fixture(scope="module")
def prose():
    return np.array(load_vocabulary(TARGET).encode(HUMAN_TEXT[:150_000])) % SMALL_VOCABULARY


@pytest.fixture(scope="module")
def code():
    source = "".join(map(inspect.getsource, (statistics, typing)))
    return np.array(load_vocabulary(TARGET).encode(re.sub(r'(?s)""".*?"""', "", source))) % SMALL_VOCABULARY


@pytest.mark.parametrize(("scheme", "config"), SCHEMES, ids=str)
def test_false_positive_rate_holds_per_key_and_null_z_is_standard_normal(scheme, config, prose, code):
    short_texts = [ids[start : start + 150] for ids in (prose, code) for start in range(0, 15_000, 250)]
    flagged_counts, long_z = [], []
    for key in KEYS:
        detector = TokenDetector(
            build_watermark(scheme, config | {"vocab_size": SMALL_VOCABULARY}, key=key), Threshold.from_rate(0.05)
        )
        long_detection, *detections = detector.detect_sequences([prose[:8000], *short_texts])
        long_z.append(long_detection.z)
        flagged_counts += [
            sum(bool(detection.watermarked) for detection in domain) for domain in (detections[:60], detections[60:])
        ]
    assert max(flagged_counts) <= binom.isf(0.01 / len(flagged_counts), 60, 0.05)
    assert 0.6 < np.sqrt(np.mean(np.square(long_z))) < 1.35  # The standard error over 40 keys is 0.11.


def test_unadjusted_z_exceeds_false_positive_rate_for_some_key(prose):
    short_texts = [prose[start : start + 150] for start in range(0, 15_000, 250)]
    detections = [
        TokenDetector(build_watermark("unigram", key=key), Threshold.from_z(norm.isf(0.05))).detect_sequences(
            short_texts
        )
        for key in KEYS
    ]
    assert max(sum(detection.watermarked for detection in texts) for texts in detections) > binom.isf(
        0.01 / 80, 60, 0.05
    )


@pytest.mark.parametrize("scheme", ["selfhash", "synthid"])
def test_ngrams_with_equal_ids_count_once(scheme):
    """Self-Hash often ignores the context, and SynthID's sampling table depends on only 16 bits of each id."""
    ids = np.random.default_rng(0).integers(*{"selfhash": (0, 12), "synthid": (0, 50_000)}[scheme], size=100_000)
    (detection,) = TokenDetector(build_watermark(scheme, key=KEY)).detect_sequences([ids])
    assert detection.tokens_scored <= {"selfhash": 144, "synthid": 2**16}[scheme]


def test_synthid_duplicate_layer_keys_reduce_effective_depth():
    texts = list(np.random.default_rng(0).integers(50_000, size=(300, 50)))
    detections = TokenDetector(
        build_watermark("synthid", {"ngram_len": 5, "keys": [7, 7 + 2**16] * 10})
    ).detect_sequences(texts)
    assert np.std([detection.z for detection in detections]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("scheme", "key", "config", "count"),
    [
        ("unigram", KEY, {}, 1),
        ("2gram", KEY, {}, 2),
        ("2gram", 1 << 30, {}, 1),
        ("selfhash", KEY, {}, 2),
        ("synthid", KEY, {}, 5),
        ("kgw", 50257 * 3, {}, 1),
        ("kgw", KEY, {"f_scheme": "skip", "prefix_length": 5}, 2),
    ],
)
def test_effective_id_count_matches_scheme(scheme, key, config, count):
    assert count_effective_ids(build_watermark(scheme, config, key=key)) == count


@given(st.floats(0, 40), st.floats(0.01, 0.9))
def test_adjusted_z_is_minimum_over_shared_fractions(z, max_shared_fraction):
    shared_fractions = np.linspace(0, max_shared_fraction, 20_000)
    assert adjust_z(z, max_shared_fraction) == pytest.approx(
        ((z - MAX_KEY_BIAS * shared_fractions**0.5) / (1 - shared_fractions) ** 0.5).min(), abs=1e-3
    )


def test_z_p_value_repeats_and_short_texts():
    watermark = create_watermark(TARGET)
    green, red = (np.flatnonzero(watermark.green_list(()) == is_green).tolist() for is_green in (True, False))
    texts = [green[:72] + red[:28], green[:74] + red[:26], green[:3] * 50, [], red[:100]]
    mixed, stronger, looping, empty, all_red = TokenDetector(watermark).detect_sequences(texts)
    assert (mixed.z, mixed.watermarked, stronger.watermarked) == (pytest.approx(4.4), False, True)
    assert mixed.adjusted_z == pytest.approx((norm.isf(binom.sf(71, 100, 0.5)) ** 2 - MAX_KEY_BIAS**2) ** 0.5)
    assert mixed.p_value == pytest.approx(norm.sf(mixed.adjusted_z))
    assert TokenDetector(watermark, Threshold.from_z(4)).detect_sequences(texts)[0].watermarked
    assert (looping.tokens_scored, looping.too_short, looping.watermarked) == (3, True, None)
    detections = TokenDetector(watermark).detect_sequences([green[:16], green[:17]])
    assert [detection.too_short for detection in detections] == [True, False]
    assert (empty.z, empty.too_short, all_red.watermarked) == (None, True, False)
    with_repeats = TokenDetector(watermark, count_repeats=True).detect_sequences(texts)
    assert with_repeats[0].p_value == pytest.approx(binom.sf(71, 100, 0.5))
    assert with_repeats[2].z == pytest.approx(150**0.5) == looping.original_score
    for threshold in (Threshold.from_z(4, two_sided=True), Threshold.from_rate(two_sided=True)):
        assert TokenDetector(watermark, threshold).detect_sequences(texts)[4].watermarked
    (extreme,) = TokenDetector(watermark).detect_sequences([green[:5000]])
    assert extreme.adjusted_z > 70, "adjusted_z must keep growing after the tail probability underflows"


def test_token_range_scores_like_separate_text(prose):
    detector = TokenDetector(create_watermark(TARGET, "gumbel"))
    ids = np.tile(prose[:100], 3)
    (evidence,), (separate_detection,) = detector.compute_evidence([ids]), detector.detect_sequences([ids[116:190]])
    range_detection = detector.evaluate_evidence(evidence, 120, 190)
    assert (range_detection.z, range_detection.tokens_scored) == pytest.approx(
        (separate_detection.z, separate_detection.tokens_scored)
    )
    # Entropy weights depend on the text before the range, so the p-values are compared without them.
    (separate_evidence,) = detector.compute_evidence([ids[116:190]])
    range_detection = detector.evaluate_evidence(replace(evidence, entropy_weights=None), 120, 190)
    separate_detection = detector.evaluate_evidence(replace(separate_evidence, entropy_weights=None))
    assert range_detection.p_value == pytest.approx(separate_detection.p_value)
    assert range_detection.p_value > gamma.sf(
        range_detection.tokens_scored + range_detection.z * range_detection.tokens_scored**0.5,
        range_detection.tokens_scored,
    )
    expected_z = (
        evidence.centered_scores[evidence.is_counted].sum() / evidence.null_variances[evidence.is_counted].sum() ** 0.5
    )
    assert detector.evaluate_evidence(evidence).z == pytest.approx(expected_z)
    assert detector.classify_tokens(ids[:6]) == [None] * 4 + (evidence.scores[4:6] > 1).tolist()


@pytest.mark.parametrize("scheme", ["gumbel", "transformers"])
def test_weighted_tail_bounds_the_simulated_tail(scheme):
    watermark, rng, weights = build_watermark(scheme, key=KEY), np.random.default_rng(0), np.geomspace(0.05, 1, 24)
    shape = 200_000, len(weights)
    scores = rng.exponential(size=shape) if scheme == "gumbel" else (rng.random(shape) < watermark.null_mean) * 1.0
    extreme_scores = scores[np.argsort(scores @ weights)[-200]]
    assert 0.8e-3 < compute_weighted_tails(watermark, extreme_scores, weights)[0] < 4e-3
    assert 0 < compute_weighted_tails(watermark, np.zeros(len(weights)), weights)[0] <= 1
    assert 0 < compute_weighted_tails(watermark, np.ones(len(weights)), weights)[0] < 1


def test_predictable_tokens_get_less_weight():
    vocabulary = load_vocabulary(TARGET)
    ids = vocabulary.encode("So the harbour town sold herring, and the harbour town grew rich")
    weights = estimate_entropy_weights(np.array(ids), vocabulary)
    pieces = vocabulary.decode_pieces(ids)
    first_weights = {piece: weights[pieces.index(piece)] for piece in pieces}
    assert max(first_weights["ring"], first_weights[","]) < first_weights[" the"] < first_weights[" harbour"]
    assert weights[-3] < 0.5 * first_weights[" town"]
    assert estimate_entropy_weights(np.array([2**31 - 1]), vocabulary).tolist() == [1]


def test_word_fraction_separates_prose_from_code_and_chinese():
    vocabulary = load_vocabulary(TARGET)
    texts = ["The council decided to close the harbour before winter", "x = f(a[i], b[j]) + 1", "港口在冬天关闭"]
    word_fractions = [estimate_word_fraction(np.array(vocabulary.encode(text)), vocabulary) for text in texts]
    assert word_fractions == [1, 0, 0]
    assert estimate_word_fraction(np.array(vocabulary.encode(texts[0])), None) == 0


@pytest.mark.parametrize("ids", [[-1], [2**40], [2**70], ["a"], [None], [[1, 2]], 7])
def test_invalid_token_ids_are_rejected(ids):
    with pytest.raises(InputError, match="token ids"):
        TokenDetector(create_watermark(TARGET)).detect_sequences([ids])


def test_calibrated_threshold_requires_enough_null_scores():
    assert Threshold.from_null_scores(range(299)).upper == 296
    assert Threshold.from_null_scores(range(399), two_sided=True) == Threshold(397, 1, adjusted=False)
    with pytest.raises(InputError, match="needs 99"):
        Threshold.from_null_scores(range(98))


def test_multi_key_text_is_flagged_only_if_exactly_one_key_matches():
    watermark, rng = build_watermark("keyed", key=KEY, key_count=4), np.random.default_rng(0)

    def generate_green_ids(*keys):
        ids = [0]
        for _ in range(150):
            ids.append(rng.choice(np.flatnonzero(np.all([key.green_list((ids[-1],)) for key in keys], 0))))
        return ids

    assert {watermark.select_for_request(rng) for _ in range(60)} == set(watermark.key_watermarks)
    texts = [
        generate_green_ids(watermark.key_watermarks[2]),
        generate_green_ids(*watermark.key_watermarks[:2]),
        rng.integers(50_000, size=150),
    ]
    genuine, forged, unwatermarked = TokenDetector(watermark).detect_sequences(texts)
    assert [(detection.watermarked, detection.keys_matched) for detection in (genuine, forged, unwatermarked)] == [
        (1, 1),
        (0, 2),
        (0, 0),
    ]
    assert genuine.p_value == pytest.approx(
        4 * TokenDetector(watermark.key_watermarks[2]).detect_sequences(texts)[0].p_value, rel=1e-6, abs=0
    )
    assert all(TokenDetector(watermark).classify_tokens(texts[0])[1:])


@pytest.mark.parametrize("ngram_length", [2, 3])
def test_shared_fraction_bound_covers_the_boilerplate_of_short_code(ngram_length):
    vocabulary = load_vocabulary(TARGET)
    functions = inspect.getmembers(statistics, inspect.isfunction)
    texts = [np.array(vocabulary.encode(inspect.getsource(value))[:30]) for _, value in functions]
    ngram_ids = [hash_rows(extract_ngrams([ids], ngram_length - 1, ngram_length - 1)) for ids in texts]
    shared_fractions = [len(np.intersect1d(first, second)) / len(first) for first, second in combinations(ngram_ids, 2)]
    bounds = [
        estimate_shared_fraction(ids, ngrams, ngram_length, estimate_word_fraction(ids, vocabulary), False)
        for ids, ngrams in zip(texts, ngram_ids, strict=True)
    ]
    assert 0.1 < np.mean(shared_fractions) < np.mean(bounds)
