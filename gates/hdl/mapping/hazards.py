"""Refusing a design with clock gates or latches whose behaviour would depend on its delays.

`netlist/clocking.py` divides each phase of the clock into steps. A sound design does not depend on
them, because it keeps four rules:

1. Latches that can be open together form no loop, unless a reset cuts it whenever they are.
2. A flip-flop gets its edge when the clock changes, and never later in the phase.
3. A latch opens and closes only when the clock changes, or when an asynchronous set or reset starts
   or ends.
4. A flip-flop's asynchronous set or reset does not start and end within one cycle, unless the
   flip-flop has an edge meanwhile. `reset_pulses.py` has that rule.

The SAT solver proves the last three for any state and any data. They are checked once the user's
ties are applied, since tying a test input can be what makes a clock safe. `simulate/unrolling.py`
relies on all four.
"""

from collections.abc import Iterator, Mapping, Sequence

from stuckat.core.errors import NetlistError
from stuckat.core.files.atomic import scratch_folder
from stuckat.gates.hdl.mapping.abc import can_be_one
from stuckat.gates.hdl.mapping.reset_pulses import lost_pulses
from stuckat.gates.hdl.mapping.unknowns import ONE_NET, ZERO_NET, GateList
from stuckat.gates.netlist import clocking
from stuckat.gates.netlist.graph import EDGE_KINDS, STATE_KINDS, Netlist
from stuckat.gates.netlist.ordering import LoopError

_Values = Mapping[int, int]  # for some nets of the netlist, their nets in the solver's circuit
_LEVEL_NAMES = ("low", "high")


def _source(netlist: Netlist, gate: int) -> str:
    return netlist.stages[netlist.stage_of[gate]].source


def _name(netlist: Netlist, net: int) -> str:
    return repr(netlist.names[net].lstrip("~"))


def check_latch_loops(netlist: Netlist) -> None:
    """Refuse a netlist in which data can run round a loop of open latches."""
    if netlist.clock is None:
        return
    for level, level_name in enumerate(_LEVEL_NAMES):
        try:
            clocking.settling_order(netlist, level)
        except LoopError as loop:
            latches = [net for net in loop.path if netlist.kinds[net] == "latch"]
            path = " -> ".join(_name(netlist, net) for net in [*latches[:40], latches[0]])
            raise NetlistError(
                f"{_source(netlist, latches[0])}: a loop runs through latches that can all be open "
                f"while the clock is {level_name}: {path}; break it with a flip-flop, or with a "
                "latch that is always closed then"
            ) from None


class _Prover:
    """Builds copies of a netlist's clock network, for the solver to compare."""

    def __init__(self, netlist: Netlist) -> None:
        self.netlist, self.builder = netlist, GateList()
        network = clocking.clock_network(netlist)
        self._order = sorted(network)
        self.leaves = [net for net in self._order if netlist.kinds[net] in {"input", *STATE_KINDS}]

    def free(self) -> int:
        return self.builder.add("input")

    def evaluate(self, leaves: _Values, level: int) -> _Values:
        """Copy the network for these inputs and this state. Any other net may have any value."""
        netlist, values = self.netlist, dict(leaves)
        for net in self._order:
            kind = netlist.kinds[net]
            if net == netlist.clock or kind in ("zero", "one"):
                values[net] = level if net == netlist.clock else int(kind == "one")
            elif net not in leaves:
                pins = [values[pin] if pin in values else self.free() for pin in netlist.fanin[net]]
                values[net] = self.builder.value(kind, pins)
        return values

    def edge(self, gate: int, before: _Values, after: _Values) -> int:
        """Return the net that is 1 if a flip-flop's clock pin has its edge between two copies."""
        clock = self.netlist.fanin[gate][1]
        low, high = (before, after) if EDGE_KINDS[self.netlist.kinds[gate]][0] else (after, before)
        return self.builder.combine("and", [self.builder.invert(low[clock]), high[clock]])

    def step(self, now: _Values, before: _Values | None, *, cycle_ends: bool) -> _Values:
        """Return the inputs and the state after a step. `before` is given if the clock changed."""
        netlist, builder, leaves = self.netlist, self.builder, {}
        for net in self.leaves:
            kind, pins, data = netlist.kinds[net], netlist.fanin[net], self.free()
            if kind == "latch":
                stores, data = now[pins[1]], now.get(pins[0], data)
            elif kind not in EDGE_KINDS:  # an input or a plain flip-flop
                stores = ONE_NET if cycle_ends else ZERO_NET
            else:
                stores = self.edge(net, before, now) if before else ZERO_NET
                if len(pins) == 3:
                    data, reset = now.get(pins[0], data), now.get(pins[2], self.free())
                    if cycle_ends:
                        reset = reset if EDGE_KINDS[kind][1] else builder.invert(reset)
                        stores = builder.combine("or", [stores, reset])
            kept = builder.combine("and", [builder.invert(stores), now[net]])
            leaves[net] = builder.combine("or", [kept, builder.combine("and", [stores, data])])
        return leaves

    def violations(self, gates: list[int], level: int) -> Iterator[tuple[int, int]]:
        """Yield (gate, net), where the net is 1 if the gate's clock breaks a rule at `level`."""
        netlist, builder = self.netlist, self.builder
        start = {net: self.free() for net in self.leaves}
        now, other = self.evaluate(start, level), self.evaluate(start, 1 - level)
        first = self.step(now, other, cycle_ends=level == clocking.active_level(netlist))
        after_edge, other_after = self.evaluate(first, level), self.evaluate(first, 1 - level)
        later = self.evaluate(self.step(now, None, cycle_ends=False), level)
        for gate in gates:
            pin = netlist.fanin[gate][1]
            if netlist.kinds[gate] == "latch":
                # A set or a reset is active if the latch would be open at either level.
                unforced = [
                    builder.value("nand", [one[pin], two[pin]])
                    for one, two in ((now, other), (after_edge, other_after))
                ]
                early, late = (
                    ZERO_NET
                    if now[pin] == then[pin]
                    else builder.value("xor", [now[pin], then[pin]])
                    for then in (after_edge, later)
                )
                early = builder.combine("and", [early, *unforced])
            else:
                early, late = self.edge(gate, now, after_edge), self.edge(gate, now, later)
            yield gate, builder.combine("or", [early, late])


def _hazard_error(netlist: Netlist, gate: int, level: int) -> NetlistError:
    clock = netlist.fanin[gate][1]
    named = f", {_name(netlist, clock)}," if netlist.names[clock] else ""
    role, event = ("clock", "have an edge")
    if netlist.kinds[gate] == "latch":
        role, event = "enable", "change"
    return NetlistError(
        f"{_source(netlist, gate)}: the {role} of {_name(netlist, gate)}{named} can {event} while "
        f"the clock stays {_LEVEL_NAMES[level]} (see {_source(netlist, clock)}), so what is stored "
        "depends on delays. Pass what gates the clock through a latch that is closed then, or hold "
        "it with --tie if it is an input that never changes"
    )


def _pulse_error(netlist: Netlist, gate: int) -> NetlistError:
    reset = netlist.fanin[gate][2]
    named = f", {_name(netlist, reset)}," if netlist.names[reset] else ""
    return NetlistError(
        f"{_source(netlist, gate)}: the asynchronous set or reset of {_name(netlist, gate)}{named} "
        f"can start and end within one cycle (see {_source(netlist, reset)}), and such a pulse "
        "cannot be simulated. Drive it from one flip-flop, or use --tie if an input that never "
        "changes selects it"
    )


def _first_possible(builder: GateList, nets: Sequence[int]) -> int | None:
    """Return the index of the first net that the solver cannot prove to be 0, if there is one."""
    suspects = [index for index, net in enumerate(nets) if net != ZERO_NET]
    with scratch_folder() as scratch:
        # All are asked about at once, and only a group that fails is split.
        groups = [suspects] if suspects else []
        while groups:
            group = groups.pop()
            question = builder.combine("or", [nets[index] for index in group])
            if can_be_one(builder.gates, [question], scratch)[0]:
                if len(group) == 1:
                    return group[0]
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return None


def check_clock_hazards(netlist: Netlist) -> None:
    """Refuse a netlist in which a clock pin, an enable or a reset can change at the wrong time.

    Raises:
        NetlistError: One can, or the solver could not prove that none can.
    """
    if netlist.clock is None:
        return
    one_of_each = {
        (netlist.kinds[gate], netlist.fanin[gate][1]): gate
        for gate in reversed(clocking.clocked_gates(netlist))
    }
    prover = _Prover(netlist)
    suspects = [
        (gate, level, net)
        for level in (0, 1)
        for gate, net in prover.violations(sorted(one_of_each.values()), level)
    ]
    if (index := _first_possible(prover.builder, [net for _, _, net in suspects])) is not None:
        raise _hazard_error(netlist, *suspects[index][:2])
    builder = GateList()
    pulses = lost_pulses(netlist, builder)
    if (index := _first_possible(builder, list(pulses.values()))) is not None:
        raise _pulse_error(netlist, list(pulses)[index])
