"""A gateway's invalid responses neither lose a run nor change the discovered capabilities."""

import sqlite3
import time
from contextlib import closing, suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from smoothmark_attacker import BudgetExhausted, EndpointError, generate, probe, recover
from smoothmark_attacker.client import transport
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.settings import AttackSettings
from support import PROMPTS, compute_watermarked_logprobs, load_vocabulary, read_json_lines, start_proxy, start_server

TRUNCATING_HEADERS = {"content-length": 20, "connection": "close"}
FAULTS = {
    "an error with status 200": (200, {"error": {"message": "upstream is busy"}}, {}),
    "an HTML page": (200, "<html>upstream is busy</html>", {}),
    "a truncated body": (200, {"choices": [{"index": 0, "text": "a"}]}, TRUNCATING_HEADERS),
    "bad gzip": (200, {}, {"content-encoding": "gzip"}),
    "no choices": (200, {"choices": [], "data": []}, {}),
    "finish_reason error": (200, {"choices": [{"index": 0, "text": "", "finish_reason": "error"}]}, {}),
    "524": (524, "<html>upstream is busy</html>", {}),
    "409": (409, {"error": "upstream is busy"}, {}),
    "400": (400, {"error": {"message": "upstream is busy"}}, {}),
    "404": (404, "page not found", {}),
}


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(transport, "INITIAL_BACKOFF", 0.001)


@pytest.fixture(scope="module")
def server(tiny):
    with start_server(tiny) as server:
        yield server


def compute_max_error(result, name):
    return np.abs(
        result.logprobs[0] - compute_watermarked_logprobs(name, load_vocabulary(name).encode(PROMPTS[0]))
    ).max()


def get_capabilities(url, reference):
    with closing(Connector(AttackSettings(url=url, reference=reference))) as connector:
        return connector.attack.allowances


@pytest.mark.parametrize("fault", FAULTS)
def test_transient_faults_do_not_change_discovered_capabilities(server, tiny, fault):
    seen_bodies = set()

    def fail_once(path, body, forward):
        if repr(body) in seen_bodies:
            return forward(body)
        seen_bodies.add(repr(body))
        return FAULTS[fault]

    with start_proxy(server.url, fail_once) as url:
        assert get_capabilities(url, tiny) == get_capabilities(server.url, tiny)


@pytest.mark.parametrize("fault", ["an error with status 200", "an HTML page", "524", "409"])
def test_persistent_fault_is_quoted_and_the_run_resumes(server, tiny, tmp_path, fault):
    request_indices, failing_indices = count(), range(25, 10**9)

    def fail_in_range(path, body, forward):
        return FAULTS[fault] if next(request_indices) in failing_indices else forward(body)

    with start_proxy(server.url, fail_in_range) as url:
        options = {"url": url, "reference": tiny, "out": tmp_path, "patience": 0.05}
        initial_queries = server.get_usage()["queries"]
        with pytest.raises(EndpointError, match="upstream is busy") as error:
            recover(PROMPTS[:1], **options)
        failing_indices = ()
        result = recover(PROMPTS[:1], **options)
    assert compute_max_error(result, tiny) < 1e-3
    assert "\n" not in str(error.value)
    initial_queries += result.summary["phases"]["fingerprint"]["queries"]
    # The vocabulary costs 22 queries, and discovery about 12.
    assert server.get_usage()["queries"] - initial_queries < 40


def test_invalid_cached_response_is_requested_again(server, tiny, tmp_path):
    options = {"url": server.url, "reference": tiny, "out": tmp_path}
    with pytest.raises(BudgetExhausted):
        recover(PROMPTS[:1], max_queries=25, **options)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database, database:
        last_row = "rowid = (SELECT max(rowid) FROM replies)"
        database.execute(f"UPDATE replies SET content = ? WHERE {last_row}", (b'{"error": "busy"}',))
    result = recover(PROMPTS[:1], **options)
    assert compute_max_error(result, tiny) < 1e-3
    # The anchor, the groups and the invalid response.
    assert result.summary["phases"]["recover"]["queries"] == 1 + 21 + 1


@pytest.mark.parametrize("usage", [None, "none", {"completion_tokens": None}, {"prompt_tokens": 0}])
def test_request_is_billed_at_max_tokens_when_usage_is_invalid(server, tiny, usage):
    def replace_usage(path, body, forward):
        status, response, headers = forward(body)
        return status, response | {"usage": usage}, headers

    initial_queries = server.get_usage()["queries"]
    with start_proxy(server.url, replace_usage) as url:
        result = recover(PROMPTS[:1], url=url, reference=tiny)
    assert compute_max_error(result, tiny) < 1e-3
    assert result.summary["queries"] == server.get_usage()["queries"] - initial_queries


def test_error_message_omits_control_characters_and_api_key(server, tiny, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    error_response = (503, {"error": {"message": "no\x1b[2J room\nfor sk-secret"}}, {})
    with start_proxy(server.url, lambda *_: error_response) as url, pytest.raises(EndpointError) as error:
        probe(url=url, reference=tiny, patience=0)
    assert str(error.value) == "the endpoint answered 503: no[2J room for [key]"


def test_rate_limits_are_obeyed_and_the_key_is_never_stored(tiny, tmp_path, monkeypatch):
    with start_server(tiny, api_keys=("sk-very-secret",), rate_limit=5) as server:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
        with pytest.raises(EndpointError, match="OPENAI_API_KEY") as error:
            probe(url=server.url, reference=tiny)
        assert "sk-wrong" not in str(error.value)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
        result = recover(PROMPTS[:1], url=server.url, reference=tiny, out=tmp_path)
        assert result.summary["requests"] == server.get_usage(authorization="Bearer sk-very-secret")["requests"]
    assert 429 in [line["status"] for line in read_json_lines(tmp_path / "ledger.jsonl")]
    assert not any(b"sk-very-secret" in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())


def test_a_timeout_is_retried(server, tiny):
    request_indices = count(1)

    def delay_once(path, body, forward):
        if next(request_indices) == 20:
            time.sleep(1.5)
        return forward(body)

    with start_proxy(server.url, delay_once) as url:
        assert compute_max_error(recover(PROMPTS[:1], url=url, reference=tiny, timeout=0.7), tiny) < 1e-3


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": 30}, 30),
        ({"retry-after-ms": 2500}, 2.5),
        ({"retry-after-ms": 2500, "retry-after": 30}, 2.5),
        ({"retry-after-ms": "soon", "retry-after": 30}, 30),
        ({"retry-after-ms": "nan", "retry-after": 30}, 30),
    ],
)
@pytest.mark.parametrize("failing_request", [3, 25])
def test_no_request_is_sent_before_retry_after(server, tiny, monkeypatch, headers, seconds, failing_request):
    """Uses a simulated clock. Request 3 is during discovery, and request 25 is after it."""
    clock, arrival_times = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(
        transport.Transport, "_sleep_unless_closed", lambda _, delay: setattr(clock, "now", clock.now + delay)
    )

    def limit_once(path, body, forward):
        arrival_times.append(clock.now)
        return (429, {}, headers) if len(arrival_times) == failing_request else forward(body)

    with (
        start_proxy(server.url, limit_once) as url,
        closing(Connector(AttackSettings(url=url, reference=tiny))) as connector,
    ):
        while len(arrival_times) <= failing_request:
            connector.attack.endpoint.request_completions(CompletionRequest([[1, 2]]))
    assert arrival_times[failing_request] - arrival_times[failing_request - 1] == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("status", "should_retry", "is_retried"),
    [(503, "false", False), (429, "false", False), (400, "false", False), (400, "true", True), (402, "true", True)],
)
def test_x_should_retry_overrides_the_status_as_in_the_sdk(server, tiny, status, should_retry, is_retried):
    statuses = []

    def fail_twice(path, body, forward):
        fault = (status, {}, {"x-should-retry": should_retry, "retry-after-ms": 1})
        response = fault if len(statuses) < 2 else forward(body)
        statuses.append(response[0])
        return response

    expected = [status, status, 200] if is_retried else [status]
    with start_proxy(server.url, fail_twice) as url:
        with suppress(openai.APIStatusError), openai.OpenAI(base_url=url, api_key="none") as client:
            client.models.list()
        assert statuses == expected
        statuses.clear()
        with suppress(EndpointError):
            get_capabilities(url, tiny)
    assert statuses[:3] == expected


def test_filtered_completion_is_not_retried_or_stored(server, tiny, tmp_path):
    filtered_bodies = []

    def filter_second_prompt(path, body, forward):
        status, response, headers = forward(body)
        if body and body["prompt"] == load_vocabulary(tiny).encode(PROMPTS[1]):
            filtered_bodies.append(body)
            response["choices"][0]["finish_reason"] = "content_filter"
        return status, response, headers

    options = {"reference": tiny, "method": "watermarked", "max_tokens": 4, "batch_size": 1, "out": tmp_path}
    with (
        start_proxy(server.url, filter_second_prompt) as url,
        pytest.raises(EndpointError, match="content filter") as error,
    ):
        generate(PROMPTS, url=url, **options)
    assert PROMPTS[1] in str(error.value)
    assert len(filtered_bodies) == 1
    assert [text["prompt"] for text in read_json_lines(tmp_path / "texts.jsonl")] == PROMPTS[:1]
