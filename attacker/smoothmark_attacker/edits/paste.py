"""Embedding of a text in human-written text."""

import re
from pydoc_data.topics import topics

import numpy as np

from smoothmark_attacker.edits.base import Edit, split_words
from smoothmark_attacker.edits.settings import PasteOptions
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import HUMAN_TEXT_FIELDS, read_rows

# This matches a paragraph of Python's manual that is not code, a table or a heading.
PROSE = re.compile(r"[A-Z][^>=*|]{150,}\.")


class PasteEdit(Edit):
    """The rate is the fraction of the result's words that are human-written."""

    summary = "pasted into human text"
    default_rate = 0.75
    Options = PasteOptions

    def __init__(self, rate: float, options: PasteOptions) -> None:
        super().__init__(rate, options)
        if rate == 1:
            raise InputError("paste needs a rate below 1: it is the fraction of the result that is human text")
        if options.human_texts:
            human_texts = [row.text for row in read_rows(options.human_texts, HUMAN_TEXT_FIELDS)]
        else:
            paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
            human_texts = [paragraph for paragraph in dict.fromkeys(paragraphs) if PROSE.fullmatch(paragraph)]
        self._pieces, self._word_indices = split_words("\n\n".join(human_texts))

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        word_count = round(len(split_words(text)[1]) * self.rate / (1 - self.rate))
        if word_count > len(self._word_indices):
            # Repeating the human text would not dilute the watermark, because a detector counts each n-gram once.
            raise InputError(
                f"rate {self.rate} needs {word_count:,} words of human text, and there are "
                f"{len(self._word_indices):,}; give more with --human-texts"
            )
        start = int(generator.integers(len(self._word_indices) - word_count + 1))
        insertion_index = start + int(generator.integers(word_count + 1))
        before, after = (
            self._pieces[2 * start : 2 * insertion_index],
            self._pieces[2 * insertion_index : 2 * (start + word_count)],
        )
        return "\n\n".join(part for part in ("".join(before).strip(), text, "".join(after).strip()) if part)
