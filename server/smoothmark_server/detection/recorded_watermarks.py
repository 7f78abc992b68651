"""Building the watermarks that the key file records, and reporting those that cannot be tested."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from smoothmark_server.detection.document_detector import DetectorTarget, DocumentDetector
from smoothmark_server.detection.threshold import Threshold
from smoothmark_server.detection.verdict import Finding, Verdict
from smoothmark_server.keys.records import LOAD_ERRORS, StoredWatermark, resolve_model_name
from smoothmark_server.keys.selection import Candidate, get_detection_identity, load_recorded_candidates
from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class DetectorTargets:
    targets: list[DetectorTarget]
    untested: tuple[str, ...]  # the label of each unavailable watermark, and the cause

    def annotate_verdict(self, verdict: Verdict) -> Verdict:
        """A negative result does not apply to an untested watermark, so it becomes an error."""
        if not self.untested or verdict.finding is Finding.NOT_READ:
            return verdict
        verdict = replace(verdict, untested_marks=self.untested)
        if verdict.finding not in (Finding.NO_EVIDENCE, Finding.WEAK_EVIDENCE, Finding.PARTLY_READ):
            return verdict
        finding = Finding.INCONCLUSIVE if verdict.finding is Finding.NO_EVIDENCE else verdict.finding
        error = f"cannot test {'; '.join(self.untested)}. `smoothmark keys retire ID` excludes a watermark"
        return replace(verdict, finding=finding, watermarked=None, error=error)


def build_targets(
    candidates: Sequence[Candidate], load_vocabulary: Callable[[str], Vocabulary] | None = None
) -> DetectorTargets:
    """An unavailable candidate does not prevent the others from being built."""
    load_vocabulary, targets, untested = load_vocabulary or cache(Vocabulary), [], []
    for candidate in candidates:
        if (settings := candidate.settings) is None:
            untested.append(candidate.format_error())
            continue
        try:
            targets += build_variant_targets(settings, load_vocabulary(settings.model), candidate.other_variant_scale)
        except LOAD_ERRORS as error:
            if not candidate.label and not targets:  # The settings that the user provided are invalid.
                raise
            untested.append(candidate.format_error(error))
    return DetectorTargets(targets, tuple(untested))


def build_variant_targets(
    settings: WatermarkSettings, vocabulary: Vocabulary, other_variant_scale: float = 1.0
) -> list[DetectorTarget]:
    """Return a target for each variant that `settings` leave open. Their weights sum to 1."""
    watermark, description = settings.build_watermark(vocabulary), settings.format_description()
    variants = watermark.key_watermarks[0].list_variants()
    if len(variants) < 2 or not other_variant_scale:
        return [DetectorTarget(watermark, vocabulary, description)]
    watermarks = [watermark, *(settings.with_variant(variant).build_watermark(vocabulary) for variant in variants[1:])]
    weights = [variants[0].weight, *(other_variant_scale * variant.weight for variant in variants[1:])]
    return [
        DetectorTarget(variant_watermark, vocabulary, description, variant, weight / sum(weights))
        for variant_watermark, variant, weight in zip(watermarks, variants, weights, strict=True)
    ]


class ServerDetector:
    """Tests a text for a running server's watermark, and for every other watermark in the key file."""

    def __init__(self, watermark: Watermark, vocabulary: Vocabulary, settings: WatermarkSettings) -> None:
        self._watermark, self._vocabulary, self._settings = watermark, vocabulary, settings
        self._lock = threading.Lock()
        self._candidates: list[Candidate] | None = None
        self._recorded = DetectorTargets([], ())

    def detect_text(self, text: str, threshold: Threshold) -> Verdict:
        recorded = self._load_recorded_targets()
        current = DetectorTarget(self._watermark, self._vocabulary, self._settings.format_description())
        is_disabled = self._settings.watermark == "none"
        targets = recorded.targets if is_disabled and recorded.targets else [current, *recorded.targets]
        (verdict,) = DocumentDetector(targets, threshold).detect_documents([text])
        return recorded.annotate_verdict(verdict)

    def _load_recorded_targets(self) -> DetectorTargets:
        """The file is read for each request, and the watermarks are rebuilt only if its records have changed."""
        values = {name: getattr(self._settings, name) for name in WatermarkSettings.model_fields}
        values["key"] = self._watermark.params.key
        current = StoredWatermark.model_construct(**values, model=self._vocabulary.checkpoint_name)
        with self._lock:
            candidates = [
                candidate
                for candidate in load_recorded_candidates()
                if not candidate.settings
                or get_detection_identity(candidate.settings) != get_detection_identity(current)
            ]
            if candidates != self._candidates:
                self._recorded = build_targets(candidates, cache(self._load_vocabulary))
                self._candidates = candidates
            return self._recorded

    def _load_vocabulary(self, model: str) -> Vocabulary:
        return self._vocabulary if model == resolve_model_name(self._vocabulary.checkpoint_name) else Vocabulary(model)
