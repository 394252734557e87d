"""Decide whether the empty cells at the end of a log's column stand for NaN.

pandas and many JSON writers log NaN as an empty cell, so a run that diverged shows a loss that
turns empty for good. But a cell is also empty when its value was simply not due, as in a row for an
evaluation. `series.py` uses these functions to tell the two cases apart, because only a NaN should
raise an alarm.

A row's *layout* says which of its columns have a value, and which are empty.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.detect.logs.files import Layout, LogFile
from stuckat.detect.statistics.baseline import Floats

Steps = NDArray[np.int64]

# A column may begin late in the log. So it also counts as usually filled if it has a value in most
# of the latest rows, of which we look at this many.
_RECENT_ROWS = 10


def layouts_at(file: LogFile, row_numbers: Sequence[int]) -> list[Layout]:
    """Return the layouts of the rows of `file` with these numbers.

    Equal layouts are the same object, which saves memory in a long log.
    """
    shared: dict[Layout, Layout] = {}
    by_number = {number: shared.setdefault(layout, layout) for number, layout in file.layouts()}
    return [by_number[number] for number in row_numbers]


def _filled_in_most(layouts: Sequence[Layout]) -> set[str]:
    """Return the columns that have a value in more than half of these rows."""
    rows = Counter[str]()
    for layout, count in Counter(layouts).items():
        rows.update(dict.fromkeys(layout.filled, count))
    return {name for name in rows if 2 * rows[name] > len(layouts)}


def steps_left_empty(
    name: str, layouts: Sequence[Layout], steps: Floats, continues_alone: Callable[[str], bool]
) -> Steps:
    """Return the steps of the rows that should have had a value in a column, but are empty there.

    The rows that do have a value in the column usually fill a certain set of columns. An empty row
    should have had a value if it fills no column outside that set. A row that fills another column
    is a different kind of row, such as an evaluation or a summary.

    Args:
        name: The column.
        layouts: Which columns each row fills.
        steps: The step of each row, or NaN for a row without one.
        continues_alone: Tells whether another column may go on in a healthy log after the column
            `name` has ended, as a column of another training run may. A row that fills such a
            column never counts.

    Returns:
        The distinct steps, in rising order.
    """
    with_value = [layouts[row] for row in np.argsort(steps) if name in layouts[row].filled]
    usual_columns = _filled_in_most(with_value) | _filled_in_most(with_value[-_RECENT_ROWS:])
    usual_columns = {other for other in usual_columns if not continues_alone(other)}
    lacking = {
        layout for layout in {*layouts} if name in layout.empty and layout.filled <= usual_columns
    }
    empty_steps = steps[[layout in lacking for layout in layouts]]
    return np.unique(empty_steps[np.abs(empty_steps) < 2**53]).astype(np.int64)


def final_nans(logged: Steps, empty: Steps) -> Steps:
    """Return the steps after a column's last value that should count as NaN.

    There are none unless the column has stopped for good, which means that it stays empty for more
    than twice as many rows as it ever did between two values. So one empty row is enough for a
    column that had no gap, and uneven spacing is not mistaken for an end. Of the empty rows, only
    those at the column's usual spacing are returned.

    Args:
        logged: The steps that have a value, in rising order. There must be at least one.
        empty: The steps from `steps_left_empty`.
    """
    empty = np.setdiff1d(empty, logged)
    gaps = np.diff(np.searchsorted(empty, logged))  # The number of empty rows between two values.
    after: Steps = empty[empty > logged[-1]]
    if not len(gaps):
        return after
    if len(after) <= 2 * gaps.max():
        return after[:0]
    usual_gap = int(np.median(gaps))
    due = after[usual_gap :: usual_gap + 1]
    # Also leave out a step that is closer to the last value than any two values were to each other.
    return due[np.searchsorted(due, logged[-1] + np.diff(logged).min()) :]
