from dataclasses import astuple

import numpy as np
import pytest

from smoothmark_attacker.estimation.mixture import fit_mixture
from smoothmark_shared.models.sampling import create_rng

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("gamma", [0.25, 0.5])
@pytest.mark.parametrize("scale", [1e-4, 0.05, 0.3])
def test_fit_recovers_parameters_at_any_scale_and_is_continuous_in_the_scores(gamma, scale):
    generator = create_rng(3)
    scores = 2.0 * (np.arange(2000) < 2000 * gamma) + generator.logistic(-1, scale, 2000)
    fit, perturbed_fit = fit_mixture(scores), fit_mixture(scores + generator.normal(0, 1e-6, 2000))
    assert (fit.red_mean, fit.delta, fit.gamma) == pytest.approx((-1, 2, gamma), abs=0.002 + scale / 5)
    assert astuple(perturbed_fit) == pytest.approx(astuple(fit), abs=1e-5)
