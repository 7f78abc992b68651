"""Reversing the changes that copying, typesetting and obfuscation make to a text's tokens.

No rule can distinguish a curly quote or line break that the model generated from one that was added later. So
normalization never replaces the text: it adds variants, and each variant is scored.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import ne

from smoothmark_server.detection.parsing.line_numbers import (
    LINE_NUMBER_PATTERNS,
    MIN_RUN_LENGTH,
    create_line_number_remover,
)
from smoothmark_shared.confusables import INVISIBLE_PATTERN, UNSPACED_SCRIPTS, normalize_homoglyphs

# Most texts in Latin script have no such character, and one search is faster than a search for each category.
UNCOMMON_CHARACTER = re.compile("[^\0-\x7f\xc0-\xff‘’“”–—…]")
SURROGATE = re.compile("[\ud800-\udfff]")  # Tokenizers reject lone surrogates.
# A base character followed by combining characters, as macOS saves them (NFD).
DECOMPOSED = re.compile("(?s).[\u0300-\u036f\u1160-\u11ff\u3099\u309a]{1,8}")
# Mongolian attaches a suffix with U+202F.
UNUSUAL_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f](?<!\u202f(?=[\u1820-\u18aa]))")
LINE_END = re.compile("\r\n?|[\u0085\u2028]")
LIGATURES = dict(zip("ﬀﬁﬂﬃﬄ", ["ff", "fi", "fl", "ffi", "ffl"], strict=True))
LIGATURE = re.compile(f"[{''.join(LIGATURES)}]")
QUOTES = dict(zip("‘’“”", "''\"\"", strict=True))
CURLY_QUOTE = re.compile(f"[{''.join(QUOTES)}]")
EXTRA_SPACES = re.compile(r"(?<=\S )[ \t]+(?=\S)|(?<=\S)[ \t]+(?=\n)")
SINGLE_LINE_BREAK = re.compile(r"\n(?<=\S\n)[ \t]*(?=(\S{1,40}))")  # Group 1 is the next word.
MAX_WRAP_WIDTH = 200  # A longer line is an unwrapped paragraph.
MIN_FULL_LINE_FRACTION = (
    0.8  # of the typical line length. It is below 1 because proportional fonts vary in character width.
)


@dataclass(frozen=True)
class OffsetMap:
    """The length changes of one normalization step: offsets from `new[i]` on were `old[i] - new[i]` larger before."""

    new: list[int]
    old: list[int]


@dataclass(frozen=True)
class TextVariant:
    text: str
    offset_maps: tuple[OffsetMap, ...] = ()
    has_original_layout: bool = True  # False if lines, quotes or spaces may have been changed

    def to_original_offset(self, offset: int) -> int:
        for offset_map in reversed(self.offset_maps):
            index = bisect_right(offset_map.new, offset) - 1
            offset += offset_map.old[index] - offset_map.new[index]
            if index + 1 < len(offset_map.old):  # An offset inside inserted text must not pass the next change.
                offset = min(offset, offset_map.old[index + 1])
        return offset


def build_text_variants(text: str) -> tuple[list[TextVariant], dict[str, int]]:
    """Return the distinct variants of `text`, and the number of changes in each category.

    The first variant is the original text. The second has no invisible differences, and the third no typesetting.
    """
    has_uncommon_character = not text.isascii() and bool(UNCOMMON_CHARACTER.search(text))
    normalizer = _Normalizer(SURROGATE.sub("\ufffd", text) if has_uncommon_character else text)
    variants = [normalizer.variant]
    if has_uncommon_character:
        normalizer.replace_pattern("invisible characters", INVISIBLE_PATTERN, lambda _: "")
        normalizer.replace_pattern("separate accents", DECOMPOSED, lambda match: unicodedata.normalize("NFC", match[0]))
        normalizer.replace_homoglyphs()
        normalizer.replace_pattern("unusual spaces", UNUSUAL_SPACE, lambda _: " ")
        normalizer.replace_pattern("ligatures", LIGATURE, lambda match: LIGATURES[match[0]])
    if "\r" in text or has_uncommon_character:
        normalizer.replace_pattern("line ends", LINE_END, lambda _: "\n")
    variants.append(normalizer.variant)
    if not text.isascii():
        normalizer.replace_pattern("curly quotes", CURLY_QUOTE, lambda match: QUOTES[match[0]])
    if text.count("\n") >= MIN_RUN_LENGTH - 1:
        for pattern in LINE_NUMBER_PATTERNS:
            if remover := create_line_number_remover(normalizer.variant.text, pattern):
                normalizer.replace_pattern("line numbers", pattern, remover)
    if any(substring in normalizer.variant.text for substring in ("  ", " \n", "\t")):
        normalizer.replace_pattern("extra spaces", EXTRA_SPACES, lambda _: "")
    if "\n" in normalizer.variant.text:
        normalizer.replace_pattern("wrapped lines", SINGLE_LINE_BREAK, _create_line_joiner(normalizer.variant.text))
    if normalizer.variant.text != variants[-1].text:
        variants.append(replace(normalizer.variant, has_original_layout=False))
    return list({variant.text: variant for variant in variants}.values()), dict(+normalizer.counts)


class _Normalizer:
    def __init__(self, text: str) -> None:
        self.variant, self.counts = TextVariant(text), Counter[str]()

    def replace_pattern(
        self, category: str, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]
    ) -> None:
        offset_map = OffsetMap([0], [0])

        def replace_match(match: re.Match[str]) -> str:
            new = replacement(match)
            self.counts[category] += new != match[0]
            if len(new) != len(match[0]):
                offset_map.new.append(match.start() - offset_map.old[-1] + offset_map.new[-1] + len(new))
                offset_map.old.append(match.end())
            return new

        text = pattern.sub(replace_match, self.variant.text)
        self.variant = TextVariant(text, (*self.variant.offset_maps, offset_map))

    def replace_homoglyphs(self) -> None:
        if (text := normalize_homoglyphs(self.variant.text)) != self.variant.text:
            self.counts["look-alike letters"] = sum(map(ne, text, self.variant.text))
            self.variant = TextVariant(text, self.variant.offset_maps)


def _create_line_joiner(text: str) -> Callable[[re.Match[str]], str]:
    """Return a replacer that joins lines that end mid-sentence or at the wrap width, but not lists or headings."""
    widths = sorted(len(line) for line in text.split("\n") if 0 < len(line) <= MAX_WRAP_WIDTH)
    min_full_length = MIN_FULL_LINE_FRACTION * widths[len(widths) * 3 // 4] if widths else 0

    def join_lines(match: re.Match[str]) -> str:
        line = text[max(match.start() - MAX_WRAP_WIDTH - 1, 0) : match.start()].rpartition("\n")[2]
        mid_sentence = match[1][0].islower() and (line[-1].isalpha() or line[-1] == ",")
        if not (mid_sentence or (len(line) <= MAX_WRAP_WIDTH and len(line) + len(match[1]) >= min_full_length)):
            return match[0]
        after_hyphen = line[-1] == "-" and line[-2:-1].isalpha()
        return "" if after_hyphen or re.match(f"[{UNSPACED_SCRIPTS}]", line[-1]) else " "

    return join_lines
