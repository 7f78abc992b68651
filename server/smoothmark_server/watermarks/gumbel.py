"""Keyed Gumbel-max sampling (Aaronson): select the token that maximizes u^(1/p), for keyed uniform variates u."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.base import Watermark, WatermarkParams
from smoothmark_server.watermarks.options import ContextWidth, WatermarkOptions
from smoothmark_server.watermarks.primitives.keyed_functions import (
    HostOrDeviceArray,
    compute_blake_states,
    compute_splitmix_uniforms,
)
from smoothmark_server.watermarks.primitives.statistics import compute_gamma_tails
from smoothmark_server.watermarks.sparse_steering import SparseSteering, create_identity_steering, rank_tokens
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.triton_support import supports_triton


class GumbelMax(Watermark):
    """A subclass implements `compute_uniforms`. The score −log(1 − u) is Exp(1) under the null hypothesis."""

    null_mean = 1.0
    uses_entropy_weights = True
    # The probability that each key is used for a token, which is also that key's weight in the score.
    key_probabilities: Sequence[float] = (1.0,)
    max_probability = 1.0  # A position whose top probability exceeds this is not watermarked.
    accepts_device_tokens = False  # True if `compute_uniforms` also takes a tensor, as the keyed functions do

    def compute_uniforms(self, contexts: np.ndarray, tokens: Any) -> list[Any]:
        """Return one array of shape [token_count] per key. A single context is broadcast over all `tokens`."""
        raise NotImplementedError

    def select_context(self, tokens: Sequence[int], generated: int) -> tuple[int, ...] | None:
        """Return the context that seeds the next token, or None to sample it without the watermark."""
        return self.get_unused_context(tokens, generated)

    def steer(self, tokens: Sequence[int], generated: int, probabilities: Tensor) -> Tensor:
        context = self.select_context(tokens, generated)
        if context is None or (self.max_probability < 1 and self._exceeds_max_probability(probabilities)):
            return probabilities
        weights = probabilities.cpu().numpy()
        transformed = self._steer_candidates(np.array([context]), np.arange(len(weights)), weights)
        return torch.from_numpy(transformed).to(probabilities.device)

    @property
    def _uses_base_steer(self) -> bool:
        """Whether `steer` behaves as `GumbelMax.steer`, which the batched and sparse methods reproduce."""
        return type(self).steer is GumbelMax.steer

    def _exceeds_max_probability(self, probabilities: Tensor) -> Tensor:
        return probabilities.amax(-1) > self.max_probability * probabilities.sum(-1)

    def _steer_candidates(self, contexts: np.ndarray, token_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Give each key's probability to the token that it selects. `contexts` has one row."""
        support, transformed = (weights > 0).nonzero()[0], np.zeros(len(weights), weights.dtype)
        uniforms_by_key = self.compute_uniforms(contexts, token_ids[support])
        for key_probability, uniforms in zip(self.key_probabilities, uniforms_by_key, strict=True):
            transformed[support[(np.log(uniforms) / weights[support]).argmax()]] += key_probability
        return transformed

    def steer_batch(
        self, prefixes: Sequence[Sequence[int]], generated_counts: Sequence[int], probabilities: Tensor
    ) -> Tensor:
        device = probabilities.device
        if not (self.accepts_device_tokens and supports_triton(device) and self._uses_base_steer):
            return super().steer_batch(prefixes, generated_counts, probabilities)
        contexts = list(map(self.select_context, prefixes, generated_counts))
        is_watermarked = to_device([context is not None for context in contexts], device)
        if self.max_probability < 1:
            is_watermarked &= ~self._exceeds_max_probability(probabilities)
        uniforms_by_key = self.compute_uniforms(
            np.array([context or (0,) * self.context_width for context in contexts]),
            torch.arange(probabilities.shape[1], device=device),
        )
        row_masses = is_watermarked[:, None].to(probabilities.dtype)
        transformed = probabilities * (1 - row_masses)
        for key_probability, uniforms in zip(self.key_probabilities, uniforms_by_key, strict=True):
            selected_ids = uniforms.log_().div_(probabilities).argmax(-1, keepdim=True)
            transformed.scatter_add_(1, selected_ids, key_probability * row_masses)
        return transformed

    def create_sparse_steering(
        self, prompt: Sequence[int], logits: np.ndarray, max_bias_count: int
    ) -> SparseSteering | None:
        """A bias does not reorder the other tokens, so each key selects a biased token or its best unbiased one."""
        if self.max_probability < 1 or not self._uses_base_steer:
            return None
        if (context := self.select_context(prompt, 0)) is None:
            return create_identity_steering(logits, max_bias_count)
        contexts = np.array([context])
        rankings = [
            rank_tokens(logits - np.log(-np.log(uniforms)), 1 + max_bias_count)
            for uniforms in self.compute_uniforms(contexts, np.arange(len(logits)))
        ]
        return SparseSteering(np.concatenate(rankings), 1, partial(self._steer_candidates, contexts), False)

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return np.array(self.key_probabilities) @ -np.log1p(-np.array(self.compute_uniforms(contexts, tokens)))

    def tail_probabilities(self, total: float, count: float) -> tuple[float, float]:
        upper_tail, lower_tail = compute_gamma_tails(total, count, self.null_std**2)
        if self.null_skewness:  # A weighted sum of several keys' scores is more skewed than a gamma distribution.
            upper_tail = max(upper_tail, super().tail_probabilities(total, count)[0])
        return upper_tail, lower_tail


class GumbelOptions(WatermarkOptions):
    context_width: ContextWidth = 4


class Gumbel(GumbelMax):
    Options = GumbelOptions
    accepts_device_tokens = True

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.context_width = self.options.context_width

    def compute_uniforms(self, contexts: np.ndarray, tokens: HostOrDeviceArray) -> list[HostOrDeviceArray]:
        return [compute_splitmix_uniforms(compute_blake_states(self.params.key, contexts), tokens)]
