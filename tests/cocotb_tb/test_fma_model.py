"""Tests of the Python model of the fused multiply-add (FMA), against which the RTL is checked.

The model computes with the MPFR library. It is compared with another library, Berkeley SoftFloat,
and with worked examples. Every number is given as its bit pattern.
"""

import numpy as np
import pytest
import softfloatpy as softfloat

from stuckat.cocotb_tb.models.fma import corner_cases, fma, fma_table, random_cases
from stuckat.core.formats import FORMATS


@pytest.mark.parametrize(
    ("name", "softfloat_type", "nan"),
    [("fp16", softfloat.Float16, 0x7E00), ("fp32", softfloat.Float32, 0x7FC00000)],
)
def test_the_mpfr_model_agrees_with_softfloat(name, softfloat_type, nan):
    fmt = FORMATS[name]
    cases = np.hstack([corner_cases(fmt), random_cases(fmt, 20_000, seed=1)])

    def softfloat_fma(*operands):
        result = softfloat_type.mul_add(
            *(softfloat_type.from_bytes(x.to_bytes(fmt.width // 8)) for x in operands)
        )
        return nan if result.is_nan() else int.from_bytes(result.to_bytes())

    assert fma(fmt, *cases).tolist() == [softfloat_fma(*case) for case in cases.T.tolist()]


@pytest.mark.parametrize(
    ("addend", "result"),
    [(0x58, 0x7E), (0x59, 0x7F)],  # 448 + 16 ties down to 448; 448 + 18 would round to 480
)
def test_e4m3_overflows_to_nan_only_when_rounding_passes_448(addend, result):
    """The sum is 448 * 1 + addend. In E4M3, 0x7E is 448, 0x38 is 1 and 0x7F is NaN."""
    assert fma(FORMATS["e4m3"], *np.array([[0x7E], [0x38], [addend]], np.uint64)) == [result]


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_the_table_of_all_8_bit_results_agrees_with_the_model(name):
    fmt = FORMATS[name]
    cases = np.hstack([corner_cases(fmt), random_cases(fmt, 20_000, seed=2)])
    assert np.array_equal(fma_table(fmt)[tuple(cases)], fma(fmt, *cases))
