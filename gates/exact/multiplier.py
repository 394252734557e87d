"""A faulty unit that multiplies and adds, and the plainest such: one whose sum is fed back."""

import functools
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, Place
from stuckat.core.errors import NetlistError, listed
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.exact.chains import Chains, Patterns
from stuckat.gates.exact.straight import StraightCode
from stuckat.gates.exact.tiling import Cells, Tiling
from stuckat.gates.netlist.faults import OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist

Sums = NDArray[np.uint32]  # (2, outputs): the faulty patterns, then the fault-free


class Multiplier(Protocol):
    formats: tuple[Format, Format]  # of A and of B; their patterns share the wider one's type
    result: Format
    products: int  # in a step

    def cells(self, chip: Chip, place: Place) -> Cells:
        """Give the units of the faulty core whose results may change."""

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        """Compute the tiling's outputs, from operands as `Chains.sums` takes them."""


def check_shape(netlist: Netlist) -> None:
    roles = {role: netlist.ports_with(role) for role in ("a", "b", "addend", "reset", "reset_n")}
    known = {net for ports in roles.values() for port in ports for net in port.nets}
    loose = [port.name for port in netlist.inputs if not known.issuperset(port.nets)]
    if not (roles["a"] and roles["addend"]):
        missing = listed([role for role in ("a", "b", "addend") if not roles[role]])
        raise NetlistError(
            f"that needs a floating-point a * b + addend, and no port has the role {missing}; "
            "replay it instead, or if it has such operands, extract it again with --role"
        )
    if roles["addend"][0].format != netlist.result_format.name:
        raise NetlistError("its result cannot be its next addend, since their formats differ")
    if any(len({port.format for port in roles[role]}) > 1 for role in "ab"):
        raise NetlistError("its operands with one role have several formats")
    if loose:
        raise NetlistError(f"a matmul has no values for {listed(loose, 5)}; fix them with --tie")


@functools.lru_cache(maxsize=32)
def fed_back_chains(netlist: Netlist) -> Chains:
    """Raise `NetlistError`, with the reason, unless the netlist has an FMA's shape."""
    check_shape(netlist)
    operands = netlist.ports_with("a") + netlist.ports_with("b")
    bits = max(port.width for port in operands)
    inputs = [net for port in operands for net in (*port.nets, *[None] * bits)[:bits]]
    inputs += [*netlist.ports_with("addend")[0].nets, None, None]
    outputs = netlist.result_nets
    try:
        code = StraightCode(netlist, inputs, outputs, netlist.idle_resets)
    except NetlistError as error:
        raise NetlistError(f"it is more than a pipeline: {error}") from None
    return Chains(code, products=len(operands) // 2, sum_bits=len(outputs), idle=0)


class FedBack:
    """An FMA or a dot-product unit. A pipelined one is given each step's operands until it has
    settled, as it must be when the next step waits for the sum."""

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self._chains = fed_back_chains(netlist)
        a, b = (FORMATS[str(netlist.ports_with(role)[0].format)] for role in "ab")
        self.formats, self.result = (a, b), netlist.result_format
        self.products = self._chains.products
        code, bits = self._chains.code, netlist.output_bits("result")
        if fault.pin != OUTPUT:
            faulty = code.with_fault(fault)
        elif fault.gate in bits:
            faulty = code.with_stuck_output(bits.index(fault.gate), fault.stuck_at)
        else:
            faulty = code.fault_free
        self._programs = faulty, code.fault_free

    def cells(self, chip: Chip, place: Place) -> Cells:
        return Cells(place[1:2], place[2:])

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        sums = self._chains.sums(self._programs, operands, length, tiling.blocks, threads)
        return sums.take(tiling.sums, axis=1)
