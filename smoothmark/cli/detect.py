"""The `detect` command."""

import atexit
import gc
import json as json_module
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Argument, BadParameter, Option

from smoothmark.cli.options import JsonOption, TextFieldOption, add_settings_flags
from smoothmark.cli.output_files import check_outputs, write_output
from smoothmark_server.settings import ServerSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import escape_terminal_text
from smoothmark_shared.text_files import STANDARD_INPUT

if TYPE_CHECKING:
    from smoothmark_server.detection import TextDetector, Verdict

TOKEN_STYLES = {True: "green", False: "red", None: "dim"}
PathsArgument = Annotated[
    list[Path] | None,
    Argument(help="Documents, mail, chat logs, CSV, JSON or Parquet; directories; or - for stdin."),
]


@add_settings_flags(ServerSettings, only=("model", "watermark", "watermark_config", "key", "gamma", "key_count"))
def run_detect(
    paths: PathsArgument = None,
    lines: Annotated[bool, Option("--lines", help="Read plain text as one text per line.")] = False,
    text_field: TextFieldOption = None,
    false_positive_rate: Annotated[
        float | None, Option(help="The false-positive rate per document. Default: 0.00003.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Flag a raw z-score above this, instead of using a rate.")] = None,
    calibrate: Annotated[Path | None, Option(help="Unwatermarked texts, one per row, for a 1% threshold.")] = None,
    two_sided: Annotated[bool, Option("--two-sided", help="Also flag a z-score that is too low.")] = False,
    count_repeats: Annotated[bool, Option("--count-repeats", help="Count every token, as the paper does.")] = False,
    entropy_model: Annotated[str | None, Option(help="A model that weights tokens by entropy.")] = None,
    colour: Annotated[bool, Option("--colour", "--color", help="Show each token in green or red.")] = False,
    json: JsonOption = False,
    csv: Annotated[Path | None, Option(help="Also write the verdicts to this CSV file.")] = None,
    html: Annotated[Path | None, Option(help="Also write a page that highlights watermarked passages.")] = None,
    **options: Any,
) -> None:
    """Test documents for a watermark. Omitted settings default to those that `serve` stored.

    \b
    Examples:
      smoothmark detect essays/ --html essays.html
      smoothmark detect out/attack/texts.jsonl --json
      smoothmark detect essay.pdf --watermark vllm --watermark-config config.json --model MODEL
    """
    if not paths and sys.stdin.isatty():
        raise BadParameter("provide files or directories, or pipe a text to standard input")
    # Check the paths before the slow import of torch.
    if paths and not any(path.exists() or path == STANDARD_INPUT for path in paths):
        raise InputError(f"cannot read {paths[0]}: no such file or directory")
    check_outputs([*(paths or [STANDARD_INPUT]), *([calibrate] if calibrate else [])], csv=csv, html=html)
    from smoothmark_server.detection.text_detector import create_detector

    atexit.register(gc.freeze)  # This skips the final garbage collection of the modules of torch and transformers.
    detector = create_detector(
        calibrate,
        text_field,
        **options,
        threshold=threshold,
        false_positive_rate=false_positive_rate,
        two_sided=two_sided,
        count_repeats=count_repeats,
        entropy_model=entropy_model,
    )
    _report_verdicts(
        detector,
        paths or [STANDARD_INPUT],
        lines=lines,
        text_field=text_field,
        as_json=json,
        show_colors=colour,
        csv=csv,
        html=html,
    )


def _report_verdicts(
    detector: "TextDetector",
    paths: list[Path],
    *,
    lines: bool,
    text_field: str | None,
    as_json: bool,
    show_colors: bool,
    csv: Path | None,
    html: Path | None,
) -> None:
    """Print each document's verdict. If any document was unreadable, raise `InputError` after testing the rest."""
    from smoothmark_server.detection.rendering.page import render_page
    from smoothmark_server.detection.rendering.table import render_table

    console, retained_verdicts, errors, document_count = Console(force_terminal=True, soft_wrap=True), [], [], 0
    partly_read_count = 0
    for verdict in detector.stream(paths, lines=lines, text_field=text_field):
        document_count += 1
        partly_read_count += bool(verdict.unread_parts)
        line = json_module.dumps(verdict.to_json(), separators=(",", ":")) if as_json else _format_verdict(verdict)
        sys.stdout.write(f"{line}\n")  # On an unbuffered stream, `print` would make two system calls.
        if show_colors and not as_json and verdict.text:
            pieces = detector.classify_text(verdict.text, verdict.mark)
            console.print(
                Text.assemble(*((escape_terminal_text(piece), TOKEN_STYLES[is_green]) for piece, is_green in pieces))
            )
        if verdict.error:
            errors.append(verdict.error)
        if csv or html:
            retained_verdicts.append(verdict if verdict.spans or show_colors else replace(verdict, text=""))
    if csv:
        write_output(csv, render_table(retained_verdicts), private=show_colors)
    if html:
        write_output(
            html, render_page(retained_verdicts, detector.classify_text if show_colors else None), private=show_colors
        )
    if partly_read_count:
        print(f"{partly_read_count:,} of {document_count:,} documents were only partly read.", file=sys.stderr)
    if errors:
        prefix = (
            f"{len(errors):,} of {document_count:,} documents were not tested. The first: "
            if document_count > 1
            else ""
        )
        raise InputError(prefix + escape_terminal_text(errors[0]))


def _format_verdict(verdict: "Verdict") -> str:
    from smoothmark_server.detection.rendering.sentences import format_statistics

    statistics = "" if verdict.error else f" [{format_statistics(verdict)}]"
    return escape_terminal_text(" ".join(f"{verdict.id}: {verdict.sentence}{statistics}".splitlines()))
