"""Converts between a model's token ids, bytes and text, without loading its weights."""

import codecs
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils import cached_file, extract_commit_hash

from smoothmark_shared.errors import InputError
from smoothmark_shared.models.loading import load_pretrained, load_tokenizer, split_revision, translate_load_errors

DEFAULT_CONTEXT_LENGTH = 2048
# logit_bias probes repeat one prompt thousands of times, and tokenization would take a tenth of each request.
ENCODE_CACHE_SIZE, MAX_CACHED_TEXT_LENGTH = 64, 4096
COMPLETION_PLACEHOLDER = "ASSISTANT-TEXT"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def get_context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", DEFAULT_CONTEXT_LENGTH)


def _get_eos_token_ids(name: str, *configs: Any) -> frozenset[int]:
    """Return every EOS token id. A chat model often lists its end-of-turn token only in its generation config."""
    with suppress(OSError):  # generation_config.json is optional.
        configs += (load_pretrained(GenerationConfig, name),)
    eos_values = (getattr(config, "eos_token_id", None) for config in configs)
    return frozenset(
        token_id for ids in eos_values if ids is not None for token_id in (ids if isinstance(ids, list) else [ids])
    )


class Vocabulary:
    def __init__(self, name: str) -> None:
        """`name` is a directory, a Hub model id, or `MODEL@REVISION`."""
        with translate_load_errors(name):
            config = load_pretrained(AutoConfig, name)
            self._tokenizer = load_tokenizer(name)
        # Some tokenizer files enable truncation and padding, which would silently change a long text.
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.backend_tokenizer.no_padding()
        self._encode_cached = lru_cache(ENCODE_CACHE_SIZE)(self._encode_single)
        self.checkpoint_name = name
        self.name, self._requested_revision = split_revision(name)
        # The number of logits. Padding makes it larger than `tokenizer_size`, and an unused image token smaller.
        self.size: int = config.get_text_config().vocab_size
        self.tokenizer_size = len(self._tokenizer)
        self.start_id: int | None = getattr(config.get_text_config(), "bos_token_id", None)
        self.max_length = get_context_length(config)
        self.end_ids = _get_eos_token_ids(name, self._tokenizer, config.get_text_config())
        self.special_ids = self._find_special_ids()
        self.has_chat_template = self._tokenizer.chat_template is not None

    def _find_special_ids(self) -> frozenset[int]:
        """Return the ids below `size` that `skip_special_tokens` skips. `all_special_ids` omits most of Llama 3's."""
        added_ids = [token_id for token_id, token in self._tokenizer.added_tokens_decoder.items() if token.special]
        token_ids = (*self.end_ids, *self._tokenizer.all_special_ids, *added_ids)
        return frozenset(token_id for token_id in token_ids if token_id < self.size)

    def with_size(self, size: int) -> "Vocabulary":
        """Return a copy for a model of the same family that has `size` logits."""
        resized = copy(self)
        resized.size = size
        resized.special_ids = resized._find_special_ids()
        for name in ("token_bytes", "token_strings", "fingerprint"):  # These cached properties depend on `size`.
            vars(resized).pop(name, None)
        return resized

    def encode(self, text: str, *, as_prompt: bool = True) -> list[int]:
        """Return the token ids of `text`. `as_prompt` adds the special tokens, such as BOS, that the model expects."""
        return self.encode_all([text], as_prompt=as_prompt)[0]

    def encode_all(self, texts: Sequence[str], *, as_prompt: bool = True) -> list[list[int]]:
        if len(texts) == 1 and len(texts[0]) <= MAX_CACHED_TEXT_LENGTH:
            return [list(self._encode_cached(texts[0], as_prompt))]
        encoded = self._tokenizer.backend_tokenizer.encode_batch_fast(list(texts), add_special_tokens=as_prompt)
        return [encoding.ids for encoding in encoded]

    def _encode_single(self, text: str, as_prompt: bool) -> list[int]:
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=as_prompt).ids

    def get_token_offsets(self, text: str) -> list[int]:
        """Return the character offset of each token of `encode(text, as_prompt=False)`."""
        return [start for start, _ in self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets]

    def encode_chat(self, messages: Sequence[dict[str, str]], *, continue_final: bool = False) -> list[int]:
        if not self.has_chat_template:
            raise InputError(f"{self.name} has no chat template")
        if not continue_final:
            return self.encode(self._render_chat(messages), as_prompt=False)
        prompt = self._render_chat(messages[:-1])
        if prompt != self.render_continuation_prompt(messages[:-1]):
            return self.encode(self._render_chat(messages, continue_final=True), as_prompt=False)
        # The template would strip a partial completion's trailing spaces, and so change its tokens.
        return self.encode(prompt, as_prompt=False) + self.encode(messages[-1]["content"], as_prompt=False)

    def render_continuation_prompt(self, history: Sequence[dict[str, str]]) -> str:
        """Return the text that precedes a continued assistant message. Qwen3's ends with an empty `<think>` block."""
        message = {"role": "assistant", "content": COMPLETION_PLACEHOLDER}
        return self._render_chat([*history, message], continue_final=True).rpartition(COMPLETION_PLACEHOLDER)[0]

    def _render_chat(self, messages: Sequence[dict[str, str]], *, continue_final: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=not continue_final,
                continue_final_message=continue_final,
            )
        except (TemplateError, ValueError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from error

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.token_bytes[token_id] for token_id in ids).decode(errors="replace")

    def decode_pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token. A character that spans several tokens is assigned to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.token_bytes[token_id]) for token_id in ids]

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token id, which may be an incomplete character. They are empty for a padded id."""
        byte_level = "ByteLevel" in json.dumps(json.loads(self._tokenizer.backend_tokenizer.to_str())["decoder"])
        byte_decoder = {character: byte for byte, character in bytes_to_unicode().items()}
        added_tokens = self._tokenizer.added_tokens_decoder

        def get_token_bytes(token_id: int, piece: str | None) -> bytes:
            if piece is None or token_id in added_tokens:
                return (piece or "").encode()
            if byte_level:
                return bytes(byte_decoder[character] for character in piece)
            if match := BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            return piece.replace("▁", " ").encode()

        pieces = self._tokenizer.convert_ids_to_tokens(list(range(self.size)))
        return [get_token_bytes(token_id, piece) for token_id, piece in enumerate(pieces)]

    @cached_property
    def token_strings(self) -> list[str]:
        """A unique string for each token id, in OpenAI's format, so that the keys of `top_logprobs` cannot collide."""
        strings: dict[str, None] = {}
        # In descending order, a regular token takes precedence over a byte-fallback token with the same bytes.
        for token_id in reversed(range(self.size)):
            token_string = format_token_bytes(self.token_bytes[token_id])
            strings[token_string if token_string and token_string not in strings else f"token_id:{token_id}"] = None
        return list(strings)[::-1]

    @cached_property
    def revision(self) -> str | None:
        """The Hugging Face commit hash, or None for a local directory."""
        return extract_commit_hash(cached_file(self.name, "config.json", revision=self._requested_revision), None)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"\0".join(self.token_bytes)).hexdigest()[:16]


def format_token_bytes(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
