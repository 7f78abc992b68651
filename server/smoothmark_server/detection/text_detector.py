"""The public detection API, which builds a detector from the provided settings and the key file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, overload

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.document_detector import DocumentDetector
from smoothmark_server.detection.low_entropy import EntropyModel
from smoothmark_server.detection.p_value_test import get_external_scheme
from smoothmark_server.detection.parsing.documents import Document, read_documents
from smoothmark_server.detection.recorded_watermarks import build_targets
from smoothmark_server.detection.threshold import DEFAULT_RATE, Threshold
from smoothmark_server.detection.verdict import Verdict
from smoothmark_server.keys.selection import select_candidates
from smoothmark_server.watermarks.external.loading import resolve_watermark
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import TEXT_FIELDS, read_rows, select_fields

DocumentSource = str | Path | Document  # A string is always a text, never a file name.


class TextDetector:
    def __init__(
        self,
        model: str | None = None,
        watermark: str | type | None = None,
        key: int | None = None,
        gamma: float | None = None,
        *,
        threshold: float | None = None,
        false_positive_rate: float | None = None,
        unwatermarked: Sequence[str] | None = None,
        two_sided: bool = False,
        count_repeats: bool = False,
        entropy_model: str | None = None,
        **settings: Any,
    ) -> None:
        """Settings that are None come from the key file.

        Args:
            model: The model whose tokenizer was used.
            watermark: The name of the scheme, FILE.py:CLASS, MODULE:CLASS or a class.
            key: The watermark key.
            gamma: The green fraction of the vocabulary.
            threshold: Flag a plain z above this value.
            false_positive_rate: Flag a p-value below this value. The default corresponds to z = 4.
            unwatermarked: Texts from which to calibrate a threshold with 1% false positives.
            two_sided: Also flag a z that is too low.
            count_repeats: Count every occurrence of an n-gram, which gives up the false-positive bound.
            entropy_model: A language model that gives predictable tokens less weight, and identifies predictable text.
            settings: The other fields of `WatermarkSettings`, such as `watermark_config`.
        """
        if sum(option is not None for option in (threshold, false_positive_rate, unwatermarked)) > 1:
            raise InputError("give one of threshold, false_positive_rate and unwatermarked (--calibrate), not several")
        self.threshold = select_threshold(threshold, false_positive_rate, two_sided=two_sided)
        candidates = select_candidates(
            model=model, key=key, gamma=gamma, **resolve_watermark({"watermark": watermark}), **settings
        )
        self._target_set = build_targets(candidates)
        if not (targets := self._target_set.targets):
            raise InputError(f"cannot test {'; '.join(self._target_set.untested)}")
        if (two_sided or count_repeats) and get_external_scheme(targets[0].watermark):
            raise InputError("two_sided and count_repeats need per-token scores, which an ExternalWatermark lacks")
        self.vocabulary = targets[0].vocabulary
        if unwatermarked is not None:
            ids = self.vocabulary.encode_all(unwatermarked, as_prompt=False)
            null_z = TokenDetector(targets[0].watermark, count_repeats=count_repeats).compute_null_z(ids)
            self.threshold = Threshold.from_null_scores(null_z, two_sided=two_sided)
        self._document_detector = DocumentDetector(
            targets, self.threshold, count_repeats, EntropyModel(entropy_model) if entropy_model else None
        )

    def detect(
        self, texts: DocumentSource | Iterable[DocumentSource], *, lines: bool = False, text_field: str | None = None
    ) -> list[Verdict]:
        """Return a verdict for each text, and for each document in a file or directory."""
        return list(
            self.stream([texts] if isinstance(texts, DocumentSource) else texts, lines=lines, text_field=text_field)
        )

    def stream(
        self, sources: Iterable[DocumentSource], *, lines: bool = False, text_field: str | None = None
    ) -> Iterator[Verdict]:
        """Like `detect`, but lazily, with only one batch of documents in memory."""
        return map(
            self._target_set.annotate_verdict,
            self._document_detector.detect_documents(_load_documents(sources, lines, text_field)),
        )

    def classify_text(self, text: str, target_index: int = 0) -> list[tuple[str, bool | None]]:
        """Return the pieces of `text`, each green (True), red (False) or unscored (None). Pass `Verdict.mark`."""
        return self._document_detector.classify_text(text, target_index)


@overload
def detect(texts: str, *, lines: bool = ..., calibrate: Path | None = ..., **options: Any) -> Verdict: ...
@overload
def detect(
    texts: Path | Iterable[DocumentSource], *, lines: bool = ..., calibrate: Path | None = ..., **options: Any
) -> list[Verdict]: ...
def detect(
    texts: Path | Iterable[DocumentSource],
    *,
    lines: bool = False,
    text_field: str | None = None,
    calibrate: Path | None = None,
    **options: Any,
) -> Verdict | list[Verdict]:
    """Test texts, or the files and directories that `Path`s name. A single string gives one verdict, not a list."""
    verdicts = create_detector(calibrate, text_field, **options).detect(texts, lines=lines, text_field=text_field)
    return verdicts[0] if isinstance(texts, str) else verdicts


def create_detector(calibrate: Path | None, text_field: str | None = None, **options: Any) -> TextDetector:
    """Create a detector from the command's options. `calibrate` is a file of unwatermarked texts."""
    if calibrate is not None:
        rows = read_rows(Path(calibrate), select_fields(text_field, TEXT_FIELDS), allow_empty=True)
        options["unwatermarked"] = [row.text for row in rows]
    return TextDetector(**options)


def select_threshold(z: float | None, false_positive_rate: float | None, *, two_sided: bool = False) -> Threshold:
    if z is not None and false_positive_rate is not None:
        raise InputError("give a threshold or a false-positive rate, not both")
    if z is not None:
        return Threshold.from_z(z, two_sided=two_sided)
    if false_positive_rate is None:  # The default is z = 4 on each tested side.
        false_positive_rate = DEFAULT_RATE * (2 if two_sided else 1)
    return Threshold.from_rate(false_positive_rate, two_sided=two_sided)


def _load_documents(sources: Iterable[DocumentSource], lines: bool, text_field: str | None) -> Iterator[Document | str]:
    for source_type, consecutive_sources in groupby(
        sources, lambda source: Path if isinstance(source, Path) else type(source)
    ):
        if not issubclass(source_type, DocumentSource):
            raise InputError(f"expected a text or a Path, not {source_type.__name__}")
        group: Iterator[Any] = consecutive_sources
        yield from read_documents(group, lines=lines, text_field=text_field) if source_type is Path else group
