"""The output directory of `edit`. A file in it is replaced only if the new content includes all of the old."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import orjson

from smoothmark_attacker.edits.base import Checkpoint, Edit
from smoothmark_attacker.edits.changes import compute_changed_fraction, is_edit_applied
from smoothmark_shared.errors import InputError, SmoothmarkError
from smoothmark_shared.storage import read_json, write_json, write_json_lines
from smoothmark_shared.text_files import TextRow

EDITED_TEXTS_FILE, EDIT_SUMMARY_FILE = "texts.jsonl", "summary.json"
MEANING_FIELDS = ("meaning_kept", "entailed_fraction")
SUMMARY_RESULT_FIELDS = {"texts", *MEANING_FIELDS, "changed_fraction", "applied", "unchanged_count", "unread_count"}


class EditOutput:
    def __init__(self, directory: Path, run: dict[str, Any], edit_class: type[Edit]) -> None:
        """Raises `InputError` unless the output files are absent or belong to a run with the settings `run`."""
        self._directory, self._run, self._edit_class = directory, run, edit_class
        for name in (EDITED_TEXTS_FILE, EDIT_SUMMARY_FILE):
            path = directory / name
            if path.is_symlink() or (path.exists() and not (path.is_file() and self._has_same_run())):
                raise InputError(f"{path} is from another run or another program; choose another --out")

    def open_checkpoint(self) -> Checkpoint:
        digest = hashlib.sha256(orjson.dumps(self._run)).hexdigest()[:16]
        return Checkpoint(self._directory / f".checkpoint-{digest}.jsonl")

    def write_results(
        self, rows: Sequence[TextRow], edited: Sequence[str], meaning_scores: Sequence[tuple[float, float]] | None
    ) -> None:
        """`edited` and `meaning_scores` (see `MEANING_FIELDS`) have one entry for each row without an error."""
        records: list[dict[str, Any]] = []
        fractions: list[float] = []
        for index, row in enumerate(rows):
            if row.error:
                error = row.error.encode(errors="backslashreplace").decode()
                records.append({"index": index, "id": row.id, "text": None, "error": error})
                continue
            text, scores = edited[len(fractions)], meaning_scores[len(fractions)] if meaning_scores else (None, None)
            fractions.append(compute_changed_fraction(row.text, text))
            measures = dict(zip(MEANING_FIELDS, scores, strict=True)) | {"changed_fraction": fractions[-1]}
            records.append({"index": index, "id": row.id, "text": text, "original": row.text} | measures)
            # The input's `token_ids` are renamed, because they do not encode the edited text.
            records[-1] |= row.export_columns({*records[-1], "token_ids", "error"} - {"id"})
        self._check_texts_unmodified(records)
        results = {
            "texts": len(edited),
            **{
                name: fmean(scores[column] for scores in meaning_scores) if meaning_scores else None
                for column, name in enumerate(MEANING_FIELDS)
            },
            "changed_fraction": fmean(fractions) if fractions else None,
            "applied": is_edit_applied(self._edit_class, self._run["rate"], fractions),
            "unchanged_count": fractions.count(0),
            "unread_count": len(rows) - len(edited),
        }
        write_json(self._directory / EDIT_SUMMARY_FILE, self._run | results)
        write_json_lines(self._directory / EDITED_TEXTS_FILE, records)

    def _has_same_run(self) -> bool:
        try:
            summary = read_json(self._directory / EDIT_SUMMARY_FILE)
        except SmoothmarkError:
            return False
        return {name: value for name, value in summary.items() if name not in SUMMARY_RESULT_FIELDS} == self._run

    def _check_texts_unmodified(self, records: Sequence[dict[str, Any]]) -> None:
        if not (path := self._directory / EDITED_TEXTS_FILE).exists():
            return
        # These fields depend on `measure` and on the input path.
        recomputed = dict.fromkeys((*MEANING_FIELDS, "error"))
        try:
            is_unmodified = all(
                (orjson.loads(line) | recomputed).items() <= (record | recomputed).items()
                for line, record in zip(path.read_bytes().splitlines(), records, strict=True)
            )
        except (ValueError, TypeError):
            is_unmodified = False
        if not is_unmodified:
            raise InputError(f"{path} differs from this run's result and may have been modified; choose another --out")
