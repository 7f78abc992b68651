"""The correction that makes the false-positive rate hold for one key, and not only on average over keys.

Texts of one domain share n-grams, and a key gives those the same scores in all of them. If two texts share a fraction ρ
of their n-grams, then an unwatermarked text's z is √ρ·B + √(1 − ρ)·N, where B is sampled once per key, N once per text,
and both are standard normal. B is unknown, because it depends on the n-gram frequencies of the user's domain. So the
adjusted z is the smallest N that explains the observed z, over every B up to its 99th percentile and every ρ up to a
bound. That bound is measured on the text itself, without the key: a text shares more n-grams with itself than with
another text, so its repeats bound ρ, in any language and at any length. In prose whose tokens are whole words, most
repeats are the text's own topic, which other texts do not share, so the bound is tighter. Other text, such as code,
has boilerplate that many texts contain once, so the bound is wider.
"""

import math
import string
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from smoothmark_server.watermarks.base import Watermark
from smoothmark_server.watermarks.primitives.contexts import compute_repeated_fraction, extract_ngrams, hash_rows

if TYPE_CHECKING:
    from smoothmark_shared.models.vocabulary import Vocabulary

MAX_KEY_BIAS = 2.33  # the 99th percentile of B
# The upper bound on ρ, by the number of token ids that determine a score. Short Python functions, the most similar
# texts measured, have 0.34, 0.12 and at most 0.08. Longer texts share more unigrams, and their first lines more bigrams
# and trigrams.
MAX_SHARED_FRACTIONS = {1: 0.6, 2: 0.3, 3: 0.2}
DEFAULT_MAX_SHARED_FRACTION = 0.1
# The bound on ρ for a text without repeats. It covers phrases that occur at most once in each of many texts.
MIN_SHARED_FRACTIONS = {1: 0.3, 2: 0.03}
DEFAULT_MIN_SHARED_FRACTION = 0.005
# The number of boilerplate n-grams that two texts share, such as those of an import, unless their tokens are words.
BOILERPLATE_COUNTS = {1: 0.0, 2: 6.0, 3: 4.0}
DEFAULT_BOILERPLATE_COUNT = 0.5
# An n-gram with an expected count λ ≪ 1 is in two texts with probability λ², and twice in one with probability λ²/2.
SHARED_PER_REPEAT = 2
TRIGRAM_LENGTH = 3  # Longer n-grams repeat too rarely in a short text to be counted, so trigrams bound them.
# The word fraction rises linearly between these mean counts of ASCII letters per token. Under GPT-2's tokenizer, code
# and German have at most 2.2, and English 3.7.
FRAGMENT_LETTER_COUNT, WORD_LETTER_COUNT, WORD_REPEAT_DISCOUNT = 2.5, 3.5, 0.25
NON_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()))
SAMPLE_COUNT = 512
COLLISION_TOLERANCE = 0.02  # the fraction of context changes that may leave an n-gram id unchanged by chance


def adjust_z(z: float, max_shared_fraction: float) -> float:
    """Return the smallest N that explains `z`, which is standard normal over keys, for ρ ≤ `max_shared_fraction`."""
    sqrt_rho = (
        math.sqrt(max_shared_fraction) if z * math.sqrt(max_shared_fraction) <= MAX_KEY_BIAS else MAX_KEY_BIAS / z
    )
    return min(z, (z - MAX_KEY_BIAS * sqrt_rho) / math.sqrt(1 - sqrt_rho**2))


def get_max_shared_fraction(watermark: Watermark) -> float:
    return MAX_SHARED_FRACTIONS.get(count_effective_ids(watermark), DEFAULT_MAX_SHARED_FRACTION)


def estimate_shared_fraction(
    ids: np.ndarray, ngram_ids: np.ndarray, effective_id_count: int, word_fraction: float, has_entropy_weights: bool
) -> float:
    """Return the bound on ρ for one text, which can exceed the scheme's maximum.

    Args:
        ids: The text's token ids, shape [token_count].
        ngram_ids: The ids of its scored n-grams, including repeats, shape [scored_count].
        effective_id_count: The scheme's `count_effective_ids`.
        word_fraction: The text's `estimate_word_fraction`.
        has_entropy_weights: Whether the test gives frequent tokens less weight.
    """
    repeated_fraction = compute_repeated_fraction(ngram_ids)
    if effective_id_count > TRIGRAM_LENGTH:
        trigram_ids = hash_rows(extract_ngrams([ids], TRIGRAM_LENGTH - 1, TRIGRAM_LENGTH - 1))
        trigram_bound = compute_repeated_fraction(trigram_ids) * TRIGRAM_LENGTH / effective_id_count
        repeated_fraction = max(repeated_fraction, trigram_bound)
    if has_entropy_weights and effective_id_count > 1:
        repeated_fraction *= 1 - (1 - WORD_REPEAT_DISCOUNT) * word_fraction
    min_fraction = MIN_SHARED_FRACTIONS.get(effective_id_count, DEFAULT_MIN_SHARED_FRACTION)
    boilerplate_count = BOILERPLATE_COUNTS.get(effective_id_count, DEFAULT_BOILERPLATE_COUNT) * (1 - word_fraction)
    return min_fraction + boilerplate_count / len(ngram_ids) + SHARED_PER_REPEAT * repeated_fraction


def estimate_word_fraction(ids: np.ndarray, vocabulary: "Vocabulary | None") -> float:
    """Return 1 if the tokens are whole words, and 0 if they are fragments or symbols or `vocabulary` is None."""
    letters_per_token = int(_count_token_letters(vocabulary).take(ids, mode="clip").sum()) / len(ids)
    word_fraction = (letters_per_token - FRAGMENT_LETTER_COUNT) / (WORD_LETTER_COUNT - FRAGMENT_LETTER_COUNT)
    return min(max(word_fraction, 0), 1)


@lru_cache(maxsize=4)
def _count_token_letters(vocabulary: "Vocabulary | None") -> np.ndarray:
    """Return the number of ASCII letters in each token, followed by a 0 for any larger id."""
    tokens = [*vocabulary.token_bytes, b""] if vocabulary else [b""]
    return np.array([len(token.translate(None, NON_LETTERS)) for token in tokens])


def count_effective_ids(watermark: Watermark) -> int:
    """Count the token and the context ids that affect a score. A scheme can ignore some, or have few green lists."""
    width, rng = watermark.context_width, np.random.default_rng(0)
    ngrams = rng.integers(watermark.params.vocab_size, size=(SAMPLE_COUNT, width + 1))
    original_ids, effective_width = watermark.ngram_ids(ngrams[:, :-1], ngrams[:, -1]), 0.0
    for column in range(width):
        contexts = ngrams[:, :-1].copy()
        contexts[:, column] = rng.integers(watermark.params.vocab_size, size=SAMPLE_COUNT)
        effective_width += (
            float((watermark.ngram_ids(contexts, ngrams[:, -1]) != original_ids).mean()) + COLLISION_TOLERANCE
        )
    return 1 + int(effective_width)
