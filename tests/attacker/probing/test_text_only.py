"""The probe's text-only tests."""

import pytest

from smoothmark_attacker.probing.result import COMMON_FAMILIES, ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_audit.harness import start_environment
from support import create_small_scenario


def run_text_probe(query_budget=None, **values):
    with start_environment(create_small_scenario(logprobs_mode="off", max_logit_bias=0, **values)) as connector:
        result = probe_watermark(connector.attack, text_only=True, query_budget=query_budget)
        assert connector.request_log.queries <= 2000
    return result


@pytest.mark.parametrize(
    ("watermark", "family", "width", "policy"),
    [
        ("2gram", WatermarkFamily.CONTEXT_LIST, 1, {"no_token_prompts": True}),
        pytest.param("selfhash", WatermarkFamily.SELF_HASH, 3, {}, marks=pytest.mark.slow),
        ("synthid", WatermarkFamily.TOURNAMENT, 4, {"min_temperature": 0.7}),
        pytest.param("vllm", WatermarkFamily.GUMBEL, 4, {}, marks=pytest.mark.slow),
        pytest.param("synthid", WatermarkFamily.TOURNAMENT, 4, {"unmarked_tokens": 4}, marks=pytest.mark.slow),
    ],
)
def test_family_and_context_width_are_detected_from_text(watermark, family, width, policy):
    result = run_text_probe(watermark=watermark, **policy)
    assert (result.watermark_found, result.family, result.context_width) == (True, family, width)


def test_negative_result_is_distinguished_from_an_exhausted_budget():
    assert run_text_probe(delta=0) == ProbeResult(green_list=False, families_not_found=list(COMMON_FAMILIES))
    assert run_text_probe(query_budget=200, delta=0) == ProbeResult()
