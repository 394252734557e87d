"""The `stuckat db report` command, which writes a web page about a signature database.

It reads the options and chooses the units. `signatures_db/report/` makes the page.
"""

from pathlib import Path

import click

from stuckat.cli import options
from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.gates.netlist.fault_models import FaultModel


@click.command()
@options.databases
@options.fault_model
@click.option("--unit", multiple=True, help="Report only on this unit. It may be repeated.")
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="REPORT.html",
    help="The HTML file to write.",
)
@options.force
def report(
    databases: tuple[Path, ...], model: FaultModel, unit: tuple[str, ...], out: Path
) -> None:
    """Write a web page on which to browse a database.

    For the current netlist of each unit, the page ranks the RTL stages by the silent errors that
    they cause, and shows which bits each stage flips. For stuck-at faults it estimates the safety
    metrics of ISO 26262, which `stuckat db safety` also writes as CSV. For transient faults it
    gives each stage's vulnerability. It ends with a list of the faults, which you can filter, and
    gives the line of Python that injects each. The page is one file, and needs no server and no
    network.

    \b
    Example:
      stuckat db report --out signatures.html
    """
    from stuckat.signatures_db.database import (
        Database,
        all_records,
        check_has_model,
        open_db,
        records_of,
    )
    from stuckat.signatures_db.report.page import REPORT, ReportedUnit, write_report

    if out.suffix == ".arrow":
        raise OptionError(f"{out} is named like a database's own file; choose another name")
    if out.suffix.lower() == ".csv":
        raise OptionError(
            f"the report is a web page, and {out} is named like a table; for the safety metrics as "
            "CSV, use `stuckat db safety --out`"
        )
    output = REPORT.output(out, named_by_user=True)
    output.check()

    # The Python on the page names each unit's database, so the databases are opened one by one. If
    # two of them hold the same revision (netlist) of a unit, the later database wins.
    opened = {folder: open_db(folder) for folder in databases or [None]}
    records = [record for database in opened.values() for record in all_records(database)]
    check_has_model(Database(records), model, unit)
    revisions = {
        name: ReportedUnit(record, folder)
        for folder, database in opened.items()
        for name, record in records_of(database, model).items()
    }
    current = [revision for revision in revisions.values() if revision.record.info["current"]]
    known = [revision.record.info["unit"] for revision in current]
    for name in unit:
        if name not in known:
            raise unknown_name_error("unit", name, known)
    chosen = [revision for revision in current if revision.record.info["unit"] in (unit or known)]
    write_report(chosen, output)
    click.echo(f"wrote {out}", err=True)
