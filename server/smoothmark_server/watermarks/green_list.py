"""Watermarks that add δ to the logits of a keyed fraction γ of the vocabulary (the green list)."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smoothmark_server.watermarks.base import Watermark, WatermarkParams
from smoothmark_server.watermarks.primitives.permutations import run_in_slices
from smoothmark_server.watermarks.primitives.statistics import compute_binomial_tails
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.triton_support import supports_triton

GREEN_LIST_CACHE_SIZE = 1024  # 50 MB for GPT-2's vocabulary


class GreenListWatermark(Watermark):
    """A subclass implements `green_list`. If the logits are wider than `vocab_size`, the extra ids are red."""

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.null_mean, self.null_std = params.gamma, (params.gamma * (1 - params.gamma)) ** 0.5
        self.green_count = int(params.gamma * params.vocab_size)
        self._get_cached_green_list = lru_cache(GREEN_LIST_CACHE_SIZE)(self.green_list)

    def green_list(self, context: tuple[int, ...]) -> np.ndarray:
        """Return the green-list mask, shape [vocab_size], for the previous `context_width` token ids."""
        raise NotImplementedError

    def canonicalize_contexts(self, contexts: np.ndarray) -> np.ndarray:
        """Map contexts that share a green list to one representative, so that it is computed and counted once."""
        return contexts

    @property
    def min_prefix_length(self) -> int:
        """The length of the shortest prefix that is watermarked."""
        return self.context_width

    def mark(self, prefixes: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        rows = [row for row, prefix in enumerate(prefixes) if len(prefix) >= self.min_prefix_length]
        if not rows:
            return logits.clone()
        contexts = [tuple(prefixes[row][len(prefixes[row]) - self.context_width :]) for row in rows]
        if len(rows) == len(prefixes):
            return self._bias_green_tokens(contexts, logits)
        indices = to_device(rows, logits.device)
        return logits.index_copy(0, indices, self._bias_green_tokens(contexts, logits[indices]))

    def _bias_green_tokens(self, contexts: Sequence[tuple[int, ...]], logits: Tensor) -> Tensor:
        """Add δ to each row's green logits, given the row's context."""
        masks, device = None, logits.device
        if self.context_width == 0:
            contexts = contexts[:1]  # The one mask is broadcast.
        elif supports_triton(device):
            masks = self._compute_device_masks(np.array(contexts, np.int64), device)
        if masks is None:
            masks = to_device(np.array(list(map(self._get_cached_green_list, contexts)), np.uint8), device)
        masks = masks[:, : self.params.vocab_size]
        if masks.shape[1] != logits.shape[1]:
            masks = F.pad(masks, (0, logits.shape[1] - masks.shape[1]))
        return logits.add(masks, alpha=self.params.delta)

    def _compute_device_masks(self, contexts: np.ndarray, device: torch.device) -> Tensor | None:
        """Return the `green_list` of each context from a GPU kernel, [context_count, vocab_size], or None."""
        return None

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        scores, contexts = np.zeros(len(tokens)), self.canonicalize_contexts(contexts)
        groups = _group_equal_rows(contexts)

        def score_groups(group_slice: slice) -> None:
            for rows in groups[group_slice]:
                valid_rows = rows[tokens[rows] < self.params.vocab_size]
                scores[valid_rows] = self._get_cached_green_list(tuple(contexts[rows[0]].tolist()))[tokens[valid_rows]]

        run_in_slices(score_groups, len(groups))
        return scores

    def ngram_ids(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return super().ngram_ids(self.canonicalize_contexts(contexts), tokens)

    @property
    def has_bernoulli_scores(self) -> bool:
        """False if a subclass declares the `null_mean` and `null_std` of a `score` that is not binary."""
        return math.isclose(self.null_std**2, self.null_mean * (1 - self.null_mean), rel_tol=0.01)

    def tail_probabilities(self, total: float, count: float) -> tuple[float, float]:
        if self.has_bernoulli_scores:
            return compute_binomial_tails(total, count, self.null_mean)
        return super().tail_probabilities(total, count)


class ProcessorWatermark(GreenListWatermark):
    """Serves a transformers logits processor. The green list is the tokens that it biases, given uniform logits."""

    reads_logits = True

    def __init__(
        self, params: WatermarkParams, processor: Callable[[Tensor, Tensor], Tensor], context_width: int
    ) -> None:
        super().__init__(params)
        self._processor, self.context_width = processor, context_width

    def mark(self, prefixes: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        # The processor runs on the CPU, as in detection, because its random numbers can differ between devices.
        rows = zip(prefixes, logits.to("cpu", copy=True).split(1), strict=True)
        return torch.cat([self._processor(torch.tensor([prefix]), row) for prefix, row in rows]).to(logits.device)

    def green_list(self, context: tuple[int, ...]) -> np.ndarray:
        biased_logits = self.mark([context or (0,)], torch.zeros(1, self.params.vocab_size))[0]
        return (biased_logits > biased_logits.min()).numpy()


def _group_equal_rows(matrix: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each distinct row of `matrix`."""
    order = np.lexsort(matrix.T) if matrix.shape[1] else np.arange(len(matrix))
    return np.split(order, np.flatnonzero(np.diff(matrix[order], axis=0).any(1)) + 1) if len(matrix) else []
