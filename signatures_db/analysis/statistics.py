"""Estimate what a population of faults does, from the faults that were sampled.

A signature is the record of what one simulated fault did. All the faults in its class of equivalent
faults do the same, so every share here weights a signature by the size of its class.

A fault's status is "masked" if no input vector exposed it. Otherwise the hardware "corrected" or
"detected" the error, or the fault was "silent": it gave a wrong result with no alarm. It is
"undecided" if the stimulus cannot tell whether its errors are detected.

`stuckat db summary` prints the shares of each status, and the tables and figures in
docs/results/faults.md come from `effects`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.schema import OUTCOMES

SIGNATURE_OUTCOMES = (*OUTCOMES, "undecided")  # the values of the column `outcome`
STATUSES = ("masked", *SIGNATURE_OUTCOMES)
# Groups of wrong results by how many bits flipped, as slices of the `multiplicity` histogram.
BITS_AT_ONCE = {
    "1": slice(0, 1),
    "2 to 3": slice(1, 3),
    "4 to 7": slice(3, 7),
    "8+": slice(7, None),
}

Floats = NDArray[np.float64]


def _shares(labels: list[str | None], weights: Floats) -> dict[str, float]:
    """Return each label's share of the total weight, leaving out the labels that are None."""
    totals: dict[str, float] = {}
    for label, weight in zip(labels, weights.tolist(), strict=True):
        if label is not None:
            totals[label] = totals.get(label, 0) + weight
    return {label: total / sum(totals.values()) for label, total in totals.items()}


def _margin(parts: Floats, wholes: Floats) -> float:
    """Return the half-width of a 95% interval for the ratio estimate `sum(parts) / sum(wholes)`."""
    deviations = parts - parts.sum() / wholes.sum() * wholes
    return float(1.96 * np.linalg.norm(deviations) / wholes.sum())


def _effective_size(weights: Floats) -> float:
    """Return Kish's effective sample size: how many equal weights would be as precise as these."""
    return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0


def share_with_interval(name: str, count: float, total: int, probability: float) -> dict[str, Any]:
    """Return `count / total` as `name`, with a 95% interval, or None for each if `total` is 0.

    The interval is Wilson's, with a finite-population correction for the `probability` with which
    each fault was sampled. So it has no width if every fault was.
    """
    if total == 0:
        return dict.fromkeys([name, f"{name}_low", f"{name}_high"])
    share, spread = count / total, 1.96**2 * (1 - probability) / total
    middle = (share + spread / 2) / (1 + spread)
    half_width = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return {
        name: share,
        f"{name}_low": float(min(middle - half_width, share)),
        f"{name}_high": float(max(middle + half_width, share)),
    }


def status_shares(sampled: pa.Table) -> dict[str, float]:
    """Return the share of faults with each status, from rows of one `UnitRecord.sampled` table."""
    shares = _shares(sampled["status"].to_pylist(), sampled["weight"].to_numpy())
    return {status: shares.get(status, 0.0) for status in STATUSES}


def status_margin(sampled: pa.Table, status: str, probability: float) -> float:
    """Return the half-width of a 95% interval around one share from `status_shares`.

    Args:
        sampled: Rows of one `UnitRecord.sampled` table.
        status: One of `STATUSES`.
        probability: The chance that a fault was sampled. The margin falls to 0 as this nears 1.
    """
    weights = sampled["weight"].to_numpy().astype(np.float64)
    matching = weights * pc.equal(sampled["status"], status).to_numpy()
    return _margin(matching, weights) * float(np.sqrt(1 - probability))


@dataclass(frozen=True, slots=True, kw_only=True)
class Effects:
    """What a group of silent faults does to results.

    Attributes:
        results: The share of all wrong results that is of each kind, so a fault with more wrong
            results counts for more. The keys are those of `BITS_AT_ONCE`, and "zeroed", "NaN",
            "Inf" and "NaN or Inf".
        margins: The half-width of a 95% interval around each of those shares. It is None where the
            share rests on an effective sample size of fewer than ten faults.
        effective_faults: The effective sample size behind `results`, in faults.
        shapes: The share of the faults that have each shape, which says which results go wrong
            together, such as "element" or "row".
        severities: The share of the faults in each class of severity, such as "minor" or "major".
        error_median: The median, over the faults, of each fault's median relative error.
    """

    results: dict[str, float]
    margins: dict[str, float | None]
    effective_faults: float
    shapes: dict[str, float]
    severities: dict[str, float]
    error_median: float


def effects(signatures: pa.Table, weights: Floats, results: Floats | float = 1.0) -> Effects | None:
    """Summarise the silent faults among some signatures, or return None if there are none.

    Args:
        signatures: Rows of the signatures table, from one unit or several.
        weights: How likely each fault is, on any scale. Shape (signatures,).
        results: How many results each fault's unit produced over its whole stimulus. This makes the
            counts of different units comparable.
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
        counts[label] = np.array([sum(histogram[bits]) for histogram in histograms])
    errors = table["error_median"].to_numpy()
    known = ~np.isnan(errors)
    return Effects(
        results={name: float(rates @ count / wrong.sum()) for name, count in counts.items()},
        margins={
            name: _margin(rates * count, wrong) if _effective_size(rates * count) >= 10 else None
            for name, count in counts.items()
        },
        effective_faults=_effective_size(wrong),
        shapes=_shares(table["shape"].to_pylist(), weights),
        severities=_shares(list(map(severity_class, table["severity"].to_pylist())), weights),
        error_median=(
            float(np.quantile(errors[known], 0.5, weights=weights[known], method="inverted_cdf"))
            if known.any()
            else np.nan
        ),
    )
