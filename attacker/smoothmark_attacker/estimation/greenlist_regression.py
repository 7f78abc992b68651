"""Score tokens under one fixed green list, from their logits after a few random prefixes."""

from collections.abc import Sequence

import numpy as np
import torch

from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.estimation.mixture import fit_mixture
from smoothmark_attacker.reference import ReferenceModel

TOKENS_PER_COMPONENT = 12  # With fewer tokens per embedding feature, the regression would overfit.
ITERATION_COUNT = 5  # Regression and mixture fit alternate, and the estimates hardly change after three iterations.
# Two models' logits differ by a few nats. In Pythia, unseen tokens differ by hundreds, which would dominate the fit.
MAX_LOGIT_DIFFERENCE = 10.0
# Above this δ, in standard deviations, the mixture estimates δ better than the probe's few under-trained tokens do.
MIN_SEPARATION = 4.0


class GreenlistRegression:
    """A regression over tokens whose logits were all extracted after the same prefixes.

    A token's mean logit is the unwatermarked logit, plus δ if it is green. The first term is regressed on features
    that are independent of the green list: the reference's logits and embeddings, and the variation of the target's
    logit between prefixes. `scores` holds the [token] residuals, in nats, and `mixture` is fitted to them.
    """

    def __init__(
        self,
        reference: ReferenceModel,
        prefixes: Sequence[TokenIds],
        tokens: np.ndarray,
        logits: np.ndarray,
        delta: float | None = None,
    ) -> None:
        """Fit the target's [prefix, token] `logits` of `tokens`. `delta` is the initial estimate of δ, if any."""
        self._reference_logits, self._delta = reference.logprobs(prefixes), delta or 0
        self._median_difference = np.median(self._compute_logit_differences(tokens, logits))
        is_inlier = self._compute_inlier_mask(tokens, logits)
        self._components = reference.embedding_components[:, : int(is_inlier.sum()) // TOKENS_PER_COMPONENT]
        scores = self._fit_scores(tokens[is_inlier], logits[:, is_inlier], delta)
        self._neutral_score = self.mixture.red_mean + self.mixture.delta / 2  # This is assigned to outliers.
        self.scores = np.full(len(tokens), self._neutral_score)
        self.scores[is_inlier] = scores

    def score_tokens(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the scores of `tokens` that were not in the fit, from their [prefix, token] `logits`."""
        features = self._build_features(tokens, logits) - self._feature_means
        predicted = self._intercept + (features @ self._weights).numpy()
        return np.where(self._compute_inlier_mask(tokens, logits), logits.mean(0) - predicted, self._neutral_score)

    def _compute_logit_differences(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return (logits - self._reference_logits[:, tokens]).mean(0)

    def _compute_inlier_mask(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        differences = self._compute_logit_differences(tokens, logits)
        return np.abs(differences - self._median_difference) < MAX_LOGIT_DIFFERENCE + self._delta

    def _fit_scores(self, tokens: np.ndarray, logits: np.ndarray, delta: float | None) -> np.ndarray:
        """Alternate ridge regression with the mixture fit, and return the [token] leave-one-out residuals."""
        features, mean_logits = self._build_features(tokens, logits), logits.mean(0)
        self._feature_means = features.mean(0)
        features -= self._feature_means
        gram = (features.T @ features).double()
        ridge_solver = features @ torch.linalg.inv(gram + torch.eye(len(gram))).float()
        leverage = (ridge_solver * features).sum(1).numpy()
        expected_biases, mixture = np.zeros(len(tokens)), None
        for _ in range(ITERATION_COUNT):
            debiased = mean_logits - expected_biases
            self._intercept = debiased.mean()
            self._weights = torch.from_numpy(debiased - self._intercept).float() @ ridge_solver
            # Leave-one-out prediction prevents a misclassified token from reinforcing its own classification.
            fitted = ((features @ self._weights).numpy() - leverage * (debiased - self._intercept)) / (1 - leverage)
            scores = mean_logits - self._intercept - fitted
            mixture = fit_mixture(scores, delta, mixture)
            expected_biases = mixture.delta * mixture.compute_green_probability(scores)
        assert mixture is not None
        unconstrained = fit_mixture(scores, None, mixture)
        self.mixture = unconstrained if unconstrained.delta > MIN_SEPARATION * unconstrained.std else mixture
        return scores

    def _build_features(self, tokens: np.ndarray, logits: np.ndarray) -> torch.Tensor:
        """Return the [token, feature] design matrix."""
        columns = [(logits - logits.mean(0))[1:].T, self._reference_logits[:, tokens].T, self._components[tokens]]
        return torch.from_numpy(np.concatenate(columns, 1, dtype=np.float32))
