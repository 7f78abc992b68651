"""The published mappings from a key and a context to a green list: the first γ of a permutation of the vocabulary.

They are implemented independently of the server's watermarks, so that each side checks the other.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import ClassVar

import numpy as np
import torch

from smoothmark_attacker.client.endpoint import TokenIds

SEED_COUNT = 2**32  # These PRNGs use only 32 bits of a seed.
MODULUS = 2**64 - 1  # Kirchenbauer et al. and transformers reduce a seed modulo this.
HASH_TABLE_SIZE, HASH_TABLE_SEED = 1_000_003, 2971215073  # These define Self-Hash's table of token hashes.


def compute_permutation(seed: int, size: int) -> np.ndarray:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed % SEED_COUNT)).numpy()


def derive_unigram_seed(key: int) -> int:
    return int.from_bytes(hashlib.sha256(key.to_bytes(8, "little", signed=True)).digest()[:4], "little")


@dataclass(frozen=True)
class Construction:
    """One construction under one key."""

    name: ClassVar[str]  # This is stored with a recovered key.
    top_candidates_only: ClassVar[bool] = False  # Only the top candidates are biased, each under a separate list.

    key: int = field(repr=False)
    permutation_size: int  # Some implementations exclude the vocabulary's padding.
    context_width: int

    def compute_ranks(self, prefix: TokenIds, tokens: np.ndarray) -> np.ndarray:
        """Return the index of each of `tokens` in the permutation, or `permutation_size` if it cannot be green."""
        ranks = np.full(len(tokens), self.permutation_size)
        if len(prefix) >= self.context_width:
            context, is_permuted = list(prefix[len(prefix) - self.context_width :]), tokens < self.permutation_size
            ranks[is_permuted] = self._compute_context_ranks(context, tokens[is_permuted])
        return ranks

    def _compute_context_ranks(self, context: list[int], tokens: np.ndarray) -> np.ndarray:
        ranks = np.empty(self.permutation_size, np.int64)
        ranks[compute_permutation(self._compute_seed(context), len(ranks))] = np.arange(len(ranks))
        return ranks[tokens]

    def _compute_seed(self, context: list[int]) -> int:
        raise NotImplementedError


class UnigramConstruction(Construction):
    """Zhao et al.'s construction. Its `key` is the seed, since the SHA-256 digest cannot be inverted."""

    name = "unigram"

    @cached_property
    def _token_ranks(self) -> np.ndarray:
        return np.random.default_rng(self.key).permutation(self.permutation_size)

    def _compute_context_ranks(self, context: list[int], tokens: np.ndarray) -> np.ndarray:
        return self._token_ranks[tokens]


class KeyTimesSum(Construction):
    """The construction of `2gram`, `3gram`, transformers' `lefthash`, and of SWEET and EWD at their default width 1."""

    name = "key × sum"

    def _compute_seed(self, context: list[int]) -> int:
        return self.key * sum(context) % MODULUS


class KeyTimesProduct(Construction):
    """The construction of SWEET and EWD."""

    name = "key × product"

    def _compute_seed(self, context: list[int]) -> int:
        return self.key * (math.prod(context) % self.permutation_size)


class KgwConstruction(Construction):
    """MarkLLM's KGW with a left window. The seed is the key times an entry of a table that the key permutes."""

    reduce_context: ClassVar[Callable[..., int]]  # Modulo the table's size, this is the entry's index.

    @cached_property
    def _hash_table(self) -> np.ndarray:
        return compute_permutation(self.key, self.permutation_size)

    def _hash_context(self, context: list[int]) -> int:
        return int(self._hash_table[type(self).reduce_context(context) % self.permutation_size])

    def _compute_seed(self, context: list[int]) -> int:
        return self.key * self._hash_context(context) % self.permutation_size


class KgwTime(KgwConstruction):
    name, reduce_context = "KGW", math.prod


class KgwAdditive(KgwConstruction):
    name, reduce_context = "KGW, additive", sum


class KgwSkip(KgwConstruction):
    name, reduce_context = "KGW, skip", itemgetter(0)


class KgwMin(KgwSkip):
    """It inherits `reduce_context`, which gives its table index if all the ids of the context are equal."""

    name = "KGW, min"

    def _hash_context(self, context: list[int]) -> int:
        return int(self._hash_table[np.array(context) % self.permutation_size].min())


class SelfHashConstruction(Construction):
    """Kirchenbauer et al.'s construction in which the candidate token is part of the context."""

    name, top_candidates_only = "Self-Hash", True

    @cached_property
    def _hash_table(self) -> np.ndarray:
        return compute_permutation(HASH_TABLE_SEED, HASH_TABLE_SIZE) + 1

    def _compute_context_ranks(self, context: list[int], tokens: np.ndarray) -> np.ndarray:
        ngrams = np.column_stack([np.tile(context, (len(tokens), 1)), tokens]).astype(int)
        hashes = self._hash_table[ngrams % HASH_TABLE_SIZE]
        seeds = (self.key * hashes * hashes[:, -1:]).min(1).tolist()  # This overflows int64, as the authors' code does.
        orders = (compute_permutation(seed % MODULUS, self.permutation_size) for seed in seeds)
        return np.array([(order == token).argmax() for order, token in zip(orders, tokens, strict=True)])


class TransformersSelfHashConstruction(SelfHashConstruction):
    name = "transformers' Self-Hash"

    @cached_property
    def _hash_table(self) -> np.ndarray:
        return compute_permutation(self.key, HASH_TABLE_SIZE) + 1


KGW_CONSTRUCTIONS = (KgwTime, KgwAdditive, KgwSkip, KgwMin)
CONTEXT_CONSTRUCTIONS = (KeyTimesSum, KeyTimesProduct, *KGW_CONSTRUCTIONS)
SELF_HASH_CONSTRUCTIONS = (SelfHashConstruction, TransformersSelfHashConstruction)
CONSTRUCTIONS = {cls.name: cls for cls in (UnigramConstruction, *CONTEXT_CONSTRUCTIONS, *SELF_HASH_CONSTRUCTIONS)}
