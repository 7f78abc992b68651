"""The `detect` command, and its CSV and HTML output."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from documents import build_docx, build_pdf, generate_watermarked_text, get_human_text
from smoothmark.cli import app
from smoothmark.cli.output_files import write_output
from support import KEY, TARGET, require_program

INJECTION_PAYLOAD = "=1+1<img src=x onerror=alert(1)>\x1b[2J\nforged.txt: fine"


def run_detect(*arguments, **options):
    settings = ["--model", TARGET, "--watermark", "2gram", "--key", KEY]
    return CliRunner().invoke(app, ["detect", *map(str, [*arguments, *settings])], **options)


@pytest.fixture(scope="module")
def directory_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("detect")
    (input_directory := output_directory / "essays").mkdir()
    (input_directory / "a.docx").write_bytes(
        build_docx(get_human_text(900), generate_watermarked_text(), get_human_text(900, 900))
    )
    (input_directory / "b.pdf").write_bytes(b"%PDF-1.4 broken")
    (input_directory / "c.pdf").write_bytes(build_pdf(generate_watermarked_text()))
    (input_directory / "d.jsonl").write_text(
        json.dumps(
            {"id": INJECTION_PAYLOAD, "text": f"{generate_watermarked_text()} </mark>{INJECTION_PAYLOAD}{'x' * 300}"}
        )
    )
    (input_directory / "e.html").write_text(f"<p>{get_human_text(300)}")
    return output_directory, run_detect(
        input_directory, "--csv", output_directory / "verdicts.csv", "--html", output_directory / "verdicts.html"
    )


def test_output_has_one_line_per_document_and_unreadable_file_fails_the_command(directory_run):
    _, result = directory_run
    expected = ["Part of this text", "Not tested", "text is watermarked", "is watermarked", "no evidence of this"]
    assert all(phrase in line for phrase, line in zip(expected, result.stdout.splitlines(), strict=True))
    assert f"2gram, γ 0.5, tokenizer {TARGET}" in result.stdout and "\x1b" not in result.stdout
    assert str(result.exception).startswith("1 of 5 documents were not tested")


def test_csv_loads_in_pandas_and_escapes_formulas(directory_run):
    table = pd.read_csv(directory_run[0] / "verdicts.csv")
    assert table.finding.tolist() == ["watermarked", "not read", "watermarked", "watermarked", "no evidence"]
    assert table.id[3] == f"'{INJECTION_PAYLOAD}" and table.z[2] > 8


def test_html_highlights_passages_fits_narrow_viewport_and_omits_token_classes(directory_run):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        page.goto((directory_run[0] / "verdicts.html").as_uri())
        passage = page.locator("article", has_text="a.docx").locator("mark").first
        assert generate_watermarked_text()[100:-100] in passage.inner_text()
        assert page.locator("tbody tr").count() == 5
        assert "Partly watermarked" in page.locator("tr", has_text="a.docx").inner_text()
        assert page.locator("img, .green, .red").count() == 0
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_stdin_is_parsed_as_document_rows_or_lines():
    def detect_stdin(stdin_text, *flags):
        rows = map(json.loads, run_detect("--json", *flags, input=stdin_text).stdout.splitlines())
        return [
            (row["id"], row["watermarked"], [(span["start"], span["end"]) for span in row["spans"]]) for row in rows
        ]

    full_span = [(0, len(generate_watermarked_text()))]
    assert detect_stdin(generate_watermarked_text()) == [("standard input", True, full_span)]
    assert detect_stdin(json.dumps({"id": 7, "text": generate_watermarked_text()}), "-") == [(7, True, full_span)]
    assert [row[1] for row in detect_stdin(f"{generate_watermarked_text()}\n{get_human_text(200)}", "--lines")] == [
        True,
        False,
    ]


def test_colour_flag_shows_token_classes_and_input_is_not_overwritten(tmp_path):
    (essay := tmp_path / "essay.html").write_text(generate_watermarked_text())
    assert (
        "would write over" in str(run_detect(essay, "--html", essay).exception)
        and essay.read_text() == generate_watermarked_text()
    )
    for _ in range(2):
        result = run_detect(essay, "--colour", "--html", tmp_path / "page.html", "--csv", tmp_path / "table.csv")
        assert result.exit_code == 0 and "\x1b[32m" in result.stdout
    page = (tmp_path / "page.html").read_text()
    assert 'class="green"' in page and str(KEY) not in page + result.output


def test_outputs_are_written_through_pipes_and_symlinks(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link.html").symlink_to(tmp_path / "target.html")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run_detect("--csv", pipe, "--html", link, "--colour", input=generate_watermarked_text()).exit_code == 0
        assert pd.read_csv(reader).finding.tolist() == ["watermarked"]
    assert pipe.is_fifo() and link.is_symlink()
    assert 'class="green"' in link.read_text() and link.stat().st_mode & 0o777 == 0o600


def test_redirected_standard_output_is_appended_to(capfd):
    print("verdict")
    write_output(Path("/dev/stdout"), b"table", private=False)
    assert capfd.readouterr().out == "verdict\ntable"


def test_conflicting_output_paths_are_refused(tmp_path):
    table = tmp_path / "table.csv"
    (link := tmp_path / "link").symlink_to(table)
    assert "the same file" in str(
        run_detect("--csv", table, "--html", link, input=generate_watermarked_text()).exception
    )
    assert run_detect("--csv", table, input=generate_watermarked_text()).exit_code == 0
    for arguments in ([table], ["--calibrate", table]):
        assert "is an input" in str(run_detect(*arguments, "--csv", link).exception)
    table.write_bytes(annotated := table.read_bytes().replace(b'"source"', b'"source","notes"'))
    assert "not an earlier result" in str(run_detect("--csv", table, input=generate_watermarked_text()).exception)
    assert table.read_bytes() == annotated


def test_invalid_rows_are_not_read_and_the_others_are_tested():
    lines = [
        '{"id": "a", "text": null}',
        json.dumps({"text": generate_watermarked_text()}),
        '{"text": 7}',
        '{"text": "trunc',
    ]
    result = run_detect("--json", input="\n".join(lines))
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert [row["finding"] for row in rows] == ["not read", "watermarked", "not read", "not read"]
    assert rows[0]["id"] == "a" and str(result.exception).startswith("3 of 4 documents were not tested")
