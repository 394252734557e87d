"""Stuck-at faults: their sites, their IDs, and the fault list collapsed by equivalence.

A site is a net's stem or, where a net has several readers, one of its branches:

    n12      net 12, as all its readers see it
    n40p1    the branch into pin 1 of gate 40
    o3       the branch into output bit 3

An ID is `unit.revision.site.saV`, such as `fma_bf16.3fa9c1.n40p1.sa0`.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from stuckat.gates.netlist import Netlist

STEM = -1
OUTPUT = -2

# A pin stuck at the first value cannot be told from the gate's output stuck at the second.
_EQUIVALENT = {
    "and": ((0, 0),),
    "nand": ((0, 1),),
    "or": ((1, 1),),
    "nor": ((1, 0),),
    "buf": ((0, 0), (1, 1)),
    "not": ((0, 1), (1, 0)),
}


class Fault(NamedTuple):
    gate: int  # the output bit, when `pin` is OUTPUT
    pin: int  # a pin number, STEM or OUTPUT
    stuck_at: int

    @property
    def site(self) -> str:
        if self.pin == OUTPUT:
            return f"o{self.gate}"
        return f"n{self.gate}" if self.pin == STEM else f"n{self.gate}p{self.pin}"


def fault_id(netlist_name: str, fault: Fault) -> str:
    return f"{netlist_name}.{fault.site}.sa{fault.stuck_at}"


def netlist_of(identifier: str) -> str:
    """Give the `unit.revision` part of an ID."""
    return identifier.rsplit(".", 2)[0]


def stage_of(netlist: Netlist, fault: Fault) -> str:
    """A stem lies in its driver's stage, and a branch in its reader's."""
    gate = netlist.output_nets[fault.gate] if fault.pin == OUTPUT else fault.gate
    return netlist.stages[netlist.stage_of[gate]].name


def all_faults(netlist: Netlist) -> Iterator[Fault]:
    """List both stuck values on every stem and branch, from the inputs to the outputs."""
    fanout = netlist.fanout
    for gate, nets in enumerate(netlist.fanin):
        for pin in [*(pin for pin, net in enumerate(nets) if fanout[net] > 1), STEM]:
            yield Fault(gate, pin, 0)
            yield Fault(gate, pin, 1)
    for bit, net in enumerate(netlist.output_nets):
        if fanout[net] > 1:
            yield Fault(bit, OUTPUT, 0)
            yield Fault(bit, OUTPUT, 1)


def representatives(netlist: Netlist) -> dict[Fault, Fault]:
    """Map every fault to the member of its equivalence class that is nearest the outputs."""
    chosen = {fault: fault for fault in all_faults(netlist)}
    for gate in reversed(range(len(netlist))):
        for on_pin, on_output in _EQUIVALENT.get(netlist.kinds[gate], ()):
            for pin, net in enumerate(netlist.fanin[gate]):
                site = (gate, pin) if netlist.fanout[net] > 1 else (net, STEM)
                chosen[Fault(*site, on_pin)] = chosen[Fault(gate, STEM, on_output)]
    return chosen


def collapsed_faults(netlist: Netlist) -> dict[Fault, int]:
    """Map each class's representative to its weight: the number of faults in the class."""
    chosen = representatives(netlist)
    weights = Counter(chosen.values())
    return {fault: weights[fault] for fault in chosen if fault in weights}
