"""Limits on HTTP connections, for the server and the guard. uvicorn's httptools protocol has none of them."""

import asyncio
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from smoothmark_server.protocol.errors import ApiError

MAX_HEADER_BYTES = 64 << 10  # Includes the request line. Also bounds the trailers of a chunked body.
MAX_HEADER_COUNT = 200
MAX_PIPELINED_REQUESTS = 32
MAX_CONNECTIONS = 4096
HEADER_TIMEOUT_SECONDS = 10  # Measured from the connection's start, or from the first byte of a later request.
WRITE_TIMEOUT_SECONDS = 60  # A connection with buffered output must make progress in each such interval.


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_bytes = 0  # Received since the parser last completed a header section or a body part.
        self._is_reading_body = self._is_rejected = False
        self._request_start_time = time.monotonic()
        self._read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_read_timer()
        self._check_write_progress(0)
        if len(self.connections) > MAX_CONNECTIONS:
            self._evict_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_read_timer()
        self._write_timer.cancel()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self._has_active_request():
            self._start_read_timer()
        unparsed = memoryview(data)
        while unparsed and not self._is_rejected:
            # The parser buffers an incomplete header internally, so it never gets more than the remaining allowance.
            part = unparsed[: MAX_HEADER_BYTES - self._header_bytes]
            self._header_bytes += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserUpgrade as upgrade:
                unparsed = memoryview(self._restart_without_upgrade() + unparsed[upgrade.args[0] :])
                continue
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._reject_request(
                    cause if isinstance(cause, ApiError) else ApiError("the request is not valid HTTP")
                )
                return
            unparsed = unparsed[len(part) :]
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._reject_request(
                    ApiError(f"the request headers are larger than {MAX_HEADER_BYTES} bytes", status=431)
                )

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_reading_body:  # A trailer must not change the headers of a running request.
            return
        if len(self.headers) >= MAX_HEADER_COUNT:
            raise ApiError(f"the request has more than {MAX_HEADER_COUNT} headers", status=431)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            raise ApiError("the CONNECT method is not supported")
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ApiError(f"more than {MAX_PIPELINED_REQUESTS} requests are pipelined")
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            self._cancel_read_timer()
            self._unset_keepalive_if_required()
            self._is_reading_body, self._request_start_time = True, time.monotonic()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._header_bytes, self._is_reading_body = 0, False
        super().on_message_complete()
        if self.cycle.response_complete:  # The response was sent early, and the body has now been discarded.
            self._cancel_read_timer()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._write_timer.cancel()
        self._check_write_progress(0)
        super().resume_writing()

    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _restart_without_upgrade(self) -> bytes:
        """Return the header section to parse again. httptools skips the body of a request that has `Upgrade`."""
        version = self.parser.get_http_version().encode()
        request_line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # The same setting as in uvicorn.
        headers = b"".join(b"%b:%b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return request_line + headers + b"\r\n"

    def _reject_request(self, error: ApiError) -> None:
        """Send `error`, then discard input until the read timeout: closing at once could reset the response."""
        self._is_rejected = True
        if self._has_active_request() and (self.cycle.response_started or not self._is_reading_body or self.pipeline):
            self.transport.abort()  # The client would parse `error` as part of an earlier response.
            return
        if self._has_active_request():
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        response = error.to_response()
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[error.status] + headers + b"connection: close\r\n\r\n" + response.body)
        self.transport.write_eof()
        self.flow.resume_reading()
        self._start_read_timer()

    def _start_read_timer(self) -> None:
        if self._read_timer is None:
            self._read_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_read_timer(self) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None

    def _check_write_progress(self, previous_buffer_size: int) -> None:
        buffer_size = self.transport.get_write_buffer_size()
        if buffer_size and buffer_size == previous_buffer_size:
            self.transport.abort()
        else:
            self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self._check_write_progress, buffer_size)

    def _evict_connection(self) -> None:
        """Close the oldest connection that has no complete request, which is this one if all others have."""
        candidates = (
            connection
            for connection in self.connections
            if isinstance(connection, LimitedHttpProtocol)
            and (connection._is_reading_body or not connection._has_active_request())
        )
        oldest = min(candidates, key=lambda connection: connection._request_start_time)
        self.connections.discard(oldest)
        oldest.transport.close()
