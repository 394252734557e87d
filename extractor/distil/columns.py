"""From a tally to the measured columns of the signatures table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.formats import Format, Integer
from stuckat.extractor.distil.tally import Tally
from stuckat.gates.netlist.faults import OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import Bits, Words, from_bytes, from_words, hex_digits, to_bytes
from stuckat.signatures_db.shape import fit_span, name_shape
from stuckat.signatures_db.storage.schema import OUTCOMES

COMMONEST_MASKS = 6


def _hex(bits: Bits) -> pa.Array:
    digits = hex_digits(bits.shape[1])
    text = np.frombuffer(to_bytes(bits)[:, ::-1].tobytes().hex().encode(), np.uint8)
    text = text.reshape(len(bits), digits + digits % 2)[:, digits % 2 :]
    data = pa.py_buffer(text.tobytes())
    return pa.Array.from_buffers(pa.binary(digits), len(bits), [None, data]).cast(pa.string())


def _lists(sizes: NDArray[np.int64], values: Any) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), values)


def _rows_as_lists(counts: NDArray[np.int64]) -> pa.Array:
    return _lists(np.full(len(counts), counts.shape[1]), counts.ravel())


def _by_bit(tally: Tally, exposed: NDArray[np.int64], *, sparse: bool) -> dict[str, pa.Array]:
    """Plain bits can be thousands, so `sparse` lists only those that flip, and no trailing 0."""
    counts = {name: getattr(tally, name)[exposed] for name in ("rises", "falls", "multiplicity")}
    if not sparse:
        return {name: _rows_as_lists(each) for name, each in counts.items()}
    flipped = (counts["rises"] | counts["falls"]) > 0
    occurs = np.logical_or.accumulate(counts["multiplicity"][:, ::-1] > 0, axis=1)[:, ::-1]
    kept = {"rises": flipped, "falls": flipped, "multiplicity": occurs}
    return {
        "bits": _lists(flipped.sum(axis=1), np.nonzero(flipped)[1]),
        **{name: _lists(kept[name].sum(axis=1), each[kept[name]]) for name, each in counts.items()},
    }


def _commonest_masks(masks: Words, width: int) -> pa.Array:
    """Rank each fault's non-zero masks, (faults, samples, words), by count and then by value."""
    # Of a wide result, a fault touches few words, and only those need to be compared.
    touched = masks.any(axis=1)
    words = np.argsort(~touched, axis=1, kind="stable")[
        :, None, : max(touched.sum(axis=1).max(), 1)
    ]
    ordered = np.take_along_axis(masks, words, 2)
    if ordered.shape[2] == 1:
        ordered.sort(axis=1)
    else:
        ordered = np.take_along_axis(ordered, np.lexsort(np.moveaxis(ordered, 2, 0))[..., None], 1)
    begins = np.ones(ordered.shape[:2], np.bool_)
    begins[:, 1:] = (ordered[:, 1:] != ordered[:, :-1]).any(axis=2)
    starts = np.flatnonzero(begins)
    counts = np.zeros(begins.shape, np.int16)
    counts.flat[starts] = np.diff(starts, append=begins.size)
    counts[~ordered.any(axis=2)] = 0
    top = np.argsort(-counts, axis=1, kind="stable")[:, :COMMONEST_MASKS]
    counts = np.take_along_axis(counts, top, 1)
    used = counts > 0
    values = np.zeros((*top.shape, masks.shape[2]), np.uint64)
    np.put_along_axis(values, words, np.take_along_axis(ordered, top[..., None], 1), 2)
    fields = [_hex(from_bytes(values[used].view(np.uint8), width)), pa.array(counts[used])]
    return _lists(used.sum(axis=1), pa.StructArray.from_arrays(fields, ["mask", "count"]))


def as_float32(values: NDArray[np.floating]) -> pa.Array:
    """Store a measure: NaN means that there is none, and past FP32's range it is infinite."""
    with np.errstate(over="ignore"):
        return pa.array(values.astype(np.float32), mask=np.isnan(values))


def _error_sizes(fmt: Format | Integer, golden: Words, masks: Words) -> dict[str, pa.Array]:
    """Relative errors, among the wrong results where both values are finite."""
    right, wrong = fmt.decode(golden), fmt.decode(golden ^ masks)
    usable = (masks != 0) & np.isfinite(right) & np.isfinite(wrong)
    with np.errstate(invalid="ignore"):
        errors = np.abs(wrong - right) / np.maximum(np.abs(right), fmt.smallest_normal)
    ordered = np.sort(np.where(usable, errors, np.nan), axis=1)  # NaN sorts last
    last, rows = np.maximum(usable.sum(axis=1) - 1, 0), np.arange(len(masks))
    median = (ordered[rows, last // 2] + ordered[rows, (last + 1) // 2]) / 2
    return {"error_median": as_float32(median), "error_max": as_float32(ordered[rows, last])}


def _shapes(
    netlist: Netlist,
    faults: Sequence[Fault],
    footprints: NDArray[np.int64],
    vectors_by_row: NDArray[np.int64],
) -> dict[str, Any]:
    """Fit a shape to each fault's (rows, columns) count of wrong results."""
    storage = not netlist.ports_with("a")
    # Only an array's registers hand errors on; its readout, and storage, select among rows.
    travels = [not storage and f.pin != OUTPUT and netlist.feeds_state[f.gate] for f in faults]
    hits = np.column_stack([travels, footprints.any(axis=2), footprints.any(axis=1)])
    patterns, pattern_of = np.unique(hits, axis=0, return_inverse=True)
    fitted: list[dict[str, Any]] = []
    covered = []
    for moving, pattern in zip(patterns[:, 0], patterns[:, 1:], strict=True):
        if not pattern.any():
            fitted.append({"shape": "none", "shape_rows": None, "shape_columns": None})
            covered.append(1)
            continue
        rows, columns = (
            fit_span(hit, travels=moving) for hit in np.split(pattern, [len(vectors_by_row)])
        )
        fitted.append(
            {
                "shape": name_shape(rows, columns, storage=storage),
                "shape_rows": dataclasses.asdict(rows),
                "shape_columns": dataclasses.asdict(columns),
            }
        )
        seen = vectors_by_row[rows.cover(len(vectors_by_row))].sum()
        covered.append(seen * columns.cover(footprints.shape[2]).sum())
    table = pa.Table.from_pylist(fitted).take(pattern_of.ravel())
    density = footprints.sum(axis=(1, 2)) / np.array(covered)[pattern_of.ravel()]
    return {
        **dict(zip(table.column_names, table.columns, strict=True)),
        "density": as_float32(density),
    }


def distil(
    netlist: Netlist, tally: Tally, exposed: NDArray[np.int64], faults: Sequence[Fault]
) -> dict[str, Any]:
    """Give the measured columns for `faults`, which `exposed` finds in the tally.

    Those that need a number format are left out for results that have none.
    """
    numbers, outcomes = netlist.result_numbers, tally.outcomes[exposed]
    worst = len(OUTCOMES) - 1 - (outcomes[:, ::-1] > 0).argmax(axis=1)
    footprints = tally.footprint[exposed]
    golden, masks = tally.subsample(exposed)
    vectors = tally.witness_vectors[exposed, worst]
    found = vectors >= 0
    fields = [pa.array(vectors[found]), _hex(tally.witness_outputs[exposed, worst][found])]
    columns = {
        "outcome": pa.array(OUTCOMES).take(worst),
        "activation": outcomes.sum(axis=1) / tally.vectors_by_row.sum(),
        **dict(zip(OUTCOMES, outcomes.T.copy(), strict=True)),
        "behaviour": _hex(from_words(tally.hashes[exposed], 64)),
        "wrong": footprints.sum(axis=1),
        **_by_bit(tally, exposed, sparse=numbers is None),
        "footprint": _rows_as_lists(footprints),
        **_shapes(netlist, faults, footprints.reshape(-1, *netlist.grid), tally.vectors_by_row),
        "subsample": tally.sample_sizes[exposed],
        "masks": _commonest_masks(masks, tally.rises.shape[1]),
        "witnesses": _lists(
            found.sum(axis=1), pa.StructArray.from_arrays(fields, ["vector", "output"])
        ),
    }
    if numbers is not None:
        columns |= dict(
            zip(("zeroed", "nans", "infs"), tally.classes[exposed].T.copy(), strict=True)
        )
        columns |= _error_sizes(numbers, golden, masks[..., 0])
    return columns
