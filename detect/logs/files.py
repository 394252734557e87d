"""The cells of a log, whichever kind of file holds it."""

import functools
import heapq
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
from stuckat.core.files.tables import Header, guess_header, rows_under
from stuckat.core.files.text import read_text, text_lines
from stuckat.core.workers.progress import say

MAX_BYTES, MAX_ROWS = 1 << 30, 2_000_000
_MAX_DOCUMENT_BYTES = 1 << 27  # of JSON that is parsed whole
_MAX_KEYS = 100_000
_EMPTY = ("", "-", "na", "n/a", "#n/a", "null", "none")

Rows = Iterator[tuple[int, Sequence[Any]]]  # a row's number, and its cells


class Layout(NamedTuple):
    """Which columns have a value in a row, and which have an empty cell there.

    A key that a JSON record lacks is neither, and nor is the rest of an unfinished line.
    """

    filled: frozenset[str]
    empty: frozenset[str]


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().casefold() in _EMPTY)


def _layout(cells: Iterable[tuple[str, Any]]) -> Layout:
    filled: list[str] = []
    empty: list[str] = []
    for name, cell in cells:
        (empty if is_empty(cell) else filled).append(name)
    return Layout(frozenset(filled), frozenset(empty))


@dataclass(frozen=True, slots=True)
class LogFile:
    path: Path
    names: list[str]
    rows: Callable[[Sequence[str]], Rows]
    layouts: Callable[[], Iterator[tuple[int, Layout]]]  # of all rows, each with its number
    unit: str  # what the rows' numbers count
    separator: str | None = None

    def at(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


def _parquet(path: Path) -> LogFile:
    damaged = TableError(f"{path} is a damaged or unfinished Parquet file")

    def rows(names: Sequence[str]) -> Rows:
        try:
            columns = [pq.read_table(path, columns=[each])[0].to_pylist() for each in names]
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
            empty, count = file.schema_arrow.empty_table(), file.metadata.num_rows
    except (pa.ArrowException, OSError):
        raise damaged from None
    check_rows(path, count)
    while any(map(pa.types.is_struct, empty.schema.types)):
        empty = empty.flatten()
    if len(set(names := empty.column_names)) < empty.num_columns:
        raise TableError(f"{path} has two columns of one name")
    return LogFile(path, names, rows, layouts, "row")


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name a nested value as `train.loss`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _of_records(
    path: Path, records: Callable[[], Iterator[tuple[int, dict[str, Any]]]], unit: str
) -> LogFile:
    def rows(names: Sequence[str]) -> Rows:
        return ((number, [each.get(name) for name in names]) for number, each in records())

    def layouts() -> Iterator[tuple[int, Layout]]:
        return ((number, _layout(record.items())) for number, record in records())

    names: dict[str, None] = {}
    for number, record in records():
        names |= dict.fromkeys(record)
        check_rows(path, number)
        if len(names) > _MAX_KEYS:
            raise TableError(f"{path} has over {_MAX_KEYS:,} keys; give each step's the same ones")
    return LogFile(path, list(names), rows, layouts, unit)


def _json_lines(path: Path) -> LogFile:
    cut_short: set[int] = set()

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text_lines(path, TableError), start=1):
            if not line.strip():
                continue
            try:
                yield number, _flat(json.loads(line))
            except (ValueError, AttributeError, RecursionError):
                if line.endswith("\n") or number == 1:
                    raise TableError(f"{path}, line {number}: not a JSON object") from None
                cut_short.add(number)

    file = _of_records(path, records, "line")
    if cut_short:
        say(f"{path}: the last line is cut short, and is left out")
    return file


def _json_document(path: Path) -> LogFile | None:
    """Read a list of records, or the one in the `trainer_state.json` of Hugging Face."""
    if path.stat().st_size > _MAX_DOCUMENT_BYTES:
        return None
    try:
        document = json.loads(read_text(path, TableError))
        listed = document if isinstance(document, list) else document["log_history"]
        records = [_flat(each) for each in listed]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return _of_records(path, lambda: enumerate(records, start=1), "record")


def _csv_rows(path: Path, header: Header, names: Sequence[str]) -> Rows:
    """A line of empty cells is a row too: it is how a step looks whose values are all NaN."""
    lines = itertools.islice(enumerate(text_lines(path, TableError), 1), header.line, None)
    empty_rows = (
        (number, [""] * len(names))
        for number, line in lines
        if (text := line.strip(" \r\n")) and not text.strip(f'{header.separator}" ')
    )
    return heapq.merge(rows_under(path, header, names), empty_rows, key=lambda row: row[0])


def _csv_layouts(path: Path, header: Header) -> Iterator[tuple[int, Layout]]:
    names = [name for name, count in Counter(header.names).items() if count == 1]
    whole_lines = sum(line.endswith("\n") for line in text_lines(path, TableError))
    for number, cells in _csv_rows(path, header, names):
        layout = _layout(zip(names, cells, strict=True))
        yield number, layout if number <= whole_lines else layout._replace(empty=frozenset())


def check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise TableError(f"{path} has over {MAX_ROWS:,} rows; split it, or keep every tenth")


def open_log(path: Path) -> LogFile:
    """The contents tell the kind of file, and its name does not."""
    if not path.is_file():
        raise TableError(f"{path} is not a plain file; a log is read twice, so save it first")
    if path.stat().st_size > MAX_BYTES:
        raise TableError(f"{path} is over 1 GiB; keep only the columns to watch")
    with path.open("rb") as raw:
        start = raw.read(4)
        raw.seek(max(path.stat().st_size - 1, 0))
        ends_in_a_digit = raw.read(1).isdigit()
    if start == b"PAR1":
        return _parquet(path)
    if start.startswith(b"\x1f\x8b"):
        raise TableError(f"{path} is compressed; run gunzip on it first")
    if not (first := next(filter(str.strip, text_lines(path, TableError)), "").strip()):
        raise TableError(f"{path} is empty")
    maybe_whole = path.suffix.lower() == ".json" or first.startswith("[") or first == "{"
    if maybe_whole and (document := _json_document(path)):
        return document
    if first.startswith("{") or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_lines(path)
    header = guess_header(path)
    names = list(filter(None, header.names))
    if ends_in_a_digit:
        say(f"{path}: the last line has no end; if it is still being written, it may be cut short")
    rows = functools.partial(_csv_rows, path, header)
    layouts = functools.partial(_csv_layouts, path, header)
    return LogFile(path, names, rows, layouts, "line", header.separator)
