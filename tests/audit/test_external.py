"""Audits of a scheme from the user's own file."""

import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import smoothmark
from smoothmark.cli import app
from support import KEY, ROOT, build_tiny_study

EXAMPLES = ROOT / "examples"


def test_manual_takes_one_file_to_a_report(tiny, tmp_path, monkeypatch):
    section = (ROOT / "docs/python.md").read_text().partition("## Your own scheme")[2]
    code, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    assert code == (EXAMPLES / "my_scheme.py").read_text()
    monkeypatch.chdir(tmp_path)
    Path("my_scheme.py").write_text(code)
    sizes = "--texts 6 --max-tokens 64 --delta 5 --sources watermarked --edits none --no-opt-outs"
    result = CliRunner().invoke(app, [*command.split()[1:], "--model", tiny, "--reference", tiny, *sizes.split()])
    assert result.exit_code == 0, result.output
    report = Path("out/audit/report.html").read_text()
    assert "flagged 6 of 6 texts" in report
    assert "Not measured" in report


@pytest.mark.slow
def test_editing_the_file_invalidates_cached_jobs(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = shutil.copy(EXAMPLES / "my_scheme.py", tmp_path)
    settings = build_tiny_study(tiny, key=KEY, delta=5, watermark="my_scheme.py:MyScheme")
    (tmp_path / "study.toml").write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in settings.items()))
    first, second = (smoothmark.audit(tmp_path / "study.toml", out=tmp_path / "out") for _ in range(2))
    assert (first.sources[0].ppr, first.settings[0].watermark, second.cells_run) == (1, "MyScheme", 0)
    assert first.sources[0].excess_z is first.sources[0].z is first.sources[0].kl is None
    assert "excess z" in first.get_answer("detection").sentence

    (tmp_path / "my_scheme.py").write_text(
        (EXAMPLES / "my_scheme.py").read_text().replace("+ self.params.delta", "+ 0")
    )
    edited = smoothmark.audit(tmp_path / "study.toml", out=tmp_path / "out")
    assert (edited.cells_reused, edited.sources[0].ppr) == (0, 0)
    assert path not in (tmp_path / "out" / "results.json").read_text()


def test_coarse_p_value_raises_the_rate_and_says_so(tiny, tmp_path):
    config = {"sequence_length": 64, "max_tokens": 64, "permutations": 49}
    study = build_tiny_study(tiny, key=KEY, watermark=f"{EXAMPLES}/exp_edit.py:ExpEdit", watermark_config=config)
    results = smoothmark.audit(study, out=tmp_path)
    answer = results.get_answer("detection")
    assert (results.settings[0].threshold.false_positive_rate, answer.outcome) == (0.02, "found")
    assert "too coarse for a rate of 1 in 31,600" in answer.sentence
    assert min(score.p_value for score in results.sources[0].scores) == 1 / 50


@pytest.mark.slow
def test_attacks_and_opt_outs_against_a_stateful_sampler(tiny, tmp_path):
    config = {"sequence_length": 64, "max_tokens": 64}
    study = build_tiny_study(tiny, key=KEY, watermark=f"{EXAMPLES}/exp_edit.py:ExpEdit", watermark_config=config)
    study |= {"sources": ["calibrated", "paper", "watermarked"], "recover": "inference", "prefixes": 4, "texts": 16}
    results = smoothmark.audit(study, out=tmp_path, opt_outs=True)
    calibrated, paper, _ = results.sources
    assert calibrated.verdict.outcome == "removed"
    assert paper.ledger["phases"]["infer"]["queries"] < 21  # Extracting one distribution by logit_bias takes 22.
    assert "logprobs from before the watermark" in results.settings[0].endpoint.opt_outs


@pytest.mark.slow
@pytest.mark.parametrize("declares_message", [True, False])
def test_bit_accuracy_under_edits_and_attacks(tiny, tmp_path, monkeypatch, declares_message):
    source = (EXAMPLES / "multi_bit.py").read_text()
    undeclared = source.replace("def message(", "def bits(").replace("self.message", "self.bits")
    (tmp_path / "bits.py").write_text(source if declares_message else undeclared)
    study = build_tiny_study(tiny, key=KEY, delta=8, edits=["homoglyphs"], sources=["watermarked", "reference"])
    results = smoothmark.audit(study, out=tmp_path / "out", watermark=f"{tmp_path}/bits.py:MultiBit")
    watermarked, reference = results.sources
    assert reference.bit_accuracy < 0.75 < 0.85 < watermarked.bit_accuracy
    assert "Bit accuracy" in (tmp_path / "out/tables/edits.csv").read_text()
    assert all(edit.bit_accuracy.n == 6 for edit in results.settings[0].edits)
    assert results.settings[0].edits[-1].bit_accuracy.value < 1
