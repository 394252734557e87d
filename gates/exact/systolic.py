"""Exact mode for systolic arrays: a model's matmuls, computed by an array with one stuck gate.

The fault comes from the netlist of a small array, but the simulated chip's array can have any size,
and simulating all of its gates would be slow. An array is a grid of multiply-add *elements*, and
the *readout* selects which row of their sums the outputs show. Each fault is reduced to one of
three kinds, by where it lies:

    an element's arithmetic or accumulator   only that element's gates are run
    a port or register that passes a bit on  every element downstream sees that bit stuck
    the readout                              the sums are healthy, but are selected wrongly

The array is assumed to be driven as follows. A matmul starts with all flip-flops at 0, and a core
computes its tiles (rectangles of the output) one after another. A tile takes one idle cycle, one
valid cycle for each product, and then idle cycles until it is read. Its last operands stay on the
inputs for the first of those idle cycles, and zeros follow.

An element's *total* is the sum in its accumulator. `tiling.py` defines cells, blocks and lanes.
"""

import functools
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, Place
from stuckat.core.formats import FORMATS
from stuckat.gates.exact.arithmetic import Fused, keeps_subnormals
from stuckat.gates.exact.carry import BetweenTiles, ElementNets, between_tiles, carried_sums
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import FaultyGates, Sums
from stuckat.gates.exact.gateless import Singles, fused_sums, running_sums
from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.step import Layout, step_code
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.tiling import Cells, Indices, Tiling
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist

Position = tuple[int, int]  # an element's row and column in the netlist's array
Signal = tuple[str, int]  # one bit of an input: ("a", "b", "valid", "first" or "row", the bit)

_ELEMENT = re.compile(r"g_row\[(\d+)\]\.g_col\[(\d+)\]\.")


class ArrayParts:
    """Finds the elements, registers and readout in a systolic array's netlist.

    Attributes:
        netlist: The array.
        signals: The signal on each input net, and on each flip-flop that only delays an input.
        totals: For each flip-flop of an accumulator, its element's row and its bit of the total.
        element: Returns the flip-flops of the element at a position, and caches them.
        code: Does the same for the element's gates.
    """

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self.signals: dict[int, Signal] = {
            net: (port.role or port.name, bit)
            for port in netlist.inputs
            for bit, net in enumerate(port.nets)
        }
        for flip_flop in netlist.flip_flops:
            source = flip_flop
            for _ in netlist.flip_flops:  # a chain of delays cannot be longer than this
                if netlist.kinds[source] != "dff":
                    break
                (source,) = netlist.fanin[source]
            if source < netlist.input_bits:
                self.signals[flip_flop] = self.signals[source]
        self.totals: dict[int, tuple[int, int]] = {}
        self._sources = [*netlist.flip_flops, *range(netlist.input_bits)]
        # The accumulators are the elements' flip-flops that the outputs read through the readout.
        for word in netlist.result_words:
            for bit, output in enumerate(word):
                net = netlist.output_nets[output]
                for gate in depth_first(netlist, [net], self._sources):
                    for pin in netlist.fanin[gate]:
                        if netlist.kinds[pin] == "dff" and (position := self.position(pin)):
                            self.totals[pin] = position[0], bit
        self.element, self.code = functools.cache(self._element), functools.cache(self._code)

    def position(self, gate: int) -> Position | None:
        """Return the position of the element that contains a gate, or None if none does."""
        match = _ELEMENT.match(self.netlist.stages[self.netlist.stage_of[gate]].name)
        return (int(match[1]), int(match[2])) if match else None

    def state(self, position: Position) -> tuple[dict[Signal, int], list[int]]:
        """Return an element's input registers by signal, and its total's bits, lowest first."""
        flip_flops = [net for net in self.netlist.flip_flops if self.position(net) == position]
        registers = {self.signals[net]: net for net in flip_flops if net in self.signals}
        total = sorted(
            (net for net in flip_flops if net in self.totals), key=self.totals.__getitem__
        )
        return registers, total

    def _element(self, position: Position) -> tuple[dict[Signal, int], ElementNets]:
        """Return an element's input registers by signal, and all of its flip-flops."""
        registers, total = self.state(position)
        operands = [net for (name, _), net in sorted(registers.items()) if name in "ab"]
        return registers, ElementNets(operands, total, registers["valid", 0], registers["first", 0])

    def _code(self, position: Position, *, has_controls: bool) -> StraightCode:
        """Return an element's gates. Without controls, they add a product in every step."""
        _, (operands, total, valid, first) = self.element(position)
        outputs = [self.netlist.fanin[net][0] for net in total]
        if has_controls:
            return step_code(self.netlist, operands, total, outputs, controls=(valid, first))
        return step_code(self.netlist, operands, total, outputs, folded={valid: 1, first: 0})

    def readout(self, fault: Fault) -> NDArray[np.uint32]:
        """Tabulate what the readout gives under a fault, as (selected row, case, column) results.

        In case `i`, the totals of row `r` are all ones if bit `r` of `i` is set, and otherwise all
        zeros. These cases cover everything, because each bit of a result depends only on the same
        bit of the totals in its column.
        """
        netlist, logic, (rows, columns) = self.netlist, Logic(0), self.netlist.grid
        order = depth_first(netlist, netlist.output_nets, self._sources)

        def on_pin(gate: int, pin: int, net: int, values: dict[int, int]) -> int:
            return fault.stuck_at if fault[:2] in ((gate, pin), (net, GATE_OUTPUT)) else values[net]

        bits = []
        for row, case in np.ndindex(rows, 1 << rows):
            values = {net: case >> its_row & 1 for net, (its_row, _) in self.totals.items()}
            values |= {net: row >> bit & 1 for net, (_, bit) in self.signals.items()}
            for gate in order:
                pins = (
                    on_pin(gate, pin, net, values) for pin, net in enumerate(netlist.fanin[gate])
                )
                values[gate] = logic.gate(netlist.kinds[gate], pins)
            bits.append(
                [
                    on_pin(bit, OUTPUT_PORT, net, values)
                    for bit, net in enumerate(netlist.output_nets)
                ]
            )
        packed = np.packbits(np.array(bits, np.uint8), axis=1, bitorder="little")
        return packed.view(np.uint32).reshape(rows, 1 << rows, columns)


array_parts = functools.lru_cache(maxsize=8)(ArrayParts)


class _SystolicFault:
    """A systolic array with one fault, which exact mode uses as a multiply-add unit.

    There is a subclass for each of the three kinds of fault. One that runs faulty gates sets
    `_gates`.
    """

    products = 1
    _gates: FaultyGates

    def __init__(self, array: ArrayParts, position: Position = (0, 0)) -> None:
        fmt = FORMATS[str(array.netlist.operand_format)]
        self.formats, self.result = (fmt, fmt), array.netlist.result_format
        self._array, self._position = array, position
        self._fused = Fused(self.formats, self.result)
        self._registers, self._nets = array.element(position)
        self._between = BetweenTiles(bits=0, never_restarts=False, adds_while_idle=False)

    def _compiled(
        self, program: Callable[[StraightCode], Program], *, has_controls: bool
    ) -> FaultyGates:
        """Compile the element's gates, to the program that `program` makes of them.

        While the accumulator and the control bits are healthy, an element simply adds each product
        to a total that starts at 0. It then needs neither its controls nor its idle cycles.
        """
        code = self._array.code(self._position, has_controls=has_controls)
        layout = Layout(
            self._fused,
            is_exact=True,
            words=code.words,
            number_bits=self.formats[0].width,
            idle=int(has_controls),
            holds_operands=has_controls and self._between.adds_while_idle,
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

    def _carried_sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        before: Singles,
    ) -> Singles:
        """Return the cells' faulty sums, where each tile starts from what the last one left."""
        if self._between.never_restarts and keeps_subnormals():
            return running_sums(self._fused, tiling, operands, length, threads, before)

        def run(blocks: Indices, starts: Singles | None) -> Singles:
            return self._gates.lane_sums(blocks, operands, length, threads, starts)

        from_zero = run(tiling.blocks, None)[tiling.lanes]
        return carried_sums(from_zero, before, self._between.bits, tiling, run)

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
    ) -> Sums:
        """Compute the faulty and the fault-free sums in the cheapest way that is exact."""
        # A matmul's only output has nothing to take over from another tile, or to pass on.
        if not self._between.bits or (carry is None and tiling.lanes.size == 1):
            return self._gates.sums(tiling, operands, length, threads)
        healthy = self._healthy_sums(tiling, operands, length, threads)[tiling.output_lanes]
        carry = carry or Carry()
        if carry.totals is None:
            carry.totals = np.zeros(tiling.lanes.shape[1:], np.uint32)
        totals = self._carried_sums(tiling, operands, length, threads, carry.totals)
        if len(totals):
            carry.totals = totals[-1].copy()
        return np.array([totals[tiling.inside], healthy])


class _ElementFault(_SystolicFault):
    """A fault in one element's arithmetic or accumulator. It changes only that element's sums."""

    def __init__(self, array: ArrayParts, fault: Fault, position: Position) -> None:
        super().__init__(array, position)
        netlist = array.netlist
        in_accumulator = netlist.stages[netlist.stage_of[fault.gate]].kind == "accumulator"
        if fault.gate in array.totals:
            # The fault is on one of the total's flip-flops. An idle cycle comes before each tile,
            # so a stuck output has the same effect as a stuck input.
            stuck = array.totals[fault.gate][1], fault.stuck_at
            self._gates = self._compiled(
                lambda code: code.with_stuck_output(*stuck), has_controls=True
            )
            return
        # The accumulator decides when the old total is used, so only its faults can let one tile
        # affect the next.
        if in_accumulator:
            self._between = between_tiles(netlist, self._nets, fault)
        self._gates = self._compiled(
            lambda code: code.with_fault(fault), has_controls=in_accumulator
        )

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        return Cells((row,), (column,))


class _PassedOnFault(_SystolicFault):
    """A fault on a port or a register that passes an operand or a control bit along the array.

    Every element downstream behaves as if its own register for that bit were stuck.
    """

    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        super().__init__(array)
        self._signal, bit = array.signals[fault.gate]
        self._stuck, self._in_element = (bit, fault.stuck_at), bool(array.position(fault.gate))
        self._at_port = fault.gate < array.netlist.input_bits
        register = Fault(self._registers[self._signal, bit], GATE_OUTPUT, fault.stuck_at)
        is_control = self._signal in ("valid", "first")
        if is_control:
            self._between = between_tiles(array.netlist, self._nets, register)
        self._gates = self._compiled(
            lambda code: code.with_fault(register), has_controls=is_control
        )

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

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
    ) -> Sums:
        if self._signal not in "ab" or not keeps_subnormals():
            return super().sums(tiling, operands, length, threads, carry)
        # A stuck bit of an operand only changes its values, so no gates need to run.
        faulty, side, (bit, stuck_at) = list(operands), "ab".index(self._signal), self._stuck
        mask = faulty[side].dtype.type(1 << bit)
        faulty[side] = faulty[side] | mask if stuck_at else faulty[side] & ~mask
        sums = [
            fused_sums(self._fused, tiling, (a, b), length, threads) for a, b in (faulty, operands)
        ]
        return np.array([lane_sums[tiling.output_lanes] for lane_sums in sums])


class _ReadoutFault(_SystolicFault):
    """A fault in the logic that selects which row of totals the array shows.

    If the netlist's array has `n` rows, a taller array on the chip is read in groups of `n` rows.
    """

    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        super().__init__(array)
        results = array.readout(fault)
        self._group_size = len(results)
        selected = np.arange(results.shape[1]) >> np.arange(self._group_size)[:, np.newaxis] & 1
        wrong = (results != selected[..., np.newaxis] * 0xFFFFFFFF).any(axis=1)
        # These are the rows and columns of the netlist's array that can be read wrongly.
        self._rows = np.flatnonzero(wrong.any(axis=1))
        self._columns = np.flatnonzero(wrong.any(axis=0))
        self._results = results if len(self._columns) != 1 else results[..., self._columns]

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        rows = range(-(-chip.rows // self._group_size) * self._group_size)
        if len(self._rows) <= 1:
            # Take one group of rows, shifted so that the row that is read wrongly is at `place`.
            top = row - int(self._rows.sum())
            rows = range(top, top + self._group_size)
        columns = range(chip.cols) if len(self._columns) > 1 else [column]
        return Cells(tuple(row if 0 <= row < chip.rows else -1 for row in rows), tuple(columns))

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
    ) -> Sums:
        healthy = self._healthy_sums(tiling, operands, length, threads)[tiling.lanes]
        columns = healthy.shape[-1]
        totals = healthy.reshape(-1, self._group_size, 1, columns)
        # Look every bit up in the readout's table, with a tree of multiplexers. Each row's total
        # selects between pairs of cases, which halves their number until one is left.
        cases = list(
            self._results[..., np.arange(columns) % self._results.shape[-1]].swapaxes(0, 1)
        )
        for total in totals.swapaxes(0, 1):
            cases = [
                low & ~total | high & total
                for low, high in zip(cases[::2], cases[1::2], strict=True)
            ]
        return np.array([cases[0].reshape(healthy.shape)[tiling.inside], healthy[tiling.inside]])


def systolic_unit(netlist: Netlist, fault: Fault) -> _ElementFault | _PassedOnFault | _ReadoutFault:
    """Return exact mode's model of a systolic array's netlist with one fault in it."""
    array = array_parts(netlist)
    if fault.pin == OUTPUT_PORT:
        return _ReadoutFault(array, fault)
    signal = array.signals.get(fault.gate)
    if signal is not None and signal[0] != "row":  # `row` feeds only the readout
        return _PassedOnFault(array, fault)
    position = array.position(fault.gate)
    return _ElementFault(array, fault, position) if position else _ReadoutFault(array, fault)
