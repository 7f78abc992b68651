"""Classification of HTTP errors as rejected requests, transient errors or fatal errors."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx
import orjson

from smoothmark_attacker.errors import EndpointError, RequestRefused

# These statuses mean that the request is invalid. Gateways use many others, which are treated as transient.
REJECTION_STATUSES = {400, 404, 405, 410, 413, 415, 422, 501}
UNKNOWN_PATH_STATUSES = {404, 405}
MAX_MESSAGE_LENGTH = 300


class TransientError(EndpointError):
    """An error after which the request is retried."""


class MalformedResponse(TransientError):
    """A response with a success status whose body is not a valid result for the request."""


class FinalRefusal(RequestRefused):
    """A rejection with `x-should-retry: false`, which is not resent for confirmation."""


def classify_failure(
    response: httpx.Response, api_key: str, api_key_variable: str, *, path_has_answered: bool
) -> EndpointError:
    """As in OpenAI's SDK, the `x-should-retry` header overrides what the status implies."""
    failure = _classify_status(response, api_key, api_key_variable, path_has_answered)
    match response.headers.get("x-should-retry"), failure:
        case "true", _:
            return TransientError(str(failure))
        case "false", RequestRefused(status=status, message=message):
            return FinalRefusal(status, message)
        case "false", TransientError():
            return EndpointError(f"{failure} (not retried: x-should-retry is false)")
    return failure


def _classify_status(
    response: httpx.Response, api_key: str, api_key_variable: str, path_has_answered: bool
) -> EndpointError:
    status, message = response.status_code, extract_error_message(response.content, api_key)
    if status == 401 or (status == 403 and not path_has_answered):
        # Omit the endpoint's message, because some endpoints quote part of the API key.
        return EndpointError(f"the endpoint answered {status}: set {api_key_variable} to a key that it accepts")
    if status == 403 and "logprobs" in message:  # OpenAI returns this for a model without logprobs.
        return RequestRefused(status, "this key may not ask for logprobs")
    if status == 403:
        return TransientError(f"the endpoint answered 403, though it had accepted {api_key_variable}")
    if response.has_redirect_location:
        return EndpointError(f"the endpoint answered {status}, a redirect, which is not followed: correct --url")
    if status == 402:
        return EndpointError(f"the endpoint answered {status}: {message}")
    # A gateway can return 404 or 405 for a valid path while its upstream server restarts.
    if status in REJECTION_STATUSES and not (status in UNKNOWN_PATH_STATUSES and path_has_answered):
        return RequestRefused(status, message)
    return TransientError(f"the endpoint answered {status}: {message}")


def extract_error_message(content: bytes, api_key: str) -> str:
    """Return the error message in `content` as one printable line, with `api_key` redacted."""
    message = content[: 20 * MAX_MESSAGE_LENGTH].decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        error = orjson.loads(content)["error"]
        message = str(error["message"] if isinstance(error, dict) else error)
    line = " ".join((message.replace(api_key, "[key]") if api_key else message).split())[:MAX_MESSAGE_LENGTH]
    return "".join(filter(str.isprintable, line)) or "an empty body"


def parse_retry_after(response: httpx.Response) -> float:
    """Return the retry delay in seconds. As in OpenAI's SDK, a valid `retry-after-ms` overrides `Retry-After`."""
    for header, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(response.headers[header]) / units_per_second) >= 0:
                return seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(response.headers["retry-after"]).timestamp() - time.time()
    return 0.0
