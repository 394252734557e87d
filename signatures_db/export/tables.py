"""Writing a table as CSV, JSON or Parquet, and recognising a file that was written so."""

import csv
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

import pyarrow as pa

from stuckat.core.files.outputs import HEAD_BYTES, Kind, Output, csv_header, head
from stuckat.core.files.tables import as_text
from stuckat.signatures_db.storage import schema

_FAULT_COLUMNS = [
    *("id", "unit", "revision", "stage", "instance", "source", "site", "net", "stuck_at"),
    *("weight", "probability", "status"),
]
_ADDED_COLUMNS = {"notes"}  # which an earlier release's export lacks
_MAX_ROW_BYTES = 1024 * HEAD_BYTES  # A unit's row lists all its stages and ports.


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
    return as_text(value) if isinstance(value, str) else value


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


def write_table(table: pa.Table, kind: str, draft: Path) -> None:
    """Write "csv", "json" or "parquet" into the draft of an `Output`."""
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(table, draft, compression="zstd")
    else:
        with draft.open("w", encoding="utf-8", newline="") as stream:
            write_text(table, kind, stream)


def _is_export(path: Path) -> bool:
    """An export has exactly the columns of one of a database's tables."""
    start = head(path)
    if start == b"[\n]\n":  # JSON without rows
        return True
    if start.startswith(b"PAR1"):
        import pyarrow.parquet

        layout = pyarrow.parquet.read_schema(path)
        # Other programs, such as pandas, leave metadata when they save the table again.
        columns = [] if layout.metadata else layout.names
    elif start.startswith(b"[\n{"):
        with path.open("rb") as file:
            file.readline()
            columns = list(json.loads(file.readline(_MAX_ROW_BYTES).rstrip(b",\n")))
    else:
        columns = csv_header(path)
    return any(
        columns == [name for name in names if name in columns or name not in _ADDED_COLUMNS]
        for names in (schema.SIGNATURES.names, schema.UNITS.names, _FAULT_COLUMNS)
    )


EXPORTED_TABLE = Kind("a table from `stuckat db export`", _is_export)


def study_csv(columns: Sequence[str]) -> Kind:
    """A study's CSV has these columns, or those of the Parquet table that it was written with."""

    def recognises(path: Path) -> bool:
        import pyarrow.parquet

        from stuckat.core.runs import STUDY_TABLE

        header, table = csv_header(path), path.with_suffix(".parquet")
        if header == list(columns):
            return True
        return STUDY_TABLE.matches(table) and header == pyarrow.parquet.read_schema(table).names

    return Kind("this table of a study", recognises)


def write_file(table: pa.Table, kind: Literal["csv"], path: Path) -> None:
    """Write the CSV copy of a study's table."""
    with Output(path, study_csv(table.column_names)).draft() as draft:
        write_table(table, kind, draft)
