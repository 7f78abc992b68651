"""The seed filters, compared with the libraries whose PRNGs they reimplement."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from smoothmark_attacker.key_search import mt19937, pcg
from smoothmark_attacker.key_search.constructions import MODULUS, SEED_COUNT, compute_permutation
from smoothmark_attacker.key_search.multiplied_key import complete_key
from smoothmark_attacker.key_search.unigram_key import compute_slot_ratios

ANY_SEED = st.integers(0, SEED_COUNT - 1)
CONFIDENCE = 0.98


def build_seeds_around(seed):
    """Return more than one batch of seeds, the last of which is partly filled."""
    return ((seed + np.arange(-2500, 600)) % SEED_COUNT).astype(np.uint32)


@given(ANY_SEED, st.sampled_from([400, 32_000, 50_257, 151_936]), st.sampled_from([0.25, 0.5]))
def test_mt19937_filter_keeps_only_the_seed_of_torch_randperm(seed, size, gamma):
    green = np.isin(np.arange(size), compute_permutation(seed, size)[: (count := int(gamma * size))])
    log_ratios = np.log(np.where(green, CONFIDENCE, 1 - CONFIDENCE) / gamma).astype(np.float32)
    assert mt19937.filter_seeds(build_seeds_around(seed), log_ratios, count).tolist() == [seed]
    scores = mt19937.score_seeds(np.array([seed, seed ^ 1], np.uint32), log_ratios, count)
    assert scores[0] > 0.6 * count * log_ratios.max() > 0 > scores[1]


@given(ANY_SEED, st.sampled_from([400, 49_152, 50_257]), st.sampled_from([(0, 1), (0, 3), (17, 60)]))
def test_ratio_filter_keeps_the_true_seed(seed, size, indices):
    order = compute_permutation(seed, size)
    matches = mt19937.filter_seeds_by_ratio(
        build_seeds_around(seed), size, indices, tuple(int(7 * order[index] % size) for index in indices)
    )
    assert seed in matches
    assert size == 400 or len(matches) < 200
    assert (
        mt19937.compute_first_entries(np.array([seed ^ 1, seed], np.uint32), size, 300)[1].tolist()
        == order[:300].tolist()
    )


@given(ANY_SEED, st.sampled_from([400, 32_768, 32_771, 50_257]))
def test_pcg_filter_keeps_only_the_seed_of_numpy_shuffle(seed, size):
    """Just above a power of two, numpy's mask changes among the highest token ids."""
    green = np.arange(size) < size // 2
    np.random.default_rng(seed).shuffle(green)
    log_ratios, bounds, _ = compute_slot_ratios(green[::-1].clip(1 - CONFIDENCE, CONFIDENCE), size)
    assert pcg.filter_seeds(build_seeds_around(seed), log_ratios, size, bounds, 20.0).tolist() == [seed]


@pytest.mark.parametrize(("rotation_bits", "max_sum"), [(15, 50_256), (15, 100_512), (8, 399)])
@given(key=st.integers(-(2**63), 2**63 - 1))
@example(key=2**63 - 1)
@example(key=-1)
@example(key=MODULUS // 3)
def test_completed_key_gives_the_true_seed_for_every_wrap_count(rotation_bits, max_sum, key):
    queried_sums = []

    def compute_true_seed(n):
        return key * n % MODULUS % SEED_COUNT

    def find_seed(n, seeds):
        queried_sums.append(n)
        return compute_true_seed(n) if compute_true_seed(n) in seeds else None

    recovered = complete_key(compute_true_seed(2**rotation_bits), rotation_bits, max_sum, lambda n: True, find_seed)
    assert all(
        recovered * n % MODULUS % SEED_COUNT == compute_true_seed(n)
        for n in [*range(0, max_sum, 7), *queried_sums, max_sum]
    )
    assert len(queried_sums) <= 30
