"""Read a log of JSON records: JSON Lines, a JSON list, or Hugging Face's `trainer_state.json`.

Arrow's own JSON reader cannot tell `null`, which may stand for NaN, from a key that a record lacks.
So the text goes through pydantic's parser, which is faster than Python's, and the records are then
gathered into columns a batch at a time.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from stuckat.core.errors import TableError
from stuckat.core.files.text import read_text, text_lines
from stuckat.core.workers.progress import print_status
from stuckat.detect.logs.cells import TEXT, Column, Indices, LogFile, batches, reading

_MAX_KEYS = 100_000

Record = dict[str, Any]


def _columns_of(
    rows: Indices, records: Sequence[Record], prefix: str = ""
) -> Iterator[tuple[str, Column]]:
    """Yield each key of some records with its cells, in any order of the rows.

    A value in a nested dictionary gets a name such as `train.loss`.
    """
    # Records with the same keys are taken together, which leaves little work for each cell.
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, keys in enumerate(map(tuple, records)):
        alike[keys].append(index)
    by_key: dict[str, tuple[list[Indices], list[Any]]] = defaultdict(lambda: ([], []))
    for keys, indices in alike.items():
        group, group_rows = [records[index] for index in indices], rows[indices]
        for key in keys:
            by_key[key][0].append(group_rows)
            by_key[key][1].extend(map(operator.itemgetter(key), group))
    for key, (row_groups, cells) in by_key.items():
        key_rows = np.concatenate(row_groups)
        try:
            yield prefix + key, Column(key_rows, pa.array(cells, pa.float64()))
        except (pa.ArrowException, OverflowError):
            is_nested = np.array([type(cell) is dict for cell in cells])
            nested = [cell for cell in cells if type(cell) is dict]
            if nested:
                yield from _columns_of(key_rows[is_nested], nested, f"{prefix}{key}.")
            if texts := [str(cell).strip() for cell in cells if type(cell) is not dict]:
                yield prefix + key, Column(key_rows[~is_nested], pa.array(texts, TEXT))


def _open_records(
    path: Path, numbered_batches: Iterable[tuple[Indices, list[Record]]], row_word: str
) -> LogFile:
    """Gather batches of numbered records. The log's columns are all the keys that any has."""
    parts: dict[str, list[Column]] = defaultdict(list)
    all_numbers, count = [np.zeros(0, np.int64)], 0
    for numbers, records in numbered_batches:
        for name, part in _columns_of(count + np.arange(len(records)), records):
            parts[name].append(part)
            if len(parts) > _MAX_KEYS:
                raise TableError(
                    f"{path} has over {_MAX_KEYS:,} keys; use the same keys at every step"
                )
        all_numbers.append(numbers)
        count += len(records)

    def column(name: str) -> Column:
        rows, cells = zip(*parts[name], strict=True)
        if any(part.type == TEXT for part in cells):
            cells = tuple(pc.cast(part, TEXT) for part in cells)
        all_rows = np.concatenate(rows)
        order = np.argsort(all_rows, kind="stable")
        return Column(all_rows[order], pa.concat_arrays(cells).take(order))

    return LogFile(
        path=path,
        names=list(parts),
        column=column,
        row_numbers=np.concatenate(all_numbers),
        row_word=row_word,
    )


def _parse_lines(path: Path) -> Iterator[tuple[Indices, list[Record]]]:
    with reading(path, path.stat().st_size) as advance:
        first_number = 1
        for lines in batches(text_lines(path, TableError)):
            numbers, records = [], []
            for number, line in enumerate(lines, first_number):
                try:
                    record = from_json(line)
                except ValueError:
                    record = None
                if type(record) is dict:
                    numbers.append(number)
                    records.append(record)
                elif line.isspace():
                    continue
                elif line.endswith("\n") or number == 1:
                    raise TableError(f"{path}, line {number}: not a JSON object")
                else:
                    print_status(f"{path}: the last line is cut short, and is left out")
            yield np.array(numbers, np.int64), records
            first_number += len(lines)
            advance(sum(map(len, lines)))


def open_json_lines(path: Path) -> LogFile:
    """Open a log with one JSON object a line. The last line may still be being written."""
    return _open_records(path, _parse_lines(path), "line")


def open_json_document(path: Path) -> LogFile | None:
    """Open a JSON list of records or a `trainer_state.json`, or return None if it is neither."""
    try:
        document = from_json(read_text(path, TableError))
    except ValueError:
        return None
    records = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(records, list) or set(map(type, records)) - {dict}:
        return None
    return _open_records(path, [(np.arange(len(records)) + 1, records)], "record")
