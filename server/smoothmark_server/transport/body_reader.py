"""Receiving request bodies within a size limit, a timeout and a memory budget that all clients share."""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from smoothmark_server.protocol.errors import ApiError

BODY_TIMEOUT_SECONDS = 60  # Enough for 2 MiB on a slow link.
MIN_BUDGET_BYTES = 32 << 20
BUDGET_BODY_COUNT = 4  # The budget holds at least this many bodies of `max_body_bytes`.
SMALL_BODY_BYTES = 256 << 10  # Never paused, because uvicorn buffers this much for a paused connection anyway.
MAX_INCOMPLETE_BODIES = 256  # Bounds the total size of uvicorn's per-connection buffers.
SLOW_BODY_SECONDS = 1  # A body that has taken longer to arrive is evicted when the budget is exhausted.
RESCHEDULE_SECONDS = 0.1
CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")


@dataclass(eq=False)
class PendingBody:
    address: str
    credential: str
    content_length: int | None
    timeout: asyncio.Timeout
    buffer: io.BytesIO = field(default_factory=io.BytesIO)
    byte_count: int = 0
    receive_seconds: float = 0  # The time spent waiting for the client, excluding the current wait.
    receive_start_time: float | None = None
    resumed: asyncio.Event | None = None  # Not None while reading is paused.
    is_complete: bool = False
    is_evicted: bool = False

    def take_content(self) -> bytes:
        """Return the content and drop this object's reference to it."""
        with self.buffer:
            return self.buffer.getvalue()

    def is_slow(self, now: float) -> bool:
        current_seconds = 0 if self.receive_start_time is None else now - self.receive_start_time
        return self.receive_seconds + current_seconds > SLOW_BODY_SECONDS


class BodyReader:
    """Used on the event loop only.

    When the budget is exhausted, slow bodies are evicted with a 503. If that frees too little, large bodies are paused,
    except for one that may exceed the budget so that partial bodies cannot deadlock. The client with the fewest bodies
    in flight is resumed first and evicted last.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._budget_bytes = max(MIN_BUDGET_BYTES, BUDGET_BODY_COUNT * max_body_bytes)
        self._used_bytes = 0
        self._bodies: dict[PendingBody, None] = {}  # An ordered set, oldest first.
        self._over_budget_body: PendingBody | None = None
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def read_body(self, scope: Scope, receive: Receive) -> AsyncIterator[PendingBody]:
        """The body counts against the budget until the context exits or `release_body` is called."""
        headers = Headers(scope=scope)
        body = PendingBody(
            address=(scope.get("client") or [""])[0],
            credential=next(filter(None, map(headers.get, CREDENTIAL_HEADERS)), ""),
            content_length=None if "transfer-encoding" in headers else int(headers.get("content-length", 0)),
            timeout=asyncio.timeout(BODY_TIMEOUT_SECONDS),
        )
        self._check_size(body.content_length or 0)
        try:
            await self._receive_body(body, receive)
            yield body
        finally:
            self.release_body(body)

    def release_body(self, body: PendingBody) -> None:
        self._remove_body(body)
        if self._timer:
            self._schedule_bodies()

    async def _receive_body(self, body: PendingBody, receive: Receive) -> None:
        try:
            async with body.timeout:
                while not (body.is_complete or body.is_evicted):
                    await self._wait_for_budget(body)
                    await self._receive_part(body, receive)
        except TimeoutError:
            if not body.is_evicted:
                raise ApiError(f"the body did not arrive within {BODY_TIMEOUT_SECONDS} seconds", status=408) from None
        if body.is_evicted:
            raise ApiError("too many request bodies are in flight", status=503, code="server_busy", retry_after=1)

    async def _wait_for_budget(self, body: PendingBody) -> None:
        is_small = (body.content_length or body.byte_count) <= SMALL_BODY_BYTES
        if not (is_small or self._used_bytes < self._budget_bytes or body is self._over_budget_body):
            body.resumed = resumed = asyncio.Event()
            self._bodies[body] = None
            self._schedule_bodies()
            await resumed.wait()

    async def _receive_part(self, body: PendingBody, receive: Receive) -> None:
        loop = asyncio.get_running_loop()
        body.receive_start_time = start_time = loop.time()
        message = await receive()
        body.receive_seconds += loop.time() - start_time
        body.receive_start_time = None
        if message["type"] == "http.disconnect":
            raise ApiError("the client disconnected before its body was complete")
        if body.is_evicted:
            return
        part = message.get("body", b"")
        self._check_size(body.byte_count + len(part))
        body.buffer.write(part)
        body.byte_count += len(part)
        self._used_bytes += len(part)
        body.is_complete = not message.get("more_body", False)
        is_new, self._bodies[body] = body not in self._bodies, None
        if is_new and not body.is_complete and len(self._bodies) > MAX_INCOMPLETE_BODIES:
            self._schedule_bodies()

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            message = f"the body is larger than {self._max_body_bytes} bytes"
            raise ApiError(message, status=413, code="request_too_large")

    def _schedule_bodies(self) -> None:
        loop, bodies = asyncio.get_running_loop(), self._sort_incomplete_bodies()
        for body in bodies[MAX_INCOMPLETE_BODIES:]:
            self._evict_body(body)
        for body in reversed(bodies[:MAX_INCOMPLETE_BODIES]):
            if self._used_bytes >= self._budget_bytes and body.is_slow(loop.time()):
                self._evict_body(body)
        for body in bodies:
            if body.resumed and not body.is_evicted:
                if self._used_bytes >= self._budget_bytes:
                    if self._over_budget_body:
                        break
                    self._over_budget_body = body
                body.resumed.set()
                body.resumed = None
        if self._timer:
            self._timer.cancel()
        has_paused_body = any(body.resumed for body in self._bodies)
        self._timer = loop.call_later(RESCHEDULE_SECONDS, self._schedule_bodies) if has_paused_body else None

    def _sort_incomplete_bodies(self) -> list[PendingBody]:
        """Highest priority first. The address precedes the credential, which a client can forge."""
        address_counts = Counter(body.address for body in self._bodies)
        client_counts = Counter((body.address, body.credential) for body in self._bodies)
        return sorted(
            (body for body in reversed(self._bodies) if not body.is_complete),
            key=lambda body: (
                address_counts[body.address],
                client_counts[body.address, body.credential],
                body.content_length or self._max_body_bytes,
            ),
        )

    def _evict_body(self, body: PendingBody) -> None:
        body.is_evicted = True
        self._remove_body(body)
        if not body.timeout.expired():
            body.timeout.reschedule(0)

    def _remove_body(self, body: PendingBody) -> None:
        self._bodies.pop(body, None)
        self._used_bytes -= body.byte_count
        body.byte_count = 0
        body.buffer.close()
        if body is self._over_budget_body:
            self._over_budget_body = None


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
