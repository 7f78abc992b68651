"""Which watermarks a detector tests, given the key file and the settings that the user provided."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smoothmark_server.keys.records import (
    LOAD_ERRORS,
    PROVIDED_ORIGINS,
    KeyRecord,
    MissingKeyError,
    ProvidedSecrets,
    StoredWatermark,
    resolve_model_name,
)
from smoothmark_server.keys.storage import KeyFile, get_key_path, read_key_file
from smoothmark_shared.errors import InputError, validate_model

# A server's record determines its variant. A key that the user provided can also be deployed elsewhere, so the other
# variants keep this part of their weight, which raises the recorded variant's threshold by less than 0.01.
PROVIDED_KEY_VARIANT_SCALE = 0.005


@dataclass(frozen=True)
class Candidate:
    """A watermark to test. If `settings` is None, `error` states why it is unavailable."""

    settings: StoredWatermark | None
    label: str = ""  # empty unless it is a record of the key file
    error: str = ""
    other_variant_scale: float = 1.0  # multiplies the weight of each variant but the one that `serve` would use

    def format_error(self, cause: object = None) -> str:
        return ": ".join(filter(None, (self.label, str(cause or self.error))))


def select_candidates(**provided: Any) -> list[Candidate]:
    """Return the records that agree with `provided`, a subset of `StoredWatermark`'s fields, most recent first.

    A value of None is ignored. If no record agrees, the result is the provided settings. It is never empty.
    """
    provided = {name: value for name, value in provided.items() if value is not None and value != {}}
    requested = validate_model(StoredWatermark, provided)
    try:
        key_file = read_key_file()
    except InputError:
        if requested.has_key:  # The file is not required.
            return [Candidate(requested)]
        raise
    matching = [record for record in key_file.records if _matches_filters(record, requested, provided)]
    records, secrets = [record for record in matching if not record.retired], ProvidedSecrets.from_settings(requested)
    model = provided.get("model") and requested.model
    candidates = [(record, _load_candidate(record, key_file, secrets, model)) for record in records]
    untested: list[Candidate] = []
    if requested.has_key or secrets.config:
        selected = [pair for pair in candidates if _has_secrets(*pair, key_file, secrets)]
        excluded = [
            candidate
            for record, candidate in candidates
            if record.fingerprint and not candidate.settings and (record, candidate) not in selected
        ]
        # Only a scheme and a key that identify a record exclude the others: the key may be mistyped or outdated.
        untested = [] if selected and "watermark" in provided else excluded
        candidates = selected
    results = _filter_by_model(candidates, model)
    if requested.has_key:
        return [*(_deduplicate_candidates(results) or [Candidate(requested)]), *untested]
    results += untested
    if not results and requested.options.default_key is not None and not matching:
        return [Candidate(requested.model_copy(update={"key": requested.options.default_key}))]
    is_retired = any(
        record.retired and (record.key, record.watermark) == (key_file.legacy_key, requested.watermark)
        for record in matching
    )
    if key_file.legacy_key is not None and not is_retired and (not matching or key_file.has_unrecorded_watermarks):
        results.append(Candidate(requested.model_copy(update={"key": key_file.legacy_key}), other_variant_scale=0))
    if not results:
        subject = f" for {requested.format_description()}" if provided.keys() - {"model"} else ""
        raise InputError(
            f"no key{subject} at {get_key_path()}: pass --key, or run `smoothmark serve` once to make one. "
            "`smoothmark keys list` shows the recorded and retired watermarks"
        )
    return _deduplicate_candidates(results)


def load_recorded_candidates() -> list[Candidate]:
    """Return every record that is not retired. The result can be empty."""
    try:
        key_file = read_key_file()
    except InputError as error:
        return [Candidate(None, "the recorded watermarks", str(error))]
    records = [record for record in key_file.records if not record.retired]
    return _deduplicate_candidates([_load_candidate(record, key_file) for record in records])


def get_detection_identity(settings: StoredWatermark) -> tuple[Any, ...]:
    """Settings with equal results have the same detector."""
    scheme = (settings.watermark, settings.options, settings.gamma, settings.key_count)
    return (*scheme, settings.provided_key, resolve_model_name(settings.model))


def _matches_filters(record: KeyRecord, requested: StoredWatermark, provided: dict[str, Any]) -> bool:
    names = provided.keys() & {"watermark", "gamma", "key_count"}
    if any(getattr(record, name) not in (None, getattr(requested, name)) for name in names):
        return False
    return not requested.watermark_config or record.has_config(requested)


def _load_candidate(
    record: KeyRecord, key_file: KeyFile, secrets: ProvidedSecrets | None = None, model: str | None = None
) -> Candidate:
    try:
        settings = record.load_settings(key_file.salt, secrets)
        if not settings.has_key:
            raise MissingKeyError("its record has no key")
    except LOAD_ERRORS as error:
        return Candidate(None, record.format_label(), str(error))
    scale = 0 if record.key_origin == "generated" else PROVIDED_KEY_VARIANT_SCALE
    settings = settings.model_copy(update={"model": model} if model and not record.has_model(model) else {})
    return Candidate(settings, record.format_label(), other_variant_scale=scale)


def _has_secrets(record: KeyRecord, candidate: Candidate, key_file: KeyFile, secrets: ProvidedSecrets) -> bool:
    """Return whether `record` uses the provided `secrets`."""
    if record.fingerprint and (record.key_origin in PROVIDED_ORIGINS or secrets.config):
        if not record.matches_fingerprint(key_file.salt, secrets):
            return False
        if record.key_origin in PROVIDED_ORIGINS:
            return True
    return secrets.key in (None, candidate.settings.provided_key if candidate.settings else record.key)


def _filter_by_model(candidates: list[tuple[KeyRecord, Candidate]], model: str | None) -> list[Candidate]:
    """`model` can be a copy or the new path of a recorded model, which has another key under its former name."""
    name = model and resolve_model_name(model)
    exact = [record for record, _ in candidates if record.has_model(name)]

    def is_selected(record: KeyRecord) -> bool:
        is_moved = False
        with suppress(OSError):
            is_moved = Path(record.model).is_absolute() and not Path(record.model).exists()
        return not exact or is_moved or any(record.has_same_scheme(other) for other in exact)

    ordered = sorted(candidates, key=lambda pair: not pair[0].has_model(name))
    return [candidate for record, candidate in ordered if is_selected(record)]


def _deduplicate_candidates(candidates: list[Candidate]) -> list[Candidate]:
    identities = [candidate.settings and get_detection_identity(candidate.settings) for candidate in candidates]
    return [
        candidate
        for index, candidate in enumerate(candidates)
        if candidate.settings is None or identities[index] not in identities[:index]
    ]
