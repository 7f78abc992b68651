"""Samples human texts, and summarizes the detector's false positives on them."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from smoothmark_audit import models
from smoothmark_audit.results.metrics import HumanResult
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_audit.scoring.text_scorer import RateFlags
from smoothmark_server.detection.p_value_test import get_external_scheme
from smoothmark_shared.models.sampling import create_rng
from smoothmark_shared.text_files import HUMAN_TEXT_FIELDS, read_rows, select_fields

MAX_PASSAGES = 400  # Enough to bound a true rate of 1% below 5%, and few enough to score in about two seconds.
MAX_EXTERNAL_PASSAGES = 120  # An external detector can take a second per text. One flag still bounds the rate below 5%.
# The fraction of a paragraph that is letters or spaces. Tables and grammar rules fall below it.
MIN_LETTER_FRACTION = 0.85
BIN_WIDTH = 0.5  # In units of z.


def load_human_texts(scenario: Scenario) -> list[str]:
    if not scenario.human_texts:
        return []
    return [
        row.text for row in read_rows(Path(scenario.human_texts), select_fields(scenario.text_field, HUMAN_TEXT_FIELDS))
    ]


def sample_human_passages(scenario: Scenario, private_seed: int) -> list[list[int]]:
    """Return the token ids of human passages of at most `scenario.max_tokens` tokens.

    The scores of known texts would help to test a candidate key. The built-in passages, and under a running endpoint's
    key also the provided ones, therefore start at offsets that derive from `private_seed`.
    """
    vocabulary, length, rng = models.load_target_vocabulary(scenario), scenario.max_tokens, create_rng(private_seed)
    if scenario.human_texts:
        texts = vocabulary.encode_all(load_human_texts(scenario), as_prompt=False)
        starts = [rng.integers(max(0, len(ids) - length) + 1) if scenario.url else 0 for ids in texts]
        return [ids[start : start + length] for ids, start in zip(texts, starts, strict=True)]
    ids = vocabulary.encode(_load_python_manual(), as_prompt=False)
    count = min(
        MAX_EXTERNAL_PASSAGES if get_external_scheme(models.load_watermark(scenario)) else MAX_PASSAGES,
        len(ids) // length,
    )
    # The passages never overlap, and the gaps between them have random lengths.
    offsets = np.sort(rng.integers(len(ids) - count * length + 1, size=count)) + length * np.arange(count)
    return [ids[start : start + length] for start in offsets]


@cache
def _load_python_manual() -> str:
    """Return the prose of Python's bundled language reference, without the paragraphs that its topics repeat."""
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    prose = (
        paragraph
        for paragraph in paragraphs
        if paragraph and len(re.findall(r"[A-Za-z ]", paragraph)) >= MIN_LETTER_FRACTION * len(paragraph)
    )
    return "\n\n".join(dict.fromkeys(prose))


def build_human_result(
    scenario: Scenario, scores_by_key: Sequence[Sequence[tuple[float, RateFlags]]]
) -> HumanResult | None:
    groups = [key_index for key_index, scores in enumerate(scores_by_key) for _ in scores]
    z = np.array([z for scores in scores_by_key for z, _ in scores])
    flagged, by_default = (
        intervals.estimate_proportion([flags[rate_index] for scores in scores_by_key for _, flags in scores], groups)
        for rate_index in (0, 1)
    )
    if flagged is None or by_default is None:
        return None
    edges = BIN_WIDTH * np.arange(np.floor(z.min() / BIN_WIDTH), np.floor(z.max() / BIN_WIDTH) + 2)
    return HumanResult(
        origin=Path(scenario.human_texts).name if scenario.human_texts else "Python's manual",
        tokens_each=scenario.max_tokens,
        flagged=flagged,
        flagged_by_default=by_default,
        edges=edges.tolist(),
        counts=np.histogram(z, edges)[0].tolist(),
    )
