"""Confidence intervals against scipy's, and their empirical coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals

pytestmark = pytest.mark.quick


@given(st.lists(st.floats(-50, 50), min_size=2, max_size=30).filter(lambda values: np.std(values) > 1e-3))
def test_a_mean_has_students_interval(values):
    estimate = intervals.estimate_mean(values)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-8)


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_proportion_has_wilsons_interval(flags):
    estimate, expected = (
        intervals.estimate_proportion(flags),
        stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson"),
    )
    assert (estimate.count, estimate.low, estimate.high) == pytest.approx((sum(flags), *expected), abs=1e-9)


@given(st.lists(st.floats(1, 1e4), min_size=2, max_size=8))
def test_positive_mean_interval_respects_the_lower_bound(values):
    estimate = intervals.estimate_positive_mean(values, lower_bound=1)
    assert 1 <= estimate.low <= estimate.value + 1e-9 <= estimate.high + 2e-9


def test_intervals_include_the_variance_between_keys():
    rng, keys, covered = np.random.default_rng(0), np.repeat(range(6), 20).tolist(), []
    for _ in range(300):
        values = rng.normal(size=6)[keys] + rng.normal(size=120)
        estimates = [
            intervals.estimate_mean(values),
            intervals.estimate_mean(values, keys),
            intervals.estimate_proportion((values > 0).tolist(), keys),
        ]
        covered.append(
            [
                estimate.low < true_value < estimate.high
                for estimate, true_value in zip(estimates, (0, 0, 0.5), strict=True)
            ]
        )
    ignoring_keys, with_keys, for_proportion = np.mean(covered, axis=0)
    assert ignoring_keys < 0.6
    assert min(with_keys, for_proportion) > 0.92


def test_intervals_hold_at_every_sample_size_that_doubling_reaches():
    samples, sizes = np.random.default_rng(0).normal(size=(1500, 32)), (8, 16, 32)

    def measure_error_rate(look_count):
        estimates = (
            [intervals.estimate_mean(sample[:size], look_count=look_count) for size in sizes] for sample in samples
        )
        return np.mean(
            [
                any(estimate.is_above(0) or estimate.is_below(0) for estimate in interim_estimates)
                for interim_estimates in estimates
            ]
        )

    look_count = Scenario(texts=8, max_texts=32).look_count
    assert look_count == len(sizes)
    assert measure_error_rate(look_count) < 0.055 < 0.09 < measure_error_rate(1)
    proportion = intervals.estimate_proportion([True] * 10 + [False] * 22, look_count=look_count)
    assert (proportion.low, proportion.high) == pytest.approx(
        stats.binomtest(10, 32).proportion_ci(1 - 0.05 / 3, "wilson")
    )


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30), st.lists(st.integers(0, 5), min_size=1, max_size=30))
def test_auc_and_roc_equal_the_fraction_of_correctly_ordered_pairs(green_scores, red_scores):
    scores = np.array(green_scores + red_scores, float)
    is_green = np.arange(len(scores)) < len(green_scores)
    expected = (np.sign(np.subtract.outer(green_scores, red_scores)).mean() + 1) / 2
    assert intervals.estimate_auc(scores, is_green).value == pytest.approx(expected)
    false_rates, true_rates = np.array(intervals.compute_roc(scores, is_green))
    assert np.diff(false_rates) @ (true_rates[1:] + true_rates[:-1]) / 2 == pytest.approx(expected, abs=1e-3)


def test_tied_scores_give_the_diagonal():
    green = np.array([True] * 5 + [False] * 5)
    assert intervals.compute_roc(np.zeros(10), green) == [[0, 1], [0, 1]]
    assert intervals.estimate_auc(np.zeros(10), green).value == 0.5
