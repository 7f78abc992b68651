"""Reads prompt and text files in JSON, table, Arrow or plain-text format."""

import codecs
import gzip
import json
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import orjson

from smoothmark_shared import chat_logs
from smoothmark_shared.arrow_files import is_arrow_source, iter_arrow_rows
from smoothmark_shared.errors import InputError
from smoothmark_shared.json_values import parse_json_values
from smoothmark_shared.table_files import TableRecord, find_field, has_header, iter_nonempty_lines, iter_table_records

STANDARD_INPUT = Path("-")
PROMPT_FIELDS = ("prompt", "prefix")
TEXT_FIELDS = ("text",)
HUMAN_TEXT_FIELDS = ("text", "gold_completion")
ID_FIELDS = ("custom_id", "id")  # In a batch output, `custom_id` is the user's and `id` is random.
RENAMED_COLUMN_PREFIX = "input_"
GZIP_SUFFIX = ".gz"
MAX_FILE_BYTES, BLOCK_BYTES = 1 << 30, 1 << 16
TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
CODE_FENCE = re.compile(r"\A\s*```\w*(\r?\n.*\n)```\s*\Z", re.DOTALL)  # As in text pasted from a chat.
JSON_START, NON_JSON_LINE = re.compile(r'\s*(\[\s*)*\{\s*"'), re.compile(r'^[ \t]*[^\s\[\]{}",\d-]', re.MULTILINE)
MAX_ROW_WARNINGS = 20
UTF16_PREFIX_LENGTH = 4


@dataclass(frozen=True)
class TextRow:
    text: str
    location: str  # The file and line, for error messages.
    id: str | int | float | None = None
    token_ids: Sequence[int] | None = None  # Set only if the row has no text.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # All fields except the text and id.
    error: str | None = None  # The location and cause of a parse error. `text` is then empty.

    def export_columns(self, reserved_names: Collection[str]) -> dict[str, Any]:
        """Return `id` and `columns` as JSON values. A name in `reserved_names`, ignoring case, gets a prefix."""
        columns, used_names = {}, set(reserved_names)
        for name, value in (({} if self.id is None else {"id": self.id}) | dict(self.columns)).items():
            while name.strip().casefold() in used_names:
                name = RENAMED_COLUMN_PREFIX + name.strip()
            used_names.add(name.strip().casefold())
            try:
                columns[name] = orjson.loads(orjson.dumps(value))
            except orjson.JSONEncodeError:  # For example, an integer over 64 bits.
                columns[name] = json.dumps(value)
        return columns


def select_fields(field_name: str | None, default_fields: Sequence[str]) -> Sequence[str]:
    """Return the fields to read, given the value of `--prompt-field` or `--text-field`."""
    return (field_name.strip().casefold(),) if field_name else default_fields


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a final .gz."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix == GZIP_SUFFIX else suffix


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read `path`. A .gz file is decompressed, and `limit` applies to the decompressed bytes."""
    try:
        if path.suffix.lower() == GZIP_SUFFIX:
            with gzip.open(path) as archive:
                return read_stream(archive, f"{path}, decompressed,", limit)
        with path.open("rb") as file:
            return read_stream(file, path, limit, path.stat().st_size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: it is damaged, or is not a gzip file ({error})") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_stream(stream: IO[bytes] | gzip.GzipFile, name: object, limit: int, reported_size: int = 0) -> bytes:
    """Read at most `limit` bytes. A pipe or a device reports no size, so the limit is also enforced while reading."""
    blocks, size = [], 0
    while max(size, reported_size) <= limit and (block := stream.read(BLOCK_BYTES)):
        blocks.append(block)
        size += len(block)
    if max(size, reported_size) > limit:
        raise InputError(f"{name} is larger than the limit of {limit >> 20:,} MiB")
    return b"".join(blocks)


def decode_text(raw: bytes, name: object) -> str:
    """Decode UTF-8, or UTF-16 with a byte-order mark. Line endings are kept. `name` identifies the file in errors."""
    has_rows = get_suffix(Path(str(name))) in (*JSON_SUFFIXES, *TABLE_SUFFIXES) or raw.startswith(b'{"')
    try:
        content = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        if has_rows and error.reason == "unexpected end of data":
            # The file is truncated inside a character. The lone surrogate makes only the last row invalid.
            return decode_text(error.object[: error.start], name) + "\udcff"
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8; save the file as UTF-8") from error
    # UTF-16 has a NUL among a header's first characters. A later NUL affects only its own row.
    if "\0" in (content[:UTF16_PREFIX_LENGTH] if has_rows else content):
        raise InputError(f"{name} is not UTF-8 text; save the file as UTF-8")
    return content


def read_text(path: Path) -> str:
    return re.sub(r"\r\n?", "\n", decode_text(read_bytes(path), path))


def read_rows(path: Path, fields: Sequence[str] = PROMPT_FIELDS, *, allow_empty: bool = False) -> list[TextRow]:
    """Return the rows of `path`, each with the first of `fields` as its text. `allow_empty` permits empty texts.

    An invalid row is skipped with a warning on standard error. A file with no valid row raises `InputError`.
    """
    rows = read_arrow_rows(path, fields) if is_arrow_source(path) else parse_rows(read_text(path), path, fields)
    for index, row in enumerate(rows):
        if not (allow_empty or row.error or row.text.strip()):
            rows[index] = replace(row, error=f"{row.location}: the {fields[0]} is empty")
    _require_valid_row(rows)
    warn_invalid_rows(rows)
    return [row for row in rows if not row.error]


def parse_rows(content: str, path: Path, fields: Sequence[str], *, allow_token_ids: bool = False) -> list[TextRow]:
    """Return all rows, with `error` set on the invalid ones. `allow_token_ids` accepts `token_ids` without a text."""
    content = CODE_FENCE.sub(r"\1", content)
    records = _iter_structured_records(content, path, fields) or _iter_line_records(content, path, fields)
    return _parse_records(records, path, fields, allow_token_ids)


def parse_mapping(members: Mapping[str, Any], location: str, fields: Sequence[str] = PROMPT_FIELDS) -> list[TextRow]:
    """Return the rows of one JSON object: one, unless it holds several texts. Raise `InputError` if it is invalid."""
    record = TableRecord(location, list(map(str, members)), list(members.values()))
    return _parse_records([record], Path(location), fields, allow_token_ids=False)


def read_arrow_rows(path: Path, fields: Sequence[str], *, allow_token_ids: bool = False) -> list[TextRow]:
    """Like `parse_rows`, for a path that satisfies `is_arrow_source`."""
    records = (
        TableRecord(f"{path}, row {number}", list(row), list(row.values()))
        for number, row in enumerate(iter_arrow_rows(path, MAX_FILE_BYTES), 1)
    )
    return _parse_records(records, path, fields, allow_token_ids)


def _parse_records(
    records: Iterable[TableRecord], path: Path, fields: Sequence[str], allow_token_ids: bool
) -> list[TextRow]:
    if not (rows := [row for record in records for row in _parse_record(record, fields, allow_token_ids)]):
        raise InputError(f"{path} holds no {fields[0]}")
    _require_valid_row(rows)
    return rows


def warn_invalid_rows(rows: Sequence[TextRow]) -> None:
    if errors := [row.error for row in rows if row.error]:
        from smoothmark_shared.progress import console  # Deferred, because rich is slow to import.

        for error in errors[:MAX_ROW_WARNINGS]:
            console.print("Not read: " + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in error))
        console.print(f"{len(errors):,} of {len(rows):,} rows were not read. The other rows are used.")


def _require_valid_row(rows: Sequence[TextRow]) -> None:
    if all(row.error for row in rows):
        raise InputError(rows[0].error)


def has_records(content: str, path: Path, text_field: str | None = None) -> bool:
    """Return whether a file holds rows instead of one text. A text that merely contains a table or JSON does not."""
    if get_suffix(path) in (*JSON_SUFFIXES, *TABLE_SUFFIXES) or _is_json(content):
        return True
    return bool(text_field) and has_header(content, select_fields(text_field, TEXT_FIELDS))


def _is_json(content: str) -> bool:
    return bool(JSON_START.match(content)) and not NON_JSON_LINE.search(content)


def _iter_structured_records(content: str, path: Path, fields: Sequence[str]) -> Iterator[TableRecord] | None:
    suffix = get_suffix(path)
    names = "|".join(map(re.escape, [*fields, "token_ids", "messages"]))
    starts_as_json = re.match(rf'\s*(\[\s*)?\{{\s*(?=")[^{{]*?"({names})"\s*:', content, re.IGNORECASE)
    if (
        suffix in JSON_SUFFIXES
        or starts_as_json
        or (suffix != ".txt" and re.match(r'\s*\{\s*"', content))
        or _is_json(content)
    ):
        return _iter_json_records(content, path, fields)
    if suffix in TABLE_SUFFIXES or has_header(content, fields):
        return iter_table_records(content, path, fields)
    return None


def _iter_line_records(content: str, path: Path, fields: Sequence[str]) -> Iterator[TableRecord]:
    tab_counts = [line.strip().count("\t") for _, line in islice(iter_nonempty_lines(content), 100)]
    if len(tab_counts) > 1 and min(tab_counts) == max(tab_counts) > 0:
        raise InputError(f"{path} looks like a table with tabs, but no header row has a column {fields[0]!r}")
    for number, line in iter_nonempty_lines(content):
        yield TableRecord(f"{path}, line {number}", fields[:1], [line])


def _parse_record(record: TableRecord, fields: Sequence[str], allow_token_ids: bool) -> list[TextRow]:
    if record.error:
        return [TextRow("", record.location, error=f"{record.location}: {record.error}")]
    identifier = None
    try:
        if (column := find_field(record.names, ID_FIELDS, record.location)) is not None:
            identifier = _normalize_id(record.values[column])
        return [replace(row, id=identifier) for row in _extract_rows(record, fields, allow_token_ids)]
    except InputError as error:
        return [TextRow("", record.location, identifier, error=str(error))]


def _normalize_id(value: Any) -> str | int | float | None:
    """Convert `value` to an id that every JSON encoder accepts."""
    if isinstance(value, list | dict) or (isinstance(value, int) and not -(2**63) <= value < 2**64):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode() or None
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _extract_rows(record: TableRecord, fields: Sequence[str], allow_token_ids: bool) -> list[TextRow]:
    """Return a row for each text of `record`. A chat log has one for each reply."""
    members = dict(zip(record.names, record.values, strict=False))
    name, value = _find_value(record, fields)
    if allow_token_ids and not value and (token_ids := _find_value(record, ["token_ids"])[1]) is not None:
        if not isinstance(token_ids, list) or not all(
            type(token_id) is int and token_id >= 0 for token_id in token_ids
        ):
            raise InputError(f"{record.location}: 'token_ids' is not a list of token ids")
        return [TextRow("", record.location, token_ids=token_ids)]
    texts = value if isinstance(value, list) and value else [value]
    if isinstance(value, dict | None) and fields == TEXT_FIELDS:  # In /v1/responses, `text` holds format options.
        if chat_logs.is_message(members) and "content" in members and not chat_logs.is_assistant_message(members):
            return []
        texts = chat_logs.find_replies(members) or texts
    elif value is None and fields == PROMPT_FIELDS:
        texts = [chat_logs.find_last_user_text(members.get("messages"))]
    elif chat_logs.is_conversation(value):
        is_prompt = fields == PROMPT_FIELDS or not chat_logs.is_assistant_message(value[-1])
        texts = [chat_logs.find_last_user_text(value)] if is_prompt else chat_logs.find_replies(value) or texts
        members = {key: item for key, item in members.items() if key != name} | {"messages": value}
        name = ""
    if name is None and texts == [None]:
        alternative = {TEXT_FIELDS: ", or a chat reply", PROMPT_FIELDS: ", or 'messages'"}.get(tuple(fields), "")
        raise InputError(
            f"{record.location}: expected an object with {' or '.join(map(repr, fields))}{alternative}; "
            f"--text-field or --prompt-field names another field. It has: {', '.join(record.names[:20]) or 'none'}"
        )
    if not all(isinstance(text, str) and text == text.encode(errors="replace").decode() for text in texts):
        raise InputError(f"{record.location}: {name or 'a message'!r} is not text")
    columns = {key: item for key, item in members.items() if key and key != name and key.strip().casefold() != "id"}
    return [
        TextRow(text, record.location + (f", reply {number}" if len(texts) > 1 else ""), columns=columns)
        for number, text in enumerate(texts, 1)
    ]


def _find_value(record: TableRecord, fields: Sequence[str]) -> tuple[str | None, Any]:
    """Return the name and value of the first of `fields` in `record`. A field can be a path, as in `a.0.b`."""
    if (column := find_field(record.names, fields, record.location)) is not None:
        return record.names[column], record.values[column]
    value: Any = dict(zip(record.names, record.values, strict=False)) if "." in fields[0] else None
    for key in fields[0].split("."):
        children = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
        value = next((child for name, child in children if str(name).casefold() == key), None)
    return None if value is None else fields[0], value


def _iter_json_records(content: str, path: Path, fields: Sequence[str]) -> Iterator[TableRecord]:
    """Parse concatenated objects, or an array of objects or strings, which may be the only array in an object."""

    def create_record(item: Any, location: str) -> TableRecord:
        if chat_logs.is_conversation(item):
            item = {"messages": item}
        members = item if isinstance(item, dict) else {fields[0]: item} if isinstance(item, str) else {}
        return TableRecord(location, list(members), list(members.values()))

    for line, value, error in parse_json_values(content):
        location = f"{path}, line {line}"
        if error:
            yield TableRecord(location, (), (), error)
        elif items := _unwrap_items(value, fields):
            yield from (create_record(item, f"{location}, item {number}") for number, item in enumerate(items, 1))
        elif value != []:
            yield create_record(value, location)


def _unwrap_items(value: Any, fields: Sequence[str]) -> list[Any] | None:
    """Return the records that a top-level JSON `value` contains, or None if it is one record."""
    if isinstance(value, list):
        return None if chat_logs.is_conversation(value) and all("content" in item for item in value) else value
    if not isinstance(value, dict) or not value:
        return None
    columns = list(value.values())
    names = {name.strip().casefold() for name in value}
    is_columnar = all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns)
    if is_columnar and (all(map(str.isdigit, columns[0])) or not names.isdisjoint(fields)):
        # This is pandas' default orientation: {column: {index: value}}.
        return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    own_fields = [*(name.partition(".")[0] for name in fields), *fields, "token_ids", "choices"]
    if not names.isdisjoint(own_fields):
        return None
    arrays = [column for column in columns if isinstance(column, list)]
    if len(arrays) != 1 or chat_logs.is_message(value) or any(map(chat_logs.is_message, arrays[0])):
        return None
    # An array of strings beside other fields, such as tags, is not treated as the texts.
    is_records = len(value) == 1 or all(isinstance(item, dict) for item in arrays[0])
    return arrays[0] if is_records and not chat_logs.find_replies(value) else None
