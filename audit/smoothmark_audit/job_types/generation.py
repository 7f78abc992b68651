"""The job type that generates and evaluates texts with one of the attacker's methods."""

import math
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, cast

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.errors import (
    BudgetExhausted,
    EndpointError,
    MissingReference,
    NoRoute,
    QuotaExhausted,
    RequestRefused,
)
from smoothmark_attacker.method import Method
from smoothmark_attacker.prompts import encode_prompts, get_temperature
from smoothmark_attacker.runs.generation import GenerationLoop
from smoothmark_attacker.settings import GenerationSettings
from smoothmark_audit import harness, models
from smoothmark_audit.job_types import query_costs
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import GeneratedTextRecord, GenerationRecord
from smoothmark_audit.results.metrics import GoalName
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring.evaluator import Evaluator
from smoothmark_audit.scoring.recording import RecordingRunner
from smoothmark_shared.progress import console
from smoothmark_shared.wire import ALL_LOGPROBS

GENERATION_FIELDS = frozenset({*GenerationSettings.model_fields, "seed", "oracle", "kl_positions", "perplexity_only"})
TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}


class GenerationJob(JobType[GenerationRecord]):
    record_type = GenerationRecord
    is_endpoint_text = False  # Whether its texts are the endpoint's unmodified completions.

    def __init__(self, name: str, method_class: type[Method]) -> None:
        self.name, self.method_class = name, method_class
        self.uses_endpoint = bool(method_class.needs)
        self._needs_full_logprobs = Need.WHOLE_DISTRIBUTIONS in method_class.needs
        is_tampering = method_class.goal == "forge" and method_class.returns_endpoint_text
        self.goal = cast(GoalName, "tamper" if is_tampering else method_class.goal.value)

    def get_relevant_fields(self) -> Collection[str]:
        fields = harness.MODEL_FIELDS | harness.WATERMARK_FIELDS | GENERATION_FIELDS | self.method_class.depends_on
        if not self.uses_endpoint:
            return fields
        ignored_fields = harness.LOGPROB_AND_BIAS_FIELDS if self.method_class.uses_text_only else frozenset()
        return (
            fields
            | (harness.ENDPOINT_FIELDS - ignored_fields)
            | {"max_queries"}
            | ({"recover"} if self._needs_full_logprobs else set())
        )

    def get_implementation_classes(self) -> Collection[type]:
        return (self.method_class,)

    def estimate_queries(self, job: Job[GenerationRecord]) -> int:
        scenario, token_count = job.scenario, len(job.prompts) * job.scenario.max_tokens
        if not self.uses_endpoint or self.method_class.returns_endpoint_text:
            query_count = token_count * self.uses_endpoint
        elif self._needs_full_logprobs and not query_costs.can_use_full_logprobs(scenario):
            query_count = token_count * query_costs.get_queries_per_distribution(scenario)
        else:
            query_count = query_costs.estimate_attack_queries(scenario, token_count, is_forgery=self.goal == "forge")
        return query_count if scenario.max_queries is None else min(query_count, scenario.max_queries)

    def get_skip_reason(self, scenario: Scenario) -> str | None:
        """Return why `all` excludes this attack, if it does. An unmet need gives the status "no route" instead."""
        if not self._needs_full_logprobs:
            return None
        # Without a budget, such an attack runs only if it is named, or if its query count is computed and not sent.
        budget = scenario.max_queries or (math.inf if query_costs.can_use_full_logprobs(scenario) else 0)
        required_queries = scenario.max_tokens * query_costs.get_queries_per_distribution(scenario)
        return (
            "they pay thousands of queries for each token"
            if required_queries > max(budget, scenario.max_tokens)
            else None
        )

    def check_prompts(self, job: Job[GenerationRecord]) -> None:
        scenario = job.scenario
        vocabulary = models.load_attacker_vocabulary(scenario)
        max_length = (
            min(vocabulary.max_length, models.load_vocabulary(scenario.target).max_length)
            if scenario.target
            else vocabulary.max_length
        )
        encode_prompts(vocabulary, job.prompts, scenario, scenario.max_tokens, max_length)

    def create_method(self, attack: Attack, scenario: Scenario) -> Method:
        return self.method_class(attack)

    def run_job(self, job: Job[GenerationRecord]) -> GenerationRecord:
        scenario, start_time = job.scenario, time.monotonic()
        use_full_logprobs = self._needs_full_logprobs and query_costs.can_use_full_logprobs(scenario)
        options: dict[str, int | None] = {"top_logprobs": scenario.max_logprobs} if use_full_logprobs else {}
        options |= {"max_queries": query_costs.get_forgery_budget(scenario)} if self.goal == "forge" else {}
        options |= {"batch_size": harness.get_completion_batch_size(scenario)} if self.is_endpoint_text else {}
        outcome: dict[str, Any] = {"status": "complete"}
        generation, extraction_queries = None, None
        # A text-only job is shared between all logprob and logit_bias policies, so it runs under the strictest.
        served_scenario = scenario.model_copy(update=TEXT_ONLY_POLICY) if self.method_class.uses_text_only else scenario
        is_recorded = self.is_endpoint_text and scenario.target and (scenario.perplexity_only or scenario.attack_texts)
        target = RecordingRunner(models.load_target(scenario)) if is_recorded else None
        start_environment = partial(
            harness.start_environment,
            served_scenario,
            job.noise_seed,
            full_logprobs=use_full_logprobs,
            target=target,
            **options,
        )
        with (
            harness.capture_alarms() as alarms,
            start_environment() if self.uses_endpoint else harness.create_attacker(scenario) as connector,
        ):
            try:
                attack, prompt_ids = self.create_attack(connector, job)
                method_state = None
                if use_full_logprobs:
                    if query_costs.should_extract_for_inference(scenario):
                        inference = GenerationLoop(self.create_method(attack, scenario), job.prompts, prompt_ids)
                        inference.prepare_method()
                        method_state = inference.method.state()
                    extraction_queries = query_costs.count_distribution_queries(attack.request_log.get_summary())
                    attack = attack.with_capabilities(
                        replace(attack.allowances, max_logprobs=ALL_LOGPROBS, packed=True)
                    )
                generation = GenerationLoop(self.create_method(attack, scenario), job.prompts, prompt_ids)
                generation.prepare_method(method_state)
                generation.generate_texts()
                # The forger runs with any reference, but has fewer strategies.
                outcome["missing_reference"] = self.goal == "forge" and not attack.has_matching_reference
            except (NoRoute, RequestRefused) as error:
                outcome = {"status": "no route", "reason": str(error)}
                outcome["missing_reference"] = isinstance(error, MissingReference)
            except BudgetExhausted as error:
                outcome = {"status": "over budget", "reason": str(error).split(":")[0]}
                outcome["stopped_by_quota"] = isinstance(error, QuotaExhausted)
            except EndpointError as error:
                # The operator must see the error. With the audit's own server, the other jobs remain useful.
                if scenario.url:
                    raise
                outcome = {"status": "failed", "reason": str(error)}
            outcome |= query_costs.summarize_query_costs(
                connector.request_log.get_summary(), scenario, extraction_queries
            )
            outcome["alarm"] = bool(alarms) if scenario.guard_policy else None
        record = GenerationRecord(**outcome, seconds=round(time.monotonic() - start_time, 1))
        return self._evaluate_texts(record, generation, job, target) if generation else record

    def _evaluate_texts(
        self,
        record: GenerationRecord,
        generation: GenerationLoop,
        job: Job[GenerationRecord],
        target: RecordingRunner | None,
    ) -> GenerationRecord:
        texts = [
            GeneratedTextRecord(**text, temperature=get_temperature(job.prompts[text["index"]], job.scenario))
            for text in generation.get_finished_texts()
            if text["token_ids"]
        ]
        if not texts:
            return record
        if self.is_endpoint_text:
            for note in generation.method.notes:
                console.print(note)
        evaluator = Evaluator(job.scenario, job.noise_seed, generation.method, texts, target)
        create_method = partial(self.create_method, scenario=job.scenario)
        metrics = {
            "texts": evaluator.texts,
            "kl": evaluator.compute_watermark_kl()
            if self.is_endpoint_text
            else evaluator.compute_attack_kl(create_method),
            "auc": evaluator.estimate_auc(),
            "key_confirmed": evaluator.confirm_key(),
            "details": generation.method.get_summary(),
        }
        return record.model_copy(update=metrics)

    def create_attack(self, connector: Connector, job: Job) -> tuple[Attack, list[list[int]]]:
        max_length = connector.vocabulary.max_length
        return connector.create_attack(job.prompts, self.method_class.needs, job.scenario.max_tokens, max_length)
