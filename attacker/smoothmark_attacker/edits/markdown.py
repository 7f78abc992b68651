"""Removal of Markdown, as happens when a rendered reply is copied from a chat window."""

import numpy as np
from markdown_it import MarkdownIt
from markdown_it.token import Token

from smoothmark_attacker.edits.base import Edit

PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
CELL_SEPARATOR = "\t"


class PlainEdit(Edit):
    """Removes the markup from the fraction `rate` of the texts. Code and the numbers of list items are preserved."""

    summary = "Markdown removed"
    default_rate = 1.0
    changed_fraction_at_rate_1 = 0

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        return remove_markdown(text) if self.compute_edit_count(1, generator) else text


def remove_markdown(text: str) -> str:
    pieces = []
    for token in PARSER.parse(text):
        match token.type:
            case "inline":
                pieces.append(_render_inline(token))
            case "fence" | "code_block":
                pieces.append(token.content.rstrip("\n") + "\n\n")
            case "list_item_open" if token.info:
                pieces.append(f"{token.info}{token.markup} ")
            case "paragraph_close" | "heading_close":
                pieces.append("\n" if token.hidden else "\n\n")  # The paragraphs of a tight list are hidden.
            case "th_close" | "td_close":
                pieces.append(CELL_SEPARATOR)
            case "tr_close":
                pieces[-1] = "\n"
            case "bullet_list_close" | "ordered_list_close" | "table_close" if pieces[-1:] == ["\n"]:
                pieces[-1] = "\n" if token.level else "\n\n"
    return "".join(pieces).rstrip("\n")


def _render_inline(token: Token) -> str:
    if token.children is not None:
        return "".join(map(_render_inline, token.children))
    return "\n" if token.type in ("softbreak", "hardbreak") else token.content
