"""Estimate a fixed green list from counts: relative to the reference, a green token is sampled e^δ times as often.

The two models also disagree, in two ways. Disagreement at one position is shared by all the samples there, so they
are weighted less than as many samples at different positions. Disagreement at every position never averages out, so
a token's count is negative binomial, not Poisson.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit, gammaln, logit, logsumexp

from smoothmark_attacker.state import StateField, Stateful

POSITION_VARIANCE = 1.5  # The variance of the ratio of the target's probability to the reference's, at one position.
TOKEN_VARIANCE = 0.05  # The variance of that ratio's mean over all positions.
NULL_VARIANCES = (TOKEN_VARIANCE, 0.13)  # Some unwatermarked pairs of models reach 0.13, and δ = 1 would add 0.21.
FITTED_TOKEN_COUNT = 2000  # Tokens with lower expected counts carry almost no information about γ and δ.
DELTAS = np.array([1, 1.4, 2, 2.8, 4])  # A smaller δ is indistinguishable from the disagreement between the models.
GAMMAS = np.array([0.1, 0.25, 0.5, 0.75])
SCALES = np.exp(np.linspace(-0.6, 0.6, 7))  # Whether the most frequent tokens are green rescales all other counts.


@dataclass(frozen=True)
class GreenlistParameters:
    """A green list's γ and δ. A token is sampled at `red_rate` or `green_rate` times its expected count."""

    gamma: float
    delta: float
    scale: float = 1.0

    @property
    def red_rate(self) -> float:
        return self.scale / (1 + self.gamma * float(np.expm1(self.delta)))

    @property
    def green_rate(self) -> float:
        return self.red_rate * float(np.exp(self.delta))


DEFAULT_PARAMETERS = GreenlistParameters(0.5, 2.0)  # The published schemes' defaults, used until a fit replaces them.


def compute_green_log_odds(
    counts: np.ndarray, expected: np.ndarray, parameters: GreenlistParameters, variance: float = TOKEN_VARIANCE
) -> np.ndarray:
    """Return log P(count | green) − log P(count | red) for each of `counts`, given the `expected` counts."""
    green = _compute_log_likelihood(counts, expected * parameters.green_rate, variance)
    return green - _compute_log_likelihood(counts, expected * parameters.red_rate, variance)


class TokenCounts(Stateful):
    """The [vocabulary] observed counts under one fixed green list, and the counts expected under the reference."""

    state_fields: ClassVar = {
        "tally_counts": StateField("counts"),
        "tally_expected": StateField("expected"),
        "tally_shift": StateField(
            "parameters",
            encode=lambda parameters: np.array(astuple(parameters)),
            decode=lambda values: GreenlistParameters(*values.tolist()),
        ),
    }

    def __init__(self, vocabulary_size: int) -> None:
        self.counts, self.expected = np.zeros(vocabulary_size, np.float32), np.zeros(vocabulary_size, np.float32)
        self.parameters = DEFAULT_PARAMETERS

    def compute_log_odds(self) -> np.ndarray:
        return compute_green_log_odds(self.counts, self.expected, self.parameters)

    def compute_green_probability(self) -> np.ndarray:
        return expit(self.compute_log_odds() + float(logit(self.parameters.gamma)))

    def compute_rates(self) -> np.ndarray:
        """Return each token's posterior mean ratio of observed to expected count."""
        red_rate, green_rate = self.parameters.red_rate, self.parameters.green_rate
        return red_rate + (green_rate - red_rate) * self.compute_green_probability()

    def add_samples(self, probabilities: np.ndarray, sampled_tokens: Sequence[Sequence[int]]) -> None:
        """Count the tokens sampled at each position, given the reference's [position, vocabulary] `probabilities`."""
        rates = self.compute_rates()
        for row, tokens in zip(probabilities, sampled_tokens, strict=True):
            # Mantel-Haenszel sums compare each token with all the others, at the others' estimated rates.
            baseline = row / (row @ rates)
            weights = 1 / (1 + POSITION_VARIANCE * (len(tokens) - 1) * baseline * rates)
            token_ids, counts = np.unique(tokens, return_counts=True)
            self.counts[token_ids] += weights[token_ids] * counts * (1 - baseline[token_ids] * rates[token_ids]).clip(0)
            weights[token_ids] *= 1 - counts / len(tokens)
            self.expected += len(tokens) * weights * baseline

    def fit_parameters(self) -> float:
        """Set `parameters` to their posterior mean, and return the log Bayes factor of a green list against none."""
        tokens = np.argsort(-self.expected)[:FITTED_TOKEN_COUNT]
        counts, expected = self.counts[tokens], self.expected[tokens]
        grid = [GreenlistParameters(gamma, delta, scale) for gamma in GAMMAS for delta in DELTAS for scale in SCALES]
        fits = np.array([_compute_mixture_log_likelihood(counts, expected, parameters) for parameters in grid])
        weights = np.exp(fits - logsumexp(fits))
        self.parameters = GreenlistParameters(*(weights @ list(map(astuple, grid))).tolist())
        null_fits = [
            (_compute_log_likelihood(counts, expected * scale, variance) + _compute_normalizer(counts, variance)).sum()
            - _compute_normalizer(counts, TOKEN_VARIANCE).sum()
            for scale in SCALES
            for variance in NULL_VARIANCES
        ]
        return float(logsumexp(fits, b=1 / len(fits)) - logsumexp(null_fits, b=1 / len(null_fits)))


def _compute_log_likelihood(counts: np.ndarray, means: np.ndarray, variance: float = TOKEN_VARIANCE) -> np.ndarray:
    """Return the negative binomial log likelihood, without the terms that do not depend on `means`."""
    return counts * np.log(means + 1e-30) - (counts + 1 / variance) * np.log1p(variance * means)


def _compute_normalizer(counts: np.ndarray, variance: float) -> np.ndarray:
    """Return the terms that `_compute_log_likelihood` omits and that depend on `variance`."""
    return gammaln(counts.astype(float) + 1 / variance) - gammaln(1 / variance) + counts * np.log(variance)


def _compute_mixture_log_likelihood(counts: np.ndarray, expected: np.ndarray, parameters: GreenlistParameters) -> float:
    green = _compute_log_likelihood(counts, expected * parameters.green_rate) + np.log(parameters.gamma)
    red = _compute_log_likelihood(counts, expected * parameters.red_rate) + np.log1p(-parameters.gamma)
    return float(np.logaddexp(green, red).sum())
