"""What a group of faults does, estimated from a sample. Every share weights a class by its size."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.signatures_db.schema import OUTCOMES
from stuckat.signatures_db.signature import severity_class

STATUSES = ("masked", *OUTCOMES)
BITS_AT_ONCE = {
    "1": slice(0, 1),
    "2 to 3": slice(1, 3),
    "4 to 7": slice(3, 7),
    "8+": slice(7, None),
}

Floats = NDArray[np.float64]


def _shares(labels: list[str | None], weights: Floats) -> dict[str, float]:
    totals: dict[str, float] = {}
    for label, weight in zip(labels, weights.tolist(), strict=True):
        if label is not None:
            totals[label] = totals.get(label, 0) + weight
    return {label: total / sum(totals.values()) for label, total in totals.items()}


def status_shares(faults: pa.Table) -> dict[str, float]:
    """Give each status's share of the fault sites, from one unit's rows of the faults table."""
    sampled = faults.filter(pc.field("status") != "unsampled")
    shares = _shares(sampled["status"].to_pylist(), sampled["weight"].to_numpy())
    return {status: shares.get(status, 0.0) for status in STATUSES}


def status_margin(faults: pa.Table, status: str) -> float:
    """Give the half-width of a 95% interval around one of those shares (a ratio estimator)."""
    sampled = faults.filter(pc.field("status") != "unsampled")
    weights = sampled["weight"].to_numpy()
    deviations = pc.equal(sampled["status"], status).to_numpy() - status_shares(faults)[status]
    unseen = 1 - sampled["probability"][0].as_py()
    return float(1.96 * np.sqrt(unseen * np.sum((weights * deviations) ** 2)) / weights.sum())


@dataclass(frozen=True, slots=True, kw_only=True)
class Effects:
    # Shares of the wrong results, so that a fault counts by how often it acts.
    bits_at_once: dict[str, float]
    zeroed: float
    nans: float
    infs: float
    # Over the faults.
    shapes: dict[str, float]
    severities: dict[str, float]
    error_median: float  # the median of the faults' own median relative errors


def effects(signatures: pa.Table, weights: Floats, results: Floats | float = 1.0) -> Effects | None:
    """Summarise the silent faults among signatures, or give None if there are none.

    `weights` says how likely each is, and `results` how many results its unit gave in all.
    """
    silent = pc.equal(signatures["outcome"], "silent").to_numpy() & (weights > 0)
    if not silent.any():
        return None
    rates = (weights / results)[silent]
    table, weights = signatures.filter(silent), weights[silent]
    wrong = float(rates @ table["wrong"].to_numpy())
    histograms = table["multiplicity"].to_pylist()
    errors = table["error_median"].to_numpy()
    known = ~np.isnan(errors)
    return Effects(
        bits_at_once={
            label: float(rates @ [sum(each[bits]) for each in histograms]) / wrong
            for label, bits in BITS_AT_ONCE.items()
        },
        zeroed=float(rates @ table["zeroed"].to_numpy()) / wrong,
        nans=float(rates @ table["nans"].to_numpy()) / wrong,
        infs=float(rates @ table["infs"].to_numpy()) / wrong,
        shapes=_shares(table["shape"].to_pylist(), weights),
        severities=_shares(list(map(severity_class, table["severity"].to_pylist())), weights),
        error_median=(
            float(np.quantile(errors[known], 0.5, weights=weights[known], method="inverted_cdf"))
            if known.any()
            else np.nan
        ),
    )
