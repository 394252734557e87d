"""Compaction: replacing a set of vectors with fewer that detect the same faults.

Vectors are built one at a time, by hill climbing in the fault simulator. Each starts as the test of
the hardest fault that is not yet covered. A step simulates a block of variations, some of which mix
in the tests of other uncovered faults. Of those that still detect that first fault, it takes the
one that covers most of the others. At the end, vectors that the others make needless are dropped.

Transition faults get a *chain*, in which each vector both captures the faults that the one before
it launched and launches others. So the climb is scored on the captures of the faults that are
launched, and with less weight on the launches of all that are uncovered (see `pairs.py`).
"""

import time

import numpy as np

from stuckat.core.workers.parallel import Advance
from stuckat.gates.atpg.circuit import Indices
from stuckat.gates.atpg.detection import LANES, Detector, as_planes, first_lanes, vectors_in
from stuckat.gates.atpg.pairs import as_pairs
from stuckat.gates.atpg.patterns import Patterns
from stuckat.gates.simulate.bits import Bits, Words, from_planes

_SCORED_FAULTS = 600  # A step is scored on this many of the hardest uncovered faults.
_PATIENCE = 4  # the steps without a gain after which a vector is finished
_MOST_STEPS = 40
_DONORS = 64  # the hardest uncovered faults, whose tests are mixed in
_LAUNCH_DISCOUNT = 16  # A capture is worth this many launches.


def _detections(detector: Detector, planes: Words, faults: Indices) -> Words:
    """Mark, in (faults, WORDS) planes, the vectors that detect each fault."""
    reach, lanes = detector.run(planes, faults)
    lanes[reach < len(detector.circuit)] = 0
    return lanes


def _detected_by(detector: Detector, vector: Bits, faults: Indices) -> Indices:
    """List, in rising order, those of some faults that one vector detects."""
    by_stem = np.sort(faults)
    detected: Indices = by_stem[_detections(detector, as_planes(vector), by_stem).any(axis=1)]
    return detected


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


def _last_detections(
    detector: Detector, vectors: Bits, faults: Indices, launches: Indices | None = None
) -> Indices:
    """Return the index of the last vector that detects each fault. Each fault must have one.

    With `launches`, a vector detects a fault only if the one before it meets the fault's launch.
    """
    count = len(vectors) - (launches is not None)
    vectors, first = vectors[::-1], np.full(len(faults), -1)
    for start in range(0, count, LANES):
        left, end = np.flatnonzero(first < 0), min(start + LANES, count)
        lanes = _detections(detector, as_planes(vectors[start:end]), faults[left])
        if launches is not None:
            lanes &= _detections(detector, as_planes(vectors[start + 1 : end + 1]), launches[left])
        seen = lanes.any(axis=1)
        first[left[seen]] = start + first_lanes(lanes[seen])
    assert np.all(first >= 0)
    last: Indices = len(vectors) - 1 - first
    return last


def _drop_needless(detector: Detector, vectors: Bits, faults: Indices) -> tuple[Bits, Indices]:
    """Keep, in reverse order, each vector that detects a fault which no later one does.

    Returns:
        Those vectors, and the index of one that detects each fault.
    """
    kept, vector_of = np.unique(-_last_detections(detector, vectors, faults), return_inverse=True)
    return vectors[-kept], vector_of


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
        covered = _detected_by(detector, built[-1], uncovered)
        uncovered = uncovered[~np.isin(uncovered, covered)]
        advance(len(covered))
    fewer, index = np.concatenate([*built, vectors[np.unique(vector_of[uncovered])]]), faults
    for _ in range(2):
        fewer, index = _drop_needless(detector, fewer, faults)
    vector_of = vector_of.copy()
    vector_of[faults] = index
    return fewer, vector_of


def chained(
    detector: Detector,
    patterns: Patterns,
    vectors: Bits,
    vector_of: Indices,
    *,
    advance: Advance,
    deadline: float,
) -> tuple[Bits, Indices]:
    """Find a short sequence of vectors that detects the same transition faults as some pairs.

    The arguments are those of `compacted`, but each of `n` faults has two entries in `detector` and
    in `vector_of`: entry `f` is its capture, and entry `n + f` is its launch.

    Returns:
        The sequence, and for each fault the index of its capture vector, or -1. Its launch vector
        is the one before.
    """
    count = len(vector_of) // 2
    faults = np.flatnonzero(vector_of[:count] >= 0)
    weights = np.zeros(2 * count, np.int64)
    rarity = np.maximum(*(_rarity(detector, vectors, faults + start) for start in (0, count)))
    weights[faults], weights[faults + count] = _LAUNCH_DISCOUNT * rarity, rarity
    uncovered, launched, built = faults[np.argsort(-rarity, kind="stable")], faults[:0], []
    while len(uncovered) and time.monotonic() < deadline:
        goals = np.concatenate([launched[:_SCORED_FAULTS], uncovered[:_SCORED_FAULTS] + count])
        tests = vectors[vector_of[goals[:_DONORS]]]
        built.append(_climb(detector, patterns, tests, goals, weights[goals]))
        covered = _detected_by(detector, built[-1], launched)
        uncovered = uncovered[~np.isin(uncovered, covered)]
        met = _detected_by(detector, built[-1], uncovered + count)
        launched = uncovered[np.isin(uncovered + count, met)]
        advance(len(covered))
    rest, _ = as_pairs(vectors, vector_of[uncovered + count], vector_of[uncovered])
    chain = np.concatenate([*built, rest])
    captures = _last_detections(detector, chain, faults, faults + count)
    kept, capture_of = np.union1d(captures - 1, captures), np.full(count, -1)
    capture_of[faults] = np.searchsorted(kept, captures)
    return chain[kept], capture_of
