"""The `stuckat db safety` command, which prints the metrics of ISO 26262 or writes them as CSV.

It reads the options and lays out the tables. `signatures_db/analysis/safety.py` has the figures.
"""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stuckat.cli import db_selection, options
from stuckat.cli.output import Row, print_table
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError, join_names
from stuckat.core.reports.spelling import percent

if TYPE_CHECKING:
    from stuckat.signatures_db.analysis.blocks import Grouping
    from stuckat.signatures_db.storage.record import UnitRecord

block_option = click.option(
    "--by",
    type=click.Choice(["instance", "line"]),
    default="instance",
    show_default=True,
    help="Choose whether a block is a module instance or a line of the source.",
)


def _print_unit(record: "UnitRecord", rows: Sequence[Row]) -> None:
    """Print a unit's rows from `safety_metrics`: first the whole design, and then its blocks."""
    from stuckat.cli.report import print_caveats, print_safety
    from stuckat.signatures_db.analysis.queries import summarise
    from stuckat.signatures_db.report.safety import (
        METRIC_NAMES,
        conditions,
        groups_shown,
        metric_percent,
    )

    design, *blocks = rows
    click.echo(textwrap.fill(f"{record.name}: {conditions(record)}", 100))
    print_caveats(summarise(record))
    groups = groups_shown(design)
    click.echo(f"Faults: {', '.join(f'{percent(design[name])} {name}' for name in groups)}\n")
    print_safety(design)
    if blocks:
        click.echo("\nBy block, in the worst case:")
        place = "instance" if blocks[0]["scope"] == "instance" else "source"
        formats = dict.fromkeys(groups, percent) | dict.fromkeys(METRIC_NAMES, metric_percent)
        print_table(blocks, [place, "faults", "sampled", *formats], **formats)
    click.echo()


@click.command()
@options.databases
@click.option("--unit", multiple=True, help="Measure only this unit. Repeat it for several units.")
@block_option
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help="Show at most N blocks of each unit. Those with the most violating faults come first.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE.csv",
    help="Write a CSV file instead, which has both cases and their intervals for every block. "
    "Give - for stdout.",
)
@options.force
@options.as_json
def safety(
    databases: tuple[Path, ...],
    unit: tuple[str, ...],
    by: "Grouping",
    limit: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Estimate the hardware metrics of ISO 26262, for each unit and its blocks.

    They are the single-point fault metric (spfm), the latent fault metric (lfm) and the diagnostic
    coverage (dc). A fault that the stimulus never exposed is not known to be safe, so each metric
    has a worst case and a best case. The figures are estimates, and certify nothing.

    Mark the design's outputs when you extract it, with --role PORT=alarm, --role PORT=valid and
    --alarm-window.

    \b
    Examples:
      stuckat db safety --unit cache_parity
      stuckat db safety --db my_db --by line --out safety.csv
    """
    prepare_for_tables()
    import pyarrow as pa

    from stuckat.core.files.outputs import OutputFile
    from stuckat.signatures_db.analysis.queries import select
    from stuckat.signatures_db.analysis.safety import safety_metrics
    from stuckat.signatures_db.database import records_of
    from stuckat.signatures_db.export.tables import SAFETY_TABLE, write_table, write_text
    from stuckat.signatures_db.report.safety import ASSUMPTIONS

    if out and as_json:
        raise OptionError("--out writes CSV and --json prints JSON; give one")
    output = None
    if out and out != Path("-"):
        if out.suffix.lower() != ".csv":
            raise OptionError(
                f"{out} does not end in .csv; `stuckat db report` writes the metrics as a web page"
            )
        output = OutputFile(out, SAFETY_TABLE, named_by_user=True)
        output.check()
    database = db_selection.open_stuck_at(databases, "the safety metrics", unit)
    names = select(database.units, unit=unit)["unit"].to_pylist()
    records = [
        record
        for record in records_of(database).values()
        if record.info["unit"] in names and record.info["current"]
    ]
    tables = {
        record: safety_metrics(record, by, most=limit)
        for record in records
        if not record.is_scan_view
    }
    if scanned := [record.info["unit"] for record in records if record.is_scan_view]:
        problem = f"a scan view has no safety metrics, and that rules out {join_names(scanned)}"
        if unit or not tables:
            raise OptionError(f"{problem}; extract the design without --scan")
        click.echo(problem, err=True)
    joined = pa.concat_tables(tables.values())
    if output:
        with output.draft() as draft:
            write_table(joined, "csv", draft)
        click.echo(f"wrote {len(joined):,} rows to {out}", err=True)
    elif out or as_json:
        write_text(joined, "csv" if out else "json", sys.stdout)
    else:
        for record, table in tables.items():
            _print_unit(record, table.to_pylist())
        click.echo("These figures assume the following.")
        for assumption in ASSUMPTIONS:
            click.echo(textwrap.fill(assumption, 100, initial_indent="- ", subsequent_indent="  "))
