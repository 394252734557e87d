"""Curves of faulty runs beside their healthy twins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter
from numpy.typing import NDArray

from stuckat.core.reports.plots import FAULTY, HEALTHY, MOST_POINTS, thinned
from stuckat.study.training.results import Result

_NUDGED = "#9aa3ab"
_HEADROOM = 100  # a loss is shown up to so many times the healthy one's largest


def _curve(axes: Axes, result: Result, name: str, **style: Any) -> None:
    steps, values = result.column("step"), result.column(name)
    logged = np.asarray(result.curves[name].is_valid())
    if logged.any():
        axes.plot(*thinned(steps[logged], values[logged]), linewidth=1, **style)


def _along_the_top(axes: Axes, steps: NDArray[Any], marker: str, label: str) -> None:
    if len(steps):
        marks = steps[:: -(-len(steps) // MOST_POINTS)]
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(marks, np.ones(len(marks)), marker, color=FAULTY, label=label, ms=3, **top)


def _against_twin(axes: Axes, name: str, clean: Result, faulty: Result | None) -> None:
    _curve(axes, clean, name, color=HEALTHY, label="clean twin", zorder=3)
    if faulty is None:
        return
    _curve(axes, faulty, name, color=FAULTY, label="with the fault")
    steps, healthy = faulty.column("step"), clean.column(name)
    axes.axvline(steps[0], color="black", linestyle=":", linewidth=1, label="the fault starts")
    healthy = healthy[np.isfinite(healthy)]
    if len(healthy) and healthy.min() > 0 and axes.get_ylim()[1] > 3 * healthy.max():
        axes.set_ylim(0.8 * healthy.min(), min(axes.get_ylim()[1], _HEADROOM * healthy.max()))
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    logged, values = np.asarray(faulty.curves[name].is_valid()), faulty.column(name)
    finite = np.isfinite(values)
    _along_the_top(axes, steps[logged & ~finite], "x", "not finite")
    _along_the_top(axes, steps[finite & (values > axes.get_ylim()[1])], "^", "off the scale")


def _distances(axes: Axes, faulty: Result, nudged: Sequence[Result]) -> None:
    for each in nudged:
        _curve(axes, each, "distance", color=_NUDGED, label="nudged twins", marker=".", ms=3)
    _curve(axes, faulty, "distance", color=FAULTY, label="with the fault", marker=".", ms=4)
    axes.set_ylim(bottom=0)


def _finished(figure: Figure, steps: int) -> Figure:
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        handles |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.set_xlim(0, steps)
    figure.supxlabel("step", fontsize=9)
    figure.legend(
        handles.values(), handles, loc="outside upper center", ncols=6, frameon=False, fontsize=9
    )
    return figure


def run_figure(clean: Result, faulty: Result | None, nudged: Sequence[Result]) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    titles = {"loss": "loss", "grad_norm": "gradients' norm", "perplexity": "held-out perplexity"}
    for axes, (name, title) in zip(panels, titles.items(), strict=False):
        _against_twin(axes, name, clean, faulty)
        axes.set_title(title, fontsize=10)
    if faulty is None:
        panels[-1].remove()
    else:
        _distances(panels[-1], faulty, nudged)
        panels[-1].set_title("weights' distance from the twin's, over their norm", fontsize=10)
    return _finished(figure, len(clean.curves))


def examples_figure(runs: Mapping[str, tuple[Result, Result, Sequence[Result]]]) -> Figure:
    """Draw a column for each run, from its title, clean twin, own result and nudged twins."""
    figure = Figure(figsize=(1 + 3 * max(len(runs), 2), 4.4), layout="constrained")
    panels = figure.subplots(2, len(runs), squeeze=False, sharex=True)
    for (loss, distance), (title, (clean, faulty, nudged)) in zip(
        panels.T, runs.items(), strict=True
    ):
        _against_twin(loss, "loss", clean, faulty)
        _distances(distance, faulty, nudged)
        loss.set_title(title, fontsize=9, parse_math=False)
    panels[0, 0].set_ylabel("loss", fontsize=9)
    panels[1, 0].set_ylabel("weights' distance", fontsize=9)
    return _finished(figure, len(clean.curves))
