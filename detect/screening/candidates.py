"""Dot products from which screening vectors are chosen.

Each has a style: its scale, its spread of exponents, its kind of mantissas. It is built a product
at a time beside the healthy unit's running sum, so that a product can be placed relative to that
sum, or steer it. Most end by steering it to zero, which leaves only a fault's error; some end on a
tie of the result's type, where the lowest bit of the accumulator decides the rounding.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.vectors import (
    ROTA,
    Arithmetic,
    Indices,
    Marks,
    Patterns,
    Values,
    Vectors,
)
from stuckat.gates.simulate.bits import BLOCK


class _Draws:
    """Random numbers: one for each vector, or with `each`, (length, vectors)."""

    def __init__(self, seed: int, purpose: str, length: int) -> None:
        self._seed, self._purpose, self._calls = seed, purpose, itertools.count()
        self.length = length

    def bits(self, *, each: bool = False) -> Indices:
        purpose, count = f"{self._purpose}/{next(self._calls)}", BLOCK * self.length**each
        words = (random_words(self._seed, purpose, count) >> np.uint64(32)).astype(np.int64)
        return words.reshape(-1, BLOCK) if each else words

    def between(self, low: Indices | int, high: Indices | int, *, each: bool = False) -> Indices:
        return low + (self.bits(each=each) * (high - low + 1) >> 32)

    def one_of(self, *choices: int) -> Indices:
        return np.array(choices)[self.between(0, len(choices) - 1)]

    def chance(self, percents: Sequence[int], *, each: bool = False) -> Marks:
        """Each vector first takes one of the chances."""
        return self.between(0, 99, each=each) < self.one_of(*percents)


def _significands(draws: _Draws, fmt: Format, kind: Indices, kept: Indices) -> Values:
    """Give numbers from 1 up to 2. Carry chains need runs of ones, and sticky bits lone ones."""
    x, y, z = (draws.bits(each=True) for _ in range(3))
    low, high = (1 << draws.between(0, fmt.man_bits, each=True) for _ in range(2))
    kinds = [x, x & y & z, x | y | z, (low - 1) ^ (high - 1), low, -1 ^ low, -low, x | y]
    mixed = np.where(kind < len(kinds), kind, draws.between(0, len(kinds) - 1, each=True))
    mantissas = np.choose(mixed, kinds) & (1 << fmt.man_bits) - (1 << fmt.man_bits - kept)
    significands: Values = 1 + mantissas / (1 << fmt.man_bits)
    return significands


def _exponents(values: Values) -> Indices:
    return np.frexp(values)[1].astype(np.int64) - 1


def _product_range(unit: Arithmetic) -> tuple[int, int]:
    """Give the exponents between which a product is of use."""
    fmt, accumulator = unit.operand, unit.accumulator
    low = max(2 * (1 - fmt.bias - fmt.man_bits), -accumulator.bias - accumulator.man_bits - 4)
    return low, min(2 * int(np.log2(fmt.largest)), int(np.log2(accumulator.largest)))


@dataclass(frozen=True, slots=True, kw_only=True)
class _Plan:
    """What each product is to be, as (length, vectors). Later fields overrule earlier ones."""

    exponents: Indices
    left: Values  # the factors' significands, with signs
    right: Values
    split: Indices  # from 0 to 2**32: where the first factor's exponent lies in its range
    deeper: Indices  # how far that range extends into the subnormals
    relative: Marks  # its exponent is the running sum's, plus `distance`
    distance: Indices
    steered: Marks  # it takes the sum to zero, or with `to_power` to the next power of two
    to_power: Marks  # (vectors,)
    absent: Marks  # it is zero
    ending: Marks  # it takes the sum to zero, or with `on_tie` to a tie plus `offsets`
    on_tie: Marks  # (vectors,)
    offsets: Values  # (vectors,)


def _plan(draws: _Draws, unit: Arithmetic, *, exact: bool) -> _Plan:
    fmt, length, sum_bits = unit.operand, unit.length, unit.accumulator.man_bits + 1
    place, (low, high) = np.arange(length)[:, np.newaxis], _product_range(unit)
    edge = min((high - low) // 3, 40)
    ranges = [(low, high), (low, low + edge), (high - edge, high), (max(low, -12), min(high, 12))]
    base = np.choose(draws.one_of(0, 0, 1, 2, 2, 3, 3), [draws.between(*each) for each in ranges])
    if exact:  # a product has only the bits that lie within reach of the largest sum
        room = np.maximum(unit.sure_bits - draws.between(2, 7), 0)
        below = draws.between(0, room // draws.one_of(1, 1, 2, 8), each=True)
        first = np.minimum(draws.between(0, room - below, each=True), fmt.man_bits)
        kept = [first, np.minimum(room - below - first, fmt.man_bits)]
    else:
        spread = draws.one_of(0, 1, 2, 3, 5, 8, 12, 18, 28, 40, high - low)
        below = draws.between(0, spread, each=True)
        below += draws.one_of(0, 0, 0, 8, 24, 64) * place // length
        kept = [np.where(draws.chance([25]), draws.between(0, fmt.man_bits), fmt.man_bits)] * 2
    kind = draws.one_of(0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 8)
    left, right = (_significands(draws, fmt, kind, each) for each in kept)
    absent = draws.chance([0, 0, 0, 10, 50, 75, 90], each=True)
    reach = draws.one_of(2, sum_bits // 2, sum_bits + 3, sum_bits + 3, 2 * sum_bits + 8)

    pieces = -(-sum_bits // (fmt.man_bits + 2)) + 1  # products that can cancel any sum
    period = np.maximum(draws.between(2, 4 * pieces), unit.products * draws.one_of(0, 1))
    steered = draws.chance([0, 0, 10, 30], each=True)
    steered |= (length - 1 - place) % period < draws.between(1, pieces) * draws.chance([50])
    hidden_bits = unit.accumulator.man_bits - unit.result.man_bits
    tail = draws.one_of(0, pieces, pieces, *[max(pieces, unit.products)] * 2)
    ending = place >= length - tail * draws.chance([100 if hidden_bits > 0 else 30])
    left = np.where(ending | steered & (draws.chance([50]) | exact), 1.0, left)
    return _Plan(
        exponents=base - below,
        left=np.where(draws.chance([50], each=True), -left, left),
        right=np.where(draws.chance([0, 10, 50, 50, 50, 90, 100], each=True), -right, right),
        split=np.where(draws.chance([0, 0, 10, 50], each=True), 0, draws.bits(each=True)),
        deeper=draws.between(0, fmt.man_bits, each=True)
        * (draws.chance([25 * (not exact)]) & ~ending),
        relative=draws.chance([0] if exact else [0, 0, 20, 50, 100], each=True),
        distance=draws.between(-reach, reach // draws.one_of(1, 2, 8, 100), each=True),
        steered=steered,
        to_power=draws.chance([0, 0, 50, 100]),
        absent=absent | (place < draws.between(0, length - 2) * draws.chance([40])),
        ending=ending,
        on_tie=draws.chance([20 * (not exact)]),
        offsets=np.ldexp(draws.one_of(0, 1, 1, -1), -draws.between(2, max(2, hidden_bits))),
    )


def _near_tie(sums: Values, result: Format, offsets: Values) -> Values:
    """Move sums to half-way between two results, plus `offsets` of the distance between those."""
    place = np.ldexp(1.0, np.maximum(_exponents(sums), 1 - result.bias) - result.man_bits)
    ties: Values = (np.floor(sums / place) + 0.5 + offsets) * place
    return ties


def _factors(
    fmt: Format, products: Values, significands: Values, split: Indices, deeper: Indices
) -> tuple[Patterns, Patterns]:
    """Give factors of nearly these products. The first has the given significands."""
    low, high, exponents = 1 - fmt.bias, fmt.bias, _exponents(products)
    least = np.clip(exponents - high, low - deeper, high)
    most = np.clip(exponents - low, low - fmt.man_bits, high)
    least = np.minimum(least, most)
    first = fmt.encode(np.ldexp(significands, least + (split * (most - least + 1) >> 32)))
    return first.astype(np.uint32), fmt.encode(products / fmt.decode(first)).astype(np.uint32)


def candidates(circuit: Circuit, seed: int, block: int, *, exact: bool = False) -> Vectors:
    """Give one of an endless series of blocks. With `exact`, many sums need no rounding."""
    unit, fmt = circuit.arithmetic, circuit.arithmetic.operand
    draws = _Draws(seed, f"screening {block} {exact}", unit.length)
    plan, limits = _plan(draws, unit, exact=exact), _product_range(unit)
    shuffle = draws.bits(each=True)  # within a step, so that every multiplier has every part
    swapped = draws.chance([50], each=True)
    a, b = np.zeros((2, unit.length, BLOCK), np.uint32)
    sums, goal = np.zeros(BLOCK, np.uint32), np.zeros(BLOCK)
    for start in range(0, unit.length, unit.products):
        running, step = unit.accumulator.decode(sums), slice(start, start + unit.products)
        running = np.where(np.isfinite(running), running, 0)
        for at in range(start, step.stop):
            own, started = _exponents(running), running != 0
            exponents = np.where(
                plan.relative[at] & started, own + plan.distance[at], plan.exponents[at]
            )
            products = np.ldexp(plan.right[at] * np.abs(plan.left[at]), np.clip(exponents, *limits))
            power = np.sign(running) * np.ldexp(1.0 * plan.to_power, own + 1)
            products = np.where(plan.steered[at] & started, power - running, products)
            tie = _near_tie(running, unit.result, plan.offsets)
            goal = np.where(plan.on_tie & plan.ending[at] & ~plan.ending[at - 1], tie, goal)
            products = np.where(plan.ending[at], goal - running, products * ~plan.absent[at])
            x, y = _factors(fmt, products, plan.left[at], plan.split[at], plan.deeper[at])
            a[at], b[at] = np.where(swapped[at], (y, x), (x, y))
            running = running + fmt.decode(x) * fmt.decode(y)
        order = shuffle[step].argsort(axis=0, kind="stable")
        a[step], b[step] = (np.take_along_axis(each[step], order, axis=0) for each in (a, b))
        sums = circuit.step(a[step].T, b[step].T, sums)

    specials = fmt.encode_keeping_inf(np.array([np.inf, -np.inf, np.nan, fmt.largest]))
    for side in (a, b):
        (lanes,) = draws.chance([2]).nonzero()
        places = draws.between(0, unit.length - 1)[lanes]
        side[places, lanes] = specials[draws.between(0, len(specials) - 1)[lanes]]
    return Vectors.alone(a.T, b.T)


def _rota(unit: Arithmetic, terms: Values) -> Vectors:
    """One row's sum is `terms[1] - 2 * terms[0]`, and the others' `2 * terms[0] + terms[2]`."""
    roots = np.ldexp(1.0, _exponents(terms) // 2)
    a, b = np.zeros((2, ROTA, unit.length))
    a[:, :3] = np.array([(-2, 1, 0), *[(2, 0, 1)] * (ROTA - 1)]) * terms / roots
    b[:, :3] = roots
    left, right = (unit.operand.encode(each).astype(np.uint32) for each in (a, b))
    return Vectors(a=left, b=right, below=np.add(*np.indices((ROTA, ROTA))) % ROTA)


def rotas(unit: Arithmetic) -> Vectors:
    """Give vectors for faults that mix one row's sums into another's, which equal rows would hide.

    In each rota, one row in turn has a sum whose bits are set where its neighbours' are clear. The
    first has known results. In the second, the neighbours' sums are ties, so that low bits count.
    """
    last = 2.0 ** -min(unit.result.man_bits, unit.sure_bits - 2)
    tie = 2.0**-unit.result.man_bits
    scale = 2.0**6 if unit.operand.width == 8 else 1.0  # or E4M3 could not spell the lowest bit
    sums = np.array([1, last, 0]), np.array([1, 2.0**-23, tie]) * scale
    return Vectors.joined([_rota(unit, terms) for terms in sums])
