import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import chisquare

from smoothmark_server.engine.biased_distribution import BiasedDistribution, summarize_logits
from smoothmark_shared.models.sampling import create_rng

pytestmark = pytest.mark.quick


def apply_bias(logits, bias):
    ids, values = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float64)
    expected = logits.double().numpy()
    expected[ids] += values
    return BiasedDistribution(summarize_logits(logits[None])[0], ids, values), log_softmax(expected)


@given(
    st.sampled_from([20, 1000]),
    st.sampled_from([1, 30]),  # At 30, the biased tokens can have all the probability mass.
    st.dictionaries(st.integers(0, 19), st.floats(-100, 100)),
    st.integers(0, 20),
)
def test_logprobs_match_a_full_log_softmax(vocab_size, logit_scale, bias, count):
    logits = logit_scale * torch.randn(vocab_size, generator=torch.Generator().manual_seed(count))
    logits[3] = -torch.inf  # DiPmark produces such logits.
    biased, expected = apply_bias(logits, bias)
    ids, logprobs = biased.get_top_logprobs(count)
    assert len(set(ids)) == count
    assert logprobs == pytest.approx(np.sort(expected)[::-1][:count], abs=1e-6)
    assert logprobs == pytest.approx(expected[ids], abs=1e-6)
    assert biased.get_full_logprobs() == pytest.approx(expected, abs=1e-6)
    assert [biased.get_logprob(token) for token in range(20)] == pytest.approx(expected[:20], abs=1e-6)


def test_samples_follow_the_biased_distribution():
    (biased, expected), rng = apply_bias(torch.linspace(0, 1, 6), {4: -1.0, 1: 1.5}), create_rng(0)
    counts = np.bincount([biased.sample_token(rng) for _ in range(2000)])
    assert chisquare(counts, 2000 * np.exp(expected)).pvalue > 0.001
