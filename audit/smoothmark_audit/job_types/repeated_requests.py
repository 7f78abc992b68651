"""Requests each of a few prompts repeatedly, with the watermark and, where that is possible, without it."""

from collections.abc import Collection
from contextlib import suppress

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.errors import BudgetExhausted, EndpointError, RequestRefused
from smoothmark_attacker.method import Method
from smoothmark_attacker.runs.generation import GenerationLoop
from smoothmark_audit import harness
from smoothmark_audit.job_types.controls import CONTROL, UnwatermarkedControl
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import RepeatedRepliesRecord
from smoothmark_audit.results.verdicts import MAX_RESIDUAL_Z
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring.text_scorer import TextScorer

PROMPT_COUNT = 2
WEIGHTS_ORIGIN = "the model's weights"


class RepeatedRequestsJob(JobType[RepeatedRepliesRecord]):
    """Its prompts are the requests: each distinct prompt, `repeated_requests` times in succession."""

    name, record_type = "repeated requests", RepeatedRepliesRecord

    def get_relevant_fields(self) -> Collection[str]:
        return {*CONTROL.get_relevant_fields(), "repeated_requests", "evaluate"} - {
            "oracle",
            "kl_positions",
            "attack_texts",
        }

    def estimate_queries(self, job: Job[RepeatedRepliesRecord]) -> int:
        return len(job.prompts) * job.scenario.max_tokens * (1 if job.scenario.target else 2)

    def run_job(self, job: Job[RepeatedRepliesRecord]) -> RepeatedRepliesRecord:
        scenario = job.scenario
        watermarked: list[list[str]] = []
        unwatermarked: list[list[str]] = []
        with harness.capture_alarms(), harness.start_environment(scenario, job.noise_seed) as connector:
            # An error or a quota leaves the diversity unmeasured. The control reports the cause.
            with suppress(EndpointError, BudgetExhausted):
                attack, prompt_ids = CONTROL.create_attack(connector, job)
                watermarked = _generate_replies(EndpointCompletion(attack), job, prompt_ids)
                if not scenario.target:
                    unwatermarked = _request_with_opt_out(attack, job, prompt_ids, watermarked)
            queries = connector.request_log.queries
        if watermarked and scenario.target and not scenario.evaluate:  # An evaluation shares one job for these.
            with harness.create_attacker(scenario) as connector:
                attack, _ = connector.create_attack([], UnwatermarkedControl.needs, scenario.max_tokens)
                unwatermarked = _generate_replies(UnwatermarkedControl(attack, scenario), job, prompt_ids)
        origin = WEIGHTS_ORIGIN if scenario.target else "the endpoint's opt-out"
        return RepeatedRepliesRecord(
            watermarked=watermarked,
            unwatermarked=unwatermarked,
            unwatermarked_origin=origin if unwatermarked else None,
            queries=queries,
        )


def _generate_replies(method: Method, job: Job[RepeatedRepliesRecord], prompt_ids: list[list[int]]) -> list[list[str]]:
    generation, count = GenerationLoop(method, job.prompts, prompt_ids), job.scenario.repeated_requests
    generation.prepare_method()
    generation.generate_texts()
    texts = [text["text"] for text in generation.get_finished_texts()]
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def _request_with_opt_out(
    attack: Attack, job: Job[RepeatedRepliesRecord], prompt_ids: list[list[int]], watermarked: list[list[str]]
) -> list[list[str]]:
    """Return replies under an opt-out field, if the detector shows that the server did not ignore the field."""
    max_z = min(MAX_RESIDUAL_Z, _compute_mean_z(job.scenario, watermarked) / 2)
    for fields in attack.endpoint.dialect.opt_out_fields:
        with suppress(RequestRefused):
            replies = _generate_replies(EndpointCompletion(attack.with_request_fields(fields)), job, prompt_ids)
            if _compute_mean_z(job.scenario, replies) < max_z:
                return replies
    return []


def _compute_mean_z(scenario: Scenario, replies: list[list[str]]) -> float:
    scores = TextScorer(scenario).score_without_cleaning([text for group in replies for text in group])
    return sum(score.detector_z or 0 for score in scores) / len(scores)
