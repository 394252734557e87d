"""Pick the dot products of some evidence that say most about a fault, and predict their results.

The wrong outputs come first. But a fault must also leave right the other outputs that the faulty
unit computed, so some of those are picked too. `stages.py` simulates faults on all of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stuckat.core.seeds import choose, random_words
from stuckat.detect.checks.products import Product
from stuckat.detect.evidence.judging import expected_at, judged
from stuckat.detect.evidence.operands import FP8_FORMATS, formats_of, scales_on_a_unit
from stuckat.detect.evidence.positions import on_the_same_unit
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.reference import distinct_rows
from stuckat.detect.screening.subcircuit import Faults
from stuckat.detect.screening.vectors import Arithmetic, Indices, Marks, Values, Vectors, differ

MAX_LENGTH = 8192  # Simulating longer dot products would leave time for only a few faults.
_GROUP = 64  # At most this many dot products of one length are simulated,
_WRONG_IN_A_GROUP = 40  # of which this many are wrong ones, if there are enough of both kinds.
_MAX_GROUPS = 3
_ENOUGH_WRONG = 4 * _WRONG_IN_A_GROUP  # No more windows are read once there are this many.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class DotProduct:
    """One output of a matmul, with all that is needed to compute it on a simulated unit.

    Attributes:
        a: Its row of A.
        b: Its column of B.
        bias: What was added to the sum.
        value: What the device returned.
        exact: The right value, in FP64.
        tolerance: How far from `exact` rounding alone can take a result.
        is_wrong: Whether `value` is further off than that.
        varies: Whether the unit seems to have given different results for the same operands,
            anywhere in this output's window.
        dtype: The type of the result.
        formats: The formats of the units that can have computed it.
        scales: For each FP8 format, what `a` and `b` are divided by before such a unit reads them.
    """

    a: Values
    b: Values
    bias: float
    value: float
    exact: float
    tolerance: float
    is_wrong: bool
    varies: bool
    dtype: torch.dtype
    formats: set[str]
    scales: dict[str, tuple[float, float]]


def _telling_positions(window: Product, wrong_in_matrix: Indices) -> tuple[Indices, Indices, bool]:
    """Pick wrong outputs, and right ones of the same unit, that are all different dot products.

    The third result is `DotProduct.varies`.
    """
    is_wrong = judged(window).wrong.numpy()
    (_, first_row, first_column), (height, width) = window.origin, is_wrong.shape
    rows, columns = range(first_row, first_row + height), range(first_column, first_column + width)
    same_unit = on_the_same_unit(wrong_in_matrix, rows, columns)
    row_of, column_of = distinct_rows(window.a)[1], distinct_rows(window.b.T)[1]
    picked, keys = [], []
    for positions in (np.argwhere(is_wrong), same_unit[~is_wrong[*same_unit.T]]):
        pairs = row_of[positions[:, 0]] * width + column_of[positions[:, 1]]
        distinct, firsts = np.unique(pairs, return_index=True)
        picked.append(positions[firsts[choose(0, "dot products", len(firsts), _GROUP)]])
        keys.append(distinct)
    # One unit with a stuck gate cannot get a dot product both right and wrong. So either the device
    # deals its tiles in another way, or the fault acts only sometimes.
    is_consistent = not len(np.intersect1d(keys[0], keys[1]))
    return picked[0], picked[1] if is_consistent else picked[1][:0], not is_consistent


def dot_products_of(window: Product, wrong_in_matrix: Indices) -> Iterator[DotProduct]:
    """Yield a sample of a window's wrong outputs, and of the right ones of the same unit.

    Args:
        window: The window.
        wrong_in_matrix: The (row, column) of the device's wrong outputs in that matrix of any
            matmul of the same shape. They show which outputs the faulty unit computes.
    """
    wrong, right, varies = _telling_positions(window, wrong_in_matrix)
    rows, columns = torch.from_numpy(np.concatenate([wrong, right])).T
    expected, formats = expected_at(window, rows, columns), formats_of(window)
    bias = torch.zeros(()) if window.bias is None else window.bias
    biases = bias.double().expand(window.result.shape)
    scales = {
        fmt: (scales_on_a_unit(window.a, fmt), scales_on_a_unit(window.b.T, fmt))
        for fmt in FP8_FORMATS
    }
    for index, (row, column) in enumerate(zip(rows.tolist(), columns.tolist(), strict=True)):
        if expected.tolerance[index].isfinite():
            yield DotProduct(
                a=window.a[row].double().numpy(),
                b=window.b[:, column].double().numpy(),
                bias=float(biases[row, column]),
                value=float(window.result[row, column]),
                exact=float(expected.values[index]),
                tolerance=float(expected.tolerance[index]),
                is_wrong=index < len(wrong),
                varies=varies,
                dtype=window.result.dtype,
                formats=formats,
                scales={
                    fmt: (float(of_a[row]), float(of_b[column]))
                    for fmt, (of_a, of_b) in scales.items()
                },
            )


def _group_of(dot_products: Sequence[DotProduct]) -> list[DotProduct]:
    """Draw one group from dot products of one length. Its first few hold both kinds."""
    order = random_words(0, "group", len(dot_products)).argsort().tolist()
    wrong, right = (
        [dot_products[index] for index in order if dot_products[index].is_wrong == kind]
        for kind in (True, False)
    )
    wrong = wrong[: max(_WRONG_IN_A_GROUP, _GROUP - len(right))]
    right = right[: _GROUP - len(wrong)]
    return [*wrong[:6], *right[:2], *wrong[6:], *right[2:]]


def grouped(windows: Iterable[Iterable[DotProduct]]) -> list[list[DotProduct]]:
    """Choose what to simulate, as groups of one length each. Short dot products cost least.

    Args:
        windows: The dot products of each window, with the shortest first. Only as many windows are
            read as are needed.
    """
    by_length: dict[int, dict[bytes, DotProduct]] = defaultdict(dict)
    wrong = 0
    for window in windows:
        for item in window:
            known, key = by_length[len(item.a)], item.a.tobytes() + item.b.tobytes()
            if key not in known:  # A run that was repeated gives the same evidence again.
                known[key] = item
                wrong += item.is_wrong
        if wrong >= _ENOUGH_WRONG or len(by_length) > _MAX_GROUPS:
            break
    groups: list[list[DotProduct]] = []
    for length in sorted(by_length)[:_MAX_GROUPS]:
        if sum(item.is_wrong for group in groups for item in group) < _WRONG_IN_A_GROUP:
            groups.append(_group_of(list(by_length[length].values())))
    return groups


def _vectors_of(unit: Arithmetic, group: Sequence[DotProduct]) -> tuple[Vectors, Values, Marks]:
    """Convert dot products to a unit's operands, as exact mode does.

    Returns:
        The vectors, the factor that undoes each one's scaling, and a mask of those whose operands
        fit the unit's format without rounding.
    """
    fmt = unit.operand
    scales = np.array([item.scales.get(fmt.name, (1, 1)) for item in group], np.float64)
    operands = np.array([(item.a, item.b) for item in group]) / scales[..., np.newaxis]
    patterns = fmt.encode(operands).astype(np.uint32)
    fits = np.isclose(fmt.decode(patterns), operands, rtol=2.0**-21, atol=0).all(axis=(1, 2))
    a, b = np.pad(patterns, [(0, 0), (0, 0), (0, -operands.shape[2] % unit.products)]).swapaxes(
        0, 1
    )
    return Vectors.independent(a, b), scales.prod(axis=1), fits


def _rounded(values: Values, group: Sequence[DotProduct]) -> Values:
    """Round each row of values to the type of its dot product's result."""
    rows = zip(torch.from_numpy(values), group, strict=True)
    return torch.stack([row.to(item.dtype).double() for row, item in rows]).numpy()


def predicted(circuit: Circuit, faults: Faults, group: Sequence[DotProduct]) -> Values:
    """Predict what a device would return under each fault, as (dot products, faults).

    This follows exact mode. A unit with an FP32 accumulator gives its faulty sum, if the operands
    fit its format. Otherwise the fault's error is added to the healthy result.
    """
    unit = circuit.arithmetic
    vectors, factors, fits = _vectors_of(unit, group)
    exact, bias = np.array([(item.exact, item.bias) for item in group]).T
    usual = _rounded(exact[:, np.newaxis], group)[:, 0]
    with np.errstate(invalid="ignore"):
        sums = unit.accumulator.decode(circuit.sums([None, *faults], vectors)) * factors
        healthy, faulty = sums[0], sums[1:]
        error = faulty - healthy
        replaces = (fits & (unit.accumulator.name == "fp32")) | ~np.isfinite(error)
        values = np.where(replaces, faulty + bias, usual + error)
    return _rounded(np.where(differ(faulty, healthy), values, usual).T, group)
