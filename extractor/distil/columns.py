"""Turn a batch's finished tally into the measured columns of the signatures table.

A *tally* holds the counts of what a batch of faults did, and the table has one row (a *signature*)
for each fault. `campaign.py` calls `distil` once for each batch, and adds the columns that identify
the faults. Each column is computed for all of the batch's faults at once, in NumPy, and is returned
ready for Arrow. `docs/reference/database.md` says what each column means.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.formats import Format, IntegerFormat
from stuckat.extractor.distil.commonest import commonest_masks
from stuckat.extractor.distil.reduction import OUTCOME_NAMES
from stuckat.extractor.distil.tally import Tally
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import valid_flags
from stuckat.gates.simulate.bits import Bits, Words, from_bytes, from_words, hex_digits, to_bytes
from stuckat.signatures_db.shape import fit_span, name_shape
from stuckat.signatures_db.storage.schema import SIGNATURES


def _hex(bits: Bits) -> pa.Array:
    """Write each row of (values, width) bits as a hex string of fixed length."""
    digits = hex_digits(bits.shape[1])
    text = np.frombuffer(to_bytes(bits)[:, ::-1].tobytes().hex().encode(), np.uint8)
    text = text.reshape(len(bits), digits + digits % 2)[:, digits % 2 :]
    data = pa.py_buffer(text.tobytes())
    return pa.Array.from_buffers(pa.binary(digits), len(bits), [None, data]).cast(pa.string())


def as_lists(sizes: NDArray[np.int64], values: Any) -> pa.Array:
    """Cut a flat array of values into consecutive Arrow lists of these sizes."""
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), values)


def _rows_as_lists(counts: NDArray[np.int64]) -> pa.Array:
    return as_lists(np.full(len(counts), counts.shape[1]), counts.ravel())


def _by_bit(tally: Tally, exposed: NDArray[np.int64], *, sparse: bool) -> dict[str, pa.Array]:
    """Build the columns that have a count for each bit of a result.

    A result without a format can have thousands of bits. With `sparse`, the counts therefore cover
    only the bits that flipped, and the column `bits` says which those are. The trailing zeros of
    `multiplicity` are dropped too.
    """
    counts = {name: getattr(tally, name)[exposed] for name in ("rises", "falls", "multiplicity")}
    if not sparse:
        return {name: _rows_as_lists(by_bit) for name, by_bit in counts.items()}
    width = tally.rises.shape[1]
    flipped = np.flatnonzero(np.logical_or(counts["rises"], counts["falls"]))
    rows, bits = np.divmod(flipped, width)
    sizes = np.bincount(rows, minlength=len(exposed))
    occurs = counts["multiplicity"] > 0
    most_bits = np.where(occurs.any(axis=1), width - occurs[:, ::-1].argmax(axis=1), 0)
    listed = np.arange(width) < most_bits[:, np.newaxis]
    return {
        "bits": as_lists(sizes, bits),
        "rises": as_lists(sizes, counts["rises"].take(flipped)),
        "falls": as_lists(sizes, counts["falls"].take(flipped)),
        "multiplicity": as_lists(most_bits, counts["multiplicity"][listed]),
    }


def _commonest_masks(tally: Tally, exposed: NDArray[np.int64]) -> pa.Array:
    """List each fault's commonest XOR masks, by falling count and then by rising value."""
    values, counts = commonest_masks(tally.sample, exposed)
    used, width = counts > 0, tally.rises.shape[1]
    fields = [_hex(from_bytes(values[used].view(np.uint8), width)), pa.array(counts[used])]
    return as_lists(used.sum(axis=1), pa.StructArray.from_arrays(fields, ["mask", "count"]))


def as_float32(values: NDArray[np.floating]) -> pa.Array:
    """Make an FP32 column of `values`. NaN becomes null, and a value too large becomes infinite."""
    with np.errstate(over="ignore"):
        return pa.array(values.astype(np.float32), mask=np.isnan(values))


def _error_sizes(fmt: Format | IntegerFormat, golden: Words, masks: Words) -> dict[str, pa.Array]:
    """Build the columns of each fault's median and largest relative error.

    `golden` and `masks` are the fault-free values and XOR masks of a sample of its wrong results.

    Only results that are finite both with the fault and without it are counted.
    """
    healthy, faulty = fmt.decode(golden), fmt.decode(golden ^ masks)
    usable = (masks != 0) & np.isfinite(healthy) & np.isfinite(faulty)
    with np.errstate(invalid="ignore"):
        errors = np.abs(faulty - healthy) / np.maximum(np.abs(healthy), fmt.smallest_normal)
    ordered = np.sort(np.where(usable, errors, np.nan), axis=1)  # NaN sorts last
    last, rows = np.maximum(usable.sum(axis=1) - 1, 0), np.arange(len(masks))
    median = (ordered[rows, last // 2] + ordered[rows, (last + 1) // 2]) / 2
    return {"error_median": as_float32(median), "error_max": as_float32(ordered[rows, last])}


def shapes(
    netlist: Netlist,
    faults: Sequence[Fault],
    footprints: NDArray[np.int64],
    reads: NDArray[np.int64],
) -> dict[str, Any]:
    """Find the shape of each fault's errors, such as one row, and the share of it that is wrong.

    An array or a memory has a grid of results, and `footprints` counts each fault's wrong results
    at each position: (faults, grid rows, grid columns). `reads` counts the vectors on which the
    result at each position was read. A shape is a range of rows and a range of columns.
    """
    storage = not netlist.ports_with("a")
    # An error *travels* if it can be passed on to neighbouring positions, which only a systolic
    # array's registers do. An array's output logic merely selects among rows, and so does a memory.
    travels = [
        not storage and fault.pin != OUTPUT_PORT and netlist.feeds_state[fault.gate]
        for fault in faults
    ]
    # Many faults hit the same rows and columns, so each distinct pattern is fitted only once.
    hits = np.column_stack([travels, footprints.any(axis=2), footprints.any(axis=1)])
    packed = np.packbits(hits, axis=1)  # Rows are compared far quicker as strings of bytes.
    _, examples, pattern_of = np.unique(
        packed.view(f"V{packed.shape[1]}"), return_index=True, return_inverse=True
    )
    patterns = hits[examples]
    fitted: list[dict[str, Any]] = []
    covered = []  # for each pattern, how many results of the stimulus lie within its shape
    for pattern_travels, pattern in zip(patterns[:, 0], patterns[:, 1:], strict=True):
        if not pattern.any():
            fitted.append({"shape": "none", "shape_rows": None, "shape_columns": None})
            covered.append(1)
            continue
        rows, columns = (
            fit_span(hit, travels=pattern_travels) for hit in np.split(pattern, [len(reads)])
        )
        fitted.append(
            {
                "shape": name_shape(rows, columns, storage=storage),
                "shape_rows": dataclasses.asdict(rows),
                "shape_columns": dataclasses.asdict(columns),
            }
        )
        covered.append(reads[rows.cover(len(reads))][:, columns.cover(reads.shape[1])].sum())
    # Without the types, Arrow would infer them, and the stored bytes would depend on the batches.
    types = pa.schema(map(SIGNATURES.field, fitted[0]))
    table = pa.Table.from_pylist(fitted, types).take(pattern_of.ravel())
    density = footprints.sum(axis=(1, 2)) / np.array(covered)[pattern_of.ravel()]
    return {
        **dict(zip(table.column_names, table.columns, strict=True)),
        "density": as_float32(density),
    }


def worst_outcomes(outcomes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each fault's worst outcome, from its (faults, outcomes) counts of vectors."""
    # The outcomes run from mildest to worst, so take the last one that occurred.
    worst: NDArray[np.int64] = len(OUTCOME_NAMES) - 1 - (outcomes[:, ::-1] > 0).argmax(axis=1)
    return worst


def distil(
    netlist: Netlist, tally: Tally, exposed: NDArray[np.int64], faults: Sequence[Fault]
) -> dict[str, Any]:
    """Build the measured columns of the signatures of a batch's exposed faults.

    Args:
        netlist: The unit.
        tally: The batch's totals over the whole stimulus.
        exposed: The indices, in the tally, of the faults that changed an output.
        faults: Those faults, in the same order.

    Returns:
        The columns by name. Those that do not apply to the unit, such as the ones that need a
        number format, are left out.
    """
    numbers, outcomes = netlist.result_numbers, tally.outcomes[exposed]
    worst = worst_outcomes(outcomes)
    footprints = tally.footprint[exposed]
    vectors = tally.witnesses.vectors[exposed, worst]
    is_witness = vectors >= 0
    fields = [
        pa.array(vectors[is_witness]),
        _hex(tally.witnesses.outputs[exposed, worst][is_witness]),
    ]
    columns = {
        "outcome": pa.array(OUTCOME_NAMES).take(worst),
        "activation": outcomes.sum(axis=1) / tally.vectors,
        **dict(zip(OUTCOME_NAMES, outcomes.T.copy(), strict=True)),
        "behaviour": _hex(from_words(tally.hashes[exposed], 64)),
        "wrong": footprints.sum(axis=1),
        **_by_bit(tally, exposed, sparse=numbers is None),
        "footprint": _rows_as_lists(footprints),
        **shapes(netlist, faults, footprints.reshape(-1, *netlist.grid), tally.reads),
        "subsample": tally.sample.sizes[exposed],
        "masks": _commonest_masks(tally, exposed),
        "witnesses": as_lists(
            is_witness.sum(axis=1), pa.StructArray.from_arrays(fields, ["vector", "output"])
        ),
    }
    if not tally.can_be_undecided:
        del columns["undecided"]
    if valid_flags(netlist.outputs):
        columns["wrong_valid"] = tally.wrong_valid[exposed]
    if numbers is not None:
        columns |= dict(
            zip(("zeroed", "nans", "infs"), tally.classes[exposed].T.copy(), strict=True)
        )
        columns |= _error_sizes(numbers, *tally.subsample(exposed))
    return columns
