"""Hashed request features, which are the alarm's only input.

A watermark depends on a prompt's last few tokens, so an attack sends many prompts that differ only there. Two such
prompts have a common prefix once a few trailing units are removed from each. A unit is a token id, or a word or
punctuation character of a text.
"""

import hashlib
import re
import secrets
from typing import Any, NamedTuple

import orjson

from smoothmark_server.protocol.schema.requests import TOKEN_LIMIT_FIELDS

MAX_SUFFIX_UNITS = 8  # The largest context width that this project's attacks test.
SUFFIX_CHARACTERS = 256  # Contains `MAX_SUFFIX_UNITS` units of any typical text.
MAX_PROMPTS = 256  # Fingerprinted per request, which is more than enough to raise the alarm.
# Chinese and Japanese have no spaces, so each of their characters is a unit.
TEXT_UNIT = re.compile(r" ?[^\W\u2e80-\ua4cf]+| ?\S")
# Soft hyphens, zero-width characters and variation selectors change a prompt's tokens but not its meaning.
INVISIBLE_CHARACTER = re.compile(r"[\u00ad\u034f\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")
TEXT_BLOCK = re.compile(r".{1,65536}\S*", re.DOTALL)  # Ends at whitespace, so that no word is split.
HASH_KEY = secrets.token_bytes(16)  # Without it, another process cannot test a guessed prompt against a hash.


class PromptFingerprint(NamedTuple):
    prefix_hashes: list[int]  # Element i hashes the prompt without its last i units.
    suffix_hashes: list[int]  # Element i hashes the last i units.
    text_hash: int  # Distinguishes texts that differ only in whitespace or invisible characters.
    is_text: bool


class RequestFingerprint(NamedTuple):
    sequence_count: int = 1  # The number of prompts times `n`.
    n: int = 1
    prompts: tuple[PromptFingerprint, ...] = ()  # Empty unless the request is for a short output.
    seed_hash: int = 0
    bias_hash: int | None = None


def compute_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, key=HASH_KEY).digest())


def fingerprint_request(document: dict[str, Any], short_output_tokens: int) -> RequestFingerprint:
    """Fingerprint any JSON object, because in watch-only mode the guard forwards bodies that fail validation.

    Prompts are fingerprinted only if the request limits its output to `short_output_tokens` or fewer.
    """
    try:
        history, prompts = _extract_prompts(document)
        token_limits = map(document.get, (*TOKEN_LIMIT_FIELDS, "n_predict"))
        is_short = any(limit is not None and 0 <= limit <= short_output_tokens for limit in token_limits)
        n, logit_bias = max(document.get("n") or 1, 1), document.get("logit_bias")
        history_bytes = orjson.dumps(history) if is_short else b""
        return RequestFingerprint(
            sequence_count=len(prompts) * n,
            n=n,
            prompts=tuple(_fingerprint_prompt(history_bytes, prompt) for prompt in prompts[: MAX_PROMPTS * is_short]),
            seed_hash=hash(document.get("seed")),
            bias_hash=compute_digest(orjson.dumps(logit_bias, option=orjson.OPT_SORT_KEYS)) if logit_bias else None,
        )
    except (AttributeError, LookupError, TypeError):  # No server would accept this request.
        return RequestFingerprint()


def _extract_prompts(document: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return the history and the prompts. A chat's last message is its prompt, and the others are its history."""
    if messages := document.get("messages"):
        return messages[:-1], [_get_message_text(messages[-1])]
    if "input" in document and document.get("prompt") is None:
        items = [{"content": document["input"]}] if isinstance(document["input"], str) else document["input"]
        history = [document.get("previous_response_id"), document.get("instructions"), *items[:-1]]
        return history, [_get_message_text(items[-1])]
    prompt = "" if document["prompt"] is None else document["prompt"]
    return [], [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


def _get_message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("output") or ""
    return content if isinstance(content, str) else "".join(map(_get_part_text, content))


def _get_part_text(part: dict[str, Any]) -> str:
    """A non-text part becomes its hash, padded so that two images do not count as a change in the last units."""
    return part.get("text") or f" {compute_digest(orjson.dumps(part))}\n" + "." * MAX_SUFFIX_UNITS


def _normalize_text(text: str) -> str:
    """Collapse whitespace and remove invisible characters, in blocks: a list of all words takes 20 times the memory."""
    blocks = (" ".join(INVISIBLE_CHARACTER.sub("", match[0]).split()) for match in TEXT_BLOCK.finditer(text))
    return " ".join(filter(None, blocks))


def _fingerprint_prompt(history: bytes, prompt: str | list[int]) -> PromptFingerprint:
    if isinstance(prompt, str):
        text_hash, prompt = compute_digest(prompt.encode()), _normalize_text(prompt)
        words = TEXT_UNIT.findall(prompt[-SUFFIX_CHARACTERS:])[-MAX_SUFFIX_UNITS:]
        prefix, units = prompt[: len(prompt) - sum(map(len, words))].encode(), [word.encode() for word in words]
    else:
        text_hash, units = 0, [b"%d," % token_id for token_id in prompt[-MAX_SUFFIX_UNITS:]]
        prefix = orjson.dumps(prompt[:-MAX_SUFFIX_UNITS])[1:-1] + b"," * (len(prompt) > MAX_SUFFIX_UNITS)
    hasher, prefix_hashes = hashlib.blake2b(history + prefix, digest_size=8, key=HASH_KEY), []
    for unit in (b"", *units):
        hasher.update(unit)
        prefix_hashes.append(int.from_bytes(hasher.digest()))
    if isinstance(prompt, str) and not prefix and units:
        del prefix_hashes[0]  # All short texts have the empty prefix in common.
    suffix_hashes = [compute_digest(b"".join(units[len(units) - length :])) for length in range(MAX_SUFFIX_UNITS + 1)]
    return PromptFingerprint(prefix_hashes[::-1], suffix_hashes, text_hash, isinstance(prompt, str))
