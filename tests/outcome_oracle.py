"""A plain Python oracle for the outcomes of errors, and a random circuit with every kind of output.

`judge` looks at one cycle at a time, and searches each error's window for an alarm.
"""

import dataclasses

import numpy as np

from stuckat.gates.netlist.graph import Port
from support import random_netlist

# Two results with a valid bit each. The tag is read while `go_n` is low and its lane is valid.
PORTS = [
    ("y", 16, "result", "e5m2"),
    ("lanes", 2, "valid:tag,y", None),
    ("tag", 2, "data", None),
    ("go_n", 1, "valid_n:tag", None),
    ("ready", 1, "data", None),
    ("flag", 1, None, None),
    ("error", 1, "alarm", None),
    ("ok", 1, "alarm_n", None),
]
LANES, TAG, GO_N, READY, FLAG, ERROR, OK = 16, 18, 20, 21, 22, 23, 24
WIDTH = 25
WORST_FIRST = ["silent", "detected", "undecided", "corrected"]


def output_ports(nets):
    nets = iter(nets)
    return tuple(
        Port(name=name, nets=tuple(next(nets) for _ in range(width)), role=role, format=fmt)
        for name, width, role, fmt in PORTS
    )


def flips_read(golden, faulty):
    """Mark the output bits that differ, but for data that either run does not read."""
    flips = golden != faulty
    for outputs in (golden, faulty):
        for lane in range(2):
            flips[:, 8 * lane : 8 * lane + 8] &= outputs[:, [LANES + lane]] == 1
            flips[:, TAG + lane] &= (outputs[:, LANES + lane] == 1) & (outputs[:, GO_N] == 0)
    return flips


def judge(golden, faulty, window):
    """Give the outcome of each cycle that has one, and the cycles with the fault's own alarm."""
    flips = flips_read(golden, faulty)
    raised, expected = (outputs[:, [ERROR, OK]] == [1, 0] for outputs in (faulty, golden))
    alarm, own = raised.any(axis=1).tolist(), (raised & ~expected).any(axis=1).tolist()
    wrong, outcomes = flips[:, :FLAG].any(axis=1).tolist(), {}
    for cycle in np.flatnonzero(flips.any(axis=1)).tolist():
        stop = cycle + window + 1
        if not wrong[cycle]:
            outcomes[cycle] = "detected" if own[cycle] else "corrected"
        elif True in own[cycle:stop]:
            outcomes[cycle] = "detected"
        elif True in alarm[cycle:stop] or stop > len(golden):
            outcomes[cycle] = "undecided"
        else:
            outcomes[cycle] = "silent"
    return outcomes, np.flatnonzero(own).tolist()


def flagged_netlist(seed, *, clocked, size=25):
    netlist = random_netlist(seed, clocked=clocked, size=size)
    nets = np.random.default_rng(seed).integers(0, len(netlist), WIDTH).tolist()
    inputs = (Port(name="x", nets=tuple(range(netlist.input_bits))),)
    return dataclasses.replace(netlist, inputs=inputs, outputs=output_ports(nets))
