"""Classifying a JSON Schema's `pattern` as a data format, such as an email address or a date, or as forcing text.

A pattern can force the start of a sentence, or a separator between words that the client later removes. A format does
neither: it matches no whitespace, and it specifies few letters, such as the T and Z of a timestamp.
"""

import re
import string
from collections.abc import Iterable
from re import _parser as regex_parser  # type: ignore[attr-defined]  # Python has no public parser of expressions.
from typing import Any

MAX_PATTERN_CHARACTERS = 1024  # Zod's longest, for an IPv6 address, has about 550.
MAX_FORCED_LETTERS = 16  # Zod's ISO 8601 duration has the most, 12.
MIN_UNFORCED_CLASS_LETTERS = 20  # A class with fewer letters counts as a forced letter, unless it is hexadecimal.
HEXADECIMAL_LETTERS = frozenset("abcdef")
# Some decoders match the pattern against the JSON source, where a quote or a backslash would escape the character set.
FORMAT_CHARACTERS = frozenset(string.ascii_letters + string.digits + string.punctuation) - frozenset('"\\[]')
CATEGORY_CHARACTERS = {"CATEGORY_DIGIT": string.digits, "CATEGORY_WORD": string.ascii_letters + string.digits + "_"}
# Set operations, nested classes, flags and comments, which a decoder may parse differently from Python.
AMBIGUOUS_SYNTAX = re.compile(r"&&|~~|--|\|\||\[\[|\(\?[^:=!]")
UNSUPPORTED_SYNTAX = "uses syntax that the guard cannot check"
MATCHES_PROSE = "can match whitespace, quotes, brackets or non-ASCII text"


def count_forced_letters(pattern: str, max_minimum_length: int) -> int:
    """Return the number of letters that a data format specifies. For any other pattern, raise a `ValueError`."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"has more than {MAX_PATTERN_CHARACTERS} characters")
    if AMBIGUOUS_SYNTAX.search(pattern):
        raise ValueError(UNSUPPORTED_SYNTAX)
    try:
        nodes = regex_parser.parse(pattern)
        letter_count, minimum_length = _count_letters(nodes, is_lookahead=False), nodes.getwidth()[0]
    except (re.error, OverflowError, RecursionError):
        raise ValueError(UNSUPPORTED_SYNTAX) from None
    if minimum_length > max_minimum_length:
        raise ValueError(f"requires more than {max_minimum_length} characters")
    if letter_count > MAX_FORCED_LETTERS:
        raise ValueError(f"specifies more than {MAX_FORCED_LETTERS} letters")
    if letter_count and nodes[-1] != (regex_parser.AT, regex_parser.AT_END):  # Any text may follow the match.
        raise ValueError("specifies letters and does not end with $")
    return letter_count


def _count_letters(nodes: Iterable[tuple[Any, Any]], is_lookahead: bool) -> int:
    letter_count = 0
    for operation, argument in nodes:
        match operation.name:
            case "LITERAL" | "IN":
                characters = _expand_class(argument if operation.name == "IN" else [(operation, argument)])
                letters = {character.lower() for character in characters if character.isalpha()}
                is_wide = len(letters) >= MIN_UNFORCED_CLASS_LETTERS or letters == HEXADECIMAL_LETTERS
                # In a lookahead, a wide class can exclude every letter but one.
                letter_count += bool(letters) and (is_lookahead or not is_wide)
            case "BRANCH":
                letter_count += sum(_count_letters(branch, is_lookahead) for branch in argument[1])
            case "SUBPATTERN" | "MAX_REPEAT" | "MIN_REPEAT":
                letter_count += _count_letters(argument[-1], is_lookahead)
            case "ASSERT" | "ASSERT_NOT":
                letter_count += _count_letters(argument[1], is_lookahead=True)
            case "ANY" | "NOT_LITERAL":
                if not (is_lookahead and operation.name == "ANY"):
                    raise ValueError(MATCHES_PROSE)
            case name if name != "AT":
                raise ValueError(UNSUPPORTED_SYNTAX)
    return letter_count


def _expand_class(members: Iterable[tuple[Any, Any]]) -> set[str]:
    characters: set[str] = set()
    for operation, argument in members:
        if operation.name == "LITERAL":
            characters.add(chr(argument))
        elif operation.name == "RANGE" and chr(argument[1]).isascii():
            characters.update(map(chr, range(argument[0], argument[1] + 1)))
        elif operation.name == "CATEGORY" and argument.name in CATEGORY_CHARACTERS:
            characters.update(CATEGORY_CHARACTERS[argument.name])
        else:
            raise ValueError(MATCHES_PROSE)
    if not characters <= FORMAT_CHARACTERS:
        raise ValueError(MATCHES_PROSE)
    return characters
