"""The text that a browser displays for an HTML page."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from smoothmark_server.detection.parsing.formats.base import ExtractedText, join_paragraphs

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser

INVISIBLE_TAGS = ["head", "script", "style", "template", "svg", "del"]
BLOCK_TAGS = (
    "address, article, aside, blockquote, caption, dd, details, div, dt, figcaption, footer, form, "
    "h1, h2, h3, h4, h5, h6, header, hr, li, main, nav, option, p, pre, section, summary, td, th"
)
# Placeholders that survive the collapsing of white space. They are Unicode noncharacters, so no text contains them.
PARAGRAPH_END, LINE_END, PRESERVED_SPACE = "\ufdd0", "\ufdd1", "\ufdd2"
HIDING_STYLE = re.compile(r"(?i)(?<![\w-])(?:display\s*:\s*none|visibility\s*:\s*hidden)")
SHOWING_STYLE = re.compile(r"(?i)(?<![\w-])(?:display\s*:\s*+(?!none)|visibility\s*:\s*visible)")
# Layouts set these on containers whose children override or animate them, so they hide only a childless element.
LEAF_HIDING_STYLE = re.compile(r"(?i)(?<![\w-])(?:font-size|opacity)\s*:\s*0(?![.\d])")
CSS_COMMENT, CSS_RULE = re.compile(r"(?s)/\*.*?\*/|<!--|-->"), re.compile(r"(?:\A|(?<=[{}]))([^{}]++)\{([^{}]*+)\}")
CSS_AT_RULE = re.compile(r"@[^{};]*+(?:;|\{(?:[^{}]++|\{[^{}]*+\})*+\})")


def extract_html(content: bytes | str) -> ExtractedText:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(content, encoding=isinstance(content, bytes))
    _remove_hidden_elements(page)
    page.strip_tags(INVISIBLE_TAGS)
    for block in page.css(BLOCK_TAGS):
        block.insert_before(PARAGRAPH_END)
        block.insert_after(PARAGRAPH_END)
    for line_break in page.css("br"):
        line_break.insert_after(LINE_END)
    for preformatted in reversed(page.css("pre")):  # Nested elements are replaced first.
        preformatted.replace_with(preformatted.text().replace("\n", LINE_END).replace(" ", PRESERVED_SPACE))
    text = re.sub(r"[ \t\r\n\f]+", " ", page.text())
    text = re.sub(f" ?([{PARAGRAPH_END}{LINE_END}]) ?", r"\1", text).strip(" ")
    return ExtractedText(
        join_paragraphs(text.replace(LINE_END, "\n").replace(PRESERVED_SPACE, " ").split(PARAGRAPH_END))
    )


def _remove_hidden_elements(page: "LexborHTMLParser") -> None:
    """The cascade is not evaluated: a style sheet hides an element only if none of its rules can display it."""
    from selectolax.lexbor import SelectolaxError

    style_sheet = CSS_COMMENT.sub("", "".join(style.text() for style in page.css("style")))

    def select_ids(rules: str, pattern: re.Pattern[str]) -> set[int]:
        element_ids: set[int] = set()
        for selector, declarations in CSS_RULE.findall(rules):
            if pattern.search(declarations):
                with suppress(SelectolaxError):  # A browser also ignores a rule with an invalid selector.
                    element_ids.update(element.mem_id for element in page.css(selector))
        return element_ids

    if hidden_ids := select_ids(CSS_AT_RULE.sub("", style_sheet), HIDING_STYLE):
        hidden_ids -= select_ids(style_sheet, SHOWING_STYLE)
    for element in reversed(page.css("body *" if hidden_ids else "body [style], body [hidden]")):
        style = element.attributes.get("style") or ""
        is_hidden_by_rule = element.mem_id in hidden_ids or "hidden" in element.attributes
        if (
            HIDING_STYLE.search(style)
            or (is_hidden_by_rule and not SHOWING_STYLE.search(style))
            or (LEAF_HIDING_STYLE.search(style) and not any(element.iter()))
        ):
            element.decompose()
