"""Logit extraction at each level of API access."""

import math

import numpy as np
import pytest

from smoothmark_attacker import recover
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.settings import AttackSettings
from support import (
    PROMPTS,
    REFERENCE,
    TARGET,
    compute_watermarked_logprobs,
    create_tiny_checkpoint,
    load_vocabulary,
    read_json_lines,
    start_server,
)


def compute_expected_logprobs(name, prompts, scheme="unigram"):
    return np.stack(
        [compute_watermarked_logprobs(name, load_vocabulary(name).encode(prompt), scheme) for prompt in prompts]
    )


@pytest.mark.parametrize("top_k", [pytest.param(5, marks=pytest.mark.slow), 20])
def test_logit_bias_recovers_all_logprobs_and_request_log_matches_usage(top_k, tmp_path):
    with start_server(TARGET, max_logprobs=top_k) as server:
        result = recover(PROMPTS[:1], url=server.url, reference=REFERENCE, out=tmp_path)
        usage = server.get_usage()
    assert np.abs(np.load(tmp_path / "logprobs.npy") - compute_expected_logprobs(TARGET, PROMPTS[:1])).max() < 1e-3
    fingerprint_queries = result.summary["phases"]["fingerprint"]["queries"]  # A fixed cost of writing to `out`.
    assert fingerprint_queries == 112
    assert 1 <= (result.summary["queries"] - fingerprint_queries) / math.ceil(50257 / (top_k - 1)) < 1.02
    assert {name: result.summary[name] for name in usage} == usage
    log_entries = read_json_lines(tmp_path / "ledger.jsonl")
    assert (len(log_entries), sum(line["queries"] for line in log_entries)) == (usage["requests"], usage["queries"])


@pytest.mark.parametrize(
    ("policy", "options", "max_queries", "tolerance"),
    [
        ({"max_logprobs": -1}, {}, 1, 1e-3),
        ({"max_logprobs": -1}, {"top_logprobs": 11}, 41, 1e-3),
        ({"max_logit_bias": 7}, {}, 68, 1e-3),
        ({"logprobs_mode": "unbiased"}, {"one_by_one": True}, 401, 1e-3),
        # A third of the tokens have identical texts, which makes the groups smaller.
        ({"logprobs_mode": "off"}, {}, 9 * 400, 0.01),
    ],
)
def test_each_extractor_meets_its_tolerance_and_query_cost(tiny, policy, options, max_queries, tolerance):
    with start_server(tiny, **policy) as server:
        result = recover(PROMPTS[:1], url=server.url, reference=tiny, **options)
    assert np.abs(result.logprobs - compute_expected_logprobs(tiny, PROMPTS[:1])).max() < tolerance
    assert result.summary["phases"]["recover"]["queries"] <= max_queries


def test_bias_search_costs_under_6_queries_per_logit():
    ids, tokens = load_vocabulary(TARGET).encode(PROMPTS[0]), list(range(300, 50257, 97))
    with start_server(TARGET, logprobs_mode="off") as server:
        connector = Connector(AttackSettings(url=server.url, reference=REFERENCE))
        (logits,) = connector.attack.reader.read([([ids], tokens)])[0]
        connector.close()
    expected = compute_watermarked_logprobs(TARGET, ids)[tokens]
    assert np.abs(logits - expected + expected[0]).max() <= 0.0101
    assert connector.request_log.queries <= 6 * len(tokens)


def test_recovery_through_chat(tiny):
    with start_server(tiny, chat_only=True) as server:
        result = recover(PROMPTS[:1], url=server.url, reference=tiny)
    ids = load_vocabulary(tiny).encode_chat([{"role": "user", "content": PROMPTS[0]}])
    assert np.abs(result.logprobs[0] - compute_watermarked_logprobs(tiny, ids)).max() < 1e-3


def test_padded_vocabulary_is_fully_recovered(tmp_path):
    name = create_tiny_checkpoint("opt", tmp_path)
    with start_server(name) as server:
        assert (
            np.abs(
                recover(["a"], url=server.url, reference=name).logprobs - compute_expected_logprobs(name, ["a"])
            ).max()
            < 1e-3
        )
