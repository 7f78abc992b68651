"""Pairs each of the evaluation's tables with its figures."""

from dataclasses import dataclass

from smoothmark_audit.report import evaluation_plots as plots
from smoothmark_audit.report import evaluation_tables as tables
from smoothmark_audit.report.plotting import Plot
from smoothmark_audit.report.tables import Table, build_diversity_table
from smoothmark_audit.results.model import Results
from smoothmark_audit.results.ranking import rank_scenarios, select_main_indices


@dataclass(frozen=True)
class EvaluationSection:
    title: str
    table: Table
    plots: list[Plot]


def build_evaluation_sections(results: Results) -> list[EvaluationSection]:
    """A table has every setting. A figure of curves has the first setting of each sweep, to stay legible."""
    if not (evaluated := tables.list_evaluated(results.settings)):
        return []
    main = tables.list_evaluated([results.settings[index] for index in select_main_indices(results)])
    ranking = rank_scenarios(results)
    sections = [
        ("Ranking", tables.build_ranking_table(ranking), [plots.plot_ranking(ranking)]),
        ("Detection against length", tables.build_detection_table(evaluated), plots.plot_detection(main)),
        ("ROC", tables.build_roc_table(evaluated), plots.plot_roc(main)),
        ("Detection against quality", tables.build_quality_table(evaluated), plots.plot_quality(evaluated)),
        ("Robustness against edit rate", tables.build_robustness_table(evaluated), plots.plot_robustness(main)),
        ("Task accuracy", tables.build_task_table(evaluated), plots.plot_task(evaluated)),
        ("Diversity", build_diversity_table(results.settings), plots.plot_diversity(evaluated)),
    ]
    return [EvaluationSection(title, table, list(figures)) for title, table, figures in sections if table.rows]
