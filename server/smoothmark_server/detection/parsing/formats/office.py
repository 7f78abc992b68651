"""The visible text of Word, OpenDocument and RTF files.

Word's transitional and strict variants differ only in their XML namespaces, so elements are matched by local name.
"""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from smoothmark_server.detection.parsing.formats.base import (
    MAX_UNPACKED_BYTES,
    EmbeddedExtractor,
    ExtractedText,
    join_parts,
)
from smoothmark_shared.errors import InputError

# `Fallback` repeats a text box for older programs, and `moveFrom` is the previous position of moved text.
WORD_SKIPPED_TAGS = {"del", "moveFrom", "Fallback", "pPr", "rPr", "rt"}
WORD_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
WORD_NOTE_TAGS = {"footnoteReference": "footnote", "endnoteReference": "endnote"}
MIN_SCAN_AREA = 24 * 914_400**2  # A picture of 24 square inches, a quarter of a page, may be a scan. The unit is EMU².
ODF_SKIPPED_TAGS = ("tracked-changes", "annotation", "note-citation", "hidden-text", "desc", "title", "binary-data")
ODF_CHARACTERS = {"tab": "\t", "line-break": "\n"}
RTF_HIDDEN_TEXT = re.compile(r"(?<!\\)\\(v|deleted)1?(?![a-z\d])(?:[^{}\\]|\\.)*?(?=\\\1[0]|\\plain|[{}])", re.DOTALL)
RTF_FOOTNOTE = re.compile(r"\{(?:\\\*)?\\footnote(?![a-z])")


def extract_office_document(raw_bytes: bytes, extract_embedded: EmbeddedExtractor) -> ExtractedText:
    with zipfile.ZipFile(io.BytesIO(raw_bytes)) as archive:  # zipfile never unpacks more than an entry's declared size.
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        names = archive.namelist()
        if "content.xml" in names:
            if b"encryption-data" in (
                archive.read("META-INF/manifest.xml") if "META-INF/manifest.xml" in names else b""
            ):
                raise InputError("it is encrypted; save a copy without a password")
            return _extract_open_document(_parse_xml(archive, "content.xml"))
        if any(name.startswith("word/") for name in names):
            return _WordReader(archive, extract_embedded).extract_text()
    raise InputError("it is an archive, but not a Word or OpenDocument text; save the text as .docx, .pdf or .txt")


def extract_rtf(raw_bytes: bytes) -> ExtractedText:
    from striprtf.striprtf import rtf_to_text

    if not raw_bytes.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{\\rtf"):
        raise ValueError("the RTF signature is missing")
    # striprtf would return hidden and deleted text, and omit footnotes.
    source = RTF_FOOTNOTE.sub("{ ", RTF_HIDDEN_TEXT.sub("{}", raw_bytes.decode("cp1252", errors="replace")))
    return ExtractedText(rtf_to_text(source, errors="replace"))


class _WordReader:
    def __init__(self, archive: zipfile.ZipFile, extract_embedded: EmbeddedExtractor) -> None:
        self._archive, self._extract_embedded = archive, extract_embedded
        self._main_name = self._load_relationships("")["officeDocument"]
        self._part_names = self._load_relationships(self._main_name)
        self._styles = {_get_attribute(style, "styleId"): style for style in self._load_children("styles", "style")}
        self._note_ids: set[tuple[str, str | None]] = set()

    def extract_text(self) -> ExtractedText:
        parts = list(self._extract_blocks(_parse_xml(self._archive, self._main_name)))
        for tag in WORD_NOTE_TAGS.values():
            for note in self._load_children(f"{tag}s", tag):
                if (tag, _get_attribute(note, "id")) in self._note_ids:
                    parts += self._extract_blocks(note)
        return join_parts(parts)

    def _extract_blocks(self, parent: Any) -> Iterator[ExtractedText]:
        for element in parent:
            if (tag := _get_tag(element)) == "p":
                anchored_blocks: list[ExtractedText] = []  # Text boxes follow the paragraph that anchors them.
                is_hidden = self._is_style_hidden(element.find("{*}pPr/{*}pStyle"))
                yield ExtractedText("".join(self._extract_runs(element, is_hidden, anchored_blocks)))
                yield from anchored_blocks
            elif tag == "altChunk":
                name = self._part_names[_get_attribute(element, "id") or ""]
                yield self._extract_embedded(posixpath.basename(name), self._archive.read(name))
            elif tag not in WORD_SKIPPED_TAGS:
                yield from self._extract_blocks(element)

    def _extract_runs(self, parent: Any, is_hidden: bool, anchored_blocks: list[ExtractedText]) -> Iterator[str]:
        for element in parent:
            if (tag := _get_tag(element)) == "t":
                yield element.text or ""
            elif tag in WORD_CHARACTERS:
                yield WORD_CHARACTERS[tag]
            elif tag in WORD_NOTE_TAGS:
                self._note_ids.add((WORD_NOTE_TAGS[tag], _get_attribute(element, "id")))
            elif tag == "txbxContent":
                anchored_blocks += self._extract_blocks(element)
            elif tag == "extent":
                area = int(element.get("cx", 0)) * int(element.get("cy", 0))
                if area >= MIN_SCAN_AREA and parent.find(".//{*}blip") is not None:
                    anchored_blocks.append(ExtractedText("", ("a large picture, which may be a scan",)))
            elif tag not in WORD_SKIPPED_TAGS and not (tag == "r" and self._is_run_hidden(element, is_hidden)):
                yield from self._extract_runs(element, is_hidden, anchored_blocks)

    def _is_run_hidden(self, run: Any, is_paragraph_hidden: bool) -> bool:
        if (vanish := run.find("{*}rPr/{*}vanish")) is not None:
            return _is_enabled(vanish)
        return is_paragraph_hidden or self._is_style_hidden(run.find("{*}rPr/{*}rStyle"))

    def _is_style_hidden(self, reference: Any) -> bool:
        for _ in self._styles:  # The bound ends a cycle of `basedOn` references.
            if reference is None or (style := self._styles.get(_get_attribute(reference, "val"))) is None:
                break
            if (vanish := style.find("{*}rPr/{*}vanish")) is not None:
                return _is_enabled(vanish)
            reference = style.find("{*}basedOn")
        return False

    def _load_relationships(self, part_name: str) -> dict[str, str]:
        """Map each relationship's id, and the last segment of its type, to the name of its target in the archive."""
        directory, base_name = posixpath.split(part_name)
        if (name := posixpath.join(directory, "_rels", f"{base_name}.rels")) not in self._archive.namelist():
            return {}
        return {
            key: posixpath.normpath(posixpath.join("/", directory, relationship.get("Target", ""))).lstrip("/")
            for relationship in _parse_xml(self._archive, name)
            for key in (relationship.get("Id"), posixpath.basename(relationship.get("Type", "")))
        }

    def _load_children(self, relationship_type: str, tag: str) -> list[Any]:
        if (name := self._part_names.get(relationship_type, "")) not in self._archive.namelist():
            return []
        return _parse_xml(self._archive, name).findall("{*}" + tag)


def _extract_open_document(root: Any) -> ExtractedText:
    from lxml import etree

    hidden_styles = {
        _get_attribute(properties.getparent(), "name")
        for properties in root.iter("{*}text-properties")
        if _get_attribute(properties, "display") == "none"
    }
    body = root.find("{*}body")
    for element in body.iter():
        if _get_attribute(element, "display") == "none" or (
            hidden_styles and _get_attribute(element, "style-name") in hidden_styles
        ):
            element.tag = "hidden-text"
    etree.strip_elements(body, *("{*}" + tag for tag in ODF_SKIPPED_TAGS), with_tail=False)
    return join_parts(ExtractedText("".join(_extract_odf_runs(paragraph))) for paragraph in body.iter("{*}p", "{*}h"))


def _extract_odf_runs(parent: Any) -> Iterator[str]:
    """Yield the text of a paragraph, without the paragraphs of its footnotes and frames."""
    yield re.sub(r"[ \t\r\n]+", " ", parent.text or "")
    for element in parent:
        if (tag := _get_tag(element)) == "s":
            yield " " * int(_get_attribute(element, "c") or 1)
        elif tag in ODF_CHARACTERS:
            yield ODF_CHARACTERS[tag]
        elif tag not in ("p", "h"):
            yield from _extract_odf_runs(element)
        yield re.sub(r"[ \t\r\n]+", " ", element.tail or "")


def _parse_xml(archive: zipfile.ZipFile, name: str) -> Any:
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)
    return etree.fromstring(archive.read(name), parser)


def _get_tag(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _get_attribute(element: Any, local_name: str) -> str | None:
    return next((value for name, value in element.items() if name.rpartition("}")[2] == local_name), None)


def _is_enabled(toggle: Any) -> bool:
    return _get_attribute(toggle, "val") not in ("0", "false", "off")
