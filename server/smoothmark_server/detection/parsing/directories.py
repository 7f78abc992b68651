"""Listing the input files in a directory tree of any depth."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from smoothmark_shared.arrow_files import DATASET_SPLITS_FILE, is_saved_dataset

SKIPPED_PREFIXES = (".", "~$")  # hidden files and Word's lock files
# An earlier result of `detect` matches within its first bytes. A table with an added column does not.
RESULT_SIGNATURES = {
    "csv": re.compile(rb'\A(\xef\xbb\xbf)?"id","finding","sentence",.*,"source"\r?\n'),
    "html": re.compile(rb"<title>Watermark test</title>"),
}
RESULT_SIGNATURE_BYTES = 512


def walk_files(root: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield each file or saved dataset in name order with None, and each unreadable directory with the error.

    A symbolic link to a directory is not followed, because it could form a cycle.
    """
    stack, is_empty = [(root, True)], True
    while stack:
        path, is_directory = stack.pop()
        try:
            if is_directory and not is_saved_dataset(path):
                with os.scandir(path) as entries:
                    children = [
                        (path / entry.name, entry.is_dir(follow_symlinks=False))
                        for entry in entries
                        if _is_input(entry)
                    ]
                stack += sorted(children, reverse=True)
                continue
            error = None
        except OSError as os_error:
            error = f"cannot read {path}: {os_error.strerror}"
        is_empty = False
        yield path, error
    if is_empty:
        yield root, f"{root} contains no files"


def is_earlier_result(raw_bytes: bytes) -> bool:
    return any(pattern.search(raw_bytes, 0, RESULT_SIGNATURE_BYTES) for pattern in RESULT_SIGNATURES.values())


def _is_input(entry: os.DirEntry[str]) -> bool:
    """Reading a pipe or a socket could block, so only files, directories and links are inputs."""
    if entry.name.startswith(SKIPPED_PREFIXES) or entry.name == DATASET_SPLITS_FILE:
        return False
    if entry.is_symlink():
        return not Path(entry.path).is_fifo() if os.access(entry.path, os.F_OK) else True
    return entry.is_file() or entry.is_dir()
