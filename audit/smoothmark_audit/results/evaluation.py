"""The parts of results.json from which the evaluation's curves are drawn."""

from typing import Any

from smoothmark_audit.results.metrics import Estimate, ResultModel


class DetectionPoint(ResultModel):
    """Detection in the first `tokens` of each text, at one false-positive rate."""

    tokens: int
    false_positive_rate: float
    flagged: Estimate | None  # None if the detector's p-value cannot reach the rate.
    null_flagged: Estimate | None
    auroc: Estimate | None  # It does not depend on the rate. None if every text is too short to test.


class RocPoint(ResultModel):
    false_positive_rate: Estimate
    true_positive_rate: Estimate


class TaskCompletions(ResultModel):
    accuracy: Estimate | None  # None if the task has no expected answers.
    rows: list[dict[str, Any]]  # The task's columns and `completion`. Empty unless the texts may be published.


class TaskResult(ResultModel):
    prompts: int
    match: str | None
    watermarked: TaskCompletions
    unwatermarked: TaskCompletions | None  # None without the target's weights.


class EvaluationResult(ResultModel):
    sweep: dict[str, str]  # The label of each swept field's value.
    sweep_index: int
    null_origin: str  # The texts that are the negatives of the ROC curve.
    detection: list[DetectionPoint]
    roc_tokens: int
    roc: list[RocPoint]
    baseline_perplexity: Estimate | None
    perplexity_ratio: Estimate | None  # Watermarked over unwatermarked, under `oracle` if the scenario has one.
    task: TaskResult | None
