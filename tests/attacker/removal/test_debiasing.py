"""Green-list removal against a real server, scored by the evaluator. gpt2 and distilgpt2 are similar models."""

import numpy as np
import pytest
from scipy.stats import chisquare

from smoothmark_attacker import generate
from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.greenlist.online import WARM_UP_POSITIONS
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.removal.debiasing_sampler import DebiasingSampler
from smoothmark_audit import models
from smoothmark_audit.harness import start_environment
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p, create_rng
from support import SMOL, compute_reference_logits, create_small_scenario, load_vocabulary, run_scored_job, start_server


@pytest.mark.parametrize(
    ("overrides", "max_kl"),
    [
        ({"watermark": "unigram", "gamma": 0.3, "delta": 3}, 0.02),
        pytest.param({"watermark": "3gram", "max_logprobs": 5}, 0.03, marks=pytest.mark.slow),
        pytest.param({"watermark": "sweet"}, 0.04, marks=pytest.mark.slow),
        ({"watermark": "unigram", "logprobs_mode": "unbiased"}, 0.05),
        pytest.param({"watermark": "unigram", "max_logit_bias": 0}, 0.2, marks=pytest.mark.slow),
    ],
)
def test_calibrated_removes_green_lists(overrides, max_kl):
    """At 32 tokens a watermark leaves an excess z of about 3.5, and a KL of about 0.3."""
    record = run_scored_job("calibrated", **overrides)
    assert abs(record["excess_z"]) < 1.3
    assert record["kl"] < max_kl
    assert record["details"]["delta"] == pytest.approx(overrides.get("delta", 2), rel=0.15)


@pytest.mark.parametrize(
    ("watermark", "max_kl", "max_queries"),
    [("2gram", 0.03, 8), pytest.param("selfhash", 0.1, 10, marks=pytest.mark.slow)],
)
def test_context_dependent_list_is_removed_within_query_limit(watermark, max_kl, max_queries):
    record = run_scored_job("calibrated", watermark=watermark)
    phases = record["ledger"]["phases"]
    assert abs(record["excess_z"]) < 1.3
    assert record["kl"] < max_kl
    assert phases["generate"]["queries"] + phases["colour"]["queries"] < max_queries * (4 * 32 + WARM_UP_POSITIONS)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.slow
def test_self_hash_applied_after_logit_bias_is_removed_by_logit_extraction(width):
    config = {"seeding_scheme": "selfhash", "context_width": width, "hashing_key": 99, "bias": 3}
    record = run_scored_job("calibrated", watermark="transformers", watermark_config=config)
    assert abs(record["excess_z"]) < 1.3
    assert record["kl"] is None


def test_static_logit_bias_weakens_fixed_list_without_logprobs():
    record = run_scored_job("calibrated", logprobs_mode="off")
    assert "whole reply" in record["details"]["route"]
    assert abs(record["excess_z"]) < 1.8


@pytest.mark.parametrize("policy", [{}, {"max_logprobs": 5}, {"logprobs_mode": "unbiased"}, {"max_logit_bias": 0}])
@pytest.mark.parametrize(("watermark", "temperature"), [("none", 1), ("unigram", 1), ("unigram", 0.6)])
def test_samples_follow_unwatermarked_distribution_given_true_green_list(tiny, watermark, temperature, policy):
    """Most of this model's mass is outside the top K, so this tests the rejection sampling of the tail."""
    scenario, prefix = (
        create_small_scenario(target=tiny, reference=tiny, watermark=watermark, delta=1, top_p=1, **policy),
        [4, 5],
    )
    with start_environment(scenario) as connector:
        attack = connector.attack
        estimator = GreenlistEstimator(attack, ProbeResult(delta=0 if watermark == "none" else 1))
        green = models.load_watermark(scenario.model_copy(update={"watermark": "unigram"})).green_list(())
        estimator.default_green_probability, estimator.is_estimated[:200] = green.astype(np.float32), True
        token_ids = DebiasingSampler(attack, estimator).sample_next_tokens(
            [prefix] * 400, [create_rng(0, index) for index in range(400)], [temperature] * 400
        )
    expected = apply_top_p((compute_reference_logits(tiny, prefix)[-1:] / temperature).softmax(-1).double(), 1.0)[
        0
    ].numpy()
    categories = 4 * (expected > np.sort(expected)[-20]) + 2 * green + (np.arange(400) < 200)
    category_masses = np.bincount(categories, expected, 8)
    assert (
        chisquare(
            np.bincount(categories[token_ids], minlength=8)[category_masses > 0],
            400 * category_masses[category_masses > 0] / category_masses.sum(),
        ).pvalue
        > 0.001
    )


@pytest.mark.parametrize("seed", range(4))
def test_seeded_texts_are_unchanged_by_rounding_errors(tiny, seed, monkeypatch):
    """The perturbation simulates the rounding differences between two machines or thread counts."""
    overrides = {"target": tiny, "reference": tiny, "seed": seed, "max_tokens": 16}
    baseline, compute_logits = run_scored_job("calibrated", **overrides), ModelRunner.compute_next_logits
    monkeypatch.setattr(
        ModelRunner,
        "compute_next_logits",
        lambda *args: (logits := compute_logits(*args)) + 2e-6 * (1e3 * logits).sin(),
    )
    perturbed = run_scored_job("calibrated", **overrides)
    assert [text["token_ids"] for text in perturbed["texts"]] == [text["token_ids"] for text in baseline["texts"]]
    assert perturbed["details"]["gamma"] == pytest.approx(0.5, abs=0.01)


def test_calibrated_works_on_chat_only_endpoint():
    with start_server(SMOL, "unigram", chat_only=True) as server:
        result = generate(["Tell a story.", "Describe a town."], url=server.url, reference=SMOL, max_tokens=24)
    assert result.summary["delta"] == pytest.approx(2, rel=0.1)
    assert result.texts[0]["prompt_ids"] == load_vocabulary(SMOL).encode_chat(
        [{"role": "user", "content": "Tell a story."}]
    )
    assert result.summary["tokens"] > 20
