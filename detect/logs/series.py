"""Turn a log's cells into a series of numbers, by step, for each column to watch.

`read_log` takes the column of steps and the columns to watch from `names.py`, and keeps one value
for each step. Where a log could be read in two ways, it raises an error that names the option to
give, and does not guess. `scan.py` then runs detectors on each `Series`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import TableError, join_names
from stuckat.detect.logs.cells import (
    STEP_LIMIT,
    Indices,
    LogFile,
    Mask,
    find_decimal_mark,
    parse_column,
)
from stuckat.detect.logs.empty_cells import final_nans, may_have_stopped, rows_left_empty
from stuckat.detect.logs.files import open_log
from stuckat.detect.logs.folders import RunLog, find_log
from stuckat.detect.logs.names import (
    EPOCH_NAME,
    LEARNING_RATE_NAME,
    NORM_NAME,
    SCALE_NAME,
    WRITER_NAME,
    continues_alone,
    find_step_column,
    is_loss,
    is_total_loss,
    metric_of,
    watched_columns,
    words_of,
)
from stuckat.detect.logs.resumes import Resumes, find_resumes, unanswered_nan
from stuckat.detect.logs.skipped_steps import skipped_by_scaler
from stuckat.detect.statistics.baseline import Floats

_MAX_CLOSING_ROWS = 2  # A log may end with a summary and a last evaluation.


@dataclass(frozen=True, slots=True, kw_only=True)
class LogOptions:
    """How to read a log. Any option that is None or empty is worked out from the file.

    Attributes:
        columns: The columns to watch.
        step_column: The column that numbers the steps.
        decimal_mark: "." or ",".
        nan_is_gap: True if NaN means that nothing was logged, and False if it is an alarm.
    """

    columns: Sequence[str] = ()
    step_column: str | None = None
    decimal_mark: str | None = None
    nan_is_gap: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Series:
    """The values of one column of a log.

    Attributes:
        name: The column's name.
        steps: The steps that have a value, in rising order.
        values: The value at each of those steps.
        last_step: The last step of the whole log, in any column.
        step_column: The column that gave the steps, or None if the rows were counted instead.
        empty_from: The step from which empty cells were taken for NaN, if any were.
        notes: Remarks for the user from reading the column, such as where the run was resumed.
    """

    name: str
    steps: NDArray[np.int64]
    values: Floats
    last_step: int
    step_column: str | None
    empty_from: int | None = None
    notes: Sequence[str] = ()


def _without_filler(file: LogFile, name: str, values: Floats, nan_is_gap: bool | None) -> Mask:
    """Return a mask of the values to keep. If `nan_is_gap`, NaN means "not logged" and is dropped.

    In a column that is mostly NaN, with numbers in between, the NaNs could be gaps or real values.
    If `nan_is_gap` is None, such a column raises an error that asks the user to choose.
    """
    nans = np.isnan(values)
    is_number = np.trim_zeros(~nans, "b")  # NaNs after the last number are not counted.
    if nan_is_gap is None and len(is_number) and (~is_number).sum() >= max(len(is_number) / 2, 5):
        raise TableError(
            f"{file.path}: {name} is NaN in most rows, and has numbers between them. Give "
            "--nan gap if NaN means that nothing was logged, or else --nan alarm"
        )
    return ~(nans & bool(nan_is_gap))


def _check_steps(file: LogFile, name: str, rows: Indices, steps: Floats) -> None:
    """Refuse a column if one of `rows`, in which it has a value, has no valid step."""
    is_valid = (steps >= 0) & (steps < STEP_LIMIT) & (steps == steps.round())
    if not is_valid.all():
        raise TableError(
            f"{file.locate(rows[is_valid.argmin()])}: {name} has no step that is a whole number, "
            "0 or more"
        )


def _check_one_writer(file: LogFile, name: str) -> None:
    """Refuse a log that repeats steps, if one of its columns names several ranks or runs."""
    for other in file.distinct_names():
        if WRITER_NAME.fullmatch(words_of(other)):
            column = file.column(other)
            if len(column.cells.filter(column.filled()).unique()) > 1:
                raise TableError(
                    f"{file.path} has several values of {name} for one step, and its column "
                    f"{other!r} names several ranks or runs; keep only one run and one rank"
                )


def _columns_named(
    file: LogFile, matches: Callable[[str], object], mark: str
) -> Iterator[tuple[Indices, Floats]]:
    """Yield the rows and values of each numeric column whose name matches, given a decimal mark."""
    for name in filter(lambda name: matches(metric_of(name)), file.distinct_names()):
        with suppress(TableError):  # The column may hold text, such as a schedule's name.
            yield parse_column(file, name, file.column(name), mark)


def _check_epochs(file: LogFile, resumes: Resumes, mark: str) -> None:
    """Refuse a log whose steps go back where its epoch rises, which no resumed run does."""
    for rows, values in _columns_named(file, EPOCH_NAME.fullmatch, mark):
        epochs = np.full(len(file.row_numbers), np.nan)
        epochs[rows] = values
        rises = epochs[resumes.first_rows] > epochs[resumes.rows_before]
        if rises.any():
            raise TableError(
                f"{file.locate(resumes.first_rows[rises][0])}: the steps start again in a new "
                "epoch; give --step-column with a column that counts through the whole run, or "
                "remove the column of steps"
            )


def _may_end_in_a_summary(file: LogFile, last_with_value: int) -> bool:
    """Tell whether the last row lacks a learning rate, which the row `last_with_value` has.

    A closing summary row has empty cells that are not NaN. If a log was cut down to a few columns,
    that row may have lost the columns that mark it as a summary. It can still be recognised so.
    """
    for name in file.distinct_names():
        if LEARNING_RATE_NAME.search(metric_of(name)):
            column = file.column(name)
            filled = column.filled()
            last_row = len(file.row_numbers) - 1
            if last_with_value in column.rows[filled] and last_row in column.rows[~filled]:
                return True
    return False


def _resume_notes(resumes: Resumes, steps: Floats, values: Floats, empty: Floats) -> list[str]:
    """Say where a run was resumed, given its abandoned steps and values, and those left empty."""
    places = join_names([str(step) for step in np.unique(resumes.steps)], 3)
    notes = [f"resumed at step {places}, which replaces {len(np.unique(steps)):,} earlier values"]
    broken = steps[~np.isfinite(values)]
    if len(broken):
        notes.append(f"an abandoned attempt was not finite at step {broken.min():.0f}")
    elif len(empty):
        notes.append(f"an abandoned attempt was empty, perhaps NaN, at step {empty.min():.0f}")
    return notes


def _series(
    file: LogFile,
    name: str,
    rows: Indices,
    values: Floats,
    steps: Floats,
    step_column: str | None,
    nan_is_gap: bool | None,
    mark: str,
) -> Series:
    """Keep one of a column's values for each step, and add the NaNs that were left empty.

    Args:
        file: The log.
        name: The column.
        rows: The rows in which it has a value.
        values: Those values.
        steps: The step of every row of the log, or NaN for a row without one.
        step_column: Where the steps come from, or None if the rows were counted.
        nan_is_gap: As in `LogOptions`.
        mark: The log's decimal mark.
    """
    keep = _without_filler(file, name, values, nan_is_gap)
    rows, values = rows[keep], values[keep]
    _check_steps(file, name, rows, steps[rows])
    # This reads every column of the log, so it is done only if needed.
    left_empty = functools.cache(
        lambda: rows_left_empty(file, name, steps, functools.partial(continues_alone, name))
    )
    counts, notes, unanswered = np.isfinite(steps), [], np.zeros(0, np.int64)
    if resumes := find_resumes(file, name, rows, values, steps):
        _check_one_writer(file, name)
        _check_epochs(file, resumes, mark)
        counts &= ~resumes.abandoned
        # Empty cells hint at a NaN only in a column that is otherwise full.
        empty = steps[left_empty()] if not (left_empty() & counts).any() else steps[:0]
        keep = counts[rows]
        lost_steps, lost_values = steps[rows[~keep]], values[~keep]
        notes = _resume_notes(resumes, lost_steps, lost_values, empty)
        if len(empty) > _MAX_CLOSING_ROWS and not nan_is_gap:
            lost_steps = np.append(lost_steps, empty)
            lost_values = np.append(lost_values, np.full(len(empty), np.nan))
        rows, values = rows[keep], values[keep]
        # A loss scaler makes a gradient norm overflow now and then.
        may_recover = bool(NORM_NAME.search(metric_of(name)))
        unanswered = unanswered_nan(lost_steps, lost_values, steps[rows].max(), may_recover)
        if len(unanswered):
            notes.append(f"that is an alarm until the run reaches step {unanswered[0]} again")
    logged, first = np.unique(steps[rows].astype(np.int64), return_index=True)
    last_step = int(steps[counts].max(initial=0))
    nans = logged[:0]
    # A lone value is usually a summary. But if the total loss has a value only in the first row,
    # that means that the run diverged in its first update.
    is_series = len(logged) > 1 or (rows[:2].tolist() == [0] and is_total_loss(name))
    if is_series and not nan_is_gap and may_have_stopped(logged, last_step):
        nans = final_nans(logged, np.unique(steps[left_empty() & counts]).astype(np.int64))
        if 0 < len(nans) <= _MAX_CLOSING_ROWS and (
            step_column is None or _may_end_in_a_summary(file, rows[-1])
        ):
            nans = nans[:0]
    added = np.union1d(nans, unanswered)
    places = np.searchsorted(logged, added)
    return Series(
        name=name,
        steps=np.insert(logged, places, added),
        values=np.insert(values[first], places, np.nan),
        last_step=last_step,
        step_column=step_column,
        empty_from=int(nans[0]) if len(nans) else None,
        notes=notes,
    )


def _without_skipped_steps(file: LogFile, series: Series, steps: Floats, mark: str) -> Series:
    """Leave out of a gradient norm the steps that a loss scaler skipped.

    `steps` holds the step of every row of the log, and `mark` is its decimal mark.
    """
    if not NORM_NAME.search(metric_of(series.name)) or np.isfinite(series.values).all():
        return series

    def columns_named(matches: Callable[[str], object]) -> Iterator[Floats]:
        for rows, values in _columns_named(file, matches, mark):
            has_norm = np.isin(steps[rows], series.steps)
            aligned = np.full(len(series.steps), np.nan)
            aligned[np.searchsorted(series.steps, steps[rows][has_norm])] = values[has_norm]
            yield aligned

    scales, rates = map(columns_named, (SCALE_NAME.fullmatch, LEARNING_RATE_NAME.search))
    skipped = skipped_by_scaler(series.steps, series.values, list(scales), list(rates))
    if not skipped.any():
        return series
    places = join_names([str(step) for step in series.steps[skipped]], 3)
    notes = [*series.notes, f"a loss scaler skipped step {places} (--nan alarm counts those too)"]
    return replace(
        series, steps=series.steps[~skipped], values=series.values[~skipped], notes=notes
    )


def _check_has_loss(file: LogFile, log: Sequence[Series]) -> None:
    """Refuse a log whose total loss is empty in every row, unless it has another loss."""
    if any(is_loss(series.name) and len(series.values) > 1 for series in log):
        return
    for series in log:
        name = series.name
        if is_total_loss(name) and not len(series.values) and len(file.column(name).rows):
            raise TableError(
                f"{file.path}: {name} is empty in every row, which is how many tools log NaN; if "
                "it was simply not logged, give --nan gap"
            )


def read_log(log: Path | RunLog, options: LogOptions) -> list[Series]:
    """Read the columns to watch from a log.

    Args:
        log: The file or the folder of one run, in any format that `docs/reference/logs.md` lists.
            If it has no steps, its rows are taken as steps 0, 1, 2 and so on.
        options: Which columns to read, and how.

    Returns:
        A series for each watched column.

    Raises:
        TableError: The log cannot be read, or could be read in more than one way.
    """
    file = open_log(*(find_log(log) if isinstance(log, Path) else log))
    step_column = find_step_column(file, options.step_column)
    watched = watched_columns(file, options.columns, step_column)
    columns = {name: file.column(name) for name in [*watched, step_column] if name is not None}
    mark = options.decimal_mark or find_decimal_mark(file, columns.values())
    parsed = {name: parse_column(file, name, column, mark) for name, column in columns.items()}
    count = len(file.row_numbers)
    steps = np.arange(float(count)) if file.steps is None else file.steps
    if step_column is not None:
        steps = np.full(count, np.nan)
        rows, values = parsed[step_column]
        steps[rows] = values
        # A row that is still being written may have its values and not yet its step.
        count -= file.separator is not None and count - 1 not in columns[step_column].rows[-1:]
    all_series = [
        _series(
            file,
            name,
            rows[rows < count],
            values[rows < count],
            steps,
            step_column or file.step_name,
            options.nan_is_gap,
            mark,
        )
        for name in watched
        for rows, values in [parsed[name]]
    ]
    if options.nan_is_gap is not False:
        all_series = [_without_skipped_steps(file, series, steps, mark) for series in all_series]
    if not any(len(series.values) for series in all_series):
        raise TableError(f"{file.path} has no values of {join_names(watched)}")
    if not options.nan_is_gap:
        _check_has_loss(file, all_series)
    if options.columns:
        return all_series
    # Leave out a column with one value, such as `train_loss` in the Trainer's closing summary.
    return [series for series in all_series if len(series.values) != 1] or all_series
