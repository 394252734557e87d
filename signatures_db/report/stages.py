"""What the faults in each RTL stage of a unit do: the figures behind the database report.

A unit is a hardware design, and a stage is a named part of it, such as `multiply`. Everything here
comes from two tables: the signatures, which say what each exposed fault did, and the masked faults,
which no input vector exposed. So it also works for an exported database that has no netlist.

A class of equivalent faults counts once for each of its members, in the stage of the fault whose ID
names the class. That is the stage by which `stuckat db list` filters. `analysis/blocks.py` instead
follows each member to its own gate, which needs the netlist.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.formats import FORMATS
from stuckat.signatures_db.analysis.vulnerability import silent_rates, strike_figures, struck_sites
from stuckat.signatures_db.signature import SEVERITY_CLASSES
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class StageSummary:
    """The sampled faults of one stage, taken together.

    Attributes:
        name: The stage's name. The copies of a stage in an array share it.
        sampled: How many classes of faults were simulated.
        error_share: The stage's share of all silent errors that the unit's faults cause.
        masked: The share of its faults that no vector exposed.
        silent: The share of its faults that corrupted a result with no alarm.
        catastrophic: The share of its faults that are silent and caused an error of at least 100
            times a dot product's typical size. It is None for a unit whose severity is not
            measured, such as a cache.
        silent_rate: The share of the vectors, or of the strikes of transient faults, in which one
            of its faults corrupted a result with no alarm.
        strikes: The figures of `strike_figures`, with None for NaN. A permanent fault has none.
    """

    name: str
    sampled: int
    error_share: float
    masked: float
    silent: float
    catastrophic: float | None
    silent_rate: float
    strikes: Mapping[str, float | None]


def _strikes_by_stage(record: UnitRecord) -> dict[str, dict[str, float | None]]:
    if record.model.is_permanent:
        return {}
    sites = struck_sites(record)
    stages, groups = np.unique(sites["stage"].to_pylist(), return_inverse=True)
    figures = strike_figures(sites, groups, len(stages))
    rows = pa.table({name: pa.array(values, from_pandas=True) for name, values in figures.items()})
    return dict(zip(stages.tolist(), rows.to_pylist(), strict=True))


def rank_stages(record: UnitRecord) -> list[StageSummary]:
    """Summarise each stage of a unit, with the largest share of silent errors first."""
    signatures = record.signatures
    weights = signatures["weight"].to_numpy().astype(np.float64)
    silent_rate = silent_rates(record)
    is_catastrophic = signatures["severity"].to_numpy() >= SEVERITY_CLASSES["catastrophic"]
    has_severity = signatures["severity"].null_count < len(signatures)

    def total_by_stage(table: pa.Table, values: NDArray[np.number]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for stage, value in zip(table["stage"].to_pylist(), values.tolist(), strict=True):
            totals[stage] += value
        return totals

    sampled = total_by_stage(record.sampled, np.ones(len(record.sampled)))
    faults = total_by_stage(record.sampled, record.sampled["weight"].to_numpy())
    masked = total_by_stage(record.masked, record.masked["weight"].to_numpy())
    errors = total_by_stage(signatures, weights * silent_rate)
    silent = total_by_stage(signatures, weights * (silent_rate > 0))
    catastrophic = total_by_stage(signatures, weights * (silent_rate > 0) * is_catastrophic)
    all_errors = sum(errors.values()) or 1.0
    strikes = _strikes_by_stage(record)
    summaries = [
        StageSummary(
            name=stage,
            sampled=round(sampled[stage]),
            error_share=errors[stage] / all_errors,
            masked=masked[stage] / count,
            silent=silent[stage] / count,
            catastrophic=catastrophic[stage] / count if has_severity else None,
            silent_rate=errors[stage] / count,
            strikes=strikes.get(stage, {}),
        )
        for stage, count in faults.items()
    ]
    return sorted(summaries, key=lambda summary: (-summary.error_share, summary.name))


def flip_rates(record: UnitRecord, stage: str) -> dict[int, float]:
    """Give, for each bit of the result, the share of a stage's wrong results in which it flipped.

    Only silent faults count, each in proportion to its wrong results. Bits count from the least
    significant. The dictionary is empty if no silent fault of the stage changed a result.
    """
    in_stage = pc.equal(record.signatures["stage"], stage).to_numpy()
    signatures = record.signatures.filter(record.corrupting & in_stage)
    if len(signatures) == 0:
        return {}
    weights = signatures["weight"].to_numpy().astype(np.float64)
    rises, falls = (signatures[name].combine_chunks() for name in ("rises", "falls"))
    flips = rises.flatten().to_numpy() + falls.flatten().to_numpy()
    signature_of_count = rises.value_parent_indices().to_numpy()
    # A unit with a number format stores a count for every bit of it. Any other unit stores counts
    # only for the bits that flipped, and lists those bits.
    if signatures["bits"].null_count:
        bits = np.arange(len(flips)) - np.searchsorted(signature_of_count, signature_of_count)
    else:
        bits = signatures["bits"].combine_chunks().flatten().to_numpy()
    totals = np.bincount(bits, flips * weights[signature_of_count])
    return dict(enumerate((totals / (weights @ signatures["wrong"].to_numpy())).tolist()))


def field_of_bit(record: UnitRecord, bit: int) -> str:
    """Name the field of the result that holds a bit, or give "data" if it is not floating-point."""
    result_format = FORMATS.get(record.info["result_format"])
    return result_format.field(bit) if result_format else "data"
