"""Converting between values and bit patterns, with the ml_dtypes package as the oracle.

Formats of up to 16 bits are checked on every pattern, and FP32 on corner cases and a seeded sample.
"""

import ml_dtypes
import numpy as np
import pytest

from stuckat.core.errors import UnknownNameError
from stuckat.core.formats import FORMATS, number_format

ORACLE_DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def patterns_of(fmt):
    if fmt.width < 32:
        return np.arange(2**fmt.width, dtype=np.uint64)
    sample = np.random.default_rng(0).integers(0, 2**32, 10**5, dtype=np.uint64)
    # The corner cases are 0, the smallest subnormal, -0, Inf and the largest finite number.
    return np.append(sample, np.array([0, 1, 2**31, 0x7F800000, 0x7F7FFFFF], np.uint64))


@pytest.mark.parametrize("name", ORACLE_DTYPES)
def test_every_pattern_decodes_as_in_ml_dtypes(name):
    fmt = FORMATS[name]
    patterns = patterns_of(fmt)
    with np.errstate(invalid="ignore"):
        expected = (
            patterns.astype(f"u{fmt.width // 8}").view(ORACLE_DTYPES[name]).astype(np.float64)
        )
    values = fmt.decode(patterns)
    assert np.array_equal(values, expected, equal_nan=True)
    assert np.array_equal(np.signbit(values), patterns >> (fmt.width - 1))


@pytest.mark.parametrize("name", ORACLE_DTYPES)
def test_numbers_ties_and_their_neighbours_round_as_in_ml_dtypes_but_saturate(name):
    fmt = FORMATS[name]
    exact = fmt.decode(patterns_of(fmt))
    exact = np.sort(exact[np.isfinite(exact)])
    ties = (exact[1:] + exact[:-1]) / 2
    # A factor of 1 + 2e-7 or 1 - 2e-7 moves a tie by a few steps of FP32, to either side.
    values = np.concatenate([exact, ties, ties * (1 + 2e-7), ties * (1 - 2e-7)])
    values = np.append(values.clip(-fmt.largest, fmt.largest), [np.inf, -np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        expected = values.astype(np.float32).astype(ORACLE_DTYPES[name]).view(f"u{fmt.width // 8}")
    assert np.array_equal(fmt.encode_keeping_inf(values), expected)
    same_in_both_casts = ~np.isinf(values) | (fmt.width > 8)
    assert np.array_equal(fmt.encode(values)[same_in_both_casts], expected[same_in_both_casts])
    largest = float(ml_dtypes.finfo(ORACLE_DTYPES[name]).max)
    assert fmt.decode(fmt.encode(np.array([1e300, -1e300]))).tolist() == [largest, -largest]


@pytest.mark.parametrize(("name", "largest"), [("e4m3", 0x7E), ("e5m2", 0x7B)])
def test_the_fp8_cast_takes_inf_to_the_largest_number_as_nvidias_does(name, largest):
    fmt = FORMATS[name]
    patterns = fmt.encode(np.array([np.inf, -np.inf, np.nan]))
    assert patterns[:2].tolist() == [largest, 0x80 | largest]
    assert np.isnan(fmt.decode(patterns)[2])


def test_integers_decode_with_or_without_a_sign():
    patterns = np.array([0x1F, 0x10, 0x0F], np.uint64)
    assert number_format("int5").decode(patterns).tolist() == [-1, -16, 15]
    assert number_format("uint5").decode(patterns).tolist() == [31, 16, 15]
    with pytest.raises(UnknownNameError, match="int1 to int64"):
        number_format("int65")
