"""The operations in which a marginal or a transient fault acts."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.gates.exact.acting import Duty, Once, hit, marks

keys = st.integers(0, 2**64 - 1)


def assert_is_binomial(count, trials, chance):
    assert abs(count - trials * chance) <= 4.5 * math.sqrt(trials * chance * (1 - chance))


def split_mix(position, key):
    word = (position * 0x9E3779B97F4A7C15 + key) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def xoroshiro(left, right):
    """List the first 64 outputs of xoroshiro128+."""
    words = []
    for _ in range(64):
        words.append((left + right) % 2**64)
        right ^= left
        left = (left << 24 ^ left >> 40 ^ right ^ right << 16) % 2**64
        right = (right << 37 ^ right >> 27) % 2**64
    return words


@given(chance=st.floats(1e-9, 1, exclude_max=True), key=keys, number=st.integers(0, 2**40))
def test_an_operation_is_marked_if_its_own_64_bit_fraction_is_below_the_chance(chance, key, number):
    fractions = []
    for first in (1, 3):
        words = xoroshiro(*(split_mix(number, split_mix(at, key)) for at in (first, first + 1)))
        fractions += [int("".join(str(word >> bit & 1) for word in words), 2) for bit in range(64)]
    # The second chance is the nearest to the least fraction, so that many places must be compared.
    for limit in (chance, min(fractions) / 2**64):
        expected = [fraction < limit * 2**64 for fraction in fractions[:100]]
        assert marks(Duty(limit, key), np.array([number]), 100).tolist() == [expected]


@pytest.mark.parametrize("chance", [0.999, 0.5, 1 / 3, 0.01])
def test_operations_are_marked_independently(chance):
    marked, rerun = (marks(Duty(chance, key), np.arange(2000), 500) for key in (1, 2))
    assert_is_binomial(marked.sum(), marked.size, chance)
    neighbours = [
        (marked[::2], marked[1::2]),
        (marked[:, ::2], marked[:, 1::2]),
        (marked[:, :64], marked[:, 64:128]),
        (marked, rerun),
    ]
    for left, right in neighbours:
        assert_is_binomial((left & right).sum(), left.size, chance**2)


def test_a_tiny_duty_hits_its_share_of_dot_products():
    chance, count, steps = 1.7e-7, 100_000, 8192
    assert_is_binomial(len(hit(Duty(chance, 3), np.arange(count), steps)), count, chance * steps)


@given(
    acting=st.builds(Duty, st.sampled_from([1, 0.3, 0.002]), keys)
    | st.builds(Once, st.integers(0, 3000)),
    count=st.integers(0, 3000),
    steps=st.integers(0, 200),
)
def test_the_hit_dot_products_are_those_with_a_mark_in_any_order(acting, count, steps):
    numbers = np.random.default_rng(count).permutation(count)
    marked = marks(acting, numbers, steps)
    assert np.array_equal(marked, marks(acting, np.arange(count), steps)[numbers])
    assert np.array_equal(hit(acting, numbers, steps, 2), np.flatnonzero(marked.any(axis=1)))
    if isinstance(acting, Once):
        in_order = marked[numbers.argsort()].ravel()
        assert np.array_equal(in_order, np.arange(count * steps) == acting.operation)
