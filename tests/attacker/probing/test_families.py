"""The probe's result for each scheme, for its opt-outs, and for properties that cannot be tested."""

from contextlib import closing, contextmanager
from functools import cache

import pytest

from smoothmark_attacker import probe
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.probing.opt_outs import OptOuts, find_opt_outs
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.reference import ReferenceModel
from smoothmark_attacker.settings import AttackSettings
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.runner import ModelRunner
from support import KEY, REFERENCE, TARGET, load_runner, load_vocabulary, start_server

SYNTHID_CONFIG = {"ngram_len": 5, "keys": list(range(100, 130))}


@cache
def load_reference():
    return ReferenceModel.from_settings(AttackSettings(reference=REFERENCE))


@cache
def load_target(dtype):
    return load_runner(TARGET) if dtype == "float32" else ModelRunner.from_pretrained(TARGET, "cpu", dtype, 64 << 20)


@contextmanager
def connect_to_watermark(watermark, config=None, dtype="float32", **policy):
    scheme = WatermarkSettings(watermark=watermark, watermark_config=config or {}).build_watermark(
        load_vocabulary(TARGET), KEY
    )
    with (
        serve_engine(
            Engine(load_target(dtype), load_vocabulary(TARGET), scheme, ServerSettings(model=TARGET, **policy))
        ) as url,
        closing(Connector(AttackSettings(url=url, reference=REFERENCE), reference=load_reference())) as connector,
    ):
        yield connector.attack


@pytest.mark.parametrize(
    ("watermark", "config", "policy", "family", "width", "in_reply"),
    [
        ("transformers", {}, {}, "context-list", 1, False),
        ("transformers", {"seeding_scheme": "selfhash"}, {}, "self-hash", 0, False),
        ("transformers", {"seeding_scheme": "selfhash"}, {"max_logprobs": -1}, "self-hash", 0, False),
        ("synthid", SYNTHID_CONFIG, {}, "tournament", None, True),
        ("synthid", {}, {"max_logprobs": -1}, "tournament", None, False),
        ("vllm", {"skip_first_tokens": False}, {"logprobs_mode": "raw"}, "gumbel", None, True),
        ("vllm", {"skip_first_tokens": False, "algorithm": "dual_key_gumbel"}, {}, "gumbel", None, True),
        ("sglang", {}, {}, "gumbel", None, False),
        ("sglang", SYNTHID_CONFIG, {}, "tournament", None, True),
        ("textseal", {}, {}, "gumbel", None, False),
        ("kgw", {"f_scheme": "skip", "prefix_length": 3}, {}, "context-list", 3, False),
        ("sweet", {}, {}, "entropy-gated-list", 1, False),
        ("ewd", {}, {}, "context-list", 1, False),
        ("dipmark", {}, {}, "reweighting", 5, False),
        ("dipmark", {}, {"max_logit_bias": 0}, "reweighting", 5, False),
    ],
)
def test_each_family_is_classified(watermark, config, policy, family, width, in_reply):
    with connect_to_watermark(watermark, config, **policy) as attack:
        result = probe_watermark(attack)
    assert (result.watermark_found, result.family, result.context_width) == (True, family, width)
    assert (result.context_in_reply, bool(result.additive)) == (in_reply, False)
    assert not result.delta_varies
    assert attack.allowances.bias_works == (policy.get("max_logit_bias") != 0)


@pytest.mark.parametrize(
    ("dtype", "watermark", "width"),
    [
        ("bfloat16", "none", None),
        ("bfloat16", "unigram", 0),
        ("bfloat16", "2gram", 1),
        pytest.param("bfloat16", "selfhash", 3, marks=pytest.mark.slow),
        pytest.param("float16", "none", None, marks=pytest.mark.slow),
        pytest.param("float16", "3gram", 2, marks=pytest.mark.slow),
    ],
)
def test_half_precision_step_is_not_mistaken_for_delta(dtype, watermark, width):
    with connect_to_watermark(watermark, dtype=dtype) as attack:
        result = probe_watermark(attack)
    assert attack.allowances.logit_step == {"bfloat16": 1 / 2, "float16": 1 / 16}[dtype]
    assert (result.watermark_found, result.context_width) == (width is not None or None, width)
    assert bool(result.families_not_found) == (width is None)
    assert result.delta == (None if width is None else pytest.approx(2, rel=0.1))


@pytest.mark.parametrize(
    ("watermark", "policy", "expected"),
    [
        ("2gram", {}, OptOuts(False, False, False, False)),
        ("unigram", {"allow_opt_out": True, "unmarked_greedy": True}, OptOuts(True, True, False, False)),
        ("unigram", {"unmarked_tokens": 4}, OptOuts(False, None, True, False)),
        ("gumbel", {"unmarked_tokens": 4}, OptOuts(False, None, True, True)),
        ("2gram", {"logprobs_mode": "raw"}, OptOuts(False, False, None, True)),
        ("vllm", {"config": {"skip_first_tokens": False}, "allow_opt_out": True}, OptOuts(True, True, True, True)),
        ("sglang", {"min_temperature": 0.5}, OptOuts(False, False, False, True)),
    ],
)
def test_opt_outs_match_the_server_policy(watermark, policy, expected):
    with connect_to_watermark(watermark, **policy) as attack:
        assert find_opt_outs(attack, probe_watermark(attack)) == expected


def test_untested_properties_are_null(tiny):
    with start_server(tiny, logprobs_mode="off", max_logit_bias=0, chat_only=True, no_continue=True) as server:
        result = probe(url=server.url, reference=tiny)
    assert [result[name] for name in ("noise", "rounding", "draws_differ", "delta", "head_only", "additive")] == [
        None
    ] * 6
    assert result["green_list"] is not False
    assert result["families_not_found"] is None
    assert result["opt_outs"] == {"field": False, "temperature_zero": None, "short_replies": None, "logprobs": False}
