"""Writes the report: the HTML page, the tables as CSV and LaTeX, the plots as SVG and PDF, and the per-text CSV."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from smoothmark_audit.report import page_tables, tables
from smoothmark_audit.report.evaluation_tables import encode_task_completions
from smoothmark_audit.report.layout import ReportLayout, build_layout
from smoothmark_audit.results import answers, verdicts
from smoothmark_audit.results.metrics import Estimate, TextScore
from smoothmark_audit.results.model import Results
from smoothmark_audit.results.output_files import PER_TEXT_FILE, POLICY_FILE, REPORT_FILE, write_report_files
from smoothmark_audit.results.tested_settings import get_configured_settings
from smoothmark_shared.progress import CONTROL_CHARACTERS
from smoothmark_shared.spreadsheets import encode_csv

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
    | {"–": "--", "δ": r"$\delta$", "γ": r"$\gamma$", "\t": " "}
    | {chr(code): rf"\textbackslash{{}}x{code:02x}" for code in range(256) if CONTROL_CHARACTERS.match(chr(code))}
)


def write_report(results: Results, output_directory: Path) -> Path:
    """Write all of the report's files to `output_directory`, and return the path of the HTML page."""
    layout, header = build_layout(results), ["setting", "watermark", "source", "goal", "rate", *TextScore.model_fields]
    files = {PER_TEXT_FILE: encode_csv(header, _iter_text_rows(results))} | encode_task_completions(results)
    for table in (*tables.build_all_tables(results), *(section.table for section in layout.evaluation)):
        files |= {
            f"tables/{table.name}.tex": _render_latex(table).encode(),
            f"tables/{table.name}.csv": _render_csv(table),
        }
    for plot in layout.plots:
        files |= {f"figures/{plot.name}.svg": plot.svg, f"figures/{plot.name}.pdf": plot.pdf}
    if results.guard:
        files[POLICY_FILE] = results.guard.policy.encode()
    write_report_files(output_directory, files | {REPORT_FILE: _render_page(results, layout).encode()})
    return output_directory / REPORT_FILE


def _render_page(results: Results, layout: ReportLayout) -> str:
    """Return one HTML document that loads no resource and runs no script."""
    environment = Environment(
        loader=PackageLoader("smoothmark_audit.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "uses_default_rate": tables.uses_default_rate,
    }
    environment.globals |= {"verdicts": verdicts, "answers": answers, "tables": tables, "page_tables": page_tables}
    provenance = results.model_dump(mode="json", include={"versions", "revisions", "configuration"})
    return environment.get_template("report.html").render(
        results=results,
        layout=layout,
        model_names=_list_model_names(results),
        provenance=json.dumps(provenance, indent=1, ensure_ascii=False),
    )


def _list_model_names(results: Results) -> list[str]:
    """Return the audited models' names or, for an endpoint whose model was not given, its URL."""
    settings = (get_configured_settings(results, index) for index in range(len(results.settings)))
    names = (values.get("served_model") or values.get("target") or values.get("url") for values in settings)
    return list(dict.fromkeys(filter(None, names)))


def _render_latex(table: tables.Table) -> str:
    """Return a `tabular` environment that uses the booktabs package."""

    def format_cell(column: tables.Column, value: tables.TableValue) -> str:
        interval = column.format_interval(value).translate(LATEX_ESCAPES)
        return column.format_value(value).translate(LATEX_ESCAPES) + (
            rf" {{\scriptsize({interval})}}" if interval else ""
        )

    lines = [
        rf"\begin{{tabular}}{{{''.join('r' if column.spec else 'l' for column in table.columns)}}}",
        r"\toprule",
        " & ".join(column.heading.translate(LATEX_ESCAPES) for column in table.columns) + r" \\",
        r"\midrule",
        *(" & ".join(map(format_cell, table.columns, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _render_csv(table: tables.Table) -> bytes:
    """Encode the unrounded values, with the bounds of each interval in separate columns."""
    interval_flags = [any(isinstance(value, Estimate) for value in values) for values in zip(*table.rows, strict=True)]

    def expand_cell(value: tables.TableValue, has_interval: bool) -> list[object]:
        if isinstance(value, Estimate):
            return [value.value, value.low, value.high]
        return [value, None, None] if has_interval else [value]

    header = [
        column.heading + suffix
        for column, has_interval in zip(table.columns, interval_flags, strict=True)
        for suffix in (("", " low", " high") if has_interval else ("",))
    ]
    return encode_csv(
        header, [[value for values in map(expand_cell, row, interval_flags) for value in values] for row in table.rows]
    )


def _iter_text_rows(results: Results) -> Iterator[list[object]]:
    for index, scenario in enumerate(results.settings):
        sources = {source.name: source for source in (*results.get_scenario_sources(index), scenario.control) if source}
        groups = [(source.name, source.goal, None, source.scores) for source in sources.values()]
        for *labels, scores in (*groups, *((edit.name, "edit", edit.rate, edit.scores) for edit in scenario.edits)):
            yield from ([scenario.name, scenario.watermark, *labels, *dict(score).values()] for score in scores)
