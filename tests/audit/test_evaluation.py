"""Sweeps, curves, tasks and the ranking."""

import csv
import json
import math
from decimal import Decimal

import numpy as np
import pytest
from typer.testing import CliRunner

import smoothmark
from smoothmark.cli import app
from smoothmark_audit.api import load_study
from smoothmark_audit.config import parse_study
from smoothmark_audit.prompt_sets import read_prompts
from smoothmark_audit.results.ranking import compute_ranks
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_audit.tasks import find_last_number, read_task
from smoothmark_shared.errors import InputError
from support import KEY, ROOT, build_tiny_study

TABLES = ("ranking", "detection-by-length", "roc", "detection-by-quality", "robustness", "task", "diversity")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_table(directory, name):
    with (directory / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_lists_are_swept_unless_the_setting_takes_a_list():
    config = {"keys": [11, 22, 33], "ngram_len": [3, 5]}
    document = {"watermark": "synthid", "watermark_config": config, "temperature": [0.7, 1], "edits": ["swap", "typos"]}
    scenarios = parse_study(document).settings
    assert [(scenario.temperature, scenario.watermark_config["ngram_len"]) for scenario in scenarios] == [
        (0.7, 3), (0.7, 5), (1, 3), (1, 5),
    ]  # fmt: skip
    assert scenarios[1].name == "temperature 0.7, ngram_len 5"
    assert all(list(scenario.watermark_config["keys"]) == [11, 22, 33] and scenario.evaluate for scenario in scenarios)
    assert [scenario.name for scenario in parse_study({"key": [123456, 654321]}).settings] == ["key #1", "key #2"]
    assert len(parse_study({"delta": [1, 2]}, {"delta": 3}).settings) == 1


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"delta": []}, "delta: a sweep"),
        ({"delta": [1, -1]}, "delta"),
        ({"seed": list(range(100)), "texts": list(range(1, 100))}, "9,900 combinations"),
        ({"edit_rates": [0.1, 2]}, "edit_rates"),
        ({"false_positive_rate": [0.01, 0.5]}, "false_positive_rate"),
    ],
)
def test_invalid_sweep_names_its_cause(document, cause):
    with pytest.raises(InputError, match=cause):
        parse_study(document)


def test_compare_preset_attacks_one_strength_of_each_scheme():
    scenarios = load_study(None, "compare", (), {}).settings
    assert (len(scenarios), sum("forge" in scenario.sources for scenario in scenarios)) == (18, 6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so $1,234.50.", "1234.5"),
        ("10-3", "3"),
        ("it is -3", "-3"),
        ("1,2,3", "3"),
        ("2+2\n#### 4", "4"),
        (".5", ".5"),
    ],
)
def test_last_number(text, expected):
    assert find_last_number(text) == Decimal(expected)


def test_task_grading(tmp_path):
    def load_task(*answers):
        rows = [{"question": "Q"} | ({} if answer is None else {"answer": answer}) for answer in answers]
        return read_task(Scenario(task=write_rows(tmp_path / "task.jsonl", rows)))

    numeric, exact = load_task("3 + 4 = 7\n#### 7", 0), load_task("Paris", "7")
    assert [numeric.grade_completion(0, text) for text in ("3 + 4 is 7.0.", "7, or 8", "")] == [True, False, False]
    assert numeric.grade_completion(1, "It is 0.")
    assert [exact.grade_completion(0, text) for text in (" Paris\nQ:", "Paris, Texas", "")] == [True, False, False]
    assert load_task(None).grade_completion(0, "pass") is None
    with pytest.raises(InputError, match=r"line 2.*expected an answer"):
        load_task("Paris", None)
    for answer in ("2,5", "1 234", "1.234E+03", "(3)", "3-"):
        with pytest.raises(InputError, match=r"line 2.*ambiguous"):
            load_task("1,234", answer)


def test_overlapping_intervals_share_a_rank_and_untested_has_none():
    assert compute_ranks([(0.8, 1), (0.7, 0.9), None, (0.1, 0.3), (math.inf, math.inf)]) == [2, 2, None, 4, 1]


def test_compare_preset_has_a_distinct_prompt_for_each_text():
    """A deterministic scheme would answer a repeated prompt with the same text, which is no new sample."""
    scenario = load_study(None, "compare", (), {}).settings[0]
    assert len({row.text for row in read_prompts(scenario.prompts)}) >= scenario.texts


def test_auroc_interval_covers_the_true_value():
    rng, is_positive = np.random.default_rng(0), np.arange(60) < 30
    estimates = [intervals.estimate_auroc(rng.normal(size=60) + 2 * is_positive, is_positive) for _ in range(200)]
    assert np.mean([estimate.low <= 0.9214 <= estimate.high for estimate in estimates]) > 0.93
    assert intervals.estimate_auroc(is_positive * 1.0, is_positive).low < 0.97


@pytest.mark.slow
def test_study_writes_every_table_from_shared_texts(tiny, tmp_path):
    task = write_rows(tmp_path / "task.jsonl", [{"task_id": "T/0", "prompt": "One and one", "answer": 2, "test": "x"}])
    study = build_tiny_study(tiny, delta=[6, 0], edits=["delete"], edit_rates=[0.1, 0.9], measure_meaning=False)
    study |= {"false_positive_rate": [0.001, 0.05], "task": task, "task_max_tokens": 8, "texts": 24}
    study |= {"repeated_requests": 3, "attack_sweep": "first", "watermark": "keyed", "key": KEY, "show_samples": True}
    results = smoothmark.audit(study, out=(out := tmp_path / "out"))
    # Each strength has a control, an edit and a task job. Repeated requests and 3 unwatermarked jobs run once.
    assert results.cells_run == 2 * 3 + 1 + 3
    strong, unwatermarked = results.settings
    null_auroc = unwatermarked.evaluation.detection[-1].auroc
    assert null_auroc.high < strong.evaluation.detection[-1].auroc.low
    curve = [point.flagged for point in strong.evaluation.detection if point.false_positive_rate == 0.001]
    assert curve == [length.flagged for length in strong.lengths]
    assert all((out / "tables" / f"{name}.tex").exists() and read_table(out, name) for name in TABLES)
    assert all(list((out / "figures").glob(f"{name}*.pdf")) for name in TABLES)
    assert [row["Rate"] for row in read_table(out, "robustness")][:3] == ["0.0", "0.1", "0.9"]
    ranking = read_table(out, "ranking")
    assert [(row["Detection rank"], row["Forgery"], row["Forgery rank"]) for row in ranking] == [
        ("1", "not tested", ""),
        ("2", "not tested", ""),
    ]
    row = json.loads((out / "tables/task-1-watermarked.jsonl").read_text())
    assert (row["task_id"], row["test"], bool(row["completion"])) == ("T/0", "x", True)
    assert smoothmark.report(out).settings[0].evaluation == strong.evaluation


def test_compare_preset_evaluates_an_external_scheme(tiny, tmp_path):
    task = write_rows(tmp_path / "task.jsonl", [{"task_id": "T/0", "prompt": "def add(a, b):\n"}])
    config = json.dumps({"sequence_length": 64, "max_tokens": 64, "permutations": 49})
    arguments = ["audit", "--preset", "compare", "--watermark", f"{ROOT}/examples/exp_edit.py:ExpEdit", "--model", tiny]
    arguments += ["--watermark-config", config, "--reference", "none", "--task", task, "--out", str(tmp_path / "out")]
    sizes = f"--key {KEY} --texts 4 --max-tokens 64 --task-max-tokens 4 --temperature 1 --edits none --workers 1"
    rates = "--repeated-requests 0 --sources watermarked --false-positive-rate 0.05 --false-positive-rate 0.001"
    result = CliRunner().invoke(app, [*arguments, *sizes.split(), *rates.split()])
    assert result.exit_code == 0, result.output
    reachable, unreachable = read_table(tmp_path / "out", "detection-by-length")[-2:]
    assert (reachable["Flagged"], unreachable["Flagged"]) == ("1.0", "")
    assert "cannot reach" in unreachable["Note"]
    shortest = read_table(tmp_path / "out", "detection-by-length")[0]
    assert (shortest["AUROC"], shortest["Note"]) == ("", "too short to test")
    # Under a key that the user gave, no file holds a watermarked text.
    assert [path.name for path in (tmp_path / "out/tables").glob("*.jsonl")] == ["task-1-unwatermarked.jsonl"]
