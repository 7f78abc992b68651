"""Measurement of the fraction of a text that an edit changed."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from statistics import fmean

from smoothmark_attacker.edits.base import Edit, split_words
from smoothmark_shared.confusables import UNSPACED_SCRIPTS

PRETOKEN = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W{UNSPACED_SCRIPTS}]+|[^\w\s]+")
MIN_FRACTION_OF_RATE = 0.25  # An edit that changes less than this fraction of `rate` did not apply.


def compute_changed_fraction(original: str, edited: str) -> float:
    """The fraction of words that were replaced, moved, inserted or deleted, in linear time."""
    before, after = _extract_words(original), _extract_words(edited)
    if len(before) != len(after) or len(before) < 2:
        return _compute_unmatched_fraction(before, after)
    mismatched = sum(old != new for old, new in zip(before, after, strict=True)) / len(before)
    # An insertion and a deletion shift every index between them, but leave those bigrams intact.
    return min(mismatched, _compute_unmatched_fraction([*pairwise(["", *before, ""])], [*pairwise(["", *after, ""])]))


def compute_intact_fraction(original: str, edited: str, context_width: int) -> float:
    """The fraction of the original's n-grams that occur in the edit, where n is `context_width` + 1.

    The n-grams consist of words and punctuation, so that they do not depend on a tokenizer.
    """
    before, after = (
        set(zip(*(tokens[start:] for start in range(context_width + 1)), strict=False))
        for tokens in (PRETOKEN.findall(original), PRETOKEN.findall(edited))
    )
    return len(before & after) / len(before) if before else 0.0


def is_edit_applied(edit_class: type[Edit], rate: float, changed_fractions: Sequence[float]) -> bool:
    """False where the edit changed far less than `rate` of the texts, as `replace` does outside English."""
    expected_fraction = rate * edit_class.changed_fraction_at_rate_1
    return not changed_fractions or fmean(changed_fractions) >= MIN_FRACTION_OF_RATE * expected_fraction


def _extract_words(text: str) -> list[str]:
    """Each word includes the whitespace after it, unless that is one space, so that whitespace edits count."""
    pieces, indices = split_words(text)
    return [pieces[index] + pieces[index + 1].removeprefix(" ") for index in indices]


def _compute_unmatched_fraction(before: Sequence[Hashable], after: Sequence[Hashable]) -> float:
    count = max(len(before), len(after))
    return (count - (Counter(before) & Counter(after)).total()) / count if count else 0.0
