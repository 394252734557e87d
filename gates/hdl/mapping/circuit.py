"""A circuit under construction: gates in any order, each in a *part* that is optimised by itself.

Nodes 0 and 1 are the constants, which fold into the gates that read them. Beyond a netlist's kinds
there are "wire", which stands for the node on its pin, "x", and "refused".
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stuckat.gates.hdl.mapping.flatten import Place
from stuckat.gates.netlist.graph import MAX_GATES, check_size
from stuckat.gates.netlist.ordering import walk_back

Word = list[int]  # nodes, least significant first
# Dropping unused bits and optimising seldom leave less than this share of the gates that we make.
_SHRINKS_TO = 0.4
# The constant that lets the other input through.
_NEUTRAL = {"and": 1, "nand": 1, "or": 0, "nor": 0, "xor": 0, "xnor": 0}
_INVERTING = ("nand", "nor", "xnor")


class Part(NamedTuple):
    place: Place
    optimised: bool = True
    as_written: bool = False  # not even constants fold


class Circuit:
    def __init__(self, unit: str, place: Place) -> None:
        self.unit = unit
        self.kinds = ["zero", "one"]
        self.pins: list[tuple[int, ...]] = [(), ()]
        self.part_of = [0, 0]
        self.parts = [Part(place, optimised=False)]
        self.part = 0  # where new gates go
        self.names: dict[int, str] = {}
        self._made: dict[tuple[int, str, tuple[int, ...]], int] = {}
        self._ties: dict[int, int] = {}

    def start_part(self, part: Part) -> int:
        self.part = len(self.parts)
        self.parts.append(part)
        return self.part

    def place(self, node: int) -> Place:
        return self.parts[self.part_of[node]].place

    def add(self, kind: str, *pins: int) -> int:
        self.kinds.append(kind)
        self.pins.append(pins)
        self.part_of.append(self.part)
        return len(self.kinds) - 1

    def shared(self, kind: str, *pins: int) -> int:
        """Add a gate, unless this part has one like it. Parts never share, so copies stay apart."""
        key = (self.part, kind, pins)
        node = self._made.get(key)
        if node is None:
            node = self._made[key] = self.add(kind, *pins)
            if node * _SHRINKS_TO > MAX_GATES:
                check_size(self.unit, gates=int(node * _SHRINKS_TO) + 1)
        return node

    def finish_building(self) -> None:
        self._made.clear()

    def tie(self, node: int) -> int:
        """Hide a constant from folding, for a cell that must keep its gates."""
        if node < 2 and node not in self._ties:
            self._ties[node] = self.add(self.kinds[node])
        return self._ties.get(node, node)

    def not_(self, a: int) -> int:
        if a < 2:
            return 1 - a
        if self.kinds[a] == "not" and self.part_of[a] == self.part:
            return self.pins[a][0]
        return self.shared("not", a)

    def and_(self, a: int, b: int) -> int:
        a, b = (a, b) if a < b else (b, a)
        return 0 if a == 0 else b if a in (1, b) else self.shared("and", a, b)

    def or_(self, a: int, b: int) -> int:
        a, b = (a, b) if a < b else (b, a)
        return 1 if a == 1 else b if a in (0, b) else self.shared("or", a, b)

    def xor(self, a: int, b: int) -> int:
        a, b = (a, b) if a < b else (b, a)
        if a < 2:
            return self.not_(b) if a else b
        return 0 if a == b else self.shared("xor", a, b)

    def mux(self, choice: int, low: int, high: int) -> int:
        if choice < 2 or low == high:
            return high if choice == 1 else low
        if high == 1:
            return self.or_(choice, low)
        if low == 1:
            return self.or_(self.not_(choice), high)
        return self.or_(self.and_(choice, high), low and self.and_(self.not_(choice), low))

    def reduce(self, kind: str, nodes: Iterable[int]) -> int:
        """Combine nodes in a balanced tree of "and", "or" or "xor"."""
        combine = {"and": self.and_, "or": self.or_, "xor": self.xor}[kind]
        neutral = _NEUTRAL[kind]
        unique = nodes if kind == "xor" else dict.fromkeys(nodes)
        level = [node for node in unique if node != neutral] or [neutral]
        while len(level) > 1:
            level = [*map(combine, level[::2], level[1::2]), *level[len(level) & ~1 :]]
        return level[0]

    def behind_wires(self, node: int) -> int:
        while self.kinds[node] == "wire":
            node = self.pins[node][0]
        return node

    def in_order(self, outputs: Sequence[int], first: Sequence[int] = ()) -> list[int]:
        """List the nodes that the outputs depend on; raises `LoopError`."""
        kinds = self.kinds
        return walk_back(outputs, self.pins.__getitem__, lambda n: kinds[n] == "dff", first=first)

    def simplify(self, order: Sequence[int]) -> None:
        """Make gates read past wires, make X a 0, and fold constants from part to part."""
        kinds, all_pins = self.kinds, self.pins
        for node in [*order, *(node for node in order if kinds[node] == "dff")]:
            pins = all_pins[node] = tuple(map(self.behind_wires, all_pins[node]))
            if kinds[node] == "x":
                kinds[node], all_pins[node] = "wire", (0,)
            elif pins and min(pins) < 2 and not self.parts[self.part_of[node]].as_written:
                self._fold(node, min(pins), max(pins))
            if kinds[node] == "wire" and node in self.names and all_pins[node][0] > 1:
                self.names.setdefault(all_pins[node][0], self.names[node])

    def _fold(self, node: int, constant: int, other: int) -> None:
        kind = self.kinds[node]
        if kind == "not":
            inverts = True
        elif kind not in _NEUTRAL:
            return
        elif "x" in kind:
            inverts = (kind in _INVERTING) != constant
        else:
            inverts = kind in _INVERTING
            if _NEUTRAL[kind] != constant:
                other = constant
        if other < 2:
            self.kinds[node], self.pins[node] = "wire", (other ^ inverts,)
        else:
            self.kinds[node], self.pins[node] = "not" if inverts else "wire", (other,)
