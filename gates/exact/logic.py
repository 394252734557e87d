"""A graph of two-input AND and XOR nodes, which folds constants and shares equal nodes.

The other modules of this package pass gates through this graph to simplify them, both before they
generate code and to find out what a result depends on. As in an and-inverter graph, a value is a
*literal*: `2 * node`, plus 1 if it is inverted. Node 0 is the constant 0, the inputs follow it, and
every other node comes after the nodes that it reads.
"""

import functools
from collections.abc import Iterable, Sequence

FALSE, TRUE = 0, 1

# Each kind of gate as an AND or an XOR of its pins: (is XOR, invert the pins, invert the result).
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

Node = tuple[int, int, int]  # (is XOR, left literal, right literal)


class Logic:
    """A graph that starts with `inputs` input nodes, and grows as gates are added.

    Attributes:
        first: The first node that is neither the constant nor an input.
        nodes: Every node. The entries before `first` are placeholders.
    """

    def __init__(self, inputs: int) -> None:
        self.first = 1 + inputs
        self.nodes: list[Node] = [(0, FALSE, FALSE)] * self.first
        self._literal_of: dict[Node, int] = {}

    def combine(self, is_xor: int, left: int, right: int) -> int:
        """Return the literal for the XOR or the AND of two literals, adding a node if needed."""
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
        if node not in self._literal_of:
            self._literal_of[node] = 2 * len(self.nodes)
            self.nodes.append(node)
        return self._literal_of[node] ^ inverted

    def gate(self, kind: str, pins: Iterable[int]) -> int:
        """Return the literal of a gate, given those of its pins. A flip-flop acts as a wire."""
        is_xor, invert_pins, invert_result = FORMS[kind]
        combine = functools.partial(self.combine, is_xor)
        identity = FALSE if is_xor else TRUE
        result = functools.reduce(combine, (pin ^ invert_pins for pin in pins), identity)
        return result ^ invert_result

    def needed(self, literals: Sequence[int]) -> list[int]:
        """List in order the nodes that these literals depend on, with inputs but not node 0."""
        visited, waiting = {0}, [literal >> 1 for literal in literals]
        while waiting:
            node = waiting.pop()
            if node not in visited:
                visited.add(node)
                waiting += (literal >> 1 for literal in self.nodes[node][1:])
        return sorted(visited)[1:]
