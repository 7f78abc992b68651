"""An ASGI app that forwards every request to one upstream server, and streams the response back."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp.http import HttpProcessingError
from starlette.types import Receive, Scope, Send
from yarl import URL

from smoothmark_server.protocol.errors import ApiError, build_json_response
from smoothmark_server.transport.body_reader import wait_for_disconnect

CONNECT_TIMEOUT_SECONDS = 2  # The upstream is on a nearby network. Responses have no timeout.
KEEP_ALIVE_SECONDS = 2  # uvicorn and llama-server close an idle connection after 5 seconds.
# These headers describe one connection, or are regenerated for the next hop.
HOP_BY_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer transfer-encoding upgrade expect "
    b"host date server".split()
)
UNREACHABLE = ApiError("the upstream server did not respond", status=502, code="upstream_unreachable")
INVALID_RESPONSE = ApiError("the upstream server's response is not valid HTTP", status=502, code="upstream_invalid")
CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
CONNECTION_CHECK_SECONDS = 0.5


class UpstreamProxy:
    _session: aiohttp.ClientSession

    def __init__(self, root_url: str) -> None:
        self._root_url = URL(root_url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(receive, send)
        elif scope["method"] in ("GET", "HEAD") and scope["path"] == "/health":
            await build_json_response({"status": "ok"})(scope, receive, send)
        elif scope["method"] in ("GET", "HEAD") and scope["path"] == "/metrics":  # The upstream's metrics are private.
            await ApiError("not found", status=404).to_response()(scope, receive, send)
        else:
            message, body_consumed = await receive(), asyncio.Event()
            body: bytes | AsyncIterator[bytes] = message.get("body", b"")
            if message.get("more_body"):
                body = _stream_body(message["body"], receive, body_consumed)
            else:
                body_consumed.set()

            async def wait_for_client_exit() -> None:
                await body_consumed.wait()
                await wait_for_disconnect(receive)

            forward_task = asyncio.create_task(self._forward_request(scope, body, receive, send))
            disconnect_task = asyncio.create_task(wait_for_client_exit())
            disconnect_task.add_done_callback(lambda _: forward_task.cancel())
            try:
                with suppress(asyncio.CancelledError):
                    await forward_task
            finally:
                disconnect_task.cancel()

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # A client's cookie must not be sent with another client's request.
            skip_auto_headers=("accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        ) as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _forward_request(
        self, scope: Scope, body: bytes | AsyncIterator[bytes], receive: Receive, send: Send
    ) -> None:
        try:
            response = await self._send_request(scope, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            is_invalid = isinstance(error, aiohttp.ClientResponseError)
            await (INVALID_RESPONSE if is_invalid else UNREACHABLE).to_cors_response(scope)(scope, receive, send)
            return
        excluded = HOP_BY_HOP_HEADERS | {b"content-length"} if response.status in (204, 304) else HOP_BY_HOP_HEADERS
        headers = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in excluded]
        if not 200 <= response.status < 600 or any(CONTROL_CHARACTER.search(value) for _, value in headers):
            response.close()
            await INVALID_RESPONSE.to_cors_response(scope)(scope, receive, send)
            return
        monitor_task = asyncio.create_task(_fail_on_connection_loss(response))
        try:
            # If the upstream's response is truncated, this one is aborted, so that it does not appear complete.
            with suppress(aiohttp.ClientError, HttpProcessingError):
                async with response:
                    await send({"type": "http.response.start", "status": response.status, "headers": headers})
                    async for part in response.content.iter_any():
                        await send({"type": "http.response.body", "body": part, "more_body": True})
                await send({"type": "http.response.body"})
        finally:
            monitor_task.cancel()

    async def _send_request(self, scope: Scope, body: bytes | AsyncIterator[bytes]) -> aiohttp.ClientResponse:
        # Only the path and the query come from the client, so no request can name another host.
        url = URL.build(
            scheme=self._root_url.scheme,
            authority=self._root_url.raw_authority,
            path=f"{self._root_url.raw_path.rstrip('/')}/{scope['raw_path'].decode('latin-1').removeprefix('/')}",
            query_string=scope["query_string"].decode("latin-1"),
            encoded=True,
        )
        headers = [
            (name.decode(), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name not in HOP_BY_HOP_HEADERS
        ]
        return await self._session.request(
            scope["method"], url, headers=headers, data=body or None, allow_redirects=False
        )


async def _stream_body(first_part: bytes, receive: Receive, body_consumed: asyncio.Event) -> AsyncIterator[bytes]:
    yield first_part
    while not body_consumed.is_set():
        message = await receive()
        if not message.get("more_body"):
            body_consumed.set()
        yield message.get("body", b"")


async def _fail_on_connection_loss(response: aiohttp.ClientResponse) -> None:
    """After an invalid chunk, aiohttp's C parser closes the connection but never wakes the reader of `content`."""
    while response.connection and response.connection.transport:  # noqa: ASYNC110 (aiohttp has no public event for it)
        await asyncio.sleep(CONNECTION_CHECK_SECONDS)
    if not response.content.is_eof():
        response.content.set_exception(aiohttp.ClientPayloadError("the upstream connection closed during the response"))
