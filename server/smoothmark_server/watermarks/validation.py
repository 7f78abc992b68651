"""Rejecting a plug-in whose detector would exceed its false-positive rate.

On random token ids, the scores must have the declared mean and standard deviation, n-grams with different ids must
score independently, and the reported p-value must be no smaller than the true tail probability.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import numpy as np
from scipy import special

from smoothmark_server.watermarks.base import Watermark
from smoothmark_server.watermarks.external.validation import validate_external_scheme
from smoothmark_server.watermarks.external.watermark import ExternalWatermark
from smoothmark_server.watermarks.null_scores import sample_ngrams, sample_null_scores, sample_tail_texts
from smoothmark_server.watermarks.z_test import TokenEvidence, ZTest, collect_evidence, is_built_in
from smoothmark_shared.errors import InputError

REJECTION_Z = 6.0  # A valid plug-in fails a check under about one key in a billion.
MAX_STD_RATIO = 1.25  # the largest accepted ratio of the sample standard deviation to `null_std`
SKEWNESS_Z = 4.0  # A sample skewness of fewer standard errors is treated as 0.
TAIL_LENGTHS = (20, 64, 256, 2048)
# A reported deviate below the minimum, or a true deviate above the maximum, is not checked.
MIN_DEVIATE, MAX_DEVIATE = 1.0, 5.0
DEVIATE_TOLERANCE = 0.15
TEXT_LENGTHS = (24,) * 10 + (64,) * 4 + (200,)  # the scored tokens of each text in `_check_random_texts`

_validated: WeakSet[Watermark] = WeakSet()
_validated_with_weights: WeakSet[Watermark] = WeakSet()


def validate_plugin(watermark: Watermark, name: str, *, for_detection: bool = False) -> None:
    """Validate each key's detector once. An overridden `weigh` can load the model, so it runs only `for_detection`."""
    for scheme in watermark.key_watermarks:
        if isinstance(scheme, ExternalWatermark):
            validate_external_scheme(scheme)
            continue
        if is_built_in(scheme) or not scheme.has_detector:
            continue
        if scheme not in _validated:
            validate_detector(scheme, name)
            _validated.add(scheme)
        if for_detection and type(scheme).weigh is not Watermark.weigh and scheme not in _validated_with_weights:
            with _refuse_on_error(name):
                _check_random_texts(scheme, np.random.default_rng(0))
            _validated_with_weights.add(scheme)


def validate_detector(watermark: Watermark, name: str) -> None:
    """Raise InputError for an invalid detector, and set `null_skewness` for a valid one."""
    rng = np.random.default_rng(0)
    with _refuse_on_error(name):
        if not (math.isfinite(watermark.null_mean) and 0 < watermark.null_std < math.inf):
            raise InputError("`null_mean` must be finite, and `null_std` finite and positive")
        scores = sample_null_scores(watermark, rng)
        _check_moments(_standardize_scores(watermark, scores))
        if type(watermark).score_texts is Watermark.score_texts:
            _check_context_width(watermark, rng)
        if scores.std() > 0:
            standardized = (scores - scores.mean()) / scores.std()
            skewness = float((standardized**3).mean())
            if not watermark.null_skewness and abs(skewness) > SKEWNESS_Z * math.sqrt(6 / len(scores)):
                watermark.null_skewness = skewness
            _check_tails(watermark, scores, rng)
        if type(watermark).weigh is Watermark.weigh:
            _check_random_texts(watermark, rng)


@contextmanager
def _refuse_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"the watermark {name!r} is refused, because its detector fails on unwatermarked token ids: {error}"
        ) from error


def _standardize_scores(watermark: Watermark, scores: np.ndarray) -> np.ndarray:
    return (np.asarray(scores, float) - watermark.null_mean) / watermark.null_std


def _check_moments(scores: np.ndarray) -> None:
    z, std_ratio = scores.sum() / math.sqrt(len(scores)), scores.std()
    if not (abs(z) < REJECTION_Z and std_ratio < MAX_STD_RATIO + REJECTION_Z / math.sqrt(len(scores))):
        raise InputError(
            f"{len(scores):,} random n-grams give z = {z:.1f}, and a standard deviation of {std_ratio:.2f} times "
            "`null_std`. `score` must agree with `null_mean` and `null_std`, which for a green list follow from γ"
        )


def _check_context_width(watermark: Watermark, rng: np.random.Generator) -> None:
    ngrams, width = sample_ngrams(watermark, rng), watermark.context_width
    ids, unique_indices = np.unique(watermark.ngram_ids(ngrams[:, :-1], ngrams[:, -1]), return_index=True)
    contexts, tokens = ngrams[unique_indices, :-1], ngrams[unique_indices, -1]
    scores = _standardize_scores(watermark, watermark.score(contexts, tokens))
    for column in range(width):
        changed_contexts = contexts.copy()
        changed_contexts[:, column] = rng.permutation(watermark.params.vocab_size)[contexts[:, column]]
        products = scores * _standardize_scores(watermark, watermark.score(changed_contexts, tokens))
        products = products[watermark.ngram_ids(changed_contexts, tokens) != ids]
        if products.sum() > REJECTION_Z * math.sqrt(max(len(products), products @ products)):
            raise InputError(
                f"n-grams that differ only at offset -{width - column} have correlated scores, and would count twice. "
                "Lower `context_width`, or give such n-grams one id in `ngram_ids`"
            )


def _check_tails(watermark: Watermark, scores: np.ndarray, rng: np.random.Generator) -> None:
    """Compare the reported p-value with the tail probability under the sampled `scores`, on both sides."""
    z_test = ZTest(watermark)
    squares = (scores - scores.mean()) ** 2 / scores.var()
    scale = 1 + REJECTION_Z * squares.std() / (
        2 * math.sqrt(len(scores))
    )  # the sampling error of the standard deviation
    for length in TAIL_LENGTHS:
        indices, weights, previous_indices = np.arange(length), np.ones(length), np.full(length, -1)
        for text_scores, deviate in sample_tail_texts(scores, watermark.null_mean, length, rng):
            if abs(deviate) > MAX_DEVIATE:
                continue
            sides = 1 if deviate > 0 else 2
            evidence = TokenEvidence(watermark, indices, text_scores, weights, indices, previous_indices)
            result = z_test.compute_statistics(evidence, two_sided=sides == 2)
            p_value = result.p_value if result else 0.0
            if -special.ndtri(p_value / sides) > max(abs(deviate) * scale + DEVIATE_TOLERANCE, MIN_DEVIATE):
                raise InputError(
                    f"{length} random tokens get p = {p_value:.2g} for a total score whose tail probability is about "
                    f"{sides * special.ndtr(-abs(deviate)):.2g}. `tail_probabilities` and `null_std` must describe "
                    "the distribution of the scores"
                )


def _check_random_texts(watermark: Watermark, rng: np.random.Generator) -> None:
    """Apply Fisher's method, which detects scores that are correlated within a text, and key-dependent weights."""
    vocab_size, first_index = watermark.params.vocab_size, watermark.first_scored_index
    texts = [rng.integers(vocab_size, size=first_index + length).tolist() for length in TEXT_LENGTHS]
    results = map(ZTest(watermark).compute_statistics, collect_evidence(watermark, texts))
    p_values = np.array([result.p_value for result in results if result])
    if len(p_values) and special.gammaincc(len(p_values), -special.xlogy(1, p_values).sum()) < special.ndtr(
        -REJECTION_Z
    ):
        raise InputError(
            f"the p-values of {len(p_values)} random texts are not uniform (the smallest is {p_values.min():.2g}). "
            "The scores of distinct n-grams must be independent, and `weigh` must not depend on the key"
        )
