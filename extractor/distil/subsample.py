"""Kernel code that keeps a uniform sample of at most SUBSAMPLE wrong results for each fault.

Every result gets a random *level*, which depends only on the seed and the result's position. Half
of all results have a level of at least 1, a quarter at least 2, and so on. Each fault has a
*threshold*, which starts at 0, and keeps the wrong results whose level is at least that. Whenever
they are too many, the threshold rises by one and about half of them are dropped. So the sample does
not depend on the order in which results arrive.

`reduction.py` includes this code in its kernel. Results arrive one block of input vectors at a
time. A *plane* is an array of 64-bit words with one bit (a *lane*) for each vector of the block.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import WORDS

SUBSAMPLE = 128
_LEAST_FIELDS = 3  # Most entries have just these, so they are written without a loop.

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel


class Sample(NamedTuple, Generic[A, V]):
    """Every fault's sample.

    An entry describes one wrong result, in 64-bit *fields*: the result's level, its fault-free
    value, and then its XOR mask (the bits that flipped).
    """

    fields: V  # the fields in an entry; a mask of more than 64 bits takes several
    levels: A  # (faults,): each fault's threshold, the lowest level that it keeps
    sizes: A  # (faults,): how many entries are in use
    entries: A  # (faults, SUBSAMPLE, fields)


def add_to_sample(
    flow: Flow,
    sample: Sample[Array, Value],
    fault: Value,
    lanes: Value,
    level_planes: Array,
    describe: Callable[[Array, Value, Value], None],
) -> None:
    """Emit the code that offers one block's wrong results to a fault's sample.

    Args:
        flow: The kernel that is being written.
        sample: The samples of all faults.
        fault: The index of the fault.
        lanes: The plane that marks the fault's wrong results.
        level_planes: Plane `l` marks the results whose level is at least `l`. The planes for the
            highest levels must be all zeros, so that the loops that count upwards end.
        describe: Called as `describe(entry, word, lane)` to emit the code that fills in a result's
            entry, in which the mask's fields start as 0. The result is the one at bit `lane` of
            word `word` in `lanes`.
    """
    level, size, fields = sample.levels + fault, sample.sizes + fault, sample.fields
    fault_entries, planes = sample.entries + fault * fields * SUBSAMPLE, level_planes.vectors(WORDS)

    def drop_below_level() -> None:
        kept, threshold = flow.variable(0), level[0]
        with flow.each(size[0]) as index:
            source, target = fault_entries + index * fields, fault_entries + kept[0] * fields
            kept[0] += (source[0] >= threshold).choose(1, 0)
            for field in range(_LEAST_FIELDS):
                target[field] = source[field]
            with flow.each(fields, start=_LEAST_FIELDS) as extra:
                target[extra] = source[extra]
        size[0] = kept[0]

    with flow.when((lanes & planes[level[0]]).any()):
        # Room is made first, so that no entry is filled in only to be dropped.
        with flow.repeat_while(lambda: size[0] + (lanes & planes[level[0]]).ones() > SUBSAMPLE):
            level[0] += 1
            drop_below_level()
        taken = flow.variable(lanes & planes[level[0]], WORDS)
        with (
            flow.each_set_bit(taken[0].nonzero_words()) as word,
            flow.each_set_bit(taken.words()[word]) as lane,
        ):
            entry = fault_entries + size[0] * fields
            entry[2] = 0
            with flow.each(fields, start=_LEAST_FIELDS) as extra:
                entry[extra] = 0
            describe(entry, word, lane)
            size[0] += 1
