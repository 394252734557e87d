"""The loops that reduce a block of responses while it is still bit-sliced.

In all of them, fault `f` is `active[f] & planes[group_of[f]]`, and a plane is WORDS words.
"""

import functools
import operator

from stuckat.gates.bits import WORDS
from stuckat.gates.jit import Array, Flow, Kernel, Value

SUBSAMPLE = 128
LEVELS = 48
ENTRY = 3  # a subsample entry: level, right result, mask


def _masked(plane: Array, active: list[Value]) -> list[Value]:
    return [word & mask for word, mask in zip(plane.vectors(WORDS), active, strict=True)]


def _total(vectors: list[Value]) -> Value:
    summed: Value = functools.reduce(operator.add, vectors)
    return summed.total()


def _ones(vectors: list[Value]) -> Value:
    return _total([vector.popcount() for vector in vectors])


@Kernel
def count_planes(
    flow: Flow,
    faults: Value,
    group_of: Array,
    active: Array,
    planes: Array,
    size: Value,
    counts: Array,
) -> None:
    """Add each fault's set bits in `planes`, (groups, size), to `counts`, (faults, size)."""
    with flow.each(faults) as fault:
        mask = (active + fault * WORDS).vectors(WORDS)
        group = planes + group_of[fault] * size * WORDS
        with flow.each(size) as plane:
            counts[fault * size + plane] += _ones(_masked(group + plane * WORDS, mask))


@Kernel
def hash_planes(
    flow: Flow,
    faults: Value,
    group_of: Array,
    active: Array,
    planes: Array,
    size: Value,
    keys: Array,
    hashes: Array,
) -> None:
    """Add a multilinear hash of each fault's planes to `hashes`; `keys` is (size, 2, WORDS).

    A word's upper half gets a key of its own, since a product forgets most of it.
    """
    with flow.each(faults) as fault:
        mask = (active + fault * WORDS).vectors(WORDS)
        group = planes + group_of[fault] * size * WORDS
        with flow.each(size) as plane:
            words = _masked(group + plane * WORDS, mask)
            low, high = ((keys + (plane * 2 + half) * WORDS).vectors(WORDS) for half in (0, 1))
            terms = zip(words, low, high, strict=True)
            hashes[fault] += _total([word * one + (word >> 32) * two for word, one, two in terms])


@Kernel
def subsample(
    flow: Flow,
    faults: Value,
    group_of: Array,
    active: Array,
    flips: Array,
    golden: Array,
    width: Value,
    wrong: Array,
    wrong_stride: Value,
    reaches: Array,
    state: Array,
    entries: Array,
) -> None:
    """Keep a uniform sample of at most SUBSAMPLE wrong results for each fault.

    `reaches[l]` marks a random 2**-l of the vectors, within `reaches[l - 1]`. A fault keeps the
    wrong results that reach its level, and the level rises until they fit, so the sample does not
    depend on the order of arrival. `state` is (faults, 2): level and size. `entries` is (faults,
    2 * SUBSAMPLE, ENTRY).
    """
    with flow.each(faults) as fault:
        group = group_of[fault]
        mask, marked = active + fault * WORDS, wrong + group * wrong_stride
        level, size = state + fault * 2, state + fault * 2 + 1
        kept = entries + fault * (2 * SUBSAMPLE * ENTRY)
        candidates = _masked(marked, mask.vectors(WORDS))
        floor = level[0]
        with flow.repeat_while(
            lambda: _ones(_masked(reaches + level[0] * WORDS, candidates)) > SUBSAMPLE
        ):
            level[0] += 1

        with flow.each(WORDS) as word:
            pending = flow.variable(mask[word] & marked[word] & reaches[level[0] * WORDS + word])
            with flow.repeat_while(lambda: pending[0] > 0):
                lane = pending[0].trailing_zeros()
                pending[0] &= pending[0] - 1
                reached = flow.variable(level[0])
                with flow.repeat_while(
                    lambda: (reaches[(reached[0] + 1) * WORDS + word] >> lane & 1) > 0
                ):
                    reached[0] += 1
                right, flipped = flow.variable(0), flow.variable(0)
                with flow.each(width) as bit:
                    right[0] |= (golden[bit * WORDS + word] >> lane & 1) << bit
                    flipped[0] |= (flips[(group * width + bit) * WORDS + word] >> lane & 1) << bit
                for at, value in enumerate((reached, right, flipped)):
                    kept[size[0] * ENTRY + at] = value[0]
                size[0] += 1

        def drop_below_level() -> None:
            held = size[0]
            size[0] = 0
            with flow.each(held) as index:
                entry = [kept[index * ENTRY + at] for at in range(ENTRY)]
                with flow.when(entry[0] >= level[0]):
                    for at, field in enumerate(entry):
                        kept[size[0] * ENTRY + at] = field
                    size[0] += 1

        with flow.when(level[0] > floor):
            drop_below_level()
        with flow.repeat_while(lambda: size[0] > SUBSAMPLE):
            level[0] += 1
            drop_below_level()
