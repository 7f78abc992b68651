"""Standard fields that this server does not implement. Each is accepted only with a value that has no effect."""

from typing import Any

from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.schema.messages import ChatMessage
from smoothmark_server.protocol.schema.requests import ResponseFormat, SamplingBody, TemplateOptions

# For each field: the values besides null that have no effect, and the error message for any other value.
NO_OP_VALUES: dict[str, tuple[list[Any], str]] = {
    "suffix": ([""], "this server does not support fill-in-the-middle"),
    "tools": ([[]], "this server does not call tools"),
    "tool_choice": (["none", "auto"], "this server does not call tools"),
    "response_format": ([ResponseFormat(type="text")], "this server does not support structured output"),
    "store": ([False], "this server does not store completions"),
    "service_tier": (["auto", "default"], "this server has one service tier"),
    "verbosity": (["medium"], "not supported by this server"),
    "reasoning_effort": (["none"], "not supported by this server"),
    "chat_template_kwargs": ([TemplateOptions()], "this server passes no options to the chat template"),
    "skip_special_tokens": ([True], "this server always skips special tokens"),
    "stop_token_ids": ([[]], "this server supports only stop strings"),
    "include_reasoning": ([True], "this server does not separate reasoning from the reply"),
    "thinking_token_budget": ([-1], "this server does not separate reasoning from the reply"),
    "cache_salt": ([], "this server does not partition its prefix cache"),
}
SUPPORTED_PART_FIELDS = {"type", "text", "prompt_cache_breakpoint", "cache_control"}
UNSUPPORTED_MESSAGE_FIELDS = (
    "tool_call_id",
    "tool_calls",
    "refusal",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "thinking_blocks",
    "annotations",
)


def refuse_unsupported(body: SamplingBody) -> None:
    for field, (no_op_values, reason) in NO_OP_VALUES.items():
        if field in body.model_fields_set and getattr(body, field) not in (None, *no_op_values):
            raise ApiError(reason, field)
    if "best_of" in body.model_fields_set and dict(body)["best_of"] not in (None, body.n or 1):
        raise ApiError("must equal n, because this server returns every sequence that it generates", "best_of")
    if options := body.stream_options:
        if not body.stream:
            raise ApiError("requires stream to be true", "stream_options")
        for option in ("include_obfuscation", "continuous_usage_stats"):
            if getattr(options, option):
                raise ApiError("must be false on this server", "stream_options", option)


def to_template_message(index: int, message: ChatMessage) -> dict[str, str]:
    """Convert `messages[index]` to the input of a chat template, which supports only text."""
    if message.role == "tool":
        raise ApiError("this server does not call tools", "messages", index, "role")
    if unsupported_field := next((field for field in UNSUPPORTED_MESSAGE_FIELDS if getattr(message, field)), None):
        raise ApiError("not supported", "messages", index, unsupported_field)
    if message.content is None:
        raise ApiError("Field required", "messages", index, "content")
    for part_index, part in enumerate(message.content if isinstance(message.content, list) else ()):
        if unsupported := sorted({part.type, *(name for name, value in part if value)} - SUPPORTED_PART_FIELDS):
            raise ApiError(
                f"this server supports only text, not {unsupported[0]}", "messages", index, "content", part_index
            )
        if part.text is None:
            raise ApiError("Field required", "messages", index, "content", part_index, "text")
    template_message = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.text_content,
    }
    return template_message | {"name": message.name} if message.name else template_message
