"""What the three kinds of fault in a systolic array share, such as their healthy sums."""

import functools
from collections.abc import Callable

import numpy as np

from stuckat.core.formats import FORMATS
from stuckat.gates.exact.acting import Acting, Duty
from stuckat.gates.exact.arithmetic import Fused, keeps_subnormals
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import FaultyGates
from stuckat.gates.exact.gateless import IDLE_CYCLES, Singles, fused_sums
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.step import Layout
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.systolic.parts import ArrayParts, Position
from stuckat.gates.exact.tiling import Indices, Tiling
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultType
from stuckat.gates.netlist.faults import Fault


def inverted_bits(fault_type: FaultType, before: Patterns, now: Patterns) -> Patterns:
    """Mark the bits of `now` that would be inverted, if each of them were the fault's site."""
    terms = [
        (before if was else ~before) & (now if value else ~now)
        for was, value in np.ndindex(2, 2)
        if fault_type.shows[was][value] != value
    ]
    return functools.reduce(np.bitwise_or, terms)


def tile_numbers(tiling: Tiling, carry: Carry | None, acting: Acting) -> Indices:
    """Number a call's tiles, each of which is one "dot product" to `acting.py`.

    For a `Duty`, the numbers go on from those of the matmul's earlier parts.
    """
    first, count = 0, len(tiling.lanes)
    if carry and isinstance(acting, Duty):
        first, carry.dot_products = carry.dot_products, carry.dot_products + count
    return np.arange(first, first + count)


class SystolicFault:
    """A systolic array with one fault, which exact mode uses as a `MultiplyAddUnit`.

    Args:
        array: The array.
        fault: The fault.
        position: The element whose gates stand for those that the fault affects.
    """

    products = 1

    def __init__(self, array: ArrayParts, fault: Fault, position: Position = (0, 0)) -> None:
        fmt = FORMATS[str(array.netlist.operand_format)]
        self.formats, self.result = (fmt, fmt), array.netlist.result_format
        self._array, self._fault, self._position = array, fault, position
        self._fused = Fused(self.formats, self.result)
        self._is_stuck = fault.model is STUCK_AT

    def _cycles(self, tiling: Tiling, length: int) -> int:
        """Count the operations of one tile."""
        return length + IDLE_CYCLES

    def operations(self, tiling: Tiling, length: int) -> int:
        # The cells also work on the zeros beyond a matrix's edge.
        return len(tiling.lanes) * self._cycles(tiling, length) if length else 0

    def _compiled(
        self,
        program: Callable[[StraightCode], Program],
        *,
        has_controls: bool,
        holds_operands: bool = False,
    ) -> FaultyGates:
        """Compile the element's gates, to the program that `program` makes of them.

        Without controls, an element simply adds each product to a total that starts at 0, and has
        no idle cycles.
        """
        code = self._array.code(self._position, has_controls=has_controls)
        layout = Layout(
            self._fused,
            is_exact=True,
            words=code.words,
            number_bits=self.formats[0].width,
            idle=int(has_controls),
            holds_operands=holds_operands,
        )
        return FaultyGates(code, program(code), layout)

    @functools.cached_property
    def _healthy_gates(self) -> FaultyGates:
        return self._compiled(lambda code: code.fault_free, has_controls=False)

    def _healthy_sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Singles:
        """Return every lane's fault-free sum, computed by the CPU if it rounds as the gates do."""
        if keeps_subnormals():
            return fused_sums(self._fused, tiling, operands, length, threads)
        return self._healthy_gates.lane_sums(tiling.blocks, operands, length, threads)
