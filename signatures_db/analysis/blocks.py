"""Fault coverage, and which parts of a design the silent errors come from."""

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

# What each order sorts by, largest first. A design without number formats has only `bits`.
ORDERS = {
    "share": ["share"],
    "rate": ["silent_rate"],
    "severity": ["catastrophic", "error_median", "bits"],
}
_LEAST_SAMPLED = 10


def coverage(record: UnitRecord) -> dict[str, Any]:
    """Give the share of collapsed faults that some vector exposes, as test engineers count it.

    For a sample, the interval is Wilson's at 95%, narrowed by the share of faults sampled.
    """
    sampled, exposed = record.info["sampled"], len(record.signatures)
    share, spread = exposed / sampled, 1.96**2 * (1 - record.probability) / sampled
    middle = (share + spread / 2) / (1 + spread)
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return {
        "coverage": share,
        "coverage_low": float(min(middle - half, share)),
        "coverage_high": float(max(middle + half, share)),
        "undetected": sampled - exposed,
    }


def _span(stages: list[Stage]) -> str:
    """Give each file of these stages with its first and last line."""
    lines = defaultdict(list)
    for stage in stages:
        file, _, line = stage.source.rpartition(":")
        lines[file].append(int(line) if line.isdecimal() else 0)
    return ", ".join(
        f"{file}:{min(own)}" + (f"-{max(own)}" if max(own) > min(own) else "")
        for file, own in lines.items()
    )


def _medians(blocks: NDArray[np.int64], values: Floats, count: int) -> Floats:
    """Give each block's lower median, leaving out NaN."""
    blocks, values = blocks[~np.isnan(values)], values[~np.isnan(values)]
    sizes = np.bincount(blocks, minlength=count)
    ordered = np.append(values[np.lexsort([values, blocks])], np.nan)
    return ordered[np.where(sizes > 0, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)]


def _measures(signatures: pa.Table, vectors: int) -> dict[str, Floats]:
    """Give each signature's figures, and last those of a masked fault. NaN means none."""
    silent = signatures["silent"].to_numpy()
    histograms = signatures["multiplicity"].combine_chunks()
    counts, owners = histograms.flatten().to_numpy(), histograms.value_parent_indices().to_numpy()
    bits = np.arange(len(counts)) - np.searchsorted(owners, owners) + 1
    wrong = signatures["wrong"].to_numpy()
    severity = signatures["severity"].to_numpy()
    harmless = np.nan if np.isnan(severity).all() else 0.0
    of_silent = {
        "bits": np.bincount(owners, counts * bits, len(silent)) / np.where(wrong, wrong, np.nan),
        "error_median": signatures["error_median"].to_numpy(),
    }
    return {
        "coverage": np.append(np.ones(len(silent)), 0),
        "silent_rate": np.append(silent / vectors, 0),
        "catastrophic": np.append((severity >= SEVERITY_CLASSES["catastrophic"]) & (silent > 0), 0)
        + harmless,
        **{name: np.append(np.where(silent, v, np.nan), np.nan) for name, v in of_silent.items()},
    }


def rank_blocks(record: UnitRecord, by: Grouping, order: str = "share") -> pa.Table:
    """Give a row for each instance, or each source line, with means over its sampled faults.

    Each member of a class counts in the block where it lies, with the class's signature.
    """
    listed, stages = record.fault_list, record.netlist.stages
    members = defaultdict(list)
    for stage in stages:
        members[stage.name if by == "instance" else stage.source].append(stage)
    index = {stage: block for block, own in enumerate(members.values()) for stage in own}
    block_of = np.array([index[stage] for stage in stages])[listed.stages(np.arange(len(listed)))]
    sites = np.bincount(block_of, minlength=len(members))

    faults = record.faults
    rows = pc.index_in(faults["id"], record.signatures["id"]).fill_null(-1).to_numpy()
    was_sampled = pc.not_equal(faults["status"], "unsampled").to_numpy()[listed.classes]
    blocks, rows = block_of[was_sampled], rows[listed.classes[was_sampled]]
    values = {
        name: each[rows]
        for name, each in _measures(record.signatures, record.info["vectors"]).items()
    }

    def mean(name: str) -> Floats:
        known = ~np.isnan(values[name])
        totals, counts = (
            np.bincount(blocks[known], w, len(members)) for w in (values[name][known], None)
        )
        means: Floats = totals / np.where(counts > 0, counts, np.nan)
        return means

    # A block's total, not its mean times its size: that would make one unlucky draw a whole block.
    errors = np.bincount(blocks, values["silent_rate"], len(members))
    names = [list(dict.fromkeys(stage.name for stage in own)) for own in members.values()]
    names = [[name for name in own if name != PORT_STAGE] or own for own in names]
    columns = {
        "unit": pa.repeat(record.info["unit"], len(members)),
        "instance": [own[0] + (f" and {len(own) - 1} more" if own[1:] else "") for own in names],
        "source": [_span(own) for own in members.values()],
        "faults": sites,
        "sampled": np.bincount(blocks, minlength=len(members)),
        "coverage": mean("coverage"),
        "silent_rate": mean("silent_rate"),
        "share": errors / (errors.sum() or 1),
        "bits": mean("bits"),
        "error_median": _medians(blocks, values["error_median"], len(members)),
        "catastrophic": mean("catastrophic"),
    }
    table = pa.table({name: pa.array(each, from_pandas=True) for name, each in columns.items()})
    # A mean of a few sampled faults says little, so it does not get to lead.
    table = table.sort_by([(name, "descending") for name in ORDERS[order]])
    thin = table["sampled"].to_numpy() < np.minimum(table["faults"].to_numpy(), _LEAST_SAMPLED)
    return table if order == "share" else table.take(np.argsort(thin, kind="stable"))
