"""The generation loop for every method: in batches, within the query budget, with checkpoints.

A text counts as finished only after a check following its last token has shown that the endpoint is unchanged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import orjson
from pydantic import Field

from smoothmark_attacker.client.reasoning import UNFINISHED_REASONING_NOTE, count_reasoning_tokens
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.errors import EndpointChanged
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.prompts import get_temperature
from smoothmark_attacker.runs.change_detection import estimate_check_queries, is_endpoint_unchanged
from smoothmark_attacker.runs.estimate_file import apply_saved_estimate, load_estimate, save_estimate
from smoothmark_attacker.runs.fingerprint import LogitFingerprint, capture_logit_fingerprint
from smoothmark_attacker.runs.texts_file import TEXTS_FILE, GeneratedText, add_columns
from smoothmark_attacker.state import NamedArrays, StateRecord
from smoothmark_shared.progress import show_progress
from smoothmark_shared.storage import write_json_lines
from smoothmark_shared.text_files import TextRow

CHECKPOINT_BYTES = 64 << 20  # Beyond this size of cached responses, a checkpoint is cheaper than keeping them.
RESTART_NOTE = (
    "The endpoint's key or model changed. The watermark was estimated again, and unverified texts were regenerated."
)


class GenerationCheckpoint(StateRecord):
    sequences: np.ndarray = Field(alias="drafts")  # The bytes of a JSON list of (token ids, finished).
    batch: np.ndarray  # The indices of the sequences in the current batch.
    checked: bool = False  # Whether the endpoint was checked after the finished sequences.
    outdated: bool = False  # Whether the endpoint has changed, in which case no method state accompanies this record.


class GenerationLoop:
    def __init__(
        self,
        method: Method,
        prompts: Sequence[TextRow],
        prompt_ids: Sequence[list[int]],
        output_directory: Path | None = None,
    ) -> None:
        self.method, self._attack, self._replay_cache = method, method.attack, method.attack.replay_cache
        self._prompts, self._output_directory = prompts, output_directory
        self._sequences = [
            GenerationState(index, token_ids, temperature=get_temperature(row, method.settings), prompt_text=row.text)
            for index, (row, token_ids) in enumerate(zip(prompts, prompt_ids, strict=True))
        ]
        self._batch: list[GenerationState] = []
        self._finished_indices: set[int] = set()
        self._finished_are_checked = True
        self._fingerprint: LogitFingerprint | None = None
        self._depends_on_key = True  # False for a stateless method, whose texts stay valid if the key changes.
        self.is_prepared = False

    @classmethod
    def from_connector(
        cls, connector: Connector, method_type: type[Method], prompts: Sequence[TextRow], output_directory: Path | None
    ) -> Self:
        """Create the loop, validating the saved estimate and the prompts before the first query."""
        settings, vocabulary, needs = connector.settings, connector.vocabulary, method_type.needs
        if settings.inference:
            load_estimate(vocabulary, settings.inference)
        attack, prompt_ids = connector.create_attack(prompts, needs, settings.max_tokens, vocabulary.max_length)
        attack.require_expected_cost(needs)
        return cls(method_type(attack), prompts, prompt_ids, output_directory)

    def prepare_method(self, state: NamedArrays | None = None) -> None:
        """Restore the method from the checkpoint, else from another run's `state`, else prepare it with queries."""
        if (checkpoint := self._replay_cache.load_checkpoint()) is not None:
            state = self._restore_sequences(checkpoint)
        if state is None:
            self._estimate_watermark()
        else:
            self._fingerprint = LogitFingerprint.from_arrays(state) if LogitFingerprint.is_stored_in(state) else None
            self.method.restore(state)
        self._depends_on_key = bool(self.method.state())
        self._check_endpoint()
        self.is_prepared = True

    def generate_texts(self) -> None:
        attack = self._attack
        total_tokens = len(self._sequences) * attack.settings.max_tokens
        with (
            attack.request_log.enter_phase("generate"),
            show_progress("Writing", total_tokens, attack.format_query_count) as advance,
        ):
            advance(self._count_progress(self._sequences))
            is_restored_batch = bool(self._batch)
            while pending := _filter_unfinished(self._sequences):
                if not is_restored_batch:  # A checkpoint would delete the responses that this batch must replay.
                    self._batch = _filter_unfinished(self._batch) or pending[: self._compute_batch_size()]
                    self._save_checkpoint()
                is_restored_batch = False
                self._generate_batch(advance)
                self._check_endpoint()

    def get_finished_texts(self) -> list[GeneratedText]:
        return [
            self._build_text(sequence)
            for sequence in self._sequences
            if sequence.index in self._finished_indices or (sequence.finished and not self._depends_on_key)
        ]

    def save_texts(self) -> None:
        if self._output_directory and self._prompts:  # `infer` has no prompts, and must not replace this file.
            write_json_lines(self._output_directory / TEXTS_FILE, add_columns(self.get_finished_texts(), self._prompts))

    def save_estimate(self) -> None:
        if self._output_directory and self._fingerprint:
            save_estimate(self._attack.vocabulary, self._serialize_estimate(), self._output_directory)

    def _build_text(self, sequence: GenerationState) -> GeneratedText:
        """The text is the answer, which is what a reader receives. Any reasoning counts as the end of the prompt."""
        vocabulary, token_ids = self._attack.vocabulary, sequence.tokens
        if (reasoning_count := count_reasoning_tokens(vocabulary, sequence.prompt, token_ids)) != 0:
            token_ids = token_ids[reasoning_count:][: self._attack.settings.max_tokens]
        if reasoning_count is None and UNFINISHED_REASONING_NOTE not in self.method.notes:
            self.method.notes.append(UNFINISHED_REASONING_NOTE)
        return GeneratedText(
            index=sequence.index,
            prompt=sequence.prompt_text,
            text=vocabulary.decode(token_ids),
            prompt_ids=sequence.prompt + sequence.tokens[: reasoning_count or 0],
            token_ids=token_ids,
        )

    def _serialize_estimate(self) -> NamedArrays:
        return self.method.state() | (self._fingerprint.to_arrays() if self._fingerprint else {})

    def _estimate_watermark(self) -> None:
        if self._replay_cache.is_resumed:  # The cached responses are valid only if the endpoint is unchanged.
            self._check_endpoint(is_method_prepared=False)
        with self._attack.request_log.enter_phase("infer"):
            self._fingerprint = apply_saved_estimate(self.method)
            if self._fingerprint is None:
                # The fingerprint is captured first, so that a key change during `prepare` is detected too.
                self._fingerprint = capture_logit_fingerprint(self._attack) if self.method.saves_inference else None
                self.method.prepare(len(self._sequences) * self._attack.settings.max_tokens)

    def _check_endpoint(self, is_method_prepared: bool = True) -> None:
        """Accept the finished texts, or discard all that may depend on an old key and raise EndpointChanged."""
        if self._depends_on_key and self._attack.connection:
            with self._attack.request_log.enter_phase("check"), self._replay_cache.bypass_cache():
                is_unchanged = is_endpoint_unchanged(self._attack, self._fingerprint) and (
                    not is_method_prepared or self.method.is_estimate_current()
                )
            if not is_unchanged:
                self._discard_unchecked_work()
                raise EndpointChanged
        self._record_finished(are_checked=True)

    def _record_finished(self, *, are_checked: bool) -> None:
        self._finished_indices = {sequence.index for sequence in self._sequences if sequence.finished}
        self._finished_are_checked = are_checked

    def _discard_unchecked_work(self) -> None:
        self._batch, self._finished_indices = [], self._finished_indices if self._finished_are_checked else set()
        self._sequences = [
            sequence if sequence.index in self._finished_indices else replace(sequence, tokens=[], finished=False)
            for sequence in self._sequences
        ]
        self.save_texts()
        self._replay_cache.reset_cache(self._serialize_sequences(outdated=True))

    def _compute_batch_size(self) -> int:
        """Limit the batch to the texts that the remaining queries can finish and check."""
        attack = self._attack
        queries_per_text = attack.settings.max_tokens * self.method.queries_per_token
        available = attack.request_log.remaining_queries - estimate_check_queries(attack) * self._depends_on_key
        affordable_count = available / queries_per_text if 0 < queries_per_text < np.inf else np.inf
        return int(np.clip(affordable_count, 1, attack.settings.batch_size))

    def _count_progress(self, sequences: Sequence[GenerationState]) -> int:
        """Count generated tokens for the progress bar, in which a finished sequence counts as `max_tokens`."""
        max_tokens = self._attack.settings.max_tokens
        return sum(max_tokens if sequence.finished else min(max_tokens, len(sequence.tokens)) for sequence in sequences)

    def _generate_batch(self, advance: Callable[[int], None]) -> None:
        """Generate until the batch is finished or a checkpoint is due."""
        settings = self._attack.settings
        end_ids = () if settings.ignore_eos else self._attack.vocabulary.end_ids
        while self._replay_cache.bytes_since_checkpoint < CHECKPOINT_BYTES and (
            sequences := _filter_unfinished(self._batch)
        ):
            initial_progress = self._count_progress(sequences)
            for sequence, token_ids in zip(sequences, self.method.continue_texts(sequences), strict=True):
                end_index = next((index for index, token_id in enumerate(token_ids) if token_id in end_ids), None)
                sequence.tokens += token_ids[:end_index]
                is_full = len(sequence.tokens) >= self.method.get_token_limit(sequence)
                sequence.finished = is_full or end_index is not None or not self.method.token_by_token
            advance(self._count_progress(sequences) - initial_progress)

    def _save_checkpoint(self) -> None:
        if self._output_directory:
            self._replay_cache.save_checkpoint(self._serialize_estimate() | self._serialize_sequences())
            self.save_texts()

    def _serialize_sequences(self, outdated: bool = False) -> NamedArrays:
        document = orjson.dumps([(sequence.tokens, sequence.finished) for sequence in self._sequences])
        return GenerationCheckpoint(
            sequences=np.frombuffer(document, np.uint8),
            batch=np.array([sequence.index for sequence in self._batch], int),
            checked=True,
            outdated=outdated,
        ).to_arrays()

    def _restore_sequences(self, arrays: NamedArrays) -> NamedArrays | None:
        """Restore the sequences from a checkpoint. Return its remaining arrays, or None if it is outdated."""
        checkpoint = GenerationCheckpoint.from_arrays(arrays)
        for sequence, progress in zip(self._sequences, orjson.loads(checkpoint.sequences.tobytes()), strict=True):
            sequence.tokens, sequence.finished = progress
        self._batch = [self._sequences[index] for index in checkpoint.batch]
        self._record_finished(are_checked=checkpoint.checked)
        if checkpoint.outdated:
            self.method.notes.append(RESTART_NOTE)
            return None
        return {name: arrays[name] for name in arrays.keys() - checkpoint.to_arrays().keys()}


def _filter_unfinished(sequences: Sequence[GenerationState]) -> list[GenerationState]:
    return [sequence for sequence in sequences if not sequence.finished]
