"""Writing a table as CSV, JSON or Parquet, or a database without its netlists."""

import csv
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from stuckat.core.errors import OptionError
from stuckat.core.files import new_file
from stuckat.core.tables import as_text
from stuckat.signatures_db.database import open_all, records_of
from stuckat.signatures_db.folder import BUNDLED, check_destination, write_records
from stuckat.signatures_db.masks import sample_masks
from stuckat.signatures_db.queries import select
from stuckat.signatures_db.record import UnitRecord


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


def write_file(table: pa.Table, kind: str, path: Path) -> None:
    with new_file(path) as draft:
        if kind == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(table, draft, compression="zstd")
        else:
            with draft.open("w", encoding="utf-8", newline="") as stream:
                write_text(table, kind, stream)


def export_for_replay(databases: Sequence[Path], units: Sequence[str], path: Path) -> None:
    """Write a database in which a sample of each signature's masks stands in for the netlist."""
    if path.resolve() in {each.resolve() for each in (*databases, BUNDLED)}:
        raise OptionError(f"{path} would lose its netlists; export into another folder")
    check_destination(path)
    database = open_all(databases)
    chosen = select(database.units, unit=units)["unit"].to_pylist()

    def without_netlist(record: UnitRecord) -> UnitRecord:
        masks = sample_masks(record)
        return dataclasses.replace(record, has_netlist=False, load_masks=lambda: masks)

    records = [each for each in records_of(database).values() if each.info["unit"] in chosen]
    write_records(path, [without_netlist(record) for record in records])
