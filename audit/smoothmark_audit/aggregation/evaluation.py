"""Builds a scenario's detection curves, quality ratio and task accuracy from texts that its jobs already hold."""

from collections.abc import Callable, Sequence

import numpy as np

from smoothmark_audit.aggregation.pooling import get_cluster_index
from smoothmark_audit.job_types.controls import CONTROL
from smoothmark_audit.jobs.executor import CachingExecutor
from smoothmark_audit.jobs.records import GeneratedTextRecord
from smoothmark_audit.planning.keys import Repetition
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.results.evaluation import DetectionPoint, EvaluationResult, RocPoint, TaskCompletions, TaskResult
from smoothmark_audit.scoring import human, intervals
from smoothmark_audit.scoring.text_scorer import UNTESTABLE_Z, TextScorer
from smoothmark_audit.tasks import Task

DEFAULT_CURVE_RATES = (0.01, 0.001)
MAX_HUMAN_NEGATIVES = 100
COMPLETION_COLUMNS = ("prompt", "completion", "correct")
ScorerFactory = Callable[[Repetition], TextScorer]


def build_evaluation_result(
    plan: ScenarioPlan, executor: CachingExecutor, get_scorer: ScorerFactory, lengths: Sequence[int]
) -> EvaluationResult:
    scenario = plan.scenario
    baseline = executor[plan.baseline_job].texts if plan.baseline_job else []
    # The negatives are scored under the first key only, since the same texts under other keys are no new samples.
    scorer = get_scorer(plan.repetitions[0])
    negatives = [text.text for text in baseline if text.token_ids]
    if not negatives:
        passages = human.sample_human_passages(scenario, plan.repetitions[0].private_seed)
        negatives = list(map(scorer.vocabulary.decode, passages[:MAX_HUMAN_NEGATIVES]))
    rates = sorted(
        {scorer.threshold.false_positive_rate, *(scenario.false_positive_rates or DEFAULT_CURVE_RATES)}, reverse=True
    )
    batches = [(batch.repetition, executor[batch.job].texts) for batch in plan.batches[CONTROL.name]]
    groups = [get_cluster_index(plan, each.key_index, each.index) for each, texts in batches for _ in texts]
    points, roc = list[DetectionPoint](), list[RocPoint]()
    for length in lengths if groups and negatives else ():
        limit = None if length == lengths[-1] else length
        null_scores, null_flags = scorer.score_prefixes(negatives, limit, rates)
        scored = [get_scorer(each).score_prefixes([t.text for t in texts], limit, rates) for each, texts in batches]
        scores = np.array([score for batch_scores, _ in scored for score in batch_scores] + null_scores)
        is_positive = np.arange(len(scores)) < len(groups)
        auroc = intervals.estimate_auroc(scores, is_positive) if (scores > UNTESTABLE_Z).any() else None
        points += [
            DetectionPoint(
                tokens=length,
                false_positive_rate=rate,
                flagged=intervals.estimate_proportion(
                    [flag for _, flags in scored for flag in flags[rate]], groups, look_count=scenario.look_count
                ),
                null_flagged=intervals.estimate_proportion(null_flags[rate]),
                auroc=auroc,
            )
            for rate in rates
        ]
        roc = _build_roc(scores, is_positive) if limit is None else roc
    measure = "oracle_perplexity" if scenario.oracle else "perplexity"
    perplexities, baseline_perplexities = (
        [value for text in texts if (value := getattr(text, measure)) is not None]
        for texts in ([text for _, texts in batches for text in texts], baseline)
    )
    return EvaluationResult(
        sweep=scenario.sweep,
        sweep_index=scenario.sweep_index,
        null_origin="unwatermarked" if baseline else "human",
        detection=points,
        roc_tokens=lengths[-1],
        roc=roc,
        baseline_perplexity=intervals.estimate_positive_mean(baseline_perplexities, lower_bound=1),
        perplexity_ratio=intervals.estimate_geometric_ratio(perplexities, baseline_perplexities),
        task=_build_task_result(plan, executor),
    )


def _build_roc(scores: np.ndarray, is_positive: np.ndarray) -> list[RocPoint]:
    counts = int((~is_positive).sum()), int(is_positive.sum())
    points = []
    for rates in zip(*intervals.compute_roc(scores, is_positive), strict=True):
        false_positives, true_positives = (
            intervals.estimate_proportion((np.arange(count) < round(rate * count)).tolist())
            for rate, count in zip(rates, counts, strict=True)
        )
        assert false_positives
        assert true_positives
        points.append(RocPoint(false_positive_rate=false_positives, true_positive_rate=true_positives))
    return points


def _build_task_result(plan: ScenarioPlan, executor: CachingExecutor) -> TaskResult | None:
    if not ((task := plan.task) and plan.task_job):
        return None
    baseline_job = plan.baseline_task_job
    return TaskResult(
        prompts=len(task.rows),
        match=None if task.answers is None else "last number" if task.matches_number else "exact",
        watermarked=_grade_completions(task, executor[plan.task_job].texts, shows_texts=plan.shows_texts),
        unwatermarked=_grade_completions(task, executor[baseline_job].texts, shows_texts=True)
        if baseline_job
        else None,
    )


def _grade_completions(task: Task, texts: Sequence[GeneratedTextRecord], *, shows_texts: bool) -> TaskCompletions:
    grades = [task.grade_completion(text.index, text.text) for text in texts]
    rows = [
        task.rows[text.index].export_columns(COMPLETION_COLUMNS)
        | dict(zip(COMPLETION_COLUMNS, (task.rows[text.index].text, text.text, grade), strict=True))
        for text, grade in zip(texts, grades, strict=True)
    ]
    return TaskCompletions(
        accuracy=intervals.estimate_proportion([grade for grade in grades if grade is not None]),
        rows=rows if shows_texts else [],
    )
