"""How long the longest path through each fault site is, which says where a small delay matters.

A *path* starts at an input, a flip-flop or a latch, and ends at an output or at a pin of a
flip-flop or a latch. Its length is the number of gates on it. Every gate counts as one delay,
because a netlist has no cell library, loads or wires.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, FaultList
from stuckat.gates.netlist.graph import STATE_KINDS, Netlist

_NO_PATH = -(1 << 40)  # Adding any real length to this leaves it negative.


@functools.lru_cache(maxsize=8)
def _lengths(netlist: Netlist) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each net, count the gates on the longest path up to it, and on the longest after it."""
    kinds, fanin = netlist.kinds, netlist.fanin
    logic = [net for net, kind in enumerate(kinds) if fanin[net] and kind not in STATE_KINDS]
    before, after = [0] * len(netlist), [_NO_PATH] * len(netlist)
    for net in logic:
        before[net] = 1 + max(before[pin] for pin in fanin[net])
    for net in (*netlist.output_nets, *(pin for gate in netlist.flip_flops for pin in fanin[gate])):
        after[net] = 0
    for net in reversed(logic):
        for pin in fanin[net]:
            after[pin] = max(after[pin], after[net] + 1)
    return np.array(before), np.array(after)


def critical_depth(netlist: Netlist) -> int:
    """Count the gates on the netlist's longest path."""
    before, after = _lengths(netlist)
    return int((before + after).max(initial=0))


def site_depths(netlist: Netlist, fault_list: FaultList) -> NDArray[np.int64]:
    """For each of a fault list's sites, count the gates on the longest path through it.

    A site from which no path leads on has depth 0.
    """
    before, after = _lengths(netlist)
    gates, pins = fault_list.gates, fault_list.pins
    nets = fault_list.nets(np.arange(len(gates)) * len(fault_list.model.types))
    onward = np.where(pins == GATE_OUTPUT, after[nets], 0)
    on_pin = np.flatnonzero((pins != GATE_OUTPUT) & (pins != OUTPUT_PORT))
    into_logic = on_pin[~np.isin(gates[on_pin], netlist.flip_flops)]
    onward[into_logic] = after[gates[into_logic]] + 1
    return np.maximum(before[nets] + onward, 0)
