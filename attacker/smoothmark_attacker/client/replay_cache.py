"""The last checkpoint and all responses since it. A resumed run replays them instead of repeating the queries."""

import hashlib
import io
import sqlite3
import threading
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from smoothmark_attacker.state import NamedArrays
from smoothmark_shared.errors import InputError, StorageError
from smoothmark_shared.storage import PRIVATE_MODE, translate_os_errors


class ReplayCache:
    """A SQLite response cache. If `path` is None, no responses are stored."""

    def __init__(self, path: Path | None = None) -> None:
        self.bytes_since_checkpoint = 0
        self._repeat_counts: Counter[bytes] = Counter()
        self._lock = threading.Lock()
        self._is_bypassed = False
        self._path, self.is_resumed = path, False
        self._database: sqlite3.Connection | None = None
        self._memory_checkpoint: NamedArrays | None = None
        if path is not None:
            try:
                self._open_database(path)
            except BaseException:
                self.close()
                raise

    def _open_database(self, path: Path) -> None:
        with translate_os_errors(path), self._translate_errors():
            # The file can contain the watermark key. SQLite gives its auxiliary files the same mode.
            path.touch(PRIVATE_MODE)
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, lasting INTEGER, content BLOB);"
                "CREATE TABLE IF NOT EXISTS checkpoint (only INTEGER PRIMARY KEY, state BLOB);"
            )
            self.is_resumed = bool(self._database.execute("SELECT 1 FROM replies").fetchone())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StorageError(f"cannot write {self._path}: {error}") from error
        except (sqlite3.DatabaseError, zipfile.BadZipFile, EOFError, ValueError) as error:
            raise InputError(f"{self._path} is damaged ({error}); restore it, or choose another --out") from error

    @contextmanager
    def bypass_cache(self) -> Iterator[None]:
        """Disable reads and writes within the context, for requests that check the endpoint's current state."""
        was_bypassed, self._is_bypassed = self._is_bypassed, True
        try:
            yield
        finally:
            self._is_bypassed = was_bypassed

    def build_key(self, request: bytes) -> bytes:
        """Return a key that includes the repeat count, so that each repeat of `request` has a separate response."""
        if not self._database or self._is_bypassed:
            return b""
        digest = hashlib.blake2b(request, digest_size=16).digest()
        with self._lock:
            self._repeat_counts[digest] += 1
            return digest + b"%d" % self._repeat_counts[digest]

    def get_response(self, key: bytes) -> bytes | None:
        if not self._database or self._is_bypassed:
            return None
        with self._lock, self._translate_errors():
            row = self._database.execute("SELECT content FROM replies WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def store_response(self, key: bytes, content: bytes, *, is_persistent: bool) -> None:
        """Store `content` under `key`. If `is_persistent` is true, checkpoints do not delete it."""
        if self._database and not self._is_bypassed:
            with self._lock, self._translate_errors(), self._database:
                self._database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", (key, is_persistent, content))
                self.bytes_since_checkpoint += len(content)

    def save_checkpoint(self, state: NamedArrays) -> None:
        self._replace_checkpoint(state, "DELETE FROM replies WHERE NOT lasting")

    def reset_cache(self, checkpoint: NamedArrays | None = None) -> None:
        """Delete all responses. `checkpoint` becomes the stored checkpoint, even if the cache has no path."""
        self._replace_checkpoint(checkpoint, "DELETE FROM replies")
        self._memory_checkpoint, self.is_resumed = checkpoint, False

    def load_checkpoint(self) -> NamedArrays | None:
        if not self._database:
            return self._memory_checkpoint
        with self._translate_errors():
            row = self._database.execute("SELECT state FROM checkpoint").fetchone()
            return dict(np.load(io.BytesIO(row[0]))) if row else None

    def _replace_checkpoint(self, state: NamedArrays | None, delete_statement: str) -> None:
        if not self._database:
            return
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **state or {})
        with self._lock, self._translate_errors(), self._database:
            self._database.execute("DELETE FROM checkpoint")
            if state is not None:
                self._database.execute("INSERT INTO checkpoint VALUES (0, ?)", (buffer.getvalue(),))
            self._database.execute(delete_statement)
        self._repeat_counts.clear()
        self.bytes_since_checkpoint = 0

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
