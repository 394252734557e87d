"""Turn a unit whose clock gates are all tied on into one with plain flip-flops.

Exact mode knows only plain flip-flops. A clock gate is *tied on* if its enable is constant once the
unit has been out of reset for a while. That includes a gate that a pipeline's registered valid bit
enables, if the valid input is tied.
"""

import dataclasses

from stuckat.gates.netlist.clocking import active_level, clocked_gates, logic_before
from stuckat.gates.netlist.constant_propagation import ConstantPropagator, NetValues
from stuckat.gates.netlist.graph import EDGE_KINDS, Netlist
from stuckat.gates.netlist.ordering import topological_order


def without_gating(netlist: Netlist) -> Netlist | None:
    """Return a plain netlist that acts as this one does once its clock gates are tied on.

    The nets keep their numbers, and the gated flip-flops become plain ones. The clock and the
    gates' state become constants that nothing depends on, so the result cannot show a fault in a
    clock gate or in the logic that enables it: `gating_nets` lists those.

    Returns:
        None if a clock can stop, if a flip-flop takes the other edge, or if a latch holds data.
    """
    if (clock := netlist.clock) is None:
        return netlist
    active, state = active_level(netlist), set(netlist.flip_flops)
    pins = [() if net in state else pins for net, pins in enumerate(netlist.fanin)]
    propagator = ConstantPropagator(netlist.kinds, pins, range(len(netlist)))
    held = dict(netlist.idle_resets)  # and the state that becomes constant while they stay idle

    def known_at(level: int) -> NetValues:
        return {**propagator.constants, **propagator.forced_at_once(held | {clock: level})}

    def stores(gate: int, start: NetValues, end: NetValues) -> bool:
        """Whether a latch or a flip-flop surely stores its data between two moments."""
        if netlist.kinds[gate] == "dff":
            return True
        pin = netlist.fanin[gate][1]
        if netlist.kinds[gate] == "latch":
            return end.get(pin) == 1
        level, _ = EDGE_KINDS[netlist.kinds[gate]]
        return (start.get(pin), end.get(pin)) == (1 - level, level)

    count = -1
    while count < len(held):
        before, after, count = known_at(1 - active), known_at(active), len(held)
        for gate in state:
            data_net = netlist.fanin[gate][0]
            is_constant = data_net in before and before[data_net] == after.get(data_net)
            if is_constant and (stores(gate, before, after) or stores(gate, after, before)):
                held[gate] = before[data_net]
    kinds, fanin = list(netlist.kinds), list(netlist.fanin)
    for net in (clock, *clocked_gates(netlist)):
        if kinds[net] in EDGE_KINDS and stores(net, before, after):
            kinds[net], fanin[net] = "dff", fanin[net][:1]
        else:
            kinds[net], fanin[net] = "zero", ()
    data = [*netlist.output_nets, *(fanin[net][0] for net in state if kinds[net] == "dff")]
    if any(kinds[net] == "zero" != netlist.kinds[net] for net in logic_before(netlist, data)):
        return None
    return dataclasses.replace(netlist, kinds=tuple(kinds), fanin=tuple(fanin))


def gating_nets(netlist: Netlist) -> set[int]:
    """Return the nets that a clock pin or a latch's enable depends on, through state too.

    A fault on one of these gates, or on one of their pins, may change when something is stored.
    """
    pins = [netlist.fanin[gate][1] for gate in clocked_gates(netlist)]
    return set(
        topological_order(pins, netlist.fanin.__getitem__, lambda _: False, allow_loops=True)
    )
