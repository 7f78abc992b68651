"""The substitution test, where the target was trained on an input token, as SmolLM2-1.7B was on one of the 135M's."""

from types import SimpleNamespace

import numpy as np
import pytest

from smoothmark_attacker.probing.substitution import LogitSubstitutionTest

VARIANT_COUNT, TOKEN_COUNT = 6, 19


def measure_shifts(logits):
    undertrained = SimpleNamespace(repeat_count=1, logit_std=0.0, extract_logits=lambda prefixes, tokens: logits)
    attack = SimpleNamespace(allowances=SimpleNamespace(can_extract_logits=True, can_extract_groups=True))
    return LogitSubstitutionTest(attack, undertrained)._compare_variants([[[0]] * VARIANT_COUNT], False, 0.0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("offsets", [[9.2, 3.3, 1.9, -0.8], [2.0, 2.0, 2.0, 2.0]])
def test_one_trained_input_token_causes_no_false_positive_or_negative(offsets, seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 0.01, (VARIANT_COUNT, TOKEN_COUNT))
    logits[4, : len(offsets)] += offsets
    assert not measure_shifts(logits)
    shifts = measure_shifts(logits + 1.5 * (generator.random(logits.shape) < 0.25))
    assert shifts
    assert shifts.estimate_delta() == pytest.approx(1.5, abs=0.05)
