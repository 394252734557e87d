"""Each watched column with its alarms, beside its detectors' scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stuckat.core.errors import OptionError
from stuckat.core.reports.plots import FAULTY, HEALTHY, thinned
from stuckat.detect.logs.scan import Scan

MOST_COLUMNS = 24
_HEADROOM = 3  # scores are shown up to so many times the threshold
_LARGEST = 1e100  # matplotlib overflows near the largest number


def _values(axes: Axes, scans: Sequence[Scan]) -> None:
    series = scans[0].series
    finite = np.isfinite(series.values)
    values = series.values[finite].clip(-_LARGEST, _LARGEST)
    for sign in (1, -1) if len(values) else ():
        steps, peaks = thinned(series.steps[finite], sign * values)
        axes.plot(steps, sign * peaks, color=HEALTHY, linewidth=0.8)
    if len(alarms := series.steps[np.any([each.alarming for each in scans], axis=0)]):
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(*thinned(alarms, np.ones(len(alarms))), "|", color=FAULTY, **top)
        axes.axvline(alarms[0], color=FAULTY, linestyle=":", linewidth=1)
    verdict = f"first alarm at step {alarms[0]}" if len(alarms) else "no alarm"
    axes.set_title(f"{series.name[:60]}: {verdict}", fontsize=10, parse_math=False)


def _scores(axes: Axes, scans: Sequence[Scan]) -> None:
    for each in scans:
        shares = np.minimum(each.scores / (each.detector.threshold or 1), _HEADROOM)
        shown = thinned(each.series.steps, shares) if len(shares) else (shares, shares)
        axes.plot(*shown, linewidth=0.8, label=each.detector.name)
    axes.axhline(1, color=FAULTY, linestyle="--", linewidth=1)
    axes.set_ylim(0, 1.02 * _HEADROOM)
    axes.set_title("score over its threshold", fontsize=10)
    axes.legend(loc="upper left", frameon=False, fontsize=8)


def alarms_figure(scans: Sequence[Scan]) -> Figure:
    names = list(dict.fromkeys(each.series.name for each in scans))
    if len(names) > MOST_COLUMNS:
        raise OptionError(f"a plot holds {MOST_COLUMNS} columns; choose some with --column")
    figure = Figure(figsize=(10, 0.4 + 2.2 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), 2, sharex=True, squeeze=False)
    for name, (left, right) in zip(names, panels, strict=True):
        own = [each for each in scans if each.series.name == name]
        _values(left, own)
        _scores(right, own)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    figure.supxlabel("step", fontsize=9)
    return figure
