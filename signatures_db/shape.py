"""The shape of a fault's errors: which rows and columns of a unit's results go wrong.

A unit's results form a grid, such as the elements of a systolic array or the words of a cache.
A `Span` describes the wrong indices along one axis of that grid, such as "row 2 alone", "from
column 1 to the edge" or "every second row". The extractor fits one span to the rows and one to the
columns, and stores both in the fault's signature (its record in the database).

A span does not depend on the size of the grid. So the injector can apply a shape that was measured
on a small array to a larger one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.signatures_db.signature import Signature

SHAPES = ("none", "element", "row", "column", "line", "patch", "periodic")


@dataclass(frozen=True, slots=True)
class Span:
    """A set of rows or columns: `length` of them from `start`, repeated every `period`.

    Attributes:
        start: The index of the first row or column.
        length: How many follow one another. None means that they run to the edge of the grid.
        period: The distance from the start of one run to the start of the next. None means that
            there is only one run.
    """

    start: int
    length: int | None = None
    period: int | None = None

    def cover(self, size: int) -> NDArray[np.bool_]:
        """Return a mask of shape (size,) that marks the span along an axis of that size."""
        offsets = np.arange(size) - self.start
        if self.period:
            offsets %= self.period
        return (offsets >= 0) & (offsets < (self.length or size))


def spans_of(signature: Signature | Mapping[str, Any]) -> tuple[Span, Span]:
    """Return the span of rows and the span of columns of a signature, or of its table row."""
    return Span(**signature["shape_rows"]), Span(**signature["shape_columns"])


def fit_span(hit: NDArray[np.bool_], *, travels: bool) -> Span:
    """Fit a span to the indices along one axis at which some result was wrong.

    Args:
        hit: True at each index along the axis with a wrong result. At least one must be True.
        travels: Whether the unit hands this error on from neighbour to neighbour, as the
            registers of a systolic array do.

    Returns:
        A repeating span, if one matches `hit` exactly. Otherwise, a single run from the first wrong
        index to the last. That run's `length` is None if the error would go on in a larger grid. We
        assume that it would if the run has two or more indices, ends at the edge, and either fills
        the axis or has `travels` set.
    """
    indices = np.flatnonzero(hit)
    first, last = int(indices[0]), int(indices[-1])
    has_gaps = len(indices) < last - first + 1
    if has_gaps:
        for period in range(2, len(hit) // 2 + 1):
            if len(hit) % period != 0:
                continue
            for start in range(period):
                span = Span(start, int(hit[:period].sum()), period)
                if span.length and np.array_equal(span.cover(len(hit)), hit):
                    return span
    goes_on = first < last == len(hit) - 1 and (travels or first == 0)
    return Span(first, None if goes_on else last - first + 1)


def name_shape(rows: Span, columns: Span, *, storage: bool) -> str:
    """Return the name, from `SHAPES`, of the shape that two spans make.

    Args:
        rows: The rows in which results were wrong.
        columns: The columns in which results were wrong.
        storage: Whether the unit is a cache or a register file, whose row is called a "line".
    """
    if rows.period or columns.period:
        return "periodic"
    if rows.length == 1 and columns.length == 1:
        return "element"
    if rows.length == 1:
        return "line" if storage else "row"
    return "column" if columns.length == 1 else "patch"
