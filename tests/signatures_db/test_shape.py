"""Fitting a span to the wrong results along one axis, against patterns that are drawn as text.

In a pattern, `#` is a wrong result and `.` is a correct one.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.signatures_db.shape import fit_span


def marks(text):
    return np.array([character == "#" for character in text])


@pytest.mark.parametrize(
    ("measured", "doubled"),
    [
        (".#..", ".#......"),
        (".###", ".#######"),
        ("####", "########"),
        ("##..", "##......"),
        (".#.#", ".#.#.#.#"),
        ("#..##..#", "#..##..##..##..#"),
        ("#.#.....", "###............."),
    ],
)
def test_a_span_carries_over_to_an_axis_twice_as_long(measured, doubled):
    assert np.array_equal(
        fit_span(marks(measured), travels=True).cover(len(doubled)), marks(doubled)
    )


@pytest.mark.parametrize(("measured", "doubled"), [("..##", "..##...."), ("####", "########")])
def test_an_error_that_does_not_travel_grows_only_if_it_fills_the_axis(measured, doubled):
    assert np.array_equal(fit_span(marks(measured), travels=False).cover(8), marks(doubled))


@settings(max_examples=200)
@given(st.lists(st.booleans(), min_size=1, max_size=16).filter(any))
def test_a_span_covers_every_hit_and_nothing_before_the_first_or_after_the_last(hits):
    indices = np.flatnonzero(hits)
    covered = np.flatnonzero(fit_span(np.array(hits), travels=True).cover(len(hits)))
    assert set(indices) <= set(covered)
    assert (covered[0], covered[-1]) == (indices[0], indices[-1])
