"""Open a training log, whichever kind of file it is, and read its cells.

CSV, JSON Lines, a JSON list, Hugging Face's `trainer_state.json` and Parquet all become a
`LogFile`. It yields the cells as they were stored, and `series.py` turns them into numbers.
"""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stuckat.core.errors import TableError
from stuckat.core.files.tables import Header, all_rows_under, guess_header
from stuckat.core.files.text import read_text, text_lines
from stuckat.core.workers.progress import print_status

MAX_BYTES, MAX_ROWS = 1 << 30, 2_000_000
_MAX_DOCUMENT_BYTES = 1 << 27  # A larger JSON file is not parsed as one document.
_MAX_KEYS = 100_000
_EMPTY_SPELLINGS = ("", "-", "na", "n/a", "#n/a", "null", "none")

Rows = Iterator[tuple[int, Sequence[Any]]]  # Each row's number, with its cells.


class Layout(NamedTuple):
    """Which columns have a value in one row, and which have an empty cell.

    A key that a JSON record lacks is in neither set, and nor is the rest of an unfinished line.

    Attributes:
        filled: The names of the columns with a value.
        empty: The names of the columns with an empty cell.
    """

    filled: frozenset[str]
    empty: frozenset[str]


def is_empty(cell: Any) -> bool:
    """Tell whether a cell is null, blank, or a spelling of "no value" such as `NA`."""
    return cell is None or (isinstance(cell, str) and cell.strip().casefold() in _EMPTY_SPELLINGS)


def _layout(cells: Iterable[tuple[str, Any]]) -> Layout:
    filled: list[str] = []
    empty: list[str] = []
    for name, cell in cells:
        (empty if is_empty(cell) else filled).append(name)
    return Layout(frozenset(filled), frozenset(empty))


@dataclass(frozen=True, slots=True)
class LogFile:
    """An open log, whose rows can be read any number of times.

    Attributes:
        path: The file.
        names: Its columns. A nested key is written as `train.loss`.
        rows: Takes the names of some columns, and yields each row's cells in those columns.
        layouts: Yields the number and the `Layout` of every row.
        row_word: What error messages call a row of this file: "line", "row" or "record".
        separator: The character between the cells of a CSV file, or None for other kinds.
    """

    path: Path
    names: list[str]
    rows: Callable[[Sequence[str]], Rows]
    layouts: Callable[[], Iterator[tuple[int, Layout]]]
    row_word: str
    separator: str | None = None

    def locate(self, number: int) -> str:
        """Name the file and the row with this number, to begin an error message."""
        return f"{self.path}, {self.row_word} {number}"


def _open_parquet(path: Path) -> LogFile:
    damaged = TableError(f"{path} is a damaged or unfinished Parquet file")

    def rows(names: Sequence[str]) -> Rows:
        try:
            columns = [pq.read_table(path, columns=[name])[0].to_pylist() for name in names]
            yield from enumerate(zip(*columns, strict=True), 1)
        except (pa.ArrowException, OSError):
            raise damaged from None

    def layouts() -> Iterator[tuple[int, Layout]]:
        try:
            columns = (pq.read_table(path, columns=[name])[0] for name in names)
            has_value = np.column_stack([column.is_valid().to_numpy() for column in columns])
        except (pa.ArrowException, OSError):
            raise damaged from None
        for number, row in enumerate(has_value, 1):
            filled = frozenset(itertools.compress(names, row))
            yield number, Layout(filled, frozenset(names) - filled)

    try:
        with pq.ParquetFile(path) as file:
            no_rows, count = file.schema_arrow.empty_table(), file.metadata.num_rows
    except (pa.ArrowException, OSError):
        raise damaged from None
    check_rows(path, count)
    while any(map(pa.types.is_struct, no_rows.schema.types)):
        no_rows = no_rows.flatten()
    names = no_rows.column_names
    if len(set(names)) < len(names):
        raise TableError(f"{path} has two columns with the same name")
    return LogFile(path, names, rows, layouts, "row")


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a record's nested dictionaries, so that a value gets a name such as `train.loss`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        nested = isinstance(value, dict)
        flat |= _flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _open_records(
    path: Path, records: Callable[[], Iterator[tuple[int, dict[str, Any]]]], row_word: str
) -> LogFile:
    """Open a log of JSON records. Its columns are all the keys that any record has."""

    def rows(names: Sequence[str]) -> Rows:
        return ((number, [record.get(name) for name in names]) for number, record in records())

    def layouts() -> Iterator[tuple[int, Layout]]:
        return ((number, _layout(record.items())) for number, record in records())

    names: dict[str, None] = {}
    for number, record in records():
        names |= dict.fromkeys(record)
        check_rows(path, number)
        if len(names) > _MAX_KEYS:
            raise TableError(f"{path} has over {_MAX_KEYS:,} keys; use the same keys at every step")
    return LogFile(path, list(names), rows, layouts, row_word)


def _open_json_lines(path: Path) -> LogFile:
    """Open a log with one JSON object a line. The last line may still be being written."""
    cut_short: set[int] = set()

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text_lines(path, TableError), start=1):
            if not line.strip():
                continue
            try:
                yield number, _flattened(json.loads(line))
            except (ValueError, AttributeError, RecursionError):
                if line.endswith("\n") or number == 1:
                    raise TableError(f"{path}, line {number}: not a JSON object") from None
                cut_short.add(number)

    file = _open_records(path, records, "line")
    if cut_short:
        print_status(f"{path}: the last line is cut short, and is left out")
    return file


def _open_json_document(path: Path) -> LogFile | None:
    """Open a JSON list of records or a `trainer_state.json`, or return None if it is neither."""
    if path.stat().st_size > _MAX_DOCUMENT_BYTES:
        return None
    try:
        document = json.loads(read_text(path, TableError))
        entries = document if isinstance(document, list) else document["log_history"]
        records = [_flattened(entry) for entry in entries]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return _open_records(path, lambda: enumerate(records, start=1), "record")


def _csv_layouts(path: Path, header: Header) -> Iterator[tuple[int, Layout]]:
    """Yield the layout of each row of a CSV file.

    If the file does not end in a newline, its last row may still be being written. The cells that
    this row lacks then do not count as empty.
    """
    names = [name for name, count in Counter(header.names).items() if count == 1]
    is_finished = all(line.endswith("\n") for line in text_lines(path, TableError))
    rows = itertools.chain(all_rows_under(path, header, names), [None])
    for row, next_row in itertools.pairwise(rows):
        assert row is not None
        number, cells = row
        layout = _layout(zip(names, cells, strict=True))
        if next_row is None and not is_finished:
            layout = layout._replace(empty=frozenset())
        yield number, layout


def check_rows(path: Path, count: int) -> None:
    """Refuse the log at `path` if `count`, its number of rows so far, is over the limit."""
    if count > MAX_ROWS:
        raise TableError(f"{path} has over {MAX_ROWS:,} rows; split it, or keep every tenth")


def open_log(path: Path) -> LogFile:
    """Open the log at `path`, and work out its format, mainly from its contents.

    Raises:
        TableError: The file is empty, compressed, damaged, too large, or not a regular file.
    """
    if not path.is_file():
        raise TableError(f"{path} is not a plain file; a log is read twice, so save it first")
    if path.stat().st_size > MAX_BYTES:
        raise TableError(f"{path} is over 1 GiB; keep only the columns to watch")
    with path.open("rb") as raw:
        start = raw.read(4)
        raw.seek(max(path.stat().st_size - 1, 0))
        ends_in_a_digit = raw.read(1).isdigit()
    if start == b"PAR1":
        return _open_parquet(path)
    if start.startswith(b"\x1f\x8b"):
        raise TableError(f"{path} is compressed; run gunzip on it first")
    first_line = next(filter(str.strip, text_lines(path, TableError)), "").strip()
    if not first_line:
        raise TableError(f"{path} is empty")
    may_be_document = (
        path.suffix.lower() == ".json" or first_line.startswith("[") or first_line == "{"
    )
    if may_be_document and (document := _open_json_document(path)):
        return document
    if first_line.startswith("{") or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _open_json_lines(path)
    header = guess_header(path)
    names = list(filter(None, header.names))
    if ends_in_a_digit:
        print_status(
            f"{path}: the last line has no line end; if the log is still being written, its last "
            "value may be cut short"
        )
    rows = functools.partial(all_rows_under, path, header)
    layouts = functools.partial(_csv_layouts, path, header)
    return LogFile(path, names, rows, layouts, "line", header.separator)
