"""inference.npz: a method's green-list estimate or recovered key, saved for later runs."""

import io
import zipfile
from pathlib import Path

import numpy as np

from smoothmark_attacker.method import Method
from smoothmark_attacker.runs.change_detection import is_endpoint_unchanged
from smoothmark_attacker.runs.fingerprint import LogitFingerprint
from smoothmark_attacker.state import NamedArrays, StateRecord
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.storage import FORMAT_VERSION, PRIVATE_MODE, check_version, translate_os_errors, write_atomically

ESTIMATE_FILE = "inference.npz"
STALE_ESTIMATE_NOTE = "The endpoint's key or model has changed since --inference was saved, so it is estimated again."


class EstimateHeader(StateRecord):
    format_version: int
    vocabulary: str  # The tokenizer's fingerprint.


def apply_saved_estimate(method: Method) -> LogitFingerprint | None:
    """Load the estimate that --inference names into `method`, and return its fingerprint.

    If the estimate is stale or does not suit the method, add the reason to `method.notes` and return None.
    """
    attack = method.attack
    if attack.settings.inference is None:
        return None
    estimate = load_estimate(attack.vocabulary, attack.settings.inference)
    if not method.saves_inference:
        method.notes.append(f"--method {attack.settings.method} does not use --inference.")
    elif not is_endpoint_unchanged(attack, fingerprint := LogitFingerprint.from_arrays(estimate)):
        method.notes.append(STALE_ESTIMATE_NOTE)
    elif not method.load_estimate(estimate):
        method.notes.append("--inference was saved by another method or strategy, so it is estimated again.")
    elif not method.is_estimate_current():
        method.notes.append(STALE_ESTIMATE_NOTE)
    else:
        return fingerprint
    return None


def save_estimate(vocabulary: Vocabulary, state: NamedArrays, directory: Path) -> None:
    header = EstimateHeader(format_version=FORMAT_VERSION, vocabulary=vocabulary.fingerprint)
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **state, **header.to_arrays())
    write_atomically(directory / ESTIMATE_FILE, buffer.getvalue(), mode=PRIVATE_MODE)  # It can hold the endpoint's key.


def load_estimate(vocabulary: Vocabulary, directory: Path) -> NamedArrays:
    """Read the estimate in `directory`, and raise InputError unless it was made with the tokenizer of `vocabulary`."""
    estimate = read_estimate_file(directory)
    if EstimateHeader.from_arrays(estimate).vocabulary != vocabulary.fingerprint:
        raise InputError(f"{directory / ESTIMATE_FILE} was made with another tokenizer than {vocabulary.name}'s")
    return estimate


def read_estimate_file(directory: Path) -> NamedArrays:
    path = directory / ESTIMATE_FILE
    with translate_os_errors(path, "read"):
        try:
            with path.open("rb") as file:
                estimate = dict(np.load(file))
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{directory} holds no {ESTIMATE_FILE}; `infer --out` or `generate --out` makes one"
            ) from None
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged") from error
    check_version(estimate["format_version"].tolist() if "format_version" in estimate else None, path)
    return estimate
