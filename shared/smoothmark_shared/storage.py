"""Atomic writes, versioned JSON and directory locks. A crash or a full disk leaves a file's previous content."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from smoothmark_shared.errors import InputError, StorageError

FORMAT_VERSION = 1
DEFAULT_MODE, PRIVATE_MODE = 0o666, 0o600


@contextmanager
def translate_os_errors(path: Path, operation: str = "write") -> Iterator[None]:
    """Raise an OSError as a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {operation} {path}: {error.strerror or error}") from error


def write_atomically(path: Path, content: bytes, *, mode: int = DEFAULT_MODE) -> None:
    """Replace `path` with `content`. The file has the permissions `mode`, less the umask, from its creation."""
    temporary_path = path.parent / f".{path.name}.draft"
    with translate_os_errors(path):
        temporary_path.unlink(missing_ok=True)  # A file left by a killed process would keep its permissions.
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
            temporary_path.replace(path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def write_json(path: Path, document: dict[str, Any]) -> None:
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    write_atomically(path, encode_json({"format_version": FORMAT_VERSION, **document}, path, options))


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    write_atomically(path, b"".join(encode_json(row, path, orjson.OPT_APPEND_NEWLINE) for row in rows))


def encode_json(value: Any, location: Path | str, options: int = 0) -> bytes:
    """Encode `value` with orjson. `location` identifies it in the error, for example for an integer over 64 bits."""
    try:
        return orjson.dumps(value, option=options)
    except orjson.JSONEncodeError as error:
        raise InputError(f"{location}: a value cannot be stored as JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        with translate_os_errors(path, "read"):
            document = orjson.loads(path.read_bytes())
    except orjson.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_version(document.pop("format_version", None) if isinstance(document, dict) else None, path)
    return document


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version!r}, and this smoothmark reads version {FORMAT_VERSION}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. The operating system releases the lock if the process is killed."""
    lock_path = directory / ".lock"
    with translate_os_errors(directory):
        if os.path.lexists(directory) and not directory.is_dir():
            raise InputError(f"{directory} is not a directory; choose another --out")
        if lock_path.is_file() and lock_path.stat().st_size:  # FileLock would truncate it.
            raise InputError(f"{lock_path} was not written by smoothmark; choose another --out")
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_path).acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is writing to {directory}") from None
    with lock:
        yield
