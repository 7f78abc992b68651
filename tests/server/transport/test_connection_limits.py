"""The limits on connections and on bodies in flight, which the server and the guard share."""

import asyncio
import gc
import http.client
import socket
import tracemalloc
from contextlib import ExitStack

import httpx
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request
from starlette.responses import Response

from smoothmark_server.guard import Guard
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.transport import body_reader, connections
from smoothmark_server.transport.body_reader import BodyReader
from smoothmark_server.transport.hosting import run_in_thread

GET_REQUEST = b"GET / HTTP/1.1\r\n\r\n"
LARGE_RESPONSE_BYTES = 32 << 20


async def echo_body(scope, receive, send):
    if scope["type"] == "lifespan":
        for event in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{event}.complete"})
    elif scope["path"] == "/early":
        await Response(status_code=400)(scope, receive, send)
    elif scope["path"] == "/large":
        await Response(bytes(LARGE_RESPONSE_BYTES))(scope, receive, send)
    else:
        await Response(await Request(scope, receive).body())(scope, receive, send)


@pytest.fixture
def connect():
    with run_in_thread(echo_body) as url, ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30))


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize(
    ("request_bytes", "expected_status"),
    [
        (b"GET / HTTP/1.1\r\nx: %b\r\n\r\n" % (b"a" * 60_000), 200),
        (b"GET / HTTP/1.1\r\nx: %b\r\n\r\n" % (b"a" * 2_000_000), 431),
        (b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * 70_000), 431),
        (b"GET / HTTP/1.1\r\n%b\r\n" % (b"x: a\r\n" * 201), 431),
        (b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: %b" % (b"a" * 200_000), 431),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (b"not HTTP\r\n\r\n", 400),
    ],
    ids=["within limit", "header size", "URL size", "header count", "trailer size", "CONNECT", "syntax"],
)
def test_header_limits_apply_to_each_request(connect, request_bytes, expected_status):
    connection = connect()
    connection.sendall(b"GET / HTTP/1.1\r\nx: %b\r\n\r\n" % (b"a" * 60_000))
    assert read_response(connection)[0] == 200
    connection.sendall(request_bytes)
    assert read_response(connection)[0] == expected_status


@pytest.mark.parametrize(
    "framed_body", [b"content-length: 2\r\n\r\n{}", b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"]
)
def test_upgrade_header_is_ignored(connect, framed_body):
    connection = connect()
    for _ in range(2):
        connection.sendall(b"POST / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n" + framed_body)
        assert read_response(connection) == (200, b"{}")


def test_incomplete_requests_time_out(connect, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.3)
    silent, partial, reused, refused = (connect() for _ in range(4))
    partial.sendall(b"GET / HT")
    reused.sendall(GET_REQUEST)
    refused.sendall(b"POST /early HTTP/1.1\r\ncontent-length: 9\r\n\r\n")
    assert [read_response(connection)[0] for connection in (reused, refused)] == [200, 400]
    for connection in (reused, refused):
        connection.sendall(b"G")
    assert [connection.recv(1) for connection in (silent, partial, reused, refused)] == [b""] * 4


def test_header_timeout_does_not_apply_to_an_active_request(connect, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.3)
    active = connect()
    active.sendall(b"POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n{")
    assert connect().recv(1) == b""
    active.sendall(b"}")
    assert read_response(active) == (200, b"{}")


def test_unread_response_times_out(connect, monkeypatch):
    monkeypatch.setattr(connections, "WRITE_TIMEOUT_SECONDS", 0.02)
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)
    connection = connect()
    connection.sendall(b"GET /large HTTP/1.1\r\n\r\n")
    connection.recv(1, socket.MSG_PEEK)
    assert connect().recv(1) == b""  # Waits for a later timeout on the same event loop.
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        read_response(connection)


def test_connection_limit_evicts_the_oldest_idle_connection(connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 600)
    oldest = connect()
    oldest.sendall(GET_REQUEST)
    assert read_response(oldest)[0] == 200
    newest = connect()
    newest.sendall(GET_REQUEST)
    assert (read_response(newest)[0], oldest.recv(1)) == (200, b"")


async def upload_body(reader, part_count, credential=b"a", is_stalled=False):
    """Return the byte count that was read, or the error's status. Each part has 100,000 bytes."""
    remaining = part_count

    async def receive():
        nonlocal remaining
        remaining -= 1
        await (asyncio.Event().wait() if is_stalled and not remaining else asyncio.sleep(0))
        assert reader._used_bytes <= 4_000_000 + 1_000_000 + 100_000 * len(reader._bodies)
        return {"type": "http.request", "body": bytes(100_000), "more_body": remaining > 0}

    headers = [(b"content-length", b"%d" % (100_000 * part_count)), (b"authorization", credential)]
    try:
        async with reader.read_body({"headers": headers}, receive) as body:
            return len(body.take_content())
    except ApiError as error:
        return error.status


def create_reader():
    reader = BodyReader(1_000_000)
    reader._budget_bytes = 4_000_000
    return reader


@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(3, 10), min_size=10, max_size=40))
def test_concurrent_bodies_all_complete_within_the_budget(part_counts):
    async def upload_bodies():
        return await asyncio.gather(*(upload_body(reader, count) for count in part_counts))

    reader = create_reader()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(body_reader, "SLOW_BODY_SECONDS", 600)
        assert asyncio.run(upload_bodies()) == [100_000 * count for count in part_counts]
    assert (reader._used_bytes, reader._bodies) == (0, {})


@pytest.mark.parametrize("stalled_count", [100, 300])
async def test_stalled_bodies_do_not_lock_out_another_client(monkeypatch, stalled_count):
    monkeypatch.setattr(body_reader, "SLOW_BODY_SECONDS", 600)
    reader = create_reader()
    stalled = [asyncio.create_task(upload_body(reader, 9, is_stalled=True)) for _ in range(stalled_count)]
    for _ in range(30):
        await asyncio.sleep(0)
    assert await upload_body(reader, 2, b"b") == 200_000
    assert sum(task.done() for task in stalled) == max(0, stalled_count - body_reader.MAX_INCOMPLETE_BODIES)
    large = asyncio.create_task(upload_body(reader, 10, b"b"))
    monkeypatch.setattr(body_reader, "SLOW_BODY_SECONDS", 0.05)
    assert await large == 1_000_000
    assert {task.result() for task in stalled if task.done()} == {503}
    for task in stalled:
        task.cancel()
    await asyncio.wait(stalled)
    assert reader._used_bytes == 0


@pytest.mark.parametrize(
    "fields",
    [{"logit_bias": dict.fromkeys(map(str, range(count)), 1)} for count in (20_000, 200_000)]
    + [{"user": "a" * 1_000_000, field: 0} for field in ("temperature", "unknown", "n")],
    ids=range(5),
)
def test_refused_body_is_freed_without_garbage_collection(fields):
    body = orjson.dumps({"prompt": "a", **fields})
    with run_in_thread(Guard(echo_body)) as url:
        connection = http.client.HTTPConnection(httpx.URL(url).netloc.decode(), timeout=30)
        gc.disable()
        tracemalloc.start()
        try:
            for content in (body, body, body, b"{}"):
                connection.request("POST", "/v1/completions", content)
                assert read_response_status(connection) == 400
            assert tracemalloc.get_traced_memory()[0] < len(body) + 300_000
        finally:
            tracemalloc.stop()
            gc.enable()
            connection.close()


def read_response_status(connection):
    with connection.getresponse() as response:
        response.read()
        return response.status
