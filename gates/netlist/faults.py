"""Stuck-at faults: their sites, their IDs, and the fault list collapsed by equivalence.

The extractor draws the faults that it simulates from a `FaultList`, and the database names each
signature by its fault's ID.

A *site* is a place in the netlist where a fault can sit. Every net has one at its driver, called
the *stem*. If several gate pins or output bits read the net, the *branch* to each of them is a site
too. A net has the same number as the gate that drives it. Sites are written like this:

    n12      the stem of net 12, which all its readers see
    n40p1    the branch into pin 1 of gate 40
    o3       the branch into output bit 3

The clock's own stem is no site, and neither is the pin by which a clock reaches a flip-flop. That
holds whether or not the clock is a net, so a flip-flop has the same faults behind a clock gate as
without one. The pins of the clock gate itself are sites, and so is the enable pin of a latch.

An ID is `unit.revision.site.saV`, where V is the stuck value: `fma_bf16.3fa9c1.n40p1.sa0`.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import EDGE_KINDS, Netlist

# The values of `Fault.pin` for the sites that are not on a gate's input pin.
GATE_OUTPUT = -1
OUTPUT_PORT = -2

_NUMBER = r"(0|[1-9][0-9]{0,8})"
_ID = re.compile(rf"(.+)\.(?:o{_NUMBER}|n{_NUMBER}(?:p{_NUMBER})?)\.sa([01])")

# Each pair is two equivalent faults: an input pin stuck at the first value has the same effect as
# the gate's output stuck at the second.
_EQUIVALENT = {
    "and": ((0, 0),),
    "nand": ((0, 1),),
    "or": ((1, 1),),
    "nor": ((1, 0),),
    "buf": ((0, 0), (1, 1)),
    "not": ((0, 1), (1, 0)),
}


class Fault(NamedTuple):
    """One site of a netlist, stuck at 0 or at 1.

    Attributes:
        gate: The number of the gate that the fault is on. A fault on the branch into an output bit
            is on no gate, so in that one case this field holds the output bit's number.
        pin: Which site it is: the number of one of the gate's input pins, `GATE_OUTPUT` for the
            gate's output, or `OUTPUT_PORT` for the branch into an output bit.
        stuck_at: The value, 0 or 1, at which the site is stuck.
    """

    gate: int
    pin: int
    stuck_at: int

    @property
    def site(self) -> str:
        """The site as it is spelled in an ID, such as `n40p1`."""
        if self.pin == OUTPUT_PORT:
            return f"o{self.gate}"
        return f"n{self.gate}" if self.pin == GATE_OUTPUT else f"n{self.gate}p{self.pin}"


def fault_id(netlist_name: str, fault: Fault) -> str:
    """Return the ID of a fault in the netlist whose `Netlist.name` is `netlist_name`."""
    return f"{netlist_name}.{fault.site}.sa{fault.stuck_at}"


def split_id(identifier: str) -> tuple[str, Fault] | None:
    """Split an ID into its netlist's name and its fault. Return None if it is malformed."""
    parts = _ID.fullmatch(identifier)
    if parts is None:
        return None
    name, bit, gate, pin, stuck_at = parts.groups()
    if bit is not None:
        return name, Fault(int(bit), OUTPUT_PORT, int(stuck_at))
    return name, Fault(int(gate), GATE_OUTPUT if pin is None else int(pin), int(stuck_at))


def fault_of(identifier: str) -> Fault:
    """Return the fault of an ID that is known to be well formed."""
    parts = split_id(identifier)
    assert parts is not None, identifier
    return parts[1]


class FaultList:
    """Both stuck values on every stem and branch of a netlist, collapsed by equivalence.

    Sites are numbered with the stems first, then the branches into pins, then the branches into
    outputs. A fault's *number* is `2 * site + stuck_at`. Equivalent faults form a *class*, which
    is represented by its member nearest the outputs.

    Attributes:
        gates: For each site, its `Fault.gate`.
        pins: For each site, its `Fault.pin`.
        collapsed: For each class, the number of the fault that represents it, in rising order.
        weights: For each class, how many faults it has.
        classes: For each fault number, its class, as an index into `collapsed` and `weights`.
    """

    def __init__(self, netlist: Netlist) -> None:
        self._netlist = netlist
        branching = np.array(netlist.fanout) > 1
        if netlist.clock is not None:
            branching[netlist.clock] = True
        pin_counts = np.array([len(pins) for pins in netlist.fanin])
        # Each of the `pin_` arrays has one entry for every input pin in the netlist.
        pin_net = np.fromiter(itertools.chain.from_iterable(netlist.fanin), np.int64)
        pin_gate = np.repeat(np.arange(len(netlist)), pin_counts)
        pin_number = np.arange(len(pin_net)) - (np.cumsum(pin_counts) - pin_counts)[pin_gate]
        is_branch = branching[pin_net]
        output_branches = np.flatnonzero(branching[list(netlist.output_nets)])
        self.gates = np.concatenate([np.arange(len(netlist)), pin_gate[is_branch], output_branches])
        self.pins = np.concatenate(
            [
                np.full(len(netlist), GATE_OUTPUT),
                pin_number[is_branch],
                np.full(len(output_branches), OUTPUT_PORT),
            ]
        )

        output_branch_nets = np.array(netlist.output_nets)[output_branches]
        self._nets = np.concatenate(
            [np.arange(len(netlist)), pin_net[is_branch], output_branch_nets]
        )

        # A pin that is its net's only reader shares the stem's site. Stems come first, so that
        # site's number is the net's number.
        pin_site = np.where(is_branch, len(netlist) + np.cumsum(is_branch) - 1, pin_net)
        pin_kind = np.array(netlist.kinds)[pin_gate]
        # Point each fault at the equivalent fault on its gate's output, if there is one. Then
        # follow the pointers until each one reaches its class's representative.
        parent = np.arange(2 * len(self.gates))
        for kind, rules in _EQUIVALENT.items():
            has_kind = pin_kind == kind
            for on_pin, on_output in rules:
                parent[2 * pin_site[has_kind] + on_pin] = 2 * pin_gate[has_kind] + on_output
        while not np.array_equal(parent, parent[parent]):
            parent = parent[parent]
        if netlist.clock is not None:
            parent = self._drop_clock_sites(parent)
        self._representative = parent
        self.collapsed, self.classes, self.weights = np.unique(
            parent, return_inverse=True, return_counts=True
        )

    def _drop_clock_sites(self, parent: NDArray[np.int64]) -> NDArray[np.int64]:
        """Drop the clock's stem and the flip-flops' clock pins, and renumber `parent` to match."""
        netlist = self._netlist
        dropped = (self.pins == GATE_OUTPUT) & (self.gates == netlist.clock)
        later_pins = np.flatnonzero(self.pins > 0)
        has_edge = np.isin(netlist.kinds, list(EDGE_KINDS))
        dropped[later_pins] = has_edge[self.gates[later_pins]]
        self.gates, self.pins, self._nets = (
            column[~dropped] for column in (self.gates, self.pins, self._nets)
        )
        kept = ~dropped.repeat(2)
        renumbered: NDArray[np.int64] = (np.cumsum(kept) - 1)[parent[kept]]
        return renumbered

    def __len__(self) -> int:
        """Count all faults, before collapsing."""
        return len(self._representative)

    def faults(self, numbers: NDArray[np.int64]) -> list[Fault]:
        """Return the faults that have these numbers."""
        fields = (self.gates[numbers // 2], self.pins[numbers // 2], numbers % 2)
        return list(map(Fault._make, zip(*(field.tolist() for field in fields), strict=True)))

    def representative(self, fault: Fault) -> Fault | None:
        """Return the fault that represents this one's class, or None if there is no such site."""
        sites = np.flatnonzero((self.gates == fault.gate) & (self.pins == fault.pin))
        return next(iter(self.faults(self._representative[2 * sites + fault.stuck_at])), None)

    def nets(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return the net whose stem or branch the fault is on."""
        nets: NDArray[np.int64] = self._nets[numbers // 2]
        return nets

    def stages(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return its part of the RTL, as an index into `Netlist.stages`.

        A stem lies in the stage of the gate that drives it, and so does a branch into an output.
        A branch into a pin lies in the stage of the gate that reads it.
        """
        gates = np.where(self.pins == OUTPUT_PORT, self._nets, self.gates)[numbers // 2]
        stages: NDArray[np.int64] = np.array(self._netlist.stage_of)[gates]
        return stages
