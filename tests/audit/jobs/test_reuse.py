"""A cached job is reused exactly when none of its inputs has changed."""

import importlib
import os
import shutil
import sys

import pytest

from smoothmark_attacker.registry import METHODS
from smoothmark_audit.api import audit
from smoothmark_audit.jobs.store import compute_job_id
from smoothmark_audit.planning.output_directory import get_job_cache_directory
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_shared.errors import InputError
from support import build_tiny_study, create_small_scenario

PLUG_IN = """
from smoothmark_attacker.removal.smoothing import SmoothingAttack

class Mine(SmoothingAttack):
    strength = {}
"""


def get_job_id(source, model, secret=1, **values):
    scenario = create_small_scenario(target=model, reference=model, sources=[source], **values)
    return compute_job_id(ScenarioPlan(scenario, secret, show_samples=False).batches[source][0].job, secret)


def test_rerun_runs_only_missing_jobs_and_refuses_other_settings(tiny, tmp_path, capsys):
    study = build_tiny_study(tiny, sources=["watermarked", "reference"])
    first = audit(study, out=tmp_path)
    max(get_job_cache_directory(tmp_path).glob("*.json"), key=lambda path: path.stat().st_mtime_ns).unlink()
    rerun = audit(study, out=tmp_path)
    assert (rerun.cells_reused, rerun.cells_run) == (2, 1)
    assert [source.scores for source in rerun.sources] == [source.scores for source in first.sources]
    assert "Reused 2 jobs and ran 1." in capsys.readouterr().err
    with pytest.raises(InputError, match="another study"):
        audit(study, delta=3, out=tmp_path)


@pytest.mark.parametrize(
    ("source", "change", "is_same_id"),
    [
        ("calibrated", {"key": 5}, False),
        ("calibrated", {"secret": 2}, False),
        ("calibrated", {"max_logprobs": 5}, False),
        ("calibrated", {"guard_policy": {}}, False),
        ("calibrated", {"key_count": 2}, False),
        ("calibrated", {"offset": 3, "name": "other", "threshold_texts": 200}, True),
        ("paper", {"offset": 3}, False),
        ("paraphrase", {"max_logprobs": 5}, True),
        ("watermarked", {"unmarked_tokens": 5}, False),
        ("reference", {"quota": 5}, True),
    ],
)
def test_job_id_depends_only_on_relevant_fields(tiny, source, change, is_same_id):
    assert (get_job_id(source, tiny) == get_job_id(source, tiny, **change)) == is_same_id


def test_job_id_depends_on_plugin_code_and_inherited_options(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHODS._paths, "mine", "my_attack:Mine")
    job_ids = set()
    for strength in (1, 22):
        (tmp_path / "my_attack.py").write_text(PLUG_IN.format(strength))
        importlib.invalidate_caches()
        job_ids |= {get_job_id("mine", tiny, offset=offset) for offset in (0, 3)}
        scenario = create_small_scenario(target=tiny, reference=tiny, sources="all")
        assert "mine" in ScenarioPlan(scenario, 0, show_samples=False).batches
        del sys.modules["my_attack"]
    assert len(job_ids) == 4


def test_job_id_changes_when_model_files_change(tiny, tmp_path):
    model_copy = shutil.copytree(tiny, tmp_path / "model")
    original_id = get_job_id("watermarked", str(model_copy))
    assert get_job_id("watermarked", str(model_copy)) == original_id
    os.utime(model_copy / "model.safetensors")
    assert get_job_id("watermarked", str(model_copy)) != original_id
