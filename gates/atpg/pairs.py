"""Tests of two vectors, which transition faults need.

The *launch* vector gives the site its old value. The *capture* vector that follows gives it the new
one. The site is late, so for that vector it acts as if stuck at the old value.

- If both vectors are free, as they are without a clock and with enhanced scan, the two halves are
  separate problems. A fault has a test exactly when it has a capture vector and a launch vector.
- With *launch-on-capture*, the capture vector's state is the one that the launch vector leaves. The
  logic is then written out twice, as two *frames*, and one wide vector holds the whole test.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from stuckat.gates.atpg.circuit import Indices
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits
from stuckat.gates.simulate.fast import FastEngine


def launch_conditions(netlist: Netlist, faults: Sequence[Fault]) -> tuple[Indices, Indices]:
    """For each transition fault, return its site's net, and the value that launches the fault."""

    def net_of(fault: Fault) -> int:
        if fault.pin == OUTPUT_PORT:
            return netlist.output_nets[fault.gate]
        return fault.gate if fault.pin == GATE_OUTPUT else netlist.fanin[fault.gate][fault.pin]

    # After the value that does not launch it, a fault shows what drives its site.
    values = [1 - FAULT_TYPES[fault.type].shows.index((0, 1)) for fault in faults]
    return np.array(list(map(net_of, faults)), np.int64), np.array(values, np.int64)


def as_pairs(vectors: Bits, launch_of: Indices, capture_of: Indices) -> tuple[Bits, Indices]:
    """Put some faults' tests one after the other, each launch vector before its capture vector.

    Args:
        vectors: The vectors.
        launch_of: For each fault, the index of its launch vector.
        capture_of: For each fault, the index of its capture vector, or -1 if it has no test.

    Returns:
        The sequence, and for each fault the index of its capture vector there, or -1.
    """
    has_test, vector_of = capture_of >= 0, np.full(len(capture_of), -1)
    pairs, index = np.unique((launch_of * len(vectors) + capture_of)[has_test], return_inverse=True)
    vector_of[has_test] = 2 * index + 1
    return vectors[np.column_stack(np.divmod(pairs, len(vectors))).ravel()], vector_of


class Frames:
    """Two cycles of a scan view as one netlist, for launch-on-capture.

    Args:
        view: The scan view of a netlist with plain flip-flops. Its last input is their present
            state, and its last output is their next one.

    Attributes:
        netlist: Both frames. A vector holds the capture vector without its state, and then the
            launch vector. The outputs are those of the second frame.
        first: For each net of the view, its number in the first frame.
    """

    def __init__(self, view: Netlist) -> None:
        self._view, width, size = view, view.input_bits, len(view)
        self._free = free = width - view.inputs[-1].width
        first = range(free, free + size)
        self.first: Indices = np.array(first)
        self._second = second = [*range(free), *range(first.stop, 2 * size)]

        def moved(ports: Sequence[Port], frame: Sequence[int]) -> tuple[Port, ...]:
            return tuple(
                dataclasses.replace(port, nets=tuple(frame[net] for net in port.nets))
                for port in ports
            )

        def pins_in(frame: Sequence[int]) -> list[tuple[int, ...]]:
            return [tuple(frame[net] for net in pins) for pins in view.fanin[width:]]

        state = [(first[net],) for net in view.outputs[-1].nets]
        self.netlist = dataclasses.replace(
            view,
            kinds=view.kinds[:free] + view.kinds + ("buf",) * len(state) + view.kinds[width:],
            fanin=(*itertools.repeat((), free + width), *pins_in(first), *state, *pins_in(second)),
            stage_of=(0,) * (2 * size),
            inputs=moved(view.inputs[:-1], second) + moved(view.inputs, first),
            outputs=moved(view.outputs, second),
            names=(),
        )

    def in_second(self, faults: Sequence[Fault]) -> list[Fault]:
        """For each fault of the view, return the same fault in the second frame."""
        return [
            fault if fault.pin == OUTPUT_PORT else fault._replace(gate=self._second[fault.gate])
            for fault in faults
        ]

    def split(self, tests: Bits, test_of: Indices) -> tuple[Bits, Indices]:
        """Turn vectors of both frames into pairs of the view's vectors, as `as_pairs` gives."""
        launches, free = tests[:, self._free :], self._free
        pairs = launches.repeat(2, axis=0)
        if len(tests):
            (outputs,) = FastEngine(self._view).simulate([launches])
            pairs[1::2] = np.hstack([tests[:, :free], outputs[:, free - launches.shape[1] :]])
        return pairs, np.where(test_of >= 0, 2 * test_of + 1, -1)
