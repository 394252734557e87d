"""Generate the random dot products from which `selection.py` chooses the screening vectors.

A vector is the pair of operands of one dot product. Screening runs a few such vectors on a device,
to expose faults in the device's multiply-add units.

Uniformly random operands seldom reach a carry chain, a sticky bit or a subnormal. So each candidate
draws a style of its own: a scale, a spread of exponents, and a kind of mantissa. A candidate is
built one product at a time, while a simulation of the healthy unit keeps the running sum. So a
product can be sized relative to that sum, or can *steer* the sum to a chosen value.

A matmul's result hides the accumulator's low bits. So most candidates end by steering the sum to
zero, which leaves only a fault's error. Some end on a rounding tie of the result's format, where
the lowest bit of the accumulator decides the result.

Random numbers depend on the order in which they are drawn here. Changing that order changes the
vectors, and so needs a new `_VERSION` in `dictionary.py`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.vectors import (
    ROTATION_ROWS,
    Arithmetic,
    Indices,
    Marks,
    Patterns,
    Values,
    Vectors,
)
from stuckat.gates.simulate.bits import BLOCK


class _Draws:
    """Seeded random numbers for one block of candidates.

    Each method returns one number for each vector, of shape (vectors,). With `per_product`, it
    returns one for each product of each vector, of shape (length, vectors).
    """

    def __init__(self, seed: int, purpose: str, length: int) -> None:
        self._seed, self._purpose, self._calls = seed, purpose, itertools.count()
        self.length = length

    def bits(self, *, per_product: bool = False) -> Indices:
        """Draw 32 random bits."""
        purpose = f"{self._purpose}/{next(self._calls)}"
        count = BLOCK * self.length if per_product else BLOCK
        words = (random_words(self._seed, purpose, count) >> np.uint64(32)).astype(np.int64)
        return words.reshape(-1, BLOCK) if per_product else words

    def between(
        self, low: Indices | int, high: Indices | int, *, per_product: bool = False
    ) -> Indices:
        """Draw whole numbers from `low` to `high`, both included."""
        return low + (self.bits(per_product=per_product) * (high - low + 1) >> 32)

    def one_of(self, *choices: int) -> Indices:
        """Draw one of `choices` for each vector. A choice that is repeated is more likely."""
        return np.array(choices)[self.between(0, len(choices) - 1)]

    def chance(self, percents: Sequence[int], *, per_product: bool = False) -> Marks:
        """Draw booleans. Each vector first picks its chance of True from `percents`."""
        return self.between(0, 99, per_product=per_product) < self.one_of(*percents)


def _significands(draws: _Draws, fmt: Format, kind: Indices, bits_used: Indices) -> Values:
    """Draw a significand from 1 up to 2 for each product, of shape (length, vectors).

    Args:
        draws: The source of random numbers.
        fmt: The operands' format.
        kind: For each vector, an index into the list `patterns` below, or 8 to mix all the
            patterns.
        bits_used: How many of the mantissa's leading bits may be set.
    """
    x, y, z = (draws.bits(per_product=True) for _ in range(3))
    low, high = (1 << draws.between(0, fmt.man_bits, per_product=True) for _ in range(2))
    # Carry chains need runs of ones, and sticky bits need lone ones.
    patterns = [
        x,  # Uniform bits.
        x & y & z,  # Few ones.
        x | y | z,  # Few zeros.
        (low - 1) ^ (high - 1),  # One run of ones.
        low,  # A lone one.
        -1 ^ low,  # A lone zero.
        -low,  # Ones, and then zeros.
        x | y,  # Three ones in four.
    ]
    mixed = np.where(
        kind < len(patterns), kind, draws.between(0, len(patterns) - 1, per_product=True)
    )
    leading_bits = (1 << fmt.man_bits) - (1 << (fmt.man_bits - bits_used))
    mantissas = np.choose(mixed, patterns) & leading_bits
    significands: Values = 1 + mantissas / (1 << fmt.man_bits)
    return significands


def _exponents(values: Values) -> Indices:
    """Return floor(log2(|value|)) for each value."""
    return np.frexp(values)[1].astype(np.int64) - 1


def _product_range(unit: Arithmetic) -> tuple[int, int]:
    """Return the least and greatest exponent that a product can have and still affect the sum."""
    fmt, accumulator = unit.operand, unit.accumulator
    low = max(2 * (1 - fmt.bias - fmt.man_bits), -accumulator.bias - accumulator.man_bits - 4)
    return low, min(2 * int(np.log2(fmt.largest)), int(np.log2(accumulator.largest)))


@dataclass(frozen=True, slots=True, kw_only=True)
class _Plan:
    """What each product of a block of candidates should be.

    Arrays have the shape (length, vectors) unless noted. If a product is marked in several of the
    boolean arrays, the one that is listed last applies.

    Attributes:
        exponents: The product's exponent.
        left: The signed significand of its first factor.
        right: The signed significand of its second factor.
        split: Where the first factor's exponent lies in its possible range, from 0 to 2**32.
        subnormal_depth: How far that range extends into the subnormals, in powers of two.
        relative: Marks products whose exponent is instead the running sum's, plus `distance`.
        distance: What is added to the running sum's exponent, for a product that is `relative`.
        steered: Marks products that take the running sum to zero, or to the next power of two.
        to_power: Marks the vectors that are steered to a power of two. Shape (vectors,).
        absent: Marks products that are zero.
        ending: Marks the last products, which take the sum to zero, or to a rounding tie.
        on_tie: Marks the vectors that end on a tie. Shape (vectors,).
        offsets: How far from the tie such a vector ends, in ulps of the result. Shape (vectors,).
    """

    exponents: Indices
    left: Values
    right: Values
    split: Indices
    subnormal_depth: Indices
    relative: Marks
    distance: Indices
    steered: Marks
    to_power: Marks
    absent: Marks
    ending: Marks
    on_tie: Marks
    offsets: Values


def _plan(draws: _Draws, unit: Arithmetic, *, exact: bool) -> _Plan:
    """Draw a style for each vector, and from it a plan for each product.

    The lists of numbers below are choices or percentages, from which each vector draws one. With
    `exact`, the products are kept so short that many sums need no rounding.
    """
    fmt, length, sum_bits = unit.operand, unit.length, unit.accumulator.man_bits + 1
    position = np.arange(length)[:, np.newaxis]

    # A vector's largest exponent lies anywhere, near underflow, near overflow, or near 0.
    low, high = _product_range(unit)
    edge = min((high - low) // 3, 40)
    ranges = [(low, high), (low, low + edge), (high - edge, high), (max(low, -12), min(high, 12))]
    base = np.choose(draws.one_of(0, 0, 1, 2, 2, 3, 3), [draws.between(*ends) for ends in ranges])
    # A product's exponent is `base - below`, and its two factors use `bits_used` mantissa bits.
    if exact:
        # For the sum to be exact, every product's bits must lie in one window, `room` bits wide.
        room = np.maximum(unit.guaranteed_bits - draws.between(2, 7), 0)
        below = draws.between(0, room // draws.one_of(1, 1, 2, 8), per_product=True)
        first = np.minimum(draws.between(0, room - below, per_product=True), fmt.man_bits)
        bits_used = [first, np.minimum(room - below - first, fmt.man_bits)]
    else:
        spread = draws.one_of(0, 1, 2, 3, 5, 8, 12, 18, 28, 40, high - low)
        below = draws.between(0, spread, per_product=True)
        below += draws.one_of(0, 0, 0, 8, 24, 64) * position // length
        bits_used = [np.where(draws.chance([25]), draws.between(0, fmt.man_bits), fmt.man_bits)] * 2
    kind = draws.one_of(0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 8)
    left, right = (_significands(draws, fmt, kind, bits) for bits in bits_used)
    absent = draws.chance([0, 0, 0, 10, 50, 75, 90], per_product=True)
    reach = draws.one_of(2, sum_bits // 2, sum_bits + 3, sum_bits + 3, 2 * sum_bits + 8)

    # One product has fewer bits than the sum, so cancelling a sum takes several of them.
    pieces = math.ceil(sum_bits / (fmt.man_bits + 2)) + 1
    period = np.maximum(draws.between(2, 4 * pieces), unit.products * draws.one_of(0, 1))
    steered = draws.chance([0, 0, 10, 30], per_product=True)
    steered |= (length - 1 - position) % period < draws.between(1, pieces) * draws.chance([50])
    # If the result's format drops some of the accumulator's bits, the last products must cancel the
    # sum, or take it to a tie, for those bits to show.
    hidden_bits = unit.accumulator.man_bits - unit.result.man_bits
    tail = draws.one_of(0, pieces, pieces, *[max(pieces, unit.products)] * 2)
    ending = position >= length - tail * draws.chance([100 if hidden_bits > 0 else 30])
    left = np.where(ending | steered & (draws.chance([50]) | exact), 1.0, left)
    return _Plan(
        exponents=base - below,
        left=np.where(draws.chance([50], per_product=True), -left, left),
        right=np.where(draws.chance([0, 10, 50, 50, 50, 90, 100], per_product=True), -right, right),
        split=np.where(
            draws.chance([0, 0, 10, 50], per_product=True), 0, draws.bits(per_product=True)
        ),
        subnormal_depth=draws.between(0, fmt.man_bits, per_product=True)
        * (draws.chance([0 if exact else 25]) & ~ending),
        relative=draws.chance([0] if exact else [0, 0, 20, 50, 100], per_product=True),
        distance=draws.between(-reach, reach // draws.one_of(1, 2, 8, 100), per_product=True),
        steered=steered,
        to_power=draws.chance([0, 0, 50, 100]),
        absent=absent | (position < draws.between(0, length - 2) * draws.chance([40])),
        ending=ending,
        on_tie=draws.chance([0 if exact else 20]),
        offsets=np.ldexp(draws.one_of(0, 1, 1, -1), -draws.between(2, max(2, hidden_bits))),
    )


def _near_tie(sums: Values, result: Format, offsets: Values) -> Values:
    """Move each sum to half-way between two numbers of the `result` format, plus `offsets` ulps."""
    ulp = np.ldexp(1.0, np.maximum(_exponents(sums), 1 - result.bias) - result.man_bits)
    ties: Values = (np.floor(sums / ulp) + 0.5 + offsets) * ulp
    return ties


def _factors(
    fmt: Format, products: Values, significands: Values, split: Indices, subnormal_depth: Indices
) -> tuple[Patterns, Patterns]:
    """Split products into two operands each, whose product is as near as `fmt` allows.

    The first operand has these `significands`. `_Plan` describes the last two arguments.
    """
    low, high, exponents = 1 - fmt.bias, fmt.bias, _exponents(products)
    least = np.clip(exponents - high, low - subnormal_depth, high)
    most = np.clip(exponents - low, low - fmt.man_bits, high)
    least = np.minimum(least, most)
    first = fmt.encode(np.ldexp(significands, least + (split * (most - least + 1) >> 32)))
    return first.astype(np.uint32), fmt.encode(products / fmt.decode(first)).astype(np.uint32)


def candidates(circuit: Circuit, seed: int, block: int, *, exact: bool = False) -> Vectors:
    """Generate one block of candidate vectors.

    Args:
        circuit: The unit, whose healthy running sum guides the products.
        seed: Chooses an endless series of blocks.
        block: Which block of that series to generate.
        exact: Keep the products so short that many of the sums need no rounding. Such vectors have
            results that are known for every device.
    """
    unit, fmt = circuit.arithmetic, circuit.arithmetic.operand
    draws = _Draws(seed, f"screening {block} {exact}", unit.length)
    plan, limits = _plan(draws, unit, exact=exact), _product_range(unit)
    # The unit adds `unit.products` products in one step. Those are shuffled, so that each of the
    # unit's multipliers gets every kind of product.
    shuffle = draws.bits(per_product=True)
    swapped = draws.chance([50], per_product=True)
    a, b = np.zeros((2, unit.length, BLOCK), np.uint32)
    sums, goal = np.zeros(BLOCK, np.uint32), np.zeros(BLOCK)
    for start in range(0, unit.length, unit.products):
        running, step = unit.accumulator.decode(sums), slice(start, start + unit.products)
        running = np.where(np.isfinite(running), running, 0)
        for k in range(start, step.stop):
            sum_exponents, started = _exponents(running), running != 0
            exponents = np.where(
                plan.relative[k] & started, sum_exponents + plan.distance[k], plan.exponents[k]
            )
            products = np.ldexp(plan.right[k] * np.abs(plan.left[k]), np.clip(exponents, *limits))
            power = np.sign(running) * np.ldexp(1.0 * plan.to_power, sum_exponents + 1)
            products = np.where(plan.steered[k] & started, power - running, products)
            tie = _near_tie(running, unit.result, plan.offsets)
            goal = np.where(plan.on_tie & plan.ending[k] & ~plan.ending[k - 1], tie, goal)
            products = np.where(plan.ending[k], goal - running, products * ~plan.absent[k])
            x, y = _factors(fmt, products, plan.left[k], plan.split[k], plan.subnormal_depth[k])
            a[k], b[k] = np.where(swapped[k], (y, x), (x, y))
            running = running + fmt.decode(x) * fmt.decode(y)
        order = shuffle[step].argsort(axis=0, kind="stable")
        a[step], b[step] = (np.take_along_axis(side[step], order, axis=0) for side in (a, b))
        sums = circuit.step(a[step].T, b[step].T, sums)

    # In each operand, 2% of the vectors get one infinity, NaN or largest finite number.
    specials = fmt.encode_keeping_inf(np.array([np.inf, -np.inf, np.nan, fmt.largest]))
    for side in (a, b):
        (chosen,) = draws.chance([2]).nonzero()
        positions = draws.between(0, unit.length - 1)[chosen]
        side[positions, chosen] = specials[draws.between(0, len(specials) - 1)[chosen]]
    return Vectors.independent(a.T, b.T)


def _steer(circuit: Circuit, sums: Patterns, goals: Values, a: Patterns, b: Patterns) -> Patterns:
    """Fill `a` and `b`, of shape (vectors, products), so as to bring `sums` near to `goals`.

    Returns:
        The healthy unit's sums after those products.
    """
    unit, fmt = circuit.arithmetic, circuit.arithmetic.operand
    ones, zeros = np.ones(len(sums)), np.zeros(len(sums), np.int64)
    for start in range(0, a.shape[1], unit.products):
        running, step = unit.accumulator.decode(sums), slice(start, start + unit.products)
        with np.errstate(invalid="ignore"):
            missing = np.nan_to_num(goals - running, nan=0, posinf=0, neginf=0)
        for k in range(start, step.stop):
            a[:, k], b[:, k] = _factors(fmt, missing, ones, zeros + (1 << 31), zeros)
            missing = missing - fmt.decode(a[:, k]) * fmt.decode(b[:, k])
        sums = circuit.step(a[:, step], b[:, step], sums)
    return sums


def vectors_around(circuit: Circuit, a: Patterns, b: Patterns, old_sums: Patterns) -> Vectors:
    """Build vectors that each contain one given step, in the hope of showing its error.

    The products before the step steer the sum to the old sum that is wanted, if they can. Each step
    then gets several endings: none, one that cancels the sum, and some that end on a rounding tie.

    Args:
        circuit: The unit.
        a: The steps' left operands, of shape (steps, products).
        b: Their right operands, of the same shape.
        old_sums: The sum to which each step should add its products.
    """
    unit, fmt, parts = circuit.arithmetic, circuit.arithmetic.operand, []
    before = slice(0, unit.length // unit.products // 2 * unit.products)
    step = slice(before.stop, before.stop + unit.products)
    least_tie = unit.result.smallest_normal * 2.0 ** -(unit.result.man_bits + 1)
    for start in range(0, len(old_sums), BLOCK):
        rows = slice(start, start + BLOCK)
        wanted = unit.accumulator.decode(old_sums[rows])
        left, right = np.zeros((2, len(wanted), unit.length), np.uint32)
        sums = np.zeros(len(wanted), np.uint32)
        sums = _steer(circuit, sums, wanted, left[:, before], right[:, before])
        special = ~np.isfinite(wanted)
        left[special, 0] = fmt.encode_keeping_inf(wanted[special])
        right[special, 0] = fmt.encode(np.ones(1))
        left[:, step], right[:, step] = a[rows], b[rows]
        sums = circuit.step(a[rows], b[rows], np.where(special, old_sums[rows], sums))
        total = np.nan_to_num(unit.accumulator.decode(sums), nan=0, posinf=0, neginf=0)
        zeros = np.zeros(len(total))
        ties = _near_tie(total, unit.result, zeros), zeros + least_tie, zeros - least_tie
        for goals in (total, zeros, *ties):
            ended = left.copy(), right.copy()
            _steer(circuit, sums, goals, *(side[:, step.stop :] for side in ended))
            parts.append(Vectors.independent(*ended))
    return Vectors.concatenate(parts)


def _rotation(unit: Arithmetic, terms: Values) -> Vectors:
    """Return a rotation: vectors that share `b`, and take turns in neighbouring rows of a matmul.

    Their sums are made from the three `terms`. The first vector's sum is `terms[1] - 2 * terms[0]`,
    and the others' is `2 * terms[0] + terms[2]`.
    """
    roots = np.ldexp(1.0, _exponents(terms) // 2)
    a, b = np.zeros((2, ROTATION_ROWS, unit.length))
    a[:, :3] = np.array([(-2, 1, 0), *[(2, 0, 1)] * (ROTATION_ROWS - 1)]) * terms / roots
    b[:, :3] = roots
    left, right = (unit.operand.encode(matrix).astype(np.uint32) for matrix in (a, b))
    return Vectors(
        a=left, b=right, below=np.add(*np.indices((ROTATION_ROWS, ROTATION_ROWS))) % ROTATION_ROWS
    )


def rotating_vectors(unit: Arithmetic) -> Vectors:
    """Return vectors for the faults that mix one row's sum into another's.

    Such a fault is hidden while all rows are equal. So these vectors form two rotations (see
    `_rotation`). In each, the rows take turns to hold a sum whose bits are set where the other
    rows' bits are clear. The first rotation has results on which all healthy devices agree. In the
    second, the other rows' sums are rounding ties, so that their low bits show too.
    """
    last = 2.0 ** -min(unit.result.man_bits, unit.guaranteed_bits - 2)
    tie = 2.0**-unit.result.man_bits
    # Without this scale, the smallest term would be too small for a product of E4M3 numbers.
    scale = 2.0**6 if unit.operand.width == 8 else 1.0
    sums = np.array([1, last, 0]), np.array([1, 2.0**-23, tie]) * scale
    return Vectors.concatenate([_rotation(unit, terms) for terms in sums])
