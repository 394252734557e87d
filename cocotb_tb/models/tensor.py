"""The model of the tensor core's dot product, and the inputs with which to test one.

The unit computes `a[0] * b[0] + a[1] * b[1] + ... + c`, and each product's position in that sum is
called a lane. The unit aligns all the terms to the largest exponent, truncates them, and adds them
exactly, so the model works in integers. The header of `rtl/tensor_dot.sv` states the whole rule and
its parameters, and says which parts of the rule real GPUs have confirmed.

`regression.py` calls `suites` for test inputs and `expected` for the right outputs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from stuckat.cocotb_tb.models.common import (
    Integers,
    fp32_pattern,
    pack,
    random_below,
    unpack_values,
)
from stuckat.cocotb_tb.models.fma import corner_cases
from stuckat.cocotb_tb.verilator.rtl_ports import Columns
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.hdl.built_in_units import BuiltInDesign

_Factors = tuple[int, int]  # the bit patterns of a and b
_Case = tuple[list[_Factors], int]  # the factors in each lane, from lane 0 up, and c's bits

_FP32 = FORMATS["fp32"]
_NAN = 0x7FFFFFFF  # the only NaN that NVIDIA's tensor cores give


def expected(design: BuiltInDesign, inputs: Columns) -> Columns:
    """Return the `y_o` that `design` must give for each vector of `inputs`."""
    fmt, products = FORMATS[design.format], design.parameters["Products"]
    a, b = (unpack_values(fmt, inputs[port], products) for port in ("a_i", "b_i"))
    vectors = zip(a, b, unpack_values(_FP32, inputs["c_i"], 1), strict=True)
    results = (_dot(fmt, design.parameters, x, y, c) for x, y, (c,) in vectors)
    return {"y_o": [_NAN if math.isnan(result) else fp32_pattern(result) for result in results]}


def suites(design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
    """Return the corner cases for `design`, and `vectors` random vectors drawn from `seed`."""
    fmt, products = FORMATS[design.format], design.parameters["Products"]
    frac_bits = design.parameters["FracBits"]
    return {
        "corner cases": _corner_cases(fmt, products, frac_bits),
        "random operands": _random_cases(fmt, products, frac_bits, vectors, seed),
    }


def _exponent(fmt: Format, value: float) -> int:
    """Return the unbiased exponent that the format stores for a value that is not zero."""
    return max(math.frexp(value)[1] - 1, 1 - fmt.bias)


def _dot(
    fmt: Format, parameters: Mapping[str, int], a: list[float], b: list[float], c: float
) -> float:
    """Compute `a . b + c` as the tensor core does.

    A double holds every product exactly, and `int` truncates toward zero as the hardware does.
    """
    terms = [*(x * y for x, y in zip(a, b, strict=True)), c]
    if special := [term for term in terms if not math.isfinite(term)]:
        return sum(special)

    exponents = [_exponent(fmt, x) + _exponent(fmt, y) for x, y in zip(a, b, strict=True) if x * y]
    if c:
        exponents.append(_exponent(_FP32, c))
    # `last_bit` is the exponent of the lowest bit that the alignment keeps. It is set again below,
    # for the lowest bit that the result keeps.
    last_bit = max([parameters["MinExp"], *exponents]) - parameters["FracBits"]
    total = math.ldexp(sum(int(math.ldexp(term, -last_bit)) for term in terms), last_bit)

    if abs(total) >= 2.0**128:
        return math.copysign(math.inf, total)
    last_bit = _exponent(_FP32, total) - parameters["ResultFracBits"]
    return math.ldexp(int(math.ldexp(total, -last_bit)), last_bit)  # `int` makes -0 into 0.


def _pattern(fmt: Format, value: float) -> int:
    return int(fmt.encode(np.array([value]))[0])


def _factors(fmt: Format, significand: float, exponent: int) -> _Factors:
    """Return factors of `significand * 2 ** exponent`, or the nearest that the format allows."""
    half = exponent // 2
    return _pattern(fmt, significand * 2.0**half), _pattern(fmt, 2.0 ** (exponent - half))


def _edge_cases(fmt: Format, products: int) -> Iterator[_Case]:
    """Combine zeros, subnormals, the largest numbers, Inf and NaN with each other."""
    edges: list[int] = np.unique(corner_cases(fmt)).tolist()
    addends: list[int] = np.unique(corner_cases(_FP32)).tolist()
    for index, (a, b) in enumerate(itertools.product(edges, edges)):
        yield [(a, b)], 0
        yield [(a, b)], addends[(index + index // len(edges)) % len(addends)]

    one, largest, sign = _pattern(fmt, 1), _pattern(fmt, fmt.largest), 1 << fmt.width - 1
    beyond = largest + 1  # Inf, or NaN in a format without it
    for c in addends:
        yield [(sign, 0)] * products, c
        for a in (0, one, beyond, sign | beyond):
            yield [(a, largest)], c
    for _ in range(products):
        yield [(beyond, one), (beyond, one)], 0
        yield [(beyond, one), (beyond, sign | one)], 0
        yield [(beyond, 0)], 0
        yield [(0, largest), (1, 1)], 0  # A zero's exponent must not set the alignment.
    below_two = one + (1 << fmt.man_bits) - 1
    for a in (*edges, below_two, sign | below_two):  # `below_two` uses every carry of the sum.
        for c in (0, _pattern(_FP32, 2 - 2.0**-23), _pattern(_FP32, 2.0**-23 - 2)):
            yield [(a, below_two)] * products, c


def _distance_cases(fmt: Format, products: int, frac_bits: int) -> Iterator[_Case]:
    """Put a small term at each distance below a large one, until alignment drops all of it."""
    ones = 2 - 2.0**-fmt.man_bits
    high = min(2 * fmt.bias, 20)
    for distance in range(frac_bits + 3):
        # The large products cancel, so the result is exactly what alignment kept.
        large = [_factors(fmt, 1, high), _factors(fmt, -1, high)]
        for lane in range(products):
            yield [*large, _factors(fmt, (-1) ** lane * ones, high - distance)], 0
        for sign in (1, -1):
            yield large, _pattern(_FP32, sign * (2 - 2.0**-23) * 2.0 ** (high - distance))

    # Subtract a small term from a power of two. If any bit of the term survives alignment, the
    # result falls to the next number below that power of two.
    at_fp32_ends = (128, 127, -126, -127, -131, -132, -133, -134, -140, -149, -150)
    reachable = [exponent for exponent in at_fp32_ends if abs(exponent) <= 2 * fmt.bias]
    for exponent in (0, *reachable):
        for distance in range(frac_bits + 10):
            small = _factors(fmt, -1, exponent - distance)
            yield [_factors(fmt, 1, exponent), small], 0
            yield [small], _pattern(_FP32, 2.0**exponent)
    # An addend far from the products exposes a shifter whose distance wraps around.
    for exponent in range(-149, 128):
        yield [_factors(fmt, -ones, 0)], _pattern(_FP32, 2.0**exponent)


def _corner_cases(fmt: Format, products: int, frac_bits: int) -> Columns:
    """Fill each case's unused lanes with zeros, and rotate it so that all lanes are tested."""
    columns: Columns = {"a_i": [], "b_i": [], "c_i": []}
    cases = [*_edge_cases(fmt, products), *_distance_cases(fmt, products, frac_bits)]
    for index, (used, c) in enumerate(cases):
        lanes = [*used, *[(0, 0)] * products][:products]
        # Some kinds of case recur at every second or fourth index. Without `index // products`,
        # those would always land in the same few lanes.
        turn = (index + index // products) % products
        lanes = lanes[turn:] + lanes[:turn]
        columns["a_i"].append(pack((a for a, _ in lanes), fmt.width))
        columns["b_i"].append(pack((b for _, b in lanes), fmt.width))
        columns["c_i"].append(c)
    return columns


def _random_cases(fmt: Format, products: int, frac_bits: int, count: int, seed: int) -> Columns:
    """Draw the operands of `count` dot products from `seed`.

    With uniform random bits, the terms would rarely overlap, cancel or underflow. So most operands
    are steered toward those cases.
    """

    def draw(purpose: str, limit: int, lanes: int = 1) -> Integers:
        return random_below(seed, f"tensor {purpose}", limit, count, lanes)

    def number(name: str, number_format: Format, exponent: Integers) -> Integers:
        lanes, unit = exponent.shape[1], 1 << number_format.man_bits
        mantissa = draw(f"{name} mantissa", unit, lanes)
        run = (1 << draw(f"{name} run", number_format.man_bits + 1, lanes)) - 1
        shapes = [mantissa, mantissa & ~run, mantissa | run, mantissa & run]
        mantissa = np.choose(draw(f"{name} shape", len(shapes), lanes), shapes)
        magnitude = np.minimum(
            exponent.clip(0) * unit + mantissa, _pattern(number_format, number_format.largest)
        )
        alike = draw(f"{name} signs alike", 2) == 0
        sign = np.where(alike, draw(f"{name} common sign", 2), draw(f"{name} sign", 2, lanes))
        patterns: Integers = sign << number_format.width - 1 | magnitude
        return patterns

    def sprinkle(name: str, number_format: Format, steered: Integers) -> Integers:
        """In about one vector in twelve, replace an operand by an edge value or random bits."""
        lanes, edges = steered.shape[1], np.unique(corner_cases(number_format)).astype(np.int64)
        edge = edges[draw(f"{name} edge", len(edges), lanes)]
        kind = draw(f"{name} kind", 24 * lanes, lanes)
        bits = draw(f"{name} bits", 1 << number_format.width, lanes)
        return np.select([kind == 0, kind == 1], [edge, bits], steered)

    # The largest product is near 1, or of any size, or as near to FP32's underflow or overflow as
    # the format allows.
    top = (1 << fmt.exp_bits) - 1
    anywhere = draw("scale", 2 * top) - 2 * fmt.bias
    scales = [0 * anywhere, anywhere, anywhere, -120 - draw("low", 32), 129 - draw("high", 8)]
    leading = (np.choose(draw("edge", len(scales)), scales) + 2 * fmt.bias).clip(0, 2 * top)
    spread = np.array([1, 3, 8, frac_bits + 4, frac_bits + 4, 2 * top])[draw("spread", 6)]
    total = (leading - draw("distance", 1 << 30, products) % spread).clip(0)
    lowest, highest = (total - top).clip(0), total.clip(0, top)
    a_exp = lowest + draw("split", 1 << 30, products) % (highest - lowest + 1)
    a, b = number("a", fmt, a_exp), number("b", fmt, total - a_exp)

    sign = 1 << fmt.width - 1
    zero = draw("zero", 8, products) < np.array([0, 0, 1, 7])[draw("sparsity", 4)]
    in_a = draw("zero in a", 2, products) == 0
    a, b = np.where(zero & in_a, a & sign, a), np.where(zero & ~in_a, b & sign, b)

    # When large products cancel in pairs, the last bits that alignment kept come into view.
    order = np.argsort(draw("pairing", 1 << 30, products), axis=1, kind="stable")
    vector, pairs = np.arange(count)[:, None], products // 2
    source, copy = order[:, :pairs], order[:, pairs : 2 * pairs]
    cancel = draw("cancel", 8, pairs) < np.array([0, 0, 7, 8])[draw("cancelling", 4)]
    cancel[:, :1] &= draw("nothing left", 4) == 0
    a[vector, copy] = np.where(cancel, a[vector, source] ^ sign, a[vector, copy])
    b[vector, copy] = np.where(cancel, b[vector, source], b[vector, copy])

    reach = frac_bits + 4
    c_exp = leading - 2 * fmt.bias + _FP32.bias + draw("c offset", 2 * reach) - reach
    # cumsum adds in a fixed order, so its rounding does not depend on NumPy's release.
    dot = (fmt.decode(a.astype(np.uint64)) * fmt.decode(b.astype(np.uint64))).cumsum(axis=1)
    nudge = draw("c nudge", 4) << draw("c nudge place", 16)
    opposite = _FP32.encode(-dot[:, -1:]).astype(np.int64) ^ nudge
    addends = [draw("c zero", 2) << 31, number("c", _FP32, c_exp), opposite]
    c = np.choose(np.array([0, 1, 1, 2])[draw("addend", 4)], addends)
    return {
        "a_i": [pack(lanes, fmt.width) for lanes in sprinkle("a", fmt, a).tolist()],
        "b_i": [pack(lanes, fmt.width) for lanes in sprinkle("b", fmt, b).tolist()],
        "c_i": sprinkle("c", _FP32, c)[:, 0].tolist(),
    }
