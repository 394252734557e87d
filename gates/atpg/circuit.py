"""A netlist as a graph of two-input nodes, which the simulator and the SAT encoding share.

A *node* is the AND or the XOR of two *literals*. A literal is `2 * node` for a node's value, or
`2 * node + 1` for its inverse. Node 0 is the constant 0, and node `1 + i` is bit `i` of the vector.
The other nodes follow in order of their *level*: the length of the longest path from an input.

Every gate, input and output has a node of its own, even a buffer, so every fault site is
a node or one of its two operands. A gate with more than two pins is a chain of nodes.

A node that feeds just one operand passes a fault's effect on to that node alone. Any other node is
a *stem*. So on each vector a fault either inverts its stem or does nothing, and it inverts the stem
exactly when some fault-free literals, its *conditions*, are all true.

A transition fault also needs its site to have had the other value in the vector before. That is its
*launch* condition, which `pairs.py` deals with.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, fault_fields
from stuckat.gates.netlist.graph import Netlist

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within a kernel
Indices = NDArray[np.int64]

FALSE, TRUE = 0, 1  # the literals of node 0

# For each kind of gate: whether its nodes are XORs, whether they read its pins inverted, and
# whether the gate's value is the inverse of its last node's.
_FORMS = {
    **dict.fromkeys(("input", "zero", "one", "buf", "and"), (0, 0, 0)),
    **dict.fromkeys(("not", "nand"), (0, 0, 1)),
    "or": (0, 1, 1),
    "nor": (0, 1, 0),
    "xor": (1, 0, 0),
    "xnor": (1, 0, 1),
}
# For each type of fault and each value that drives its site, whether it can show the other value.
_CAN_CHANGE = np.array(
    [[any(row[now] != now for row in kind.shows) for now in (0, 1)] for kind in FAULT_TYPES]
)


class Nodes(NamedTuple, Generic[A]):
    """The graph as flat arrays, with one entry for each node unless a comment says otherwise."""

    left: A  # the literals that it reads
    right: A
    is_xor: A
    observed: A  # 1 for an output at which a fault is detected
    first_reader: A  # (nodes + 1,): where its readers start in `readers`
    readers: A  # the nodes that read each node, leaving out those with no path to an output
    stem: A  # the stem that it leads to, which may be itself
    side: A  # unless it is a stem, the literal that must be true for its reader to pass a change on


class Sites(NamedTuple, Generic[A]):
    """Faults as flat arrays. A fault inverts its node when all three of its literals are true."""

    node: A
    excited: A  # true when the site's fault-free value is one that the fault changes
    passed: A  # true when the node's other operand lets that difference through
    launched: A  # true when the launch condition holds, in a circuit that has both vectors

    def take(self: "Sites[Any]", indices: Indices) -> "Sites[Indices]":
        """Return the faults that have these indices."""
        return Sites(*(field[indices] for field in self))


class Circuit:
    """The graph of a netlist that has no clock.

    Args:
        netlist: The netlist.

    Attributes:
        inputs: The number of input bits.
        nodes: The graph.
        gate_order: For each node, its place if the nodes were in the order of their gates.
    """

    def __init__(self, netlist: Netlist) -> None:
        self.inputs = netlist.input_bits
        rows = [(FALSE, FALSE, 0, 0)] * (1 + self.inputs)  # left, right, is_xor, level

        def add_node(left: int, right: int, is_xor: int) -> int:
            rows.append((left, right, is_xor, 1 + max(rows[left >> 1][3], rows[right >> 1][3])))
            return 2 * len(rows) - 2

        literals: list[int] = []  # of each net
        first_nodes, pins_inverted = [], []
        for net, (kind, pins) in enumerate(zip(netlist.kinds, netlist.fanin, strict=True)):
            is_xor, invert_pins, invert = _FORMS[kind]
            if kind == "input":
                operands = [2 + 2 * net]
            else:
                operands = [literals[pin] ^ invert_pins for pin in pins] or [int(kind == "one")]
            first_nodes.append(len(rows))
            pins_inverted.append(invert_pins)
            result = operands[0]
            for operand in operands[1:] or [TRUE]:
                result = add_node(result, operand, is_xor)
            literals.append(result ^ invert)
        outputs = [add_node(literals[net], TRUE, 0) for net in netlist.output_nets]

        left, right, is_xors, levels = np.array(rows, np.int64).T
        order = np.argsort(levels, kind="stable")
        self._rank = np.argsort(order)  # from the order of creation to the order of levels
        self._first_nodes, self._pins_inverted = np.array(first_nodes), np.array(pins_inverted)
        self._net_literals = self._ranked(np.array(literals))
        self._output_literals = self._ranked(np.array(outputs))
        self.gate_order: Indices = order
        is_observed = np.zeros(len(rows), np.int64)
        is_observed[self._output_literals >> 1] = 1
        self.nodes = _link(
            self._ranked(left[order]), self._ranked(right[order]), is_xors[order], is_observed
        )

    def __len__(self) -> int:
        """Count the nodes."""
        return len(self.gate_order)

    def _ranked(self, literals: Indices) -> Indices:
        ranked: Indices = 2 * self._rank[literals >> 1] + (literals & 1)
        return ranked

    def sites(self, faults: Sequence[Fault]) -> Sites[Indices]:
        """Say which node each fault inverts, and when. Each is taken to have been launched."""
        gate, pin, types, _ = fault_fields(faults)
        literal, passed = np.zeros(len(gate), np.int64), np.full(len(gate), TRUE)
        for kind, literals in (
            (GATE_OUTPUT, self._net_literals),
            (OUTPUT_PORT, self._output_literals),
        ):
            literal[pin == kind] = literals[gate[pin == kind]]
        node = literal >> 1

        on_pin = pin >= 0
        gate, pin = gate[on_pin], pin[on_pin]
        node[on_pin] = reader = self._rank[self._first_nodes[gate] + np.maximum(pin - 1, 0)]
        left, right = self.nodes.left[reader], self.nodes.right[reader]
        literal[on_pin] = np.where(pin == 0, left, right) ^ self._pins_inverted[gate]
        passed[on_pin] = np.where(self.nodes.is_xor[reader], TRUE, np.where(pin == 0, right, left))
        changes_0, changes_1 = _CAN_CHANGE[types].T
        excited = np.where(changes_0 & changes_1, TRUE, literal ^ changes_0)
        return Sites(node, excited, passed, np.full(len(node), TRUE))

    def literals(self, nets: Indices, values: Indices) -> Indices:
        """For each net, return the literal that is true when it has its value."""
        literals: Indices = self._net_literals[nets] ^ values ^ 1
        return literals

    def goals(self, literals: Indices) -> Sites[Indices]:
        """Pose literals as faults of an output, each detected exactly when its literal is true."""
        always = np.full(len(literals), TRUE)
        return Sites(
            np.full(len(literals), self._output_literals.min() >> 1), literals, always, always
        )


def _link(left: Indices, right: Indices, is_xor: Indices, observed: Indices) -> Nodes[Indices]:
    """Work out each node's readers and stem from the operands."""
    count = len(left)
    visible, lefts, rights = observed.tolist(), (left >> 1).tolist(), (right >> 1).tolist()
    for node in reversed(range(count)):
        if visible[node]:
            visible[lefts[node]] = visible[rights[node]] = 1
    reader = np.flatnonzero(visible).repeat(2)
    operand = np.column_stack([left, right])[reader[::2]]
    read, other = operand.ravel() >> 1, operand[:, ::-1].ravel()
    reader, other, read = reader[read > 0], other[read > 0], read[read > 0]
    fanout = np.bincount(read, minlength=count)

    stem, side, only = np.arange(count), np.full(count, TRUE), fanout[read] == 1
    stem[read[only]] = reader[only]
    side[read[only]] = np.where(is_xor[reader[only]], TRUE, other[only])
    while not np.array_equal(stem, stem[stem]):
        stem = stem[stem]
    first_reader = np.append(0, np.cumsum(fanout))
    readers = reader[np.argsort(read, kind="stable")]
    return Nodes(left, right, is_xor, observed, first_reader, readers, stem, side)
