"""Decide which value counts when a log has several for one step.

A run that is resumed from a checkpoint goes back to an earlier step. The attempt before it is then
abandoned from that step on, even where it got further than the new attempt has yet. A log that
mixes several ranks or runs also goes back, but no choice among its values would be right, so it is
refused. The two are told apart by how often the log goes back, and how far.
"""

from typing import NamedTuple

import numpy as np

from stuckat.core.errors import TableError
from stuckat.detect.logs.cells import Indices, LogFile, Mask
from stuckat.detect.statistics.baseline import Floats

# A run may go back to this many different steps, however close together, and still be one run.
_FEW_RESUMES = 2
# An attempt of this many values or fewer is one turn among ranks or runs, if most are so short.
_TURN_VALUES = 3


class Resumes(NamedTuple):
    """The places where a run was resumed.

    Attributes:
        steps: The first step of each new attempt, in the order of time.
        first_rows: The row in which each of them begins.
        rows_before: The row with the column's last value before each.
        abandoned: For each row of the log, whether a later attempt went back to or before its step.
    """

    steps: Indices
    first_rows: Indices
    rows_before: Indices
    abandoned: Mask


def _differ(first: Floats, second: Floats) -> Mask:
    differ: Mask = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return differ


def find_resumes(
    file: LogFile, name: str, rows: Indices, values: Floats, all_steps: Floats
) -> Resumes | None:
    """Find where a run was resumed, from one column. Return None if no step has two values.

    Args:
        file: The log.
        name: The column.
        rows: The rows in which it has a value, in rising order.
        values: Those values.
        all_steps: The step of every row of the log.

    Raises:
        TableError: The repeated steps come from several ranks or runs.
    """
    gaps = np.diff(all_steps[rows])
    if (gaps > 0).all():
        return None
    newest_first = (gaps < 0).sum() > 2 * (gaps > 0).sum()
    if newest_first:
        rows, values = rows[::-1], values[::-1]
    steps = all_steps[rows]

    # Pair each value with the one before it at the same step. If the two are equal, the later is
    # only a copy, as when every rank prints the same averaged loss.
    order = np.argsort(steps, kind="stable")
    is_repeat = np.diff(steps[order]) == 0
    earlier, later = order[:-1][is_repeat], order[1:][is_repeat]
    clashes = _differ(values[earlier], values[later])
    if not clashes.any():
        return None
    originals = np.setdiff1d(np.arange(len(rows)), later[~clashes], assume_unique=True)
    earlier, later = earlier[clashes], later[clashes]
    turns = np.flatnonzero(np.diff(steps[originals]) <= 0) + 1
    starts = originals[turns]

    distinct, counts = np.unique(steps, return_counts=True)
    clash_counts = counts[np.searchsorted(distinct, steps[later])]
    # If nearly every step has a row from each rank, a step that was run again has more than those.
    ranks_differ = clash_counts <= np.quantile(counts, 0.1, method="lower")
    takes_turns = len(np.unique(steps[starts])) > _FEW_RESUMES and (
        2 * len(np.unique(steps[later])) > len(distinct)
        or np.median(np.diff(turns)) <= _TURN_VALUES
    )
    # A job that fails before its first checkpoint also starts again, but it fails early.
    intervals = np.append(np.diff(steps), 0)[starts]
    restarts = starts[steps[starts] <= np.maximum(steps[0], intervals)]
    reached = steps[: restarts[-1]].max() if len(restarts) else -np.inf
    starts_again = 2 * (reached - steps[0]) > steps[-1] - steps[0]
    # Two values in a row for one step may as well be from two ranks, one of which is faulty.
    ranks_differ |= later == earlier + 1
    if takes_turns or ranks_differ.any() or starts_again:
        clash = int(ranks_differ.argmax())
        cause = (
            "The log starts again from its first step, so it holds several runs or ranks"
            if starts_again and not takes_turns
            else "The log interleaves several ranks or runs, whose values differ"
        )
        raise TableError(
            f"{file.locate(rows[later[clash]])}: step {steps[later[clash]]:.0f} has another {name} "
            f"in {file.row_word} {file.row_numbers[rows[earlier[clash]]]}. {cause}; keep only one "
            "run and one rank"
        )

    # For each row, the earliest step to which any later attempt goes back.
    limits = np.full(len(all_steps) + 1, np.inf)
    limits[len(all_steps) - 1 - rows[starts] if newest_first else rows[starts]] = steps[starts]
    limits = np.minimum.accumulate(limits[::-1])[::-1][1:]
    abandoned = all_steps >= (limits[::-1] if newest_first else limits)
    return Resumes(steps[starts].astype(np.int64), rows[starts], rows[starts - 1], abandoned)


def unanswered_nan(steps: Floats, values: Floats, reached: float, may_recover: bool) -> Indices:
    """Return the step at which an abandoned attempt broke, if the run has not got there again.

    Until it has, nothing shows that the resume cured the fault.

    Args:
        steps: The steps of a column's abandoned values.
        values: Those values.
        reached: The last step of the values that count.
        may_recover: Whether to excuse a NaN or an infinity that has finite values after it.

    Returns:
        An array with that step, or an empty one.
    """
    is_broken = ~np.isfinite(values)
    if may_recover:
        is_broken &= steps > steps[~is_broken].max(initial=-1)
    broken = steps[is_broken]
    # An attempt that stays broken broke only once: at the step that follows a finite value.
    known = np.unique(steps)
    previous = known[np.maximum(np.searchsorted(known, broken) - 1, 0)]
    onsets = broken[(previous == broken) | np.isin(previous, steps[~is_broken])]
    return np.sort(onsets[onsets > reached])[:1].astype(np.int64)
