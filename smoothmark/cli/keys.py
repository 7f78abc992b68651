"""The `keys` commands: list, rotate, retire and restore."""

import json as json_module
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

import smoothmark
from smoothmark.cli.options import JsonOption
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import escape_terminal_text

ID_HELP = "An ID from `smoothmark keys list`."
KeyIdArgument = Annotated[str, Argument(metavar="ID", help=ID_HELP)]

app = Typer(
    help="List, rotate and retire the watermarks in the key file. No command prints a key.\n\n"
    "\b\nExamples:\n  smoothmark keys list\n  smoothmark keys rotate\n  smoothmark keys retire 2",
    rich_markup_mode=None,
)


@app.command("list")
def print_keys(json: JsonOption = False) -> None:
    """List the recorded watermarks, most recently served first."""
    from smoothmark_server.keys.storage import get_key_path

    keys = smoothmark.list_keys()
    if json:
        print(json_module.dumps([asdict(info) for info in keys], indent=2))
        return
    path = escape_terminal_text(str(get_key_path()))
    print(f"Key file: {path}" if keys else f"No watermarks are recorded in {path}.")
    rows = [("ID", "STATUS", "CREATED", "KEY", "WATERMARK", "MODEL"), *map(_format_row, keys)] if keys else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(escape_terminal_text("  ".join(map(str.ljust, row, widths)).rstrip()))


@app.command("rotate")
def run_rotate(
    key_id: Annotated[str | None, Argument(metavar="[ID]", help=f"{ID_HELP} Default: the last served.")] = None,
) -> None:
    """Generate a new key for a watermark. Text from the previous key is still detected."""
    info = smoothmark.rotate_key(None if key_id is None else _parse_id(key_id))
    print(f"Generated a key for {_format_label(info)}. Restart `serve` to use it, and back up the key file.")


@app.command("retire")
def run_retire(
    key_id: KeyIdArgument,
    delete: Annotated[bool, Option("--delete", help="Also erase the record and its key. Irreversible.")] = False,
) -> None:
    """Stop detecting and serving a watermark. Its key stays in the file."""
    info = smoothmark.retire_key(_parse_id(key_id), delete=delete)
    undo = "" if delete else f" `smoothmark keys restore {info.id}` reverses this."
    print(f"{info.status.capitalize()} {_format_label(info)}. Restart any server that uses it.{undo}")


@app.command("restore")
def run_restore(key_id: KeyIdArgument) -> None:
    """Detect a retired watermark again."""
    print(f"Restored {_format_label(smoothmark.restore_key(_parse_id(key_id)))}.")


def _parse_id(value: str) -> int:
    """Typer's error would quote `value`, which may be a key that was passed by mistake."""
    try:
        return int(value)
    except ValueError:
        raise InputError("ID must be an integer from `smoothmark keys list`") from None


def _format_label(info: "smoothmark.KeyInfo") -> str:
    return escape_terminal_text(f"watermark {info.id} ({info.watermark})")


def _format_row(info: "smoothmark.KeyInfo") -> tuple[str, ...]:
    key = info.key_origin + ("" if info.key_stored else ", not stored")
    return str(info.id), info.status, (info.created or "unknown").partition("T")[0], key, info.watermark, info.model
