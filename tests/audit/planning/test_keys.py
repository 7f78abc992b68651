"""Keys and noise seeds are hidden from the attacker, and repetitions are independent."""

import json
import stat

from typer.testing import CliRunner

from smoothmark.cli import app
from smoothmark_audit.api import audit
from smoothmark_audit.config import parse_study
from smoothmark_audit.planning.keys import plan_repetitions
from smoothmark_audit.planning.output_directory import get_job_cache_directory
from smoothmark_server.keys.registration import record_served_watermark
from smoothmark_server.watermarks.settings import WatermarkSettings
from support import build_tiny_study

KEY = 4481891911369680483


def derive_secrets(model, secret, **values):
    (scenario,) = parse_study(build_tiny_study(model, **values)).settings
    return [
        (repetition.scenario.key, repetition.private_seed)
        for repetition in plan_repetitions(scenario, secret, hide_seed=False)
    ]


def test_keys_and_noise_derive_from_the_secret_or_provided_key_and_not_the_seed(tiny):
    assert derive_secrets(tiny, 1) == derive_secrets(tiny, 1, seed=5)
    assert not set(*derive_secrets(tiny, 1)) & set(*derive_secrets(tiny, 2))
    assert derive_secrets(tiny, 1, key=KEY, key_repeats=3) == derive_secrets(tiny, 2, key=KEY, key_repeats=3)
    keys, noise_seeds = zip(*derive_secrets(tiny, 1, key=KEY, key_repeats=3, seed_repeats=2), strict=True)
    assert (keys[:2], len(set(keys)), len(set(noise_seeds))) == ((KEY, KEY), 3, 6)


def test_local_study_ignores_the_operators_stored_key(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SMOOTHMARK_KEY", str(KEY))
    record_served_watermark(WatermarkSettings(key=KEY), tiny)
    (tmp_path / "study.toml").write_text(
        "\n".join(f"{name} = {json.dumps(value)}" for name, value in build_tiny_study(tiny).items())
    )
    assert (
        CliRunner().invoke(app, ["audit", str(tmp_path / "study.toml"), "--out", str(tmp_path / "own")]).exit_code == 0
    )
    study_key_results = json.loads((tmp_path / "own/results.json").read_text())
    provided_key_results = audit(build_tiny_study(tiny), key=KEY, out=tmp_path / "given")
    assert (study_key_results["key_origin"], provided_key_results.key_origin) == ("study", "given")
    assert (
        study_key_results["sources"][0]["per_text"]["excess_z"] != provided_key_results.sources[0].per_text["excess_z"]
    )
    assert {is_green for sample in study_key_results["sources"][0]["samples"] for _, is_green in sample["pieces"]} == {
        True,
        False,
    }
    assert (
        provided_key_results.sources[0].samples,
        {score.text for score in provided_key_results.sources[0].scores},
    ) == ([], {None})

    secret = get_job_cache_directory(tmp_path / "own") / ".secret"
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    output_files = [path for path in (tmp_path / "own").rglob("*") if path.is_file()]
    assert not any(json.loads(secret.read_text())["secret"].encode() in path.read_bytes() for path in output_files)


def test_a_study_repeats_over_keys_and_seeds(tiny, tmp_path):
    (source,) = audit(build_tiny_study(tiny, texts=2, delta=5), key_repeats=3, seed_repeats=2, out=tmp_path).sources
    assert [(score.key_number, score.repeat) for score in source.scores[::2]] == [(n // 2, n) for n in range(6)]
    assert len({score.text for score in source.scores}) == source.intervals["excess_z"].n == 12
    assert source.ppr > 0.9  # Each text was scored under its own key.


def test_texts_are_added_until_the_interval_is_decisive(tiny, copier, tmp_path):
    study = build_tiny_study(tiny, **copier, texts=1, key=KEY)
    assert audit(study, out=tmp_path).get_answer("removal").outcome == "inconclusive"
    results = audit(study, max_texts=64, out=tmp_path)
    assert results.get_answer("removal").outcome == "removed"
    assert [score.index for score in results.sources[0].scores] in [list(range(2**n)) for n in range(1, 6)]
