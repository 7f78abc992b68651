"""Splitting a very long document into sections, so that memory does not grow with its length, and merging the verdicts.

The sections depend only on the text, and each is tested at an equal fraction of the false-positive rate.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from smoothmark_server.detection.hypothesis_tests import format_excerpt
from smoothmark_server.detection.parsing.documents import Document
from smoothmark_server.detection.verdict import Finding, Span, Verdict

MAX_SECTION_BYTES = 1 << 20  # UTF-8 bytes bound the token count in any script. This is about 170,000 English words.
BLOCK_LENGTH = 8192  # Sections overlap by this many characters, so a shorter passage is whole in one of them.


def count_bytes(content: str | Sequence[int]) -> int:
    """Return the UTF-8 size of a text. A token id counts as one byte."""
    is_multibyte = isinstance(content, str) and not content.isascii()
    return len(str(content).encode(errors="replace") if is_multibyte else content)


def plan_sections(document: Document) -> list[slice]:
    """Return the range of each section in the document's token ids or text. A short document has one."""
    content = document.token_ids or document.text
    if 4 * len(content) <= MAX_SECTION_BYTES:  # A character has at most 4 bytes.
        return [slice(0, None)]
    starts = range(0, len(content), BLOCK_LENGTH)
    totals = np.cumsum([count_bytes(content[start : start + BLOCK_LENGTH]) for start in starts])
    count = math.ceil(totals[-1] / MAX_SECTION_BYTES)
    boundaries = [starts[index] for index in totals.searchsorted(totals[-1] * np.arange(count) / count)]
    return [slice(start, stop + BLOCK_LENGTH) for start, stop in pairwise([*boundaries, len(content)])]


def extract_section(document: Document, section: slice) -> Document:
    token_ids = document.token_ids and document.token_ids[section]
    return replace(document, text=document.text[section], token_ids=token_ids, unread_parts=())


def merge_verdicts(document: Document, sections: Sequence[slice], verdicts: Sequence[Verdict]) -> Verdict:
    """Return the most significant section's verdict, with the spans of all sections under the same watermark."""
    findings = list(Finding)
    best = min(verdicts, key=lambda verdict: (findings.index(verdict.finding), verdict.p_value or 0, -(verdict.z or 0)))
    spans = sorted(
        (
            replace(span, start=span.start + section.start, end=span.end + section.start)
            for section, verdict in zip(sections, verdicts, strict=True)
            if verdict.watermark == best.watermark
            for span in verdict.spans
        ),
        key=lambda span: span.start,
    )
    return replace(
        best,
        spans=tuple(_merge_overlapping_spans(document.text, spans)),
        cleaned=dict(sum((Counter(verdict.cleaned) for verdict in verdicts), Counter[str]())),
        section_count=len(sections),
        text=document.text,
    )


def _merge_overlapping_spans(text: str, spans: list[Span]) -> Iterator[Span]:
    """A merged span has the statistics of its strongest part."""
    current = None
    for span in spans:
        if current and span.start < current.end:
            strongest, end = max(current, span, key=lambda part: part.z or 0), max(current.end, span.end)
            span = replace(strongest, start=current.start, end=end, excerpt=format_excerpt(text, current.start, end))
        elif current:
            yield current
        current = span
    if current:
        yield current
