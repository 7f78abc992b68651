"""A two-component mixture of token scores, in which the green component lies δ above the red one."""

from dataclasses import astuple, dataclass

import numpy as np
from scipy.special import expit

MAX_SAMPLE_SIZE = 4000  # More scores hardly improve a fit of four parameters.
MAX_STEPS, TOLERANCE = 300, 1e-6  # At this tolerance, rounding errors in the scores do not change generated texts.
MIN_SCALE = 1e-3  # Noise-free scores would otherwise shrink the scale to 0.
MIN_COMPONENT_WEIGHT = 0.018  # This is positive, but below one in the 39 under-trained tokens.
INITIAL_GAMMAS = (0.25, 0.5, 0.75)  # The likelihood has several local maxima, so the best of these fits is used.
INITIAL_SEPARATION = 8  # δ divided by the scale starts high, so that the components do not collapse into one.
LOGISTIC_STD = np.pi / 3**0.5  # The standard deviation at a scale of 1.


@dataclass(frozen=True)
class LogisticMixture:
    """The components are logistic because differences between models have heavier tails than a normal distribution."""

    red_mean: float
    delta: float
    gamma: float  # The weight of the green component.
    scale: float

    @property
    def std(self) -> float:
        return self.scale * LOGISTIC_STD

    def compute_green_probability(self, scores: np.ndarray, scale_factor: float | np.ndarray = 1.0) -> np.ndarray:
        """Return P(green) for each score. `scale_factor` multiplies the scale, for scores noisier than those fitted."""
        red, green = self._compute_log_joint(scores, self.scale * scale_factor)
        return expit(green - red)

    def compute_log_likelihood(self, scores: np.ndarray) -> float:
        log_joint = self._compute_log_joint(scores, self.scale)
        return float(np.logaddexp(*log_joint).sum() - len(scores) * np.log(self.scale))

    def _compute_log_joint(self, scores: np.ndarray, scale: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log P(score, red) and log P(score, green), without the term −log(scale)."""
        z = (scores - self.red_mean) / scale
        return (
            _compute_log_density(z) + np.log1p(-self.gamma),
            _compute_log_density(z - self.delta / scale) + np.log(self.gamma),
        )


def fit_mixture(
    scores: np.ndarray, delta: float | None = None, start: LogisticMixture | None = None
) -> LogisticMixture:
    """Fit 1-D `scores` by maximum likelihood. `delta` fixes δ, and `start` replaces the default initializations."""
    scores = scores[:: -(-len(scores) // MAX_SAMPLE_SIZE)].astype(np.float64)
    initial_delta = max(2 * scores.std(), MIN_SCALE) if delta is None else delta
    scale = max(initial_delta or 2 * scores.std(), MIN_SCALE) / INITIAL_SEPARATION
    defaults = [
        LogisticMixture(scores.mean() - gamma * initial_delta, initial_delta, gamma, scale) for gamma in INITIAL_GAMMAS
    ]
    fits = (_run_expectation_maximization(scores, initial, delta) for initial in ([start] if start else defaults))
    return max(fits, key=lambda fit: fit.compute_log_likelihood(scores))


def compute_mixture_gain(scores: np.ndarray, mixture: LogisticMixture) -> float:
    """Return the log likelihood per score that `mixture` gains over a single component."""
    gain = mixture.compute_log_likelihood(scores) - fit_mixture(scores, 0.0).compute_log_likelihood(scores)
    return gain / len(scores)


def _compute_log_density(z: np.ndarray) -> np.ndarray:
    return -np.abs(z) - 2 * np.log1p(np.exp(-np.abs(z)))


def _run_expectation_maximization(scores: np.ndarray, mixture: LogisticMixture, delta: float | None) -> LogisticMixture:
    """EM is used because its result is continuous in `scores`, which keeps the texts of a seed reproducible."""
    for _ in range(MAX_STEPS):
        green_probability = mixture.compute_green_probability(scores)
        z = np.abs((scores - mixture.red_mean - [[0], [mixture.delta]]) / mixture.scale) + 1e-9  # [component, score]
        # A logistic variable is a normal one with a random precision, whose expectation is tanh(z / 2) / z.
        weights = np.stack([1 - green_probability, green_probability]) * np.tanh(z / 2) / z + 1e-12
        means = weights @ scores / weights.sum(1)
        new_delta = max(0.0, means[1] - means[0]) if delta is None else delta
        red_mean = np.average(means - [0, new_delta], weights=weights.sum(1))
        scale = np.sqrt((weights * (scores - red_mean - [[0], [new_delta]]) ** 2).sum() / len(scores))
        gamma = np.clip(green_probability.mean(), MIN_COMPONENT_WEIGHT, 1 - MIN_COMPONENT_WEIGHT)
        previous = mixture
        mixture = LogisticMixture(float(red_mean), float(new_delta), float(gamma), max(float(scale), MIN_SCALE))
        if np.allclose(astuple(previous), astuple(mixture), rtol=0, atol=TOLERANCE):
            break
    return mixture
