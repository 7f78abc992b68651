"""Choosing a server's key, and recording its watermark in the key file."""

import secrets
from contextlib import suppress
from typing import TypeVar

from smoothmark_server.keys.records import (
    LOAD_ERRORS,
    KeyRecord,
    ProvidedSecrets,
    StoredWatermark,
    create_record,
    process_secrets,
)
from smoothmark_server.keys.storage import KeyFile, check_key_path, get_key_path, read_key_file, update_key_file
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console

WatermarkSettingsT = TypeVar("WatermarkSettingsT", bound=WatermarkSettings)


def generate_key() -> int:
    return secrets.randbits(63) | 1  # An even key loses bits as a multiplier.


def load_stored_watermarks() -> list[StoredWatermark]:
    """Return the watermarks that are not retired and whose key and scheme are available, most recent first."""
    key_file, watermarks = read_key_file(), []
    for record in key_file.records:
        with suppress(*LOAD_ERRORS):
            watermarks += [] if record.retired else [record.load_settings(key_file.salt)]
    return watermarks


def propose_key(settings: WatermarkSettings, model: str) -> int | None:
    """Return the stored key for `settings`, or a new one, without writing. None if `settings` need no key."""
    if settings.watermark == "none":
        return None
    check_key_path()
    if settings.has_key:
        return None
    record = _find_record(read_key_file(), settings, model)
    return record.key if record else generate_key()


def record_served_watermark(
    settings: WatermarkSettingsT, model: str, proposed_key: int | None = None
) -> WatermarkSettingsT:
    """Record the watermark that a server will use, and return `settings` with its key.

    `proposed_key` is used only if the file has no key for these settings. A provided key is never written.
    """
    if settings.watermark == "none":
        return settings
    check_key_path()
    try:
        with update_key_file() as key_file:
            record = _find_record(key_file, settings, model)
            is_new = record is None
            if record is None:
                record = create_record(key_file.next_id, settings, model, key_file.salt)
                if any(other.key == proposed_key for other in key_file.records):  # rotated or retired meanwhile
                    proposed_key = None
                record.key = None if settings.has_key else proposed_key or generate_key()
                key_file.add_record(record)
            record.delta, record.retired = settings.delta, False
            key_file.records.sort(key=lambda other: other is not record)
    except InputError as error:
        if settings.has_key:
            console.print(f"This watermark may not be recorded, so give `detect` its settings and key: {error}")
            return settings
        # A read-only file is sufficient for a restart.
        key_file, is_new = read_key_file(), False
        if (record := _find_record(key_file, settings, model)) is None:
            raise InputError(f"cannot store a new key: {error}") from error
    if record.fingerprint:
        process_secrets[record.watermark, record.fingerprint] = ProvidedSecrets.from_settings(settings)
    _print_notices(key_file, record, is_new=is_new)
    return settings if settings.has_key else settings.model_copy(update={"key": record.key})


def _find_record(key_file: KeyFile, settings: WatermarkSettings, model: str) -> KeyRecord | None:
    expected = create_record(0, settings, model, key_file.salt)
    for record in key_file.records:
        if (record.watermark, record.model) != (expected.watermark, expected.model):
            continue
        if not settings.has_key and not (record.key_origin == "generated" and record.is_active):
            continue
        if record.fingerprint:
            is_same_secret = (record.fingerprint, record.key is None) == (expected.fingerprint, settings.has_key)
            if is_same_secret and record.has_same_scheme(expected):
                return record
            continue
        with suppress(*LOAD_ERRORS):
            stored = record.load_public_settings()
            is_same_scheme = (stored.gamma, stored.key_count) == (settings.gamma, settings.key_count)
            if is_same_scheme and record.has_config(settings) and settings.provided_key in (None, stored.provided_key):
                return record
    return None


def _print_notices(key_file: KeyFile, record: KeyRecord, *, is_new: bool) -> None:
    """The server's log must not reveal the scheme, so a record is identified only by its ID."""
    label = f"watermark {record.id}"
    if is_new and record.key is not None:
        console.print(f"Generated a key for {label} in {get_key_path()}. Back up this file: detection requires it.")
    if is_new and record.fingerprint:
        console.print(f"Recorded {label} in {get_key_path()} without the key that you provided. `detect` requires it.")
    if record.key_origin == "generated" and any(
        other.key == record.key and other.watermark != record.watermark for other in key_file.records
    ):
        console.print(
            f"Warning: {label} shares its key with another scheme, so an attack on either exposes both. "
            f"Run `smoothmark keys rotate {record.id}` and restart."
        )
