"""One watermark in the key file. A secret that the user provided is represented only by its fingerprint."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from smoothmark_server.watermarks import WATERMARKS
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError, validate_model

# "published" is the scheme's public default key. "legacy" is a provided key that format 2 stored in full.
KeyOrigin = Literal["generated", "flag", "variable", "configuration", "published", "legacy"]
PROVIDED_ORIGINS = {"flag": "--key", "variable": "SMOOTHMARK_KEY", "configuration": "--watermark-config"}
# A provided key can have few bits, so a fast hash would allow an exhaustive search. Each guess needs 32 MiB.
SCRYPT_COST, SCRYPT_BLOCK_SIZE, SCRYPT_MAX_MEMORY = 2**15, 8, 2**26
FINGERPRINT_BYTES = 4  # distinguishes the keys of one file, but cannot identify a 64-bit key
# A plug-in whose module is broken raises one of the last two when its entry point is resolved.
LOAD_ERRORS = (InputError, ImportError, AttributeError)


class StoredWatermark(WatermarkSettings):
    model: str = Field(defaults.TARGET, description="The model whose tokenizer was used.")


class MissingKeyError(InputError):
    """A record has only a fingerprint, and no matching secret is available."""


@dataclass(frozen=True)
class ProvidedSecrets:
    key: int | None = field(repr=False)
    config: dict[str, Any] = field(repr=False)  # the secret fields of `watermark_config`
    key_field: str | None  # the scheme's name for the key in `watermark_config`

    @classmethod
    def from_settings(cls, settings: WatermarkSettings) -> "ProvidedSecrets":
        options = settings.options
        config = {
            name: value
            for name, value in settings.watermark_config.items()
            if options.is_secret(name) and value is not None
        }
        return cls(settings.provided_key, config, options.field_aliases.get("key"))

    def compute_fingerprint(self, salt: str, *, include_key: bool) -> str:
        """The result is the same for a key in `key` and in the configuration."""
        other_secrets = {name: value for name, value in self.config.items() if name != self.key_field}
        content = json.dumps([self.key if include_key else None, other_secrets], sort_keys=True, default=str)
        return _hash_secret(content, salt)


# Secrets that servers in this process were given, by scheme and fingerprint. They are never written.
process_secrets: dict[tuple[str, str], ProvidedSecrets] = {}


class KeyRecord(BaseModel):
    """Settings are validated only by `load_settings`, so that an unusable record does not affect the others."""

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    id: int
    watermark: str = defaults.WATERMARK
    watermark_config: dict[str, Any] = Field(default_factory=dict, repr=False)
    gamma: Any = None
    delta: Any = None
    key_count: Any = 1
    model: str = defaults.TARGET
    key: Any = Field(None, repr=False)
    key_origin: KeyOrigin
    fingerprint: str | None = Field(None, repr=False)
    secret_fields: list[str] = Field(default_factory=list)  # omitted from `watermark_config`
    created: str | None = None
    rotated: bool = False  # still detected, but no longer served
    retired: bool = False  # neither detected nor served

    @property
    def is_active(self) -> bool:
        return not (self.rotated or self.retired)

    def load_public_settings(self) -> StoredWatermark:
        """Return the settings without the secrets that `fingerprint` represents."""
        return validate_model(StoredWatermark, self._get_settings_values())

    def load_settings(self, salt: str, provided: ProvidedSecrets | None = None) -> StoredWatermark:
        """Return the complete settings. Missing secrets come from `provided` or from `process_secrets`."""
        if self.watermark not in WATERMARKS:  # A record never loads code.
            raise InputError(f"unknown watermark {self.watermark!r}: install it, or pass --watermark FILE.py:CLASS")
        WATERMARKS.load_class(self.watermark)  # raises if its plug-in is unavailable
        if self.fingerprint is None:
            return self.load_public_settings()
        secrets = provided if provided and self.matches_fingerprint(salt, provided) else None
        if (secrets := secrets or process_secrets.get((self.watermark, self.fingerprint))) is None:
            source = PROVIDED_ORIGINS["configuration" if self.secret_fields else self.key_origin]
            raise MissingKeyError(f"its key came from {source} and is not stored, so provide it again")
        config = self.watermark_config | {
            name: secrets.config[name] for name in self.secret_fields if name in secrets.config
        }
        values = self._get_settings_values() | {"watermark_config": config}
        return validate_model(
            StoredWatermark, values | ({"key": secrets.key} if self.key_origin in PROVIDED_ORIGINS else {})
        )

    def matches_fingerprint(self, salt: str, provided: ProvidedSecrets) -> bool:
        if provided.key is None and not provided.config:
            return False
        return self.fingerprint == provided.compute_fingerprint(salt, include_key=self.key_origin in PROVIDED_ORIGINS)

    def has_model(self, name: str | None) -> bool:
        """Return whether `model` is `name`, at any revision."""
        return name is not None and (self.model == name or self.model.startswith(f"{name}@"))

    def has_config(self, settings: WatermarkSettings) -> bool:
        """Compare with `settings.watermark_config`. Omitted secret fields are compared by name only."""
        config = settings.watermark_config
        remaining = {name: value for name, value in config.items() if name not in self.secret_fields}
        return set(self.secret_fields) <= config.keys() and _normalize_config(remaining) == self.watermark_config

    def has_same_scheme(self, other: "KeyRecord") -> bool:
        """Compare all that detection depends on, except the key and the model. It does not depend on `delta`."""
        names = ("watermark", "watermark_config", "secret_fields", "gamma", "key_count")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def format_settings(self) -> str:
        try:
            return self.load_public_settings().format_description()
        except LOAD_ERRORS:
            return self.watermark

    def format_label(self) -> str:
        return f"watermark {self.id} ({self.format_settings()}, model {self.model})"

    def _get_settings_values(self) -> dict[str, Any]:
        return {name: value for name in StoredWatermark.model_fields if (value := getattr(self, name)) is not None}


def create_record(record_id: int, settings: WatermarkSettings, model: str, salt: str) -> KeyRecord:
    """The record contains no secret. If `key_origin` is "generated", the caller sets `key`."""
    secrets = ProvidedSecrets.from_settings(settings)
    origin = _get_key_origin(settings, secrets)
    is_provided = origin in PROVIDED_ORIGINS
    config = {name: value for name, value in settings.watermark_config.items() if name not in secrets.config}
    return KeyRecord(
        **settings.model_dump(include={"watermark", "gamma", "delta", "key_count"}),
        id=record_id,
        watermark_config=_normalize_config(config),
        model=resolve_model_name(model),
        key_origin=origin,
        fingerprint=secrets.compute_fingerprint(salt, include_key=is_provided)
        if is_provided or secrets.config
        else None,
        secret_fields=sorted(secrets.config),
        created=get_timestamp(),
    )


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def resolve_model_name(model: str) -> str:
    """Make a directory's path absolute, so that it is valid from any working directory."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _get_key_origin(settings: WatermarkSettings, secrets: ProvidedSecrets) -> KeyOrigin:
    if secrets.key is None:
        return "generated"
    if secrets.key_field in secrets.config:
        return "configuration"
    if settings.key is None:
        return "published"
    return "variable" if os.environ.get("SMOOTHMARK_KEY", "").strip() == str(settings.key) else "flag"


def _normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` as it is after a JSON round trip, in which tuples become lists."""
    return WatermarkSettings.model_construct(watermark_config=config).model_dump(mode="json")["watermark_config"]


@lru_cache(64)
def _hash_secret(content: str, salt: str) -> str:
    return hashlib.scrypt(
        content.encode(),
        salt=salt.encode(),
        n=SCRYPT_COST,
        r=SCRYPT_BLOCK_SIZE,
        p=1,
        maxmem=SCRYPT_MAX_MEMORY,
        dklen=FINGERPRINT_BYTES,
    ).hex()
