"""The interface of a fault simulator, and the responses that it hands to the extractor.

Two classes implement `Engine`: the fast engine in `fast.py`, and the reference engine in
`cocotb_tb/reference.py`, which runs Verilator. They share no evaluation code, so each is a check
on the other.

A *vector* is one value for all of a netlist's inputs, and vectors are simulated in blocks. A
*plane* holds one signal for a whole block, with one bit (a *lane*) for each vector (see `bits.py`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import ALL_LANES, WORDS, Bits, Words
from stuckat.gates.simulate.stimulus import Block, Stimulus

# Takes a first cycle and a count, and marks those of the cycles in which a fault acts.
Acts = Callable[[int, int], NDArray[np.bool_]]


def acting_cycles(
    fault: Fault | None, first: int, count: int, acts: Acts | None = None
) -> NDArray[np.bool_]:
    """Mark the cycles in which a fault acts, among `count` cycles from `first` on.

    They are those that `acts` gives. Without it, they are the fault's own cycle if it has one, and
    otherwise all.
    """
    if fault is not None and acts is not None:
        return np.array(acts(first, count), np.bool_)
    if fault is None or fault.cycle == EVERY_CYCLE:
        return np.full(count, fault is not None)
    cycles: NDArray[np.bool_] = np.arange(first, first + count) == fault.cycle
    return cycles


@dataclass(frozen=True, slots=True, kw_only=True)
class Responses:
    """How each fault of a batch changes the outputs, over one block of vectors.

    To save work, faults are put in groups. A group has one pattern of flipped output bits for each
    vector, and each fault of the group either causes that pattern or changes nothing. For group
    `g`:

    - its faults are each `f` in `range(first_fault[g], first_fault[g + 1])`;
    - its pattern is in each row `r` in `range(first_flip[g], first_flip[g + 1])`;
    - fault `f` makes output bit `bit_of[r]` wrong in the lanes `flips[r] & active[f]`, and leaves
      every other output bit right.

    Lanes past the block's last vector may hold anything. The engine may overwrite these arrays when
    it simulates the next block.

    Attributes:
        block: The input vectors.
        golden: The fault-free outputs, as (output bits, WORDS) planes.
        first_flip: (groups + 1,) offsets into `flips` and `bit_of`.
        flips: (rows, WORDS) planes, each of which marks where a group flips one output bit.
        bit_of: (rows,) the output bit of each row of `flips`. These ascend within a group.
        first_fault: (groups + 1,) offsets into the batch's faults.
        active: (faults, WORDS) planes, which mark where each fault causes its group's pattern.
        in_state: For strikes in a netlist with flip-flops or latches, (faults, WORDS) planes that
            mark the cycles at whose end one of those holds a wrong value. Otherwise it is None.
    """

    block: Block
    golden: Words
    first_flip: NDArray[np.int64]
    flips: Words
    bit_of: NDArray[np.int64]
    first_fault: NDArray[np.int64]
    active: Words
    in_state: Words | None = None

    @classmethod
    def ungrouped(
        cls, block: Block, golden: Words, flips: Words, bits: NDArray[np.int64] | None = None
    ) -> Self:
        """Build responses in which each fault is a group of its own.

        Args:
            block: The input vectors.
            golden: The fault-free outputs, (output bits, WORDS).
            flips: Each fault's outputs XOR the fault-free ones, (faults, output bits, WORDS).
            bits: The output bits that `flips` has, in rising order, if it does not have them all.
        """
        faults, width, _ = flips.shape
        return cls(
            block=block,
            golden=golden,
            first_flip=width * np.arange(faults + 1),
            flips=flips.reshape(-1, WORDS),
            bit_of=np.tile(np.arange(width) if bits is None else bits, faults),
            first_fault=np.arange(faults + 1),
            active=np.full((faults, WORDS), ALL_LANES),
        )


class Engine(Protocol):
    """A fault simulator for one netlist. Several threads may call it at once.

    Attributes:
        netlist: The circuit that it simulates.
        forkable: Whether a forked process may use it too.
    """

    netlist: Netlist
    forkable: bool

    def simulate(
        self, chunks: Iterable[Bits], fault: Fault | None = None, acts: Acts | None = None
    ) -> Iterator[Bits]:
        """Yield the output bits for each chunk of input vectors, under one fault or none.

        For a clocked netlist, each vector is one cycle. The state starts at 0 and carries over from
        chunk to chunk, and the outputs are read just before the active edge.

        If `acts` is given, the fault acts only in the cycles that it marks. A transition fault
        remembers the cycle before, whether or not it acted then.
        """

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        """Split faults into the batches that `responses` takes, to keep `jobs` cores busy.

        Strikes get batches of their own. Such a batch may be run again with other cycles.
        """

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Simulate every vector under every fault of a batch, block by block.

        If the faults are strikes, blocks in which none of them changes an output or the state may
        be left out.
        """

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        """Run *chains*: sequences of steps, in which each step's result is an input of the next.

        This is how a multiply-add unit sums a dot product. The netlist must have no clock. A step
        is a fault's cycle, and before the first step every input was 0.

        Args:
            faults: Every chain is run under each of these. None stands for no fault.
            vectors: The inputs, (steps, chains, input bits), for at most 64 chains. The columns of
                the feedback port are ignored.
            feedback: The input port that takes the previous result. It is 0 in the first step.

        Returns:
            The results of the last step, (faults, chains, result bits).
        """
