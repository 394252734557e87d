"""Kernel code that keeps a uniform sample of at most SUBSAMPLE wrong results for each fault.

The plane `reaches[l]` marks a random 2**-l of the vectors, within `reaches[l - 1]`. A fault keeps
the wrong results that reach its level, and the level rises until they fit, so the sample does not
depend on the order of arrival.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import WORDS

SUBSAMPLE = 128

A = TypeVar("A")
V = TypeVar("V")


class Sample(NamedTuple, Generic[A, V]):
    fields: V  # words in an entry: the level that it reaches, the right result, then the mask
    levels: A  # (faults,)
    sizes: A  # (faults,)
    entries: A  # (faults, 2 * SUBSAMPLE, fields)


def add_to_sample(
    flow: Flow,
    sample: Sample[Array, Value],
    fault: Value,
    lanes: Value,
    reaches: Array,
    describe: Callable[[Array, Value, Value], None],
) -> None:
    """Offer the wrong results in the plane `lanes`. `describe(fields, word, lane)` fills in an
    entry after its level, where the mask starts as 0."""
    level, size, fields = sample.levels + fault, sample.sizes + fault, sample.fields
    kept, planes = sample.entries + fault * fields * (2 * SUBSAMPLE), reaches.vectors(WORDS)

    def drop_below_level() -> None:
        held = size[0]
        size[0] = 0
        with flow.each(held) as index:
            with flow.each(fields) as field:
                kept[size[0] * fields + field] = kept[index * fields + field]
            size[0] += (kept[index * fields] >= level[0]).choose(1, 0)

    with flow.when((lanes & planes[level[0]]).any()):
        floor = level[0]
        with flow.repeat_while(lambda: (lanes & planes[level[0]]).ones() > SUBSAMPLE):
            level[0] += 1
        taken = flow.variable(lanes & planes[level[0]], WORDS)
        with (
            flow.each_set_bit(taken[0].nonzero_words()) as word,
            flow.each_set_bit(taken.words()[word]) as lane,
        ):
            entry = kept + size[0] * fields
            with flow.each(fields, start=2) as field:
                entry[field] = 0
            entry[0] = level[0]
            with flow.repeat_while(
                lambda: (reaches[(entry[0] + 1) * WORDS + word] >> lane & 1) > 0
            ):
                entry[0] += 1
            describe(entry + 1, word, lane)
            size[0] += 1
        with flow.when(level[0] > floor):
            drop_below_level()
        with flow.repeat_while(lambda: size[0] > SUBSAMPLE):
            level[0] += 1
            drop_below_level()
