"""The commands for the built-in units, whose SystemVerilog is in `rtl/`.

`stuckat units` lists them, and `stuckat verify` tests them with the benches in `cocotb_tb/`. The
hidden `stuckat bundle`, which `make rtl` runs, simulates their faults again, to regenerate the
signature database that is installed with stuckat. With `--prove`, as `make prove` runs it, it finds
out which of that database's faults are testable.
"""

import dataclasses
from pathlib import Path

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.gates.netlist.fault_models import FAULT_MODELS


@click.command()
@options.as_json
def units(as_json: bool) -> None:
    """List the built-in units, with their inputs and outputs.

    The inputs are the columns that a CSV file for --stimulus must have.

    \b
    Example:
      stuckat units
    """
    from stuckat.gates.hdl.built_in_units import built_in_units

    designs = built_in_units().values()

    def columns(buses: list[tuple[str, ...]]) -> list[str] | str:
        """List every column for JSON. For a table, shorten each bus, as in "a0..a15"."""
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
    """Test built-in units against independent models of what they should compute.

    UNIT is a name from `stuckat units`. Without one, all units are tested. Each unit is tested
    twice, on corner cases and on random inputs: its RTL runs in Verilator under cocotb, and its
    gate netlist runs in stuckat's own simulator. The exit status is 1 if any check fails.

    \b
    Example:
      stuckat verify fma_bf16
    """
    from stuckat.cocotb_tb.regression import check_netlist, check_rtl
    from stuckat.extractor.revisions import revision_of
    from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units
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
    failures = [
        f"{check.unit} ({check.check}): {check.failure}" for check in checks if check.failure
    ]
    if failures:
        heading = f"{len(failures)} of {len(checks)} checks failed"
        raise CheckFailedError("\n".join([heading, *failures]))


@click.command(hidden=True)
@click.argument("work", type=click.Path(path_type=Path))
@click.argument("names", metavar="[UNIT]...", nargs=-1)
@click.option("--prove", is_flag=True, help="Only add the proofs, of every unit or of each UNIT.")
@click.option(
    "--fault-model",
    "models",
    multiple=True,
    type=click.Choice(list(FAULT_MODELS)),
    help="Work on only this model, and keep the others. Repeat it for several.  [default: all]",
)
@options.jobs
def bundle(
    work: Path, names: tuple[str, ...], prove: bool, models: tuple[str, ...], jobs: int
) -> None:
    """Regenerate the bundled database. Run this through `make rtl` or `make prove`.

    Each finished unit is kept in the folder WORK, so that an interrupted run can resume.
    """
    from stuckat.extractor.bundle import prove_bundle, regenerate
    from stuckat.gates.hdl.built_in_units import built_in_units
    from stuckat.signatures_db.storage.folder import BUNDLED

    chosen = [FAULT_MODELS[name] for name in models]
    if prove:
        prove_bundle(BUNDLED, work, jobs=jobs, units=names, models=chosen)
    elif names:
        raise OptionError("the signatures of all units are regenerated together; name none")
    else:
        regenerate(built_in_units().values(), BUNDLED, work, jobs=jobs, models=chosen)
