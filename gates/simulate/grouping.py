"""Sort the faults of a clocked netlist into batches whose faults disturb the same logic.

A fault's *cone* is the steps that it can disturb, in any number of cycles (see `steps.py`). A batch
runs the union of its faults' cones, so faults with similar cones belong together. In a systolic
array, for example, the faults within one element make a batch, and so do those on the operands that
pass along one row.

Exact cones would take memory that grows with the square of the design. So 2,048 steps are sampled,
and each cone is described by its *sketch*: a plane that marks the samples within it. The sketch of
a union is an OR, and its size is a count of bits. A poor estimate can only cost time, because each
batch's true cone is found before it runs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import random_words
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import BLOCK, WORDS, Words
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.steps import Indices, StepTable

LANE_STEP = 512  # A batch has a multiple of this many lanes, and at most `BLOCK`.

# The measured costs by which batches are compared. Decoding a step takes as long as computing this
# many of its lanes.
_DECODING_LANES = 1024
_OUTPUT_STEPS = 12  # Recording and reducing an output takes as long as this many steps,
_BATCH_STEPS = 500  # and so does a batch's own set-up, spread over a typical stimulus.
# Sketches spread around loops of flip-flops in at most this many sweeps. Few designs need ten.
_MOST_SWEEPS = 64
_LIKENESS = 0.3  # the share of a cone by which the cones of one family may differ
# Groups are merged in rounds, which first allow only the merges that save the most.
_MERGE_LIMITS = (0.75, 0.75, 0.9, 1.0, 1.0)


@Kernel
def _order_readers_first(
    flow: Flow, operands: Array, steps: Value, visits: Array, stack: Array, order: Array
) -> None:
    """List the steps so that each precedes its operands, unless a loop prevents it.

    The order is that in which a depth-first search leaves them, reversed. It passes through
    flip-flops, so one sweep follows a cone down a whole pipeline. `visits` starts as zeros.
    """
    unlisted, depth = flow.variable(steps), flow.variable(0)

    def enter(step: Value) -> None:
        with flow.when(visits[step].equals(0)):
            visits[step], stack[depth[0]] = 1, step
            depth[0] += 1

    with flow.each(steps) as root:
        enter(root)
        with flow.repeat_while(lambda: depth[0] > 0):
            step = stack[depth[0] - 1]
            side = visits[step] - 1
            visits[step] += 1
            with flow.when(side.equals(2)):
                depth[0] -= 1
                unlisted[0] -= 1
                order[unlisted[0]] = step
            with flow.when(~side.equals(2)):
                enter(operands[step * 2 + side])


@Kernel
def _spread(
    flow: Flow, operands: Array, order: Array, steps: Value, sketches: Array, changed: Array
) -> None:
    """Sweep the steps in `order`, and add each changed sketch to those of the step's operands."""
    planes = sketches.vectors(WORDS)
    with flow.each(steps) as index:
        step = order[index]
        with flow.when(changed[step] > 0):
            changed[step] = 0
            with flow.each(2) as side:
                operand = operands[step * 2 + side]
                with flow.when((planes[step] & ~planes[operand]).any()):
                    planes[operand] |= planes[step]
                    changed[operand] = 1


def _sketches(table: StepTable) -> tuple[Words, float]:
    """Return the sketch of every step's cone, and how many steps' cost one sample stands for."""
    costs = np.ones(len(table), np.int64)
    costs[table.outputs] = _OUTPUT_STEPS
    ends = np.cumsum(costs)
    # Draw one sample from each of many equal stretches. Even spacing could fall into step with a
    # regular design, and miss the same part of each of its elements.
    lanes, total = np.arange(BLOCK), int(ends[-1])
    offsets = (random_words(0, "sketches", BLOCK) % np.uint64(total)).astype(np.int64)
    samples = np.searchsorted(ends, (lanes * total + offsets) // BLOCK, side="right")
    sketches, changed = new_rows(len(table)), np.zeros(len(table), np.bool_)
    np.bitwise_or.at(sketches, (samples, lanes // 64), 1 << (lanes % 64).astype(np.uint64))
    changed[samples] = True
    visits, stack, order = np.zeros((3, len(table)), np.int32)
    _order_readers_first(table.operands, len(table), visits, stack, order)
    for _ in range(_MOST_SWEEPS):
        if changed.any():
            _spread(table.operands, order, len(table), sketches, changed)
    return sketches, total / BLOCK


def _ones(planes: Words) -> Indices:
    counts: Indices = np.bitwise_count(planes).sum(axis=-1, dtype=np.int64)
    return counts


def _families(sketches: Words, steps: Indices, slack: float) -> Indices:
    """Number the families of faults whose cones are alike, and return each fault's number.

    The largest cone that is left founds a family. Another joins it if they differ by at most
    `_LIKENESS` of its size, plus `slack` samples.
    """
    # Few sketches are distinct, and hashes find those faster than sorting whole planes does.
    keys = random_words(0, "families", 2 * WORDS)
    hashes = np.einsum("ij,j->i", sketches.view(np.uint32), keys, dtype=np.uint64)
    _, first, distinct_of = np.unique(hashes[steps], return_index=True, return_inverse=True)
    distinct = sketches[steps[first]]
    family_of, waiting = np.zeros(len(first), np.int64), np.argsort(-_ones(distinct), kind="stable")
    while len(waiting):
        founder = distinct[waiting[0]]
        alike = _ones(distinct[waiting] ^ founder) <= _LIKENESS * _ones(founder) + slack
        waiting = waiting[~alike]
        family_of[waiting] += 1
    return family_of[distinct_of]


@dataclass
class _Group:
    faults: Indices
    sketch: Words  # of the union of their cones


def _cost(samples: Indices, faults: Indices | int, set_up: float) -> NDArray[np.float64]:
    """Estimate the time of batches with these sizes of sketch, and these numbers of faults."""
    lanes = faults + -faults % LANE_STEP
    return np.asarray((samples + set_up) * (lanes + _DECODING_LANES), np.float64)


def _merged(groups: list[_Group], most: int, set_up: float, limit: float) -> list[_Group]:
    """Merge each group into the one of a smaller cone with which it saves the largest share.

    A merged group has at most `most` faults, and must cost less than `limit` times its parts.
    """
    merged: list[_Group] = []
    sketches, sizes = np.zeros((len(groups), WORDS), np.uint64), np.zeros(len(groups), np.int64)
    for group in sorted(groups, key=lambda group: _ones(group.sketch).item()):
        size = len(group.faults)
        fitting = np.flatnonzero(sizes[: len(merged)] + size <= most)
        apart = _cost(_ones(sketches[fitting]), sizes[fitting], set_up)
        apart += _cost(_ones(group.sketch), size, set_up)
        ratios = (
            _cost(_ones(sketches[fitting] | group.sketch), sizes[fitting] + size, set_up) / apart
        )
        if ratios.min(initial=limit) < limit:
            best = fitting[ratios.argmin()]
            faults = np.append(merged[best].faults, group.faults)
            merged[best] = _Group(faults, merged[best].sketch | group.sketch)
        else:
            best = len(merged)
            merged.append(group)
        sketches[best], sizes[best] = merged[best].sketch, len(merged[best].faults)
    return merged


def group_by_cone(table: StepTable, steps: Indices, most: int) -> list[Indices]:
    """Split faults into batches that are cheap to simulate.

    Faults with like cones are gathered first, and cut into groups of `LANE_STEP`. Groups are then
    merged wherever that saves time. Merging single faults by their cost would not do, because each
    would take a spare lane beside a far larger cone before it would start a batch of its own.

    Args:
        table: The netlist's steps.
        steps: The step that each fault changes.
        most: The most faults that a batch may have, a multiple of `LANE_STEP`.

    Returns:
        Each batch's faults, as indices into `steps`, in the order of their steps. The batches with
        the largest cones come first, so that the cores finish at about the same time.
    """
    sketches, steps_per_sample = _sketches(table)
    set_up = _BATCH_STEPS / steps_per_sample
    family_of = _families(sketches, steps, _LIKENESS * set_up)
    ordered = np.lexsort((steps, family_of))
    groups = [
        _Group(faults, np.bitwise_or.reduce(sketches[steps[faults]]))
        for family in np.split(ordered, np.flatnonzero(np.diff(family_of[ordered])) + 1)
        for faults in np.split(family, range(LANE_STEP, len(family), LANE_STEP))
    ]
    for limit in _MERGE_LIMITS:
        groups = _merged(groups, most, set_up, limit)
    groups.sort(key=lambda group: -_ones(group.sketch))
    return [group.faults[np.argsort(steps[group.faults], kind="stable")] for group in groups]
