"""Locates the reasoning that precedes a reasoning model's answer."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from smoothmark_shared.models.vocabulary import Vocabulary

OPENING_TAG = r"\s*(?:<(?:\w+:)?think>|\[THINK\])\s*"
CLOSING_TAG = re.compile(rb"</(?:\w+:)?think>|\[/THINK\]")
MAX_TAG_TOKENS = 16  # A tag and the whitespace around it, even with one token per byte.
UNFINISHED_REASONING_NOTE = (
    "Some replies ended before their reasoning did, so their text is the reasoning. Raise --reasoning-tokens."
)


def count_reasoning_tokens(vocabulary: Vocabulary, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> int | None:
    """Return how many of the reply's `token_ids` precede its answer, or None if the reasoning has not ended.

    Either the reply or the chat template, at the end of `prompt_ids`, opens the reasoning.
    """
    is_opened = re.match(OPENING_TAG, vocabulary.decode(token_ids[:MAX_TAG_TOKENS])) or re.search(
        OPENING_TAG + r"\Z", vocabulary.decode(prompt_ids[-MAX_TAG_TOKENS:])
    )
    if not is_opened:
        return 0
    pieces = [vocabulary.token_bytes[token_id] for token_id in token_ids]
    if not (closing_tag := CLOSING_TAG.search(b"".join(pieces))):
        return None
    count = bisect_left(list(accumulate(map(len, pieces))), closing_tag.end()) + 1
    while count < len(pieces) and pieces[count].isspace():
        count += 1
    return count


def encode_reasoned_reply(vocabulary: Vocabulary, reasoning: str, answer: str) -> list[int]:
    """Return the token ids of a reply whose tags the server removed. The parts are encoded separately."""
    parts = [f"<think>{reasoning}</think>", answer.lstrip()]
    return [token_id for token_ids in vocabulary.encode_all(parts, as_prompt=False) for token_id in token_ids]
