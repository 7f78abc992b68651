"""Testing a passage for a context-free green list, in contrast to the rest of its document.

Any weights that are independent of the key give a valid test of Σ weight·(is_green − γ). Tokens that occur in every
passage, such as "the", carry no evidence, and they cause a key's bias on human text. So each token is weighted by how
far its count exceeds the count that the rest of the document predicts. A common token that is absent gets a negative
weight, and the key bias cancels, so this test needs no key-bias correction.
"""

import math

import numpy as np
from scipy import optimize, special

from smoothmark_server.watermarks import GreenListWatermark
from smoothmark_server.watermarks.z_test import TokenEvidence

MIN_REST_RATIO = 3  # The rest must be this many times as long as the passage to estimate token frequencies.
WEIGHT_SLOPE = 0.8  # A new token then weighs two thirds of a recurring one. Values from 0.5 to 1.2 change z by 2%.
MAX_TILT = 20.0  # At this tilt, nearly all of the mass is on the largest possible sum.


class ContrastTest:
    def __init__(self, evidence: TokenEvidence) -> None:
        _, first_indices, self._type_indices, self._document_counts = np.unique(
            evidence.ngram_ids, return_index=True, return_inverse=True, return_counts=True
        )
        self._is_green, self._gamma = (
            evidence.scores[first_indices],
            evidence.watermark.null_mean,
        )  # one score per token type

    @staticmethod
    def is_applicable(evidence: TokenEvidence, length: int) -> bool:
        watermark = evidence.watermark
        if not isinstance(watermark, GreenListWatermark) or not watermark.has_bernoulli_scores:
            return False
        return watermark.context_width == 0 and length * (1 + MIN_REST_RATIO) <= len(evidence.ids)

    def compute_p_value(self, start: int, stop: int) -> float:
        passage_types = self._type_indices[start:stop]
        counts = np.bincount(passage_types, minlength=len(self._document_counts))
        # One occurrence elsewhere does not make a token more likely in the passage.
        expected = (
            np.maximum(self._document_counts - counts - 1, 0)
            * len(passage_types)
            / (len(self._type_indices) - len(passage_types))
        )
        weights = np.tanh(WEIGHT_SLOPE * (counts - expected) / np.sqrt(1 + expected))
        return compute_weighted_tail(weights[weights != 0], float(weights @ self._is_green), self._gamma)


def compute_weighted_tail(weights: np.ndarray, total: float, gamma: float) -> float:
    """Approximate P(Σ weight·is_green ≥ total) for a random green list, by Barndorff-Nielsen's saddlepoint formula.

    Args:
        weights: One weight per token type, shape [type_count].
        total: The observed sum.
        gamma: The probability that a token type is green.
    """

    def tilt_probabilities(tilt: float) -> np.ndarray:
        """Return each token's probability of being green under the exponential tilt exp(tilt·sum)."""
        return special.expit(special.logit(gamma) + tilt * weights)

    if total <= weights @ tilt_probabilities(
        0.1
    ):  # Near the mean, the formula is unstable and the result is insignificant.
        return 1.0
    tilt = MAX_TILT
    if total < weights @ tilt_probabilities(tilt):
        tilt = optimize.brentq(lambda value: weights @ tilt_probabilities(value) - total, 0, tilt, xtol=1e-3)
    exponent = tilt * total - float(np.log1p(gamma * np.expm1(tilt * weights)).sum())
    green_probabilities, signed_root = tilt_probabilities(tilt), math.sqrt(2 * exponent)
    curvature = tilt * math.sqrt(float(weights**2 @ (green_probabilities * (1 - green_probabilities))))
    # The Chernoff bound always holds, and applies at the end of the range, where the formula fails.
    return min(float(special.ndtr(-signed_root - math.log(curvature / signed_root) / signed_root)), math.exp(-exponent))
