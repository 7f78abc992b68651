"""Derives verdicts, answers, advice and the defense matrix from the metrics, each time results are loaded."""

from collections.abc import Sequence
from itertools import chain

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.advice import build_advice, summarize_advice
from smoothmark_audit.results.answers import build_answers
from smoothmark_audit.results.guard_advice import build_guard_advice
from smoothmark_audit.results.metrics import SourceResult
from smoothmark_audit.results.model import (
    Answer,
    BestAttack,
    DefenseMatrix,
    MatrixEntry,
    Results,
    ScenarioResult,
    Standing,
)
from smoothmark_audit.results.removal import classify_removal

WORST_FIRST: tuple[Standing, ...] = ("bad", "inconclusive", "good", "not tested")
MAX_NAMED_SCENARIOS = 2  # A sentence names up to this many scenarios per outcome, and otherwise counts them.


def derive_conclusions(results: Results) -> Results:
    sources = [
        source.model_copy(
            update={"verdict": verdicts.classify_attack(source, results.settings[source.setting].control)}
        )
        for source in results.sources
    ]
    results = results.model_copy(update={"sources": sources})
    scenarios = [
        scenario.model_copy(
            update={
                "removal": classify_removal(scenario, results.get_scenario_sources(index, "remove")),
                "api_removal": verdicts.combine_verdicts(results.get_scenario_sources(index, "remove")),
                "forgery": verdicts.combine_verdicts(results.get_scenario_sources(index, "forge")),
            }
        )
        for index, scenario in enumerate(results.settings)
    ]
    # The matrix assumes settings that are ordered from the least restrictive, which a sweep's are not.
    is_sweep = any(scenario.evaluation and scenario.evaluation.sweep for scenario in scenarios)
    matrix = build_defense_matrix(results) if results.configuration.get("watermarks") and not is_sweep else None
    results = results.model_copy(update={"settings": scenarios, "defences": matrix})
    by_topic = zip(*(build_answers(results, index) for index in range(len(scenarios))), strict=True)
    answers, advice = [_combine_answers(scenarios, answers) for answers in by_topic], build_advice(results)
    return results.model_copy(
        update={
            "verdict": next(answer.sentence for answer in answers if answer.topic == "removal"),
            "answers": [*answers, summarize_advice(advice, answers)],
            "advice": advice,
            "guard": build_guard_advice(results),
        }
    )


def _combine_answers(scenarios: Sequence[ScenarioResult], answers: Sequence[Answer]) -> Answer:
    """Return the worst of the scenarios' `answers`, extended with the outcomes of the others."""
    has_single_watermark = len({scenario.watermark for scenario in scenarios}) == 1
    names = [f"“{scenario.name if has_single_watermark else scenario.title}”" for scenario in scenarios]
    worst_index, worst = min(enumerate(answers), key=lambda item: WORST_FIRST.index(item[1].standing))
    if len({answer.sentence for answer in answers}) == 1:
        return worst
    names_by_outcome: dict[str, list[str]] = {}
    for index, (name, answer) in enumerate(zip(names, answers, strict=True)):
        if index != worst_index:
            names_by_outcome.setdefault(answer.outcome, []).append(name)
    other_outcomes = ", ".join(
        f"{outcome} in {' and '.join(group) if len(group) <= MAX_NAMED_SCENARIOS else f'{len(group)} others'}"
        for outcome, group in names_by_outcome.items()
    )
    sentence = f"{worst.sentence.removesuffix('.')} (in {names[worst_index]}; {other_outcomes})."
    return worst.model_copy(update={"sentence": sentence})


def build_defense_matrix(results: Results) -> DefenseMatrix:
    """Return the outcome of each watermark under each setting. Settings are ordered from the least restrictive."""
    entries = []
    for index, scenario in enumerate(results.settings):
        attacks = results.get_scenario_sources(index, "remove")
        verdict, best = verdicts.combine_verdicts(attacks), verdicts.select_best_attack(attacks)
        entries.append(
            MatrixEntry(
                setting=scenario.name,
                watermark=scenario.watermark,
                removed=verdict.outcome == "removed",
                outcome=verdict.outcome,
                quality=verdict.quality,
                forgery=verdicts.combine_verdicts(results.get_scenario_sources(index, "forge")).outcome,
                held_by=_describe_obstacle(best),
                best=BestAttack.model_validate(best, from_attributes=True) if best and best.texts else None,
            )
        )
    watermarks = list(dict.fromkeys(entry.watermark for entry in entries))
    resisting = [entry for entry in entries if entry.outcome == "not removed"]
    # A setting may apply to only one watermark, so the watermark with the most settings defines their order.
    by_watermark = [[entry.setting for entry in entries if entry.watermark == name] for name in watermarks]
    return DefenseMatrix(
        watermarks=watermarks,
        settings=list(dict.fromkeys(chain(*sorted(by_watermark, key=len, reverse=True)))),
        cells=entries,
        least_restrictive={
            name: next((entry.setting for entry in resisting if entry.watermark == name), None) for name in watermarks
        },
    )


def _describe_obstacle(best: SourceResult | None) -> str | None:
    if best is None or best.status == "no route":
        return "the lack of a route"
    if verdicts.get_outcome(best) == "removed":
        return None
    if best.status == "over budget":
        return "the budget"
    return None if verdicts.get_outcome(best) == "inconclusive" else "the detector"
