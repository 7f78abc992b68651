"""Measure text-only removal from a cold start, counting every query, with the white-box evaluator.

Each CASE is a watermark with optional audit settings, such as `2gram,delta=1,min_reply_tokens=16`. cases.py defines
other model pairs.
"""

import argparse
from typing import Any

import numpy as np

from cases import parse_case
from smoothmark_audit.jobs.records import GenerationRecord
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.scenario import Scenario
from smoothmark_shared import defaults

TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}
DEFAULT_SETTINGS = {"target": defaults.TARGET, "key": 4481891911369680483, "threshold_texts": 0, "kl_positions": 0}


def build_scenario(case: str, **values: Any) -> Scenario:
    watermark, case_settings = parse_case(case)
    return Scenario(watermark=watermark, **DEFAULT_SETTINGS | values | case_settings)


def run_generation(scenario: Scenario, method: str) -> GenerationRecord:
    plan = ScenarioPlan(scenario.model_copy(update={"sources": (method,)}), secret=0, show_samples=True)
    return plan.batches[method][0].job.run()


def format_mean_and_error(values: np.ndarray, weights: np.ndarray | None = None) -> str:
    """Format sum(values) / sum(weights) with its standard error over texts."""
    weights = np.ones(len(values)) if weights is None else weights
    mean = values.sum() / weights.sum()
    return f"{mean:.2f} ±{(values - mean * weights).std(ddof=1) * len(values) ** 0.5 / weights.sum():.2f}"


def format_result(case: str, record: GenerationRecord) -> str:
    if not record.texts:
        return f"{case} | {record.status}: {record.reason}"
    z, surprisal_gap, gain, expected = np.array(
        [(text.excess_z, text.surprisal_gap, text.gain, text.expected_gain) for text in record.texts]
    ).T
    tokens, generation_counts = sum(len(text.token_ids) for text in record.texts), record.ledger["phases"]["generate"]
    return (
        f"{case} | excess z {format_mean_and_error(z)}"
        f" | share {format_mean_and_error(gain, expected)} | gap {format_mean_and_error(surprisal_gap)}"
        f" | {record.queries / tokens:.2f} queries a token,"
        f" {generation_counts['queries'] / tokens:.2f} of them in generation"
        f" | {tokens} tokens | {record.details}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    watermarks = ["synthid", "gumbel", "vllm", "sglang", "3gram", "2gram", "selfhash", "unigram"]
    parser.add_argument("cases", nargs="*", metavar="CASE", default=watermarks)
    parser.add_argument("--method", default="text-only", help="`watermarked` gives the control")
    arguments = parser.parse_args()
    for case in arguments.cases:
        print(
            format_result(
                case,
                run_generation(build_scenario(case, texts=8, max_tokens=100, **TEXT_ONLY_POLICY), arguments.method),
            ),
            flush=True,
        )
