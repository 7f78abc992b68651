"""The default policy, with real clients and with the fields that other clients send."""

import json
from decimal import Decimal

import httpx
import openai
import pydantic
import pytest
from starlette.responses import JSONResponse, StreamingResponse

from smoothmark_server.guard import GuardPolicy, guarding
from smoothmark_server.guard.screening import CHAT_PATH, screen_request
from smoothmark_server.protocol.errors import ApiError
from support import ROOT

USER_MESSAGE = {"role": "user", "content": "Hello"}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CLIENT_FIELDS = [
    {
        "messages": [
            USER_MESSAGE,
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL], **history_fields},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
        ]
    }
    for history_fields in (
        {"provider_specific_fields": {"refusal": None}, "function_call": None},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "index": 0}]},
    )
] + [
    {"messages": [USER_MESSAGE | {"content": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]}]},
    {"chat_template_kwargs": {"enable_thinking": True, "clear_thinking": False}},
    {"cache_salt": "a", "stop_token_ids": [2], "include_reasoning": False, "thinking_token_budget": 64},
    {"prompt_cache_retention": "in-memory"},
]
FORMAT_PATTERNS = [
    *json.loads((ROOT / "tests/data/zod-patterns.json").read_text()).values(),  # From `toJSONSchema` of Zod 4.7.4.
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    # pydantic 2.12's `Decimal`, without and with `max_digits` and `decimal_places`.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
    r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,5}|(?=[\d.]{1,8}0*$)\d{0,5}\.\d{0,2}0*$)",
    r"^(INV|ORD)-\d{4}$",
]
FORCING_PATTERNS = [
    *(r"^Well, .*", r"^Well", r"^Well\S*$", r"^Well[\s\S]*$", r"^[W][e][l][l]\x20[a-z]+$", r"^Well[^,]*$"),
    *(r"^(?=Well, ).*$", r"^(?![A-VX-Za-z])[A-Za-z]", r"^Well|^\d$", r"^昨天\w*$", r"^Well[[:space:]]\w+$"),
    *(r"^Yesterday_the_committee_\w*$", r"^([a-z]+ @ )+$", r'^a","b$', r"^(\d{100}){100}$", r"^(a)\1$", r"^\p{L}$"),
    *(
        "^" + "".join(f"[{letter}qxzjkv]" for letter in "yesterdaythecommittee") + r"\w*$",
        "(" * 1000,
        "a" * 2000,
        ["a"],
    ),
]


class Quote(pydantic.BaseModel):
    price: Decimal
    code: str = pydantic.Field(pattern=r"^[A-Z]{3}$")


QUOTE = Quote(price=Decimal("1.5"), code="EUR")


def get_price(item: str) -> str:
    """Return the price of an item."""
    return f"{item} costs 1.5"


async def build_model_response(request):
    """Simulate a model that calls the first tool, and returns `QUOTE` once the input has the tool's output."""
    body = await request.json()
    if body.get("tools") and "function_call_output" not in json.dumps(body["input"]):
        item = {"type": "function_call", "call_id": "1", "name": body["tools"][0]["name"], "arguments": '{"item":"a"}'}
    else:
        part = {"type": "output_text", "text": QUOTE.model_dump_json(), "annotations": [], "logprobs": None}
        item = {"type": "message", "role": "assistant", "content": [part]}
    reasoning = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm"}],
    }
    output = [reasoning, item | {"id": "item_1", "status": "completed"}]
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    response |= {"output": output, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    if not body.get("stream"):
        return JSONResponse(response)
    events = [
        {"type": f"response.{state}", "response": response, "sequence_number": index}
        for index, state in enumerate(("created", "completed"))
    ]
    return StreamingResponse((f"data: {json.dumps(event)}\n\n" for event in events), media_type="text/event-stream")


@pytest.fixture(scope="module")
def guard_url(shared_upstream):
    with guarding(shared_upstream.url) as url:
        yield url


@pytest.fixture
def client_options(guard_url, upstream):
    upstream.build_response = build_model_response
    return {"base_url": guard_url, "api_key": "unused", "max_retries": 0}


def screen_pattern(pattern):
    schema = {"properties": {"text": {"type": "string", "pattern": pattern}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return screen_request(GuardPolicy(), CHAT_PATH, {"messages": [USER_MESSAGE], "response_format": response_format})


def test_data_format_patterns_are_allowed():
    assert all(map(screen_pattern, FORMAT_PATTERNS))


@pytest.mark.parametrize("pattern", FORCING_PATTERNS, ids=lambda pattern: str(pattern)[:30])
def test_pattern_that_forces_text_is_refused(pattern):
    with pytest.raises(ApiError, match=r"^response_format: .*pattern"):
        screen_pattern(pattern)


def test_client_specific_fields_are_forwarded_unchanged(guard_url, upstream):
    bodies = [{"messages": [USER_MESSAGE]} | fields for fields in CLIENT_FIELDS]
    with httpx.Client(base_url=guard_url, params={"api-version": "2024-10-01-preview"}) as client:
        assert [client.post("chat/completions", json=body).json() for body in bodies] == [{"ok": True}] * len(bodies)
    assert [json.loads(body) for _, body in upstream.requests] == bodies
    assert upstream.requests[0][0].url.query == "api-version=2024-10-01-preview"


def test_health_checks_are_forwarded(guard_url, upstream):
    checks = [(method, path) for method in ("HEAD", "GET") for path in ("/ping", "/version")]
    with httpx.Client(base_url=guard_url.removesuffix("/v1")) as client:
        assert [client.request(*check).status_code for check in checks] == [200] * len(checks)
        assert client.head("/health").status_code == 200  # The proxy answers this itself.
    assert [(request.method, request.url.path) for request, _ in upstream.requests] == checks


def test_sdk_manages_stored_responses(guard_url, upstream):
    responses = openai.OpenAI(base_url=guard_url, api_key="unused", max_retries=0).responses
    responses.create(input="Hello", background=True, previous_response_id="resp_0", tools=[{"type": "web_search"}])
    responses.retrieve("resp_1")
    responses.retrieve("resp_1", stream=True, starting_after=3).close()
    responses.cancel("resp_1")
    responses.delete("resp_1")
    assert [request.method for request, _ in upstream.requests] == ["POST", "GET", "GET", "POST", "DELETE"]


def test_sdk_runs_a_tool_loop_and_streams(client_options):
    responses = openai.OpenAI(**client_options).responses
    tool = {"type": "function", "name": "get_price", "parameters": {"type": "object"}, "strict": True}
    options = {"model": "m", "tools": [tool], "text_format": Quote, "reasoning": {"effort": "low"}}
    output = responses.parse(input="Hello", **options).output
    for history in (output, [item.model_dump() for item in output]):
        items = [USER_MESSAGE, *history, {"type": "function_call_output", "call_id": "1", "output": "1.5"}]
        with responses.stream(input=items, **options) as stream:
            response = stream.get_final_response()
        assert response.output_parsed == QUOTE
    assert responses.create(input=[*items, *response.output, USER_MESSAGE]).output_text
    with pytest.raises(openai.BadRequestError, match="logprobs are not offered"):
        responses.create(input="Hello", include=["message.output_text.logprobs"])


async def test_openai_agents_runs_a_tool_loop(client_options, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_trace_processors([])
    async with openai.AsyncOpenAI(**client_options) as client:
        model, tools = agents.OpenAIResponsesModel("m", client), [agents.function_tool(get_price)]
        agent = agents.Agent(name="a", instructions="Quote.", model=model, tools=tools, output_type=Quote)
        first_run = await agents.Runner.run(agent, "Hello")
        second_run = agents.Runner.run_streamed(agent, [*first_run.to_input_list(), USER_MESSAGE])
        assert [event async for event in second_run.stream_events()]
    assert first_run.final_output == second_run.final_output == QUOTE
    assert [request.url.path for request, _ in upstream.requests] == ["/v1/responses"] * 3


async def test_pydantic_ai_runs_a_tool_loop(client_options, upstream):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all(False)
    async with openai.AsyncOpenAI(**client_options) as client:
        model = OpenAIResponsesModel("m", provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, instructions="Quote.", tools=[get_price], output_type=NativeOutput(Quote))
        first_run = await agent.run("Hello")
        second_run = await agent.run("Again", message_history=first_run.all_messages())
    assert first_run.output == second_run.output == QUOTE
    assert [request.url.path for request, _ in upstream.requests] == ["/v1/responses"] * 3
