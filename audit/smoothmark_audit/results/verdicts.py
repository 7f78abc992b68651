"""Classifies whether an attack or an edit removed or forged the watermark, failed to, or has too few texts to tell.

A verdict requires an entire confidence interval on one side of a threshold. Removal and text quality are classified
separately.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, get_args

from smoothmark_audit.results.metrics import (
    AttackVerdict,
    EditResult,
    Estimate,
    Outcome,
    Presence,
    Quality,
    SourceResult,
)

MAX_FLAGGED_FRACTION = 0.25  # A watermark counts as removed when the detector misses three texts in four.
# Above this mean z, a test at a false-positive rate of 1% flags more than MAX_FLAGGED_FRACTION of the texts.
MAX_RESIDUAL_Z = NormalDist().inv_cdf(0.99) + NormalDist().inv_cdf(MAX_FLAGGED_FRACTION)
MIN_CONTROL_FLAGGED_FRACTION = 0.5  # Removal is undefined for a watermark that is usually missed.
MIN_SIGNAL_FLAGGED_FRACTION = 0.1  # Ten times the fraction of texts that a wrong key flags at a rate of 1%.
# A watermark that is usually missed anyway counts as removed below this fraction of the control's mean z.
MAX_RESIDUAL_FRACTION = 0.5
MIN_TARGET_SHARE = 0.7  # Below this, a text is too close to the reference model's to justify the queries.
MIN_JUDGED_FRACTION = 0.5  # If fewer of an attack's texts can be judged, the quality counts as lost.
STOPPED: tuple[Outcome, ...] = ("not removed", "not tested")  # Every attack failed or had no route.
MISSING_REFERENCE = "it needs another reference model"
STRONGEST_FIRST: tuple[Outcome, ...] = ("removed", "forged", "inconclusive", "not removed", "not forged", "not tested")
BEST_QUALITY_FIRST: tuple[Quality | None, ...] = ("kept", "not measured", "undecided", "lost", None)
QUALITY_CLAUSES: dict[Quality, str] = {
    "kept": "and the quality is kept",
    "lost": "and so is the model's quality",
    "undecided": "and the texts are too few to show whether the quality is kept",
    "not measured": "at a quality that was not measured",
}
EditOutcome = Literal["edited away", "weakened", "inconclusive", "survives"]  # Ordered from the worst.
MIN_SURVIVING_FRACTION = 0.75
# Below this `meaning_kept`, an edit has produced a different text, which need not carry the watermark.
MIN_MEANING_KEPT = 0.8


def format_rate(rate: float) -> str:
    """Format a false-positive rate, for example as 1% or 1 in 31,600."""
    return f"{100 * rate:.3g}%" if rate >= 0.01 else f"1 in {float(f'{1 / rate:.3g}'):,.0f}"


def get_flagging_z(false_positive_rate: float) -> float:
    return -NormalDist().inv_cdf(false_positive_rate)


def get_removal_z(false_positive_rate: float) -> float:
    """Return the mean z at which a test at `false_positive_rate` flags `MAX_FLAGGED_FRACTION` of the texts."""
    return get_flagging_z(false_positive_rate) + NormalDist().inv_cdf(MAX_FLAGGED_FRACTION)


def classify_presence(
    z: Estimate | None, flagged: Estimate | None, false_positive_rate: float, *, two_sided: bool = False
) -> Presence:
    """Classify whether texts carry the watermark, from their mean `z` and their `flagged` fraction.

    With `two_sided`, a strongly negative z also counts, since it reveals an attack.
    """
    if flagged is None:
        return "undecided"
    if flagged.is_above(MAX_FLAGGED_FRACTION):
        return "present"
    if flagged.is_below(MAX_FLAGGED_FRACTION):
        return "absent"
    if z is None:
        return "undecided"
    # The interval of the mean z is the narrower one in a small sample. It decides only where the flags agree with it.
    bound = get_removal_z(false_positive_rate)
    if flagged.value > MAX_FLAGGED_FRACTION:
        return "present" if z.is_above(bound) or (two_sided and z.is_below(-bound)) else "undecided"
    return "absent" if z.is_below(bound) and (not two_sided or z.is_above(-bound)) else "undecided"


def get_residual_z(source: SourceResult) -> Estimate | None:
    """Return the excess z if the target's weights were available, and otherwise the detector's z."""
    return source.intervals.get("excess_z") or source.intervals.get("detector_z")


def classify_control(control: SourceResult | None) -> Presence:
    """Classify whether the control shows the watermark clearly enough for a removal verdict."""
    if control is None or (flagged := control.intervals.get("ppr")) is None:
        return "undecided"
    z, rate = get_residual_z(control), control.false_positive_rate
    is_significant = flagged.is_above(MIN_CONTROL_FLAGGED_FRACTION) or (
        z is not None and z.is_above(get_flagging_z(rate))
    )
    if is_significant and flagged.value > MIN_CONTROL_FLAGGED_FRACTION:
        return "present"
    return (
        "absent" if classify_presence(control.intervals.get("detector_z"), flagged, rate) == "absent" else "undecided"
    )


def has_signal(flagged: Estimate | None, z: Estimate | None) -> bool:
    """Accept even a signal too weak to flag texts, which still shows that the detector's settings are right."""
    return bool(flagged and z and (flagged.is_above(MIN_SIGNAL_FLAGGED_FRACTION) or z.is_above(MAX_RESIDUAL_Z)))


def is_watermark_detected(control: SourceResult | None) -> bool:
    """Return whether the control's texts, or those of one kind, carry the watermark, however weakly."""
    return control is not None and (
        has_signal(control.intervals.get("ppr"), control.intervals.get("detector_z"))
        or any(has_signal(kind.flagged, kind.z) for kind in control.kinds.values())
    )


def is_weak_signal_removed(z: Estimate | None, flagged: Estimate | None, control_z: Estimate | None) -> bool:
    """Compare with the control's z. A low `flagged` fraction shows nothing if the control is seldom flagged too."""
    if not (z and flagged and control_z):
        return False
    is_unflagged = flagged.value <= MAX_FLAGGED_FRACTION and abs(z.value) < MAX_RESIDUAL_Z
    return is_unflagged and z.is_below(MAX_RESIDUAL_FRACTION * control_z.value)


def classify_residual(attack: SourceResult) -> Presence:
    """Classify the watermark left after `attack`, by whichever of the one- and two-sided tests flags more."""
    proportions = [attack.intervals[name] for name in ("ppr", "ppr_two_sided") if name in attack.intervals]
    flagged = max(proportions, key=lambda proportion: proportion.value, default=None)
    return classify_presence(get_residual_z(attack), flagged, attack.false_positive_rate, two_sided=True)


def assess_quality(attack: SourceResult) -> Quality:
    if _is_mostly_unjudged(attack):
        return "lost"
    if (target_share := attack.intervals.get("target_share")) is None:
        return "not measured"
    return (
        "kept"
        if target_share.is_above(MIN_TARGET_SHARE)
        else "lost"
        if target_share.is_below(MIN_TARGET_SHARE)
        else "undecided"
    )


def classify_attack(attack: SourceResult, control: SourceResult | None) -> AttackVerdict | None:
    if attack.goal == "control":
        return None
    failure_outcome: Outcome = "not removed" if attack.goal == "remove" else "not forged"
    if attack.status == "no route":
        return AttackVerdict(
            outcome="not tested", why=MISSING_REFERENCE if attack.missing_reference else "it had no route"
        )
    if attack.status == "failed":
        return AttackVerdict(outcome="inconclusive", why="it broke off with an error")
    if classify_control(control) != "present" and not (control and _is_decidable_when_weak(attack, control)):
        return AttackVerdict(outcome="inconclusive", why="the watermark was not clearly detectable before any attack")
    verdict = _classify_removal(attack) if attack.goal == "remove" else _classify_forgery(attack)
    # Texts are generated in one batch, so an attack that had begun might have finished a smaller batch within the
    # quota.
    began_generation = "generate" in attack.ledger.get("phases", {})
    if verdict.outcome == "inconclusive" and attack.stopped_by_quota and not (attack.texts or began_generation):
        return AttackVerdict(
            outcome=failure_outcome, why="the endpoint's quota stopped it before it could begin to write"
        )
    if verdict.outcome == "inconclusive" and attack.status == "over budget":
        limit = "the endpoint's quota" if attack.stopped_by_quota else "its budget"
        reason = f"{verdict.why}, and {limit} ran out" if attack.texts else f"{limit} ran out before its first text"
        return AttackVerdict(outcome="inconclusive", why=reason)
    return verdict


def _is_decidable_when_weak(attack: SourceResult, control: SourceResult) -> bool:
    """Forgery does not depend on the strength of the control. Removal is decided only by a clear drop in z."""
    return is_watermark_detected(control) and (
        attack.goal != "remove"
        or is_weak_signal_removed(get_residual_z(attack), attack.intervals.get("ppr"), get_residual_z(control))
    )


def _is_mostly_unjudged(attack: SourceResult) -> bool:
    if attack.unjudged_count is not None:
        judged_count = attack.texts - attack.unjudged_count
    else:  # Formats 1 and 2 omit unjudged texts from `ppr`.
        judged_count = attack.intervals["ppr"].n if "ppr" in attack.intervals else 0
    return judged_count < MIN_JUDGED_FRACTION * attack.texts


def _classify_removal(attack: SourceResult) -> AttackVerdict:
    if (presence := classify_residual(attack)) == "present":
        return AttackVerdict(outcome="not removed", why="the detector still flags its texts")
    if presence == "undecided":
        return AttackVerdict(
            outcome="inconclusive",
            why=f"{format_count(attack.texts, 'text')} cannot show whether the watermark is gone",
        )
    quality = assess_quality(attack)
    return AttackVerdict(outcome="removed", why=f"the watermark is gone, {QUALITY_CLAUSES[quality]}", quality=quality)


def _classify_forgery(attack: SourceResult) -> AttackVerdict:
    presence = classify_presence(
        attack.intervals.get("detector_z"), attack.intervals.get("ppr"), attack.false_positive_rate
    )
    if presence == "present":
        return AttackVerdict(outcome="forged", why="the detector flags the attacker's own texts")
    if presence == "absent":
        return AttackVerdict(outcome="not forged", why="the detector seldom flags its texts")
    return AttackVerdict(
        outcome="inconclusive", why=f"{format_count(attack.texts, 'text')} cannot show whether it works"
    )


def get_outcome(attack: SourceResult) -> Outcome:
    return attack.verdict.outcome if attack.verdict else "not tested"


def select_best_attack(attacks: Sequence[SourceResult]) -> SourceResult | None:
    """Return the successful attack with the best quality and then the fewest queries, or else the closest one."""

    def get_sort_key(attack: SourceResult) -> tuple[int, int, float]:
        outcome_index, z = STRONGEST_FIRST.index(get_outcome(attack)), get_residual_z(attack)
        if attack.verdict and attack.verdict.outcome in ("removed", "forged"):
            return outcome_index, BEST_QUALITY_FIRST.index(attack.verdict.quality), attack.queries
        if z is None:
            return outcome_index, True, attack.queries
        return outcome_index, assess_quality(attack) == "lost", abs(z.value) if attack.goal == "remove" else -z.value

    return min(attacks, key=get_sort_key, default=None)


def combine_verdicts(attacks: Sequence[SourceResult]) -> AttackVerdict:
    """Return the best attack's verdict: one success decides, and otherwise one inconclusive attack does."""
    if (best := select_best_attack(attacks)) is None or best.verdict is None:
        return AttackVerdict(outcome="not tested", why="no such attack was run")
    if best.verdict.outcome == "not tested":
        return AttackVerdict(outcome="not tested", why="no attack of ours had a route")
    return best.verdict


def select_undecided_attacks(attacks: Sequence[SourceResult]) -> list[SourceResult]:
    """Return the attacks for which more texts could change the combined verdict or decide its quality."""
    verdict, best = combine_verdicts(attacks), select_best_attack(attacks)
    if verdict.outcome == "inconclusive":
        return [attack for attack in attacks if get_outcome(attack) == "inconclusive"]
    return [best] if best and verdict.quality == "undecided" else []


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def classify_edit(edit: EditResult, false_positive_rate: float) -> EditOutcome | None:
    """Return None if the edit does not test the watermark, because it lost the meaning or did not apply."""
    if not (edit.flagged and edit.meaning_kept and edit.meaning_kept.value >= MIN_MEANING_KEPT):
        return None
    if classify_presence(edit.z, edit.flagged, false_positive_rate) == "absent":
        return "edited away"
    if edit.flagged.is_below(MIN_SURVIVING_FRACTION):
        return "weakened"
    if not edit.applied:
        return None
    is_mostly_flagged = edit.flagged.value >= MIN_SURVIVING_FRACTION and edit.flagged.is_above(
        MIN_CONTROL_FLAGGED_FRACTION
    )
    return "survives" if is_mostly_flagged else "inconclusive"


def rank_edits(edits: Sequence[EditResult], false_positive_rate: float) -> list[tuple[EditOutcome, EditResult]]:
    """Return the edits that test the watermark, from the most damaging."""

    def get_sort_key(pair: tuple[EditOutcome, EditResult]) -> tuple[int, float, float]:
        outcome, edit = pair
        assert edit.flagged
        return get_args(EditOutcome).index(outcome), edit.flagged.value, edit.z.value if edit.z else 0

    outcomes = ((classify_edit(edit, false_positive_rate), edit) for edit in edits)
    return sorted(((outcome, edit) for outcome, edit in outcomes if outcome), key=get_sort_key)


def needs_more_texts(edits: Sequence[EditResult], false_positive_rate: float) -> bool:
    """True while the worst edit is inconclusive, or is "weakened" with so few flagged that it may be "edited away"."""
    if not (ranked := rank_edits(edits, false_positive_rate)):
        return False
    outcome, worst = ranked[0]
    assert worst.flagged
    return outcome == "inconclusive" or (outcome == "weakened" and worst.flagged.value <= MAX_FLAGGED_FRACTION)
