"""What the wrong positions have in common. The oracle deals tiles to cores in a plain loop."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.detect.evidence.positions import on_the_same_unit, pattern_of


def positions_of_a_unit(chip, place, shape):
    (cores, rows, columns), (core, row, column) = chip, place
    corners = itertools.product(range(0, shape[0], rows), range(0, shape[1], columns))
    mine = [(top + row, left + column) for top, left in list(corners)[core::cores]]
    return [(top, left) for top, left in mine if top < shape[0] and left < shape[1]]


@given(
    chip=st.tuples(st.integers(1, 12), st.integers(4, 9), st.integers(4, 9)),
    shape=st.tuples(st.integers(60, 150), st.integers(60, 150)),
    data=st.data(),
)
def test_inferred_positions_are_the_faulty_units_and_include_the_wrong_ones(chip, shape, data):
    place = [data.draw(st.integers(0, size - 1)) for size in chip]
    positions = positions_of_a_unit(chip, place, shape)
    if positions:
        wrong = data.draw(st.lists(st.sampled_from(positions), min_size=1, max_size=6))
        found = on_the_same_unit(np.array(wrong), range(shape[0]), range(shape[1]))
        assert set(wrong) <= set(map(tuple, found.tolist())) <= set(positions)


def test_a_few_wrong_positions_give_all_of_the_unit_within_a_window():
    positions = positions_of_a_unit((528, 8, 4), (77, 5, 2), (1024, 1024))
    wrong = np.array([positions[index] for index in (3, 40, 4, 19)])
    found = on_the_same_unit(wrong, range(100, 900), range(50, 1024)) + np.array([100, 50])
    inside = [[row, column] for row, column in positions if 100 <= row < 900 and column >= 50]
    assert found.tolist() == inside


def test_neighbours_are_not_taken_for_one_unit():
    for wrong in ([(3, 4), (3, 5)], [(3, 4), (4, 4)], [(0, 0), (1, 2), (3, 1), (2, 7)]):
        assert len(on_the_same_unit(np.array(wrong), range(32), range(32))) == 0


@pytest.mark.parametrize(
    ("rows", "columns", "summary"),
    [
        ([19, 3, 51], [5, 13, 25], "one element of each tile (rows 3 + 16n, columns 1 + 4n)"),
        ([7], range(9), "one row (row 7)"),
        ([7, 15], range(9), "one row of each tile (rows 7 + 8n)"),
        (range(9), [2], "one column (column 2)"),
        (range(9), [2, 18], "one column of each tile (columns 2 + 16n)"),
        (range(3), range(3), "patches of neighbours"),
        ([0, 2, 5], [0, 3, 7], "scattered"),
        ([7], [2], "one position (row 7, column 2)"),
        ([7], [2, 10], "too few to show a pattern (row 7, columns 2 + 8n)"),
    ],
)
def test_a_pattern_is_named_with_its_periods(rows, columns, summary):
    assert str(pattern_of([np.array(list(itertools.product([0], rows, columns)))])) == summary
