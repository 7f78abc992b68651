"""The operator's logprob defenses: which processing stages the logprobs include, noise and rounding."""

import numpy as np

from smoothmark_server.engine.sequence import TokenOutput
from smoothmark_server.policy import ApiPolicy
from smoothmark_shared.wire import LOGPROB_SENTINEL


class LogprobPolicy:
    def __init__(self, policy: ApiPolicy, noise_seed: int | None = None) -> None:
        self.includes_bias = policy.logprobs_mode == "processed"
        self.includes_watermark = policy.logprobs_mode != "raw"
        self._noise_std, self._decimals = policy.logprobs_noise, policy.logprobs_decimals
        # The seed must stay secret, because a client that knew it could subtract the noise.
        self._rng = np.random.default_rng(noise_seed and noise_seed % 2**64)

    def build_outputs(
        self, token_ids: np.ndarray, logprobs: np.ndarray, top_ids: np.ndarray, top_logprobs: np.ndarray
    ) -> list[TokenOutput]:
        """Return N outputs. `token_ids` and `logprobs` have the shape [N], and the other arguments [N, K]."""
        logprobs, top_logprobs = self.perturb_logprobs(logprobs), self.perturb_logprobs(top_logprobs)
        if self._noise_std:
            # A token that is also in the top K must have the same noise in both fields.
            rows, columns = np.nonzero(top_ids == token_ids[:, None])
            logprobs[rows] = top_logprobs[rows, columns]
            order = np.argsort(-top_logprobs, axis=1)
            top_ids, top_logprobs = np.take_along_axis(top_ids, order, 1), np.take_along_axis(top_logprobs, order, 1)
        return list(map(TokenOutput, token_ids.tolist(), logprobs.tolist(), top_ids.tolist(), top_logprobs.tolist()))

    def build_full_output(self, token_id: int, logprobs: np.ndarray) -> TokenOutput:
        logprobs = self.perturb_logprobs(logprobs).astype(np.float32)
        return TokenOutput(token_id, float(logprobs[token_id]), full_logprobs=logprobs)

    def perturb_logprobs(self, logprobs: np.ndarray) -> np.ndarray:
        """Add noise, round, and clip to the range of the wire format."""
        if self._noise_std:
            logprobs = logprobs + self._rng.normal(0, self._noise_std, logprobs.shape)
        if self._decimals is not None:
            logprobs = logprobs.astype(np.float64).round(self._decimals)
        return np.minimum(np.maximum(logprobs, LOGPROB_SENTINEL), 0)  # Faster than `clip` on a short row.
