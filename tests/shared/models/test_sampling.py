import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from smoothmark_shared.models.sampling import apply_top_p, compute_top_p_cutoff, create_rng, sample_tokens

pytestmark = pytest.mark.quick


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=40, unique=True), st.floats(0.01, 0.99))
def test_nucleus_is_the_smallest_set_with_mass_top_p(weights, top_p):
    probabilities = np.array(weights) / sum(weights)
    in_nucleus = apply_top_p(torch.from_numpy(probabilities)[None], top_p)[0].numpy() > 0
    assert (
        probabilities[in_nucleus].sum()
        >= top_p - 1e-9
        > probabilities[in_nucleus].sum() - probabilities[in_nucleus].min() - 2e-9
    )
    assert probabilities[in_nucleus].min() >= probabilities[~in_nucleus].max(initial=0)


def test_sample_frequencies_match_the_weights():
    token_ids, probabilities = [3, 255, 256, 599], np.array([0.1, 0.2, 0.3, 0.4])
    weights = torch.zeros(600).index_put_((torch.tensor(token_ids),), torch.tensor(7 * probabilities).float())
    counts = np.bincount(sample_tokens(weights.expand(4000, -1), [create_rng(1)] * 4000), minlength=600)[token_ids]
    assert counts.sum() == 4000
    assert chisquare(counts, 4000 * probabilities).pvalue > 0.001


@pytest.mark.parametrize("vocab_size", [1, 7, 64, 1000, 2049, 50_257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float32_cutoff_matches_the_float64_sort(vocab_size, dtype):
    torch.manual_seed(vocab_size)
    weights = (4 * torch.randn(6, vocab_size)).to(dtype).float().softmax(-1)
    weights[0, 1::2] = 0
    top_p = torch.tensor([0.9, 0.0, 0.1, 0.5, 0.9, 0.95], dtype=torch.float64)[:, None]
    assert torch.equal(compute_top_p_cutoff(weights, top_p).double(), compute_top_p_cutoff(weights.double(), top_p))
    assert torch.equal(apply_top_p(weights, 1.0) > 0, weights > 0)
