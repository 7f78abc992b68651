"""Verdicts as one HTML page: a table of documents, and then their watermarked passages."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from smoothmark_server.detection.rendering.sentences import format_statistics
from smoothmark_server.detection.verdict import LOW_ENTROPY_PHRASES, Finding, Verdict

TokenClassifier = Callable[[str, int], list[tuple[str, bool | None]]]
CONTEXT_CHARACTERS = 400  # shown on each side of a passage
MAX_EXPANDED_DOCUMENTS = 10  # If more documents have details, each is collapsed until its link is followed.
SUMMARIZED_FINDINGS = (Finding.NO_EVIDENCE, Finding.TOO_SHORT)  # Their table row says all that there is to say.


class PageRow(NamedTuple):
    verdict: Verdict
    name: str
    label: str
    note: str
    sentence: str
    has_details: bool


def render_page(verdicts: Sequence[Verdict], classify_text: TokenClassifier | None = None) -> bytes:
    """Render the page. With `classify_text`, it shows which tokens are green, which helps a reader to forge text."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    order = sorted(Finding, key=SUMMARIZED_FINDINGS.__contains__)
    # A source is not always a path, so the common prefix of the strings is cut at its last separator.
    prefix = os.path.commonprefix([verdict.source for verdict in verdicts])  # noqa: RUF071
    directory = prefix[: prefix.rfind(os.sep) + 1]
    rows = [
        _build_row(verdict, directory, shows_tokens=classify_text is not None)
        for verdict in sorted(verdicts, key=lambda verdict: (order.index(verdict.finding), verdict.is_partial))
    ]
    detail_count = sum(row.has_details for row in rows)
    page = template.render(
        rows=rows,
        counts=Counter(row.label for row in rows),
        cutoff=_format_cutoff(verdicts[0]) if verdicts else "",
        shared_notes=_collect_shared_notes(verdicts, directory),
        detail_count=detail_count,
        is_expanded=detail_count <= MAX_EXPANDED_DOCUMENTS,
        format_statistics=format_statistics,
        split_segments=_split_segments,
        classify_text=classify_text,
    )
    return page.encode(errors="replace")


def _build_row(verdict: Verdict, directory: str, *, shows_tokens: bool) -> PageRow:
    """`directory` is common to all sources, and is omitted from the name."""
    source = verdict.source.removeprefix(directory)
    name = source if verdict.id in (None, verdict.source) else str(verdict.id)
    notes = [source] if name != source else []
    if verdict.finding is Finding.NOT_READ:
        notes.append((verdict.error or "").removeprefix(verdict.source).lstrip(": "))
    if verdict.has_remainder and not verdict.is_partial:
        notes.append("the rest may be watermarked too")
    if verdict.unread_parts:
        notes.append(f"not read: {'; '.join(verdict.unread_parts)}")
    if verdict.finding is Finding.NO_EVIDENCE and verdict.little_to_go_on:
        causes = " and ".join(LOW_ENTROPY_PHRASES[cause] for cause in verdict.little_to_go_on)
        notes.append(f"little to go on: it {causes}")
    is_notable = verdict.finding not in SUMMARIZED_FINDINGS or bool(
        verdict.original and verdict.original.get("verdict")
    )
    return PageRow(
        verdict,
        name,
        "partly watermarked" if verdict.is_partial else verdict.finding.value,
        "; ".join(notes),
        replace(verdict, caveat=None).sentence,
        verdict.finding is not Finding.NOT_READ and (is_notable or shows_tokens),
    )


def _format_cutoff(verdict: Verdict) -> str:
    if not (rate := verdict.false_positive_rate):
        return f"One is flagged if its z-score is above {verdict.threshold:.3g}, which states no false-positive rate."
    return (
        f"One is flagged if its p-value is below {rate:.2g}, as at most 1 unwatermarked document in "
        f"{float(f'{1 / rate:.3g}'):,.0f} is."
    )


def _collect_shared_notes(verdicts: Sequence[Verdict], directory: str) -> list[str]:
    """Return the settings and caveats that apply to many documents, once each."""
    notes = [f"The documents are in {directory}"] if directory else []
    for verdict in verdicts:
        if verdict.watermark:
            notes.append(f"Tested for {verdict.watermark}, with the tokenizer of {verdict.tokenizer}.")
        if verdict.caveat and not verdict.watermarked:
            notes.append(f"Where nothing was found: {verdict.caveat.removesuffix('.')}.")
    return list(dict.fromkeys(notes))


def _split_segments(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Yield (style, text) segments in order. Text that is far from every passage has the style "collapsed"."""
    text, offset = verdict.text, 0
    for start, end in [*((span.start, span.end) for span in verdict.spans), (len(text), len(text))]:
        collapse_start = offset + CONTEXT_CHARACTERS if offset else 0
        collapse_end = start - CONTEXT_CHARACTERS if start < end else start
        if collapse_end - collapse_start > CONTEXT_CHARACTERS:
            collapse_start, collapse_end = (
                text.rfind(" ", offset, collapse_start) + 1 or collapse_start,
                text.find(" ", collapse_end, start) + 1 or collapse_end,
            )
            yield from (("plain", text[offset:collapse_start]), ("collapsed", text[collapse_start:collapse_end]))
            offset = collapse_end
        yield from (("plain", text[offset:start]), ("highlighted", text[start:end]))
        offset = end
