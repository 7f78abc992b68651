"""Detection on whole documents.

Each document gets one hypothesis test per text variant and candidate watermark. The false-positive rate is divided
among the tests (a weighted Bonferroni correction), so it holds for the document as a whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from scipy import special

from smoothmark_server.detection.detector import Detection, TokenDetector
from smoothmark_server.detection.hypothesis_tests import DetectionTest
from smoothmark_server.detection.low_entropy import EntropyModel, find_low_entropy_causes
from smoothmark_server.detection.p_value_test import get_min_rate, round_up_rate
from smoothmark_server.detection.parsing.documents import Document
from smoothmark_server.detection.parsing.formats.base import MAX_CHARACTERS
from smoothmark_server.detection.parsing.tokens import tokenize_texts
from smoothmark_server.detection.sections import count_bytes, extract_section, merge_verdicts, plan_sections
from smoothmark_server.detection.threshold import DEFAULT_RATE, Threshold
from smoothmark_server.detection.variant_plan import plan_variants
from smoothmark_server.detection.verdict import Finding, Verdict
from smoothmark_server.watermarks import ExternalWatermark, GreenListWatermark, Watermark
from smoothmark_server.watermarks.external.messages import Message, read_message
from smoothmark_server.watermarks.variants import Variant
from smoothmark_server.watermarks.z_test import TokenEvidence
from smoothmark_shared.models.vocabulary import Vocabulary

WEAK_EVIDENCE_P_VALUE = 0.01  # A smaller p-value is reported as weak evidence, although the text is not flagged.
MIN_VARIANT_Z_GAIN = 1.0  # Variants for two GPUs share most green tokens, so a smaller difference in z is noise.
NEGLIGIBLE_ALPHA_FRACTION = 1e-12
BATCH_BYTES = 4_000_000  # A batch of this size shares its green lists, and needs a few hundred MB.
TEXTS_PER_SCORING_CALL = 128
UNSCORED = Detection(None, None, None, False, 0)


@dataclass(frozen=True)
class DetectorTarget:
    watermark: Watermark
    vocabulary: Vocabulary
    description: str = ""  # It appears in verdicts, so it must contain no secret.
    variant: Variant | None = None  # set if the watermark has several variants, each of which is a target
    weight: float = 1.0  # this variant's fraction of the watermark's false-positive rate


class DocumentDetector:
    def __init__(
        self,
        targets: Sequence[DetectorTarget],
        threshold: Threshold | None = None,
        count_repeats: bool = False,
        entropy_model: EntropyModel | None = None,
    ) -> None:
        """A plain z threshold applies to the first of `targets`, which a negative verdict also names."""
        self.targets, self.threshold, self._entropy_model = targets, threshold or Threshold(), entropy_model
        self._detectors = [
            TokenDetector(target.watermark, self.threshold, count_repeats, entropy_model) for target in targets
        ]
        self._watermark_count = round(sum(target.weight for target in targets))
        self._controls_rate = self.threshold.adjusted and not count_repeats
        rate = float(special.ndtr(-self.threshold.upper)) * (2 if self.threshold.two_sided else 1)
        # A plain z threshold applies to the full original text. The other tests then add almost no false positives.
        self._alpha = rate if self._controls_rate else min(rate, DEFAULT_RATE)

    def detect_documents(self, documents: Iterable[Document | str]) -> Iterator[Verdict]:
        batch, batch_size = list[Document](), 0
        for item in documents:
            document = self._check_limits(Document(item) if isinstance(item, str) else item)
            if len(sections := plan_sections(document)) == 1:
                batch.append(document)
                batch_size += count_bytes(document.token_ids or document.text)
            if len(sections) > 1 or batch_size >= BATCH_BYTES:
                yield from self._detect_batch(batch)
                batch, batch_size = [], 0
            if len(sections) > 1:
                yield self._detect_sections(document, sections)
        yield from self._detect_batch(batch)

    def classify_text(self, text: str, target_index: int = 0) -> list[tuple[str, bool | None]]:
        """Return the decoded pieces of `text`, each green (True), red (False) or unscored (None)."""
        vocabulary = self.targets[target_index].vocabulary
        ids = tokenize_texts(vocabulary, [text])[0].ids.tolist()
        return list(zip(vocabulary.decode_pieces(ids), self._detectors[target_index].classify_tokens(ids), strict=True))

    def _check_limits(self, document: Document) -> Document:
        """Return `document`, or one with an error if it is too long or its token ids fit no target."""
        if max(len(document.text), len(document.token_ids or ())) > MAX_CHARACTERS:
            problem = f"is longer than the limit of {MAX_CHARACTERS:,} characters"
        elif not any(_fits_vocabulary(document, target) for target in self.targets):
            problem = "has token ids beyond the vocabulary: check --model, or give vocab_size in --watermark-config"
        else:
            return document
        return Document(source=document.source, id=document.id, error=f"{document.source or 'the text'} {problem}")

    def _detect_sections(self, document: Document, sections: list[slice]) -> Verdict:
        verdicts = [
            replace(verdict, text="")
            for section in sections
            for verdict in self._detect_batch([extract_section(document, section)], len(sections))
        ]
        return merge_verdicts(document, sections, verdicts).with_unread_parts(document.unread_parts)

    def _detect_batch(self, documents: list[Document], section_count: int = 1) -> Iterator[Verdict]:
        """Each of `documents` is tested at 1 / `section_count` of the false-positive rate."""
        divisor = self._watermark_count * section_count
        normalized = [plan_variants(document.text) for document in documents]
        plans = [
            (index, variant, alpha_fraction / divisor)
            for index, (variants, alpha_fractions, _) in enumerate(normalized)
            for variant, alpha_fraction in zip(variants, alpha_fractions, strict=True)
            if documents[index].error is None
        ]
        tokenize_variants = cache(
            lambda vocabulary: tokenize_texts(vocabulary, [variant.text for _, variant, _ in plans])
        )
        tests: list[list[DetectionTest]] = [[] for _ in documents]
        for target_index, (target, detector) in enumerate(zip(self.targets, self._detectors, strict=True)):
            min_rate = get_min_rate(target.watermark)
            tokenized = zip(plans, tokenize_variants(target.vocabulary), strict=True)
            inputs = [(*plan, tokens) for plan, tokens in tokenized if _fits_vocabulary(documents[plan[0]], target)]
            ids: list[Any] = [documents[index].token_ids or tokens.ids for index, _, _, tokens in inputs]
            for (index, variant, alpha_fraction, tokens), evidence in zip(
                inputs, _compute_evidence(detector, ids), strict=True
            ):
                if min_rate and min_rate * divisor >= self._alpha * min(normalized[index].alpha_fractions):
                    # The detector cannot reach a part of the rate, so the original text gets all of it.
                    is_original = variant is normalized[index].variants[0]
                    alpha_fraction = (1 if is_original else NEGLIGIBLE_ALPHA_FRACTION) / divisor
                text_tokens = None if documents[index].token_ids else tokens
                tests[index].append(
                    DetectionTest(
                        target_index,
                        detector,
                        evidence,
                        alpha_fraction * target.weight,
                        variant,
                        text_tokens,
                        is_first=not tests[index],
                    )
                )
        for document, plan, document_tests in zip(documents, normalized, tests, strict=True):
            yield self._build_verdict(document, document_tests, plan.change_counts, divisor).with_unread_parts(
                document.unread_parts
            )

    def _build_verdict(
        self, document: Document, tests: list[DetectionTest], change_counts: dict[str, int], alpha_divisor: int
    ) -> Verdict:
        common_fields: dict[str, Any] = {
            "id": (document.source or None) if document.id is None else document.id,
            "source": document.source,
            "threshold": self.threshold.upper,
            "false_positive_rate": float(f"{self._alpha:.6g}") if self._controls_rate else None,
        }
        if document.error is not None:
            return Verdict(**vars(UNSCORED), **common_fields, finding=Finding.NOT_READ, error=document.error)
        is_first_valid = not tests[0].full_text_detection.too_short
        candidates = (test for test in tests if test.is_first or not is_first_valid or test.may_be_significant)
        valid_tests = [test for test in candidates if not test.full_text_detection.too_short]
        best_test = min(valid_tests, key=lambda test: (test.p_value, -(test.best_detection.z or 0)), default=tests[0])
        best_test = self._select_variant_test(best_test, valid_tests)
        finding = self._decide_finding(best_test, tests[0])
        is_flagged = finding in (Finding.WATERMARKED, Finding.TOO_LOW)
        # Unless another test is significant, the reported statistics are those of the first test with enough tokens.
        is_significant = best_test.p_value < self._alpha or (self._controls_rate and finding is not Finding.NO_EVIDENCE)
        reported_test = best_test if is_significant else next(iter(valid_tests), best_test)
        target = self.targets[reported_test.target_index]
        original_test = next(test for test in tests if test.target_index == reported_test.target_index)
        original_detection = original_test.compute_reference_detection()
        detection = replace(
            reported_test.full_text_detection,
            p_value=None if best_test.full_text_detection.p_value is None else min(best_test.p_value, 1.0),
            watermarked=None if finding is Finding.TOO_SHORT else is_flagged,
            original_score=original_detection.original_score,
            original=original_detection.original,
            keys_matched=self._count_keys(reported_test),
        )
        # A detector that cannot reach the rate has not shown the watermark to be absent.
        saturated_tests = [test for test in valid_tests if test.reaches_min_p_value]
        min_rate = None
        if saturated_tests and finding in (Finding.NO_EVIDENCE, Finding.WEAK_EVIDENCE):
            finding, reported_test = Finding.INCONCLUSIVE, saturated_tests[0]
            target = self.targets[reported_test.target_index]
            min_rate = round_up_rate(get_min_rate(target.watermark) * alpha_divisor)
            detection = replace(reported_test.full_text_detection, watermarked=None)
        elif reported_test.is_external:  # The p-value is reported uncorrected, and the original text's if it suffices.
            tests_of_target = (test for test in tests if test.target_index == reported_test.target_index)
            reported_test = next((test for test in tests_of_target if test.p_value < self._alpha), reported_test)
            own_detection = reported_test.full_text_detection
            detection = replace(detection, p_value=own_detection.p_value, adjusted_z=own_detection.adjusted_z)
        return Verdict(
            **vars(detection),
            **common_fields,
            finding=finding,
            spans=reported_test.find_spans(document.text, self._alpha) if finding is Finding.WATERMARKED else (),
            cleaned=change_counts,
            little_to_go_on=()
            if is_flagged
            else find_low_entropy_causes(
                document.text, reported_test.evidence.ids, detection.tokens_scored, self._entropy_model
            ),
            unread_pages=document.unread_pages,
            watermark=target.description,
            variant=target.variant.format_description() if target.variant and is_significant else None,
            tokenizer=target.vocabulary.name,
            caveat=target.watermark.caveat,
            mark=reported_test.target_index,
            marks_tried=self._watermark_count,
            min_false_positive_rate=min_rate,
            message=_decode_message(reported_test) if is_flagged or min_rate else None,
            text=document.text,
        )

    def _select_variant_test(self, best_test: DetectionTest, tests: list[DetectionTest]) -> DetectionTest:
        """Return the test of the likeliest variant that is significant and scores about as high as `best_test`."""
        best_target, min_z = (
            self.targets[best_test.target_index],
            (best_test.best_detection.z or 0) - MIN_VARIANT_Z_GAIN,
        )
        if best_target.variant is None:
            return best_test
        alternatives = (
            test
            for test in tests
            if test.variant is best_test.variant
            and self.targets[test.target_index].variant
            and self.targets[test.target_index].weight > best_target.weight
            and test.p_value < self._alpha
            and (test.best_detection.z or 0) > min_z
        )
        return next(alternatives, best_test)

    def _count_keys(self, test: DetectionTest) -> int | None:
        if test.keys_matched is None:
            return None
        return max(
            test.keys_matched, len({passage.key_index for passage in test.find_single_key_passages(self._alpha)})
        )

    def _decide_finding(self, best_test: DetectionTest, first_test: DetectionTest) -> Finding:
        if best_test.full_text_detection.too_short:
            return Finding.TOO_SHORT
        if (best_test.keys_matched or 0) > 1 and not best_test.find_single_key_passages(self._alpha):
            return Finding.SEVERAL_KEYS
        if best_test.p_value < self._alpha:
            z = best_test.best_detection.statistic
        elif not self._controls_rate and first_test.full_text_detection.watermarked:
            z = first_test.full_text_detection.statistic
        else:
            is_weak = best_test.p_value < WEAK_EVIDENCE_P_VALUE and (best_test.best_detection.statistic or 0) > 0
            return Finding.WEAK_EVIDENCE if is_weak else Finding.NO_EVIDENCE
        return Finding.TOO_LOW if self.threshold.two_sided and (z or 0) < self.threshold.lower else Finding.WATERMARKED


def _compute_evidence(detector: TokenDetector, texts: list[Any]) -> Iterator[TokenEvidence]:
    """Texts that are scored together share green lists. Without those, smaller arrays are faster."""
    shares_lists = isinstance(detector.watermark.key_watermarks[0], GreenListWatermark)
    step = max(len(texts), 1) if shares_lists else TEXTS_PER_SCORING_CALL
    for start in range(0, len(texts), step):
        yield from detector.compute_evidence(texts[start : start + step])


def _decode_message(test: DetectionTest) -> Message:
    evidence = min(
        (test.evidence, *test.evidence.other_keys) if test.is_external else (),
        key=lambda keyed: test.detector.evaluate_single_key(keyed).p_value or 0,
        default=None,
    )
    if evidence is None or not isinstance(evidence.watermark, ExternalWatermark):
        return None
    return read_message(evidence.watermark, evidence.ids.tolist())


def _fits_vocabulary(document: Document, target: DetectorTarget) -> bool:
    return max(document.token_ids or [0]) < target.watermark.params.vocab_size
