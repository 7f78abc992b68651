"""Edits that delete or move words."""

import numpy as np

from smoothmark_attacker.edits.base import Edit, split_words


class DeleteEdit(Edit):
    summary = "words deleted"

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        pieces, word_indices = split_words(text)
        for index in self.choose(word_indices, generator):
            before, after = pieces[index - 1], pieces[index + 1]
            # Delete one of the two adjacent whitespace pieces, and keep the one with a line break.
            pieces[index - 1 : index + 2] = "", "", after if "\n" in after or index == word_indices[-1] else before
        return "".join(pieces)


class SwapEdit(Edit):
    summary = "words swapped with a neighbour"

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        pieces, word_indices = split_words(text)
        # The pairs are disjoint, so the fraction `rate` of all words moves.
        for index in self.choose(word_indices[:-1:2], generator):
            pieces[index], pieces[index + 2] = pieces[index + 2], pieces[index]
        return "".join(pieces)


class TruncateEdit(Edit):
    summary = "cut short"
    default_rate = 0.5

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        pieces, word_indices = split_words(text)
        removed_count = round(self.rate * len(word_indices))
        return "".join(pieces[: 2 * (len(word_indices) - removed_count)]) if removed_count else text
