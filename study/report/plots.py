"""Draw a faulty run's curves beside those of its clean twin and its nudged twins.

The *clean twin* is the same training without the fault. The *nudged twins* have no fault either,
but each of their weights was moved by one ulp. A run's *distance* is how far its weights are from
the clean twin's, as a share of their norm.

`run_figure` is the curves.png of `stuckat train`, and `example_figure` is one of the small pictures
in a study's report.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from numpy.typing import NDArray

from stuckat.core.reports.plots import FAULTY, HEALTHY, MOST_POINTS, thinned
from stuckat.study.training.results import Result

_NUDGED = "#9aa3ab"
# The report draws one legend for all its pictures, in these colours.
COLOURS = {"faulty": FAULTY, "healthy": HEALTHY, "nudged": _NUDGED}
_LOG_SCALE_FROM = 3  # An axis is logarithmic if it must reach this many times the twin's peak.
_HEADROOM = 100  # An axis is cut off at this many times the twin's peak.


def _plot_column(axes: Axes, result: Result, column: str, **style: Any) -> None:
    steps, values = result.column("step"), result.column(column)
    logged = np.asarray(result.curves[column].is_valid())
    if logged.any():
        axes.plot(*thinned(steps[logged], values[logged]), linewidth=1, **style)


def _mark_along_the_top(axes: Axes, steps: NDArray[Any], marker: str, label: str) -> None:
    """Mark steps whose values cannot be drawn."""
    if len(steps):
        marks = steps[:: math.ceil(len(steps) / MOST_POINTS)]
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(marks, np.ones(len(marks)), marker, color=FAULTY, label=label, ms=5, **top)


def _logged_as_non_finite(result: Result, column: str) -> NDArray[Any]:
    """Mark the steps in which a `column` is NaN or Inf, but not those in which it has no value."""
    logged = np.asarray(result.curves[column].is_valid())
    marks: NDArray[Any] = logged & ~np.isfinite(result.column(column))
    return marks


def _plot_against_twin(axes: Axes, column: str, twin: Result, faulty: Result | None) -> None:
    _plot_column(axes, twin, column, color=HEALTHY, label="clean twin", zorder=3)
    if faulty is None:
        return
    _plot_column(axes, faulty, column, color=FAULTY, label="with the fault")
    steps, healthy = faulty.column("step"), twin.column(column)
    axes.axvline(steps[0], color="black", linestyle=":", linewidth=1, label="the fault starts")
    healthy, top = healthy[np.isfinite(healthy)], axes.get_ylim()[1]
    if len(healthy) and healthy.min() > 0 and top > _LOG_SCALE_FROM * healthy.max():
        axes.set_ylim(0.8 * healthy.min(), min(top, _HEADROOM * healthy.max()))
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    values = faulty.column(column)
    too_high = np.isfinite(values) & (values > axes.get_ylim()[1])
    _mark_along_the_top(axes, steps[_logged_as_non_finite(faulty, column)], "x", "not finite")
    _mark_along_the_top(axes, steps[too_high], "^", "off the scale")


def _plot_distances(axes: Axes, faulty: Result, nudged: Sequence[Result]) -> None:
    for twin in nudged:
        _plot_column(axes, twin, "distance", color=_NUDGED, label="nudged twins", marker=".", ms=3)
    _plot_column(axes, faulty, "distance", color=FAULTY, label="with the fault", marker=".", ms=4)
    axes.set_ylim(bottom=0)


def _style_axes(figure: Figure, steps: int) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.set_xlim(0, steps)
    figure.supxlabel("step", fontsize=9)


def run_figure(twin: Result, faulty: Result | None, nudged: Sequence[Result]) -> Figure:
    """Draw a run's loss, gradient norm, perplexity and distance from its twin, with a legend.

    Args:
        twin: The clean twin.
        faulty: The run with the fault, or None to draw only the healthy run.
        nudged: The nudged twins, whose distances are drawn for comparison.
    """
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    titles = {"loss": "loss", "grad_norm": "gradient norm", "perplexity": "held-out perplexity"}
    for axes, (column, title) in zip(panels, titles.items(), strict=False):
        _plot_against_twin(axes, column, twin, faulty)
        axes.set_title(title, fontsize=10)
    if faulty is None:
        panels[-1].remove()
    else:
        _plot_distances(panels[-1], faulty, nudged)
        panels[-1].set_title("relative distance from the clean twin's weights", fontsize=10)
    _style_axes(figure, len(twin.curves))
    legend: dict[str, Artist] = {}  # one line for each label, however many panels have it
    for axes in figure.axes:
        lines, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, lines, strict=True))
    style: dict[str, Any] = {"ncols": 6, "frameon": False, "fontsize": 9}
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", **style)
    return figure


def example_figure(twin: Result, faulty: Result, nudged: Sequence[Result]) -> Figure:
    """Draw two panels that fit a phone's screen: a run's loss, and below that its distance.

    The arguments are those of `run_figure`. The figure has no title and no legend.
    """
    figure = Figure(figsize=(3.3, 3.2), layout="constrained")
    loss, distance = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    _plot_against_twin(loss, "loss", twin, faulty)
    # A fault in the backward pass can crash a run whose every loss is finite. The figure has no
    # panels for the gradient norm and the perplexity, so their marks go on the loss's panel.
    for column in ("grad_norm", "perplexity"):
        steps = faulty.column("step")[_logged_as_non_finite(faulty, column)]
        _mark_along_the_top(loss, steps, "x", "not finite")
    _plot_distances(distance, faulty, nudged)
    loss.set_ylabel("loss", fontsize=9)
    distance.set_ylabel("distance", fontsize=9)
    _style_axes(figure, len(twin.curves))
    return figure
