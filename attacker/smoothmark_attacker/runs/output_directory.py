"""A run's output directory, which belongs to one set of settings and is used by one process at a time."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import orjson

from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.client.request_log import RequestLog
from smoothmark_attacker.client.transport import redact_url
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.errors import BudgetExhausted, EndpointError
from smoothmark_attacker.prompts import parse_conditions
from smoothmark_attacker.runs.change_detection import check_reuse
from smoothmark_attacker.runs.estimate_file import ESTIMATE_FILE, read_estimate_file
from smoothmark_attacker.runs.fingerprint import EndpointFingerprint, LogitFingerprint, capture_endpoint_fingerprint
from smoothmark_attacker.runs.recovery import LOGPROBS_FILE, UNFINISHED_LOGPROBS_FILE
from smoothmark_attacker.runs.texts_file import TEXTS_FILE, get_columns, read_texts
from smoothmark_attacker.settings import OPERATIONAL_FIELDS, AttackSettings
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.storage import encode_json, lock_directory, read_json, translate_os_errors, write_json
from smoothmark_shared.text_files import TextRow

SETTINGS_FILE, SUMMARY_FILE = "run.json", "summary.json"
REQUEST_LOG_FILE, REPLAY_CACHE_FILE = "ledger.jsonl", "journal.sqlite"
RESULT_FILES = (TEXTS_FILE, LOGPROBS_FILE, UNFINISHED_LOGPROBS_FILE, ESTIMATE_FILE)
RUN_FILES = (*RESULT_FILES, REQUEST_LOG_FILE, SUMMARY_FILE, REPLAY_CACHE_FILE, SETTINGS_FILE)
SQLITE_PAGE_BYTES = 1024  # SQLite's default page size is a multiple of this.
# The settings that a released run.json lacks, with the values that describe such a run.
ADDED_SETTINGS = {"tokenizer": None, "system": None, "temperature": 1}
FINGERPRINT_FIELD = "endpoint"  # In run.json.
NO_ENDPOINT_CHECK = {"endpoint_check": "not needed"}  # For a method that sent no request.


@dataclass
class Run:
    connector: Connector
    output_directory: Path | None
    already_complete: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # Fields of the summary.

    def get_summary(self) -> dict[str, Any]:
        return self.details | self.connector.request_log.get_summary()

    def mark_complete(self, *, include_opt_outs: bool = False) -> None:
        """Call this once the results are on disk. They remain valid even if no fingerprint can be captured."""
        self.details["complete"] = True
        if self.output_directory and self.connector.is_connected:
            with suppress(BudgetExhausted, EndpointError):
                fingerprint = capture_endpoint_fingerprint(self.connector.attack, include_opt_outs=include_opt_outs)
                path = self.output_directory / SETTINGS_FILE
                write_json(path, read_json(path) | {FINGERPRINT_FIELD: fingerprint.model_dump()})


@contextmanager
def open_run(
    command: str, settings: AttackSettings, prompts: Sequence[TextRow], output_directory: Path | str | None
) -> Iterator[Run]:
    """Start, resume or reuse the run in `output_directory`, and write its summary on exit.

    A run that is `already_complete` is yielded only after the endpoint has been checked for a change.
    """
    if output_directory is None:
        with closing(Connector(settings)) as connector:
            yield Run(connector, None)
        return
    identity, directory = _build_identity(command, settings, prompts), Path(output_directory)
    with lock_directory(directory), ExitStack() as stack:
        with translate_os_errors(directory):
            _validate_directory(directory, identity)
        previous_summary = _read_summary(directory)
        request_log = RequestLog(
            directory / REQUEST_LOG_FILE, settings.max_queries, previous_summary.get("requests", 0)
        )
        stack.callback(request_log.close)
        if previous_summary.get("complete"):
            connector = stack.enter_context(closing(Connector(settings, request_log)))
            yield _reuse_run(connector, directory, previous_summary)
            return
        _validate_unfinished_files(command, directory, prompts, request_log)
        replay_cache = stack.enter_context(closing(ReplayCache(directory / REPLAY_CACHE_FILE)))
        run = Run(Connector(settings, request_log, replay_cache), directory, details={"complete": False})
        try:
            yield run
        finally:
            run.connector.close()
            write_json(directory / SUMMARY_FILE, run.get_summary())
            if run.details["complete"] or not _has_progress(request_log):
                # With only the handshake to replay, the next attempt should discover the capabilities again.
                replay_cache.close()
                with translate_os_errors(directory / REPLAY_CACHE_FILE, "delete"):
                    (directory / REPLAY_CACHE_FILE).unlink()


def _reuse_run(connector: Connector, directory: Path, summary: dict[str, Any]) -> Run:
    fingerprint = _read_fingerprint(directory)
    try:
        check = check_reuse(connector, directory, fingerprint) if summary["queries"] else NO_ENDPOINT_CHECK
    finally:
        if (usage := connector.request_log.get_summary())["requests"] > summary["requests"]:
            write_json(directory / SUMMARY_FILE, summary | usage)
    return Run(connector, directory, True, summary | {"reused": True} | check)


def _has_progress(request_log: RequestLog) -> bool:
    return bool(set(request_log.get_summary()["phases"]) - {"connect"})


def _build_identity(command: str, settings: AttackSettings, prompts: Sequence[TextRow]) -> dict[str, Any]:
    """Return the contents of run.json, which must be equal for a run to be resumed or reused."""
    identity = settings.model_dump(mode="json", exclude=OPERATIONAL_FIELDS) | {
        "command": command,
        "url": redact_url(settings.url),
        "prompts": hashlib.sha256(encode_json([prompt.text for prompt in prompts], "prompts")).hexdigest(),
    }
    if prompts and (command != "recover" or any(parse_conditions(prompt).needs_chat for prompt in prompts)):
        columns = [(index, values) for index, values in enumerate(map(get_columns, prompts)) if values]
        identity["prompt_columns"] = hashlib.sha256(encode_json(columns, "prompts", orjson.OPT_SORT_KEYS)).hexdigest()
    return identity


def _validate_directory(directory: Path, identity: dict[str, Any]) -> None:
    """Raise InputError if `directory` holds another run's files. Otherwise record `identity` in it."""
    existing_files = [name for name in RUN_FILES if os.path.lexists(directory / name)]
    stored = read_json(directory / SETTINGS_FILE) if SETTINGS_FILE in existing_files else {}
    stored = ADDED_SETTINGS | stored if stored else stored
    if "command" not in stored:
        if existing_files:
            raise InputError(
                f"{directory} already holds {existing_files[0]}, from an unknown run; choose another --out"
            )
    elif changed := [name for name in stored if name != FINGERPRINT_FIELD and identity.get(name) != stored[name]]:
        if {*RESULT_FILES, REPLAY_CACHE_FILE}.intersection(existing_files) or _read_summary(directory).get("complete"):
            raise InputError(
                f"{directory} holds a run with other settings ({', '.join(changed)}); choose another --out"
            )
        # The earlier run failed to connect, as with a mistyped URL. Its request log is kept under another name.
        (directory / SUMMARY_FILE).unlink(missing_ok=True)
        if REQUEST_LOG_FILE in existing_files:
            candidates = (directory / f"ledger.abandoned-{index}.jsonl" for index in count(1))
            (directory / REQUEST_LOG_FILE).rename(next(path for path in candidates if not os.path.lexists(path)))
    else:
        return
    write_json(directory / SETTINGS_FILE, identity)


def _read_summary(directory: Path) -> dict[str, Any]:
    if not (path := directory / SUMMARY_FILE).exists():
        return {}
    summary = read_json(path)
    if not all(isinstance(summary.get(name), int) for name in ("complete", "requests", "queries")):
        raise InputError(f"{path} is damaged, or not written by this run; choose another --out")
    return summary


def _read_fingerprint(directory: Path) -> EndpointFingerprint | LogitFingerprint | None:
    if (document := read_json(directory / SETTINGS_FILE).get(FINGERPRINT_FIELD)) is not None:
        try:
            return validate_model(EndpointFingerprint, document)
        except InputError as error:
            raise InputError(f"{directory / SETTINGS_FILE} is damaged: {error}") from None
    estimate = read_estimate_file(directory) if (directory / ESTIMATE_FILE).exists() else {}
    return LogitFingerprint.from_arrays(estimate) if LogitFingerprint.is_stored_in(estimate) else None


def _validate_unfinished_files(
    command: str, directory: Path, prompts: Sequence[TextRow], request_log: RequestLog
) -> None:
    """Raise InputError for a file that the run would replace but did not write, or for a truncated replay cache."""
    if command in ("generate", "forge") and (directory / TEXTS_FILE).exists():
        read_texts(directory / TEXTS_FILE, prompts)
    if command in ("generate", "forge", "infer") and (directory / ESTIMATE_FILE).exists():
        read_estimate_file(directory)
    # SQLite opens an empty file as a new database and pads a partial last page. A write-ahead log can restore either.
    if (path := directory / REPLAY_CACHE_FILE).exists() and not Path(f"{path}-wal").exists():
        size = path.stat().st_size
        if size % SQLITE_PAGE_BYTES or (not size and _has_progress(request_log)):
            raise InputError(f"{path} is damaged (truncated); restore it, or choose another --out")
