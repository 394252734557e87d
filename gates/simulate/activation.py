"""Write the steps that find each fault's *active* lanes, in a netlist that has no clock.

A fault has a single path to the next *stem*, which is a net that does not feed exactly one gate pin
(see `cones.py`). The fault is active where it inverts that stem: where it inverts its own site, and
every gate on the path passes the change on.

AND and OR gates can block a change, so their pins are called *blocking* here. Each blocking pin on
some fault's path gets a row of memory, which marks the lanes in which a change on the pin reaches
the stem. That row follows from the row of the next blocking pin, so faults share most of the work.

The steps take every fault to be armed (see `effects.py`). `Timing` then clears the lanes in which a
transition fault is not, and those that are not a strike's own.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.faults import EVERY_CYCLE, OUTPUT_PORT, Fault, fault_fields
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words
from stuckat.gates.simulate.effects import ARMED_BY, HAS_MEMORY, INVERTS
from stuckat.gates.simulate.machine import AND, AND_NOT, Program

Numbers = NDArray[np.int64]

# A change on one pin passes an AND gate where the other pins are 1, and an OR gate where they are
# 0. Applied to a row of lanes and one of those other pins, these truth tables keep the lanes in
# which the change passes.
_SENSITISING = {"and": AND, "nand": AND, "or": AND_NOT, "nor": AND_NOT}
_NO_PIN = -1
# For each type of fault, the truth table that keeps the lanes in which it inverts a net's value.
_INVERTING = INVERTS @ [AND_NOT, AND]


def _ranks(groups: Numbers) -> Numbers:
    """Number the entries of a sorted array, starting again at 0 wherever the value changes."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


class PathsToStems:
    """The path from every net of a netlist to its stem. Pins are numbered gate after gate.

    Attributes:
        stem_of: For each net, the first stem at or after it.
    """

    def __init__(self, netlist: Netlist) -> None:
        first_pin = [0, *itertools.accumulate(map(len, netlist.fanin))]
        truths = [_SENSITISING.get(kind, 0) for kind in netlist.kinds]
        self.stem_of, next_pin = list(range(len(netlist))), [_NO_PIN] * len(netlist)
        for net in reversed(range(len(netlist))):
            if netlist.fanout[net] == 1 and netlist.readers[net]:
                ((gate, pin),) = netlist.readers[net]
                self.stem_of[net] = self.stem_of[gate]
                next_pin[net] = first_pin[gate] + pin if truths[gate] else next_pin[gate]
        self._stems, self._truths = np.array(self.stem_of), np.array(truths)
        self._next_pin = np.array(next_pin)  # for each net, the first blocking pin on its path
        self._first_pin, self._pin_counts = np.array(first_pin), np.diff(first_pin)
        self._gate_of_pin = np.repeat(np.arange(len(netlist)), self._pin_counts)
        self._net_of_pin = np.fromiter(itertools.chain.from_iterable(netlist.fanin), np.int64)
        self._output_nets = np.array(netlist.output_nets)

    def _locate(self, gates: Numbers, pins: Numbers) -> tuple[Numbers, Numbers]:
        """Return the net of each of some sites, and the first blocking pin at or after the site."""
        nets, blocking = gates.copy(), np.full(len(gates), _NO_PIN)
        on_output, on_pin = pins == OUTPUT_PORT, pins >= 0
        nets[on_output] = self._output_nets[gates[on_output]]
        blocking[~on_output] = self._next_pin[gates[~on_output]]
        own = self._first_pin[gates[on_pin]] + pins[on_pin]
        nets[on_pin] = self._net_of_pin[own]
        blocking[on_pin] = np.where(self._truths[gates[on_pin]], own, blocking[on_pin])
        return nets, blocking

    def _pins_after(self, pins: Numbers) -> Numbers:
        """List some blocking pins and all that follow them, by stem and then from the stem back."""
        listed = np.zeros(len(self._net_of_pin) + 1, np.bool_)
        listed[_NO_PIN] = True
        while len(pins := pins[~listed[pins]]):
            listed[pins] = True
            pins = self._next_pin[self._gate_of_pin[pins]]
        pins = np.flatnonzero(listed[:_NO_PIN])
        return pins[np.lexsort([-pins, self._stems[self._gate_of_pin[pins]]])]

    def timing(self, faults: Sequence[Fault]) -> "Timing":
        """Prepare to keep some faults to the vectors in which they act."""
        gates, pins, types, cycles = fault_fields(faults)
        return Timing(self._locate(gates, pins)[0], types, cycles)

    def activation_steps(self, faults: Sequence[Fault], first_target: int, ones: int) -> Program:
        """Write the steps that find the faults' active lanes. Net `n` must be in row `n`.

        Args:
            faults: The faults.
            first_target: The row for the first fault's lanes. The other faults' rows follow it.
            ones: A row in which every lane is 1. The rows after it are free to use.
        """
        gates, pins, types, _ = fault_fields(faults)
        nets, first_blocking = self._locate(gates, pins)
        blocking = self._pins_after(first_blocking)
        # Every stem uses the same spare rows, which therefore stay in the CPU's cache.
        row_of = np.full(len(self._net_of_pin) + 1, ones)
        row_of[blocking] = ones + 1 + _ranks(self._stems[self._gate_of_pin[blocking]])

        # A blocking pin takes one step for each other pin of its gate.
        owners = np.repeat(
            np.arange(len(blocking)), self._pin_counts[self._gate_of_pin[blocking]] - 1
        )
        pin, turn = blocking[owners], _ranks(owners)
        gate = self._gate_of_pin[pin]
        other = self._first_pin[gate] + turn
        other += other >= pin
        source = np.where(turn == 0, row_of[self._next_pin[gate]], row_of[pin])
        for_pins = [row_of[pin], source, self._net_of_pin[other], self._truths[gate]]
        targets = first_target + np.arange(len(faults))
        for_faults = [targets, row_of[first_blocking], nets, _INVERTING[types]]

        # A fault's step must run after those of its stem's pins, and before another stem's.
        fault_stems = self._stems[np.where(pins == OUTPUT_PORT, nets, gates)]
        order = np.argsort(np.concatenate([self._stems[gate], fault_stems]), kind="stable")
        return np.hstack([for_pins, for_faults]).T[order].astype(np.int32)


@Kernel
def _keep_armed(flow: Flow, rows: Array, count: Value, nets: Array, active: Array) -> None:
    """Clear the active lanes that do not follow the arming value. `Timing` describes `rows`."""
    with flow.each(count) as index:
        row = rows + index * 4
        lanes, values, invert = active + row[0] * WORDS, nets + row[1] * WORDS, row[2]
        lanes[0] &= (values[0] ^ invert) << 1 | row[3]
        with flow.each(WORDS, start=1) as word:
            lanes[word] &= (values[word] << 1 | values[word - 1] >> 63) ^ invert
        row[3] = (values[WORDS - 1] ^ invert) >> 63


class Timing:
    """Keeps the active lanes of a batch's faults to the vectors in which each is armed and acts.

    It must be given every block of a stimulus, in order.

    Args:
        nets: The net of each fault's site.
        types: Each fault's type.
        cycles: Each fault's cycle.
    """

    def __init__(self, nets: Numbers, types: Numbers, cycles: Numbers) -> None:
        # A row for each fault with memory: its index, its net, all ones if a 0 arms it, and 1 if
        # the last vector of the block before armed it.
        faults = np.flatnonzero(HAS_MEMORY[types])
        self._rows = np.zeros((len(faults), 4), np.uint64)
        self._rows[:, 0], self._rows[:, 1] = faults, nets[faults]
        self._rows[ARMED_BY[types[faults]] == 0, 2] = ALL_LANES
        self._strikes = np.flatnonzero(cycles != EVERY_CYCLE)
        self._cycles = cycles[self._strikes]

    def restrict(self, active: Words, nets: Words, start: int) -> None:
        """Clear lanes of `active`, given the fault-free `nets` of the block that has this start."""
        if len(self._rows):
            _keep_armed(self._rows, len(self._rows), nets, active)
        if len(self._strikes):
            own = np.zeros((len(self._strikes), WORDS), np.uint64)
            inside = np.flatnonzero(self._cycles // BLOCK == start // BLOCK)
            word, bit = np.divmod(self._cycles[inside] - start, 64)
            own[inside, word] = 1 << bit.astype(np.uint64)
            active[self._strikes] &= own
