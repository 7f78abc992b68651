"""The control sources: the endpoint's unmodified texts, and texts that need the target's logits."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.declarations import Goal, Need
from smoothmark_attacker.method import Method, TokenMethod
from smoothmark_attacker.removal.smoothing import SmoothingAttack, smooth_logits
from smoothmark_attacker.runs.generation import GenerationLoop
from smoothmark_attacker.settings import GenerationSettings
from smoothmark_audit import harness, models
from smoothmark_audit.job_types.generation import GenerationJob
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import NullTextsRecord
from smoothmark_audit.scenario import CALIBRATED_RATE, Scenario
from smoothmark_shared.errors import InputError

# A new null text exceeds the maximum of this many with probability CALIBRATED_RATE.
MIN_THRESHOLD_TEXTS = round(1 / CALIBRATED_RATE) - 1
MAX_NULL_BATCH_SIZE = 50  # A larger batch is no faster on a CPU.
TEMPLATE_TOKENS = 16  # Reserved for the tokens that a chat template adds to a prompt.


class UnwatermarkedControl(TokenMethod):
    goal = Goal.CONTROL
    needs = Need.NOTHING
    depends_on = frozenset()
    queries_per_token = 0.0

    def __init__(self, attack: Attack, scenario: Scenario) -> None:
        super().__init__(attack)
        self._target = models.load_target(scenario)

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        return self._target.compute_next_logits(prefixes).cpu().numpy()


class TrueLogitSmoothing(SmoothingAttack):
    """Equation 5 as the authors ran it: on raw logits, whose additive constants an API's logprobs omit."""

    goal = Goal.CONTROL

    def __init__(self, attack: Attack, scenario: Scenario) -> None:
        super().__init__(attack)
        self._target, self._watermark = models.load_target(scenario), models.load_watermark(scenario)

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        confidences = np.stack([self.get_confidences(prefix) for prefix in prefixes])
        watermarked_logits = self._watermark.mark(prefixes, self._target.compute_next_logits(prefixes))
        return smooth_logits(
            watermarked_logits.cpu().numpy(),
            self.attack.reference.runner.compute_next_logits(prefixes).cpu().numpy(),
            confidences,
        )

    def get_summary(self) -> dict[str, object]:
        return {"route": "the target's true logits"}


class ControlJob(GenerationJob):
    """The endpoint's unmodified texts, which every scenario has as the baseline of its verdicts."""

    is_endpoint_text = True

    def get_relevant_fields(self) -> Collection[str]:
        """The control models an ordinary client, so the limits on an attacker do not apply to it."""
        return {*super().get_relevant_fields(), "attack_texts"} - {"max_queries", "quota", "quota_period", "rate_limit"}


class TargetWeightsJob(GenerationJob):
    """Runs a control whose method takes the scenario, from which it loads the target's weights."""

    def validate_scenario(self, scenario: Scenario) -> None:
        if not scenario.target:
            raise InputError(f"the source {self.name} needs the target's weights: set `target`")

    def create_method(self, attack: Attack, scenario: Scenario) -> Method:
        return cast(Callable[[Attack, Scenario], Method], self.method_class)(attack, scenario)


CONTROL = ControlJob("watermarked", EndpointCompletion)
UNWATERMARKED = TargetWeightsJob("unwatermarked", UnwatermarkedControl)
CONTROL_JOBS = {job.name: job for job in (CONTROL, UNWATERMARKED, TargetWeightsJob("true-logits", TrueLogitSmoothing))}


class NullTextsJob(JobType[NullTextsRecord]):
    """Unwatermarked texts that calibrate the threshold. Their seed differs from the unwatermarked source's."""

    name, record_type, uses_endpoint = "texts for the threshold", NullTextsRecord, False

    def get_relevant_fields(self) -> Collection[str]:
        return harness.MODEL_FIELDS | {*GenerationSettings.model_fields, "seed"}

    def validate_scenario(self, scenario: Scenario) -> None:
        if scenario.threshold_texts < MIN_THRESHOLD_TEXTS:
            raise InputError(
                f"threshold_texts must be 0 or at least {MIN_THRESHOLD_TEXTS}: fewer cannot support a 1% rate"
            )

    def run_job(self, job: Job[NullTextsRecord]) -> NullTextsRecord:
        scenario = job.scenario
        max_prompt_length = max(
            map(len, models.load_target_vocabulary(scenario).encode_all([row.text for row in job.prompts]))
        )
        cached_sequence_count = models.load_target(scenario).cache_tokens // (
            max_prompt_length + TEMPLATE_TOKENS + scenario.max_tokens
        )
        batch_size = int(np.clip(cached_sequence_count, 1, MAX_NULL_BATCH_SIZE))
        with harness.create_attacker(scenario, seed=scenario.seed + 1, batch_size=batch_size) as connector:
            attack, prompt_ids = UNWATERMARKED.create_attack(connector, job)
            generation = GenerationLoop(UnwatermarkedControl(attack, scenario), job.prompts, prompt_ids)
            generation.prepare_method()
            generation.generate_texts()
        return NullTextsRecord(texts=[text["text"] for text in generation.get_finished_texts()])
