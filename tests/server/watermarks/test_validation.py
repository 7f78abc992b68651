"""A plug-in's reported p-value is valid on unwatermarked token ids, or the plug-in is rejected."""

import numpy as np
import pytest
import torch
from scipy import stats

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks import WATERMARKS, ProcessorWatermark, Watermark, WatermarkParams, make_watermark
from smoothmark_server.watermarks.primitives.keyed_functions import compute_blake_states, compute_splitmix_uniforms
from smoothmark_server.watermarks.primitives.statistics import compute_binomial_tails, compute_gamma_tails
from smoothmark_shared.errors import InputError

VOCAB_SIZE = 5000


def compute_uniforms(watermark, contexts, tokens):
    return compute_splitmix_uniforms(compute_blake_states(watermark.params.key, contexts), tokens)


class GumbelProcessor(ProcessorWatermark):
    """Overrides `score`, `null_mean` and `null_std`, and inherits `tail_probabilities` from the green list."""

    def __init__(self, params):
        super().__init__(params, self.add_gumbel_noise, context_width=2)
        self.null_mean = self.null_std = 1.0

    def add_gumbel_noise(self, ids, logits):
        uniforms = compute_uniforms(self, ids[:, -2:].numpy(), np.arange(logits.shape[1]))
        return logits - torch.from_numpy(np.log(-np.log(uniforms)))

    def score(self, contexts, tokens):
        return -np.log1p(-compute_uniforms(self, contexts, tokens))


class ExactTail(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return compute_gamma_tails(total, count)


class Conservative(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return tuple(10 * tail for tail in compute_gamma_tails(total, count))


class Bernoulli(Watermark):
    context_width, green_fraction, null_mean, null_std = 1, 0.1, 0.1, 0.3

    def score(self, contexts, tokens):
        return compute_uniforms(self, contexts, tokens) < self.green_fraction


class FixedList(Bernoulli):
    context_width = 0


class TextsOnly(Watermark):
    null_mean, null_std = 0.5, 12**-0.5

    def score_texts(self, texts):
        return np.concatenate([compute_uniforms(self, np.arange(len(ids))[:, None], ids) for ids in texts])


class StubScore(TextsOnly):
    def score(self, contexts, tokens):
        return np.full(len(tokens), self.null_mean)


class BinomialTail(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return compute_binomial_tails(total, count, 0.5)


class WrongFarTail(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return tuple(tail if tail > 1e-3 else tail**2 for tail in compute_gamma_tails(total, count))


class WrongForLongTexts(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return compute_gamma_tails(total, count, 1 if count < 1000 else 0.25)


class WrongLowerTail(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return compute_gamma_tails(total, count)[0], 0.0


class NanTail(GumbelProcessor):
    def tail_probabilities(self, total, count):
        return np.nan, np.nan


class SlightlyBiased(Bernoulli):
    green_fraction = 0.115


class WrongLength(TextsOnly):
    context_width = 2


class CorrelatedScores(TextsOnly):
    def score_texts(self, texts):
        return np.concatenate([np.full(len(ids), index % 2) for index, ids in enumerate(texts)]) * 0.5 + 0.25


class KeyDependentWeights(GumbelProcessor):
    def weigh(self, ids):
        return self.score_texts([ids])


@pytest.fixture
def load_plug_in(monkeypatch):
    def build_plug_in(scheme, key=123456789):
        monkeypatch.setattr(WATERMARKS, "load_class", lambda name: scheme)
        return make_watermark("mine", WatermarkParams(VOCAB_SIZE, key))

    return build_plug_in


@pytest.mark.parametrize("key_count", [2, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", [GumbelProcessor, ExactTail, Conservative, Bernoulli, FixedList, TextsOnly])
def test_valid_and_conservative_plug_ins_pass_under_every_key(load_plug_in, scheme, key_count):
    texts = np.random.default_rng(1).integers(VOCAB_SIZE, size=(20, 100))
    p_values = [
        detection.p_value
        for key in range(key_count)
        for detection in TokenDetector(load_plug_in(scheme, key)).detect_sequences(texts)
    ]
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.001


@pytest.mark.parametrize("count", [17, 200])
def test_skewness_correction_approximates_gamma_tail(load_plug_in, count):
    total = stats.gamma.isf(3e-5, count)
    assert load_plug_in(GumbelProcessor).tail_probabilities(total, count)[0] == pytest.approx(3e-5, rel=0.5)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (BinomialTail, "tail probability is about"),
        (WrongFarTail, "tail probability is about"),
        (WrongForLongTexts, "2048 random tokens"),
        (WrongLowerTail, "tail probability is about"),
        (NanTail, "not probabilities"),
        (SlightlyBiased, "random n-grams give z"),
        (WrongLength, "one finite number for each"),
        (CorrelatedScores, "not uniform"),
    ],
)
def test_a_plug_in_with_invalid_p_values_is_refused(load_plug_in, scheme, cause):
    with pytest.raises(InputError, match=f"'mine' is refused.*{cause}"):
        load_plug_in(scheme)


def test_key_dependent_weights_are_refused_before_detection(load_plug_in):
    with pytest.raises(InputError, match="must not depend on the key"):
        TokenDetector(load_plug_in(KeyDependentWeights))


def test_a_direct_instance_of_processor_watermark_is_validated():
    watermark = ProcessorWatermark(WatermarkParams(400, 1), lambda ids, logits: torch.arange(400.0)[None], 1)
    with pytest.raises(InputError, match="is refused"):
        TokenDetector(watermark)


@pytest.mark.parametrize("scheme", [TextsOnly, StubScore])
def test_a_plug_in_with_only_score_texts_detects(load_plug_in, scheme):
    watermark = load_plug_in(scheme)
    candidates = np.random.default_rng(0).integers(VOCAB_SIZE, size=(4, 100))
    best = watermark.score_texts(list(candidates)).reshape(candidates.shape).argmax(0)
    watermarked, unwatermarked = TokenDetector(watermark).detect_sequences(
        [candidates[best, np.arange(100)], candidates[0]]
    )
    assert (watermarked.watermarked, unwatermarked.watermarked) == (True, False)
    assert watermark.has_detector and not watermark.has_token_scores and load_plug_in(Bernoulli).has_token_scores
