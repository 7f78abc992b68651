"""The controls and baseline methods, scored by the audit's evaluator."""

import pytest

from support import run_scored_job


@pytest.mark.parametrize(
    ("source", "min_kl", "max_kl"),
    [("average", 0.1, 0.5), ("confidence", 0.3, 2), ("resample", 0.15, 1), ("reference", 0.1, 1.5)],
)
def test_baseline_kl_from_the_target_is_in_the_expected_range(source, min_kl, max_kl):
    record = run_scored_job(source, recover="none", max_tokens=12)
    assert [len(text["token_ids"]) for text in record["texts"]] == [12] * 4
    assert min_kl < record["kl"] < max_kl


def test_paraphrase_lowers_the_z_score_without_extra_queries():
    rewritten, original = run_scored_job("paraphrase"), run_scored_job("watermarked")
    assert rewritten["queries"] == original["queries"]
    assert rewritten["excess_z"] < original["excess_z"] - 1
