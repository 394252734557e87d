"""Find the elements, the registers and the readout in a systolic array's netlist."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.step import step_code
from stuckat.gates.exact.straight_line import StraightCode
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist

Position = tuple[int, int]  # an element's row and column in the netlist's array
Signal = tuple[str, int]  # one bit of an input: ("a", "b", "valid", "first" or "row", the bit)

_ELEMENT = re.compile(r"g_row\[(\d+)\]\.g_col\[(\d+)\]\.")


class ElementNets(NamedTuple):
    """The flip-flops that an element's next total is computed from."""

    operands: Sequence[int]  # the bits of a, then those of b
    total: Sequence[int]  # the accumulator, lowest bit first
    valid: int  # 1 in a cycle whose product is to be added
    first: int  # 1 in the cycle that starts a new sum


class Element:
    """Runs one element's gates on the literals of a `Logic`, a cycle at a time."""

    def __init__(self, netlist: Netlist, nets: ElementNets) -> None:
        self._netlist, self._total = netlist, nets.total
        self._inputs = [*nets.operands, *nets.total, nets.valid, nets.first]
        self._order = depth_first(
            netlist, [netlist.fanin[net][0] for net in nets.total], self._inputs
        )

    def step(
        self, logic: Logic, inputs: Sequence[int], fault: Fault | None, shown: Callable[[int], int]
    ) -> list[int]:
        """Return the total after one cycle.

        Args:
            logic: The graph that the literals belong to.
            inputs: The operands, the total, `valid` and `first`.
            fault: The fault, or None.
            shown: Gives what the fault's site shows, from what drives it.
        """
        netlist, site = self._netlist, fault and fault[:2]

        def seen(gate: int, pin: int, value: int) -> int:
            return shown(value) if site == (gate, pin) else value

        given = zip(self._inputs, inputs, strict=True)
        values = {net: seen(net, GATE_OUTPUT, value) for net, value in given}
        for gate in self._order:
            pins = [seen(gate, pin, values[net]) for pin, net in enumerate(netlist.fanin[gate])]
            values[gate] = seen(gate, GATE_OUTPUT, logic.gate(netlist.kinds[gate], pins))
        return [seen(net, 0, values[netlist.fanin[net][0]]) for net in self._total]


class ArrayParts:
    """Finds the elements, registers and readout in a systolic array's netlist.

    Attributes:
        netlist: The array.
        signals: The signal on each input net, and on each flip-flop that only delays an input.
        totals: For each flip-flop of an accumulator, its element's row and its bit of the total.
        sources: The nets that no gate of the same cycle drives: the flip-flops and the inputs.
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
        self.sources = [*netlist.flip_flops, *range(netlist.input_bits)]
        # The accumulators are the elements' flip-flops that the outputs read through the readout.
        for word in netlist.result_words:
            for bit, output in enumerate(word):
                net = netlist.output_nets[output]
                for gate in depth_first(netlist, [net], self.sources):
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


array_parts = functools.lru_cache(maxsize=8)(ArrayParts)
