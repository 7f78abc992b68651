"""A subprocess that parses untrusted files, so that a decompression bomb or a parser crash affects only that file."""

import pickle
import signal
import subprocess
import sys
from contextlib import suppress

from smoothmark_server.detection.parsing.formats.base import MAX_CPU_SECONDS, MAX_MEMORY_BYTES, ExtractedText
from smoothmark_server.detection.parsing.formats.dispatch import extract_text
from smoothmark_shared.errors import InputError

MEMORY_LIMIT_MESSAGE = f"it is damaged, or unpacks to more than the limit of {MAX_MEMORY_BYTES >> 30} GiB of memory"


class ExtractorProcess:
    """The subprocess is started for the first file, and restarted after a file that terminated it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def extract_text(self, format_name: str, raw_bytes: bytes) -> ExtractedText:
        if not hasattr(signal, "SIGPROF"):
            raise InputError(
                f"reading {format_name} files needs Linux or macOS (on Windows, WSL or Docker), which can limit the "
                "parser's CPU time; or save the text as .txt"
            )
        # -P keeps the working directory, which can contain untrusted files, out of the import path.
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        assert process.stdin and process.stdout
        try:
            pickle.dump((format_name, raw_bytes), process.stdin)
            process.stdin.flush()
            response = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            timed_out = process.returncode == -signal.SIGPROF
            response = (
                f"it takes longer to read than the limit of {MAX_CPU_SECONDS} seconds"
                if timed_out
                else MEMORY_LIMIT_MESSAGE
            )
        if isinstance(response, str):
            raise InputError(response)
        return response

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None


def _handle_request(format_name: str, raw_bytes: bytes) -> ExtractedText | str:
    """Return the extracted text, or an error message."""
    try:
        return extract_text(format_name, raw_bytes)
    except InputError as error:
        return str(error)
    except MemoryError:
        return MEMORY_LIMIT_MESSAGE


def _serve_requests() -> None:
    import resource  # It exists only on Unix, and plain text must be readable on every platform.

    with suppress(ValueError):  # macOS does not support this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:  # EOFError ends the loop.
        request = pickle.load(sys.stdin.buffer)
        # The timer counts CPU time, which does not depend on load. Its unhandled signal terminates even a C parser.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        pickle.dump(_handle_request(*request), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError):
        _serve_requests()
