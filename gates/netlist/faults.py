"""Faults: their sites, their IDs, and the fault list collapsed by equivalence.

The extractor draws the faults that it simulates from a `FaultList`, and the database names each
signature by its fault's ID. `fault_models.py` says what each type of fault does.

A *site* is a place in the netlist where a fault can sit. Every net has one at its driver, called
the *stem*. If several gate pins or output bits read the net, the *branch* to each of them is a site
too. A net has the same number as the gate that drives it. Sites are written like this:

    n12      the stem of net 12, which all its readers see
    n40p1    the branch into pin 1 of gate 40
    o3       the branch into output bit 3

The clock's own stem is no site, and neither is the pin by which a clock reaches a flip-flop. That
holds whether or not the clock is a net, so a flip-flop has the same faults behind a clock gate as
without one. The pins of the clock gate itself are sites, and so is the enable pin of a latch.

An ID is `unit.revision.site.type`, such as `fma_bf16.3fa9c1.n40p1.sa0`.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.fault_models import FAULT_TYPES, MODEL_OF_TYPE, STUCK_AT, FaultModel
from stuckat.gates.netlist.graph import EDGE_KINDS, STATE_KINDS, Netlist

# The values of `Fault.pin` for the sites that are not on a gate's input pin.
GATE_OUTPUT = -1
OUTPUT_PORT = -2
EVERY_CYCLE = -1  # The value of `Fault.cycle` for a fault that is always there.

_NUMBER = r"(0|[1-9][0-9]{0,8})"
_SUFFIXES = [fault_type.suffix for fault_type in FAULT_TYPES]
_ID = re.compile(rf"(.+)\.(?:o{_NUMBER}|n{_NUMBER}(?:p{_NUMBER})?)\.({'|'.join(_SUFFIXES)})")


class Fault(NamedTuple):
    """One type of fault at one site of a netlist.

    Attributes:
        gate: The number of the gate that the fault is on. A fault on the branch into an output bit
            is on no gate, so in that one case this field holds the output bit's number.
        pin: Which site it is: the number of one of the gate's input pins, `GATE_OUTPUT` for the
            gate's output, or `OUTPUT_PORT` for the branch into an output bit.
        type: An index into `FAULT_TYPES`. For a stuck-at fault, that is the stuck value.
        cycle: The one cycle in which a transient fault acts, counted from 0. A transient fault with
            its cycle is a *strike*. The cycle is no part of the ID.
    """

    gate: int
    pin: int
    type: int
    cycle: int = EVERY_CYCLE

    @property
    def model(self) -> FaultModel:
        """The fault model that this fault belongs to."""
        return MODEL_OF_TYPE[self.type]

    @property
    def stuck_at(self) -> int:
        """The stuck value. Only code that is for stuck-at faults alone may ask for it."""
        assert self.type in STUCK_AT.types, self
        return self.type

    @property
    def site(self) -> str:
        """The site as it is spelled in an ID, such as `n40p1`."""
        if self.pin == OUTPUT_PORT:
            return f"o{self.gate}"
        return f"n{self.gate}" if self.pin == GATE_OUTPUT else f"n{self.gate}p{self.pin}"


def fault_id(netlist_name: str, fault: Fault) -> str:
    """Return the ID of a fault in the netlist whose `Netlist.name` is `netlist_name`."""
    return f"{netlist_name}.{fault.site}.{_SUFFIXES[fault.type]}"


def split_id(identifier: str) -> tuple[str, Fault] | None:
    """Split an ID into its netlist's name and its fault. Return None if it is malformed."""
    parts = _ID.fullmatch(identifier)
    if parts is None:
        return None
    name, bit, gate, pin, suffix = parts.groups()
    fault_type = _SUFFIXES.index(suffix)
    if bit is not None:
        return name, Fault(int(bit), OUTPUT_PORT, fault_type)
    return name, Fault(int(gate), GATE_OUTPUT if pin is None else int(pin), fault_type)


def fault_of(identifier: str) -> Fault:
    """Return the fault of an ID that is known to be well formed."""
    parts = split_id(identifier)
    assert parts is not None, identifier
    return parts[1]


def fault_fields(faults: Sequence[Fault]) -> NDArray[np.int64]:
    """Return the (4, faults) gates, pins, types and cycles of some faults."""
    fields = np.fromiter(itertools.chain.from_iterable(faults), np.int64, 4 * len(faults))
    return fields.reshape(-1, 4).T


def clock_carriers(netlist: Netlist) -> NDArray[np.bool_]:
    """Mark the nets that follow the clock through gates alone, with no state in between."""
    carries = [False] * len(netlist)
    if netlist.clock is not None:
        carries[netlist.clock] = True
        for net, (kind, pins) in enumerate(zip(netlist.kinds, netlist.fanin, strict=True)):
            if kind not in STATE_KINDS and any(carries[pin] for pin in pins):
                carries[net] = True
    return np.array(carries)


class FaultList:
    """The faults of one model on every site of a netlist, collapsed by equivalence.

    Sites are numbered with the stems first, then the branches into pins, then the branches into
    outputs. The faults are numbered site by site, with a site's types in the model's order.
    Equivalent faults form a *class*, which is represented by its member nearest the outputs.

    Attributes:
        model: The fault model.
        gates: For each site, its `Fault.gate`.
        pins: For each site, its `Fault.pin`.
        collapsed: For each class, the number of the fault that represents it, in rising order.
        weights: For each class, how many faults it has.
        classes: For each fault number, its class, as an index into `collapsed` and `weights`.
    """

    def __init__(self, netlist: Netlist, model: FaultModel = STUCK_AT) -> None:
        self._netlist, self.model, types = netlist, model, len(model.types)
        branching = np.array(netlist.fanout) > 1
        if netlist.clock is not None:
            branching[netlist.clock] = True
        branching &= model.has_branches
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
        parent = np.arange(types * len(self.gates))
        for kind, rules in model.equivalent.items():
            sites, gates = pin_site[pin_kind == kind], pin_gate[pin_kind == kind]
            for rule in rules:
                on_pin, on_output = map(model.types.index, rule)
                parent[types * sites + on_pin] = types * gates + on_output
        while not np.array_equal(parent, parent[parent]):
            parent = parent[parent]
        if netlist.clock is not None:
            parent = self._drop_clock_sites(parent)
        self._representative = parent
        self.collapsed, self.classes, self.weights = np.unique(
            parent, return_inverse=True, return_counts=True
        )

    def _drop_clock_sites(self, parent: NDArray[np.int64]) -> NDArray[np.int64]:
        """Drop the clock's sites that the model lacks, and renumber `parent` to match."""
        netlist = self._netlist
        dropped = (self.pins == GATE_OUTPUT) & (self.gates == netlist.clock)
        later_pins = np.flatnonzero(self.pins > 0)
        has_edge = np.isin(netlist.kinds, list(EDGE_KINDS))
        dropped[later_pins] = has_edge[self.gates[later_pins]]
        if not self.model.has_clock_sites:
            dropped |= clock_carriers(netlist)[self._nets]
        self.gates, self.pins, self._nets = (
            column[~dropped] for column in (self.gates, self.pins, self._nets)
        )
        kept = ~dropped.repeat(len(self.model.types))
        renumbered: NDArray[np.int64] = (np.cumsum(kept) - 1)[parent[kept]]
        return renumbered

    def __len__(self) -> int:
        """Count all faults, before collapsing."""
        return len(self._representative)

    def sites(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return its site, as an index into `gates` and `pins`."""
        return numbers // len(self.model.types)

    def types(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return its `Fault.type`."""
        types: NDArray[np.int64] = np.array(self.model.types)[numbers % len(self.model.types)]
        return types

    def faults(self, numbers: NDArray[np.int64]) -> list[Fault]:
        """Return the faults that have these numbers."""
        sites = self.sites(numbers)
        fields = self.gates[sites], self.pins[sites], self.types(numbers)
        return list(map(Fault, *(field.tolist() for field in fields)))

    def representative(self, fault: Fault) -> Fault | None:
        """Return the fault that represents this one's class, or None if it is not listed."""
        if fault.type not in (types := self.model.types):
            return None
        sites = np.flatnonzero((self.gates == fault.gate) & (self.pins == fault.pin))
        numbers = len(types) * sites + types.index(fault.type)
        return next(iter(self.faults(self._representative[numbers])), None)

    def nets(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return the net whose stem or branch the fault is on."""
        nets: NDArray[np.int64] = self._nets[self.sites(numbers)]
        return nets

    def stages(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each fault number, return its part of the RTL, as an index into `Netlist.stages`.

        A stem lies in the stage of the gate that drives it, and so does a branch into an output.
        A branch into a pin lies in the stage of the gate that reads it.
        """
        gates = np.where(self.pins == OUTPUT_PORT, self._nets, self.gates)[self.sites(numbers)]
        stages: NDArray[np.int64] = np.array(self._netlist.stage_of)[gates]
        return stages
