"""List the wrong results on chosen vectors of a block, each with the bits that flipped in it.

A simulator's *responses* are planes, with one bit (a *lane*) for each vector. `severity.py` needs
whole numbers, but only the wrong ones on a few vectors. Unpacking every fault's outputs to find
those would take longer than simulating them did, so a kernel searches the planes instead.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import WORDS, Words, to_planes
from stuckat.gates.simulate.engine import Responses

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel
Indices = NDArray[np.int64]

# The kernel stops once it has found this many, so that they stay in the CPU's cache.
_RESULTS_AT_ONCE = 1 << 14


class _Search(NamedTuple, Generic[A, V]):
    """What the kernel searches. The fields without a comment are as in `Responses`."""

    faults: V
    group_of: A  # (faults,)
    first_flip: A
    flips: A
    bit_of: A
    active: A
    column_of: A  # for each output bit, 1 + the result that it is in, or 0 if it is in none
    position_of: A  # for each output bit, its position within that result
    lanes: A  # the plane of vectors to search


@Kernel
def _find(flow: Flow, search: _Search[Array, Value], progress: Array, found: Array) -> None:
    """Search the faults from `progress[0]` on, and advance it.

    `found` receives a (fault, column, lane, mask) for each wrong result, and `progress[1]` counts
    them. The rows of flips for one result must be consecutive, but for rows that are in no result.
    """
    fault, count = flow.variable(progress[0]), flow.variable(0)
    with flow.repeat_while(lambda: (search.faults > fault[0]) & ~(count[0] >= _RESULTS_AT_ONCE)):
        group = search.group_of[fault[0]]
        row, end = flow.variable(search.first_flip[group]), search.first_flip[group + 1]
        with flow.repeat_while(lambda: end > row[0]):
            first, wrong = row[0], flow.variable(0, WORDS)
            column, stop = search.column_of[search.bit_of[first]], flow.variable(end)
            with flow.repeat_while(lambda: stop[0] > row[0]):
                same = search.column_of[search.bit_of[row[0]]].equals(column)
                stop[0] = same.choose(end, row[0])
                with flow.when(same):
                    wrong[0] |= search.flips.vectors(WORDS)[row[0]]
                    row[0] += 1
            wrong[0] &= search.active.vectors(WORDS)[fault[0]] & search.lanes.vectors(WORDS)[0]
            with (
                flow.when(column > 0),
                flow.each_set_bit(wrong[0].nonzero_words()) as word,
                flow.each_set_bit(wrong.words()[word]) as lane,
            ):
                mask = flow.variable(0)
                with flow.each(row[0], start=first) as index:
                    flipped = search.flips[index * WORDS + word] >> lane & 1
                    mask[0] |= flipped << search.position_of[search.bit_of[index]]
                for field, value in enumerate((fault[0], column - 1, word * 64 + lane, mask[0])):
                    found[count[0] * 4 + field] = value
                count[0] += 1
        fault[0] += 1
    progress[0], progress[1] = fault[0], count[0]


def wrong_results(
    responses: Responses, result_bits: Indices, vectors: NDArray[np.bool_]
) -> Iterator[tuple[Indices, Indices, Indices, Words]]:
    """Yield the wrong results of one block, some thousands at a time.

    Args:
        responses: The block's responses.
        result_bits: (columns, width): each result's output bits, which are consecutive. The width
            is at most 64.
        vectors: (BLOCK,) marks the vectors to look at.

    Yields:
        For each wrong result: its fault's index in the batch, its column, its vector's index in the
        block, and its XOR mask. The arrays are overwritten when the next ones are made.
    """
    column_of, position_of = np.zeros((2, len(responses.golden)), np.int64)
    column_of[result_bits], position_of[result_bits] = np.indices(result_bits.shape)
    column_of[result_bits] += 1
    group_sizes = np.diff(responses.first_fault)
    search: _Search[Any, int] = _Search(
        faults=len(responses.active),
        group_of=np.arange(len(group_sizes)).repeat(group_sizes),
        first_flip=responses.first_flip,
        flips=responses.flips,
        bit_of=responses.bit_of,
        active=responses.active,
        column_of=column_of,
        position_of=position_of,
        lanes=to_planes(vectors.astype(np.uint8)[:, np.newaxis]),
    )
    # The last fault may add a wrong result for every column and vector.
    found = np.empty((_RESULTS_AT_ONCE + len(result_bits) * int(vectors.sum()), 4), np.int64)
    progress = np.zeros(2, np.int64)
    while progress[0] < search.faults:
        _find(search, progress, found)
        faults, columns, lanes, masks = found[: progress[1]].T
        yield faults, columns, lanes, masks.view(np.uint64)
