"""Sampling on the client from unwatermarked logprobs."""

from contextlib import closing

import numpy as np
import pytest
from scipy.stats import chisquare

from smoothmark_attacker.connector import Connector
from smoothmark_attacker.removal.client_side_sampling import ClientSideSamplingAttack
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.models.sampling import apply_top_p, create_rng
from support import compute_reference_logits, start_server


@pytest.mark.parametrize(
    ("policy", "top_p", "temperature"), [({}, 0.9, 1), ({"logprobs_mode": "raw"}, 1, 1), ({}, 1, 0.6)]
)
def test_samples_follow_the_unwatermarked_distribution_at_every_rank(tiny, policy, top_p, temperature):
    """Most of the tiny model's probability mass is outside the top K."""
    prefix, sample_count = [4, 5], 400
    with (
        start_server(tiny, "gumbel", **policy) as server,
        closing(Connector(AttackSettings(url=server.url, reference=tiny, top_p=top_p))) as connector,
    ):
        token_ids = ClientSideSamplingAttack(connector.attack).sample_next_tokens(
            [prefix] * sample_count,
            [create_rng(0, index) for index in range(sample_count)],
            [temperature] * sample_count,
        )
    expected = apply_top_p((compute_reference_logits(tiny, prefix)[-1:] / temperature).softmax(-1).double(), top_p)[
        0
    ].numpy()
    rank_bins = np.digitize(np.argsort(np.argsort(-expected)), [5, 20, 40, 77, 120])
    observed_counts = np.bincount(rank_bins[token_ids], minlength=6)
    assert chisquare(observed_counts, sample_count * np.bincount(rank_bins, expected)).pvalue > 0.001
