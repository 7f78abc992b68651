"""The text variants that a document is scored as, and each one's fraction of the false-positive rate."""

from typing import NamedTuple

from smoothmark_server.detection.parsing.markdown import build_markdown_variants
from smoothmark_server.detection.parsing.normalization import TextVariant, build_text_variants

ORIGINAL_ALPHA_FRACTION = 0.75  # for the original text, if normalization changes little of it
MAX_LIGHT_CHANGE_RATE = 0.01  # changes per character. A model's own curly quotes and line breaks cause fewer.
MARKDOWN_ALPHA_FRACTION = 0.4  # for all reconstructions together. The other variants then need 0.12 more z.
MARKDOWN_CATEGORY = "Markdown styles"


class VariantPlan(NamedTuple):
    variants: list[TextVariant]  # The first is the original text.
    alpha_fractions: list[float]  # They sum to 1 and must not depend on the key.
    change_counts: dict[str, int]


def plan_variants(text: str) -> VariantPlan:
    variants, change_counts = build_text_variants(text)
    count = len(variants)
    if count == 1 or sum(change_counts.values()) > MAX_LIGHT_CHANGE_RATE * len(text):
        fractions = [1 / count] * count
    else:
        fractions = [ORIGINAL_ALPHA_FRACTION, *[(1 - ORIGINAL_ALPHA_FRACTION) / (count - 1)] * (count - 1)]
    # Removing typesetting can join the lines of a list, so the reconstruction starts from the variant before it.
    source = next(variant for variant in reversed(variants) if variant.has_original_layout)
    if not (reconstructions := build_markdown_variants(source)):
        return VariantPlan(variants, fractions, change_counts)
    return VariantPlan(
        variants + reconstructions,
        [fraction * (1 - MARKDOWN_ALPHA_FRACTION) for fraction in fractions]
        + [MARKDOWN_ALPHA_FRACTION / len(reconstructions)] * len(reconstructions),
        change_counts | {MARKDOWN_CATEGORY: len(reconstructions)},
    )
