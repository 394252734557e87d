"""Finding where the RTL's values are X (unknown), which the netlist turns into 0.

Beside each gate we build logic that says whether the gate's value is X, by the rules of a simulator
that knows 0, 1 and X. That logic has two uses:

1. `flow.py` has a SAT solver find the source lines whose X can matter, for a note to the user.
2. The extractor simulates the logic, to find which output bits are X for each input vector. Those
   bits are ignored when the netlist is compared with the RTL.

A *node* is a gate of the design's `Circuit`, and a *net* is a gate's output in the logic that this
module builds.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.gates.hdl.mapping.abc import Gate, can_be_one
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.lowering import LoweredDesign
from stuckat.gates.netlist.graph import CLOCK_KINDS, STATE_KINDS, Netlist, Port, Stage
from stuckat.gates.netlist.ordering import topological_order
from stuckat.gates.simulate.unrolling import unroll

ZERO_NET, ONE_NET = 0, 1  # the first two nets of every `GateList` are the constants
_WITHOUT_INVERSION = {"nand": "and", "nor": "or", "xnor": "xor", "not": "buf"}
# The SAT solver is asked about at most `_PROOF_BUDGET / gates` source lines, to bound its time.
_PROOF_BUDGET = 2_000_000


class GateList:
    """A growing list of gates, in which gate `n` drives net `n` and constants are folded."""

    def __init__(self) -> None:
        self.gates: list[Gate] = [("zero", ()), ("one", ())]

    def add(self, kind: str, *pins: int) -> int:
        self.gates.append((kind, pins))
        return len(self.gates) - 1

    def invert(self, net: int) -> int:
        return 1 - net if net <= ONE_NET else self.add("not", net)

    def combine(self, kind: str, nets: Iterable[int]) -> int:
        """Join any number of nets in a chain of two-input "and", "or" or "xor" gates."""
        neutral = ONE_NET if kind == "and" else ZERO_NET
        operands = [net for net in nets if net != neutral]
        if kind != "xor" and 1 - neutral in operands:
            return 1 - neutral
        if not operands:
            return neutral
        return functools.reduce(functools.partial(self.add, kind), operands)

    def value(self, kind: str, pins: Sequence[int]) -> int:
        """Return the net for the output of any kind of logic gate that reads the nets `pins`."""
        plain = _WITHOUT_INVERSION.get(kind, kind)
        net = pins[0] if plain in ("buf", "wire") else self.combine(plain, pins)
        return net if plain == kind else self.invert(net)

    def unknown(self, kind: str, values: Sequence[int], unknowns: Sequence[int]) -> int:
        """Return the net that is 1 while a gate's output is X.

        The output is X if some pin is X, unless a known pin decides it, as a 0 decides an AND.

        Args:
            kind: The gate's kind.
            values: For each pin, the net that holds its value.
            unknowns: For each pin, the net that is 1 while it is X.
        """
        any_unknown, plain = self.combine("or", unknowns), _WITHOUT_INVERSION.get(kind, kind)
        if any_unknown == ZERO_NET or plain not in ("and", "or"):
            return any_unknown
        passing = values if plain == "and" else [self.invert(net) for net in values]
        undecided = (self.combine("or", pair) for pair in zip(passing, unknowns, strict=True))
        return self.combine("and", [any_unknown, *undecided])


@dataclass(frozen=True, slots=True, kw_only=True)
class CircuitWithX:
    """A copy of a `Circuit` from before its X values were turned into 0.

    Attributes:
        kinds: For each node, its kind.
        pins: For each node, the nodes that it reads.
        order: The nodes that the outputs depend on, each after the nodes that it reads.
        outputs: The nodes of the output bits.
        x_nodes_by_line: The nodes of kind "x", by their source file and line.
        unknown_at_start: The flip-flops that a simulator might not start at 0.
    """

    kinds: Sequence[str]
    pins: Sequence[tuple[int, ...]]
    order: Sequence[int]
    outputs: Word
    x_nodes_by_line: Mapping[tuple[Path, int], set[int]]
    unknown_at_start: Collection[int]

    @classmethod
    def of(cls, lowered: LoweredDesign, order: Sequence[int]) -> "CircuitWithX":
        """Copy a design that is not yet simplified, whose outputs depend on the nodes `order`."""
        circuit = lowered.circuit
        x_nodes_by_line: dict[tuple[Path, int], set[int]] = {}
        for node in order:
            if circuit.kinds[node] == "x":
                location = circuit.location(node)
                x_nodes_by_line.setdefault((location.file, location.line), set()).add(node)
        return cls(
            kinds=list(circuit.kinds),
            pins=list(circuit.pins),
            order=order,
            outputs=lowered.outputs,
            x_nodes_by_line=x_nodes_by_line,
            unknown_at_start=lowered.unknown_at_start - lowered.initialised,
        )

    def with_clock(self, circuit: Circuit, live: Collection[int]) -> "CircuitWithX":
        """Take over the clock and the clock pins that `circuit` got after this copy was made.

        `live` are the nodes that the circuit's outputs still depend on.
        """
        kinds, pins = list(self.kinds), list(self.pins)
        for node, kind in enumerate(self.kinds):
            if kind == "input":
                kinds[node], pins[node] = circuit.kinds[node], circuit.pins[node]
            elif kind == "dff" and node in live:
                kinds[node], pins[node] = (
                    circuit.kinds[node],
                    (*pins[node], *circuit.pins[node][1:]),
                )
            elif kind in STATE_KINDS - {"dff"} and node not in live:
                kinds[node], pins[node] = "zero", ()
        order = topological_order(self.outputs, pins.__getitem__, lambda n: kinds[n] in STATE_KINDS)
        kept = set(order)
        x_nodes_by_line = {
            line: reached
            for line, nodes in self.x_nodes_by_line.items()
            if (reached := nodes & kept)
        }
        return dataclasses.replace(
            self, kinds=kinds, pins=pins, order=order, x_nodes_by_line=x_nodes_by_line
        )

    def _unrolled(self, inputs: Word) -> "CircuitWithX":
        """Write out a cycle of clock gates and latches as logic. `inputs` become nodes 0, 1, ..."""
        # Each X passes through the unrolling as one more input.
        leaves = [*inputs, *(node for node in self.order if self.kinds[node] == "x")]
        net_of = {node: net for net, node in enumerate(dict.fromkeys([*leaves, *self.order]))}
        gate_kinds = {"wire": "buf", "refused": "zero", "x": "input"}
        unrolled = unroll(
            Netlist(
                unit="unknowns",
                kinds=tuple(gate_kinds.get(self.kinds[node], self.kinds[node]) for node in net_of),
                fanin=tuple(tuple(net_of[pin] for pin in self.pins[node]) for node in net_of),
                stage_of=(0,) * len(net_of),
                stages=(Stage(name="all"),),
                inputs=(Port(name="inputs", nets=tuple(range(len(leaves)))),),
                outputs=(Port(name="outputs", nets=tuple(net_of[node] for node in self.outputs)),),
            )
        )
        plain, x_nodes = unrolled.netlist, range(len(inputs), len(leaves))
        unknown = {net_of.get(node) for node in self.unknown_at_start}
        return CircuitWithX(
            kinds=["x" if net in x_nodes else kind for net, kind in enumerate(plain.kinds)],
            pins=plain.fanin,
            order=range(len(plain)),
            outputs=list(plain.output_nets),
            x_nodes_by_line={(Path(), 0): set(x_nodes)},
            unknown_at_start={net for gate, net in unrolled.registers.items() if gate in unknown},
        )

    @property
    def flip_flops(self) -> list[int]:
        """The nodes of the flip-flops and latches that the outputs depend on."""
        return [node for node in self.order if self.kinds[node] in STATE_KINDS]

    def _is_gate(self, node: int) -> bool:
        return bool(self.pins[node]) and self.kinds[node] not in STATE_KINDS

    def _copy_values(self, builder: GateList, leaf: Callable[[int], int]) -> dict[int, int]:
        """Copy the logic into `builder`, and return the net that holds each node's value.

        `leaf` is called for each input, flip-flop and X, and returns the net to use for it.
        """
        nets: dict[int, int] = {}
        for node in self.order:
            kind = self.kinds[node]
            if self._is_gate(node):
                nets[node] = builder.value(kind, [nets[pin] for pin in self.pins[node]])
            else:
                nets[node] = int(kind == "one") if kind in ("zero", "one") else leaf(node)
        return nets

    def _propagate_x(
        self, builder: GateList, values: Mapping[int, int], sources: Mapping[int, int]
    ) -> dict[int, int]:
        """Build, for each node that an X can reach, the net that is 1 while the node is X.

        Args:
            builder: Receives the gates.
            values: The net that holds each node's value.
            sources: For each node at which an X starts, the net that is 1 while that node is X.
        """
        nets = dict(sources)
        for node in self.order:
            pins = self.pins[node]
            if not nets.keys().isdisjoint(pins) and self._is_gate(node):
                unknowns = [nets.get(pin, ZERO_NET) for pin in pins]
                pin_values = [values[pin] for pin in pins]
                nets[node] = builder.unknown(self.kinds[node], pin_values, unknowns)
        return nets

    def lines_with_x(self, folder: Path) -> list[tuple[Path, int]]:
        """List the file and line of each X that can reach an output or a flip-flop.

        Every input and every state counts as possible, since a fault can lead to any of them. A
        line stays on the list unless the SAT solver proves it harmless within a bounded effort.

        Args:
            folder: A scratch folder for ABC's files.
        """
        lines = sorted(self.x_nodes_by_line)
        tried = lines[: _PROOF_BUDGET // len(self.order)]
        if not tried:
            return lines
        builder = GateList()
        values = self._copy_values(builder, lambda _: builder.add("input"))
        observed = [*self.outputs, *(pin for node in self.flip_flops for pin in self.pins[node])]
        questions = []
        for line in tried:
            unknowns = self._propagate_x(
                builder, values, dict.fromkeys(self.x_nodes_by_line[line], ONE_NET)
            )
            questions.append(
                builder.combine("or", (unknowns.get(node, ZERO_NET) for node in observed))
            )
        answers = can_be_one(builder.gates, questions, folder)
        unproved = [line for line, is_possible in zip(tried, answers, strict=True) if is_possible]
        return unproved + lines[len(tried) :]

    def unknown_outputs(self, inputs: Word, *, from_any_state: bool) -> Netlist:
        """Build a netlist that takes the design's inputs, and says which of its outputs are X.

        Args:
            inputs: The nodes of the design's input bits, in order.
            from_any_state: Whether every flip-flop starts at X, or only those in
                `unknown_at_start`.

        Returns:
            A netlist whose output bit `i` is 1 while the design's output bit `i` is X.
        """
        if any(self.kinds[node] in CLOCK_KINDS for node in self.order):
            plain, plain_inputs = self._unrolled(inputs), list(range(len(inputs)))
            return plain.unknown_outputs(plain_inputs, from_any_state=from_any_state)
        builder = GateList()
        leaves = {node: builder.add("input") for node in inputs}
        leaves |= {node: builder.add("dff") for node in self.flip_flops}
        values = self._copy_values(builder, lambda node: leaves.get(node, ZERO_NET))
        sources = dict.fromkeys(set[int]().union(*self.x_nodes_by_line.values()), ONE_NET)
        # Each flip-flop gets a companion, which is 1 while the flip-flop holds an X. One further
        # flip-flop marks the first cycle: it starts at 0, and then always stores 1.
        was_unknown = {node: builder.add("dff") for node in self.flip_flops}
        is_first_cycle = builder.invert(builder.add("dff", ONE_NET)) if was_unknown else ZERO_NET
        for node, net in was_unknown.items():
            starts_at_x = from_any_state or node in self.unknown_at_start
            sources[node] = builder.combine(
                "or", [net, is_first_cycle if starts_at_x else ZERO_NET]
            )
        unknowns = self._propagate_x(builder, values, sources)
        for node, net in was_unknown.items():
            (stored,) = self.pins[node]
            builder.gates[leaves[node]] = ("dff", (values[stored],))
            builder.gates[net] = ("dff", (unknowns.get(stored, ZERO_NET),))

        # A netlist's inputs must be its first nets, so they swap positions with the two constants.
        width = len(inputs)
        new_net = [width, width + 1, *range(width), *range(width + 2, len(builder.gates))]
        gates = [*builder.gates[2 : width + 2], *builder.gates[:2], *builder.gates[width + 2 :]]
        outputs = tuple(new_net[unknowns.get(node, ZERO_NET)] for node in self.outputs)
        return Netlist(
            unit="unknowns",
            kinds=tuple(kind for kind, _ in gates),
            fanin=tuple(tuple(new_net[pin] for pin in pins) for _, pins in gates),
            stage_of=(0,) * len(gates),
            stages=(Stage(name="all"),),
            inputs=(Port(name="inputs", nets=tuple(range(width))),),
            outputs=(Port(name="is_x", nets=outputs),),
        )
