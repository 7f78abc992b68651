"""Run an attack from a cold start, and score it with the white-box evaluator.

Each CASE is a watermark with optional audit settings, such as `2gram,delta=1,max_logprobs=5`. `peers` selects the ten
third-party schemes.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from cases import parse_case
from harness import SMOOTHMARK, load_transformers_model, start_server_process, time_transformers_generate
from schemes_of_peers import SCHEMES, get_scheme_settings
from smoothmark_audit.config import parse_study
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.study import run_study
from smoothmark_server.policy import ApiPolicy
from smoothmark_shared.models.sampling import create_rng

METRICS = ("excess_z", "surprisal_gap", "kl", "target_share", "auc")
# With show_samples, the audit uses the seed unchanged.
ATTACK_ONLY_SETTINGS = {
    "sources": ["calibrated"],
    "edits": [],
    "opt_outs": False,
    "threshold_texts": 0,
    "show_samples": True,
}


def run_case(case: str, common_settings: dict[str, Any], is_timed: bool) -> None:
    name, values = parse_case(case)
    key = int(create_rng(values.get("seed", 0), 9).integers(2**62)) | 1
    document = ATTACK_ONLY_SETTINGS | common_settings | get_scheme_settings(name, key) | values
    (scenario,) = parse_study(document).settings
    with ExitStack() as stack:
        if is_timed:
            root_url, _ = stack.enter_context(
                start_server_process([*SMOOTHMARK, "serve", *build_serve_flags(scenario)])
            )
            document["url"] = f"{root_url}/v1"
        results = run_study(parse_study(document), Path(stack.enter_context(tempfile.TemporaryDirectory())))
    for source in results.model_dump()["sources"]:
        line = f"{case} | {source['name']} | {source['queries_per_token'] or 0:.2f} queries a token"
        for metric, estimate in source["intervals"].items():
            if metric in METRICS:
                line += f" | {metric} {estimate['value']:.3f} ±{estimate['high'] - estimate['value']:.3f}"
        line += f" | δ {source['details'].get('delta') or 0:.2f} | {source['details'].get('route') or source['reason']}"
        if is_timed:
            prompts = tuple(row.text for row in ScenarioPlan(scenario, 0, show_samples=True).endpoint_probe.prompts)
            baseline_seconds = time_baseline(scenario.target, prompts, scenario.max_tokens)
            time_ratio = source["seconds"] / baseline_seconds
            line += f" | {source['seconds']} s = {time_ratio:.2f} × generate's {baseline_seconds:.0f} s"
        print(line, {phase: counts["queries"] for phase, counts in source["ledger"]["phases"].items()}, flush=True)


def build_serve_flags(scenario: Scenario) -> list[str]:
    server_settings = scenario.model_dump(
        include={*ApiPolicy.model_fields, "watermark", "gamma", "delta"}, exclude_defaults=True
    )
    server_settings |= {
        "model": scenario.target,
        "key": scenario.key,
        "watermark_config": json.dumps(scenario.watermark_config or {}),
    }
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in server_settings.items()
        if value is not None
    ]


@cache
def time_baseline(name: str, prompts: tuple[str, ...], tokens: int) -> float:
    return time_transformers_generate(load_transformers_model(name), name, prompts, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["unigram", "2gram", "3gram", "selfhash"])
    parser.add_argument("--prompts", default="openings")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--kl-positions", type=int, default=128)
    parser.add_argument("--timed", action="store_true", help="serve from another process, and time transformers too")
    options = vars(parser.parse_args())
    cases, is_timed = options.pop("cases"), options.pop("timed")
    for case in (name for argument in cases for name in (SCHEMES if argument == "peers" else [argument])):
        run_case(case, options, is_timed)
