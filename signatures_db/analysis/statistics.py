"""What a group of faults does, estimated from a sample. Every share weights a class by its size."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.schema import OUTCOMES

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


def _margin(parts: Floats, wholes: Floats) -> float:
    """Give the half-width of a 95% interval around `sum(parts) / sum(wholes)`, over a sample."""
    deviations = parts - parts.sum() / wholes.sum() * wholes
    return float(1.96 * np.linalg.norm(deviations) / wholes.sum())


def _effective(weights: Floats) -> float:
    """Give Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0


def status_shares(sampled: pa.Table) -> dict[str, float]:
    """Give each status's share of the fault sites, from rows of one unit's `sampled` table."""
    shares = _shares(sampled["status"].to_pylist(), sampled["weight"].to_numpy())
    return {status: shares.get(status, 0.0) for status in STATUSES}


def status_margin(sampled: pa.Table, status: str, probability: float) -> float:
    """Give the margin of one of those shares; sampling most of the faults narrows it."""
    weights = sampled["weight"].to_numpy().astype(np.float64)
    matching = weights * pc.equal(sampled["status"], status).to_numpy()
    return _margin(matching, weights) * float(np.sqrt(1 - probability))


@dataclass(frozen=True, slots=True, kw_only=True)
class Effects:
    # Shares of the wrong results, so that a fault counts by how often it acts.
    results: dict[str, float]  # by BITS_AT_ONCE's labels, "zeroed", "NaN", "Inf", "NaN or Inf"
    margins: dict[str, float | None]  # of those; None where a handful of faults decide the share
    effective_faults: float  # how many equal faults the wrong results are worth as a sample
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
    wrong = rates * table["wrong"].to_numpy()
    histograms = table["multiplicity"].to_pylist()
    zeroed, nans, infs = (table[name].to_numpy() for name in ("zeroed", "nans", "infs"))
    counts = {"zeroed": zeroed, "NaN": nans, "Inf": infs, "NaN or Inf": nans + infs}
    for label, bits in BITS_AT_ONCE.items():
        counts[label] = np.array([sum(each[bits]) for each in histograms])
    errors = table["error_median"].to_numpy()
    known = ~np.isnan(errors)
    return Effects(
        results={name: float(rates @ each / wrong.sum()) for name, each in counts.items()},
        margins={
            name: _margin(rates * each, wrong) if _effective(rates * each) >= 10 else None
            for name, each in counts.items()
        },
        effective_faults=_effective(wrong),
        shapes=_shares(table["shape"].to_pylist(), weights),
        severities=_shares(list(map(severity_class, table["severity"].to_pylist())), weights),
        error_median=(
            float(np.quantile(errors[known], 0.5, weights=weights[known], method="inverted_cdf"))
            if known.any()
            else np.nan
        ),
    )
