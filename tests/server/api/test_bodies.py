"""The request bodies of standard clients, and the errors for invalid bodies."""

import asyncio
import http.client
import json
import tracemalloc
from unittest.mock import patch

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.schema.requests import ChatBody, CompletionBody
from smoothmark_server.serve import running
from smoothmark_server.transport import body_parser, body_reader
from support import start_server

pytestmark = pytest.mark.quick

USER_MESSAGE = {"role": "user", "content": "Hello"}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}
NO_OP_FIELDS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1.0,
    "min_tokens": 0,
    "response_format": {"type": "text"},
}
NO_OP_CHAT_FIELDS = {"tools": [], "tool_choice": "none", "store": False, "metadata": {"a": "b"}, "top_logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny):
    with start_server(tiny) as server:
        yield server


def post_request(server, **body):
    if "messages" in body:
        return server.post("chat/completions", **{"max_tokens": 12, "seed": 1, **body})
    return server.post(**{"prompt": "the", "max_tokens": 12, "seed": 1, **body})


def get_choices(server, **body):
    response = post_request(server, **body)
    assert response.is_success, response.text
    return response.json()["choices"]


def test_no_op_values_are_accepted(server):
    unmatched_stops = [f"never {index}" for index in range(20)]
    assert get_choices(server, **NO_OP_FIELDS, best_of=1, suffix="", stop=unmatched_stops) == get_choices(server)
    history = [USER_MESSAGE | {"name": "ann"}, {"role": "assistant", "content": "a", "tool_calls": []}, USER_MESSAGE]
    minimal_history = [{"role": message["role"], "content": message["content"]} for message in history]
    assert get_choices(server, messages=history, **NO_OP_FIELDS, **NO_OP_CHAT_FIELDS) == get_choices(
        server, messages=minimal_history
    )
    assert post_request(server, stream=True, stream_options={"include_obfuscation": False}).text.endswith("[DONE]\n\n")


def test_null_prompt_and_prompt_cache_hints_are_accepted(server):
    assert get_choices(server, prompt=None) == get_choices(server, prompt="")
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    hints = {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}, "prompt_cache_retention": "24h"}
    assert get_choices(server, messages=[USER_MESSAGE | {"content": [part]}], **hints) == get_choices(
        server, messages=[USER_MESSAGE]
    )


def test_sampling_fields_affect_the_output(server):
    greedy = get_choices(server, temperature=0)
    assert get_choices(server, top_k=1) == get_choices(server, min_p=1) == greedy != get_choices(server)
    repetitive_request = {"temperature": 0, "prompt": [7, 7, 7], "max_tokens": 40}
    assert get_choices(server, **repetitive_request, repetition_penalty=2) != get_choices(server, **repetitive_request)
    assert post_request(server, logit_bias={"0": 100}, min_tokens=5).json()["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": [1, 2, 3.0]}, "prompt[2]: Input should be a valid integer"),
        ({"prompt": [[1], [2, None]]}, "prompt[1][1]: Input should be a valid integer"),
        ({"prompt": ["a", 1]}, "prompt[1]: Input should be a valid string"),
        ({"stop": ["a"] * 65}, "stop: at most 64 stop strings"),
        ({"stop": ["a", ""]}, "stop: a stop string must have from 1"),
        ({"stop": {}}, "stop: Input should be a string or a list"),
        ({"best_of": 2}, "best_of: must equal n"),
        ({"min_tokens": 13}, "min_tokens: must not exceed"),
        (
            {"response_format": {"type": "json_object"}},
            "response_format: this server does not support structured output",
        ),
        ({"stream": True, "stream_options": {"a": 1}}, "stream_options.a: not supported"),
        ({"stream": True, "stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation: "),
        ({"messages": [USER_MESSAGE], "store": True}, "store: "),
        (
            {"messages": [USER_MESSAGE, USER_MESSAGE | {"content": [IMAGE_PART]}]},
            "messages[1].content[0]: this server supports only text",
        ),
        ({"messages": [USER_MESSAGE | {"content": [{"type": "text"}]}]}, "messages[0].content[0].text: Field required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content: Field required"),
        ({"messages": [USER_MESSAGE | {"role": "tool"}]}, "messages[0].role: this server does not call tools"),
        ({"x" * 9999: 1}, "x" * 100 + ": not supported"),
    ],
    ids=range(17),
)
def test_error_names_the_invalid_field(server, body, message):
    error = post_request(server, **body).json()["error"]
    assert error["message"].startswith(message)
    assert message.startswith(error["param"])


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (CompletionBody, lambda: {"prompt": [1] * 1_040_000 + [None]}),
        (CompletionBody, lambda: {"prompt": [[]] * 690_000}),
        (CompletionBody, lambda: {"prompt": "a", "stop": [0] * 1_000_000}),
        (CompletionBody, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(150_000))}),
        (CompletionBody, lambda: dict.fromkeys(range(150_000), 0)),
        (ChatBody, lambda: {"messages": [USER_MESSAGE | {"content": [{}] * 690_000}]}),
        (ChatBody, lambda: {"messages": [0] * 1_000_000}),
    ],
    ids=range(7),
)
def test_large_malformed_body_uses_bounded_memory(model, body):
    content = json.dumps(body(), separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as error_info:
            body_parser.validate_body(model, body_parser.parse_json(content))
        assert tracemalloc.get_traced_memory()[1] < 30 * len(content)
    finally:
        tracemalloc.stop()
    assert error_info.value.__context__ is None or error_info.value.__context__.error_count() == 1


@given(st.lists(st.text('\\"[{,a', max_size=6), max_size=9))
def test_element_counts_ignore_brackets_in_strings(texts):
    content = json.dumps({"a": [[text] for text in texts]}).encode()
    counts = {"MAX_CONTAINERS": 2 + len(texts), "MAX_STRINGS": 1 + len(texts), "MAX_VALUES": max(1, len(texts))}
    with patch.multiple(body_parser, **counts):
        body_parser._check_element_counts(content)
    for name, count in counts.items():
        with patch.object(body_parser, name, count - 1), pytest.raises(ApiError, match=f"more than {count - 1} "):
            body_parser._check_element_counts(content)


def test_incomplete_body_times_out(server, monkeypatch):
    monkeypatch.setattr(body_reader, "BODY_TIMEOUT_SECONDS", 0.01)
    connection = http.client.HTTPConnection(httpx.URL(server.url).netloc.decode(), timeout=30)
    connection.request("POST", "/v1/completions", "{", {"content-length": "99"})
    assert connection.getresponse().status == 408
    connection.close()


async def test_server_starts_inside_a_running_event_loop(tiny):
    with running(model=tiny, watermark="2gram", cache_mb=16) as server:
        assert httpx.post(f"{server.url}/completions", json={"prompt": "a"}).is_success  # noqa: ASYNC210
    with pytest.raises(httpx.ConnectError):
        await asyncio.to_thread(httpx.get, f"{server.url}/models")
