"""Listing, rotating, retiring and restoring the key file's watermarks. No result contains a key or a fingerprint."""

from dataclasses import dataclass
from typing import Literal

from smoothmark_server.keys.records import PROVIDED_ORIGINS, KeyOrigin, KeyRecord, get_timestamp
from smoothmark_server.keys.registration import generate_key
from smoothmark_server.keys.storage import KeyFile, get_key_path, read_key_file, update_key_file
from smoothmark_shared.errors import InputError


@dataclass(frozen=True)
class KeyInfo:
    id: int
    status: Literal["active", "rotated", "retired", "deleted"]
    watermark: str  # the scheme and its public settings
    model: str
    key_origin: KeyOrigin
    key_stored: bool  # If false, `detect` must be given the key.
    created: str | None  # ISO 8601; None for a record of format 1 or 2


def list_keys() -> list[KeyInfo]:
    """Return the recorded watermarks, most recently served first."""
    return [_describe_record(record) for record in read_key_file().records]


def rotate_key(key_id: int | None = None) -> KeyInfo:
    """Generate a key that the next `serve` with the same settings uses. The previous key is still detected.

    `key_id` defaults to the most recently served active watermark.
    """
    with update_key_file() as key_file:
        record = _get_record(key_file, key_id)
        if record.key_origin != "generated":
            source = PROVIDED_ORIGINS.get(record.key_origin, "--key or --watermark-config")
            raise InputError(f"{record.format_label()} has no generated key: give `serve` a new key through {source}")
        if not record.is_active:
            raise InputError(f"{record.format_label()} is {_describe_record(record).status}: rotate an active one")
        changes = {"id": key_file.next_id, "key": generate_key(), "created": get_timestamp()}
        replacement = record.model_copy(update=changes)
        # The previous record stays first, since a running server uses it until it restarts.
        key_file.add_record(replacement, key_file.records.index(record) + 1)
        record.rotated = True
    return _describe_record(replacement)


def retire_key(key_id: int, *, delete: bool = False) -> KeyInfo:
    """Stop serving and detecting a watermark. `restore_key` reverses this, unless `delete` erases the record."""
    with update_key_file() as key_file:
        record = _get_record(key_file, key_id)
        record.retired = True
        if delete:
            key_file.records.remove(record)
            if record.key == key_file.legacy_key and all(other.key != record.key for other in key_file.records):
                key_file.legacy_key, key_file.has_unrecorded_watermarks = None, False
    return _describe_record(record, is_deleted=delete)


def restore_key(key_id: int) -> KeyInfo:
    """Detect a retired watermark again. It is also served again, unless another key has replaced it."""
    with update_key_file() as key_file:
        record = _get_record(key_file, key_id)
        if record.retired and record.key_origin == "generated":
            record.rotated |= any(
                other.is_active
                and (other.key_origin, other.model, other.fingerprint)
                == ("generated", record.model, record.fingerprint)
                and other.has_same_scheme(record)
                for other in key_file.records
            )
        record.retired = False
    return _describe_record(record)


def _get_record(key_file: KeyFile, key_id: int | None) -> KeyRecord:
    for record in key_file.records:
        if record.is_active if key_id is None else record.id == key_id:
            return record
    # `key_id` is not quoted, because it may be a key that was passed by mistake.
    subject = "active watermark" if key_id is None else "watermark with that ID"
    raise InputError(f"{get_key_path()} has no {subject}: `smoothmark keys list` shows the IDs")


def _describe_record(record: KeyRecord, *, is_deleted: bool = False) -> KeyInfo:
    return KeyInfo(
        id=record.id,
        status="deleted" if is_deleted else "retired" if record.retired else "rotated" if record.rotated else "active",
        watermark=record.format_settings(),
        model=record.model,
        key_origin=record.key_origin,
        key_stored=record.fingerprint is None and not is_deleted,
        created=record.created,
    )
