"""Compare the watermarked server's throughput with baselines. Servers alternate, and the median round is reported."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers import WatermarkingConfig

import to_gguf
from harness import SMALL_SMOL, SMOOTHMARK, load_transformers_model, start_server_process, time_transformers_generate
from llama_peer import build_llama_server
from load import (
    REPLY_TOKENS,
    RequestBody,
    build_unique_prompt,
    create_generation_factory,
    create_probe_factory,
    measure_query_rate,
)
from smoothmark_server.engine.thread_limiter import MAX_BACKOFF_SECONDS
from smoothmark_shared import defaults

Workloads = dict[str, Callable[[], float]]  # Each callable returns queries per second.
PROBE_SECONDS = 2
LONG_PROMPT_REPEATS = 30  # This gives about 650 tokens.
# Enable only the llama-server samplers that the request needs.
LLAMA_PROBE = {"post_sampling_probs": True, "samplers": ["temperature"]}
LLAMA_SAMPLING = {"samplers": ["temperature", "top_p"]}


def start_smoothmark(model: str, watermark: str = "2gram") -> Any:
    return start_server_process([*SMOOTHMARK, "serve", "--model", model, "--watermark", watermark, "--key", 15485863])


def build_workloads(root_url: str, probe_extra: RequestBody, extra: RequestBody) -> Workloads:
    url = f"{root_url}/v1/completions"
    measure_query_rate(url, 16, create_probe_factory(**probe_extra), 0.3)
    measure_query_rate(url, 16, create_generation_factory(max_tokens=8, **extra))
    return {
        "probes, 16 clients": partial(measure_query_rate, url, 16, create_probe_factory(**probe_extra), PROBE_SECONDS),
        "generation, 16 clients": partial(measure_query_rate, url, 16, create_generation_factory(**extra)),
        "generation, 1 client": partial(measure_query_rate, url, 1, create_generation_factory(**extra)),
        "long prompts, 4 clients": partial(
            measure_query_rate, url, 4, create_generation_factory(LONG_PROMPT_REPEATS, **extra)
        ),
    }


def build_transformers_workloads(name: str) -> Workloads:
    """Return workloads that call `generate` on one batch, with transformers' `lefthash` watermark."""
    model, watermarking_config = (
        load_transformers_model(name),
        WatermarkingConfig(greenlist_ratio=defaults.GAMMA, bias=defaults.DELTA),
    )

    def measure_generation(rows: int, tokens: int = REPLY_TOKENS) -> float:
        prompts = [build_unique_prompt() for _ in range(rows)]
        return (
            rows
            * tokens
            / time_transformers_generate(model, name, prompts, tokens, watermarking_config=watermarking_config)
        )

    measure_generation(16, 2)
    return {
        "generation, 16 clients": partial(measure_generation, 16),
        "generation, 1 client": partial(measure_generation, 1),
    }


def compare_rates(
    title: str, our_workloads: Workloads, baselines: dict[str, Workloads], options: argparse.Namespace
) -> None:
    print(title)
    for workload in (workload for workload in our_workloads if options.only in workload):
        rates = defaultdict(list)
        for _ in range(options.rounds):
            for name, workloads in {"smoothmark": our_workloads, **baselines}.items():
                if workload in workloads:
                    rates[name].append(workloads[workload]())
        medians = {name: statistics.median(values) for name, values in rates.items()}
        our_rate = medians.pop("smoothmark")
        rate_range = f"{min(rates['smoothmark']):.0f} to {max(rates['smoothmark']):.0f}"
        ratios = [f"{name} {value:.0f} ({our_rate / value:.2f}×)" for name, value in medians.items()]
        print(f"  {workload}: {our_rate:.0f} a second ({rate_range})", *ratios, sep=" | ", flush=True)


def compare_with_llama(options: argparse.Namespace) -> None:
    """llama-server computes no watermark. Both 16-bit formats are timed, because the faster depends on the CPU."""
    program = options.llama_server or build_llama_server()
    flags = ["--host", defaults.HOST, "-t", torch.get_num_threads(), "-np", 16, "-c", 16 * 1024]
    with ExitStack() as stack:
        directory, baselines = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for dtype in ("float16", "bfloat16"):
            to_gguf.main(SMALL_SMOL, str(directory / dtype), dtype)
            root_url, _ = stack.enter_context(start_server_process([program, "-m", directory / dtype, *flags]))
            baselines[f"llama-server, {dtype}"] = build_workloads(root_url, LLAMA_PROBE, LLAMA_SAMPLING)
        root_url, _ = stack.enter_context(start_smoothmark(SMALL_SMOL))
        streamed = create_generation_factory(stream=True, stream_options={"include_usage": True})
        our_workloads = build_workloads(root_url, {}, {}) | {
            "streaming, 16 clients": partial(measure_query_rate, f"{root_url}/v1/completions", 16, streamed),
            "chat, 16 clients": partial(
                measure_query_rate, f"{root_url}/v1/chat/completions", 16, create_generation_factory(chat=True)
            ),
        }
        compare_rates(SMALL_SMOL, our_workloads, baselines, options)


def compare_with_transformers(options: argparse.Namespace) -> None:
    for name in options.models:
        with start_smoothmark(name) as (root_url, _):
            baseline = build_transformers_workloads(name)
            our_workloads = {
                workload: measure
                for workload, measure in build_workloads(root_url, {}, {}).items()
                if workload in baseline
            }
            compare_rates(name, our_workloads, {"transformers": baseline}, options)


def measure_watermark_overhead(options: argparse.Namespace) -> None:
    with (
        start_smoothmark(SMALL_SMOL) as (watermarked_url, _),
        start_smoothmark(SMALL_SMOL, "none") as (unwatermarked_url, _),
    ):
        workload = "generation, 16 clients"
        our_workloads = {workload: build_workloads(watermarked_url, {}, {})[workload]}
        compare_rates(SMALL_SMOL, our_workloads, {"no watermark": build_workloads(unwatermarked_url, {}, {})}, options)


def measure_latency_under_load(options: argparse.Namespace) -> None:
    """Measure the latency of a 4-token request. The long requests stream, so that they can be canceled."""
    chat = {"messages": [{"role": "user", "content": "Tell me a long story."}], "ignore_eos": True}
    loads = {
        "one chat with n = 4 and 8 plain chats": [("chat/", chat | {"n": 4})] + [("chat/", chat)] * 8,
        "64 chats": [("chat/", chat | {"n": 16})] * 4,
        "two prompts of 7,000 tokens": [("", {"prompt": [token] * 7000}) for token in (1000, 1001)],
    }
    with start_smoothmark(SMALL_SMOL) as (root_url, _), httpx.Client(base_url=f"{root_url}/v1", timeout=None) as client:
        for name, requests in loads.items():
            with ExitStack() as stack:
                for route, body in requests:
                    stack.enter_context(client.stream("POST", f"{route}completions", json=body | {"stream": True}))
                latencies = [
                    4 / measure_query_rate(f"{root_url}/v1/completions", 1, create_generation_factory(max_tokens=4))
                    for _ in range(3)
                ]
            print(f"beside {name}: at most {max(latencies):.2f} s", flush=True)


def measure_rate_under_contention(options: argparse.Namespace) -> None:
    """Compare one client's rate beside a process that occupies one core with its rate on the idle machine."""
    with start_smoothmark(SMALL_SMOL) as (root_url, _):
        measure_rate = partial(measure_query_rate, f"{root_url}/v1/completions", 1, create_generation_factory())
        measure_rate()

        def measure_contended_rate() -> float:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
                try:
                    rate = measure_rate()
                finally:
                    process.kill()
            time.sleep(MAX_BACKOFF_SECONDS)  # The server restores its thread count before the next measurement.
            return rate

        workload = "generation, 1 client"
        title = f"{SMALL_SMOL} beside a busy process"
        compare_rates(title, {workload: measure_contended_rate}, {"idle": {workload: measure_rate}}, options)


if __name__ == "__main__":
    parts = {
        "against_llama": compare_with_llama,
        "against_transformers": compare_with_transformers,
        "watermark_cost": measure_watermark_overhead,
        "beside_busy_process": measure_rate_under_contention,
        "beside_long_work": measure_latency_under_load,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="against_llama")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only workloads whose name contains this")
    parser.add_argument("--llama-server", type=Path, help="a native build. Default: build and cache one")
    parser.add_argument("--models", nargs="+", default=[defaults.TARGET, defaults.REFERENCE], help="for transformers")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
