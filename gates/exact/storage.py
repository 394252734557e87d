"""Exact mode for caches and register files: what faulty storage gives back after it is filled.

In exact mode, the injector passes a matmul's own operands through the faulty storage. It does so
one *load* at a time: the storage starts with all flip-flops at 0, is filled, and is read back in
full.

Every load uses the same addresses, so the netlist is simulated only once. The data in that run is
symbolic: each bit is a *literal*, which names a node of the graph in `logic.py`. All of the control
logic folds away, and leaves a small circuit from the written values to the few that can be read
wrongly. The bit-parallel interpreter in `gates/simulate/machine.py` runs that circuit on many loads
at once.
"""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.logic import FORMS, Logic
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import WORDS
from stuckat.gates.simulate.transpose import packed_to_planes, planes_to_packed

Literals = NDArray[np.int64]
Access = Mapping[str, int]  # the value of each control input in one cycle; the rest are 0

_LOADS_AT_ONCE = 1 << 14


def _accesses(netlist: Netlist) -> Iterator[tuple[Access, Access]]:
    """For each cache line or register, yield the access that fills it and the one that reads it."""
    widths = {port.name: port.width for port in netlist.inputs}
    if "raddr" in widths:
        for register in range(netlist.grid[0]):
            yield {"write": 1, "waddr": register}, {"raddr": register}
        return
    for way, row in np.ndindex(2 ** widths["victim"], netlist.grid[0]):  # consecutive addresses
        # The first read of a line misses, and so fills it.
        read = {"set": row, "tag": way, "victim": way}
        yield read, read


class _SymbolicSimulator:
    """Runs a clocked netlist of two-input gates on literals, one level of gates at a time.

    The constants 0 and 1 are held in two extra nets, numbered after the netlist's last net.
    """

    def __init__(self, netlist: Netlist) -> None:
        self._netlist, zero = netlist, len(netlist)
        self._forms = np.array([FORMS.get(kind, FORMS["buf"]) for kind in netlist.kinds])
        # Give every gate two pins. An XOR is padded with the constant 0, and an AND with 1.
        padded = zip(netlist.fanin, self._forms[:, 0].tolist(), strict=True)
        self._pins = np.array(
            [(*pins, *[zero + 1 - is_xor] * (2 - len(pins))) for pins, is_xor in padded]
        )
        depth = [0] * len(netlist)
        for gate in range(netlist.input_bits, len(netlist)):
            if netlist.kinds[gate] != "dff":
                depth[gate] = 1 + max((depth[pin] for pin in netlist.fanin[gate]), default=0)
        depths = np.array(depth)
        self._levels = [np.flatnonzero(depths == level) for level in range(1, depths.max() + 1)]

    def read_back(self, logic: Logic, fault: Fault | None) -> Literals:
        """Fill the storage with the inputs of `logic`, and return each read bit's literal."""
        netlist, pins = self._netlist, self._pins.copy()
        # A fault is injected by connecting the readers of the faulty wire to a constant net.
        outputs = np.array(netlist.output_nets)
        stuck = len(netlist) + (fault.stuck_at if fault else 0)
        if fault and fault.pin == OUTPUT_PORT:
            outputs[fault.gate] = stuck
        elif fault and fault.pin == GATE_OUTPUT:
            pins[pins == fault.gate] = outputs[outputs == fault.gate] = stuck
        elif fault:
            pins[fault.gate, fault.pin] = stuck
        levels = [(gates, *pins[gates].T, *self._forms[gates].T) for gates in self._levels]
        values = np.zeros(len(netlist) + 2, np.int64)
        values[-1] = 1
        flip_flops, results = np.array(netlist.flip_flops), outputs[netlist.output_bits("result")]
        accesses = list(_accesses(netlist))
        data = np.arange(2, 2 * logic.first, 2).reshape(len(accesses), -1)
        read = []
        for phase in zip(*accesses, strict=True):  # all the fills, and then all the reads
            for access, written in zip(phase, data, strict=True):
                for port in netlist.inputs:
                    bits = access.get(port.name, 0) >> np.arange(port.width) & 1
                    values[list(port.nets)] = written if port.format else bits
                for level in levels:
                    _evaluate_level(logic, values, *level)
                read.append(values[results])
                values[flip_flops] = values[pins[flip_flops, 0]]
        return np.concatenate(read[len(accesses) :])


def _evaluate_level(logic: Logic, values: Literals, *level: Literals) -> None:
    """Compute the literals of some gates that do not read each other, and put them in `values`."""
    gates, left_pins, right_pins, is_xor, invert_pins, invert_result = level
    left, right = values[left_pins] ^ invert_pins, values[right_pins] ^ invert_pins
    low, high = np.minimum(left, right), np.maximum(left, right)
    # Most gates have a constant pin, which is the lower literal, and NumPy folds them all at once.
    # Only the rest need nodes.
    results = np.where(is_xor, low ^ high, low * high)
    unknown = np.flatnonzero(low > 1)
    operands = (column[unknown].tolist() for column in (is_xor, low, high))
    results[unknown] = list(map(logic.combine, *operands))
    values[gates] = results ^ invert_result


_symbolic_simulator = functools.lru_cache(maxsize=4)(_SymbolicSimulator)


class Storage:
    """A cache or a register file with one fault.

    Attributes:
        format: The number format of the values that it stores.
        capacity: The number of values in a load.
        reached: The sorted indices, within a load, of the values that the fault may change.
        sources: The sorted indices of the values that those depend on, themselves included.
    """

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self.format = netlist.result_format
        width = self.format.width
        self.capacity = sum(1 for _ in _accesses(netlist)) * netlist.grid[1]
        logic = Logic(self.capacity * width)
        simulator = _symbolic_simulator(netlist)
        healthy = simulator.read_back(logic, None).reshape(-1, width)
        faulty = simulator.read_back(logic, fault).reshape(-1, width)
        self.reached = np.flatnonzero((healthy != faulty).any(axis=1))
        literals = faulty[self.reached].ravel().tolist()
        needed = logic.needed(literals)
        written = np.array([node - 1 for node in needed if node < logic.first], np.int64)
        self.sources = np.union1d(written // width, self.reached)

        # In order, the machine's rows hold the bits of the sources, the constant 0, the computed
        # nodes and the bits that are read back. Each bit that is read back is copied to its row by
        # an XOR with 0.
        inputs = (1 + self.sources[:, np.newaxis] * width + np.arange(width)).ravel().tolist()
        computed = [node for node in needed if node >= logic.first]
        row_of = {node: row for row, node in enumerate([*inputs, 0, *computed])}
        nodes = [logic.nodes[node] for node in computed] + [(1, literal, 0) for literal in literals]
        steps = [
            (row, row_of[left >> 1], row_of[right >> 1], _truth_table(is_xor, left & 1, right & 1))
            for row, (is_xor, left, right) in enumerate(nodes, start=len(inputs) + 1)
        ]
        self._program, self._rows = machine.as_program(steps), len(row_of) + len(literals)

    def read_back(self, written: Patterns) -> Patterns:
        """Return the bit patterns that are read back, with the shape (loads, len(reached)).

        `written` has the shape (loads, len(sources)). Each load starts with all flip-flops at 0, so
        loads do not affect each other.
        """
        width = self.format.width
        outputs = range(self._rows - width * len(self.reached), self._rows)
        simulator = machine.Machine(self._program, self._rows, outputs)
        parts = []
        for start in range(0, len(written), _LOADS_AT_ONCE):
            loads = np.ascontiguousarray(written[start : start + _LOADS_AT_ONCE]).view(np.uint8)
            planes = packed_to_planes(loads, width * len(self.sources))
            passes = planes.reshape(len(planes), -1, WORDS).swapaxes(0, 1).copy()
            read = simulator.run(passes).swapaxes(0, 1).reshape(len(outputs), -1)
            parts.append(
                planes_to_packed(read, len(outputs) // 8)[: len(loads)].view(written.dtype)
            )
        return np.concatenate(parts)


def _truth_table(is_xor: int, left_inverted: int, right_inverted: int) -> int:
    """Return the machine's truth table for an XOR or an AND whose inputs may be inverted."""
    if is_xor:
        return machine.XOR ^ machine.ONE * (left_inverted ^ right_inverted)
    return 1 << (3 - 2 * left_inverted - right_inverted)
