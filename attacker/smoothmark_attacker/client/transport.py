"""JSON over HTTP. Every attempt is recorded in the request log, and the endpoint's rate limits are obeyed."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx
import orjson
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from smoothmark_attacker.client.failures import (
    FinalRefusal,
    MalformedResponse,
    TransientError,
    classify_failure,
    extract_error_message,
    parse_retry_after,
)
from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.client.request_log import LOST, UNSENT, UNUSABLE, RequestLog
from smoothmark_attacker.errors import ContentFiltered, EndpointError, QuotaExhausted, RequestRefused
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError

MAX_CONNECTIONS = 16  # Unless a batch of whole completions is larger.
CONNECT_TIMEOUT = 10
INITIAL_BACKOFF, MAX_BACKOFF = 0.1, 5  # In seconds.
UNVERIFIED_RETRY_TIMEOUT = 2  # In seconds. A URL that has never returned a valid response is probably not an API.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)

JsonBody = dict[str, Any]
ParsedResponse = TypeVar("ParsedResponse")


@dataclass(frozen=True, slots=True)
class HttpRequest(Generic[ParsedResponse]):
    """A GET request, or a POST request if `body` is set."""

    path: str
    # `parse` raises one of PARSE_ERRORS if the response is not a valid result for this request.
    parse: Callable[[Any], ParsedResponse]
    body: JsonBody | None = None
    transform_body: Callable[[JsonBody], JsonBody] = dict  # The replay cache's key uses the untransformed body.
    queries: int = 0  # The maximum cost.
    prompt_tokens: int = 0


def redact_url(url: str) -> str:
    """Return `url` without credentials or query string, for use in messages and files."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"--url is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InputError("--url must look like http://127.0.0.1:8000/v1")
    return str(parsed.copy_with(userinfo=b"", query=None)).rstrip("/")


class Transport:
    def __init__(
        self,
        settings: AttackSettings,
        request_log: RequestLog,
        replay_cache: ReplayCache,
        api_key_variable: str = "OPENAI_API_KEY",
    ) -> None:
        self.url, self._request_log, self._replay_cache = redact_url(settings.url), request_log, replay_cache
        self._api_key_variable, self._api_key = api_key_variable, os.environ.get(api_key_variable, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError(f"{api_key_variable} has characters that a header cannot carry")
        self._client = httpx.Client(
            base_url=settings.url,
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            timeout=httpx.Timeout(settings.timeout, connect=min(CONNECT_TIMEOUT, settings.timeout)),
            limits=httpx.Limits(max_keepalive_connections=MAX_CONNECTIONS),
        )
        self._retry_timeout, self._has_connected, self._not_before = settings.patience, False, 0.0
        self._answered_paths: set[str] = set()
        self.closing = threading.Event()
        self._retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=self._is_retry_timeout_reached,
            wait=wait_exponential(multiplier=INITIAL_BACKOFF, max=MAX_BACKOFF),
            sleep=self._sleep_unless_closed,
            reraise=True,
        )

    def send_request(self, request: HttpRequest[ParsedResponse]) -> ParsedResponse:
        """Send `request` with retries. Only responses that parse are stored in or read from the replay cache."""
        key = self._replay_cache.build_key(request.path.encode() + (_serialize_body(request.body) or b""))
        if (cached_content := self._replay_cache.get_response(key)) is not None:
            with suppress(ContentFiltered, *PARSE_ERRORS):
                parsed = request.parse(orjson.loads(cached_content))
                self._answered_paths.add(request.path)
                return parsed
        try:
            content, parsed = self._send_confirming_rejection(request)
        except TransientError:  # The first attempt nearly always succeeds, so it avoids tenacity's overhead.
            self._sleep_unless_closed(INITIAL_BACKOFF)
            content, parsed = self._retrying.copy()(self._send_confirming_rejection, request)
        self._replay_cache.store_response(key, content, is_persistent=self._request_log.current_phase == "connect")
        return parsed

    def close(self) -> None:
        self._client.close()

    def _is_retry_timeout_reached(self, state: RetryCallState) -> bool:
        is_unverified = (
            not self._answered_paths and state.outcome and isinstance(state.outcome.exception(), MalformedResponse)
        )
        retry_timeout = min(self._retry_timeout, UNVERIFIED_RETRY_TIMEOUT) if is_unverified else self._retry_timeout
        return (state.seconds_since_start or 0) + state.upcoming_sleep >= retry_timeout

    def _sleep_unless_closed(self, seconds: float) -> None:
        if self.closing.wait(seconds):
            raise EndpointError("the request was canceled because the client is closing")

    def _send_confirming_rejection(self, request: HttpRequest[ParsedResponse]) -> tuple[bytes, ParsedResponse]:
        """Resend a rejected request once. Discovery infers limits from rejections, and a rejection costs no queries."""
        try:
            return self._send_once(request)
        except FinalRefusal:
            raise
        except RequestRefused:
            return self._send_once(request)

    def _send_once(self, request: HttpRequest[ParsedResponse]) -> tuple[bytes, ParsedResponse]:
        while (delay := self._not_before - time.monotonic()) > 0:
            self._sleep_unless_closed(delay)
        content = None if request.body is None else _serialize_body(request.transform_body(request.body))
        # The maximum cost is billed whenever the endpoint may have processed the request.
        max_cost = request.queries, request.prompt_tokens
        entry = self._request_log.begin_request(request.path, *max_cost)
        try:
            response = self._client.request("GET" if content is None else "POST", request.path, content=content)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            self._request_log.finish_request(entry, UNSENT, 0, 0)
            raise (TransientError if self._has_connected else EndpointError)(
                f"cannot reach {self.url}: {error}"
            ) from None
        except httpx.RequestError as error:
            self._request_log.finish_request(entry, LOST, *max_cost)
            raise TransientError(f"incomplete response from {self.url}: {type(error).__name__}") from None
        self._has_connected = True
        if not response.is_success:
            self._request_log.finish_request(entry, response.status_code, 0, 0)
            raise self._handle_error_response(request.path, response)
        try:
            document = orjson.loads(response.content)
            parsed = request.parse(document)
        except ContentFiltered:
            self._request_log.finish_request(entry, UNUSABLE, *max_cost)
            raise
        except PARSE_ERRORS:
            self._request_log.finish_request(entry, UNUSABLE, *max_cost)
            message = extract_error_message(response.content, self._api_key)
            raise MalformedResponse(
                f"{self.url}/{request.path} returned a response that is not in OpenAI's format: {message}"
            ) from None
        self._answered_paths.add(request.path)
        queries = get_usage_count(document, "completion_tokens", request.queries) + get_usage_count(
            document, "echo_tokens", 0
        )
        self._request_log.finish_request(
            entry, response.status_code, queries, get_usage_count(document, "prompt_tokens", max_cost[1])
        )
        return response.content, parsed

    def _handle_error_response(self, path: str, response: httpx.Response) -> Exception:
        failure = classify_failure(
            response, self._api_key, self._api_key_variable, path_has_answered=path in self._answered_paths
        )
        if isinstance(failure, TransientError):
            if (delay := parse_retry_after(response)) > self._retry_timeout:
                return QuotaExhausted(f"stopped, since the endpoint asks for a wait of {delay:.0f} s ({failure})")
            # The delay applies to all threads.
            self._not_before = max(self._not_before, time.monotonic() + delay)
        return failure


def get_usage_count(document: JsonBody, name: str, default: int) -> int:
    """Return `usage[name]`, or `default` if it is invalid. Gateways omit counts, or set them to null or 0."""
    usage = document.get("usage")
    count = usage.get(name) if isinstance(usage, dict) else None
    return count if isinstance(count, int) and 0 < count < 2**31 else default


def _serialize_body(body: JsonBody | None) -> bytes | None:
    return None if body is None else orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS)
