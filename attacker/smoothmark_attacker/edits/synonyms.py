"""Context-free replacement of English words with their nearest neighbors in an embedding space."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from smoothmark_attacker.edits.base import Edit, split_words
from smoothmark_shared.models.loading import translate_load_errors
from smoothmark_shared.settings import Settings

# The groups are leading punctuation, the word and trailing punctuation.
WORD_PATTERN = re.compile(r"(\W*)([A-Za-z]{2,})(\W*)")
MIN_CONTENT_WORD_LENGTH = 4  # Shorter words are mostly function words without synonyms, so they are replaced last.
COMMON_PREFIX_LENGTH = 4  # Words with a common prefix of this length are treated as inflections of one word.
NEIGHBOR_COUNT = 12  # This exceeds the typical number of inflections of a word.
WORD_BATCH_SIZE = 512
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def load_embedder() -> tuple[Any, Any]:
    """Return the tokenizer and the model."""
    with translate_load_errors(EMBEDDING_MODEL):
        model = AutoModel.from_pretrained(EMBEDDING_MODEL).eval().requires_grad_(False)
        return AutoTokenizer.from_pretrained(EMBEDDING_MODEL), model


class SynonymEdit(Edit):
    summary = "words replaced with near ones"

    def __init__(self, rate: float, options: Settings) -> None:
        super().__init__(rate, options)
        tokenizer, model = load_embedder()
        token_ids = {word: token for word, token in tokenizer.get_vocab().items() if re.fullmatch("[a-z]{2,}", word)}
        self._words = sorted(token_ids)
        self._rows = {word: row for row, word in enumerate(self._words)}
        self._embeddings = F.normalize(model.get_input_embeddings().weight[[token_ids[word] for word in self._words]])

    def rewrite_all(self, texts: Sequence[str], generators: Sequence[np.random.Generator]) -> list[str]:
        split_texts = [split_words(text)[0] for text in texts]
        selections = [
            self._select_words(pieces, generator) for pieces, generator in zip(split_texts, generators, strict=True)
        ]
        synonyms = self._find_synonyms(sorted({word[2].lower() for matches in selections for word in matches.values()}))
        for pieces, matches in zip(split_texts, selections, strict=True):
            for index, word in matches.items():
                synonym = synonyms[word[2].lower()]
                synonym = (
                    synonym.upper() if word[2].isupper() else synonym.capitalize() if word[2][0].isupper() else synonym
                )
                pieces[index] = word[1] + synonym + word[3]
        return ["".join(pieces) for pieces in split_texts]

    def _select_words(self, pieces: list[str], generator: np.random.Generator) -> dict[int, re.Match[str]]:
        shuffled = generator.permutation(range(1, len(pieces), 2)).tolist()
        words = ((index, WORD_PATTERN.fullmatch(pieces[index])) for index in shuffled)
        candidates = [(index, word) for index, word in words if word and word[2].lower() in self._rows]
        candidates.sort(key=lambda candidate: len(candidate[1][2]) < MIN_CONTENT_WORD_LENGTH)
        return dict(candidates[: self.compute_edit_count(len(shuffled), generator)])

    def _find_synonyms(self, words: list[str]) -> dict[str, str]:
        synonyms = {}
        for start in range(0, len(words), WORD_BATCH_SIZE):
            batch = words[start : start + WORD_BATCH_SIZE]
            similarities = (
                self._embeddings[[self._rows[word] for word in batch]] @ self._embeddings.T
            )  # [word, vocabulary]
            for word, rows in zip(batch, similarities.topk(NEIGHBOR_COUNT + 1).indices[:, 1:].tolist(), strict=True):
                neighbors = [self._words[row] for row in rows]
                synonyms[word] = next(
                    (neighbor for neighbor in neighbors if not _has_common_prefix(word, neighbor)), neighbors[0]
                )
        return synonyms


def _has_common_prefix(word: str, neighbor: str) -> bool:
    length = min(COMMON_PREFIX_LENGTH, len(word) - 1, len(neighbor) - 1)
    return word[:length] == neighbor[:length]
