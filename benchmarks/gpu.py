"""Checks the server on a GPU, and times it through HTTP against transformers' unwatermarked `generate`.

The model has Llama-3-8B's shape and random bfloat16 weights, and needs about 40 GB of GPU memory at the longest
context. Every request has a new random prompt, every round new lengths, and the clients run in another process. Rates
are completion tokens per second, and include the prefill. `--device cpu --small` runs the same code without a GPU.
The exit status is 1 if a check fails.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import httpx
import numpy as np
import torch

from gpu_peers import Round, measure_generate_rate, measure_matmul_limit
from load import RequestBody, create_probe_factory, measure_query_rate
from random_models import LLAMA_3_8B_SHAPE, SMALL_SHAPE, create_random_model
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.static.graphs import synchronizes_host
from smoothmark_shared.models.vocabulary import Vocabulary

SECTIONS = ("checks", "generation", "compiled_peer", "long_context", "schemes", "probes")
SCHEMES = "unigram 2gram 3gram keyed selfhash transformers kgw sweet synthid gumbel vllm sglang dipmark".split()  # noqa: SIM905
HEADLINE_SCHEME, PROBED_SCHEMES, KEY = "2gram", ("2gram", "vllm", "synthid"), 15485863
PROMPT_LENGTHS = range(8, 41)
CHECKED_TOKENS, MIN_Z = 128, 4
# Relative to the logits' standard deviation. Rounding in bfloat16 stays within it, and a wrong layer gives about 1.
LOGITS_TOLERANCE = 0.15


class Sizes(NamedTuple):
    shape: dict[str, int]
    client_counts: tuple[int, ...]
    completion_lengths: range
    long_prompt_lengths: range
    round_count: int
    probe_seconds: float


FULL_SIZES = Sizes(LLAMA_3_8B_SHAPE, (1, 16, 64), range(33, 49), range(3950, 4051), 3, 1.5)
SMALL_SIZES = Sizes(SMALL_SHAPE, (1, 2, 4), range(3, 6), range(90, 111), 1, 0.2)


def measure_probe_rate(url: str, seconds: float) -> float:
    measure_query_rate(url, 16, create_probe_factory(), seconds / 5)
    return measure_query_rate(url, 16, create_probe_factory(), seconds)


def build_request(prompt: list[int], max_tokens: int) -> RequestBody:
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 1, "top_p": 0.9, "ignore_eos": True}


class GpuBenchmark:
    """The baselines must be measured before `load_runner`, which modifies the model."""

    def __init__(self, model: Any, directory: str, sizes: Sizes, load_generator: Executor) -> None:
        self.model, self.sizes, self._load_generator = model, sizes, load_generator
        self._vocabulary, self._rng = Vocabulary(directory), np.random.default_rng(0)
        self.runner: ModelRunner

    def draw_prompt(self, lengths: range) -> list[int]:
        return self._rng.integers(1, self._vocabulary.size, self._rng.choice(lengths)).tolist()

    def draw_rounds(self, client_count: int, prompt_lengths: range = PROMPT_LENGTHS) -> list[Round]:
        return [
            Round([self.draw_prompt(prompt_lengths) for _ in range(client_count)], int(max_tokens))
            for max_tokens in self._rng.choice(self.sizes.completion_lengths, self.sizes.round_count)
        ]

    def measure_peer(self, rounds: Sequence[Round]) -> float:
        measure_generate_rate(self.model, [Round(rounds[0].prompts, 2)])
        return measure_generate_rate(self.model, rounds)

    def measure_compiled_peer(self, client_count: int) -> float:
        """This is the peer's best case: all rounds have the lengths that it was compiled for."""
        rounds = [Round(prompts, self.sizes.completion_lengths[-1]) for prompts, _ in self.draw_rounds(client_count)]
        measure = partial(measure_generate_rate, padded_length=PROMPT_LENGTHS[-1], cache_implementation="static")
        torch.compiler.reset()
        measure(self.model, rounds[:2])
        return measure(self.model, rounds)

    def load_runner(self) -> None:
        start = time.perf_counter()
        self.runner = ModelRunner(lambda: self.model, backend="static")
        print(f"start-up: {time.perf_counter() - start:.1f} s, with a KV cache of {self.runner.cache_tokens:,} tokens")

    @contextmanager
    def serve_scheme(self, scheme: str) -> Iterator[tuple[str, Engine]]:
        """Yield the completions URL after one short warm-up round, which compiles the scheme's kernels."""
        settings = ServerSettings(model=self._vocabulary.name, watermark=scheme, key=KEY)
        engine = Engine(self.runner, self._vocabulary, settings.build_watermark(self._vocabulary), settings)
        with serve_engine(engine) as base_url:
            url = f"{base_url}/completions"
            self.measure_server(
                url, [Round(self.draw_rounds(count)[0].prompts, 8) for count in self.sizes.client_counts]
            )
            yield url, engine

    def measure_server(self, url: str, rounds: Sequence[Round]) -> float:
        token_count, seconds = 0, 0.0
        for prompts, max_tokens in rounds:
            rate = self._send_requests(url, len(prompts), [build_request(prompt, max_tokens) for prompt in prompts])
            token_count += len(prompts) * max_tokens
            seconds += len(prompts) * max_tokens / rate
        return token_count / seconds

    def measure_sustained_load(self, url: str, client_count: int) -> float:
        """Each client sends requests of varying lengths back to back, so that most steps include a prefill."""
        lengths = self._rng.choice(self.sizes.completion_lengths, 100 * client_count * self.sizes.round_count).tolist()
        requests = [build_request(self.draw_prompt(PROMPT_LENGTHS), max_tokens) for max_tokens in lengths]
        return self._send_requests(url, client_count, requests, self.sizes.probe_seconds)

    def _send_requests(self, url: str, client_count: int, requests: list[RequestBody], seconds: float = 0) -> float:
        build_body = partial(next, iter(requests))
        return self._load_generator.submit(measure_query_rate, url, client_count, build_body, seconds).result()

    def report_schemes(self, schemes: Sequence[str]) -> None:
        client_count, rates = self.sizes.client_counts[-1], {}
        lengths = [max_tokens for _, max_tokens in self.draw_rounds(1)]
        for scheme in ("none", *schemes):
            rounds = [
                Round(prompts, length)
                for (prompts, _), length in zip(self.draw_rounds(client_count), lengths, strict=True)
            ]
            with self.serve_scheme(scheme) as (url, _):
                rates[scheme] = self.measure_server(url, rounds)
            cost = 1 - rates[scheme] / rates["none"]
            print(f"{scheme}, {client_count} clients: {rates[scheme]:,.0f} (costs {cost:.0%})")

    def report_probes(self) -> None:
        rates = {}
        for scheme in PROBED_SCHEMES:
            with self.serve_scheme(scheme) as (url, _):
                rates[scheme] = self._load_generator.submit(measure_probe_rate, url, self.sizes.probe_seconds).result()
            print(f"bias probes, {scheme}: {rates[scheme]:,.0f} ({rates[scheme] / rates[HEADLINE_SCHEME]:.2f}×)")

    def run_checks(self, prompts: list[list[int]], expected_logits: torch.Tensor) -> bool:
        checks = {}
        self.runner.compute_next_logits([prompt[:-1] for prompt in prompts])
        errors = (self.runner.compute_next_logits(prompts) - expected_logits).std(1) / expected_logits.std(1)
        for prompt, error in zip(prompts, errors.tolist(), strict=True):
            label = f"after {len(prompt):,} tokens, logits differ from transformers' by {error:.3f} of their deviation"
            checks[label] = error < LOGITS_TOLERANCE
        if self.runner.device.type == "cuda":
            run_step = partial(self.runner.compute_next_logits, [[*prompt, 1] for prompt in prompts])
            checks["a forward pass does not wait for the GPU"] = not synchronizes_host(run_step)
        with self.serve_scheme(HEADLINE_SCHEME) as (url, engine):
            request = build_request(prompts[0], CHECKED_TOKENS) | {"logprobs": 0, "return_tokens_as_token_ids": True}
            labels = httpx.post(url, json=request, timeout=None).json()["choices"][0]["logprobs"]["tokens"]
        z = TokenDetector(engine.watermark).detect_sequences([[int(label.partition(":")[2]) for label in labels]])[0].z
        checks[f"the watermark is detected at z = {z:.1f}"] = z > MIN_Z
        for label, is_passed in checks.items():
            print("ok:" if is_passed else "FAILED:", label)
        return all(checks.values())


def run_sections(benchmark: GpuBenchmark, sections: Sequence[str], schemes: Sequence[str]) -> bool:
    """Print the results of `sections`, and return whether all checks passed."""
    model, sizes = benchmark.model, benchmark.sizes
    workloads: dict[str, list[Round]] = {}
    for count in sizes.client_counts if "generation" in sections else ():
        print(f"limit, {count} clients: {measure_matmul_limit(model, count):,.0f}")
        workloads[f"{count} clients"] = benchmark.draw_rounds(count)
    for count in sizes.client_counts[:-1] if "long_context" in sections else ():
        workloads[f"{count} clients, long prompts"] = benchmark.draw_rounds(count, sizes.long_prompt_lengths)[:2]
    peer_rates = {label: benchmark.measure_peer(rounds) for label, rounds in workloads.items()}
    for count in sizes.client_counts if "compiled_peer" in sections else ():
        print(
            f"transformers with a compiled static cache, {count} clients: {benchmark.measure_compiled_peer(count):,.0f}"
        )
    prompts = [benchmark.draw_prompt(lengths) for lengths in (PROMPT_LENGTHS, sizes.long_prompt_lengths)]
    input_ids = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    expected_logits = torch.cat([model(ids, logits_to_keep=1).logits[0] for ids in input_ids]).float()

    benchmark.load_runner()
    is_passed = "checks" not in sections or benchmark.run_checks(prompts, expected_logits)
    with benchmark.serve_scheme(HEADLINE_SCHEME) as (url, _):
        for label, rounds in workloads.items():
            rate, peer_rate = benchmark.measure_server(url, rounds), peer_rates[label]
            print(f"{HEADLINE_SCHEME}, {label}: {rate:,.0f} | transformers {peer_rate:,.0f} ({rate / peer_rate:.2f}×)")
        for count in sizes.client_counts[1:] if "generation" in sections else ():
            print(f"{HEADLINE_SCHEME}, {count} clients, sustained: {benchmark.measure_sustained_load(url, count):,.0f}")
    if "probes" in sections:
        benchmark.report_probes()
    if "schemes" in sections:
        benchmark.report_schemes(schemes)
    return is_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="two narrow layers, and few clients")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, help="for the section `schemes`")
    options = parser.parse_args()
    if options.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("torch finds no GPU. --device cpu --small runs the same code without one.")
        torch.cuda.set_device(torch.empty(0, device=options.device).device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # transformers is faster without it too.
        print(torch.cuda.get_device_name(), f"with torch {torch.__version__}")
    sizes, context = SMALL_SIZES if options.small else FULL_SIZES, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as load_generator:
        load_generator.submit(int)  # The process starts while the model is built.
        model = create_random_model(directory, options.device, sizes.shape)
        benchmark = GpuBenchmark(model, directory, sizes, load_generator)
        sys.exit(not run_sections(benchmark, options.sections, options.schemes))


if __name__ == "__main__":
    main()
