"""Draw the figure for `stuckat detect --out`.

Each column of the log that was scanned gets a row of two panels: its values and alarms on the left,
and its detectors' scores on the right.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stuckat.core.errors import OptionError
from stuckat.core.reports.plots import FAULTY, HEALTHY, thinned
from stuckat.detect.logs.scan import ColumnScan

_MAX_COLUMNS = 24
_HEADROOM = 3  # Scores are shown up to this many times the threshold.
_LARGEST = 1e100  # Values are clipped to this, because matplotlib overflows on huge ones.


def _draw_values(axes: Axes, scans: Sequence[ColumnScan]) -> None:
    """Draw one column's values, with a mark at each step where any of its detectors alarms."""
    series = scans[0].series
    finite = np.isfinite(series.values)
    values = series.values[finite].clip(-_LARGEST, _LARGEST)
    if len(values):
        # `thinned` shortens a long series by keeping only its highs. To draw the lows too, we thin
        # the negated series as well.
        for sign in (1, -1):
            steps, peaks = thinned(series.steps[finite], sign * values)
            axes.plot(steps, sign * peaks, color=HEALTHY, linewidth=0.8)
    alarms = series.steps[np.any([scan.alarming for scan in scans], axis=0)]
    if len(alarms):
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(*thinned(alarms, np.ones(len(alarms))), "|", color=FAULTY, **top)
        axes.axvline(alarms[0], color=FAULTY, linestyle=":", linewidth=1)
    verdict = f"first alarm at step {alarms[0]}" if len(alarms) else "no alarm"
    axes.set_title(f"{series.name[:60]}: {verdict}", fontsize=10, parse_math=False)


def _draw_scores(axes: Axes, scans: Sequence[ColumnScan]) -> None:
    """Draw each detector's scores as multiples of its threshold, so that above 1 is an alarm."""
    for scan in scans:
        shares = np.minimum(scan.scores / (scan.detector.threshold or 1), _HEADROOM)
        shown = thinned(scan.series.steps, shares) if len(shares) else (shares, shares)
        axes.plot(*shown, linewidth=0.8, label=scan.detector.name)
    axes.axhline(1, color=FAULTY, linestyle="--", linewidth=1)
    axes.set_ylim(0, 1.02 * _HEADROOM)
    axes.set_title("score / threshold (above 1 is an alarm)", fontsize=10)
    axes.legend(loc="upper left", frameon=False, fontsize=8)


def alarms_figure(scans: Sequence[ColumnScan]) -> Figure:
    """Return a figure with a row of panels for each of the scanned columns."""
    names = list(dict.fromkeys(scan.series.name for scan in scans))
    if len(names) > _MAX_COLUMNS:
        raise OptionError(f"a plot holds at most {_MAX_COLUMNS} columns; choose some with --column")
    figure = Figure(figsize=(10, 0.4 + 2.2 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), 2, sharex=True, squeeze=False)
    for name, (left, right) in zip(names, panels, strict=True):
        column_scans = [scan for scan in scans if scan.series.name == name]
        _draw_values(left, column_scans)
        _draw_scores(right, column_scans)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    figure.supxlabel("step", fontsize=9)
    return figure
