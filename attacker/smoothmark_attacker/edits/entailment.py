"""Natural language inference: whether a premise entails or contradicts a hypothesis. The model is for English."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from smoothmark_shared.models.fast_layers import can_optimize_layers, optimize_layers
from smoothmark_shared.models.loading import translate_load_errors

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-small"
MAX_PAIR_TOKENS, BATCH_SIZE = 512, 16
CACHED_PAIR_COUNT = 65_536  # The measurement after a rewrite classifies the pairs that the rewrite selected.


class Inference(NamedTuple):
    """The probabilities of the model's three labels."""

    entailment: float
    neutral: float
    contradiction: float

    @property
    def is_entailed(self) -> bool:
        return self.entailment == max(self)

    @property
    def is_contradicted(self) -> bool:
        return self.contradiction == max(self)


_inference_cache: LRUCache[tuple[str, str], Inference] = LRUCache(CACHED_PAIR_COUNT)


@cache
def load_classifier() -> tuple[Any, Any]:
    """Return the tokenizer and the model."""
    with translate_load_errors(ENTAILMENT_MODEL):
        model = AutoModelForSequenceClassification.from_pretrained(ENTAILMENT_MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(ENTAILMENT_MODEL)
    if can_optimize_layers(model.eval().requires_grad_(False)):
        optimize_layers(model)
    return tokenizer, model


def classify_pairs(pairs: Sequence[tuple[str, str]]) -> list[Inference]:
    """Classify each (premise, hypothesis). The model is not loaded if every pair is cached."""
    results = {pair: _inference_cache[pair] for pair in pairs if pair in _inference_cache}
    # Sorting by length minimizes the padding in a batch.
    missing = sorted(set(pairs) - results.keys(), key=lambda pair: (len(pair[0]) + len(pair[1]), pair))
    for start in range(0, len(missing), BATCH_SIZE):
        tokenizer, model = load_classifier()
        batch = missing[start : start + BATCH_SIZE]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=MAX_PAIR_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            probabilities = model(**inputs).logits.softmax(-1)
        columns = [model.config.label2id[label] for label in Inference._fields]
        for pair, row in zip(batch, probabilities[:, columns].tolist(), strict=True):
            results[pair] = _inference_cache[pair] = Inference(*row)
    return [results[pair] for pair in pairs]
