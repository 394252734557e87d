"""Telling a NaN that was logged as an empty cell, as pandas does, from a value that was not due."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.detect.logs.files import Layout, LogFile
from stuckat.detect.statistics.baseline import Floats

Steps = NDArray[np.int64]

_RECENT = 10  # values


def layouts_at(file: LogFile, lines: Sequence[int]) -> list[Layout]:
    """Give the layout of each of these rows. Equal layouts are one object, to save memory."""
    shared: dict[Layout, Layout] = {}
    by_line = {number: shared.setdefault(layout, layout) for number, layout in file.layouts()}
    return [by_line[number] for number in lines]


def _filled_in_most(layouts: Sequence[Layout]) -> set[str]:
    rows = Counter[str]()
    for layout, count in Counter(layouts).items():
        rows.update(dict.fromkeys(layout.filled, count))
    return {name for name in rows if 2 * rows[name] > len(layouts)}


def steps_left_empty(
    name: str, layouts: Sequence[Layout], steps: Floats, outlives: Callable[[str], bool]
) -> Steps:
    """Give the steps of the rows that are like those with a value of a column, and lack the value.

    A row that fills a column which most rows with the value do not fill is of another kind, such as
    an evaluation or a summary.

    Args:
        name: The column.
        layouts: Of each row.
        steps: Of each row, or NaN if it has none.
        outlives: Tells whether another column goes on where this one has simply ended.
    """
    with_value = [layouts[at] for at in np.argsort(steps) if name in layouts[at].filled]
    # A column may have begun only lately.
    usual = _filled_in_most(with_value) | _filled_in_most(with_value[-_RECENT:])
    usual = {other for other in usual if not outlives(other)}
    lacking = {layout for layout in {*layouts} if name in layout.empty and layout.filled <= usual}
    found = steps[[layout in lacking for layout in layouts]]
    return np.unique(found[np.abs(found) < 2**53]).astype(np.int64)


def final_nans(logged: Steps, empty: Steps) -> Steps:
    """Give the steps after a column's last value at which one was due, if it has stopped for good.

    It has, if it stays empty for more than twice as many rows as it ever did between two values. So
    one row is enough for a column that had no gap, and uneven spacing is not mistaken for an end.

    Args:
        logged: The steps that have a value, rising; at least one.
        empty: The steps from `steps_left_empty`, rising.
    """
    empty = np.setdiff1d(empty, logged)
    gaps = np.diff(np.searchsorted(empty, logged))
    after: Steps = empty[empty > logged[-1]]
    if not len(gaps):
        return after
    if len(after) <= 2 * gaps.max():
        return after[:0]
    usual = int(np.median(gaps))
    due = after[usual :: usual + 1]
    return due[np.searchsorted(due, logged[-1] + np.diff(logged).min()) :]
