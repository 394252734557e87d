"""The commands that work on RTL: units, verify, simulate, extract, and what `make rtl` runs."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError, OptionError

if TYPE_CHECKING:
    from stuckat.extractor.extract import EngineName

DEFAULT_SAMPLE = 2000


@click.command()
@options.as_json
def units(as_json: bool) -> None:
    """List the built-in units, with the columns of their stimulus files.

    \b
    Example:
      stuckat units
    """
    from stuckat.gates.units import built_in_units

    designs = built_in_units().values()

    def columns(buses: list[tuple[str, ...]]) -> list[str] | str:
        if as_json:
            return [column for bus in buses for column in bus]
        return ",".join(bus[0] if len(bus) == 1 else f"{bus[0]}..{bus[-1]}" for bus in buses)

    rows = [
        {
            "unit": design.name,
            "family": design.family,
            "format": design.format,
            "clocked": design.clock is not None,
            "inputs": columns([bus.columns for bus in design.inputs]),
            "outputs": columns([bus.columns for bus in design.outputs]),
            "parameters": dict(design.parameters),
        }
        for design in designs
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, ["unit", "format", "clocked", "inputs", "outputs"])


@click.command()
@click.argument("names", metavar="[UNIT]...", nargs=-1)
@options.seed
@options.as_json
def verify(names: tuple[str, ...], seed: int, as_json: bool) -> None:
    """Check units against independent models; by default, all of them.

    Each unit's RTL runs its cocotb regression in Verilator, and its netlist runs on the fast
    engine. Exits with 1 if any check fails.

    \b
    Example:
      stuckat verify fma_bf16
    """
    from stuckat.cocotb_tb.regression import check_netlist, check_rtl
    from stuckat.extractor.revisions import revision_of
    from stuckat.gates.units import built_in_unit, built_in_units
    from stuckat.signatures_db.database import bundled_records

    checks = []
    for design in [built_in_unit(name) for name in dict.fromkeys(names or built_in_units())]:
        checks += check_rtl(design, seed=seed)
        checks += check_netlist(design, revision_of(design, bundled_records()).netlist, seed=seed)
    rows = [dataclasses.asdict(check) | {"passed": check.failure is None} for check in checks]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, ["unit", "check", "vectors", "passed"])
    if failed := [f"{each.unit} ({each.check}): {each.failure}" for each in checks if each.failure]:
        raise CheckFailedError(
            "\n".join([f"{len(failed)} of {len(checks)} checks failed", *failed])
        )


@click.command()
@click.argument("name", metavar="DESIGN")
@click.option(
    "--stimulus",
    "file",
    required=True,
    type=options.stimulus_file,
    help="A CSV with a column per input and a row per vector or clock cycle, in hex.",
)
@click.option("--signature", metavar="ID", help="Inject this fault; it need not have a signature.")
@options.databases
@options.engine
def simulate(
    name: str, file: Path, signature: str | None, databases: tuple[Path, ...], engine: "EngineName"
) -> None:
    """Print a unit's outputs for each row of a stimulus, as CSV.

    With --engine verilator and no fault, the RTL itself runs; otherwise its netlist does.

    \b
    Example:
      printf 'a,b,c\\n3fc0,4000,3f80\\n' > in.csv
      stuckat simulate fma_bf16 --stimulus in.csv
    """
    from stuckat.cocotb_tb.rtl_ports import simulate_rtl
    from stuckat.extractor.extract import open_engine
    from stuckat.extractor.revisions import revision_of
    from stuckat.extractor.workloads import make_stimulus
    from stuckat.gates.units import built_in_unit
    from stuckat.gates.vector_csv import write_chunks
    from stuckat.signatures_db.database import bundled_records, find_fault, open_all

    design, database = built_in_unit(name), open_all(databases)
    if signature is None:
        netlist, faults = revision_of(design, bundled_records()).netlist, []
    else:
        record, fault = find_fault(database, signature)
        netlist, faults = record.netlist, [fault]
        if netlist.unit != name:
            raise OptionError(f"{signature} is a fault of {netlist.unit}, not of {name}")
    stimulus = make_stimulus(design, netlist, file=file)
    if engine == "verilator" and not faults:
        write_chunks(sys.stdout, netlist.outputs, simulate_rtl(design, netlist, stimulus))
    else:
        with open_engine(engine, netlist, faults) as simulator:
            write_chunks(
                sys.stdout, netlist.outputs, simulator.simulate(stimulus.chunks(), *faults)
            )


@click.command()
@click.argument("names", metavar="DESIGN...", nargs=-1, required=True)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DB",
    help="A new folder, or a database to replace.",
)
@click.option("--all", "every", is_flag=True, help="Simulate every collapsed fault.")
@click.option(
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help=f"Simulate N faults of each unit, drawn uniformly.  [default: {DEFAULT_SAMPLE}]",
)
@click.option(
    "--vectors",
    type=click.IntRange(1, 2**30),
    metavar="N",
    help="Use N vectors of Gaussian operands, or the first N of --stimulus.",
)
@click.option(
    "--stimulus",
    "file",
    type=options.stimulus_file,
    help="A trace from stuckat.record, or a CSV of vectors.  [default: the bundled GPT-2 trace]",
)
@options.engine
@click.option("--no-confirm", is_flag=True, help="Skip Verilator, and mark the rows unconfirmed.")
@click.option("--remap", is_flag=True, help="Run Yosys even if the RTL has a frozen netlist.")
@options.jobs
@options.seed
def extract(
    names: tuple[str, ...],
    out: Path,
    every: bool,
    sample: int | None,
    vectors: int | None,
    file: Path | None,
    engine: "EngineName",
    no_confirm: bool,
    remap: bool,
    jobs: int,
    seed: int,
) -> None:
    """Simulate units' stuck-at faults, and write their signatures to a database.

    Every signature's witnesses are replayed in Verilator with its fault injected. If one
    disagrees, nothing is written and the exit code is 1.

    \b
    Example:
      stuckat extract fma_bf16 --all --out my_db
    """
    from stuckat.core.progress import say
    from stuckat.extractor import extract as extractor
    from stuckat.extractor.revisions import revision_of
    from stuckat.extractor.workloads import make_stimulus
    from stuckat.gates.units import built_in_unit
    from stuckat.signatures_db import folder
    from stuckat.signatures_db.database import bundled_records

    if every and sample is not None:
        raise OptionError("--all and --sample exclude each other; give one")
    if out.resolve() == folder.BUNDLED:
        raise OptionError(f"{out} is the bundled database; `make rtl` regenerates it")
    designs = [built_in_unit(name) for name in dict.fromkeys(names)]
    folder.check_destination(out)
    revisions = [revision_of(design, [] if remap else bundled_records()) for design in designs]
    stimuli = [
        make_stimulus(each.design, each.netlist, file=file, vectors=vectors, seed=seed)
        for each in revisions
    ]
    records = [
        extractor.extract(
            revision,
            stimulus,
            sample=None if every else sample or DEFAULT_SAMPLE,
            seed=seed,
            jobs=jobs,
            engine=engine,
            confirmed=not no_confirm,
        )
        for revision, stimulus in zip(revisions, stimuli, strict=True)
    ]
    folder.write_records(out, records)
    total = sum(len(record.signatures) for record in records)
    say(f"wrote {total:,} {'unconfirmed' if no_confirm else 'confirmed'} signatures to {out}")


@click.command(hidden=True)
@click.argument("work", type=click.Path(path_type=Path))
@options.jobs
def bundle(work: Path, jobs: int) -> None:
    """Regenerate the bundled database, keeping finished units in WORK. Use `make rtl`."""
    from stuckat.extractor.bundle import regenerate
    from stuckat.gates.units import built_in_units
    from stuckat.signatures_db.folder import BUNDLED

    regenerate(built_in_units().values(), BUNDLED, work, jobs=jobs)
