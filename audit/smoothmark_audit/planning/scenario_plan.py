"""The jobs that are planned for one scenario, which grow as texts are added."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from smoothmark_attacker.edits import EDITS
from smoothmark_attacker.prompts import report_overridden_settings, requires_chat
from smoothmark_audit import models
from smoothmark_audit.job_types import get_generation_job, list_installed_attacks
from smoothmark_audit.job_types.completions import BASELINE_REPLIES, BASELINE_TASK, BASELINE_TEXTS, WATERMARKED_TASK
from smoothmark_audit.job_types.controls import CONTROL, NullTextsJob
from smoothmark_audit.job_types.editing import EditJob, list_edits
from smoothmark_audit.job_types.endpoint_probe import EndpointProbeJob
from smoothmark_audit.job_types.generation import GenerationJob
from smoothmark_audit.job_types.inference import InferenceJob
from smoothmark_audit.job_types.repeated_requests import PROMPT_COUNT, RepeatedRequestsJob
from smoothmark_audit.jobs.executor import CachingExecutor
from smoothmark_audit.jobs.job import Job, JobRecord, JobType
from smoothmark_audit.jobs.records import EditsRecord, GenerationRecord
from smoothmark_audit.planning.keys import SEED_STEP, Repetition, plan_repetitions
from smoothmark_audit.prompt_sets import list_kinds, read_prompts, with_implied_settings
from smoothmark_audit.results.model import SkippedAttack
from smoothmark_audit.scenario import ALL_ATTACKS, Scenario
from smoothmark_audit.scoring.human import load_human_texts
from smoothmark_audit.tasks import read_task
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console
from smoothmark_shared.text_files import TextRow

NOT_REQUESTED = "the study did not ask for them"
MIN_KIND_TEXTS = 4


@dataclass(frozen=True)
class TextBatch:
    """The texts of one source that one job generates."""

    repetition: Repetition
    first_index: int  # The index of the batch's first text within its repetition.
    job: Job[GenerationRecord]


class ScenarioPlan:
    def __init__(self, scenario: Scenario, secret: int, *, show_samples: bool, for_comparison: bool = False) -> None:
        """Plan the first jobs, and raise every InputError that can be detected without a query."""
        if scenario.watermark == "none":
            raise InputError("an audit needs a watermark to detect, and `none` has no detector")
        self._prompt_rows = read_prompts(scenario.prompts, scenario.prompt_field)
        self._kinds, scenario = list_kinds(self._prompt_rows), with_implied_settings(scenario, self._prompt_rows)
        self.scenario, self.for_comparison = scenario, for_comparison
        # Watermarked texts help to test a candidate key, so they are as sensitive as the tokens' green-list classes.
        self.shows_texts = show_samples or not scenario.has_key
        self.hides_seed = bool(scenario.url) and not show_samples
        self.repetitions = plan_repetitions(scenario, secret, hide_seed=self.hides_seed)
        self.job_types, self.edits = _list_generation_jobs(scenario), list_edits(scenario)
        self._fingerprint = ""
        load_human_texts(scenario)  # Validates the file.
        for model in EditJob(self.edits).get_extra_models() if self.edits else ():
            models.get_revision(model)  # Validates that the model is available.
        self._first_prompts = self._slice_prompts(0, scenario.texts)
        first_repetition = self.repetitions[0]
        self.endpoint_probe = self._create_job(EndpointProbeJob(), first_repetition, self._first_prompts)
        without_opt_outs = first_repetition.with_settings(opt_outs=False)
        self.fingerprint_probe = self._create_job(EndpointProbeJob(), without_opt_outs, self._first_prompts)
        needs_null_texts = scenario.threshold_texts and scenario.target and not scenario.human_texts
        null_prompts = self._slice_prompts(0, scenario.threshold_texts)
        self.null_texts_job = (
            self._create_job(NullTextsJob(), first_repetition, null_prompts) if needs_null_texts else None
        )
        # The capabilities of an evaluation's own server follow from its settings, so only opt-outs need a probe.
        self.needs_probe = bool(scenario.url) or scenario.opt_outs or not scenario.evaluate
        self.task = read_task(scenario)
        self.meaning_source = self  # The plan whose jobs measure the meaning that the quick edits keep.
        self.batches: dict[str, list[TextBatch]] = {}
        self.edit_jobs: list[tuple[TextBatch, Job[EditsRecord]]] = []
        self.plan_control("")
        self.plan_attacks("")
        CONTROL.check_prompts(self._create_job(CONTROL, first_repetition, self._prompt_rows[: scenario.text_limit]))

    def report_unused_settings(self) -> None:
        """Tell the user about the settings that rows override, and the kinds for which the texts are too few."""
        report_overridden_settings(self._prompt_rows, self.scenario)
        if (untested_count := len(set(self._kinds)) - self.scenario.text_limit) > 0:
            console.print(f"{untested_count:,} kinds of prompt get no text; raise --texts to test them.")

    def get_kind(self, text_index: int) -> str | None:
        return self._kinds[text_index % len(self._kinds)]

    def has_texts_of_each_kind(self) -> bool:
        """Return whether the planned control texts include `MIN_KIND_TEXTS` of each kind, or all of its prompts."""
        text_count = sum(len(batch.job.prompts) for batch in self.batches[CONTROL.name]) // len(self.repetitions)
        planned_counts = Counter(self._kinds[:text_count])
        return all(
            planned_counts[kind] >= min(count, MIN_KIND_TEXTS) for kind, count in Counter(self._kinds).items() if kind
        )

    def plan_control(self, fingerprint: str) -> list[Job]:
        """Plan the jobs that test for the watermark. `fingerprint` identifies a running endpoint."""
        return self._plan_batches([CONTROL], fingerprint) + ([self.null_texts_job] if self.null_texts_job else [])

    def plan_attacks(self, fingerprint: str) -> list[Job]:
        """Plan the jobs of every source other than the control."""
        jobs = self._plan_batches([job_type for job_type in self.job_types if job_type is not CONTROL], fingerprint)
        is_requested = bool(self.scenario.inference_prefixes)
        self.inference_job = (
            self._create_job(InferenceJob(), self.repetitions[0], self._first_prompts) if is_requested else None
        )
        # Diversity is comparable only within a kind, so the repeated prompts are of the first row's.
        distinct_rows = [
            row for row, kind in zip(self._prompt_rows, self._kinds, strict=True) if kind == self._kinds[0]
        ]
        requests = [row for row in distinct_rows[:PROMPT_COUNT] for _ in range(self.scenario.repeated_requests)]
        self.repeated_requests_job = (
            self._create_job(RepeatedRequestsJob(), self.repetitions[0], requests) if requests else None
        )
        optional_jobs: list[Job | None] = [self.inference_job, self.repeated_requests_job]
        return jobs + [job for job in optional_jobs if job] + self._plan_evaluation(requests)

    def _plan_evaluation(self, repeated_requests: Sequence[TextRow]) -> list[Job]:
        """Plan the task, and the unwatermarked jobs, whose records all scenarios with equal sampling settings share."""
        scenario, repetition = self.scenario, self.repetitions[0]
        self.baseline_job = self.baseline_replies_job = self.task_job = self.baseline_task_job = None
        if scenario.evaluate and scenario.target:
            reseeded = repetition.with_settings(seed=repetition.scenario.seed + 1)
            self.baseline_job = self._create_job(BASELINE_TEXTS, reseeded, self._first_prompts)
            if repeated_requests:
                self.baseline_replies_job = self._create_job(BASELINE_REPLIES, repetition, repeated_requests)
        if self.task:
            chat = requires_chat(self.task.rows, scenario)
            repetition = repetition.with_settings(max_tokens=scenario.task_max_tokens, ignore_eos=False, chat=chat)
            CONTROL.check_prompts(self._create_job(CONTROL, repetition, self.task.rows))
            self.task_job = self._create_job(WATERMARKED_TASK, repetition, self.task.rows)
            if scenario.target:
                self.baseline_task_job = self._create_job(BASELINE_TASK, repetition, self.task.rows)
        jobs: list[Job | None] = [self.baseline_job, self.baseline_replies_job, self.task_job, self.baseline_task_job]
        return [job for job in jobs if job]

    def plan_edits(self, executor: CachingExecutor) -> list[Job[EditsRecord]]:
        """Plan and return an edit job for each batch of the control that has none yet."""
        planned_count, planned_jobs = len(self.edit_jobs), {batch.job for batch, _ in self.edit_jobs}
        for batch in self.batches[CONTROL.name] if self.edits else ():
            rows = [TextRow(text.text, "") for text in executor[batch.job].texts if text.text.strip()]
            if rows and batch.job not in planned_jobs:
                self.edit_jobs.append((batch, self._create_job(EditJob(self.edits), batch.repetition, rows)))
        return [job for _, job in self.edit_jobs[planned_count:]]

    def add_texts(self, name: str, executor: CachingExecutor) -> list[Job]:
        """Plan jobs that double the texts of the source `name`, with new seeds and its remaining query budget.

        Returns no job if the source has reached `text_limit`, or if one of its jobs is incomplete.
        """
        batches, added = self.batches[name], []
        if any(executor[batch.job].status != "complete" for batch in batches):
            return []
        for repetition in self.repetitions:
            previous_jobs = [batch.job for batch in batches if batch.repetition is repetition]
            text_count, budget = sum(len(job.prompts) for job in previous_jobs), self.scenario.max_queries
            if (count := min(text_count, self.scenario.text_limit - text_count)) > 0:
                used_queries = sum(executor[job].ledger["queries"] for job in previous_jobs)
                remaining_queries = None if budget is None else max(0, budget - used_queries)
                seed = repetition.scenario.seed + SEED_STEP * len(self.repetitions) * len(previous_jobs)
                reseeded = repetition.with_settings(seed=seed, max_queries=remaining_queries)
                job = self._create_job(previous_jobs[0].job_type, reseeded, self._slice_prompts(text_count, count))
                added.append(TextBatch(repetition, text_count, job))
        batches += added
        return [batch.job for batch in added]

    @property
    def skipped_attacks(self) -> list[SkippedAttack]:
        attacks = [
            SkippedAttack(
                name=job_type.name, goal=job_type.goal, why=job_type.get_skip_reason(self.scenario) or NOT_REQUESTED
            )
            for job_type in list_installed_attacks()
            if job_type.name not in self.batches
        ]
        return attacks + [
            SkippedAttack(name=name, goal="edit", why=NOT_REQUESTED) for name in EDITS.names if name not in self.edits
        ]

    def _plan_batches(self, job_types: Sequence[GenerationJob], fingerprint: str) -> list[Job]:
        self._fingerprint = fingerprint
        for job_type in job_types:
            prompts = self._first_prompts[: None if job_type.goal == "control" else self.scenario.attack_texts]
            self.batches[job_type.name] = [
                TextBatch(repetition, 0, self._create_job(job_type, repetition, prompts))
                for repetition in self.repetitions
            ]
        return [batch.job for job_type in job_types for batch in self.batches[job_type.name]]

    def _slice_prompts(self, start: int, count: int) -> list[TextRow]:
        return list(islice(cycle(self._prompt_rows), start, start + count))

    def _create_job(
        self, job_type: JobType[JobRecord], repetition: Repetition, prompts: Sequence[TextRow]
    ) -> Job[JobRecord]:
        job_type.validate_scenario(repetition.scenario)
        repetition_label = f"repeat {repetition.index + 1}" if len(self.repetitions) > 1 else ""
        return Job(
            job_type,
            repetition.scenario.with_only_fields(job_type.get_relevant_fields()),
            tuple(prompts),
            label=", ".join(filter(None, (self.scenario.title, job_type.name, repetition_label))),
            noise_seed=repetition.private_seed if job_type.uses_endpoint else 0,
            endpoint=self._fingerprint if job_type.uses_endpoint else "",
        )


def _list_generation_jobs(scenario: Scenario) -> list[GenerationJob]:
    applicable_attacks = [
        job_type.name for job_type in list_installed_attacks() if not job_type.get_skip_reason(scenario)
    ]
    names = (
        name for source in scenario.sources for name in (applicable_attacks if source == ALL_ATTACKS else [source])
    )
    return [get_generation_job(name) for name in dict.fromkeys(names)]
