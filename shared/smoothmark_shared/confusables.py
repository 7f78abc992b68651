"""Characters that change a text's tokens but not its appearance: invisible characters and homoglyphs."""

import re
import string
import unicodedata
from functools import cache

_INVISIBLE = "\u00ad\u034f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff"
# Emoji, Persian, Mongolian and Indic scripts need these joiners, so they are invisible only after other characters.
_JOINERS = "\u180e\u200c\u200d\ufe00-\ufe0f\U000e0000-\U000e01ef"
_JOINABLE = "\u00a9\u00ae\u0590-\u1fff\u200c\u200d\u203c\u2049\u2100-\U0010ffff"
_KEYCAP = "\ufe0f\u20e3"
INVISIBLE_PATTERN = re.compile(
    f"(?:[{_INVISIBLE}]|(?<![{_JOINABLE}])(?!{_KEYCAP})[{_JOINERS}])[{_INVISIBLE}{_JOINERS}]*"
)

UNSPACED_SCRIPTS = "\u3001-\u30ff\u3400-\u9fff\uff01-\uff1f"  # Chinese and Japanese have no spaces between words.
WORD = re.compile(r"(?:(?!\u2139\ufe0f)[^\W\d_])+")  # The excluded letter is the information emoji.
NOT_LATIN = re.compile("[^\0-\u024f\u1e00-\u1eff]")
LONE_GREEK = re.compile("[\u0370-\u03ff]")  # A single Greek letter is a symbol, as in "α = 0.05".
MIN_LATIN_RUN = 4  # A shorter run of Latin words may be names in a Russian sentence.
CYRILLIC_HOMOGLYPHS = dict(zip("aceijopsxyABCEHIJKMOPSTX", "асеіјорѕхуАВСЕНІЈКМОРЅТХ", strict=True))
GREEK_HOMOGLYPHS = dict(zip("οικνρΑΒΕΖΗΙΚΜΝΟΡΤΥΧ", "oiĸvpABEZHIKMNOPTYX", strict=True))
# The letters of each script, and its homoglyph of each Latin letter.
NATIVE_LETTERS = {
    "\u0400-\u04ff": CYRILLIC_HOMOGLYPHS,
    "\u0386-\u03ce": {latin: greek for greek, latin in GREEK_HOMOGLYPHS.items()},
}
# Kangxi radicals and compatibility ideographs
DUPLICATE_IDEOGRAPH = re.compile("[\u2f00-\u2fd5\uf900-\ufa6d]")


@cache
def load_homoglyph_table() -> dict[int, str]:
    """Map each non-Latin homoglyph's code point to an ASCII letter, using Unicode's confusables data."""
    from confusable_homoglyphs.confusables import confusables_data

    table = {ord(letter) + 0xFEE0: letter for letter in string.ascii_letters}  # The full-width forms.
    for letter in string.ascii_letters:
        for homoglyph in (entry["c"] for entry in confusables_data.get(letter, ())):
            if len(homoglyph) == 1 and homoglyph.isalpha() and NOT_LATIN.match(homoglyph):
                # Unicode maps every vertical stroke to "l", including the homoglyphs of "I".
                table[ord(homoglyph)] = "I" if letter == "l" and homoglyph.isupper() else letter
    return table


def normalize_homoglyphs(text: str) -> str:
    """Replace each homoglyph with the letter of its word's script, preserving the length of `text`.

    A word that consists only of homoglyphs, such as the Russian "сор", is classified by the surrounding words.
    """
    if text.isascii():
        return text
    text = DUPLICATE_IDEOGRAPH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    for script, table in NATIVE_LETTERS.items():
        text = _normalize_native_words(text, script, table)
    return _normalize_latin_words(text)


def _normalize_native_words(text: str, script: str, table: dict[str, str]) -> str:
    """Replace the Latin homoglyphs in the words of `script`, a range of letters, by their values in `table`."""
    latin = "".join(table)
    if not re.search(f"[{script}](?:[{latin}]|(?<=[{latin}].))", text):
        return text
    native_word, translation = re.compile(f"[{script}{latin}]+"), str.maketrans(table)

    def is_native(word: str) -> bool | None:
        """Return None for a word that can also be written in Latin letters."""
        if not native_word.fullmatch(word):
            return False
        return any(letter not in table and ord(letter) not in load_homoglyph_table() for letter in word) or None

    words = [(word, is_native(word[0])) for word in WORD.finditer(text)]
    if not any(native and word[0] != word[0].translate(translation) for word, native in words):
        return text
    characters = list(text)
    for ordered_words in (words, reversed(words)):  # The nearest unambiguous word on either side can be native.
        is_in_native_run = False
        for word, native in ordered_words:
            is_in_native_run = is_in_native_run if native is None else native
            is_latin_name = len(word[0]) > 1 and word[0].isascii() and not word[0].islower()
            if is_in_native_run and not is_latin_name:
                characters[word.start() : word.end()] = word[0].translate(translation)
    return "".join(characters)


def _normalize_latin_words(text: str) -> str:
    if not any(ord(character) in load_homoglyph_table() for character in set(text)):
        return text
    characters, ambiguous_words = list(text), list[re.Match[str]]()
    latin_run, has_latin_word = MIN_LATIN_RUN, False  # The run restarts at each unambiguously non-Latin word.

    def normalize_words(words: list[re.Match[str]]) -> None:
        for word in words:
            characters[word.start() : word.end()] = word[0].translate(load_homoglyph_table())

    for word in WORD.finditer(text):
        non_latin_letters = NOT_LATIN.findall(word[0])
        if any(ord(letter) not in load_homoglyph_table() for letter in non_latin_letters):
            ambiguous_words, latin_run = [], 0
        elif len(non_latin_letters) < len(word[0]):
            normalize_words(
                [*(ambiguous_words if latin_run >= MIN_LATIN_RUN else []), *([word] if non_latin_letters else [])]
            )
            ambiguous_words, latin_run, has_latin_word = [], latin_run + 1, True
        elif not LONE_GREEK.fullmatch(word[0]):
            ambiguous_words.append(word)
    normalize_words(ambiguous_words if has_latin_word and latin_run >= MIN_LATIN_RUN else [])
    return "".join(characters)
