"""Where a design's values are X, which the netlist makes 0.

Beside each gate we build one that says whether its value is unknown, by the rules of a simulator
with three values. A SAT solver then tells whether an X can occur at all, and a simulation tells
which outputs are X on a given stimulus.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.gates.hdl.mapping.abc import Gate, can_be_one
from stuckat.gates.hdl.mapping.circuit import Word
from stuckat.gates.hdl.mapping.lowering import Lowered
from stuckat.gates.netlist.graph import Netlist, Port, Stage

_ZERO, _ONE = 0, 1  # the first nets of every `_Gates`
_PLAIN = {"nand": "and", "nor": "or", "xnor": "xor", "not": "buf"}
_PROOF_BUDGET = 2_000_000  # the design's gates, times the source lines that are looked into


class _Gates:
    """A list of two-input gates, in which constants fold."""

    def __init__(self) -> None:
        self.gates: list[Gate] = [("zero", ()), ("one", ())]

    def add(self, kind: str, *pins: int) -> int:
        self.gates.append((kind, pins))
        return len(self.gates) - 1

    def invert(self, net: int) -> int:
        return 1 - net if net <= _ONE else self.add("not", net)

    def combine(self, kind: str, nets: Iterable[int]) -> int:
        neutral = _ONE if kind == "and" else _ZERO
        kept = [net for net in nets if net != neutral]
        if kind != "xor" and 1 - neutral in kept:
            return 1 - neutral
        return functools.reduce(functools.partial(self.add, kind), kept) if kept else neutral

    def value(self, kind: str, pins: Sequence[int]) -> int:
        plain = _PLAIN.get(kind, kind)
        net = pins[0] if plain in ("buf", "wire") else self.combine(plain, pins)
        return net if plain == kind else self.invert(net)

    def unknown(self, kind: str, values: Sequence[int], unknowns: Sequence[int]) -> int:
        """A gate is unknown if one of its pins is, unless a known pin decides it."""
        some, plain = self.combine("or", unknowns), _PLAIN.get(kind, kind)
        if some == _ZERO or plain not in ("and", "or"):
            return some
        passing = values if plain == "and" else [self.invert(net) for net in values]
        undecided = (self.combine("or", pair) for pair in zip(passing, unknowns, strict=True))
        return self.combine("and", [some, *undecided])


@dataclass(frozen=True, slots=True, kw_only=True)
class GatesWithX:
    """A copy of a circuit from before its X became 0. Its numbers are the circuit's nodes."""

    kinds: Sequence[str]
    pins: Sequence[tuple[int, ...]]
    order: Sequence[int]
    outputs: Word
    lines: Mapping[tuple[Path, int], set[int]]  # the X nodes of each source line
    unsettled: Collection[int]  # the flip-flops that a simulator may not start at 0

    @classmethod
    def of(cls, lowered: Lowered, order: Sequence[int]) -> "GatesWithX":
        c = lowered.circuit
        lines: dict[tuple[Path, int], set[int]] = {}
        for node in order:
            if c.kinds[node] == "x":
                lines.setdefault(c.place(node)[1:], set()).add(node)
        return cls(
            kinds=list(c.kinds),
            pins=list(c.pins),
            order=order,
            outputs=lowered.outputs,
            lines=lines,
            unsettled=lowered.unsettled - lowered.initialised,
        )

    @property
    def flip_flops(self) -> list[int]:
        return [node for node in self.order if self.kinds[node] == "dff"]

    def _is_gate(self, node: int) -> bool:
        return bool(self.pins[node]) and self.kinds[node] != "dff"

    def _values(self, made: _Gates, leaf: Callable[[int], int]) -> dict[int, int]:
        """Copy the logic. `leaf` gives the net of an input, a flip-flop or an X."""
        nets: dict[int, int] = {}
        for node in self.order:
            kind = self.kinds[node]
            if self._is_gate(node):
                nets[node] = made.value(kind, [nets[pin] for pin in self.pins[node]])
            else:
                nets[node] = int(kind == "one") if kind in ("zero", "one") else leaf(node)
        return nets

    def _unknowns(
        self, made: _Gates, values: Mapping[int, int], sources: Mapping[int, int]
    ) -> dict[int, int]:
        """Give the net that says that a node is unknown, for all that `sources` can reach."""
        nets = dict(sources)
        for node in self.order:
            pins = self.pins[node]
            if not nets.keys().isdisjoint(pins) and self._is_gate(node):
                unknowns = [nets.get(pin, _ZERO) for pin in pins]
                nets[node] = made.unknown(self.kinds[node], [values[p] for p in pins], unknowns)
        return nets

    def lines_with_x(self, folder: Path) -> list[tuple[Path, int]]:
        """Give the source lines whose X can reach an output or a flip-flop.

        Any input and any state count, since a fault can lead to any. A line stays on the list
        unless it is proved harmless within a bounded effort. `folder` is for ABC's files.
        """
        lines = sorted(self.lines)
        tried = lines[: _PROOF_BUDGET // len(self.order)]
        if not tried:
            return lines
        made = _Gates()
        values = self._values(made, lambda _: made.add("input"))
        seen = [*self.outputs, *(self.pins[node][0] for node in self.flip_flops)]
        questions = []
        for line in tried:
            unknowns = self._unknowns(made, values, dict.fromkeys(self.lines[line], _ONE))
            questions.append(made.combine("or", (unknowns.get(node, _ZERO) for node in seen)))
        answers = can_be_one(made.gates, questions, folder)
        return [line for line, can in zip(tried, answers, strict=True) if can] + lines[len(tried) :]

    def unknown_outputs(self, inputs: Word, *, from_any_state: bool) -> Netlist:
        """Give a netlist with the design's inputs, whose output bits are 1 where its own are X.

        Args:
            inputs: The nodes of the design's input bits, in order.
            from_any_state: Every flip-flop starts unknown, and not only the `unsettled` ones.
        """
        made = _Gates()
        leaves = {node: made.add("input") for node in inputs}
        leaves |= {node: made.add("dff") for node in self.flip_flops}
        values = self._values(made, lambda node: leaves.get(node, _ZERO))
        sources = dict.fromkeys(set[int]().union(*self.lines.values()), _ONE)
        was_unknown = {node: made.add("dff") for node in self.flip_flops}
        is_first_cycle = made.invert(made.add("dff", _ONE)) if was_unknown else _ZERO
        for node, net in was_unknown.items():
            at_start = from_any_state or node in self.unsettled
            sources[node] = made.combine("or", [net, is_first_cycle if at_start else _ZERO])
        unknowns = self._unknowns(made, values, sources)
        for node, net in was_unknown.items():
            (stored,) = self.pins[node]
            made.gates[leaves[node]] = ("dff", (values[stored],))
            made.gates[net] = ("dff", (unknowns.get(stored, _ZERO),))

        # A netlist has its inputs before the two constants.
        width = len(inputs)
        moved = [width, width + 1, *range(width), *range(width + 2, len(made.gates))]
        gates = [*made.gates[2 : width + 2], *made.gates[:2], *made.gates[width + 2 :]]
        outputs = tuple(moved[unknowns.get(node, _ZERO)] for node in self.outputs)
        return Netlist(
            unit="unknowns",
            kinds=tuple(kind for kind, _ in gates),
            fanin=tuple(tuple(moved[pin] for pin in pins) for _, pins in gates),
            stage_of=(0,) * len(gates),
            stages=(Stage(name="all"),),
            inputs=(Port(name="inputs", nets=tuple(range(width))),),
            outputs=(Port(name="is_x", nets=outputs),),
        )
