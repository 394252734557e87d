"""What a fault simulator must do. The fast engine and the Verilator one share only this."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.bits import Bits, Words
from stuckat.gates.faults import Fault
from stuckat.gates.netlist import Netlist, Port
from stuckat.gates.stimulus import Block, Stimulus


@dataclass(frozen=True, slots=True, kw_only=True)
class Responses:
    """What a batch of faults does to one block of vectors.

    Fault `f` flips the output bits `flips[group_of[f]] & active[f]`. Lanes past the block's last
    vector hold anything. The arrays may be overwritten when the next block is simulated.
    """

    block: Block
    golden: Words  # (output bits, WORDS)
    flips: Words  # (groups, output bits, WORDS)
    active: Words  # (faults, WORDS)
    group_of: NDArray[np.int64]  # (faults,), never decreasing


class Engine(Protocol):
    """A simulator of one netlist. Several threads may call it at once."""

    netlist: Netlist
    forkable: bool  # a forked process may use it too

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        """Give the outputs for each chunk of vectors, with one fault or none.

        For a clocked netlist a vector is a cycle: state starts at 0 and carries over from chunk to
        chunk, and outputs are read just before the rising edge.
        """

    def batches(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        """Split faults into the batches that `responses` takes, in any order."""

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Simulate every vector under every fault of a batch, block by block."""

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        """Run chains in which each step's outputs are the next step's `feedback` input.

        Only for a netlist without a clock.
        `vectors` is (steps, chains, input bits), for at most 64 chains; its `feedback` columns
        are ignored, and start at 0. Returns the last outputs, (faults, chains, output bits).
        """
