"""`stuckat db`: looking into a signature database."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.reports.spelling import percent

if TYPE_CHECKING:
    from stuckat.signatures_db.analysis.blocks import Grouping

_LISTED = ["id", "stage", "outcome", "shape", "weight", "activation", "severity", "confirmed"]
_SORTABLE = ["activation", "severity", "weight", "error_median", "error_max", "density"]
_UNDETECTED = ["id", "instance", "source", "net", "stuck_at", "weight"]
_KINDS = ["csv", "json", "parquet"]

_limit = click.option("--limit", type=click.IntRange(0, 2**31), metavar="N", help="Show at most N.")


def _filters(command: Any) -> Any:
    share = click.FloatRange(0, 1)
    severities = click.Choice(["unseen", "minor", "major", "catastrophic"])
    for option in reversed(
        [
            click.option(
                "--unit",
                multiple=True,
                help="Only this unit, or UNIT.REVISION. Filters may be repeated.",
            ),
            click.option("--format", multiple=True, help="Only this operand format."),
            click.option("--stage", multiple=True, help="Only this RTL stage."),
            click.option("--outcome", multiple=True, help="Only silent, detected or corrected."),
            click.option("--shape", multiple=True, help="Only this shape, such as row."),
            click.option("--severity", multiple=True, type=severities, help="Only this class."),
            click.option("--min-activation", type=share, help="Wrong on at least this share."),
            click.option("--max-activation", type=share, help="Wrong on at most this share."),
        ]
    ):
        command = option(command)
    return command


@click.group()
def db() -> None:
    """Look into a signature database; by default, the bundled one.

    \b
    Example:
      stuckat db summary
    """


@db.command()
@options.databases
@options.as_json
def summary(databases: tuple[Path, ...], as_json: bool) -> None:
    """Count each unit's faults and signatures, and say what became of the faults.

    Coverage is the share of the sampled collapsed faults that some vector exposes. The other
    shares are of all fault sites, estimated from the sample.

    \b
    Example:
      stuckat db summary --db my_db
    """
    from stuckat.cli.report import print_caveats
    from stuckat.signatures_db.analysis.queries import summarise
    from stuckat.signatures_db.database import open_all, records_of

    rows = [summarise(record) for record in records_of(open_all(databases)).values()]
    if as_json:
        print_json(rows)
        return
    counts = ["gates", "collapsed", "sampled", "vectors", "signatures", "confirmed", "behaviours"]
    shares = dict.fromkeys(["coverage", "masked", "corrected", "detected", "silent"], percent)
    for row in rows:
        row["revision"] += "" if row["current"] else " (replaced)"
    print_table(rows, ["unit", "revision", *counts, *shares], **shares)
    current = [row for row in rows if row["current"]]
    totals = ", ".join(f"{sum(row[name] for row in current):,} {name}" for name in counts[-3:])
    scope = "all" if len(current) == len(rows) else "all current revisions"
    click.echo(f"\nIn {scope}: {totals}")
    for stimulus in dict.fromkeys(row["stimulus"] for row in rows):
        click.echo(f"Stimulus: {stimulus}")
    for row in rows:
        print_caveats(row)


@db.command("list")
@options.databases
@_filters
@click.option("--sort", type=click.Choice(_SORTABLE), help="Put the largest first.")
@_limit
@click.option("--undetected", is_flag=True, help="List the sampled faults that no vector exposed.")
@options.as_json
def list_signatures(
    databases: tuple[Path, ...],
    sort: str | None,
    limit: int | None,
    undetected: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List signatures, one a line.

    \b
    Example:
      stuckat db list --unit fma_bf16 --stage multiply --sort activation --limit 10
    """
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
        columns = list(dict.fromkeys([*(_UNDETECTED if undetected else _LISTED), sort or "id"]))
        print_table(table.select(columns).to_pylist(), columns, activation=percent)


@db.command()
@options.databases
@click.option("--unit", multiple=True, help="Only this unit; may be repeated.")
@click.option(
    "--by",
    type=click.Choice(["instance", "line"]),
    default="instance",
    show_default=True,
    help="What counts as a block.",
)
@click.option(
    "--sort",
    type=click.Choice(["share", "rate", "severity"]),
    default="share",
    show_default=True,
    help="Put the largest first.",
)
@_limit
@options.as_json
def blocks(
    databases: tuple[Path, ...],
    unit: tuple[str, ...],
    by: "Grouping",
    sort: str,
    limit: int | None,
    as_json: bool,
) -> None:
    """Rank each design's blocks by the silent errors of their faults.

    silent_rate is the share of vectors that a fault in the block silently corrupts, on average;
    share weights it by the block's size. Severity is catastrophic, then error_median, then bits.

    \b
    Example:
      stuckat db blocks --unit fma_bf16 --sort severity
    """
    from stuckat.cli.report import print_blocks
    from stuckat.signatures_db.analysis.blocks import rank_blocks
    from stuckat.signatures_db.analysis.queries import select
    from stuckat.signatures_db.database import open_all, records_of

    database = open_all(databases)
    chosen = select(database.units, unit=unit)["unit"].to_pylist()
    rows = [
        row
        for record in records_of(database).values()
        if record.info["unit"] in chosen and record.info["current"]
        for row in rank_blocks(record, by, sort).slice(0, limit).to_pylist()
    ]
    (print_json if as_json else print_blocks)(rows)


@db.command()
@click.argument("identifier", metavar="ID")
@options.databases
@options.as_json
def show(identifier: str, databases: tuple[Path, ...], as_json: bool) -> None:
    """Show one signature, with a histogram of its bits and a drawing of its shape.

    \b
    Example:
      stuckat db show "$(stuckat db list --limit 1 | awk 'NR == 2 {print $1}')"
    """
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
    help="The file to write.  [default: stdout]",
)
@options.force
@click.option(
    "--replay-only",
    is_flag=True,
    help="Write a database, into the folder --out, without netlists, stimuli or settings.",
)
@click.option("--to", "kind", type=click.Choice(_KINDS), help="[default: --out's suffix, or csv]")
@click.option(
    "--table",
    "name",
    type=click.Choice(["signatures", "units", "faults"]),
    default="signatures",
    show_default=True,
    help="The table to write.",
)
@_filters
@options.as_json
def export(
    databases: tuple[Path, ...],
    out: Path | None,
    replay_only: bool,
    kind: str | None,
    name: str,
    as_json: bool,
    **filters: Any,
) -> None:
    """Write a table as CSV, JSON or Parquet, or a database without its netlists.

    \b
    Example:
      stuckat db export --unit fma_bf16 --out fma_bf16.parquet
    """
    from stuckat.core.files.outputs import Output
    from stuckat.signatures_db.analysis.queries import of_units, select
    from stuckat.signatures_db.database import open_all
    from stuckat.signatures_db.export.sharing import export_for_replay
    from stuckat.signatures_db.export.tables import EXPORTED_TABLE, write_table, write_text

    out = None if out == Path("-") else out
    if replay_only:
        units = filters.pop("unit")
        if out is None or kind or as_json or name != "signatures" or any(filters.values()):
            raise OptionError("--replay-only takes a folder, --out, and no other option but --unit")
        export_for_replay(databases, units, out)
        click.echo(f"wrote {out}, without netlists, stimuli, parameters or ties", err=True)
        return
    kind = "json" if as_json else kind or (out.suffix.lower().lstrip(".") if out else "csv")
    if out and out.suffix == ".arrow":
        raise OptionError(f"{out} is named like a database's own file; choose another name")
    if out:
        (output := Output(out, EXPORTED_TABLE, named_by_user=True)).check()
    if kind not in _KINDS:
        raise OptionError(f"{out} does not end in .csv, .json or .parquet; say which with --to")
    if kind == "parquet" and out is None:
        raise OptionError("Parquet is not text; give a file with --out")
    database = open_all(databases)
    if name == "units":  # it lists every revision
        table = select(database.units, **filters)
    else:
        units = filters.pop("unit")
        table = of_units(select(getattr(database, name), **filters), database.units, units)
    if out is None:
        write_text(table, kind, sys.stdout)
    else:
        with output.draft() as draft:
            write_table(table, kind, draft)
        click.echo(f"wrote {len(table):,} rows to {out}", err=True)


@db.command()
@options.databases
@click.option("--quick", is_flag=True, help="Check the files' checksums, and simulate nothing.")
@options.jobs
@options.as_json
def check(databases: tuple[Path, ...], quick: bool, jobs: int, as_json: bool) -> None:
    """Check that a database is whole, and that its netlists and stimuli still give its rows.

    Needs no Verilator. Exits with 1 if a row differs, and with 2 if a file is damaged.

    \b
    Example:
      stuckat db check --db my_db
    """
    from stuckat.extractor.audit import audit
    from stuckat.signatures_db.storage.folder import BUNDLED, read_records

    rows: list[dict[str, Any]] = []
    for record in [each for path in databases or [BUNDLED] for each in read_records(path)]:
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
