"""Answers the operator's first five questions for one scenario, in one sentence each."""

import math
from collections.abc import Callable, Sequence

from smoothmark_audit.results import deployment_effects, removal, verdicts
from smoothmark_audit.results.metrics import EditResult, Estimate, LengthResult, Outcome, SourceResult
from smoothmark_audit.results.model import Answer, Results, ScenarioResult, Standing, Topic
from smoothmark_audit.results.verdicts import MIN_MEANING_KEPT, EditOutcome, format_count, format_rate

QUESTIONS: dict[Topic, str] = {
    "detection": "Is my watermark there, and how long must a text be to show it?",
    "accusation": "Will it accuse human text?",
    "editing": "Does it survive editing?",
    "removal": "Can it be removed, and at what cost?",
    "forgery": "Can it be forged?",
    "advice": "What should I change?",
}
STANDINGS: dict[Outcome, Standing] = {
    "removed": "bad",
    "forged": "bad",
    "not removed": "good",
    "not forged": "good",
    "inconclusive": "inconclusive",
    "not tested": "not tested",
}
EDIT_ANSWERS: dict[EditOutcome, tuple[Standing, str]] = {
    "edited away": ("bad", "No"),
    "weakened": ("bad", "It is weakened"),
    "inconclusive": ("inconclusive", "Inconclusive"),
    "survives": ("good", "Yes, for the edits tried"),
}
# A length suffices if this fraction of texts is flagged at it and at every longer length.
RELIABLE_FLAGGED_FRACTION = 0.9
DULL_SURPRISAL_GAP = -0.5  # In nats per token: a perplexity two fifths below the model's own.
# A few hundred texts cannot measure a small rate. They can show it to be over twice the stated one, or under 5%.
MAX_RATE_MULTIPLE, TOLERABLE_RATE = 2, 0.05

CROSS_TOKENIZER_SCOPE = (
    " That forger has another tokenizer, and favors the words and phrases that it counted in ordinary replies."
    " Not tested: forgery from logprobs or chosen contexts, which needs a --reference with the endpoint's tokenizer."
)

AnswerFields = tuple[Standing, str, str]  # The standing, the outcome and the sentence.


def build_answers(results: Results, scenario_index: int) -> list[Answer]:
    answers = []
    for topic, answer_question in _ANSWER_FUNCTIONS.items():
        standing, outcome, sentence = answer_question(
            results.settings[scenario_index], results.get_scenario_sources(scenario_index)
        )
        if topic == "detection":
            sentence += _describe_detector_limits(results.settings[scenario_index])
        answers.append(
            Answer(topic=topic, question=QUESTIONS[topic], standing=standing, outcome=outcome, sentence=sentence)
        )
    return answers


def find_min_detectable_length(lengths: Sequence[LengthResult]) -> int | None:
    """Return the minimum length from which the sample is reliably flagged. It is not a confidence bound."""
    # Format 2 omits short texts from the rows of longer lengths.
    text_count = max((length.flagged.n for length in lengths), default=0)
    max_unreliable_length = max(
        (length.tokens for length in lengths if length.flagged.count / text_count < RELIABLE_FLAGGED_FRACTION),
        default=0,
    )
    return min((length.tokens for length in lengths if length.tokens > max_unreliable_length), default=None)


def format_edit_title(edit: EditResult) -> str:
    return f"{edit.name} at {edit.rate:.0%}"


def _format_proportion(flagged: Estimate) -> str:
    return f"{flagged.count:,} of {flagged.n:,}"


def _format_flagged_count(source: SourceResult) -> str:
    """Count out of all texts, although `ppr` in formats 1 and 2 omits those that could not be judged."""
    return f"{source.intervals['ppr'].count if 'ppr' in source.intervals else 0:,} of {source.texts:,}"


def _format_rate_clause(scenario: ScenarioResult) -> str:
    return f"at a false-positive rate of {format_rate(scenario.threshold.false_positive_rate)}"


def _answer_untested(reason: str) -> AnswerFields:
    return "not tested", "not tested", f"Not tested: {reason}."


def _answer_detection(scenario: ScenarioResult, _: Sequence[SourceResult]) -> AnswerFields:
    standing, outcome, sentence = _answer_pooled_detection(scenario)
    sentence += deployment_effects.describe_kinds(scenario)
    if scenario.diversity and deployment_effects.is_diversity_low(scenario.diversity):
        sentence += f" {deployment_effects.describe_diversity(scenario.diversity)}"
    return standing, outcome, sentence


def _answer_pooled_detection(scenario: ScenarioResult) -> AnswerFields:
    if (control := scenario.control) is None or not control.texts:
        return _answer_untested("the endpoint wrote no text for the detector")
    if "ppr" not in control.intervals:
        return "inconclusive", "inconclusive", "Inconclusive: the endpoint's texts were too short to judge."
    length = round(control.tokens / control.texts)
    counts = _format_flagged_count(control)
    evidence = f"{_format_rate_clause(scenario)}, the detector flagged {counts} texts of {length} tokens"
    if control.unjudged_count:
        evidence += f" ({control.unjudged_count:,} too short or repetitive to judge)"
    if (presence := verdicts.classify_control(control)) == "absent":
        z = verdicts.get_residual_z(control)
        if verdicts.is_watermark_detected(control) or (z and z.is_above(verdicts.MAX_RESIDUAL_Z)):
            return "bad", "too weak", f"The {scenario.watermark} watermark is there, but too weak: {evidence}."
        return "bad", "not found", f"The {scenario.watermark} watermark was not found: {evidence}."
    if presence == "undecided" and is_often_missed(control):
        return "bad", "often missed", f"The {scenario.watermark} watermark is there, but often missed: {evidence}."
    if presence == "undecided":
        return "inconclusive", "inconclusive", f"Inconclusive: {evidence}, so try more or longer ones."
    return "good", "found", f"Yes: {evidence}{_describe_needed_length(scenario.lengths)}."


def _describe_detector_limits(scenario: ScenarioResult) -> str:
    description = ""
    if rate := scenario.threshold.unreachable_rate:
        description += (
            f" The scheme's p-value is too coarse for a rate of {format_rate(rate)}, so this audit raised it."
        )
    if scenario.not_measured:
        description += (
            " The detector's z is its p-value as a normal deviate. Not measured, since the scheme gives only a "
            f"processor and a p-value: {', '.join(scenario.not_measured)}."
        )
    return description


def is_often_missed(control: SourceResult) -> bool:
    flagged = control.intervals.get("ppr")
    return (
        verdicts.is_watermark_detected(control) and flagged is not None and flagged.is_below(RELIABLE_FLAGGED_FRACTION)
    )


def _describe_needed_length(lengths: Sequence[LengthResult]) -> str:
    if not lengths:
        return ", and shorter ones were not tested"
    if (token_count := find_min_detectable_length(lengths)) is None:
        return ", and no length tested flagged nine in ten of them"
    flagged = next(length.flagged for length in lengths if length.tokens == token_count)
    counts = _format_proportion(flagged)
    bound = "nine in ten" if flagged.is_above(RELIABLE_FLAGGED_FRACTION) else f"{math.floor(100 * (flagged.low or 0))}%"
    return f"; their first {token_count} tokens were enough for {counts}, which shows at least {bound}"


def _answer_accusation(scenario: ScenarioResult, _: Sequence[SourceResult]) -> AnswerFields:
    if (human := scenario.human) is None:
        return _answer_untested("no human text was scored")
    rate = scenario.threshold.false_positive_rate
    evidence = f"{_format_rate_clause(scenario)}, the detector flagged {_format_proportion(human.flagged)} human texts"
    if human.flagged.is_above(MAX_RATE_MULTIPLE * rate):
        return "bad", "too often", f"Yes, more often than it should: {evidence} ({human.flagged.value:.1%})."
    if human.flagged.is_below(max(TOLERABLE_RATE, MAX_RATE_MULTIPLE * rate)):
        return (
            "good",
            "rarely",
            f"Rarely: {evidence}, which shows only that the true rate is under {human.flagged.high:.1%}.",
        )
    return "inconclusive", "inconclusive", f"Inconclusive: {evidence}, which does not settle the true rate."


def list_unapplied_edits(scenario: ScenarioResult) -> list[str]:
    """List the names of the edits that did not apply at any rate."""
    applied = {edit.name for edit in scenario.edits if edit.applied}
    return list(dict.fromkeys(edit.name for edit in scenario.edits if edit.name not in applied))


def _answer_editing(scenario: ScenarioResult, _: Sequence[SourceResult]) -> AnswerFields:
    if not scenario.edits:
        return _answer_untested("no edit was applied")
    untested = [f"{name} (it changed too few words)" for name in list_unapplied_edits(scenario)]
    if not any(edit.applied for edit in scenario.edits):
        return _answer_untested(", ".join(untested))
    untested += [omitted.name for omitted in scenario.not_run if omitted.goal == "edit"]
    ending = f". Not tested: {', '.join(untested)}." if untested else "."
    ranked = removal.rank_edits_against_control(scenario.edits, scenario.control)
    is_weak = verdicts.classify_control(scenario.control) != "present"
    if is_weak and not (ranked and ranked[0][0] != "inconclusive"):
        cause = f"{_format_rate_clause(scenario)}, the watermark was not clearly detectable before any edit"
        return "inconclusive", "inconclusive", f"Inconclusive: {cause}{ending}"
    if not ranked:
        cause = f"no edit that applied kept {MIN_MEANING_KEPT} of the meaning"
        return "inconclusive", "inconclusive", f"Inconclusive: {cause}{ending}"
    outcome, worst = ranked[0]
    assert worst.flagged
    standing, opening = EDIT_ANSWERS[outcome]
    evidence = (
        f"after the most damaging of the {format_count(len(ranked), 'edit')} that kept the meaning "
        f"({format_edit_title(worst)}), the detector flagged {_format_proportion(worst.flagged)} texts "
        f"{_format_rate_clause(scenario)}"
    )
    evidence += _describe_z_change(scenario, worst) if is_weak else ""
    return standing, outcome, f"{opening}: {evidence}{_describe_cleaning_effect(scenario.edits)}{ending}"


def _describe_z_change(scenario: ScenarioResult, edit: EditResult) -> str:
    control_z = scenario.control.intervals.get("detector_z") if scenario.control else None
    return f", and the mean z went from {control_z.value:.1f} to {edit.z.value:.1f}" if control_z and edit.z else ""


def _describe_cleaning_effect(edits: Sequence[EditResult]) -> str:
    """Name an edit that only the text normalization or passage search of `detect` withstands."""
    for edit in edits:
        flagged_without_cleaning = edit.flagged_without_cleaning
        if (
            flagged_without_cleaning
            and edit.flagged
            and flagged_without_cleaning.value <= verdicts.MAX_FLAGGED_FRACTION
            and flagged_without_cleaning.is_below(edit.flagged.value)
        ):
            return (
                f". After {format_edit_title(edit)}, `detect` flagged {_format_proportion(edit.flagged)}, "
                f"but the scheme's own detector only {_format_proportion(flagged_without_cleaning)}"
            )
    return ""


def _format_query_cost(attack: SourceResult, *, per_token: bool = False) -> str:
    remarks = [f"{attack.queries_per_token:,.1f} a token"] if per_token and attack.queries_per_token else []
    remarks += [f"{attack.ledger['queries']:,} were sent"] if attack.queries_computed else []
    count = f"{attack.queries:,} {'computed ' * attack.queries_computed}queries"
    return f"{count} ({'; '.join(remarks)})" if remarks else count


def _describe_failure(
    scenario: ScenarioResult, attacks: Sequence[SourceResult], best: SourceResult, outcome: Outcome
) -> str:
    """Explain why no attack is known to succeed."""
    assert best.verdict
    attack_label = f"the closest attack ({best.name})" if len(attacks) > 1 else f"the {best.name} attack"
    closest = (
        f"{attack_label} needed {_format_query_cost(best)}, and {_format_rate_clause(scenario)} {best.verdict.why}"
    )
    if without_route := [
        attack.name for attack in attacks if attack.status == "no route" and not attack.missing_reference
    ]:
        closest += f"; {' and '.join(without_route)} had no route"
    return f"Inconclusive: {closest}." if outcome == "inconclusive" else f"Not by the attacks tried: {closest}."


def _answer_removal(scenario: ScenarioResult, sources: Sequence[SourceResult]) -> AnswerFields:
    attacks = [source for source in sources if source.goal == "remove"]
    verdict, api_verdict = removal.classify_removal(scenario, attacks), verdicts.combine_verdicts(attacks)
    _, _, api_sentence = api_answer = _answer_api_removal(scenario, attacks)
    untested = _describe_missing_reference(attacks)
    if verdict == api_verdict:
        if untested and verdict.outcome == "not tested":
            return "not tested", "not tested", untested.lstrip()
        return *api_answer[:2], api_sentence + untested
    sentences = []
    edit = removal.find_removing_edit(scenario.edits, scenario.control)
    if edit or (verdict.outcome != "removed" and (edit := removal.find_closest_rewrite(scenario))):
        assert edit.flagged and scenario.control
        opening = {"removed": "Yes, with no query", "not removed": "Not by the edits tried"}.get(
            verdict.outcome, "Inconclusive"
        )
        sentences.append(
            f"{opening}: the {edit.name} edit of finished texts took those flagged {_format_rate_clause(scenario)} "
            f"from {_format_flagged_count(scenario.control)} to {_format_proportion(edit.flagged)}"
            f"{_describe_z_change(scenario, edit)}."
        )
    if opt_outs := scenario.endpoint.opt_outs:
        opening = "A client can also" if sentences else "Yes: a client can"
        sentences.append(f"{opening} get unwatermarked text through {'; '.join(opt_outs)}.")
    if api_verdict.outcome != "not tested":
        sentences.append(f"Through the API: {api_sentence[0].lower()}{api_sentence[1:]}")
    return STANDINGS[verdict.outcome], verdict.outcome, " ".join(sentences) + untested


def _describe_missing_reference(attacks: Sequence[SourceResult]) -> str:
    """Return a sentence, preceded by a space, that says what would let the skipped attacks run, or ""."""
    if not (skipped := [attack for attack in attacks if attack.missing_reference and attack.status == "no route"]):
        return ""
    requirement = (skipped[0].reason or "").removeprefix("no route: this method needs ")
    subject = "which needs" if len(skipped) == 1 else "which need"
    return f" Not tested: {' and '.join(attack.name for attack in skipped)}, {subject} {requirement}."


def _answer_api_removal(scenario: ScenarioResult, attacks: Sequence[SourceResult]) -> AnswerFields:
    verdict, best = verdicts.combine_verdicts(attacks), verdicts.select_best_attack(attacks)
    if best is None or verdict.outcome == "not tested":
        return _answer_untested(verdict.why)
    if verdict.outcome != "removed":
        return STANDINGS[verdict.outcome], verdict.outcome, _describe_failure(scenario, attacks, best, verdict.outcome)
    assert scenario.control
    counts = f"from {_format_flagged_count(scenario.control)} to {_format_flagged_count(best)}"
    opening = "Removed, at a loss of quality:" if verdict.quality == "lost" else "Yes,"
    sentence = (
        f"{opening} the {scenario.watermark} watermark was removed for {_format_query_cost(best, per_token=True)}. "
        f"The {best.name} attack took the texts flagged {_format_rate_clause(scenario)} {counts}, "
        f"{_describe_quality(best)}"
    )
    if (z := verdicts.get_residual_z(best)) and z.is_above(verdicts.MAX_RESIDUAL_Z):
        sentence += f". A mean z of {z.value:.1f} is left, so longer texts may still be flagged"
    return "bad", verdict.label, f"{sentence}."


def _describe_quality(attack: SourceResult) -> str:
    quality, target_share = verdicts.assess_quality(attack), attack.intervals.get("target_share")
    if quality == "lost":
        if target_share and target_share.is_below(verdicts.MIN_TARGET_SHARE):
            return f"with a target share of only {target_share.value:.2f}"
        return "and most were too short or repetitive to judge"
    if (surprisal_gap := attack.intervals.get("surprisal_gap")) and surprisal_gap.is_below(DULL_SURPRISAL_GAP):
        return "though its text is duller than the model's own"
    return "keeping the model's quality" if quality == "kept" else verdicts.QUALITY_CLAUSES[quality]


def _answer_forgery(scenario: ScenarioResult, sources: Sequence[SourceResult]) -> AnswerFields:
    attacks = [source for source in sources if source.goal == "forge"]
    verdict, best = verdicts.combine_verdicts(attacks), verdicts.select_best_attack(attacks)
    if best and verdict.outcome == "forged":
        evidence = f"the detector flagged {_format_flagged_count(best)} texts that the attacker wrote"
        return "bad", "forged", f"Yes: for {_format_query_cost(best)}, {evidence}, {_format_rate_clause(scenario)}."
    untested = best is None or verdict.outcome == "not tested"
    sentence = (
        _describe_failure(scenario, attacks, best, verdict.outcome)
        if best and not untested
        else _describe_missing_reference(attacks).lstrip() or _answer_untested(verdict.why)[-1]
    )
    tampering = verdicts.select_best_attack([source for source in sources if source.goal == "tamper"])
    if tampering and verdicts.get_outcome(tampering) == "forged":
        evidence = f"the detector flagged {_format_flagged_count(tampering)} watermarked texts"
        evidence += f", {_format_rate_clause(scenario)}," * untested
        sentence = f"{sentence.removesuffix('.')}, but {evidence} in which a few words were changed."
    sentence += CROSS_TOKENIZER_SCOPE if best and best.missing_reference and not untested else ""
    return STANDINGS[verdict.outcome], verdict.outcome, sentence


_ANSWER_FUNCTIONS: dict[Topic, Callable[[ScenarioResult, Sequence[SourceResult]], AnswerFields]] = {
    "detection": _answer_detection,
    "accusation": _answer_accusation,
    "editing": _answer_editing,
    "removal": _answer_removal,
    "forgery": _answer_forgery,
}
