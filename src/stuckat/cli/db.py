"""The `stuckat db` commands, which summarise, list, show, export and check a signature database.

The commands only read their options and print. The queries are in `signatures_db/analysis/`, and
the writers are in `signatures_db/export/`. A command imports these when it runs, so that `--help`
loads neither PyArrow nor NumPy.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import db_report, db_safety, options
from stuckat.cli.output import print_json, print_table
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.reports.spelling import percent

if TYPE_CHECKING:
    from stuckat.signatures_db.analysis.blocks import Grouping

_SIGNATURE_COLUMNS = [
    "id",
    "stage",
    "outcome",
    "shape",
    "weight",
    "activation",
    "severity",
    "confirmed",
]
_SORT_COLUMNS = ["activation", "severity", "weight", "error_median", "error_max", "density"]
_UNDETECTED_COLUMNS = ["id", "instance", "source", "net", "stuck_at", "weight"]
_SHARE_COLUMNS = [
    "coverage",
    "testable_coverage",
    "masked",
    "corrected",
    "detected",
    "undecided",
    "silent",
]
_FILE_FORMATS = ["csv", "json", "parquet"]

_filters = options.combine(
    click.option(
        "--unit",
        multiple=True,
        help="Keep only this unit, such as fma_bf16. For an earlier netlist of the unit, write "
        "UNIT.REVISION, as in a fault's ID.",
    ),
    click.option(
        "--format", multiple=True, help="Keep only units with this operand format, such as bf16."
    ),
    click.option(
        "--stage", multiple=True, help="Keep only faults in this RTL stage, such as multiply."
    ),
    click.option(
        "--outcome",
        multiple=True,
        help="Keep only faults with this outcome: silent (a wrong result with no alarm), detected "
        "(the unit raises its alarm), corrected (the unit repairs the error) or undecided (the "
        "stimulus cannot tell whether the alarm reports it).",
    ),
    click.option(
        "--shape",
        multiple=True,
        help="Keep only faults whose wrong results form this shape in the unit's grid of results, "
        "such as element or row.",
    ),
    click.option(
        "--severity",
        multiple=True,
        type=click.Choice(["unseen", "minor", "major", "catastrophic"]),
        help="Keep only faults in this class. The class is set by the largest error in a dot "
        "product, relative to its typical size: 0 is unseen, under 0.01 is minor, under 100 is "
        "major, and the rest is catastrophic.",
    ),
    click.option(
        "--min-activation",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="Keep only faults that give a wrong output on at least this share of the vectors.",
    ),
    click.option(
        "--max-activation",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="Keep only faults that give a wrong output on at most this share of the vectors.",
    ),
)


@click.group()
def db() -> None:
    """Look into a signature database.

    A signature is the measured record of what one fault does to a unit's outputs. These commands
    read the bundled database, unless you name another with --db.

    \b
    Example:
      stuckat db summary
    """


@db.command()
@options.databases
@options.as_json
def summary(databases: tuple[Path, ...], as_json: bool) -> None:
    """Count each unit's faults and signatures, and show the faults' outcomes.

    "collapsed" counts the faults that are left when equivalent ones are merged, and "sampled"
    counts those of them that were simulated. A sampled fault has a signature if some input vector
    exposes it, and "coverage" is the share that have one. "confirmed" counts the signatures that
    Verilator reproduced. "behaviours" counts the signatures again, but counts those that respond
    alike to every vector only once. If a unit has proofs, "testable_coverage" is the coverage of
    the faults that are not proved untestable.

    The last columns are shares of all the unit's faults, estimated from the sample. A fault is
    masked if no vector exposed it, corrected if the unit repaired its errors, detected if the unit
    raised its alarm, and silent if it gave a wrong result without an alarm. It is undecided if
    the stimulus cannot tell whether the alarm reports its errors.

    \b
    Example:
      stuckat db summary --db my_db
    """
    prepare_for_tables()
    from stuckat.cli.report import print_caveats
    from stuckat.signatures_db.analysis.queries import summarise
    from stuckat.signatures_db.database import open_all, records_of

    rows = [summarise(record) for record in records_of(open_all(databases)).values()]
    if as_json:
        print_json(rows)
        return
    counts = ["gates", "collapsed", "sampled", "vectors", "signatures", "confirmed", "behaviours"]
    shares = dict.fromkeys(_SHARE_COLUMNS, percent)
    for optional in ("testable_coverage", "undecided"):
        if not any(row[optional] for row in rows):
            del shares[optional]
    for row in rows:
        if not row["current"]:
            row["revision"] += " (replaced)"
    print_table(rows, ["unit", "revision", *counts, *shares], **shares)
    current = [row for row in rows if row["current"]]
    signatures, confirmed, behaviours = (
        sum(row[column] for row in current) for column in ("signatures", "confirmed", "behaviours")
    )
    scope = "Total" if len(current) == len(rows) else "Total for the current revisions"
    click.echo(
        f"\n{scope}: {signatures:,} signatures, of which Verilator confirmed {confirmed:,}. "
        f"They show {behaviours:,} distinct behaviours."
    )
    for stimulus in dict.fromkeys(row["stimulus"] for row in rows):
        click.echo(f"Stimulus: {stimulus}")
    for row in rows:
        print_caveats(row)


db.add_command(db_report.report)
db.add_command(db_safety.safety)


@db.command("list")
@options.databases
@_filters
@click.option(
    "--sort",
    type=click.Choice(_SORT_COLUMNS),
    help="Sort by this column, largest first. error_median and error_max are relative errors of "
    "the wrong results. density is the share of the results within the fault's shape that are "
    "wrong.",
)
@click.option("--limit", type=click.IntRange(0, 2**31), metavar="N", help="Show at most N rows.")
@click.option(
    "--undetected",
    is_flag=True,
    help="List the sampled faults that no vector exposed, instead of the signatures. If the "
    "unit has proofs, the column proof says whether each is testable or untestable, or that the "
    "solver aborted.",
)
@options.as_json
def list_signatures(
    databases: tuple[Path, ...],
    sort: str | None,
    limit: int | None,
    undetected: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List signatures, one on each line.

    "shape" says which results go wrong together. "weight" is the number of equivalent faults that
    share the signature. "activation" is the share of the input vectors on which an output is wrong.
    "severity" is the largest error in a dot product, relative to the product's typical size.

    Repeat a filter to accept several values, as in --stage add --stage round.

    \b
    Example:
      stuckat db list --unit fma_bf16 --stage multiply --sort activation --limit 10
    """
    prepare_for_tables()
    from stuckat.signatures_db.analysis.queries import of_units, select
    from stuckat.signatures_db.database import open_all
    from stuckat.signatures_db.export.tables import write_text

    if undetected and sort:
        raise OptionError(f"an undetected fault has no {sort} to sort by")
    database, units = open_all(databases), filters.pop("unit")
    if undetected:
        table = select(select(database.faults, **filters), status=["masked"])
    else:
        table = select(database.signatures, **filters)
    table = of_units(table, database.units, units)
    if sort:
        table = table.sort_by([(sort, "descending")])
    table = table.slice(0, limit)
    if as_json:
        write_text(table, "json", sys.stdout)
    else:
        columns = _UNDETECTED_COLUMNS if undetected else _SIGNATURE_COLUMNS
        if sort and sort not in columns:
            columns = [*columns, sort]
        if undetected and table["proof"].null_count < len(table):
            columns = [*columns, "proof"]
        print_table(table.select(columns).to_pylist(), columns, activation=percent)


@db.command()
@options.databases
@click.option("--unit", multiple=True, help="Rank only this unit. Repeat it for several units.")
@db_safety.block_option
@click.option(
    "--sort",
    type=click.Choice(["share", "rate", "severity"]),
    default="share",
    show_default=True,
    help="Sort by this measure, largest first. share and rate sort by the columns share and "
    "silent_rate. severity sorts by the column catastrophic, then by error_median, then by bits.",
)
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help="Show at most N blocks of each unit.",
)
@options.as_json
def blocks(
    databases: tuple[Path, ...],
    unit: tuple[str, ...],
    by: "Grouping",
    sort: str,
    limit: int | None,
    as_json: bool,
) -> None:
    """Rank the blocks of each unit by the silent errors that their faults cause.

    "silent_rate" is the share of the input vectors on which an average fault in the block gives a
    wrong result without an alarm. "share" is the block's part of all the unit's silent errors, so
    it also grows with the block's size. "bits" is the mean number of flipped bits in a wrong
    result, and "catastrophic" is the share of the block's faults that are silent and can put a dot
    product off by at least 100 times its typical size. "testable_coverage" is the coverage of the
    faults that are not proved untestable, and is shown if the unit has proofs.

    \b
    Example:
      stuckat db blocks --unit fma_bf16 --sort severity
    """
    prepare_for_tables()
    from stuckat.cli.report import print_blocks
    from stuckat.signatures_db.analysis.blocks import rank_blocks
    from stuckat.signatures_db.analysis.queries import select
    from stuckat.signatures_db.database import open_all, records_of

    database = open_all(databases)
    unit_names = select(database.units, unit=unit)["unit"].to_pylist()
    rows = [
        row
        for record in records_of(database).values()
        if record.info["unit"] in unit_names and record.info["current"]
        for row in rank_blocks(record, by, sort).slice(0, limit).to_pylist()
    ]
    if as_json:
        print_json(rows)
    else:
        print_blocks(rows)


@db.command()
@click.argument("identifier", metavar="ID")
@options.databases
@options.as_json
def show(identifier: str, databases: tuple[Path, ...], as_json: bool) -> None:
    """Show one signature, with a histogram of its flipped bits and its shape.

    ID is a fault's ID, as `stuckat db list` prints it. Equivalent faults share one signature, and
    the ID of any of them finds it.

    \b
    Example:
      stuckat db show fma_bf16.9ee4f1.n48.sa0
    """
    prepare_for_tables()
    from stuckat.cli.show import describe
    from stuckat.signatures_db.database import open_all
    from stuckat.signatures_db.storage.schema import SIGNATURES

    signature = open_all(databases).signature(identifier)
    if as_json:
        print_json({name: signature[name] for name in SIGNATURES.names})
        return
    if signature.id != identifier:
        click.echo(f"{identifier} is equivalent to:")
    click.echo("\n".join(describe(signature)))


@db.command()
@options.databases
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
@_filters
@options.as_json
def export(
    databases: tuple[Path, ...],
    out: Path | None,
    replay_only: bool,
    file_format: str | None,
    table_name: str,
    as_json: bool,
    **filters: Any,
) -> None:
    """Write a table as CSV, JSON or Parquet, or write a database for sharing.

    The filters are those of `stuckat db list`. Repeat a filter to accept several values.

    \b
    Examples:
      stuckat db export --unit fma_bf16 --out fma_bf16.parquet
      stuckat db export --db my_db --replay-only --out shared_db
    """
    prepare_for_tables()
    from stuckat.core.files.outputs import OutputFile
    from stuckat.signatures_db.analysis.queries import of_units, select
    from stuckat.signatures_db.database import open_all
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
        export_for_replay(databases, units, out)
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
    database = open_all(databases)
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


@db.command()
@options.databases
@click.option(
    "--quick",
    is_flag=True,
    help="Check the files' checksums and fault counts, but do not simulate.",
)
@options.jobs
@options.as_json
def check(databases: tuple[Path, ...], quick: bool, jobs: int, as_json: bool) -> None:
    """Check that a database is intact, and that simulation gives the same rows.

    Every sampled fault is simulated again from the stored netlist and stimulus, which does not
    need Verilator. The exit status is 1 if a row differs, and 2 if a file is damaged.

    \b
    Example:
      stuckat db check --db my_db
    """
    prepare_for_tables()
    from stuckat.extractor.audit import audit
    from stuckat.signatures_db.storage.folder import BUNDLED, read_records

    rows: list[dict[str, Any]] = []
    records = [record for path in databases or [BUNDLED] for record in read_records(path)]
    for record in records:
        problem = audit(record, simulate=not quick, jobs=jobs)
        signatures = len(record.signatures)
        rows.append(
            {
                "unit": record.name,
                "signatures": signatures,
                "passed": not problem,
                "problem": problem,
            }
        )
    if as_json:
        print_json(rows)
    else:
        print_table(rows, ["unit", "signatures", "passed"])
    if problems := [f"{row['unit']}: {row['problem']}" for row in rows if row["problem"]]:
        raise CheckFailedError("\n".join(problems))
