"""Run the text-only probe on 20 random endpoints. A result is correct if its family and context width both are."""

import argparse
import random

from harness import SMALL_SMOL, SMOL
from smoothmark_attacker.probing.result import WatermarkFamily
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_audit import models
from smoothmark_audit.harness import start_environment
from smoothmark_audit.scenario import Scenario
from smoothmark_shared import defaults
from text_only import TEXT_ONLY_POLICY

FAMILIES = {
    "none": None,
    "unigram": WatermarkFamily.FIXED_LIST,
    "2gram": WatermarkFamily.CONTEXT_LIST,
    "3gram": WatermarkFamily.CONTEXT_LIST,
    "selfhash": WatermarkFamily.SELF_HASH,
    "transformers": WatermarkFamily.CONTEXT_LIST,
    "kgw": WatermarkFamily.CONTEXT_LIST,
    "synthid": WatermarkFamily.TOURNAMENT,
    "gumbel": WatermarkFamily.GUMBEL,
    "vllm": WatermarkFamily.GUMBEL,
    "sglang": WatermarkFamily.GUMBEL,
}
WATERMARKS = [*FAMILIES, "none", "none", "unigram", "unigram", "2gram", "3gram", "selfhash", "synthid", "vllm"]
MODEL_PAIRS = [{"target": defaults.TARGET}, {"target": SMOL, "reference": SMALL_SMOL}]
POLICIES = [{}, {}, {"no_token_prompts": True}, {"min_temperature": 0.5}]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    rng, correct_count, unknown_count, max_queries = random.Random(seed), 0, 0, 0
    for index, watermark in enumerate(rng.sample(WATERMARKS, len(WATERMARKS))):
        sampled_settings = rng.choice(POLICIES) | {
            "gamma": rng.choice([0.25, 0.4, 0.5]),
            "delta": round(rng.uniform(1, 4), 1),
        }
        pair = MODEL_PAIRS[2 * index // len(WATERMARKS)]
        scenario = Scenario(
            watermark=watermark, key=rng.getrandbits(60) | 1, seed=seed, **sampled_settings | pair | TEXT_ONLY_POLICY
        )
        with start_environment(scenario) as connector:
            result, queries = probe_watermark(connector.attack, text_only=True), connector.request_log.queries
        detected = False if result.families_not_found else result.watermark_found
        is_watermarked, reported = watermark != "none", (detected, result.family, result.context_width)
        expected = (
            is_watermarked,
            FAMILIES[watermark],
            models.load_watermark(scenario).context_width if is_watermarked else None,
        )
        has_error = any(
            reported_value not in (None, expected_value)
            for reported_value, expected_value in zip(reported, expected, strict=True)
        )
        verdict = "right" if reported == expected else "WRONG" if has_error else "unknown"
        correct_count, unknown_count, max_queries = (
            correct_count + (reported == expected),
            unknown_count + (verdict == "unknown"),
            max(max_queries, queries),
        )
        print(verdict, scenario.target, watermark, sampled_settings, *reported, queries, flush=True)
    print(
        f"{correct_count} of {len(WATERMARKS)} right and {unknown_count} undecided, for at most {max_queries} queries"
    )
