"""Provides each job's record from memory or the store, or by running the job locally or on a Ray cluster."""

import gc
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import cloudpickle

from smoothmark_audit.jobs.job import Job, JobRecord
from smoothmark_audit.jobs.progress import EtaEstimator
from smoothmark_audit.jobs.records import GenerationRecord
from smoothmark_audit.jobs.store import JobStore, compute_job_id
from smoothmark_audit.results.metrics import ResultModel
from smoothmark_server.watermarks import WATERMARKS
from smoothmark_server.watermarks.external.loading import SchemeSource, register_scheme, scheme_sources
from smoothmark_shared.errors import InputError, SmoothmarkError
from smoothmark_shared.progress import console

MAX_RETRIES = 3
SCALE_UP_SECONDS = 900  # A cloud GPU node can take several minutes to start.
# Yields each job with its record, in order of completion.
JobRunner = Callable[[Sequence[Job]], Iterator[tuple[Job, ResultModel]]]


class CachingExecutor:
    def __init__(self, store: JobStore, execute: JobRunner) -> None:
        self._store, self._execute = store, execute
        self._job_ids: dict[Job, str] = {}
        self._records: dict[str, ResultModel] = {}
        self.run_count, self.reused_count = 0, 0
        self._eta_estimator = EtaEstimator()

    def __getitem__(self, job: Job[JobRecord]) -> JobRecord:
        return cast(JobRecord, self._records[self._get_job_id(job)])

    def run_uncached(self, job: Job[JobRecord]) -> JobRecord:
        """Run `job` in this process, once per audit, without storing its record."""
        if self._get_job_id(job) not in self._records:
            # A separate estimator, since a few sequential requests do not predict the throughput of batches.
            with EtaEstimator().track_jobs([job], "Examining") as on_finished:
                self._records[self._get_job_id(job)] = job.run()
                on_finished(job)
        return self[job]

    def run_missing_jobs(self, jobs: Iterable[Job], stage: str) -> None:
        """Load or run each of `jobs` that has no record yet. `stage` labels the progress output."""
        missing: dict[str, Job] = {}
        reused_labels = []
        for job in jobs:
            if (job_id := self._get_job_id(job)) in self._records or job_id in missing:
                continue
            if (cached_record := self._store.load_record(job, job_id)) is None:
                missing[job_id] = job
            else:
                self._records[job_id] = cached_record
                reused_labels.append(job.label)
        if reused_labels:
            self.reused_count += len(reused_labels)
            console.print(f"{stage}: reused {'; '.join(reused_labels)}.")
        if missing:
            # Sorting by model loads each model once.
            self._run_jobs(sorted(missing.values(), key=lambda job: job.scenario.models), stage)

    def _run_jobs(self, jobs: Sequence[Job], stage: str) -> None:
        with self._eta_estimator.track_jobs(jobs, stage) as on_finished:
            for job, record in self._execute(jobs):
                self._records[self._get_job_id(job)] = record
                # The quota of a running endpoint resets, so a job that it stopped is not cached.
                if not (job.scenario.url and isinstance(record, GenerationRecord) and record.stopped_by_quota):
                    self._store.save_record(self._get_job_id(job), record)
                self.run_count += 1
                on_finished(job)

    def _get_job_id(self, job: Job) -> str:
        if job not in self._job_ids:
            self._job_ids[job] = compute_job_id(job, self._store.secret)
        return self._job_ids[job]


def execute_job(job: Job) -> ResultModel:
    record = job.run()
    gc.collect()  # A stopped server's large caches are freed only by a garbage collection.
    return record


def pack_job(job: Job) -> tuple[Job, SchemeSource | None, bytes]:
    """Return the arguments of `execute_job_on_worker`."""
    name = job.scenario.watermark
    return job, scheme_sources.get(name), cloudpickle.dumps(WATERMARKS.load_class(name))


def execute_job_on_worker(job: Job, source: SchemeSource | None, pickled_class: bytes) -> ResultModel:
    """Register the job's scheme first if it is not installed, so that the worker needs no copy of its file."""
    if source:
        source.import_module()
        register_scheme(job.scenario.watermark, pickle.loads(pickled_class), source)
    return execute_job(job)


def run_locally(jobs: Sequence[Job]) -> Iterator[tuple[Job, ResultModel]]:
    return ((job, execute_job(job)) for job in jobs)


@contextmanager
def connect_ray(address: str, gpus_per_job: float) -> Iterator[JobRunner]:
    """Yield a runner that submits jobs to the cluster at `address`, and retries a job whose worker dies."""
    try:
        import ray
    except ImportError:
        raise InputError('--ray-address needs the ray extra: pip install ".[ray]"') from None
    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from None
    # By default a worker with a GPU exits after each task, and the next one would load the models again.
    remote = ray.remote(num_cpus=1, num_gpus=gpus_per_job, max_retries=MAX_RETRIES, max_calls=0)
    task = remote(execute_job_on_worker)

    def run_remotely(jobs: Sequence[Job]) -> Iterator[tuple[Job, ResultModel]]:
        pending, failures = {task.remote(*pack_job(job)): job for job in jobs}, []
        while pending:
            (finished_ref,), _ = ray.wait(list(pending))
            job = pending.pop(finished_ref)
            try:
                yield job, ray.get(finished_ref)
            except ray.exceptions.RayError as error:  # The other jobs still finish, and are cached.
                failures.append(f"{job.label} failed: {getattr(error, 'cause', error)}")
        if failures:
            raise SmoothmarkError(failures[0])

    try:
        if gpus_per_job > max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]):
            shortage = f"no node of the cluster has {gpus_per_job:g} GPUs"
            console.print(f"Waiting up to {SCALE_UP_SECONDS} s for the autoscaler: {shortage}.")
            # A pending task makes the autoscaler add a node.
            if not ray.wait([remote(lambda: None).remote()], timeout=SCALE_UP_SECONDS)[0]:
                raise InputError(shortage)
        yield run_remotely
    finally:
        ray.shutdown()
