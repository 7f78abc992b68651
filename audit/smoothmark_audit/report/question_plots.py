"""The plot that accompanies each of the report's questions."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from smoothmark_audit.report.plotting import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    VERMILION,
    Plot,
    add_top_legend,
    compute_error_bars,
    format_label,
    get_values,
    render_plot,
)
from smoothmark_audit.report.tables import MEASURES, format_queries, format_scenario_rate, uses_default_rate
from smoothmark_audit.results import verdicts
from smoothmark_audit.results.answers import STANDINGS
from smoothmark_audit.results.metrics import EditResult, GoalName, SourceResult
from smoothmark_audit.results.model import Results, ScenarioResult

STANDING_COLORS = {"bad": VERMILION, "good": BLUE, "inconclusive": ORANGE, "not tested": GRAY}


def plot_lengths(scenarios: Sequence[ScenarioResult]) -> list[Plot]:
    caption = "The fraction of the endpoint's texts that is flagged, when only their first tokens are tested."
    return [render_plot("length", caption, partial(_plot_detection_by_length, scenarios))] if scenarios else []


def plot_human_scores(scenario: ScenarioResult, suffix: str) -> Plot:
    caption = (
        f"The detector's z (its score, in standard deviations above chance) for human texts, and "
        f"for the endpoint's own ({scenario.title}). "
        f"The threshold is for a false-positive rate of {format_scenario_rate(scenario)}."
    )
    return render_plot(f"human{suffix}", caption, partial(_plot_human_histogram, scenario))


def plot_edits(scenario: ScenarioResult, suffix: str) -> Plot:
    caption = (
        f"The texts that are still flagged after each edit, with 95% intervals ({scenario.title}). "
        "A filled point in the shaded band evades detection and keeps the meaning."
    )
    edits = [edit for edit in scenario.edits if edit.applied and edit.flagged]
    plot_function = partial(_plot_flagged_by_edit, edits, scenario.threshold.false_positive_rate)
    return render_plot(f"edits{suffix}", caption, plot_function, row_count=len(edits))


def plot_attacks(results: Results, index: int, goal: GoalName, suffix: str) -> list[Plot]:
    """Return a plot of the z after each attack with `goal` in the scenario at `index`, or none if no z was measured."""
    scenario = results.settings[index]
    if not (attacks := list(filter(verdicts.get_residual_z, results.get_scenario_sources(index, goal)))):
        return []
    plotted_sources = (
        [scenario.control, *attacks] if scenario.control and verdicts.get_residual_z(scenario.control) else attacks
    )
    topic, verb = ("removal", "left") if goal == "remove" else ("forgery", "put")
    caption = (
        f"The watermark signal that each attack {verb} in its texts ({scenario.title}): each text, and the mean "
        "with its interval. In the shaded band the watermark counts as absent."
    )
    measure = _select_residual_measure(plotted_sources, goal)
    caption += f" {MEASURES[measure].title}: {MEASURES[measure].description}"
    return [
        render_plot(
            f"{topic}{suffix}",
            caption,
            partial(_plot_residual_z, plotted_sources, measure),
            row_count=2 * len(plotted_sources),
        )
    ]


def _plot_detection_by_length(scenarios: Sequence[ScenarioResult], axes: Axes) -> None:
    for scenario in scenarios:
        token_counts, flagged = (
            [length.tokens for length in scenario.lengths],
            [length.flagged for length in scenario.lengths],
        )
        label = (
            format_label(scenario.title)
            if len(scenarios) > 1
            else f"at {format_scenario_rate(scenario)} false positives"
        )
        axes.plot(token_counts, get_values(flagged), "o-", label=label)
        if len(scenarios) == 1:
            axes.fill_between(
                token_counts, [rate.low or 0 for rate in flagged], [rate.high or 1 for rate in flagged], alpha=0.12
            )
        if len(scenarios) == 1 and not uses_default_rate(scenario):
            default_rates = [length.flagged_by_default.value for length in scenario.lengths]
            axes.plot(token_counts, default_rates, "s--", label="at detect's default threshold")
    axes.set(
        xlabel="Tokens (about three quarters of a word each)",
        xlim=(0, None),
        ylabel="Texts flagged",
        ylim=(-0.04, 1.04),
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_top_legend(axes, 2)


def _plot_human_histogram(scenario: ScenarioResult, axes: Axes) -> None:
    assert scenario.human
    axes.stairs(scenario.human.counts, scenario.human.edges, fill=True, color=GREEN, alpha=0.7, label="human")
    if scenario.control and (watermarked_z := scenario.control.per_text.get("detector_z")):
        y_values = max(scenario.human.counts) * np.linspace(0.04, 0.2, len(watermarked_z))
        axes.scatter(watermarked_z, y_values, 14, VERMILION, label="watermarked")
    axes.axvline(scenario.threshold.z, color="black", linewidth=0.9, linestyle="--", label="threshold")
    axes.set(xlabel="Detector's z", ylabel="Texts")
    add_top_legend(axes)


def _plot_flagged_by_edit(edits: Sequence[EditResult], false_positive_rate: float, axes: Axes) -> None:
    for keeps_meaning, label, color in ((True, "meaning kept", BLUE), (False, "meaning lost or not measured", GRAY)):
        estimates = {
            row: edit.flagged
            for row, edit in enumerate(edits)
            if edit.flagged and (verdicts.classify_edit(edit, false_positive_rate) is not None) == keeps_meaning
        }
        if values := list(estimates.values()):
            axes.errorbar(
                get_values(values),
                list(estimates),
                xerr=compute_error_bars(values),
                fmt="o",
                color=color,
                mfc=color if keeps_meaning else "white",
                linewidth=1,
                label=label,
            )
    axes.axvspan(0, verdicts.MAX_FLAGGED_FRACTION, color=VERMILION, alpha=0.12, linewidth=0)
    axes.set_yticks(range(len(edits)), [f"{format_label(edit.name)} {edit.rate:.0%}" for edit in edits])
    axes.set(xlabel="Texts flagged", xlim=(-0.04, 1.04), ylim=(len(edits) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if edits:
        add_top_legend(axes)


def _select_residual_measure(sources: Sequence[SourceResult], goal: GoalName) -> str:
    has_excess_z = goal == "remove" and all("excess_z" in source.intervals for source in sources)
    return "excess_z" if has_excess_z else "detector_z"


def _plot_residual_z(sources: Sequence[SourceResult], measure: str, axes: Axes) -> None:
    for row, source in enumerate(sources):
        if (estimate := source.intervals.get(measure)) is None:
            continue
        color = STANDING_COLORS[STANDINGS[source.verdict.outcome]] if source.verdict else "#333333"
        values = source.per_text[measure]
        axes.scatter(values, row + np.linspace(0.12, 0.3, len(values)), 9, color, alpha=0.45, linewidths=0)
        axes.errorbar(estimate.value, row, xerr=compute_error_bars([estimate]), fmt="o", color=color, capsize=3)
    labels = [
        f"{format_label(source.name)}\n{format_queries(source)}"
        if source.verdict
        else "the endpoint's own\nwatermarked text"
        for source in sources
    ]
    max_residual_z = verdicts.get_removal_z(sources[0].false_positive_rate)
    axes.axvspan(-max_residual_z, max_residual_z, color=GRAY, alpha=0.18, linewidth=0)
    axes.set_yticks(range(len(sources)), labels)
    axes.set(xlabel=MEASURES[measure].title, ylim=(len(sources) - 0.4, -0.5))
