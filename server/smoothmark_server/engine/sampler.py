"""Sampling tokens and computing logprobs from a batch of logits, on the model's device.

Each stage processes the whole batch and copies nothing to the host, so the host synchronizes with the device only for
the step's results, whatever the batch size.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.engine.logits_processors import (
    BatchRow,
    apply_bias_and_penalties,
    apply_sampling_watermarks,
    apply_watermarks,
    mask_token_ids,
)
from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.pending_outputs import PendingOutputs
from smoothmark_server.engine.sequence import SequenceState, TokenOutput
from smoothmark_shared.models.sampling import TruncationParams, apply_truncation, sample_tokens
from smoothmark_shared.models.transfer import to_device

MIN_TEMPERATURE = 1e-6  # At a lower temperature sampling is greedy in effect, and the division would overflow.


class Sampler:
    """Applies the watermark, bias and penalties, temperature, truncation and a sampling watermark, in that order.

    A watermark with `marks_last` is applied after truncation instead. The returned logprobs still include it, computed
    at temperature 1 without truncation.
    """

    def __init__(self, logprob_policy: LogprobPolicy, eos_token_ids: Collection[int]) -> None:
        self._logprob_policy, self._eos_token_ids = logprob_policy, sorted(eos_token_ids)

    def sample_outputs(self, sequences: Sequence[SequenceState], raw_logits: Tensor) -> list[TokenOutput]:
        """Sample the next token of each sequence from `raw_logits`, of shape [sequence, vocabulary]."""
        return self.launch_sampling(sequences, raw_logits).wait_for_outputs()

    def launch_sampling(self, sequences: Sequence[SequenceState], raw_logits: Tensor) -> PendingOutputs:
        """Queue the work of `sample_outputs` on the device, without waiting for it."""
        rows = list(map(BatchRow.from_sequence, sequences))
        logits, reported_logits = self._process_logits(rows, raw_logits)
        logits = mask_token_ids(logits, [sequence.suppresses_eos for sequence in sequences], self._eos_token_ids)
        token_ids = select_tokens(rows, _compute_probabilities(rows, logits), [sequence.rng for sequence in sequences])
        return PendingOutputs(token_ids, reported_logits, [row.params for row in rows], self._logprob_policy)

    def compute_prompt_logprobs(self, sequence: SequenceState, start: int, raw_logits: Tensor) -> list[TokenOutput]:
        """Return the outputs of the prompt tokens from index `start`, one for each row of `raw_logits`."""
        prompt, end = sequence.prompt_token_ids, start + len(raw_logits)
        rows = [BatchRow(prompt[:length], 0, sequence.watermark, sequence.params) for length in range(start, end)]
        token_ids = to_device(prompt[start:end], raw_logits.device)
        logits = self._process_logits(rows, raw_logits)[1]
        return PendingOutputs(token_ids, logits, [sequence.params] * len(rows), self._logprob_policy).wait_for_outputs()

    def _process_logits(self, rows: Sequence[BatchRow], raw_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits to sample from, before temperature scaling, and the logits to report as logprobs."""
        watermarked = apply_watermarks(rows, raw_logits, [not row.watermarks_after_truncation for row in rows])
        processed = apply_bias_and_penalties(rows, watermarked)
        if not self._logprob_policy.includes_watermark:
            return processed, raw_logits
        row_mask = [row.watermarks_after_truncation and row.params.logprobs is not None for row in rows]
        reported = processed if self._logprob_policy.includes_bias else watermarked
        return processed, apply_watermarks(rows, reported, row_mask)


def _compute_probabilities(rows: Sequence[BatchRow], logits: Tensor) -> Tensor:
    """Apply temperature, truncation and the watermarks that follow truncation. Rows need not sum to 1."""
    # A greedy row is neither scaled nor truncated, so that its watermark gets the same logits as in transformers.
    temperatures = [max(row.params.temperature, MIN_TEMPERATURE) if row.params.temperature else 1 for row in rows]
    if any(temperature != 1 for temperature in temperatures):
        divisors = to_device(temperatures, logits.device, logits.dtype)[:, None]
        logits = (logits - logits.amax(-1, keepdim=True)).div_(divisors)
    truncations = [row.params.truncation_params if row.params.temperature else TruncationParams() for row in rows]
    probabilities = apply_truncation(logits.softmax(-1), truncations)
    if any(row_mask := [row.watermarks_after_truncation for row in rows]):
        return apply_watermarks(rows, logits.masked_fill(probabilities == 0, -torch.inf), row_mask).softmax(-1)
    return probabilities


def select_tokens(rows: Sequence[BatchRow], probabilities: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Return a token id for each row of `probabilities`, after any sampling watermark: a sample, or the argmax."""
    probabilities = apply_sampling_watermarks(rows, probabilities)
    token_ids = sample_tokens(probabilities, rngs)
    if any(is_greedy := [row.params.temperature == 0 for row in rows]):
        return probabilities.argmax(-1).where(to_device(is_greedy, probabilities.device), token_ids)
    return token_ids
