"""Reading, migrating and atomically replacing the key file. Reading needs no lock and no write permission."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field

from smoothmark_server.keys.records import KeyRecord, StoredWatermark
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.settings import Settings

SALT_BYTES = 16
LEGACY_HEADER_BYTES = 128


class KeyFile(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    format_version: Literal[3]
    salt: str = Field(repr=False)
    next_id: int
    legacy_key: int | None = Field(None, repr=False)  # Formats 1 and 2 used one key for every scheme.
    # Format 1 stored no settings, so `legacy_key` can have been used with any watermark.
    has_unrecorded_watermarks: bool = Field(False, alias="has_unrecorded_marks")
    records: list[KeyRecord] = Field(alias="marks")  # most recently served first

    def add_record(self, record: KeyRecord, index: int = 0) -> None:
        self.records.insert(index, record)
        self.next_id = record.id + 1


class LegacyKeyFile(Settings):
    format_version: Literal[1, 2]
    key: int = Field(repr=False)
    has_unrecorded_watermarks: bool = Field(False, alias="has_unrecorded_marks")
    records: list[dict[str, Any]] = Field(default_factory=list, alias="marks", repr=False)


def get_key_path() -> Path:
    return Path(os.environ.get("SMOOTHMARK_KEY_FILE") or user_data_path("smoothmark") / "key.json")


def check_key_path() -> None:
    """A dangling link usually means an unmounted volume, so it must not be treated as an absent key file."""
    for path in (get_key_path(), *get_key_path().parents):
        if path.is_symlink() and not path.exists():
            raise InputError(
                f"cannot use the key file: {path} is a dangling symbolic link to {path.readlink()}. "
                "Mount or restore its target, or remove the link"
            )


def read_key_file() -> KeyFile:
    """Return the content in the current format. An absent file has no records."""
    path = get_key_path()
    try:
        check_key_path()
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return validate_model(KeyFile, _create_document([]))
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror}") from None
    try:
        document = json.loads(content)
        if isinstance(document, dict) and document.get("format_version") in (1, 2):
            document = _migrate_document(validate_model(LegacyKeyFile, document))
        return validate_model(KeyFile, document)
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{path} is damaged, or from a later smoothmark: {error}") from None


@contextmanager
def update_key_file() -> Iterator[KeyFile]:
    """Yield the content under an exclusive lock, and write it if the block modifies it and raises no exception."""
    check_key_path()
    path = get_key_path().resolve()
    lock_path, temporary_path = path.with_name(f".{path.name}.lock"), path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(lock_path, mode=0o600):
            with suppress(OSError):  # A lock file that root owns would block the key file's owner.
                os.chown(lock_path, path.stat().st_uid, path.stat().st_gid, follow_symlinks=False)
            key_file = read_key_file()
            original = key_file.model_copy(deep=True)
            yield key_file
            temporary_path.unlink(missing_ok=True)  # A killed writer can have left it.
            if original.legacy_key is not None:
                _remove_legacy_temporary_files(path, original.legacy_key)
            if key_file != original:
                _write_key_file(path, temporary_path, key_file)
    except OSError as error:
        raise InputError(f"cannot write the key file {path}: {error.strerror or error}") from error


def _create_document(records: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format_version": 3, "salt": os.urandom(SALT_BYTES).hex(), "next_id": len(records) + 1, "marks": records}


def _migrate_document(legacy: LegacyKeyFile) -> dict[str, Any]:
    """Provided keys that format 2 stored are retained, because the file may be their only copy."""
    is_format_1 = legacy.format_version == 1
    entries = [StoredWatermark(key=legacy.key).model_dump()] if is_format_1 else legacy.records
    records = [
        entry | {"id": len(entries) - index, "key_origin": "generated" if entry.get("key") == legacy.key else "legacy"}
        for index, entry in enumerate(entries)
    ]
    legacy_fields = {"legacy_key": legacy.key, "has_unrecorded_marks": is_format_1 or legacy.has_unrecorded_watermarks}
    return _create_document(records) | legacy_fields


def _remove_legacy_temporary_files(path: Path, legacy_key: int) -> None:
    """Remove the copies that a killed writer of an earlier release left. Their names are random, so match content."""
    header = re.compile(rb'\{\s*"format_version":\s*[12],\s*"key":\s*%d\b' % legacy_key)
    for candidate in path.parent.glob("tmp" + "[a-z0-9_]" * 8):
        with suppress(OSError):
            if candidate != path and stat.S_ISREG(candidate.lstat().st_mode):
                with candidate.open("rb") as file:
                    if header.match(file.read(LEGACY_HEADER_BYTES)):
                        candidate.unlink()


def _write_key_file(path: Path, temporary_path: Path, key_file: KeyFile) -> None:
    """Replace `path` atomically, preserving its owner, group and mode. A new file has mode 600."""
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if path.exists():
                expected, actual = path.stat(), os.fstat(file.fileno())
                if (expected.st_uid, expected.st_gid) != (actual.st_uid, actual.st_gid):
                    os.fchown(file.fileno(), expected.st_uid, expected.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(expected.st_mode))
            file.write(key_file.model_dump_json(indent=2, by_alias=True).encode())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)  # The rename must be durable before any text is generated with a new key.
    finally:
        os.close(directory_descriptor)
