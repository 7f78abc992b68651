"""Time each command through the CLI and the Python API, at a small and a large input size."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import smoothmark
from harness import OPENINGS, SMOOTHMARK, start_server_process, time_command, time_function
from smoothmark_shared import defaults
from smoothmark_shared.storage import read_json

KEY = 6364136223846793005
SIZES = (4, 40)


def benchmark_attacks(directory: Path) -> None:
    """Time the attack commands. documents.py times `detect`."""
    time_command("--help", "--help")
    with start_server_process([*SMOOTHMARK, "serve", "--key", KEY]) as (root_url, _):

        def time_cli_and_api(name: str, label: str, count: int = 0, **options: Any) -> Path:
            """The two calls use different prompts, so that the second does not benefit from the server's cache."""
            options["url"], output_directory = f"{root_url}/v1", directory / f"{name} {label}"
            flags = [
                f"--{flag.replace('_', '-')}" + f"={value}" * (value is not True) for flag, value in options.items()
            ]
            if count:
                (prompt_file := directory / "prompts.txt").write_text(
                    "\n".join(build_prompts(f"{name} by command", count))
                )
                flags.append(f"--prompts={prompt_file}")
            time_command(f"{name} {label}", name, "--out", output_directory, *flags)
            print(f"  {read_json(output_directory / 'summary.json')['queries']:,} queries")
            arguments = [build_prompts(f"{name} in Python", count)] if count else []
            time_function(f"{name} {label}", lambda: getattr(smoothmark, name)(*arguments, **options))
            return output_directory

        smoothmark.generate(["Warm up"], method="reference", max_tokens=1)  # Exclude the one-time import cost.
        time_cli_and_api("probe", "")
        inference, generation_options = time_cli_and_api("infer", "the list"), {"ignore_eos": True, "max_tokens": 50}
        for count in SIZES:
            time_cli_and_api("recover", f"{count} prompts", count)
            time_cli_and_api("generate", f"{count} texts", count, inference=inference, **generation_options)
            time_cli_and_api("forge", f"{count} texts", count, **generation_options)


def build_prompts(prefix: str, count: int) -> list[str]:
    return [f"{prefix}, {index} of {count}. {OPENINGS[index % len(OPENINGS)]}" for index in range(count)]


def benchmark_report(directory: Path) -> None:
    """Time the report of one small audit, and the combined report of ten."""
    sizes = {"texts": 4, "max_tokens": 40, "sources": ["watermarked", "reference"]}
    smoothmark.audit(model=defaults.REFERENCE, out=(run := directory / "audit"), **sizes)
    for count in (1, 10):
        time_command(f"report of {count}", "report", *[run] * count, "--out", directory / f"command {count}")
        time_function(
            f"report of {count}", partial(smoothmark.report, *[run] * count, out=directory / f"python {count}")
        )


def benchmark_bias_search(directory: Path) -> None:
    """Compare `recover` without logprobs against `recover` with logprobs, on the same model and key."""
    (prompt_file := directory / "prompt.txt").write_text(OPENINGS[0])
    rows = []
    for mode in ("off", "processed"):
        with start_server_process([*SMOOTHMARK, "serve", "--key", KEY, "--logprobs-mode", mode]) as (root_url, _):
            time_command(
                f"recover, logprobs {mode}",
                "recover",
                "--url",
                f"{root_url}/v1",
                "--prompts",
                prompt_file,
                "--out",
                directory / mode,
            )
        rows.append(np.load(directory / mode / "logprobs.npy"))
    queries_per_logit = read_json(directory / "off/summary.json")["queries"] / rows[0].size
    print(f"  {queries_per_logit:.2f} queries a logit, and an error of at most {np.abs(rows[0] - rows[1]).max():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"attack": benchmark_attacks, "report": benchmark_report, "search": benchmark_bias_search}
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as temporary_directory:
        parts[parser.parse_args().part](Path(temporary_directory))
