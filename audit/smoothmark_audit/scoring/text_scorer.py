"""The operator's detector. A text is flagged if `smoothmark detect` flags it at the scenario's false-positive rate."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, Literal

from scipy.optimize import brentq

from smoothmark_audit import models
from smoothmark_audit.results.metrics import TextScore, ThresholdResult
from smoothmark_audit.scenario import CALIBRATED_RATE, Scenario
from smoothmark_audit.scoring.measures import apply_sidak_correction
from smoothmark_audit.scoring.messages import MessageScorer
from smoothmark_server.detection import DetectorTarget, DocumentDetector
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.p_value_test import get_external_scheme, get_min_rate, round_up_rate
from smoothmark_server.detection.text_detector import select_threshold
from smoothmark_server.detection.threshold import DEFAULT_RATE, Threshold
from smoothmark_server.detection.verdict import Verdict
from smoothmark_server.watermarks.key_bias import adjust_z, get_max_shared_fraction
from smoothmark_server.watermarks.z_test import MAX_Z
from smoothmark_shared.errors import InputError

MAX_REACHABLE_RATE = 0.1  # At a higher rate, false positives alone approach the bound for a removed watermark.
UNTESTABLE_Z = -2 * MAX_Z  # The score of a text that is too short to test.
ThresholdBasis = Literal["nominal", "unwatermarked", "human"]
# Whether a text is flagged at the scenario's false-positive rate, and at the default of `detect`.
RateFlags = tuple[bool, bool]


class TextScorer:
    def __init__(
        self, scenario: Scenario, null_sequences: Sequence[Sequence[int]] = (), basis: ThresholdBasis = "nominal"
    ) -> None:
        """At `CALIBRATED_RATE`, enough `null_sequences` calibrate the threshold. Otherwise the p-value sets it."""
        self.vocabulary, self._watermark = models.load_target_vocabulary(scenario), models.load_watermark(scenario)
        self.is_external = get_external_scheme(self._watermark) is not None
        self.message_scorer = MessageScorer(self._watermark, self.vocabulary)
        rate, min_rate = scenario.requested_rate, get_min_rate(self._watermark)
        unreachable_rate = (rate or DEFAULT_RATE) if min_rate >= (rate or DEFAULT_RATE) else None
        if unreachable_rate and (rate := round_up_rate(min_rate)) > MAX_REACHABLE_RATE:
            raise InputError(
                f"the smallest p-value of {scenario.watermark} is {min_rate:.2g}, and an audit needs one of at most "
                f"{MAX_REACHABLE_RATE}: use more permutations"
            )
        one_sided, two_sided = select_threshold(None, rate), select_threshold(None, rate, two_sided=True)
        self._detector = TokenDetector(self._watermark, one_sided)
        self._repeat_detector = TokenDetector(self._watermark, count_repeats=True)
        null_z = self._detector.compute_null_z(null_sequences) if rate == CALIBRATED_RATE and not min_rate else []
        if len(null_z) + 1 >= 1 / CALIBRATED_RATE:
            center, half_width = fmean(null_z), two_sided.upper * stdev(null_z)
            one_sided = Threshold.from_null_scores(null_z)
            two_sided = Threshold(center + half_width, center - half_width, False)
        else:
            basis = "nominal"
        self._one_sided, self._two_sided = one_sided, two_sided
        upper = self._to_unadjusted_z(two_sided)
        self.threshold = ThresholdResult(
            z=self._to_unadjusted_z(one_sided),
            two_sided=(-upper if two_sided.adjusted else two_sided.lower, upper),
            basis=basis,
            texts=len(null_z),
            tokens_each=scenario.max_tokens,
            false_positive_rate=rate or DEFAULT_RATE,
            unreachable_rate=unreachable_rate,
        )

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return self.vocabulary.encode_all(texts, as_prompt=False)

    def score_texts(self, texts: Sequence[str]) -> list[TextScore]:
        """Return the z of each unmodified text, with the verdict of `detect`."""
        one_sided = self._detect_texts(texts, self._one_sided)
        two_sided = [None] * len(texts) if self.is_external else self._detect_texts(texts, self._two_sided)
        return [
            score.model_copy(
                update=_get_verdict_fields(verdict)
                | {"flagged_two_sided": two_sided_verdict and bool(two_sided_verdict.watermarked)}
            )
            for score, verdict, two_sided_verdict in zip(
                self.score_without_cleaning(texts), one_sided, two_sided, strict=True
            )
        ]

    def score_without_cleaning(self, texts: Sequence[str]) -> list[TextScore]:
        """Score `texts` as the scheme's own detector would, with no text normalization and no passage search."""
        detector, scores = TokenDetector(self._watermark, self._one_sided), []
        for index, evidence in enumerate(detector.compute_evidence(self.encode_texts(texts))):
            detection = detector.evaluate_evidence(evidence)
            z = {
                "z": self._repeat_detector.evaluate_evidence(evidence).z,
                "z_unique": detection.z,
                "detector_z": self._correct_z(detection.statistic),
            }
            scores.append(TextScore(index=index, flagged=bool(detection.watermarked), **z))
        return scores

    def score_documents(self, texts: Sequence[str]) -> list[TextScore]:
        """Score `texts` with the highest z that `detect` finds, in the normalized text or in one of its passages."""
        return [
            TextScore(
                index=index,
                z_unique=verdict.z,
                detector_z=self._correct_z(
                    max(
                        filter(None, [verdict.statistic, *(span.z for span in verdict.spans)]),
                        default=verdict.statistic,
                    )
                ),
                **_get_verdict_fields(verdict),
            )
            for index, verdict in enumerate(self._detect_texts(texts, self._one_sided))
        ]

    def flag_by_length(self, texts: Sequence[str], lengths: Sequence[int]) -> dict[int, list[RateFlags]]:
        """Flag each text truncated to each of `lengths`. The last length uses the full text, as `score_texts` does."""
        encoded = self.encode_texts(texts)
        prefixes = [self.vocabulary.decode(ids[:length]) for length in lengths[:-1] for ids in encoded]
        flags = [pair for _, pair in self._flag_at_both_rates([*prefixes, *texts], self._one_sided)]
        return {length: flags[index * len(texts) : (index + 1) * len(texts)] for index, length in enumerate(lengths)}

    def score_prefixes(
        self, texts: Sequence[str], length: int | None, rates: Sequence[float]
    ) -> tuple[list[float], dict[float, list[bool]]]:
        """Return the z of each text's first `length` tokens, and whether `detect` flags them at each of `rates`.

        A text that is too short to test gets `UNTESTABLE_Z`. A rate that the detector cannot reach gets no flags.
        """
        if length is not None:
            texts = [self.vocabulary.decode(ids[:length]) for ids in self.encode_texts(texts)]
        detections = self._detector.detect_sequences(self.encode_texts(texts))
        scores = [UNTESTABLE_Z if item.too_short or item.statistic is None else item.statistic for item in detections]
        flags: dict[float, list[bool]] = {rate: [] for rate in rates}
        if self.is_external:  # Its reported p-value is uncorrected, so only a verdict at the rate shows the decision.
            for rate in rates:
                if rate > get_min_rate(self._watermark):
                    flags[rate] = list(map(_is_flagged, self._detect_texts(texts, Threshold.from_rate(rate))))
            return scores, flags
        verdicts = self._detect_texts(texts, Threshold.from_rate(max(rates)))
        return scores, {
            rate: [bool(verdict.watermarked) and (verdict.p_value or 0) < rate for verdict in verdicts]
            for rate in rates
        }

    def score_human_texts(self, texts: Sequence[Sequence[int]]) -> list[tuple[float, RateFlags]]:
        """Return the z and flags of each text that can be judged. Counting the others would understate the rate."""
        results = self._flag_at_both_rates(list(map(self.vocabulary.decode, texts)), self._detector.threshold)
        return [(self._correct_z(verdict.statistic) or 0, flags) for verdict, flags in results if _is_judged(verdict)]

    def classify_text(self, text: str, *, show_classes: bool) -> list[tuple[str, bool | None]]:
        (ids,) = self.encode_texts([text])
        token_classes = self._detector.classify_tokens(ids) if show_classes else [None] * len(ids)
        return list(zip(self.vocabulary.decode_pieces(ids), token_classes, strict=True))

    def _detect_texts(self, texts: Sequence[str], threshold: Threshold) -> list[Verdict]:
        return list(
            DocumentDetector([DetectorTarget(self._watermark, self.vocabulary)], threshold).detect_documents(texts)
        )

    def _flag_at_both_rates(self, texts: Sequence[str], threshold: Threshold) -> list[tuple[Verdict, RateFlags]]:
        verdicts = self._detect_texts(texts, threshold)
        by_default = verdicts if threshold == Threshold() else self._detect_texts(texts, Threshold())
        return [
            (verdict, (_is_flagged(verdict), bool(default.watermarked)))
            for verdict, default in zip(verdicts, by_default, strict=True)
        ]

    def _correct_z(self, z: float | None) -> float | None:
        if self.is_external:  # The deviate of its p-value already includes the correction.
            return z
        return None if z is None else apply_sidak_correction(z, len(self._watermark.key_watermarks))

    def _to_unadjusted_z(self, threshold: Threshold) -> float:
        """Return the raw z that `threshold` requires, which is higher where all texts share one key's bias."""
        if not threshold.adjusted or self.is_external:
            return threshold.upper
        shared_fraction = get_max_shared_fraction(self._watermark.key_watermarks[0])
        return brentq(lambda z: adjust_z(z, shared_fraction) - threshold.upper, 0, MAX_Z)


def _get_verdict_fields(verdict: Verdict) -> dict[str, Any]:
    """Convert `verdict` to `TextScore` fields. A text that cannot be judged counts as not flagged."""
    return {"p_value": verdict.p_value, "flagged": _is_flagged(verdict), "too_short": not _is_judged(verdict)}


def _is_flagged(verdict: Verdict) -> bool:
    """A cleaned text with a coarse detector's smallest p-value counts, since no text can give more evidence."""
    return bool(verdict.watermarked or verdict.min_false_positive_rate)


def _is_judged(verdict: Verdict) -> bool:
    return verdict.watermarked is not None or _is_flagged(verdict)
