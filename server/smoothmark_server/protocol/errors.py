"""JSON responses, and errors in OpenAI's format."""

import math
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Scope

from smoothmark_shared.errors import SmoothmarkError

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"} | dict.fromkeys((500, 502, 503), "server_error")
MAX_NAME_CHARACTERS = 100  # The client chooses an unknown field's name, which can be megabytes long.


def build_json_response(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(document), status, headers, "application/json")


class ApiError(SmoothmarkError):
    def __init__(
        self,
        message: str,
        *location: str | int,
        status: int = 400,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        """`location` is the path from a request field to the invalid value. `retry_after` is in seconds."""
        parts = [part if isinstance(part, int) else part[:MAX_NAME_CHARACTERS] for part in location]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
        super().__init__(f"{path}: {message}" if location else message)
        self.param, self.status, self.code = parts[0] if parts else None, status, code
        self.headers = {} if retry_after is None else {"Retry-After": str(max(1, math.ceil(retry_after)))}

    def copy_without_traceback(self) -> "ApiError":
        """A traceback or a chained exception references the request's body, so an error that is stored has neither."""
        error = ApiError(str(self))
        vars(error).update(vars(self))
        return error

    def to_body(self) -> dict[str, Any]:
        error_type = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def to_response(self) -> Response:
        return build_json_response(self.to_body(), self.status, self.headers)

    def to_cors_response(self, scope: Scope) -> Response:
        """Return a response that any origin may read, for errors that the guard creates itself.

        This is safe because the error describes only the caller's request, and the wildcard excludes cookies.
        """
        response = self.to_response()
        if b"origin" in dict(scope["headers"]):
            response.headers.update(
                {"access-control-allow-origin": "*", "access-control-expose-headers": "retry-after"}
            )
        return response


def build_rate_limit_error(retry_after: float) -> ApiError:
    return ApiError("rate limit reached", status=429, code="rate_limit_exceeded", retry_after=retry_after)
