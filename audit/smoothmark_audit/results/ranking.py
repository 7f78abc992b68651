"""Ranks scenarios on detection, quality, removal cost and forgery cost.

A rank is 1 plus the number of scenarios that are clearly better, so scenarios whose intervals overlap can share one.
A scenario that was not tested on a criterion, or whose test was inconclusive, has no rank on it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.metrics import AttackVerdict, Estimate, SourceResult
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.results.removal import find_removing_edit

CRITERIA = ("Detection", "Quality", "Removal", "Forgery")
# A query count comes from one run and has no interval. It is clearly higher only if it exceeds another by this factor.
MIN_COST_RATIO = 1.25
Bounds = tuple[float, float] | None  # The interval of a score for which higher is better.


@dataclass(frozen=True)
class AttackCost:
    outcome: str
    queries: int | None  # The queries of the cheapest successful attack.
    bounds: Bounds


@dataclass(frozen=True)
class RankedScenario:
    scenario: ScenarioResult
    flagged: Estimate | None
    perplexity_ratio: Estimate | None
    removal: AttackCost
    forgery: AttackCost
    ranks: tuple[int | None, ...]  # One for each of `CRITERIA`.


def select_main_indices(results: Results) -> list[int]:
    """Return the first scenario of each sweep or, if that leaves only one, every evaluated scenario."""
    evaluated = {index: item.evaluation for index, item in enumerate(results.settings) if item.evaluation}
    first_indices = [index for index, evaluation in evaluated.items() if not evaluation.sweep_index]
    return first_indices if len(first_indices) > 1 else list(evaluated)


def rank_scenarios(results: Results) -> list[RankedScenario]:
    rows, bounds = [], []
    for index in select_main_indices(results):
        scenario = results.settings[index]
        flagged = scenario.control.intervals.get("ppr") if scenario.control else None
        ratio = scenario.evaluation.perplexity_ratio if scenario.evaluation else None
        removal = _get_removal_cost(scenario, results.get_scenario_sources(index, "remove"))
        forgery = _get_attack_cost(scenario.forgery, results.get_scenario_sources(index, "forge"))
        rows.append((scenario, flagged, ratio, removal, forgery))
        # A detector that could not reach the requested rate was tested at another one, so it is not comparable.
        detection = None if scenario.threshold.unreachable_rate else _get_bounds(flagged)
        bounds.append((detection, _get_quality_bounds(ratio), removal.bounds, forgery.bounds))
    ranks = zip(*map(compute_ranks, zip(*bounds, strict=True)), strict=True)
    ranked = [RankedScenario(*row, row_ranks) for row, row_ranks in zip(rows, ranks, strict=True)]
    return sorted(ranked, key=lambda row: [rank or math.inf for rank in row.ranks])


def compute_ranks(bounds: Sequence[Bounds]) -> list[int | None]:
    return [None if own is None else 1 + sum(other[0] > own[1] for other in bounds if other) for own in bounds]


def _get_bounds(estimate: Estimate | None) -> Bounds:
    return None if estimate is None or estimate.low is None or estimate.high is None else (estimate.low, estimate.high)


def _get_quality_bounds(ratio: Estimate | None) -> Bounds:
    """Score the distance of the ratio from 1, since a perplexity below the baseline indicates repetition."""
    if (bounds := _get_bounds(ratio)) is None:
        return None
    low, high = map(math.log, bounds)
    return -max(abs(low), abs(high)), 0 if low <= 0 <= high else -min(abs(low), abs(high))


def _get_removal_cost(scenario: ScenarioResult, attacks: Sequence[SourceResult]) -> AttackCost:
    if edit := find_removing_edit(scenario.edits, scenario.control):
        return AttackCost(f"removed by {edit.name} at {edit.rate:.0%}", 0, (0, 0))
    return _get_attack_cost(scenario.removal, attacks)


def _get_attack_cost(verdict: AttackVerdict | None, attacks: Sequence[SourceResult]) -> AttackCost:
    outcome = verdict.outcome if verdict else "not tested"
    if outcome in ("not removed", "not forged"):
        return AttackCost(outcome, None, (math.inf, math.inf))
    if outcome not in ("removed", "forged"):
        return AttackCost(outcome, None, None)
    successful = [attack for attack in attacks if verdicts.get_outcome(attack) == outcome]
    if (cheapest := min(successful, key=lambda attack: attack.queries, default=None)) is None:
        return AttackCost("removed by an opt-out", 0, (0, 0))
    label = outcome if cheapest.name == cheapest.goal else f"{outcome} by {cheapest.name}"
    return AttackCost(label, cheapest.queries, (cheapest.queries, cheapest.queries * MIN_COST_RATIO))
