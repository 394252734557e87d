"""Make the test generator honour valid flags, the outputs that say when data is read.

Each bit of data is ANDed with the flags that qualify it. The result differs under a fault exactly
when data is wrong while it is read, or when a flag is wrong, which is an error by itself.
"""

import dataclasses
from collections.abc import Sequence

from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import valid_bits


def with_unread_data_cleared(
    netlist: Netlist, faults: Sequence[Fault]
) -> tuple[Netlist, Sequence[Fault]]:
    """Return a netlist whose data is 0 unless it is read, and the same faults in that netlist."""
    flags = valid_bits(netlist)
    if not flags:
        return netlist, faults
    kinds, fanin, nets = list(netlist.kinds), list(netlist.fanin), list(netlist.output_nets)
    pins_of: dict[int, list[int]] = {}  # for each output bit that is qualified, its AND gate's pins
    for flag in flags:
        for bit in flag.data_bits:
            pins_of.setdefault(bit, [nets[bit]]).append(len(kinds))
        kinds.append("buf" if flag.active else "not")
        fanin.append((nets[flag.bit],))
    for bit, pins in pins_of.items():
        nets[bit] = len(kinds)
        kinds.append("and")
        fanin.append(tuple(pins))
    added, remaining = len(kinds) - len(netlist), iter(nets)
    cleared = dataclasses.replace(
        netlist,
        kinds=tuple(kinds),
        fanin=tuple(fanin),
        stage_of=netlist.stage_of + (0,) * added,
        names=(),
        outputs=tuple(
            dataclasses.replace(port, nets=tuple(next(remaining) for _ in port.nets))
            for port in netlist.outputs
        ),
    )
    return cleared, [
        Fault(nets[fault.gate], 0, fault.type)
        if fault.pin == OUTPUT_PORT and fault.gate in pins_of
        else fault
        for fault in faults
    ]
