"""Compaction: replacing a set of vectors with fewer that detect the same faults.

Vectors are built one at a time, by hill climbing in the fault simulator. Each starts as the test of
the hardest fault that is not yet covered. A step simulates a block of variations, some of which mix
in the tests of other uncovered faults. Of those that still detect that first fault, it takes the
one that covers most of the others. At the end, vectors that the others make needless are dropped.
"""

import time

import numpy as np

from stuckat.core.workers.parallel import Advance
from stuckat.gates.atpg.circuit import Indices
from stuckat.gates.atpg.detection import LANES, Detector, as_planes, first_lanes, vectors_in
from stuckat.gates.atpg.patterns import Patterns
from stuckat.gates.simulate.bits import Bits, Words, from_planes

_SCORED_FAULTS = 600  # A step is scored on this many of the hardest uncovered faults.
_PATIENCE = 4  # the steps without a gain after which a vector is finished
_MOST_STEPS = 40
_DONORS = 64  # the hardest uncovered faults, whose tests are mixed in


def _detections(detector: Detector, planes: Words, faults: Indices) -> Words:
    """Mark, in (faults, WORDS) planes, the vectors that detect each fault."""
    reach, lanes = detector.run(planes, faults)
    lanes[reach < len(detector.circuit)] = 0
    return lanes


def _rarity(detector: Detector, vectors: Bits, faults: Indices) -> Indices:
    """Weigh each fault by how few of the vectors detect it."""
    counts = np.zeros(len(faults), np.int64)
    for block in range(blocks := -(-len(vectors) // LANES)):
        # The count of a fault that is already known to be easy need not be exact.
        rare = np.flatnonzero(counts < LANES // 8)
        lanes = _detections(detector, as_planes(vectors[block::blocks]), faults[rare])
        counts[rare] += np.bitwise_count(lanes).sum(axis=1, dtype=np.int64)
    return 1 + 8 * LANES // (counts + 1)


def _climb(
    detector: Detector, patterns: Patterns, tests: Bits, faults: Indices, weights: Indices
) -> Bits:
    """Vary a vector to detect as many faults as it can.

    Args:
        detector: The simulator.
        patterns: The source of variations.
        tests: Tests for the first few faults. The climb starts from the first of them.
        faults: The faults. The result is certain to detect the first.
        weights: What it is worth to detect each.
    """
    order = np.argsort(faults)  # which groups them by stem
    vector, donors, best, idle = tests[:1], as_planes(tests), 0, 0
    for step in range(_MOST_STEPS):
        planes = as_planes(vector)
        planes = patterns.mutated(planes) if step % 2 else patterns.mixed(planes, donors)
        lanes = _detections(detector, planes, faults[order])
        lanes &= lanes[order.argmin()].copy()
        seen = lanes.any(axis=1)
        scores = np.einsum("f,fl->l", weights[order][seen], from_planes(lanes[seen], LANES).T)
        score, idle = scores.max(), idle + 1
        if score > best:
            idle = 0
        if score >= max(best, 1):
            vector, best = vectors_in(planes, scores.argmax(keepdims=True)), score
        if idle == _PATIENCE or best == weights.sum():
            break
    return vector


def _drop_needless(detector: Detector, vectors: Bits, faults: Indices) -> tuple[Bits, Indices]:
    """Keep, in reverse order, each vector that detects a fault which no later one does.

    Returns:
        Those vectors, and the index of one that detects each fault.
    """
    vectors, first = vectors[::-1], np.full(len(faults), -1)
    for start in range(0, len(vectors), LANES):
        left = np.flatnonzero(first < 0)
        lanes = _detections(detector, as_planes(vectors[start : start + LANES]), faults[left])
        seen = lanes.any(axis=1)
        first[left[seen]] = start + first_lanes(lanes[seen])
    assert np.all(first >= 0)
    kept, vector_of = np.unique(first, return_inverse=True)
    return vectors[kept], vector_of


def compacted(
    detector: Detector,
    patterns: Patterns,
    vectors: Bits,
    vector_of: Indices,
    *,
    advance: Advance,
    deadline: float,
) -> tuple[Bits, Indices]:
    """Find fewer vectors that detect the same faults.

    Args:
        detector: The simulator.
        patterns: The source of variations.
        vectors: The vectors, of which there is at least one.
        vector_of: For each fault, the index of a vector that detects it, or -1.
        advance: Is told how many more of the detected faults have been covered.
        deadline: The `time.monotonic()` after which the remaining faults keep their vectors.

    Returns:
        The new `vectors` and `vector_of`.
    """
    faults = np.flatnonzero(vector_of >= 0)
    weights = np.zeros(len(vector_of), np.int64)
    weights[faults] = _rarity(detector, vectors, faults)
    uncovered, built = faults[np.argsort(-weights[faults], kind="stable")], []
    while len(uncovered) and time.monotonic() < deadline:
        scored = uncovered[:_SCORED_FAULTS]
        tests = vectors[vector_of[scored[:_DONORS]]]
        built.append(_climb(detector, patterns, tests, scored, weights[scored]))
        by_stem = np.sort(uncovered)
        covered = by_stem[_detections(detector, as_planes(built[-1]), by_stem).any(axis=1)]
        uncovered = uncovered[~np.isin(uncovered, covered)]
        advance(len(covered))
    fewer, index = np.concatenate([*built, vectors[np.unique(vector_of[uncovered])]]), faults
    for _ in range(2):
        fewer, index = _drop_needless(detector, fewer, faults)
    vector_of = vector_of.copy()
    vector_of[faults] = index
    return fewer, vector_of
