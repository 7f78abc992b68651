"""A job, and the interface of the job type that runs it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from smoothmark_audit.results.metrics import ResultModel
from smoothmark_audit.scenario import Scenario
from smoothmark_shared.text_files import TextRow

JobRecord = TypeVar("JobRecord", bound=ResultModel)


class JobType(Generic[JobRecord]):
    """One measurement of an audit. It declares its inputs, so no other module refers to it by name."""

    name: str
    record_type: ClassVar[type[ResultModel]]
    uses_endpoint = True

    def get_relevant_fields(self) -> Collection[str]:
        """Return the scenario fields that can change the result. The job runs with defaults for all others."""
        raise NotImplementedError

    def get_implementation_classes(self) -> Collection[type]:
        """Return the classes whose code determines the result, which may come from a plug-in."""
        return ()

    def get_extra_models(self) -> Collection[str]:
        """Return the models that the job loads in addition to the scenario's."""
        return ()

    def validate_scenario(self, scenario: Scenario) -> None:
        """Raise InputError if the job cannot run in `scenario`."""

    def estimate_queries(self, job: "Job[JobRecord]") -> int:
        """Return an approximate query count, for the estimates of cost and remaining time."""
        return 0

    def estimate_work(self, job: "Job[JobRecord]") -> int:
        """Return the approximate duration, as an equivalent number of queries."""
        return self.estimate_queries(job)

    def run_job(self, job: "Job[JobRecord]") -> JobRecord:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Job(Generic[JobRecord]):
    """Every input that a worker needs, including the key."""

    job_type: JobType[JobRecord]
    scenario: Scenario  # Holds only the relevant fields, so that scenarios and studies share equal jobs.
    prompts: tuple[TextRow, ...]
    label: str
    noise_seed: int = field(repr=False)
    endpoint: str = ""  # The fingerprint of a running endpoint.

    def run(self) -> JobRecord:
        return self.job_type.run_job(self)
