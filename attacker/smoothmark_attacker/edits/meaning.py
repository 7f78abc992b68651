"""How much of a text's meaning an edit preserves, judged sentence by sentence by entailment, names and numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from smoothmark_attacker.edits.entailment import classify_pairs
from smoothmark_attacker.edits.sentences import extract_stems, has_literals, split_sentences
from smoothmark_shared.confusables import INVISIBLE_PATTERN, normalize_homoglyphs
from smoothmark_shared.errors import InputError

ENTAILED, NEUTRAL, LOST = 1.0, 0.5, 0.0  # The scores of a sentence.
MIN_SHARED_STEM_FRACTION = 0.2  # A sentence that shares less with every premise has no counterpart.
MIN_NEIGHBOR_STEMS = 2  # A premise includes a neighboring sentence that adds this many of the hypothesis's stems.
MARKUP_LINE = re.compile(r"[\W_]*(?:\d+[.)][\W_]*)?|[`~]{3,}\w*")  # Punctuation, a list item's number or a code fence.


class MeaningScores(NamedTuple):
    meaning_kept: float
    entailed_fraction: float


class ScoredSentences(NamedTuple):
    """The sentences of one text, as hypotheses whose premises are in another text."""

    unchanged_count: int
    changed_count: int
    changed_scores: list[float]  # These may cover only a sample of the changed sentences.

    def compute_mean(self, neutral_score: float) -> float:
        if not self.changed_count:
            return 1.0
        changed_mean = fmean(neutral_score if score == NEUTRAL else score for score in self.changed_scores)
        return (self.unchanged_count + self.changed_count * changed_mean) / (self.unchanged_count + self.changed_count)


def meaning_kept(originals: Sequence[str], edited: Sequence[str], sample_size: int | None = None) -> list[float]:
    """Return the mean score of each original's sentences, from 1 for the same meaning to 0.

    A sentence scores 1 if the edited text entails it. It scores 0 if the edited text contradicts it, omits it, or
    lacks one of its names or numbers. Otherwise it scores 0.5.

    Args:
        sample_size: The number of changed sentences per text from which to estimate. The default is all of them.
    """
    return [scored.compute_mean(NEUTRAL) for scored in _score_sentences(originals, edited, sample_size)]


def measure_meaning(originals: Sequence[str], edited: Sequence[str]) -> list[MeaningScores]:
    """`entailed_fraction` is the fraction of one text's sentences that the other entails, in the worse direction."""
    return [
        MeaningScores(preserved.compute_mean(NEUTRAL), min(preserved.compute_mean(LOST), supported.compute_mean(LOST)))
        for preserved, supported in zip(
            _score_sentences(originals, edited), _score_sentences(edited, originals), strict=True
        )
    ]


def _score_sentences(
    hypothesis_texts: Sequence[str], premise_texts: Sequence[str], sample_size: int | None = None
) -> list[ScoredSentences]:
    if len(hypothesis_texts) != len(premise_texts):
        raise InputError(f"there are {len(hypothesis_texts)} originals and {len(premise_texts)} edited texts")
    results, pairs, pair_scores = [], [], []
    for text_index, (hypothesis_text, premise_text) in enumerate(zip(hypothesis_texts, premise_texts, strict=True)):
        hypotheses, premises = _extract_sentences(hypothesis_text), PremiseIndex(_extract_sentences(premise_text))
        changed = [hypothesis for hypothesis in hypotheses if not premises.has_sentence(hypothesis)]
        scores: list[float] = []
        results.append(ScoredSentences(len(hypotheses) - len(changed), len(changed), scores))
        for hypothesis in _sample_evenly(changed, sample_size or len(changed), text_index):
            premise = premises.find_premise(hypothesis)
            if premise and has_literals(hypothesis, premise):
                pairs.append((premise, hypothesis))
                pair_scores.append(scores)
            else:
                scores.append(LOST)
    for scores, inference in zip(pair_scores, classify_pairs(pairs), strict=True):
        scores.append(ENTAILED if inference.is_entailed else LOST if inference.is_contradicted else NEUTRAL)
    return results


def _extract_sentences(text: str) -> list[str]:
    """Invisible characters, homoglyphs and emphasis do not change the meaning. Each line of code is a sentence."""
    pieces = split_sentences(normalize_homoglyphs(INVISIBLE_PATTERN.sub("", text)))
    lines = (line.replace("*", "").strip() for piece in pieces for line in piece.splitlines())
    return [line for line in lines if not MARKUP_LINE.fullmatch(line)]


def _sample_evenly(sentences: list[str], count: int, offset: int) -> list[str]:
    """Return `count` evenly spaced sentences. `offset` rotates them, so that no index is favored across texts."""
    count = min(count, len(sentences))
    return [sentences[(offset + step * len(sentences) // count) % len(sentences)] for step in range(count)]


class PremiseIndex:
    """Finds the sentences of a text that correspond to a hypothesis."""

    def __init__(self, sentences: list[str]) -> None:
        self._sentences, self._stems = sentences, [extract_stems(sentence) for sentence in sentences]
        self._normalized = set(map(_normalize_sentence, sentences))
        self._sentence_indices: dict[str, list[int]] = defaultdict(list)
        for index, stems in enumerate(self._stems):
            for stem in stems:
                self._sentence_indices[stem].append(index)

    def has_sentence(self, sentence: str) -> bool:
        return _normalize_sentence(sentence) in self._normalized

    def find_premise(self, hypothesis: str) -> str | None:
        """Return the sentence with the most similar stems, and its neighbor if an edit split the hypothesis."""
        stems = extract_stems(hypothesis)
        shared_counts = Counter(index for stem in sorted(stems) for index in self._sentence_indices.get(stem, ()))
        if not shared_counts:
            return None
        best = max(shared_counts, key=lambda index: shared_counts[index] / (len(stems) + len(self._stems[index])))
        missing = stems - self._stems[best]
        neighbors = [index for index in (best - 1, best + 1) if 0 <= index < len(self._sentences)]
        neighbor = max(neighbors, key=lambda index: len(missing & self._stems[index]), default=best)
        indices = sorted({best, neighbor}) if len(missing & self._stems[neighbor]) >= MIN_NEIGHBOR_STEMS else [best]
        if len(stems & (self._stems[indices[0]] | self._stems[indices[-1]])) < MIN_SHARED_STEM_FRACTION * len(stems):
            return None
        return " ".join(self._sentences[index] for index in indices)


def _normalize_sentence(sentence: str) -> str:
    return " ".join(sentence.replace("`", "").split()).rstrip(":")
