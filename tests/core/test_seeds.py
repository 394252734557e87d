"""Seeded random streams: they never change, and they have the right distributions.

The oracles are a stored copy of one stream's first number, and the exact probabilities of each
distribution.
"""

import math

import numpy as np
import pytest

from stuckat.core.seeds import choose, normal, random_words, uniform, uniform_list


def test_a_stream_never_changes_and_can_start_at_any_position():
    assert random_words(0, "test", 1).tolist() == [0xBC14D2EB6804F0B2]
    assert np.array_equal(random_words(3, "x", 10)[4:], random_words(3, "x", 6, start=4))
    assert np.array_equal(normal(3, "x", 10)[4:], normal(3, "x", 6, start=4))


def test_normal_numbers_follow_the_normal_distribution():
    values = normal(1, "x", 100_000)
    for x in (-2, -0.5, 0, 1, 3):
        assert (values < x).mean() == pytest.approx((1 + math.erf(x / 2**0.5)) / 2, abs=0.005)


def test_every_member_is_chosen_equally_often():
    """Choosing 3 of 10 members 3,000 times should pick each member about 900 times."""
    counts = np.bincount(np.concatenate([choose(seed, "x", 10, 3) for seed in range(3000)]))
    assert counts == pytest.approx(np.full(10, 900), abs=90)


def test_plain_python_gives_the_same_uniform_numbers_as_numpy():
    assert uniform_list(7, "steps", 5, 2**40) == uniform(7, "steps", 5, 2**40).tolist()
