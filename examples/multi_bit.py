"""A multi-bit watermark by position allocation, after Yoo et al. (arXiv 2308.00221), with a radix of 4.

The previous token selects one position of the message and a split of the vocabulary into four parts. The part that
equals the two bits at that position is favored.

    smoothmark audit --watermark examples/multi_bit.py:MultiBit --watermark-config '{"message": "1011"}'
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from pydantic import Field
from scipy.stats import binom

from smoothmark import ExternalWatermark, WatermarkOptions

RADIX = 4  # Compared with 2, a position gets twice the votes, and each wrong digit gets half the share of the noise.


class MultiBit(ExternalWatermark):
    class Options(WatermarkOptions):
        message: str = Field("10110010", pattern="^[01]+$")

    @property
    def message(self) -> list[int]:
        """The embedded bits, with which an audit compares the result of `decode_message`."""
        return list(map(int, self.options.message))

    @cached_property
    def digits(self) -> list[int]:
        """The message in base `RADIX`. An odd number of bits is padded with 0."""
        bits = self.options.message
        return [int(bits[start : start + 2].ljust(2, "0"), 2) for start in range(0, len(bits), 2)]

    def get_allocation(self, previous_id: int) -> tuple[int, np.ndarray]:
        """Return a position in `digits`, and the digit that each token of the vocabulary encodes."""
        rng = np.random.default_rng([abs(self.params.key), previous_id])
        return int(rng.integers(len(self.digits))), np.frombuffer(rng.bytes(self.params.vocab_size), "u1") >> 6

    def create_logits_processor(self, rng: np.random.Generator) -> Callable[..., torch.Tensor]:
        def add_bias(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            position, token_digits = self.get_allocation(int(input_ids[0, -1]))
            return scores + self.params.delta * torch.from_numpy(token_digits == self.digits[position])

        return add_bias

    def count_votes(self, token_ids: list[int]) -> np.ndarray:
        """Return the counts of distinct token pairs, with shape [position, digit]."""
        votes = np.zeros((len(self.digits), RADIX), int)
        for previous_id, token_id in set(pairwise(token_ids)):
            position, token_digits = self.get_allocation(previous_id)
            votes[position, token_digits[token_id]] += 1
        return votes

    def decode_message(self, token_ids: list[int]) -> list[int]:
        bits = [bit for digit in self.count_votes(token_ids).argmax(1).tolist() for bit in divmod(digit, 2)]
        return bits[: len(self.options.message)]

    def compute_p_value(self, token_ids: list[int]) -> float:
        """Test the sum of each position's highest count, without using the message."""
        votes, distribution = self.count_votes(token_ids), np.ones(1)
        for total in votes.sum(1):
            # A union bound on P(highest count ≥ 0, 1, ..., total + 1), which is nearly exact in the upper tail.
            tail = np.minimum(1, RADIX * binom.sf(np.arange(-1, total + 1), total, 1 / RADIX))
            distribution = np.convolve(distribution, -np.diff(tail))
        return min(1.0, distribution[votes.max(1).sum() :].sum())
