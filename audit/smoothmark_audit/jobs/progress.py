"""Reports progress as a bar on a terminal, or else as periodic log lines, plus one line per finished job."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.progress import BarColumn, Progress, RenderableColumn, TaskProgressColumn
from rich.text import Text

from smoothmark_attacker.client.request_log import RequestLog
from smoothmark_audit.jobs.job import Job
from smoothmark_shared.progress import console, escape_terminal_text

OVERHEAD_QUERIES = 500  # The cost of starting and scoring a job, as an equivalent number of queries.
MAX_DURATION_IN_SECONDS = 90  # A longer duration is formatted in minutes.
BAR_INTERVAL_SECONDS, LOG_INTERVAL_SECONDS = 0.5, 15.0
_REQUEST_LOGS: ContextVar[list[RequestLog] | None] = ContextVar("request_logs", default=None)


def track_request_log(request_log: RequestLog) -> None:
    """Count the queries of `request_log` as progress of the job that runs in this process."""
    if (request_logs := _REQUEST_LOGS.get()) is not None:
        request_logs.append(request_log)


class EtaEstimator:
    """Estimates the remaining time from expected queries and throughput, since job sizes differ a hundredfold."""

    def __init__(self) -> None:
        self._completed_work, self._elapsed_seconds, self._last_finish_time = 0, 0.0, 0.0
        self._pending_work: dict[Job, int] = {}  # The expected queries of each unfinished job, in execution order.
        self._request_logs: list[RequestLog] = []  # Those of the running job.
        self._lock = threading.RLock()

    @contextmanager
    def track_jobs(self, jobs: Sequence[Job], stage: str) -> Iterator[Callable[[Job], None]]:
        """Yield a callback that must be called with each of `jobs` when it finishes."""
        self._pending_work = {job: OVERHEAD_QUERIES + job.job_type.estimate_work(job) for job in jobs}
        self._last_finish_time, self._request_logs = time.monotonic(), []
        total, stopped, status = sum(self._pending_work.values()), threading.Event(), RenderableColumn()
        columns = (stage, BarColumn(20), TaskProgressColumn(), status)
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(stage, total=total)

            def report_progress() -> None:
                while not stopped.wait(BAR_INTERVAL_SECONDS if console.is_terminal else LOG_INTERVAL_SECONDS):
                    with self._lock:
                        line, completed = self._describe_running_job(), total - self._get_remaining_work()
                    status.renderable = Text(escape_terminal_text(line))
                    bar.update(task, completed=completed)
                    if line and not console.is_terminal:
                        console.print(f"{stage}, {line}")

            def on_finished(job: Job) -> None:
                with self._lock:
                    now = time.monotonic()
                    self._completed_work, self._elapsed_seconds = (
                        self._completed_work + self._pending_work.pop(job),
                        self._elapsed_seconds + now - self._last_finish_time,
                    )
                    self._last_finish_time = now
                    self._request_logs.clear()
                    finished_count = len(jobs) - len(self._pending_work)
                    line = f"{finished_count} of {len(jobs)}: {job.label}. {self._describe_time_left()}"
                console.print(f"{stage}, {line}".rstrip())

            reporter, token = (
                threading.Thread(target=report_progress, daemon=True),
                _REQUEST_LOGS.set(self._request_logs),
            )
            reporter.start()
            try:
                yield on_finished
            finally:
                stopped.set()
                reporter.join()
                _REQUEST_LOGS.reset(token)

    def _count_queries(self) -> int:
        return sum(request_log.queries for request_log in self._request_logs)

    def _get_remaining_work(self) -> int:
        """Return the expected queries left. The running job's overhead counts until the job finishes."""
        expected = next(iter(self._pending_work.values()), OVERHEAD_QUERIES) - OVERHEAD_QUERIES
        return sum(self._pending_work.values()) - min(self._count_queries(), expected)

    def _describe_running_job(self) -> str:
        if not self._pending_work:
            return ""
        elapsed = _format_duration(time.monotonic() - self._last_finish_time)
        if not self._request_logs:  # The job sends no query, or runs in another process.
            return f"running for {elapsed}. {self._describe_time_left()}".rstrip()
        sent = f"{self._count_queries():,} queries sent in {elapsed}"
        return f"running {next(iter(self._pending_work)).label}: {sent}. {self._describe_time_left()}".rstrip()

    def _describe_time_left(self) -> str:
        """Include the running job's elapsed time, so that the estimate rises while the endpoint stalls."""
        if not (self._completed_work and (remaining := self._get_remaining_work())):
            return ""
        completed = self._completed_work + sum(self._pending_work.values()) - remaining
        seconds = (self._elapsed_seconds + time.monotonic() - self._last_finish_time) / completed * remaining
        return f"About {_format_duration(max(1, seconds))} left."


def _format_duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > MAX_DURATION_IN_SECONDS else f"{seconds:.0f} s"
