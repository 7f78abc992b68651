"""Weights that approximate each token's entropy without a model.

A watermark leaves little evidence in a predictable token: a repeat, the rest of a word, punctuation, or one of a
subword vocabulary's lowest ids. The weights do not depend on the key, so they cannot raise the false-positive rate.
The factors are rounded from those that maximize SynthID's expected z on 96 replies of SmolLM2-360M.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from smoothmark_server.watermarks.primitives.contexts import find_previous_occurrences
from smoothmark_shared.jit import njit_cached

if TYPE_CHECKING:
    from smoothmark_shared.models.vocabulary import Vocabulary

# Token classes. A fragment starts with an ASCII letter, and a terminator ends a sentence or a line.
WORD, FRAGMENT, SYMBOL, TERMINATOR = range(4)
CONTINUATION_WEIGHT, SYMBOL_WEIGHT = 0.3, 0.4  # a fragment after a word or fragment; a symbol or terminator
SENTENCE_START_WEIGHT, PHRASE_END_WEIGHT = 1.4, 0.75  # a word or fragment after a terminator; one before any symbol
# The weight of a word or fragment grows linearly in the logarithm of the id, between these ids.
FREQUENT_ID, RARE_ID, FREQUENT_TOKEN_WEIGHT = 300, 5000, 0.65
REPEAT_WEIGHTS = (0.8, 0.6, 0.3)  # the last token of a repeated unigram, bigram and trigram
REPEAT_DISTANCE = 256  # An n-gram that last occurred further back is treated as new.
HASH_MULTIPLIER = 6364136223846793005


def estimate_entropy_weights(ids: np.ndarray, vocabulary: "Vocabulary | None") -> np.ndarray:
    """Return a positive weight for each token of one text, shape [token_count]."""
    return _compute_weights(ids, _classify_vocabulary(vocabulary))


@lru_cache(maxsize=4)
def _classify_vocabulary(vocabulary: "Vocabulary | None") -> np.ndarray:
    return np.array([_classify_token(token) for token in vocabulary.token_bytes] if vocabulary else [], np.uint8)


def _classify_token(token: bytes) -> int:
    if token[:1].isalpha():
        return FRAGMENT
    if (token.startswith(b" ") and token[1:2].isalpha()) or not token.isascii():
        return WORD
    return TERMINATOR if token.endswith((b".", b"!", b"?", b":", b"\n")) else SYMBOL


@njit_cached(nogil=True)
def _compute_weights(ids: np.ndarray, vocabulary_classes: np.ndarray) -> np.ndarray:
    count = len(ids)
    weights, ngram_ids, mask = np.ones(count), ids.copy(), np.ones(count, np.bool_)
    for repeat_weight in REPEAT_WEIGHTS:
        previous_indices = find_previous_occurrences(ngram_ids, mask)
        for index in range(count - 1, 0, -1):
            if previous_indices[index] >= max(index - REPEAT_DISTANCE, 0):
                weights[index] = repeat_weight
            ngram_ids[index] = (ngram_ids[index - 1] + 1) * HASH_MULTIPLIER + ids[index]
    classes = np.full(count + 2, WORD)  # padded at both ends
    for index in range(count):
        if ids[index] < len(vocabulary_classes):
            classes[index + 1] = vocabulary_classes[ids[index]]
    for index in range(count):
        previous_class, token_class, next_class = classes[index], classes[index + 1], classes[index + 2]
        if token_class >= SYMBOL:
            weights[index] *= SYMBOL_WEIGHT
            continue
        if token_class == FRAGMENT and previous_class < SYMBOL:
            weights[index] *= CONTINUATION_WEIGHT
        else:
            weights[index] *= SENTENCE_START_WEIGHT if previous_class == TERMINATOR else 1
            weights[index] *= PHRASE_END_WEIGHT if next_class >= SYMBOL else 1
        rarity = np.log(min(max(ids[index], FREQUENT_ID), RARE_ID) / FREQUENT_ID) / np.log(RARE_ID / FREQUENT_ID)
        weights[index] *= FREQUENT_TOKEN_WEIGHT + (1 - FREQUENT_TOKEN_WEIGHT) * rarity
    return weights
