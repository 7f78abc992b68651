"""The result of `detect` for one document, and its wording, which must claim no more than the test shows."""

import math
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

from smoothmark_server.detection.detector import Detection
from smoothmark_server.detection.variant_plan import MARKDOWN_CATEGORY

MIN_FULL_COVERAGE = 0.9  # A text is reported as wholly watermarked if its spans cover at least this fraction.
# A reply's predictable parts carry a weaker watermark. If the spans cover over half of a text, the rest counts as
# unwatermarked only if that explains its scores better, by this many nats, than this fraction of the spans' strength.
MIN_UNWATERMARKED_LOG_ODDS, WEAK_STRENGTH_FRACTION = math.log(20), 0.5
MAX_LISTED_SPANS = 3
STRONG_EVIDENCE_P_VALUE = 0.001  # A flag with a larger p-value is mostly due to a permissive threshold.
MIN_STATED_P_VALUE = 1e-9
LOW_ENTROPY_PHRASES = {
    "short": "is short",
    "repetitive": "repeats itself",
    "code": "looks like code",
    "predictable": "is very predictable",
    "markdown": "may have been copied from a chat window without its Markdown",
}


class Finding(StrEnum):
    WATERMARKED = "watermarked"
    TOO_LOW = "too low"  # significantly below the null mean, in a two-sided test
    SEVERAL_KEYS = "several keys"
    WEAK_EVIDENCE = "weak evidence"
    INCONCLUSIVE = "inconclusive"  # A recorded watermark could not be tested, or a detector cannot reach the rate.
    PARTLY_READ = "partly read"  # what was read is not flagged, and another part was not read
    NO_EVIDENCE = "no evidence"
    TOO_SHORT = "too short"
    NOT_READ = "not read"


@dataclass(frozen=True)
class Span:
    start: int  # a character offset in the original text
    end: int
    z: float | None
    tokens_scored: int
    excerpt: str  # the first and last words, for locating the span in a .docx or .pdf


@dataclass(frozen=True, kw_only=True)
class Verdict(Detection):
    """`z` is the full text's. `p_value` is corrected for every window, text variant and watermark that was tested."""

    id: str | int | float | None
    source: str
    finding: Finding
    threshold: float
    false_positive_rate: float | None  # None if the threshold is an unadjusted z
    spans: tuple[Span, ...] = ()
    cleaned: dict[str, int] = field(default_factory=dict)  # the number of normalization changes, by category
    little_to_go_on: tuple[str, ...] = ()  # keys of `LOW_ENTROPY_PHRASES`
    unread_pages: int = 0
    unread_parts: tuple[str, ...] = ()  # each page, picture or attachment that was not read, with the cause
    error: str | None = None
    watermark: str | None = None  # the scheme and its public settings
    variant: str | None = None  # the settings that matched, if the configuration left several open
    tokenizer: str | None = None
    caveat: str | None = None  # an assumption of the scheme's detector
    mark: int = 0  # the index of the reported watermark among those tested; 0 is the most recent
    marks_tried: int = 0
    untested_marks: tuple[str, ...] = ()  # each recorded watermark that could not be tested, and the cause
    # Set if the scheme's p-value is at its minimum, which is above `false_positive_rate`: the rate that it can reach.
    min_false_positive_rate: float | None = None
    message: str | int | None = None  # the bits from an ExternalWatermark's `decode_message`
    section_count: int = 1  # If above 1, the statistics are those of the most significant section.
    text: str = field(default="", repr=False)

    @property
    def sentence(self) -> str:
        """The verdict in plain language."""
        parts = [self._format_finding()]
        if self.finding in (Finding.NO_EVIDENCE, Finding.INCONCLUSIVE, Finding.WEAK_EVIDENCE):
            if self.little_to_go_on:
                causes = " and ".join(LOW_ENTROPY_PHRASES[cause] for cause in self.little_to_go_on)
                parts.append(f"The test had little to go on, since the text {causes}.")
            if self.original and self.original.get("verdict"):
                parts.append("The scheme's own detector flags it, but does not keep to this false-positive rate.")
            if self.caveat:
                parts.append(self.caveat[0].upper() + self.caveat[1:].removesuffix(".") + ".")
        if self.variant:
            parts.append(f"The variant that matched has {self.variant}.")
        if self.message is not None:
            parts.append(f"Its decoded message is {self.message}.")
        if self.untested_marks:
            parts.append(f"Not tested for {'; '.join(self.untested_marks)}.")
        if self.unread_parts:
            parts.append(f"Not read: {'; '.join(self.unread_parts)}.")
        if counts := [f"{name} ({count:,})" for name, count in self.cleaned.items() if name != MARKDOWN_CATEGORY]:
            parts.append(f"Also tested after cleaning {', '.join(counts)}.")
        if MARKDOWN_CATEGORY in self.cleaned:
            parts.append("Also tested with its likely Markdown restored.")
        return " ".join(parts)

    def with_unread_parts(self, unread_parts: tuple[str, ...]) -> "Verdict":
        """A negative result does not apply to a part that was not read, so its finding becomes `PARTLY_READ`."""
        if not unread_parts:
            return self
        if self.finding in (Finding.NO_EVIDENCE, Finding.WEAK_EVIDENCE, Finding.TOO_SHORT):
            return replace(self, finding=Finding.PARTLY_READ, watermarked=None, unread_parts=unread_parts)
        return replace(self, watermarked=self.watermarked or None, unread_parts=unread_parts)

    @property
    def watermarked_fraction(self) -> float:
        """The fraction of the text's characters that are in `spans`."""
        return sum(span.end - span.start for span in self.spans) / max(len(self.text), 1)

    @property
    def is_partial(self) -> bool:
        """Whether a part of the text is watermarked, and the rest appears not to be."""
        return self.has_remainder and not self._is_remainder_undecided

    @property
    def has_remainder(self) -> bool:
        """Whether the text has spans, and a substantial part outside them."""
        return bool(self.spans) and self.watermarked_fraction < MIN_FULL_COVERAGE

    @property
    def _is_remainder_undecided(self) -> bool:
        span_count = sum(span.tokens_scored for span in self.spans)
        if self.watermarked_fraction <= 0.5 or self.section_count > 1 or not 0 < span_count < self.tokens_scored:
            return False
        span_total = sum((span.z or 0) * math.sqrt(span.tokens_scored) for span in self.spans)
        total, count = (self.z or 0) * math.sqrt(self.tokens_scored) - span_total, self.tokens_scored - span_count
        weak_mean = WEAK_STRENGTH_FRACTION * span_total / span_count
        return weak_mean * (weak_mean * count / 2 - total) < MIN_UNWATERMARKED_LOG_ODDS

    def to_json(self) -> dict[str, Any]:
        values = {
            attribute.name: getattr(self, attribute.name) for attribute in fields(self) if attribute.name != "text"
        }
        return {"id": self.id, "sentence": self.sentence} | values | {"spans": [vars(span) for span in self.spans]}

    def _format_finding(self) -> str:
        if self.min_false_positive_rate:
            return (
                "Inconclusive: this text gets the smallest p-value that the scheme's detector can return, which does "
                "not reach the false-positive rate. Use more permutations, or a false-positive rate of at least "
                f"{self.min_false_positive_rate:g}."
            )
        p_value = self.p_value or 0
        frequency = (
            "less than 1 unwatermarked text in a billion"
            if p_value < MIN_STATED_P_VALUE
            else f"about 1 unwatermarked text in {float(f'{1 / p_value:.2g}'):,.0f}"
        )
        sentences = {
            Finding.NOT_READ: f"Not tested: {self.error}.",
            Finding.PARTLY_READ: (
                "This document was only partly read. What was read is not flagged, which says nothing of the rest."
            ),
            Finding.TOO_SHORT: (
                "This text is too short to judge, or repeats too much: the test had too little to go on."
            ),
            Finding.INCONCLUSIVE: (
                "Inconclusive: no tested watermark was found, but this text may carry one that could not be tested."
            ),
            Finding.NO_EVIDENCE: (
                "There is no evidence of this watermark. That does not show that a person wrote it: "
                "another model, a rewrite or very predictable wording (a low temperature) can leave no trace."
            ),
            Finding.WEAK_EVIDENCE: (
                f"There is only weak evidence of this watermark, too little to act on: {frequency} scores this high."
            ),
            Finding.SEVERAL_KEYS: (
                f"This text matches {self.keys_matched} of the server's keys, where one reply matches one. "
                "It may be forged or pieced together from several replies, so it is not flagged."
            ),
            Finding.TOO_LOW: (
                f"This text avoids the watermark, as one can after an attempt at removal: {frequency} strays this far."
            ),
        }
        if self.finding in sentences:
            return sentences[self.finding]
        if p_value > STRONG_EVIDENCE_P_VALUE:
            return f"This text passes the threshold that you set, but on weak evidence: {frequency} scores this high."
        if not self.has_remainder:
            return f"This text is watermarked: {frequency} scores this high."
        extent = f"about {self.watermarked_fraction:.0%}" if self.watermarked_fraction >= 0.01 else "under 1%"
        locations = [f"characters {span.start:,} to {span.end:,} (“{span.excerpt}”)" for span in self.spans]
        if (omitted_count := len(locations) - MAX_LISTED_SPANS) > 0:
            locations[MAX_LISTED_SPANS:] = [f"and {omitted_count:,} more passages"]
        if not self.is_partial:
            return (
                f"Most or all of this text is watermarked: {frequency} scores this high. The evidence is in {extent} "
                f"of it, roughly {', '.join(locations)}. The test cannot tell whether the rest is watermarked too."
            )
        return (
            f"Part of this text, {extent} of it, is watermarked: {frequency} scores this high. "
            f"See roughly {', '.join(locations)}. This says nothing of the rest."
        )
