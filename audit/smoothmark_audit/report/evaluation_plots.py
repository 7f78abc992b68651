"""The evaluation's figures. A setting has the same color and marker in all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter

from smoothmark_audit.report.evaluation_tables import EvaluatedScenario
from smoothmark_audit.report.plotting import (
    BLUE,
    GRAY,
    PALETTE,
    Plot,
    add_top_legend,
    compute_error_bars,
    format_label,
    get_values,
    render_plot,
)
from smoothmark_audit.results.metrics import Estimate
from smoothmark_audit.results.ranking import CRITERIA, RankedScenario
from smoothmark_audit.results.verdicts import format_rate

MARKERS = "osD^v<>PX"
LEGEND_COLUMNS = 2
FRACTION_LIMITS = (-0.03, 1.03)
WIDE_AXIS_RATIO = 4  # A log axis with this ratio of its limits has enough ticks of one significant digit.
Curve = Sequence[tuple[float, Estimate]]


@dataclass(frozen=True)
class Axis:
    label: str
    is_fraction: bool = True


FLAGGED_AXIS = Axis("Watermarked texts flagged")


def _get_style(index: int) -> dict[str, Any]:
    return {"color": PALETTE[index % len(PALETTE)], "marker": MARKERS[index % len(MARKERS)], "linewidth": 1.2}


def _label_axes(axes: Axes, x_axis: Axis, y_axis: Axis) -> None:
    axes.set(xlabel=x_axis.label, ylabel=y_axis.label)
    for axis, description in ((axes.xaxis, x_axis), (axes.yaxis, y_axis)):
        if description.is_fraction:
            axis.set_major_formatter(PercentFormatter(1, 0))
    if y_axis.is_fraction:
        axes.set_ylim(*FRACTION_LIMITS)
    add_top_legend(axes, LEGEND_COLUMNS)


def _plot_curves(name: str, caption: str, curves: Mapping[str, Curve], x_axis: Axis, y_axis: Axis) -> Iterator[Plot]:
    def plot_lines(axes: Axes) -> None:
        for index, (label, curve) in enumerate(curves.items()):
            if curve:
                positions, estimates = zip(*curve, strict=True)
                values, style = np.array(get_values(estimates)), _get_style(index)
                below, above = compute_error_bars(estimates)
                # Each curve is narrower than those below it, so that curves which coincide all stay visible.
                growth = (len(curves) - 1 - index) / len(curves)
                roc_style = {"marker": "", "linewidth": 1.2 + 5 * growth, "solid_capstyle": "butt"}
                style |= roc_style if name == "roc" else {"markersize": 4 + 3 * growth}
                axes.plot(positions, values, label=format_label(label), **style)
                axes.fill_between(positions, values - below, values + above, color=style["color"], alpha=0.1, lw=0)
        _label_axes(axes, x_axis, y_axis)

    if any(curves.values()):
        yield render_plot(name, f"{caption} Bands are 95% intervals.", plot_lines)


def plot_detection(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    length_axis = Axis("Tokens", is_fraction=False)
    rates = {point.false_positive_rate for _, evaluation in evaluated for point in evaluation.detection}
    for number, rate in enumerate(sorted(rates, reverse=True), 1):
        curves = {
            scenario.title: [
                (point.tokens, point.flagged)
                for point in evaluation.detection
                if point.false_positive_rate == rate and point.flagged
            ]
            for scenario, evaluation in evaluated
        }
        caption = f"Detection against length, at a false-positive rate of {format_rate(rate)}."
        flagged_axis = Axis(f"Flagged, at {format_rate(rate)} false positives")
        yield from _plot_curves(f"detection-by-length-{number}", caption, curves, length_axis, flagged_axis)
    curves = {
        scenario.title: list({point.tokens: point.auroc for point in evaluation.detection if point.auroc}.items())
        for scenario, evaluation in evaluated
    }
    yield from _plot_curves("auroc", "AUROC against length.", curves, length_axis, Axis("AUROC", is_fraction=False))


def plot_roc(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    curves = {
        scenario.title: [(point.false_positive_rate.value, point.true_positive_rate) for point in evaluation.roc]
        for scenario, evaluation in evaluated
    }
    origins = " or ".join(dict.fromkeys(evaluation.null_origin for _, evaluation in evaluated))
    caption = f"ROC of whole texts, with {origins} texts as negatives."
    yield from _plot_curves("roc", caption, curves, Axis("False-positive rate"), Axis("True-positive rate"))


def plot_robustness(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    names = dict.fromkeys(edit.name for scenario, _ in evaluated for edit in scenario.edits)
    for number, name in enumerate(names, 1):
        curves = {}
        for scenario, _ in evaluated:
            points = {edit.rate: edit.flagged for edit in scenario.edits if edit.name == name and edit.applied}
            points |= {0.0: scenario.control.intervals.get("ppr")} if points and scenario.control else {}
            curves[scenario.title] = [(rate, flagged) for rate in sorted(points) if (flagged := points[rate])]
        caption = f"Detection after the {name} edit."
        yield from _plot_curves(f"robustness-{number}", caption, curves, Axis(f"Rate of {name}"), FLAGGED_AXIS)


def _get_sweep_position(point: tuple[Estimate, Estimate, str]) -> float:
    """Order a line's points by the swept value if it is one number, and otherwise by perplexity."""
    perplexity, _, label = point
    try:
        return float(label)
    except ValueError:
        return perplexity.value


def plot_quality(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    """Plot each sweep as a line. Perplexity is absolute, since a temperature also changes the baseline."""
    sweeps: list[list[EvaluatedScenario]] = []
    for scenario, evaluation in evaluated:
        if not (evaluation.sweep_index and sweeps):
            sweeps.append([])
        sweeps[-1].append((scenario, evaluation))
    measured = [scenario.control.intervals for scenario, _ in evaluated if scenario.control]
    quality = "oracle_perplexity" if all("oracle_perplexity" in values for values in measured) else "perplexity"
    if not any(quality in values for values in measured):
        return

    def plot_sweeps(axes: Axes, measure: str, y_axis: Axis) -> None:
        for index, sweep in enumerate(sweeps):
            points = [
                (values[quality], values[measure], ", ".join(evaluation.sweep.values()))
                for scenario, evaluation in sweep
                if scenario.control and {quality, measure} <= (values := scenario.control.intervals).keys()
            ]
            if not points:
                continue
            x, y, labels = zip(*sorted(points, key=_get_sweep_position), strict=True)
            (first, first_evaluation), style = sweep[0], _get_style(index)
            label = f"{first.watermark} by {', '.join(first_evaluation.sweep)}" if len(sweep) > 1 else first.title
            axes.plot(get_values(x), get_values(y), label=format_label(label), **style)
            errors = compute_error_bars(y), compute_error_bars(x)
            axes.errorbar(get_values(x), get_values(y), *errors, fmt="none", ecolor=style["color"], alpha=0.3, lw=0.8)
            for text, x_value, y_value in zip(labels, get_values(x), get_values(y), strict=True):
                offset = {"xytext": (4, -8), "textcoords": "offset points", "fontsize": 6.5, "color": style["color"]}
                axes.annotate(format_label(text), (x_value, y_value), **offset)
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        digit_count = 1 if high > WIDE_AXIS_RATIO * low else 2
        rounded = {float(f"{tick:.{digit_count}g}") for tick in np.geomspace(low, high, 7)}
        ticks = sorted(tick for tick in rounded if low < tick < high)
        axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        _label_axes(axes, Axis(quality.replace("_", " ").capitalize(), is_fraction=False), y_axis)

    caption = "Detection against quality. A label is the swept value, and bars are 95% intervals."
    yield render_plot("detection-by-quality", caption, lambda axes: plot_sweeps(axes, "ppr", FLAGGED_AXIS))
    z_axis = Axis("Detector's z", is_fraction=False)
    yield render_plot("z-by-quality", caption, lambda axes: plot_sweeps(axes, "detector_z", z_axis))


def _plot_pairs(
    name: str, caption: str, label: str, pairs: Mapping[str, tuple[Estimate | None, Estimate | None]]
) -> Iterator[Plot]:
    """Plot a row for each setting, with its watermarked and its unwatermarked fraction."""

    def plot_rows(axes: Axes) -> None:
        for column, (legend, color, marker) in enumerate((("Watermarked", BLUE, "o"), ("Unwatermarked", GRAY, "s"))):
            if points := {
                row + 0.3 * column - 0.15: e for row, pair in enumerate(pairs.values()) if (e := pair[column])
            }:
                estimates = list(points.values())
                errors = compute_error_bars(estimates)
                axes.errorbar(get_values(estimates), list(points), xerr=errors, fmt=marker, color=color, label=legend)
        axes.set_yticks(range(len(pairs)), list(map(format_label, pairs)))
        axes.set(xlabel=label, xlim=FRACTION_LIMITS, ylim=(len(pairs) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        add_top_legend(axes)

    if any(map(any, pairs.values())):
        yield render_plot(name, f"{caption} Bars are 95% intervals.", plot_rows, len(pairs))


def plot_task(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    pairs = {
        scenario.title: (task.watermarked.accuracy, task.unwatermarked.accuracy if task.unwatermarked else None)
        for scenario, evaluation in evaluated
        if (task := evaluation.task)
    }
    return _plot_pairs("task", "Task accuracy with and without the watermark.", "Accuracy", pairs)


def plot_diversity(evaluated: Sequence[EvaluatedScenario]) -> Iterator[Plot]:
    pairs = {
        scenario.title: (
            diversity.watermarked.overlap_estimate,
            diversity.unwatermarked.overlap_estimate if diversity.unwatermarked else None,
        )
        for scenario, _ in evaluated
        if (diversity := scenario.diversity)
    }
    caption = "The word 4-grams that two replies to one prompt share. 100% means identical replies."
    return _plot_pairs("diversity", caption, "Overlap", pairs)


def plot_ranking(ranking: Sequence[RankedScenario]) -> Plot:
    def plot_ranks(axes: Axes) -> None:
        ranks = np.array([row.ranks for row in ranking], float)
        axes.imshow(ranks, cmap="Blues_r", vmin=-len(ranking), vmax=1.4 * len(ranking), aspect="auto")
        for row_index, row in enumerate(ranking):
            outcomes = ("not ranked", "not tested", row.removal.outcome, row.forgery.outcome)
            for column, (rank, outcome) in enumerate(zip(row.ranks, outcomes, strict=True)):
                axes.text(column, row_index, str(rank or outcome), ha="center", va="center", fontsize=9 if rank else 7)
        axes.set_xticks(range(len(CRITERIA)), CRITERIA)
        axes.set_yticks(range(len(ranking)), [format_label(row.scenario.title) for row in ranking])
        axes.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=8.5)
        axes.spines[:].set_visible(False)

    caption = "Ranks, where 1 is best. Settings that are not clearly different share a rank."
    return render_plot("ranking", caption, plot_ranks, len(ranking))
