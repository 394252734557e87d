"""The commands for the built-in units: units, verify, and what `make rtl` runs."""

import dataclasses
from pathlib import Path

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError


@click.command()
@options.as_json
def units(as_json: bool) -> None:
    """List the built-in units, with the columns of their stimulus files.

    \b
    Example:
      stuckat units
    """
    from stuckat.gates.hdl.built_in_units import built_in_units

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
    if failed := [f"{each.unit} ({each.check}): {each.failure}" for each in checks if each.failure]:
        raise CheckFailedError(
            "\n".join([f"{len(failed)} of {len(checks)} checks failed", *failed])
        )


@click.command(hidden=True)
@click.argument("work", type=click.Path(path_type=Path))
@options.jobs
def bundle(work: Path, jobs: int) -> None:
    """Regenerate the bundled database, keeping finished units in WORK. Use `make rtl`."""
    from stuckat.extractor.bundle import regenerate
    from stuckat.gates.hdl.built_in_units import built_in_units
    from stuckat.signatures_db.storage.folder import BUNDLED

    regenerate(built_in_units().values(), BUNDLED, work, jobs=jobs)
