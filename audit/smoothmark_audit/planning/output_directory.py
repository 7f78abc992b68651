"""A study's --out directory holds one study's results and no secret. Its job cache is a private directory."""

import json
import re
import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_state_path

from smoothmark_attacker.client.transport import redact_url
from smoothmark_audit.jobs.store import JOB_ID_DIGITS, SECRET_FILE
from smoothmark_audit.results.files import drop_assumed_settings
from smoothmark_audit.results.output_files import (
    RESULTS_FILE,
    STUDY_FILE,
    archive_legacy_files,
    check_replaceable,
    check_report_replaceable,
    read_study_record,
)
from smoothmark_audit.scenario import EVALUATION_FIELDS, Scenario, Study
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console
from smoothmark_shared.storage import write_json

LEGACY_CACHE = "cells"  # The subdirectory of --out in which earlier releases cached jobs.
CACHE_FILE = re.compile(rf"[0-9a-f]{{{JOB_ID_DIGITS}}}\.json|{re.escape(SECRET_FILE)}")
SYSTEM_DIGEST_DIGITS = 8
STUDY_ID = re.compile(r"[0-9a-f]{32}")
# A rerun may change these fields, to resolve an inconclusive verdict or to score the same texts at another rate.
RERUN_FIELDS = ("max_texts", "max_queries", "false_positive_rate")


def build_public_configuration(study: Study) -> dict[str, Any]:
    """Serialize `study` without keys, credentials, system prompts, paths or assumptions about an endpoint."""
    configuration = study.model_dump(mode="json", exclude={"settings": {"__all__": {"key", "watermark_config"}}})
    for scenario, public_settings in zip(study.settings, configuration["settings"], strict=True):
        public_settings |= scenario.to_public_json() | {"url": scenario.url and redact_url(scenario.url)}
        if not scenario.evaluate:  # Unused fields are omitted, so that they do not change the identity of a study.
            for name in EVALUATION_FIELDS:
                if getattr(scenario, name) == Scenario.model_fields[name].get_default(call_default_factory=True):
                    del public_settings[name]
        if scenario.task:
            public_settings["task"] = Path(scenario.task).name
        if scenario.system:  # A system prompt is often confidential.
            digest = sha256(scenario.system.encode(errors="replace")).hexdigest()[:SYSTEM_DIGEST_DIGITS]
            public_settings["system"] = f"{len(scenario.system):,} characters, SHA-256 {digest}"
        public_settings |= {
            name: Path(public_settings[name]).name for name in ("prompts", "human_texts") if public_settings[name]
        }
    return configuration | {
        "settings": [drop_assumed_settings(public_settings) for public_settings in configuration["settings"]]
    }


def get_job_cache_directory(output_directory: Path) -> Path:
    """Return the default job cache of the study in `output_directory`, which also holds its secret."""
    if not STUDY_ID.fullmatch(study_id := str(read_study_record(output_directory).get("id"))):
        raise InputError(f"{output_directory / STUDY_FILE} is damaged: `id` must be 32 hexadecimal digits")
    return user_state_path("smoothmark") / "cells" / study_id


def validate_output_directory(output_directory: Path, cache_directory: Path | None, study: Study) -> Path:
    """Check that `study` may write to `output_directory`, and return its cache directory.

    The same settings may run again even if the key, the endpoint or the code has changed.
    """
    settings = [values | dict.fromkeys(RERUN_FIELDS) for values in build_public_configuration(study)["settings"]]
    for values in settings:  # The evaluation's curves are scored from the same texts at any rates.
        values.pop("false_positive_rates", None)
        values.pop("measure_meaning", None)
    identity = sha256(json.dumps([settings, study.guard], sort_keys=True).encode()).hexdigest()
    record = read_study_record(output_directory)
    is_legacy = bool(record) and "id" not in record
    if not is_legacy:
        check_replaceable(output_directory, [RESULTS_FILE] if record else [RESULTS_FILE, STUDY_FILE])
        if (output_directory / RESULTS_FILE).exists() and record.get("settings") != identity:
            reuse_hint = (
                f", and add --cells {cache_directory or get_job_cache_directory(output_directory)} to reuse its jobs"
                if record
                else ""
            )
            raise InputError(f"{output_directory} holds another study; choose another --out{reuse_hint}")
    check_report_replaceable(output_directory)
    archive_legacy_files(output_directory, [RESULTS_FILE, STUDY_FILE] if is_legacy else [])
    write_json(output_directory / STUDY_FILE, {"settings": identity, "id": record.get("id", uuid4().hex)})
    if not (cache_directory and cache_directory.resolve() == (output_directory / LEGACY_CACHE).resolve()):
        _move_legacy_cache(output_directory / LEGACY_CACHE, get_job_cache_directory(output_directory))
    cache_directory = cache_directory or get_job_cache_directory(output_directory)
    if cache_directory.resolve().is_relative_to(output_directory.resolve()):
        console.print(
            f"Do not share {cache_directory} with the report: it holds watermarked texts and the study's secret."
        )
    return cache_directory


def list_legacy_cache_files(output_directory: Path) -> list[Path]:
    """List the job records and the secret that an earlier release left in `output_directory`."""
    directory = output_directory / LEGACY_CACHE
    is_study = directory.is_dir() and not directory.is_symlink() and read_study_record(output_directory)
    return [path for path in directory.iterdir() if CACHE_FILE.fullmatch(path.name)] if is_study else []


def _move_legacy_cache(source: Path, destination: Path) -> None:
    """Move the secret with the records, so that the study keeps its key."""
    if paths := [path for path in list_legacy_cache_files(source.parent) if not (destination / path.name).exists()]:
        destination.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in paths:
            shutil.move(path, destination / path.name)
        if not any(source.iterdir()):
            source.rmdir()
        console.print(f"Moved the watermarked texts and the secret in {source} to {destination}.")
