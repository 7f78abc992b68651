"""The `report` command, and the terminal output that it shares with `audit`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from typer import Argument, Exit, Option

from smoothmark_audit import api
from smoothmark_audit.report import tables
from smoothmark_audit.report.evaluation_tables import build_ranking_table
from smoothmark_audit.results.gates import GATES, list_gate_failures, parse_gates
from smoothmark_audit.results.model import Results
from smoothmark_audit.results.output_files import REPORT_FILE
from smoothmark_audit.results.ranking import rank_scenarios
from smoothmark_shared.progress import escape_terminal_text

GATE_EXIT_CODE = 3  # 1 is a runtime error, and 2 is a usage error.
MAX_SOURCE_TABLES = 6  # With more scenarios, only the comparison table is printed.
FILE_OUTPUT_WIDTH = 400  # In columns. It prevents wrapping when the output is not a terminal.
FailOnOption = Annotated[
    list[str] | None,
    Option(help=f"Exit with {GATE_EXIT_CODE} if any of these comma-separated gates fails: {', '.join(GATES)}, any."),
]


def run_report(
    directories: Annotated[list[Path], Argument(help="The --out of one or more finished audits.")],
    out: Annotated[Path | None, Option(help="Default: the audit's directory, or out/comparison for several.")] = None,
    fail_on: FailOnOption = None,
) -> None:
    """Render an audit's report again without rerunning it, or compare audits side by side.

    \b
    Examples:
      smoothmark report out/audit
      smoothmark report out/before out/after --out out/comparison
    """
    gates, out = parse_gates(fail_on or ()), out or api.get_default_report_directory(directories)
    print_results(api.report(*directories, out=out), out, gates)


def print_results(results: Results, out: Path, gates: Sequence[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = FILE_OUTPUT_WIDTH
    if len(results.settings) <= MAX_SOURCE_TABLES:
        for index, scenario in enumerate(results.settings):
            console.print(
                _build_rich_table(scenario.title, tables.build_source_table(results, index, tables.MAIN_MEASURES))
            )
    if any(scenario.evaluation for scenario in results.settings):
        console.print(_build_rich_table("Ranking", build_ranking_table(rank_scenarios(results))))
    elif len(results.settings) > 1:
        console.print(_build_rich_table("Side by side", tables.build_comparison_table(results)))
    for number, answer in enumerate(results.answers, 1):
        console.print(f"{number}. {answer.question}", style="bold")
        console.print(Padding(escape_terminal_text(answer.sentence), (0, 0, 0, 3), expand=False))
    if results.guard and results.guard.command:
        print(escape_terminal_text(f"\nOne command for these changes:\n{results.guard.command}"))
    print(escape_terminal_text(f"\nReport: {out / REPORT_FILE}"))
    if reasons := list_gate_failures(results, gates):
        print(*(f"Failed on {escape_terminal_text(reason)}" for reason in reasons), sep="\n", file=sys.stderr)
        raise Exit(GATE_EXIT_CODE)


def _build_rich_table(title: str, table: tables.Table) -> Table:
    rich_table = Table(
        title=escape_terminal_text(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for column in table.columns:
        rich_table.add_column(column.heading, justify="right" if column.spec else "left", overflow="fold")
    for row in table.rows:
        rich_table.add_row(
            *(
                escape_terminal_text(column.format_value(value))
                for column, value in zip(table.columns, row, strict=True)
            )
        )
    return rich_table
