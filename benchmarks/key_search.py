"""Time each seed filter of the key search over all 2^32 seeds, on all cores, with the true seed last.

The green list covers GPT-2's vocabulary at γ = 0.5, with the token count and confidence that the search uses.
"""

import argparse
import time

import numpy as np

from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.key_search import mt19937, pcg
from smoothmark_attacker.key_search.constructions import SEED_COUNT, compute_permutation
from smoothmark_attacker.key_search.context_estimate import (
    MIN_ERROR_PROBABILITY,
    SCORED_LIST_FRACTION,
    compute_required_evidence,
)
from smoothmark_attacker.key_search.multiplied_key import ESTIMATED_VOCABULARY_FRACTION
from smoothmark_attacker.key_search.seed_search import SeedFilter, SeedSearch, build_seed_range
from smoothmark_attacker.key_search.unigram_key import compute_slot_ratios

VOCAB_SIZE, GAMMA = 50_257, 0.5
SCALAR_SEED_COUNT = 2**17  # This is enough to time the scalar filter.


def build_seed_filters(seed: int) -> dict[str, SeedFilter]:
    permutation, required_evidence = compute_permutation(seed, VOCAB_SIZE), compute_required_evidence(SEED_COUNT)
    draw_count = int(SCORED_LIST_FRACTION * GAMMA * VOCAB_SIZE)
    green_probability = (np.argsort(permutation) < GAMMA * VOCAB_SIZE).clip(
        MIN_ERROR_PROBABILITY, 1 - MIN_ERROR_PROBABILITY
    )
    green_log_ratios = np.where(
        np.arange(VOCAB_SIZE) >= (1 - ESTIMATED_VOCABULARY_FRACTION) * VOCAB_SIZE, np.log(green_probability / GAMMA), 0
    ).astype(np.float32)
    fixed_greenlist = np.random.default_rng(seed).permutation(VOCAB_SIZE) < GAMMA * VOCAB_SIZE
    ratios, bounds, _ = compute_slot_ratios(
        fixed_greenlist[::-1].clip(MIN_ERROR_PROBABILITY, 1 - MIN_ERROR_PROBABILITY), VOCAB_SIZE
    )

    def filter_scalar(seeds: np.ndarray) -> np.ndarray:
        return seeds[mt19937.score_seeds(seeds, green_log_ratios, draw_count) > required_evidence]

    def filter_kgw(seeds: np.ndarray) -> np.ndarray:
        candidates = mt19937.filter_seeds_by_ratio(seeds, VOCAB_SIZE, (0, 1), tuple(permutation[:2].tolist()))
        return candidates[(mt19937.compute_first_entries(candidates, VOCAB_SIZE, 6) == permutation[:6]).all(1)]

    return {
        "2gram": lambda seeds: filter_scalar(mt19937.filter_seeds(seeds, green_log_ratios, draw_count)),
        "unigram": lambda seeds: pcg.filter_seeds(seeds, ratios, VOCAB_SIZE, bounds, required_evidence),
        "kgw": filter_kgw,
        "one-at-a-time": filter_scalar,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["2gram", "unigram", "kgw", "one-at-a-time"])
    parser.add_argument("--bits", type=int, default=32, help="search 2^bits seeds, and extrapolate the time")
    arguments = parser.parse_args()
    for name in arguments.names:
        count = SCALAR_SEED_COUNT if name == "one-at-a-time" else 2**arguments.bits
        seed_filter = build_seed_filters(count - 1)[name]
        seed_filter(build_seed_range(0, 1))  # Trigger JIT compilation.
        search = SeedSearch(ReplayCache(), count)
        start_time = time.perf_counter()
        assert list(search.iter_matching_seeds(name, seed_filter)) == [count - 1]
        print(
            f"{name}: {count:,} seeds in {time.perf_counter() - start_time:.1f} s; "
            f"all in {search.estimated_total_seconds} s",
            flush=True,
        )
