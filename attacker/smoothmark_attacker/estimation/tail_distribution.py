"""Estimate the part of a next-token distribution that lies outside the top K."""

from dataclasses import replace

import numpy as np

from smoothmark_attacker.logit_extraction import TopLogprobs

LOG_RANK_SLOPE = 0.8  # Near the K-th token, the rank grows by a factor of about e^0.8 for each nat of logprob.
# Self-Hash biases the top 40 tokens, and up to 20 more if the request bans the top K before the watermark applies.
BIASED_RANK_COUNT = 50
RESCALING_STEPS = 3  # Each step redistributes the mass that clipping removed, and little remains after three.
BOUNDARY_TOKEN_COUNT = 3  # The errors of this many noisy logprobs partly cancel.
MAX_TAIL_MASS = 0.9  # The top K keep some probability even under a bad estimate.


def estimate_tail_distribution(top_logprobs: TopLogprobs, weights: np.ndarray) -> np.ndarray:
    """Return [vocabulary] probabilities proportional to `weights`, which are 0 in the top K.

    They sum to about the tail mass, and none exceeds the probability of the K-th token.
    """
    tail = weights + np.float32(1e-20)
    tail[top_logprobs.tokens] = 0
    for _ in range(RESCALING_STEPS):
        tail *= top_logprobs.tail_mass / (float(tail.sum()) + 1e-20)
        np.minimum(tail, np.exp(top_logprobs.logprobs.min(), dtype=np.float32), out=tail)
    return tail


def with_estimated_tail(top_logprobs: TopLogprobs, reference_logprobs: np.ndarray) -> TopLogprobs:
    """Estimate the tail mass of noisy logprobs, from the reference's ratio of tail mass to the last top-K tokens'."""
    top_k = len(top_logprobs.tokens)
    boundary_count = min(BOUNDARY_TOKEN_COUNT, top_k)
    descending = np.sort(np.exp(reference_logprobs))[::-1]
    ratio = descending[top_k:].sum() / descending[top_k - boundary_count : top_k].sum()
    tail_mass = ratio * np.exp(top_logprobs.logprobs[-boundary_count:]).sum()
    return replace(top_logprobs, estimated_tail_mass=float(min(MAX_TAIL_MASS, tail_mass)))


def estimate_min_biased_logprob(top_logprobs: TopLogprobs, delta: float, gamma: float) -> float:
    """Return the logprob midway between the green tokens that Self-Hash has biased and those that it has not."""
    log_rank_ratio = np.log(BIASED_RANK_COUNT / len(top_logprobs.tokens)) + np.log1p(
        gamma * np.expm1(LOG_RANK_SLOPE * delta)
    )
    return float(top_logprobs.logprobs.min() - log_rank_ratio / LOG_RANK_SLOPE + delta / 2)
