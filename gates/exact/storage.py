"""Exact mode for caches and register files: what faulty storage gives back after it is filled.

In exact mode, the injector passes some of a matmul's own operands through the faulty storage. It
does so one *load* at a time: the storage starts with all flip-flops at 0, is filled, and is read
back in full.

Every load uses the same addresses, so the netlist is simulated only once. The data in that run is
symbolic: each bit is a *literal*, which names a node of the graph in `logic.py`. All of the control
logic folds away, and leaves a small circuit from the written values to the few that can be read
wrongly. One kernel runs that circuit on many loads at a time, each in its own bit (*lane*) of a
word. Many matmuls have only a few loads, for which the 2,048 lanes of `gates/simulate/machine.py`
would cost more than the matmul itself.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.logic import FORMS, Logic
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.transpose import transpose_square

Literals = NDArray[np.int64]
Access = Mapping[str, int]  # the value of each control input in one cycle; the rest are 0

_WIDE_WORDS = 4  # With enough loads to fill them, a signal takes this many words, and not one.


def _is_cache(netlist: Netlist) -> bool:
    return any(port.name == "victim" for port in netlist.inputs)


def _accesses(netlist: Netlist) -> Iterator[tuple[Access, Access]]:
    """For each cache line or register, yield the access that fills it and the one that reads it."""
    widths = {port.name: port.width for port in netlist.inputs}
    if not _is_cache(netlist):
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


class _Circuit(NamedTuple):
    """The logic from a load's written values to those that are read back, as a kernel's argument.

    The kernel keeps its signals in an array. The bits of the sources come first, padded
    to a multiple of 64. Then come the constant 0, the gates, and the bits that are read back. A
    literal is twice a signal's address, plus 1 if the signal is inverted.
    """

    sources: Any  # the number of values that go in
    reached: Any  # the number of values that come out
    gates: Any  # (gate_count, 3): whether the gate is an XOR or an AND, and its two literals
    gate_count: Any
    outputs: Any  # (reached * width,): the literal of each bit that is read back
    signal_count: Any


@Kernel
def _read_back(
    flow: Flow,
    circuit: _Circuit,
    written: Array,
    read: Array,
    loads: Value,
    scratch: Array,
    counters: Array,
    *,
    width: int,
    words: int,
) -> None:
    """Run the circuit on each load. `counters` number the threads and the groups of loads."""
    signals = scratch.vectors(words) + counters.atomic_fetch_increment() * circuit.signal_count
    per_word, lanes = 64 // width, 64 * words
    input_squares = (circuit.sources + per_word - 1) // per_word
    gates = signals + input_squares * 64 + 1
    outputs = gates + circuit.gate_count
    signals[input_squares * 64] = flow.word(0).broadcast(words)

    def signal(literal: Value) -> Value:
        value: Value = signals[literal >> 1] ^ (flow.word(0) - (literal & 1)).broadcast(words)
        return value

    def word_of(square: Array, lane: Value) -> Array:
        """Locate a lane's values in a square that is not transposed into signals."""
        return (square + (lane & 63)).words() + (lane >> 6)

    with flow.each_shared(counters + 1, (loads + lanes - 1) // lanes) as group:
        first = group * lanes
        used_lanes = (loads - first).at_most(lanes)
        with flow.each(input_squares) as number:
            square = signals + number * 64
            indices = [
                (number * per_word + part).at_most(circuit.sources - 1) for part in range(per_word)
            ]
            with flow.each(used_lanes) as lane:
                values, packed = written + (first + lane) * circuit.sources, flow.word(0)
                for part, index in enumerate(indices):
                    packed |= values[index] << part * width
                word_of(square, lane)[0] = packed
            transpose_square(flow, square, 1)
        with flow.each(circuit.gate_count) as index:
            gate = circuit.gates + index * 3
            left, right = signal(gate[1]), signal(gate[2])
            gates[index] = (gate[0] > 0).choose(left ^ right, left & right)
        with flow.each(circuit.reached * width) as bit:
            outputs[bit] = signal(circuit.outputs[bit])
        with flow.each((circuit.reached + per_word - 1) // per_word) as number:
            square = outputs + number * 64
            transpose_square(flow, square, 1)
            for part in range(per_word):
                index = number * per_word + part
                with flow.when(circuit.reached > index), flow.each(used_lanes) as lane:
                    pattern = word_of(square, lane)[0] >> part * width
                    read[(first + lane) * circuit.reached + index] = pattern


class Storage:
    """A cache or a register file with one fault.

    Attributes:
        is_cache: Whether it is a cache, and not a register file.
        format: The number format of the values that it stores.
        capacity: The number of values in a load.
        reached: The sorted indices, within a load, of the values that the fault may change.
        sources: The sorted indices of the values that those depend on, themselves included.
    """

    def __init__(self, netlist: Netlist, fault: Fault) -> None:
        self.is_cache, self.format = _is_cache(netlist), netlist.result_format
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

        inputs = (1 + self.sources[:, np.newaxis] * width + np.arange(width)).ravel().tolist()
        computed = [node for node in needed if node >= logic.first]
        zero = len(inputs) + -len(inputs) % 64
        address_of = {node: address for address, node in enumerate(inputs)}
        address_of |= {node: address for address, node in enumerate([0, *computed], start=zero)}

        def moved(literal: int) -> int:
            return 2 * address_of[literal >> 1] + (literal & 1)

        nodes = (logic.nodes[node] for node in computed)
        gates = [(is_xor, moved(left), moved(right)) for is_xor, left, right in nodes]
        self._circuit = _Circuit(
            sources=len(self.sources),
            reached=len(self.reached),
            gates=Memory.of(np.array(gates, np.uint32)),
            gate_count=len(gates),
            outputs=Memory.of(np.array(list(map(moved, literals)), np.uint32)),
            signal_count=zero + 1 + len(gates) + len(literals) + -len(literals) % 64,
        )

    def read_back(self, written: Patterns, threads: int = 1) -> Patterns:
        """Return the bit patterns that are read back, with the shape (loads, len(reached)).

        `written` has the shape (loads, len(sources)). Each load starts with all flip-flops at 0, so
        loads do not affect each other.
        """
        assert written.shape[1] == len(self.sources)
        read = np.empty((len(written), len(self.reached)), written.dtype)
        words = _WIDE_WORDS if len(written) > 32 * _WIDE_WORDS else 1
        _read_back.on_threads(
            threads,
            self._circuit,
            np.ascontiguousarray(written),
            read,
            len(written),
            np.empty((threads, self._circuit.signal_count, words), np.uint64),
            np.zeros(2, np.uint64),
            width=self.format.width,
            words=words,
        )
        return read
