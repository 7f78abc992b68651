"""Runs the missing jobs of a study, then writes its results and report."""

import platform
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from smoothmark_audit import models
from smoothmark_audit.aggregation.assembler import ResultAssembler
from smoothmark_audit.guard_policies import GUARDED, LOOSER_POLICIES, STRICTER_POLICIES, UNGUARDED
from smoothmark_audit.job_types.controls import CONTROL
from smoothmark_audit.jobs.executor import CachingExecutor, connect_ray
from smoothmark_audit.jobs.job import Job
from smoothmark_audit.jobs.records import EndpointProbeRecord
from smoothmark_audit.jobs.store import LIBRARIES, JobStore
from smoothmark_audit.jobs.workers import count_workers, start_workers
from smoothmark_audit.planning.endpoint_check import build_not_found_error, select_variant
from smoothmark_audit.planning.estimate import StudyCostEstimate, estimate_cost
from smoothmark_audit.planning.keys import list_endpoint_watermarks, with_watermark
from smoothmark_audit.planning.output_directory import build_public_configuration, validate_output_directory
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.report.exports import write_report
from smoothmark_audit.results import verdicts
from smoothmark_audit.results.answers import is_often_missed
from smoothmark_audit.results.conclusions import derive_conclusions
from smoothmark_audit.results.files import write_results
from smoothmark_audit.results.metrics import SourceResult
from smoothmark_audit.results.model import Results
from smoothmark_audit.results.removal import find_removing_edit
from smoothmark_audit.scenario import Scenario, Study
from smoothmark_server.guard import GuardPolicy
from smoothmark_shared.progress import console
from smoothmark_shared.storage import lock_directory

MEANING_FIELDS = {"target", "prompts", "chat", "system", "max_tokens", "edits", "edit_rates"}


def estimate_study(study: Study) -> StudyCostEstimate:
    """Estimate the cost of `study`, and run every validation that needs no query."""
    return estimate_cost(study, plan_scenarios(study, secret=0))


def run_study(
    study: Study,
    output_directory: Path,
    cache_directory: Path | None = None,
    ray_address: str | None = None,
    *,
    gpus_per_job: float = 0,
) -> Results:
    """Run `study` and return the content of its results.json. `cache_directory` holds the finished jobs."""
    cost_estimate = estimate_study(study)
    if any(scenario.url for scenario in study.settings):
        console.print(cost_estimate.sentence)
    with lock_directory(output_directory):
        store = JobStore(validate_output_directory(output_directory, cache_directory, study))
        cached_count = store.count_records()
        with connect_ray(ray_address, gpus_per_job) if ray_address else start_workers(count_workers(study)) as execute:
            runner = AuditRunner(study, CachingExecutor(store, execute), store.secret)
            runner.run_plans(plan_scenarios(study, store.secret))
            runner.search_guard_policy()
        results = runner.build_results()
        write_results(results, output_directory)
        write_report(results, output_directory)
    if cached_count:
        unused_count = cached_count - (results.cells_reused or 0)
        stale_note = (
            f" {unused_count} cached jobs are for other settings, code, models, keys or endpoints."
            if unused_count > 0
            else ""
        )
        console.print(f"Reused {results.cells_reused} jobs and ran {results.cells_run}.{stale_note}")
    return results


def plan_scenarios(study: Study, secret: int) -> list[ScenarioPlan]:
    plans: list[ScenarioPlan] = []
    meaning_sources: dict[str, ScenarioPlan] = {}
    for configured in study.settings:
        scenario = with_watermark(configured, list_endpoint_watermarks(configured)[0]) if configured.url else configured
        if study.guard:
            unguarded = _with_guard_policy(scenario, UNGUARDED, None)
            plans.append(ScenarioPlan(unguarded, secret, show_samples=study.show_samples, for_comparison=True))
            scenario = _with_guard_policy(scenario, GUARDED, scenario.guard_policy or GuardPolicy())
        # The meaning that a quick edit keeps hardly depends on the watermark, so an evaluation measures it once.
        can_share_meaning = scenario.evaluate and scenario.measure_meaning and not scenario.url
        meaning_key = scenario.model_dump_json(include=MEANING_FIELDS)
        source = meaning_sources.get(meaning_key) if can_share_meaning else None
        scenario = scenario.model_copy(update={"measure_meaning": False}) if source else scenario
        plans.append(plan := ScenarioPlan(scenario, secret, show_samples=study.show_samples))
        if can_share_meaning:
            plan.meaning_source = meaning_sources.setdefault(meaning_key, plan)
    return plans


def _with_guard_policy(scenario: Scenario, name: str, policy: GuardPolicy | None) -> Scenario:
    return scenario.model_copy(update={"name": ", ".join(filter(None, (scenario.name, name))), "guard_policy": policy})


class AuditRunner:
    """Runs a study adaptively: the jobs of each stage depend on the results so far."""

    def __init__(self, study: Study, executor: CachingExecutor, secret: int) -> None:
        self._study, self._executor, self._secret = study, executor, secret
        self._assembler = ResultAssembler(study, executor)
        self._plans: list[ScenarioPlan] = []

    def run_plans(self, plans: Sequence[ScenarioPlan]) -> None:
        """Run the controls, check that the watermark is detected, then run the attacks and edits."""
        for plan in plans:
            plan.report_unused_settings()
        self._run_controls(plans)
        plans = [self._resolve_variant(plan) for plan in plans]
        self._plans += plans
        self._add_texts(plans, self._list_undecided_control)
        for plan in plans:
            self._check_endpoint(plan)
        attacks = [plan.plan_attacks(self._get_fingerprint(plan.endpoint_probe)) for plan in plans]
        edits = [plan.plan_edits(self._executor) for plan in plans]
        probes = [plan.endpoint_probe for plan in plans if plan.needs_probe]
        self._executor.run_missing_jobs(chain(probes, *attacks, *edits), "Attacks")
        self._add_texts(plans, self._list_undecided_sources)

    def search_guard_policy(self) -> None:
        """Try looser policies if the guard stopped removal, and stricter ones otherwise, until one stops it."""
        if not (self._study.guard and len(self._study.settings) == 1):
            return
        unguarded, guarded = self._plans
        if self._stops_removal(unguarded):
            return
        for name, policy in (LOOSER_POLICIES if self._stops_removal(guarded) else STRICTER_POLICIES).items():
            scenario = guarded.scenario.model_copy(update={"name": name, "guard_policy": policy})
            candidate_plan = ScenarioPlan(
                scenario, self._secret, show_samples=self._study.show_samples, for_comparison=True
            )
            self.run_plans([candidate_plan])
            if self._stops_removal(candidate_plan):
                return

    def build_results(self) -> Results:
        scenarios, sources = [], []
        for index, plan in enumerate(self._plans):  # One pass, since only the latest plan's scorers are cached.
            scenarios.append(self._assembler.build_scenario_result(plan, index))
            sources += [self._assembler.build_source_result(plan, job_type.name, index) for job_type in plan.job_types]
        study = self._study.model_copy(update={"settings": tuple(plan.scenario for plan in self._plans)})
        key_urls = [scenario.url for scenario in study.settings if scenario.has_key]
        names = sorted({name for scenario in study.settings for name in scenario.models})
        results = Results(
            title=self._study.title,
            settings=scenarios,
            sources=sources,
            key_origin="study" if not key_urls else "endpoint" if all(key_urls) else "given",
            finished_at=datetime.now(UTC).replace(microsecond=0),
            cells_run=self._executor.run_count,
            cells_reused=self._executor.reused_count,
            configuration=build_public_configuration(study),
            versions={"python": platform.python_version()}
            | {name: version(name) for name in ("smoothmark", *LIBRARIES)},
            revisions={name: models.load_vocabulary(name).revision for name in names},
        )
        return derive_conclusions(results)

    def _build_attack_results(self, plan: ScenarioPlan, goal: str) -> list[SourceResult]:
        control = self._assembler.build_source_result(plan, CONTROL.name)
        attacks = (
            self._assembler.build_source_result(plan, job_type.name)
            for job_type in plan.job_types
            if job_type.goal == goal
        )
        return [attack.model_copy(update={"verdict": verdicts.classify_attack(attack, control)}) for attack in attacks]

    def _run_controls(self, plans: Sequence[ScenarioPlan]) -> None:
        controls = [plan.plan_control(self._get_fingerprint(plan.fingerprint_probe)) for plan in plans]
        self._executor.run_missing_jobs(chain(*controls), "Controls")

    def _get_control_texts(self, plan: ScenarioPlan) -> list[str]:
        return [text.text for batch in plan.batches[CONTROL.name] for text in self._executor[batch.job].texts]

    def _resolve_variant(self, plan: ScenarioPlan) -> ScenarioPlan:
        """If a running endpoint has another variant of the watermark, return a new plan whose control has run."""
        scenario = select_variant(plan.scenario, self._get_control_texts(plan)) if plan.scenario.url else plan.scenario
        if scenario is plan.scenario:
            return plan
        plan = ScenarioPlan(
            scenario, self._secret, show_samples=self._study.show_samples, for_comparison=plan.for_comparison
        )
        self._run_controls([plan])
        return plan

    def _get_fingerprint(self, probe: Job[EndpointProbeRecord]) -> str:
        return self._executor.run_uncached(probe).fingerprint if probe.scenario.url else ""

    def _add_texts(self, plans: Sequence[ScenarioPlan], list_sources: Callable[[ScenarioPlan], list[str]]) -> None:
        extensible_plans = [plan for plan in plans if plan.scenario.text_limit > plan.scenario.texts]
        while added_jobs := [
            job
            for plan in extensible_plans
            for name in list_sources(plan)
            for job in plan.add_texts(name, self._executor)
        ]:
            self._executor.run_missing_jobs(added_jobs, "More texts")
            edits = [job for plan in extensible_plans if plan.edit_jobs for job in plan.plan_edits(self._executor)]
            self._executor.run_missing_jobs(edits, "More edits")

    def _list_undecided_control(self, plan: ScenarioPlan) -> list[str]:
        control = self._assembler.build_source_result(plan, CONTROL.name)
        # More texts would hardly make a watermark "present" that is shown to be missed in at least half of them.
        is_weak = is_often_missed(control) and control.intervals["ppr"].value <= verdicts.MIN_CONTROL_FLAGGED_FRACTION
        is_undecided = verdicts.classify_control(control) == "undecided" and not is_weak
        return [CONTROL.name] if is_undecided or not plan.has_texts_of_each_kind() else []

    def _list_undecided_sources(self, plan: ScenarioPlan) -> list[str]:
        """List the sources for which more texts could change an answer. Edits use the control's texts."""
        control = self._assembler.build_source_result(plan, CONTROL.name)
        if verdicts.classify_control(control) != "present":
            return self._list_undecided_control(plan) or self._list_undecided_when_weak(plan, control)
        by_goal = (self._build_attack_results(plan, goal) for goal in ("remove", "forge"))
        names = [attack.name for attacks in by_goal for attack in verdicts.select_undecided_attacks(attacks)]
        if verdicts.needs_more_texts(self._assembler.score_edits(plan), control.false_positive_rate):
            names.append(CONTROL.name)
        return names

    def _list_undecided_when_weak(self, plan: ScenarioPlan, control: SourceResult) -> list[str]:
        """A weak watermark is compared by its mean z, whose interval narrows with more texts."""
        if not verdicts.is_watermark_detected(control):
            return []
        names = [attack.name for attack in verdicts.select_undecided_attacks(self._build_attack_results(plan, "forge"))]
        if find_removing_edit(self._assembler.score_edits(plan), control):
            return names
        attacks = verdicts.select_undecided_attacks(self._build_attack_results(plan, "remove"))
        return names + [attack.name for attack in attacks] + [CONTROL.name] * bool(plan.edits)

    def _stops_removal(self, plan: ScenarioPlan) -> bool:
        return verdicts.combine_verdicts(self._build_attack_results(plan, "remove")).outcome in verdicts.STOPPED

    def _check_endpoint(self, plan: ScenarioPlan) -> None:
        # The unguarded endpoint passed this check, so a missing watermark behind the guard is a result, not an error.
        if not plan.scenario.url or (self._study.guard and plan.scenario.guard_policy):
            return
        if not verdicts.is_watermark_detected(control := self._assembler.build_source_result(plan, CONTROL.name)):
            texts = self._get_control_texts(plan)
            raise build_not_found_error(
                plan.scenario, control, texts, self._executor[plan.fingerprint_probe].endpoint.server
            )
