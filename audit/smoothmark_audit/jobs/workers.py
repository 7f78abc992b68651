"""Runs jobs in worker processes on this machine.

Much of a job is single-threaded Python, so two processes keep two cores busier than two threads of one process do.
`multiprocessing` is not used, because its workers would run the caller's script again.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from queue import LifoQueue

import cloudpickle
import torch

from smoothmark_audit.jobs.executor import JobRunner, execute_job_on_worker, pack_job, run_locally
from smoothmark_audit.jobs.job import Job
from smoothmark_audit.results.metrics import ResultModel
from smoothmark_audit.scenario import Study
from smoothmark_shared.errors import SmoothmarkError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker:
    """A process that reads pickled jobs from its standard input, and writes their records to its standard output."""

    def __init__(self, thread_count: int) -> None:
        self._environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(thread_count))
        self._process: subprocess.Popen[bytes] | None = None

    def start_process(self) -> None:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def run_job(self, job: Job) -> ResultModel:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            cloudpickle.dump(pack_job(job), process.stdin)
            process.stdin.flush()
            result: ResultModel | Exception = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise SmoothmarkError(
                f"the worker of {job.label} exited with status {process.wait()}. If memory ran out, pass --workers 1"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def close_pipes(self) -> None:
        if self._process:
            with suppress(BrokenPipeError):
                self._process.__exit__(None, None, None)


def count_workers(study: Study) -> int:
    """Return at most one worker per thread. Workers would multiply the use of a GPU's memory or of an endpoint."""
    devices = {scenario.device for scenario in study.settings}
    uses_gpu = devices - {"cpu", "auto"} or ("auto" in devices and torch.cuda.is_available())
    has_endpoint = any(scenario.url for scenario in study.settings)
    return 1 if uses_gpu or has_endpoint else min(study.workers, torch.get_num_threads())


@contextmanager
def start_workers(count: int) -> Iterator[JobRunner]:
    """Yield a runner that divides torch's threads among `count` workers. With one, jobs run in this process."""
    if count == 1:
        yield run_locally
        return
    workers = [Worker(max(1, torch.get_num_threads() // count)) for _ in range(count)]
    idle_workers, pool = LifoQueue[Worker](), ThreadPoolExecutor(count)
    for worker in workers:
        idle_workers.put(worker)

    def run_on_idle_worker(job: Job) -> tuple[Job, ResultModel]:
        worker = idle_workers.get()
        try:
            return job, worker.run_job(job)
        finally:
            idle_workers.put(worker)

    def run_in_workers(jobs: Sequence[Job]) -> Iterator[tuple[Job, ResultModel]]:
        for worker in workers:
            worker.start_process()
        # The largest jobs run first, so that the workers finish at about the same time.
        ordered_jobs = sorted(jobs, key=lambda job: (job.scenario.target or "", -job.job_type.estimate_work(job)))
        return (
            future.result() for future in as_completed(pool.submit(run_on_idle_worker, job) for job in ordered_jobs)
        )

    try:
        yield run_in_workers
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill_process()
        pool.shutdown()
        for worker in workers:
            worker.close_pipes()


def serve_jobs() -> None:
    """Write the record or the error of each job on standard input, until that is closed."""
    jobs, results = os.fdopen(sys.stdin.fileno(), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A scheme that prints must not corrupt the results.
    gc.freeze()  # The collection after each job then skips the imported modules.
    while jobs.peek(1):
        try:
            result = pickle.dumps(execute_job_on_worker(*pickle.load(jobs)))
        except Exception as error:
            result = _serialize_error(error)
        results.write(result)
        results.flush()


def _serialize_error(error: Exception) -> bytes:
    """Pickle `error` with its traceback as a note, or only its text if the parent could not unpickle it."""
    details = "".join(traceback.format_exception(error))
    error.add_note(f"In a worker:\n{details}")
    try:
        pickle.loads(serialized := pickle.dumps(error))
    except Exception:
        return pickle.dumps(
            SmoothmarkError(str(error)) if isinstance(error, SmoothmarkError) else RuntimeError(details)
        )
    return serialized


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):  # The parent reports an interrupt.
        serve_jobs()
