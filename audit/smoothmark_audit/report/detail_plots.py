"""Plots for researchers: comparisons of sources, the paper's green-list scores, and parameter sweeps."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from smoothmark_audit.report.plotting import (
    GREEN,
    VERMILION,
    Plot,
    add_top_legend,
    compute_error_bars,
    format_label,
    get_values,
    render_plot,
    set_plain_log_labels,
)
from smoothmark_audit.report.tables import MEASURES
from smoothmark_audit.results.metrics import InferenceResult, SourceResult
from smoothmark_audit.results.model import Results

NORMALIZATION_LABELS = {"standard": "standard score", "rank": "rank"}
SWEEPS = {"delta": ("δ", ("auc", "ppr", "perplexity")), "offset": ("Offset", ("excess_z", "z", "kl"))}
LINEAR_AXIS_QUERIES = 100  # The query axis is linear below this value, so that it can show 0.


def plot_scenario(results: Results, index: int, suffix: str) -> Iterator[Plot]:
    """Yield the plots of the scenario at `index`. `suffix` is appended to their file names."""
    sources = results.get_scenario_sources(index)
    for measure in ("excess_z", "kl") if any("excess_z" in source.intervals for source in sources) else ("z",):
        if len(plotted_sources := [source for source in sources if measure in source.intervals]) > 1:
            caption = f"{MEASURES[measure].title} against queries. A hollow point's queries were computed, not sent."
            yield render_plot(
                f"{measure}-against-queries{suffix}", caption, partial(_plot_against_queries, plotted_sources, measure)
            )
    for measure in ("z", "perplexity", "oracle_perplexity"):
        if len(plotted_sources := [source for source in sources if source.per_text.get(measure)]) > 2:
            caption = f"{MEASURES[measure].title} of each text."
            yield render_plot(
                f"{measure}-of-each-text{suffix}", caption, partial(_plot_distribution, plotted_sources, measure)
            )
    if inference := results.settings[index].inference:
        caption = (
            f"Equation 3's score for green and red tokens, from {inference.tokens:,} tokens and "
            f"{inference.prefixes[-1]:,} prefixes."
        )
        yield render_plot(f"inference-scores{suffix}", caption, partial(_plot_score_histogram, inference))
        yield render_plot(
            f"inference-roc{suffix}",
            "How well that score separates green from red tokens (its ROC curve).",
            partial(_plot_roc, inference),
        )
        yield render_plot(
            f"inference-auc{suffix}",
            "The area under that curve (AUC), by the number of prefixes.",
            partial(_plot_auc_curve, inference),
        )


def plot_sweeps(results: Results) -> Iterator[Plot]:
    """Yield a plot of each measure against δ or the offset, if one watermark's scenarios differ in it."""
    if len({scenario.watermark for scenario in results.settings}) > 1:  # A line would join different schemes.
        return
    for parameter, (title, measures) in SWEEPS.items():
        points = [(getattr(results.settings[source.setting], parameter), source) for source in results.sources]
        for measure in measures:
            valid_points = [(x, source) for x, source in points if x is not None and measure in source.intervals]
            if len({x for x, _ in valid_points}) > 1:
                plot_function = partial(_plot_sweep, sorted(valid_points, key=lambda point: point[0]), title, measure)
                yield render_plot(
                    f"{measure}-against-{parameter}", f"{MEASURES[measure].title} against {title}.", plot_function
                )


def _plot_against_queries(sources: Sequence[SourceResult], measure: str, axes: Axes) -> None:
    for source in sources:
        estimate, face_color = source.intervals[measure], "white" if source.queries_computed else None
        axes.errorbar(
            source.queries,
            estimate.value,
            compute_error_bars([estimate]),
            fmt="o",
            mfc=face_color,
            label=format_label(source.name),
        )
    axes.axhline(0, color="#cccccc", linewidth=0.8, zorder=0)
    axes.set_xscale("symlog", linthresh=LINEAR_AXIS_QUERIES)
    set_plain_log_labels(axes.xaxis, [0, 1])
    max_queries = max(LINEAR_AXIS_QUERIES, *(source.queries for source in sources))
    axes.set(xlabel="Queries", ylabel=MEASURES[measure].title, xlim=(-LINEAR_AXIS_QUERIES / 2, 4 * max_queries))
    add_top_legend(axes)


def _plot_distribution(sources: Sequence[SourceResult], measure: str, axes: Axes) -> None:
    for row, source in enumerate(sources):
        values = source.per_text[measure]
        axes.scatter(values, row + np.linspace(-0.2, 0.2, len(values)), 12, alpha=0.75, linewidths=0)
        axes.plot([np.median(values)] * 2, [row - 0.35, row + 0.35], color="black", linewidth=1)
    if measure != "z":
        axes.set_xscale("log")
        set_plain_log_labels(axes.xaxis, [value for source in sources for value in source.per_text[measure]])
    axes.set_yticks(range(len(sources)), [format_label(source.name) for source in sources])
    axes.invert_yaxis()
    axes.set_xlabel(MEASURES[measure].title)


def _plot_score_histogram(inference: InferenceResult, axes: Axes) -> None:
    histogram = inference.histogram
    for name, counts, color in (("red", histogram.red, VERMILION), ("green", histogram.green, GREEN)):
        axes.stairs(counts, histogram.edges, fill=True, alpha=0.6, color=color, label=name)
    axes.set(xlabel="Inference score", ylabel="Tokens")
    axes.legend()


def _plot_roc(inference: InferenceResult, axes: Axes) -> None:
    for normalization, rates in inference.roc.items():
        axes.plot(
            *rates, label=f"{NORMALIZATION_LABELS[normalization]}, AUC {inference.auc[normalization][-1].value:.3f}"
        )
    axes.set(xlabel="Red tokens classified as green", ylabel="Green tokens classified as green")
    axes.legend(loc="lower right")


def _plot_auc_curve(inference: InferenceResult, axes: Axes) -> None:
    for normalization, estimates in inference.auc.items():
        axes.errorbar(
            inference.prefixes,
            get_values(estimates),
            compute_error_bars(estimates),
            fmt="o-",
            label=NORMALIZATION_LABELS[normalization],
        )
    axes.set(xscale="log", xlabel="Prefixes", ylabel="AUC")
    set_plain_log_labels(axes.xaxis, inference.prefixes)
    axes.legend(loc="lower right")


def _plot_sweep(points: Sequence[tuple[float, SourceResult]], title: str, measure: str, axes: Axes) -> None:
    for name in dict.fromkeys(source.name for _, source in points):
        x_values, estimates = zip(
            *((x, source.intervals[measure]) for x, source in points if source.name == name), strict=True
        )
        axes.errorbar(
            x_values, get_values(estimates), compute_error_bars(estimates), fmt="o-", label=format_label(name)
        )
    axes.set(xlabel=title, ylabel=MEASURES[measure].title)
    axes.legend()
