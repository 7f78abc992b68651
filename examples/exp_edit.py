"""EXP-edit, from Kuditipudi et al., "Robust Distortion-free Watermarks for Language Models" (arXiv 2307.15593).

Each reply starts at a random shift of a fixed key sequence, and samples by the exponential minimum trick. The detector
aligns the text with every shift under a Levenshtein cost, and ranks the best cost among those of random keys.

    smoothmark audit --watermark examples/exp_edit.py:ExpEdit
"""

from collections.abc import Callable
from itertools import count

import numba
import numpy as np
import torch
from pydantic import Field

from smoothmark import ExternalWatermark, WatermarkOptions, WatermarkParams

# The test stops once this many random keys have fitted the text better, which keeps the p-value valid (Besag and
# Clifford's sequential test). A text without the watermark then needs about a third of 99 permutations.
MAX_NULL_COUNT = 10


@numba.njit(fastmath=True, nogil=True)
def compute_alignment_cost(costs: np.ndarray, rows: np.ndarray, gap_cost: np.float32) -> float:
    """Return the least Levenshtein cost over all shifts.

    `costs` has shape [distinct_token_count, shift_count + token_count], and `rows` has each token's row in it.
    """
    token_count = len(rows)
    shift_count = costs.shape[1] - token_count
    previous = np.empty((token_count + 1, shift_count), np.float32)
    current = np.empty_like(previous)
    for column in range(token_count + 1):
        previous[column] = column * gap_cost
    for index in range(token_count):
        current[0] = (index + 1) * gap_cost
        for column in range(token_count):
            diagonal, above, left, output = previous[column], previous[column + 1], current[column], current[column + 1]
            match_costs = costs[rows[index], column : column + shift_count]
            for shift in range(shift_count):  # The shifts are independent, so this loop is vectorized.
                output[shift] = min(min(above[shift], left[shift]) + gap_cost, diagonal[shift] + match_costs[shift])
        previous, current = current, previous
    return previous[token_count].min()


class ExpEdit(ExternalWatermark):
    marks_last = True  # The processor samples, so it must follow temperature and truncation.

    class Options(WatermarkOptions):
        sequence_length: int = Field(256, ge=1)  # The paper's n.
        gap_cost: float = Field(0, ge=0)  # The paper's γ.
        permutations: int = Field(99, ge=1)  # The paper's T. The smallest p-value is 1 / (T + 1).
        max_tokens: int = Field(400, ge=1)  # Only this prefix is tested, since the cost is quadratic.

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.min_p_value = 1 / (self.options.permutations + 1)
        shape = (self.options.sequence_length, params.vocab_size)
        # Each is -log(u) for one of the paper's uniform variates u.
        self.exponentials = np.random.default_rng(abs(params.key)).standard_exponential(shape, np.float32).clip(1e-30)

    def create_logits_processor(self, rng: np.random.Generator) -> Callable[..., torch.Tensor]:
        positions = count(rng.integers(self.options.sequence_length))

        def select_token(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            exponentials = torch.from_numpy(self.exponentials[next(positions) % self.options.sequence_length])
            token_id = (scores.softmax(-1) / exponentials).argmax(-1, keepdim=True)
            return torch.full_like(scores, -torch.inf).scatter(-1, token_id, 0)

        return select_token

    def compute_p_value(self, token_ids: list[int]) -> float:
        token_ids = token_ids[: self.options.max_tokens]
        distinct_ids, rows = np.unique(token_ids, return_inverse=True)
        columns = np.arange(self.options.sequence_length + len(token_ids)) % self.options.sequence_length

        def compute_statistic(costs: np.ndarray) -> float:
            return compute_alignment_cost(costs.take(columns, 1), rows, np.float32(self.options.gap_cost))

        key_costs = np.log(-np.expm1(-self.exponentials[:, distinct_ids].T))  # The paper's log(1 - u).
        observed, null_count = compute_statistic(key_costs), 0
        rng = np.random.default_rng([1, *token_ids])  # The same text always gets the same p-value.
        for trial_count in range(1, self.options.permutations + 1):
            # Under a random key, -log(1 - u) is exponential.
            null_count += compute_statistic(-rng.standard_exponential(key_costs.shape, np.float32)) <= observed
            if null_count == MAX_NULL_COUNT:
                return null_count / trial_count
        return (null_count + 1) / (self.options.permutations + 1)
