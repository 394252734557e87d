"""A unit's fault coverage, and a ranking of its blocks by the silent errors that they cause.

A unit is a hardware design. A block is an instance in its hierarchy, or one line of its source. An
error is silent if an output is wrong and the unit raises no alarm. The ranking tells a designer
where protection would help most. `stuckat db blocks` and `stuckat extract` print it.

A sample of the faults is simulated on a set of input vectors. A fault that some vector exposes gets
a *signature*, the record of what it did. A fault that no vector exposes is *masked*.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import PORT_STAGE, Stage
from stuckat.signatures_db.analysis.statistics import share_with_interval
from stuckat.signatures_db.analysis.vulnerability import silent_rates, strike_figures, struck_sites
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
        number of sampled faults that no vector exposed. `undetected_testable`,
        `undetected_untestable` and `undetected_aborted` divide those by the verdict of test
        generation, and `testable_coverage`, with its interval, leaves the untestable ones out. All
        of these are None if the record has no proofs.
    """
    sampled, exposed = record.info["sampled"], len(record.signatures)
    verdicts = Counter(record.masked["proof"].to_pylist())
    not_untestable = sampled - verdicts["untestable"] if record.is_proved else 0
    return {
        **share_with_interval("coverage", exposed, sampled, record.probability),
        "undetected": sampled - exposed,
        **{
            f"undetected_{verdict}": verdicts[verdict] if record.is_proved else None
            for verdict in ("testable", "untestable", "aborted")
        },
        **share_with_interval("testable_coverage", exposed, not_untestable, record.probability),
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


class Blocks:
    """A unit's blocks, which are its instances or its source lines.

    Attributes:
        of_fault: For each of the unit's faults, before collapsing, the number of its block.
    """

    def __init__(self, record: UnitRecord, by: Grouping) -> None:
        fault_list, stages = record.fault_list, record.netlist.stages
        keys = [stage.name if by == "instance" else stage.source for stage in stages]
        stages_by_block = defaultdict(list)
        for key, stage in zip(keys, stages, strict=True):
            stages_by_block[key].append(stage)
        index = {key: block for block, key in enumerate(stages_by_block)}
        block_of_stage = np.array([index[key] for key in keys])
        self.of_fault: NDArray[np.int64] = block_of_stage[
            fault_list.stages(np.arange(len(fault_list)))
        ]
        self._stages = list(stages_by_block.values())

    def __len__(self) -> int:
        return len(self._stages)

    def labels(self, numbers: Iterable[int]) -> dict[str, list[str]]:
        """Return the columns `instance` and `source` for the blocks with these numbers."""
        groups = [self._stages[number] for number in numbers]
        return {
            "instance": [_instance_label(group) for group in groups],
            "source": [_source_lines(group) for group in groups],
        }


def _block_medians(blocks: NDArray[np.int64], values: Floats, count: int) -> Floats:
    """Return the lower median of each of `count` blocks' values, ignoring NaN.

    `blocks[i]` is the block of `values[i]`. A block without values gets NaN.
    """
    blocks, values = blocks[~np.isnan(values)], values[~np.isnan(values)]
    sizes = np.bincount(blocks, minlength=count)
    ordered = np.append(values[np.lexsort([values, blocks])], np.nan)
    return ordered[np.where(sizes > 0, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)]


def _signature_measures(record: UnitRecord) -> dict[str, Floats]:
    """Return, for each measure that the ranking uses, an array with a value for each signature.

    Each array ends with one extra entry, so that index -1 gives the value for a masked fault. NaN
    means that the measure does not apply.
    """
    signatures = record.signatures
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
        "silent_rate": np.append(silent_rates(record), 0),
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
        sampled faults: `coverage` is the share that some vector exposed, `testable_coverage` the
        same without the faults that are proved untestable (null if there are no proofs),
        `silent_rate` the mean share of vectors with a silent error, and `catastrophic` the share
        that are silent and caused an error of at least 100 times a dot product's typical size. Over
        the silent faults alone, `bits` is the mean number of bits flipped in a wrong result, and
        `error_median` is the median relative error. For transient faults, `silent_rate` is a share
        of the strikes, and the table also has the columns of `strike_figures`.
    """
    fault_list, all_blocks = record.fault_list, Blocks(record, by)
    fault_counts = np.bincount(all_blocks.of_fault, minlength=len(all_blocks))

    # Find each sampled fault's block, and its row of the signatures. A masked fault gets row -1.
    faults = record.faults
    rows = pc.index_in(faults["id"], record.signatures["id"]).fill_null(-1).to_numpy()
    was_sampled = pc.not_equal(faults["status"], "unsampled").to_numpy()[fault_list.classes]
    blocks, rows = all_blocks.of_fault[was_sampled], rows[fault_list.classes[was_sampled]]
    measures = _signature_measures(record)
    values = {name: measure[rows] for name, measure in measures.items()}
    untestable = pc.equal(faults["proof"], "untestable").fill_null(False).to_numpy()
    is_counted = ~untestable[fault_list.classes[was_sampled]] & record.is_proved
    values["testable_coverage"] = np.where(is_counted, values["coverage"], np.nan)

    def mean(name: str) -> Floats:
        known = ~np.isnan(values[name])
        totals = np.bincount(blocks[known], values[name][known], len(all_blocks))
        counts = np.bincount(blocks[known], minlength=len(all_blocks))
        means: Floats = totals / np.where(counts > 0, counts, np.nan)
        return means

    # A block's share comes from the sum over its sampled faults. Multiplying their mean by the
    # block's size would let one sampled fault decide the share of a large block.
    errors = np.bincount(blocks, values["silent_rate"], len(all_blocks))
    columns = {
        "block": np.arange(len(all_blocks)),
        "faults": fault_counts,
        "sampled": np.bincount(blocks, minlength=len(all_blocks)),
        "coverage": mean("coverage"),
        "testable_coverage": mean("testable_coverage"),
        "silent_rate": mean("silent_rate"),
        "share": errors / (errors.sum() or 1),
        "bits": mean("bits"),
        "error_median": _block_medians(blocks, values["error_median"], len(all_blocks)),
        "catastrophic": mean("catastrophic"),
    }
    if not record.model.is_permanent:
        sites = struck_sites(record)
        sampled_ids = faults["id"].take(fault_list.classes[was_sampled])
        sites = sites.take(pc.index_in(sampled_ids, sites["id"].combine_chunks()))
        columns |= strike_figures(sites, blocks, len(all_blocks))
    table = pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})
    table = table.sort_by([(name, "descending") for name in ORDERS[order]])
    # The other orders sort by means. A mean of a few faults says little, so a block with few
    # sampled faults goes last.
    too_few = table["sampled"].to_numpy() < np.minimum(table["faults"].to_numpy(), _MIN_SAMPLED)
    if order != "share":
        table = table.take(np.argsort(too_few, kind="stable"))
    # Naming thousands of blocks is slow, so only those that are returned get names.
    table = table.slice(0, most)
    labels = {
        "unit": pa.repeat(record.info["unit"], len(table)),
        **all_blocks.labels(table["block"].to_pylist()),
    }
    return pa.table(labels | {name: table[name] for name in columns if name != "block"})
