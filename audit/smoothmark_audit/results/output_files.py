"""Writes an audit's output files, and replaces only those that smoothmark wrote and that are unchanged since."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

from smoothmark_shared.errors import InputError, SmoothmarkError
from smoothmark_shared.progress import console
from smoothmark_shared.storage import read_json, write_atomically, write_json

RESULTS_FILE, STUDY_FILE = "results.json", "study.json"
REPORT_FILE, PER_TEXT_FILE, POLICY_FILE = "report.html", "per_text.csv", "guard.toml"
MANIFEST = ".smoothmark-manifest.json"  # Maps each file name to the SHA-256 digests that smoothmark wrote.
LEGACY_MANIFEST = ".drawn"  # Format 2: the names of the tables and figures, without digests.
ARCHIVE = "earlier"
# A directory may be untrusted, so a name in its manifest must not escape it.
TABLE_OR_FIGURE = re.compile(r"(tables|figures)/[\w-]+\.\w+")


def check_replaceable(directory: Path, names: Collection[str] = ()) -> None:
    """Raise InputError if one of `names` exists in `directory` with content that smoothmark did not write."""
    manifest = _read_manifest(directory)
    if conflicts := [name for name in names if lexists(directory / name) and not _is_intact(directory, name, manifest)]:
        raise InputError(
            f"{directory} holds {', '.join(conflicts)}, which smoothmark did not write or which changed since, "
            "so nothing was replaced: choose another --out, or move these files"
        )


def check_report_replaceable(directory: Path) -> None:
    """Check the report files before an audit runs, when the names of its tables and figures are unknown."""
    names = [REPORT_FILE, PER_TEXT_FILE, POLICY_FILE, *filter(TABLE_OR_FIGURE.fullmatch, _read_manifest(directory))]
    legacy_names = _list_legacy_report_files(directory)
    check_replaceable(directory, [name for name in names if name not in legacy_names])


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by relative name. A conflict raises InputError before any file is written."""
    manifest = _read_manifest(directory)
    check_replaceable(
        directory, [name for name, content in files.items() if not _has_content(directory / name, content)]
    )
    digests = {name: [sha256(content).hexdigest()] for name, content in files.items()}
    directory.mkdir(parents=True, exist_ok=True)
    # Both digests are valid until the last file is written, so an interruption leaves every file replaceable.
    pending = {name: manifest.get(name, []) + digest for name, digest in digests.items()}
    write_json(directory / MANIFEST, {"files": manifest | pending})
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write_atomically(directory / name, content)
    write_json(directory / MANIFEST, {"files": manifest | digests})


def write_report_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """As `write_files`, and delete the unchanged tables and figures of the previous report that this one lacks."""
    if legacy_names := _list_legacy_report_files(directory):
        check_replaceable(directory, [name for name in files if name not in legacy_names])
        archive_legacy_files(directory)
    write_files(directory, files)
    manifest = _read_manifest(directory)
    stale = [name for name in manifest if name not in files and TABLE_OR_FIGURE.fullmatch(name)]
    for name in stale:
        if _is_intact(directory, name, manifest):
            (directory / name).unlink()
    write_json(directory / MANIFEST, {"files": {name: manifest[name] for name in manifest if name not in stale}})


def archive_legacy_files(directory: Path, other_names: Collection[str] = ()) -> None:
    """Move a report of an earlier release, and `other_names`, to a subdirectory. No digest shows them unchanged."""
    names = [name for name in (*_list_legacy_report_files(directory), *other_names) if lexists(directory / name)]
    if names:
        candidates = (directory / (ARCHIVE if suffix == 1 else f"{ARCHIVE}-{suffix}") for suffix in count(1))
        archive = next(path for path in candidates if not any(lexists(path / name) for name in names))
        for name in names:
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).rename(archive / name)
        console.print(f"{directory} was written by an earlier smoothmark. Its files are kept in {archive}.")


def read_study_record(directory: Path) -> dict[str, Any]:
    """Return the content of study.json, or an empty dict if the file is missing or is not smoothmark's."""
    with suppress(SmoothmarkError):
        record = read_json(directory / STUDY_FILE)
        if isinstance(record.get("settings", record.get("identity")), str):
            return record
    return {}


def _list_legacy_report_files(directory: Path) -> list[str]:
    if (directory / LEGACY_MANIFEST).is_file():
        listed_names = filter(
            TABLE_OR_FIGURE.fullmatch, (directory / LEGACY_MANIFEST).read_text(errors="replace").split()
        )
        policy = [] if _is_legacy_policy_edited(directory) else [POLICY_FILE]
        return [REPORT_FILE, PER_TEXT_FILE, *policy, *listed_names, LEGACY_MANIFEST]
    is_release_1 = "identity" in read_study_record(directory) and REPORT_FILE not in _read_manifest(directory)
    return [REPORT_FILE] if is_release_1 else []


def _is_legacy_policy_edited(directory: Path) -> bool:
    """A guard may be reading an edited policy, so that file must not move."""
    with suppress(SmoothmarkError, KeyError, TypeError):
        return not _has_content(
            directory / POLICY_FILE, read_json(directory / RESULTS_FILE)["guard"]["policy"].encode()
        )
    return False


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    if not (path := directory / MANIFEST).is_file():
        return {}
    files = read_json(path).get("files")
    if not (isinstance(files, dict) and all(isinstance(digests, list) for digests in files.values())):
        raise InputError(f"{path} is damaged: `files` must map file names to lists of digests")
    return files


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _has_content(path: Path, content: bytes) -> bool:
    return _is_regular_file(path) and path.read_bytes() == content


def _is_intact(directory: Path, name: str, manifest: Mapping[str, list[str]]) -> bool:
    path = directory / name
    return _is_regular_file(path) and sha256(path.read_bytes()).hexdigest() in manifest.get(name, ())
