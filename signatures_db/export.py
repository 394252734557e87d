"""Writing a table as CSV, JSON or Parquet."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from stuckat.core.files import new_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_json(value: Any, indent: int | None = None) -> str:
    """Give strict JSON. It has no infinity, so that becomes the string "inf"."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(each) for key, each in item.items()}
        if isinstance(item, list):
            return [strict(each) for each in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(max_chunksize=4096):
        yield from batch.to_pylist()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return as_json(value)
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # a spreadsheet would run it
    return value


def write_text(table: pa.Table, kind: str, stream: TextIO) -> None:
    """Write "csv", whose nested cells hold JSON, or "json": a list with an object a line."""
    if kind == "csv":
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(table.column_names)
        writer.writerows(map(_cell, row.values()) for row in _rows(table))
        return
    stream.write("[")
    for index, row in enumerate(_rows(table)):
        stream.write(("," if index else "") + "\n" + as_json(row))
    stream.write("\n]\n")


def write_file(table: pa.Table, kind: str, path: Path) -> None:
    with new_file(path) as draft:
        if kind == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(table, draft, compression="zstd")
        else:
            with draft.open("w", encoding="utf-8", newline="") as stream:
                write_text(table, kind, stream)
