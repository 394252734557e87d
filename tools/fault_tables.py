"""The tables of docs/faults.md, computed from the bundled database."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from page_tables import Rows, with_tables
from stuckat.core.reports.spelling import percent
from stuckat.signatures_db.analysis.area import area_of, gpu_shares, sites_of
from stuckat.signatures_db.analysis.statistics import Effects, effects, status_margin, status_shares
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

PAGE = Path(__file__).resolve().parent.parent / "docs" / "faults.md"
# With fewer faults than this behind a unit's wrong results, its shares were seen to be far out.
LEAST_EFFECTIVE = 30


def current_records() -> list[UnitRecord]:
    return [record for record in bundled_records() if record.info["current"]]


def effects_of(record: UnitRecord, stage: str | None = None) -> Effects | None:
    weights = sites_of(record)
    if stage is not None:
        weights = weights * pc.equal(record.signatures["stage"], stage).to_numpy()
    return effects(record.signatures, weights)


def _pooled(records: Sequence[UnitRecord]) -> Effects | None:
    """Mix units as the GPU does."""
    shares = gpu_shares(current_records())
    weights = [area_of(each) * shares.get(each.info["unit"], 0) for each in records]
    results = [each.info["vectors"] * each.info["grid_columns"] for each in records]
    return effects(
        pa.concat_tables(each.signatures for each in records),
        np.concatenate(weights),
        np.repeat(np.array(results, float), [len(each) for each in weights]),
    )


def _interval(share: float, margin: float) -> str:
    digits = 1 if margin >= 0.001 else 3
    return f"{100 * share:.{digits}f} ± {100 * margin:.{digits}f}%"


def _estimate(found: Effects, name: str) -> str:
    share, margin = found.results[name], found.margins[name]
    if margin is None:
        return f"(~{float(f'{100 * share:.1g}'):g}%)" if share else "none seen"
    return _interval(share, margin)


def _units() -> Rows:
    yield "Unit", "Gates", "Collapsed faults", "Sampled", "Signatures", "Masked", "Silent"
    for record in current_records():
        counts = [record.info[name] for name in ("gates", "collapsed", "sampled")]
        shares = status_shares(record.sampled)
        yield (
            f"`{record.info['unit']}`",
            *(f"{count:,}" for count in (*counts, len(record.signatures))),
            *(
                _interval(shares[status], status_margin(record.sampled, status, record.probability))
                for status in ("masked", "silent")
            ),
        )


def _effect_rows(found_in: Mapping[str, Effects]) -> Rows:
    yield "Unit", "One bit", "Zeroed", "NaN", "Inf", "Median error", "Catastrophic"
    for unit, found in found_in.items():
        shares = (_estimate(found, name) for name in ("1", "zeroed", "NaN", "Inf"))
        worst = percent(found.severities.get("catastrophic", 0)) if found.severities else "-"
        yield f"`{unit}`", *shares, f"{found.error_median:.2g}", worst


def _effects() -> Rows:
    found = {each.info["unit"]: effects_of(each) for each in current_records()}
    return _effect_rows(
        {
            unit: each
            for unit, each in found.items()
            if each and each.effective_faults >= LEAST_EFFECTIVE
        }
    )


def _storage() -> Rows:
    """Count each fault alike, by dividing its counts by its own number of wrong results."""
    found = {
        each.info["unit"]: effects(
            each.signatures, sites_of(each), each.signatures["wrong"].to_numpy().clip(1.0)
        )
        for each in current_records()
        if each.info["family"] in STORAGE_FAMILIES
    }
    return (row[:-1] for row in _effect_rows({unit: each for unit, each in found.items() if each}))


def _secded() -> Rows:
    yield "Stage", "Sampled", "Silent"
    (record,) = (each for each in current_records() if each.info["unit"] == "cache_secded")
    sampled = record.sampled
    counts = {}
    for stage in sorted(sampled["stage"].unique().to_pylist()):
        statuses = sampled.filter(pc.field("stage") == stage)["status"].to_pylist()
        counts[stage] = (len(statuses), statuses.count("silent"))
    yield from ((f"`{stage}`", *pair) for stage, pair in counts.items() if pair[1])
    never = {stage: size for stage, (size, silent) in counts.items() if not silent}
    yield ", ".join(f"`{stage}`" for stage in never), f"{sum(never.values()):,}", 0


def _published() -> Rows:
    records = current_records()
    compute = [each for each in records if each.info["family"] in ("fma", "tensor")]
    ours = [found for group in (records, compute) if (found := _pooled(group))]
    yield "Share of wrong results", "NVIDIA", "Ours, by area", "Ours, arithmetic alone"
    yield "NaN or Inf", "1.01%", *(_estimate(each, "NaN or Inf") for each in ours)
    yield "One bit flipped", "under 40%", *(_estimate(each, "1") for each in ours)


def _area() -> Rows:
    yield "Unit", "Share of the area"
    yield from (
        (f"`{unit}`", percent(share)) for unit, share in gpu_shares(current_records()).items()
    )


def with_current_tables(page: str) -> str:
    tables = {"units": _units, "effects": _effects, "storage": _storage, "secded": _secded}
    return with_tables(page, tables | {"published": _published, "area": _area})
