"""The model of the fused multiply-add, and the operands with which to test one.

The right results come from MPFR, a library of correctly rounded arithmetic, so the model shares
nothing with the RTL. `regression.py` calls `suites` for test inputs and `expected` for the right
outputs. Every number is passed as its bit pattern in the unit's format. The models of the systolic
array and the tensor core reuse `corner_cases`.
"""

import gmpy2
import numpy as np

from stuckat.cocotb_tb.models.common import Integers, random_below
from stuckat.cocotb_tb.verilator.rtl_ports import Columns
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.simulate.bits import Words

_OPERANDS = ("a_i", "b_i", "c_i")


def quiet_nan(fmt: Format) -> int:
    """Return the one NaN that our units give: positive, with only the quiet bit set.

    E4M3 has a single positive NaN, whose other bits are all ones.
    """
    if fmt.has_inf:
        return ((1 << fmt.exp_bits + 1) - 1) << fmt.man_bits - 1
    return (1 << fmt.width - 1) - 1


def fma(fmt: Format, a: Words, b: Words, c: Words) -> Words:
    """Return the bit patterns of `a * b + c` in the format `fmt`, rounded once to nearest even."""
    # MPFR's significands lie in [0.5, 1), so its exponents are IEEE's plus one. E4M3's largest
    # exponent is one higher still, since E4M3 stores numbers in the exponent that IEEE keeps for
    # Inf and NaN.
    context = gmpy2.context(
        precision=fmt.man_bits + 1,
        emax=fmt.bias + (1 if fmt.has_inf else 2),
        emin=2 - fmt.bias - fmt.man_bits,
        subnormalize=True,
    )
    operands = (fmt.decode(patterns).tolist() for patterns in (a, b, c))
    values = np.array([float(result) for result in map(context.fma, *operands)])
    invalid = np.isnan(values) | ((np.abs(values) > fmt.largest) & (not fmt.has_inf))
    patterns = fmt.encode_keeping_inf(np.where(invalid, 0, values))  # MPFR has rounded already.
    return np.where(invalid, np.uint64(quiet_nan(fmt)), patterns)


def fma_table(fmt: Format) -> Words:
    """Return every result of an 8-bit format, indexed `[a, b, c]`.

    The result depends on `a` and `b` only through their exact product, which a double holds, so
    MPFR is asked once for each distinct product and addend.
    """
    codes = np.arange(1 << fmt.width, dtype=np.uint64)
    with np.errstate(invalid="ignore"):
        products = np.outer(fmt.decode(codes), fmt.decode(codes)).ravel().view(np.uint64)
    _, first, product_of = np.unique(products, return_index=True, return_inverse=True)
    a, b = (np.repeat(codes[index], len(codes)) for index in np.divmod(first, len(codes)))
    results = fma(fmt, a, b, np.tile(codes, len(first))).reshape(len(first), -1)
    return results[product_of].reshape(len(codes), len(codes), len(codes))


def suites(design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
    """Return the corner cases for `design`, and `vectors` random operands drawn from `seed`."""
    fmt = FORMATS[design.format]
    cases = {"corner cases": corner_cases(fmt), "random operands": random_cases(fmt, vectors, seed)}
    return {
        name: dict(zip(_OPERANDS, operands.tolist(), strict=True))
        for name, operands in cases.items()
    }


def expected(design: BuiltInDesign, inputs: Columns) -> Columns:
    """Return the `y_o` that `design` must give for each vector of `inputs`."""
    operands = (np.array(inputs[port], dtype=np.uint64) for port in _OPERANDS)
    return {"y_o": fma(FORMATS[design.format], *operands).tolist()}


def corner_cases(fmt: Format) -> Words:
    """Return every triple of the format's edge values, in both signs, as (3, cases) patterns."""
    unit = 1 << fmt.man_bits  # one step of the exponent
    one = fmt.bias * unit
    top = ((1 << fmt.exp_bits) - 1) * unit  # Inf, in a format that has it
    largest = top - 1 if fmt.has_inf else top + unit - 2
    magnitudes = [0, 1, unit - 1, unit]  # zero, the least and greatest subnormal, the least normal
    magnitudes += [one - unit, one - 1, one, one + 1, one + unit // 2]  # 0.5, around 1, and 1.5
    magnitudes += [one - (fmt.man_bits + 1) * unit]  # half a unit in the last place of 1
    magnitudes += [largest, top, top + 1, top + unit - 1]  # then Inf, a signalling and a quiet NaN
    signs = (0, 1 << fmt.width - 1)
    values = np.unique([sign | value for sign in signs for value in magnitudes]).astype(np.uint64)
    return np.stack(np.meshgrid(values, values, values)).reshape(3, -1)


def random_cases(fmt: Format, count: int, seed: int) -> Words:
    """Draw `count` triples of operands in the format `fmt` from `seed`, as (3, count) bit patterns.

    With uniform random bits, the product and the addend would rarely overlap or cancel, and the
    result would rarely tie or underflow. So most triples are steered toward those cases.
    """

    def draw(purpose: str, limit: int) -> Integers:
        return random_below(seed, purpose, limit, count)

    unit, exponents = 1 << fmt.man_bits, 1 << fmt.exp_bits

    def operand(name: str, exponent: Integers) -> Integers:
        # A mantissa that ends in zeros makes ties in rounding, and one that ends in ones makes long
        # carries.
        mantissa = draw(f"{name} mantissa", unit)
        run = (1 << draw(f"{name} run", fmt.man_bits + 1)) - 1
        shapes = [mantissa, mantissa & ~run, mantissa | run, mantissa & run]
        mantissa = np.choose(draw(f"{name} shape", len(shapes)), shapes)
        sign = draw(f"{name} sign", 2) << fmt.width - 1
        pattern: Integers = sign | exponent.clip(0, exponents - 1) * unit | mantissa
        return pattern

    reach = 3 * (fmt.man_bits + 2)  # a little more than the adder's width
    a_exp = np.where(draw("a subnormal", 8) == 0, 0, draw("a exponent", exponents))
    # The product's exponent is anywhere, near underflow, or near overflow.
    edges = [draw("product", exponents), 2 - draw("low", reach // 2), exponents - draw("high", 4)]
    product_exp = np.choose(draw("edge", 3), edges)
    b_exp = (product_exp - a_exp + fmt.bias).clip(0, exponents - 1)
    a, b = operand("a", a_exp), operand("b", b_exp)
    a, b = np.where(draw("swap", 2) == 0, [a, b], [b, a])
    aligned = operand("c", a_exp + b_exp - fmt.bias + draw("c offset", 2 * reach) - reach)
    with np.errstate(invalid="ignore"):
        product = fmt.decode(a.astype(np.uint64)) * fmt.decode(b.astype(np.uint64))
    cancelling = fmt.encode(np.nan_to_num(-product)).astype(np.int64) + draw("c nudge", 5) - 2
    c = np.where(draw("cancel", 4) == 0, cancelling % (1 << fmt.width), aligned)
    uniform = [draw(f"{name} bits", 1 << fmt.width) for name in "abc"]
    return np.where(draw("uniform", 5) == 0, uniform, [a, b, c]).astype(np.uint64)
