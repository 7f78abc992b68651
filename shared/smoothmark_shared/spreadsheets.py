"""CSV output that is safe from formula injection."""

import csv
import io
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate. Other values are unchanged."""
    if isinstance(value, str) and (value.lstrip().startswith(FORMULA_PREFIXES) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Encode None as an empty cell. The byte-order mark makes Excel decode UTF-8, and pandas ignores it."""
    table = io.StringIO()
    # Quoting every string keeps it in one cell where the locale's separator is a semicolon.
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(map(escape_formula, row) for row in (header, *rows))
    return table.getvalue().encode("utf-8-sig", errors="replace")
