"""The interface of a faulty multiply-add unit in exact mode, and its simplest implementation.

In exact mode, a model's own operands go through the faulty gates. A core of the simulated chip is a
grid of *cells*, each of which computes some outputs of a matmul (see `tiling.py`). The injector
asks a unit which cells its fault can affect, and then for those cells' dot products with the fault
and without.

`FeedbackUnit` implements this for FMAs, tensor cores and users' units, whose result is fed back
from outside as the next addend. `systolic.py` implements it for systolic arrays.
"""

import functools
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, Place
from stuckat.core.errors import NetlistError, join_names
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.exact.chains import Chains, Patterns
from stuckat.gates.exact.straight_line import StraightCode
from stuckat.gates.exact.tiling import Cells, Tiling
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist

Sums = NDArray[np.uint32]  # (2, outputs) bit patterns: the faulty sums, then the fault-free ones


@dataclass(slots=True)
class Carry:
    """What a faulty core keeps from one run of a matmul's tiles to the next.

    A matmul can be computed in several calls of `MultiplyAddUnit.sums`, each on the core's next run
    of whole tiles. If they share one new `Carry`, they give the bits of a single call. A run whose
    cells all lie beyond the matrix's edges has no outputs, but must not be skipped, because it can
    change what the cells keep.

    Attributes:
        totals: The (rows, columns) bit patterns that the last tile left in the cells. It is None
            before the first tile, and stays None if the fault keeps nothing between tiles.
    """

    totals: NDArray[np.uint32] | None = None


class MultiplyAddUnit(Protocol):
    """A unit with one fault, which computes dot products.

    Attributes:
        formats: The formats of A and of B. Both operands' patterns are passed in the integer type
            of the wider format.
        result: The format of the sums.
        products: How many products the unit adds to a sum at once.
    """

    formats: tuple[Format, Format]
    result: Format
    products: int

    def cells(self, chip: Chip, place: Place) -> Cells:
        """Return the cells of the faulty core whose results may change, for a fault at `place`."""

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
    ) -> Sums:
        """Compute a tiling's outputs, with the fault and without.

        Args:
            tiling: The outputs of the cells that the fault may change.
            operands: The bit patterns of A's and B's rows, as `Chains.sums` takes them.
            length: The number of products in a dot product.
            threads: The most threads to use.
            carry: What the matmul's earlier tiles left, which this call updates. Without it, the
                tiling's first tile is the matmul's first.
        """


def check_multiply_add_ports(netlist: Netlist) -> None:
    """Check that a netlist has the ports of `a * b + addend`, and no other inputs but resets.

    Raises:
        NetlistError: It does not. The message gives the reason, as the end of a sentence that the
            caller begins.
    """
    roles = {role: netlist.ports_with(role) for role in ("a", "b", "addend", "reset", "reset_n")}
    driven = {net for ports in roles.values() for port in ports for net in port.nets}
    undriven = [port.name for port in netlist.inputs if not driven.issuperset(port.nets)]
    if not (roles["a"] and roles["addend"]):
        missing = join_names([role for role in ("a", "b", "addend") if not roles[role]])
        raise NetlistError(
            f"that needs a floating-point a * b + addend, and no port has the role {missing}; "
            "replay it instead, or if it has such operands, extract it again with --role"
        )
    if roles["addend"][0].format != netlist.result_format.name:
        raise NetlistError("its result cannot be its next addend, since their formats differ")
    if any(len({port.format for port in roles[role]}) > 1 for role in "ab"):
        raise NetlistError("its operands with one role have several formats")
    if undriven:
        raise NetlistError(
            f"a matmul has no values for {join_names(undriven, 5)}; fix them with --tie"
        )


@functools.lru_cache(maxsize=32)
def feedback_chains(netlist: Netlist) -> Chains:
    """Prepare a netlist's gates to sum dot products, with its result as its next addend.

    Raises:
        NetlistError: The netlist lacks a multiply-add's ports, or it has a feedback loop.
    """
    check_multiply_add_ports(netlist)
    operands = netlist.ports_with("a") + netlist.ports_with("b")
    bits = max(port.width for port in operands)
    inputs: list[int | None] = []
    for port in operands:
        inputs += port.nets
        inputs += [None] * (bits - port.width)  # pad a narrower operand to the common width
    inputs += netlist.ports_with("addend")[0].nets
    inputs += [None, None]  # `Chains` has two control inputs, which this unit does not use
    outputs = netlist.result_nets
    try:
        code = StraightCode(netlist, inputs, outputs, netlist.idle_resets)
    except NetlistError as error:
        raise NetlistError(f"it is more than a pipeline: {error}") from None
    return Chains(code, products=len(operands) // 2, sum_bits=len(outputs), idle=0)


class FeedbackUnit:
    """An FMA or a dot-product unit with one fault, whose result is its next addend.

    A pipelined unit is given each step's operands until it settles, because the next step must wait
    for the sum in any case. Its flip-flops can therefore be treated as wires.
    """

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self._chains = feedback_chains(netlist)
        a, b = (FORMATS[str(netlist.ports_with(role)[0].format)] for role in "ab")
        self.formats, self.result = (a, b), netlist.result_format
        self.products = self._chains.products
        code, bits = self._chains.code, netlist.output_bits("result")
        if fault.pin != OUTPUT_PORT:
            faulty = code.with_fault(fault)
        elif fault.gate in bits:  # For a fault on an output, `gate` is the output bit's number.
            faulty = code.with_stuck_output(bits.index(fault.gate), fault.stuck_at)
        else:
            faulty = code.fault_free
        self._programs = faulty, code.fault_free

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        return Cells((row,), (column,))

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
    ) -> Sums:
        sums = self._chains.sums(self._programs, operands, length, tiling.blocks, threads)
        return sums.take(tiling.output_lanes, axis=1)
