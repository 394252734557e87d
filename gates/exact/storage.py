"""Exact mode for caches and register files: what faulty storage gives back after it is filled.

In exact mode, the injector passes some of a matmul's own operands through the faulty storage. It
does so one *load* at a time: the storage starts with all flip-flops at 0, is filled, and is read
back in full. Each *access*, which fills or reads one line, takes a cycle and is one operation.

Every load uses the same addresses, so the netlist is simulated only once. The data in that run is
symbolic: each bit is a *literal*, which names a node of the graph in `logic.py`. So is the bit that
says whether the fault acts in an access, unless it always does. Nearly all of the control logic
folds away, and leaves a small circuit from the written values to the few that can be read wrongly.
`circuit.py` runs it on many loads at a time. Many matmuls have only a few loads, for which the
2,048 lanes of `gates/simulate/machine.py` would cost more than the matmul itself.

A transition fault acts on a change, so for it the past matters. Its load follows another one, with
other data, and in a cache also a flush. If that earlier load can show, the fault is refused.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.circuit import Circuit, shown_literal
from stuckat.gates.exact.logic import FALSE, FORMS, TRUE, Logic
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist

Literals = NDArray[np.int64]
Access = Mapping[str, int]  # the value of each control input in one cycle; the rest are 0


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


class _Cycle(NamedTuple):
    """One access, with the literals of the data on the write port, and of whether a fault acts."""

    access: Access
    written: Literals
    acts: int


def _load(netlist: Netlist, data: Literals, acts: Iterable[int]) -> list[_Cycle]:
    """List the cycles that fill the storage with `data`, and then those that read it back."""
    fills, reads = zip(*_accesses(netlist), strict=True)
    lines = list(data.reshape(len(fills), -1))
    return list(map(_Cycle, fills + reads, lines * 2, acts))


class _SymbolicSimulator:
    """Runs a clocked netlist of two-input gates on literals, one level of gates at a time.

    Three extra nets follow the netlist's last. They hold 0, 1, and what the faulty site shows.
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
        depths = self._depths = np.array(depth)
        self._levels = [np.flatnonzero(depths == level) for level in range(1, depths.max() + 1)]

    def read(self, logic: Logic, fault: Fault | None, cycles: Sequence[_Cycle]) -> list[Literals]:
        """Run some cycles from the zero state, and return the literals that each of them reads."""
        netlist, pins, outputs = (
            self._netlist,
            self._pins.copy(),
            np.array(self._netlist.output_nets),
        )
        # A fault is injected by connecting the readers of the faulty wire to the last extra net.
        shown, driver = len(netlist) + 2, 0
        if fault and fault.pin == OUTPUT_PORT:
            driver, outputs[fault.gate] = outputs[fault.gate], shown
        elif fault and fault.pin == GATE_OUTPUT:
            driver = fault.gate
            pins[pins == driver] = outputs[outputs == driver] = shown
        elif fault:
            driver, pins[fault.gate, fault.pin] = pins[fault.gate, fault.pin], shown
        levels = [(gates, *pins[gates].T, *self._forms[gates].T) for gates in self._levels]
        values = np.zeros(len(netlist) + 3, np.int64)
        values[len(netlist) + 1] = TRUE
        flip_flops, results = np.array(netlist.flip_flops), outputs[netlist.output_bits("result")]
        read, before, depth = [], None, self._depths[driver]
        for access, written, acts in cycles:
            for port in netlist.inputs:
                bits = access.get(port.name, 0) >> np.arange(port.width) & 1
                values[list(port.nets)] = written if port.format else bits
            for level in levels[:depth]:
                _evaluate_level(logic, values, *level)
            if fault:
                now = int(values[driver])
                before = now if before is None else before
                values[shown], before = shown_literal(logic, fault.type, before, now, acts), now
            for level in levels[depth:]:
                _evaluate_level(logic, values, *level)
            read.append(values[results])
            values[flip_flops] = values[pins[flip_flops, 0]]
        return read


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


class _ReadBack(NamedTuple):
    """What a load reads back under one fault. See `Storage` for the names."""

    reached: NDArray[np.int64]
    sources: NDArray[np.int64]
    circuit: Circuit | None  # None if the result depends on the load before


@functools.lru_cache(maxsize=32)
def _read_back(netlist: Netlist, fault: Fault, *, is_intermittent: bool) -> _ReadBack:
    """Derive the circuit from a load's values, and the accesses in which the fault acts."""
    width, lines = netlist.result_format.width, sum(1 for _ in _accesses(netlist))
    data_bits, act_bits = lines * netlist.grid[1] * width, 2 * lines + -2 * lines % width
    # The inputs are the load's data and its bits for acting. For a fault with memory, as many
    # follow for the load before, and one for the flush.
    own = data_bits + act_bits
    logic = Logic(2 * own + 1 if fault.model.has_memory else own)
    inputs = np.arange(2, 2 * logic.first, 2)

    def load_from(first: int) -> list[_Cycle]:
        acts = inputs[first + data_bits :].tolist() if is_intermittent else itertools.repeat(TRUE)
        return _load(netlist, inputs[first : first + data_bits], acts)

    load, earlier = load_from(0), load_from(own) if fault.model.has_memory else []
    if earlier and _is_cache(netlist):
        zeros = np.full_like(load[0].written, FALSE)
        earlier.append(_Cycle({"flush": 1}, zeros, int(inputs[-1]) if is_intermittent else TRUE))
    simulator = _symbolic_simulator(netlist)
    healthy = np.reshape(simulator.read(logic, None, load)[-lines:], (-1, width))
    faulty = np.reshape(simulator.read(logic, fault, earlier + load)[-lines:], (-1, width))
    reached = np.flatnonzero((healthy != faulty).any(axis=1))
    literals = faulty[reached].ravel().tolist()
    used = np.array([node - 1 for node in logic.needed(literals) if node < logic.first], np.int64)
    sources = np.union1d(used[used < data_bits] // width, reached)
    if (used >= own).any():
        return _ReadBack(reached, sources, None)
    nodes = (1 + sources[:, np.newaxis] * width + np.arange(width)).ravel().tolist()
    if is_intermittent:
        nodes += range(1 + data_bits, 1 + own)
    return _ReadBack(reached, sources, Circuit(logic, nodes, literals, width))


def why_inexact(netlist: Netlist, fault: Fault, *, is_marginal: bool = False) -> str | None:
    """Say why exact mode cannot tell what storage with this fault reads back, or return None."""
    if fault.model.has_memory and not all(
        _read_back(netlist, fault, is_intermittent=flag).circuit for flag in {False, is_marginal}
    ):
        return (
            "what this fault does depends on the values that the storage held before, which a "
            "matmul's operands do not tell"
        )
    return None


class Storage:
    """A cache or a register file with one fault, which `why_inexact` must accept.

    Args:
        netlist: The storage.
        fault: The fault.
        is_intermittent: Whether the fault acts in only some accesses. A transient fault always is.

    Attributes:
        is_cache: Whether it is a cache, and not a register file.
        format: The number format of the values that it stores.
        capacity: The number of values in a load.
        accesses: The number of accesses in a load.
        is_intermittent: Whether `read_back` must be told the accesses in which the fault acts.
        reached: The sorted indices, within a load, of the values that the fault may change.
        sources: The sorted indices of the values that those depend on, themselves included.
    """

    def __init__(self, netlist: Netlist, fault: Fault, *, is_intermittent: bool = False) -> None:
        self._netlist, self._fault = netlist, fault
        self.is_cache, self.format = _is_cache(netlist), netlist.result_format
        lines = sum(1 for _ in _accesses(netlist))
        self.capacity, self.accesses = lines * netlist.grid[1], 2 * lines
        self.is_intermittent = is_intermittent or not fault.model.is_permanent
        self.reached, self.sources, circuit = _read_back(
            netlist, fault, is_intermittent=self.is_intermittent
        )
        assert circuit, fault
        self._circuit = circuit

    @functools.cached_property
    def intermittent(self) -> "Storage":
        """The same storage, with a fault that acts in only some accesses. It may reach more."""
        if self.is_intermittent:
            return self
        return Storage(self._netlist, self._fault, is_intermittent=True)

    def read_back(
        self, written: Patterns, threads: int = 1, acts: NDArray[np.bool_] | None = None
    ) -> Patterns:
        """Return the bit patterns that are read back, with the shape (loads, len(reached)).

        Args:
            written: (loads, len(sources)) bit patterns. Loads do not affect each other.
            threads: The most threads to use.
            acts: For an intermittent fault, the (loads, accesses) in which it acts.
        """
        assert (acts is not None) == self.is_intermittent
        if acts is not None:
            if padding := -self.accesses % self.format.width:
                acts = np.pad(acts, ((0, 0), (0, padding)))
            packed = np.packbits(acts, axis=1, bitorder="little")
            written = np.hstack([written, packed.view(written.dtype)])
        return self._circuit.evaluate(written, threads)
