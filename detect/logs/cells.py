"""An open log, as every reader returns it, and the parsing of its cells.

A log may have millions of rows, so a column is one Arrow array and is parsed as a whole. Python
sees only the cells that are not plain numbers, such as `1 234,5` or `#NUM!`.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import TableError
from stuckat.core.files.numerals import decimal_marks, parse_number
from stuckat.core.workers.parallel import Advance
from stuckat.core.workers.progress import progress
from stuckat.detect.statistics.baseline import Floats

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Item = TypeVar("Item")

TEXT = pa.large_string()
STEP_LIMIT = 2**53  # Steps are read as floats, which are exact only below this.
_BATCH_ROWS = 1 << 15
_QUICK_BYTES = 1 << 24  # Less text than this is read too quickly to need a progress bar.
_EMPTY_SPELLINGS = ("", "-", "na", "n/a", "#n/a", "null", "none")
_SPREADSHEET_NANS = ("#num!", "#div/0!")
_PLAIN_NUMBER = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)$"


class Column(NamedTuple):
    """The cells of one column.

    A row that lacks the column, as a JSON record may lack a key, is not listed. That differs from
    an empty cell, which may stand for NaN.

    Attributes:
        rows: The index of each row that has the column, in rising order.
        cells: An Arrow array with the cell in each of those rows. Text has the type `TEXT`, and no
            white space around it.
    """

    rows: Indices
    cells: Any

    def filled(self) -> Mask:
        """Mark the cells that are not null, blank, or a spelling of "no value" such as `NA`."""
        is_filled = self.cells.is_valid()
        if self.cells.type == TEXT:
            is_blank = pc.is_in(pc.ascii_lower(self.cells), pa.array(_EMPTY_SPELLINGS, TEXT))
            is_filled = pc.and_not(is_filled, is_blank)
        return as_mask(is_filled)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LogFile:
    """An open log.

    Attributes:
        path: The file, or the folder of a run's event files.
        names: Its columns. A nested key is written as `train.loss`.
        column: Returns the column with a given name.
        row_numbers: The number by which messages name each row, such as that of its line.
        row_word: What messages call a row of this file, such as "line" or "record".
        separator: The character between the cells of a CSV file, or None for other kinds.
        steps: The step of each row, if the format fixes it. Otherwise a column has to be found.
        step_name: What the format calls `steps`, or None if they only count the rows.
    """

    path: Path
    names: list[str]
    column: Callable[[str], Column]
    row_numbers: Indices
    row_word: str
    separator: str | None = None
    steps: Floats | None = None
    step_name: str | None = None

    def distinct_names(self) -> list[str]:
        """Return the names that only one column has. The others cannot be read."""
        return [name for name, count in Counter(self.names).items() if count == 1]

    def locate(self, row: int) -> str:
        """Name the file and the row with this index, to begin an error message."""
        return f"{self.path}, {self.row_word} {self.row_numbers[row]}"


def as_mask(flags: Any) -> Mask:
    """Turn an Arrow array of booleans into a mask, in which null is False."""
    return np.array(flags.fill_null(False), dtype=np.bool_)


def matches(cells: Any, pattern: str) -> Mask:
    """Mark the cells of an Arrow array in which a regular expression is found."""
    return as_mask(pc.match_substring_regex(cells, pattern))


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield lists of items, few enough that their Python objects take little memory."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        yield batch


def reading(
    path: Path, size: int, quick: int = _QUICK_BYTES
) -> contextlib.AbstractContextManager[Advance]:
    """Show the progress of reading `size` bytes, unless they are fewer than `quick`."""
    if size < quick:
        return contextlib.nullcontext(lambda amount: None)
    return progress(f"reading {path.name}", size)


def _first_matches(cells: Any, pattern: str, unless: str) -> list[str]:
    found = cells.filter(pc.match_substring_regex(cells, pattern))
    found = found.filter(pc.invert(pc.match_substring_regex(found, unless)))
    return list(found[:100].to_pylist())


def find_decimal_mark(file: LogFile, columns: Iterable[Column]) -> str:
    """Work out the decimal mark from the cells, or raise an error if they leave it in doubt."""
    texts = [column.cells for column in columns if column.cells.type == TEXT]
    cells = pa.chunked_array(texts, TEXT)
    # `1,234` could be a decimal or a thousand. With `;` between cells, so could `1.234`.
    doubtful_marks = ",." if file.separator == ";" else ","
    if not pc.any(pc.match_substring_regex(cells, f"[{doubtful_marks}]")).as_py():
        return "."
    # Only a cell in which a mark cannot be grouping thousands proves anything.
    marks = decimal_marks(
        cell
        for mark, other in (".,", ",.")
        for cell in _first_matches(
            cells, f"[{mark}]", rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?$"
        )
    )
    if len(marks) == 1:
        return next(iter(marks))
    if marks:
        raise TableError(
            f"{file.path} has both decimal marks, in {marks['.']!r} and {marks[',']!r}; use one"
        )
    if unclear := _first_matches(cells, rf"^[+-]?\d+[{doubtful_marks}]\d{{3}}$", "^$"):
        raise TableError(
            f"{file.path}: the mark in {unclear[0]!r} may be for decimals or for thousands; say "
            "which mark is the decimal one with --decimal"
        )
    return "."


def parse_column(
    file: LogFile, name: str, column: Column, decimal_mark: str
) -> tuple[Indices, Floats]:
    """Return the rows in which a column has a value, and those values.

    Raises:
        TableError: A cell is neither empty nor a number.
    """
    filled = column.filled()
    rows, cells = column.rows[filled], column.cells.filter(filled)
    if cells.type == pa.float64():
        return rows, np.array(cells)
    values, is_plain = np.zeros(len(rows)), np.zeros(len(rows), np.bool_)
    if cells.type == TEXT:
        respelled = cells
        if decimal_mark == ",":  # A point then groups thousands, and its cell is not plain.
            respelled = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
        is_plain = matches(respelled, _PLAIN_NUMBER)
        values[is_plain] = respelled.filter(is_plain).cast(pa.float64())
    for index, cell in zip(np.flatnonzero(~is_plain), cells.filter(~is_plain), strict=True):
        text = str(cell.as_py())
        try:
            is_error = text.casefold() in _SPREADSHEET_NANS
            values[index] = math.nan if is_error else parse_number(text, decimal_mark)
        except ValueError:
            raise TableError(
                f"{file.locate(rows[index])}: {name} is {text[:40]!r}, which is not a number"
            ) from None
    return rows, values
