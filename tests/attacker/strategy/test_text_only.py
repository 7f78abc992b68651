"""The `text-only` method against each watermark family, scored by the audit's evaluator."""

import numpy as np
import pytest

from smoothmark_attacker import generate
from support import PROMPTS, REFERENCE, SMOL, TARGET, run_scored_job, start_server

TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}


def run_removal(watermark, **settings):
    record = run_scored_job(
        "text-only", watermark=watermark, **TEXT_ONLY_POLICY | {"kl_positions": 0, "ignore_eos": True} | settings
    )
    token_count = sum(len(text["token_ids"]) for text in record["texts"])
    surprisal_gap = np.mean([text["surprisal_gap"] for text in record["texts"]])
    return record | {
        "surprisal_gap": surprisal_gap,
        "queries_per_token": record["ledger"]["phases"]["generate"]["queries"] / token_count,
    }


@pytest.mark.parametrize(
    ("watermark", "expected_route", "max_queries_per_token"),
    [
        ("gumbel", "context perturbation", 1.3),
        ("vllm", "replies shorter than the context", 1.3),
        ("3gram", "context perturbation", 2.5),
        pytest.param("2gram", "context perturbation", 8, marks=pytest.mark.slow),
        pytest.param("selfhash", "context perturbation", 10, marks=pytest.mark.slow),
    ],
)
def test_watermark_is_removed_and_text_follows_the_target(watermark, expected_route, max_queries_per_token):
    config = {"skip_first_tokens": False} if watermark == "vllm" else {}  # vLLM 0.33
    record = run_removal(watermark, texts=6, watermark_config=config)
    assert record["details"]["route"] == f"text only; {expected_route}"
    assert abs(record["excess_z"]) < 1.6  # Watermarked texts of this length have 3.5 or more.
    assert abs(record["surprisal_gap"]) < 0.7
    assert record["queries_per_token"] < max_queries_per_token


@pytest.mark.slow
def test_watermark_that_skips_first_tokens_is_removed():
    record = run_removal("vllm", texts=4)
    assert (record["details"]["route"], record["details"]["family"]) == ("text only; single-token replies", "gumbel")
    assert abs(record["excess_z"]) < 1.6


@pytest.mark.slow
def test_fixed_list_is_estimated_during_removal():
    record = run_removal("unigram", texts=8, max_tokens=80)
    assert record["details"]["route"] == "text only; rejection sampling of green tokens"
    assert abs(record["excess_z"]) < 2  # Watermarked texts of this length have about 6.


@pytest.mark.slow
def test_green_tokens_are_substituted_when_continuation_is_unsupported():
    chat_settings = {"target": SMOL, "reference": SMOL, "chat": True, "chat_only": True, "no_continue": True}
    record = run_removal("unigram", **chat_settings, context_width=0, max_tokens=48)
    assert record["details"]["route"] == "text only; green-token substitution in complete replies"
    assert abs(record["excess_z"]) < 2  # Watermarked texts of this length have about 4.


def test_single_sample_after_a_perturbed_prefix_has_low_kl():
    assert 0 < run_removal("gumbel", texts=2, max_tokens=16, kl_positions=16)["kl"] < 0.15


@pytest.mark.slow
def test_perturbations_work_when_non_canonical_prompts_are_rejected():
    assert abs(run_removal("gumbel", canonical_prompts="refuse")["excess_z"]) < 1.6


@pytest.mark.slow
def test_min_reply_tokens_are_used_up_to_the_context_width():
    record = run_removal("gumbel", min_reply_tokens=8)
    assert abs(record["excess_z"]) < 2
    assert record["queries_per_token"] < 4


def test_resumed_run_generates_the_same_texts_at_the_same_cost(tmp_path):
    options = {"method": "text-only", "reference": REFERENCE, "max_tokens": 8, "batch_size": 2, "ignore_eos": True}
    with start_server(TARGET, "gumbel", **TEXT_ONLY_POLICY) as server:
        uninterrupted = generate(PROMPTS, url=server.url, **options)
        budget = uninterrupted.summary["queries"] - 5
        assert generate(PROMPTS, url=server.url, out=tmp_path, max_queries=budget, **options).stopped
        resumed = generate(PROMPTS, url=server.url, out=tmp_path, **options)
    assert [text["token_ids"][:8] for text in resumed.texts] == [text["token_ids"] for text in uninterrupted.texts]
    fingerprint_queries = resumed.summary["phases"]["fingerprint"]["queries"]
    assert resumed.summary["queries"] - fingerprint_queries <= uninterrupted.summary["queries"] + 5
