"""The `stuckat db` commands, which summarise, list, show and check a signature database.

The commands only read their options and print. The queries are in `signatures_db/analysis/`. A
command imports them when it runs, so that `--help` loads neither PyArrow nor NumPy.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import db_export, db_report, db_safety, db_selection, options
from stuckat.cli.output import print_json, print_table
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.reports.spelling import percent
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel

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
_SORTS_OF_SOME_MODELS = ["depth", "latency_mean", "lifetime_mean"]
_SORT_COLUMNS = [
    "activation",
    "severity",
    "weight",
    "error_median",
    "error_max",
    "density",
    *_SORTS_OF_SOME_MODELS,
]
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
_STRIKE_SHARES = ["masked_rate", "latent_rate", "silent_rate", "state_silent_rate"]
_CUT_OFF = "Some errors lasted for as long as they were followed, so lifetimes are lower bounds."


@click.group()
def db() -> None:
    """Look into a signature database.

    A signature is the measured record of what one fault does to a unit's outputs. These commands
    read the bundled database, unless you name another with --db. They keep to its stuck-at faults,
    unless you ask for others with --fault-model.

    \b
    Example:
      stuckat db summary
    """


@db.command()
@options.databases
@options.fault_model
@options.as_json
def summary(databases: tuple[Path, ...], model: FaultModel, as_json: bool) -> None:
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

    For transient faults, the last columns describe single strikes instead: the shares that are
    masked, latent and silent, and the mean latency and lifetime in cycles.
    `stuckat db blocks --help` defines them. "state_silent_rate" is for the flip-flops alone.

    \b
    Example:
      stuckat db summary --db my_db
    """
    prepare_for_tables()
    from stuckat.cli.report import print_caveats
    from stuckat.signatures_db.analysis.queries import summarise
    from stuckat.signatures_db.database import all_records, records_of

    database = db_selection.open_model(databases, model)
    rows = [summarise(record) for record in records_of(database).values()]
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
    means = []
    if not model.is_permanent:
        shares, means = dict.fromkeys(_STRIKE_SHARES, percent), ["latency", "lifetime"]
        if any(row["undecided_rate"] for row in rows):
            shares["undecided_rate"] = percent
    print_table(rows, ["unit", "revision", *counts, *shares, *means], **shares)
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
    if any(row.get("cut_off_rate") for row in rows):
        click.echo(_CUT_OFF)
    if others := sorted({record.model.name for record in all_records(database)} - {model.name}):
        also = " and ".join(others)
        click.echo(f"These are {model} faults. The option --fault-model shows the {also} ones.")


db.add_command(db_export.export)
db.add_command(db_report.report)
db.add_command(db_safety.safety)


@db.command("list")
@options.databases
@options.fault_model
@db_selection.filters
@click.option(
    "--sort",
    type=click.Choice(_SORT_COLUMNS),
    help="Sort by this column, largest first. error_median and error_max are relative errors of "
    "the wrong results. density is the share of the results within the fault's shape that are "
    "wrong. depth is for transition faults, and the last two are for transient ones.",
)
@click.option(
    "--near-critical",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Keep only signatures whose site lies on a path that is at least this share of its "
    "unit's longest, such as 0.9. A small delay matters only there.",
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
    model: FaultModel,
    sort: str | None,
    near_critical: float | None,
    limit: int | None,
    undetected: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List signatures, one on each line.

    "shape" says which results go wrong together. "weight" is the number of equivalent faults that
    share the signature. "activation" is the share of the input vectors on which an output is wrong.
    For a transient fault, it is the share of the strikes after which one is. "severity" is the
    largest error in a dot product, relative to the product's typical size. "depth" is the number of
    gates on the longest path through the fault's site.

    Repeat a filter to accept several values, as in --stage add --stage round.

    \b
    Example:
      stuckat db list --unit fma_bf16 --stage multiply --sort activation --limit 10
    """
    prepare_for_tables()
    from stuckat.signatures_db.analysis.paths import near_critical_rows
    from stuckat.signatures_db.analysis.queries import of_units, select
    from stuckat.signatures_db.database import records_of
    from stuckat.signatures_db.export.tables import write_text

    if undetected and sort:
        raise OptionError(f"an undetected fault has no {sort} to sort by")
    if undetected and near_critical is not None:
        raise OptionError("--near-critical chooses among signatures, so leave out --undetected")
    units = filters.pop("unit")
    database = db_selection.open_model(databases, model, units)
    if undetected:
        table = select(select(database.faults, **filters), status=["masked"])
    else:
        table = select(database.signatures, **filters)
    table = of_units(table, database.units, units)
    if near_critical is not None:
        table = near_critical_rows(table, records_of(database).values(), near_critical)
    if sort in _SORTS_OF_SOME_MODELS and database.signatures[sort].null_count == len(
        database.signatures
    ):
        raise OptionError(f"these {model} signatures have no {sort} to sort by")
    if sort:
        table = table.sort_by([(sort, "descending")])
    table = table.slice(0, limit)
    if as_json:
        write_text(table, "json", sys.stdout)
    else:
        columns = _UNDETECTED_COLUMNS if undetected else _SIGNATURE_COLUMNS
        if undetected and model != STUCK_AT:
            columns = [name for name in columns if name != "stuck_at"]
        if model.has_memory:
            columns = [*columns, "depth"]
        if sort and sort not in columns:
            columns = [*columns, sort]
        if undetected and table["proof"].null_count < len(table):
            columns = [*columns, "proof"]
        print_table(table.select(columns).to_pylist(), columns, activation=percent)


@db.command()
@options.databases
@options.fault_model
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
    model: FaultModel,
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

    A transient fault is tried in many strikes, each of which inverts its site in one cycle.
    "silent_rate" is then the share of the strikes that corrupt data with no alarm, which is the
    block's vulnerability. "masked_rate" is the share that leave no trace, and "latent_rate" the
    share that never show but stay in the state. "latency" is the mean number of cycles until an
    output is wrong, and "lifetime" the mean number of clock edges that an error survives. That is a
    lower bound if "cut_off_rate", the share that lasted as long as they were followed, is above 0.
    "undecided_rate", if it is shown, is the most by which "silent_rate" can be too low, because an
    alarm window ran past the horizon.

    \b
    Example:
      stuckat db blocks --unit fma_bf16 --sort severity
    """
    prepare_for_tables()
    from stuckat.cli.report import print_blocks
    from stuckat.signatures_db.analysis.blocks import rank_blocks
    from stuckat.signatures_db.analysis.queries import select
    from stuckat.signatures_db.database import records_of

    database = db_selection.open_model(databases, model, unit)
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
    "--quick",
    is_flag=True,
    help="Check the files' checksums and fault counts, but do not simulate.",
)
@options.jobs
@options.as_json
def check(databases: tuple[Path, ...], quick: bool, jobs: int, as_json: bool) -> None:
    """Check that a database is intact, and that simulation gives the same rows.

    Every sampled fault of every model is simulated again from the stored netlist and stimulus,
    which does not need Verilator.
    The exit status is 1 if a row differs, and 2 if a file is damaged.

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
                "fault_model": record.model.name,
                "signatures": signatures,
                "passed": not problem,
                "problem": problem,
            }
        )
    if as_json:
        print_json(rows)
    else:
        print_table(rows, ["unit", "fault_model", "signatures", "passed"])
    if problems := [
        f"{record.key}: {row['problem']}"
        for record, row in zip(records, rows, strict=True)
        if row["problem"]
    ]:
        raise CheckFailedError("\n".join(problems))
