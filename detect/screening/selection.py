"""Choosing few vectors that expose many faults: a search with fault dropping, then a set cover."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.candidates import candidates, rotas
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.vectors import Indices, Marks, Vectors
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import BLOCK

MAX_VECTORS = 256
BLOCKS = 48  # of candidates

_SEED = 0
_SOUGHT = 8  # vectors for each fault, after which the search drops it
_MOST_KNOWN = 56
_ONE_EXACT_IN = 8  # blocks
_SIGNATURE_WEIGHT = 8  # a masked fault's is 1
_MASKED_BLOCKS = 24  # most masked faults cannot show at all, so they are given up early
_RESULTS_AT_ONCE = 1 << 21
# What the first vector that shows a fault is worth, the second, and so on. Further ones tell faults
# apart, and catch their neighbours that the database did not sample.
_WORTH = np.array([4096, 64, 16, 8, 4, 2, 1, 1, 0])


def exposure(circuit: Circuit, faults: Sequence[Fault], vectors: Vectors) -> Marks:
    """Mark (faults, vectors) where a matmul's result is wrong."""
    unit, healthy = circuit.arithmetic, circuit.sums([None], vectors)[0]
    usual, marks = unit.in_order(vectors), np.zeros((len(faults), len(vectors)), np.bool_)
    size = max(_RESULTS_AT_ONCE // max(len(vectors), 1), 1)
    for at in range(0, len(faults), size):
        sums = circuit.sums(faults[at : at + size], vectors)
        marks[at : at + size] = unit.shown(sums, healthy, usual)
    return marks


def cover(marks: Marks, counts: Indices, weights: Indices, worth: Indices, most: int) -> Indices:
    """Pick columns greedily, while they add anything. A row that `counts` columns have marked is
    worth its weight times `worth[count]`, whose last entry is 0."""

    def worth_of(rows: Indices) -> Indices:
        return weights[rows] * worth[np.minimum(counts[rows], len(worth) - 1)]

    counts = counts.copy()
    picked: list[int] = []
    gains = np.einsum("r,rc->c", worth_of(np.arange(len(marks))), marks)
    while len(picked) < most and gains.max(initial=0) > 0:
        picked.append(best := int(gains.argmax()))
        (rows,) = (marks[:, best] & (counts < len(worth) - 1)).nonzero()
        before = worth_of(rows)
        counts[rows] += 1
        gains -= np.einsum("r,rc->c", before - worth_of(rows), marks[rows])
        gains[best] = 0
    return np.array(picked, np.int64)


def _search(
    circuit: Circuit,
    faults: Sequence[Fault],
    counts: Indices,
    weights: Indices,
    pools: Iterable[Vectors],
    sought: int,
    most: int,
) -> tuple[Vectors, Indices]:
    """Give the best of the pools, and each fault's count with them.

    A fault is simulated only until `sought` vectors show it.
    """
    seen, kept, worth = counts.copy(), [], np.append(_WORTH[:sought], 0)
    for number, pool in enumerate(pools):
        (needy,) = ((seen < sought) & ((weights > 1) | (number < _MASKED_BLOCKS))).nonzero()
        marks = exposure(circuit, [faults[at] for at in needy.tolist()], pool)
        picked = cover(marks, seen[needy], weights[needy], worth, most)
        seen[needy] += marks[:, picked].sum(axis=1)
        kept.append(pool.picked(picked))
    found = Vectors.joined(kept)
    marks = exposure(circuit, faults, found)
    picked = cover(marks, counts, weights, _WORTH, most)
    return found.picked(picked), counts + marks[:, picked].sum(axis=1)


def choose_vectors(
    circuit: Circuit,
    faults: Sequence[Fault],
    signatures: Marks,
    advance: Advance,
    blocks: int = BLOCKS,
) -> Vectors:
    """Give at most MAX_VECTORS, from so many blocks of candidates.

    Those with known results are chosen first, since their verdict needs no majority. The faults
    that `signatures` marks count for more than the others.
    """
    unit, weights = circuit.arithmetic, np.where(signatures, _SIGNATURE_WEIGHT, 1)
    exact_blocks = -(-blocks // _ONE_EXACT_IN)

    def known() -> Iterator[Vectors]:
        pool = Vectors.joined(
            [candidates(circuit, _SEED, at, exact=True) for at in range(exact_blocks)]
        )
        (sure,) = unit.known(pool, circuit.sums([None], pool)[0]).nonzero()
        for at in range(0, len(sure) or 1, BLOCK):
            yield pool.picked(sure[at : at + BLOCK])
        advance(exact_blocks)

    def others() -> Iterator[Vectors]:
        for block in range(blocks - exact_blocks):
            yield candidates(circuit, _SEED, block)
            advance(1)

    fixed = rotas(unit)
    counts = exposure(circuit, faults, fixed).sum(axis=1)
    sure, counts = _search(circuit, faults, counts, weights, known(), 1, _MOST_KNOWN)
    room = MAX_VECTORS - len(fixed) - len(sure)
    rest, _ = _search(circuit, faults, counts, weights, others(), _SOUGHT, room)
    return Vectors.joined([fixed, sure, rest])
