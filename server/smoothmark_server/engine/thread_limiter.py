"""Reduces the model thread's OpenMP team while other work occupies some of the cores.

A forward pass has hundreds of barriers, so the whole team stalls whenever one of its threads is descheduled.
"""

import ctypes
import math
from contextlib import suppress
from pathlib import Path

SAMPLE_SECONDS = 0.1
# If threads wait for a core for a larger fraction of the time, a team of two is slower than one thread.
MAX_WAIT_FRACTION = 0.35
# The full team is retried after a backoff, which doubles while the contention lasts.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.2, 3.2


def read_run_queue_seconds() -> float:
    """Return the total time for which this process's threads were runnable but not running, or 0 if it is unknown."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread may have exited.
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


class ThreadLimiter:
    """It needs Linux and GNU OpenMP, and affects only the calling thread."""

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count = self._thread_count = max_thread_count
        self._set_team_size = ctypes.CDLL(None).omp_set_num_threads  # `torch.set_num_threads` affects new threads too.
        self._sample_time, self._run_queue_seconds = -math.inf, 0.0
        self._retry_time, self._backoff_seconds = 0.0, MIN_BACKOFF_SECONDS

    def update_thread_count(self, now: float) -> None:
        """Call it before each step, with the monotonic time."""
        if (elapsed_seconds := now - self._sample_time) < SAMPLE_SECONDS:
            return
        run_queue_seconds = read_run_queue_seconds()
        wait_fraction = (run_queue_seconds - self._run_queue_seconds) / elapsed_seconds
        self._sample_time, self._run_queue_seconds = now, run_queue_seconds
        if wait_fraction > MAX_WAIT_FRACTION and self._thread_count > 1:
            self._thread_count = max(1, self._thread_count - math.ceil(wait_fraction - MAX_WAIT_FRACTION))
            self._retry_time = now + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)
        elif self._thread_count == self._max_thread_count:
            self._backoff_seconds = MIN_BACKOFF_SECONDS
        elif now >= self._retry_time:
            self._thread_count = self._max_thread_count
        self._set_team_size(self._thread_count)
