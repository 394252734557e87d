"""Making a `Netlist` of gates that a file names one by one, in any order.

`bench.py`, `blif.py` and `aiger.py` each parse their format, and add its gates to a `NamedGates`.
That class checks what the formats have in common: that each net has one driver, that there is no
combinational loop, and that the circuit is not too large.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.graph import (
    MAX_GATES,
    PORT_STAGE,
    Netlist,
    Port,
    Stage,
    check_size,
    unit_name,
)
from stuckat.gates.netlist.ordering import topological_order

MAX_PINS = 1024  # of one gate
_BUS_BIT = re.compile(r"(.+)\[(\d{1,9})\]", re.ASCII)


class Gate(NamedTuple):
    """A gate or an input as the file gives it.

    Attributes:
        kind: A key of `graph.PINS`.
        pins: The keys of the nets that it reads.
        line: The line of the file that describes it.
        name: The name of its net, or "" for a net that the file does not name.
        instance: The path of the instance that holds it, or "" at the top.
    """

    kind: str
    pins: Sequence[str]
    line: int
    name: str
    instance: str = ""


class GateCircuit(NamedTuple):
    """A circuit that was read from a file of gates.

    Attributes:
        netlist: Its gates.
        clock: The input that clocks its flip-flops, if the file names one. The netlist lacks it.
        initialised: The names of the flip-flops to which the file gives an initial value.
    """

    netlist: Netlist
    clock: str | None = None
    initialised: frozenset[str] = frozenset()


def as_buses(bits: Mapping[str, str]) -> dict[str, list[str]]:
    """Join ports such as `a[0]` and `a[1]` into a port `a`, unless an index is missing.

    Args:
        bits: The key of each one-bit port's net, by the port's name.

    Returns:
        The keys of each port's nets, least significant bit first.
    """
    matches = {name: _BUS_BIT.fullmatch(name) for name in bits}
    members: dict[str, list[tuple[int, str]]] = {}
    for name, match in matches.items():
        if match and match[1] not in bits:
            members.setdefault(match[1], []).append((int(match[2]), bits[name]))
    buses = {}
    for bus, pairs in members.items():
        indices, keys = zip(*sorted(pairs), strict=True)
        if indices == tuple(range(indices[0], indices[0] + len(indices))):
            buses[bus] = list(keys)
    ports = {}
    for name, match in matches.items():
        if match and match[1] in buses:
            ports[match[1]] = buses[match[1]]
        else:
            ports[name] = [bits[name]]
    return ports


class NamedGates:
    """The gates of the file at `path`, as far as they have been read.

    Attributes:
        gates: The gate that drives each net, by the net's *key*. A key is the net's name in the
            file. The keys of the nets that we add hold a space, so they are no file's names.
        initialised: The names of the flip-flops that have an initial value.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gates: dict[str, Gate] = {}
        self.initialised: set[str] = set()
        self._input_count = 0

    def error(self, line: int, problem: str) -> NetlistError:
        """Return the error to raise for a problem on a line of the file."""
        return NetlistError(f"{self.path}:{line}: {problem}")

    def add(self, key: str, gate: Gate) -> str:
        """Add the gate that drives the net `key`, and return that key."""
        if self.gates.setdefault(key, gate) is not gate:
            problem = f"{key!r} has several drivers, here and on line {self.gates[key].line}"
            raise self.error(gate.line, f"{problem}; keep one")
        self._input_count += gate.kind == "input"
        if len(self.gates) > MAX_GATES:
            count = len(self.gates) - self._input_count
            check_size(self.path.name, gates=count, inputs=self._input_count)
        return key

    def inverse(self, key: str, line: int, instance: str = "") -> str:
        """Return the key of an inverter that reads a net. One instance's readers all share it."""
        inverted = f"{key} inverted in {instance}"
        if inverted not in self.gates:
            self.add(inverted, Gate("not", [key], line, "", instance))
        return inverted

    def add_flip_flop(self, key: str, gate: Gate, initial: int | None) -> None:
        """Add a "dff" that starts at `initial`, or at 0 if that is None.

        A netlist's flip-flops all start at 0. So one that starts at 1 stores the inverse, between
        two inverters, and is named `~q`.
        """
        if initial:
            before = self.add(f"{key} before", gate._replace(kind="not", name=""))
            gate = gate._replace(pins=[before], name=f"~{gate.name}")
            stored = self.add(f"{key} stored", gate)
            self.add(key, gate._replace(kind="not", pins=[stored], name=gate.name[1:]))
        else:
            self.add(key, gate)
        if initial is not None:
            self.initialised.add(gate.name)

    def drop_unused(self, outputs: Iterable[str]) -> None:
        """Remove the gates on which none of the nets `outputs` depends. The inputs all stay."""

        def pins(key: str) -> Sequence[str]:
            return self.gates[key].pins if key in self.gates else ()

        used = set(topological_order(outputs, pins, lambda _: False, allow_loops=True))
        self.gates = {
            key: gate for key, gate in self.gates.items() if key in used or gate.kind == "input"
        }

    def check_driven(self, outputs: Mapping[str, int], advice: str) -> None:
        """Refuse a net that is read, but that nothing drives.

        Args:
            outputs: The line that declares each output, by the key of its net.
            advice: What to tell the user, with `{}` for the net.
        """
        uses = ((pin, gate.line) for gate in self.gates.values() for pin in gate.pins)
        for key, line in (*uses, *outputs.items()):
            if key not in self.gates:
                raise self.error(line, f"nothing drives {key!r}; {advice.format(key)}")

    def _in_order(self, inputs: Iterable[str]) -> Iterator[str]:
        """Yield the keys of the inputs, and then of the gates, each after the gates that it reads.

        Apart from that, the gates keep the file's order. A DFF may come before the gate it reads.
        """
        gates = self.gates
        ordered = dict.fromkeys(inputs)
        yield from ordered
        for root in gates:
            # The stack maps each gate on the current path to the pins that are still to be visited.
            stack = {} if root in ordered else {root: iter(gates[root].pins)}
            path = list(stack)
            while path:
                key = path[-1]
                pending = (pin for pin in stack[key] if pin not in ordered)
                pin = None if gates[key].kind == "dff" else next(pending, None)
                if pin is None:
                    del stack[path.pop()]
                    ordered[key] = None
                    yield key
                elif pin in stack:
                    raise self._loop_error([pin, *reversed(path[path.index(pin) :])])
                else:
                    stack[pin] = iter(gates[pin].pins)
                    path.append(pin)

    def _loop_error(self, loop: Sequence[str]) -> NetlistError:
        names = [self.gates[key].name for key in loop if self.gates[key].name]
        shown = names if len(names) <= 20 else [*names[:19], "...", names[-1]]
        problem = f"combinational loop: {' -> '.join(shown)}; break it with a DFF"
        return self.error(self.gates[loop[0]].line, problem)

    def netlist(self, inputs: Mapping[str, list[str]], outputs: Mapping[str, list[str]]) -> Netlist:
        """Number the gates, and make a netlist of them. Every net that is read must be driven.

        Args:
            inputs: The keys of each input port's nets, by the port's name.
            outputs: The same for the output ports.
        """
        in_order = self._in_order(key for keys in inputs.values() for key in keys)
        net_of = {key: net for net, key in enumerate(in_order)}
        ordered, unit = [self.gates[key] for key in net_of], unit_name(self.path.stem)
        file = self.path.name

        def stage(gate: Gate) -> Stage:
            name = PORT_STAGE if gate.kind == "input" else gate.instance or unit
            return Stage(name=name, source=f"{file}:{gate.line}")

        def ports(side: Mapping[str, list[str]]) -> tuple[Port, ...]:
            return tuple(
                Port(name=name, nets=tuple(net_of[key] for key in keys))
                for name, keys in side.items()
            )

        return Netlist(
            unit=unit,
            kinds=tuple(gate.kind for gate in ordered),
            fanin=tuple(tuple(net_of[pin] for pin in gate.pins) for gate in ordered),
            stage_of=tuple(range(len(ordered))),
            stages=tuple(map(stage, ordered)),
            inputs=ports(inputs),
            outputs=ports(outputs),
            names=tuple(gate.name for gate in ordered),
        )
