"""The guard between a client and a server: as a proxy, as middleware and as a command."""

import asyncio
import http.client
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse
from transformers import AutoTokenizer

from smoothmark_server.api.app import create_app
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.engine.engine import Engine
from smoothmark_server.guard import Guard, GuardPolicy, guarding
from smoothmark_server.guard.upstream import UpstreamProxy
from smoothmark_server.settings import ServerSettings
from smoothmark_server.transport.body_reader import wait_for_disconnect
from smoothmark_server.transport.hosting import run_in_thread
from smoothmark_shared.errors import InputError
from support import (
    ROOT,
    SMOOTHMARK,
    create_tiny_checkpoint,
    create_watermark,
    find_free_port,
    load_runner,
    load_vocabulary,
    require_program,
    start_server,
    start_server_process,
)

HELLO = [{"role": "user", "content": "Hello"}]
CHAT_BODY = {"messages": HELLO}
TOOLS = [openai.pydantic_function_tool(openai.types.Model)]


def create_client(url, key="unused"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def stream_text(client, **options):
    chunks = client.chat.completions.create(messages=HELLO, stream=True, **options)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_sdk_gets_the_same_watermarked_text_through_the_guard(tiny):
    options = {"model": tiny, "seed": 1, "max_tokens": 150, "extra_body": {"ignore_eos": True}}
    with start_server(tiny, delta=4, allow_opt_out=True, api_keys=("k",)) as server, guarding(server.url) as url:
        text = (
            create_client(server.url, "k").chat.completions.create(messages=HELLO, **options).choices[0].message.content
        )
        assert stream_text(create_client(url, "k"), **options) == text
        assert (
            TokenDetector(server.engine.watermark).detect_sequences([load_vocabulary(tiny).encode(text)])[0].watermarked
        )
        assert [model.id for model in create_client(url, "k").models.list()] == [tiny]
        with pytest.raises(openai.BadRequestError, match="watermarking"):
            stream_text(create_client(url, "k"), model=tiny, extra_body={"watermarking": False})
        with pytest.raises(openai.AuthenticationError):
            stream_text(create_client(url, "wrong"), model=tiny)


def test_sdk_tool_call_is_accepted_as_history(upstream):
    arguments = '{"id": "a", "created": 1, "object": "model", "owned_by": "b"}'
    call = {"id": "1", "type": "function", "function": {"name": "Model", "arguments": arguments}}
    message = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm.", "annotations": []}

    async def build_response(_):
        return JSONResponse({"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]})

    upstream.build_response = build_response
    with guarding(upstream.url) as url:
        chat = create_client(url).chat.completions
        tool_call_message = chat.parse(model="m", messages=HELLO, tools=TOOLS).choices[0].message
        for history in (tool_call_message, tool_call_message.model_dump()):
            result = {"role": "tool", "tool_call_id": "1", "content": "done"}
            assert chat.create(model="m", messages=[*HELLO, history, result], tools=TOOLS).choices


def test_guard_proxies_llama_server(tmp_path):
    llama_server, port, weights = require_program("llama-server"), find_free_port(), tmp_path / "tiny.gguf"
    name = create_tiny_checkpoint("llama", tmp_path)
    AutoTokenizer.from_pretrained(name, bos_token="<|end|>").save_pretrained(name)
    runpy.run_path(str(ROOT / "benchmarks/to_gguf.py"))["main"](name, str(weights))
    command = [llama_server, "-m", weights, "--port", port, "-t", 1, "-np", 1, "--chat-template", "chatml"]
    grammar_flags = ["--grammar", "root ::= [a-z ]*"]  # llama-server rejects a random model's invalid UTF-8.
    direct_url, options = f"http://127.0.0.1:{port}/v1", {"model": "m", "seed": 1, "max_tokens": 8}
    with start_server_process(command + grammar_flags, port, stderr=subprocess.DEVNULL), guarding(direct_url) as url:
        text = stream_text(create_client(direct_url), **options)
        assert text
        assert [stream_text(create_client(url), **options) for _ in range(20)] == [text] * 20
        assert stream_text(create_client(url), **options, tools=TOOLS) == stream_text(
            create_client(direct_url), **options, tools=TOOLS
        )
        prefilled_body = {"messages": [*HELLO, {"role": "assistant", "content": "so"}]}
        for path, body in (
            ("/v1/chat/completions", CHAT_BODY | {"n_probs": 3}),
            ("/v1/chat/completions", prefilled_body),
            ("/completion", {"prompt": "a"}),
        ):
            responses = [httpx.post(base.removesuffix("/v1") + path, json=body | options) for base in (direct_url, url)]
            assert [response.status_code for response in responses] == [200, 400]


@pytest.mark.parametrize("stream", [False, True])
def test_response_is_not_buffered_and_a_disconnect_cancels_it(upstream, stream):
    received, cancelled = threading.Event(), threading.Event()

    async def generate_events():
        try:
            yield b"data: first\n\n"
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def build_response(request):
        received.set()
        if stream:
            return StreamingResponse(generate_events(), media_type="text/event-stream")
        await wait_for_disconnect(request.receive)
        cancelled.set()
        return Response()

    upstream.build_response = build_response
    with guarding(upstream.url) as url:
        connection = http.client.HTTPConnection(httpx.URL(url).netloc.decode(), timeout=30)
        connection.request("POST", "/v1/completions", '{"prompt": "a"}')
        assert received.wait(30)
        if stream:
            assert connection.getresponse().readline() == b"data: first\n"
        connection.close()
        assert cancelled.wait(30)


@pytest.mark.parametrize("status", [307, 429, 503])
def test_upstream_redirects_errors_and_cookies_are_only_forwarded(upstream, status):
    headers = {"retry-after": "7", "location": f"{upstream.url}/elsewhere", "set-cookie": "a=b"}

    async def build_response(_):
        return Response(b"busy", status, headers)

    upstream.build_response = build_response
    with guarding(upstream.url.replace("127.0.0.1", "localhost")) as url:
        *_, response = (httpx.post(f"{url}/chat/completions", json=CHAT_BODY) for _ in range(2))
    assert (response.status_code, response.content) == (status, b"busy")
    assert headers.items() <= dict(response.headers).items()
    assert [request.cookies for request, _ in upstream.requests] == [{}, {}]


def test_unreachable_upstream_is_a_502_and_a_truncated_response_is_aborted(upstream):
    with guarding(f"http://127.0.0.1:{find_free_port()}") as url:
        response = httpx.post(f"{url}/chat/completions", json=CHAT_BODY)
        assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_unreachable")
        assert httpx.get(url.removesuffix("/v1") + "/health").is_success

    async def generate_events():
        yield b"data: first\n\n"
        raise RuntimeError

    async def build_response(_):
        return StreamingResponse(generate_events())

    upstream.build_response = build_response
    with guarding(upstream.url) as url, pytest.raises(httpx.RemoteProtocolError):
        httpx.post(f"{url}/chat/completions", json=CHAT_BODY)


@pytest.mark.parametrize(
    "status_and_headers",
    [b"999 X\r\ncontent-length: 0", b"101 X", b"200 OK\r\nx: a\x01b\r\ncontent-length: 0", b"abc"],
)
def test_invalid_upstream_response_is_a_502(status_and_headers):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        guarding(f"http://127.0.0.1:{listener.getsockname()[1]}") as url,
        ThreadPoolExecutor(1) as executor,
    ):
        response = executor.submit(httpx.get, f"{url}/models", timeout=30)
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 %b\r\n\r\n" % status_and_headers)
            assert (response.result().status_code, response.result().json()["error"]["code"]) == (
                502,
                "upstream_invalid",
            )


def test_invalid_upstream_chunk_aborts_the_response():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        guarding(f"http://127.0.0.1:{listener.getsockname()[1]}") as url,
    ):
        client = http.client.HTTPConnection(httpx.URL(url).netloc.decode(), timeout=30)
        client.request("GET", "/v1/models")
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n")
            response = client.getresponse()
            assert response.read(2) == b"ok"
            connection.sendall(b"not a chunk size\r\n")
            with pytest.raises(http.client.IncompleteRead):
                response.read()
        client.close()


@pytest.mark.parametrize("watch_only", [False, True])
def test_large_body_is_forwarded_unchanged(upstream, watch_only):
    body = b'{"prompt":"%b"}' % os.urandom(500_000).hex().encode()
    with guarding(upstream.url, watch_only=watch_only) as url:
        for content in (body, iter([body[:9], body[9:]])):
            assert httpx.post(f"{url}/completions", content=content).is_success
    assert [received == body for _, received in upstream.requests] == [True, True]


@pytest.mark.parametrize(
    ("metrics_key", "is_public", "expected_statuses"),
    [(None, False, [200, 200, 200]), (None, True, [401, 401, 401]), ("secret", False, [401, 401, 200])],
)
def test_metrics_need_a_key_beyond_loopback(upstream, metrics_key, is_public, expected_statuses):
    with run_in_thread(Guard(UpstreamProxy(upstream.url), metrics_key=metrics_key, is_public=is_public)) as url:
        credentials = [{}, {"authorization": "Bearer other"}, {"authorization": "Bearer secret"}]
        responses = [httpx.get(url.removesuffix("/v1") + "/metrics", headers=headers) for headers in credentials]
    assert [response.status_code for response in responses] == expected_statuses
    assert all(("smoothmark_guard_alarms" in response.text) == response.is_success for response in responses)


def test_middleware_omits_its_counters_from_a_public_metrics_page(upstream):
    with run_in_thread(Guard(upstream.create_app(), is_public=True)) as url:
        assert httpx.get(url.removesuffix("/v1") + "/metrics").text == '{"ok":true}'


def test_sigterm_before_the_event_loop_starts_stops_the_command(upstream):
    script = (
        "import gc, signal; from smoothmark.cli import main; "
        "gc.freeze = lambda: signal.raise_signal(signal.SIGTERM); main()"
    )
    command = [sys.executable, "-c", script, "guard", "--upstream", upstream.url, "--port", "0"]
    assert subprocess.run(command, timeout=60, check=False).returncode == 0


def test_request_target_cannot_change_the_upstream_host(upstream):
    with guarding(upstream.url, watch_only=True) as url:
        other_host = f"127.0.0.1:{find_free_port()}"
        for target in (f"http://{other_host}/v1/models", f"//{other_host}/v1/models", f"/@{other_host}/"):
            connection = http.client.HTTPConnection(httpx.URL(url).netloc.decode())
            connection.request("GET", target, headers={"host": other_host})
            assert connection.getresponse().status == 200
            connection.close()
    assert [request.url.port for request, _ in upstream.requests] == [httpx.URL(upstream.url).port] * 3


def test_middleware_reads_its_policy_from_the_environment(tiny, tmp_path, monkeypatch):
    GuardPolicy(min_reply_tokens=3).write_file(tmp_path / "guard.toml")
    monkeypatch.setenv("SMOOTHMARK_GUARD_POLICY", str(tmp_path / "guard.toml"))
    settings = ServerSettings(model=tiny, allow_opt_out=True, api_keys=("k",))
    app = create_app(Engine(load_runner(tiny), load_vocabulary(tiny), create_watermark(tiny), settings))
    app.add_middleware(Guard)
    with run_in_thread(app) as url:
        assert stream_text(create_client(url, "k"), model=tiny, max_tokens=3, extra_body={"ignore_eos": True})
        for field, value in {"max_tokens": 2, "watermarking": False}.items():
            assert (
                httpx.post(f"{url}/chat/completions", json=CHAT_BODY | {field: value}).json()["error"]["param"] == field
            )
        metrics = url.removesuffix("/v1") + "/metrics"
        assert httpx.get(metrics).status_code == 401
        metrics_text = httpx.get(metrics, headers={"authorization": "Bearer k"}).text
    assert 'smoothmark_queries_total{account="key1"} 3.0' in metrics_text
    assert 'smoothmark_guard_requests_total{verdict="forbidden"} 2.0' in metrics_text


def test_guard_setting_wraps_the_server_in_process(tiny):
    with start_server(tiny, guard=True) as server:
        assert [server.post(prompt=prompt).status_code for prompt in ("a", [1])] == [200, 400]


def test_compose_profile_command_guards_the_server(upstream):
    compose = [
        require_program("docker-compose"),
        "-f",
        ROOT / "docker-compose.yml",
        "--profile=guard",
        "config",
        "--format=json",
    ]
    services = json.loads(subprocess.check_output(compose, env=os.environ | {"HF_TOKEN": "token"}))["services"]
    token_services = [name for name, service in services.items() if "HF_TOKEN" in service.get("environment", {})]
    assert sorted(token_services) == ["detector", "server"]
    guard, port = services["guard"], find_free_port()
    [mapping], [policy] = guard["ports"], guard["volumes"]
    assert mapping["host_ip"] == "127.0.0.1"
    substitutions = {
        "http://server:8000": upstream.url,
        "0.0.0.0": "127.0.0.1",
        "8001": port,
        policy["target"]: policy["source"],
    }
    with start_server_process(
        [*SMOOTHMARK, *(substitutions.get(argument, argument) for argument in guard["command"])], port
    ):
        url = f"http://127.0.0.1:{port}/v1/completions"
        assert [httpx.post(url, json={"prompt": prompt}).status_code for prompt in ("a", [1])] == [200, 400]


def test_command_runs_without_torch_and_exits_cleanly(upstream, tmp_path):
    (policy := tmp_path / "guard.toml").write_text("chat_only = true")
    without_torch = "import sys; sys.modules['torch'] = None; from smoothmark.cli import main; main()"
    command, port = [sys.executable, "-c", without_torch, "guard", "--policy", policy], find_free_port()
    environment = os.environ | {"SMOOTHMARK_GUARD_PORT": str(port)}
    with start_server_process([*command, "--upstream", upstream.url], port, env=environment) as process:
        assert httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=CHAT_BODY).is_success
        assert httpx.post(f"http://127.0.0.1:{port}/v1/completions", json={"prompt": "a"}).status_code == 400
        incomplete_connection = http.client.HTTPConnection("127.0.0.1", port)
        incomplete_connection.request("POST", "/v1/chat/completions", "{", {"content-length": "99"})
        assert httpx.get(f"http://127.0.0.1:{port}/health").is_success
        process.terminate()
        assert process.wait(30) == 0
        incomplete_connection.close()


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "ftp://a", "http://me:secret@a", "http://a?key=secret", "http://a:x"]
)
def test_invalid_upstream_error_omits_credentials(url):
    with pytest.raises(InputError, match="upstream") as error:
        guarding(url)
    assert "secret" not in str(error.value)
