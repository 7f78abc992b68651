"""An audit counts a text as flagged exactly when `detect` flags it."""

import numpy as np
import pytest

from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.strategy.text_only import TextOnlyAttack
from smoothmark_audit.api import audit
from smoothmark_audit.results.gates import list_gate_failures
from smoothmark_audit.scoring.text_scorer import TextScorer
from smoothmark_server.detection.text_detector import detect
from smoothmark_server.watermarks import WATERMARKS, Watermark
from support import build_tiny_study, create_small_scenario, run_scored_job

KEY = 4481891911369680483


@pytest.fixture(autouse=True)
def skip_entailment_model(monkeypatch):
    """The tiny checkpoint's texts have no meaning to measure."""
    monkeypatch.setattr("smoothmark_audit.job_types.editing.meaning_kept", lambda originals, *_: [1] * len(originals))


@pytest.mark.parametrize(
    ("rate", "delta", "expected_text"),
    [(None, 3, "1 in 31,600"), pytest.param(0.01, 1.4, "1%", marks=pytest.mark.slow)],
)
def test_flags_equal_those_of_detect_and_each_answer_states_the_rate(tiny, tmp_path, rate, delta, expected_text):
    study = build_tiny_study(
        tiny, watermark="2gram", delta=delta, texts=12, edits=["delete"], key=KEY, show_samples=True
    )
    results = audit(study, false_positive_rate=rate, out=tmp_path)
    (scenario,) = results.settings
    scores = [*scenario.control.scores, *(score for edit in scenario.edits for score in edit.scores)]
    verdicts = detect(
        [score.text for score in scores], model=tiny, watermark="2gram", key=KEY, false_positive_rate=rate
    )
    assert [score.flagged for score in scores] == [bool(verdict.watermarked) for verdict in verdicts]
    assert {score.flagged for score in scores} == {True, False}
    assert scenario.lengths[-1].flagged == scenario.control.intervals["ppr"]
    assert all(f"rate of {expected_text}" in answer.sentence for answer in results.answers[:2])


def test_a_text_that_cannot_be_judged_is_a_miss_at_every_length(tiny):
    settings = {"target": tiny, "reference": tiny, "delta": 6, "max_tokens": 96, "texts": 1, "kl_positions": 0}
    texts = [run_scored_job("watermarked", **settings)["texts"][0]["text"], "and so on " * 40, "Yes.", ""]
    scorer = TextScorer(create_small_scenario(**settings))
    assert [(score.flagged, score.too_short) for score in scorer.score_texts(texts)] == [
        (True, False),
        *[(False, True)] * 3,
    ]
    for flags in scorer.flag_by_length(texts, [80, 96]).values():
        assert [flagged for flagged, _ in flags] == [True, False, False, False]


def test_texts_are_added_and_edited_until_the_editing_answer_is_decided(tiny, tmp_path):
    study = build_tiny_study(tiny, delta=6, max_tokens=96, texts=3, max_texts=24, edits=["delete"], key=KEY)
    results = audit(study, out=tmp_path)
    (scenario,) = results.settings
    assert results.get_answer("editing").outcome != "inconclusive"
    assert {edit.flagged.n for edit in scenario.edits} == {scenario.control.texts}
    assert scenario.control.texts > 3


class TextScoringPlugin(Watermark):
    """Defines `score_texts` and not `score`, and ignores the audit's key."""

    null_mean = null_std = 0.5

    def __init__(self, params):
        super().__init__(params)
        self.is_green = np.random.default_rng(42).permutation(params.vocab_size) % 2

    def mark(self, prefixes, logits):
        return logits + logits.new_tensor(self.is_green) * 6

    def score_texts(self, texts):
        return self.is_green[np.concatenate(texts)].astype(float)


class StubScorePlugin(TextScoringPlugin):
    def score(self, contexts, tokens):
        return np.zeros(len(tokens))

    def list_weaknesses(self):
        return []


@pytest.mark.parametrize(("plugin", "is_assessed"), [(TextScoringPlugin, False), (StubScorePlugin, True)])
def test_a_plugin_that_scores_whole_texts_is_audited_without_excess_z(tiny, tmp_path, monkeypatch, plugin, is_assessed):
    monkeypatch.setitem(WATERMARKS._paths, "plugin", f"{__name__}:{plugin.__name__}")
    results = audit(build_tiny_study(tiny, watermark="plugin", max_tokens=96), out=tmp_path)
    assert (results.get_answer("detection").outcome, results.settings[0].control.excess_z) == ("found", None)
    assert (list_gate_failures(results, ["weakness"]) == []) == is_assessed


@pytest.mark.parametrize(("source", "method"), [("text-only", TextOnlyAttack), ("watermarked", EndpointCompletion)])
def test_text_only_method_gets_no_logprobs_and_no_logit_bias(tiny, monkeypatch, source, method):
    observed = []

    def record_capabilities(self, planned_tokens):
        observed.append((self.attack.allowances.max_logprobs, self.attack.allowances.bias_works))
        raise NoRoute("only the capabilities are under test")

    monkeypatch.setattr(method, "prepare", record_capabilities)
    run_scored_job(source, target=tiny, reference=tiny, logprobs_mode="off", max_logit_bias=0)
    assert observed == [(0, False)]
