"""Describing where a fault's errors lie, so that the description also fits a larger array.

A hardware unit's results form a grid. Along one axis, `fit_span` describes the wrong results as a
*span*: one run of neighbouring indices, which may repeat or may go on to the edge. An error
*travels* if the unit passes it on from neighbour to neighbour, as a systolic array does.

The tests draw an axis as text, in which `#` is a wrong result and `.` is a correct one. `measured`
is the pattern to which a span is fitted, and `doubled` is what that span must cover on an axis that
is twice as long.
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
    """The cases show these rules, for an error that travels.

    - A run that stops before the edge keeps its length: `.#..` and `##..`.
    - A run that ends at the edge goes on to the new edge: `.###` and `####`.
    - A repeating pattern keeps repeating: `.#.#` and `#..##..#`.
    - Gaps that do not repeat are filled in: `#.#.....`.
    """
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
