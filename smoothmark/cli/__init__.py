"""The root command. Each command defers its heavy imports, so that --help is fast."""

import gc
import io
import os
import sqlite3
import sys

import typer

from smoothmark.cli import attack, audit, detect, edit, keys, report, servers
from smoothmark_server.guard.settings import ENVIRONMENT_PREFIX
from smoothmark_shared.errors import SmoothmarkError
from smoothmark_shared.progress import escape_terminal_text

app = typer.Typer(
    help="A test bench for LLM text watermarks: serve one, attack it over HTTP, and audit the result.",
    epilog="\b\nExamples:\n  smoothmark audit\n  smoothmark serve --watermark 2gram\n"
    "  smoothmark generate --prompts prompts.txt --out out/attack\n  smoothmark detect out/attack/texts.jsonl",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("serve", context_settings={"auto_envvar_prefix": "SMOOTHMARK"})(servers.run_serve)
app.command("detect", context_settings={"auto_envvar_prefix": "SMOOTHMARK"})(detect.run_detect)
app.command("guard", context_settings={"auto_envvar_prefix": ENVIRONMENT_PREFIX})(servers.run_guard)
for name, command in {
    "probe": attack.run_probe,
    "recover": attack.run_recover,
    "infer": attack.run_infer,
    "generate": attack.run_generate,
    "forge": attack.run_forge,
    "edit": edit.run_edit,
    "audit": audit.run_audit,
    "report": report.run_report,
}.items():
    app.command(name)(command)
app.add_typer(keys.app, name="keys")


def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # With huge pages, torch loads a model in half the time.
    gc.set_threshold(50_000)  # At the default threshold, garbage collection takes a sixth of the import time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    try:
        # The ledger uses os.pwrite, document parsing uses SIGPROF and rlimits, and the key file relies on POSIX modes.
        if sys.platform == "win32" and "--help" not in arguments:
            raise SmoothmarkError("smoothmark runs on Linux and macOS. On Windows, use WSL 2 or `docker compose up`")
        sys.exit(app(arguments, prog_name="smoothmark", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        if hasattr(error, "format_message"):  # A usage error.
            message, exit_code = error.format_message(), 2
            if message.startswith("Got unexpected extra argument"):  # The argument can be a key, so omit it.
                message = "unexpected extra argument: check for a missing flag, or an unquoted value with spaces"
        elif isinstance(error, SmoothmarkError | OSError):
            message, exit_code = str(error), 1
        elif isinstance(error, sqlite3.OperationalError):
            message, exit_code = f"cannot write the run's journal: {error}", 1
        else:
            raise
        print("Error:", escape_terminal_text(" ".join(message.split())), file=sys.stderr)
        sys.exit(exit_code)
