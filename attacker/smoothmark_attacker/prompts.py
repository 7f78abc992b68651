"""Loading, validation and tokenization of the user's prompts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smoothmark_attacker.client.chat_template import build_user_messages
from smoothmark_attacker.settings import MAX_TEMPERATURE, GenerationSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.progress import console
from smoothmark_shared.table_files import find_field
from smoothmark_shared.text_files import PROMPT_FIELDS, TextRow, parse_mapping, read_rows, select_fields

PromptSource = Path | Sequence[str | Mapping[str, Any]]
Messages = list[dict[str, str]]
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class PromptConditions:
    """The columns of a prompt row that determine its request, or that group its results."""

    history: Messages | None = None  # The messages before the last user message, without the system prompt.
    system: str | None = None
    temperature: float | None = None
    kind: str | None = None
    has_reply: bool = False  # Whether `messages` continued after its last user message.

    @property
    def needs_chat(self) -> bool:
        return self.history is not None or self.system is not None


def load_prompt_rows(prompts: PromptSource, prompt_field: str | None = None) -> list[TextRow]:
    fields = select_fields(prompt_field, PROMPT_FIELDS)
    if isinstance(prompts, Path):
        return read_rows(prompts, fields)
    if isinstance(prompts, str) or not prompts or not all(isinstance(item, str | Mapping) for item in prompts):
        raise InputError("prompts must be a Path or a list of one or more strings or dictionaries")
    rows: list[TextRow] = []
    for ordinal, item in enumerate(prompts, 1):
        location = f"prompt {ordinal}"
        rows += [TextRow(item, location)] if isinstance(item, str) else parse_mapping(item, location, fields)
    return rows


def parse_conditions(row: TextRow) -> PromptConditions:
    """Validate the `messages`, `system`, `temperature` and `kind` of `row`. An empty value counts as absent."""
    names, values = list(row.columns), list(row.columns.values())

    def get_column(name: str) -> Any:
        index = find_field(names, [name], row.location)
        value = None if index is None else values[index]
        return None if isinstance(value, str) and not value.strip() else value

    system, kind = get_column("system"), get_column("kind")
    if not isinstance(system, str | None):
        raise InputError(f"{row.location}: 'system' is not text")
    if isinstance(kind, list | dict):
        raise InputError(f"{row.location}: 'kind' is not text")
    history, has_reply = None, False
    if (messages := get_column("messages")) is not None:
        history, has_reply = _parse_history(messages, row)
        if history and history[0]["role"] == "system":
            if system not in (None, history[0]["content"]):
                raise InputError(f"{row.location}: 'system' differs from the system message in 'messages'; keep one")
            system = history.pop(0)["content"]
    temperature = _parse_temperature(get_column("temperature"), row.location)
    return PromptConditions(history, system, temperature, None if kind is None else str(kind).strip(), has_reply)


def _parse_temperature(value: Any, location: str) -> float | None:
    if value is None:
        return None
    try:
        temperature = float(str(value).replace(",", "."))  # Spreadsheets in many locales write a decimal comma.
    except ValueError:
        temperature = -1
    if not 0 <= temperature <= MAX_TEMPERATURE:
        raise InputError(f"{location}: 'temperature' must be a number from 0 to {MAX_TEMPERATURE}, not {value!r:.40}")
    return temperature


def _parse_history(value: Any, row: TextRow) -> tuple[Messages, bool]:
    """Return the messages that precede the prompt, and whether any message follows it."""
    try:
        value = json.loads(value) if isinstance(value, str) else value  # A table cell holds JSON text.
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(f"{row.location}: 'messages' is not a list of messages")
    messages = [_parse_message(item, f"{row.location}, message {ordinal}") for ordinal, item in enumerate(value, 1)]
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if user_indices and messages[user_indices[-1]]["content"].split() == row.text.split():
        return messages[: user_indices[-1]], user_indices[-1] < len(messages) - 1
    if messages and messages[-1]["role"] == "user":
        raise InputError(f"{row.location}: the prompt differs from the last message in 'messages'; keep one")
    return messages, False


def _parse_message(message: Any, location: str) -> dict[str, str]:
    if not isinstance(message, Mapping) or str(message.get("role")) not in ROLES or message.get("tool_calls"):
        raise InputError(f"{location}: expected a 'role' of {', '.join(ROLES)}, and no tool call")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise InputError(f"{location}: 'content' is not text")
    return {"role": ROLES[message["role"]], "content": content}


def report_overridden_settings(rows: Sequence[TextRow], settings: GenerationSettings) -> None:
    """Validate `rows`, and tell the user about each setting or message that a row's request does not use."""
    conditions = list(map(parse_conditions, rows))
    for name in ("system", "temperature"):
        value = getattr(settings, name)
        row_count = sum(getattr(row, name) not in (None, value) for row in conditions)
        if row_count and value != GenerationSettings.model_fields[name].default:
            console.print(f"{row_count:,} of {len(rows):,} prompts have their own {name}, which replaces --{name}.")
    if row_count := sum(row.has_reply for row in conditions):
        console.print(f"In {row_count:,} of {len(rows):,} prompts, the reply after the last user message is not sent.")


def requires_chat(rows: Sequence[TextRow], settings: GenerationSettings) -> bool:
    """Return whether the chat template applies. One conversation makes every prompt a user message."""
    return settings.chat or bool(settings.system) or any(parse_conditions(row).needs_chat for row in rows)


def get_temperature(row: TextRow, settings: GenerationSettings) -> float:
    temperature = parse_conditions(row).temperature
    return settings.temperature if temperature is None else temperature


def build_history(row: TextRow, default_system: str | None) -> Messages:
    """Return the system message and the earlier turns that precede the user message `row.text`."""
    conditions = parse_conditions(row)
    system = conditions.system or default_system
    return ([{"role": "system", "content": system}] if system else []) + (conditions.history or [])


def encode_user_prompt(vocabulary: Vocabulary, text: str) -> list[int]:
    return vocabulary.encode_chat(build_user_messages(text))


def encode_prompts(
    vocabulary: Vocabulary,
    prompts: Sequence[TextRow],
    settings: GenerationSettings,
    reserved_tokens: int,
    max_length: int,
) -> list[list[int]]:
    """Tokenize `prompts`. Raise `InputError` unless each leaves `reserved_tokens` within `max_length`."""
    if requires_chat(prompts, settings):
        prompt_ids = [_encode_conversation(vocabulary, prompt, settings.system) for prompt in prompts]
    else:
        prompt_ids = vocabulary.encode_all([prompt.text for prompt in prompts])
    for prompt, token_ids in zip(prompts, prompt_ids, strict=True):
        if not token_ids:
            raise InputError(f"{prompt.location}: the prompt is empty")
        if max(token_ids) >= vocabulary.size:
            raise InputError(f"{prompt.location}: {vocabulary.name} has no embedding for token id {max(token_ids)}")
        if len(token_ids) + reserved_tokens > max_length:
            raise InputError(
                f"{prompt.location}: too long: prompt length {len(token_ids)} + reserved completion tokens "
                f"{reserved_tokens} exceeds the context length {max_length}"
            )
    return prompt_ids


def _encode_conversation(vocabulary: Vocabulary, row: TextRow, default_system: str | None) -> list[int]:
    if not vocabulary.has_chat_template:
        raise InputError(
            f"{vocabulary.name} has no chat template, which --chat, --system and a row's 'system' or 'messages' need; "
            "pass the chat model's name as --tokenizer"
        )
    messages = build_history(row, default_system) + build_user_messages(row.text)
    try:
        return vocabulary.encode_chat(messages)
    except InputError as error:
        raise InputError(f"{row.location}: {error}") from None
