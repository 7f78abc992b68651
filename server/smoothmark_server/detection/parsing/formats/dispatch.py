"""Identifies a file's format, by its content before its suffix, and calls the extractor for that format."""

import re
from functools import partial
from pathlib import Path

from smoothmark_server.detection.parsing.formats.base import ExtractedText
from smoothmark_server.detection.parsing.formats.html import extract_html
from smoothmark_server.detection.parsing.formats.mail import extract_mail, extract_mailbox
from smoothmark_server.detection.parsing.formats.office import extract_office_document, extract_rtf
from smoothmark_server.detection.parsing.formats.pdf import extract_pdf
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import JSON_SUFFIXES, decode_text, get_suffix

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # the container of an encrypted .docx, and of Word's and Outlook's own formats
SIGNATURES = {b"%PDF-": "PDF", b"PK\x03\x04": "office", b"{\\rtf": "RTF"}
FORMATS_BY_SUFFIX = {
    suffix: format_name
    for format_name, suffixes in {
        "office": ".docx .docm .dotx .dotm .odt .ott",
        "PDF": ".pdf",
        "RTF": ".rtf",
        "HTML": ".html .htm .xhtml",
        "mail": ".eml .mht .mhtml",
        "mailbox": ".mbox",
    }.items()
    for suffix in suffixes.split()
}
UNSUPPORTED_SUFFIXES = (".doc", ".fodt", ".pages", ".epub", ".xls", ".xlsx", ".pptx", ".zip", ".png", ".jpg", ".jpeg")
SIGNATURE_BYTES = 1 << 16  # A mail's header can be tens of kilobytes long.
HTML_START = re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html)")
MAIL_START = re.compile(
    rb"(?i)(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?(?:mime-version|content-transfer-encoding|content-type: *multipart/)"
)
MAX_NESTING_DEPTH = 5  # of attachments and embedded files
CONVERSION_ADVICE = "save the text as .docx, .pdf or .txt"


def identify_format(name: Path, raw_bytes: bytes) -> str | None:
    """Return the name of the format, or None for plain text. Raise `InputError` for an unsupported format."""
    suffix, head = get_suffix(name), raw_bytes[:SIGNATURE_BYTES]
    if head.startswith(OLE_SIGNATURE):
        raise InputError(f"it is encrypted, or in an old Office format; {CONVERSION_ADVICE}, without a password")
    if format_name := next((value for signature, value in SIGNATURES.items() if head.startswith(signature)), None):
        return format_name
    if suffix in FORMATS_BY_SUFFIX:
        return FORMATS_BY_SUFFIX[suffix]
    if MAIL_START.match(head):
        return "mail"
    if suffix not in (".txt", ".md") and HTML_START.match(head):
        return "HTML"
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{suffix} files are not read; {CONVERSION_ADVICE}")
    return None


def decode_document(name: Path, raw_bytes: bytes) -> str:
    """Decode plain text in any encoding. JSON must be Unicode, as its specification requires."""
    try:
        return decode_text(raw_bytes, name)
    except InputError:
        if get_suffix(name) in JSON_SUFFIXES:
            raise
    import chardet

    if not (encoding := chardet.detect(raw_bytes, prefer_superset=True)["encoding"]):
        raise InputError(f"{name} is not text, or is in a format that is not read; {CONVERSION_ADVICE}")
    return raw_bytes.decode(encoding, errors="replace")


def extract_text(format_name: str, raw_bytes: bytes, depth: int = 0) -> ExtractedText:
    """Raise `InputError` if the file is malformed. `depth` is the number of files that enclose this one."""
    extract_embedded = partial(_extract_embedded, depth=depth + 1)
    try:
        match format_name:
            case "office":
                return extract_office_document(raw_bytes, extract_embedded)
            case "mail":
                return extract_mail(raw_bytes, extract_embedded)
            case "mailbox":
                return extract_mailbox(raw_bytes, extract_embedded)
            case "HTML":
                return extract_html(raw_bytes)
            case "RTF":
                return extract_rtf(raw_bytes)
        return extract_pdf(raw_bytes)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each parser raises its own exception types for a malformed file.
        raise InputError(f"it is damaged, or is not a valid {format_name} file") from error


def _extract_embedded(name: str, raw_bytes: bytes, depth: int) -> ExtractedText:
    try:
        if depth > MAX_NESTING_DEPTH:
            raise InputError(f"it is nested in more than {MAX_NESTING_DEPTH} files")
        if (format_name := identify_format(Path(name), raw_bytes)) is None:
            return ExtractedText(decode_document(Path(name), raw_bytes))
        extracted = extract_text(format_name, raw_bytes, depth)
    except InputError as error:
        return ExtractedText("", (f"{name} ({error})",))
    return extracted._replace(unread_parts=tuple(f"in {name}, {part}" for part in extracted.unread_parts))
