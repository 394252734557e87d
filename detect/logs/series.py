"""Turn a log's cells into a series of numbers, by step, for each column to watch.

`read_log` finds the column of steps and the columns to watch by their names, and parses numbers as
a spreadsheet may have written them. Where a log could be read in two ways, it raises an error that
names the option to give, and does not guess. `scan.py` then runs detectors on each `Series`.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import TableError, join_names, unknown_name_error
from stuckat.core.files.numerals import decimal_marks, parse_number
from stuckat.detect.logs.empty_cells import final_nans, layouts_at, steps_left_empty
from stuckat.detect.logs.files import Layout, LogFile, check_rows, is_empty, open_log
from stuckat.detect.statistics.baseline import Floats

# These patterns match a column's name after `_words_of` has made it plain lower-case words.
_STEP_NAME = re.compile(r"(\w+ )?(global )?(steps?|iter|iteration)( num(ber)?)?|num updates")
_SIGNAL_NAME = re.compile(r"\b(loss|grad(ient)? ?norm|gnorm|moment|exp avg|m (mean|max))\b")
# A name that looks like a signal is still not watched if it matches this, as `eval_loss` does.
_EXCLUDED_NAME = re.compile(
    r"\b(scaler?|clean|eval|val|valid|validation|test|time|epoch)\b|(loss|norm) m(in|ax)$"
)
_TOTAL_LOSS_NAME = re.compile(r"((train(ing)?|total|lm) )*loss( step)?")
_LEARNING_RATE_NAME = re.compile(r"\b(lr|learning rate)\b")
_MAX_CLOSING_ROWS = 2  # A log may end with a summary and a last evaluation.
_SPREADSHEET_NANS = ("#num!", "#div/0!")
_STEP_LIMIT = 2**53  # Steps are read as floats, which are exact only below this.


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


def _words_of(name: str) -> str:
    """Split a name such as `train/gradNorm` into lower-case words: `train grad norm`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def metric_of(name: str) -> str:
    """Return a column's name as lower-case words, without the name of its run.

    Weights & Biases exports a column as `RUN - METRIC`.
    """
    return _words_of(name.rpartition(" - ")[2])


def _find_column(file: LogFile, name: str) -> str:
    """Return the column called `name`, ignoring case and punctuation if there is no exact match."""
    if name in file.names:
        return name
    alike = [column for column in file.names if _words_of(column) == _words_of(name)]
    if len(alike) != 1:
        raise TableError(f"{file.path}: {unknown_name_error('column', name, file.names)}")
    return alike[0]


def _step_column(file: LogFile, requested: str | None) -> str | None:
    """Return the column that numbers the steps, or None if the log has none."""
    if requested is not None:
        return _find_column(file, requested)
    matches = [name for name in file.names if _STEP_NAME.fullmatch(_words_of(name))]
    # Prefer a global step. In a log that has one, a plain `step` column counts the logger's calls,
    # or the steps within an epoch.
    global_steps = [name for name in matches if _words_of(name).endswith("global step")]
    plain_steps = [name for name in matches if _words_of(name) == "step"]
    matches = global_steps or plain_steps or matches
    if len(set(matches)) > 1:
        raise TableError(
            f"{file.path}: {join_names(matches)} may each count the steps; "
            "name one with --step-column"
        )
    return matches[0] if matches else None


def _watched_columns(file: LogFile, requested: Sequence[str], step: str | None) -> list[str]:
    """Return the requested columns, or else those named like a loss, a gradient norm or a moment.

    If none is named like that, and the log has only one column besides `step`, return that one.
    """
    if requested:
        return list(dict.fromkeys(_find_column(file, name) for name in requested))
    others = [name for name in file.names if name != step]
    signals = [
        name
        for name in others
        if _SIGNAL_NAME.search(metric_of(name)) and not _EXCLUDED_NAME.search(metric_of(name))
    ]
    if not signals and len(others) != 1:
        raise TableError(
            f"{file.path} has no column that is named as a training loss, a gradient norm or a "
            f"moment; choose from {join_names(file.names)} with --column"
        )
    return signals or others


def _decimal_mark(file: LogFile, columns: Sequence[Sequence[Any]]) -> str:
    """Work out the decimal mark from the cells, or raise an error if they leave it in doubt."""
    cells = [cell for cell in itertools.chain(*columns) if isinstance(cell, str)]
    marks = decimal_marks(cells)
    if len(marks) == 1:
        return next(iter(marks))
    if marks:
        raise TableError(
            f"{file.path} has both decimal marks, in {marks['.']!r} and {marks[',']!r}; use one"
        )
    # `1,234` could be a decimal or a thousand. With `;` between cells, so could `1.234`.
    doubtful_marks = ",." if file.separator == ";" else ","
    grouped = re.compile(rf"[+-]?\d+[{doubtful_marks}]\d{{3}}")
    if unclear := next(filter(grouped.fullmatch, cells), None):
        raise TableError(
            f"{file.path}: the mark in {unclear!r} may be for decimals or for thousands; say "
            "which mark is the decimal one with --decimal"
        )
    return "."


def _parse_cell(cell: Any, decimal_mark: str) -> float | None:
    """Return a cell's number, or None if the cell is empty."""
    if is_empty(cell):
        return None
    if not isinstance(cell, str):
        return float(cell)
    text = cell.strip().casefold()
    return math.nan if text in _SPREADSHEET_NANS else parse_number(text, decimal_mark)


def _parse_column(
    file: LogFile, name: str, row_numbers: Sequence[int], cells: Sequence[Any], decimal_mark: str
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return a column's values, and a mask of the rows that have one."""
    values, present = np.zeros(len(cells)), np.zeros(len(cells), np.bool_)
    for row, cell in enumerate(cells):
        try:
            value = _parse_cell(cell, decimal_mark)
            if value is not None:
                values[row], present[row] = value, True
        except (ValueError, TypeError, OverflowError):
            raise TableError(
                f"{file.locate(row_numbers[row])}: {name} is {str(cell)[:40]!r}, "
                "which is not a number"
            ) from None
    return values, present


def _without_filler(file: LogFile, name: str, values: Floats, nan_is_gap: bool | None) -> Any:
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


def _sorted_by_step(
    file: LogFile, name: str, row_numbers: NDArray[Any], steps: Floats, values: Floats
) -> tuple[NDArray[np.int64], Floats]:
    """Return the steps and values in order, without the rows that merely repeat another.

    Raises:
        TableError: A value has no valid step, or one step has two different values.
    """
    is_valid = (steps >= 0) & (steps < _STEP_LIMIT) & (steps == steps.round())
    bad = np.flatnonzero(~is_valid)
    if len(bad):
        raise TableError(
            f"{file.locate(row_numbers[bad[0]])}: {name} has no step that is a whole number, "
            "0 or more"
        )
    order = np.argsort(steps, kind="stable")
    row_numbers, steps, values = row_numbers[order], steps[order], values[order]
    repeats = np.flatnonzero(steps[1:] == steps[:-1]) + 1
    same_value = np.isclose(values[repeats], values[repeats - 1], rtol=0, atol=0, equal_nan=True)
    clashes = repeats[~same_value]
    if len(clashes):
        clash = clashes[0]
        raise TableError(
            f"{file.locate(row_numbers[clash])}: step {steps[clash]:.0f} has another {name} in "
            f"{file.row_word} {row_numbers[clash - 1]}. The log holds several runs or ranks, or a "
            "run that was resumed; keep one value for each step"
        )
    return np.delete(steps, repeats).astype(np.int64), np.delete(values, repeats)


def _is_total_loss(name: str) -> bool:
    return bool(_TOTAL_LOSS_NAME.fullmatch(metric_of(name)))


def _continues_alone(name: str, other: str) -> bool:
    """Tell whether a healthy log may go on with the column `other` after `name` has ended.

    That is so if `other` belongs to another training run, or is the total loss of which `name` is a
    part.
    """
    run, other_run = name.rpartition(" - ")[0], other.rpartition(" - ")[0]
    if run and other_run and run != other_run:
        return True
    return "loss" in metric_of(name) and not _is_total_loss(name) and _is_total_loss(other)


def _nans_at_the_end(
    name: str, logged: NDArray[np.int64], layouts: Sequence[Layout], steps: Floats, has_steps: bool
) -> NDArray[np.int64]:
    """Return the steps at the end of a log at which a column's empty cells stand for NaN.

    Args:
        name: The column.
        logged: The steps at which it has a value.
        layouts: Which columns each row fills.
        steps: The step of each row.
        has_steps: Whether the log has a column of steps.
    """
    empty = steps_left_empty(name, layouts, steps, functools.partial(_continues_alone, name))
    nans = final_nans(logged, empty)
    # A closing summary row also has empty cells, which are not NaN. If a log was cut down to a few
    # columns, that row may have lost the columns that mark it as a summary. It can still be
    # recognised by having no learning rate.
    last_with_value = next(row for row in reversed(layouts) if name in row.filled)
    lost = last_with_value.filled & layouts[-1].empty
    may_be_summary = not has_steps or any(
        _LEARNING_RATE_NAME.search(metric_of(other)) for other in lost
    )
    return nans[:0] if may_be_summary and len(nans) <= _MAX_CLOSING_ROWS else nans


def read_log(path: Path, options: LogOptions) -> list[Series]:
    """Read the columns to watch from a log.

    Args:
        path: A CSV, JSON, JSON Lines or Parquet file. If it has no column of steps, its rows are
            taken as steps 0, 1, 2 and so on.
        options: Which columns to read, and how.

    Returns:
        A series for each watched column.

    Raises:
        TableError: The log cannot be read, or could be read in more than one way.
    """
    file = open_log(path)
    step_column = _step_column(file, options.step_column)
    watched = _watched_columns(file, options.columns, step_column)
    names = list(dict.fromkeys([*watched, step_column] if step_column else watched))
    row_numbers: list[int] = []
    columns: list[list[Any]] = [[] for _ in names]
    for number, cells in file.rows(names):
        check_rows(path, len(row_numbers) + 1)
        if cells != names:  # A log that was appended to may repeat its header.
            row_numbers.append(number)
            for column, cell in zip(columns, cells, strict=True):
                column.append(cell)
    mark = options.decimal_mark or _decimal_mark(file, columns)
    parsed = {
        name: _parse_column(file, name, row_numbers, cells, mark)
        for name, cells in zip(names, columns, strict=True)
    }
    steps = np.arange(float(len(row_numbers)))
    if step_column is not None:
        step_values, has_step = parsed[step_column]
        steps = np.where(has_step, step_values, np.nan)
    last_step = int(steps[np.isfinite(steps)].max(initial=0))
    # Finding the layouts takes another pass over the file, so it is done only if needed.
    layouts = functools.cache(lambda: layouts_at(file, row_numbers))
    all_series = []
    for name in watched:
        values, present = parsed[name]
        rows = np.flatnonzero(present)
        rows = rows[_without_filler(file, name, values[rows], options.nan_is_gap)]
        logged, values = _sorted_by_step(
            file, name, np.array(row_numbers)[rows], steps[rows], values[rows]
        )
        nans = logged[:0]
        # A lone value is usually a summary. But if the total loss has a value only in the first
        # row, that means that the run diverged in its first update.
        is_series = len(logged) > 1 or (rows.tolist() == [0] and _is_total_loss(name))
        if is_series and logged[-1] < last_step and not options.nan_is_gap:
            nans = _nans_at_the_end(
                name, logged, layouts(), steps, has_steps=step_column is not None
            )
        all_series.append(
            Series(
                name=name,
                steps=np.append(logged, nans),
                values=np.append(values, np.full(len(nans), np.nan)),
                last_step=last_step,
                step_column=step_column,
                empty_from=int(nans[0]) if len(nans) else None,
            )
        )
    if not any(len(series.values) for series in all_series):
        raise TableError(f"{path} has no values of {join_names(watched)}")
    if options.columns:
        return all_series
    # Leave out a column with one value, such as `train_loss` in the Trainer's closing summary.
    return [series for series in all_series if len(series.values) != 1] or all_series
