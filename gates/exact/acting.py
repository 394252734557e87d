"""In which of a matmul's operations a fault acts.

An *operation* is one step of one dot product: a multiply-add, or a tensor core's block of them. A
permanent fault acts in all of its unit's operations, unless it is marginal. A transient fault acts
in one.

The dot products are numbered, and so are the steps of each. Whether a marginal defect acts in an
operation depends only on those two numbers and on a key. The kernels draw the operations as they
go, through `draw_marks`, and `marks` gives the same draws to other code.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import split_mix
from stuckat.gates.exact.tiling import Indices
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value

WORD_STEPS = 64  # a word of marks has a bit for each of this many steps

_EVERY, _DUTY, _ONCE = range(3)
_AT_ONCE = 4  # how many dot products `_mark` draws side by side
_IN_A_TASK = 1024  # and how many a thread takes at a time


class Duty(NamedTuple):
    """A marginal defect, which acts in each operation independently with the same chance.

    Attributes:
        chance: That chance, above 0 and at most 1.
        key: 64 random bits, which decide the operations. The number of threads, the width of the
            CPU's registers and the choice of kernel do not.
    """

    chance: float
    key: int


class Once(NamedTuple):
    """A fault that acts in one operation, numbered from 0, or in none if the number is -1."""

    operation: int


Acting = Duty | Once | None  # None stands for every operation.


class Draw(NamedTuple):
    """An `Acting`, as the arguments of a kernel."""

    kind: Any
    key: Any  # a duty's key, or the number of the one dot product
    value: Any  # a duty's chance in units of 2**-64, or the one step

    @classmethod
    def of(cls, acting: Acting, steps: int) -> "Draw":
        """Describe how a fault acts in dot products of `steps` steps."""
        if isinstance(acting, Once):
            number, step = divmod(acting.operation, max(steps, 1))
            return cls(_ONCE, number % 2**63, step)
        if acting is None or acting.chance == 1:
            return ALWAYS
        assert 0 < acting.chance < 1, acting
        return cls(_DUTY, acting.key, math.ceil(math.ldexp(acting.chance, 64)))

    @property
    def is_intermittent(self) -> Any:
        """Whether the fault is idle in some operations."""
        return self.kind > _EVERY


ALWAYS = Draw(_EVERY, 0, 0)


def _generator(flow: Flow, key: Any, numbers: Value, word: Value) -> Callable[[], Value]:
    """Seed xoroshiro128+ for one word of each dot product, and return what emits its next output.

    It takes half the time of SplitMix64, whose 64-bit multiplications AVX2 lacks.
    """
    size = numbers.ir.type.count
    keys = (split_mix(word * 2 + half, key).broadcast(size) for half in (1, 2))
    left, right = (flow.variable(split_mix(numbers, key), size) for key in keys)

    def rotated(words: Value, places: int) -> Value:
        return words << places | words >> 64 - places

    def next_output() -> Value:
        output, mixed = left[0] + right[0], left[0] ^ right[0]
        left[0], right[0] = rotated(left[0], 24) ^ mixed ^ mixed << 16, rotated(mixed, 37)
        return output

    return next_output


def draw_marks(flow: Flow, draw: Draw, numbers: Value, word: Value, steps: Value) -> Value:
    """Emit code that marks the steps in which an intermittent fault acts, for some dot products.

    Args:
        flow: The kernel that is being written.
        draw: How the fault acts.
        numbers: A vector of the dot products' numbers.
        word: Which WORD_STEPS steps to mark. The first of them must be below `steps`.
        steps: The steps in a dot product.

    Returns:
        A vector with a word for each dot product, whose lowest bit is the earliest step.
    """
    size = numbers.ir.type.count
    marked = flow.variable(0, size)
    for kind in flow.cases(draw.kind, (_DUTY, _ONCE)):
        if kind == _ONCE:
            bit = flow.word(1) << draw.value % WORD_STEPS
            bit = (draw.value // WORD_STEPS).equals(word).choose(bit, 0)
            is_hit = numbers.equals(draw.key.broadcast(size))
            marked[0] = is_hit.choose(bit.broadcast(size), marked[0])
            continue
        # Each step has a random 64-bit fraction, and is marked if that is below the chance. The
        # steps are compared all at once, from the highest place down. Each place decides half of
        # those that are left, so only about nine places have to be drawn, whatever the chance.
        next_place = _generator(flow, draw.key, numbers, word)
        count = (steps - word * WORD_STEPS).at_most(WORD_STEPS)
        wanted = flow.word(2**WORD_STEPS - 1) >> flow.word(WORD_STEPS) - count
        undecided = flow.variable(wanted.broadcast(size), size)
        places = flow.variable(draw.value)
        with flow.repeat_while(lambda: undecided[0].any() & (places[0] > 0)):  # noqa: B023
            ours = next_place()
            theirs = (flow.word(0) - (places[0] >> 63)).broadcast(size)
            marked[0] |= undecided[0] & theirs & ~ours
            undecided[0] &= ~(ours ^ theirs)
            places[0] <<= 1
    return marked[0]


@Kernel
def _mark(
    flow: Flow, draw: Draw, numbers: Array, count: Value, steps: Value, stride: Value, words: Array
) -> None:
    """OR word `w` of dot product `i` into `words[1 + w * stride + i]`. `words[0]` counts tasks."""
    with flow.each_shared(words, (count + _IN_A_TASK - 1) // _IN_A_TASK) as task:
        size = (count - task * _IN_A_TASK).at_most(_IN_A_TASK)
        with flow.each((size + _AT_ONCE - 1) // _AT_ONCE) as group:
            first = task * _IN_A_TASK + group * _AT_ONCE
            ours = flow.vector([numbers[(first + i).at_most(count - 1)] for i in range(_AT_ONCE)])
            with flow.each((steps + WORD_STEPS - 1) // WORD_STEPS) as word:
                target = (words + (word * stride + first + 1)).vectors(_AT_ONCE)
                target[0] |= draw_marks(flow, draw, ours, word, steps)


def marks(acting: Acting, numbers: Indices, steps: int) -> NDArray[np.bool_]:
    """Mark the operations in which a fault acts, as (dot products, steps).

    Args:
        acting: How the fault acts. Operation `n` of a `Once` is step `n % steps` of the dot product
            whose number is `n // steps`.
        numbers: The numbers of the dot products.
        steps: The steps in each.
    """
    draw, count = Draw.of(acting, steps), len(numbers)
    if not draw.is_intermittent:
        return np.ones((count, steps), bool)
    shape = -(-steps // WORD_STEPS), count + -count % _AT_ONCE
    words = np.zeros(1 + math.prod(shape), np.uint64)
    _mark(draw, np.ascontiguousarray(numbers, np.int64), count, steps, shape[1], words)
    packed = np.ascontiguousarray(words[1:].reshape(shape).T[:count]).view(np.uint8)
    return np.unpackbits(packed, axis=1, count=steps, bitorder="little").view(bool)


def hit(acting: Acting, numbers: Indices, steps: int, threads: int = 1) -> Indices:
    """List the indices of the `numbers` that have any of the `marks`, without storing those."""
    draw, count = Draw.of(acting, steps), len(numbers)
    if not (draw.is_intermittent and steps):
        return np.arange(count if steps else 0)
    if draw.kind == _ONCE:
        return np.asarray(numbers == draw.key).nonzero()[0]
    words, team = np.zeros(count + _AT_ONCE, np.uint64), min(threads, count // _IN_A_TASK)
    _mark.on_threads(team, draw, np.ascontiguousarray(numbers, np.int64), count, steps, 0, words)
    return words[1 : count + 1].nonzero()[0]
