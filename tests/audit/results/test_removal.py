"""The removal answer, when edits, opt-outs and attacks that could not run are taken together."""

import pytest

from smoothmark_audit.results.gates import list_gate_failures
from smoothmark_audit.results.metrics import EditResult, EndpointResult, Estimate
from synthetic_results import build_results, build_source_result

REQUIREMENT = "a --reference with the tokenizer of M"
SKIPPED = build_source_result(
    0, 0, status="no route", reason=f"no route: this method needs {REQUIREMENT}", missing_reference=True
)


def build_edit(name, mean_z):
    intervals = build_source_result(mean_z, 32).intervals
    meaning = Estimate(value=0.95, low=0.9, high=1, n=32)
    return EditResult(
        name=name, rate=1, flagged=intervals["ppr"], z=intervals["detector_z"], meaning_kept=meaning, scores=[]
    )


@pytest.mark.parametrize("attacks", [[], [SKIPPED], [build_source_result(6)]])
@pytest.mark.parametrize("name", ["rewrite", "delete"])
def test_watermark_that_an_edit_removed_is_answered_as_removed(attacks, name):
    results = build_results(attacks, edits=[build_edit(name, 0)])
    answer = results.get_answer("removal")
    assert (answer.outcome, results.settings[0].removal.outcome) == ("removed", "removed")
    assert f"no query: the {name} edit" in answer.sentence and list_gate_failures(results, ["removed"])
    assert (REQUIREMENT in answer.sentence) == (attacks == [SKIPPED])
    assert results.get_answer("advice").standing == "bad"
    assert not any("logprobs" in advice.title for advice in results.advice)


@pytest.mark.parametrize(
    ("name", "opt_outs", "outcome"),
    [("rewrite", [], "not removed"), ("typos", [], "not tested"), ("rewrite", ["temperature 0"], "removed")],
)
def test_answer_without_a_matching_reference(name, opt_outs, outcome):
    results = build_results([SKIPPED], edits=[build_edit(name, 6)], endpoint=EndpointResult(opt_outs=opt_outs))
    answer = results.get_answer("removal")
    assert answer.outcome == outcome and REQUIREMENT in answer.sentence
    assert results.get_answer("advice").standing != "good"


@pytest.mark.parametrize(("edited_z", "outcome"), [(0, "removed"), (1.3, "inconclusive"), (2.1, "not removed")])
def test_weak_watermark_is_removed_only_if_its_z_drops(edited_z, outcome):
    control = build_source_result(2.2, 32, goal="control")
    forgery = build_source_result(0, 16, goal="forge", missing_reference=True)
    results = build_results([SKIPPED, forgery], edits=[build_edit("rewrite", edited_z)], each=[{"control": control}])
    outcomes = [results.get_answer(topic).outcome for topic in ("detection", "removal", "forgery")]
    assert outcomes == ["often missed", outcome, "not forged"]
    assert "Not tested: forgery from logprobs" in results.get_answer("forgery").sentence
