"""Decides whether SWEET watermarked a position, which it does only if the entropy there exceeds a threshold.

The observed entropy is not enough, because adding δ to a dominant green token lowers it. The top K is: at a watermarked
position its green tokens are δ higher relative to the reference than its red tokens, and there are more of them.
"""

import numpy as np

from smoothmark_attacker.estimation.tail_distribution import LOG_RANK_SLOPE
from smoothmark_attacker.greenlist.base import DecodingStep

ENTROPY_MARGIN = 0.7  # In nats. The probe gives only a lower bound on the threshold.
LOGIT_DIFFERENCE_STD = 1.0  # The standard deviation of the target's logit minus the reference's, in prose.


def is_position_watermarked(
    step: DecodingStep, green_probability: np.ndarray, delta: float, gamma: float, entropy_gate: float
) -> bool:
    """Run a likelihood-ratio test on the top-K tokens, given their `green_probability` and the threshold in nats."""
    top = step.top_logprobs
    min_entropy = -np.exp(top.logprobs) @ top.logprobs - top.tail_mass * top.logprobs.min()
    if min_entropy > entropy_gate + ENTROPY_MARGIN:
        return True
    differences = top.logprobs - step.reference_logprobs[top.tokens]
    contrast, log_enrichment = green_probability - green_probability.mean(), LOG_RANK_SLOPE * delta
    logit_term = (delta * contrast @ differences - delta**2 * contrast @ contrast / 2) / LOGIT_DIFFERENCE_STD**2
    count_term = log_enrichment * green_probability.sum() - len(top.tokens) * np.log1p(gamma * np.expm1(log_enrichment))
    return bool(logit_term + count_term > 0)
