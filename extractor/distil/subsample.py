"""Kernel code that keeps a uniform sample of at most SUBSAMPLE wrong results for each fault.

Every result gets a random *level* from the seed and its position, and has a chance of `2**-l` of
reaching level `l`. Each fault also has a level, which starts at 0, and it keeps the wrong results
that reach that level. Whenever they are too many, the fault's level rises and about half of them
are dropped. So the sample does not depend on the order in which results arrive. `reduction.py`
includes this code in its kernel.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import WORDS

SUBSAMPLE = 128

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel


class Sample(NamedTuple, Generic[A, V]):
    """Every fault's sample. An entry is | its level | the fault-free result | the XOR mask |."""

    fields: V  # the words in an entry; a wide mask takes several
    levels: A  # (faults,): the level that a result must reach to be kept
    sizes: A  # (faults,): how many entries are in use
    entries: A  # (faults, 2 * SUBSAMPLE, fields), with room to add entries before any are dropped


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
        lanes: The plane that marks its wrong results.
        level_planes: For each level, the plane of lanes that reach it. The last are all zeros.
        describe: Called as `describe(entry, word, lane)` to emit the code that fills in an entry,
            from the word after its level. The entry's mask starts as 0.
    """
    level, size, fields = sample.levels + fault, sample.sizes + fault, sample.fields
    fault_entries, planes = (
        sample.entries + fault * fields * (2 * SUBSAMPLE),
        level_planes.vectors(WORDS),
    )

    def drop_below_level() -> None:
        old_size = size[0]
        size[0] = 0
        with flow.each(old_size) as index:
            with flow.each(fields) as field:
                fault_entries[size[0] * fields + field] = fault_entries[index * fields + field]
            size[0] += (fault_entries[index * fields] >= level[0]).choose(1, 0)

    with flow.when((lanes & planes[level[0]]).any()):
        old_level = level[0]
        with flow.repeat_while(lambda: (lanes & planes[level[0]]).ones() > SUBSAMPLE):
            level[0] += 1
        taken = flow.variable(lanes & planes[level[0]], WORDS)
        with (
            flow.each_set_bit(taken[0].nonzero_words()) as word,
            flow.each_set_bit(taken.words()[word]) as lane,
        ):
            entry = fault_entries + size[0] * fields
            with flow.each(fields, start=2) as field:
                entry[field] = 0
            entry[0] = level[0]
            with flow.repeat_while(
                lambda: (level_planes[(entry[0] + 1) * WORDS + word] >> lane & 1) > 0
            ):
                entry[0] += 1
            describe(entry + 1, word, lane)
            size[0] += 1
        with flow.when(level[0] > old_level):
            drop_below_level()
        with flow.repeat_while(lambda: size[0] > SUBSAMPLE):
            level[0] += 1
            drop_below_level()
