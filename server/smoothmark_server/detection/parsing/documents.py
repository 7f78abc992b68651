"""Reading documents from files, directories and standard input. An unreadable file does not stop the others."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from smoothmark_server.detection.parsing.directories import is_earlier_result, walk_files
from smoothmark_server.detection.parsing.extractor import ExtractorProcess
from smoothmark_server.detection.parsing.formats.base import MAX_FILE_BYTES
from smoothmark_server.detection.parsing.formats.dispatch import decode_document, identify_format
from smoothmark_shared import text_files
from smoothmark_shared.arrow_files import ARROW_SUFFIXES, is_saved_dataset
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console, escape_terminal_text
from smoothmark_shared.text_files import JSON_SUFFIXES, STANDARD_INPUT, TABLE_SUFFIXES, TEXT_FIELDS, TextRow


@dataclass(frozen=True)
class Document:
    text: str = ""
    source: str = ""  # the file name and, for a row, the line number
    id: str | int | float | None = None
    token_ids: Sequence[int] | None = None  # If set, these are scored instead of `text`.
    unread_pages: int = 0
    error: str | None = None  # why the document could not be read
    unread_parts: tuple[str, ...] = ()  # each page, picture or attachment that was not read, with the cause


def read_documents(paths: Iterable[Path], *, lines: bool = False, text_field: str | None = None) -> Iterator[Document]:
    """Yield the documents in `paths`.

    Args:
        lines: Whether each line of a plain text file is a document.
        text_field: The field or column that holds the text of a row.
    """
    fields = text_files.select_fields(text_field, TEXT_FIELDS)

    def read_file(path: Path, name: Path, skip_results: bool) -> list[Document]:
        if path.suffix.lower() in ARROW_SUFFIXES or _is_dataset(path):
            return _convert_rows(text_files.read_arrow_rows(path, fields, allow_token_ids=True))
        raw_bytes = _read_bytes(path)
        if skip_results and is_earlier_result(raw_bytes):
            console.print(escape_terminal_text(f"Skipped {path}, which is an earlier result of detect."))
            return []
        if document := _extract_document(raw_bytes, name, extractor):
            return [document]
        if not (content := decode_document(name, raw_bytes)).strip():
            raise InputError(f"{name} contains no text")
        if lines or text_files.has_records(content, name, text_field):
            return _convert_rows(text_files.parse_rows(content, name, fields, allow_token_ids=True))
        return [Document(content, str(name))]

    with closing(ExtractorProcess()) as extractor:
        for input_path in paths:
            is_directory = os.path.isdir(input_path)  # noqa: PTH112 (`Path.is_dir` raises if permission is denied.)
            for path, listing_error in walk_files(input_path) if is_directory else [(input_path, None)]:
                name = Path("standard input") if path == STANDARD_INPUT else path
                try:
                    if listing_error:
                        raise InputError(listing_error)
                    yield from read_file(path, name, skip_results=is_directory)
                except InputError as error:
                    yield Document(source=str(name), error=str(error))


def _is_dataset(path: Path) -> bool:
    return os.path.isdir(path) and is_saved_dataset(path)  # noqa: PTH112


def _read_bytes(path: Path) -> bytes:
    if path == STANDARD_INPUT:
        return text_files.read_stream(sys.stdin.buffer, "standard input", MAX_FILE_BYTES)
    has_rows = text_files.get_suffix(path) in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    return text_files.read_bytes(path, text_files.MAX_FILE_BYTES if has_rows else MAX_FILE_BYTES)


def _extract_document(raw_bytes: bytes, name: Path, extractor: ExtractorProcess) -> Document | None:
    """Return None if the file is plain text or rows."""
    try:
        if (format_name := identify_format(name, raw_bytes)) is None:
            return None
        text, unread_parts, unread_pages = extractor.extract_text(format_name, raw_bytes)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if not text.strip():
        raise InputError(
            f"{name} contains no text" + (f" that can be read: {'; '.join(unread_parts)}" if unread_parts else "")
        )
    return Document(text, str(name), unread_pages=unread_pages, unread_parts=tuple(dict.fromkeys(unread_parts)))


def _convert_rows(rows: Iterable[TextRow]) -> list[Document]:
    return [Document(row.text, row.location, row.id, row.token_ids, error=row.error) for row in rows]
