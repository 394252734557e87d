"""Finding the pulses of asynchronous sets and resets that the simulation would lose.

A flip-flop shows its reset at once, but stores it only at its own edge or at the end of a cycle. So
a reset that is released in the middle of a cycle must have been stored already. That of a
synchroniser on the other edge has been, since it was active when the cycle before ended.

This module writes out two cycles as a circuit, and `hazards.py` asks the SAT solver about it.
"""

import functools
from collections.abc import Mapping

from stuckat.gates.hdl.mapping.unknowns import ZERO_NET, GateList
from stuckat.gates.netlist.clocking import clocked_gates
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import EDGE_KINDS, STATE_KINDS, Netlist
from stuckat.gates.simulate.unrolling import unroll


def _suspects(netlist: Netlist) -> dict[int, tuple[int, ...]]:
    """Find one of each sort of flip-flop whose reset reads state that may change within a cycle.

    Returns:
        For each, the nets on its clock and reset pins, and then its data unless the reset makes
        that constant. With both a set and a reset, the data says which of them is active.
    """
    kinds, fanin, clocked = netlist.kinds, netlist.fanin, clocked_gates(netlist)
    changing = set(clocked)
    for net, (kind, pins) in enumerate(zip(kinds, fanin, strict=True)):
        if kind not in STATE_KINDS and not changing.isdisjoint(pins):
            changing.add(net)
    gates = [gate for gate in clocked if len(fanin[gate]) == 3 and fanin[gate][2] in changing]
    if not gates:
        return {}
    logic = [() if kind in STATE_KINDS else pins for kind, pins in zip(kinds, fanin, strict=True)]
    propagator = ConstantPropagator(kinds, logic, range(len(netlist)))
    forced_by = functools.cache(lambda net, level: propagator.forced_at_once({net: level}))
    sorts: dict[tuple[str, tuple[int, ...]], int] = {}
    for gate in gates:
        data, clock, reset = fanin[gate]
        is_constant = data in forced_by(reset, EDGE_KINDS[kinds[gate]][1])
        sorts.setdefault(
            (kinds[gate], (clock, reset) if is_constant else (clock, reset, data)), gate
        )
    return {gate: nets for (_, nets), gate in sorts.items()}


def _copy(plain: Netlist, builder: GateList, given: Mapping[int, int]) -> list[int]:
    """Copy one cycle of a plain netlist. Its inputs, and any state not `given`, are free."""
    values: list[int] = []
    for net, (kind, pins) in enumerate(zip(plain.kinds, plain.fanin, strict=True)):
        if kind in ("input", "dff"):
            values.append(given[net] if net in given else builder.add("input"))
        elif pins:
            values.append(builder.value(kind, [values[pin] for pin in pins]))
        else:
            values.append(int(kind == "one"))
    return values


def lost_pulses(netlist: Netlist, builder: GateList) -> dict[int, int]:
    """For some flip-flops, build a net that is 1 if a pulse of their set or reset is lost.

    Any other flip-flop loses a pulse only if one of these does. The netlist must keep the first
    three rules of `hazards.py`.
    """
    if not (suspects := _suspects(netlist)):
        return {}
    probes = sorted({net for nets in suspects.values() for net in nets})
    unrolled = unroll(netlist, probes=probes)
    plain = unrolled.netlist
    # The plain flip-flops may hold anything in either cycle, so the proof covers their faults too.
    previous = _copy(plain, builder, {})
    carried = [net for gate, net in unrolled.registers.items() if netlist.kinds[gate] != "dff"]
    current = _copy(plain, builder, {net: previous[plain.fanin[net][0]] for net in carried})
    early, middle, late = (
        dict(zip(probes, plain.output_nets[moment * len(probes) :], strict=False))
        for moment in range(3)
    )

    def is_at(level: int, net: int) -> int:
        return net if level else builder.invert(net)

    lost = {}
    for gate, (clock, reset, *data) in suspects.items():
        edge, active = EDGE_KINDS[netlist.kinds[gate]]
        released = [is_at(active, current[early[reset]]), is_at(1 - active, current[late[reset]])]
        clocked = [is_at(1 - edge, current[early[clock]]), is_at(edge, current[middle[clock]])]
        stored = [is_at(active, previous[late[reset]])]
        stored += [builder.value("xnor", [previous[late[n]], current[early[n]]]) for n in data]
        missed = [builder.value("nand", nets) for nets in (clocked, stored)]
        is_steady = early[reset] == late[reset]
        lost[gate] = ZERO_NET if is_steady else builder.combine("and", [*released, *missed])
    return lost
