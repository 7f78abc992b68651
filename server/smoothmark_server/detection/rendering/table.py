"""Verdicts as a CSV table."""

from collections.abc import Iterable

from smoothmark_server.detection.verdict import Verdict
from smoothmark_shared.spreadsheets import encode_csv

COLUMNS = (
    "id", "finding", "sentence", "watermarked", "z", "p_value", "tokens_scored", "spans", "original_score",
    "threshold", "false_positive_rate", "watermark", "tokenizer", "source",
)  # fmt: skip


def _build_row(verdict: Verdict) -> list[object]:
    spans = "; ".join(f"{span.start} to {span.end}" for span in verdict.spans)  # Spreadsheets read "1-2" as a date.
    return [spans if name == "spans" else getattr(verdict, name) for name in COLUMNS]


def render_table(verdicts: Iterable[Verdict]) -> bytes:
    return encode_csv(COLUMNS, map(_build_row, verdicts))
