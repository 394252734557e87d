"""The `stuckat db export` command, which writes a database's table, or a database for sharing."""

import sys
from pathlib import Path
from typing import Any

import click

from stuckat.cli import db_selection, options
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError
from stuckat.gates.netlist.fault_models import FaultModel

_FILE_FORMATS = ["csv", "json", "parquet"]


@click.command()
@options.databases
@options.fault_model
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="Write to this file, or with --replay-only to this folder.  [default: stdout]",
)
@options.force
@click.option(
    "--replay-only",
    is_flag=True,
    help="Write a database for sharing instead of a table. It holds no netlists, stimuli or "
    "settings, so its faults can be injected only by replay, which copies their recorded errors.",
)
@click.option(
    "--to",
    "file_format",
    type=click.Choice(_FILE_FORMATS),
    help="Write this file format.  [default: the suffix of --out, or csv]",
)
@click.option(
    "--table",
    "table_name",
    type=click.Choice(["signatures", "units", "faults"]),
    default="signatures",
    show_default=True,
    help="Write this table. signatures has a row for each fault that was exposed, units for each "
    "netlist, and faults for each collapsed fault.",
)
@db_selection.filters
@options.as_json
def export(
    databases: tuple[Path, ...],
    model: FaultModel,
    out: Path | None,
    replay_only: bool,
    file_format: str | None,
    table_name: str,
    as_json: bool,
    **filters: Any,
) -> None:
    """Write a table as CSV, JSON or Parquet, or write a database for sharing.

    The filters are those of `stuckat db list`. Repeat a filter to accept several values. An
    export holds the faults of one model.

    \b
    Examples:
      stuckat db export --unit fma_bf16 --out fma_bf16.parquet
      stuckat db export --db my_db --replay-only --out shared_db
    """
    prepare_for_tables()
    from stuckat.core.files.outputs import OutputFile
    from stuckat.signatures_db.analysis.queries import of_units, select
    from stuckat.signatures_db.export.sharing import export_for_replay
    from stuckat.signatures_db.export.tables import EXPORTED_TABLE, write_table, write_text

    out = None if out == Path("-") else out
    if replay_only:
        units = filters.pop("unit")
        if (
            out is None
            or file_format
            or as_json
            or table_name != "signatures"
            or any(filters.values())
        ):
            raise OptionError(
                "--replay-only needs a folder as --out. It cannot be combined with --to, --json or "
                "--table, or with any filter but --unit"
            )
        export_for_replay(databases, units, out, model)
        click.echo(f"wrote {out}, without netlists, stimuli, parameters or ties", err=True)
        return
    if as_json:
        file_format = "json"
    elif file_format is None:
        file_format = out.suffix.lower().lstrip(".") if out else "csv"
    if out and out.suffix == ".arrow":
        raise OptionError(f"{out} is named like a database's own file; choose another name")
    if out:
        output = OutputFile(out, EXPORTED_TABLE, named_by_user=True)
        output.check()
    if file_format not in _FILE_FORMATS:
        raise OptionError(f"{out} does not end in .csv, .json or .parquet; say which with --to")
    if file_format == "parquet" and out is None:
        raise OptionError("Parquet is not text; give a file with --out")
    database = db_selection.open_model(databases, model, filters["unit"])
    if table_name == "units":  # This table lists every revision, not only the current ones.
        table = select(database.units, **filters)
    else:
        units = filters.pop("unit")
        table = of_units(select(getattr(database, table_name), **filters), database.units, units)
    if out is None:
        write_text(table, file_format, sys.stdout)
    else:
        with output.draft() as draft:
            write_table(table, file_format, draft)
        click.echo(f"wrote {len(table):,} rows to {out}", err=True)
