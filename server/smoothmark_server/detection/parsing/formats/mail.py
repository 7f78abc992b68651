"""The body and attachments of a MIME message: a mail, or a web page that a browser saved as .mhtml."""

import mimetypes
import re
from collections.abc import Iterator
from email import message_from_bytes, policy
from typing import Any

from smoothmark_server.detection.parsing.formats.base import EmbeddedExtractor, ExtractedText, join_parts
from smoothmark_server.detection.parsing.formats.html import extract_html

MAILBOX_SEPARATOR = re.compile(rb"(?m)^From .*\n")
# Trailing spaces would hide the end of the headers, the name of a transfer encoding, or a soft line break.
LINE_PADDING = re.compile(rb"(?mi)(^content-transfer-encoding: *[\w-]+|^|=)[ \t]++(?=\r?$)")
SIGNATURE_TYPES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
BODY_TYPES = ("text/plain", "text/html")
MAX_LOGO_BYTES = 30_000  # A larger inline image may be a photograph or screenshot of text.


def extract_mail(raw_bytes: bytes, extract_embedded: EmbeddedExtractor) -> ExtractedText:
    if b"\n" not in raw_bytes:  # The quoted-printable decoder would drop the text after a soft line break with CR.
        raw_bytes = raw_bytes.replace(b"\r", b"\n")
    source = LINE_PADDING.sub(rb"\1", raw_bytes.removeprefix(b"\xef\xbb\xbf").lstrip())
    message = message_from_bytes(source, policy=policy.default)
    return join_parts(_extract_parts(message, extract_embedded))


def extract_mailbox(raw_bytes: bytes, extract_embedded: EmbeddedExtractor) -> ExtractedText:
    return join_parts(extract_mail(message, extract_embedded) for message in MAILBOX_SEPARATOR.split(raw_bytes))


def _extract_parts(part: Any, extract_embedded: EmbeddedExtractor) -> Iterator[ExtractedText]:
    content_type = part.get_content_type()
    if part.is_multipart():
        children = part.get_payload()
        if content_type == "multipart/alternative":  # A mail client displays the last alternative that it supports.
            children = [child for child in children if child.is_multipart() or child.get_content_type() in BODY_TYPES]
            children = children[-1:]
        elif content_type == "multipart/related":  # The other parts are a page's style sheets, fonts and images.
            children = children[:1] + [
                child for child in children[1:] if child.get_content_type() == "text/html" or child.get_filename()
            ]
        for child in children:
            yield from _extract_parts(child, extract_embedded)
        return
    payload = part.get_payload(decode=True) or b""
    is_logo = part.get_content_maintype() == "image" and not part.is_attachment() and len(payload) <= MAX_LOGO_BYTES
    if is_logo or content_type in SIGNATURE_TYPES:
        return
    if content_type in BODY_TYPES and part.get_content_charset() and not part.get_filename():
        try:
            text = part.get_content()
        except LookupError:  # The declared charset is unknown, so the payload is read like a file.
            pass
        else:
            yield extract_html(text) if content_type == "text/html" else ExtractedText(text.replace("\r\n", "\n"))
            return
    yield extract_embedded(part.get_filename() or f"part{mimetypes.guess_extension(content_type) or ''}", payload)
