"""The result type and the size limits that all formats share."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

MAX_CHARACTERS = 20_000_000  # about three million words
MAX_FILE_BYTES = 100 << 20
MAX_UNPACKED_BYTES = 200 << 20  # for a .docx or .odt, which is a zip archive
MAX_PAGES = 10_000
# These bound the content whose size no header declares, such as a PDF's compressed streams.
MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 1 << 30, 30
OCR_ADVICE = "run text recognition (OCR) on it first"


class ExtractedText(NamedTuple):
    text: str
    unread_parts: tuple[str, ...] = ()  # each part that may hold text but was not read, with the cause
    unread_pages: int = 0  # the number of PDF pages among those parts


# Takes the name and content of an attachment or embedded file. It reports a failure in `unread_parts`.
EmbeddedExtractor = Callable[[str, bytes], ExtractedText]


def join_parts(parts: Iterable[ExtractedText]) -> ExtractedText:
    parts = list(parts)
    return ExtractedText(
        join_paragraphs(part.text for part in parts),
        tuple(description for part in parts for description in part.unread_parts),
        sum(part.unread_pages for part in parts),
    )


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())
