"""Tokenizing long texts, and mapping token indices back to character offsets."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, pairwise
from weakref import WeakKeyDictionary

import numpy as np

from smoothmark_shared.models.vocabulary import Vocabulary

# A tokenizer needs a hundred times a text's size in memory and uses one thread per text, so long texts are chunked.
CHUNK_CHARACTERS = 20_000
BATCH_CHARACTERS = 250_000
WORD_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=[。！？])(?=\w)")  # Pre-tokenizers also split at these positions.
WORD_SEPARATOR = re.compile(r" (?<=[\w.,] )")
# A tokenizer that merges words, or adds a space to each input, encodes this differently word by word.
PROBE_TEXT = "By the way, one of the  12 345 words is in it.\n\n  It's (as well as)\ta test, . 你好 мир é \n x "
MAX_WORD_CACHE_BYTES = 4 << 20  # of token ids: about 200,000 words

# Each value maps a word to the int64 ids of a space and that word.
_word_caches: WeakKeyDictionary[Vocabulary, dict[str, bytes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class TokenizedText:
    vocabulary: Vocabulary
    text: str
    ids: np.ndarray
    character_boundaries: list[int]  # the offset of each chunk, then the length of the text
    token_boundaries: list[int]
    _offsets_by_chunk: dict[int, list[int]] = field(default_factory=dict)

    def get_character_offset(self, token_index: int) -> int:
        """Return the offset at which a token starts. Only its chunk is tokenized again, with offsets."""
        chunk_index = bisect_right(self.token_boundaries, token_index) - 1
        if token_index == self.token_boundaries[chunk_index]:
            return self.character_boundaries[chunk_index]
        start, stop = self.character_boundaries[chunk_index : chunk_index + 2]
        if chunk_index not in self._offsets_by_chunk:
            self._offsets_by_chunk[chunk_index] = self.vocabulary.get_token_offsets(self.text[start:stop])
        return start + self._offsets_by_chunk[chunk_index][token_index - self.token_boundaries[chunk_index]]


def tokenize_texts(vocabulary: Vocabulary, texts: Sequence[str]) -> list[TokenizedText]:
    boundaries = [_find_chunk_boundaries(text) for text in texts]
    chunks = (
        text[start:stop]
        for text, text_boundaries in zip(texts, boundaries, strict=True)
        for start, stop in pairwise(text_boundaries)
    )
    encode: Callable[[list[str]], list[np.ndarray]] = partial(_encode_chunks, vocabulary)
    if sum(map(len, texts)) > BATCH_CHARACTERS and (word_encoder := _WordEncoder(vocabulary)).matches_tokenizer():
        encode = word_encoder.encode_chunks
    encoded, tokenized = chain.from_iterable(map(encode, _split_batches(chunks))), []
    for text, text_boundaries in zip(texts, boundaries, strict=True):
        ids = [next(encoded) for _ in text_boundaries[1:]]
        tokenized.append(
            TokenizedText(vocabulary, text, np.concatenate(ids), text_boundaries, [0, *accumulate(map(len, ids))])
        )
    return tokenized


def _encode_chunks(vocabulary: Vocabulary, chunks: list[str]) -> list[np.ndarray]:
    encoded = vocabulary.encode_all(chunks, as_prompt=False)
    # A token without a logit, such as Gemma 3 1B's image token, is never generated, so any id can replace it.
    ids = np.fromiter(chain.from_iterable(encoded), np.int64).clip(max=vocabulary.size - 1)
    return [ids[start:stop] for start, stop in pairwise(accumulate(map(len, encoded), initial=0))]


class _WordEncoder:
    """Tokenizes each distinct word once, which is several times faster on a large batch of prose."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        if sum(map(len, list(_word_caches.get(vocabulary, {}).values()))) > MAX_WORD_CACHE_BYTES:
            _word_caches[vocabulary] = {}  # Another thread can still be using the previous dictionary.
        self._ids_by_word = _word_caches.setdefault(vocabulary, {})

    def matches_tokenizer(self) -> bool:
        return np.array_equal(self.encode_chunks([PROBE_TEXT])[0], _encode_chunks(self._vocabulary, [PROBE_TEXT])[0])

    def encode_chunks(self, chunks: list[str]) -> list[np.ndarray]:
        word_lists = list(map(WORD_SEPARATOR.split, chunks))
        first_ids = _encode_chunks(self._vocabulary, [words.pop(0) for words in word_lists])
        new_words = list(set().union(*word_lists).difference(self._ids_by_word))
        new_ids = _encode_chunks(self._vocabulary, [f" {word}" for word in new_words])
        self._ids_by_word.update(zip(new_words, map(np.ndarray.tobytes, new_ids), strict=True))
        return [
            np.frombuffer(ids.tobytes() + b"".join(map(self._ids_by_word.__getitem__, words)), np.int64)
            for ids, words in zip(first_ids, word_lists, strict=True)
        ]


def _split_batches(chunks: Iterator[str]) -> Iterator[list[str]]:
    batch, batch_size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (batch_size := batch_size + len(chunk)) >= BATCH_CHARACTERS:
            yield batch
            batch, batch_size = [], 0
    yield batch


def _find_chunk_boundaries(text: str) -> list[int]:
    boundaries = [0]
    while (max_stop := boundaries[-1] + 2 * CHUNK_CHARACTERS) < len(text):
        match = WORD_BOUNDARY.search(text, max_stop - CHUNK_CHARACTERS, max_stop)
        boundaries.append(match.start() if match else max_stop)
    return [*boundaries, len(text)]
