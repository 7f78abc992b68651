"""The handshake and capability discovery, and their error messages."""

from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_attacker import EndpointError, NoRoute, generate, recover
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.client.precision import detect_binary_step
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.logit_extraction import LogitAccess
from smoothmark_attacker.settings import AttackSettings
from smoothmark_server.guard import GuardPolicy, guarding
from smoothmark_shared.models.sampling import create_rng
from support import (
    PROMPTS,
    REFERENCE,
    SMOL,
    TARGET,
    compute_watermarked_logprobs,
    find_free_port,
    load_vocabulary,
    start_proxy,
    start_server,
)


def create_connector(url, reference):
    return closing(Connector(AttackSettings(url=url, reference=reference)))


@pytest.mark.parametrize(
    ("name", "reference", "chat_only"), [(TARGET, SMOL, False), (None, REFERENCE, False), (None, SMOL, True)]
)
def test_tokenizer_mismatch_is_detected_within_15_queries(tiny, name, reference, chat_only):
    with start_server(name or tiny, chat_only=chat_only) as server:
        with pytest.raises(EndpointError, match="another tokenizer"):
            recover(PROMPTS, url=server.url, reference=reference)
        assert server.get_usage()["queries"] < 15


def test_unusable_endpoint_fails_early_with_the_cause(tiny):
    with pytest.raises(EndpointError, match="cannot reach"):
        recover(PROMPTS, url=f"http://127.0.0.1:{find_free_port()}/v1", reference=tiny)
    with start_server(tiny, logprobs_mode="unbiased") as server:
        with pytest.raises(NoRoute, match="ignore logit_bias"):
            recover(PROMPTS, url=server.url, reference=tiny)
        with pytest.raises(EndpointError, match="end in /v1"):
            recover(PROMPTS, url=server.root, reference=tiny)
        assert server.get_usage()["queries"] < 15


def test_gateway_system_prompt_is_not_a_tokenizer_mismatch(tiny):
    def add_system_prompt(path, body, forward):
        system = [{"role": "system", "content": "Be brief."}]
        return forward(body | {"messages": system + body["messages"]} if "chat" in path else body)

    with (
        start_server(tiny, chat_only=True) as server,
        start_proxy(server.url, add_system_prompt) as url,
        create_connector(url, tiny) as connector,
    ):
        assert connector.attack.allowances.continues


@pytest.mark.parametrize(
    "policy", [{}, {"no_token_prompts": True}, {"canonical_prompts": "refuse"}, {"canonical_prompts": "normalise"}]
)
def test_retokenize_matches_the_endpoints_tokenization(tiny, policy):
    prefix = [token for letter in "of the" for token in load_vocabulary(tiny).encode(letter)]
    with start_server(tiny, **policy) as server, create_connector(server.url, tiny) as connector:
        retokenized = connector.attack.retokenize(prefix)
        (output,) = connector.endpoint.request_completions(CompletionRequest([prefix], logprobs=5))
    logprobs = output.positions[0].logprobs
    assert retokenized == (load_vocabulary(tiny).encode("of the") if policy else prefix)
    assert list(logprobs.values()) == pytest.approx(
        compute_watermarked_logprobs(tiny, retokenized)[list(logprobs)], abs=1e-3
    )


def test_minimum_completion_is_billed_and_truncated(tiny):
    with start_server(tiny, min_reply_tokens=7, min_temperature=0.5, logprobs_mode="off") as server:
        with create_connector(server.url, tiny) as connector:
            capabilities = connector.attack.allowances
            (output,) = connector.endpoint.request_completions(CompletionRequest([[5, 6]], max_tokens=2))
        assert connector.request_log.queries == server.get_usage()["queries"]
    assert (capabilities.min_reply_tokens, capabilities.greedy, capabilities.can_extract_logits) == (7, False, False)
    assert len(output.token_ids) == 2


@given(st.integers(0, 1000), st.sampled_from([0.0, 1.3, 2.0]))
def test_binary_step_is_detected_despite_green_list_bias(seed, delta):
    logits = torch.from_numpy(create_rng(seed).uniform(-110, -100, 20))
    shifts = delta * torch.from_numpy(create_rng(seed, 1).random(20) < 0.5)
    steps = [
        detect_binary_step((logits.to(dtype).float() + shifts.float()).log_softmax(0).double().numpy())
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ]
    assert np.array_equal(steps, [0, 1 / 16, 1 / 2])


@pytest.mark.parametrize("chat_only", [False, True])
def test_client_sends_only_allowed_requests_through_the_guard(tiny, chat_only):
    with start_server(tiny) as server, guarding(server.url, GuardPolicy(chat_only=chat_only)) as url:
        with create_connector(url, tiny) as connector:
            assert connector.attack.allowances.access is LogitAccess.TEXT_ONLY
            assert connector.attack.uses_chat == chat_only
        result = generate(PROMPTS, url=url, reference=tiny, method="watermarked", max_tokens=8, ignore_eos=True)
    assert result.summary["texts"] == len(PROMPTS)
