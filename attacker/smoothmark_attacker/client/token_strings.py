"""Resolution of a server's token strings to token ids.

Servers that return no ids format token strings in several ways, and a gateway hides which server is in use. A string
therefore matches every token that any server formats that way, and it is resolved only if the match is unique.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property

from smoothmark_shared.models.vocabulary import Vocabulary, format_token_bytes
from smoothmark_shared.wire import TOKEN_ID_PREFIX

REPLACEMENT_CHARACTER = "\ufffd"
# Go emits one replacement character per invalid byte, and Python emits one per invalid sequence.
REPLACEMENT_RUN = re.compile(f"{REPLACEMENT_CHARACTER}+")
SPACED_WORD = re.compile(r" \w")


class TokenIdResolver:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.ids = {f"{TOKEN_ID_PREFIX}{token}": token for token in range(vocabulary.size)}
        self.returns_token_ids = False
        # SentencePiece prepends a space when encoding, so it strips one when SGLang or TGI decodes a single token.
        self.adds_space = vocabulary.decode(vocabulary.encode("a", as_prompt=False)) != "a"
        self._keeps_spaces = not self.adds_space

    @cached_property
    def token_texts(self) -> list[str]:
        """The text of each token in a completion. Many tokens have the same text."""
        special_ids = self._vocabulary.special_ids
        return [
            "" if token in special_ids else token_bytes.decode(errors="replace")
            for token, token_bytes in enumerate(self._vocabulary.token_bytes)
        ]

    def iter_rare_words(self) -> Iterator[int]:
        """Yield alphabetic tokens that a model is unlikely to generate without a bias."""
        # The highest ids can be padding, which some servers omit.
        unpadded_ids = range(len(self.token_texts) * 9 // 10)
        return (token for token in reversed(unpadded_ids) if self.token_texts[token].strip().isalpha())

    def get_collision_key(self, token: int) -> str:
        """Return a key that is equal for tokens whose strings may be identical. They must not be biased together."""
        token_bytes = self._vocabulary.token_bytes[token]
        text = self.token_texts[token] if self._keeps_spaces else self.token_texts[token].removeprefix(" ")
        may_be_latin1 = not token_bytes.isascii() and max(text, default="") <= "\xff"
        return REPLACEMENT_CHARACTER if may_be_latin1 or REPLACEMENT_CHARACTER in text else text

    def observe_strings(self, token_strings: Iterable[str]) -> None:
        """Infer from the strings of top-K tokens whether the server preserves leading spaces."""
        self._keeps_spaces = self._keeps_spaces or any(map(SPACED_WORD.match, token_strings))

    def get_candidate_ids(self, token_string: str) -> set[int]:
        """Return the id of every token that `token_string` may represent."""
        if token_string.startswith(TOKEN_ID_PREFIX):
            return {self.ids[token_string]} if token_string in self.ids else set()
        token_string = REPLACEMENT_RUN.sub(REPLACEMENT_CHARACTER, token_string)
        space_prefixed_ids = () if self._keeps_spaces else self._ids_by_string.get(f" {token_string}", ())
        return {*self._ids_by_string.get(token_string, ()), *space_prefixed_ids}

    def resolve_id(self, token_string: str, biased_ids: Container[int] = ()) -> int | None:
        """Return the unique matching id, or None. If several ids match, only those in `biased_ids` are considered."""
        if len(tokens := self.get_candidate_ids(token_string)) > 1:
            tokens = {token for token in tokens if token in biased_ids}
        return tokens.pop() if len(tokens) == 1 else None

    @cached_property
    def _ids_by_string(self) -> dict[str, set[int]]:
        ids_by_string = defaultdict(set)
        for token, (token_bytes, text) in enumerate(zip(self._vocabulary.token_bytes, self.token_texts, strict=True)):
            ids_by_string[REPLACEMENT_RUN.sub(REPLACEMENT_CHARACTER, text)].add(token)
            ids_by_string[REPLACEMENT_RUN.sub(REPLACEMENT_CHARACTER, format_token_bytes(token_bytes))].add(token)
            if REPLACEMENT_CHARACTER in text:  # SGLang decodes a partial character as Latin-1.
                ids_by_string[token_bytes.decode("latin-1")].add(token)
        return dict(ids_by_string)
