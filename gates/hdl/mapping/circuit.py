"""`Circuit`: the gates of a design while they are being built and optimised.

`lowering.py` fills a circuit, `abc.py` has the logic optimiser ABC shrink it, and `flow.py` turns
it into a `Netlist`. Unlike a netlist, a circuit holds its gates, called *nodes*, in any order. Each
node belongs to a *part*: a group of gates from one source line, which is optimised by itself.

Nodes 0 and 1 are the constants 0 and 1, so `node < 2` tests for a constant. Beside the kinds of
gate that a netlist has, there are three more:

    wire     a copy of the node on its one pin
    x        an X in the RTL, which `simplify` turns into 0
    refused  something that we cannot simulate; an error only if an output depends on it
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stuckat.gates.hdl.mapping.elements import Location
from stuckat.gates.netlist.graph import MAX_GATES, STATE_KINDS, check_size
from stuckat.gates.netlist.ordering import topological_order

Word = list[int]  # the nodes of a value's bits, least significant first
# Once unused bits are dropped and the logic is optimised, at least this share of the gates that
# were built usually remains. With this estimate, we can refuse an oversized design before it is
# complete.
_MIN_SHARE_KEPT = 0.4
# For each kind of gate, the value on one pin that lets the other pin through.
_NEUTRAL = {"and": 1, "nand": 1, "or": 0, "nor": 0, "xor": 0, "xnor": 0}
_INVERTING = ("nand", "nor", "xnor")


class Part(NamedTuple):
    """A group of gates that is optimised by itself.

    Attributes:
        location: The instance and source line that its gates come from.
        optimised: Whether ABC may restructure its gates.
        as_written: Whether its gates stay even where a pin is constant.
    """

    location: Location
    optimised: bool = True
    as_written: bool = False


class Circuit:
    """A growing list of gates. Its methods fold constants: `a AND 1` gives `a`, and adds no gate.

    Nodes are numbered as they are added, and those numbers affect the netlist's hash, which is part
    of every fault's ID. So a change in the order in which gates are built can change every ID.

    Args:
        unit: The design's name, for messages.
        location: The top module's location, which part 0 gets.

    Attributes:
        kinds: For each node, its kind.
        pins: For each node, the nodes that it reads.
        part_of: For each node, an index into `parts`.
        parts: All the parts.
        part: The index of the part that new gates are added to.
        names: The user's names for the nodes that have one.
    """

    def __init__(self, unit: str, location: Location) -> None:
        self.unit = unit
        self.kinds = ["zero", "one"]
        self.pins: list[tuple[int, ...]] = [(), ()]
        self.part_of = [0, 0]
        self.parts = [Part(location, optimised=False)]
        self.part = 0
        self.names: dict[int, str] = {}
        self._shared_gates: dict[tuple[int, str, tuple[int, ...]], int] = {}
        self._ties: dict[int, int] = {}

    def start_part(self, part: Part) -> int:
        """Add a part, make it the one that new gates go into, and return its index."""
        self.part = len(self.parts)
        self.parts.append(part)
        return self.part

    def location(self, node: int) -> Location:
        """Return the instance and source line that a node comes from."""
        return self.parts[self.part_of[node]].location

    def add(self, kind: str, *pins: int) -> int:
        """Add a gate that reads the nodes `pins`, with no folding, and return its node."""
        self.kinds.append(kind)
        self.pins.append(pins)
        self.part_of.append(self.part)
        return len(self.kinds) - 1

    def shared(self, kind: str, *pins: int) -> int:
        """Add a gate as `add` does, unless the current part already has an identical one.

        Different parts never share a gate, so logic that was duplicated on purpose stays apart.
        """
        key = (self.part, kind, pins)
        node = self._shared_gates.get(key)
        if node is None:
            node = self._shared_gates[key] = self.add(kind, *pins)
            if node * _MIN_SHARE_KEPT > MAX_GATES:
                check_size(self.unit, gates=int(node * _MIN_SHARE_KEPT) + 1)
        return node

    def finish_building(self) -> None:
        """Free the table in which `shared` looks up gates."""
        self._shared_gates.clear()

    def tie(self, node: int) -> int:
        """Replace a constant by a tie-off gate, which does not fold. Return other nodes unchanged.

        This is for the pins of a library cell, which must keep its gates.
        """
        if node < 2 and node not in self._ties:
            self._ties[node] = self.add(self.kinds[node])
        return self._ties.get(node, node)

    def not_(self, a: int) -> int:
        """Return a node for NOT a. Two inverters in the same part cancel."""
        if a < 2:
            return 1 - a
        if self.kinds[a] == "not" and self.part_of[a] == self.part:
            return self.pins[a][0]
        return self.shared("not", a)

    def and_(self, a: int, b: int) -> int:
        """Return a node for a AND b."""
        a, b = (a, b) if a < b else (b, a)
        if a == 0:
            return 0
        return b if a in (1, b) else self.shared("and", a, b)

    def or_(self, a: int, b: int) -> int:
        """Return a node for a OR b."""
        a, b = (a, b) if a < b else (b, a)
        if a == 1:
            return 1
        return b if a in (0, b) else self.shared("or", a, b)

    def xor(self, a: int, b: int) -> int:
        """Return a node for a XOR b."""
        a, b = (a, b) if a < b else (b, a)
        if a < 2:
            return self.not_(b) if a else b
        return 0 if a == b else self.shared("xor", a, b)

    def mux(self, choice: int, low: int, high: int) -> int:
        """Return a node that equals `high` while `choice` is 1, and `low` while it is 0."""
        if choice < 2 or low == high:
            return high if choice == 1 else low
        if high == 1:
            return self.or_(choice, low)
        if low == 1:
            return self.or_(self.not_(choice), high)
        if low == 0:
            return self.and_(choice, high)
        return self.or_(self.and_(choice, high), self.and_(self.not_(choice), low))

    def reduce(self, kind: str, nodes: Iterable[int]) -> int:
        """Combine nodes in a balanced tree of gates of one kind: "and", "or" or "xor"."""
        combine = {"and": self.and_, "or": self.or_, "xor": self.xor}[kind]
        neutral = _NEUTRAL[kind]
        unique = nodes if kind == "xor" else dict.fromkeys(nodes)
        level = [node for node in unique if node != neutral] or [neutral]
        while len(level) > 1:
            unpaired = level[-1:] if len(level) % 2 else []
            level = [*map(combine, level[::2], level[1::2]), *unpaired]
        return level[0]

    def skip_wires(self, node: int) -> int:
        """Follow a chain of "wire" nodes, and return the node at its start."""
        while self.kinds[node] == "wire":
            node = self.pins[node][0]
        return node

    def in_order(self, outputs: Sequence[int], first: Sequence[int] = ()) -> list[int]:
        """List `first`, then the nodes that `outputs` depend on, each after those that it reads.

        Raises:
            LoopError: The nodes form a combinational loop.
        """
        kinds = self.kinds
        return topological_order(
            outputs, self.pins.__getitem__, lambda node: kinds[node] in STATE_KINDS, first=first
        )

    def simplify(self, order: Sequence[int]) -> None:
        """Bypass "wire" nodes, turn X into 0, and fold constants, even from one part to another.

        Args:
            order: The nodes to simplify, as `in_order` lists them.
        """
        kinds, all_pins = self.kinds, self.pins
        # A flip-flop may come before the node that it reads, so it is visited again at the end.
        flip_flops = [node for node in order if kinds[node] in STATE_KINDS]
        for node in [*order, *flip_flops]:
            pins = all_pins[node] = tuple(map(self.skip_wires, all_pins[node]))
            if kinds[node] == "x":
                kinds[node], all_pins[node] = "wire", (0,)
            elif pins and min(pins) < 2 and not self.parts[self.part_of[node]].as_written:
                self._fold(node, min(pins), max(pins))
            if kinds[node] == "wire" and node in self.names and all_pins[node][0] > 1:
                self.names.setdefault(all_pins[node][0], self.names[node])

    def _fold(self, node: int, constant: int, other: int) -> None:
        """Turn a gate that reads `constant` and `other` into a wire or an inverter."""
        kind = self.kinds[node]
        if kind == "not":
            inverts = True
        elif kind not in _NEUTRAL:
            return
        elif kind in ("xor", "xnor"):
            inverts = (kind in _INVERTING) != constant
        else:
            inverts = kind in _INVERTING
            if _NEUTRAL[kind] != constant:
                other = constant  # The constant alone decides the output.
        if other < 2:
            self.kinds[node], self.pins[node] = "wire", (other ^ inverts,)
        else:
            self.kinds[node], self.pins[node] = "not" if inverts else "wire", (other,)
