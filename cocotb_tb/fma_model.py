"""What a fused multiply-add must give, computed by MPFR. It shares nothing with the RTL."""

import gmpy2
import numpy as np

from stuckat.cocotb_tb.fma_cases import corner_cases, random_cases
from stuckat.cocotb_tb.rtl_ports import Columns
from stuckat.core.formats import FORMATS, Format
from stuckat.gates.bits import Words
from stuckat.gates.units import Design

_OPERANDS = ("a_i", "b_i", "c_i")


def quiet_nan(fmt: Format) -> int:
    """The one NaN that our units return: positive, with only the quiet bit, or E4M3's only one."""
    if fmt.has_inf:
        return ((1 << fmt.exp_bits + 1) - 1) << fmt.man_bits - 1
    return (1 << fmt.width - 1) - 1


def fma(fmt: Format, a: Words, b: Words, c: Words) -> Words:
    """Give the bit patterns of `a * b + c`, rounded once to nearest even."""
    # MPFR's significands lie in [0.5, 1), so its exponents are IEEE's plus one. E4M3 has one more
    # binade of numbers, where IEEE keeps Inf and NaN.
    context = gmpy2.context(
        precision=fmt.man_bits + 1,
        emax=fmt.bias + (1 if fmt.has_inf else 2),
        emin=2 - fmt.bias - fmt.man_bits,
        subnormalize=True,
    )
    operands = (fmt.decode(patterns).tolist() for patterns in (a, b, c))
    values = np.array([float(result) for result in map(context.fma, *operands)])
    invalid = np.isnan(values) | ((np.abs(values) > fmt.largest) & (not fmt.has_inf))
    patterns = fmt.encode_keeping_inf(np.where(invalid, 0, values))  # the format holds each one
    return np.where(invalid, np.uint64(quiet_nan(fmt)), patterns)


def fma_table(fmt: Format) -> Words:
    """Give every result of an 8-bit format, indexed `[a, b, c]`.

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


def suites(design: Design, vectors: int, seed: int) -> dict[str, Columns]:
    fmt = FORMATS[design.format]
    cases = {"corner cases": corner_cases(fmt), "random operands": random_cases(fmt, vectors, seed)}
    return {name: dict(zip(_OPERANDS, each.tolist(), strict=True)) for name, each in cases.items()}


def expected(design: Design, inputs: Columns) -> Columns:
    operands = (np.array(inputs[port], dtype=np.uint64) for port in _OPERANDS)
    return {"y_o": fma(FORMATS[design.format], *operands).tolist()}
