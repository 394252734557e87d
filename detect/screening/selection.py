"""Choose a few vectors that together expose many of a unit's faults.

A vector is the pair of operands of one dot product, and a unit is a hardware design that computes
such products. The search works like test-pattern generation for chips. Blocks of random vectors
from `candidates.py` are simulated with fault dropping: a fault leaves the search once enough
vectors expose it. A greedy set cover then picks the final vectors from the best of each block.
`dictionary.py` calls `choose_vectors`.

The faults come from the signature database. A fault has a *signature* if the database's own test
inputs exposed it, and is *masked* if they did not. A vector has a *known result* if all healthy
devices agree on it.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.candidates import candidates, rotating_vectors
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.vectors import Indices, Marks, Vectors
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import BLOCK

MAX_VECTORS = 256
BLOCKS = 48  # By default, this many blocks of candidates are searched.

_SEED = 0
_VECTORS_PER_FAULT = 8  # The search drops a fault once this many vectors expose it.
_MAX_KNOWN_VECTORS = 56  # At most this many vectors are chosen for having known results.
_ONE_EXACT_IN = 8  # One block in this many is made of candidates that need no rounding.
_SIGNATURE_WEIGHT = 8  # A fault with a signature counts this many times as much as a masked one.
_MASKED_BLOCKS = 24  # Most masked faults can never show, so they get only this many blocks.
_RESULTS_AT_ONCE = 1 << 21  # Faults are simulated in batches of this many sums, to bound memory.
# The worth of the first vector that exposes a fault, of the second, and so on. The later ones help
# to tell faults apart, and to catch nearby faults that the database did not sample.
_WORTH = np.array([4096, 64, 16, 8, 4, 2, 1, 1, 0])


def exposure(circuit: Circuit, faults: Sequence[Fault], vectors: Vectors) -> Marks:
    """Simulate `faults` on `circuit`, and mark which of `vectors` give a wrong matmul result.

    The mask has the shape (faults, vectors).
    """
    unit, healthy = circuit.arithmetic, circuit.sums([None], vectors)[0]
    usual, marks = unit.in_order(vectors), np.zeros((len(faults), len(vectors)), np.bool_)
    batch_size = max(_RESULTS_AT_ONCE // max(len(vectors), 1), 1)
    for start in range(0, len(faults), batch_size):
        sums = circuit.sums(faults[start : start + batch_size], vectors)
        marks[start : start + batch_size] = unit.shown(sums, healthy, usual)
    return marks


def _greedy_cover(
    marks: Marks, counts: Indices, weights: Indices, worth: Indices, most: int
) -> Indices:
    """Pick vectors greedily, each time the one that adds the most, until none adds anything.

    Args:
        marks: Which vectors expose which faults, of shape (faults, vectors).
        counts: How many vectors that were chosen earlier expose each fault.
        weights: How much each fault matters.
        worth: `worth[n]` is the gain, per unit of weight, from exposing a fault that `n` vectors
            expose already. Its last entry must be 0.
        most: The greatest number of vectors to pick.

    Returns:
        The indices of the picked vectors, in the order of picking.
    """

    def worth_of(rows: Indices) -> Indices:
        return weights[rows] * worth[np.minimum(counts[rows], len(worth) - 1)]

    counts = counts.copy()
    picked: list[int] = []
    gains = np.einsum("r,rc->c", worth_of(np.arange(len(marks))), marks)
    while len(picked) < most and gains.max(initial=0) > 0:
        best = int(gains.argmax())
        picked.append(best)
        # The faults that it exposes are now worth less, to every vector that exposes them.
        (rows,) = (marks[:, best] & (counts < len(worth) - 1)).nonzero()
        before = worth_of(rows)
        counts[rows] += 1
        gains -= np.einsum("r,rc->c", before - worth_of(rows), marks[rows])
        gains[best] = 0
    return np.array(picked, np.int64)


def fewest_that_expose(marks: Marks) -> Indices:
    """Pick few vectors that expose every fault that any does, from (faults, vectors) marks."""
    ones = np.ones(len(marks), np.int64)
    return _greedy_cover(marks, 0 * ones, ones, np.array([1, 0]), marks.shape[1])


def _search(
    circuit: Circuit,
    faults: Sequence[Fault],
    counts: Indices,
    weights: Indices,
    pools: Iterable[Vectors],
    sought: int,
    most: int,
) -> tuple[Vectors, Indices]:
    """Pick the best vectors from each pool of candidates, and then the best of all those.

    Args:
        circuit: The unit.
        faults: The faults to expose.
        counts: How many vectors that were chosen earlier expose each fault.
        weights: How much each fault matters.
        pools: The blocks of candidates.
        sought: A fault is simulated only until this many vectors expose it.
        most: The greatest number of vectors to return.

    Returns:
        The chosen vectors, and `counts` with those vectors included.
    """
    running_counts, best_of_pools, worth = counts.copy(), [], np.append(_WORTH[:sought], 0)
    for number, pool in enumerate(pools):
        (remaining,) = (
            (running_counts < sought) & ((weights > 1) | (number < _MASKED_BLOCKS))
        ).nonzero()
        marks = exposure(circuit, [faults[index] for index in remaining.tolist()], pool)
        picked = _greedy_cover(marks, running_counts[remaining], weights[remaining], worth, most)
        running_counts[remaining] += marks[:, picked].sum(axis=1)
        best_of_pools.append(pool.take(picked))
    shortlist = Vectors.concatenate(best_of_pools)
    marks = exposure(circuit, faults, shortlist)
    picked = _greedy_cover(marks, counts, weights, _WORTH, most)
    return shortlist.take(picked), counts + marks[:, picked].sum(axis=1)


def choose_vectors(
    circuit: Circuit,
    faults: Sequence[Fault],
    signatures: Marks,
    advance: Advance,
    blocks: int = BLOCKS,
) -> Vectors:
    """Choose at most `MAX_VECTORS` screening vectors for a unit.

    The fixed vectors from `rotating_vectors` come first. Vectors with known results are chosen
    next, because they can be judged without comparing a device's outputs with each other. The rest
    of the room goes to whichever vectors expose the most.

    Args:
        circuit: The unit.
        faults: The faults to expose.
        signatures: Marks the faults that have a signature, which count for more than masked ones.
        advance: Is called with the number of blocks that were just searched, to show progress.
        blocks: How many blocks of candidates to search.
    """
    unit, weights = circuit.arithmetic, np.where(signatures, _SIGNATURE_WEIGHT, 1)
    exact_blocks = -(-blocks // _ONE_EXACT_IN)

    def known_pools() -> Iterator[Vectors]:
        pool = Vectors.concatenate(
            [candidates(circuit, _SEED, block, exact=True) for block in range(exact_blocks)]
        )
        (indices,) = unit.known(pool, circuit.sums([None], pool)[0]).nonzero()
        for start in range(0, len(indices) or 1, BLOCK):  # `_search` needs a pool, even if empty.
            yield pool.take(indices[start : start + BLOCK])
        advance(exact_blocks)

    def other_pools() -> Iterator[Vectors]:
        for block in range(blocks - exact_blocks):
            yield candidates(circuit, _SEED, block)
            advance(1)

    fixed = rotating_vectors(unit)
    counts = exposure(circuit, faults, fixed).sum(axis=1)
    known_vectors, counts = _search(
        circuit, faults, counts, weights, known_pools(), 1, _MAX_KNOWN_VECTORS
    )
    room = MAX_VECTORS - len(fixed) - len(known_vectors)
    rest, _ = _search(circuit, faults, counts, weights, other_pools(), _VECTORS_PER_FAULT, room)
    return Vectors.concatenate([fixed, known_vectors, rest])
