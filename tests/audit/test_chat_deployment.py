"""Audits of a chat endpoint under its own system prompt and temperature, without a matching reference."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_audit import models
from smoothmark_audit.api import audit, load_study
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.prompt_sets import list_kinds, read_prompts
from smoothmark_audit.scoring.diversity import is_looping, measure_diversity
from smoothmark_audit.scoring.measures import measure_text
from support import (
    HUMAN_TEXT,
    KEY,
    PROMPTS,
    REFERENCE,
    SMOL,
    build_tiny_study,
    create_small_scenario,
    create_watermark,
    load_runner,
    run_scored_job,
    start_server,
)

SYSTEM = "A confidential instruction."


def test_audit_without_a_reference_reports_kinds_diversity_and_what_was_not_tested(tiny, tmp_path):
    rows = [{"prompt": prompt, "kind": kind} for kind in ("prose", "<b>code") for prompt in PROMPTS[:3]]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with start_server(tiny, delta=8, chat_only=True, allow_opt_out=True) as server:
        study = build_tiny_study(tiny, target=None, reference="none", tokenizer=tiny, url=server.url, key=KEY)
        study |= {"watermark": "unigram", "system": SYSTEM, "temperature": 0.9, "repeated_requests": 2}
        study |= {"sources": "calibrated,reference,forge", "false_positive_rate": 0.01}
        results = audit(study, prompts=prompts, out=tmp_path / "out")
    (scenario,) = results.settings
    assert {name: kind.texts for name, kind in scenario.control.kinds.items()} == {"prose": 3, "<b>code": 3}
    assert "By kind: prose 3 of 3" in results.get_answer("detection").sentence
    assert scenario.diversity.unwatermarked_origin == "the endpoint's opt-out"
    assert scenario.diversity.unwatermarked.distinct_replies == 4
    for topic, requirement in (("removal", "--reference with the tokenizer of"), ("forgery", "any tokenizer")):
        assert results.get_answer(topic).outcome == "not tested"
        assert requirement in results.get_answer(topic).sentence
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;code" in page and "<b>code" not in page
    assert SYSTEM not in page + (tmp_path / "out/results.json").read_text()


@pytest.mark.parametrize(
    ("values", "ignore_eos"),
    [({}, True), ({"system": "Hi"}, False), ({"chat": True}, False), ({"chat": True, "ignore_eos": True}, True)],
)
def test_chat_replies_end_where_the_model_ends_them(tiny, values, ignore_eos):
    scenario = create_small_scenario(target=tiny, reference=tiny, sources=["watermarked"], edits=[], **values)
    job = ScenarioPlan(scenario, secret=0, show_samples=True).batches["watermarked"][0].job
    assert job.scenario.ignore_eos is ignore_eos


def test_system_prompt_selects_built_in_prompts_whose_first_rows_cover_every_kind():
    (scenario,) = load_study(None, None, (), {"system": "Hi", "url": "http://127.0.0.1:1/v1"}).settings
    assert list_kinds(read_prompts(scenario.prompts))[:4] == ["prose", "short answer", "list", "code"]


def test_text_that_exceeds_the_context_is_measured_as_far_as_it_fits(tiny):
    runner, token_ids = load_runner(tiny), models.load_vocabulary(tiny).encode(HUMAN_TEXT[:2000])
    measures = [
        measure_text(runner, runner, create_watermark(tiny), [5, 6], tokens, 0.9)
        for tokens in (token_ids, token_ids[:254])
    ]
    assert len(token_ids) > 256 and measures[0] == pytest.approx(measures[1], rel=1e-4)


def test_expected_surprisal_follows_the_temperature(tiny):
    runner, sequence = load_runner(tiny), [5, 6]
    for _ in range(8):
        sequence.append(int(runner.compute_next_logits([sequence]).argmax()))
    greedy, sampled = (
        measure_text(runner, None, create_watermark(tiny), sequence[:2], sequence[2:], 1, temperature)["surprisal_gap"]
        for temperature in (0, 1)
    )
    assert greedy == pytest.approx(0, abs=0.01) and sampled < -0.5


@given(st.text("ab 地.\n"), st.integers(2, 6))
def test_identical_replies_count_once_and_overlap_fully(text, count):
    diversity = measure_diversity([[text] * count])
    assert (diversity.replies, diversity.distinct_replies, diversity.overlap) == (count, 1, 1)


def test_unrelated_replies_do_not_overlap_and_only_a_repetitive_one_loops():
    assert measure_diversity([PROMPTS]).overlap == 0
    assert [is_looping(text) for text in (HUMAN_TEXT[:600], "It is a map. " * 9, "这是一张地图。" * 9)] == [
        False,
        True,
        True,
    ]


@pytest.mark.slow
def test_chat_preset_runs_and_shows_that_gumbel_repeats_its_reply(tiny, tmp_path):
    sizes = {"texts": 4, "max_tokens": 48, "max_queries": 1500, "cache_mb": 16, "opt_outs": False}
    results = audit(preset="chat", watermark="gumbel", model=tiny, reference=tiny, edits=[], out=tmp_path, **sizes)
    diversity = results.settings[0].diversity
    assert (diversity.watermarked.distinct_replies, diversity.unwatermarked.distinct_replies) == (2, 12)
    assert "Make repeated requests give different replies" in [advice.title for advice in results.advice]


@pytest.mark.slow
def test_forger_with_another_tokenizer_learns_a_fixed_list():
    values = {"target": REFERENCE, "reference": SMOL, "delta": 4, "max_tokens": 60, "max_queries": 1800}
    record = run_scored_job("forge", **values, kl_positions=0)
    assert record["missing_reference"] and record["excess_z"] > 2
