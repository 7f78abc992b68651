"""The advice is one command and one policy, which agree with each other and serve a reply."""

import shlex
import tomllib

import httpx
import pytest
from openai import BadRequestError, OpenAI

from smoothmark_audit.results.advice import summarize_advice
from smoothmark_audit.results.conclusions import derive_conclusions
from smoothmark_audit.results.metrics import EndpointResult
from smoothmark_audit.results.model import Answer
from smoothmark_server.guard import GuardPolicy
from support import SMOOTHMARK, create_tiny_checkpoint, find_free_port, start_server_process
from synthetic_results import NO_ROUTE, build_results, build_source_result

OPEN_ENDPOINT = EndpointResult(logprobs=True, logit_bias=True, continues=True, opt_outs=["very short replies"])


def build_worst_case_results(server, **configured):
    """Return results in which the watermark was removed and forged, the key is weak, and a client can opt out."""
    endpoint = OPEN_ENDPOINT.model_copy(update={"server": server})
    attacks = [build_source_result(0), build_source_result(8, goal="forge")]
    results = build_results(attacks, control=8, endpoint=endpoint, weaknesses=["A short seed."], context_width=0)
    return derive_conclusions(results.model_copy(update={"configuration": {"settings": [configured]}}))


def start_command(command, port, **options):
    return start_server_process([*SMOOTHMARK, *shlex.split(command)[1:], "--port", port], port, **options)


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK deprecates the completions route.
def test_both_commands_start_and_reply_for_a_model_without_a_chat_template(tmp_path):
    model = create_tiny_checkpoint("gpt2", tmp_path / "my model's $HOME")
    (tmp_path / "my model's $HOME/chat_template.jinja").unlink()
    server_port, guard_port = find_free_port(), find_free_port()
    smoothmark_advice = build_worst_case_results("smoothmark", target=model).guard
    vllm_advice = build_worst_case_results("vllm", url=f"http://127.0.0.1:{server_port}/v1").guard
    assert smoothmark_advice.policy == vllm_advice.policy
    assert {"keyed", "--key-count", "--no-continue", "--logprobs-mode"} <= set(shlex.split(smoothmark_advice.command))
    (tmp_path / "guard.toml").write_text(vllm_advice.policy)
    with (
        start_command(smoothmark_advice.command, server_port),
        start_command(vllm_advice.command, guard_port, cwd=tmp_path),
    ):
        for port in (server_port, guard_port):
            client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=httpx.Client())
            request = {"model": client.models.list().data[0].id, "prompt": "A map", "max_tokens": 16, "seed": 1}
            assert client.completions.create(**request).usage.completion_tokens > 0
            for refused_fields in ({"logprobs": 1}, {"logit_bias": {"5": 1}}, {"max_tokens": 1}, {"temperature": 0}):
                with pytest.raises(BadRequestError):
                    client.completions.create(**request | refused_fields)


@pytest.mark.parametrize(
    ("server", "expected"),
    [("vllm", "vLLM has no"), ("sglang", "enforce_all"), ("llama-server", "guard"), ("smoothmark", "advised command")],
)
def test_advice_is_for_the_operators_server_and_has_one_command(server, expected):
    results = build_worst_case_results(server, url="http://127.0.0.1:9000/v1")
    assert [advice.title.split()[0] for advice in results.advice[:4]] == ["Close", "Use", "Stop", "Make"]
    assert expected in results.advice[0].how
    assert results.guard.command.count("smoothmark") == 1
    assert "chat-only" not in results.guard.command
    assert not tomllib.loads(results.guard.policy)["chat_only"]


@pytest.mark.parametrize(("context_width", "expected"), [(0, "already narrow"), (4, "Narrow it only if")])
def test_advice_on_context_width_weighs_rewriting_against_forgery(context_width, expected):
    results = build_results([], control=1, context_width=context_width)
    (advice,) = [advice.how for advice in results.advice if advice.title.startswith("Judge only longer")]
    assert expected in advice and "rewriting" in advice and "forge" in advice


def test_a_setting_that_only_adds_chat_only_is_not_recommended():
    guard = GuardPolicy(chat_only=True).to_toml()
    scenario_fields = [{}, {"defence": {"chat_only": True}}, {"guard": guard}]
    results = build_results(
        [build_source_result(0)], [build_source_result(8)], [build_source_result(8)], control=8, each=scenario_fields
    )
    assert not any(advice.title.startswith("Serve") for advice in results.advice)
    assert not tomllib.loads(results.guard.policy)["chat_only"]


def test_advice_does_not_contradict_a_tested_policy():
    policy = GuardPolicy(allow_logprobs=True, no_continue=False).to_toml()
    results = build_results(
        [build_source_result(0)], [NO_ROUTE], control=8, each=[{"endpoint": OPEN_ENDPOINT}, {"guard": policy}]
    )
    assert results.guard.policy == policy
    assert not any(word in advice.title for advice in results.advice for word in ("logprobs", "token by token"))


def test_a_removal_that_no_setting_prevents_still_gets_advice():
    endpoint = EndpointResult(logprobs=False, logit_bias=False, continues=False, opt_outs=[])
    answer = build_results([build_source_result(0, share=(0.3, 0.1, 0.5))], control=8, endpoint=endpoint).get_answer(
        "advice"
    )
    assert (answer.standing, "unflagged text" in answer.sentence) == ("bad", True)


@pytest.mark.parametrize("standing", ["bad", "inconclusive", "not tested"])
def test_summary_says_nothing_to_change_only_if_all_answers_are_good(standing):
    answer = summarize_advice([], [Answer(topic="removal", question="", standing=standing, outcome="", sentence="")])
    assert answer.standing == standing
    assert "nothing" not in answer.sentence.lower()
