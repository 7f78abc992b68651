"""Prefixes that read the same as the true prefix, but end in other token ids.

Only the tokenization and invisible characters change, never a word, because the reference model cannot predict how
much a synonym would change the target's distribution.
"""

import math
from collections.abc import Iterator

from smoothmark_attacker.attack import Attack

# Both are common in web text and have no meaning, so models have learned to ignore them.
SOFT_HYPHEN, ZERO_WIDTH_SPACE = "\xad", "\u200b"
INVISIBLE_CHARACTERS = (SOFT_HYPHEN, ZERO_WIDTH_SPACE)


class PrefixPerturber:
    def __init__(self, attack: Attack, context_width: int, *, replaces_context: bool, changes_last_token: bool) -> None:
        """`replaces_context` leaves no id of the true context, and `changes_last_token` alters the last id."""
        self._attack, self._context_width = attack, context_width
        self._replaces_context, self._changes_last_token = replaces_context, changes_last_token or replaces_context
        self._token_bytes = attack.vocabulary.token_bytes
        self._ids_by_bytes = {content: token_id for token_id, content in enumerate(self._token_bytes)}
        self._invisible_encodings = [self._encode_greedily(character.encode()) for character in INVISIBLE_CHARACTERS]

    def list_perturbations(self, prefix: list[int]) -> list[list[int]]:
        """Return the perturbed prefixes as the endpoint will receive them, since it may tokenize them again."""
        attack, width, template = self._attack, self._context_width, self._attack.endpoint.chat_template
        fixed_ids = template.get_prompt_ids(prefix) if template else attack.reference.start_ids
        distance = min(1 if self._changes_last_token else width, len(prefix) - len(fixed_ids))
        # The model counts line breaks, so an insertion between two of them makes it generate more.
        while distance and all(self._token_bytes[token_id].isspace() for token_id in prefix[-distance:][:2]):
            distance -= 1
        if not distance:
            return []
        candidates = self._perturb_earlier_token(prefix, distance) if distance > 1 else self._perturb_last_token(prefix)
        context = sorted(attack.retokenize(prefix)[-width:])  # Some hashes sum the ids, so their order is ignored.
        retokenized = dict.fromkeys(tuple(attack.retokenize(candidate)) for candidate in candidates)
        return [list(candidate) for candidate in retokenized if sorted(candidate[-width:]) != context]

    def _perturb_earlier_token(self, prefix: list[int], distance: int) -> Iterator[list[int]]:
        """Perturb `distance` tokens from the end, since an earlier change affects the distribution less."""
        before, token_id, after = prefix[:-distance], prefix[-distance], prefix[1 - distance :]
        for invisible_ids in self._invisible_encodings:
            yield [*before, token_id, *invisible_ids, *after]
        if word_ids := self._strip_leading_space(token_id):
            yield [*before, *self._encode_greedily(b"\n"), *word_ids, *after]

    def _perturb_last_token(self, prefix: list[int]) -> Iterator[list[int]]:
        for suffix in self._iter_alternative_encodings(prefix[-1]):
            # Invisible characters push the older ids out of the context.
            padding_length = max(0, self._context_width - len(suffix)) if self._replaces_context else 0
            for invisible_ids in self._invisible_encodings[: 1 + bool(padding_length)]:
                padding = invisible_ids * math.ceil(padding_length / len(invisible_ids)) if padding_length else []
                yield [*prefix[:-1], *suffix[:-1], *padding, *suffix[-1:]]

    def _iter_alternative_encodings(self, token_id: int) -> Iterator[list[int]]:
        content, soft_hyphen_ids = self._token_bytes[token_id], self._invisible_encodings[0]
        if word_ids := self._strip_leading_space(token_id):
            for separator in (f" {SOFT_HYPHEN}", f" {ZERO_WIDTH_SPACE}", "\n"):
                yield [*self._encode_greedily(separator.encode()), *word_ids]
        else:
            yield [*soft_hyphen_ids, *self._encode_greedily(b" " + content)]
        splits = [(content[:index], content[index:]) for index in range(1, len(content)) if content[:index].strip()]
        ids_by_bytes = self._ids_by_bytes
        pairs = [[ids_by_bytes[part] for part in split] for split in splits if ids_by_bytes.keys() >= set(split)]
        if pairs:
            pair = min(pairs, key=sum)  # Low ids are common tokens.
            is_merged = self._attack.retokenize(self._attack.build_prompt_ids(pair))[-2:] != pair
            yield [pair[0], *(soft_hyphen_ids if is_merged else []), pair[1]]

    def _strip_leading_space(self, token_id: int) -> list[int]:
        """Return the ids of the token's text without its leading space, or an empty list if it has none."""
        content = self._token_bytes[token_id]
        return self._encode_greedily(content[1:]) if content.startswith(b" ") and content.strip() else []

    def _encode_greedily(self, content: bytes) -> list[int]:
        """Encode by longest match, skipping bytes that have no token. The tokenizer itself may prepend a space."""
        if not content:
            return []
        length = next((length for length in range(len(content), 0, -1) if content[:length] in self._ids_by_bytes), 0)
        if not length:
            return self._encode_greedily(content[1:])
        return [self._ids_by_bytes[content[:length]], *self._encode_greedily(content[length:])]
