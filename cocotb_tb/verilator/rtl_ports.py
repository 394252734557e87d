"""Running a built-in unit's RTL, and converting between its ports' values and a netlist's vectors.

The RTL and the Python models in `models/` work with a list of integers for each port (`Columns`).
The fault simulators work with one row of bits for each vector (`Bits`). One port of the RTL, a
`Bus`, may hold several ports of the netlist, such as all the `a` operands of a dot product.
`Bus.columns` names those ports of the netlist, and has nothing to do with `Columns`.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.cocotb_tb.verilator.build import build_rtl
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.gates.hdl.built_in_units import BuiltInDesign, Bus
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints
from stuckat.gates.simulate.stimulus import Stimulus

Columns = dict[str, list[int]]  # for each RTL port, its value in each vector or cycle


def _widths(buses: Sequence[Bus], ports: Sequence[Port]) -> dict[str, int]:
    """Return the width of each RTL port, from the widths of the netlist's ports that it holds."""
    width_of = {port.name: port.width for port in ports}
    return {bus.port: sum(width_of[column] for column in bus.columns) for bus in buses}


def to_vectors(buses: Sequence[Bus], ports: Sequence[Port], columns: Columns) -> Bits:
    """Turn the values of RTL ports into rows of bits.

    Args:
        buses: The RTL's ports, either all its inputs or all its outputs.
        ports: The netlist's inputs if `buses` are inputs, and otherwise its outputs.
        columns: The values of each RTL port.
    """
    widths = _widths(buses, ports)
    return np.hstack([from_ints(columns[port], width) for port, width in widths.items()])


def to_columns(buses: Sequence[Bus], ports: Sequence[Port], vectors: Bits) -> Columns:
    """Turn rows of bits into the values of RTL ports. This is the inverse of `to_vectors`."""
    widths = _widths(buses, ports)
    parts = np.split(vectors, np.cumsum(list(widths.values()))[:-1], axis=1)
    return dict(zip(widths, map(to_ints, parts), strict=True))


def columns_of(ports: Sequence[str], rows: Iterable[Sequence[int]]) -> Columns:
    """Turn `rows`, which each hold one value for each of `ports`, into a column for each port."""
    table = list(rows)
    return {port: [row[index] for row in table] for index, port in enumerate(ports)}


def describe_mismatch(inputs: Columns, actual: Columns, expected: Columns) -> str | None:
    """Describe in hex the first row whose outputs are wrong, or return None if all are right.

    Args:
        inputs: The values that were driven.
        actual: The outputs that were read.
        expected: The model's outputs, which may include further ports.
    """
    if all(values == expected[port] for port, values in actual.items()):
        return None
    rows = range(len(next(iter(inputs.values()))))
    wrong = [
        row for row in rows if any(actual[port][row] != expected[port][row] for port in actual)
    ]

    def spell(columns: Columns, ports: Columns) -> str:
        return " ".join(f"{port}={columns[port][wrong[0]]:x}" for port in ports)

    return (
        f"{len(wrong):,} wrong; in row {wrong[0]}, {spell(inputs, inputs)} gives "
        f"{spell(actual, actual)}, but the model gives {spell(expected, actual)}"
    )


def simulate_rtl(design: BuiltInDesign, netlist: Netlist, stimulus: Stimulus) -> Iterator[Bits]:
    """Yield the outputs of a built-in unit's RTL in Verilator, one chunk of vectors at a time.

    Args:
        design: The unit. If it has a clock, the outputs are read before each rising edge.
        netlist: The unit's netlist, which is used only for the widths of its ports.
        stimulus: The input vectors.
    """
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
