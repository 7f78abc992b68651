"""Sampling a plug-in's scores under the null hypothesis, and estimating the tail probabilities of their sum."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import optimize, special

from smoothmark_server.watermarks.base import Watermark
from smoothmark_shared.errors import InputError

CONTEXT_COUNT, TOKENS_PER_CONTEXT = 48, 64  # There are few contexts, because each can cost a green list.
TEXT_COUNT, TEXT_LENGTH = 16, 64  # the sample size for `score_texts`
NGRAM_SIZE_FACTOR = 4  # scales the first sample of n-grams, so that a bias of 0.05 standard deviations gives z = 5.5
MAX_SIZE_FACTOR = 16  # scales the last sample
RESAMPLE_Z = 1.5  # The sample grows while its mean or variance is this many standard errors too high.
CLIPPED_COUNT = 12  # scores winsorized at each end, so that one outlier does not determine a tail
TILT_COUNT, MAX_TILT_Z = 32, 5.0
MAX_TILT = 20.0  # per standard deviation of a score


def sample_ngrams(watermark: Watermark, rng: np.random.Generator, size_factor: int = 1) -> np.ndarray:
    """Return uniformly random n-grams, shape [ngram_count, context_width + 1]."""
    vocab_size = watermark.params.vocab_size
    contexts = rng.integers(vocab_size, size=(CONTEXT_COUNT, watermark.context_width))
    contexts = contexts.repeat(TOKENS_PER_CONTEXT * size_factor, 0)
    return np.column_stack([contexts, rng.integers(vocab_size, size=len(contexts))])


def sample_null_scores(watermark: Watermark, rng: np.random.Generator) -> np.ndarray:
    """Return the scores of distinct random n-grams. A suspect sample is enlarged, since a small bias accumulates."""
    ids, scores = np.zeros(0, np.int64), np.zeros(0)
    size_factor = NGRAM_SIZE_FACTOR if type(watermark).score_texts is Watermark.score_texts else 1
    while True:
        ngrams, new_scores = _score_random_ids(watermark, rng, size_factor)
        ids, indices = np.unique(np.append(ids, watermark.ngram_ids(ngrams[:, :-1], ngrams[:, -1])), return_index=True)
        scores = np.append(scores, new_scores)[indices]
        standardized = (scores - watermark.null_mean) / watermark.null_std
        limit, squares = RESAMPLE_Z / math.sqrt(len(scores)), standardized**2
        is_suspect = standardized.mean() > limit or squares.mean() > 1 + limit * max(squares.std(), 1)
        if not is_suspect or size_factor >= MAX_SIZE_FACTOR:
            return scores
        size_factor *= 2


def _score_random_ids(
    watermark: Watermark, rng: np.random.Generator, size_factor: int
) -> tuple[np.ndarray, np.ndarray]:
    if type(watermark).score_texts is Watermark.score_texts:
        ngrams, method_name = sample_ngrams(watermark, rng, size_factor), "score"
        scores = watermark.score(ngrams[:, :-1].copy(), ngrams[:, -1].copy())
    else:
        shape = TEXT_COUNT * size_factor, watermark.first_scored_index + TEXT_LENGTH
        texts, method_name = list(rng.integers(watermark.params.vocab_size, size=shape)), "score_texts"
        ngrams, scores = watermark.extract_ngrams(texts), watermark.score_texts(texts)
    scores = np.asarray(scores, float)
    if scores.shape != (len(ngrams),) or not np.isfinite(scores).all():
        raise InputError(f"`{method_name}` must return one finite number for each of {len(ngrams):,} scored tokens")
    return ngrams, scores


def sample_tail_texts(
    scores: np.ndarray, mean: float, length: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, float]]:
    """Sample score sequences whose sums range from the mean to both far tails.

    Plain sampling cannot reach a p-value of 1e-5 quickly, so sequences are sampled under exponential tilting.

    Args:
        scores: The empirical null distribution, shape [sample_count].
        mean: The declared null mean.
        length: The number of scores in each sequence.

    Yields:
        A sequence of shape [length], and the normal deviate of its sum. The deviate is the signed root of the Chernoff
        exponent, relative to the tilt whose mean is `mean`. That removes the sampling error of the mean, and keeps
        discrete scores on their lattice.
    """
    sorted_scores = np.sort(scores)
    clipped_count = min(CLIPPED_COUNT, len(scores) // 4)
    values, counts = np.unique(
        scores.clip(sorted_scores[clipped_count], sorted_scores[-1 - clipped_count]), return_counts=True
    )
    if not values[0] < mean < values[-1]:
        return

    def tilt_distribution(tilt: float) -> np.ndarray:
        return special.softmax(np.log(counts) + tilt * values)

    def find_tilt(target: float) -> float:
        bound = MAX_TILT / scores.std()
        if not tilt_distribution(-bound) @ values < target < tilt_distribution(bound) @ values:
            return math.copysign(bound, target - mean)
        return optimize.brentq(lambda tilt: tilt_distribution(tilt) @ values - target, -bound, bound, rtol=1e-6)

    null_tilt = find_tilt(mean)
    null_distribution = tilt_distribution(null_tilt)
    for z in np.linspace(-MAX_TILT_Z, MAX_TILT_Z, TILT_COUNT):
        sequence = rng.choice(values, length, p=tilt_distribution(null_tilt + z / (scores.std() * math.sqrt(length))))
        divergence = special.rel_entr(tilt_distribution(find_tilt(sequence.mean())), null_distribution).sum()
        yield sequence, math.copysign(math.sqrt(2 * length * max(divergence, 0)), sequence.mean() - mean)
