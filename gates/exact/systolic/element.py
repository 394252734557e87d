"""A fault in one element of a systolic array, for which only that element's gates are run."""

import functools

import numpy as np

from stuckat.core.chip import Chip, Place
from stuckat.gates.exact.acting import Acting, Once
from stuckat.gates.exact.arithmetic import keeps_subnormals
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import FaultyGates, Sums
from stuckat.gates.exact.gateless import Singles, Wire, running_sums
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.systolic.carry import BetweenTiles, between_tiles, carried_sums
from stuckat.gates.exact.systolic.opening import Opening, Tiles, opening_of
from stuckat.gates.exact.systolic.parts import ArrayParts, Position
from stuckat.gates.exact.systolic.unit import SystolicFault, tile_numbers
from stuckat.gates.exact.tiling import Cells, Indices, Tiling
from stuckat.gates.netlist.fault_models import FAULT_TYPES, SA0
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault

_NEVER_FIRST = Wire("first", 0, FAULT_TYPES[SA0].shows)


class ElementFault(SystolicFault):
    """A fault on an element's gates or flip-flops. It changes only that element's sums.

    The gates are run through all of a tile's cycles only if the fault needs that. A stuck-at fault
    that always acts needs fewer, and most faults in the arithmetic need no idle cycles at all.
    """

    def __init__(self, array: ArrayParts, fault: Fault, position: Position) -> None:
        super().__init__(array, fault, position)
        netlist, (_, self._nets) = array.netlist, array.element(position)
        # The accumulator decides when the old total is used. While it and the control bits are
        # healthy, only a fault that remembers the idle cycle can let one tile affect the next.
        self._in_control = (
            fault.gate in (self._nets.valid, self._nets.first)
            or netlist.stages[netlist.stage_of[fault.gate]].kind == "accumulator"
        )
        # A fault on a wire gets them too, so that a `Duty` draws as it does in `running_sums`.
        is_on_wire = fault.gate in array.signals
        self._needs_idle_cycles = self._in_control or is_on_wire or fault.model.has_memory
        self._between = BetweenTiles(bits=0, never_restarts=False, adds_while_idle=False)
        if self._is_stuck and self._in_control and fault.gate not in array.totals:
            self._between = between_tiles(netlist, self._nets, fault)
        # Compile now, so that no matmul has to wait.
        is_simple = self._is_stuck or not self._needs_idle_cycles
        _ = self._gates if is_simple else (self._cycle_gates, self._opening)

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        return Cells((row,), (column,))

    def _program(self, code: StraightCode, *, is_constant: bool) -> Program:
        fault, totals = self._fault, self._array.totals
        # An idle cycle comes before each tile, so a total's flip-flop that is always stuck has the
        # same effect at its output as at its input.
        if fault.gate in totals and (is_constant or fault.pin != GATE_OUTPUT):
            return code.with_faulty_output(totals[fault.gate][1], fault.type)
        return code.with_fault(fault)

    @functools.cached_property
    def _gates(self) -> FaultyGates:
        """The gates for a constant fault, and for any that needs no idle cycles."""
        return self._compiled(
            functools.partial(self._program, is_constant=True),
            has_controls=self._in_control,
            holds_operands=self._between.adds_while_idle,
        )

    @functools.cached_property
    def _cycle_gates(self) -> FaultyGates:
        """The gates that run through all of a tile's operations."""
        program = functools.partial(self._program, is_constant=False)
        return self._compiled(program, has_controls=True, holds_operands=True)

    @functools.cached_property
    def _opening(self) -> Opening | None:
        if not self._needs_idle_cycles:
            return None
        return opening_of(self._array.netlist, self._nets, self._fault)

    @functools.cached_property
    def _wire(self) -> Wire | None:
        """The same fault as one on a bit that a healthy element is given, if there is such a bit.

        Here that is so for the inverter through which alone the accumulator reads `first`.
        """
        netlist, fault, first = self._array.netlist, self._fault, self._nets.first
        if netlist.kinds[fault.gate] != "not" or netlist.fanin[fault.gate][0] != first:
            return None
        readers = (gate for gate, pins in enumerate(netlist.fanin) if first in pins)
        if any(gate != fault.gate and netlist.kinds[gate] != "dff" for gate in readers):
            return None
        shows = FAULT_TYPES[fault.type].shows
        if fault.pin == GATE_OUTPUT:
            (a, b), (c, d) = shows
            shows = (1 - d, 1 - c), (1 - b, 1 - a)
        return Wire("first", 0, shows)

    def _stuck_totals(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        totals: Singles,
    ) -> None:
        """Correct `totals[1:]` for a stuck-at fault that starts a tile from what the last left."""
        if self._between.never_restarts and keeps_subnormals():
            running_sums(self._fused, _NEVER_FIRST, tiling, operands, length, threads, totals)
            return

        def run(blocks: Indices, starts: Singles | None) -> Singles:
            return self._gates.lane_sums(blocks, operands, length, threads, starts)

        from_zero = run(tiling.blocks, None)[tiling.lanes]
        totals[1:] = carried_sums(from_zero, totals[0], self._between.bits, tiling, run)

    def _independent_sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        acting: Acting,
        numbers: Indices,
    ) -> Sums:
        """Sum tiles that do not affect each other. `numbers` has each tile's number."""
        gates = self._cycle_gates if self._needs_idle_cycles else self._gates
        if isinstance(acting, Once) and not self._needs_idle_cycles:
            tile, cycle = divmod(acting.operation, self._cycles(tiling, length))
            acting = Once(tile * length + cycle - 1 if 0 < cycle <= length else -1)
        of_outputs = numbers[tiling.inside.nonzero()[0]]
        return gates.sums(tiling, operands, length, threads, acting, of_outputs)

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
        acting: Acting = None,
    ) -> Sums:
        """Compute the faulty and the fault-free sums in the cheapest way that is exact."""
        is_constant = self._is_stuck and acting is None
        # A matmul's only output has nothing to take over from another tile, or to pass on.
        is_alone = carry is None and tiling.lanes.size == 1
        if is_constant and (is_alone or not self._between.bits):
            return self._gates.sums(tiling, operands, length, threads)
        numbers = tile_numbers(tiling, carry, acting)
        wire = self._wire if not is_constant and keeps_subnormals() else None
        opening = None if is_constant or is_alone or wire or not length else self._opening
        if not (is_constant or wire or opening):
            return self._independent_sums(tiling, operands, length, threads, acting, numbers)

        # `totals[t]` is what the cells hold before tile `t`. They start out as the healthy ones.
        totals = np.zeros((len(numbers) + 1, *tiling.lanes.shape[1:]), np.uint32)
        if carry and carry.totals is not None:
            totals[0] = carry.totals
        totals[1:] = self._healthy_sums(tiling, operands, length, threads)[tiling.lanes]
        healthy = totals[1:][tiling.inside]
        if wire:
            job = tiling, operands, length, threads, totals
            running_sums(self._fused, wire, *job, acting, numbers)
        elif opening:
            tiles = Tiles(self._cycle_gates, tiling, operands, length, threads, acting, numbers)
            opening.settle(tiles, totals)
        else:
            self._stuck_totals(tiling, operands, length, threads, totals)
        if carry:
            carry.totals = totals[-1].copy()
        return np.array([totals[1:][tiling.inside], healthy])
