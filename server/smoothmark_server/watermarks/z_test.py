"""A text's token scores and the z-test on them, which the detector reports and plug-in validation checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from smoothmark_server.watermarks.base import Watermark
from smoothmark_server.watermarks.green_list import ProcessorWatermark
from smoothmark_server.watermarks.key_bias import (
    adjust_z,
    count_effective_ids,
    estimate_shared_fraction,
    estimate_word_fraction,
    get_max_shared_fraction,
)
from smoothmark_server.watermarks.primitives.contexts import find_previous_occurrences
from smoothmark_server.watermarks.primitives.statistics import compute_z_score
from smoothmark_server.watermarks.primitives.token_weights import estimate_entropy_weights
from smoothmark_shared.errors import InputError

MAX_TOKEN_ID = 2**31 - 1
MAX_Z = 37.5  # Beyond this z, a normal tail probability underflows a float.


@dataclass(frozen=True, slots=True)
class TokenEvidence:
    """Every array has shape [token_count]."""

    watermark: Watermark
    ids: np.ndarray
    scores: np.ndarray
    weights: np.ndarray  # 0 where a token has no score
    ngram_ids: np.ndarray  # equal at positions whose scores are equal by construction
    previous_indices: np.ndarray  # the index of the previous position with the same n-gram id, or -1
    other_keys: tuple["TokenEvidence", ...] = ()  # the evidence under a multi-key server's remaining keys
    entropy_weights: np.ndarray | None = None  # further factors of `weights` in the p-value, but not in z

    @property
    def is_counted(self) -> np.ndarray:
        """Whether each position counts in the full text: it has a weight, and its n-gram is not a repeat."""
        return (self.previous_indices < 0) & (self.weights > 0)

    @property
    def centered_scores(self) -> np.ndarray:
        """The weighted deviation of each score from the null mean."""
        return self.weights * (self.scores - self.watermark.null_mean)

    @property
    def null_variances(self) -> np.ndarray:
        """The variance of each of `centered_scores` under the null hypothesis."""
        return (self.weights * self.watermark.null_std) ** 2


def collect_evidence(watermark: Watermark, texts: Sequence[Sequence[int]]) -> list[TokenEvidence]:
    """Score all `texts` of token ids in one call to the watermark, so that each green list is computed once."""
    if not len(texts):
        return []
    arrays, first_index = _convert_token_ids(texts), watermark.first_scored_index
    ends = np.cumsum([len(ids) for ids in arrays]).tolist()
    spans = [slice(end - len(ids), end) for ids, end in zip(arrays, ends, strict=True)]
    is_scored = np.zeros(ends[-1], bool)
    for span in spans:
        is_scored[span.start + first_index : span.stop] = True
    scores, ngram_ids, weights = np.zeros(ends[-1]), np.zeros(ends[-1], np.int64), is_scored.astype(float)
    ngrams = watermark.extract_ngrams(arrays)
    scores[is_scored] = watermark.score_texts(arrays)
    ngram_ids[is_scored] = watermark.ngram_ids(ngrams[:, :-1], ngrams[:, -1])
    results, uses_entropy_weights = [], watermark.uses_entropy_weights and is_built_in(watermark)
    for ids, span in zip(arrays, spans, strict=True):
        if len(ids) > first_index and (text_weights := watermark.weigh(ids)) is not None:
            weights[span][first_index:] = text_weights
        previous_indices = find_previous_occurrences(ngram_ids[span], weights[span] > 0)
        entropy_weights = estimate_entropy_weights(ids, watermark.params.vocabulary) if uses_entropy_weights else None
        text_arrays = ids, scores[span], weights[span], ngram_ids[span], previous_indices
        results.append(TokenEvidence(watermark, *text_arrays, entropy_weights=entropy_weights))
    return results


def _convert_token_ids(texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    try:
        arrays = [np.asarray(ids, np.int64, order="C") for ids in texts]
        flat_ids = np.concatenate(arrays)
        if flat_ids.ndim == 1 and flat_ids.min(initial=0) >= 0 and flat_ids.max(initial=0) <= MAX_TOKEN_ID:
            return arrays
    except (OverflowError, TypeError, ValueError):
        pass
    raise InputError(f"each text must be a list of token ids, from 0 to {MAX_TOKEN_ID}")


def is_built_in(watermark: Watermark) -> bool:
    """Return whether the scores of `watermark` come from this package's code alone."""
    return type(watermark).__module__.startswith(f"{__package__}.") and type(watermark) is not ProcessorWatermark


def compute_weighted_z(watermark: Watermark, scores: np.ndarray, weights: np.ndarray) -> float:
    scale = (weight_sum := float(weights.sum())) / float(weights @ weights)
    return compute_z_score(scale * float(weights @ scores), scale * weight_sum, watermark.null_mean, watermark.null_std)


def compute_weighted_tails(watermark: Watermark, scores: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return both tails of the weighted sum of `scores`, from unit-weight sums that have the same z.

    The sum with the same mean and variance understates the skewness of unequal weights. The sum with the same variance
    and skewness can be too short to reach z. So each tail is the larger of the two.
    """
    squares = weights * weights
    weight_sum, square_sum, cube_sum = float(weights.sum()), float(squares.sum()), float(squares @ weights)
    weighted_total, scale = float(weights @ scores), weight_sum / square_sum
    tails = _compute_tails(watermark, scale * weighted_total, scale * weight_sum)
    if math.isclose(skewness_scale := square_sum / cube_sum, scale):  # The weights are equal.
        return tails
    count = skewness_scale**2 * square_sum
    mean_score = watermark.null_mean + skewness_scale * (weighted_total - watermark.null_mean * weight_sum) / count
    skewed_tails = _compute_tails(watermark, count * min(max(mean_score, scores.min()), scores.max()), count)
    return max(tails[0], skewed_tails[0]), max(tails[1], skewed_tails[1])


def _compute_tails(watermark: Watermark, total: float, count: float) -> tuple[float, float]:
    upper_tail, lower_tail = watermark.tail_probabilities(total, int(count) if count.is_integer() else count)
    if not (upper_tail >= 0 and lower_tail >= 0):  # NaN must not be treated as a tail that underflowed to 0.
        raise InputError(
            f"`tail_probabilities({total:g}, {count:g})` returned ({upper_tail}, {lower_tail}), not probabilities"
        )
    return upper_tail, lower_tail


class ZTestResult(NamedTuple):
    z: float
    p_value: float
    scored_count: int
    # The normal deviates of the corrected upper and lower tails. The lower one is -inf in a one-sided test.
    upper_deviate: float
    lower_deviate: float


@dataclass(frozen=True)
class ZTest:
    watermark: Watermark
    count_repeats: bool = False  # True also omits the key-bias correction

    def compute_statistics(
        self, evidence: TokenEvidence, start: int = 0, stop: int | None = None, *, two_sided: bool = False
    ) -> ZTestResult | None:
        """Test positions `start` to `stop` under the key of `evidence`. Return None if no token is scored."""
        watermark, weights = evidence.watermark, evidence.weights[start:stop]
        if not self.count_repeats:
            weights = weights * (evidence.previous_indices[start:stop] < start)
        if not (scored_count := int(np.count_nonzero(weights))):
            return None
        is_counted = weights != 0
        scores, weights = evidence.scores[start:stop][is_counted], weights[is_counted]
        z = tested_z = compute_weighted_z(watermark, scores, weights)
        if evidence.entropy_weights is not None and not self.count_repeats:
            weights = weights * evidence.entropy_weights[start:stop][is_counted]
            tested_z = compute_weighted_z(watermark, scores, weights)
        upper_tail, lower_tail = compute_weighted_tails(watermark, scores, weights)
        shared_fraction = self._bound_shared_fraction(evidence, slice(start, stop), scored_count)
        upper_deviate = self._compute_deviate(upper_tail, tested_z, shared_fraction)
        lower_deviate = self._compute_deviate(lower_tail, -tested_z, shared_fraction) if two_sided else -math.inf
        p_value = min(1.0, float(special.ndtr(-max(upper_deviate, lower_deviate))) * (2 if two_sided else 1))
        return ZTestResult(z, p_value, scored_count, upper_deviate, lower_deviate)

    def _bound_shared_fraction(self, evidence: TokenEvidence, span: slice, scored_count: int) -> float:
        """Return the bound on ρ. A plug-in gets the maximum, since its tails are validated only approximately."""
        watermark = evidence.watermark
        if self.count_repeats or not is_built_in(watermark):
            return self._max_shared_fraction
        ngram_ids = evidence.ngram_ids[span][evidence.weights[span] > 0]
        ids, has_weights = evidence.ids[span], evidence.entropy_weights is not None
        word_fraction = estimate_word_fraction(ids, watermark.params.vocabulary)
        estimate = estimate_shared_fraction(ids, ngram_ids, self._effective_id_count, word_fraction, has_weights)
        # Texts often start alike, so all of them can share the n-grams whose context is incomplete.
        padded_count = max(0, watermark.context_width - max(watermark.first_scored_index, span.start))
        return min(estimate + padded_count / scored_count, self._max_shared_fraction)

    def _compute_deviate(self, tail: float, z: float, shared_fraction: float) -> float:
        """Convert one tail probability to a normal deviate, corrected for key bias and for the number of keys."""
        deviate = max(-float(special.ndtri(min(tail, 1.0))), -MAX_Z) if tail > 0 else max(z, MAX_Z)
        if not self.count_repeats:
            deviate = adjust_z(deviate, shared_fraction)
        if (key_count := len(self.watermark.key_watermarks)) > 1:
            deviate = -float(special.ndtri_exp(min(special.log_ndtr(-deviate) + math.log(key_count), -1e-12)))
        return deviate

    @cached_property
    def _effective_id_count(self) -> int:
        return count_effective_ids(self.watermark.key_watermarks[0])

    @cached_property
    def _max_shared_fraction(self) -> float:
        return get_max_shared_fraction(self.watermark.key_watermarks[0])
