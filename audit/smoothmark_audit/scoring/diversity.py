"""Diversity across the replies to one prompt, and looping within a reply. Both use words, so no model is needed."""

import re
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from smoothmark_audit.results.metrics import DiversityResult, Estimate
from smoothmark_audit.scoring import intervals

# Each character of a script that is written without spaces counts as a word.
WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")
NGRAM_LENGTH = 4
MIN_JACKKNIFE_REPLIES = 3
MIN_LOOP_FRACTION = 0.3  # A reply loops if this fraction of its n-grams repeats an earlier one. Prose stays below 0.1.


def list_ngrams(text: str) -> list[tuple[str, ...]]:
    """Return the word n-grams of `text`. A shorter text has one, of all its words."""
    words = WORD.findall(text.casefold())
    return [tuple(words[start : start + NGRAM_LENGTH]) for start in range(max(1, len(words) - NGRAM_LENGTH + 1))]


def compute_repeated_fraction(text: str) -> float:
    ngrams = list_ngrams(text)
    return 1 - len(set(ngrams)) / len(ngrams)


def is_looping(text: str) -> bool:
    return compute_repeated_fraction(text) >= MIN_LOOP_FRACTION


def measure_diversity(replies: Sequence[Sequence[str]]) -> DiversityResult | None:
    """Measure `replies`, indexed as [prompt][request]. Returns None unless some prompt has at least two."""
    if not (groups := [group for group in replies if len(group) > 1]):
        return None
    ngram_sets = [[set(list_ngrams(text)) for text in group] for group in groups]
    overlaps = [
        fmean(len(first & second) / len(first | second) for first, second in combinations(group, 2))
        for group in ngram_sets
    ]
    texts = [text for group in groups for text in group]
    looping = intervals.estimate_proportion(list(map(is_looping, texts)))
    assert looping
    return DiversityResult(
        prompts=len(groups),
        replies=len(texts),
        distinct_replies=sum(len({text.strip() for text in group}) for group in groups),
        overlap=fmean(overlaps),
        repeated_fraction=fmean(map(compute_repeated_fraction, texts)),
        looping=looping,
        overlap_estimate=_estimate_overlap(ngram_sets, overlaps),
    )


def _estimate_overlap(
    ngram_sets: Sequence[Sequence[set[tuple[str, ...]]]], overlaps: Sequence[float]
) -> Estimate | None:
    """Estimate the overlap for these prompts by the jackknife over replies, which needs 3 replies to each."""
    if min(map(len, ngram_sets)) < MIN_JACKKNIFE_REPLIES:
        return None
    pseudovalues = []
    for group, overlap in zip(ngram_sets, overlaps, strict=True):
        for index, own in enumerate(group):
            others = [*group[:index], *group[index + 1 :]]
            deviation = fmean(len(own & other) / len(own | other) for other in others) - overlap
            pseudovalues.append(overlap + 2 * (len(group) - 1) / (len(group) - 2) * deviation)
    estimate = intervals.estimate_mean(pseudovalues)
    assert estimate
    return estimate.model_copy(update={"low": max(0.0, estimate.low or 0), "high": min(1.0, estimate.high or 0)})
