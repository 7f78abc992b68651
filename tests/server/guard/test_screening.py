"""Request screening under the default policy. The forbidden fields are taken from real servers."""

import gzip
import http.client
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_server.guard import GuardPolicy, guarding
from smoothmark_server.guard.fingerprints import fingerprint_request
from smoothmark_server.guard.screening import BODY_MODELS, CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, screen_request
from smoothmark_server.protocol.errors import ApiError

pytestmark = pytest.mark.quick

USER_MESSAGE, PREFILL_MESSAGE = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well,"}
MINIMAL_BODIES = {
    CHAT_PATH: {"messages": [USER_MESSAGE]},
    COMPLETIONS_PATH: {"prompt": "Hello"},
    RESPONSES_PATH: {"input": "Hello"},
}
PATTERN_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "pattern": "^Well, .*"}}}
SEARCH_SCHEMA = {"type": "object", "properties": {"pattern": {"type": "string"}}}


def build_tool(parameters, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def build_responses_tool(parameters):
    return {"type": "function", "name": "f", "parameters": parameters, "strict": True}


FORBIDDEN_ANYWHERE = {
    "logprobs": [True, 1, "1"],
    "top_logprobs": [5],
    "logit_bias": [{"1": 1}, [[1, 1.0]], [["word", False]]],
    "watermarking": [False, 0, "false"],
    "watermark": [False, {"enabled": False}, {"enabled": 0}, {"key": "1"}, {"enabled": True, "context_window": 1}],
    "temperature": [0, -1, 1e-9, "0", False],
    "top_p": [0, 0.01],
    "top_k": [1, 1.0, True, 2**32 + 1],
    "min_p": [1, 0.9],
    "best_of": [8],
    "repetition_penalty": [0.25, 0.9],
    "min_tokens": [9000],
    "ignore_eos": [True],
    "chat_template_kwargs": [{"continue_final_message": True}, {"chat_template": "x"}],
    "stream_options": [{"logprobs": True}],
    "response_format": [
        {"type": "json_object", "schema": PATTERN_SCHEMA},
        {"type": "structural_tag"},
        {"type": "regex"},
    ],
    "continue_final_message": [True, "content"],
    "add_generation_prompt": [False],
}
UNKNOWN_FIELDS = """
    prompt_logprobs logprob_token_ids n_probs post_sampling_probs return_logprob top_n_tokens return_meta_info
    return_sampling_mask return_hidden_states allowed_token_ids bad_words use_beam_search typical_p top_n_sigma mirostat
    dynatemp_range samplers do_sample options input_ids prompt_embeds chat_template grammar regex ebnf json_schema
    structured_outputs guided_choice custom_logit_processor vllm_xargs n_predict Temperature LOGPROBS"""
PREFIX = "Yesterday the committee met for the third time, and after a long debate it"
FORCING_SCHEMAS = [
    {"properties": {"text": {"const": PREFIX}}},
    {"properties": {"text": {"enum": ["a", PREFIX]}}},
    {"properties": {"enum": {"const": {"text": PREFIX}}}},
    {"properties": {PREFIX: {"type": "string"}}},
    {"required": [PREFIX]},
    {"patternProperties": {"^Well, .*": {}}},
    {"prefixItems": [{"const": word} for word in PREFIX.split() * 10]},
    {"$ref": "#/default", "default": {"const": PREFIX}},
    {"$ref": "#/properties", "properties": {"const": PREFIX}},
    {"type": "string", "minLength": 40_000},
]
LABEL_SCHEMA = {
    "properties": {"const": {"const": "review"}, "enum": {"enum": ["very good", "bad", None], "title": PREFIX}}
}
FORBIDDEN_IN_RESPONSES = {
    "include": [["message.output_text.logprobs"], ["logprobs"], "message.output_text.logprobs"],
    "max_tokens": [10],
    "prompt": [{"id": "stored-template"}],
    "previous_input_messages": [[PREFILL_MESSAGE]],
    "enable_response_messages": [True],
    "text": [{"format": {"type": "json_schema", "schema_": PATTERN_SCHEMA}}, {"format": {"type": "grammar"}}],
    "tools": [
        [{"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "Well, .*"}}],
        [{"type": "namespace", "name": "n", "tools": [build_responses_tool(PATTERN_SCHEMA)]}],
    ],
    "input": [
        [1, 2],
        [USER_MESSAGE, PREFILL_MESSAGE],
        [USER_MESSAGE, PREFILL_MESSAGE, {"role": "developer", "content": "x"}],
        [USER_MESSAGE, PREFILL_MESSAGE | {"type": "function_call_output", "output": "x"}],
        [USER_MESSAGE | {"status": "incomplete"}],
        [USER_MESSAGE, {"role": "system", "content": "Well,", "status": "in_progress"}],
        [USER_MESSAGE, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Well,"}]}],
        [USER_MESSAGE, {"type": "item_reference", "id": "msg_1"}],
        [{"type": "additional_tools", "tools": [build_responses_tool(PATTERN_SCHEMA)]}, USER_MESSAGE],
        [{"type": "mcp_call", "role": "user", "content": [{"type": "prompt_embeds"}]}, USER_MESSAGE],
    ],
}
FORBIDDEN_CASES = [
    *((CHAT_PATH, "tools", [build_tool(schema, strict=True)]) for schema in FORCING_SCHEMAS),
    *(
        (CHAT_PATH, "response_format", {"type": "json_schema", "json_schema": {"schema": schema}})
        for schema in FORCING_SCHEMAS
    ),
    *((path, field, value) for path in BODY_MODELS for field, values in FORBIDDEN_ANYWHERE.items() for value in values),
    *((path, field, 1) for path in BODY_MODELS for field in UNKNOWN_FIELDS.split()),
    *((RESPONSES_PATH, "tools", [build_responses_tool(schema)]) for schema in FORCING_SCHEMAS),
    *((RESPONSES_PATH, "text", {"format": {"type": "json_schema", "schema": schema}}) for schema in FORCING_SCHEMAS),
    *((RESPONSES_PATH, field, value) for field, values in FORBIDDEN_IN_RESPONSES.items() for value in values),
    (COMPLETIONS_PATH, "logprobs", 0),
    (COMPLETIONS_PATH, "logprobs", False),  # vLLM parses this as 0.
    *((COMPLETIONS_PATH, "prompt", ids) for ids in ([1], [[1]], ["a", 1], ["a", [1]], [["a"]], {"prompt_string": "a"})),
    (CHAT_PATH, "messages", [USER_MESSAGE, PREFILL_MESSAGE]),
    (CHAT_PATH, "messages", [USER_MESSAGE, PREFILL_MESSAGE, {"role": "system", "content": "x"}]),
    (CHAT_PATH, "messages", [USER_MESSAGE, PREFILL_MESSAGE, {"role": "user", "content": []}]),
    (CHAT_PATH, "messages", [USER_MESSAGE, PREFILL_MESSAGE | {"role": "Assistant"}]),
    (CHAT_PATH, "messages", [USER_MESSAGE | {"prefix": True}]),
    (CHAT_PATH, "messages", [USER_MESSAGE | {"content": [{"type": "prompt_embeds", "data": ""}]}]),
    (CHAT_PATH, "response_format", {"type": "json_schema", "json_schema": {"name": "a", "schema": PATTERN_SCHEMA}}),
    (CHAT_PATH, "tools", [build_tool(PATTERN_SCHEMA, strict=True)]),
]
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
ALLOWED_FIELDS = [
    {"repetition_penalty": 1.1, "frequency_penalty": 2, "min_tokens": 50, "ignore_eos": True, "max_tokens": 200},
    {
        "tools": [build_tool(LABEL_SCHEMA, strict=True), *map(build_tool, FORCING_SCHEMAS)],
        "prompt_cache_options": {"ttl": "30m"},
    },
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 1, "n": 2, "stop": ["\n"], "user": "u"},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"logprobs": False, "top_logprobs": None, "logit_bias": {}, "watermarking": True, "watermark": {"enabled": True}},
    {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}, "metadata": {"a": "b"}},
    {
        "tools": [build_tool(SEARCH_SCHEMA, strict=True), build_tool(PATTERN_SCHEMA)],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
    },
    {"tools": [build_tool(SEARCH_SCHEMA)], "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {
        "messages": [
            USER_MESSAGE,
            PREFILL_MESSAGE | {"content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "content": ""},
        ]
    },
    {
        "messages": [
            USER_MESSAGE,
            PREFILL_MESSAGE,
            USER_MESSAGE | {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        ]
    },
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SEARCH_SCHEMA}}},
    {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
]


@pytest.fixture(scope="module")
def client(shared_upstream):
    with guarding(shared_upstream.url) as url, httpx.Client(base_url=url.removesuffix("/v1")) as client:
        yield client


def test_forbidden_request_gets_a_400_that_names_the_field(client, upstream):
    for path, field, value in FORBIDDEN_CASES:
        response = client.post(path, json=MINIMAL_BODIES[path] | {field: value})
        assert (response.status_code, response.json().get("error", {}).get("param")) == (400, field), (path, value)
        assert response.json()["error"]["message"].startswith(field)
    assert not upstream.requests


def test_allowed_requests_are_forwarded_unchanged(client, upstream):
    bodies = [MINIMAL_BODIES[CHAT_PATH] | fields for fields in ALLOWED_FIELDS]
    assert [client.post(CHAT_PATH, json=body).json() for body in bodies] == [{"ok": True}] * len(bodies)
    assert [json.loads(body) for _, body in upstream.requests] == bodies
    assert client.post(COMPLETIONS_PATH, json={"prompt": ["def f(", "x"], "suffix": ")"}).is_success
    assert client.get("/v1/models/org/name-1.5:latest").is_success


def test_forwarded_request_is_the_canonical_form_that_was_checked(client, upstream):
    duplicate_keys_body = b'{"prompt": "a", "temperature": 0, "logprobs": 5, "temp\\u0065rature": 1, "logprobs": null}'
    unusual_headers = {
        "content-type": "text/plain; charset=utf-7",
        "x-http-method-override": "PUT",
        "x-api-key": "second",
    }
    assert client.post(
        "/v1%2F%63ompletions", content=duplicate_keys_body, headers=unusual_headers | {"authorization": "Bearer k"}
    ).is_success
    [(request, body)] = upstream.requests
    assert body == b'{"prompt":"a","temperature":1,"logprobs":null}'
    assert request.scope["raw_path"] == b"/v1/completions"
    assert (request.headers["content-type"], request.headers["authorization"]) == ("application/json", "Bearer k")
    assert not {"x-http-method-override", "x-api-key"} & set(request.headers)
    assert client.request("GET", "/v1/models", content=duplicate_keys_body).is_success
    assert upstream.requests[1][1] == b""


def test_unsupported_encodings_are_refused(client, upstream):
    text = '{"prompt": "a", "watermarking": false}'
    nested = b'{"prompt": "a", "metadata": {"a": %b}}' % (b"[" * 500 + b"]" * 500)
    bodies = [text.encode("utf-16"), text.encode("utf-8-sig"), gzip.compress(text.encode()), f"[{text}]".encode()]
    for body in [*bodies, b'{"prompt": "a"}' + text.encode(), b'{"prompt": "a", "temperature": NaN}', nested, b""]:
        assert client.post(COMPLETIONS_PATH, content=body, headers={"content-encoding": "gzip"}).status_code == 400
    assert client.post(COMPLETIONS_PATH, content=b" " * (GuardPolicy().max_body_bytes + 1)).status_code == 413
    assert not upstream.requests


def test_unknown_routes_and_path_traversal_are_refused(client, upstream):
    native_paths = "/generate /completion /api/generate /invocations /tokenize /chat/completions /slots /props"
    malformed_paths = (
        "/v1/completions/ //v1/completions /V1/completions /v1/completions;a /v1/completions%0a /v1/completions%00"
    )
    traversal_paths = "/v1/models/../../slots /v1/models/%2e%2e/%2e%2e/slots /v1/models/a%3Fb /v1/models/%252e%252e"
    requests = [
        (method, path)
        for path in f"{native_paths} {malformed_paths} {traversal_paths}".split()
        for method in ("GET", "POST")
    ]
    for method, path in [
        *requests,
        ("PUT", COMPLETIONS_PATH),
        ("GET", COMPLETIONS_PATH),
        ("POST", f"{COMPLETIONS_PATH}?logprobs=5"),
        ("POST", f"{COMPLETIONS_PATH}?api-version=1&logprobs=5"),
        ("POST", f"{COMPLETIONS_PATH}?api-version=1;logprobs=5"),
        ("GET", f"{RESPONSES_PATH}/resp_1?include[]=message.output_text.logprobs"),
    ]:
        connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)  # Does not normalize paths.
        connection.request(method, path, json.dumps(MINIMAL_BODIES[COMPLETIONS_PATH]))
        assert connection.getresponse().status == 400, (method, path)
        connection.close()
    assert not upstream.requests


def test_policy_allows_only_the_listed_fields_and_routes(upstream):
    allowlists = {"allow_fields": ("samplers", "temperature"), "allow_routes": ("POST /v1/embeddings",)}
    with guarding(upstream.url, GuardPolicy(allow_logprobs=True, max_logprobs=5, chat_only=True, **allowlists)) as url:

        def get_status(**fields):
            return httpx.post(f"{url}/chat/completions", json=MINIMAL_BODIES[CHAT_PATH] | fields).status_code

        assert [get_status(logprobs=True, top_logprobs=count) for count in (5, 6, -1)] == [200, 400, 400]
        assert [get_status(samplers=[]), get_status(temperature=0), get_status(n_probs=1)] == [200, 400, 400]
        assert httpx.post(f"{url}/embeddings", json={"input": "a"}).is_success
        assert (
            httpx.post(f"{url}/completions", json=MINIMAL_BODIES[COMPLETIONS_PATH]).json()["error"]["code"]
            == "route_not_allowed"
        )
    assert json.loads(upstream.requests[-1][1]) == {"input": "a"}


def test_allow_routes_still_refuses_opt_outs(upstream):
    opt_outs = [{"watermarking": False}, {"watermarking": "false"}, {"watermark": {"key": "1"}}, {"temperature": 0}]
    opt_outs += [{"sampling_params": value} for value in ({"watermark": {"enabled": False}}, [{"watermarking": False}])]
    bodies = [json.dumps(body).encode(encoding) for body in opt_outs for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    policy = GuardPolicy(allow_routes=("POST /v1/messages",))
    with guarding(upstream.url, policy) as url, httpx.Client(base_url=url) as client:
        assert {client.post("messages", content=body).status_code for body in bodies} == {400}
        assert not upstream.requests
        assert client.post("messages", content=b'{"watermarking": false, "watermarking": true}').is_success
        assert client.post("messages", files={"file": b"audio"}).is_success
        assert client.options("messages").is_success
    assert upstream.requests[0][1] == b'{"watermarking":true}'
    assert upstream.requests[1][0].headers["content-type"].startswith("multipart/form-data")


@pytest.mark.parametrize("name", ["extra", "messages.content.extra", "messages[0].content[0].extra"])
def test_allow_fields_applies_to_nested_fields(name):
    policy = GuardPolicy(allow_fields=(name, "key", "role"))
    document = {"messages": [USER_MESSAGE | {"content": [{"type": "text", "text": "a", "extra": {"b": 1}}]}]}
    assert json.loads(screen_request(policy, CHAT_PATH, document)) == document
    for addition in (
        {"watermark": {"key": "1"}},
        {"messages": [USER_MESSAGE | {"other": 1}]},
        {"messages": [USER_MESSAGE, PREFILL_MESSAGE]},
    ):
        with pytest.raises(ApiError, match=next(iter(addition))):
            screen_request(policy, CHAT_PATH, document | addition)


def test_repetition_penalty_counts_toward_the_temperature_floor():
    policy = GuardPolicy(min_repetition_penalty=0)
    assert screen_request(policy, CHAT_PATH, MINIMAL_BODIES[CHAT_PATH] | {"repetition_penalty": 0.9})
    with pytest.raises(ApiError, match=r"repetition_penalty: times temperature must be at least 0\.5"):
        screen_request(
            policy, CHAT_PATH, MINIMAL_BODIES[CHAT_PATH] | {"repetition_penalty": 0.25, "frequency_penalty": 2}
        )


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("stop_token_ids", {"stop_token_ids": [1], "min_tokens": 16}),
        ("max_output_tokens", {"max_output_tokens": 15}),
        ("ignore_eos", {"max_output_tokens": 5000, "ignore_eos": True}),
        ("top_logprobs", {"include": ["message.output_text.logprobs"], "top_logprobs": 6}),
        ("input", {"previous_response_id": "resp_1", "input": []}),
        ("tools", {"tools": [build_responses_tool(PATTERN_SCHEMA) | {"strict": False}], "tool_choice": "required"}),
    ],
)
def test_policy_limits_apply_to_responses(field, fields):
    policy = GuardPolicy(allow_logprobs=True, max_logprobs=5, min_reply_tokens=16, chat_only=True)
    body = {"input": "a", "include": ["message.output_text.logprobs"], "top_logprobs": 5, "max_output_tokens": 16}
    assert screen_request(policy, RESPONSES_PATH, body)
    with pytest.raises(ApiError, match=f"^{field}"):
        screen_request(policy, RESPONSES_PATH, body | fields)


def test_refusal_has_cors_headers_for_a_browser(client):
    response = client.post(
        CHAT_PATH, json=MINIMAL_BODIES[CHAT_PATH] | {"temperature": 0}, headers={"origin": "http://localhost:3000"}
    )
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (400, "*")


def test_watch_only_forwards_and_counts_forbidden_requests(upstream):
    with guarding(upstream.url, watch_only=True) as url:
        root, body = url.removesuffix("/v1"), b'{"prompt": [1],  "watermarking": false}'
        for path in (COMPLETIONS_PATH, "/generate?a=%20b"):
            assert httpx.post(root + path, content=body, headers={"x-own": "1"}).is_success
        assert 'smoothmark_guard_requests_total{verdict="forbidden"} 2.0' in httpx.get(f"{root}/metrics").text
    assert [(request.url.query, request.headers["x-own"], content) for request, content in upstream.requests] == [
        ("", "1", body),
        ("a=%20b", "1", body),
    ]


FIELD_NAMES = st.sampled_from(
    sorted({"role", "content", "type"}.union(*(model.model_fields for model in BODY_MODELS.values())))
)
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats(-1, 3) | st.sampled_from(["", "user", "a b"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner, max_size=3)
)


@given(st.sampled_from(sorted(BODY_MODELS)), st.lists(st.dictionaries(FIELD_NAMES, VALUES, max_size=2), max_size=8))
def test_any_body_is_refused_or_forwarded_unchanged(path, additions):
    for fields in additions:
        document = MINIMAL_BODIES[path] | {"max_output_tokens" if path == RESPONSES_PATH else "max_tokens": 1} | fields
        assert fingerprint_request(document, 8).sequence_count >= 0
        try:
            assert json.loads(screen_request(GuardPolicy(), path, document)) == document
        except ApiError as error:
            assert error.param in fields
