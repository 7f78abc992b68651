"""Checking an external scheme's p-values on random token ids and on human text, and inferring their resolution."""

import time
from collections.abc import Iterable
from pydoc_data.topics import topics
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy import special

from smoothmark_server.watermarks.external.watermark import ExternalWatermark, LogitsReply
from smoothmark_shared.errors import InputError

TEXT_TOKENS = 64
MIN_TEXTS, MAX_TEXTS = 10, 64  # For each of the two kinds of text.
TIME_BUDGET_SECONDS = 2.0  # For each kind. A slow detector is tested on `MIN_TEXTS` only.
REJECTION_P_VALUE = 1e-9
HUMAN_SAMPLE_CHARACTERS = 60_000
# One key biases a valid detector on human text, so this check refuses only gross errors. An audit measures the rate.
HUMAN_FLAG_P_VALUE, MAX_HUMAN_FLAGGED_FRACTION = 1e-4, 0.25
MAX_DENOMINATOR = 100_000  # A finer resolution reaches the default false-positive rate.
# The chance that this many continuous p-values fit any denominator is about 2 in a million.
MIN_DISTINCT_VALUES, LATTICE_TOLERANCE = 4, 1e-3

# For each class, the `min_p_value` of each validated set of parameters. An audit builds one watermark many times.
validated_schemes: WeakKeyDictionary[type, dict[tuple[object, ...], float]] = WeakKeyDictionary()


def validate_external_scheme(watermark: ExternalWatermark) -> None:
    """Raise InputError for an invalid processor or detector, and otherwise set `min_p_value`."""
    params, results = watermark.params, validated_schemes.setdefault(type(watermark), {})
    tokenizer = params.vocabulary and params.vocabulary.name
    cache_key = (params.key, params.gamma, params.delta, params.vocab_size, repr(list(watermark.options)), tokenizer)
    if cache_key not in results:
        _check_processor(watermark)
        results[cache_key] = _check_detector(watermark)
    watermark.min_p_value = results[cache_key]


def infer_resolution(p_values: np.ndarray) -> float:
    """Return 1/N for the smallest N of which all `p_values` are fractions, as in a permutation test, or else 0."""
    values = np.unique(p_values[(p_values > 0.01) & (p_values < 0.99)])
    if len(values) < MIN_DISTINCT_VALUES:
        return 0.0
    denominators = np.arange(2, MAX_DENOMINATOR + 1)
    for value in values:
        numerators = value * denominators
        denominators = denominators[np.abs(numerators - numerators.round()) < LATTICE_TOLERANCE]
    return 1 / int(denominators[0]) if len(denominators) else 0.0


def _check_processor(watermark: ExternalWatermark) -> None:
    vocabulary = watermark.params.vocabulary
    logits = torch.zeros(vocabulary.size if vocabulary else watermark.params.vocab_size)
    with torch.inference_mode():
        LogitsReply(watermark, 0).process_logits(list(range(min(16, len(logits)))), 0, logits.log_softmax(-1))


def _check_detector(watermark: ExternalWatermark) -> float:
    """Return the smallest p-value that the detector can return, or 0 if no limit is known."""
    name, vocabulary = type(watermark).__name__, watermark.params.vocabulary
    if watermark.min_p_value is not None and not 0 <= watermark.min_p_value < 1:
        raise InputError(f"{name}.min_p_value must be in [0, 1), got {watermark.min_p_value}")
    id_count = min(
        watermark.params.vocab_size, vocabulary.tokenizer_size if vocabulary else watermark.params.vocab_size
    )
    random_texts = np.random.default_rng(0).integers(id_count, size=(MAX_TEXTS, TEXT_TOKENS)).tolist()
    random_p_values = _compute_p_values(watermark, random_texts)
    human_p_values = _compute_p_values(watermark, _sample_human_texts(watermark))
    min_p_value = watermark.min_p_value
    if min_p_value is None:
        min_p_value = infer_resolution(np.concatenate([random_p_values, human_p_values]))
    # Fisher's method. A test that divides a count by its number of permutations returns 0 for a finite tail.
    statistic = -special.xlogy(1, np.maximum(random_p_values, min_p_value)).sum()
    if special.gammaincc(len(random_p_values), statistic) < REJECTION_P_VALUE:
        raise InputError(
            f"the watermark {name!r} is refused, because compute_p_value is too small on {len(random_p_values)} "
            f"texts of random token ids: the median is {np.median(random_p_values):.2g}, and the minimum "
            f"{random_p_values.min():.2g}. Without the watermark, P(p ≤ x) must be at most x"
        )
    level, text_count = max(HUMAN_FLAG_P_VALUE, min_p_value), len(human_p_values)
    flagged_count = int((human_p_values <= level * (1 + 1e-6)).sum())
    if (
        flagged_count > MAX_HUMAN_FLAGGED_FRACTION * text_count
        and special.bdtrc(flagged_count - 1, text_count, level) < REJECTION_P_VALUE
    ):
        raise InputError(
            f"the watermark {name!r} is refused, because compute_p_value is at most {level:.2g} on {flagged_count} "
            f"of {text_count} human texts. A common cause is counting a repeated token or n-gram more than once"
        )
    return min_p_value


def _sample_human_texts(watermark: ExternalWatermark) -> list[list[int]]:
    if (vocabulary := watermark.params.vocabulary) is None:
        return []
    words = " ".join(topics.values())[:HUMAN_SAMPLE_CHARACTERS].split()
    prose = " ".join(word for word in words if word.strip(".,;:").isalpha())  # Omits tables and grammar rules.
    ids = vocabulary.encode(prose, as_prompt=False)
    starts = range(0, len(ids) - TEXT_TOKENS, max(TEXT_TOKENS, len(ids) // MAX_TEXTS))
    return [ids[start : start + TEXT_TOKENS] for start in starts[:MAX_TEXTS]]


def _compute_p_values(watermark: ExternalWatermark, texts: Iterable[list[int]]) -> np.ndarray:
    deadline, p_values = time.monotonic() + TIME_BUDGET_SECONDS, list[float]()
    for token_ids in texts:
        if len(p_values) >= MIN_TEXTS and time.monotonic() > deadline:
            break
        p_values.append(watermark.get_p_value(token_ids))
    return np.array(p_values)
