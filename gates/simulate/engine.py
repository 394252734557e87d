"""What a fault simulator must do. The fast engine and the Verilator one share only this."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import ALL_LANES, WORDS, Bits, Words
from stuckat.gates.simulate.stimulus import Block, Stimulus


@dataclass(frozen=True, slots=True, kw_only=True)
class Responses:
    """What a batch of faults does to one block of vectors.

    Faults come in groups. Group `g` has the faults from `first_fault[g]` up to the next group's,
    and likewise the rows of `flips` from `first_flip[g]`. For each of those rows, whose bits
    ascend, its fault `f` changes output bit `bit_of[r]` in the lanes `flips[r] & active[f]`. Lanes
    past the block's last vector hold anything. The next block may overwrite the arrays.
    """

    block: Block
    golden: Words  # (output bits, WORDS)
    first_flip: NDArray[np.int64]  # (groups + 1,)
    flips: Words  # (rows, WORDS)
    bit_of: NDArray[np.int64]  # (rows,)
    first_fault: NDArray[np.int64]  # (groups + 1,)
    active: Words  # (faults, WORDS)

    @classmethod
    def of_each(cls, block: Block, golden: Words, flips: Words) -> Self:
        """Put each fault in a group of its own; `flips` is (faults, output bits, WORDS)."""
        faults, width, _ = flips.shape
        return cls(
            block=block,
            golden=golden,
            first_flip=width * np.arange(faults + 1),
            flips=flips.reshape(-1, WORDS),
            bit_of=np.tile(np.arange(width), faults),
            first_fault=np.arange(faults + 1),
            active=np.full((faults, WORDS), ALL_LANES),
        )


class Engine(Protocol):
    """A simulator of one netlist. Several threads may call it at once."""

    netlist: Netlist
    forkable: bool  # a forked process may use it too

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        """Give the outputs for each chunk of vectors, with one fault or none.

        For a clocked netlist a vector is a cycle: state starts at 0 and carries over from chunk to
        chunk, and outputs are read just before the rising edge.
        """

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        """Split faults into the batches that `responses` takes, to keep `jobs` cores busy."""

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Simulate every vector under every fault of a batch, block by block."""

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        """Run chains in which each step's result is the next step's `feedback` input.

        Only for a netlist without a clock.
        `vectors` is (steps, chains, input bits), for at most 64 chains; its `feedback` columns
        are ignored, and start at 0. Returns the last results, (faults, chains, result bits).
        """
