"""Only files that smoothmark wrote and that are unchanged are replaced, and no output file holds a secret."""

import json
import re
import shutil
from datetime import UTC, datetime
from xml.etree import ElementTree

import pandas as pd
import pytest
from typer.testing import CliRunner

from smoothmark.cli import app
from smoothmark_audit.api import audit, report
from smoothmark_audit.planning.output_directory import get_job_cache_directory
from smoothmark_audit.results import output_files
from smoothmark_audit.results.output_files import MANIFEST, write_report_files
from smoothmark_server.policy import ApiPolicy
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console
from support import KEY, ROOT, build_tiny_study, start_server

ESCAPE_SEQUENCE = "\x1b]0;title\x07\x9b2J"


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", ["guard.toml", "report.html", "per_text.csv", "results.json", "study.json"])
def test_an_audit_refuses_a_users_file_before_it_runs(tiny, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}, which smoothmark did not write"):
        audit(build_tiny_study(tiny), out=tmp_path)
    assert read_tree(tmp_path) == {tmp_path / name: b"mine"}


def test_a_report_refuses_a_users_table(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/comparison.csv").write_text("mine")
    with pytest.raises(InputError, match=r"tables/comparison\.csv"):
        report(ROOT / "tests/data/release-1/audit", out=tmp_path)
    assert list(read_tree(tmp_path).values()) == [b"mine"]


def test_only_unchanged_files_are_replaced_or_deleted(tmp_path):
    write_report_files(tmp_path, dict.fromkeys(["guard.toml", "tables/stale.csv", "tables/edited.csv"], b"first"))
    for name in ("tables/edited.csv", "tables/own.csv"):
        (tmp_path / name).write_text("mine")
    write_report_files(tmp_path, {"guard.toml": b"second"})
    assert sorted(path.name for path in (tmp_path / "tables").iterdir()) == ["edited.csv", "own.csv"]
    assert (tmp_path / "guard.toml").read_text() == "second"
    (tmp_path / "guard.toml").write_text("mine")
    with pytest.raises(InputError, match="changed since"):
        write_report_files(tmp_path, {"report.html": b"third", "guard.toml": b"third"})
    assert not (tmp_path / "report.html").exists()


def test_an_interrupted_write_leaves_every_file_replaceable(tmp_path, monkeypatch):
    def write_only_the_policy(path, content):
        if path.name != "guard.toml":
            raise KeyboardInterrupt
        path.write_bytes(content)

    write_report_files(tmp_path, dict.fromkeys(["guard.toml", "report.html"], b"first"))
    with monkeypatch.context() as patch:
        patch.setattr(output_files, "write_atomically", write_only_the_policy)
        with pytest.raises(KeyboardInterrupt):
            write_report_files(tmp_path, dict.fromkeys(["guard.toml", "report.html"], b"second"))
    write_report_files(tmp_path, dict.fromkeys(["guard.toml", "report.html"], b"third"))
    assert (tmp_path / "report.html").read_text() == "third"


def test_a_manifest_cannot_delete_a_file_outside_its_directory(tmp_path):
    write_report_files(tmp_path, {"guard.toml": b"outside"})
    (tmp_path / "inner/tables").mkdir(parents=True)
    manifest = (tmp_path / MANIFEST).read_text().replace("guard.toml", "tables/../../guard.toml")
    (tmp_path / "inner" / MANIFEST).write_text(manifest)
    write_report_files(tmp_path / "inner", {})
    assert (tmp_path / "guard.toml").exists()


def test_report_under_a_provided_key_holds_no_secret_and_resumes_after_a_move(tiny, tmp_path):
    first = audit(build_tiny_study(tiny), key=KEY, out=tmp_path / "first")
    cache_directory = get_job_cache_directory(tmp_path / "first")
    records = [json.loads(path.read_text()) for path in cache_directory.glob("*.json")]
    secrets = [json.loads((cache_directory / ".secret").read_text())["secret"], str(KEY)]
    secrets += [
        max(re.findall(r"[\w ]+", text["text"]), key=len) for record in records for text in record.get("texts", ())
    ]
    published_bytes = b"".join(read_tree(tmp_path / "first").values())
    assert len(secrets) == 2 + 6
    assert [secret for secret in secrets if secret.encode() in published_bytes] == []
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    assert audit(build_tiny_study(tiny), key=KEY, out=moved).cells_reused == first.cells_run


def test_an_endpoints_report_has_a_date_and_none_of_our_servers_defaults(tiny, tmp_path):
    started_at = datetime.now(UTC).replace(microsecond=0)
    with start_server(tiny, gamma=0.25, delta=6, max_logprobs=3) as server:
        settings = {"target": None, "url": server.url, "watermark": "unigram", "gamma": 0.25, "key": KEY}
        results = audit(build_tiny_study(tiny, **settings), out=tmp_path)
    (configured,) = results.configuration["settings"]
    assert not configured.keys() & {*ApiPolicy.model_fields, "delta"}
    assert (configured["gamma"], results.settings[0].delta) == (0.25, None)
    assert started_at <= results.finished_at <= datetime.now(UTC)
    assert f"{results.finished_at:%Y-%m-%d %H:%M} UTC" in (tmp_path / "report.html").read_text()


def test_control_characters_stay_text_and_computed_queries_are_labelled(tiny, tmp_path, capsys):
    settings = [{"name": ESCAPE_SEQUENCE}, {"name": "other", "sources": ["watermarked"]}]
    output_directory = tmp_path / f"out{ESCAPE_SEQUENCE}"
    study = build_tiny_study(tiny, sources=["average"], texts=2, max_tokens=24, settings=settings)
    source = audit(study, out=output_directory).sources[0]
    console.print(output_directory.name, f"{output_directory}")
    printed = CliRunner().invoke(app, ["report", str(output_directory)]).stdout + capsys.readouterr().err
    latex = "".join(path.read_text() for path in output_directory.glob("tables/*.tex"))
    assert not set(printed + latex) & set("\x1b\x07\x9b")
    assert r"\textbackslash{}x1b" in latex
    assert all(ElementTree.parse(path) for path in output_directory.glob("figures/*.svg"))
    for name in ("removal", "sources-1"):
        row = pd.read_csv(output_directory / f"tables/{name}.csv").iloc[0]
        assert row["Queries sent"] == source.ledger["queries"] < row["Queries computed"] == source.queries
