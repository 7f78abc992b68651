"""Help texts and error reporting of the CLI."""

import os
import re
import sys

import pytest
import typer

from smoothmark.cli import app, main
from support import run_cli


def test_windows_error_names_the_supported_platforms(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["smoothmark", "probe"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "platform", "win32")
        main()
    (message,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 1
    assert all(name in message for name in ("Linux", "macOS", "WSL"))


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_has_examples_and_imports_no_heavy_dependency(command):
    process = run_cli(*command.split(), "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"  smoothmark {command}" in process.stdout
    assert not re.search(r"\| +(torch|numpy|transformers|fastapi)$", process.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate", "--prompts"),
        ("serve --gamma 3", "gamma"),
        ("serve --backend vllm", "backend"),
        ("serve --host 0.0.0.0", "--api-key"),
        ("detect missing.jsonl", "missing.jsonl"),
        ("detect missing\x1b[2J.jsonl", "missing\ufffd[2J.jsonl"),
        ("audit --preset table9", "table1"),
    ],
)
def test_error_is_one_line_that_names_the_cause(arguments, cause, tmp_path):
    process = run_cli(*arguments.split(), cwd=tmp_path)
    assert process.returncode != 0
    assert len(process.stderr.splitlines()) == 1
    assert cause in process.stderr
