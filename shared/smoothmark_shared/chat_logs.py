"""Finds the replies and the prompt in chat logs, API responses and batch outputs."""

from collections.abc import Mapping
from typing import Any

ASSISTANT_ROLES = ("assistant", "gpt", "chatgpt", "model", "bot")
USER_ROLES = ("user", "human")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
# The fields that enclose a reply in OpenAI's, Anthropic's, Ollama's and Gemini's responses, and in their batch outputs.
ENVELOPE_FIELDS = ("response", "body", "result", "choices", "candidates", "output", "message", *CONVERSATION_FIELDS)
GENERATED_TEXT_FIELDS = ("gen_completion", "generated_text")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
MAX_ENVELOPE_DEPTH = 8


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def is_assistant_message(value: Any) -> bool:
    return is_message(value) and _get_role(value) in ASSISTANT_ROLES


def find_replies(value: Any, depth: int = 0) -> list[str]:
    """Return the text of each assistant message or completion in the JSON `value`, in order."""
    if depth > MAX_ENVELOPE_DEPTH or not isinstance(value, list | dict):
        return []
    if isinstance(value, list):
        return [reply for item in value for reply in find_replies(item, depth + 1)]
    if is_message(value):
        return [text] if is_assistant_message(value) and (text := _get_message_text(value)) else []
    if depth and isinstance(value.get("text"), str) and not {"index", "finish_reason"}.isdisjoint(value):
        return [value["text"]]  # A choice of /v1/completions.
    for name in GENERATED_TEXT_FIELDS:
        texts = value[name] if isinstance(value.get(name), list) else [value.get(name)]
        if replies := [text for text in texts if isinstance(text, str)] or find_replies(texts, depth + 1):
            return replies
    # The first match is used, because a log can store one reply both in its response and in its conversation.
    return next(filter(None, (find_replies(value.get(name), depth + 1) for name in (*ENVELOPE_FIELDS, "content"))), [])


def find_last_user_text(messages: Any) -> str | None:
    if not is_conversation(messages):
        return None
    return next((_get_message_text(item) for item in reversed(messages) if _get_role(item) in USER_ROLES), None)


def _get_role(message: Mapping[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).casefold()


def _get_message_text(message: Mapping[str, Any]) -> str:
    """Return the visible text, without reasoning, images and tool calls."""
    content = next(filter(None, map(message.get, ("content", "value", "parts", "text"))), None)
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type", "text") in TEXT_PART_TYPES else part
        for part in content
    )
    return "".join(text for text in texts if isinstance(text, str))
