"""Verdicts on whole documents: passages, obfuscation, the false-positive rate and the wording."""

import json
import textwrap
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from documents import generate_watermarked_text, get_human_text
from smoothmark_attacker.edits import edit
from smoothmark_server.detection import (
    DetectorTarget,
    Document,
    DocumentDetector,
    Finding,
    Span,
    TextDetector,
    detect,
    sections,
)
from smoothmark_server.detection.contrast import compute_weighted_tail
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.low_entropy import EntropyModel
from smoothmark_server.detection.passages import STEPS_PER_WINDOW, compute_window_z
from smoothmark_server.detection.threshold import Threshold
from smoothmark_server.keys.registration import record_served_watermark
from smoothmark_server.watermarks.primitives.keyed_functions import derive_key
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError
from support import KEY, REFERENCE, ROOT, SMOL, TARGET, create_watermark, load_vocabulary, read_json_lines

OBFUSCATIONS = {
    "line ends": lambda text: textwrap.fill(text, 30).replace("\n", "\r\n"),
    "unusual spaces": lambda text: text.replace(" ", "\u00a0"),
    "extra spaces": lambda text: text.replace(" ", "  "),
    "invisible characters": lambda text: edit([text], "invisible", rate=1)[0],
    "look-alike letters": lambda text: text.translate(str.maketrans("aeocpxy", "аеосрху")),
}


@cache
def create_detector(scheme="2gram", **options):
    return TextDetector(TARGET, scheme, KEY, **options)


def detect_text(text, scheme="2gram", **options):
    (verdict,) = create_detector(scheme, **options).detect(text)
    return verdict


@pytest.mark.parametrize("scheme", ["unigram", "2gram"])
def test_passages_are_located_in_long_text_with_low_z(scheme):
    parts = [
        get_human_text(2000),
        generate_watermarked_text(scheme=scheme),
        " " + get_human_text(3000, 2000),
        generate_watermarked_text(scheme=scheme, seed=1),
        " " + get_human_text(900),
    ]
    verdict, edges = detect_text("".join(parts), scheme), np.cumsum([len(part) for part in parts[:4]])
    assert verdict.watermarked and "Part of this text" in verdict.sentence
    assert [edge for span in verdict.spans for edge in (span.start, span.end)] == pytest.approx(edges, abs=300)
    assert min(span.z for span in verdict.spans) > max(verdict.z, 6)


@pytest.mark.parametrize("category", OBFUSCATIONS)
def test_obfuscated_passage_span_uses_original_offsets(category):
    before, passage, after = (
        OBFUSCATIONS[category](part)
        for part in (get_human_text(600), generate_watermarked_text().strip(), get_human_text(300, 600))
    )
    verdict = detect_text(f"{before} {passage} {after}")
    (span,) = verdict.spans
    assert (span.start, span.end) == pytest.approx((len(before), len(before) + len(passage)), abs=150)
    assert verdict.cleaned[category] and category in verdict.sentence


def test_curly_and_straight_quote_variants_are_both_scored():
    straight, curly = generate_watermarked_text(extras=("'s", ' "')), generate_watermarked_text(extras=("’s", "\n"))
    assert detect_text(straight.replace("'", "’").replace('"', "“")).z == detect_text(straight).z > 4
    token_id_verdict = create_detector().detect([Document(token_ids=load_vocabulary(TARGET).encode(curly))])[0]
    assert (
        detect_text(curly).z >= token_id_verdict.z
        and detect_text(curly.replace("e", "e\u200b")).z >= token_id_verdict.z > 4
    )


def test_fully_watermarked_text_is_one_span():
    verdict = detect_text(generate_watermarked_text())
    assert [(span.start, span.end) for span in verdict.spans] == [(0, len(generate_watermarked_text()))]
    assert verdict.sentence.startswith("This text is watermarked") and verdict.threshold == 4


def test_short_text_is_partly_watermarked_only_if_the_rest_is_clearly_weaker():
    human_text = get_human_text(55)
    verdict = detect_text(human_text + generate_watermarked_text(130))
    assert verdict.has_remainder and verdict.spans[0].start == pytest.approx(len(human_text), abs=80)
    # The span's mean score is 0.6. The other 100 tokens have a mean of 0.15, and then of 0.
    weak = replace(verdict, text="x" * 300, tokens_scored=300, spans=(Span(100, 300, 120 / 200**0.5, 200, ""),))
    assert replace(weak, z=135 / 300**0.5).sentence.startswith("Most or all of this text is watermarked")
    assert replace(weak, z=120 / 300**0.5).sentence.startswith("Part of this text")


def test_sections_give_the_same_spans_and_share_the_false_positive_rate(monkeypatch):
    passage, human_text = generate_watermarked_text(900), get_human_text(1000)
    text = f"{human_text}{passage} {get_human_text(1000, 1000)}"
    expected = detect_text(text)
    monkeypatch.setattr(sections, "MAX_SECTION_BYTES", len(text) // 2 + 100)
    monkeypatch.setattr(sections, "BLOCK_LENGTH", 500)
    verdict = detect_text(text)
    (span,) = verdict.spans  # The passage crosses the boundary between the sections.
    assert (verdict.finding, verdict.section_count, verdict.text) == (expected.finding, 2, text)
    assert (span.start, span.end) == pytest.approx((expected.spans[0].start, expected.spans[0].end), abs=100)
    parts = [text[section] for section in sections.plan_sections(Document(text))]
    monkeypatch.undo()
    assert verdict.p_value == pytest.approx(2 * min(detect_text(part).p_value for part in parts), rel=1e-6, abs=0)


@given(st.lists(st.integers(0, 9), min_size=17, max_size=90), st.sampled_from([8, 16]))
def test_each_window_counts_an_ngram_once(ngrams, length):
    values, step = np.random.default_rng(0).normal(size=10), length // STEPS_PER_WINDOW
    previous = [
        max((index for index in range(end) if ngrams[index] == ngram), default=-1) for end, ngram in enumerate(ngrams)
    ]
    windows = [list(set(ngrams[start : start + length])) for start in range(0, len(ngrams) - length + step, step)]
    z = compute_window_z(values[ngrams], np.ones(len(ngrams)), np.array(previous), length, -np.inf)
    assert z.tolist() == pytest.approx([values[window].sum() / len(window) ** 0.5 for window in windows])


@pytest.mark.parametrize("gamma", [0.25, 0.5])
def test_saddlepoint_tail_approximates_exact_far_tail(gamma):
    steps = np.concatenate([np.full(70, 66), np.random.default_rng(0).integers(-95, 96, 80)])  # weights × 100
    probabilities, min_total = np.ones(1), steps[steps < 0].sum()
    for step in steps[steps != 0]:
        low, high = (1 - gamma, gamma) if step > 0 else (gamma, 1 - gamma)
        probabilities = low * np.pad(probabilities, (0, abs(step))) + high * np.pad(probabilities, (abs(step), 0))
    tails = probabilities[::-1].cumsum()[::-1]
    for total in (int(np.argmax(tails < tail_probability)) for tail_probability in (1e-3, 1e-6, 1e-10, 1e-20)):
        assert compute_weighted_tail(steps / 100, (total + min_total) / 100, gamma) / tails[total] == pytest.approx(
            1, abs=0.1
        )
    assert tails[-1] <= compute_weighted_tail(steps / 100, steps[steps > 0].sum() / 100, gamma) < 1e-30


@pytest.mark.parametrize("scheme", ["unigram", "gumbel"])
def test_false_positive_rate_holds_across_text_variants(scheme):
    rate, flagged_count, key_count, text_count = 0.1, 0, 12, 12
    for key in range(key_count):
        document_detector = DocumentDetector(
            [DetectorTarget(create_watermark(TARGET, scheme, key + 1), load_vocabulary(TARGET))],
            Threshold.from_rate(rate),
        )
        texts = [
            OBFUSCATIONS["line ends"](get_human_text(400, 400 * (key * text_count + index)))
            for index in range(text_count)
        ]
        flagged_count += sum(verdict.watermarked for verdict in document_detector.detect_documents(texts))
    assert flagged_count <= binom.ppf(0.99, key_count * text_count, rate)


def test_sentence_matches_strength_of_evidence():
    weak = next(
        text
        for tokens in range(18, 40)
        if 0.001 < detect_text(text := generate_watermarked_text(tokens)).p_value < 0.01
    )
    code = "\n".join(f"{word}_total = count({word}, {n});" for n, word in enumerate(get_human_text(80).split()))
    texts = [get_human_text(300), weak, get_human_text(40), get_human_text(150) * 3, code, "Hello there.", ""]
    verdicts = create_detector().detect(texts)
    assert [(verdict.finding, verdict.watermarked, verdict.little_to_go_on) for verdict in verdicts] == [
        (Finding.NO_EVIDENCE, False, ()),
        (Finding.WEAK_EVIDENCE, False, ("short",)),
        (Finding.NO_EVIDENCE, False, ("short",)),
        (Finding.NO_EVIDENCE, False, ("repetitive",)),
        (Finding.NO_EVIDENCE, False, ("repetitive", "code")),
        *[(Finding.TOO_SHORT, None, ("short",))] * 2,
    ]
    assert "no evidence of this watermark" in verdicts[0].sentence
    assert ["little to go on" in verdict.sentence for verdict in verdicts] == [False] + [True] * 6
    assert not any("not watermarked" in verdict.sentence for verdict in verdicts)
    assert "on weak evidence" in detect_text(weak, false_positive_rate=0.01).sentence
    assert (
        detect_text(weak, threshold=2).watermarked
        and not detect_text(generate_watermarked_text(), threshold=30).watermarked
    )


def test_entropy_model_reports_predictable_text():
    counting = " ".join(map(str, range(100, 300)))
    verdicts = create_detector(entropy_model=REFERENCE).detect([counting, get_human_text(200), ""])
    assert [verdict.little_to_go_on for verdict in verdicts] == [("predictable",), (), ("short",)]


@pytest.mark.parametrize("tokenizer", [TARGET, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_entropy_model_gives_predictable_tokens_less_weight(tokenizer):
    vocabulary, model = load_vocabulary(tokenizer), EntropyModel(REFERENCE)
    ids = np.array(vocabulary.encode("She moved to the United States of America to study beetles"))
    watermark = WatermarkSettings(watermark="gumbel").build_watermark(vocabulary, KEY)
    detector = TokenDetector(watermark, entropy_model=model)
    evidence, *short_evidence = detector.compute_evidence([ids, ids[:1], []])
    weights = dict(zip(vocabulary.decode_pieces(ids.tolist()), evidence.entropy_weights, strict=True))
    assert weights[" States"] < 0.3 * weights[" study"]
    assert [len(short.entropy_weights) for short in short_evidence] == [1, 0]


def test_third_party_config_reports_reference_detector_score():
    rows = [row for row in read_json_lines(ROOT / "tests/data/foreign-texts.jsonl") if row["source"] == "transformers"]
    for row, finding in ((rows[0], Finding.WATERMARKED), (rows[5], Finding.NO_EVIDENCE)):
        options = {"model": TARGET, "watermark": "transformers", "watermark_config": json.dumps(row["config"])}
        (verdict,) = detect([Document(token_ids=row["token_ids"])], **options)
        assert (verdict.finding, verdict.original_score) == (finding, pytest.approx(row["their_detector"]["z"]))
    assert "own detector flags it" in verdict.sentence and verdict.caveat is None


def test_two_sided_test_flags_red_text():
    red_text = "".join(
        piece
        for piece, is_green in create_detector("unigram").classify_text(get_human_text(600))
        if piece[0] == " " and not is_green
    )
    assert detect_text(red_text, "unigram", two_sided=True).finding is Finding.TOO_LOW
    assert detect_text(red_text, "unigram").finding is Finding.NO_EVIDENCE


@pytest.mark.parametrize("scheme", ["unigram", "2gram"])
@pytest.mark.parametrize("key_indices", [(0, 1), (2, 0, 1)])
def test_concatenated_completions_are_each_tested_under_their_key(scheme, key_indices):
    replies = [
        generate_watermarked_text(200, scheme, derive_key(KEY, f"key {index}"), seed=index) for index in key_indices
    ]
    verdict = detect_text("".join(replies), scheme, key_count=3)
    assert (verdict.finding, verdict.keys_matched) == (Finding.WATERMARKED, len(replies))
    expected_ends = np.cumsum([len(reply) for reply in replies])
    assert [span.end for span in verdict.spans] == pytest.approx(expected_ends, abs=200)


def test_a_text_that_matches_two_keys_in_the_same_tokens_is_not_flagged():
    replies = [
        generate_watermarked_text(200, "unigram", derive_key(KEY, f"key {index}"), seed=index) for index in range(2)
    ]
    assert detect_text(replies[0], "unigram", key_count=3).watermarked
    interleaved = " ".join(word for pair in zip(*map(str.split, replies), strict=True) for word in pair)
    verdict = detect_text(interleaved, "unigram", key_count=3)
    assert (verdict.finding, verdict.watermarked, verdict.keys_matched) == (Finding.SEVERAL_KEYS, False, 2)


def test_recorded_watermarks_are_tested_with_bonferroni_correction():
    record_served_watermark(WatermarkSettings(watermark="2gram", gamma=0.25, key=KEY), TARGET)
    single_test = detect(earlier := generate_watermarked_text(60, gamma=0.25))
    record_served_watermark(WatermarkSettings(watermark="unigram", key=KEY), TARGET)
    old, new, neither = detect([earlier, generate_watermarked_text(scheme="unigram"), get_human_text(200)])
    assert (old.watermarked, old.watermark, old.tokenizer) == (True, "2gram, γ 0.25", TARGET)
    assert old.p_value / single_test.p_value == pytest.approx(2)
    assert (new.watermarked, neither.watermarked, neither.watermark) == (True, False, "unigram, γ 0.5")


def test_invalid_input_reports_cause():
    out_of_vocabulary, lone_surrogate = create_detector().detect(
        [Document(token_ids=[10**9]), generate_watermarked_text() + "\ud800"]
    )
    assert "beyond the vocabulary" in out_of_vocabulary.error and lone_surrogate.watermarked
    with pytest.raises(InputError, match="expected a text or a Path, not int"):
        create_detector().detect([7])
    with pytest.raises(InputError, match="give one of"):
        create_detector(threshold=3, false_positive_rate=0.1)
