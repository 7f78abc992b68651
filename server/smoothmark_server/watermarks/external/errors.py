"""Reporting an exception in a user's scheme as one line."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from smoothmark_shared.errors import InputError, SmoothmarkError


@contextmanager
def translate_scheme_errors(operation: str) -> Iterator[None]:
    """Raise an InputError that names `operation`, the exception, and the innermost line outside any library."""
    try:
        yield
    except SmoothmarkError:
        raise
    except Exception as error:
        library_prefixes = ("<frozen", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
        frames = traceback.extract_tb(error.__traceback__)
        frames_in_scheme = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
        location = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in frames_in_scheme[-1:])
        raise InputError(f"{operation} raised {type(error).__name__}{location}: {error}") from error
