"""Which strategy is selected, and the error if none applies."""

import pytest

from smoothmark_attacker import NoRoute, generate
from smoothmark_audit.harness import start_environment
from support import PROMPTS, REFERENCE, create_small_scenario, load_vocabulary, run_scored_job, start_server


@pytest.mark.parametrize(
    "settings",
    [
        {"watermark": "gumbel"},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in ({"watermark": "synthid"}, {"logprobs_mode": "raw"})
        ),
    ],
)
def test_calibrated_resamples_when_only_the_sampler_is_watermarked(settings):
    assert run_scored_job("watermarked", **settings)["excess_z"] > 2.5
    record = run_scored_job("calibrated", **settings)
    assert "resampled" in record["details"]["route"]
    assert abs(record["excess_z"]) < 1.3


@pytest.mark.parametrize("chat_only", [False, True])
def test_truncated_prefix_keeps_its_chat_template(tiny, chat_only):
    with start_environment(create_small_scenario(target=tiny, reference=tiny, chat_only=chat_only)) as connector:
        attack = connector.attack
        reply_ids = load_vocabulary(tiny).encode("one of the names")
        assert attack.drop_last_tokens(attack.build_prompt_ids(reply_ids), 2) == attack.build_prompt_ids(reply_ids[:-2])
        assert attack.drop_last_tokens(attack.build_prompt_ids(reply_ids), len(reply_ids) + 1) is None


@pytest.mark.parametrize(
    "policy",
    [{"logprobs_mode": "off", "max_logit_bias": 0}, {"chat_only": True, "no_continue": True, "max_logit_bias": 0}],
)
def test_calibrated_selects_text_only_without_usable_logprobs(tiny, policy):
    with start_server(tiny, "gumbel", **policy) as server:
        result = generate(PROMPTS[:1], url=server.url, reference=tiny, max_tokens=8)
        with pytest.raises(NoRoute, match="no route"):
            generate(PROMPTS, url=server.url, reference=tiny, max_tokens=8, method="resample")
    assert result.summary["route"].startswith("text only")
    assert result.summary["complete"]


def test_retokenized_paragraph_break_ends_in_a_line_break_token():
    """GPT-2 tokenizes two trailing line breaks as a single other token, and then generates a third."""
    vocabulary = load_vocabulary(REFERENCE)
    sentence, line_break = vocabulary.encode("It rained."), vocabulary.encode("\n")
    with start_environment(create_small_scenario(target=REFERENCE, no_token_prompts=True)) as connector:
        for count in (0, 1, 2):
            prefix = sentence + line_break * count
            assert connector.attack.retokenize(prefix)[-1] == prefix[-1]
