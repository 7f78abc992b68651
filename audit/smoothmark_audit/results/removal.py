"""Combines the ways to remove a watermark: an attack through the API, an edit of a finished text, and an opt-out."""

from collections.abc import Sequence

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.metrics import AttackVerdict, EditResult, SourceResult
from smoothmark_audit.results.model import ScenarioResult
from smoothmark_audit.results.verdicts import EditOutcome

# These edits are removal attacks in their own right. That a watermark survives typos says nothing about removal.
REWRITING_EDITS = ("rewrite", "paraphrase", "translate")
RankedEdit = tuple[EditOutcome, EditResult]


def rank_edits_against_control(edits: Sequence[EditResult], control: SourceResult | None) -> list[RankedEdit]:
    """Return the edits that test the watermark, from the most damaging. A weak watermark is compared by its mean z."""
    if control is None:
        return []
    ranked = verdicts.rank_edits(edits, control.false_positive_rate)
    if verdicts.classify_control(control) == "present":
        return ranked
    if not (verdicts.is_watermark_detected(control) and (control_z := control.intervals.get("detector_z"))):
        return []

    def classify_edit(edit: EditResult) -> EditOutcome:
        if verdicts.is_weak_signal_removed(edit.z, edit.flagged, control_z):
            return "edited away"
        return "weakened" if edit.z and control_z.low and edit.z.is_below(control_z.low) else "inconclusive"

    outcomes = [(classify_edit(edit), edit) for _, edit in ranked if edit.z]
    severity = ("edited away", "weakened", "inconclusive")
    return sorted(outcomes, key=lambda pair: (severity.index(pair[0]), pair[1].z.value if pair[1].z else 0))


def find_removing_edit(edits: Sequence[EditResult], control: SourceResult | None) -> EditResult | None:
    """Return an edit that removed the watermark and kept the meaning, preferably a rewrite."""
    removing = [edit for outcome, edit in rank_edits_against_control(edits, control) if outcome == "edited away"]
    return min(removing, key=lambda edit: edit.name not in REWRITING_EDITS, default=None)


def find_closest_rewrite(scenario: ScenarioResult) -> EditResult | None:
    ranked = rank_edits_against_control(scenario.edits, scenario.control)
    return next((edit for _, edit in ranked if edit.name in REWRITING_EDITS), None)


def classify_removal(scenario: ScenarioResult, attacks: Sequence[SourceResult]) -> AttackVerdict:
    """Return the verdict over all ways of removal. One success decides, and then one inconclusive result."""
    api_verdict = verdicts.combine_verdicts(attacks)
    if api_verdict.outcome == "removed":
        return api_verdict
    if edit := find_removing_edit(scenario.edits, scenario.control):
        return AttackVerdict(outcome="removed", why=f"the {edit.name} edit removed it from finished texts")
    # With a matching reference, the attacks try the opt-outs themselves.
    if scenario.endpoint.opt_outs and any(attack.missing_reference for attack in attacks):
        return AttackVerdict(outcome="removed", why="a client can opt out of the watermark")
    if api_verdict.outcome == "inconclusive" or not (rewrite := find_closest_rewrite(scenario)):
        return api_verdict
    residual = verdicts.classify_presence(rewrite.z, rewrite.flagged, scenario.threshold.false_positive_rate)
    if residual != "present":
        return AttackVerdict(outcome="inconclusive", why=f"the texts cannot show whether {rewrite.name} removed it")
    if api_verdict.outcome == "not removed":
        return api_verdict
    return AttackVerdict(outcome="not removed", why=f"the detector still flags the texts after {rewrite.name}")
