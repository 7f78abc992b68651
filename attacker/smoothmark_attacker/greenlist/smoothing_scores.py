"""Phase I of the paper's smoothing attack: Equations 3 and 4."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from scipy.stats import rankdata

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.state import StateRecord

PREFIX_BATCH_SIZE = 50


class TokenScores(StateRecord):
    """The result of `infer`: two [vocabulary] arrays, which are higher for green tokens."""

    scores: np.ndarray
    confidences: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> Self:
        return cls(scores=scores, confidences=compute_confidences(scores))


def compute_relative_positions(logprobs: np.ndarray, normalization: str) -> np.ndarray:
    """Normalize each row of [prefix, vocabulary] `logprobs`: to ranks in [0, 1] for "rank", else to z-scores."""
    if normalization == "rank":
        ranks = np.empty(logprobs.shape, np.float32)
        np.put_along_axis(ranks, logprobs.argsort(1), np.linspace(0, 1, logprobs.shape[1])[None], 1)
        return ranks
    return (logprobs - logprobs.mean(1, keepdims=True)) / logprobs.std(1, keepdims=True)


def compute_inference_scores(
    attack: Attack, prefixes: Sequence[TokenIds], advance: Callable[[int], None] = lambda logit_count: None
) -> np.ndarray:
    """Equation 3: return each token's relative position under the target minus the reference, averaged over `prefixes`.

    `advance` is called with the number of logits in each extracted batch.
    """
    total, normalization = np.zeros(attack.vocabulary.size), attack.settings.position
    for start in range(0, len(prefixes), PREFIX_BATCH_SIZE):
        batch = prefixes[start : start + PREFIX_BATCH_SIZE]
        target_positions = compute_relative_positions(attack.whole(batch, advance), normalization)
        total += (target_positions - compute_relative_positions(attack.reference.logprobs(batch), normalization)).sum(0)
    return (total / len(prefixes)).astype(np.float32)


def compute_confidences(scores: np.ndarray) -> np.ndarray:
    """Equation 4: return, for each token, the fraction of tokens whose score is no higher."""
    return (rankdata(scores, "max") / len(scores)).astype(np.float32)
