"""Assigns the tables and plots to the report's questions and scenarios."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from smoothmark_audit.report import detail_plots, question_plots, tables
from smoothmark_audit.report.evaluation import EvaluationSection, build_evaluation_sections
from smoothmark_audit.report.plotting import Plot
from smoothmark_audit.report.tables import Table
from smoothmark_audit.results import verdicts
from smoothmark_audit.results.metrics import AttackVerdict, GoalName, SourceResult, TextSample
from smoothmark_audit.results.model import Results, ScenarioResult, Topic

MAX_PLOTTED_SCENARIOS = 8  # With more scenarios than this, only the first one of each watermark is plotted.


@dataclass(frozen=True)
class GridEntry:
    verdict: AttackVerdict
    best_attack: SourceResult | None
    unsupported_attacks: list[str]  # The attacks that the endpoint's capabilities do not allow.


@dataclass(frozen=True)
class AnswerEvidence:
    """The table and plots that are shown below an answer."""

    table: Table
    plots: list[Plot]
    grid: dict[str, dict[str, GridEntry]] = field(default_factory=dict)  # By scenario name, then by watermark.


@dataclass(frozen=True)
class ScenarioDetail:
    scenario: ScenarioResult
    sources: list[SourceResult]
    table: Table
    plots: list[Plot]
    samples: dict[int, list[tuple[str, TextSample]]]  # Each source's name and text, by prompt index.


@dataclass(frozen=True)
class ReportLayout:
    evidence: dict[Topic, AnswerEvidence]
    comparison: Table | None
    sweeps: list[Plot]
    details: list[ScenarioDetail]
    kinds: Table
    diversity: Table
    evaluation: list[EvaluationSection]
    collapses_details: bool  # With many scenarios, each one's measures are collapsed and have no plots.

    @property
    def plots(self) -> list[Plot]:
        sections: list[AnswerEvidence | ScenarioDetail | EvaluationSection]
        sections = [*self.evidence.values(), *self.details, *self.evaluation]
        return [plot for section in sections for plot in section.plots] + self.sweeps


def build_layout(results: Results) -> ReportLayout:
    scenarios = results.settings
    suffixes = [f"-{index + 1}" if len(scenarios) > 1 else "" for index in range(len(scenarios))]
    first_indices = sorted(
        {scenario.watermark: index for index, scenario in reversed(list(enumerate(scenarios)))}.values()
    )
    plotted_indices = (
        first_indices if results.defences or len(scenarios) > MAX_PLOTTED_SCENARIOS else range(len(scenarios))
    )

    def build_attack_evidence(goal: GoalName) -> AnswerEvidence:
        if results.defences:
            return AnswerEvidence(
                tables.build_attack_table(results, goal), [], _build_grid(results, results.defences.settings, goal)
            )
        plots = [
            plot
            for index in plotted_indices
            for plot in question_plots.plot_attacks(results, index, goal, suffixes[index])
        ]
        return AnswerEvidence(tables.build_attack_table(results, goal), plots)

    def find_distinct_indices(attribute: str) -> list[int]:
        """Return the first index for each watermark and value of `attribute`, which no API policy changes."""
        return sorted(
            {
                (scenarios[index].watermark, str(value)): index
                for index in reversed(plotted_indices)
                if (value := getattr(scenarios[index], attribute))
            }.values()
        )

    length_indices, human_indices, edit_indices = map(find_distinct_indices, ("lengths", "human", "edits"))
    evidence: dict[Topic, AnswerEvidence] = {
        "detection": AnswerEvidence(
            tables.build_length_table([scenarios[index] for index in length_indices]),
            question_plots.plot_lengths([scenarios[index] for index in length_indices]),
        ),
        "accusation": AnswerEvidence(
            tables.build_human_table([scenarios[index] for index in human_indices]),
            [question_plots.plot_human_scores(scenarios[index], suffixes[index]) for index in human_indices],
        ),
        "editing": AnswerEvidence(
            tables.build_edit_table([scenarios[index] for index in edit_indices]),
            [question_plots.plot_edits(scenarios[index], suffixes[index]) for index in edit_indices],
        ),
        "removal": build_attack_evidence("remove"),
        "forgery": build_attack_evidence("forge"),
    }
    evaluation = build_evaluation_sections(results)
    collapses_details = bool(results.defences or (evaluation and len(scenarios) > 1))
    details = [
        ScenarioDetail(
            scenario,
            results.get_scenario_sources(index),
            tables.build_source_table(results, index),
            [] if collapses_details else list(detail_plots.plot_scenario(results, index, suffixes[index])),
            _group_samples_by_prompt(results.get_scenario_sources(index)) if index in plotted_indices else {},
        )
        for index, scenario in enumerate(scenarios)
    ]
    comparison = tables.build_comparison_table(results) if len(scenarios) > 1 else None
    return ReportLayout(
        evidence,
        comparison,
        [] if results.defences else list(detail_plots.plot_sweeps(results)),
        details,
        tables.build_kind_table(results),
        tables.build_diversity_table(scenarios),
        evaluation,
        collapses_details,
    )


def _build_grid(results: Results, scenario_names: Sequence[str], goal: GoalName) -> dict[str, dict[str, GridEntry]]:
    grid: dict[str, dict[str, GridEntry]] = {name: {} for name in scenario_names}
    for index, scenario in enumerate(results.settings):
        attacks = results.get_scenario_sources(index, goal)
        unsupported_attacks = [attack.name for attack in attacks if attack.status == "no route"]
        grid[scenario.name][scenario.watermark] = GridEntry(
            verdicts.combine_verdicts(attacks), verdicts.select_best_attack(attacks), unsupported_attacks
        )
    return grid


def _group_samples_by_prompt(sources: Sequence[SourceResult]) -> dict[int, list[tuple[str, TextSample]]]:
    samples_by_prompt: dict[int, list[tuple[str, TextSample]]] = {}
    for source in sources:
        for sample in source.samples:
            samples_by_prompt.setdefault(sample.index, []).append((source.name, sample))
    return samples_by_prompt
