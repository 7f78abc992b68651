"""The evaluation's tables, and the task's completions as JSON Lines."""

from collections.abc import Sequence

import orjson

from smoothmark_audit.report.tables import (
    FLAGGED_COLUMN,
    MEASURES,
    NOT_APPLIED_NOTE,
    SCENARIO_COLUMN,
    Column,
    Table,
    TableValue,
    build_table,
)
from smoothmark_audit.results.evaluation import DetectionPoint, EvaluationResult
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.results.ranking import CRITERIA, MIN_COST_RATIO, RankedScenario

EvaluatedScenario = tuple[ScenarioResult, EvaluationResult]
TOKENS_COLUMN = Column("Tokens", ",d")
NUMERIC_RATE_COLUMN = Column("False-positive rate", ".2g")
AUROC_COLUMN = Column("AUROC", ".3f", "The probability that a watermarked text scores above a negative. 0.5 is chance.")
RATIO_COLUMN = Column(
    "Perplexity ratio", ".2f", "The geometric mean perplexity over that of unwatermarked texts. 1 is no change."
)
COST_NOTE = f"Counts that differ by at most {MIN_COST_RATIO - 1:.0%} are not clearly different."
RANK_DESCRIPTION = "1 plus the number of settings that are clearly better. An untested or inconclusive one has no rank."


def list_evaluated(scenarios: Sequence[ScenarioResult]) -> list[EvaluatedScenario]:
    return [(scenario, scenario.evaluation) for scenario in scenarios if scenario.evaluation]


def build_detection_table(evaluated: Sequence[EvaluatedScenario]) -> Table:
    columns = [SCENARIO_COLUMN, TOKENS_COLUMN, NUMERIC_RATE_COLUMN, FLAGGED_COLUMN, Column("Negatives flagged", ".0%")]
    rows: list[list[TableValue]] = [
        [
            *(scenario.title, point.tokens, point.false_positive_rate, point.flagged, point.null_flagged, point.auroc),
            _get_detection_note(point),
        ]
        for scenario, evaluation in evaluated
        for point in evaluation.detection
    ]
    return build_table("detection-by-length", [*columns, AUROC_COLUMN, Column("Note")], rows)


def _get_detection_note(point: DetectionPoint) -> str | None:
    if not point.flagged:
        return "the detector cannot reach this rate"
    return None if point.auroc else "too short to test"


def build_roc_table(evaluated: Sequence[EvaluatedScenario]) -> Table:
    rate_columns = Column("False-positive rate", ".1%"), Column("True-positive rate", ".1%")
    rows: list[list[TableValue]] = [
        [scenario.title, result.roc_tokens, result.null_origin, point.false_positive_rate, point.true_positive_rate]
        for scenario, result in evaluated
        for point in result.roc
    ]
    return build_table("roc", [SCENARIO_COLUMN, TOKENS_COLUMN, Column("Negatives"), *rate_columns], rows)


def build_quality_table(evaluated: Sequence[EvaluatedScenario]) -> Table:
    swept_names = list(dict.fromkeys(name for _, evaluation in evaluated for name in evaluation.sweep))
    measures = ("ppr", "detector_z", "perplexity", "oracle_perplexity")
    columns = [SCENARIO_COLUMN, *map(Column, swept_names), NUMERIC_RATE_COLUMN, *(MEASURES[name] for name in measures)]
    rows: list[list[TableValue]] = [
        [
            scenario.title,
            *map(evaluation.sweep.get, swept_names),
            scenario.threshold.false_positive_rate,
            *map(scenario.control.intervals.get, measures),
            evaluation.baseline_perplexity,
            evaluation.perplexity_ratio,
            evaluation.detection[-1].auroc if evaluation.detection else None,
        ]
        for scenario, evaluation in evaluated
        if scenario.control
    ]
    baseline_column = Column("Unwatermarked perplexity", ".1f")
    return build_table("detection-by-quality", [*columns, baseline_column, RATIO_COLUMN, AUROC_COLUMN], rows)


def build_robustness_table(evaluated: Sequence[EvaluatedScenario]) -> Table:
    columns = [SCENARIO_COLUMN, Column("Edit"), Column("Rate", ".0%"), Column("Words changed", ".0%"), FLAGGED_COLUMN]
    rows: list[list[TableValue]] = []
    for scenario, _ in evaluated:
        unedited = scenario.control.intervals if scenario.control else {}
        if scenario.edits:
            rows.append([scenario.title, "none", 0.0, 0.0, unedited.get("ppr"), unedited.get("detector_z"), None])
        rows += [
            [
                *(scenario.title, edit.name, edit.rate, edit.changed_fraction, edit.flagged, edit.z),
                None if edit.applied else NOT_APPLIED_NOTE,
            ]
            for edit in scenario.edits
        ]
    return build_table("robustness", [*columns, MEASURES["detector_z"], Column("Note")], rows)


def build_task_table(evaluated: Sequence[EvaluatedScenario]) -> Table:
    columns = [SCENARIO_COLUMN, Column("Prompts", ",d"), Column("Match")]
    rows: list[list[TableValue]] = [
        [
            scenario.title,
            task.prompts,
            task.match or "not scored: no expected answers",
            task.watermarked.accuracy,
            task.unwatermarked.accuracy if task.unwatermarked else None,
            None if task.watermarked.rows else "only with --show-samples",
        ]
        for scenario, evaluation in evaluated
        if (task := evaluation.task)
    ]
    accuracy_columns = Column("Watermarked accuracy", ".1%"), Column("Unwatermarked accuracy", ".1%")
    return build_table("task", [*columns, *accuracy_columns, Column("Watermarked completions")], rows)


def build_ranking_table(ranking: Sequence[RankedScenario]) -> Table:
    detection, quality, removal, forgery = (
        Column(f"{name} rank", "d", RANK_DESCRIPTION if name == CRITERIA[0] else "") for name in CRITERIA
    )
    columns = [
        *(Column("Setting"), NUMERIC_RATE_COLUMN, FLAGGED_COLUMN, detection, RATIO_COLUMN, quality),
        Column("Removal"),
        Column(
            "Removal queries",
            ",d",
            f"Of the cheapest attack that succeeded, for all its texts. An edit needs none. {COST_NOTE}",
        ),
        *(removal, Column("Forgery"), Column("Forgery queries", ",d"), forgery),
    ]
    rows: list[list[TableValue]] = [
        [
            *(row.scenario.title, row.scenario.threshold.false_positive_rate),
            *(row.flagged, row.ranks[0], row.perplexity_ratio, row.ranks[1]),
            *(row.removal.outcome, row.removal.queries, row.ranks[2]),
            *(row.forgery.outcome, row.forgery.queries, row.ranks[3]),
        ]
        for row in ranking
    ]
    return Table("ranking", columns, rows)


def encode_task_completions(results: Results) -> dict[str, bytes]:
    """Return one file for each setting's watermarked and unwatermarked completions, numbered as in `settings`."""
    files = {}
    for number, scenario in enumerate(results.settings, 1):
        if scenario.evaluation and (task := scenario.evaluation.task):
            for label, completions in (("watermarked", task.watermarked), ("unwatermarked", task.unwatermarked)):
                if completions and completions.rows:
                    lines = (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in completions.rows)
                    files[f"tables/task-{number}-{label}.jsonl"] = b"".join(lines)
    return files
