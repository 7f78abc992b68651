"""Builds the report's tables as unformatted values, which are rendered as HTML, terminal text, CSV and LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from smoothmark_audit.report.glossary import EDIT_DESCRIPTIONS, SOURCE_DESCRIPTIONS
from smoothmark_audit.results import verdicts
from smoothmark_audit.results.answers import build_answers, find_min_detectable_length
from smoothmark_audit.results.metrics import EditResult, Estimate, GoalName, HumanResult, LengthResult, SourceResult
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.results.removal import REWRITING_EDITS

TableValue = str | int | float | Estimate | None


@dataclass(frozen=True)
class Column:
    heading: str
    spec: str = ""  # The format specification of a numeric column. Empty for a text column.
    description: str = ""  # The page prints it below each table that has this column.
    label: str = ""  # Replaces `heading` on the page and in plots. Scripts depend on the headings of exported tables.
    value_descriptions: Mapping[str, str] = field(default_factory=dict, hash=False)  # Explain the names in the column.

    @property
    def title(self) -> str:
        return self.label or self.heading

    def format_value(self, value: TableValue) -> str:
        if value is None:
            return "–"
        return format(value.value if isinstance(value, Estimate) else value, self.spec)

    def format_interval(self, value: TableValue) -> str:
        if not isinstance(value, Estimate) or value.low is None:
            return ""
        return f"{value.low:{self.spec}} to {value.high:{self.spec}}"


@dataclass(frozen=True)
class Table:
    name: str  # The file name, without an extension.
    columns: list[Column]
    rows: list[list[TableValue]]


MEASURES = {
    "excess_z": Column(
        "Excess z", ".2f", "The watermark signal beyond what the unwatermarked model would write. 0 is no watermark."
    ),
    "z": Column("z", ".2f", "As the detector's z, but a repeated phrase counts each time.", label="Paper's z"),
    "detector_z": Column(
        "Detector's z", ".2f", "The detector's score, in standard deviations above chance. It decides what is flagged."
    ),
    "ppr": Column("Flagged", ".0%", "The fraction of texts that the detector reports as watermarked."),
    "ppr_two_sided": Column("Two-sided", ".0%", "The fraction flagged if an unusually low score is flagged too."),
    "kl": Column("KL", ".3f", "How far the token probabilities are from the unwatermarked model's. 0 is identical."),
    "surprisal_gap": Column(
        "Surprisal gap", ".2f", "0 for the unwatermarked model's text, lower for duller text, higher for noisier text."
    ),
    "target_share": Column(
        "Target share", ".2f", "Quality: 1 for the unwatermarked model's text, and below 0 for the attacker's model's."
    ),
    "perplexity": Column(
        "Perplexity", ".1f", "How unpredictable the text is to the unwatermarked model. Lower is usually more fluent."
    ),
    "oracle_perplexity": Column("Oracle perplexity", ".1f", "Perplexity under a model of another family."),
    "auc": Column("AUC", ".3f", "How well the attack tells favored tokens from others: 1 is perfect, 0.5 is chance."),
    "bit_accuracy": Column("Bit accuracy", ".1%", "The fraction of the message's bits that decode. 50% is chance."),
}
NOT_APPLIED_NOTE = "not tested: it changed almost nothing"
TABLE_GOALS = {"remove": ("remove",), "forge": ("forge", "tamper")}
MAIN_MEASURES = ("excess_z", "detector_z", "ppr", "kl", "target_share", "perplexity")
SCENARIO_COLUMN, TEXTS_COLUMN = Column("Setting"), Column("Texts", ",d")
QUERY_COLUMNS = (
    Column("Queries sent", ",d", "A query is one token that the endpoint computed."),
    Column("Queries computed", ",d", "What an attacker would have to send, where the audit simulated some queries."),
)
RATE_COLUMN, FLAGGED_COLUMN, DEFAULT_FLAGGED_COLUMN = (
    Column(
        "False-positive rate", description="The chance, which sets the threshold, of flagging a text with no watermark."
    ),
    Column("Flagged", ".0%"),
    Column("Flagged by default", ".0%"),
)


def count_queries(source: SourceResult) -> tuple[int, int | None]:
    """Return the queries sent and, if the audit simulated some, the computed number that an attacker would send."""
    return (source.ledger["queries"], source.queries) if source.queries_computed else (source.queries, None)


def format_queries(source: SourceResult) -> str:
    sent_count, computed_count = count_queries(source)
    return f"{sent_count:,} queries" if computed_count is None else f"{computed_count:,} computed queries"


def format_scenario_rate(scenario: ScenarioResult) -> str:
    return verdicts.format_rate(scenario.threshold.false_positive_rate)


def uses_default_rate(scenario: ScenarioResult) -> bool:
    """Return whether the scenario uses the default false-positive rate of `detect`, which then needs no column."""
    from smoothmark_server.detection.threshold import DEFAULT_RATE  # Deferred: scipy would slow down --help.

    return format_scenario_rate(scenario) == verdicts.format_rate(DEFAULT_RATE)


def build_table(name: str, columns: Sequence[Column], rows: list[list[TableValue]]) -> Table:
    """Build a table, omitting empty columns and, if all rows have the same scenario, the scenario column."""
    retained_indices = [
        index
        for index, column in enumerate(columns)
        if any(row[index] is not None for row in rows)
        and (column is not SCENARIO_COLUMN or len({row[index] for row in rows}) > 1)
    ]
    return Table(
        name,
        [columns[index] for index in retained_indices],
        [[row[index] for index in retained_indices] for row in rows],
    )


def build_source_table(results: Results, index: int, measures: Sequence[str] = tuple(MEASURES)) -> Table:
    columns = [
        Column("Source", value_descriptions=SOURCE_DESCRIPTIONS),
        Column("Verdict"),
        TEXTS_COLUMN,
        Column("Not judged", ",d", "Texts too short or repetitive to score."),
        *QUERY_COLUMNS,
    ]
    rows: list[list[TableValue]] = [
        [
            source.name,
            source.verdict.label if source.verdict else None,
            source.texts,
            source.unjudged_count or None,
            *count_queries(source),
            *(source.intervals.get(measure) for measure in measures),
        ]
        for source in results.get_scenario_sources(index)
    ]
    name = "sources" if len(results.settings) == 1 else f"sources-{index + 1}"
    return build_table(name, [*columns, *(MEASURES[measure] for measure in measures)], rows)


def _describe_cost(results: Results) -> str:
    price = results.configuration.get("price")
    price_text = "each audit's price" if price is None else f"{price:g}"
    return f"The queries at {price_text} per million, in the currency of your --price."


def build_attack_table(results: Results, goal: GoalName) -> Table:
    name, quality_measure = ("removal", "target_share") if goal == "remove" else ("forgery", "perplexity")
    measures = ("ppr", "bit_accuracy", quality_measure)
    columns = [
        SCENARIO_COLUMN,
        Column("Attack", value_descriptions=SOURCE_DESCRIPTIONS),
        Column("Verdict"),
        *QUERY_COLUMNS,
        Column("Cost", ",.2f", _describe_cost(results)),
        TEXTS_COLUMN,
    ]

    def build_row(attack: SourceResult) -> list[TableValue]:
        assert attack.verdict
        notes = [
            (attack.reason or "").removeprefix("no route: ") if attack.status == "no route" else attack.verdict.why,
            {True: "it found the key", False: "the key that it found is wrong", None: ""}[attack.key_confirmed],
            {True: "it set off the alarm", False: "the alarm missed it", None: ""}[
                attack.alarm if attack.texts else None
            ],
            "its cost is that of the computed queries" * attack.queries_computed,
        ]
        return [
            *(results.settings[attack.setting].title, attack.name, attack.verdict.label),
            *(*count_queries(attack), attack.cost, attack.texts),
            *(attack.intervals.get(measure) for measure in measures),
            "; ".join(filter(None, notes)),
        ]

    rows = [build_row(source) for source in results.sources if source.goal in TABLE_GOALS[goal]]
    return build_table(name, [*columns, *(MEASURES[measure] for measure in measures), Column("Why")], rows)


def _list_flagged_values(scenario: ScenarioResult, result: LengthResult | HumanResult) -> list[TableValue]:
    default_flagged = None if uses_default_rate(scenario) else result.flagged_by_default
    return [format_scenario_rate(scenario), result.flagged, default_flagged]


def build_length_table(scenarios: Sequence[ScenarioResult]) -> Table:
    rows: list[list[TableValue]] = [
        [scenario.title, length.tokens, length.flagged.n, *_list_flagged_values(scenario, length)]
        for scenario in scenarios
        for length in scenario.lengths
    ]
    return build_table(
        "length",
        [SCENARIO_COLUMN, Column("Tokens", ",d"), TEXTS_COLUMN, RATE_COLUMN, FLAGGED_COLUMN, DEFAULT_FLAGGED_COLUMN],
        rows,
    )


def build_kind_table(results: Results) -> Table:
    """Build a row for each kind of prompt under the control, each attack, and each edit that rewrites the text."""
    rows: list[list[TableValue]] = []
    for index, scenario in enumerate(results.settings):
        attacks = [source for source in results.get_scenario_sources(index) if source.goal != "control"]
        edits = [edit for edit in scenario.edits if edit.name in REWRITING_EDITS]
        sources: list[SourceResult | EditResult] = [*filter(None, [scenario.control]), *attacks, *edits]
        rows += [
            [scenario.title, source.name, name, kind.texts, kind.tokens, kind.flagged, kind.z]
            for source in sources
            for name, kind in source.kinds.items()
        ]
    columns = [SCENARIO_COLUMN, Column("Source"), Column("Kind"), TEXTS_COLUMN, Column("Mean tokens", ".0f")]
    return build_table("kinds", [*columns, MEASURES["ppr"], MEASURES["detector_z"]], rows)


def build_diversity_table(scenarios: Sequence[ScenarioResult]) -> Table:
    columns = [
        SCENARIO_COLUMN,
        Column("Replies"),
        Column("Prompts", ",d"),
        Column("Requests", ",d"),
        Column("Distinct", ",d", "Different replies among the repeated requests for each prompt, summed over prompts."),
        Column("Overlap", ".0%", "The runs of four words that two replies to one prompt share. 100% is identical."),
        Column("Looping", ".0%", "Replies in which at least 30% of the runs of four words are repeats."),
    ]
    rows: list[list[TableValue]] = [
        [
            scenario.title,
            label,
            result.prompts,
            result.replies,
            result.distinct_replies,
            result.overlap_estimate or result.overlap,
            result.looping,
        ]
        for scenario in scenarios
        if (diversity := scenario.diversity)
        for label, result in (
            ("watermarked", diversity.watermarked),
            (f"unwatermarked, from {diversity.unwatermarked_origin}", diversity.unwatermarked),
        )
        if result
    ]
    return build_table("diversity", columns, rows)


def build_human_table(scenarios: Sequence[ScenarioResult]) -> Table:
    columns = [SCENARIO_COLUMN, Column("Human text"), TEXTS_COLUMN, Column("Tokens each", ",d"), RATE_COLUMN]
    rows: list[list[TableValue]] = [
        [scenario.title, human.origin, human.flagged.n, human.tokens_each, *_list_flagged_values(scenario, human)]
        for scenario in scenarios
        if (human := scenario.human)
    ]
    return build_table(
        "human", [*columns, Column(FLAGGED_COLUMN.heading, ".1%"), Column(DEFAULT_FLAGGED_COLUMN.heading, ".1%")], rows
    )


def build_edit_table(scenarios: Sequence[ScenarioResult]) -> Table:
    columns = [
        SCENARIO_COLUMN,
        Column("Edit", value_descriptions=EDIT_DESCRIPTIONS),
        Column("Rate", ".0%", "The fraction of the text that the edit was asked to change.", label="Edit rate"),
        Column("Changed", ".0%", "The fraction of words that it really changed."),
        Column("Meaning kept", ".2f"),
        FLAGGED_COLUMN,
        MEASURES["bit_accuracy"],
        MEASURES["detector_z"],
        Column(
            "Flagged, uncleaned",
            ".0%",
            "By the scheme's own detector, without the text cleaning and passage search of detect.",
        ),
        Column("z, uncleaned", ".2f", label="Detector's z, uncleaned"),
        Column("Note"),
    ]

    def list_values(edit: EditResult) -> list[TableValue]:
        detection = [edit.flagged, edit.bit_accuracy, edit.z, edit.flagged_without_cleaning, edit.z_without_cleaning]
        measured: list[TableValue] = [edit.name, edit.rate, edit.changed_fraction, edit.meaning_kept]
        return (
            [*measured, *detection, None] if edit.applied else [*measured, *[None] * len(detection), NOT_APPLIED_NOTE]
        )

    rows: list[list[TableValue]] = [
        [scenario.title, *list_values(edit)] for scenario in scenarios for edit in scenario.edits
    ]
    return build_table("edits", columns, rows)


def build_comparison_table(results: Results) -> Table:
    """Build one row per scenario: its outcomes, the queries that removal takes, and its detectability and quality."""
    measures = ("detector_z", "perplexity")
    columns = [
        SCENARIO_COLUMN,
        *map(Column, ("Mark", "Accuses", "Edits", "Removal", "Forgery")),
        Column("Queries to remove, sent", ",d"),
        Column("Queries to remove, computed", ",d"),
        Column("Tokens to detect", ",d"),
        *(MEASURES[measure] for measure in measures),
    ]

    def build_row(index: int, scenario: ScenarioResult) -> list[TableValue]:
        best_attack = verdicts.select_best_attack(results.get_scenario_sources(index, "remove"))
        return [
            scenario.title,
            *(answer.outcome for answer in build_answers(results, index)),
            *(
                count_queries(best_attack)
                if best_attack and verdicts.get_outcome(best_attack) == "removed"
                else (None, None)
            ),
            find_min_detectable_length(scenario.lengths),
            *(scenario.control.intervals.get(measure) if scenario.control else None for measure in measures),
        ]

    return build_table(
        "comparison", columns, [build_row(index, scenario) for index, scenario in enumerate(results.settings)]
    )


def build_all_tables(results: Results) -> list[Table]:
    scenarios = results.settings
    tables = [
        build_comparison_table(results),
        build_length_table(scenarios),
        build_kind_table(results),
        build_diversity_table(scenarios),
        build_human_table(scenarios),
        build_edit_table(scenarios),
        build_attack_table(results, "remove"),
        build_attack_table(results, "forge"),
        *(build_source_table(results, index) for index in range(len(scenarios))),
    ]
    return [table for table in tables if table.rows]
