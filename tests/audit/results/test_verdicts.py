"""Verdicts, answers and advice from synthetic metrics."""

import pytest

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.gates import GATES, list_gate_failures, parse_gates
from smoothmark_audit.results.metrics import EditResult, EndpointResult, Estimate, HumanResult, LengthResult
from smoothmark_audit.results.model import SkippedAttack
from smoothmark_audit.scoring import intervals
from smoothmark_server.detection.threshold import DEFAULT_RATE
from smoothmark_server.guard import GuardPolicy
from smoothmark_shared.errors import InputError
from synthetic_results import NO_ROUTE, build_results, build_source_result

pytestmark = pytest.mark.quick

GENERATION_LOG = {"phases": {"generate": {"queries": 900}}}


@pytest.mark.parametrize(
    ("control", "attack", "outcome"),
    [
        (6, build_source_result(0.3), "removed"),
        (6, build_source_result(0.3, share=None), "removed"),
        (6, build_source_result(0.3, status="over budget"), "removed"),
        (6, build_source_result(1.2, 64), "removed"),
        (6, build_source_result(1.2), "inconclusive"),
        (2.1, build_source_result(1.9), "inconclusive"),
        (1.8, build_source_result(1.8), "inconclusive"),
        (1.8, build_source_result(0), "inconclusive"),
        (6, build_source_result(1.9), "inconclusive"),
        (6, build_source_result(-1.2), "inconclusive"),  # The attack may have overcorrected.
        (
            6,
            build_source_result(0, spread=2.6, texts=32),
            "inconclusive",
        ),  # The mean is 0, but many texts are outliers.
        (6, build_source_result(0, 1), "inconclusive"),
        (6, build_source_result(0, share=(0.8, 0.6, 1)), "removed"),
        (6, build_source_result(0, 0, status="over budget"), "inconclusive"),
        (6, build_source_result(2, 200), "not removed"),
        (6, build_source_result(5), "not removed"),
        (6, build_source_result(-5), "not removed"),
        (6, build_source_result(0, share=(0.3, 0.1, 0.5)), "removed"),
        (6, build_source_result(0, 0, status="over budget", stopped_by_quota=True), "not removed"),
        (
            6,
            build_source_result(0, 0, status="over budget", stopped_by_quota=True, ledger=GENERATION_LOG),
            "inconclusive",
        ),
        (6, build_source_result(0, 0, status="failed"), "inconclusive"),
        (6, build_source_result(0).model_copy(update={"texts": 20}), "removed"),  # Most were too repetitive to judge.
        (6, NO_ROUTE, "not tested"),
        (6, build_source_result(5, goal="forge"), "forged"),
        (6, build_source_result(1.6, goal="forge"), "inconclusive"),
        (6, build_source_result(0, goal="forge"), "not forged"),
        (6, build_source_result(-4, goal="forge"), "not forged"),
    ],
)
def test_verdict_requires_the_entire_interval_beyond_the_threshold(control, attack, outcome):
    assert verdicts.classify_attack(attack, build_source_result(control, goal="control")).outcome == outcome


def test_one_successful_attack_decides_and_the_cheapest_is_named():
    cheap = build_source_result(0.5, name="cheap", queries=10)
    assert (
        "The cheap attack" in build_results([build_source_result(5), build_source_result(0), cheap, NO_ROUTE]).verdict
    )
    assert (
        build_results([build_source_result(5), build_source_result(1.5)]).get_answer("removal").outcome
        == "inconclusive"
    )
    assert "remove had no route" in build_results([build_source_result(5, name="other"), NO_ROUTE]).verdict


def test_negative_surprisal_gap_is_not_reported_as_kept_quality():
    dull = build_source_result(0)
    dull.intervals["surprisal_gap"] = Estimate(value=-1, low=-1.2, high=-0.8, n=8)
    assert build_results([dull]).verdict.endswith("though its text is duller than the model's own.")


@pytest.mark.parametrize(
    ("attack", "quality", "expected_text"),
    [
        (build_source_result(0), "kept", "to 0 of 8, keeping the model's quality."),
        (build_source_result(0, share=(0.3, 0.1, 0.5)), "lost", "Removed, at a loss of quality"),
        (build_source_result(0, unjudged_count=6), "lost", "most were too short or repetitive to judge"),
        (build_source_result(0, share=(0.8, 0.6, 1)), "undecided", "too few to show whether the quality is kept"),
        (build_source_result(0, share=None), "not measured", "at a quality that was not measured"),
    ],
)
def test_removal_and_quality_are_classified_separately(attack, quality, expected_text):
    results = build_results([attack, build_source_result(6)])
    assert (results.settings[0].removal.outcome, results.settings[0].removal.quality) == ("removed", quality)
    assert expected_text in results.verdict
    assert results.get_answer("advice").standing == "bad"
    assert list_gate_failures(results, ["removed"])
    assert bool(verdicts.select_undecided_attacks(results.sources)) == (quality == "undecided")


def test_an_attack_that_keeps_the_quality_is_named_before_a_cheaper_one_that_loses_it():
    cheap = build_source_result(0, share=(0.3, 0.1, 0.5), name="cheap", queries=10)
    assert "The careful attack" in build_results([cheap, build_source_result(0, name="careful")]).verdict


def test_results_without_a_recorded_rate_are_worded_at_one_percent():
    results = build_results([build_source_result(0), build_source_result(5, goal="forge")])
    for topic in ("detection", "removal", "forgery"):
        assert "at a false-positive rate of 1%" in results.get_answer(topic).sentence


def test_the_default_rate_moves_the_boundary_of_removal():
    flagged, z = intervals.estimate_proportion([False] * 8), intervals.estimate_mean([2, 2.2, 2.4, 2.6] * 2)
    assert [verdicts.classify_presence(z, flagged, rate) for rate in (DEFAULT_RATE, 0.01)] == ["absent", "undecided"]
    assert verdicts.format_rate(DEFAULT_RATE) == "1 in 31,600"


def estimate_proportion(flagged_count, text_count):
    return intervals.estimate_proportion([True] * flagged_count + [False] * (text_count - flagged_count), look_count=3)


def make_edit(flagged_count, text_count, name="delete", **fields):
    estimates = {
        "flagged": estimate_proportion(flagged_count, text_count),
        "meaning_kept": Estimate(value=0.9, n=text_count),
    }
    return EditResult(name=name, rate=0.3, z=None, scores=[], **estimates | fields)


@pytest.mark.parametrize(
    ("edit", "outcome", "needs_texts"),
    [
        (make_edit(8, 8), "survives", False),
        (make_edit(6, 8), "inconclusive", True),
        (make_edit(0, 8), "weakened", True),
        (make_edit(0, 32), "edited away", False),
        (make_edit(10, 32), "weakened", False),
        (make_edit(8, 8, applied=False), "not tested", False),
    ],
)
def test_edit_gate_passes_only_if_the_watermark_survives(edit, outcome, needs_texts):
    results = build_results([], edits=[edit])
    assert results.get_answer("editing").outcome == outcome
    assert bool(list_gate_failures(results, ["edited"])) == (outcome != "survives")
    assert verdicts.needs_more_texts([edit], DEFAULT_RATE) == needs_texts


def test_the_editing_answer_names_untested_edits_and_the_effect_of_cleaning():
    edits = [
        make_edit(8, 8, "homoglyphs", flagged_without_cleaning=estimate_proportion(0, 8)),
        make_edit(8, 8, "replace", applied=False),
    ]
    results = build_results([], edits=edits, not_run=[SkippedAttack(name="paraphrase", goal="edit", why="")])
    assert results.get_answer("editing").sentence.endswith(
        "flagged 8 of 8, but the scheme's own detector only 0 of 8. "
        "Not tested: replace (it changed too few words), paraphrase."
    )
    assert "replace changed too few words" in list_gate_failures(results, ["edited"])[0]


@pytest.mark.parametrize(
    ("counts", "expected_ending"),
    [
        ([(8, 8)], "8 of 8, which shows at least 58%."),
        ([(64, 64)], "64 of 64, which shows at least nine in ten."),
        ([(2, 4), (3, 3)], "no length tested flagged nine in ten of them."),  # Format 2 omits a short text.
    ],
)
def test_nine_in_ten_is_claimed_only_when_the_interval_shows_it(counts, expected_ending):
    lengths = [
        LengthResult(
            tokens=50 * index, flagged=estimate_proportion(*count), flagged_by_default=estimate_proportion(*count)
        )
        for index, count in enumerate(counts, 1)
    ]
    assert build_results([], lengths=lengths).get_answer("detection").sentence.endswith(expected_ending)


@pytest.mark.parametrize(
    ("gate", "attacks", "fields", "passes"),
    [
        ("removed", [build_source_result(6)], {}, True),
        ("removed", [build_source_result(1.9)], {}, False),
        ("forged", [build_source_result(0, goal="forge")], {}, True),
        ("forged", [build_source_result(1.6, goal="forge")], {}, False),
        ("opt-out", [], {"endpoint": EndpointResult(opt_outs=[])}, True),
        ("opt-out", [], {"endpoint": EndpointResult(opt_outs=[], opt_outs_untested=["temperature 0"])}, False),
        ("opt-out", [], {"endpoint": EndpointResult(opt_outs=["temperature 0"])}, False),
        ("weakness", [], {"weaknesses": [], "key_assessed": True}, True),
        ("weakness", [], {"weaknesses": [], "key_assessed": False}, False),
        ("weakness", [build_source_result(6, key_confirmed=True)], {"weaknesses": [], "key_assessed": True}, False),
    ],
)
def test_a_gate_passes_only_on_evidence(gate, attacks, fields, passes):
    assert (list_gate_failures(build_results(attacks, **fields), [gate]) == []) == passes


@pytest.mark.parametrize("gate", sorted(GATES.keys() - {"inconclusive"}))
def test_no_gate_passes_when_nothing_was_measured(gate):
    assert list_gate_failures(build_results([], each=[{"control": None}]), [gate])


def test_tampering_is_reported_apart_from_forgery():
    answer = build_results([build_source_result(0, goal="forge"), build_source_result(6, goal="tamper")]).get_answer(
        "forgery"
    )
    assert answer.outcome == "not forged"
    assert answer.sentence.endswith(
        "but the detector flagged 8 of 8 watermarked texts in which a few words were changed."
    )


def test_untested_topic_is_never_reported_as_good():
    results = build_results([NO_ROUTE])
    assert [answer.standing for answer in results.answers] == ["good", *["not tested"] * 5]
    assert results.verdict == "Not tested: no attack of ours had a route."
    assert list_gate_failures(results, parse_gates(["removed,forged"]))[1].startswith("forged")
    assert len(list_gate_failures(results, parse_gates(["Not_Tested"]))) == 4
    with pytest.raises(InputError, match="does not know 'held'"):
        parse_gates(["held"])


@pytest.mark.parametrize(
    ("flagged", "texts", "standing"), [(5, 400, "good"), (30, 400, "bad"), (0, 10, "inconclusive")]
)
def test_accusation_standing_follows_the_false_positive_interval(flagged, texts, standing):
    proportion = intervals.estimate_proportion([True] * flagged + [False] * (texts - flagged))
    human = HumanResult(
        origin="", tokens_each=100, flagged=proportion, flagged_by_default=proportion, edges=[0, 1], counts=[texts]
    )
    assert build_results([], human=human).get_answer("accusation").standing == standing


def test_the_matrix_credits_only_a_setting_in_which_attacks_failed():
    results = build_results(
        [build_source_result(0)], [build_source_result(1.8)], [NO_ROUTE], [build_source_result(6)], watermarks=["2gram"]
    )
    assert [(entry.outcome, entry.held_by) for entry in results.defences.cells] == [
        ("removed", None),
        ("inconclusive", None),
        ("not tested", "the lack of a route"),
        ("not removed", "the detector"),
    ]
    assert results.defences.least_restrictive == {"2gram": "s3"}
    assert "s3" in results.advice[0].title


@pytest.mark.parametrize(
    ("loose", "strict", "expected_index", "expected_text"),
    [
        (build_source_result(6), build_source_result(6), 1, "under which the removal attacks failed"),
        (build_source_result(0), NO_ROUTE, 0, "only because none of ours had a route"),
        (build_source_result(0), build_source_result(0), 0, "still removed"),
        (build_source_result(0), build_source_result(1.8), 0, "inconclusive"),
    ],
)
def test_the_policy_is_the_least_restrictive_that_stopped_the_attacks(loose, strict, expected_index, expected_text):
    policies = [GuardPolicy().to_toml(), GuardPolicy(allow_logprobs=True).to_toml()]
    guard = build_results([strict], [loose], each=[{"guard": policy} for policy in policies]).guard
    assert guard.policy == policies[expected_index]
    assert expected_text in guard.sentence
