"""Pools the metrics of a source over all of its jobs, keys and seeds."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from smoothmark_audit.jobs.records import GeneratedTextRecord, GenerationRecord
from smoothmark_audit.planning.scenario_plan import ScenarioPlan, TextBatch
from smoothmark_audit.results.metrics import PER_TEXT, Estimate, KindResult, TextScore
from smoothmark_audit.scoring import intervals


def get_cluster_index(plan: ScenarioPlan, key_index: int, repetition_index: int) -> int:
    """Return a text's cluster for the confidence intervals: its key if there are several, or else its repetition."""
    return key_index if plan.scenario.key_repeats > 1 else repetition_index


def collect_measure(plan: ScenarioPlan, scores: Sequence[TextScore], measure: str) -> tuple[list[Any], list[int]]:
    """Return the values of `measure` that are not None, and the cluster index of each."""
    measured_scores = [score for score in scores if getattr(score, measure) is not None]
    return [getattr(score, measure) for score in measured_scores], [
        get_cluster_index(plan, score.key_number, score.repeat) for score in measured_scores
    ]


def estimate_mean(plan: ScenarioPlan, scores: Sequence[TextScore], measure: str) -> Estimate | None:
    return intervals.estimate_mean(*collect_measure(plan, scores, measure), look_count=plan.scenario.look_count)


def estimate_proportion(plan: ScenarioPlan, scores: Sequence[TextScore], measure: str) -> Estimate | None:
    return intervals.estimate_proportion(*collect_measure(plan, scores, measure), look_count=plan.scenario.look_count)


def estimate_bit_accuracy(plan: ScenarioPlan, scores: Sequence[TextScore]) -> Estimate | None:
    """The bits of one text are correlated, so the interval is that of the mean over texts, clipped to [0, 1]."""
    mean = estimate_mean(plan, scores, "bit_accuracy")
    if mean is None or mean.low is None or mean.high is None:
        return mean
    return mean.model_copy(update={"low": max(0.0, mean.low), "high": min(1.0, mean.high)})


def estimate_text_metrics(
    plan: ScenarioPlan, scores: Sequence[TextScore], texts: Sequence[GeneratedTextRecord]
) -> dict[str, Estimate | None]:
    look_count = plan.scenario.look_count
    estimates = {measure: estimate_mean(plan, scores, measure) for measure in PER_TEXT}
    for measure in ("perplexity", "oracle_perplexity"):
        estimates[measure] = intervals.estimate_positive_mean(
            *collect_measure(plan, scores, measure), lower_bound=1, look_count=look_count
        )
    gains = [text.gain for text in texts if text.gain is not None]
    expected_gains = [text.expected_gain for text in texts if text.expected_gain is not None]
    return estimates | {
        "bit_accuracy": estimate_bit_accuracy(plan, scores),
        "ppr": estimate_proportion(plan, scores, "flagged"),
        "ppr_two_sided": estimate_proportion(plan, scores, "flagged_two_sided"),
        "target_share": intervals.estimate_ratio(
            gains, expected_gains, collect_measure(plan, scores, "surprisal_gap")[1], look_count=look_count
        ),
    }


def estimate_kind_metrics(plan: ScenarioPlan, scores: Sequence[TextScore]) -> dict[str, KindResult]:
    scores_by_kind: dict[str, list[TextScore]] = {}
    for score in scores:
        if score.kind:
            scores_by_kind.setdefault(score.kind, []).append(score)
    return {
        kind: KindResult(
            texts=len(kind_scores),
            tokens=fmean(lengths) if (lengths := collect_measure(plan, kind_scores, "tokens")[0]) else None,
            flagged=estimate_proportion(plan, kind_scores, "flagged"),
            z=estimate_mean(plan, kind_scores, "detector_z"),
        )
        for kind, kind_scores in scores_by_kind.items()
    }


def estimate_job_metrics(
    plan: ScenarioPlan, batches: Sequence[TextBatch], records: Sequence[GenerationRecord]
) -> dict[str, Estimate | None]:
    """Estimate the metrics that are measured per job and not per text."""
    groups = [
        get_cluster_index(plan, batch.repetition.key_index, batch.repetition.index)
        for batch, record in zip(batches, records, strict=True)
        for _ in record.kl
    ]
    aucs = [record.auc for record in records if record.auc]
    return {
        "kl": intervals.estimate_positive_mean([kl for record in records for kl in record.kl], groups),
        "auc": aucs[0] if len(aucs) == 1 else intervals.estimate_mean([auc.value for auc in aucs]),
    }


def merge_request_logs(summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    totals, phases = Counter[str](), dict[str, Counter[str]]()
    for summary in summaries:
        totals.update({name: count for name, count in summary.items() if name != "phases"})
        for phase, counts in summary["phases"].items():
            phases.setdefault(phase, Counter()).update(counts)
    return {**totals, "phases": {phase: dict(counts) for phase, counts in phases.items()}}
