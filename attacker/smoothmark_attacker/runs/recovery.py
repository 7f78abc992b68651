"""Extraction of full-vocabulary logprobs for many prompts, appended to a .npy file one batch at a time."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import Field

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.runs.change_detection import ensure_unchanged
from smoothmark_attacker.state import StateRecord
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import show_progress
from smoothmark_shared.storage import translate_os_errors
from smoothmark_shared.text_files import TextRow

LOGPROBS_FILE, UNFINISHED_LOGPROBS_FILE = "logprobs.npy", "logprobs.npy.unfinished"
MAX_BATCH_SIZE = 32


class RecoveryCheckpoint(StateRecord):
    progress: np.ndarray = Field(alias="done")  # The number of finished prompts, and the file size in bytes.


def recover_prompts(connector: Connector, prompts: Sequence[TextRow], output_directory: Path | None) -> np.ndarray:
    """Return the target's [prompt, vocabulary] logprobs, memory-mapped from `output_directory` if there is one."""
    attack, prefixes = connector.create_attack(prompts, Need.WHOLE_DISTRIBUTIONS, 1)
    if output_directory is None:
        _append_logprobs(attack, prefixes, 0, buffer := io.BytesIO())
        buffer.seek(0)
        return np.load(buffer)
    checkpoint = connector.replay_cache.load_checkpoint()
    row_count, file_size = RecoveryCheckpoint.from_arrays(checkpoint).progress.tolist() if checkpoint else (0, 0)
    final_path, partial_path = output_directory / LOGPROBS_FILE, output_directory / UNFINISHED_LOGPROBS_FILE
    if final_path.exists():
        if row_count < len(prefixes) or partial_path.exists():
            raise InputError(f"{final_path} was not written by this run; move it, or choose another --out")
        return load_logprobs(final_path)
    if (partial_path.stat().st_size if partial_path.exists() else 0) < file_size:
        raise InputError(f"{partial_path} is damaged: it is shorter than {file_size:,} bytes; choose another --out")
    with translate_os_errors(partial_path), partial_path.open("ab") as file:
        file.truncate(file_size)
        _append_logprobs(attack, prefixes, row_count, file)
    with translate_os_errors(final_path):
        return load_logprobs(partial_path.replace(final_path))


def _append_logprobs(attack: Attack, prefixes: list[list[int]], row_count: int, file: BinaryIO) -> None:
    """Write the rows after the first `row_count` to `file`, with a checkpoint after each batch."""
    vocabulary_size = attack.vocabulary.size
    with (
        attack.request_log.enter_phase("recover"),
        show_progress("Recovering", len(prefixes) * vocabulary_size, attack.format_query_count) as advance,
    ):
        if not row_count:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(prefixes), vocabulary_size)}
            np.lib.format.write_array_header_1_0(file, header)
        advance(row_count * vocabulary_size)
        if attack.replay_cache.is_resumed:
            ensure_unchanged(attack)
        while row_count < len(prefixes):
            affordable_count = attack.request_log.remaining_queries / attack.queries_per_distribution
            batch = prefixes[row_count : row_count + int(np.clip(affordable_count, 1, MAX_BATCH_SIZE))]
            file.write(attack.whole(batch, advance).astype("<f4").tobytes())
            file.flush()
            ensure_unchanged(attack)  # Otherwise the file could hold rows from two keys.
            row_count += len(batch)
            progress = np.array([row_count, file.seek(0, io.SEEK_END)])
            attack.replay_cache.save_checkpoint(RecoveryCheckpoint(progress=progress).to_arrays())


def load_logprobs(path: Path) -> np.ndarray:
    try:
        with translate_os_errors(path, "read"):
            return np.load(path, mmap_mode="c")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged; choose another --out") from error
