"""Decide whether the empty cells at the end of a log's column stand for NaN.

pandas and many JSON writers log NaN as an empty cell, so a run that diverged shows a loss that
turns empty for good. But a cell is also empty when its value was simply not due, as in a row for an
evaluation. `series.py` uses these functions to tell the two cases apart, because only a NaN should
raise an alarm.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stuckat.detect.logs.cells import STEP_LIMIT, LogFile, Mask
from stuckat.detect.statistics.baseline import Floats

Steps = NDArray[np.int64]

# A column may begin late in the log. So it also counts as usually filled if it has a value in most
# of the latest rows, of which we look at this many.
_RECENT_ROWS = 10
# A column that has stopped may still have this many stray values, if it had so many before.
_MAX_STRAYS, _VALUES_BEFORE_STRAYS = 3, 20
_EMPTY_ROWS_PER_STRAY = 10  # It must be empty for this many times as long for each of them.


def rows_left_empty(
    file: LogFile, name: str, steps: Floats, continues_alone: Callable[[str], bool]
) -> Mask:
    """Mark the rows that should have had a value in a column, but are empty there.

    The rows that do have a value in the column usually fill a certain set of columns. An empty row
    should have had a value if it fills no column outside that set. A row that fills another column
    is a different kind of row, such as an evaluation or a summary.

    Args:
        file: The log.
        name: The column.
        steps: The step of each row, or NaN for a row without one, which is never marked.
        continues_alone: Tells whether another column may go on in a healthy log after the column
            `name` has ended, as a column of another training run may. A row that fills such a
            column never counts.
    """
    column = file.column(name)
    filled = column.filled()
    with_value = column.rows[filled]
    recent = with_value[np.argsort(steps[with_value], kind="stable")[-_RECENT_ROWS:]]
    lacking, has_value, is_recent = np.zeros((3, len(steps)), np.bool_)
    lacking[column.rows[~filled]], has_value[with_value], is_recent[recent] = True, True, True
    lacking &= np.abs(steps) < STEP_LIMIT
    for other in file.distinct_names() if lacking.any() else ():
        other_column = file.column(other)
        rows = other_column.rows[other_column.filled()]
        is_usual = 2 * has_value[rows].sum() > len(with_value) or 2 * is_recent[rows].sum() > len(
            recent
        )
        if not is_usual or continues_alone(other):
            lacking[rows] = False
    return lacking


def may_have_stopped(logged: Steps, last_step: int) -> bool:
    """Tell quickly whether `final_nans` could find any, given the steps that have a value."""
    return logged[-1] < last_step or len(set(np.diff(logged[-_MAX_STRAYS - 2 :]))) > 1


def final_nans(logged: Steps, empty: Steps) -> Steps:
    """Return the steps that should count as NaN, because a column has stopped for good.

    A few stray values after the stop do not undo it, unless they are evenly spaced, as when the
    column is logged more seldom from some step on.

    Args:
        logged: The steps that have a value, in rising order. There must be at least one.
        empty: The steps of the rows from `rows_left_empty`.
    """
    empty = np.setdiff1d(empty, logged)
    for count in range(min(_MAX_STRAYS, len(logged) - _VALUES_BEFORE_STRAYS), 0, -1):
        before, strays = logged[:-count], logged[-count:]
        nans = _nans_after(before, empty)
        is_even = count > 1 and np.ptp(np.diff(strays)) == 0
        if len(nans) > _EMPTY_ROWS_PER_STRAY * count and nans[0] < strays[0] and not is_even:
            return nans
        if is_even and len(nans) and nans[0] < strays[0]:
            break
    return _nans_after(logged, empty)


def _nans_after(logged: Steps, empty: Steps) -> Steps:
    """Return the steps after a column's last value that should count as NaN.

    There are none unless the column has stopped for good, which means that it stays empty for more
    than twice as many rows as it ever did between two values. So one empty row is enough for a
    column that had no gap, and uneven spacing is not mistaken for an end. Of the empty rows, only
    those at the column's usual spacing are returned.

    Args:
        logged: The steps that have a value, in rising order. There must be at least one.
        empty: The steps that were left empty, in rising order.
    """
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
