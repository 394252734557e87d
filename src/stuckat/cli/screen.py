"""`stuckat screen`: test a device with chosen operands, or examine the evidence of alarms.

This module parses the options, and sets up a simulated chip if one is asked for.
`detect/screening/` does the testing, `detect/evidence/` the examining, and `screen_output.py` the
printing.
"""

import dataclasses
import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stuckat.cli import options
from stuckat.cli.output import print_json
from stuckat.cli.screen_output import print_recorded_device, print_screening
from stuckat.core.chip import Chip, count_tiles, parse_chip
from stuckat.core.errors import CheckFailedError, OptionError, join_names, unknown_name_error
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FaultModel

if TYPE_CHECKING:
    import torch

    from stuckat.injector.site import FaultSite
    from stuckat.signatures_db.database import Database
    from stuckat.signatures_db.storage.record import UnitRecord

# `--size` must be a multiple of 16. Its default is 256 on a CPU, and 4096 on other devices.
_SIZE_STEP, _CPU_SIZE, _OTHER_SIZE = 16, 256, 4096
_RUNS, _MOST_RUNS = 2, 1_000_000


def _records_to_screen(
    db: "Database", model: FaultModel, units: tuple[str, ...], fault: str | None
) -> list["UnitRecord"]:
    """Return the named units, or else the fault's unit, or else all that can be screened.

    Screening needs only a unit's netlist, so a record of another model will do.
    """
    from stuckat.detect.screening.circuits import why_not_screenable
    from stuckat.signatures_db.database import (
        bundled_records,
        current_units,
        find_fault,
        records_of,
    )

    own: dict[str, UnitRecord] = {}
    for preferred in (model, *FAULT_MODELS.values()):
        for record in records_of(db, preferred).values():
            if record.info["current"]:
                own.setdefault(record.info["unit"], record)
    known = current_units(db) | own
    if fault:  # Use the netlist that the fault's ID names, even if the unit has a newer one.
        faulty = find_fault(db, fault)[0]
        sampled = (*records_of(db).values(), *bundled_records())
        faulty = next((record for record in sampled if record.name == faulty.name), faulty)
        known[faulty.info["unit"]] = faulty
    for unit in units:
        if unit not in known:
            raise unknown_name_error("unit", unit, known)
    if units:
        return [known[unit] for unit in dict.fromkeys(units)]
    if fault:
        return [faulty]
    # If none can be screened, return them all, so that the first one's reason is reported.
    return [record for record in own.values() if not why_not_screenable(record)] or [*own.values()]


def _simulated_site(
    db: "Database", fault: str, chip: str | None, place: str | None, duty: float | None
) -> "FaultSite":
    """Place `--fault` on a simulated chip."""
    from stuckat.study.spec.settings import CONDITION_CHECKS, Conditions, site_of

    settings = {"chip": chip, "place": place}
    checked = {key: CONDITION_CHECKS[key](key, value) for key, value in settings.items() if value}
    site = site_of(Conditions(fault=fault, **checked), db)
    return site if duty is None else dataclasses.replace(site, duty=duty)


def _check_reach(site: "FaultSite", size: int) -> None:
    """Check that a matmul of this size uses the faulty unit."""
    core, row, column = site.place or (0, 0, 0)
    tiles = math.prod(count_tiles(site.chip or Chip(), (1, size, size)))
    if max(row, column) >= size or core >= tiles:
        raise OptionError(
            f"a matmul of size {size} does not reach that place; give a larger --size"
        )


def _test_device(
    db: "Database",
    records: list["UnitRecord"],
    device: "torch.device",
    size: int,
    site: "FaultSite | None",
    *,
    model: FaultModel,
    runs: int,
    chip: Chip,
    prove: bool,
    as_json: bool,
) -> None:
    """Run each unit's vectors on a device, or on a chip with the fault `site`, and report."""
    from stuckat.core.workers.progress import progress
    from stuckat.detect.screening.device import Matmul
    from stuckat.detect.screening.dictionary import completed, dictionary_of
    from stuckat.detect.screening.reference import reference_kernel
    from stuckat.detect.screening.verdict import PASSED, SKIPPED, screened
    from stuckat.injector.entry import inject

    matmul, verdicts = Matmul(), []
    with ExitStack() as stack:
        if site:
            _check_reach(site, size)
            stack.enter_context(reference_kernel(matmul))
            stack.enter_context(inject(matmul, site, db=db))
        for record in records:
            dictionary, proofs = dictionary_of(record, model=model), None
            if prove:
                dictionary, proofs = completed(dictionary, record)
            matmuls = runs * len(dictionary.vectors)
            with progress(f"{dictionary.unit}: on {device}", matmuls) as advance:
                verdict = screened(
                    dictionary, matmul, device, size, advance=advance, runs=runs, chip=chip
                )
            if proofs:
                verdict["proofs"] = proofs
            verdicts.append(verdict)
    if as_json:
        print_json(verdicts)
    else:
        print_screening(verdicts)
    if all(verdict["result"] == SKIPPED for verdict in verdicts):
        raise OptionError(f"nothing was screened: {verdicts[0]['note']}")
    if failed_units := [
        verdict["unit"] for verdict in verdicts if verdict["result"] not in (PASSED, SKIPPED)
    ]:
        raise CheckFailedError(
            f"positions on {device} disagree on the vectors of {', '.join(failed_units)}"
        )


def _examine_evidence(
    paths: tuple[Path, ...],
    db: "Database",
    units: tuple[str, ...],
    device: "torch.device",
    site: "FaultSite | None",
    *,
    model: FaultModel,
    as_json: bool,
) -> None:
    """Judge evidence, replay it on a device or on a chip with the fault `site`, and report."""
    from stuckat.core.workers.progress import progress
    from stuckat.detect.evidence.files import evidence_files
    from stuckat.detect.evidence.replay import OTHER_ERRORS, Kernel
    from stuckat.detect.evidence.verdict import NOT_JUDGED, WRONG, examined, verdicts_on
    from stuckat.detect.screening.circuits import check_screenable
    from stuckat.injector.entry import inject

    files, kernel, examinations = evidence_files(paths), Kernel(), []
    records = _records_to_screen(db, model, units, None)
    for record in records if units else ():
        check_screenable(record)
    with (
        inject(kernel, site, db=db) if site else nullcontext(),
        progress(f"judging, and replaying on {device}", len(files)) as advance,
    ):
        for path in files:
            examinations.append(examined(path, kernel, device))
            advance(1)
    verdicts = verdicts_on(
        examinations, records, None if site else device, named=bool(units), model=model
    )
    if as_json:
        print_json(verdicts)
    else:
        for index, verdict in enumerate(verdicts):
            click.echo("\n" if index else "", nl=False)
            print_recorded_device(verdict)
    if wrong := [verdict for verdict in verdicts if verdict["result"] == WRONG]:
        ranks = sorted({verdict["rank"] for verdict in wrong})
        raise CheckFailedError(
            f"the evidence of rank {join_names(list(map(str, ranks)))} has wrong outputs"
        )
    if any(verdict["replay"] == OTHER_ERRORS for verdict in verdicts):
        raise CheckFailedError(f"the replay on {device} has wrong outputs")
    if unjudged := {verdict["rank"] for verdict in verdicts if verdict["result"] == NOT_JUDGED}:
        raise OptionError(
            f"the evidence of rank {join_names(list(map(str, sorted(unjudged))))} cannot be "
            "judged; examine an earlier alarm, or test the device with `stuckat screen --device`"
        )


@click.command()
@click.argument("evidence", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--unit",
    "units",
    multiple=True,
    metavar="UNIT",
    help="Test with the operands that were chosen for this unit, or try its faults on EVIDENCE; "
    "may be repeated.  [default: every arithmetic unit, or those that fit the evidence]",
)
@click.option(
    "--device",
    default="auto",
    metavar="NAME",
    help="The torch device to test or to replay on, such as cpu or cuda:3.  "
    "[default: auto, which is cuda if it is available, and otherwise cpu]",
)
@click.option(
    "--size",
    type=click.IntRange(_SIZE_STEP, 16384),
    metavar="N",
    help=f"The rows and columns of each matmul, a multiple of {_SIZE_STEP}.  "
    f"[default: {_CPU_SIZE} on a CPU, and otherwise {_OTHER_SIZE}]",
)
@click.option(
    "--runs",
    type=click.IntRange(1, _MOST_RUNS),
    metavar="N",
    help="How many times to run each dot product. Two runs show whether errors repeat, and more "
    f"catch rarer marginal defects.  [default: {_RUNS}]",
)
@options.fault_model
@click.option(
    "--fault",
    metavar="ID",
    help="Use a simulated chip that has this fault, of any model, instead of real hardware.",
)
@click.option(
    "--duty",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="P",
    help="With --fault, make it a marginal defect, which acts in this share of its unit's "
    "operations.  [default: 1]",
)
@click.option(
    "--chip",
    metavar="CHIP",
    help="The layout of the simulated chip, or of the device, for the limits of a pass: a100, "
    "h100, or CORESxROWSxCOLS for that many cores with a grid of units in each. Each core's "
    "capacities may follow, as in h100,register_file_bytes=4096,cache_bytes=8192.  "
    "[default: 1x16x16 on a CPU, and otherwise h100]",
)
@click.option(
    "--place",
    metavar="CORE,ROW,COL",
    help="With --fault, the faulty unit's core, row and column.  [default: 0,0,0]",
)
@click.option(
    "--prove",
    is_flag=True,
    help="For each sampled fault that the usual dot products miss, have a SAT solver add one that "
    "exposes it, or prove that none can.",
)
@options.databases
@options.as_json
def screen(
    evidence: tuple[Path, ...],
    units: tuple[str, ...],
    device: str,
    size: int | None,
    runs: int | None,
    model: FaultModel,
    fault: str | None,
    duty: float | None,
    chip: str | None,
    place: str | None,
    prove: bool,
    databases: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Test a device's matmuls or examine an alarm's evidence, and name the likeliest fault.

    For each hardware unit in the database, up to 256 dot products are chosen to expose its faults.
    Each becomes a matmul in which every output element is that same dot product. A faulty unit then
    shows as elements that differ from the known result, or from the other elements. The exit status
    is 1 if any differ. The verdict says whether the errors repeat from run to run, or else how rare
    a marginal defect could have passed.

    --fault-model says which faults the dot products are chosen for, and the stages are ranked
    among. A transient fault leaves no defect, so it cannot be screened for.

    Choosing the dot products takes some seconds for each unit, and is cached for later runs.

    EVIDENCE is files that watch(evidence=FOLDER) saved, or folders with them at any depth. With it,
    the command judges the recorded results in FP64, replays their matmuls on the device, and ranks
    the RTL stages whose faults give the same wrong values. The exit status is 1 if a device was
    wrong, and 2 if its evidence cannot be judged.

    \b
    Examples:
      stuckat screen --device cuda:3 --unit tensor_h100_bf16
      stuckat screen --fault-model transition --runs 100
      stuckat screen --fault fma_bf16.9ee4f1.n1246.sa1 --place 0,3,5
      stuckat screen evidence/ --device cuda:1
    """
    if size and size % _SIZE_STEP:
        raise OptionError(f"--size must be a multiple of {_SIZE_STEP}, not {size}")
    if not fault and (place or duty or (chip and evidence)):
        option = "--place" if place else "--duty" if duty else "--chip"
        raise OptionError(f"{option} describes a simulated fault here; give --fault too")
    if evidence and runs:
        raise OptionError("evidence is replayed once; leave out --runs")
    if evidence and size:
        raise OptionError("evidence is replayed at its own size; leave out --size")
    if evidence and prove:
        raise OptionError("evidence brings its own operands; leave out --prove")
    from stuckat.detect.checks.precision import full_precision
    from stuckat.detect.screening.device import device_named
    from stuckat.detect.screening.dictionary import check_model
    from stuckat.signatures_db.database import open_all

    check_model(model)
    db, torch_device = open_all(databases), device_named(device)
    site = _simulated_site(db, fault, chip, place, duty) if fault else None
    click.get_current_context().with_resource(full_precision(torch_device))
    if evidence:
        _examine_evidence(evidence, db, units, torch_device, site, model=model, as_json=as_json)
        return
    on_cpu = torch_device.type == "cpu"
    if site:
        layout = site.for_device(is_accelerator=not on_cpu).chip or Chip()
    else:
        layout = parse_chip(chip) if chip else Chip() if on_cpu else Chip.h100()
    _test_device(
        db,
        _records_to_screen(db, model, units, fault),
        torch_device,
        size or (_CPU_SIZE if on_cpu else _OTHER_SIZE),
        site,
        model=model,
        runs=runs or _RUNS,
        chip=layout,
        prove=prove,
        as_json=as_json,
    )
