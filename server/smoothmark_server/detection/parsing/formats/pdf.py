"""The body text of a PDF, and the pages whose text cannot be extracted."""

import re
import unicodedata
from collections import Counter
from typing import Any

from smoothmark_server.detection.parsing.formats.base import MAX_PAGES, OCR_ADVICE, ExtractedText
from smoothmark_server.detection.parsing.line_numbers import remove_line_numbers
from smoothmark_shared.errors import InputError

LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # pdfium's markers for a word that is hyphenated at a line break
MIN_SCAN_FRACTION = 0.25  # of a page's area, covered by images without a text layer
MAX_STAMP_CHARACTERS = 200  # A page number, header or stamp on a scan is shorter, and a text layer is longer.
MIN_OUTLINE_PATHS = 200  # A page with this many paths and almost no text may have its letters drawn as outlines.
MARGIN_LINES, MAX_HEADER_LENGTH = 2, 120  # A header or footer is among the first or last lines of a page.
MIN_HEADER_FRACTION = 1 / 3  # of pages. Odd and even pages can have different headers.
PAGE_NUMBER = re.compile(r"(?i)\W*(?:page )?\d{1,4}(?: ?(?:of|/) ?\d{1,4})?\W*")
# A wrong font map substitutes characters. Languages in Latin script have over 33% vowels, and even camel-case code
# has an upper-case letter after fewer than 10% of its letters.
MIN_VOWEL_FRACTION, MAX_CASE_CHANGE_FRACTION, MAX_UNMAPPED_FRACTION, MIN_SAMPLE_LETTERS = 0.28, 0.13, 0.2, 200
UNMAPPED_CHARACTER = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
MAX_LISTED_PAGES = 10


def extract_pdf(raw_bytes: bytes) -> ExtractedText:
    import pypdfium2 as pdfium

    try:
        document = pdfium.PdfDocument(raw_bytes)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError("it is encrypted; save a copy without a password") from error
        raise
    pages, scanned_pages, garbled_pages = [], [], []
    with document:
        if len(document) > MAX_PAGES:
            raise InputError(f"it has more than the limit of {MAX_PAGES:,} pages")
        for page_number, page in enumerate(document, 1):
            text_page = page.get_textpage()
            text = LINE_END_HYPHEN.sub("", text_page.get_text_range()).replace("\r\n", "\n")
            if is_garbled(text):
                garbled_pages.append(page_number)
            else:
                pages.append([line for line in remove_line_numbers(text).split("\n") if line.strip()])
                if _has_scan(page, text_page, text):
                    scanned_pages.append(page_number)
            page.close()
    causes = {"an image without text": scanned_pages, "garbled text, as from a wrong font map": garbled_pages}
    return ExtractedText(
        "\n".join(line for lines in _remove_headers(pages) for line in lines),
        tuple(f"{_format_pages(numbers)} ({cause}; {OCR_ADVICE})" for cause, numbers in causes.items() if numbers),
        len(scanned_pages) + len(garbled_pages),
    )


def is_garbled(text: str) -> bool:
    visible_count = len("".join(text.split()))
    if len(UNMAPPED_CHARACTER.findall(text)) > max(MAX_UNMAPPED_FRACTION * visible_count, 20):
        return True
    letters = " ".join(re.findall("[A-Za-z]{3,}", unicodedata.normalize("NFD", text)))
    if (letter_count := len(letters) - letters.count(" ")) < max(MIN_SAMPLE_LETTERS, visible_count / 3):
        return False
    return (
        len(re.findall("(?i)[aeiouy]", letters)) < MIN_VOWEL_FRACTION * letter_count
        or len(re.findall("[a-z][A-Z]", letters)) > MAX_CASE_CHANGE_FRACTION * letter_count
    )


def _has_scan(page: Any, text_page: Any, text: str) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH

    image_area = 0.0
    for image in page.get_objects([FPDF_PAGEOBJ_IMAGE]):
        bounds, container = image.get_bounds(), image.container
        while container is not None:  # The bounds of a nested object are in the coordinates of its form.
            bounds, container = container.get_matrix().on_rect(*bounds), container.container
        left, bottom, right, top = bounds
        if len(text_page.get_text_bounded(*bounds)) <= MAX_STAMP_CHARACTERS:
            image_area += (right - left) * (top - bottom)
    if image_area >= MIN_SCAN_FRACTION * page.get_width() * page.get_height() or (image_area and not text.strip()):
        return True
    return len(text) <= MAX_STAMP_CHARACTERS and len(list(page.get_objects([FPDF_PAGEOBJ_PATH]))) >= MIN_OUTLINE_PATHS


def _remove_headers(pages: list[list[str]]) -> list[list[str]]:
    """Remove page numbers, and the lines that recur at the top or bottom of pages with at most other digits."""

    def get_margin_keys(lines: list[str]) -> dict[int, str]:
        indices = range(len(lines))
        return {
            index: re.sub(r"\d+", "0", lines[index].strip())
            for index in (*indices[:MARGIN_LINES], *indices[-MARGIN_LINES:])
            if len(lines[index]) <= MAX_HEADER_LENGTH
        }

    margins = list(map(get_margin_keys, pages))
    counts = Counter(key for keys in margins for key in set(keys.values()))
    min_count = max(2, MIN_HEADER_FRACTION * len(pages))
    # If no page has lines between its margins, the recurring lines are the body.
    has_body = any(len(lines) > 2 * MARGIN_LINES for lines in pages)
    headers = {key for key, count in counts.items() if (has_body and count >= min_count) or PAGE_NUMBER.fullmatch(key)}
    return [
        [line for index, line in enumerate(lines) if keys.get(index) not in headers]
        for lines, keys in zip(pages, margins, strict=True)
    ]


def _format_pages(numbers: list[int]) -> str:
    remainder = f" and {len(numbers) - MAX_LISTED_PAGES:,} more" if len(numbers) > MAX_LISTED_PAGES else ""
    return f"page{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:MAX_LISTED_PAGES]))}{remainder}"
