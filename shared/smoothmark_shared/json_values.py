"""Parsing a sequence of JSON values, with recovery after a syntax error."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_SYNTAX_ERRORS = 1000  # This bounds the time: each JSONDecodeError counts lines from the start of the file.
VALUE_START, ITEM_START = re.compile(r"\S"), re.compile(r"[^\s,\]]")
ARRAY_START = re.compile(r'\[\s*[{"]')
INDENT = re.compile(r"[ \t]*")


def parse_json_values(content: str) -> Iterator[tuple[int, Any, str | None]]:
    """Yield each top-level value's line number, value and syntax error. An invalid array is parsed item by item."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    in_array, error_count = False, 0
    while match := (ITEM_START if in_array else VALUE_START).search(content, end):
        line, start = line + content.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except (ValueError, RecursionError) as error:
            if not in_array and ARRAY_START.match(content, start):
                in_array, end = True, start + 1
                continue
            error_count += 1
            end = _find_next_value(content, start) if error_count < MAX_SYNTAX_ERRORS else len(content)
            cause = "too large or nested too deeply"
            if isinstance(error, json.JSONDecodeError):
                cause = error.msg.removesuffix(" at") + (f" at line {error.lineno}" if error.lineno != line else "")
            last_line = line + content[start:end].rstrip().count("\n")
            yield line, None, f"not valid JSON ({cause})" + (f", through line {last_line}" if last_line > line else "")
        else:
            yield line, value, None


def _find_next_value(content: str, start: int) -> int:
    """Return the offset of the next line that is indented no deeper than that of `start` and closes no bracket."""
    indent = INDENT.match(content, content.rfind("\n", 0, start) + 1)
    pattern = re.compile(rf"\n[ \t]{{0,{len(indent[0]) if indent else 0}}}[^\s\]}}]")
    match = pattern.search(content, start)
    return match.start() if match else len(content)
