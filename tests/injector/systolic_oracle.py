"""Drives the whole netlist of a 4 x 4 systolic array through a matmul, cycle by cycle.

It shares no code with exact mode. The *engine* is stuckat's own simulator, or Verilator.
"""

import re

import numpy as np

from engine_rigs import marked
from exact_rigs import input_vectors
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT
from stuckat.gates.simulate.bits import to_words


def part_of(netlist, fault):
    """Name the instance or the input port that a fault lies in. The readout includes its ports."""
    if fault.pin == OUTPUT_PORT:
        return "readout"
    for port in netlist.inputs:
        if fault.gate in port.nets:
            return "readout" if port.name == "row" else port.name
    return netlist.stages[netlist.stage_of[fault.gate]].name


def _first_operation(netlist, fault, cycles):
    """Return the cycle of a tile in which a fault's site has the first of its operations."""
    name = part_of(netlist, fault)
    if name == "readout":
        return cycles - 4
    if re.search(r"\.(mac|accumulator)", name):
        ((_, row, column),) = places_in_rtl(netlist, fault)
        return row + column + 1
    net, delay = fault.gate if fault.pin == GATE_OUTPUT else netlist.fanin[fault.gate][0], 0
    while netlist.kinds[net] == "dff":
        net, delay = netlist.fanin[net][0], delay + 1
    return delay


def sum_tile_by_tile(engine, fault, a, b, operations=None):
    """Compute `a @ b` on the whole array. Each tile starts in the state that the last one left.

    `operations` marks the (tiles, operations of a tile) in which the fault acts. Without it, the
    fault acts in every cycle.
    """
    (m, k), n = a.shape, b.shape[1]
    # Each tile has one idle cycle before its products and twelve after. The last four read it out.
    a, b = np.pad(a, ((0, -m % 4), (1, 12))), np.pad(b, ((1, 12), (0, -n % 4)))
    a[:, k + 1], b[k + 1] = a[:, k], b[k]  # the last operands stay for a cycle after `valid` falls
    cycle, sums = np.arange(len(b)), np.zeros((len(a), b.shape[1]), np.uint64)
    control = {
        "valid": (cycle >= 1) & (cycle <= k),
        "first": cycle == 1,
        "row": (cycle - len(b)) % 4,
    }
    tiles, cycles = list(np.ndindex(len(a) // 4, b.shape[1] // 4)), []
    for top, left in tiles:
        a_ports = {f"a{i}": a[4 * top + i] for i in range(4)}
        b_ports = {f"b{i}": b[:, 4 * left + i] for i in range(4)}
        cycles.append(input_vectors(engine.netlist, len(b), **control, **a_ports, **b_ports))
    acts = None
    if operations is not None:
        first, acts = (
            _first_operation(engine.netlist, fault, len(b)),
            np.zeros((len(tiles), len(b)), bool),
        )
        acts[:, first : first + operations.shape[1]] = operations
    (all_outputs,) = engine.simulate(
        [np.concatenate(cycles)], fault, acts if acts is None else marked(acts.ravel())
    )
    for (top, left), outputs in zip(tiles, np.split(all_outputs, len(tiles)), strict=True):
        sums[4 * top :, 4 * left :][:4, :4] = to_words(outputs[-4:].reshape(16, 32)).reshape(4, 4)
    return sums[:m, :n]


def places_in_rtl(netlist, fault):
    """List where a fault may lie in the RTL's array: one place, or all 16 for the readout."""
    name = part_of(netlist, fault)
    if name == "readout":
        return [(0, *position) for position in np.ndindex(4, 4)]
    down = re.search(r"(?:g_row\[|g_left\[|^a)(\d)", name)
    across = re.search(r"(?:g_col\[|g_top\[|^b)(\d)", name)
    return [(0, int(down[1]) if down else 0, int(across[1]) if across else 0)]
