"""The test of one text variant for one watermark: on the full text and, if that is long, on sliding windows."""

import math
from dataclasses import dataclass
from functools import cached_property

from scipy import special

from smoothmark_server.detection.detector import Detection, TokenDetector
from smoothmark_server.detection.p_value_test import ROUNDING_TOLERANCE, get_external_scheme, get_min_rate
from smoothmark_server.detection.parsing.normalization import TextVariant
from smoothmark_server.detection.parsing.tokens import TokenizedText
from smoothmark_server.detection.passages import (
    MIN_MULTI_KEY_SEARCH_TOKENS,
    MIN_SEARCH_TOKENS,
    PassageSearch,
    Window,
    fit_boundaries,
)
from smoothmark_server.detection.verdict import Span
from smoothmark_server.watermarks.z_test import TokenEvidence

# The window search's fraction of the false-positive rate in a very long text. The full text then needs 0.2 more z.
MAX_SEARCH_FRACTION = 0.6
MIN_EVALUATED_Z = 0.5  # A third of unwatermarked texts exceed this z.
EXCERPT_CHARACTERS = 40  # at each end of a span
# A passage has one key if other keys' passages overlap less than this fraction of it, and score below this z in it.
MAX_KEY_OVERLAP, MAX_OTHER_KEY_Z = 0.25, 3.0


@dataclass(frozen=True)
class DetectionTest:
    target_index: int
    detector: TokenDetector
    evidence: TokenEvidence
    alpha_fraction: float  # this test's fraction of the document's false-positive rate
    variant: TextVariant
    tokens: TokenizedText | None  # None if the document is a row of token ids, which is scored unchanged
    is_first: bool = False  # True for the document's first test, whose statistics a negative verdict reports

    @cached_property
    def full_text_detection(self) -> Detection:
        """Only the first test runs the scheme's reference detector, which an explicit `stop` omits."""
        return self.detector.evaluate_evidence(self.evidence, 0, None if self.is_first else len(self.evidence.ids))

    def compute_reference_detection(self) -> Detection:
        """Return `full_text_detection` with the output of the scheme's reference detector."""
        return self.full_text_detection if self.is_first else self.detector.evaluate_evidence(self.evidence)

    @property
    def may_be_significant(self) -> bool:
        """A quick test on the plain z. Omitting a test that fails it cannot raise the false-positive rate."""
        evidence, detector = self.evidence, self.detector
        if evidence.other_keys or detector.count_repeats or detector.threshold.two_sided or self.is_external:
            return True
        weights = evidence.weights * (evidence.previous_indices < 0)
        total = weights @ (evidence.scores - evidence.watermark.null_mean)
        is_high = total > MIN_EVALUATED_Z * evidence.watermark.null_std * math.sqrt(weights @ weights)
        return bool(is_high or (self._search_fraction and self._search.windows))

    @cached_property
    def p_value(self) -> float:
        """The p-value corrected for all of the document's tests, so it can exceed 1."""
        return self._deciding_window.p_value if self._deciding_window else self._full_text_p_value

    @cached_property
    def best_detection(self) -> Detection:
        """The detection on the full text or on the best window, whichever is more significant."""
        if window := self._deciding_window:
            return self.detector.evaluate_evidence(self.evidence, window.start, window.stop)
        return self.full_text_detection

    @property
    def keys_matched(self) -> int | None:
        """The larger count of the full text and the best window, since a forgery can match one key in some window."""
        if self.full_text_detection.keys_matched is None:
            return None
        return max(self.full_text_detection.keys_matched, self.best_detection.keys_matched or 0)

    @property
    def is_external(self) -> bool:
        """Whether the scheme gives only a p-value for the full text, so that no passage can be located."""
        return get_external_scheme(self.detector.watermark) is not None

    @property
    def reaches_min_p_value(self) -> bool:
        """Whether the p-value is the smallest that a detector of limited resolution can return."""
        p_value, min_rate = self.full_text_detection.p_value, get_min_rate(self.detector.watermark)
        return p_value is not None and min_rate > 0 and p_value <= min_rate * (1 + 3 * ROUNDING_TOLERANCE)

    def find_spans(self, text: str, alpha: float) -> tuple[Span, ...]:
        """Return the passage that decided the verdict, and any other that is significant at `alpha` by itself."""
        if self.tokens is None or self.is_external:
            return ()
        passages, spans = self.find_single_key_passages(alpha), []
        if not passages:
            seed = self._deciding_window or Window(0, 0, len(self.evidence.ids), 0)
            passages = self._fit_passages(seed, alpha)
        for _, passage_start, passage_stop, key_index in passages:
            detection = self.detector.evaluate_single_key(
                self._search.evidence_by_key[key_index], passage_start, passage_stop
            )
            start_offset, end_offset = (
                self.variant.to_original_offset(self.tokens.get_character_offset(token))
                for token in (passage_start, passage_stop)
            )
            spans.append(
                Span(
                    start_offset,
                    end_offset,
                    detection.z,
                    detection.tokens_scored,
                    format_excerpt(text, start_offset, end_offset),
                )
            )
        return tuple(spans)

    def find_single_key_passages(self, alpha: float) -> list[Window]:
        """If several keys are significant at `alpha`, return the passages that match exactly one, in text order.

        In concatenated completions, each key matches different tokens. In a forgery, several match the same tokens.
        """
        if not self.evidence.other_keys or self.detector.count_repeats or self.is_external:
            return []
        seeds = self._find_significant_windows(alpha)
        if len(seeds) < 2 and (self.keys_matched or 0) < 2:
            return []
        evidence_by_key, passages = self._search.evidence_by_key, []
        for seed in seeds:
            # A seed that includes other keys' tokens understates the mean score, so the boundaries are fitted twice.
            strongest = min(self._fit_passages(seed, alpha), key=lambda passage: passage.p_value)
            passages += self._fit_passages(strongest, alpha)

        def has_single_key(passage: Window) -> bool:
            _, start, stop, key_index = passage
            others = [other for other in passages if other.key_index != key_index]
            overlap = sum(max(0, min(stop, other.stop) - max(start, other.start)) for other in others)
            other_keys = {other.key_index for other in others}
            other_z = (self.detector.evaluate_single_key(evidence_by_key[index], start, stop).z for index in other_keys)
            return (
                overlap < MAX_KEY_OVERLAP * (stop - start)
                and max((z or 0 for z in other_z), default=0) < MAX_OTHER_KEY_Z
                and bool(self.detector.evaluate_evidence(self.evidence, start, stop).watermarked)
            )

        return sorted(filter(has_single_key, passages), key=lambda passage: passage.start)

    def _find_significant_windows(self, alpha: float) -> list[Window]:
        """Return, for each significant key, its best window or else the full text."""
        windows: dict[int, Window] = {}
        for window in self._search.windows if self._search_fraction else ():
            if window.p_value < alpha * self.alpha_fraction * self._search_fraction:
                windows.setdefault(window.key_index, window)
        for key_index, evidence in enumerate(self._search.evidence_by_key):
            if self.detector.evaluate_single_key(evidence).watermarked:
                windows.setdefault(key_index, Window(0, 0, len(evidence.ids), key_index))
        return list(windows.values())

    def _fit_passages(self, seed: Window, alpha: float) -> list[Window]:
        """Return the passages under `seed`'s key that overlap it or are significant, with uncorrected p-values."""
        _, start, stop, key_index = seed
        token_count, passages = len(self.evidence.ids), []
        for passage_start, passage_stop in fit_boundaries(self._search.evidence_by_key[key_index], start, stop):
            p_value = self._search.compute_p_value(passage_start, passage_stop, key_index)
            if (passage_start < stop and start < passage_stop) or p_value * token_count < alpha * self.alpha_fraction:
                passages.append(Window(p_value, passage_start, passage_stop, key_index))
        return passages

    @cached_property
    def _search(self) -> PassageSearch:
        return PassageSearch(self.detector, self.evidence)

    @property
    def _search_fraction(self) -> float:
        """The window search's fraction of this test's false-positive rate, which grows with the text's length."""
        # If repeats count, a loop would look like a passage.
        if self.tokens is None or self.detector.count_repeats or self.is_external:
            return 0.0
        min_length = MIN_MULTI_KEY_SEARCH_TOKENS if self.evidence.other_keys else MIN_SEARCH_TOKENS
        return MAX_SEARCH_FRACTION * (1 - min_length / max(len(self.evidence.ids), min_length))

    @cached_property
    def _deciding_window(self) -> Window | None:
        """The best window, with a p-value corrected for all tests, if it is more significant than the full text."""
        if self._search_fraction and (window := next(iter(self._search.windows), None)):
            p_value = window.p_value / (self.alpha_fraction * self._search_fraction)
            return window._replace(p_value=p_value) if p_value < self._full_text_p_value else None
        return None

    @property
    def _full_text_p_value(self) -> float:
        alpha_fraction = self.alpha_fraction * (1 - self._search_fraction)
        if self.is_external and (deviate := self.full_text_detection.adjusted_z) is not None:
            return float(special.ndtr(-deviate)) / alpha_fraction
        return (
            math.inf if self.full_text_detection.p_value is None else self.full_text_detection.p_value / alpha_fraction
        )


def format_excerpt(text: str, start: int, end: int) -> str:
    if end - start <= 2 * EXCERPT_CHARACTERS:
        return " ".join(text[start:end].split())
    first_words = text[start : start + EXCERPT_CHARACTERS].split()
    last_words = text[end - EXCERPT_CHARACTERS : end].split()
    return " ".join([*(first_words[:-1] or first_words), "…", *(last_words[1:] or last_words)])
