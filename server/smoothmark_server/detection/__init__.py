"""Watermark detection in documents: parsing, hypothesis tests and verdicts."""

from typing import TYPE_CHECKING

from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_server.detection.document_detector import DetectorTarget, DocumentDetector
    from smoothmark_server.detection.parsing.documents import Document
    from smoothmark_server.detection.text_detector import TextDetector, detect
    from smoothmark_server.detection.verdict import Finding, Span, Verdict
else:
    __getattr__ = create_lazy_getattr(
        {
            f"{__name__}.document_detector": ["DocumentDetector", "DetectorTarget"],
            f"{__name__}.parsing.documents": ["Document"],
            f"{__name__}.text_detector": ["TextDetector", "detect"],
            f"{__name__}.verdict": ["Finding", "Span", "Verdict"],
        }
    )

__all__ = ["DetectorTarget", "Document", "DocumentDetector", "Finding", "Span", "TextDetector", "Verdict", "detect"]
