"""Detection on sequences of token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smoothmark_server.detection.low_entropy import EntropyModel
from smoothmark_server.detection.p_value_test import create_unscored_evidence, evaluate_p_value
from smoothmark_server.detection.threshold import Threshold
from smoothmark_server.watermarks import ExternalWatermark, Watermark
from smoothmark_server.watermarks.validation import validate_plugin
from smoothmark_server.watermarks.z_test import TokenEvidence, ZTest, collect_evidence

MIN_SCORED_TOKENS = 17  # the smallest count whose z can exceed 4 at γ = 0.5


@dataclass(frozen=True)
class Detection:
    z: float | None  # the standardized sum of the scores; None for an ExternalWatermark, which has none
    p_value: float | None  # valid for the key in use, and not only on average over keys
    watermarked: bool | None  # None if the text is too short
    too_short: bool
    tokens_scored: int
    adjusted_z: float | None = None  # the normal deviate whose upper tail is the one-sided p-value
    original_score: float | None = None  # the main statistic of the scheme's reference detector
    original: dict[str, Any] | None = None  # the full output of the reference detector
    keys_matched: int | None = None  # Set only for a multi-key server. More than one suggests a forgery.

    @property
    def statistic(self) -> float | None:
        """The value that an unadjusted threshold applies to: `z`, or without one the deviate of the p-value."""
        return self.adjusted_z if self.z is None else self.z


class TokenDetector:
    def __init__(
        self,
        watermark: Watermark,
        threshold: Threshold | None = None,
        count_repeats: bool = False,
        entropy_model: EntropyModel | None = None,
    ) -> None:
        """`count_repeats` selects the paper's test, which repeated n-grams inflate: it has no false-positive bound."""
        validate_plugin(watermark, type(watermark.key_watermarks[0]).__name__, for_detection=True)
        self.watermark, self.threshold, self.count_repeats = watermark, threshold or Threshold(), count_repeats
        self._z_test, self._entropy_model = ZTest(watermark, count_repeats), entropy_model

    def detect_sequences(self, texts: Sequence[Sequence[int]]) -> list[Detection]:
        """Test each sequence of token ids in `texts`."""
        return [self.evaluate_evidence(evidence) for evidence in self.compute_evidence(texts)]

    def compute_evidence(self, texts: Sequence[Sequence[int]]) -> list[TokenEvidence]:
        """Score each text. With several keys, return the best key's evidence, with the rest in `other_keys`."""
        evidence_by_key = [
            (create_unscored_evidence if isinstance(watermark, ExternalWatermark) else collect_evidence)(
                watermark, texts
            )
            for watermark in self.watermark.key_watermarks
        ]
        if self._entropy_model and not self.count_repeats:
            evidence_by_key = [list(map(self._refine_weights, key_evidence)) for key_evidence in evidence_by_key]
        if len(evidence_by_key) == 1:
            return evidence_by_key[0]
        ranked = (
            sorted(text_evidence, key=lambda evidence: -evidence.centered_scores[evidence.is_counted].sum())
            for text_evidence in zip(*evidence_by_key, strict=True)
        )
        return [replace(best, other_keys=tuple(others)) for best, *others in ranked]

    def _refine_weights(self, evidence: TokenEvidence) -> TokenEvidence:
        model, vocabulary, weights = self._entropy_model, self.watermark.params.vocabulary, evidence.entropy_weights
        if model is None or vocabulary is None or weights is None:
            return evidence
        return replace(evidence, entropy_weights=model.refine_weights(vocabulary, evidence.ids, weights))

    def evaluate_evidence(self, evidence: TokenEvidence, start: int = 0, stop: int | None = None) -> Detection:
        """Test positions `start` to `stop`. A caller that searched for them must correct for multiple testing."""
        if not evidence.other_keys:
            return self.evaluate_single_key(evidence, start, stop)
        detections = [self.evaluate_single_key(keyed, start, stop) for keyed in (evidence, *evidence.other_keys)]
        best = max(detections, key=lambda detection: detection.statistic or 0)
        match_count = sum(bool(detection.watermarked) for detection in detections)
        return replace(best, watermarked=None if best.too_short else match_count == 1, keys_matched=match_count)

    def evaluate_single_key(self, evidence: TokenEvidence, start: int = 0, stop: int | None = None) -> Detection:
        """Test under the key of `evidence` alone. The p-value is still corrected for the number of keys."""
        if isinstance(evidence.watermark, ExternalWatermark):
            return self._evaluate_external_scheme(evidence.watermark, evidence.ids[start:stop].tolist())
        result = self._z_test.compute_statistics(evidence, start, stop, two_sided=self.threshold.two_sided)
        if result is None:
            return Detection(None, None, None, True, 0)
        if self.threshold.adjusted and not self.count_repeats:
            is_flagged = result.upper_deviate > self.threshold.upper or -result.lower_deviate < self.threshold.lower
        else:
            is_flagged = bool(result.z > self.threshold.upper or result.z < self.threshold.lower)
        too_short, report = result.scored_count < MIN_SCORED_TOKENS, None
        if start == 0 and stop is None:
            scored = slice(evidence.watermark.first_scored_index, None)
            report = evidence.watermark.compute_native_report(
                evidence.ids, evidence.scores[scored], evidence.weights[scored]
            )
        return Detection(
            z=result.z,
            p_value=result.p_value,
            watermarked=None if too_short else is_flagged,
            too_short=too_short,
            tokens_scored=result.scored_count,
            adjusted_z=result.upper_deviate,
            original_score=report["score"] if report else None,
            original=report,
        )

    def _evaluate_external_scheme(self, scheme: ExternalWatermark, ids: list[int]) -> Detection:
        if len(ids) < MIN_SCORED_TOKENS:
            return Detection(None, None, None, True, len(ids))
        p_value = scheme.get_p_value(ids)
        deviate, is_flagged = evaluate_p_value(self.watermark, p_value, self.threshold)
        corrected_p_value = min(1.0, p_value * len(self.watermark.key_watermarks))
        return Detection(None, corrected_p_value, is_flagged, False, len(ids), deviate)

    def compute_null_z(self, texts: Sequence[Sequence[int]]) -> list[float]:
        """Return the z of each text that is long enough to calibrate a threshold."""
        return [result.statistic or 0.0 for result in self.detect_sequences(texts) if not result.too_short]

    def classify_tokens(self, ids: Sequence[int]) -> list[bool | None]:
        """Return whether each token scores above the null mean, or None for a token that has no score."""
        (evidence,) = self.compute_evidence([ids])
        return np.where(evidence.weights > 0, evidence.centered_scores > 0, np.array(None)).tolist()
