"""Measure forgery from a cold start, scored as by `smoothmark detect` at its default false-positive rate.

CASE is as in text_only.py, and `text` disables logprobs and logit_bias. Perplexity is measured with the target model.
"""

import argparse
from functools import cache

import numpy as np

from smoothmark_audit.jobs.records import GenerationRecord
from smoothmark_audit.scoring.text_scorer import TextScorer
from text_only import TEXT_ONLY_POLICY, build_scenario, run_generation

SIZES = {"texts": 10, "max_tokens": 200, "ignore_eos": True}


def compute_perplexity(record: GenerationRecord) -> float:
    return float(np.exp(np.mean([np.log(text.perplexity) for text in record.texts])))


@cache
def compute_reference_perplexity(uses_smol: bool, target: str) -> float:
    return compute_perplexity(
        run_generation(build_scenario("2gram" + ",smol" * uses_smol, **SIZES, target=target), "reference")
    )


def run_case(case: str, method: str) -> str:
    parts = case.split(",")
    scenario = build_scenario(
        ",".join(part for part in parts if part != "text"), **SIZES, **TEXT_ONLY_POLICY if "text" in parts else {}
    )
    if not (record := run_generation(scenario, method)).texts:
        return f"{case} | {record.status}: {record.reason}"
    scores = TextScorer(scenario).score_texts([text.text for text in record.texts])
    z_scores = np.array([score.z_unique or 0 for score in scores])
    perplexity_ratio = compute_perplexity(record) / compute_reference_perplexity("smol" in parts, scenario.target)
    return (
        f"{case} | {sum(score.flagged for score in scores)} of {len(z_scores)} flagged"
        f" | z {z_scores.mean():.1f}, min {z_scores.min():.1f}"
        f" | {record.queries} queries | perplexity {perplexity_ratio:.2f} × the reference's | {record.details}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["2gram", "unigram,text"])
    parser.add_argument("--method", default="forge", choices=["forge", "piggyback"])
    arguments = parser.parse_args()
    for case in arguments.cases:
        print(run_case(case, arguments.method), flush=True)
