"""The job cache: a private directory of finished jobs' records, and of the secret that a study's keys derive from.

A record's file name is a hash of every input of its job, so a cached record is never stale.
"""

import hmac
import inspect
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import cast

import orjson
from pydantic import ValidationError

from smoothmark_attacker.prompts import parse_conditions
from smoothmark_audit import models
from smoothmark_audit.jobs.job import Job, JobRecord
from smoothmark_server.watermarks import WATERMARKS
from smoothmark_server.watermarks.external.loading import get_source_digest
from smoothmark_shared.errors import InputError
from smoothmark_shared.storage import FORMAT_VERSION, read_json, write_json

SECRET_FILE = ".secret"  # A dotfile, so that copying the directory's files with a glob omits it.
SECRET_BITS = 128
PACKAGES = ("smoothmark_shared", "smoothmark_server", "smoothmark_attacker", "smoothmark_audit")
LIBRARIES = ("torch", "transformers", "numpy")
# These modules only plan jobs or read their records, so a change in them does not invalidate the cache.
UNHASHED_MODULES = ("report", "results", "aggregation", "planning", "presets", "guard_policies")
JOB_ID_DIGITS = 24


class JobStore:
    """The records hold watermarked texts, so only the owner can read the directory."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory = directory
        if not (directory / SECRET_FILE).exists():
            # A temporary file is created with mode 0600, and os.link never replaces the secret of a concurrent study.
            with tempfile.NamedTemporaryFile(dir=directory) as temporary_file, suppress(FileExistsError):
                temporary_file.write(
                    orjson.dumps({"format_version": FORMAT_VERSION, "secret": secrets.token_hex(SECRET_BITS // 8)})
                )
                temporary_file.flush()
                os.fsync(temporary_file.fileno())
                os.link(temporary_file.name, directory / SECRET_FILE)
        self.secret = int(read_json(directory / SECRET_FILE)["secret"], 16)

    def load_record(self, job: Job[JobRecord], job_id: str) -> JobRecord | None:
        if not (path := self.directory / f"{job_id}.json").exists():
            return None
        try:
            return cast(JobRecord, job.job_type.record_type.model_validate(read_json(path)))
        except ValidationError:
            raise InputError(f"{path} is damaged: delete it, and its job will run again") from None

    def save_record(self, job_id: str, record: JobRecord) -> None:
        write_json(self.directory / f"{job_id}.json", record.model_dump(mode="json"))

    def count_records(self) -> int:
        return sum(1 for _ in self.directory.glob("*.json"))


def compute_job_id(job: Job, secret: int) -> str:
    """Return an HMAC under the store's `secret`. A plain hash in a file name would allow a search for the key."""
    scenario = job.scenario
    classes = (*job.job_type.get_implementation_classes(), WATERMARKS.load_class(scenario.watermark))
    inputs = [
        job.job_type.name,
        scenario.model_dump(mode="json"),
        [(row.text, asdict(parse_conditions(row))) for row in job.prompts],
        job.noise_seed,
        job.endpoint,
        _hash_project_source(),
        get_source_digest(scenario.watermark),
        sorted(set(map(_hash_plugin_source, classes))),
        [models.get_revision(name) for name in (*scenario.models, *job.job_type.get_extra_models())],
    ]
    return hmac.digest(str(secret).encode(), json.dumps(inputs, sort_keys=True).encode(), sha256).hex()[:JOB_ID_DIGITS]


@cache
def _hash_project_source() -> str:
    roots = [Path(inspect.getfile(sys.modules[name])).parent for name in PACKAGES]
    files = [
        path
        for root in roots
        for path in sorted(root.rglob("*.py"))
        if not (root.name == "smoothmark_audit" and path.relative_to(root).with_suffix("").parts[0] in UNHASHED_MODULES)
    ]
    return " ".join([_hash_files(files), *map(version, LIBRARIES)])


@cache
def _hash_plugin_source(plugin_class: type) -> str:
    """Hash the packages that define `plugin_class` and its bases. Like the imported code, the hash is cached."""
    package_names = {base.__module__.partition(".")[0] for base in plugin_class.__mro__} - {
        *PACKAGES,
        *sys.stdlib_module_names,
    }
    files = []
    for module in map(sys.modules.get, sorted(package_names)):
        package_files = sorted(path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*.py"))
        module_file = Path(getattr(module, "__file__", None) or "")  # A notebook or standard input has no file.
        files += package_files or [module_file] * module_file.is_file()
    return f"{plugin_class.__module__}.{plugin_class.__qualname__} {_hash_files(files)}"


def _hash_files(files: Iterable[Path]) -> str:
    return sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
