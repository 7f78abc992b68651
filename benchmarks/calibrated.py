"""Measure one attack's cost and quality, without the audit's controls and verdicts.

Each CASE is a watermark with optional audit settings, such as `2gram,delta=1,smol`. The key is a random 63-bit integer.
"""

import argparse
import time

from cases import parse_case
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_shared import defaults
from smoothmark_shared.models.sampling import create_rng

DEFAULT_SETTINGS = {
    "target": defaults.TARGET,
    "texts": 16,
    "max_tokens": 200,
    "kl_positions": 128,
    "threshold_texts": 0,
}


def run_case(case: str, method: str) -> None:
    watermark, case_settings = parse_case(case)
    values = DEFAULT_SETTINGS | case_settings
    key = int(create_rng(values.get("seed", 0), 10).integers(2**62, 2**63))
    scenario = Scenario(**{"watermark": watermark, "sources": [method], "key": key} | values)
    start_time = time.process_time()
    record = ScenarioPlan(scenario, secret=0, show_samples=True).batches[method][0].job.run().model_dump()
    if not (texts := record["texts"]):
        print(case, record["reason"], flush=True)
        return
    columns = {name: [text[name] for text in texts] for name in ("excess_z", "surprisal_gap", "gain", "expected_gain")}
    estimates = {
        "excess z": intervals.estimate_mean(columns["excess_z"]),
        "surprisal gap": intervals.estimate_mean(columns["surprisal_gap"]),
        "KL": intervals.estimate_mean(record["kl"] or []),
        "share": intervals.estimate_ratio(columns["gain"], columns["expected_gain"]),
    }
    formatted_estimates = [
        f"{name} {estimate.value:.4f} ±{estimate.high - estimate.value:.4f}"
        for name, estimate in estimates.items()
        if estimate
    ]
    queries_per_token = record["queries"] / sum(len(text["token_ids"]) for text in texts)
    phases = {phase: counts["queries"] for phase, counts in record["ledger"]["phases"].items()}
    seconds = f"{record['seconds']} s, {time.process_time() - start_time:.0f} CPU s with scoring"
    print(
        case,
        f"{queries_per_token:.2f} queries a token",
        *formatted_estimates,
        seconds,
        phases,
        record["details"],
        sep=" | ",
        flush=True,
    )
    if record["key_confirmed"] is not None:
        print("The evaluator confirms the key:", record["key_confirmed"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["2gram", "3gram", "selfhash"])
    parser.add_argument("--method", default="calibrated")
    arguments = parser.parse_args()
    for case in arguments.cases:
        run_case(case, arguments.method)
