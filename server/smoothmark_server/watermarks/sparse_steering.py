"""What a sampling watermark caches for one prompt, so that a biased request needs no pass over the vocabulary."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class SparseSteering(NamedTuple):
    """`Watermark.steer` for one prompt, restricted to the tokens that can affect its result under a logit bias.

    Those are the biased tokens, and the first `candidate_count` unbiased tokens in each row of `ranked_ids`.
    """

    ranked_ids: np.ndarray  # [ranking_count, candidate_count + the maximum number of biased tokens]
    candidate_count: int
    # Maps the ids and probabilities of those tokens to new probabilities, or to None if it needs the full vocabulary.
    steer_candidates: Callable[[np.ndarray, np.ndarray], np.ndarray | None]
    retains_other_tokens: bool = True  # If false, the other tokens get probability 0.
    min_probability: float = 0.0  # A ranking is read only up to its first unbiased token with less than this.


def rank_tokens(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the ids of the `count` highest scores in descending order, [1, count]. Ties are ordered by id."""
    token_ids = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    return token_ids[None, np.lexsort((token_ids, -scores[token_ids]))]


def create_identity_steering(logits: np.ndarray, max_bias_count: int) -> SparseSteering:
    """Return the steering of a position that is not watermarked."""
    return SparseSteering(rank_tokens(logits, 1 + max_bias_count), 1, lambda _, probabilities: probabilities)
