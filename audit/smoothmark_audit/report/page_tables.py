"""Fits any table to the HTML page without hiding a column, and collects the explanations of its terms.

A table that is wider than a printed page is split into parts, which all repeat the columns that identify a row. Where
the window is narrower than a part, the style sheet shows each row as a block of labeled values.
"""

from dataclasses import dataclass

from smoothmark_audit.report.tables import Table

BREAKPOINTS_EM = (24, 32, 40, 48, 56, 62)  # The last is the width of an A4 page, at the font size of a printed table.
MAX_UNWRAPPED_CHARACTERS = 20  # A longer text value wraps.
CHARACTER_EM, INTERVAL_CHARACTER_EM, CELL_PADDING_EM = 0.58, 0.48, 1.1


@dataclass(frozen=True)
class TablePart:
    column_indices: list[int]
    key_count: int  # The number of leading columns that identify a row.
    breakpoint_em: int  # The smallest container in which it is shown as a table.


def split_table(table: Table) -> list[TablePart]:
    widths = [_estimate_column_width(table, index) for index in range(len(table.columns))]
    key_count = _count_key_columns(table)
    key_indices = list(range(key_count))
    groups = [list(key_indices)]
    for index in range(key_count, len(widths)):
        if groups[-1] != key_indices and sum(widths[i] for i in (*groups[-1], index)) > BREAKPOINTS_EM[-1]:
            groups.append(list(key_indices))
        groups[-1].append(index)
    return [TablePart(group, key_count, _select_breakpoint(sum(widths[index] for index in group))) for group in groups]


def collect_explanations(table: Table) -> dict[str, str]:
    """Return the description of each name in the table's rows, and then of each of its columns."""
    name_descriptions = {
        value: column.value_descriptions[value]
        for row in table.rows
        for column, value in zip(table.columns, row, strict=True)
        if isinstance(value, str) and value in column.value_descriptions
    }
    return name_descriptions | {column.title: column.description for column in table.columns if column.description}


def _count_key_columns(table: Table) -> int:
    """Return the length of the shortest prefix of the columns, up to 3, that distinguishes all rows."""
    distinct_counts = [len({repr(row[:length]) for row in table.rows}) for length in (1, 2, 3)]
    return distinct_counts.index(distinct_counts[-1]) + 1


def _estimate_column_width(table: Table, index: int) -> float:
    column, values = table.columns[index], [row[index] for row in table.rows]
    heading_length = max(map(len, column.title.replace("-", "- ").split()), default=0)
    value_length = min(max(len(column.format_value(value)) for value in values), MAX_UNWRAPPED_CHARACTERS)
    interval_length = max(len(column.format_interval(value)) for value in values)
    text_width = max(max(heading_length, value_length) * CHARACTER_EM, interval_length * INTERVAL_CHARACTER_EM)
    return text_width + CELL_PADDING_EM


def _select_breakpoint(width: float) -> int:
    return next((breakpoint_em for breakpoint_em in BREAKPOINTS_EM if breakpoint_em >= width), BREAKPOINTS_EM[-1])
