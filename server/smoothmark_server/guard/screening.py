"""Checking routes, headers and bodies against the guard's policy. Anything unknown is refused."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any, get_args

import orjson

from smoothmark_server.guard.output_schemas import check_output_schemas
from smoothmark_server.guard.policy import GuardPolicy
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.rules import FORBIDDEN, enforce_rules
from smoothmark_server.protocol.schema.base import RequestBody
from smoothmark_server.protocol.schema.requests import ChatBody, CompletionBody, SamplingBody, WatermarkToggle
from smoothmark_server.protocol.schema.responses import GenerationBody, InputItem, ResponsesBody
from smoothmark_server.transport.body_parser import validate_body
from smoothmark_server.transport.body_reader import CREDENTIAL_HEADERS

RawHeaders = list[tuple[bytes, bytes]]

CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BODY_MODELS: dict[str, type[GenerationBody]] = {
    CHAT_PATH: ChatBody,
    COMPLETIONS_PATH: CompletionBody,
    RESPONSES_PATH: ResponsesBody,
}
# No segment of a model name may start with a dot, so `..` cannot traverse to another route.
READ_ONLY_PATHS = re.compile(r"/health|/ping|/version|/metrics|/v1/usage|/v1/models(/\w[\w.:@+-]*)*", re.ASCII)
STORED_RESPONSE_PATH = re.compile(r"/v1/responses/resp_[\w-]+", re.ASCII)
CANCEL_RESPONSE_PATH = re.compile(rf"{STORED_RESPONSE_PATH.pattern}/cancel", re.ASCII)
API_VERSION_PARAMETER = re.compile(rb"api-version=[\w.-]*")  # Azure-style clients add it to every request.
RESUME_STREAM_PARAMETER = re.compile(rb"stream=(true|false)|starting_after=\d+")
RAW_CREDENTIAL_HEADERS = tuple(name.encode() for name in CREDENTIAL_HEADERS)
FORWARDED_HEADERS = frozenset(
    b"host accept accept-encoding user-agent x-request-id traceparent tracestate openai-organization openai-project "
    b"origin sec-fetch-site access-control-request-method access-control-request-headers".split()
)
# Python's `json` also reads UTF-16, UTF-32 and byte-order marks, and some servers ignore the content type.
JSON_OBJECT_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*+\{")
SAMPLING_OBJECTS = ("sampling_params", "parameters")  # Servers' native routes nest their sampling fields in these.
LIST_INDEX = re.compile(r"\[\d*\]")


def check_route(policy: GuardPolicy, method: str, path: str, query: bytes) -> None:
    is_generation = path in BODY_MODELS and not (policy.chat_only and path == COMPLETIONS_PATH)
    is_stored_response = STORED_RESPONSE_PATH.fullmatch(path) is not None
    is_read_only = READ_ONLY_PATHS.fullmatch(path) is not None
    is_known_by_method = {
        "POST": is_generation or CANCEL_RESPONSE_PATH.fullmatch(path) is not None,
        "GET": is_read_only or is_stored_response,
        "HEAD": is_read_only,
        "DELETE": is_stored_response,
    }
    is_allowed_path = any(route.partition(" ")[2] == path for route in policy.allow_routes)
    is_known_by_method["OPTIONS"] = is_allowed_path or any(is_known_by_method.values())
    if not is_known_by_method.get(method) and f"{method} {path}" not in policy.allow_routes:
        raise ApiError(FORBIDDEN, f"{method} {path}", code="route_not_allowed")
    for parameter in query.split(b"&") if query else ():
        resumes_stream = is_stored_response and RESUME_STREAM_PARAMETER.fullmatch(parameter)
        if not (resumes_stream or API_VERSION_PARAMETER.fullmatch(parameter)):
            raise ApiError(f"this query parameter is {FORBIDDEN}", parameter.partition(b"=")[0].decode("latin-1"))


def get_credential(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    """Return at most one credential header, so that the alarm and the upstream identify the same client."""
    values = dict(headers)
    return [(name, values[name]) for name in RAW_CREDENTIAL_HEADERS if values.get(name)][:1]


def filter_headers(headers: RawHeaders) -> RawHeaders:
    return [(name, value) for name, value in headers if name in FORWARDED_HEADERS] + get_credential(headers)


def screen_request(policy: GuardPolicy, path: str, document: dict[str, Any]) -> bytes:
    """Return the body to forward. It is serialized from the checked document, so no parser can read it differently."""
    model = BODY_MODELS[path]
    body = validate_body(model, _remove_allowed_fields(policy, model, document))
    enforce_rules(policy, body)
    if (body.repetition_penalty or 1) < policy.min_repetition_penalty:
        raise ApiError(f"must be at least {policy.min_repetition_penalty:g} on this server", "repetition_penalty")
    _check_forced_length(policy, body)
    content = _serialize_document(document)  # This also bounds the nesting depth for `check_output_schemas`.
    if isinstance(body, CompletionBody):
        if (body.best_of or 1) > (body.n or 1):  # The most probable of many candidates has the weakest watermark.
            raise ApiError("must not exceed n on this server", "best_of")
    elif policy.no_continue:
        if isinstance(body, ChatBody):
            _check_final_message(body)
        elif isinstance(body.input, list):
            _check_final_item(body.input, has_history=body.previous_response_id is not None)
        check_output_schemas(body)
    return content


def _serialize_document(document: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(document)
    except orjson.JSONEncodeError:
        raise ApiError("the body is nested too deeply") from None


def _check_forced_length(policy: GuardPolicy, body: GenerationBody) -> None:
    limit = max(policy.max_forced_tokens, policy.min_reply_tokens)
    if (body.min_tokens or 0) > limit:
        raise ApiError(f"must be at most {limit} on this server", "min_tokens")
    if body.ignore_eos and max(body.token_limits.values(), default=limit + 1) > limit:
        limit_field = "max_output_tokens" if isinstance(body, ResponsesBody) else "max_tokens"
        raise ApiError(f"requires a {limit_field} of at most {limit} on this server", "ignore_eos")


def _check_final_message(body: ChatBody) -> None:
    """Refuse a final assistant message, which llama-server and Ollama continue by default.

    A template may move system messages to the front, and Ollama drops empty messages, so both are skipped.
    """
    for index in reversed(range(len(body.messages))):
        message = body.messages[index]
        if message.role == "assistant":
            raise ApiError(f"a final assistant message is {FORBIDDEN}", "messages", index)
        if message.role in ("user", "tool") and message.content not in (None, []):
            return


def _check_final_item(items: list[InputItem], has_history: bool) -> None:
    """Refuse an input that a server would continue. With `has_history`, a stored assistant message precedes `items`."""
    # vLLM continues a final message with such a status, whatever its role.
    if items and items[-1].status in ("in_progress", "incomplete") and items[-1].chat_role != "tool":
        raise ApiError(f"an unfinished final item is {FORBIDDEN}", "input", len(items) - 1, "status")
    for index in reversed(range(len(items))):
        item = items[index]
        if item.chat_role == "assistant":
            raise ApiError(f"a final assistant item is {FORBIDDEN}", "input", index)
        if {"user": item.content, "tool": item.output}.get(item.chat_role) not in (None, []):
            return
    if has_history:
        raise ApiError("must contain a user message or a tool output after previous_response_id", "input")


def _remove_allowed_fields(policy: GuardPolicy, model: type[RequestBody], document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` without the unknown fields that `allow_fields` lists by name, or by dotted path."""
    allowed_fields = {LIST_INDEX.sub("", name) for name in policy.allow_fields}
    return _remove_fields(document, model, allowed_fields, "") if allowed_fields else document


def screen_allowed_route(policy: GuardPolicy, document: dict[str, Any]) -> bytes:
    """Return the body to forward to a route in `allow_routes`. Its schema is unknown, so only opt-outs are checked."""
    nested_values = [document.get(name) for name in SAMPLING_OBJECTS]
    nested_objects = [item for value in nested_values for item in (value if isinstance(value, list) else [value])]
    checked_fields = ["watermarking", "watermark"] + ["temperature"] * (policy.min_temperature > 0)
    for fields in (document, *nested_objects):
        if not isinstance(fields, dict):
            continue
        body = validate_body(SamplingBody, {name: fields[name] for name in checked_fields if name in fields})
        if policy.allow_opt_out:
            continue
        if body.opt_out_field:
            raise ApiError(FORBIDDEN, body.opt_out_field)
        # vLLM does not watermark greedy requests, so a low temperature is an opt-out too.
        if body.temperature is not None and body.temperature < policy.min_temperature:
            raise ApiError(f"must be at least {policy.min_temperature:g} on this server", "temperature")
    return _serialize_document(document)


def _remove_fields(value: Any, model: type[RequestBody] | None, allowed_fields: Collection[str], prefix: str) -> Any:
    if model is None or model is WatermarkToggle or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_remove_fields(item, model, allowed_fields, prefix) for item in value]
    models = _get_field_models(model)
    return {
        name: _remove_fields(item, models.get(name), allowed_fields, f"{prefix}{name}.")
        for name, item in value.items()
        if name in models or not (name in allowed_fields or prefix + name in allowed_fields)
    }


@cache
def _get_field_models(model: type[RequestBody]) -> dict[str, type[RequestBody] | None]:
    return {field.alias or name: _find_model(field.annotation) for name, field in model.model_fields.items()}


def _find_model(annotation: Any) -> type[RequestBody] | None:
    if isinstance(annotation, type) and issubclass(annotation, RequestBody):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)
