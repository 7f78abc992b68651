"""Validates and writes the output files of `detect --csv` and `--html`."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from smoothmark_server.detection.parsing.directories import RESULT_SIGNATURE_BYTES, RESULT_SIGNATURES
from smoothmark_shared.errors import InputError
from smoothmark_shared.storage import DEFAULT_MODE, PRIVATE_MODE, translate_os_errors, write_atomically
from smoothmark_shared.text_files import STANDARD_INPUT

STDIN_DESCRIPTOR, OUTPUT_DESCRIPTORS = 0, (1, 2)


def check_outputs(inputs: Sequence[Path], **outputs: Path | None) -> None:
    """Validate the output paths before any work, so that `--html *.html` cannot overwrite the first document."""
    paths = {flag: path for flag, path in outputs.items() if path is not None}
    if len(paths) == 2 and _is_same_file(paths["csv"], paths["html"]):
        raise InputError(f"--csv and --html are the same file, {paths['csv']}; use two different paths")
    for flag, path in paths.items():
        with translate_os_errors(path):
            if path.is_dir():
                raise InputError(f"--{flag} needs a file path, and {path} is a directory")
            is_input = any(
                _is_same_file(path, STDIN_DESCRIPTOR if input_path == STANDARD_INPUT else input_path)
                for input_path in inputs
            )
            if is_input and not path.is_char_device():
                raise InputError(f"--{flag} would write over {path}, which is an input")
            if _is_stream(path):
                continue
            if path.exists() and path.stat().st_size and not _is_earlier_result(path, flag):
                raise InputError(f"--{flag} would write over {path}, which is not an earlier result of detect")
            path.parent.mkdir(parents=True, exist_ok=True)


def write_output(path: Path, content: bytes, *, private: bool) -> None:
    """Write to a pipe or device directly. Replace a regular file atomically, without widening its permissions."""
    with translate_os_errors(path):
        if not _is_stream(path):
            mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else DEFAULT_MODE
            target = Path(os.path.realpath(path)) if path.is_symlink() else path
            write_atomically(target, content, mode=PRIVATE_MODE if private else mode)
            return
        sys.stdout.flush()
        descriptor = _find_output_descriptor(path)
        with path.open("ab") if descriptor is None else open(descriptor, "wb", closefd=False) as stream:
            if private and path.is_file():
                os.fchmod(stream.fileno(), PRIVATE_MODE)
            stream.write(content)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is not a regular file, or is standard output or error redirected to one."""
    return path.exists() and (not path.is_file() or _find_output_descriptor(path) is not None)


def _find_output_descriptor(path: Path) -> int | None:
    return next((descriptor for descriptor in OUTPUT_DESCRIPTORS if _is_same_file(path, descriptor)), None)


def _is_same_file(path: Path, other: Path | int) -> bool:
    """Compare `path` with `other`, which is a path or a file descriptor."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(other) if isinstance(other, int) else other.stat())
    return isinstance(other, Path) and os.path.realpath(path) == os.path.realpath(other)


def _is_earlier_result(path: Path, flag: str) -> bool:
    with path.open("rb") as file:
        return RESULT_SIGNATURES[flag].search(file.read(RESULT_SIGNATURE_BYTES)) is not None
