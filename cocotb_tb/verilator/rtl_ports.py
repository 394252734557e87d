"""Running RTL as it is written, and converting between its ports' values and vectors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.cocotb_tb.verilator.build import build_rtl
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.gates.hdl.built_in_units import Bus, Design
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints
from stuckat.gates.simulate.stimulus import Stimulus

Columns = dict[str, list[int]]  # for each RTL port, its value in each vector or cycle


def _widths(buses: Sequence[Bus], ports: Sequence[Port]) -> dict[str, int]:
    width_of = {port.name: port.width for port in ports}
    return {bus.port: sum(width_of[column] for column in bus.columns) for bus in buses}


def to_vectors(buses: Sequence[Bus], ports: Sequence[Port], columns: Columns) -> Bits:
    widths = _widths(buses, ports)
    return np.hstack([from_ints(columns[port], width) for port, width in widths.items()])


def to_columns(buses: Sequence[Bus], ports: Sequence[Port], vectors: Bits) -> Columns:
    widths = _widths(buses, ports)
    parts = np.split(vectors, np.cumsum(list(widths.values()))[:-1], axis=1)
    return dict(zip(widths, map(to_ints, parts), strict=True))


def columns_of(ports: Sequence[str], rows: Iterable[Sequence[int]]) -> Columns:
    """Take rows that hold a value for each port."""
    listed = list(rows)
    return {port: [row[at] for row in listed] for at, port in enumerate(ports)}


def describe_mismatch(inputs: Columns, got: Columns, expected: Columns) -> str | None:
    """Show the first row on which `got` is wrong, in hex, or give None if there is none."""
    if all(values == expected[port] for port, values in got.items()):
        return None
    rows = range(len(next(iter(inputs.values()))))
    wrong = [row for row in rows if any(got[port][row] != expected[port][row] for port in got)]

    def spell(columns: Columns, ports: Columns) -> str:
        return " ".join(f"{port}={columns[port][wrong[0]]:x}" for port in ports)

    return (
        f"{len(wrong):,} wrong; in row {wrong[0]}, {spell(inputs, inputs)} gives "
        f"{spell(got, got)}, but the model gives {spell(expected, got)}"
    )


def simulate_rtl(design: Design, netlist: Netlist, stimulus: Stimulus) -> Iterator[Bits]:
    """Yield the RTL's outputs in Verilator, block by block. The netlist gives the ports' widths."""
    outputs = [bus.port for bus in design.outputs]
    with (
        Remote(build_rtl(design), design.driven_ports, outputs) as remote,
        remote.connect() as apply,
    ):
        for bits in stimulus.chunks():
            rows = list(zip(*to_columns(design.inputs, netlist.inputs, bits).values(), strict=True))
            if design.clock:
                readings = apply([(*row, clock) for row in rows for clock in (0, 1)])[::2]
            else:
                readings = apply(rows)
            yield to_vectors(design.outputs, netlist.outputs, columns_of(outputs, readings))
