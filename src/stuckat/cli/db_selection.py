"""How the `stuckat db` commands choose what to read: a fault model, units, and filters on rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stuckat.cli import options
from stuckat.core.errors import OptionError
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel

if TYPE_CHECKING:
    from stuckat.signatures_db.database import Database

filters = options.combine(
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
        help="Keep only faults that give a wrong output on at least this share of the vectors, "
        "or of the strikes.",
    ),
    click.option(
        "--max-activation",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="Keep only faults that give a wrong output on at most this share of the vectors, "
        "or of the strikes.",
    ),
)


def open_stuck_at(paths: Sequence[Path], purpose: str, units: Sequence[str] = ()) -> "Database":
    """Open databases for something that covers only stuck-at faults, and refuse one that has none.

    Args:
        paths: The databases. If there are none, the bundled one is opened.
        purpose: What needs the faults, such as "the safety metrics".
        units: The units that were asked for.
    """
    from stuckat.signatures_db.database import Database, check_has_model
    from stuckat.signatures_db.storage.folder import BUNDLED, read_records

    opened = {path: read_records(path) for path in paths or [BUNDLED]}
    for path, own in opened.items():
        if all(record.model != STUCK_AT for record in own):
            raise OptionError(
                f"{path} has no stuck-at faults, and {purpose} cover only those; extract into it "
                "again, without --fault-model"
            )
    database = Database(record for path in paths or [BUNDLED] for record in opened[path])
    check_has_model(database, STUCK_AT, units)
    return database


def open_model(paths: Sequence[Path], model: FaultModel, units: Sequence[str] = ()) -> "Database":
    """Open the faults of one model in the databases at `paths`, or in the bundled one.

    Raises:
        UnknownNameError: There are none, or one of `units` has only faults of other models.
    """
    from stuckat.signatures_db.database import check_has_model, open_all

    database = open_all(paths, model)
    check_has_model(database, model, units)
    return database
