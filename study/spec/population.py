"""The faults that a sample is drawn from, and the weights that undo oversampling."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, unknown_name
from stuckat.signatures_db.analysis.area import area_of
from stuckat.signatures_db.database import Database, current_units
from stuckat.signatures_db.signature import SEVERITY_CLASSES, severity_class
from stuckat.signatures_db.storage.record import UnitRecord

UNRATED = "unrated"  # storage has no dot product to measure a severity on
CLASSES = (*SEVERITY_CLASSES, UNRATED)


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """What a run's row says of its fault."""

    fault: str
    unit: str | None = None
    stage: str | None = None
    severity: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Population:
    members: list[Member]  # by class, so that evenly spaced draws fill each class evenly
    totals: NDArray[np.float64]  # running, of the chances to be drawn
    weights: NDArray[np.float64]  # each one's share of the area, over that chance

    def at(self, share: float) -> tuple[Member, float]:
        index = int(np.searchsorted(self.totals, share * self.totals[-1]))
        return self.members[index], float(self.weights[index])


def units_for(name: str, fmt: str, units: Mapping[str, UnitRecord]) -> list[str]:
    """Take a unit's name as it is. A family's, such as `fma`, means its units in a format."""
    if name in units:
        return [name]
    suffixes = ("e4m3", "e5m2") if fmt == "fp8" else (fmt,)
    if found := [unit for suffix in suffixes if (unit := f"{name}_{suffix}") in units]:
        return found
    families = [
        unit.removesuffix(f"_{each.info['format']}") for unit, each in sorted(units.items())
    ]
    if name in families:
        raise OptionError(f"{name} has no unit for {fmt}; name one whole, or leave {fmt} out")
    raise unknown_name("unit", name, [*families, *units])


@functools.lru_cache(maxsize=64)
def _silent(record: UnitRecord) -> list[tuple[Member, float]]:
    table, eligible = record.signatures, record.corrupting
    rows = table.select(["id", "unit", "stage", "severity"]).filter(eligible).to_pylist()
    return [
        (member_of(row), area) for row, area in zip(rows, area_of(record)[eligible], strict=True)
    ]


def member_of(row: Mapping[str, object]) -> Member:
    severity = row["severity"]
    return Member(
        fault=str(row["id"]),
        unit=str(row["unit"]),
        stage=str(row["stage"]),
        severity=severity_class(severity if isinstance(severity, float) else None) or UNRATED,
    )


def population_of(
    db: Database, areas: Mapping[str, float], fmt: str, oversample: Mapping[str, float]
) -> Population:
    """Gather the faults that silently corrupt results, each by the area that it stands for."""
    units, found = current_units(db), []
    for name, area in areas.items():
        for unit in (own := units_for(name, fmt, units)):
            if not (silent := _silent(units[unit])):
                raise OptionError(f"{unit} has no fault that silently corrupts a result")
            found += [(member, share * area / len(own)) for member, share in silent]
    found.sort(key=lambda each: CLASSES.index(str(each[0].severity)))
    members, shares = [each[0] for each in found], np.array([each[1] for each in found])
    factors = np.array([oversample.get(str(each.severity), 1.0) for each in members])
    totals = np.cumsum(shares * factors)
    return Population(members=members, totals=totals, weights=totals[-1] / shares.sum() / factors)
