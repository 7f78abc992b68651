"""The seeds of Kirchenbauer et al.'s Self-Hash, which depend on the candidate token.

They are computed on the candidates' device, so that a decode step does not wait for its logits.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

HASH_TABLE_SIZE = 1_000_003


class SelfHasher:
    """A seed is the minimum of key × H(u) × H(token) over u in the context and the token, with int64 wraparound."""

    def __init__(self, key: int, permutation: np.ndarray) -> None:
        """H(u) is 1 plus entry u of `permutation`, which has `HASH_TABLE_SIZE` entries."""
        self._signed_key = (key + 2**63) % 2**64 - 2**63
        self._get_device_table = cache(torch.from_numpy(permutation + 1).to)

    def compute_batch_seeds(self, contexts: Tensor, candidates: Tensor) -> Tensor:
        """Return the bits of each uint64 seed as int64, [row, candidate]. `contexts` is [row, context_width]."""
        ngrams = torch.cat([contexts[:, None].expand(*candidates.shape, -1), candidates[..., None]], -1)
        hashes = self._get_device_table(ngrams.device)[ngrams % HASH_TABLE_SIZE].long()
        min_products = (self._signed_key * hashes * hashes[..., -1:]).amin(-1)
        return min_products - (min_products < 0).long()  # modulo 2⁶⁴ − 1

    def compute_seeds(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the uint64 seed of each row's token, [row]."""
        return (
            self.compute_batch_seeds(torch.tensor(contexts), torch.tensor(tokens)[:, None])
            .numpy()[:, 0]
            .view(np.uint64)
        )
