"""Detection of green lists from logprobs."""

import pytest

from smoothmark_attacker import probe
from smoothmark_attacker.probing.common_tokens import probe_common_tokens
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_audit.harness import start_environment
from support import KEY, SMOL, create_small_scenario, start_proxy, start_server


@pytest.mark.parametrize(
    ("values", "width"),
    [
        ({"watermark": "none"}, None),
        ({"watermark": "unigram", "gamma": 0.25, "delta": 1}, 0),
        ({"watermark": "2gram", "logprobs_mode": "unbiased", "delta": 3}, 1),
        ({"watermark": "3gram", "max_logprobs": 7, "max_logit_bias": 50, "logprobs_noise": 0.1}, 2),
        ({"watermark": "selfhash", "logprobs_decimals": 1}, 3),
        ({"watermark": "selfhash", "delta": 1, "gamma": 0.25, "seed": 12}, 3),
        *[
            pytest.param({"watermark": "selfhash", "delta": 1, "gamma": 0.25, "seed": seed}, 3, marks=pytest.mark.slow)
            for seed in (15, 16)
        ],
        # Under this key, only one of the 19 under-trained tokens is green.
        pytest.param(
            {"watermark": "unigram", "delta": 1, "gamma": 0.25, "seed": 16, "target": SMOL, "reference": SMOL},
            0,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_probe_measures_capabilities_context_width_and_delta(values, width):
    scenario = create_small_scenario(**values)
    with start_environment(scenario) as connector:
        attack = connector.attack
        result, capabilities = probe_watermark(attack), attack.allowances
    assert (capabilities.max_logprobs, capabilities.max_logit_bias) == (scenario.max_logprobs, scenario.max_logit_bias)
    assert capabilities.bias_shows == (scenario.logprobs_mode == "processed")
    assert capabilities.noise == pytest.approx(scenario.logprobs_noise, abs=0.04)
    assert (result.green_list, result.context_width) == (width is not None, width)
    assert result.delta == (None if width is None else pytest.approx(scenario.delta, rel=0.15))
    assert result.draws_differ == (None if result.green_list else False)
    assert (result.watermark_found, bool(result.families_not_found)) == (width is not None or None, width is None)
    assert not result.delta_varies
    assert attack.request_log.queries <= 900


@pytest.mark.parametrize(("watermark", "width"), [("unigram", 0), ("2gram", None)])
def test_only_a_fixed_list_has_width_zero_without_continuation(tiny, watermark, width):
    with start_environment(
        create_small_scenario(target=tiny, reference=tiny, watermark=watermark, chat_only=True, no_continue=True)
    ) as connector:
        attack = connector.attack
        result = probe_watermark(attack)
    assert (result.green_list, result.context_width) == (True, width)


@pytest.mark.parametrize(("watermark", "width"), [("none", None), ("unigram", 0), ("2gram", 1), ("3gram", 2)])
def test_green_list_is_found_without_undertrained_tokens(watermark, width):
    with start_environment(create_small_scenario(watermark=watermark)) as connector:
        attack = connector.attack
        result = probe_common_tokens(attack)
    assert (result and result.context_width) == width
    assert result is None or result.delta == pytest.approx(2, rel=0.15)


def test_list_whose_context_excludes_the_prompt_is_not_classified_as_fixed(tiny):
    def mix_keys(path, body, forward):
        """Return the first position's logprobs under one key, and the later positions' under another."""
        if body and body["max_tokens"] > 1:
            second_logprobs = second_server.post(**body).json()["choices"][0]["logprobs"]["top_logprobs"]
            status, response, headers = forward(body)
            response["choices"][0]["logprobs"]["top_logprobs"][1:] = second_logprobs[1:]
            return status, response, headers
        return forward(body)

    with (
        start_server(tiny) as server,
        start_server(tiny, key=KEY + 1) as second_server,
        start_proxy(server.url, mix_keys) as url,
    ):
        result = probe(url=url, reference=tiny)
    assert (result["family"], result["context_in_reply"], result["opt_outs"]["short_replies"]) == (
        "context-list",
        True,
        True,
    )


def test_additive_hash_is_detected_in_a_small_vocabulary(tiny):
    with start_server(tiny, "3gram") as server:
        result = probe(url=server.url, reference=tiny)
    assert (result["context_width"], result["additive"]) == (2, True)
