"""Green lists that are the first γV entries of a seeded `torch.randperm`. The schemes differ only in their seeds."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.base import SHORT_SEED_WEAKNESS, WatermarkParams
from smoothmark_server.watermarks.green_list import GreenListWatermark
from smoothmark_server.watermarks.options import GreenListOptions, WatermarkOptions
from smoothmark_server.watermarks.primitives.contexts import hash_rows
from smoothmark_server.watermarks.primitives.cuda_permutations import create_permutations
from smoothmark_server.watermarks.primitives.self_hash import SelfHasher
from smoothmark_server.watermarks.primitives.statistics import build_greenlist_report
from smoothmark_server.watermarks.variants import Variant, list_device_variants
from smoothmark_shared.models.transfer import to_device

SEED_MODULUS = 2**64 - 1  # as in Kirchenbauer et al.'s code and in transformers


class PermutationWatermark(GreenListWatermark):
    Options: ClassVar[type[WatermarkOptions]] = GreenListOptions
    seeded_by_token = False  # True if the candidate token is part of the seed (self-hashing)
    top_candidate_count: int | None = None  # If set, only this many of the most likely tokens can be biased.
    self_hasher: SelfHasher  # Required with `top_candidate_count`.
    hash_table_size = 0  # the size of the permutation that hashes ids, if `generator_device` creates one

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.permutations = create_permutations(
            self.options.generator_device, params.vocab_size, self.options.generator_threads
        )

    def list_variants(self) -> list[Variant]:
        is_third_party = bool(self.options.field_aliases)
        return (
            list_device_variants(self.options, self.params.vocab_size, self.hash_table_size) if is_third_party else []
        )

    def compute_seeds(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the uint64 seed of each token's green list, shape [token_count]. The arguments are as in `score`."""
        raise NotImplementedError

    def green_list(self, context: tuple[int, ...]) -> np.ndarray:
        if self.seeded_by_token:
            tokens = np.arange(self.params.vocab_size)
            return self.score(np.tile(np.array(context, np.int64), (len(tokens), 1)), tokens) > 0
        (seed,) = self.compute_seeds(np.array([context], np.int64), np.zeros(1, np.int64)).tolist()
        return self.permutations.get_prefix_mask(seed, self.green_count)

    def _compute_device_masks(self, contexts: np.ndarray, device: torch.device) -> Tensor | None:
        if self.seeded_by_token or type(self).green_list is not PermutationWatermark.green_list:
            return None
        seeds = self.compute_seeds(contexts, np.zeros(len(contexts), np.int64))
        return self.permutations.compute_batch_masks(seeds, self.green_count, device)

    def _bias_green_tokens(self, contexts: Sequence[tuple[int, ...]], logits: Tensor) -> Tensor:
        if self.top_candidate_count is None:
            return super()._bias_green_tokens(contexts, logits)
        candidates = logits.topk(min(self.top_candidate_count, logits.shape[1])).indices
        seeds = self.self_hasher.compute_batch_seeds(to_device(np.array(contexts, np.int64), logits.device), candidates)
        is_green = self.permutations.compute_batch_memberships(seeds, candidates, self.green_count)
        return logits.scatter_add(1, candidates, is_green.to(logits.dtype) * self.params.delta)

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        seeds = self.compute_seeds(contexts, tokens)
        return self.permutations.is_in_prefix(seeds, tokens, self.green_count).astype(float)

    def ngram_ids(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        # Many n-grams share a seed. Under Self-Hash, a token with the smallest hash has one seed in every context.
        seeds = self.compute_seeds(contexts, tokens) & np.uint64(self.permutations.seed_mask)
        return hash_rows(np.column_stack([seeds.astype(np.int64), tokens]))

    def compute_native_report(self, ids: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, Any] | None:
        return build_greenlist_report(scores, weights, self.params.gamma, self.options.z_threshold)

    def list_weaknesses(self) -> list[str]:
        return super().list_weaknesses() + [SHORT_SEED_WEAKNESS] * (self.options.generator_device == "cpu")


def multiply_by_key(key: int, values: np.ndarray) -> np.ndarray:
    """Return the seeds key × value modulo `SEED_MODULUS`, computed without integer overflow."""
    if len(values) and np.ptp(values) < len(values) // 4:  # A table of the whole range is then faster than sorting.
        unique_values, inverse_indices = np.arange(values.min(), values.max() + 1), values - values.min()
    else:
        unique_values, inverse_indices = np.unique(values, return_inverse=True)
    return np.array([key * value % SEED_MODULUS for value in unique_values.tolist()], np.uint64)[inverse_indices]
