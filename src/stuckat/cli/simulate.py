"""`stuckat simulate`: one design, one stimulus, and at most one fault."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.core.errors import OptionError

if TYPE_CHECKING:
    from stuckat.extractor.extract import EngineName
    from stuckat.extractor.revisions import Revision
    from stuckat.gates.netlist.faults import Fault
    from stuckat.gates.netlist.graph import Netlist
    from stuckat.signatures_db.database import Database


def _find(revision: "Revision", database: "Database", identifier: str) -> tuple["Netlist", "Fault"]:
    """Give a fault with its own netlist: the design's, or one that a database made from it."""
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
    stored = record.netlist  # An export for replay says here that it has none.
    families = (revision.family, record.info["family"])
    # Ties that are left out come from the database.
    recorded = {(each["name"], each["value"]) for each in record.info["parameters"]}
    same_ties = {
        each for each in revision.parameters.items() if each[0].startswith("tie ")
    } <= recorded
    same = same_ties and record.info["source_digest"] == revision.source_digest
    if USER_FAMILY in families and not same:
        raise OptionError(
            f"{identifier} comes from other sources or options than these; "
            "give those that it was extracted with, or extract again"
        )
    return stored, fault


@click.command()
@click.argument("names", metavar="DESIGN", nargs=-1)
@click.option(
    "--stimulus",
    "file",
    required=True,
    type=options.stimulus_file,
    help="A CSV with a column per input and a row per vector or clock cycle, in hex.",
)
@click.option(
    "--signature", "--fault", metavar="ID", help="Inject this fault; it need not have a signature."
)
@options.databases
@options.engine
@design_options
def simulate(
    names: tuple[str, ...],
    file: Path,
    signature: str | None,
    databases: tuple[Path, ...],
    engine: "EngineName",
    **described: Any,
) -> None:
    """Print a design's outputs for each row of a stimulus, as CSV.

    DESIGN is a built-in unit, a .bench circuit, or Verilog files. With --engine verilator and no
    fault, the RTL itself runs; otherwise its netlist does.

    \b
    Example:
      printf 'a,b,c\\n3fc0,4000,3f80\\n' > in.csv
      stuckat simulate fma_bf16 --stimulus in.csv
    """
    import dataclasses

    from stuckat.cocotb_tb.verilator.rtl_ports import simulate_rtl
    from stuckat.extractor.extract import open_engine
    from stuckat.extractor.revisions import revision_of
    from stuckat.extractor.stimulus.selection import make_stimulus
    from stuckat.extractor.user_design.loading import check_resets
    from stuckat.extractor.user_design.rtl_check import run_rtl
    from stuckat.gates.simulate.vector_csv import write_chunks
    from stuckat.signatures_db.database import bundled_records, open_all

    database = open_all(databases)
    units, own = load_designs(names, described)
    if len(units) + len(own) > 1:
        raise OptionError("simulate takes one design: a unit, a .bench file, or Verilog files")
    revision = own[0].revision if own else revision_of(units[0], bundled_records())
    netlist, faults = revision.netlist, []
    if signature is not None:
        netlist, fault = _find(revision, database, signature)
        faults.append(fault)
    stimulus = make_stimulus(dataclasses.replace(revision, netlist=netlist), file=file)
    for design in own:
        check_resets(design, stimulus)
    if engine == "verilator" and not faults and units:
        write_chunks(sys.stdout, netlist.outputs, simulate_rtl(units[0], netlist, stimulus))
    elif engine == "verilator" and not faults and own[0].mapped:
        write_chunks(sys.stdout, netlist.outputs, run_rtl(own[0], stimulus.chunks()))
    else:
        with open_engine(engine, netlist, faults) as simulator:
            outputs = simulator.simulate(stimulus.chunks(), *faults)
            write_chunks(sys.stdout, netlist.outputs, outputs)
