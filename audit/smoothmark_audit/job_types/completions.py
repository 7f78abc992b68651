"""Ordinary completions, with or without the watermark, for the evaluation's baselines and tasks."""

from collections.abc import Collection

from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.runs.generation import GenerationLoop
from smoothmark_attacker.settings import NO_REFERENCE, GenerationSettings
from smoothmark_audit import harness, models
from smoothmark_audit.job_types.controls import CONTROL
from smoothmark_audit.job_types.generation import TEXT_ONLY_POLICY
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import CompletionsRecord, GeneratedTextRecord
from smoothmark_audit.scoring.measures import compute_oracle_perplexity
from smoothmark_audit.scoring.recording import RecordingRunner


class CompletionsJob(JobType[CompletionsRecord]):
    """An unwatermarked job has no watermark or policy field, so every scheme and strength shares its record."""

    record_type = CompletionsRecord

    def __init__(self, name: str, *, is_watermarked: bool = False, measures_perplexity: bool = False) -> None:
        self.name, self.uses_endpoint, self._measures_perplexity = name, is_watermarked, measures_perplexity

    def get_relevant_fields(self) -> Collection[str]:
        if self.uses_endpoint:
            return set(CONTROL.get_relevant_fields()) - {"oracle", "kl_positions", "perplexity_only", "attack_texts"}
        fields = harness.MODEL_FIELDS - {"reference"} | {*GenerationSettings.model_fields, "seed"}
        return fields | ({"oracle"} if self._measures_perplexity else set())

    def estimate_queries(self, job: Job[CompletionsRecord]) -> int:
        return len(job.prompts) * job.scenario.max_tokens * self.uses_endpoint

    def estimate_work(self, job: Job[CompletionsRecord]) -> int:
        return len(job.prompts) * job.scenario.max_tokens

    def run_job(self, job: Job[CompletionsRecord]) -> CompletionsRecord:
        overrides = {} if self.uses_endpoint else {"watermark": "none"}
        overrides |= {"reference": NO_REFERENCE} if job.scenario.target else {}
        scenario = job.scenario.model_copy(update=TEXT_ONLY_POLICY | overrides)
        batch_size = harness.get_completion_batch_size(scenario)
        target = RecordingRunner(models.load_target(scenario)) if self._measures_perplexity else None
        with (
            harness.capture_alarms(),
            harness.start_environment(scenario, job.noise_seed, target=target, batch_size=batch_size) as connector,
        ):
            attack, prompt_ids = CONTROL.create_attack(connector, job)
            generation = GenerationLoop(EndpointCompletion(attack), job.prompts, prompt_ids)
            generation.prepare_method()
            generation.generate_texts()
        texts = [GeneratedTextRecord(**text) for text in generation.get_finished_texts()]
        if target:
            for index, (text, perplexity) in enumerate(zip(texts, target.compute_perplexities(texts), strict=True)):
                measures = {"perplexity": perplexity}
                if scenario.oracle:
                    oracle = models.load_runner(scenario.oracle, scenario), models.load_vocabulary(scenario.oracle)
                    measures["oracle_perplexity"] = compute_oracle_perplexity(*oracle, text.prompt, text.text)
                texts[index] = text.model_copy(update=measures)
        return CompletionsRecord(texts=texts)


BASELINE_TEXTS = CompletionsJob("unwatermarked texts", measures_perplexity=True)
BASELINE_REPLIES = CompletionsJob("unwatermarked repeated requests")
BASELINE_TASK = CompletionsJob("unwatermarked task")
WATERMARKED_TASK = CompletionsJob("task", is_watermarked=True)
