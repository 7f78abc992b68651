"""Green-list estimation from the token counts of sampled text."""

import numpy as np
import pytest

from smoothmark_attacker.estimation.reply_counts import are_counts_current, collect_token_counts
from smoothmark_attacker.estimation.token_counts import TokenCounts
from smoothmark_audit.harness import start_environment
from support import create_small_scenario


@pytest.mark.parametrize(("gamma", "delta"), [(0.5, 0), (0.5, 1), (0.25, 2.8)])
def test_counts_estimate_the_green_list_and_delta(gamma, delta):
    rng, vocabulary_size = np.random.default_rng(0), 300
    is_green = rng.random(vocabulary_size) < gamma
    reference = rng.dirichlet(np.full(vocabulary_size, 0.1), 3000)
    watermarked = reference * np.exp(delta * is_green + rng.normal(0, 0.7, reference.shape))
    counts = TokenCounts(vocabulary_size)
    counts.add_samples(reference, [rng.choice(vocabulary_size, 2, p=row / row.sum()).tolist() for row in watermarked])
    assert (counts.fit_parameters() > 0) == bool(delta)
    if delta:
        assert counts.parameters.delta == pytest.approx(delta, rel=0.3)
        assert np.mean((counts.compute_green_probability() > 0.5) == is_green) > 0.85


def test_key_change_is_detected_from_new_replies():
    with start_environment(create_small_scenario(key=11)) as connector:
        collect_token_counts(connector.attack, counts := TokenCounts(connector.vocabulary.size), 768)
        assert are_counts_current(connector.attack, counts)
    with start_environment(create_small_scenario(key=12)) as connector:
        assert not are_counts_current(connector.attack, counts)
