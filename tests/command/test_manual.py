"""The manual's commands and links."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import smoothmark
from smoothmark.cli import app
from support import ROOT, TARGET

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)


def extract_commands(block):
    """Return the arguments of each `smoothmark` command, up to any pipe or redirection."""
    return [
        shlex.split(line, comments=True) for line in re.findall(r"(?:^| )smoothmark ([^|<>&\n]+)", block, re.MULTILINE)
    ]


@parametrize_pages
def test_documented_commands_parse(page):
    for name, *arguments in extract_commands("\n".join(extract_shell_blocks(page))):
        assert COMMANDS[name].make_context(name, arguments).params


@parametrize_pages
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


def test_tutorial_watermarks_attacks_and_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tutorial,) = [block for block in extract_shell_blocks(ROOT / "docs/install.md") if "smoothmark probe" in block]
    prompt, file = re.match(r'echo "(.*)" > (\S+)', tutorial).groups()
    Path(file).write_text(prompt)
    with smoothmark.serve(model=TARGET, key=6364136223846793005) as server:
        for arguments in extract_commands(tutorial):
            takes_url = any(parameter.name == "url" for parameter in COMMANDS[arguments[0]].params)
            result = CliRunner().invoke(app, [*arguments, *["--url", server.url] * takes_url], catch_exceptions=False)
            assert result.exit_code == 0, result.output
    watermarked_line, attacked_line, edited_line = (
        line for line in result.stdout.splitlines() if "texts.jsonl" in line
    )
    assert "is watermarked" in watermarked_line
    assert "no evidence" in attacked_line
    assert "is watermarked" in edited_line
