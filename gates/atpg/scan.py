"""The scan view of a clocked netlist, in which the flip-flops are inputs and outputs.

A scan chain lets a tester load every flip-flop, run one cycle and read every flip-flop back. The
view models that: it has no clock, and one vector is one such test. Bit `i` of the input `scan_in`
is the present value of the `i`-th flip-flop in order of name, and bit `i` of the output `scan_out`
is its next value.

In a netlist with clock gates, latches or both clock edges, a latch is cut as a flip-flop is. The
clock's level becomes the input `scan_clock`, and the nets on the clock, enable and reset pins
become the output `scan_control`.

A fault that is untestable in the view changes neither an output nor any pin of a flip-flop or a
latch, in any state, so no sequence of vectors exposes it in the clocked netlist. The reverse does
not hold: a test in the view may need a state that the design never reaches by itself.

That is so for every fault model. Each moment of the clocked netlist is some vector of the view, and
a fault can only invert its site then. A stored bit that is flipped may stay wrong for many cycles,
but if the flip is untestable, nothing depends on that bit in any of them. A transition fault may
also be untestable because its site has one value on all vectors, and so never has a transition.
"""

import dataclasses
import re
from collections.abc import Iterable

from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import STATE_KINDS, Netlist, Port

_RESET_ROLES = ("reset", "reset_n")


def _chain(netlist: Netlist) -> list[int]:
    """List the flip-flops and latches by name, so that a register's bits lie together, in order."""

    def key(net: int) -> str:
        name = netlist.names[net].removeprefix("~") if netlist.names else ""
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)

    return sorted(netlist.flip_flops, key=key)


def _view_inputs(netlist: Netlist) -> list[int]:
    """List the nets that are inputs in the view."""
    clock = [] if netlist.clock is None else [netlist.clock]
    return [*range(netlist.input_bits), *_chain(netlist), *clock]


def _view_nets(netlist: Netlist) -> dict[int, int]:
    """Map each net to its number in the view. The keys are in the view's order."""
    order = dict.fromkeys([*_view_inputs(netlist), *range(len(netlist))])
    return {net: index for index, net in enumerate(order)}


def _state_pins(netlist: Netlist) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """List the (gate, pin) of each bit of `scan_out`, and of each bit of `scan_control`.

    A latch's enable pin is a fault site, so it has a bit of its own. A flip-flop's clock and reset
    pins are not, so one bit serves all those on one net.
    """
    controls: dict[object, tuple[int, int]] = {}
    chain = _chain(netlist)
    for gate in chain:
        for pin, net in enumerate(netlist.fanin[gate][1:], 1):
            controls.setdefault((gate, pin) if netlist.kinds[gate] == "latch" else net, (gate, pin))
    return [(gate, 0) for gate in chain], list(controls.values())


def _unused_name(netlist: Netlist, name: str) -> str:
    taken = {port.name.lower() for port in (*netlist.inputs, *netlist.outputs)}
    while name in taken:
        name += "_"
    return name


def scan_view(netlist: Netlist) -> Netlist:
    """Cut a netlist at its flip-flops. One that has none is returned as it is.

    The view is a unit of its own, whose name ends in `_scan`. Its ports are the netlist's, followed
    by the scan ports. A reset is an ordinary input there.
    """
    if not netlist.flip_flops and netlist.clock is None:
        return netlist
    new_net = _view_nets(netlist)
    order, sources = list(new_net), len(_view_inputs(netlist))

    def renumber(nets: Iterable[int]) -> tuple[int, ...]:
        return tuple(new_net[net] for net in nets)

    inputs = [
        dataclasses.replace(port, role=None) if port.role in _RESET_ROLES else port
        for port in netlist.inputs
    ]
    outputs = [dataclasses.replace(port, nets=renumber(port.nets)) for port in netlist.outputs]
    if state := renumber(_chain(netlist)):
        inputs.append(Port(name=_unused_name(netlist, "scan_in"), nets=state))
    if netlist.clock is not None:
        inputs.append(Port(name=_unused_name(netlist, "scan_clock"), nets=(sources - 1,)))
    for name, pins in zip(("scan_out", "scan_control"), _state_pins(netlist), strict=True):
        if nets := renumber(netlist.fanin[gate][pin] for gate, pin in pins):
            outputs.append(Port(name=_unused_name(netlist, name), nets=nets, role="data"))
    return Netlist(
        unit=f"{netlist.unit}_scan",
        kinds=("input",) * sources + tuple(netlist.kinds[net] for net in order[sources:]),
        fanin=((),) * sources + tuple(renumber(netlist.fanin[net]) for net in order[sources:]),
        stage_of=tuple(netlist.stage_of[net] for net in order),
        stages=netlist.stages,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        names=tuple(netlist.names[net] for net in order) if netlist.names else (),
    )


def scan_faults(netlist: Netlist, faults: Iterable[Fault]) -> list[Fault]:
    """For each fault of a netlist, return the same fault in `scan_view(netlist)`."""
    new_net, (data_pins, control_pins) = _view_nets(netlist), _state_pins(netlist)
    bits = {
        site: bit for bit, site in enumerate(data_pins + control_pins, len(netlist.output_nets))
    }

    def in_view(fault: Fault) -> Fault:
        if fault.pin == OUTPUT_PORT:
            return fault
        if fault.pin != GATE_OUTPUT and netlist.kinds[fault.gate] in STATE_KINDS:
            return Fault(bits[fault.gate, fault.pin], OUTPUT_PORT, fault.type)
        return fault._replace(gate=new_net[fault.gate])

    return list(map(in_view, faults))
