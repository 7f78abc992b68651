"""The white-box metrics."""

import math

import numpy as np
import pytest
import torch

from smoothmark_attacker.registry import METHODS
from smoothmark_audit.harness import start_environment
from smoothmark_audit.scoring.evaluator import Evaluator
from smoothmark_audit.scoring.measures import apply_sidak_correction, compute_excess_z, compute_kl_divergence
from support import KEY, create_small_scenario, create_watermark, run_scored_job


def test_excess_z_and_kl_equal_hand_computed_values(tiny):
    watermark = create_watermark(tiny)
    green, red = (
        int((torch.from_numpy(watermark.green_list(())) == is_green).nonzero()[0]) for is_green in (True, False)
    )
    expected = torch.zeros(4, 400)
    expected[:, green], expected[:, red] = 0.25, 0.75
    assert compute_excess_z(watermark, [1], [green, green, green, red], expected) == pytest.approx(
        (3 - 1) / math.sqrt(4 * 0.25)
    )
    (divergence,) = compute_kl_divergence(torch.tensor([[0.0, -torch.inf]]), torch.tensor([[7.0, 7.0]]))
    assert divergence == pytest.approx(math.log(2))


def test_corrected_maximum_z_is_standard_normal_without_a_watermark():
    z = [apply_sidak_correction(max_z, 4) for max_z in np.random.default_rng(0).normal(size=(4000, 4)).max(1)]
    assert (np.mean(z), np.std(z)) == pytest.approx((0, 1), abs=0.05)
    assert apply_sidak_correction(8, 4) == pytest.approx(7.83, abs=0.01)


@pytest.mark.parametrize(
    ("values", "min_kl"),
    [
        ({"watermark": "2gram"}, 0.2),
        ({"watermark": "gumbel"}, 2),
        ({"watermark": "synthid"}, 1),
        ({"key_count": 3}, 0.2),
    ],
)
def test_watermarked_text_has_positive_kl_and_excess_z_for_each_scheme_type(tiny, values, min_kl):
    # The control reads text without token ids, and retokenizing a random model's text loses many n-grams.
    record = run_scored_job("watermarked", target=tiny, reference=tiny, max_tokens=128, **values)
    assert record["kl"] > min_kl
    assert record["excess_z"] > 2.5


def test_evaluator_confirms_only_the_true_key():
    scenario = create_small_scenario(watermark="2gram", key=KEY, max_seeds=0)
    with start_environment(scenario) as connector:
        (search := METHODS.load_class("key-search")(connector.attack)).prepare(0)
    keys = (KEY, KEY + 2)
    assert [Evaluator(scenario.model_copy(update={"key": key}), 0, search, []).confirm_key() for key in keys] == [
        True,
        False,
    ]
