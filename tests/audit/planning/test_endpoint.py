"""Audits of a running server, with and without the guard."""

import json
import pickle

import httpx
import pytest

from smoothmark_audit.api import audit, estimate
from smoothmark_audit.config import parse_study
from smoothmark_audit.planning.endpoint_check import WatermarkNotFound
from smoothmark_audit.planning.output_directory import get_job_cache_directory
from smoothmark_audit.results.gates import list_gate_failures
from smoothmark_audit.study import plan_scenarios
from smoothmark_server.guard import GuardPolicy
from smoothmark_server.keys.registration import record_served_watermark
from smoothmark_server.serve import build_engine, serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.settings import WatermarkSettings
from support import HUMAN_TEXT, build_tiny_study, start_proxy, start_server

KEY = 4481891911369680483


def build_endpoint_study(model, url, **values):
    return build_tiny_study(model, target=None, url=url, **values)


def test_endpoint_audit_uses_stored_settings_and_publishes_no_secret(tiny, tmp_path, capsys):
    record_served_watermark(WatermarkSettings(watermark="2gram", gamma=0.25, key=KEY), tiny)
    (tmp_path / "human.txt").write_text("\n".join(HUMAN_TEXT[start : start + 400] for start in range(0, 48_000, 400)))
    with start_server(tiny, "2gram", KEY, 0.25, 6) as server:
        study = build_endpoint_study(
            tiny, server.url, sources="watermarked,reference", human_texts=str(tmp_path / "human.txt")
        )
        study["false_positive_rate"] = 0.01
        expected = estimate(study)
        assert server.get_usage()["queries"] == 0
        results = audit(study, out=tmp_path / "out")
        (scenario,), query_count = results.settings, server.get_usage()["queries"]
        second_results = audit(study, out=tmp_path / "elsewhere")
    assert query_count == scenario.endpoint.queries + sum(source.queries for source in results.sources)
    assert query_count / 2 < expected.queries < query_count * 2
    assert expected.sentence in capsys.readouterr().err
    assert (scenario.watermark, scenario.threshold.basis, scenario.control.excess_z) == ("2gram", "human", None)
    # The reference's texts are independent of the published seed, so their scores cannot test a key.
    assert second_results.sources[1].per_text["z"] != results.sources[1].per_text["z"]
    published_text = b"".join(path.read_bytes() for path in (tmp_path / "out").glob("*.*") if path.is_file()).decode()
    records = [json.loads(path.read_text()) for path in get_job_cache_directory(tmp_path / "out").glob("*.json")]
    assert not any(secret in published_text for secret in (str(KEY), str(KEY % 2**32), 'class="green"', '"pieces"'))
    assert not any(json.dumps(text["text"])[1:30] in published_text for record in records for text in record["texts"])


def test_endpoint_audit_finds_the_variant(tiny, tmp_path):
    config = {"hashing_key": KEY, "bias": 8}
    served_config = config | {"generator_device": "cuda"}
    engine = build_engine(ServerSettings(model=tiny, watermark="transformers", watermark_config=served_config))
    with serve_engine(engine) as url:
        study = build_endpoint_study(tiny, url, watermark="transformers", watermark_config=config, key=None)
        (scenario,) = audit(study | {"sources": "watermarked"}, out=tmp_path).settings
    assert (scenario.name, scenario.weaknesses) == ("generator_device cuda", [])
    assert scenario.control.ppr >= 0.5  # The tiny tokenizer splits many texts differently when they are read.


@pytest.mark.parametrize(
    ("wrong_settings", "message"),
    [
        ({"key": 5, "watermark": "2gram"}, "key is not the server's"),
        ({"watermark": "3gram", "key": KEY}, r"key file \(2gram"),
    ],
)
def test_no_attack_runs_unless_the_watermark_is_detected(tiny, tmp_path, wrong_settings, message):
    record_served_watermark(WatermarkSettings(watermark="2gram", key=KEY), tiny)
    with start_server(tiny, "2gram", KEY, delta=6) as server:
        with pytest.raises(WatermarkNotFound, match=message):
            audit(
                build_endpoint_study(tiny, server.url, sources=["calibrated"], texts=12, **wrong_settings), out=tmp_path
            )
        assert server.get_usage()["queries"] < 12 * 64 + 100
        assert not (tmp_path / "results.json").exists()
        assert audit(build_endpoint_study(tiny, server.url), out=tmp_path).settings[0].watermark == "2gram"


def test_jobs_are_reused_only_while_the_endpoint_fingerprint_is_unchanged(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SMOOTHMARK_KEY", str(KEY))
    with (
        start_server(tiny, key=KEY) as first,
        start_server(tiny, key=KEY, max_logprobs=5) as stricter,
        start_server(tiny, key=7) as rekeyed,
    ):
        upstream = [first]

        def forward_to_upstream(path, body, _):
            reply = httpx.request("POST" if body else "GET", upstream[0].root + path, json=body)
            return reply.status_code, reply.json(), {}

        with start_proxy(first.url, forward_to_upstream) as url:
            study = build_endpoint_study(tiny, url, watermark="unigram")
            assert [audit(study, out=tmp_path).cells_reused for _ in range(2)] == [0, 1]
            upstream[0] = stricter
            assert audit(study, out=tmp_path).cells_reused == 0
            upstream[0] = rekeyed
            with pytest.raises(WatermarkNotFound):
                audit(study, out=tmp_path)


def test_pickled_job_holds_the_key_and_its_repr_does_not(tiny):
    record_served_watermark(WatermarkSettings(key=KEY), tiny)
    (plan,) = plan_scenarios(parse_study(build_endpoint_study(tiny, "http://127.0.0.1:1/v1")), secret=1)
    (job,) = pickle.loads(pickle.dumps(plan.plan_control("")))
    assert job.scenario.key == KEY
    assert str(KEY) not in repr(job)


def test_guard_search_selects_the_least_restrictive_policy(tiny, tmp_path):
    with start_server(tiny, key=KEY, delta=4, logprobs_mode="raw") as server:
        study = build_endpoint_study(
            tiny,
            server.url,
            watermark="unigram",
            key=KEY,
            show_samples=True,
            sources=["resample"],
            texts=12,
            max_tokens=48,
            false_positive_rate=0.01,
        )
        results = audit(study, guard=True, out=tmp_path)
    assert [(scenario.name, scenario.removal.outcome) for scenario in results.settings] == [
        ("without the guard", "removed"),
        ("with the guard", "not tested"),
        ("guard: opt-outs closed", "removed"),
        ("guard: no bias", "removed"),
        ("guard: no logprobs or bias", "not tested"),
    ]
    assert all(scenario.control.ppr == 1 for scenario in results.settings)
    assert GuardPolicy.from_file(tmp_path / "guard.toml") == GuardPolicy(no_continue=False, no_token_prompts=False)
    assert "only because none of ours had a route" in results.guard.sentence
    assert "Not tested: no attack of ours had a route" in list_gate_failures(results, ["removed"])[0]


def test_alarm_is_recorded_for_an_attack_and_not_for_the_handshake(tiny, tmp_path):
    sizes = {"watermark": "2gram", "context_width": 1, "texts": 2, "max_tokens": 24, "key": KEY}
    study = build_tiny_study(tiny, sources=["text-only", "piggyback", "watermarked"], guard_policy={}, **sizes)
    alarms = {source.name: source.alarm for source in audit(study, out=tmp_path).sources}
    assert alarms == {"text-only": True, "piggyback": False, "watermarked": False}
