"""The `edit` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from smoothmark.cli.options import TextFieldOption, add_settings_flags
from smoothmark_attacker import edits
from smoothmark_attacker.edits.settings import BuiltInOptions
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import escape_terminal_text


@add_settings_flags(BuiltInOptions)
def run_edit(
    file: Annotated[Path, Argument(help="JSON, CSV or Parquet with `text`, or plain text.")],
    out: Annotated[Path, Option(help="The directory for texts.jsonl and summary.json.")],
    lines: Annotated[bool, Option("--lines", help="Read plain text as one text per line.")] = False,
    text_field: TextFieldOption = None,
    measure: Annotated[bool, Option(help="Measure the meaning kept, with an entailment model.")] = True,
    option: Annotated[list[str] | None, Option(help="NAME=VALUE, for a plug-in's edit. Repeatable.")] = None,
    **options: Any,
) -> None:
    """Edit texts as people do, to measure a watermark's robustness.

    \b
    Examples:
      smoothmark edit out/marked/texts.jsonl --edit typos --rate 0.2 --out out/typos
      smoothmark edit out/marked/texts.jsonl --edit rewrite --out out/rewritten
    """
    from smoothmark_attacker.edits.output import EDIT_SUMMARY_FILE, EDITED_TEXTS_FILE
    from smoothmark_shared.storage import read_json

    for name, equals, value in (assignment.partition("=") for assignment in option or ()):
        if not equals:
            raise BadParameter(f"--option takes NAME=VALUE, not {name!r}")
        options[name.replace("-", "_")] = value
    edited = edits.edit(file, out=out, lines=lines, text_field=text_field, measure=measure, **options)
    summary = read_json(out / EDIT_SUMMARY_FILE)
    sentences = [
        f"Wrote {out / EDITED_TEXTS_FILE}. Texts: {len(edited):,}. Words changed: {summary['changed_fraction']:.1%}."
    ]
    if summary["meaning_kept"] is not None:
        sentences.append(f"Meaning kept: {summary['meaning_kept']:.2f} of 1.")
        sentences.append(f"Sentences entailed both ways: {summary['entailed_fraction']:.0%}.")
    if summary["unchanged_count"]:
        sentences.append(f"Unchanged texts: {summary['unchanged_count']:,}.")
    if not summary["applied"]:
        sentences.append(
            f"The edit {summary['edit']!r} did not apply at rate {summary['rate']:g}: it may not support this "
            "language, or the texts are too short. Detection on this output does not test the edit."
        )
    print(escape_terminal_text(" ".join(sentences)))
    if summary["unread_count"]:
        raise InputError(
            f"rows not read: {summary['unread_count']:,}; each has an `error` field in {out / EDITED_TEXTS_FILE}"
        )
