"""Read a log that is a CSV file.

`core/files/tables.py` finds the header, and defines how the rows below it are read. Its parser
takes one row at a time, so it is used only if a quoted cell spans lines or a quote is astray. In
most logs every line is a row, and Arrow splits those lines several times faster.
"""

import functools
import itertools
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import TableError
from stuckat.core.files.tables import Header, all_rows_under, guess_header
from stuckat.core.files.text import text_lines
from stuckat.core.workers.parallel import Advance
from stuckat.core.workers.progress import print_status
from stuckat.detect.logs.cells import (
    TEXT,
    Column,
    Indices,
    LogFile,
    as_mask,
    batches,
    matches,
    reading,
)

_ALIKE_ROWS = 20  # This many cells show how a column's numbers are written.
_FAR_FROM_AN_EXPONENT = re.compile(r"-?(?!0[.,]00)\d+[.,]\d+")
_SUMMARY_WORDS = ("total", "totals", "sum", "mean", "average")


class _Rows(NamedTuple):
    """Some rows: the number of each one's line, and an Arrow array with a list of its cells."""

    numbers: Indices
    cells: Any

    def column(self, index: int) -> Any:
        """Return the cell at `index` in each row, which is null in a row that is too short."""
        offsets = self.cells.offsets.to_numpy()
        return self.cells.values.take(
            pa.array(offsets[:-1] + index, mask=np.diff(offsets) <= index)
        )


def _split_quoted(lines: Any, separator: str) -> Any:
    """Split lines at the separators that are outside quotes. Each line must close its quotes."""
    _, offsets, text = lines.buffers()
    data = np.array(text).view(np.uint8)
    is_quoted = np.logical_xor.accumulate(data == ord('"'))
    data[(data == ord(separator)) & ~is_quoted] = 0  # `text_lines` lets no NUL of its own through.
    marked = pa.Array.from_buffers(TEXT, len(lines), [None, offsets, pa.py_buffer(data)])
    cells = pc.split_pattern(marked, "\0")
    return pa.ListArray.from_arrays(cells.offsets, pc.ascii_trim(cells.values, '" '))


def _split(batch: list[str], first_number: int, header: Header) -> _Rows | None:
    """Split lines into cells. Return None if they need the full parser."""
    separator, width = re.escape(header.separator), len(header.names)
    lines = pc.ascii_rtrim(pa.array(batch, TEXT), "\n")
    # Blank lines and comments are skipped, but a row of empty cells, such as `,,`, is kept.
    is_row = ~matches(lines, r'^\s*# |^("[,;\t| ]*"|[,;\t| ])*$')
    if header.separator != " " and not is_row.all():
        is_row |= matches(lines, rf'^ *({separator}|"")({separator}|""| )*$')
    numbers, lines = first_number + np.flatnonzero(is_row), lines.filter(is_row)
    cell = rf'([^"{separator}]*| *("[^"]*")+ *)'
    if header.separator == " ":
        cells = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    elif not matches(lines, '"').any():
        cells = pc.split_pattern(lines, header.separator)
    elif matches(lines, f"^{cell}({separator}{cell})*$").all():
        cells = _split_quoted(lines, header.separator)
    else:
        return None
    too_long = cells.filter(pc.greater(pc.list_value_length(cells), width))
    if len(too_long) and matches(pc.list_slice(too_long, width).flatten(), r"\S").any():
        return None
    return _Rows(numbers, cells)


def _split_rows(path: Path, header: Header, advance: Advance) -> tuple[list[_Rows] | None, str]:
    """Return the rows, or None if they need the full parser, and the file's last line."""
    parts: list[_Rows] | None = []
    number, last_line = header.line + 1, "\n"
    for batch in batches(itertools.islice(text_lines(path, TableError), header.line, None)):
        last_line = batch[-1]
        if not last_line.endswith("\n") and last_line.count('"') % 2:
            batch[-1] = last_line[: last_line.rindex('"')]  # A quoted cell is being written.
        if parts is not None and (rows := _split(batch, number, header)):
            parts.append(rows)
            advance(sum(map(len, batch)))
        else:
            parts = None
        number += len(batch)
    return parts, last_line


def _parsed_rows(path: Path, header: Header, advance: Advance) -> list[_Rows]:
    """Read the rows with the full parser, which also words the errors."""
    # The parser finds columns by name, and two may share one, so number them instead.
    numbered = header._replace(names=[str(index) for index in range(len(header.names))])
    parts = []
    for batch in batches(all_rows_under(path, numbered, numbered.names)):
        numbers, cells = zip(*batch, strict=True)
        parts.append(_Rows(np.array(numbers), pa.array(cells, pa.list_(TEXT))))
        advance(
            (pc.sum(pc.binary_length(parts[-1].cells.values)).as_py() or 0)
            + len(batch) * len(cells[0])
        )
    return parts


def _is_whole(cells: Any) -> bool:
    """Tell whether the last of a column's cells, at which the file ends, has all its digits.

    `7.16` may be the start of `7.16e-05`, so it counts only if it ends as the cells above it do.
    """
    *above, last = (cell or "" for cell in cells[-_ALIKE_ROWS - 1 :].to_pylist())
    if last.casefold().lstrip("+-") in ("nan", "inf", "infinity", "#num!", "#div/0!"):
        return True
    if len(above) < _ALIKE_ROWS:
        return False
    *endings, ending = (re.sub(r"\d", "0", cell.lstrip("+-0123456789")) for cell in (*above, last))
    if all(map(_FAR_FROM_AN_EXPONENT.fullmatch, (*above, last))):
        return len(ending) >= statistics.median(map(len, endings))
    return bool(ending) and set(endings) == {ending}


def open_csv(path: Path) -> LogFile:
    """Open a CSV file. If it has no final line end, its last row may still be being written.

    Raises:
        TableError: It has no header, a quote is left open, or a row has too many cells.
    """
    header = guess_header(path)
    with reading(path, path.stat().st_size) as advance:
        split, last_line = _split_rows(path, header, advance)
        parts = _parsed_rows(path, header, advance) if split is None else split
    parts = [part for part in parts if len(part.numbers)]
    numbers = np.concatenate([np.zeros(0, np.int64), *(part.numbers for part in parts)])

    @functools.cache
    def cells_at(index: int) -> Any:
        cells = pa.chunked_array([part.column(index) for part in parts], TEXT)
        return pc.utf8_trim_whitespace(cells.combine_chunks())

    # A log that was appended to may repeat its header.
    is_skipped = np.ones(len(numbers), np.bool_)
    for index, name in enumerate(header.names):
        if name and is_skipped.any():
            is_skipped &= as_mask(pc.equal(cells_at(index), name))
    labels = [str(cell).casefold() for cell in cells_at(0)[-2:].to_pylist()]
    if len(set(labels)) == 2 and labels[1] in _SUMMARY_WORDS:
        is_skipped[-1] = True
        print_status(f"{path}, line {numbers[-1]}: this row sums up the others, and is left out")
    rows = np.arange((~is_skipped).sum())

    written = len(header.names)  # how many cells of the last row are known to be whole
    if len(rows) and not is_skipped[-1] and re.fullmatch(r"(?!\s*# ).*\S.*", last_line):
        last_row = [cell.strip() for cell in parts[-1].cells[-1].as_py()]
        written = max((index + 1 for index, cell in enumerate(last_row) if cell), default=0)
        last_cell = last_line.rpartition(header.separator)[2]
        if written and last_cell and '"' not in last_cell and not _is_whole(cells_at(written - 1)):
            written -= 1
            print_status(
                f"{path}: the last line has no line end, so its last cell, "
                f"{last_row[written][:40]!r}, may be cut short and is left out"
            )
    counts = Counter(header.names)

    def column(name: str) -> Column:
        if counts[name] > 1:
            raise TableError(f"{path}, line {header.line}: two columns are named {name!r}")
        index = header.names.index(name)
        count = len(rows) - (index >= written)
        return Column(rows[:count], cells_at(index).filter(~is_skipped)[:count])

    return LogFile(
        path=path,
        names=list(filter(None, header.names)),
        column=column,
        row_numbers=numbers[~is_skipped],
        row_word="line",
        separator=header.separator,
    )
