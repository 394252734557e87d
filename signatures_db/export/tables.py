"""Write an Arrow table as CSV, JSON or Parquet, and recognise a file that was written this way.

`stuckat db export` writes a database's tables with these functions, and studies use them for
their results. A command may replace its own earlier output without `--force`, so this module also
tells such a file from any other, by its columns.
"""

import csv
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

import pyarrow as pa

from stuckat.core.files.outputs import HEAD_BYTES, FileKind, OutputFile, csv_header, read_head
from stuckat.core.files.tables import escape_formula
from stuckat.signatures_db.storage import schema

_FAULT_COLUMNS = [
    "id", "unit", "revision", "stage", "instance", "source", "site", "net", "fault_model",
    "stuck_at", "depth", "weight", "probability", "status", "proof",
]  # fmt: skip
# A table that an earlier release exported lacks these.
_OPTIONAL_COLUMNS = {
    "notes", "proof", *schema.PROOFS, "alarm_window", "undecided", "wrong_valid",
    "fault_model", "depth", "horizon", *schema.STRIKE_COLUMNS,
    "strikes_wrong", "witness_strikes",
}  # fmt: skip
_MAX_ROW_BYTES = 1024 * HEAD_BYTES  # A unit's row lists all its stages and ports.


def as_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as strict JSON, indented by `indent` spaces or else on one line.

    Strict JSON has no infinity or NaN, so those become the strings "inf", "-inf" and "nan".
    """

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(child) for key, child in item.items()}
        if isinstance(item, list):
            return [strict(child) for child in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(max_chunksize=4096):
        yield from batch.to_pylist()


def _cell(value: Any) -> Any:
    """Convert a value for CSV: nested data to JSON, and text so that it cannot run as a formula."""
    if isinstance(value, list | dict):
        return as_json(value)
    return escape_formula(value) if isinstance(value, str) else value


def write_text(table: pa.Table, kind: str, stream: TextIO) -> None:
    """Write a table to a text stream.

    Args:
        table: The rows to write.
        kind: "csv", in which a nested cell holds JSON; or "json", a list with one object a line.
        stream: An open file, or standard output.
    """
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
    """Write a table to a file.

    Args:
        table: The rows to write.
        kind: "csv", "json" or "parquet".
        draft: The temporary file from `Output.draft`, which later replaces the real one.
    """
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(table, draft, compression="zstd")
    else:
        with draft.open("w", encoding="utf-8", newline="") as stream:
            write_text(table, kind, stream)


def _is_export(path: Path) -> bool:
    """Tell whether a file has exactly the columns of one of a database's tables."""
    start = read_head(path)
    if start == b"[\n]\n":  # This is how `write_text` writes an empty table as JSON.
        return True
    if start.startswith(b"PAR1"):
        import pyarrow.parquet

        layout = pyarrow.parquet.read_schema(path)
        # We write no metadata, so a file that has some was saved by another program, like pandas.
        columns = [] if layout.metadata else layout.names
    elif start.startswith(b"[\n{"):
        with path.open("rb") as file:
            file.readline()
            columns = list(json.loads(file.readline(_MAX_ROW_BYTES).rstrip(b",\n")))
    else:
        columns = csv_header(path)
    return any(
        columns == [name for name in names if name in columns or name not in _OPTIONAL_COLUMNS]
        for names in (schema.SIGNATURES.names, schema.UNITS.names, _FAULT_COLUMNS)
    )


EXPORTED_TABLE = FileKind("a table from `stuckat db export`", _is_export)


def _is_safety_table(path: Path) -> bool:
    from stuckat.signatures_db.analysis.safety import COLUMNS  # Studies never need this module.

    return csv_header(path) == COLUMNS


SAFETY_TABLE = FileKind("a table from `stuckat db safety`", _is_safety_table)


def study_csv(columns: Sequence[str]) -> FileKind:
    """Return a `FileKind` that recognises a study's earlier CSV file, so that it may be replaced.

    Such a file has these `columns`, or the columns of the study's Parquet table beside it.
    """

    def recognises(path: Path) -> bool:
        import pyarrow.parquet

        from stuckat.core.study_tables import STUDY_TABLE

        header, table = csv_header(path), path.with_suffix(".parquet")
        if header == list(columns):
            return True
        return STUDY_TABLE.matches(table) and header == pyarrow.parquet.read_schema(table).names

    return FileKind("this table of a study", recognises)


def write_file(table: pa.Table, kind: Literal["csv"], path: Path) -> None:
    """Write a study's `table` to `path`, replacing an earlier copy. `kind` must be "csv"."""
    with OutputFile(path, study_csv(table.column_names)).draft() as draft:
        write_table(table, kind, draft)
