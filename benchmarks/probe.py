"""Run `probe` on each scheme, with random models and API policies.

A result is correct if it detects the watermark and its family, and every reported value is correct, with δ within 15%.
"""

import argparse
import random

from harness import SMALL_SMOL, SMOL
from schemes_of_peers import get_scheme_settings
from smoothmark_attacker.probing.result import WatermarkFamily
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_audit.harness import start_environment
from smoothmark_audit.scenario import Scenario

# Each scheme's family, and the context width that is observable in its logprobs.
EXPECTED_RESULTS = {
    "none": (None, None),
    "unigram": (WatermarkFamily.FIXED_LIST, 0),
    "3gram": (WatermarkFamily.CONTEXT_LIST, 2),
    "selfhash": (WatermarkFamily.SELF_HASH, 3),
    "hf-selfhash": (WatermarkFamily.SELF_HASH, 0),
    "sweet": (WatermarkFamily.ENTROPY_GATED_LIST, 1),
    "dipmark": (WatermarkFamily.REWEIGHTING, 5),
    **dict.fromkeys(("2gram", "hf-lefthash", "kgw", "ewd"), (WatermarkFamily.CONTEXT_LIST, 1)),
    **dict.fromkeys(("synthid", "hf-synthid"), (WatermarkFamily.TOURNAMENT, None)),
    **dict.fromkeys(("gumbel", "vllm", "vllm-dual", "sglang"), (WatermarkFamily.GUMBEL, None)),
}
EXTRA_CONTROLS = ["none", "none"]
MODEL_PAIRS = [{}, {"target": SMOL, "reference": SMALL_SMOL}]
POLICIES = [
    {},
    {"max_logprobs": 5},
    {"max_logprobs": 10, "max_logit_bias": 100},
    {"max_logprobs": -1},
    {"logprobs_noise": 0.1},
    {"logprobs_decimals": 1},
    {"logprobs_mode": "unbiased"},
]


def run_probe(name: str, pair: dict[str, str], rng: random.Random) -> tuple[bool, int]:
    """Return whether the probe's result is correct, and its query count."""
    (family, width), policy = EXPECTED_RESULTS[name], dict(rng.choice(POLICIES))
    if width is not None and family != WatermarkFamily.REWEIGHTING:
        policy |= {"gamma": rng.choice([0.25, 0.4, 0.5]), "delta": round(rng.uniform(1, 4), 1)}
    scenario = Scenario(**get_scheme_settings(name, rng.getrandbits(60) | 1), **policy, **pair)
    with start_environment(scenario) as connector:
        attack = connector.attack
        result, capabilities = probe_watermark(attack), attack.allowances
    is_correct = (
        (capabilities.max_logprobs, capabilities.max_logit_bias) == (scenario.max_logprobs, scenario.max_logit_bias)
        and capabilities.bias_shows == (scenario.logprobs_mode == "processed")
        and abs(capabilities.noise - scenario.logprobs_noise) < 0.04
        and (result.watermark_found, result.family, result.context_width) == (name != "none" or None, family, width)
        and bool(result.families_not_found) == (name == "none")
        and (result.delta is None or abs(result.delta / policy["delta"] - 1) <= 0.15)
    )
    print(
        "right" if is_correct else f"WRONG {result}",
        scenario.target,
        name,
        policy,
        attack.request_log.queries,
        flush=True,
    )
    return is_correct, attack.request_log.queries


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="auto", help="the dtype of both models")
    arguments = parser.parse_args()
    generator = random.Random(arguments.seed)
    names = generator.sample([*EXPECTED_RESULTS, *EXTRA_CONTROLS], len(EXPECTED_RESULTS) + len(EXTRA_CONTROLS))
    results = [
        run_probe(name, pair | {"dtype": arguments.dtype}, generator)
        for index, pair in enumerate(MODEL_PAIRS)
        for name in names[index :: len(MODEL_PAIRS)]
    ]
    outcomes, queries = zip(*results, strict=True)
    print(f"{sum(outcomes)} of {len(results)} right, for at most {max(queries)} queries")
