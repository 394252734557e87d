"""A fault of the systolic netlist, carried over to an array of any size.

A matmul starts from zero state, and a core's tiles follow each other. Each has an idle cycle, a
valid one for each product, then idle ones until it is read. The last operands stay on the inputs
for the first of those, and zeros follow. The netlist has three kinds of site:

    an element's arithmetic or accumulator   that element's gates are run
    a wire or register that passes a bit on  all elements downstream see that bit stuck
    the readout                              it combines healthy totals wrongly
"""

import functools
import re

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, Place
from stuckat.core.formats import FORMATS
from stuckat.gates.exact.carry import Carry, ElementNets, carried_sums, carry_of
from stuckat.gates.exact.chains import Chains, Patterns
from stuckat.gates.exact.fused import Singles, fused_sums, keeps_subnormals, running_sums, widened
from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.multiplier import Sums
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.straight import WORDS, Program, StraightCode
from stuckat.gates.exact.tiling import Cells, Indices, Tiling
from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault
from stuckat.gates.netlist.graph import Netlist

Position = tuple[int, int]
Signal = tuple[str, int]  # "a", "b", "valid", "first" or "row", and a bit

_ELEMENT = re.compile(r"g_row\[(\d+)\]\.g_col\[(\d+)\]\.")


class ArrayParts:
    """The parts of the netlist."""

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self.signals: dict[int, Signal] = {  # of the nets that only pass an input on
            net: (port.role or port.name, bit)
            for port in netlist.inputs
            for bit, net in enumerate(port.nets)
        }
        for flip_flop in netlist.flip_flops:
            source = flip_flop
            for _ in netlist.flip_flops:
                if netlist.kinds[source] != "dff":
                    break
                (source,) = netlist.fanin[source]
            if source < netlist.input_bits:
                self.signals[flip_flop] = self.signals[source]
        self.totals: dict[int, tuple[int, int]] = {}  # each accumulator bit's row, and place
        self._sources = [*netlist.flip_flops, *range(netlist.input_bits)]
        for word in netlist.result_words:
            for bit, output in enumerate(word):
                net = netlist.output_nets[output]
                for gate in depth_first(netlist, [net], self._sources):
                    for pin in netlist.fanin[gate]:
                        if netlist.kinds[pin] == "dff" and (at := self.position(pin)):
                            self.totals[pin] = at[0], bit
        self.element = functools.cache(self._element)

    def position(self, gate: int) -> Position | None:
        found = _ELEMENT.match(self.netlist.stages[self.netlist.stage_of[gate]].name)
        return (int(found[1]), int(found[2])) if found else None

    def state(self, position: Position) -> tuple[dict[Signal, int], list[int]]:
        """Give an element's registers, and its accumulator's bits in order."""
        own = [net for net in self.netlist.flip_flops if self.position(net) == position]
        registers = {self.signals[net]: net for net in own if net in self.signals}
        total = sorted((net for net in own if net in self.totals), key=self.totals.__getitem__)
        return registers, total

    def _element(self, position: Position) -> tuple[Chains, dict[Signal, int], ElementNets]:
        """Give an element's code, its registers by signal, and all of its flip-flops."""
        registers, total = self.state(position)
        operands = [net for (name, _), net in sorted(registers.items()) if name in "ab"]
        nets = ElementNets(operands, total, registers["valid", 0], registers["first", 0])
        inputs = [*operands, *total, nets.valid, nets.first]
        outputs = [self.netlist.fanin[net][0] for net in total]
        code = StraightCode(self.netlist, inputs, outputs, {})
        return Chains(code, products=1, sum_bits=len(total), idle=1), registers, nets

    def readout(self, fault: Fault) -> NDArray[np.uint32]:
        """Give (rows, cases, columns) results. In case `i`, the totals of row `r` are all ones if
        bit `r` of `i` is set, and else zeros; no bit of a result reads another place's bits."""
        netlist, logic, (rows, columns) = self.netlist, Logic(0), self.netlist.grid
        order = depth_first(netlist, netlist.output_nets, self._sources)

        def seen(gate: int, pin: int, net: int, values: dict[int, int]) -> int:
            return fault.stuck_at if fault[:2] in ((gate, pin), (net, STEM)) else values[net]

        bits = []
        for row, case in np.ndindex(rows, 1 << rows):
            values = {net: case >> at & 1 for net, (at, _) in self.totals.items()}
            values |= {net: row >> bit & 1 for net, (_, bit) in self.signals.items()}
            for gate in order:
                pins = (seen(gate, *each, values) for each in enumerate(netlist.fanin[gate]))
                values[gate] = logic.gate(netlist.kinds[gate], pins)
            bits.append(
                [seen(at, OUTPUT, net, values) for at, net in enumerate(netlist.output_nets)]
            )
        packed = np.packbits(np.array(bits, np.uint8), axis=1, bitorder="little")
        return packed.view(np.uint32).reshape(rows, 1 << rows, columns)


parts_of = functools.lru_cache(maxsize=8)(ArrayParts)


class _Systolic:
    """Implements `Multiplier`, with a subclass for each kind of site."""

    products = 1

    def __init__(self, array: ArrayParts, position: Position = (0, 0)) -> None:
        fmt = FORMATS[str(array.netlist.operand_format)]
        self.formats, self.result = (fmt, fmt), array.netlist.result_format
        self._chains, self._registers, self._nets = array.element(position)
        self._carry = Carry(bits=0, never_restarts=False, adds_while_idle=False)
        self._programs: list[Program] = [self._chains.code.fault_free]

    def _follow_total(self, netlist: Netlist, fault: Fault) -> None:
        """Simulate between tiles only what this fault can tell from a fresh start."""
        self._carry = carry_of(netlist, self._nets, fault)
        self._chains = self._chains._replace(holds=self._carry.adds_while_idle)

    def _healthy(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Singles:
        if not keeps_subnormals():
            sums = self._chains.sums(self._programs[-1:], operands, length, tiling.blocks, threads)
            return sums.ravel()
        a, b = (widened(each, length, self.formats[0], threads) for each in operands)
        return fused_sums(a, b, tiling.blocks, threads)

    def _carried(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Singles:
        def run(blocks: Indices, starts: Singles | None) -> Singles:
            sums = self._chains.sums(self._programs[:1], operands, length, blocks, threads, starts)
            return sums.ravel()

        from_zero = run(tiling.blocks, None)[tiling.cells]
        return carried_sums(from_zero, self._carry.bits, tiling, run)[tiling.inside]

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        if self._carry.never_restarts and keeps_subnormals():
            a, b = (widened(each, length, self.formats[0], threads) for each in operands)
            right = fused_sums(a, b, tiling.blocks, threads)[tiling.sums]
            return np.array([running_sums(a, b, tiling, threads)[tiling.inside], right])
        if self._carry.bits:
            right = self._healthy(tiling, operands, length, threads)[tiling.sums]
            return np.array([self._carried(tiling, operands, length, threads), right])
        if 2 * len(tiling.blocks) <= WORDS * threads:  # a thread is free for the fault-free gates
            both = self._chains.sums(self._programs, operands, length, tiling.blocks, threads)
            return both.take(tiling.sums, axis=1)
        (faulty,) = self._chains.sums(self._programs[:1], operands, length, tiling.blocks, threads)
        return np.array(
            [faulty[tiling.sums], self._healthy(tiling, operands, length, threads)[tiling.sums]]
        )


class _InElement(_Systolic):
    def __init__(self, array: ArrayParts, fault: Fault, position: Position) -> None:
        super().__init__(array, position)
        code = self._chains.code
        if fault.gate in array.totals:  # after an idle cycle, its input is as good as its output
            faulty = code.with_stuck_output(array.totals[fault.gate][1], fault.stuck_at)
        else:
            faulty = code.with_fault(fault)
            stage = array.netlist.stages[array.netlist.stage_of[fault.gate]]
            if stage.kind == "accumulator":  # the arithmetic sees the total only through it
                self._follow_total(array.netlist, fault)
        self._programs.insert(0, faulty)

    def cells(self, chip: Chip, place: Place) -> Cells:
        return Cells(place[1:2], place[2:])


class _PassedOn(_Systolic):
    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        super().__init__(array)
        self._name, bit = array.signals[fault.gate]
        self._stuck, self._in_element = (bit, fault.stuck_at), bool(array.position(fault.gate))
        self._at_port = fault.gate < array.netlist.input_bits
        register = Fault(self._registers[self._name, bit], STEM, fault.stuck_at)
        self._programs.insert(0, self._chains.code.with_fault(register))
        if self._name in ("valid", "first"):
            self._follow_total(array.netlist, register)

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        if self._name == "b":
            return Cells(tuple(range(row * self._in_element, chip.rows)), (column,))
        rows = range(row, row + 1)
        if self._name != "a" and not self._in_element:  # one line takes control to every row
            rows = range(0 if self._at_port else row, chip.rows)
        return Cells(tuple(rows), tuple(range(column * self._in_element, chip.cols)))

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        if self._name not in "ab" or not keeps_subnormals():
            return super().sums(tiling, operands, length, threads)
        right = [widened(each, length, self.formats[0], threads) for each in operands]
        wrong, side = list(right), "ab".index(self._name)
        wrong[side] = widened(operands[side], length, self.formats[0], threads, self._stuck)
        sums = [fused_sums(a, b, tiling.blocks, threads) for a, b in (wrong, right)]
        return np.array([each[tiling.sums] for each in sums])


class _InReadout(_Systolic):
    """A taller array is read in groups of as many rows as the netlist has."""

    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        super().__init__(array)
        results = array.readout(fault)
        self._group = len(results)
        selected = np.arange(results.shape[1]) >> np.arange(self._group)[:, np.newaxis] & 1
        wrong = (results != selected[..., np.newaxis] * 0xFFFFFFFF).any(axis=1)
        self._rows, self._columns = (np.flatnonzero(wrong.any(axis=axis)) for axis in (1, 0))
        self._results = results if len(self._columns) != 1 else results[..., self._columns]

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        rows = range(-(-chip.rows // self._group) * self._group)
        if len(self._rows) <= 1:
            top = row - int(self._rows.sum())
            rows = range(top, top + self._group)
        columns = range(chip.cols) if len(self._columns) > 1 else [column]
        return Cells(tuple(each if 0 <= each < chip.rows else -1 for each in rows), tuple(columns))

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        right = self._healthy(tiling, operands, length, threads)[tiling.cells]
        columns = right.shape[-1]
        totals = right.reshape(-1, self._group, 1, columns)
        # Each row's total chooses, bit by bit, between two halves of the cases.
        cases = list(
            self._results[..., np.arange(columns) % self._results.shape[-1]].swapaxes(0, 1)
        )
        for total in totals.swapaxes(0, 1):
            cases = [
                low & ~total | high & total
                for low, high in zip(cases[::2], cases[1::2], strict=True)
            ]
        return np.array([cases[0].reshape(right.shape)[tiling.inside], right[tiling.inside]])


def systolic_unit(netlist: Netlist, fault: Fault) -> _InElement | _PassedOn | _InReadout:
    array = parts_of(netlist)
    if fault.pin == OUTPUT:
        return _InReadout(array, fault)
    if array.signals.get(fault.gate, ("row",))[0] != "row":
        return _PassedOn(array, fault)
    position = array.position(fault.gate)
    return _InElement(array, fault, position) if position else _InReadout(array, fault)
