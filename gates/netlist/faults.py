"""Stuck-at faults: their sites, their IDs, and the fault list collapsed by equivalence.

A site is a net's stem or, where a net has several readers, one of its branches:

    n12      net 12, as all its readers see it
    n40p1    the branch into pin 1 of gate 40
    o3       the branch into output bit 3

An ID is `unit.revision.site.saV`, such as `fma_bf16.3fa9c1.n40p1.sa0`.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import Netlist

STEM = -1
OUTPUT = -2

_NUMBER = r"(0|[1-9][0-9]{0,8})"
_ID = re.compile(rf"(.+)\.(?:o{_NUMBER}|n{_NUMBER}(?:p{_NUMBER})?)\.sa([01])")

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


def split_id(identifier: str) -> tuple[str, Fault] | None:
    """Give an ID's netlist name and its fault, or None if it does not have an ID's form."""
    parts = _ID.fullmatch(identifier)
    if parts is None:
        return None
    name, bit, gate, pin, stuck_at = parts.groups()
    if bit is not None:
        return name, Fault(int(bit), OUTPUT, int(stuck_at))
    return name, Fault(int(gate), STEM if pin is None else int(pin), int(stuck_at))


def fault_of(identifier: str) -> Fault:
    """Give the fault of an ID that is known to be well formed."""
    parts = split_id(identifier)
    assert parts is not None, identifier
    return parts[1]


class FaultList:
    """Both stuck values on every stem and branch of a netlist, collapsed by equivalence.

    Fault `2 * site + stuck_at` is on `gates[site]`, `pins[site]`. A class is represented by its
    member nearest the outputs: `collapsed` numbers those faults, `weights` gives their
    classes' sizes, and `classes` gives each fault's index into both.
    """

    def __init__(self, netlist: Netlist) -> None:
        self._netlist = netlist
        branching = np.array(netlist.fanout) > 1
        sizes = np.array([len(pins) for pins in netlist.fanin])
        pin_net = np.fromiter(itertools.chain.from_iterable(netlist.fanin), np.int64)
        pin_gate = np.repeat(np.arange(len(netlist)), sizes)
        pin_number = np.arange(len(pin_net)) - (np.cumsum(sizes) - sizes)[pin_gate]
        is_branch = branching[pin_net]
        bits = np.flatnonzero(branching[list(netlist.output_nets)])
        self.gates = np.concatenate([np.arange(len(netlist)), pin_gate[is_branch], bits])
        self.pins = np.concatenate(
            [np.full(len(netlist), STEM), pin_number[is_branch], np.full(len(bits), OUTPUT)]
        )

        on_outputs = np.array(netlist.output_nets)[bits]
        self._nets = np.concatenate([np.arange(len(netlist)), pin_net[is_branch], on_outputs])

        # Stems come first, so a net's stem has the net's own number.
        pin_site = np.where(is_branch, len(netlist) + np.cumsum(is_branch) - 1, pin_net)
        pin_kind = np.array(netlist.kinds)[pin_gate]
        parent = np.arange(2 * len(self.gates))
        for kind, rules in _EQUIVALENT.items():
            chosen = pin_kind == kind
            for on_pin, on_output in rules:
                parent[2 * pin_site[chosen] + on_pin] = 2 * pin_gate[chosen] + on_output
        while not np.array_equal(parent, parent[parent]):
            parent = parent[parent]
        self._representative = parent
        self.collapsed, self.classes, self.weights = np.unique(
            parent, return_inverse=True, return_counts=True
        )

    def __len__(self) -> int:
        """Count all faults, before collapsing."""
        return len(self._representative)

    def faults(self, numbers: NDArray[np.int64]) -> list[Fault]:
        fields = (self.gates[numbers // 2], self.pins[numbers // 2], numbers % 2)
        return list(map(Fault, *(field.tolist() for field in fields)))

    def representative(self, fault: Fault) -> Fault | None:
        """Give the fault that stands for this one's class, or None if there is no such site."""
        sites = np.flatnonzero((self.gates == fault.gate) & (self.pins == fault.pin))
        return next(iter(self.faults(self._representative[2 * sites + fault.stuck_at])), None)

    def nets(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Give the net whose stem or branch each fault is on."""
        nets: NDArray[np.int64] = self._nets[numbers // 2]
        return nets

    def stages(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Index the netlist's stages: a stem lies in its driver's, and a branch in its reader's."""
        gates = np.where(self.pins == OUTPUT, self._nets, self.gates)[numbers // 2]
        stages: NDArray[np.int64] = np.array(self._netlist.stage_of)[gates]
        return stages
