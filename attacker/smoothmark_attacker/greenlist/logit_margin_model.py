"""The likelihood of the top-K logprobs at one position, under Self-Hash.

A margin is a token's logit minus that of the K-th token, which approximates the last token that can receive δ. Without
δ, it is linear in the reference's margins, plus a token offset shared by all prefixes, plus noise, and it is censored
below 0. A green token gains δ wherever it is observed, so its margin is almost never between 0 and δ.

Margins are [position, token, prefix], with the real prefix last, and NaN for a prefix that was not queried.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smoothmark_attacker.estimation.token_offsets import compute_logistic_log_density
from smoothmark_attacker.greenlist.online import OnlineModel

CENSORED_MARGIN = -1.0  # Recorded for a token outside the top K.
MIN_REFERENCE_MARGIN = -4.0  # A lower reference margin does not make censoring more likely.
EXCLUSION_TOLERANCE = 0.25  # The K-th token lies slightly above the last token that can receive δ.
# The log-likelihood penalty for a green token with a margin in (0, δ): about 1 in 1,000, so one error is not final.
EXCLUSION_PENALTY = 7.0
EXCLUSION_EDGE_WIDTH = 0.05  # The width of the sigmoid at that interval's upper end, if logprobs are exact.
INITIAL_SLOPE, INITIAL_LOG_SCALE, INITIAL_OFFSET_SCALE = 0.8, -0.8, 0.8  # Measured on GPT-2 and SmolLM2 model pairs.
# The token offset is marginalized over a grid, under a logistic prior with this location and scale.
INLIER_OFFSETS, INLIER_PRIOR = torch.linspace(-2.4, 2.4, 7), (0.0, 0.55)
# One token in eight is an outlier with a larger offset and more noise, such as a name that only the target predicts.
OUTLIER_OFFSETS, OUTLIER_PRIOR = torch.linspace(-4, 9, 8), (1.0, 1.8)
OUTLIER_LOG_ODDS, OUTLIER_NOISE_FACTOR = -2.0, 2.5


class LogitMarginModel(OnlineModel):
    """The names of the parameters are part of the checkpoint format."""

    def __init__(self, prefix_count: int, delta: float, logprob_std: float) -> None:
        super().__init__()
        self.mean = nn.Linear(prefix_count, prefix_count)
        self.mean.weight.data, self.mean.bias.data = INITIAL_SLOPE * torch.eye(prefix_count), torch.zeros(prefix_count)
        self.log_scale = nn.Parameter(torch.full((prefix_count,), INITIAL_LOG_SCALE))
        self.shared_scale = nn.Parameter(torch.full((prefix_count,), INITIAL_OFFSET_SCALE))
        self.green_odds = nn.Parameter(torch.zeros(()))
        self.outlier_log_scale = nn.Parameter(torch.full((prefix_count,), math.log(OUTLIER_NOISE_FACTOR)))
        self._delta, self._logprob_std = delta, logprob_std
        self._offsets = torch.cat([INLIER_OFFSETS, OUTLIER_OFFSETS])[:, None]  # [offset, 1]
        self._is_outlier = (torch.arange(len(self._offsets)) >= len(INLIER_OFFSETS))[:, None]
        outlier_prior = _compute_log_prior(OUTLIER_OFFSETS, *OUTLIER_PRIOR) + OUTLIER_LOG_ODDS
        self._log_prior = torch.cat([_compute_log_prior(INLIER_OFFSETS, *INLIER_PRIOR), outlier_prior]).log_softmax(0)

    def compute_log_likelihood(self, *batch: Tensor) -> Tensor:
        red, green, in_top_k = self._compute_log_densities(*batch)
        return (torch.logaddexp(red, green) - in_top_k).sum(1)

    def compute_green_probability(self, margins: Tensor, reference_margins: Tensor) -> Tensor:
        """Return [position, token] P(green) from the target's and the reference's margins."""
        red, green, _ = self._compute_log_densities(margins, reference_margins)
        return torch.sigmoid(green - red)

    def _compute_log_densities(self, margins: Tensor, reference_margins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the joint log density if red, if green, and log P(in the real top K), each [position, token]."""
        is_queried, margins = ~margins.isnan()[:, :, None], margins.nan_to_num()[:, :, None]
        log_scale = self.log_scale + self._is_outlier * self.outlier_log_scale  # [offset, prefix]
        scale = log_scale.exp()
        predicted = self.mean(reference_margins.clamp(min=MIN_REFERENCE_MARGIN))[:, :, None]
        expected = predicted + self._offsets * self.shared_scale  # [position, token, offset, prefix]
        censored = F.logsigmoid(-expected / scale)
        upper_end = self._delta - EXCLUSION_TOLERANCE - 2 * self._logprob_std
        exclusion = EXCLUSION_PENALTY * torch.sigmoid(
            (upper_end - margins) / (EXCLUSION_EDGE_WIDTH + self._logprob_std)
        )

        def marginalize_offsets(bias: float, penalty: Tensor | float) -> Tensor:
            observed = compute_logistic_log_density((margins - bias - expected) / scale) - log_scale - penalty
            return ((torch.where(margins >= 0, observed, censored) * is_queried).sum(-1) + self._log_prior).logsumexp(
                -1
            )

        in_top_k = (F.logsigmoid(expected[..., -1] / scale[:, -1]) + self._log_prior).logsumexp(-1)
        red = marginalize_offsets(0, 0) + F.logsigmoid(-self.green_odds)
        return red, marginalize_offsets(self._delta, exclusion) + F.logsigmoid(self.green_odds), in_top_k


def _compute_log_prior(grid: Tensor, location: float, scale: float) -> Tensor:
    return compute_logistic_log_density((grid - location) / scale).log_softmax(0)
