"""Reconstructing the Markdown of a reply that was copied from a chat window.

The window shows `- **Cost**: low` as `Cost: low`, which changes the hashed context of every token near the markup. The
markup cannot be recovered exactly, so each common style is a separate variant. No choice depends on the key.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from smoothmark_server.detection.parsing.normalization import OffsetMap, TextVariant

MAX_CHARACTERS = 50_000  # Each style is scored separately, so a longer text is not reconstructed.
MIN_STRUCTURED_LINES, MIN_STRUCTURED_FRACTION = 3, 0.2
MAX_HEADING_LENGTH, MAX_UNLABELED_ITEM_LENGTH = 80, 200
MARKDOWN_SYNTAX = re.compile(r"\*\*|```|^#{1,6} |^\|", re.MULTILINE)
LINE = re.compile(r"^[ \t]*+(?:(?P<number>\d{1,2})\.[ \t]+|(?P<bullet>[•◦▪·*-])[ \t]+)?(?P<text>\S.*)", re.MULTILINE)
LABEL = re.compile(r"((?:[^\s:.!?,]+ ){0,5}[^\s:.!?,]+):(?= |$)")
HEADING = re.compile(r"[^.!?;=]*[\w)]\??")


class LineKind(Enum):
    PARAGRAPH = auto()
    HEADING = auto()
    ITEM = auto()
    SUBITEM = auto()
    TABLE_ROW = auto()


class MarkdownStyle(NamedTuple):
    is_numbered: bool
    item_separator: str
    label: str
    heading: str


STYLES = (
    MarkdownStyle(False, "\n", "**{}**:", "### {}"),
    MarkdownStyle(True, "\n\n", "**{}**:", "### {}"),
    MarkdownStyle(True, "\n", "**{}**:", "**{}**"),
    MarkdownStyle(False, "\n", "**{}:**", "**{}**"),
    MarkdownStyle(True, "\n\n", "**{}:**", "**{}**"),
)


def is_rendered_markdown(text: str) -> bool:
    """Return whether `text` starts with lists, headings or tables that have no markup."""
    return bool(_classify_lines(text[:MAX_CHARACTERS]))


def build_markdown_variants(variant: TextVariant) -> list[TextVariant]:
    """Return the distinct reconstructions of `variant`, or none if it does not look like rendered Markdown."""
    if len(variant.text) > MAX_CHARACTERS or not (lines := _classify_lines(variant.text)):
        return []
    reconstructions = (_apply_style(variant, lines, style) for style in STYLES)
    return list({result.text: result for result in reconstructions if result.text != variant.text}.values())


def _classify_lines(text: str) -> list[tuple[LineKind, re.Match[str]]]:
    if text.count("\n") < MIN_STRUCTURED_LINES - 1 or MARKDOWN_SYNTAX.search(text):
        return []
    lines, kinds, structured_count = list(LINE.finditer(text)), list[LineKind](), 0
    continuation = None  # The kind that an unlabeled line gets after a line that ends with a colon.
    for line, next_line in zip(lines, [*lines[1:], None], strict=False):
        content = line["text"].rstrip()
        is_capitalized = not content[0].islower()
        has_label = is_capitalized and bool(LABEL.match(content))
        if "\t" in content:
            kind = LineKind.TABLE_ROW
        elif line["number"] or (has_label and (kinds or not content.endswith(":"))):
            kind = LineKind.ITEM
        elif line["bullet"] or (continuation and is_capitalized and len(content) <= MAX_UNLABELED_ITEM_LENGTH):
            kind = continuation or LineKind.ITEM
        elif (
            is_capitalized
            and len(content) <= MAX_HEADING_LENGTH
            and HEADING.fullmatch(content)
            and next_line
            and not next_line["text"][0].islower()
        ):
            kind = LineKind.HEADING
        else:
            kind = LineKind.PARAGRAPH
        if content.endswith(":"):
            continuation = LineKind.SUBITEM if kind is LineKind.ITEM else LineKind.ITEM
        elif kind is not continuation:
            continuation = None
        kinds.append(kind)
        structured_count += kind is not LineKind.PARAGRAPH
    is_structured = structured_count >= max(MIN_STRUCTURED_LINES, MIN_STRUCTURED_FRACTION * len(lines))
    return list(zip(kinds, lines, strict=True)) if is_structured else []


def _apply_style(
    variant: TextVariant, lines: list[tuple[LineKind, re.Match[str]]], style: MarkdownStyle
) -> TextVariant:
    text, offset_map, previous_kind, item_number = "", OffsetMap([0], [0]), None, 0
    for kind, line in lines:
        content, separator = line["text"].rstrip(), "\n\n"
        if kind is LineKind.TABLE_ROW:
            cells = content.split("\t")
            content = f"| {' | '.join(cells)} |"
            if previous_kind is kind:
                separator = "\n"
            else:
                content += "\n|" + " --- |" * len(cells)
        elif kind is LineKind.HEADING:
            content = style.heading.format(content)
        elif kind is LineKind.SUBITEM:
            content, separator = f"   - {content}", "\n"
        elif kind is LineKind.ITEM:
            is_in_list = previous_kind in (LineKind.ITEM, LineKind.SUBITEM)
            item_number = int(line["number"] or item_number + 1)
            if label := LABEL.match(content):
                content = style.label.format(label[1]) + content[label.end() :]
            is_numbered = line["number"] or (style.is_numbered and not line["bullet"])
            content = f"{item_number}. {content}" if is_numbered else f"- {content}"
            separator = style.item_separator if is_in_list else separator
        if kind is LineKind.HEADING or (content.endswith(":") and kind is LineKind.PARAGRAPH):
            item_number = 0
        text += separator if text else ""
        offset_map.new.append(len(text))
        offset_map.old.append(line.start())
        text, previous_kind = text + content, kind
    offset_map.new.append(len(text))
    offset_map.old.append(len(variant.text))
    return TextVariant(text, (*variant.offset_maps, offset_map))
