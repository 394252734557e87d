"""A fault on a port or a register that passes an operand or a control bit along a systolic array.

Every element downstream gets the same wrong bits, each in its own time. So each behaves as if the
fault were in its own register for that bit, and acted in the same operations.
"""

import functools

import numpy as np

from stuckat.core.chip import Chip, Place
from stuckat.gates.exact.acting import Acting
from stuckat.gates.exact.arithmetic import keeps_subnormals
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import Sums
from stuckat.gates.exact.gateless import Wire, fused_sums
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.systolic.element import ElementFault
from stuckat.gates.exact.systolic.parts import ArrayParts
from stuckat.gates.exact.systolic.unit import inverted_bits
from stuckat.gates.exact.tiling import Cells, Tiling
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault


class WireFault(ElementFault):
    """A fault on the way that one bit of `a`, `b`, `valid` or `first` takes through the array."""

    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        self._signal, self._bit = array.signals[fault.gate]
        self._in_element = bool(array.position(fault.gate))
        self._at_port = fault.gate < array.netlist.input_bits
        register = array.element((0, 0))[0][self._signal, self._bit]
        super().__init__(array, Fault(register, GATE_OUTPUT, fault.type), (0, 0))

    @functools.cached_property
    def _wire(self) -> Wire:
        return Wire(self._signal, self._bit, FAULT_TYPES[self._fault.type].shows)

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        # B moves down, and A and the control bits move right. A fault that lies before the
        # first element affects the whole column or row.
        top, left = (row, column) if self._in_element else (0, 0)
        if self._signal == "b":
            return Cells(tuple(range(top, chip.rows)), (column,))
        rows = range(row, row + 1)
        if self._signal != "a" and not self._in_element:
            # One delay line carries the control bits down the left edge, to every row in turn.
            rows = range(0 if self._at_port else row, chip.rows)
        return Cells(tuple(rows), tuple(range(left, chip.cols)))

    def _shown(self, rows: Patterns) -> Patterns:
        """Return some operand rows as they arrive, if the fault always acts."""
        fault_type, mask = FAULT_TYPES[self._fault.type], rows.dtype.type(1 << self._bit)
        if self._is_stuck:
            return rows | mask if self._fault.stuck_at else rows & ~mask
        before = np.empty_like(rows)  # The idle cycle before a tile has zeros.
        before[:, :1], before[:, 1:] = 0, rows[:, :-1]
        shown: Patterns = rows ^ inverted_bits(fault_type, before, rows) & mask
        return shown

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
        acting: Acting = None,
    ) -> Sums:
        if acting is not None or self._signal not in "ab" or not keeps_subnormals():
            return super().sums(tiling, operands, length, threads, carry, acting)
        # The fault changes an operand row in the same way in every tile.
        faulty, side = list(operands), "ab".index(self._signal)
        faulty[side] = self._shown(faulty[side])
        sums = [
            fused_sums(self._fused, tiling, (a, b), length, threads) for a, b in (faulty, operands)
        ]
        return np.array([lane_sums[tiling.output_lanes] for lane_sums in sums])
