"""Kirchenbauer et al.'s watermarks: 2gram and 3gram, seeded by the sum of the previous ids, and Self-Hash."""

import numpy as np

from smoothmark_server.watermarks.base import WatermarkParams
from smoothmark_server.watermarks.permutation_list import PermutationWatermark, multiply_by_key
from smoothmark_server.watermarks.primitives.permutations import Permutations
from smoothmark_server.watermarks.primitives.self_hash import HASH_TABLE_SIZE, SelfHasher
from smoothmark_shared.errors import InputError

HASH_TABLE_SEED = 2971215073  # the value in the reference implementation


class TwoGram(PermutationWatermark):
    context_width = 1

    def __init__(self, params: WatermarkParams) -> None:
        if params.key % 2**32 == 0:
            raise InputError("a key that is a multiple of 2^32 would give every context the same green list")
        super().__init__(params)

    def compute_seeds(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return multiply_by_key(self.params.key, contexts.sum(1))


class ThreeGram(TwoGram):
    context_width = 2


class SelfHash(TwoGram):
    """The candidate token's id is part of the seed of its green list."""

    context_width = 3
    top_candidate_count = 41  # The reference implementation's loop stops after index 40.
    has_expensive_scores = reads_logits = seeded_by_token = True

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        # The reference implementation creates this table on the CPU, whichever device creates the green lists.
        permutation = Permutations(HASH_TABLE_SIZE).get_prefix(HASH_TABLE_SEED, HASH_TABLE_SIZE)
        self.self_hasher = SelfHasher(params.key, permutation)

    def compute_seeds(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return self.self_hasher.compute_seeds(contexts, tokens)
