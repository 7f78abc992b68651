"""Conversations, and their conversion from and to token prefixes for endpoints that accept only chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass

from smoothmark_attacker.errors import EndpointError
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.vocabulary import Vocabulary

PLACEHOLDER = "USER-TEXT"
DEFAULT_USER_PROMPT = "Write anything."


@dataclass(frozen=True)
class Conversation:
    """OpenAI-style chat messages: an optional system prompt, the history and the current user message."""

    messages: Sequence[dict[str, str]]

    @property
    def is_continuation(self) -> bool:
        """Whether the last message is a partial assistant message for the model to continue."""
        return self.messages[-1]["role"] == "assistant"

    def encode_tokens(self, vocabulary: Vocabulary) -> list[int]:
        """Apply the chat template of `vocabulary`. Without a template, tokenize only the message contents."""
        if vocabulary.has_chat_template:
            return vocabulary.encode_chat(self.messages, continue_final=self.is_continuation)
        return vocabulary.encode("\n".join(message["content"] for message in self.messages))


def build_user_messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


class ChatTemplate:
    """Inverts a tokenizer's chat template for a prefix: a known history, a user message and a partial completion."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.has_chat_template:
            raise EndpointError(
                f"the chat endpoint needs a --tokenizer with a chat template, and {vocabulary.name} has none"
            )
        self._vocabulary = vocabulary
        # Maps the text before the user message to the history that it renders and the text after the user message.
        self._histories: dict[str, tuple[list[dict[str, str]], str]] = {}
        self._header_lengths: list[int] = []  # The distinct lengths of those keys, in descending order.
        self._default_entry = self.register_history([])
        self._continuation_header = self._find_continuation_header()
        self.default_prompt_ids = self._encode_continuation_prompt(build_user_messages(DEFAULT_USER_PROMPT))
        self.extra_tokens = 0  # The endpoint's prompt length minus the prompt length under this template.

    def _find_continuation_header(self) -> str:
        """Return the text that is inserted only before a continued message, such as Qwen3's empty `<think>` block."""
        try:
            rendered = self._vocabulary.render_continuation_prompt(build_user_messages(PLACEHOLDER))
        except InputError:  # The template cannot continue a message.
            return ""
        _, _, header = rendered.partition(PLACEHOLDER + self._default_entry[1])
        return header if header.strip() else ""

    def append_continuation_header(self, prompt_ids: list[int]) -> list[int]:
        """Return `prompt_ids` as the endpoint renders them when a partial completion follows."""
        if not self._continuation_header:
            return prompt_ids
        return self._encode_continuation_prompt(self.decode_conversation(prompt_ids).messages)

    def register_history(self, history: list[dict[str, str]]) -> tuple[list[dict[str, str]], str]:
        """Make prefixes that start with the messages `history` decodable, and return its entry."""
        rendered = self._vocabulary.decode(self._vocabulary.encode_chat(history + build_user_messages(PLACEHOLDER)))
        user_header, _, assistant_header = rendered.rpartition(PLACEHOLDER)
        self._header_lengths = sorted({*self._header_lengths, len(user_header)}, reverse=True)
        return self._histories.setdefault(user_header, (history, assistant_header))

    def decode_conversation(self, prefix: Sequence[int]) -> Conversation:
        text = self._vocabulary.decode(prefix)
        header = next((text[:length] for length in self._header_lengths if text[:length] in self._histories), "")
        history, assistant_header = self._histories.get(header, self._default_entry)
        prompt, _, completion = text[len(header) :].partition(assistant_header)
        content = completion.removeprefix(self._continuation_header)
        assistant_messages = [{"role": "assistant", "content": content}] if completion else []
        return Conversation(history + build_user_messages(prompt) + assistant_messages)

    def get_prompt_ids(self, prefix: Sequence[int]) -> list[int]:
        """Return the token ids that precede the assistant's completion in `prefix`."""
        conversation = self.decode_conversation(prefix)
        history = conversation.messages[: -1 if conversation.is_continuation else None]
        prompt_ids = self._encode_continuation_prompt(history)
        has_header = list(prefix[: len(prompt_ids)]) == prompt_ids
        return prompt_ids if has_header else self._vocabulary.encode_chat(history)

    def _encode_continuation_prompt(self, history: Sequence[dict[str, str]]) -> list[int]:
        if not self._continuation_header:
            return self._vocabulary.encode_chat(history)
        return self._vocabulary.encode(self._vocabulary.render_continuation_prompt(history), as_prompt=False)
