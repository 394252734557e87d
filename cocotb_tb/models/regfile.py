"""The model of the register file, and the cycles with which to test one.

The model is a dictionary from addresses to values, and shares nothing with the RTL. `regression.py`
calls `suites` for test inputs and `expected` for the right outputs. Both give `Columns`: for each
port, its value in each cycle.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from stuckat.cocotb_tb.models.common import random_below, random_values
from stuckat.cocotb_tb.verilator.rtl_ports import Columns, columns_of
from stuckat.gates.hdl.built_in_units import BuiltInDesign


class _Cycle(NamedTuple):
    """The value of each input port in one cycle."""

    write_i: int
    waddr_i: int
    wdata_i: int
    raddr_i: int


def _shape(design: BuiltInDesign) -> tuple[int, int]:
    """Return the number of registers and their width, which default to the RTL's own values."""
    return design.parameters.get("Registers", 32), design.parameters.get("DataBits", 32)


def expected(design: BuiltInDesign, inputs: Columns) -> Columns:
    """Return the output of `design` just before each rising edge, for the cycles in `inputs`.

    Every register starts at 0. An address that has no register reads 0, and a write to it is lost.
    """
    registers, _ = _shape(design)
    values: dict[int, int] = {}
    rdata = []
    for row in zip(*(inputs[port] for port in _Cycle._fields), strict=True):
        cycle = _Cycle(*row)
        rdata.append(values.get(cycle.raddr_i, 0))
        if cycle.write_i and cycle.waddr_i < registers:
            values[cycle.waddr_i] = cycle.wdata_i
    return {"rdata_o": rdata}


def _corner_cases(registers: int, bits: int, seed: int) -> Iterator[_Cycle]:
    """Write and read back the registers, going up and down (a march test), then test each bit."""
    ones = (1 << bits) - 1
    backgrounds = [[ones] * registers, [ones // 3] * registers]  # `ones // 3` is 0101...
    backgrounds.append(random_values(seed, "regfile/march", registers, bits))
    # Each write also reads the value that it replaces, which shows any earlier write that went to
    # the wrong register.
    for values, step, mask in product(backgrounds, (1, -1), (0, ones)):
        order = list(enumerate(values))[::step]
        for address, value in order:
            yield _Cycle(write_i=1, waddr_i=address, wdata_i=value ^ mask, raddr_i=address)
        # Without write_i, the opposite value on the write port must change nothing.
        for address, value in order + order:
            yield _Cycle(write_i=0, waddr_i=address, wdata_i=value ^ mask ^ ones, raddr_i=address)
    # Store a 1 among 0s and a 0 among 1s at each bit. Read each value back while the next register
    # is written.
    for bit, background in product(range(bits), (0, ones)):
        address, neighbour, value = bit % registers, (bit + 1) % registers, background ^ 1 << bit
        yield _Cycle(write_i=1, waddr_i=address, wdata_i=value, raddr_i=neighbour)
        yield _Cycle(write_i=1, waddr_i=neighbour, wdata_i=value ^ ones, raddr_i=address)


def _random_cycles(registers: int, bits: int, vectors: int, seed: int) -> Iterator[_Cycle]:
    """Write in half of the cycles, and often read this or the previous cycle's write address."""

    def below(limit: int, purpose: str) -> list[int]:
        values: list[int] = random_below(seed, f"regfile/{purpose}", limit, vectors).tolist()
        return values

    writes, kinds = below(2, "write"), below(8, "kind")
    waddrs, raddrs = below(registers, "waddr"), below(registers, "raddr")
    for row, wdata in enumerate(random_values(seed, "regfile/data", vectors, bits)):
        raddr = waddrs[max(row - kinds[row], 0)] if kinds[row] < 2 else raddrs[row]
        yield _Cycle(write_i=writes[row], waddr_i=waddrs[row], wdata_i=wdata, raddr_i=raddr)


def suites(design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
    """Return the corner cases for `design`, and `vectors` random cycles drawn from `seed`."""
    registers, bits = _shape(design)
    return {
        "corner cases": columns_of(_Cycle._fields, _corner_cases(registers, bits, seed)),
        "random operands": columns_of(
            _Cycle._fields, _random_cycles(registers, bits, vectors, seed)
        ),
    }
