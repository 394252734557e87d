"""The scan view of a clocked netlist, in which the flip-flops are inputs and outputs.

A scan chain lets a tester load every flip-flop, run one cycle and read every flip-flop back. The
view models that: it has no clock, and one vector is one such test. Bit `i` of the input `scan_in`
is the present value of the netlist's `i`-th flip-flop, and bit `i` of the output `scan_out` is its
next value.

A fault that is untestable in the view changes neither an output nor the next state, in any state,
so no sequence of vectors exposes it in the clocked netlist. The reverse does not hold: a test in
the view may need a state that the design never reaches by itself.
"""

import dataclasses
from collections.abc import Iterable

from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist, Port

_RESET_ROLES = ("reset", "reset_n")


def _view_order(netlist: Netlist) -> list[int]:
    """List the netlist's nets in the order of the view: inputs, flip-flops, and then gates."""
    gates = (net for net, kind in enumerate(netlist.kinds) if kind not in ("input", "dff"))
    return [*range(netlist.input_bits), *netlist.flip_flops, *gates]


def _unused_name(netlist: Netlist, name: str) -> str:
    taken = {port.name.lower() for port in (*netlist.inputs, *netlist.outputs)}
    while name in taken:
        name += "_"
    return name


def scan_view(netlist: Netlist) -> Netlist:
    """Cut a netlist at its flip-flops. One that has none is returned as it is.

    The view is a unit of its own, whose name ends in `_scan`. Its ports are the netlist's, followed
    by `scan_in` and `scan_out`. A reset is an ordinary input there.
    """
    if not netlist.flip_flops:
        return netlist
    order = _view_order(netlist)
    new_net = {net: index for index, net in enumerate(order)}
    sources = netlist.input_bits + len(netlist.flip_flops)

    def renumber(nets: Iterable[int]) -> tuple[int, ...]:
        return tuple(new_net[net] for net in nets)

    inputs = [
        dataclasses.replace(port, role=None) if port.role in _RESET_ROLES else port
        for port in netlist.inputs
    ]
    outputs = [dataclasses.replace(port, nets=renumber(port.nets)) for port in netlist.outputs]
    state = Port(name=_unused_name(netlist, "scan_in"), nets=renumber(netlist.flip_flops))
    next_state = Port(
        name=_unused_name(netlist, "scan_out"),
        nets=renumber(netlist.fanin[net][0] for net in netlist.flip_flops),
        role="data",
    )
    return Netlist(
        unit=f"{netlist.unit}_scan",
        kinds=("input",) * sources + tuple(netlist.kinds[net] for net in order[sources:]),
        fanin=((),) * sources + tuple(renumber(netlist.fanin[net]) for net in order[sources:]),
        stage_of=tuple(netlist.stage_of[net] for net in order),
        stages=netlist.stages,
        inputs=(*inputs, state),
        outputs=(*outputs, next_state),
        names=tuple(netlist.names[net] for net in order) if netlist.names else (),
    )


def scan_faults(netlist: Netlist, faults: Iterable[Fault]) -> list[Fault]:
    """For each fault of a netlist, return the same fault in `scan_view(netlist)`."""
    new_net = {net: index for index, net in enumerate(_view_order(netlist))}
    next_state_bit = {
        net: bit for bit, net in enumerate(netlist.flip_flops, len(netlist.output_nets))
    }

    def in_view(fault: Fault) -> Fault:
        if fault.pin == OUTPUT_PORT:
            return fault
        if fault.pin != GATE_OUTPUT and fault.gate in next_state_bit:
            return Fault(next_state_bit[fault.gate], OUTPUT_PORT, fault.stuck_at)
        return fault._replace(gate=new_net[fault.gate])

    return list(map(in_view, faults))
