"""The kernel that stores a fault's outputs on its *witnesses*, the example vectors of a signature.

`reduction.py` and `window.py` choose the vectors. Verilator must later give the same outputs, so
they are taken from the simulator's own responses, and include data that is not read in that cycle.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import BLOCK, WORDS
from stuckat.gates.simulate.engine import Responses

WITNESSES = 3  # how many example vectors are kept for each outcome of each fault

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel


class _Block(NamedTuple, Generic[A, V]):
    """One block of responses. The fields without a comment are as in `Responses`."""

    start: V  # the index of the block's first vector
    outputs: V  # the number of output bits
    groups: V  # the number of groups
    golden: A
    first_flip: A
    flips: A
    bit_of: A
    first_fault: A


@Kernel
def _store(
    flow: Flow, block: _Block[Array, Value], slots: Value, vectors: Array, outputs: Array
) -> None:
    """Fill in the outputs of each fault's `slots` witnesses, if their vectors are in this block."""
    with (
        flow.each(block.groups) as group,
        flow.each(
            block.first_fault[group + 1] * slots, start=block.first_fault[group] * slots
        ) as n,
    ):
        lane = vectors[n] - block.start  # An earlier vector, or -1, wraps around to a huge number.
        with flow.when(~(lane >= BLOCK)):
            word, shift, stored = lane >> 6, lane & 63, outputs + n * block.outputs
            with flow.each(block.outputs) as bit:
                stored[bit] = block.golden[bit * WORDS + word] >> shift & 1
            with flow.each_in_group(block.first_flip, group) as row:
                stored[block.bit_of[row]] ^= block.flips[row * WORDS + word] >> shift & 1


class Witnesses:
    """The witnesses of a batch of faults.

    Args:
        shape: The faults, and then any further axes, such as the outcomes.
        outputs: The number of output bits.

    Attributes:
        vectors: (*shape, WITNESSES) ascending indices of vectors, and then -1 if there are too few.
        outputs: (*shape, WITNESSES, output bits) faulty outputs on those vectors.
    """

    def __init__(self, shape: tuple[int, ...], outputs: int) -> None:
        self.vectors: NDArray[np.int64] = np.full((*shape, WITNESSES), -1, np.int64)
        self.outputs: NDArray[np.uint8] = np.zeros((*shape, WITNESSES, outputs), np.uint8)

    def store_outputs(self, responses: Responses) -> None:
        """Store the outputs on those of `vectors` that lie in this block."""
        block: _Block[Any, int] = _Block(
            start=responses.block.start,
            outputs=len(responses.golden),
            groups=len(responses.first_fault) - 1,
            golden=responses.golden,
            first_flip=responses.first_flip,
            flips=responses.flips,
            bit_of=responses.bit_of,
            first_fault=responses.first_fault,
        )
        _store(block, self.vectors[0].size, self.vectors, self.outputs)
