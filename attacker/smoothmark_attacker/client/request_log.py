"""A log with one line per request. The line is written before the request is sent, so a crash hides no cost."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import orjson

from smoothmark_attacker.errors import BudgetExhausted
from smoothmark_shared.errors import InputError
from smoothmark_shared.storage import translate_os_errors

COUNT_FIELDS = ("requests", "queries", "prompt_tokens")
UNSENT, LOST, UNUSABLE = "unreachable", "lost", "unusable"  # The non-HTTP statuses.
LINE_START = b'{"time":'
PADDING_BYTES = 20  # The padding lets the final status overwrite the line in place.


@dataclass
class RequestLogEntry:
    fields: dict[str, Any]
    offset: int
    width: int


class RequestLog:
    def __init__(self, path: Path | None = None, max_queries: int | None = None, min_requests: int = 0) -> None:
        """Open the log. An existing file with fewer than `min_requests` entries is rejected as truncated."""
        self.max_queries, self.current_phase = max_queries, "connect"
        self._phase_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._total_counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._file: FileIO | None = None
        self._file_size = 0
        if path is not None:
            self._path = path
            with translate_os_errors(path):
                if path.exists():
                    self._load_entries(min_requests)
                else:
                    path.touch()
                self._file = FileIO(path, "r+")

    @property
    def queries(self) -> int:
        return self._total_counts["queries"]

    @property
    def remaining_queries(self) -> float:
        return float("inf") if self.max_queries is None else self.max_queries - self.queries

    @contextmanager
    def enter_phase(self, name: str) -> Iterator[None]:
        previous_phase, self.current_phase = self.current_phase, name
        try:
            yield
        finally:
            self.current_phase = previous_phase

    def begin_request(self, path: str, max_cost: int, prompt_tokens: int) -> RequestLogEntry:
        """Log a request at `max_cost` queries until `finish_request`.

        Raise `BudgetExhausted` if that is over budget.
        """
        with self._lock:
            if max_cost > self.remaining_queries:
                raise BudgetExhausted(f"stopped at {self.queries:,} queries, within --max-queries {self.max_queries}")
            fields = {
                "time": round(time.time(), 3),
                "phase": self.current_phase,
                "path": path,
                "status": None,
                "queries": max_cost,
                "prompt_tokens": prompt_tokens,
            }
            entry = RequestLogEntry(fields, self._file_size, len(orjson.dumps(fields)) + PADDING_BYTES)
            self._write_entry(entry)
            self._file_size += entry.width + 1
            self._update_counts(fields, 1)
            return entry

    def finish_request(self, entry: RequestLogEntry, status: int | str, queries: int, prompt_tokens: int) -> None:
        with self._lock:
            self._update_counts(entry.fields, -1)
            entry.fields.update(status=status, queries=queries, prompt_tokens=prompt_tokens)
            self._update_counts(entry.fields, 1)
            self._write_entry(entry)

    def get_summary(self) -> dict[str, Any]:
        def select_counts(counter: Counter[str]) -> dict[str, int]:
            return {name: counter[name] for name in COUNT_FIELDS}

        return {
            **select_counts(self._total_counts),
            "phases": {name: select_counts(counter) for name, counter in self._phase_counts.items()},
        }

    def close(self) -> None:
        if self._file is not None:
            with translate_os_errors(self._path), self._file as file:
                self._file = None
                file.truncate(self._file_size)

    def _load_entries(self, min_requests: int) -> None:
        advice = "restore it, or delete it to count queries from 0"
        with self._path.open("rb") as lines:
            for line_number, line in enumerate(lines, 1):
                # A full disk truncates the last line before its request is sent.
                if not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)]):
                    break
                try:
                    self._update_counts(orjson.loads(line), 1)
                except (ValueError, KeyError, TypeError):
                    raise InputError(f"{self._path}, line {line_number}: damaged; {advice}") from None
                self._file_size += len(line)
        if (request_count := self._total_counts["requests"]) < min_requests:
            raise InputError(f"{self._path} is damaged: it has {request_count} of {min_requests} requests; {advice}")

    def _update_counts(self, fields: dict[str, Any], sign: int) -> None:
        for counter in (self._total_counts, self._phase_counts[fields["phase"]]):
            counter["requests"] += sign * (fields["status"] != UNSENT)
            counter["queries"] += sign * fields["queries"]
            counter["prompt_tokens"] += sign * fields["prompt_tokens"]

    def _write_entry(self, entry: RequestLogEntry) -> None:
        """The caller must hold the lock, which also protects the file position."""
        if self._file is None:
            return
        line, written_bytes = orjson.dumps(entry.fields).ljust(entry.width) + b"\n", 0
        with translate_os_errors(self._path):
            self._file.seek(entry.offset)
            while written_bytes < len(line):
                written_bytes += self._file.write(line[written_bytes:])
