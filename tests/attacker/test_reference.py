"""Statistics that the attacker computes from the reference model."""

import numpy as np

from smoothmark_attacker.estimation.greenlist_regression import GreenlistRegression
from smoothmark_attacker.reference import ReferenceModel
from support import load_runner, load_vocabulary


def test_undertrained_tokens_exclude_unextractable_tokens(tiny, monkeypatch):
    """Pythia's untrained tokens are 800 logits below the rest. Extracting them would hide an existing green list."""
    unextractable_ids = ReferenceModel(load_vocabulary(tiny), lambda: load_runner(tiny), 0).undertrained_tokens
    reference = ReferenceModel(load_vocabulary(tiny), lambda: load_runner(tiny), 0)
    frequencies = np.where(
        np.isin(np.arange(load_vocabulary(tiny).size), unextractable_ids), 0, reference.token_frequencies
    )
    monkeypatch.setattr(ReferenceModel, "token_frequencies", frequencies)
    assert len(reference.undertrained_tokens) >= 16
    assert not set(reference.undertrained_tokens) & set(unextractable_ids)


def test_tokens_untrained_only_in_the_target_do_not_affect_other_estimates(tiny):
    reference, rng = ReferenceModel(load_vocabulary(tiny), lambda: load_runner(tiny), 0), np.random.default_rng(0)
    prefixes, tokens = reference.sample_token_prefixes(2), np.arange(load_vocabulary(tiny).size)
    is_green, is_untrained = rng.random(len(tokens)) < 0.5, tokens % 30 == 0
    logits = reference.logprobs(prefixes) + 2 * is_green + rng.normal(0, 0.3, (2, len(tokens))) - 90 * is_untrained
    regression = GreenlistRegression(reference, prefixes, tokens, logits, 2.0)
    for scores in (regression.scores, regression.score_tokens(tokens, logits)):
        green_probability = regression.mixture.compute_green_probability(scores)
        assert ((green_probability > 0.5) == is_green)[~is_untrained].mean() > 0.99
        assert np.allclose(green_probability[is_untrained], regression.mixture.gamma)
