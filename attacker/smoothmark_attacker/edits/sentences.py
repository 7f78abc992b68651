"""The sentences of a Markdown text, and the names, numbers and code that an edit must preserve in each."""

import re
from collections import Counter

from smoothmark_shared.confusables import UNSPACED_SCRIPTS

MAX_SENTENCE_LENGTH = 400  # In characters. A longer sentence is split at a word boundary.
# Fenced code, display math and indented code. An unclosed block extends to the end of the text.
VERBATIM_BLOCK = (
    r"^[ \t]*(?P<fence>`{3,}|~{3,})(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
    r"|\\\[(?s:.*?)(?:\\\]|\Z)|^[ \t]*\$\$(?s:.*?)(?:\$\$|\Z)"
    r"|(?:\A|(?<=\n\n))(?:(?: {4}|\t)(?![ \t]*(?:[-*+]|\d+\.) ).*\n?)+"
)
LINE_PREFIX = r"^[ \t]*(?:(?:[-*+•>]|#{1,6}|\d{1,3}[.)]|\[[ x]\])[ \t]+)*"
# Code, a formula, a URL, an email address or an HTML tag.
VERBATIM_SPAN = r"`[^`\n]+`|\\\(.{1,200}?\\\)|https?://[^\s)]*[^\s).,]|\b[\w.]{1,64}@\w[\w.]*\w|<[^<>\s][^<>\n]{0,200}>"
ABBREVIATION = r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|[a-z]\.[a-z])\."
SENTENCE_END = r"[.!?][\"”’)*]*(?=\s+[^\sa-z]|\s*$)|[。！？]"
SENTENCE_BODY = (
    rf"(?:{VERBATIM_SPAN}|{ABBREVIATION}|[^\r\n|])+?(?:(?={SENTENCE_END})[.!?。！？][\"”’)*]*|(?=\s*?(?:\||$)))"
)
# A bold label at the start of a line is a sentence of its own, without its delimiters.
SEGMENT = re.compile(
    rf"{VERBATIM_BLOCK}|{LINE_PREFIX}\*\*(?P<label>[^*\n]+)\*\*(?::|[ \t]*[-–—]|(?<=[:.?!]\*\*)|(?=\s*$))"
    rf"|(?:{LINE_PREFIX})?(?=[^\s|])(?P<sentence>{SENTENCE_BODY})",
    re.M,
)
SENTENCE_PART = re.compile(rf"\S.{{0,{MAX_SENTENCE_LENGTH - 1}}}(?<!\s)(?!\S)|\S{{1,{MAX_SENTENCE_LENGTH}}}")
NUMBER = r"\d+(?:[.,:]\d+)*"
# A capitalized word that does not start a sentence or a quotation, or a word with an uppercase letter inside.
NAME = r"(?<=[\w,] )[A-Z]\w+|\b[A-Z][a-z]*[A-Z]\w*"
LITERAL, CASELESS_LITERAL = re.compile(f"{VERBATIM_SPAN}|{NUMBER}|{NAME}"), re.compile(f"{VERBATIM_SPAN}|{NUMBER}")
TERM = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W_{UNSPACED_SCRIPTS}]+")
STEM_LENGTH = 5
ENGLISH_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        "the and of to that it with for you your this these are be by from or at its can they their which have has "
        "not but his her she we our were is was",
    )
)
MIN_FUNCTION_WORD_FRACTION = 0.08  # English prose has about 0.25.


def split_sentences(text: str) -> list[str]:
    """Split `text` into pieces that concatenate to it. Odd indices are sentences, and even ones are markup or code."""
    pieces: list[str] = []
    offset = 0
    for segment in SEGMENT.finditer(text):
        if segment.lastgroup in ("label", "sentence"):
            for part in SENTENCE_PART.finditer(text, *segment.span(segment.lastgroup)):
                pieces += text[offset : part.start()], part[0]
                offset = part.end()
    return [*pieces, text[offset:]]


def find_literals(sentence: str) -> list[re.Match[str]]:
    """Return the names, numbers and verbatim spans of `sentence`. In title case, capitals do not identify names."""
    long_words = [word for word in TERM.findall(sentence) if len(word) > 4]
    is_title_case = not any(word.islower() for word in long_words) and not sentence.endswith(".")
    return list((CASELESS_LITERAL if is_title_case else LITERAL).finditer(sentence))


def has_literals(sentence: str, edited: str) -> bool:
    """Whether `edited` contains every name, number and verbatim span of `sentence`."""
    return all(re.search(rf"(?<!\d){re.escape(literal[0])}(?!\d)", edited, re.I) for literal in find_literals(sentence))


def count_markup(sentence: str) -> Counter[str]:
    return Counter(re.findall(r"[*`#|\[\]\n]|~~|__", sentence))


def extract_stems(text: str) -> set[str]:
    """Return the lowercase prefixes of the words of `text`, without English function words."""
    words = {word for word in TERM.findall(text.lower()) if len(word) > 2 or not word.isascii() or word.isdigit()}
    return {word[:STEM_LENGTH] for word in words - ENGLISH_FUNCTION_WORDS}


def is_english(text: str) -> bool:
    words = TERM.findall(text.lower())
    return sum(word in ENGLISH_FUNCTION_WORDS for word in words) >= MIN_FUNCTION_WORD_FRACTION * len(words)
