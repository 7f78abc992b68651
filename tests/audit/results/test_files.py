"""Loading the results of release 0.1.0, and comparing several runs."""

import json
import shutil

import pandas as pd
import pytest

from smoothmark_audit.api import audit, report
from smoothmark_audit.jobs.records import GenerationRecord, NullTextsRecord
from smoothmark_shared.errors import InputError
from support import ROOT, build_tiny_study


@pytest.fixture
def release_directory(tmp_path):
    return shutil.copytree(ROOT / "tests/data/release-1/audit", tmp_path / "released")


def test_format_1_results_and_job_records_load_with_their_metrics(release_directory):
    original_bytes = (release_directory / "results.json").read_bytes()
    results = report(release_directory)
    for old, new in zip(json.loads(original_bytes)["sources"], results.model_dump(mode="json")["sources"], strict=True):
        assert all(new[field] == old[field] for field in old.keys() - {"intervals", "per_text", "samples"})
    assert results.get_answer("editing").standing == "not tested"
    assert (release_directory / "results.json").read_bytes() == original_bytes
    assert len(pd.read_csv(release_directory / "per_text.csv")) == sum(source.texts for source in results.sources)
    records = [json.loads(path.read_text()) for path in (release_directory / "cells").iterdir()]
    assert all(
        (GenerationRecord if "status" in record else NullTextsRecord).model_validate(record).texts
        for record in records
        if "texts" in record
    )


def test_a_new_audit_keeps_every_released_field_and_the_old_results(release_directory, tiny):
    old = json.loads((release_directory / "results.json").read_text())
    assert audit(build_tiny_study(tiny), out=release_directory).cells_reused == 0
    new = json.loads((release_directory / "results.json").read_text())
    assert json.loads((release_directory / "earlier/results.json").read_text()) == old
    for get_section in (
        lambda document: document,
        lambda document: document["sources"][0],
        lambda document: document["settings"][0],
        lambda document: document["configuration"]["settings"][0],
    ):
        assert get_section(old).keys() <= get_section(new).keys()

    comparison = report(release_directory / "earlier", release_directory, out=release_directory / "both")
    assert [scenario.name for scenario in comparison.settings] == ["earlier", "released"]
    assert list(pd.read_csv(release_directory / "both/tables/comparison.csv")["Removal"])[1] == "not tested"


@pytest.mark.parametrize("content", [None, "[]", "{", '{"format_version": 1}', '{"format_version": 1, "answers": 3}'])
def test_invalid_results_file_is_named_in_the_error(tmp_path, content):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(InputError, match=r"results\.json"):
        report(tmp_path)
