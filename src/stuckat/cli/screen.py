"""`stuckat screen`: test a device with operand vectors that are chosen from the database."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.chip import Chip, tiles_in
from stuckat.core.errors import CheckFailedError, OptionError, unknown_name

if TYPE_CHECKING:
    from stuckat.injector.site import FaultSite
    from stuckat.signatures_db.database import Database
    from stuckat.signatures_db.storage.record import UnitRecord

_SIZE_STEP, _CPU_SIZE, _OTHER_SIZE = 16, 256, 4096
_SHOWN = 8  # positions


def _records(db: "Database", units: tuple[str, ...], fault: str | None) -> list["UnitRecord"]:
    from stuckat.detect.screening.circuits import obstacle
    from stuckat.signatures_db.database import current_units, find_fault, records_of

    known = current_units(db)
    if fault:  # its unit is screened in the fault's own revision
        faulty = find_fault(db, fault)[0]
        known[faulty.info["unit"]] = faulty
    for unit in units:
        if unit not in known:
            raise unknown_name("unit", unit, known)
    if units:
        return [known[unit] for unit in dict.fromkeys(units)]
    if fault:
        return [faulty]
    own = [each for each in records_of(db).values() if each.info["current"]]
    return [each for each in own if not obstacle(each)] or own


def _site(
    db: "Database", fault: str, chip: str | None, place: str | None, size: int
) -> "FaultSite":
    from stuckat.study.spec.settings import CONDITION_CHECKS, Conditions, site_of

    given = {"chip": chip, "place": place}
    checked = {key: CONDITION_CHECKS[key](key, value) for key, value in given.items() if value}
    site = site_of(Conditions(fault=fault, **checked), db)
    core, row, column = site.place or (0, 0, 0)
    if max(row, column) >= size or core >= math.prod(
        tiles_in(site.chip or Chip(), (1, size, size))
    ):
        raise OptionError(
            f"a matmul of size {size} does not reach that place; give a larger --size"
        )
    return site


def _print_details(verdict: dict[str, Any]) -> None:
    places = [f"({each['row']}, {each['column']})" for each in verdict["positions"][:_SHOWN]]
    more = verdict["wrong_positions"] - len(places)
    click.echo(
        f"\n{verdict['unit']}: wrong at {', '.join(places)}" + f" and {more:,} more" * bool(more)
    )
    if not verdict["signatures"]:
        click.echo("No fault of this unit spoils the same vectors.")
        return
    click.echo(f"\nThe likeliest stages, from the values at {tuple(verdict['diagnosed'])}:")
    print_table(verdict["stages"], ["stage", "match"])
    click.echo("\nThe likeliest faults:")
    print_table(verdict["signatures"], ["id", "stage", "match"])


@click.command()
@click.option(
    "--unit",
    "units",
    multiple=True,
    metavar="UNIT",
    help="Use this unit's vectors; may be repeated.  [default: every unit that computes]",
)
@click.option(
    "--device",
    default="auto",
    metavar="NAME",
    help="A torch device, such as cpu or cuda:3.  [default: auto, which is cuda if there is one]",
)
@click.option(
    "--size",
    type=click.IntRange(_SIZE_STEP, 16384),
    metavar="N",
    help=f"Rows and columns of each matmul.  [default: {_CPU_SIZE} on a CPU, else {_OTHER_SIZE}]",
)
@click.option("--fault", metavar="ID", help="Screen a simulated chip that has this fault.")
@click.option("--chip", metavar="CHIP", help="CORESxROWSxCOLS, a100 or h100.  [default: 1x16x16]")
@click.option(
    "--place", metavar="C,R,C", help="The faulty unit's core, row and column.  [default: 0,0,0]"
)
@options.databases
@options.as_json
def screen(
    units: tuple[str, ...],
    device: str,
    size: int | None,
    fault: str | None,
    chip: str | None,
    place: str | None,
    databases: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Test a device's matmuls, and name the likely fault where positions disagree.

    Every position of the output computes each of up to 256 dot products a unit. Choosing them
    takes some seconds a unit, once. The exit code is 1 if any position disagrees.

    \b
    Examples:
      stuckat screen --device cuda:3 --unit tensor_h100_bf16
      stuckat screen --fault fma_bf16.9ee4f1.n1246.sa1 --place 0,3,5
    """
    if size and size % _SIZE_STEP:
        raise OptionError(f"--size must be a multiple of {_SIZE_STEP}, not {size}")
    if not fault and (chip or place):
        raise OptionError("--chip and --place describe a simulated fault; give --fault too")
    from stuckat.core.workers.progress import progress
    from stuckat.detect.screening.device import Matmul, device_named, use_full_precision
    from stuckat.detect.screening.dictionary import dictionary_of
    from stuckat.detect.screening.reference import reference_kernel
    from stuckat.detect.screening.verdict import PASSED, SKIPPED, screened
    from stuckat.injector.injection import inject
    from stuckat.signatures_db.database import open_all

    db, chosen, matmul = open_all(databases), device_named(device), Matmul()
    records, verdicts = _records(db, units, fault), []
    size = size or (_CPU_SIZE if chosen.type == "cpu" else _OTHER_SIZE)
    use_full_precision()
    with ExitStack() as stack:
        if fault:
            stack.enter_context(reference_kernel(matmul))
            stack.enter_context(inject(matmul, _site(db, fault, chip, place, size), db=db))
        for record in records:
            dictionary = dictionary_of(record)
            with progress(f"{dictionary.unit}: on {chosen}", len(dictionary.vectors)) as advance:
                verdicts.append(screened(dictionary, matmul, chosen, size, advance=advance))
    if as_json:
        print_json(verdicts)
    else:
        print_table(verdicts, ["unit", "result", "vectors", "wrong_positions", "note"])
        for each in verdicts:
            if each["positions"]:
                _print_details(each)
    if all(each["result"] == SKIPPED for each in verdicts):
        raise OptionError(f"nothing was screened: {verdicts[0]['note']}")
    if bad := [each["unit"] for each in verdicts if each["result"] not in (PASSED, SKIPPED)]:
        raise CheckFailedError(f"positions on {chosen} disagree on the vectors of {', '.join(bad)}")
