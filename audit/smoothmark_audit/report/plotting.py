"""The style and helpers of all plots. Each plot is a small separate figure, so that they stack on a narrow screen."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from smoothmark_audit.results.metrics import Estimate
from smoothmark_shared.progress import escape_terminal_text

# The colorblind-safe Okabe-Ito palette, with three more colors for long legends.
BLUE, ORANGE, VERMILION, GREEN, GRAY = "#0072b2", "#e69f00", "#d55e00", "#009e73", "#8a929a"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, "#cc79a7", "#56b4e9", "#333333", GRAY, "#882255", "#999933")
FIGURE_SIZE_INCHES = (4.6, 3.2)
ROW_INCHES, MARGIN_INCHES = 0.24, 0.9
STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.markersize": 4.5,
    "text.parse_math": False,  # Labels contain user-provided names.
    "svg.hashsalt": "smoothmark",
    "pdf.fonttype": 42,  # TrueType fonts, which journals require.
}
MAX_LABEL_LENGTH = 28  # In characters. A longer label leaves too little width for the axes.
MAX_MINOR_LABEL_RATIO = 40  # A log axis with a larger ratio of maximum to minimum is labeled only at powers of ten.


@dataclass(frozen=True)
class Plot:
    name: str  # The file name, without an extension.
    caption: str
    svg: bytes
    pdf: bytes


def render_plot(name: str, caption: str, plot_function: Callable[[Axes], None], row_count: int = 0) -> Plot:
    """Call `plot_function` on new axes, and return the figure as SVG and PDF, without timestamps.

    A plot with `row_count` labeled rows is made tall enough for their labels.
    """
    width, height = FIGURE_SIZE_INCHES
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, max(height, MARGIN_INCHES + ROW_INCHES * row_count)), layout="constrained")
        plot_function(figure.subplots())
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        figure.set_layout_engine("none")  # Reuse the layout that was computed for the SVG.
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return Plot(name, caption, svg.getvalue(), pdf.getvalue())


def format_label(name: str) -> str:
    """Truncate `name` and escape its control characters, which would make the SVG invalid XML."""
    return escape_terminal_text(name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…")


def get_values(estimates: Sequence[Estimate]) -> list[float]:
    return [estimate.value for estimate in estimates]


def compute_error_bars(estimates: Sequence[Estimate]) -> np.ndarray:
    """Return the [2, estimate] distances from each value to the lower and upper bounds of its interval."""
    bounds = [
        [estimate.value if bound is None else bound for bound in (estimate.low, estimate.high)]
        for estimate in estimates
    ]
    return np.abs(np.array(bounds).T - get_values(estimates))


def add_top_legend(axes: Axes, column_count: int = 3) -> None:
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=column_count, columnspacing=0.8, handletextpad=0.3)


def set_plain_log_labels(axis: Axis, values: Sequence[float]) -> None:
    """Label a log axis that shows `values` in plain text, since the default labels are mathtext, which is disabled."""
    axis.set_major_formatter(EngFormatter(sep=""))
    if max(values) > MAX_MINOR_LABEL_RATIO * min(values):
        axis.set_minor_formatter(NullFormatter())
    else:
        axis.set_minor_locator(LogLocator(subs=(2, 3, 5)))
        axis.set_minor_formatter(EngFormatter(sep=""))
