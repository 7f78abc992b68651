"""Records the target's logprobs while the audit's server decodes, so that perplexity needs no second forward pass."""

import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean

from torch import Tensor

from smoothmark_audit.jobs.records import GeneratedTextRecord
from smoothmark_audit.scoring.measures import compute_perplexity, compute_position_logprobs
from smoothmark_shared.models.runner import ModelRunner

FINAL_STEP_BATCH_SIZE = 64


class RecordingRunner(ModelRunner):
    """A view of a runner. If a prefix extends one of the previous call by a token, that token's logprob is recorded."""

    def __init__(self, runner: ModelRunner) -> None:
        vars(self).update(vars(runner))
        self._previous_logprobs: dict[tuple[int, ...], Tensor] = {}
        self._token_logprobs: dict[int, float] = {}  # By the hash of the sequence that ends in the token.

    def compute_next_logits(self, prefixes: Sequence[Sequence[int]], pending_ids: Tensor | None = None) -> Tensor:
        logits = super().compute_next_logits(prefixes, pending_ids)
        if logits.is_cpu and pending_ids is None:  # On a GPU, reading a logprob would stall the engine's pipeline.
            sequences = list(map(tuple, prefixes))
            self._record_last_tokens(sequences)
            self._previous_logprobs = dict(zip(sequences, logits.log_softmax(-1), strict=True))
        return logits

    def compute_perplexities(self, texts: Sequence[GeneratedTextRecord]) -> list[float | None]:
        """Return `compute_perplexity` of each text, with a forward pass over only the tokens without a record."""
        perplexities = []
        for start in range(0, len(texts), FINAL_STEP_BATCH_SIZE):
            batch = texts[start : start + FINAL_STEP_BATCH_SIZE]
            sequences = [(*text.prompt_ids, *text.token_ids) for text in batch]
            # The server never passes a text's last token to the model, so only that token has no record.
            if unfinished := [sequence for sequence in sequences if hash(sequence[:-1]) in self._token_logprobs]:
                self.compute_next_logits([sequence[:-1] for sequence in unfinished])
                self._record_last_tokens(unfinished)
            perplexities += list(map(self._compute_text_perplexity, batch, sequences))
        return perplexities

    def _record_last_tokens(self, sequences: Sequence[tuple[int, ...]]) -> None:
        for sequence in sequences:
            if (logprobs := self._previous_logprobs.get(sequence[:-1])) is not None:
                self._token_logprobs[hash(sequence)] = float(logprobs[sequence[-1]])

    def _compute_text_perplexity(self, text: GeneratedTextRecord, sequence: tuple[int, ...]) -> float | None:
        prompt_length = len(text.prompt_ids)
        if not prompt_length < len(sequence) <= self.max_length:
            return compute_perplexity(self, text.prompt_ids, text.token_ids)
        keys = (hash(sequence[:end]) for end in range(prompt_length + 1, len(sequence) + 1))
        logprobs = [self._token_logprobs[key] for key in takewhile(self._token_logprobs.__contains__, keys)]
        # The records end early if the client tokenized the reply differently, or if the sequence was preempted.
        if tokens := text.token_ids[len(logprobs) :]:
            position_logprobs = compute_position_logprobs(self, sequence[: -len(tokens)], tokens)
            logprobs += position_logprobs[range(len(tokens)), tokens].tolist()
        return math.exp(-fmean(logprobs))
