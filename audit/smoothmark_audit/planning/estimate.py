"""Estimates a study's queries and cost before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.scenario import Study


@dataclass(frozen=True)
class StudyCostEstimate:
    queries: int  # The typical query count, if no job is reused and no texts are added.
    cost: float
    sentence: str


def estimate_cost(study: Study, plans: Sequence[ScenarioPlan]) -> StudyCostEstimate:
    jobs = [job for plan in plans for job in (plan.endpoint_probe, *plan.plan_control(""), *plan.plan_attacks(""))]
    queries = sum(job.job_type.estimate_queries(job) for job in jobs)
    cost, scenarios = queries * study.price / 1e6, [plan.scenario for plan in plans]
    sentences = [f"Estimate: about {queries:,} queries to send, which cost {cost:,.2f} at {study.price:g} a million."]
    sentences.append("Without logprobs, attacks can take five times as many.")
    if (growth := max(scenario.text_limit / scenario.texts for scenario in scenarios)) > 1:
        sentences.append(f"An attack that is inconclusive gets up to {growth:.2g} times its texts.")
    if study.guard and len(study.settings) == 1:
        sentences.append("Up to three more policies may be tried, each for about half as much again.")
    budgets = [scenario.max_queries for scenario in scenarios if scenario.max_queries is not None]
    all_have_budgets = len(budgets) == len(scenarios)
    sentences.append(
        f"No attack spends more than {max(budgets):,}." if all_have_budgets else "--max-queries caps each attack."
    )
    return StudyCostEstimate(queries, cost, " ".join(sentences))
