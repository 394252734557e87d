"""From a log's cells to a series for each watched column."""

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

from stuckat.core.errors import TableError, listed, unknown_name
from stuckat.core.files.numerals import decimal_marks, number_of
from stuckat.detect.logs.empty_cells import final_nans, layouts_at, steps_left_empty
from stuckat.detect.logs.files import Layout, LogFile, check_rows, is_empty, open_log
from stuckat.detect.statistics.baseline import Floats

_STEP = re.compile(r"(\w+ )?(global )?(steps?|iter|iteration)( num(ber)?)?|num updates")
_SIGNAL = re.compile(r"\b(loss|grad(ient)? ?norm|gnorm|moment|exp avg|m (mean|max))\b")
_OTHER = re.compile(
    r"\b(scaler?|clean|eval|val|valid|validation|test|time|epoch)\b|(loss|norm) m(in|ax)$"
)
_TOTAL_LOSS = re.compile(r"((train(ing)?|total|lm) )*loss( step)?")
_LEARNING_RATE = re.compile(r"\b(lr|learning rate)\b")
_MOST_CLOSING_ROWS = 2  # a summary, and a last evaluation
_SPREADSHEET_NANS = ("#num!", "#div/0!")
_LAST_STEP = 2**53


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """How to read a log. Whatever is None or empty is found from the file."""

    columns: Sequence[str] = ()
    step_column: str | None = None
    decimal_mark: str | None = None
    nan_is_gap: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Series:
    name: str
    steps: NDArray[np.int64]  # rising
    values: Floats
    last_step: int  # of the whole log
    step_column: str | None
    empty_from: int | None = None  # the step from which empty cells are taken for NaN


def words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def metric(name: str) -> str:
    """Leave out the run's name, which Weights & Biases puts before a dash."""
    return words(name.rpartition(" - ")[2])


def _named(file: LogFile, name: str) -> str:
    if name in file.names:
        return name
    if len(alike := [each for each in file.names if words(each) == words(name)]) != 1:
        raise TableError(f"{file.path}: {unknown_name('column', name, file.names)}")
    return alike[0]


def _step_column(file: LogFile, given: str | None) -> str | None:
    if given is not None:
        return _named(file, given)
    found = [each for each in file.names if _STEP.fullmatch(words(each))]
    # Beside a global step, a plain one counts the calls of a logger, or the steps of an epoch.
    best = [each for each in found if words(each).endswith("global step")]
    found = best or [each for each in found if words(each) == "step"] or found
    if len(set(found)) > 1:
        raise TableError(
            f"{file.path}: {listed(found)} may each count the steps; name one with --step-column"
        )
    return found[0] if found else None


def _watched(file: LogFile, given: Sequence[str], step: str | None) -> list[str]:
    if given:
        return list(dict.fromkeys(_named(file, each) for each in given))
    others = [each for each in file.names if each != step]
    found = [e for e in others if _SIGNAL.search(metric(e)) and not _OTHER.search(metric(e))]
    if not found and len(others) != 1:
        raise TableError(
            f"{file.path} has no column that is named as a training loss, a gradient norm or a "
            f"moment; choose from {listed(file.names)} with --column"
        )
    return found or others


def _decimal_mark(file: LogFile, columns: Sequence[Sequence[Any]]) -> str:
    cells = [cell for cell in itertools.chain(*columns) if isinstance(cell, str)]
    if len(marks := decimal_marks(cells)) == 1:
        return next(iter(marks))
    if marks:
        raise TableError(
            f"{file.path} has both decimal marks, in {marks['.']!r} and {marks[',']!r}; use one"
        )
    grouped = re.compile(rf"[+-]?\d+[{',.' if file.separator == ';' else ','}]\d{{3}}")
    if unclear := next(filter(grouped.fullmatch, cells), None):
        raise TableError(
            f"{file.path}: the mark in {unclear!r} may be for decimals or for thousands; say "
            "which mark is the decimal one with --decimal"
        )
    return "."


def _number(cell: Any, decimal_mark: str) -> float | None:
    if is_empty(cell):
        return None
    if not isinstance(cell, str):
        return float(cell)
    text = cell.strip().casefold()
    return math.nan if text in _SPREADSHEET_NANS else number_of(text, decimal_mark)


def _numbers(
    file: LogFile, name: str, lines: Sequence[int], cells: Sequence[Any], decimal_mark: str
) -> tuple[Floats, NDArray[np.bool_]]:
    """Give a column's values, and mark the rows that have one."""
    values, present = np.zeros(len(cells)), np.zeros(len(cells), np.bool_)
    for at, cell in enumerate(cells):
        try:
            if (value := _number(cell, decimal_mark)) is not None:
                values[at], present[at] = value, True
        except (ValueError, TypeError, OverflowError):
            raise TableError(
                f"{file.at(lines[at])}: {name} is {str(cell)[:40]!r}, which is not a number"
            ) from None
    return values, present


def _without_filler(file: LogFile, name: str, values: Floats, nan_is_gap: bool | None) -> Any:
    """Mark what is not a NaN that stands for "not logged"."""
    nans = np.isnan(values)
    within = np.trim_zeros(~nans, "b")
    if nan_is_gap is None and len(within) and (~within).sum() >= max(len(within) / 2, 5):
        raise TableError(
            f"{file.path}: {name} is NaN in most rows, and has numbers between them. Give "
            "--nan gap if NaN means that nothing was logged, or else --nan alarm"
        )
    return ~(nans & bool(nan_is_gap))


def _in_order(
    file: LogFile, name: str, lines: NDArray[Any], steps: Floats, values: Floats
) -> tuple[NDArray[np.int64], Floats]:
    """Sort by step, and drop the rows that only repeat another."""
    if len(
        bad := np.flatnonzero(~((steps >= 0) & (steps < _LAST_STEP) & (steps == steps.round())))
    ):
        raise TableError(
            f"{file.at(lines[bad[0]])}: {name} has no step that is a whole number, 0 or more"
        )
    order = np.argsort(steps, kind="stable")
    lines, steps, values = lines[order], steps[order], values[order]
    again = np.flatnonzero(steps[1:] == steps[:-1]) + 1
    alike = np.isclose(values[again], values[again - 1], rtol=0, atol=0, equal_nan=True)
    if len(clashes := again[~alike]):
        raise TableError(
            f"{file.at(lines[clashes[0]])}: step {steps[clashes[0]]:.0f} has another {name} in "
            f"{file.unit} {lines[clashes[0] - 1]}. The log holds several runs or ranks, or a run "
            "that was resumed; keep one value for each step"
        )
    return np.delete(steps, again).astype(np.int64), np.delete(values, again)


def _is_total_loss(name: str) -> bool:
    return bool(_TOTAL_LOSS.fullmatch(metric(name)))


def _outlives(name: str, other: str) -> bool:
    """Tell whether `other` is another run's column, or the total of which `name` is a part."""
    run, other_run = name.rpartition(" - ")[0], other.rpartition(" - ")[0]
    if run and other_run and run != other_run:
        return True
    return "loss" in metric(name) and not _is_total_loss(name) and _is_total_loss(other)


def _nans_at_the_end(
    name: str, logged: NDArray[np.int64], layouts: Sequence[Layout], steps: Floats, has_steps: bool
) -> NDArray[np.int64]:
    """Give the steps at a log's end whose empty cells in a column stand for NaN."""
    empty = steps_left_empty(name, layouts, steps, functools.partial(_outlives, name))
    nans = final_nans(logged, empty)
    # In a log that was cut down to a few columns, a summary has no column of its own to show it.
    lost = next(row for row in reversed(layouts) if name in row.filled).filled & layouts[-1].empty
    may_be_summary = not has_steps or any(_LEARNING_RATE.search(metric(other)) for other in lost)
    return nans[:0] if may_be_summary and len(nans) <= _MOST_CLOSING_ROWS else nans


def read_log(path: Path, reading: Reading) -> list[Series]:
    """Without a column of steps, the rows are steps 0, 1, 2 and so on."""
    file = open_log(path)
    step = _step_column(file, reading.step_column)
    watched = _watched(file, reading.columns, step)
    names = list(dict.fromkeys([*watched, *filter(None, [step])]))
    lines: list[int] = []
    columns: list[list[Any]] = [[] for _ in names]
    for number, cells in file.rows(names):
        check_rows(path, len(lines) + 1)
        if cells != names:  # a log that was appended to repeats its header
            lines.append(number)
            for column, cell in zip(columns, cells, strict=True):
                column.append(cell)
    mark = reading.decimal_mark or _decimal_mark(file, columns)
    read = {
        name: _numbers(file, name, lines, cells, mark)
        for name, cells in zip(names, columns, strict=True)
    }
    steps = np.arange(float(len(lines)))
    if step is not None:
        steps = np.where(read[step][1], read[step][0], np.nan)
    last = int(steps[np.isfinite(steps)].max(initial=0))
    layouts = functools.cache(lambda: layouts_at(file, lines))
    found = []
    for name in watched:
        values, present = read[name]
        kept = np.flatnonzero(present)
        kept = kept[_without_filler(file, name, values[kept], reading.nan_is_gap)]
        own, values = _in_order(file, name, np.array(lines)[kept], steps[kept], values[kept])
        nans = own[:0]
        # One value is no series, unless it is the loss of a run that diverged in its first update.
        is_series = len(own) > 1 or (kept.tolist() == [0] and _is_total_loss(name))
        if is_series and own[-1] < last and not reading.nan_is_gap:
            nans = _nans_at_the_end(name, own, layouts(), steps, has_steps=step is not None)
        found.append(
            Series(
                name=name,
                steps=np.append(own, nans),
                values=np.append(values, np.full(len(nans), np.nan)),
                last_step=last,
                step_column=step,
                empty_from=int(nans[0]) if len(nans) else None,
            )
        )
    if not any(len(each.values) for each in found):
        raise TableError(f"{path} has no values of {listed(watched)}")
    # A summary at the end of a log, such as the Trainer's `train_loss`, is no series.
    return found if reading.columns else [e for e in found if len(e.values) != 1] or found
