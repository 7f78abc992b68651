"""The likelihood of the logits extracted at one position, under a context-dependent green list.

A token's logit difference is the target's logit minus the reference's, averaged over the random prefixes. It equals an
unknown intercept for the position, plus δ if the token is green, plus noise. The noise's mean and log scale are linear
in features that do not depend on the green list, and the intercept is marginalized over a grid.

The difference after the real prefix is deliberately excluded. It would add little accuracy, and the model would then
classify as green the tokens that the target predicts better than the reference, which the text should keep.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smoothmark_attacker.estimation.tail_distribution import LOG_RANK_SLOPE
from smoothmark_attacker.estimation.token_offsets import compute_logistic_log_density
from smoothmark_attacker.greenlist.online import OnlineModel

INTERCEPT_GRID_SIZE = 33
INTERCEPT_MARGIN = 0.6  # The intercept lies between the top K's mean difference and δ below it, within this margin.
INITIAL_LOG_SCALE = -1.4  # Corresponds to a standard deviation of about 0.5.
MIN_SCALE, MAX_LOG_SCALE = 0.05, 2.0  # These keep posteriors away from 0 and 1, and prevent overflow on outliers.
# These normalize the features to a similar magnitude, so that one learning rate suits all weights.
LOGPROB_CENTER, LOGPROB_SCALE, EMBEDDING_WEIGHT = -8.0, 3.0, 0.3


class LogitFeatures(NamedTuple):
    """Features of some tokens at one position. The model takes them as tensors with a leading position dimension."""

    target_logits: np.ndarray  # [token, random prefix]
    reference_logprobs: np.ndarray  # [token, random prefix + 1]; the last column is for the real prefix.
    embeddings: np.ndarray  # [token, component]
    token_offsets: np.ndarray  # [token, 2]: the offset's posterior mean, and its variance as a fraction of the prior's.
    logit_margins: np.ndarray  # [token]: the logit above the K-th token after the real prefix, or 0 in the tail.


class LogitDifferenceModel(OnlineModel):
    """The names of the parameters `noise` and `green_odds` are part of the checkpoint format."""

    def __init__(self, prefix_count: int, component_count: int, delta: float, gamma: float) -> None:
        super().__init__()
        self.noise = nn.Linear(2 * prefix_count + 5 + component_count, 2)
        nn.init.zeros_(self.noise.weight)
        nn.init.zeros_(self.noise.bias)
        self.green_odds = nn.Parameter(torch.tensor([math.log(gamma / (1 - gamma)) + LOG_RANK_SLOPE * delta, 0.0]))
        self._delta = delta
        self._intercepts = torch.linspace(-INTERCEPT_MARGIN - delta, INTERCEPT_MARGIN, INTERCEPT_GRID_SIZE)[:, None]

    def compute_log_likelihood(self, *batch: Tensor) -> Tensor:
        return self._compute_intercept_log_likelihood(batch).logsumexp(1)

    def compute_posterior(self, features: Sequence[Tensor], top_features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return P(green) and the expected residual, each [position, token], of the tokens in `features`.

        `top_features` describes the top-K tokens at the same positions, and determines the intercept's posterior.
        """
        intercept_weights = self._compute_intercept_log_likelihood(top_features).softmax(1)[..., None]
        red_density, green_density, residuals = self._compute_log_densities(features, top_features)
        green_probability = torch.sigmoid(green_density - red_density)
        unbiased_residuals = residuals - self._delta * green_probability
        return (intercept_weights * green_probability).sum(1), (intercept_weights * unbiased_residuals).sum(1)

    def _compute_intercept_log_likelihood(self, top_features: Sequence[Tensor]) -> Tensor:
        """Return the [position, intercept] log likelihood."""
        return torch.logaddexp(*self._compute_log_densities(top_features, top_features)[:2]).sum(-1)

    def _compute_log_densities(
        self, features: Sequence[Tensor], top_features: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the joint log density if red, if green, and the residual if red, each [position, intercept, token]."""
        differences, scale = self._compute_differences(features, top_features)
        top_differences = (
            differences if features is top_features else self._compute_differences(top_features, top_features)[0]
        )
        residuals = (differences - top_differences.mean(1, keepdim=True))[:, None] - self._intercepts
        scale, logit_margins = scale[:, None], features[-1]
        log_odds = (self.green_odds[0] + self.green_odds[1] * logit_margins / LOGPROB_SCALE)[:, None]
        red = compute_logistic_log_density(residuals / scale) + F.logsigmoid(-log_odds) - scale.log()
        green = compute_logistic_log_density((residuals - self._delta) / scale) + F.logsigmoid(log_odds) - scale.log()
        return red, green, residuals

    def _compute_differences(self, features: Sequence[Tensor], top_features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logit differences minus the noise's mean, and the noise's scale, each [position, token]."""
        target, reference, embeddings, offsets, _ = features
        centered = reference - top_features[1].mean(1, keepdim=True)
        differences = target - top_features[0].mean(1, keepdim=True) - centered[..., :-1]
        contrasts = differences - differences.mean(-1, keepdim=True)
        logprobs = (
            torch.stack([reference[..., :-1].mean(-1), reference[..., -1]], -1) - LOGPROB_CENTER
        ) / LOGPROB_SCALE
        dispersion = contrasts.abs().mean(-1, keepdim=True)
        inputs = [contrasts, centered / 2, logprobs, dispersion, offsets[..., 1:], EMBEDDING_WEIGHT * embeddings]
        mean, log_scale = self.noise(torch.cat(inputs, -1)).unbind(-1)
        scale = (log_scale + INITIAL_LOG_SCALE).clamp(max=MAX_LOG_SCALE).exp() + MIN_SCALE
        return differences.mean(-1) - offsets[..., 0] - mean, scale
