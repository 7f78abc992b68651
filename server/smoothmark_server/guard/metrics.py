"""The guard's Prometheus counters, appended to the wrapped app's metrics."""

import hmac
from collections import Counter

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope

from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.metrics import build_labeled_counter, render_metrics
from smoothmark_server.transport.addresses import is_loopback

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class GuardMetrics:
    def __init__(self, alarm_counts: Counter[str], metrics_key: str | None, is_public: bool) -> None:
        self._alarm_counts, self._metrics_key, self._is_public = alarm_counts, metrics_key, is_public
        self.request_counts = Counter(allowed=0, forbidden=0, throttled=0)

    async def merge_with_upstream(self, app: ASGIApp, scope: Scope, receive: Receive) -> Response:
        """Return the app's metrics if it serves them to this caller, and the guard's if the caller is authorized."""
        messages: list[Message] = []

        async def collect_message(message: Message) -> None:
            messages.append(message)

        # Without these headers, the app responds in the uncompressed text format, to which lines can be appended.
        headers = [(name, value) for name, value in scope["headers"] if name not in (b"accept", b"accept-encoding")]
        await app({**scope, "headers": headers}, receive, collect_message)
        status, content = messages[0]["status"], b"".join(message.get("body", b"") for message in messages)
        if status in (401, 403) and not (self._metrics_key and self._is_authorized(scope)):
            return Response(content, status, media_type="application/json")
        if self._is_authorized(scope):
            return Response(content * (status == 200) + self._render_counters(), media_type=TEXT_FORMAT)
        if status == 200:
            return Response(content, media_type=TEXT_FORMAT)
        message = "/metrics requires the guard's metrics_key as a bearer token"
        return ApiError(message, status=401, code="invalid_api_key").to_response()

    def _render_counters(self) -> bytes:
        return render_metrics(
            build_labeled_counter("smoothmark_guard_alarms", "Alarms raised", "reason", self._alarm_counts),
            build_labeled_counter("smoothmark_guard_requests", "Requests screened", "verdict", self.request_counts),
        )

    def _is_authorized(self, scope: Scope) -> bool:
        if self._metrics_key:
            scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._metrics_key.encode())
        return not self._is_public and is_loopback((scope.get("server") or [""])[0])
