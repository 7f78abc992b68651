"""The meaning that an edit preserves, judged by the real entailment model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_attacker.edits import edit, meaning_kept
from smoothmark_attacker.edits.meaning import measure_meaning
from smoothmark_attacker.edits.sentences import MAX_SENTENCE_LENGTH, has_literals, split_sentences
from smoothmark_audit.results.verdicts import MIN_MEANING_KEPT

ORIGINAL = "The drug is safe for children. Profits rose by 12% last year. The court found Maria Lopez guilty."
REWORDED = "The medicine is safe for kids. Profits grew by 12% last year. The court judged Maria Lopez guilty."
REVERSED = "The drug is unsafe for children. Profits fell by 12% last year. The court found Maria Lopez innocent."


def test_reworded_facts_are_kept_and_reversed_facts_are_not():
    unrelated = "Bread rises because yeast makes gas."
    reworded, reversed_scores, *lost = measure_meaning([ORIGINAL] * 4, [REWORDED, REVERSED, unrelated, ""])
    assert reworded == (1, 1) and lost == [(0, 0)] * 2
    assert max(reversed_scores) <= 1 / 3 < MIN_MEANING_KEPT  # The model misclassifies the third sentence.
    assert meaning_kept([ORIGINAL], [REVERSED], sample_size=1) == [0]


def test_unchanged_sentences_names_and_numbers_need_no_model(monkeypatch):
    monkeypatch.setattr("smoothmark_attacker.edits.entailment.load_classifier", None)
    disguised = [edit([ORIGINAL], name, rate=1)[0] for name in ("homoglyphs", "invisible")]
    assert measure_meaning([ORIGINAL] * 2, disguised) == [(1, 1)] * 2
    altered = ORIGINAL.replace("12%", "120%").replace("Lopez", "Gomez")
    assert measure_meaning([ORIGINAL] * 2, [altered, f"Bread rises. {ORIGINAL}"]) == [(1 / 3, 1 / 3), (1, 3 / 4)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Dr. Lee said "Go." Then `a. B` ran.\r\n', ['Dr. Lee said "Go."', "Then `a. B` ran."]),
        ("## Title\n1. **Sleep well**: It helps. **Do** it.", ["Title", "Sleep well", "It helps.", "**Do** it."]),
        ("Run:\n```py\nx = 1. Y\n```\n\n    indented code\nDone\n~~~\nunclosed", ["Run:", "Done"]),
        ("| a b | c |\n你好。再见。", ["a b", "c", "你好。", "再见。"]),
    ],
)
def test_sentences_exclude_markup_and_code(text, expected):
    assert split_sentences(text)[1::2] == expected


@given(
    st.lists(st.sampled_from(["Word", "x" * 300, " ", ". ", "\n", "\r\n", "。", "**", "```", "|", "- "])).map("".join)
)
def test_split_is_lossless_and_sentences_are_bounded(text):
    pieces = split_sentences(text)
    assert "".join(pieces) == text
    assert all(0 < len(sentence) <= MAX_SENTENCE_LENGTH and "\n" not in sentence for sentence in pieces[1::2])


@pytest.mark.parametrize("literal", ["Oslo", "3.5", "`ls -a`", "https://example.org/a", "NASA"])
def test_a_changed_literal_is_detected(literal):
    sentence = "NASA staff in Oslo found 3.5 files with `ls -a` at https://example.org/a."
    assert has_literals(sentence, sentence.replace("found", "saw"))
    assert not has_literals(sentence, sentence.replace(literal, "other"))
