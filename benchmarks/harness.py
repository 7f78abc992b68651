"""Shared benchmark code: server processes, timing, and transformers' `generate` as a baseline."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import httpx
import psutil

from smoothmark_shared.text_files import read_rows

SMOOTHMARK = [sys.executable, "-m", "smoothmark"]
SMOL, SMALL_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENINGS = [row.text for row in read_rows(Path(str(files("smoothmark_audit") / "prompts" / "openings.txt")))]


@contextmanager
def start_server_process(command_line: Sequence[object]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Start a server on a free loopback port, and yield its root URL and process once /health succeeds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    root_url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*map(str, command_line), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{root_url}/health").is_success:
                        break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"{command_line[0]} exited before /health succeeded")
            yield root_url, process
        finally:
            process.terminate()


def time_command(label: str, *arguments: object) -> None:
    """Run the CLI, and print its time and peak memory.

    Memory is sampled, because the kernel's peak RSS for a child process starts at the parent's RSS.
    """
    start, peak_rss = time.perf_counter(), 0
    process = psutil.Popen([*SMOOTHMARK, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_rss, cpu_times = max(peak_rss, process.memory_info().rss), process.cpu_times()
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{label} failed")
    seconds = time.perf_counter() - start
    print(
        f"CLI {label}: {seconds:.1f} s ({cpu_times.user + cpu_times.system:.1f} s of CPU), {peak_rss >> 20} MiB",
        flush=True,
    )


def time_function(label: str, function: Callable[..., object], *arguments: object) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    function(*arguments)
    seconds = time.perf_counter() - start
    print(f"Python {label}: {seconds:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)", flush=True)


def time_transformers_generate(
    model: Any, model_name: str, prompts: Sequence[str], token_count: int, **options: Any
) -> float:
    """Return the seconds that transformers' `generate` takes on one batch, with the server's sampling settings."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(list(prompts), return_tensors="pt", padding=True).to(model.device)
    sampling = {"do_sample": True, "top_p": 0.9, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
    start = time.perf_counter()
    model.generate(**batch, max_new_tokens=token_count, min_new_tokens=token_count, **sampling, **options).cpu()
    return time.perf_counter() - start


def load_transformers_model(model_name: str) -> Any:
    from transformers import AutoModelForCausalLM

    from smoothmark_shared.models.loading import translate_load_errors

    with translate_load_errors(model_name):
        return AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
