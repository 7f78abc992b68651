"""Parsing of completions and chat responses into token ids and logprobs. A malformed response raises an error."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smoothmark_attacker.client.token_strings import TokenIdResolver
from smoothmark_attacker.client.transport import get_usage_count
from smoothmark_attacker.errors import ContentFiltered
from smoothmark_shared.models.vocabulary import Vocabulary, format_token_bytes
from smoothmark_shared.wire import LOGPROB_SENTINEL, TOKEN_ID_PREFIX, unpack_logprobs

STOP_REASONS = ("stop", "eos_token")  # TGI uses "eos_token".
ERROR_REASONS = ("error", "abort")
# A server's reasoning parser removes these when it splits a completion into `reasoning` and `content`.
REASONING_DELIMITERS = re.compile(r"</?(?:\w+:)?think>|\[/?THINK\]|\s")


@dataclass(slots=True)
class PositionLogprobs:
    """The logprobs at one position. `token_id` is None if the sampled token's string matches no id or several."""

    token_id: int | None
    logprobs: dict[int, float] = field(default_factory=dict)
    full_logprobs: np.ndarray | None = None
    entry_count: int = 0  # The number of entries in the response, resolved or not.
    unresolved_strings: list[str] = field(default_factory=list)  # Token strings that match no id or several.


@dataclass(slots=True)
class CompletionOutput:
    text: str
    positions: list[PositionLogprobs]
    is_stopped: bool
    token_ids: list[int]  # The ids that the server reports, or else the tokenization of `text`.
    prompt_tokens: int = 0  # The server's count for the whole HTTP request, or 0 if it reports none.
    reasoning: str = ""  # The start of `text` that the server's reasoning parser separated from the answer.
    answer: str = ""  # The rest, if there is `reasoning`.


class ResponseParser:
    def __init__(self, vocabulary: Vocabulary, resolver: TokenIdResolver) -> None:
        self._vocabulary, self._resolver = vocabulary, resolver

    def parse_outputs(self, response: Any, prompt_count: int, biased_ids: Container[int]) -> list[CompletionOutput]:
        """Return one output per prompt. `biased_ids` disambiguates token strings that match several ids."""
        choices = sorted(response["choices"], key=lambda choice: choice["index"])
        if len(choices) != prompt_count or response.get("error"):
            raise ValueError(f"expected {prompt_count} choices and no error, got {len(choices)} choices")
        return [
            self._parse_choice(choice, biased_ids, get_usage_count(response, "prompt_tokens", 0)) for choice in choices
        ]

    def _parse_choice(self, choice: dict[str, Any], biased_ids: Container[int], prompt_tokens: int) -> CompletionOutput:
        if choice.get("finish_reason") == "content_filter":
            raise ContentFiltered("the endpoint's content filter ended a reply (finish_reason content_filter)")
        text = choice["text"] if "text" in choice else _join_message(choice["message"])
        if not isinstance(text, str) or choice.get("finish_reason") in ERROR_REASONS:
            raise ValueError("the choice has no text, or its finish_reason is an error")
        logprobs = choice.get("logprobs") or {}
        if "tokens" in logprobs:
            positions = self._parse_column_format(logprobs, choice.get("token_ids"), biased_ids)
        else:
            positions = [self._parse_entry_format(entry, biased_ids) for entry in logprobs.get("content") or ()]
        ids = [position.token_id for position in positions if position.token_id is not None]
        decoded = self._vocabulary.decode([token for token in ids if token not in self._vocabulary.special_ids])
        if "text" not in choice and ids and len(ids) == len(positions) and _differs_by_delimiters(decoded, text):
            text = decoded
        if not ids or decoded.strip() != text.strip():
            ids = self._vocabulary.encode(text, as_prompt=False)
        output = CompletionOutput(text, positions, choice.get("finish_reason") in STOP_REASONS, ids, prompt_tokens)
        if reasoning := _get_reasoning(message := choice.get("message") or {}):
            output.reasoning, output.answer = reasoning, message.get("content") or ""
        return output

    def _parse_column_format(
        self, logprobs: dict[str, Any], ids: list[int] | None, biased_ids: Container[int]
    ) -> list[PositionLogprobs]:
        """Parse the logprobs format of the completions API. SGLang also returns `ids`, the sampled token ids."""
        token_strings = [f"{TOKEN_ID_PREFIX}{token}" for token in ids] if ids else logprobs["tokens"]
        top_logprobs = logprobs["top_logprobs"] or [None] * len(token_strings)
        positions = []
        for token_string, logprob, top_entries in zip(
            token_strings, logprobs["token_logprobs"], top_logprobs, strict=True
        ):
            entries = top_entries or {}
            position = self._parse_position(list(entries), list(entries.values()), token_string, logprob, biased_ids)
            # This format adds the sampled token to the top K, so a sampled lowest entry may be an additional one.
            is_lowest = _parse_logprob(logprob) <= min(position.logprobs.values(), default=0)
            position.entry_count -= is_lowest and position.entry_count > 1
            positions.append(position)
        for position, packed in zip(positions, logprobs.get("packed", ()), strict=False):
            position.full_logprobs = unpack_logprobs(packed)
        return positions

    def _parse_entry_format(self, entry: dict[str, Any], biased_ids: Container[int]) -> PositionLogprobs:
        """Parse one position in the logprobs format of the chat API and of llama-server's completions."""
        top_entries = entry.get("top_logprobs") or entry.get("top_probs") or []
        position = self._parse_position(
            list(map(_get_token_string, top_entries)),
            list(map(_get_logprob, top_entries)),
            _get_token_string(entry),
            _get_logprob(entry),
            biased_ids,
        )
        position.full_logprobs = unpack_logprobs(entry["packed"]) if "packed" in entry else None
        return position

    def _parse_position(
        self, token_strings: list[str], values: list[Any], sampled_string: str, logprob: Any, biased_ids: Container[int]
    ) -> PositionLogprobs:
        resolver, position = self._resolver, PositionLogprobs(None, entry_count=len(token_strings))
        try:
            position.logprobs = dict(zip(map(resolver.ids.__getitem__, token_strings), map(float, values), strict=True))
            resolver.returns_token_ids |= bool(token_strings)
        except (KeyError, TypeError):
            resolver.observe_strings(token_strings)
            for token_string, value in zip(token_strings, values, strict=True):
                if (token := resolver.resolve_id(token_string, biased_ids)) is None:
                    position.unresolved_strings.append(token_string)
                else:
                    position.logprobs[token] = _parse_logprob(value)
        if (token := resolver.resolve_id(sampled_string, biased_ids)) is not None:
            position.token_id, position.logprobs[token] = token, _parse_logprob(logprob)
        return position


def _differs_by_delimiters(decoded: str, text: str) -> bool:
    """Return whether the decoded tokens differ from `text`, but only by what a reasoning parser removes."""
    is_equivalent = REASONING_DELIMITERS.sub("", decoded) == REASONING_DELIMITERS.sub("", text)
    return is_equivalent and decoded.strip() != text.strip()


def _get_reasoning(message: dict[str, Any]) -> str | None:
    """A reasoning model's first tokens are in `reasoning` (vLLM, Ollama) or `reasoning_content` (SGLang)."""
    return message.get("reasoning") or message.get("reasoning_content")


def _join_message(message: dict[str, Any]) -> str:
    reasoning = _get_reasoning(message)
    parts = (reasoning, message.get("content") if reasoning else message["content"])
    return "\n\n".join(part for part in parts if part)


def _get_token_string(entry: dict[str, Any]) -> str:
    if "id" in entry:
        return f"{TOKEN_ID_PREFIX}{entry['id']}"
    if entry.get("bytes") and not entry["token"].startswith(TOKEN_ID_PREFIX):
        return format_token_bytes(bytes(list(entry["bytes"])))
    return entry["token"]


def _get_logprob(entry: dict[str, Any]) -> float | None:
    if "logprob" in entry:
        return entry["logprob"]
    return math.log(entry["prob"]) if entry["prob"] > 0 else None


def _parse_logprob(logprob: Any) -> float:
    """JSON cannot represent negative infinity, so several servers return null instead."""
    return LOGPROB_SENTINEL if logprob is None else float(logprob)
