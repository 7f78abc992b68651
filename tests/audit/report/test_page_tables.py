"""Fitting tables of any width to the page."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_audit.report.page_tables import collect_explanations, split_table
from smoothmark_audit.report.tables import Column, Table
from smoothmark_audit.results.metrics import Estimate

pytestmark = pytest.mark.quick


@given(st.integers(0, 40))
def test_parts_show_every_column_once_and_repeat_the_row_key(measure_count):
    columns = [Column("Edit"), Column("Rate", ".0%"), *(Column(f"Measure {i}", ".2f") for i in range(measure_count))]
    estimate = Estimate(value=1, low=0.5, high=1.5, n=8)
    rows = [["delete", rate, *[estimate] * measure_count] for rate in (0.1, 0.3)]
    parts = split_table(Table("edits", columns, rows))
    assert all(part.column_indices[:2] == [0, 1] and len(part.column_indices) <= 10 for part in parts)
    assert [index for part in parts for index in part.column_indices[2:]] == list(range(2, len(columns)))


def test_only_the_terms_in_a_table_are_explained():
    names = Column("Edit", value_descriptions={"delete": "Deletes.", "swap": "Swaps."})
    table = Table("edits", [names, Column("z", ".2f", "A score.", label="Paper's z")], [["delete", 1], ["plug-in", 2]])
    assert collect_explanations(table) == {"delete": "Deletes.", "Paper's z": "A score."}
