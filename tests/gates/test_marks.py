"""Planes that mark lanes, against plain sets of numbers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stuckat.gates.simulate.bits import BLOCK, to_planes
from stuckat.gates.simulate.marks import NEVER, count_lanes, first_lanes, lanes_below, last_lanes


@given(st.lists(st.sets(st.integers(0, BLOCK - 1)), min_size=1, max_size=4), st.integers(-9, 3000))
def test_planes_are_measured_as_their_sets_of_lanes_are(sets, limit):
    planes = to_planes(np.array([np.isin(np.arange(BLOCK), list(lanes)) for lanes in sets]).T)
    assert first_lanes(planes).tolist() == [min(lanes, default=NEVER) for lanes in sets]
    assert last_lanes(planes).tolist() == [max(lanes, default=-NEVER) for lanes in sets]
    below = [sum(lane < limit for lane in lanes) for lanes in sets]
    assert count_lanes(planes & lanes_below(limit)).tolist() == below
