"""Compute the tables of docs/results/faults.md from the bundled database.

`make figures` writes them into the page, through `fault_figures.py`. A test in tests/test_docs.py
computes them again, and fails if the page is out of date.

A fault is *masked* if no input vector exposed it, and *silent* if it gave a wrong result without an
alarm. Only a sample of each unit's faults was simulated, so each fault is weighted by the number of
faults that it represents.
"""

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
from stuckat.signatures_db.storage.schema import PROOFS

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE = DOCS / "results" / "faults.md"
# A unit's shares of wrong results are shown only if its weighted sample is worth at least this many
# unweighted faults. With smaller samples, we saw estimates that were far from the exact figures.
MIN_EFFECTIVE_FAULTS = 30


def current_records() -> list[UnitRecord]:
    """Return the record of each bundled unit's current netlist."""
    return [record for record in bundled_records() if record.info["current"]]


def effects_of(record: UnitRecord, stage: str | None = None) -> Effects | None:
    """Summarise what a unit's silent faults do, or return None if it has none.

    Args:
        record: The unit.
        stage: Count only the faults in this RTL stage. By default, all faults count.
    """
    weights = sites_of(record)
    if stage is not None:
        weights = weights * pc.equal(record.signatures["stage"], stage).to_numpy()
    return effects(record.signatures, weights)


def _effects_by_area(records: Sequence[UnitRecord]) -> Effects | None:
    """Summarise the silent faults of several units, weighted by their shares of a GPU's area."""
    shares = gpu_shares(current_records())
    weights = [area_of(record) * shares.get(record.info["unit"], 0) for record in records]
    result_counts = [record.info["vectors"] * record.info["grid_columns"] for record in records]
    return effects(
        pa.concat_tables(record.signatures for record in records),
        np.concatenate(weights),
        np.repeat(np.array(result_counts, float), [len(record.signatures) for record in records]),
    )


def _format_interval(share: float, margin: float) -> str:
    digits = 1 if margin >= 0.001 else 3
    return f"{100 * share:.{digits}f} ± {100 * margin:.{digits}f}%"


def _format_share(summary: Effects, name: str) -> str:
    """Write a share of wrong results with its margin, or in brackets if it rests on few faults."""
    share, margin = summary.results[name], summary.margins[name]
    if margin is not None:
        return _format_interval(share, margin)
    if share == 0:
        return "none seen"
    one_digit = float(f"{100 * share:.1g}")
    return f"(~{one_digit:g}%)"


def _units_table() -> Rows:
    """Give each unit's size, and its shares of masked and silent faults."""
    yield (
        "Unit",
        "Gates",
        "Collapsed faults",
        "Sampled faults",
        "Signatures",
        "Masked sites",
        "Silent sites",
    )
    for record in current_records():
        counts = [record.info[name] for name in ("gates", "collapsed", "sampled")]
        shares = status_shares(record.sampled)
        yield (
            f"`{record.info['unit']}`",
            *(f"{count:,}" for count in (*counts, len(record.signatures))),
            *(
                _format_interval(
                    shares[status], status_margin(record.sampled, status, record.probability)
                )
                for status in ("masked", "silent")
            ),
        )


def _effect_rows(summaries: Mapping[str, Effects], *, with_severity: bool) -> Rows:
    """Give a row for each unit in `summaries`, which says what its wrong results look like."""
    header = [
        "Unit",
        "One bit flipped",
        "Became zero",
        "Became NaN",
        "Became Inf",
        "Median relative error",
    ]
    yield [*header, "Catastrophic faults"] if with_severity else header
    for unit, summary in summaries.items():
        shares = (_format_share(summary, name) for name in ("1", "zeroed", "NaN", "Inf"))
        row = [f"`{unit}`", *shares, f"{summary.error_median:.2g}"]
        if with_severity:
            severities = summary.severities
            row.append(percent(severities.get("catastrophic", 0)) if severities else "-")
        yield row


def _effects_table() -> Rows:
    """Describe the wrong results of the units whose samples are large enough."""
    summaries = {
        record.info["unit"]: summary
        for record in current_records()
        if (summary := effects_of(record)) and summary.effective_faults >= MIN_EFFECTIVE_FAULTS
    }
    return _effect_rows(summaries, with_severity=True)


def _storage_table() -> Rows:
    """Describe the wrong results of caches and register files, with every fault counting alike."""
    summaries = {}
    for record in current_records():
        if record.info["family"] not in STORAGE_FAMILIES:
            continue
        # Divide each fault's counts by its number of wrong results, so that a fault that is often
        # wrong counts no more than one that is seldom wrong.
        wrong_results = record.signatures["wrong"].to_numpy().clip(1.0)
        if summary := effects(record.signatures, sites_of(record), wrong_results):
            summaries[record.info["unit"]] = summary
    return _effect_rows(summaries, with_severity=False)


def _secded_table() -> Rows:
    """Count the silent faults in each stage of the SECDED cache. Stages with none share a row."""
    yield "Stage", "Sampled faults", "Silent faults"
    (record,) = (record for record in current_records() if record.info["unit"] == "cache_secded")
    safe_stages, safe_faults = [], 0
    for stage in sorted(record.sampled["stage"].unique().to_pylist()):
        statuses = record.sampled.filter(pc.field("stage") == stage)["status"].to_pylist()
        if "silent" in statuses:
            yield f"`{stage}`", len(statuses), statuses.count("silent")
        else:
            safe_stages.append(f"`{stage}`")
            safe_faults += len(statuses)
    yield ", ".join(safe_stages), f"{safe_faults:,}", 0


def _nvidia_table() -> Rows:
    """Set our shares beside the two figures in the abstract of arXiv 2605.04213."""
    records = current_records()
    arithmetic = [record for record in records if record.info["family"] in ("fma", "tensor")]
    ours = [summary for group in (records, arithmetic) if (summary := _effects_by_area(group))]
    yield "Wrong results that", "NVIDIA's study", "All our units", "Our FMAs and tensor cores only"
    yield "became NaN or Inf", "1.01%", *(_format_share(summary, "NaN or Inf") for summary in ours)
    yield "have one flipped bit", "under 40%", *(_format_share(summary, "1") for summary in ours)


def _area_table() -> Rows:
    yield "Unit", "Share of the area"
    for unit, share in gpu_shares(current_records()).items():
        yield f"`{unit}`", percent(share)


def _proofs_table() -> Rows:
    yield "Unit", "Collapsed faults", "Testable", "Untestable", "Aborted", "Masked but testable"
    for record in current_records():
        info, proofs = record.info, record.masked["proof"].to_pylist()
        counts = (f"{info[name]:,}" for name in ("collapsed", *PROOFS))
        yield f"`{info['unit']}`", *counts, f"{proofs.count('testable'):,} of {len(proofs):,}"


def with_current_tables(page: str) -> str:
    """Return the page with all its generated tables computed afresh.

    Args:
        page: The text of docs/results/faults.md.
    """
    tables = {
        "units": _units_table,
        "proofs": _proofs_table,
        "effects": _effects_table,
        "storage": _storage_table,
        "secded": _secded_table,
        "published": _nvidia_table,
        "area": _area_table,
    }
    return with_tables(page, tables)
