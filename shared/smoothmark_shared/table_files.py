"""Parses CSV and TSV as spreadsheets save them, with any common separator and optional title rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from smoothmark_shared.errors import InputError

MAX_TITLE_ROWS = 10
MAX_CELL_CHARACTERS = 1 << 30
SEPARATORS = ",;\t|"
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
MAX_HEADER_LENGTH = 10_000  # In characters. A longer line is not parsed as a header.


class TableRecord(NamedTuple):
    location: str
    names: Sequence[str]
    values: Sequence[Any]
    error: str | None = None  # The reason that the record could not be parsed.


class TableHeader(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    preceding_lines: list[tuple[int, str]]  # The number and text of each non-empty line before the header.

    @property
    def names(self) -> list[str]:
        return [cell.strip(' "') for cell in self.cells]

    @property
    def has_spaces(self) -> bool:
        """Whether the separator is followed by a space, as in prose."""
        return any(cell.startswith(" ") for cell in self.cells)


def iter_nonempty_lines(content: str) -> Iterator[tuple[int, str]]:
    return ((line_number, line[1]) for line_number, line in enumerate(LINE.finditer(content), 1) if line[1].strip())


def find_field(names: Sequence[str], fields: Sequence[str], location: str) -> int | None:
    normalized_names = [name.strip().casefold() for name in names]
    for field in fields:
        if normalized_names.count(field) > 1:
            raise InputError(f"{location}: more than one field is named {field!r}")
        if field in normalized_names:
            return normalized_names.index(field)
    return None


def has_header(content: str, fields: Sequence[str]) -> bool:
    """Return whether a file without a table suffix is unambiguously a table. Prose must never qualify."""
    header = _find_header(content, fields)
    if header is None:
        return False
    if len(header.cells) == 1:
        return not header.preceding_lines and header.names[0] in fields
    if header.separator == "\t":
        return True
    return not header.preceding_lines and (not header.has_spaces or header.names[0].casefold() == "id")


def iter_table_records(content: str, path: Path, fields: Sequence[str]) -> Iterator[TableRecord]:
    header = _find_header(content, fields)
    if header is None:
        raise InputError(f"{path}: no header row has a column {' or '.join(map(repr, fields))}")
    names, rows = header.names, _parse_body(content, header)
    find_field(names, fields, f"{path}, line {header.line}")
    if _is_header_ambiguous(header, [cells for _, cells, error in rows if not error], fields):
        raise InputError(
            f"{path}, line {header.line}: cannot tell whether this row is the header or a {fields[0]}; "
            f"make the first row a header with a column {fields[0]!r}"
        )
    for line_number, cells, error in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            error = f"more cells than the header; quote text with {header.separator!r}"
        yield TableRecord(f"{path}, line {line_number}", names, cells + [""] * (len(names) - len(cells)), error)


def _find_header(content: str, fields: Sequence[str]) -> TableHeader | None:
    """Return the first row that names one of `fields`. That row also determines the separator."""
    lines = list(islice(iter_nonempty_lines(content), MAX_TITLE_ROWS))
    for index, (line_number, line) in enumerate(lines):
        for separator in SEPARATORS if len(line) < MAX_HEADER_LENGTH else "":
            header = TableHeader(line_number, separator, next(csv.reader([line], delimiter=separator)), lines[:index])
            if any(name.strip().casefold() in fields for name in header.names):
                return header
    return None


def _parse_body(content: str, header: TableHeader) -> list[tuple[int, list[str], str | None]]:
    """Return the line number, cells and quoting error of each row after the header."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = io.StringIO(content, newline="").readlines()
    rows: list[tuple[int, list[str], str | None]] = []
    start = header.line  # The index of the current row's first line.
    while start < len(lines):
        offset, remaining_lines = start, map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(
            remaining_lines, delimiter=header.separator, strict=True, skipinitialspace=header.has_spaces
        )
        try:
            for cells in reader:
                if len(header.cells) == 1 and len(cells) > 1:
                    cells = [header.separator.join(cells)]  # With one column, a separator is part of the text.
                has_content = any(cell.strip(f" {SEPARATORS}") for cell in cells)
                if has_content and [cell.strip(' "') for cell in cells] != header.names:
                    rows.append((start + 1, cells, None))
                start = offset + reader.line_num
        except csv.Error as error:
            end = offset + reader.line_num
            # An unclosed quote consumes the following lines. They are parsed again if each one is a complete row.
            if all(_is_complete_row(line, header) for line in lines[start + 1 : end] if line.strip()):
                end = start + 1
            extent = f", through line {end}" if end > start + 1 else ""
            rows.append((start + 1, [], f"bad quoting ({error}){extent}"))
            start = end
    return rows


def _is_complete_row(line: str, header: TableHeader) -> bool:
    return len(next(csv.reader([line], delimiter=header.separator))) == len(header.cells) > 1


def _is_header_ambiguous(header: TableHeader, rows: list[list[str]], fields: Sequence[str]) -> bool:
    """Detect a headerless file in which a row such as `Text, and more` was parsed as the header."""
    if "id" in map(str.casefold, header.names):
        return False
    titles = [
        (line_number, line)
        for line_number, line in header.preceding_lines
        if line.strip(f" {SEPARATORS}") and not line.startswith("sep=")
    ]
    is_ragged = any(len(cells) < len(header.cells) for cells in rows)
    if header.has_spaces:
        return is_ragged or not rows or any(" " in name for name in header.names) or bool(titles)
    if not titles or any(name in fields for name in header.names):  # A sentence does not start in lower case.
        return False
    has_blank_line = titles[-1][0] < header.line - 1
    max_title_cells = max(len([cell for cell in line.split(header.separator) if cell.strip()]) for _, line in titles)
    return not has_blank_line and (is_ragged or max_title_cells >= len(header.cells))
