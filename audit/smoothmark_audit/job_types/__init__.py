"""The measurements of an audit. A source of texts is an installed method or one of the audit's controls."""

from smoothmark_attacker.registry import METHODS
from smoothmark_audit.job_types.controls import CONTROL_JOBS
from smoothmark_audit.job_types.generation import GenerationJob
from smoothmark_shared.errors import InputError


def get_generation_job(name: str) -> GenerationJob:
    if name not in (source_names := dict.fromkeys([*METHODS.names, *CONTROL_JOBS])):
        raise InputError(f"unknown source {name!r}: choose from {', '.join(source_names)}")
    return CONTROL_JOBS.get(name) or GenerationJob(name, METHODS.load_class(name))


def list_installed_attacks() -> list[GenerationJob]:
    return [job_type for job_type in map(get_generation_job, METHODS.names) if job_type.goal != "control"]
