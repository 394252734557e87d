"""Cut some logic out of a netlist, and run it for several steps under many faults at once.

The simulator packs many vectors into each machine word. A *lane* is the bit position that holds one
vector. A *plane* holds one net's bit for all lanes, in `WORDS` 64-bit words.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from stuckat.detect.screening.vectors import Patterns
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.bits import BLOCK, Words
from stuckat.gates.simulate.lanes import LaneSimulator
from stuckat.gates.simulate.machine import new_rows, reuse_rows
from stuckat.gates.simulate.transpose import planes_to_packed

Faults = Sequence[Fault | None]  # None stands for a run without a fault.


def lanes_per_fault(vectors: int) -> int:
    """Count the lanes that one fault takes for this many vectors: a power of two, from 8 up."""
    return max(8, 1 << (vectors - 1).bit_length())


class Subcircuit:
    """The logic between some nets of a netlist, in which each flip-flop has become a wire.

    Args:
        netlist: The whole unit.
        inputs: The nets at which the logic begins. None is an input that nothing reads.
        outputs: The nets at which it ends.
        tied: Other nets that are held constant, each with its value, 0 or 1.

    Attributes:
        netlist: The logic, with one input port and one output port.
        gates: How many gates it has.
    """

    def __init__(
        self,
        netlist: Netlist,
        inputs: Sequence[int | None],
        outputs: Sequence[int],
        tied: Mapping[int, int],
    ) -> None:
        self._number = {net: number for number, net in enumerate(inputs) if net is not None}
        gates = [*tied, *depth_first(netlist, outputs, [*self._number, *tied])]
        self._number |= {net: number for number, net in enumerate(gates, len(inputs))}
        kinds = ["input"] * len(inputs) + [("zero", "one")[value] for value in tied.values()]
        kinds += [netlist.kinds[net].replace("dff", "buf") for net in gates[len(tied) :]]
        pins = [tuple(self._number[pin] for pin in netlist.fanin[net]) for net in gates]
        self.netlist = Netlist(
            unit=netlist.unit,
            kinds=tuple(kinds),
            fanin=((),) * len(inputs) + tuple(pins),
            stage_of=(0,) * len(kinds),
            stages=(Stage(name="cut"),),
            inputs=(Port(name="x", nets=tuple(range(len(inputs)))),),
            outputs=(
                Port(name="y", nets=tuple(map(self._number.__getitem__, outputs)), role="result"),
            ),
        )
        self._inputs, self._outputs, self.gates = len(inputs), len(outputs), len(gates)
        self._lanes = LaneSimulator(self.netlist, reuse_rows(self.netlist))

    def renumbered(self, fault: Fault) -> Fault | None:
        """Translate a fault on a gate to this circuit's numbering, or to None if it is outside."""
        gate = self._number.get(fault.gate)
        return None if gate is None else fault._replace(gate=gate)

    def run(self, faults: Faults, planes: Words, lanes: int) -> Patterns:
        """Run several steps under each fault, and return the outputs of the last step.

        Args:
            faults: The faults, in this circuit's numbering.
            planes: The values of the circuit's first few inputs, of shape (steps, inputs, WORDS).
                Each of the remaining inputs is fed by an output of the previous step.
            lanes: How many lanes of the planes hold a vector.

        Returns:
            The outputs, of shape (faults, lanes, 32-bit words).
        """
        # If the vectors fill only some of the lanes, repeat them, with another fault in each copy.
        copy_bytes = lanes_per_fault(lanes) // 8
        faults_per_pass = BLOCK // lanes_per_fault(lanes)
        inputs = new_rows(*planes.shape[:2])
        copies = inputs.view(np.uint8).reshape(*planes.shape[:2], faults_per_pass, copy_bytes)
        copies[:] = np.ascontiguousarray(planes).view(np.uint8)[..., np.newaxis, :copy_bytes]
        copy_of_fault = np.eye(faults_per_pass, dtype=np.uint8) * 0xFF
        masks = copy_of_fault.repeat(copy_bytes, axis=1).view(np.uint64)
        feedback, output_words = range(planes.shape[1], self._inputs), -(-self._outputs // 32)
        outputs, last = new_rows(len(planes), self._outputs), []
        for start in range(0, len(faults), faults_per_pass):
            group = faults[start : start + faults_per_pass]
            self._lanes.machine(group, masks[: len(group)], feedback).run(inputs, outputs)
            last.append(outputs[-1].copy())
        packed = planes_to_packed(np.hstack(last), 4 * output_words).view(np.uint32)
        return packed.reshape(-1, 8 * copy_bytes, output_words)[: len(faults), :lanes]
