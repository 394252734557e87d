"""`stuckat simulate`, which runs one design on given input vectors, with at most one fault.

The command prints the design's outputs and stores nothing. It shows what a unit computes, and lets
a user reproduce the wrong outputs that the signature database records for a fault.
"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from stuckat.extractor.extract import EngineName
    from stuckat.extractor.revisions import Revision
    from stuckat.gates.netlist.faults import Fault
    from stuckat.gates.netlist.graph import Netlist
    from stuckat.gates.simulate.stimulus import Stimulus
    from stuckat.signatures_db.database import Database


def _resolve_fault(
    revision: "Revision", database: "Database", identifier: str
) -> tuple["Netlist", "Fault"]:
    """Find a fault by its ID, together with the netlist that the ID refers to.

    An ID includes a revision, which is a hash of a netlist. If that hash is the design's, the
    design's netlist is used. Otherwise the netlist comes from the database. It must then be of the
    same unit and, for a user's design, have been made from the same source files.
    """
    from stuckat.gates.netlist.fault_models import SA0
    from stuckat.gates.netlist.faults import GATE_OUTPUT, FaultList, split_id
    from stuckat.signatures_db.database import find_fault
    from stuckat.signatures_db.storage.record import USER_FAMILY

    netlist = revision.netlist
    name, fault = split_id(identifier) or ("", None)
    if fault and name == netlist.name:
        if FaultList(netlist, fault.model).representative(fault):
            return netlist, fault
        if FaultList(netlist).representative(fault._replace(type=SA0)):
            is_branch = fault.pin != GATE_OUTPUT and not fault.model.has_branches
            reason = "is a branch; name a whole net" if is_branch else "carries the clock"
            raise OptionError(f"{name} has no {fault.model} fault at {fault.site}, which {reason}")
    record, fault = find_fault(database, identifier)
    if record.info["unit"] != netlist.unit:
        raise OptionError(
            f"{identifier} is a fault of {record.info['unit']}, not of {netlist.unit}"
        )
    stored_netlist = record.netlist  # This raises if the database was exported without netlists.
    # Any --tie that is given must match the database. The user may leave them out, since the stored
    # netlist already has its inputs tied.
    stored_parameters = {(row["name"], row["value"]) for row in record.info["parameters"]}
    ties = {(key, value) for key, value in revision.parameters.items() if key.startswith("tie ")}
    same_design = (
        ties <= stored_parameters and record.info["source_digest"] == revision.source_digest
    )
    if USER_FAMILY in (revision.family, record.info["family"]) and not same_design:
        raise OptionError(
            f"{identifier} comes from other sources or options than these; "
            "give those that it was extracted with, or extract again"
        )
    return stored_netlist, fault


def _check_timing(
    netlist: "Netlist", fault: "Fault | None", *, at: int | None, duty: float | None
) -> None:
    """Refuse an --at or a --duty that does not suit the fault, and the lack of a needed --at."""
    if fault is None:
        if at is not None or duty is not None:
            option = "--duty" if at is None else "--at"
            raise OptionError(f"{option} says when a fault acts; name the fault with --fault")
    elif fault.model.is_permanent:
        if at is not None:
            raise OptionError(
                f"--at is for a transient fault, and a {fault.model} fault is permanent; leave it "
                "out, or give --duty to make the fault act in only some cycles"
            )
    elif duty is not None:
        raise OptionError(
            "--duty is for a permanent fault, and a transient one acts once; use --at instead"
        )
    elif at is None and (netlist.flip_flops or netlist.clock is not None):
        raise OptionError(
            f"a transient fault acts in one cycle, and {netlist.unit} has a clock; give that cycle "
            "with --at, counting the first row of the stimulus as 0"
        )


def _strike(fault: "Fault", cycle: int, stimulus: "Stimulus") -> "Fault":
    """Give a transient fault its cycle, which must lie within the stimulus."""
    if cycle >= stimulus.vectors:
        raise OptionError(
            f"--at {cycle} is past the end of the stimulus; give a cycle from 0 to "
            f"{stimulus.vectors - 1}"
        )
    return fault._replace(cycle=cycle)


def _acting_cycles(duty: float, seed: int) -> "Callable[[int, int], NDArray[np.bool_]]":
    """Make the engines' `acts`. Each cycle's draw depends only on the seed and its own number."""
    from stuckat.core.seeds import uniform

    return lambda first_cycle, count: uniform(seed, "duty", count, first_cycle) < duty


def _check_duty(_context: click.Context, _option: click.Parameter, duty: float | None) -> Any:
    if duty is not None and not 0 < duty <= 1:  # Unlike `click.FloatRange`, this refuses NaN.
        raise click.BadParameter(f"{duty:g} is not a chance above 0 and at most 1, such as 1e-3")
    return duty


@click.command()
@click.argument("names", metavar="DESIGN", nargs=-1)
@click.option(
    "--stimulus",
    "file",
    required=True,
    type=options.stimulus_file,
    help="Read the inputs from this VCD or FST waveform, or from this CSV file. A CSV has a column "
    "for each input and a row for each vector or clock cycle, and holds bit patterns in hex.",
)
@options.scope
@options.scan
@click.option(
    "--signature",
    "--fault",
    metavar="ID",
    help="Inject the fault with this ID, which may be of any fault model. It need not have a "
    "signature in any database.",
)
@click.option(
    "--at",
    type=click.IntRange(min=0),
    metavar="CYCLE",
    help="Make a transient fault (an ID that ends in .flip) act in this cycle or vector, counted "
    "from 0. A design with a clock needs it. Without one, the default is a flip in every vector.",
)
@click.option(
    "--duty",
    type=float,
    callback=_check_duty,
    metavar="P",
    help="Make a stuck-at or transition fault marginal: it acts in each cycle or vector with this "
    "chance, which is above 0 and at most 1.  [default: 1]",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    metavar="N",
    help="Seed the cycles that --duty draws. Both engines draw the same ones.  [default: 0]",
)
@options.databases
@options.engine
@design_options
def simulate(
    names: tuple[str, ...],
    file: Path,
    scope: str | None,
    scan: bool,
    signature: str | None,
    at: int | None,
    duty: float | None,
    seed: int | None,
    databases: tuple[Path, ...],
    engine: "EngineName",
    **design_settings: Any,
) -> None:
    """Print a design's outputs for each vector of a stimulus, as CSV.

    DESIGN is a built-in unit, a .bench circuit, or one or more Verilog files. Normally the
    design's gate netlist is simulated. With --engine verilator and no fault, its RTL is simulated
    instead.

    If a waveform records other outputs than the fault-free netlist gives, the outputs are still
    printed, and the exit status is 1.

    \b
    Example, which computes 1.5 * 2 + 1 in BF16:
      printf 'a,b,c\\n3fc0,4000,3f80\\n' > in.csv
      stuckat simulate fma_bf16 --stimulus in.csv

    \b
    Examples with a transient fault and with a marginal one:
      stuckat simulate cpu.v --stimulus run.vcd --fault cpu.3fa9c1.n40.flip --at 120
      stuckat simulate cpu.v --stimulus run.vcd --fault cpu.3fa9c1.n40.str --duty 1e-3
    """
    prepare_for_tables()
    from stuckat.cocotb_tb.verilator.rtl_ports import simulate_rtl
    from stuckat.core.workers.progress import print_status
    from stuckat.extractor.extract import open_engine
    from stuckat.extractor.preparation import StimulusOptions, drive
    from stuckat.extractor.revisions import revision_of
    from stuckat.extractor.user_design.loading import check_resets
    from stuckat.extractor.user_design.rtl_check import run_rtl
    from stuckat.gates.simulate.vector_csv import write_chunks
    from stuckat.signatures_db.database import bundled_records, open_all

    if seed is not None and duty is None:
        raise OptionError("--seed chooses the cycles of --duty; give --duty too, or leave it out")
    inputs = StimulusOptions(file=file, scope=scope, scan=scan)
    database = open_all(databases)
    units, user_designs = load_designs(names, design_settings)
    if len(units) + len(user_designs) > 1:
        raise OptionError("simulate takes one design: a unit, a .bench file, or Verilog files")
    revision = inputs.simulated(
        user_designs[0].revision if user_designs else revision_of(units[0], bundled_records())
    )
    netlist, fault = revision.netlist, None
    if signature is not None:
        netlist, fault = _resolve_fault(revision, database, signature)
    _check_timing(netlist, fault, at=at, duty=duty)
    driven = drive(
        (user_designs or units)[0], dataclasses.replace(revision, netlist=netlist), inputs
    )
    stimulus = driven.stimulus
    if fault and at is not None:
        fault = _strike(fault, at, stimulus)
    acts = None if duty is None else _acting_cycles(duty, seed or 0)
    for design in user_designs:
        check_resets(design, stimulus)
    runs_rtl = engine == "verilator" and not fault and not scan  # The RTL has no scan chain.
    if runs_rtl and units:
        write_chunks(sys.stdout, netlist.outputs, simulate_rtl(units[0], netlist, stimulus))
    elif runs_rtl and user_designs[0].mapped:
        write_chunks(sys.stdout, netlist.outputs, run_rtl(user_designs[0], stimulus.chunks()))
    else:
        with open_engine(engine, netlist, [fault] if fault else []) as simulator:
            outputs = simulator.simulate(stimulus.chunks(), fault, acts)
            write_chunks(sys.stdout, netlist.outputs, outputs)
    sys.stdout.flush()
    if acts:
        acted = sum(int(acts(block.start, block.vectors).sum()) for block in stimulus.blocks())
        print_status(f"The fault acted in {acted:,} of {stimulus.vectors:,} rows.")
    for note in driven.check_recording():
        print_status(f"{netlist.unit}: {note}")
