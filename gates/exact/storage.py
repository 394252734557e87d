"""What a faulty cache or register file gives back, when it is filled from zero state and then read.

The addresses are known, so the netlist is run once with unknown data, and all control folds away.
What is left is logic from the written values to the few that can be read wrongly.
"""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.logic import FORMS, Logic
from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import WORDS
from stuckat.gates.simulate.transpose import packed_of, planes_of

Literals = NDArray[np.int64]
Access = Mapping[str, int]  # the control inputs of one cycle

_BLOCKS_AT_ONCE = 1 << 14


def _accesses(netlist: Netlist) -> Iterator[tuple[Access, Access]]:
    """For each line or register: the cycle that fills it, and the one that reads it."""
    widths = {port.name: port.width for port in netlist.inputs}
    if "raddr" in widths:
        for register in range(netlist.grid[0]):
            yield {"write": 1, "waddr": register}, {"raddr": register}
        return
    for way, row in np.ndindex(2 ** widths["victim"], netlist.grid[0]):  # consecutive addresses
        read = {"set": row, "tag": way, "victim": way}  # the first misses, and fills the line
        yield read, read


class _Unrolled:
    """A clocked netlist of two-input gates, run on literals. Two more nets hold 0 and 1."""

    def __init__(self, netlist: Netlist) -> None:
        self._netlist, zero = netlist, len(netlist)
        self._forms = np.array([FORMS.get(kind, FORMS["buf"]) for kind in netlist.kinds])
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
        """Give the literal of every bit that is read; the logic's inputs are the written ones."""
        netlist, pins = self._netlist, self._pins.copy()
        outputs, stuck = (
            np.array(netlist.output_nets),
            len(netlist) + (fault.stuck_at if fault else 0),
        )
        if fault and fault.pin == OUTPUT:
            outputs[fault.gate] = stuck
        elif fault and fault.pin == STEM:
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
        for accesses_in_turn in zip(*accesses, strict=True):
            for access, written in zip(accesses_in_turn, data, strict=True):
                for port in netlist.inputs:
                    bits = access.get(port.name, 0) >> np.arange(port.width) & 1
                    values[list(port.nets)] = written if port.format else bits
                for level in levels:
                    _settle(logic, values, *level)
                read.append(values[results])
                values[flip_flops] = values[pins[flip_flops, 0]]
        return np.concatenate(read[len(accesses) :])


def _settle(logic: Logic, values: Literals, *level: Literals) -> None:
    gates, left_pins, right_pins, is_xor, before, after = level
    left, right = values[left_pins] ^ before, values[right_pins] ^ before
    low, high = np.minimum(left, right), np.maximum(left, right)
    results = np.where(is_xor, low ^ high, low * high)  # if the lower is a constant
    unknown = np.flatnonzero(low > 1)
    operands = (each[unknown].tolist() for each in (is_xor, low, high))
    results[unknown] = list(map(logic.combine, *operands))
    values[gates] = results ^ after


_unrolled = functools.lru_cache(maxsize=4)(_Unrolled)


class Storage:
    """Of its `capacity` values, those at `reached` may change. They depend on `sources`."""

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self.format = netlist.result_format
        width = self.format.width
        self.capacity = sum(1 for _ in _accesses(netlist)) * netlist.grid[1]
        logic = Logic(self.capacity * width)
        right, wrong = (
            _unrolled(netlist).read_back(logic, each).reshape(-1, width) for each in (None, fault)
        )
        self.reached = np.flatnonzero((right != wrong).any(axis=1))
        literals = wrong[self.reached].ravel().tolist()
        needed = logic.needed(literals)
        written = np.array([node - 1 for node in needed if node < logic.first], np.int64)
        self.sources = np.union1d(written // width, self.reached)
        inputs = (1 + self.sources[:, np.newaxis] * width + np.arange(width)).ravel().tolist()
        computed = [node for node in needed if node >= logic.first]
        row_of = {node: row for row, node in enumerate([*inputs, 0, *computed])}
        nodes = [logic.nodes[node] for node in computed] + [(1, each, 0) for each in literals]
        steps = [
            (row, row_of[left >> 1], row_of[right >> 1], _truth(is_xor, left & 1, right & 1))
            for row, (is_xor, left, right) in enumerate(nodes, start=len(inputs) + 1)
        ]
        self._program, self._rows = machine.as_program(steps), len(row_of) + len(literals)

    def read_back(self, written: Patterns) -> Patterns:
        """Take (blocks, sources) patterns, and give (blocks, reached). Each block is by itself."""
        width = self.format.width
        outputs = range(self._rows - width * len(self.reached), self._rows)
        running = machine.Machine(self._program, self._rows, outputs)
        parts = []
        for start in range(0, len(written), _BLOCKS_AT_ONCE):
            blocks = np.ascontiguousarray(written[start : start + _BLOCKS_AT_ONCE]).view(np.uint8)
            planes = planes_of(blocks, width * len(self.sources))
            passes = planes.reshape(len(planes), -1, WORDS).swapaxes(0, 1).copy()
            read = running.run(passes).swapaxes(0, 1).reshape(len(outputs), -1)
            parts.append(packed_of(read, len(outputs) // 8)[: len(blocks)].view(written.dtype))
        return np.concatenate(parts)


def _truth(is_xor: int, left_inverted: int, right_inverted: int) -> int:
    if is_xor:
        return machine.XOR ^ machine.ONE * (left_inverted ^ right_inverted)
    return 1 << 3 - 2 * left_inverted - right_inverted
