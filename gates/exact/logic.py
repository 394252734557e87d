"""A graph of AND and XOR nodes, in which constants fold and equal nodes are shared.

A literal is `2 * node`, plus 1 if it is inverted. Node 0 is the constant 0, the inputs follow it,
and every other node follows those that it reads.
"""

import functools
from collections.abc import Iterable, Sequence

FALSE, TRUE = 0, 1

# A kind of gate as an AND or XOR: (is XOR, its pins are inverted, its result is inverted).
FORMS = {
    "zero": (1, 0, 0),
    "one": (1, 0, 1),
    "buf": (0, 0, 0),
    "dff": (0, 0, 0),
    "not": (0, 0, 1),
    "and": (0, 0, 0),
    "nand": (0, 0, 1),
    "or": (0, 1, 1),
    "nor": (0, 1, 0),
    "xor": (1, 0, 0),
    "xnor": (1, 0, 1),
}

Node = tuple[int, int, int]  # is XOR, and two literals


class Logic:
    def __init__(self, inputs: int) -> None:
        self.first = 1 + inputs  # the first node that computes
        self.nodes: list[Node] = [(0, FALSE, FALSE)] * self.first
        self._known: dict[Node, int] = {}

    def combine(self, is_xor: int, left: int, right: int) -> int:
        if left > right:
            left, right = right, left
        inverted = 0
        if is_xor:
            inverted, left, right = (left ^ right) & 1, left & ~1, right & ~1
            if left in (FALSE, right):
                return left ^ right ^ inverted
        elif left in (TRUE, right):
            return right
        elif left in (FALSE, right ^ 1):
            return FALSE
        node = (is_xor, left, right)
        if node not in self._known:
            self._known[node] = 2 * len(self.nodes)
            self.nodes.append(node)
        return self._known[node] ^ inverted

    def gate(self, kind: str, pins: Iterable[int]) -> int:
        """Give a gate's literal. A flip-flop is taken for a wire."""
        is_xor, before, after = FORMS[kind]
        combine = functools.partial(self.combine, is_xor)
        return functools.reduce(combine, (pin ^ before for pin in pins), 1 - is_xor) ^ after

    def needed(self, literals: Sequence[int]) -> list[int]:
        """List in order the nodes that these literals depend on, inputs included."""
        found, waiting = {0}, [literal >> 1 for literal in literals]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += (literal >> 1 for literal in self.nodes[node][1:])
        return sorted(found)[1:]
