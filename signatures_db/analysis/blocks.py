"""A unit's fault coverage, and a ranking of its blocks by the silent errors that they cause.

A unit is a hardware design. A block is an instance in its hierarchy, or one line of its source. An
error is silent if an output is wrong and the unit raises no alarm. The ranking tells a designer
where protection would help most. `stuckat db blocks` and `stuckat extract` print it.

A sample of the faults is simulated on a set of input vectors. A fault that some vector exposes gets
a *signature*, the record of what it did. A fault that no vector exposes is *masked*.
"""

from collections import defaultdict
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import PORT_STAGE, Stage
from stuckat.signatures_db.signature import SEVERITY_CLASSES
from stuckat.signatures_db.storage.record import UnitRecord

Floats = NDArray[np.float64]
Grouping = Literal["instance", "line"]

# The columns that each order sorts by, largest first. Of the three for "severity", a design without
# number formats has values only in `bits`.
ORDERS = {
    "share": ["share"],
    "rate": ["silent_rate"],
    "severity": ["catastrophic", "error_median", "bits"],
}
_MIN_SAMPLED = 10  # A block's means are trusted if this many of its faults, or all, were sampled.


def coverage(record: UnitRecord) -> dict[str, Any]:
    """Return a record's fault coverage: the share of its collapsed faults that some vector exposes.

    Collapsing keeps one fault from each class of equivalent faults.

    Returns:
        `coverage`; its 95% interval, `coverage_low` to `coverage_high`; and `undetected`, the
        number of sampled faults that no vector exposed. The interval is Wilson's, with a
        finite-population correction, so it has no width if every fault was sampled.
    """
    sampled, exposed = record.info["sampled"], len(record.signatures)
    share, spread = exposed / sampled, 1.96**2 * (1 - record.probability) / sampled
    middle = (share + spread / 2) / (1 + spread)
    half_width = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return {
        "coverage": share,
        "coverage_low": float(min(middle - half_width, share)),
        "coverage_high": float(max(middle + half_width, share)),
        "undetected": sampled - exposed,
    }


def _source_lines(stages: list[Stage]) -> str:
    """Describe where some stages lie in the source, as `file:first-last` for each file."""
    lines = defaultdict(list)
    for stage in stages:
        file, _, line = stage.source.rpartition(":")
        lines[file].append(int(line) if line.isdecimal() else 0)
    ranges = []
    for file, numbers in lines.items():
        first, last = min(numbers), max(numbers)
        ranges.append(f"{file}:{first}-{last}" if last > first else f"{file}:{first}")
    return ", ".join(ranges)


def _instance_label(stages: list[Stage]) -> str:
    """Name a block after its first instance, or after the design's ports if it has no instance."""
    names = list(dict.fromkeys(stage.name for stage in stages))
    first, *others = [name for name in names if name != PORT_STAGE] or names
    return f"{first} and {len(others)} more" if others else first


def _block_medians(blocks: NDArray[np.int64], values: Floats, count: int) -> Floats:
    """Return the lower median of each of `count` blocks' values, ignoring NaN.

    `blocks[i]` is the block of `values[i]`. A block without values gets NaN.
    """
    blocks, values = blocks[~np.isnan(values)], values[~np.isnan(values)]
    sizes = np.bincount(blocks, minlength=count)
    ordered = np.append(values[np.lexsort([values, blocks])], np.nan)
    return ordered[np.where(sizes > 0, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)]


def _signature_measures(signatures: pa.Table, vectors: int) -> dict[str, Floats]:
    """Return, for each measure that the ranking uses, an array with a value for each signature.

    Each array ends with one extra entry, so that index -1 gives the value for a masked fault. NaN
    means that the measure does not apply.
    """
    silent = signatures["silent"].to_numpy()
    histograms = signatures["multiplicity"].combine_chunks()
    # Once the histograms are flattened, signature `owners[i]` had `counts[i]` wrong results in
    # which `bits[i]` bits flipped.
    counts, owners = histograms.flatten().to_numpy(), histograms.value_parent_indices().to_numpy()
    bits = np.arange(len(counts)) - np.searchsorted(owners, owners) + 1
    wrong = signatures["wrong"].to_numpy()
    mean_bits = np.bincount(owners, counts * bits, len(silent)) / np.where(wrong, wrong, np.nan)
    error_median = signatures["error_median"].to_numpy()

    severity = signatures["severity"].to_numpy()
    is_catastrophic = (severity >= SEVERITY_CLASSES["catastrophic"]) & (silent > 0)
    catastrophic = np.append(is_catastrophic, 0).astype(np.float64)
    if np.isnan(severity).all():  # Severity is not measured for this kind of unit.
        catastrophic[:] = np.nan
    return {
        "coverage": np.append(np.ones(len(silent)), 0),
        "silent_rate": np.append(silent / vectors, 0),
        "catastrophic": catastrophic,
        "bits": np.append(np.where(silent, mean_bits, np.nan), np.nan),
        "error_median": np.append(np.where(silent, error_median, np.nan), np.nan),
    }


def rank_blocks(
    record: UnitRecord, by: Grouping, order: str = "share", *, most: int | None = None
) -> pa.Table:
    """Rank a unit's blocks by the silent errors that their faults cause.

    Equivalent faults share one signature but may lie in different blocks. Each of them counts in
    the block where it lies.

    Args:
        record: The unit, which must have its netlist.
        by: Whether a block is an "instance" or a source "line".
        order: What to sort by: "share" of the silent errors, their "rate", or their "severity".
        most: How many of the first blocks to return, or None for all of them.

    Returns:
        A table with a row for each block. `faults` and `sampled` count the block's faults, and
        `share` is its part of all the unit's silent errors. The other figures are taken over its
        sampled faults: `coverage` is the share that some vector exposed, `silent_rate` the mean
        share of vectors with a silent error, and `catastrophic` the share that are silent and
        caused an error of at least 100 times a dot product's typical size. Over the silent faults
        alone, `bits` is the mean number of bits flipped in a wrong result, and `error_median` is
        the median relative error.
    """
    fault_list, stages = record.fault_list, record.netlist.stages
    keys = [stage.name if by == "instance" else stage.source for stage in stages]
    stages_by_block = defaultdict(list)
    for key, stage in zip(keys, stages, strict=True):
        stages_by_block[key].append(stage)
    index = {key: block for block, key in enumerate(stages_by_block)}
    block_of_stage = np.array([index[key] for key in keys])
    block_of_fault = block_of_stage[fault_list.stages(np.arange(len(fault_list)))]
    fault_counts = np.bincount(block_of_fault, minlength=len(stages_by_block))

    # Find each sampled fault's block, and its row of the signatures. A masked fault gets row -1.
    faults = record.faults
    rows = pc.index_in(faults["id"], record.signatures["id"]).fill_null(-1).to_numpy()
    was_sampled = pc.not_equal(faults["status"], "unsampled").to_numpy()[fault_list.classes]
    blocks, rows = block_of_fault[was_sampled], rows[fault_list.classes[was_sampled]]
    measures = _signature_measures(record.signatures, record.info["vectors"])
    values = {name: measure[rows] for name, measure in measures.items()}

    def mean(name: str) -> Floats:
        known = ~np.isnan(values[name])
        totals = np.bincount(blocks[known], values[name][known], len(stages_by_block))
        counts = np.bincount(blocks[known], minlength=len(stages_by_block))
        means: Floats = totals / np.where(counts > 0, counts, np.nan)
        return means

    # A block's share comes from the sum over its sampled faults. Multiplying their mean by the
    # block's size would let one sampled fault decide the share of a large block.
    errors = np.bincount(blocks, values["silent_rate"], len(stages_by_block))
    columns = {
        "block": np.arange(len(stages_by_block)),
        "faults": fault_counts,
        "sampled": np.bincount(blocks, minlength=len(stages_by_block)),
        "coverage": mean("coverage"),
        "silent_rate": mean("silent_rate"),
        "share": errors / (errors.sum() or 1),
        "bits": mean("bits"),
        "error_median": _block_medians(blocks, values["error_median"], len(stages_by_block)),
        "catastrophic": mean("catastrophic"),
    }
    table = pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})
    table = table.sort_by([(name, "descending") for name in ORDERS[order]])
    # The other orders sort by means. A mean of a few faults says little, so a block with few
    # sampled faults goes last.
    too_few = table["sampled"].to_numpy() < np.minimum(table["faults"].to_numpy(), _MIN_SAMPLED)
    if order != "share":
        table = table.take(np.argsort(too_few, kind="stable"))
    # Naming thousands of blocks is slow, so only those that are returned get names.
    table, groups = table.slice(0, most), list(stages_by_block.values())
    shown = [groups[block] for block in table["block"].to_pylist()]
    labels = {
        "unit": pa.repeat(record.info["unit"], len(shown)),
        "instance": [_instance_label(group) for group in shown],
        "source": [_source_lines(group) for group in shown],
    }
    return pa.table(labels | {name: table[name] for name in columns if name != "block"})
