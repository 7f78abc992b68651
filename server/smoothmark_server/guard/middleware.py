"""ASGI middleware that checks each request against the policy, and passes its fingerprint to the alarm."""

import hashlib
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from smoothmark_server.guard.alarm import SHORT_OUTPUT_TOKENS, Alarm
from smoothmark_server.guard.fingerprints import RequestFingerprint, compute_digest, fingerprint_request
from smoothmark_server.guard.metrics import GuardMetrics
from smoothmark_server.guard.policy import GuardPolicy
from smoothmark_server.guard.screening import (
    BODY_MODELS,
    JSON_OBJECT_START,
    check_route,
    filter_headers,
    get_credential,
    screen_allowed_route,
    screen_request,
)
from smoothmark_server.guard.settings import ENVIRONMENT_PREFIX
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.transport.body_parser import parse_json, run_off_event_loop
from smoothmark_server.transport.body_reader import SMALL_BODY_BYTES, BodyReader, PendingBody

CLIENT_NAME_DIGITS = 8  # Hexadecimal digits of an API key's SHA-256, enough for an operator to identify the key.


class _Inspection(NamedTuple):
    fingerprint: RequestFingerprint | None = None
    forwarded_content: bytes = b""
    error: ApiError | None = None


class Guard:
    """vLLM's `--middleware` passes only `app`, so omitted arguments are read from the environment."""

    def __init__(
        self,
        app: ASGIApp,
        policy: GuardPolicy | None = None,
        watch_only: bool | None = None,
        metrics_key: str | None = None,
        is_public: bool = False,
    ) -> None:
        """`is_public` means that the listening socket is not loopback, so the counters always require `metrics_key`."""
        if policy is None:
            path = os.environ.get(f"{ENVIRONMENT_PREFIX}_POLICY")
            policy = GuardPolicy.from_file(path) if path else GuardPolicy()
        if watch_only is None:
            watch_only = os.environ.get(f"{ENVIRONMENT_PREFIX}_WATCH_ONLY", "").lower() in ("1", "true", "yes")
        self._app, self._policy, self._watch_only = app, policy, watch_only
        self._alarm = Alarm(0 if watch_only else policy.throttle)
        metrics_key = metrics_key or os.environ.get(f"{ENVIRONMENT_PREFIX}_METRICS_KEY")
        self._metrics = GuardMetrics(self._alarm.counts, metrics_key, is_public)
        self._body_reader = BodyReader(policy.max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._handle_http(scope, receive, send)
        elif scope["type"] == "lifespan" or self._watch_only:
            await self._app(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _handle_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        async with AsyncExitStack() as stack:
            try:
                body = await stack.enter_async_context(self._body_reader.read_body(scope, receive))
                scope, receive = await self._admit_request(scope, receive, path, body)
            except ApiError as error:
                self._metrics.request_counts["throttled" if error.status in (429, 503) else "forbidden"] += 1
                await stack.aclose()
                await error.to_cors_response(scope)(scope, receive, send)
                return
            if (scope["method"], path) == ("GET", "/metrics"):
                await (await self._metrics.merge_with_upstream(self._app, scope, receive))(scope, receive, send)
            else:
                await self._app(scope, receive, send)

    async def _admit_request(
        self, scope: Scope, receive: Receive, path: str, body: PendingBody
    ) -> tuple[Scope, Receive]:
        """Return the request to forward. Only the returned `receive` keeps a reference to its content."""
        content = body.take_content()
        inspection = await run_off_event_loop(partial(self._inspect_request, scope, path), content)
        if inspection.fingerprint:
            self._alarm.observe_request(*_identify_client(scope), inspection.fingerprint)
        if inspection.error and not self._watch_only:
            raise inspection.error.copy_without_traceback()
        self._metrics.request_counts["forbidden" if inspection.error else "allowed"] += 1
        if not self._watch_only:
            scope, content = _normalize_scope(scope, inspection.forwarded_content), inspection.forwarded_content
        return scope, _create_replay_receive(content, receive, partial(self._body_reader.release_body, body))

    def _inspect_request(self, scope: Scope, path: str, content: bytes) -> _Inspection:
        """Screen and fingerprint a request. Refused requests are fingerprinted too, so blocked attacks raise alarms."""
        method, fingerprint = scope["method"], None
        is_generation = method == "POST" and path in BODY_MODELS
        try:
            # In watch-only mode the upstream's native routes are reachable, so they are fingerprinted too.
            if is_generation or (self._watch_only and content.startswith(b"{")):
                document = parse_json(content)
                fingerprint = fingerprint_request(document, max(SHORT_OUTPUT_TOKENS, self._policy.min_reply_tokens))
            check_route(self._policy, method, path, scope["query_string"])
            if is_generation:
                return _Inspection(fingerprint, screen_request(self._policy, path, document))
            if f"{method} {path}" not in self._policy.allow_routes:
                return _Inspection(fingerprint)
            if JSON_OBJECT_START.match(content):
                return _Inspection(fingerprint, screen_allowed_route(self._policy, parse_json(content)))
            return _Inspection(fingerprint, content)
        except ApiError as error:
            return _Inspection(fingerprint, error=error.copy_without_traceback())


def _identify_client(scope: Scope) -> tuple[int, str]:
    """Return the client's id, and a name that is safe to log."""
    # The key is the last word, because servers ignore the case of "Bearer" and any whitespace around the key.
    if words := [word for _, value in get_credential(scope["headers"]) for word in value.decode("latin-1").split()]:
        key = words[-1].encode("latin-1")
        return compute_digest(key), f"key:{hashlib.sha256(key).hexdigest()[:CLIENT_NAME_DIGITS]}"
    address = (scope.get("client") or ["local"])[0]
    return compute_digest(b" " + address.encode()), f"address:{address}"


def _normalize_scope(scope: Scope, body: bytes) -> Scope:
    """Return the scope with a canonical path and allowlisted headers, so the upstream sees only what was checked."""
    headers = filter_headers(scope["headers"])
    if body:
        is_json = body.startswith(b"{")
        content_type = (
            b"application/json" if is_json else dict(scope["headers"]).get(b"content-type", b"application/json")
        )
        headers += [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
    return {**scope, "raw_path": quote(scope["path"], safe="/:@+").encode(), "headers": headers}


def _create_replay_receive(body: bytes, receive: Receive, release_body: Callable[[], None]) -> Receive:
    """Replay `body` in parts, so that it counts against the budget until the app has consumed all of it."""
    offset: int | None = 0

    async def receive_part() -> Message:
        nonlocal body, offset
        if offset is None:
            return await receive()
        part = body[offset : offset + SMALL_BODY_BYTES]
        offset += len(part)
        if offset == len(body):
            body, offset = b"", None
            release_body()
        return {"type": "http.request", "body": part, "more_body": offset is not None}

    return receive_part
