"""Heuristics for low-entropy text, in which a watermark is weak, so that a negative verdict says little."""

import math
import re
from functools import lru_cache

import numpy as np

from smoothmark_server.detection.parsing.markdown import is_rendered_markdown
from smoothmark_server.watermarks.primitives.contexts import extract_ngrams, hash_rows
from smoothmark_shared.models.vocabulary import Vocabulary

MIN_RELIABLE_TOKENS = 100  # A chat model's reply has z ≈ 0.4 √tokens, so it needs this many scored tokens to reach 4.
SAMPLE_TOKENS, SAMPLE_CHARACTERS = 1000, 5000
PHRASE_TOKENS = 4
MAX_REPEATED_FRACTION = 0.25  # of phrases. Prose repeats under a tenth, and a model at a low temperature loops.
CODE_LINE = re.compile(
    r"[;{}]\s*$|^\s*(?:def|class|import|from \S+ import|return|#include)\b|\w\s*[-+*]?= ?\S|\):$", re.M
)
MIN_CODE_FRACTION = 0.1  # of lines. It is low because many lines of code are comments or documentation.
MAX_CODE_LINE_LENGTH = 160
MAX_MODEL_TOKENS = 200  # the length of the prefix that an entropy model reads
LOW_SURPRISAL = 1.6  # nats per token. Human prose has about 3, and a model's output at temperature 0.2 about 1.
MAX_WEIGHTED_TOKENS = 512  # A longer text has enough evidence without the model's weights.
# A token's weight saturates at this scale of surprisal, in nats, and is mixed with its model-free weight.
SURPRISAL_SCALE, MODEL_FREE_EXPONENT, MIN_MODEL_WEIGHT = 2.0, 0.5, 0.01
SURPRISAL_CACHE_SIZE = 4096  # Each variant of a watermark weights the same texts.


class EntropyModel:
    """Measures predictability, which weights a text's tokens and identifies low-temperature text."""

    def __init__(self, name: str) -> None:
        from smoothmark_shared.models.runner import ModelRunner

        self._vocabulary, self._runner = Vocabulary(name), ModelRunner.from_pretrained(name, cache_bytes=256 << 20)
        self._get_cached_surprisals = lru_cache(SURPRISAL_CACHE_SIZE)(self._align_surprisals)

    def compute_surprisal(self, text: str) -> float:
        """Return the mean surprisal of the first tokens of `text`, in nats per token."""
        surprisals = self._compute_token_surprisals(self._vocabulary.encode(text[:SAMPLE_CHARACTERS]), MAX_MODEL_TOKENS)
        return float(surprisals.mean()) if len(surprisals) else math.inf

    def refine_weights(self, vocabulary: Vocabulary, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the model-free entropy `weights` of `ids`, with the first ones adjusted by the model's surprisal.

        The result does not depend on the key. `vocabulary` is that of `ids`, and need not be the model's.
        """
        surprisals = self._get_cached_surprisals(vocabulary, tuple(ids[:MAX_WEIGHTED_TOKENS].tolist()))
        if not (count := len(surprisals)):
            return weights
        refined = weights[:count] ** MODEL_FREE_EXPONENT * (MIN_MODEL_WEIGHT - np.expm1(-surprisals / SURPRISAL_SCALE))
        return np.concatenate([refined * weights[:count].sum() / refined.sum(), weights[count:]])

    def _align_surprisals(self, vocabulary: Vocabulary, ids: tuple[int, ...]) -> np.ndarray:
        """Return the surprisal of each of the first `ids` that fit the model, by spreading its own over characters."""
        pieces = vocabulary.decode_pieces([min(token_id, vocabulary.size - 1) for token_id in ids])
        text = "".join(pieces)
        model_ids = self._vocabulary.encode_all([text], as_prompt=False)[0]
        surprisals = self._compute_token_surprisals(model_ids, MAX_WEIGHTED_TOKENS)
        if not len(surprisals):
            return surprisals
        model_ends = [*self._vocabulary.get_token_offsets(text)[1:], len(text)][: len(surprisals) + 1]
        ends = np.cumsum([len(piece) for piece in pieces])
        # The model's first token has no prediction, so it gets the mean.
        totals = np.cumsum([0, surprisals.mean(), *surprisals])
        return np.diff(np.interp(ends[ends <= model_ends[-1]], [0, *model_ends], totals), prepend=0)

    def _compute_token_surprisals(self, ids: list[int], max_count: int) -> np.ndarray:
        """Return the surprisal of each token after the first, among the first `max_count` of `ids`."""
        ids = ids[: min(max_count, self._runner.max_length)]
        if len(ids) < 2:
            return np.zeros(0)
        logprobs = self._runner.compute_last_logits(ids[:-1], len(ids) - 1).log_softmax(-1)
        return -logprobs[range(len(ids) - 1), ids[1:]].double().cpu().numpy()


def find_low_entropy_causes(
    text: str, ids: np.ndarray, tokens_scored: int, model: EntropyModel | None
) -> tuple[str, ...]:
    phrases = hash_rows(extract_ngrams([ids[:SAMPLE_TOKENS]], PHRASE_TOKENS - 1, PHRASE_TOKENS - 1)).tolist()
    lines = [line for line in text[:SAMPLE_CHARACTERS].splitlines() if line.strip()]
    code_line_count = sum(len(line) < MAX_CODE_LINE_LENGTH and bool(CODE_LINE.search(line)) for line in lines)
    is_repetitive = len(set(phrases)) < (1 - MAX_REPEATED_FRACTION) * len(phrases)
    causes = {
        "short": (len(ids) if is_repetitive else tokens_scored) < MIN_RELIABLE_TOKENS,
        "repetitive": is_repetitive,
        "code": code_line_count > max(1, MIN_CODE_FRACTION * len(lines)),
        "predictable": model is not None and model.compute_surprisal(text) < LOW_SURPRISAL,
        "markdown": is_rendered_markdown(text),
    }
    return tuple(cause for cause, is_present in causes.items() if is_present)
