"""Piggyback spoofing: replacing a few words of a watermarked text changes its meaning and keeps the watermark."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.reference_text import encode_reference_prompt, transcode_tokens
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.estimation.replacements import find_replacements
from smoothmark_attacker.method import GenerationState

REPLACED_FRACTION = 0.025  # Five words in 200 tokens, or about one in every second sentence.
MIN_WORD_LENGTH = 5  # In letters. Most shorter words are function words.
CANDIDATES_PER_REPLACEMENT = 2


class PiggybackAttack(EndpointCompletion):
    """Replaces a few words in the endpoint's own completions."""

    goal = Goal.FORGE

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self._reference_attack = attack if attack.has_matching_reference else attack.with_reference_vocabulary()

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        replace_words = self._replace_words if self._reference_attack is self.attack else self._replace_transcoded_words
        return list(map(replace_words, drafts, super().continue_texts(drafts)))

    def get_summary(self) -> dict[str, Any]:
        return {"route": f"whole replies, with a word changed in every {1 / REPLACED_FRACTION:.0f} tokens"}

    def _replace_transcoded_words(self, sequence: GenerationState, token_ids: list[int]) -> list[int]:
        endpoint_vocabulary, vocabulary = self.attack.vocabulary, self._reference_attack.vocabulary
        reference_ids = transcode_tokens(token_ids, endpoint_vocabulary, vocabulary)
        prompt_ids = encode_reference_prompt(vocabulary, sequence.prompt_text, len(reference_ids))
        replaced_ids = self._replace_words(replace(sequence, prompt=prompt_ids), reference_ids)
        return transcode_tokens(replaced_ids, vocabulary, endpoint_vocabulary)

    def _replace_words(self, sequence: GenerationState, token_ids: list[int]) -> list[int]:
        count = math.ceil(REPLACED_FRACTION * len(token_ids))
        pieces = [self._reference_attack.vocabulary.token_bytes[token_id] for token_id in token_ids]
        word_positions = [
            position
            for position, (piece, next_piece) in enumerate(pairwise(pieces))
            if piece.startswith(b" ")
            and piece[1:].isalpha()
            and len(piece) > MIN_WORD_LENGTH
            and not next_piece[:1].isalpha()
        ]
        positions = self.create_rng(sequence).permutation(word_positions)[: CANDIDATES_PER_REPLACEMENT * count].tolist()
        candidates = (
            find_replacements(self._reference_attack.reference, sequence.prompt, token_ids, positions)
            if positions
            else []
        )
        replacements: dict[int, int] = {}
        for candidate in sorted(candidates, key=attrgetter("fluency_cost")):
            if len(replacements) < count:
                replacements.setdefault(candidate.position, candidate.token)
        return [replacements.get(position, token_id) for position, token_id in enumerate(token_ids)]
