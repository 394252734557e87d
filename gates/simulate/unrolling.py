"""Turning a netlist with clock gates, latches or both clock edges into one with plain flip-flops.

`netlist/clocking.py` says how one cycle of such a netlist passes, in two phases of several steps.
Here the whole cycle is written out as logic, between plain flip-flops that hold the state from one
cycle to the next. A gate gets a copy, a *twin*, for each different set of nets that it reads during
the cycle, and a fault on the gate is a fault on all its twins at once. Under a transition fault,
each twin remembers its own value from the cycle before. The logic that only chooses between old and
new state has no faults.

There are two unrollings:

- `unroll` relies on the edges coming when they should, so most gates have a single twin. It is
  right for the healthy design, and for every fault but those of `clocking.needs_every_step`.
- `unroll_by_steps` writes out every step, and is right for all faults.

A *gate* is one of the original netlist, and a *net* is one of the unrolled netlist.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist import clocking
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import EDGE_KINDS, Netlist, Port, Stage

MAX_UNROLLED_GATES = 5_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Unrolled:
    """A netlist of logic and plain flip-flops, whose cycles are those of another netlist.

    Attributes:
        netlist: The unrolled netlist. It has the inputs and outputs of the original.
        copies: The twins of each gate. Those of a latch, or of a flip-flop with a clock pin, are
            buffers on its output.
        pin_copies: For each (gate, pin) of such a latch or flip-flop, the buffers on that pin.
        registers: For each flip-flop and latch, the plain flip-flop that carries its state into
            the next cycle, unless nothing reads it there.
    """

    netlist: Netlist
    copies: Mapping[int, Sequence[int]]
    pin_copies: Mapping[tuple[int, int], Sequence[int]]
    registers: Mapping[int, int]

    def twins(self, fault: Fault) -> list[Fault]:
        """List the faults that, all together, act as one fault of the original netlist does."""
        gate, pin, *effect = fault
        if pin == OUTPUT_PORT:
            return [fault]
        if pin == GATE_OUTPUT and gate in self.registers and not fault.model.is_permanent:
            return [Fault(self.registers[gate], pin, *effect)]  # A strike changes what is stored.
        if (gate, pin) in self.pin_copies:
            return [Fault(net, GATE_OUTPUT, *effect) for net in self.pin_copies[gate, pin]]
        return [Fault(net, pin, *effect) for net in self.copies.get(gate, ())]


class _Unroller:
    """Writes out one cycle, from step 1 after an active edge until the next one has acted.

    Attributes:
        values: For each gate, the net that holds its value in the current step.
        state: For each latch and each flip-flop with a clock pin, the net of what it has stored.
        constants: The nets of 0 and of 1.
    """

    def __init__(self, netlist: Netlist) -> None:
        self.netlist, self.active = netlist, clocking.active_level(netlist)
        self.gates: list[tuple[str, tuple[int, ...]]] = [("input", ())] * netlist.input_bits
        self._shared: dict[tuple[object, ...], int] = {}
        self._copies = defaultdict(list, {net: [net] for net in range(netlist.input_bits)})
        self._pin_copies: dict[tuple[int, int], list[int]] = {}
        self.constants = self.add("zero"), self.add("one")
        self._registers = {gate: self.register() for gate in netlist.flip_flops}
        self.state = {gate: self._registers[gate] for gate in clocking.clocked_gates(netlist)}
        self.values = list(range(len(netlist)))
        for gate, net in self._registers.items():
            if gate in self.state:
                self._pin_copies |= {(gate, 0): [], (gate, 1): []}
            else:
                self.values[gate], self._copies[gate] = net, [net]

    def register(self) -> int:
        """Add a plain flip-flop, whose pin `connect` sets later."""
        self.gates.append(("dff", ()))
        return len(self.gates) - 1

    def connect(self, register: int, net: int) -> None:
        self.gates[register] = ("dff", (net,))

    def add(
        self, kind: str, *pins: int, owner: object = None, into: list[int] | None = None
    ) -> int:
        """Add a gate, unless `owner` has the same one already. A new one is listed in `into`."""
        key = (owner, kind, pins)
        if key not in self._shared:
            self._shared[key] = len(self.gates)
            if into is not None:
                into.append(len(self.gates))
            self.gates.append((kind, pins))
        return self._shared[key]

    def invert(self, net: int) -> int:
        zero, one = self.constants
        return zero + one - net if net in self.constants else self.add("not", net)

    def join(self, kind: str, *nets: int) -> int:
        """Join nets with an "and" or an "or", and fold constants."""
        deciding, neutral = self.constants if kind == "and" else self.constants[::-1]
        pins = list(dict.fromkeys(net for net in nets if net != neutral)) or [neutral]
        if deciding in pins:
            return deciding
        return pins[0] if len(pins) == 1 else self.add(kind, *pins)

    def differ(self, one: int, other: int) -> int:
        return self.constants[0] if one == other else self.add("xor", one, other)

    def pin(self, gate: int, pin: int) -> int:
        """Return the present value on a pin of a latch or a flip-flop, through a fault site."""
        net, site = self.values[self.netlist.fanin[gate][pin]], (gate, pin)
        return self.add("buf", net, owner=site, into=self._pin_copies[site])

    def store(self, gate: int, when: int) -> None:
        """Have a latch or a flip-flop store its present data if the net `when` is 1."""
        if when != self.constants[0]:
            kept = self.join("and", self.invert(when), self.state[gate])
            self.state[gate] = self.join("or", kept, self.join("and", when, self.pin(gate, 0)))

    def evaluate(self, gates: Iterable[int], fixed: Mapping[int, int]) -> None:
        """Bring `values` up to date for some gates. Those in `fixed` become constants."""
        kinds, fanin, values = self.netlist.kinds, self.netlist.fanin, self.values
        for gate in gates:
            if gate in fixed:
                values[gate] = self.constants[fixed[gate]]
            elif gate in self.state:
                stored = self.state[gate]
                values[gate] = self.add("buf", stored, owner=gate, into=self._copies[gate])
            elif kinds[gate] not in ("input", "dff"):
                pins = [values[net] for net in fanin[gate]]
                values[gate] = self.add(kinds[gate], *pins, owner=gate, into=self._copies[gate])

    def settle_gates(self, fixed: Mapping[int, int]) -> None:
        """Evaluate all the gates on the present state."""
        self.evaluate(range(len(self.netlist)), fixed)
        if len(self.gates) > MAX_UNROLLED_GATES:
            raise NetlistError(
                f"{self.netlist.unit} takes over {MAX_UNROLLED_GATES:,} gates to simulate with its "
                "clock gates and latches; take one block of it at a time"
            )

    def controls(self) -> dict[int, int]:
        """For each gate in `state`, return the net on the pin that clocks it."""
        return {gate: self.values[self.netlist.fanin[gate][1]] for gate in self.state}

    def edge(self, gate: int, before: int, now: int) -> int:
        """Return the net that is 1 if a flip-flop's clock pin has its edge between two values."""
        if before == now:
            return self.constants[0]
        low, high = (before, now) if EDGE_KINDS[self.netlist.kinds[gate]][0] else (now, before)
        return self.join("and", self.invert(low), high)

    def or_reset(self, gate: int, edge: int) -> int:
        """At the end of a cycle, add to a flip-flop's `edge` that its reset makes it store too."""
        pins = self.netlist.fanin[gate]
        if len(pins) < 3:
            return edge
        reset, level = self.values[pins[2]], EDGE_KINDS[self.netlist.kinds[gate]][1]
        return self.join("or", edge, reset if level else self.invert(reset))

    def read_outputs(self) -> list[int]:
        return [self.values[net] for net in self.netlist.output_nets]

    def finish(self, outputs: Sequence[int], all_state: bool) -> Unrolled:
        """Connect the flip-flops, and make a netlist of all that the `outputs` depend on.

        With `all_state`, it also has all that the flip-flops and latches depend on.
        """
        netlist, gates = self.netlist, self.gates
        for gate, register in self._registers.items():
            self.connect(register, self.state.get(gate, self.values[netlist.fanin[gate][0]]))
        needed = {*range(netlist.input_bits), *outputs}
        needed.update(self._registers.values() if all_state else ())
        reached = list(needed)
        for net in reached:
            for pin in gates[net][1]:
                if pin not in needed:
                    needed.add(pin)
                    reached.append(pin)
        new = {net: number for number, net in enumerate(sorted(needed))}

        def renumbered(nets: Iterable[int]) -> tuple[int, ...]:
            return tuple([new[net] for net in nets if net in new])

        return Unrolled(
            netlist=Netlist(
                unit=netlist.unit,
                kinds=tuple(gates[net][0] for net in new),
                fanin=tuple(renumbered(gates[net][1]) for net in new),
                stage_of=(0,) * len(new),
                stages=(Stage(name="unrolled"),),
                inputs=netlist.inputs,
                outputs=(Port(name="outputs", nets=renumbered(outputs)),),
            ),
            copies={gate: renumbered(nets) for gate, nets in self._copies.items()},
            pin_copies={site: renumbered(nets) for site, nets in self._pin_copies.items()},
            registers={gate: new[net] for gate, net in self._registers.items() if net in new},
        )


def unroll(netlist: Netlist, *, probes: Sequence[int] = (), all_state: bool = False) -> Unrolled:
    """Unroll a netlist whose clock is a net, for all faults but those that need every step.

    Args:
        netlist: The circuit.
        probes: Gates whose values replace the outputs. All are shown three times: just before the
            clock's other edge, just as that comes, and where the outputs are read.
        all_state: Keep the state that no output depends on. A strike needs that.
    """
    cycle = _Unroller(netlist)
    latches = {gate for gate in cycle.state if netlist.kinds[gate] == "latch"}

    def settle(level: int) -> None:
        """Run a phase from step 1 on. The latches' enables no longer change then."""
        fixed = clocking.fixed_levels(netlist, level)
        cycle.settle_gates(fixed)
        enables, following = cycle.controls(), clocking.following_latches(netlist, level)
        for gate in sorted(latches - following):
            cycle.store(gate, enables[gate])
        for gate in clocking.settling_order(netlist, level):
            if gate in following:
                cycle.store(gate, enables[gate])
            cycle.evaluate([gate], fixed)

    def probe() -> list[int]:
        return [cycle.values[gate] for gate in probes]

    def change_clock(level: int) -> None:
        before = cycle.controls()
        cycle.settle_gates(clocking.fixed_levels(netlist, level))
        for gate, now in cycle.controls().items():
            when = now if gate in latches else cycle.edge(gate, before[gate], now)
            cycle.store(gate, cycle.or_reset(gate, when) if level == cycle.active else when)

    settle(cycle.active)
    outputs = probe()
    change_clock(1 - cycle.active)
    outputs += probe()
    settle(1 - cycle.active)
    outputs += probe() or cycle.read_outputs()
    change_clock(cycle.active)
    return cycle.finish(outputs, all_state)


def unroll_by_steps(
    netlist: Netlist, *, show_races: bool = False, all_state: bool = False
) -> Unrolled:
    """Unroll a netlist whose clock is a net, so that any fault acts as it should.

    Args:
        netlist: The circuit.
        show_races: Replace the outputs by one bit, which is 1 in a cycle whose outcome rests on
            the delays that we assume. That is so if a flip-flop's edge comes, or a latch closes,
            after step 0 of a phase in which its data has changed, or if a phase ends before all
            state has settled.
        all_state: As in `unroll`.
    """
    assert netlist.clock is not None
    cycle, steps = _Unroller(netlist), clocking.steps_per_phase(netlist)
    latches = {gate for gate in cycle.state if netlist.kinds[gate] == "latch"}
    outputs: list[int] = []
    races: list[int] = []

    # `before` has each gate's data and clock pin as they were one step earlier. Flip-flops carry
    # them into the next cycle. Those start at 0, which for a clock pin must mean that no edge can
    # follow, so the clock of a rising edge is carried inverted.
    carriers: dict[tuple[object, ...], tuple[int, int, int, bool]] = {}

    def carried(gate: int, pin: int) -> int:
        source, kind = netlist.fanin[gate][pin], netlist.kinds[gate]
        is_edge = pin == 1 and kind in EDGE_KINDS
        if is_edge and source == netlist.clock:
            return cycle.constants[cycle.active]
        inverted = is_edge and EDGE_KINDS[kind][0] == 1
        key = ("net", source, inverted) if is_edge else ("pin", gate, pin)
        if key not in carriers:
            carriers[key] = cycle.register(), gate, pin, inverted
        return cycle.invert(carriers[key][0]) if inverted else carriers[key][0]

    before = {gate: (carried(gate, 0), carried(gate, 1)) for gate in cycle.state}
    first_data = {gate: data for gate, (data, _) in before.items()}  # in step 0 of the phase
    for tick in range(1, 2 * steps + 1):
        cycle.settle_gates({netlist.clock: cycle.active ^ (tick // steps == 1)})
        if tick == 2 * steps - 1:
            outputs = cycle.read_outputs()
        for gate, control in cycle.controls().items():
            old_state, (old_data, old_control) = cycle.state[gate], before[gate]
            data = cycle.pin(gate, 0)
            if gate in latches:
                control = cycle.pin(gate, 1)
                if (data, control) != (old_data, old_control):
                    cycle.store(gate, control)
            else:
                edge = cycle.edge(gate, old_control, control)
                cycle.store(gate, cycle.or_reset(gate, edge) if tick == 2 * steps else edge)
            before[gate] = data, control
            if tick % steps == 0:
                first_data[gate] = data
            elif show_races and control != old_control:
                if gate in latches:
                    edge = cycle.join("and", old_control, cycle.invert(control))
                races.append(cycle.join("and", edge, cycle.differ(first_data[gate], data)))
            if show_races and tick % steps == steps - 1:
                races.append(cycle.differ(old_state, cycle.state[gate]))

    for register, gate, pin, inverted in carriers.values():
        cycle.connect(register, cycle.invert(before[gate][pin]) if inverted else before[gate][pin])
    while len(races) > 1:
        races = [cycle.join("or", *races[start : start + 8]) for start in range(0, len(races), 8)]
    return cycle.finish(races or [cycle.constants[0]] if show_races else outputs, all_state)
