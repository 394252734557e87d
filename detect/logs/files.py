"""The cells of a log, whichever kind of file holds it."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stuckat.core.errors import TableError
from stuckat.core.progress import say
from stuckat.core.tables import guess_header, rows_under
from stuckat.core.text import read_text, text_lines

MAX_BYTES, MAX_ROWS = 1 << 30, 2_000_000
_MAX_DOCUMENT_BYTES = 1 << 27  # of JSON that is parsed whole
_MAX_KEYS = 100_000

Rows = Iterator[tuple[int, Sequence[Any]]]  # a row's number, and its cells


@dataclass(frozen=True, slots=True)
class LogFile:
    path: Path
    names: list[str]
    rows: Callable[[Sequence[str]], Rows]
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

    try:
        with pq.ParquetFile(path) as file:
            empty, count = file.schema_arrow.empty_table(), file.metadata.num_rows
    except (pa.ArrowException, OSError):
        raise damaged from None
    check_rows(path, count)
    while any(map(pa.types.is_struct, empty.schema.types)):
        empty = empty.flatten()
    if len(set(empty.column_names)) < empty.num_columns:
        raise TableError(f"{path} has two columns of one name")
    return LogFile(path, empty.column_names, rows, "row")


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

    names: dict[str, None] = {}
    for number, record in records():
        names |= dict.fromkeys(record)
        check_rows(path, number)
        if len(names) > _MAX_KEYS:
            raise TableError(f"{path} has over {_MAX_KEYS:,} keys; give each step's the same ones")
    return LogFile(path, list(names), rows, unit)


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
    rows = functools.partial(rows_under, path, header)
    return LogFile(path, names, rows, "line", header.separator)
