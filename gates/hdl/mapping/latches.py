"""Working out what a latch stores and when, for `lowering.py`.

slang gives each latch an enable and a data input, but the data is not what a cell's pin would get.
It is X in the branches that leave the latch closed, so it would read the clock. And where only one
word of an array is written, as in `words[address] = data`, every other word is opened and given its
own value, which would be a loop. This module takes both out.

A *bit* is a wire bit of the flat design, and a *node* is a gate of the circuit.
"""

from collections.abc import Callable
from typing import NamedTuple

from stuckat.gates.hdl.mapping.circuit import Circuit
from stuckat.gates.hdl.mapping.elements import Operation
from stuckat.gates.hdl.mapping.rtlil import ZERO, X
from stuckat.gates.netlist.ordering import topological_order


class _Branch(NamedTuple):
    """One way through a multiplexer: it gives the bit `value` while `choice` is at `level`."""

    choice: int
    level: int
    value: int


class LatchInputs:
    """Builds the nodes for the pins of latches.

    Args:
        circuit: Receives the gates.
        source: Follows a bit's copies back to their start.
        node: Gives the node of a bit.
        driver: Gives the operation that drives a source bit, or None if that bit has a name.
    """

    def __init__(
        self,
        circuit: Circuit,
        source: Callable[[int], int],
        node: Callable[[int], int],
        driver: Callable[[int], Operation | None],
    ) -> None:
        self._circuit, self._source, self._node, self._driver = circuit, source, node, driver

    def _branches(self, bit: int) -> list[_Branch]:
        """List the branches of the multiplexer that drives a source bit, if one does."""
        operation = self._driver(bit)
        if operation is None or operation.kind not in ("$select", "$mux", "$bwmux"):
            return []
        pins, index = operation.inputs, operation.output.index(bit)
        if operation.kind == "$select":
            values = pins["B"][index :: len(operation.output)]
            pairs = zip(pins["S"], values, strict=True)
            return [_Branch(choice, 1, self._source(value)) for choice, value in pairs]
        choice = pins["S"][index if operation.kind == "$bwmux" else 0]
        return [_Branch(choice, level, self._source(pins["AB"[level]][index])) for level in (0, 1)]

    def _tree(self, root: int) -> list[int]:
        """List a source bit, after all that its multiplexers choose among."""
        return topological_order(
            [root],
            lambda bit: [branch.value for branch in self._branches(bit)],
            lambda _: False,
            allow_loops=True,
        )

    def _taken(self, branch: _Branch) -> int:
        choice = self._node(branch.choice)
        return choice if branch.level else self._circuit.not_(choice)

    def of(self, data: int, enable: int, output: int) -> tuple[int, int]:
        """Take the bits on a latch's pins, and return the nodes of its data and of its enable."""
        circuit, root = self._circuit, self._source(data)
        enabling = (
            branch for bit in self._tree(self._source(enable)) for branch in self._branches(bit)
        )
        closing = {branch.choice for branch in enabling if branch.value == ZERO}
        # For the bits that need a change: the node that is 1 unless the bit is the latch's own
        # value, and the node of any other value that it has.
        changed: dict[int, tuple[int, int | None]] = {output: (0, None)}
        for bit in self._tree(root):
            every = self._branches(bit)
            branches = [b for b in every if not (b.value == X and b.choice in closing)]
            if branches == every and not any(branch.value in changed for branch in branches):
                continue
            writes, choices = [], dict[int, list[int]]()
            for branch in branches:
                when, value = changed.get(branch.value) or (1, self._node(branch.value))
                writes.append((branch, when))
                if value is not None:
                    choices.setdefault(value, []).append(self._taken(branch))
            when = 1
            if any(own != 1 for _, own in writes):
                when = circuit.reduce(
                    "or", [circuit.and_(self._taken(b), own) for b, own in writes]
                )
            value = next(iter(choices), None)
            for other, taken in list(choices.items())[1:]:
                assert value is not None
                value = circuit.mux(circuit.reduce("or", taken), value, other)
            changed[bit] = when, value
        when, value = changed.get(root) or (1, self._node(root))
        return value or 0, circuit.and_(self._node(enable), when)
