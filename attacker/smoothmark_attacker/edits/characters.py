"""Character-level edits. The rate is the fraction of words that are changed."""

import unicodedata
from functools import cache

import numpy as np

from smoothmark_attacker.edits.base import Edit, split_words
from smoothmark_shared.confusables import CYRILLIC_HOMOGLYPHS, GREEK_HOMOGLYPHS

KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
ADJACENT_KEYS = {
    key: row[max(position - 1, 0) : position + 2].replace(key, "")
    for row in KEYBOARD
    for position, key in enumerate(row)
}
# Arabic kaf, yeh, heh and alef maksura, and their Persian and Urdu variants.
ARABIC_HOMOGLYPHS = {"\u0643": "\u06a9", "\u064a": "\u06cc", "\u0647": "\u06be", "\u0649": "\u06cc"}
KANA, HANGUL_SYLLABLES = range(0x3041, 0x3100), range(0xAC00, 0xD7A4)
KANGXI_RADICALS, COMPATIBILITY_IDEOGRAPHS = range(0x2F00, 0x2FD6), range(0xF900, 0xFA6E)
ZERO_WIDTH = "\u200b\u200c\u200d\u2060"


@cache
def build_homoglyph_table() -> dict[str, str]:
    """Maps a letter to other code points that render alike. Hangul and voiced kana map to their decomposed forms."""
    table = {chr(code): unicodedata.normalize("NFD", chr(code)) for code in (*KANA, *HANGUL_SYLLABLES)}
    for code in (*COMPATIBILITY_IDEOGRAPHS, *KANGXI_RADICALS):
        table[unicodedata.normalize("NFKC", chr(code))] = chr(code)
    for pairs in (CYRILLIC_HOMOGLYPHS, ARABIC_HOMOGLYPHS):
        table |= {homoglyph: letter for letter, homoglyph in pairs.items()} | pairs
    return {letter: homoglyph for letter, homoglyph in (table | GREEK_HOMOGLYPHS).items() if letter != homoglyph}


class LetterEdit(Edit):
    """Changes one letter of each chosen word."""

    def is_editable(self, letter: str) -> bool:
        return letter.isalpha()

    def edit_word(self, word: str, position: int, generator: np.random.Generator) -> str:
        raise NotImplementedError

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        pieces, word_indices = split_words(text)
        editable_indices = [index for index in word_indices if any(map(self.is_editable, pieces[index]))]
        for index in generator.permutation(editable_indices)[
            : self.compute_edit_count(len(word_indices), generator)
        ].tolist():
            positions = [position for position, letter in enumerate(pieces[index]) if self.is_editable(letter)]
            pieces[index] = self.edit_word(pieces[index], positions[generator.integers(len(positions))], generator)
        return "".join(pieces)


class TypoEdit(LetterEdit):
    summary = "words mistyped"

    def edit_word(self, word: str, position: int, generator: np.random.Generator) -> str:
        before, letter, after = word[:position], word[position], word[position + 1 :]
        doubled, dropped, swapped = before + 2 * letter + after, before + after, before + after[:1] + letter + after[1:]
        typos = [doubled, dropped, swapped]
        if keys := ADJACENT_KEYS.get(letter):
            typos.append(before + keys[generator.integers(len(keys))] + after)
        typos = [typo for typo in typos if typo and typo != word]
        return typos[generator.integers(len(typos))]


class HomoglyphEdit(LetterEdit):
    summary = "words given a look-alike letter"
    default_rate = 0.5

    def is_editable(self, letter: str) -> bool:
        return letter in build_homoglyph_table()

    def edit_word(self, word: str, position: int, generator: np.random.Generator) -> str:
        return word[:position] + build_homoglyph_table()[word[position]] + word[position + 1 :]


class InvisibleCharacterEdit(LetterEdit):
    summary = "words given an invisible character"
    default_rate = 0.5

    def edit_word(self, word: str, position: int, generator: np.random.Generator) -> str:
        return word[: position + 1] + ZERO_WIDTH[generator.integers(len(ZERO_WIDTH))] + word[position + 1 :]
