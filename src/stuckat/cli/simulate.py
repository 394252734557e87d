"""`stuckat simulate`, which runs one design on given input vectors, with at most one fault.

The command prints the design's outputs and stores nothing. It shows what a unit computes, and lets
a user reproduce the wrong outputs that the signature database records for a fault.
"""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError

if TYPE_CHECKING:
    from stuckat.extractor.extract import EngineName
    from stuckat.extractor.revisions import Revision
    from stuckat.gates.netlist.faults import Fault
    from stuckat.gates.netlist.graph import Netlist
    from stuckat.signatures_db.database import Database


def _resolve_fault(
    revision: "Revision", database: "Database", identifier: str
) -> tuple["Netlist", "Fault"]:
    """Find a fault by its ID, together with the netlist that the ID refers to.

    An ID includes a revision, which is a hash of a netlist. If that hash is the design's, the
    design's netlist is used. Otherwise the netlist comes from the database. It must then be of the
    same unit and, for a user's design, have been made from the same source files.
    """
    from stuckat.gates.netlist.faults import FaultList, split_id
    from stuckat.signatures_db.database import find_fault
    from stuckat.signatures_db.storage.record import USER_FAMILY

    netlist = revision.netlist
    name, fault = split_id(identifier) or ("", None)
    if fault and name == netlist.name and FaultList(netlist).representative(fault):
        return netlist, fault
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
    help="Inject the fault with this ID. It need not have a signature in any database.",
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

    inputs = StimulusOptions(file=file, scope=scope, scan=scan)
    database = open_all(databases)
    units, user_designs = load_designs(names, design_settings)
    if len(units) + len(user_designs) > 1:
        raise OptionError("simulate takes one design: a unit, a .bench file, or Verilog files")
    revision = inputs.simulated(
        user_designs[0].revision if user_designs else revision_of(units[0], bundled_records())
    )
    netlist, faults = revision.netlist, []
    if signature is not None:
        netlist, fault = _resolve_fault(revision, database, signature)
        faults.append(fault)
    driven = drive(
        (user_designs or units)[0], dataclasses.replace(revision, netlist=netlist), inputs
    )
    stimulus = driven.stimulus
    for design in user_designs:
        check_resets(design, stimulus)
    runs_rtl = engine == "verilator" and not faults and not scan  # The RTL has no scan chain.
    if runs_rtl and units:
        write_chunks(sys.stdout, netlist.outputs, simulate_rtl(units[0], netlist, stimulus))
    elif runs_rtl and user_designs[0].mapped:
        write_chunks(sys.stdout, netlist.outputs, run_rtl(user_designs[0], stimulus.chunks()))
    else:
        with open_engine(engine, netlist, faults) as simulator:
            outputs = simulator.simulate(stimulus.chunks(), *faults)
            write_chunks(sys.stdout, netlist.outputs, outputs)
    sys.stdout.flush()
    for note in driven.check_recording():
        print_status(f"{netlist.unit}: {note}")
