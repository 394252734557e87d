"""The faults that a random sample is drawn from, and the weights that undo oversampling.

Each fault represents a part of its unit's silicon area. Its chance of being drawn is proportional
to that area, times the spec's `oversample` factor for its severity class. Its *weight* is how much
its run counts in an estimate. The weight is inversely proportional to the factor, so that a
weighted share of runs estimates a share of all the faults. `plan.py` does the drawing.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import split_id
from stuckat.signatures_db.analysis.area import area_of
from stuckat.signatures_db.analysis.paths import is_near_critical
from stuckat.signatures_db.database import Database, current_units
from stuckat.signatures_db.signature import SEVERITY_CLASSES, severity_class
from stuckat.signatures_db.storage.record import UnitRecord

UNRATED = "unrated"  # Severity is measured on a dot product, which a storage unit does not compute.
SEVERITIES = (*SEVERITY_CLASSES, UNRATED)


@dataclass(frozen=True, slots=True, kw_only=True)
class FaultInfo:
    """The columns of a study's table that describe a run's fault.

    Attributes:
        fault: Its ID, or "bit_flip".
        unit: The unit that it lies in. A bit flip has none.
        stage: The part of that unit that it lies in, such as "multiply".
        severity: One of `SEVERITIES`, or None for a fault without a signature.
    """

    fault: str
    unit: str | None = None
    stage: str | None = None
    severity: str | None = None

    @property
    def model(self) -> FaultModel:
        """The fault's model. A bit flip is listed with the default one."""
        parts = split_id(self.fault)
        return parts[1].model if parts else STUCK_AT


@dataclass(frozen=True, slots=True, kw_only=True)
class Population:
    """The faults that a sample can draw.

    Attributes:
        faults: The faults, sorted by severity class, so that evenly spaced draws give each class
            its due share.
        cumulative_chances: The running total of their chances of being drawn, not normalised.
        weights: Each one's share of the area, divided by its chance of being drawn.
    """

    faults: list[FaultInfo]
    cumulative_chances: NDArray[np.float64]
    weights: NDArray[np.float64]

    def draw(self, quantile: float) -> tuple[FaultInfo, float]:
        """Turn a uniform random `quantile`, from 0 to 1, into a fault and that fault's weight."""
        total = self.cumulative_chances[-1]
        index = int(np.searchsorted(self.cumulative_chances, quantile * total))
        return self.faults[index], float(self.weights[index])


def _units_named(name: str, fmt: str, units: Mapping[str, UnitRecord]) -> list[str]:
    """List the units that a name means.

    A unit's full name means that unit. A family, such as "fma", means its units in format `fmt`.
    """
    if name in units:
        return [name]
    suffixes = ("e4m3", "e5m2") if fmt == "fp8" else (fmt,)
    candidates = [f"{name}_{suffix}" for suffix in suffixes]
    if matches := [unit for unit in candidates if unit in units]:
        return matches
    families = [
        unit.removesuffix(f"_{record.info['format']}") for unit, record in sorted(units.items())
    ]
    if name in families:
        raise OptionError(
            f"{name} has no unit for {fmt}; give a unit's full name, or leave {fmt} out"
        )
    raise unknown_name_error("unit", name, [*families, *units])


def _records_named(name: str, fmt: str, db: Database, model: FaultModel) -> list[UnitRecord]:
    """Return one model's records of the units that a name means. Each must have that model."""
    known: dict[str, UnitRecord] = {}
    for other in FAULT_MODELS.values():
        known |= current_units(db, other)
    units, records = _units_named(name, fmt, known), current_units(db, model)
    for unit in units:
        if unit not in records:
            raise OptionError(
                f"no database has {model} faults of {unit}; set another fault_model, or simulate "
                f"them with `stuckat extract --fault-model {model}` and give --db"
            )
    return [records[unit] for unit in units]


@functools.lru_cache(maxsize=64)
def _silent_faults(
    record: UnitRecord, near_critical: float | None
) -> list[tuple[FaultInfo, float]]:
    """List a unit's faults that silently corrupt results, each with its share of the area."""
    table, eligible = record.signatures, record.corrupting
    if near_critical is not None:
        eligible = eligible & is_near_critical(record, near_critical)
    rows = table.select(["id", "unit", "stage", "severity"]).filter(eligible).to_pylist()
    areas = area_of(record)[eligible]
    return [(fault_info(row), area) for row, area in zip(rows, areas, strict=True)]


def fault_info(signature: Mapping[str, object]) -> FaultInfo:
    """Describe a fault from its signature's `id`, `unit`, `stage` and numeric `severity`."""
    severity = signature["severity"]
    return FaultInfo(
        fault=str(signature["id"]),
        unit=str(signature["unit"]),
        stage=str(signature["stage"]),
        severity=severity_class(severity if isinstance(severity, float) else None) or UNRATED,
    )


def population_of(
    db: Database,
    areas: Mapping[str, float],
    fmt: str,
    oversample: Mapping[str, float],
    model: FaultModel,
    near_critical: float | None,
) -> Population:
    """Gather the faults that silently corrupt results, from the units that `areas` names.

    Args:
        db: The database, whose current revisions are used.
        areas: The relative area of each unit, or of each family of units such as "fma". A family's
            units share its area equally.
        fmt: The training's number format, which chooses a family's units.
        oversample: By severity class, a factor on a fault's chance of being drawn.
        model: The model of the faults.
        near_critical: If set, keep only the sites on a path that is at least this share of its
            unit's longest.
    """
    faults_and_areas = []
    for name, area in areas.items():
        records = _records_named(name, fmt, db, model)
        for record in records:
            if not (silent := _silent_faults(record, near_critical)):
                where = " on so long a path; lower near_critical" if near_critical else ""
                raise OptionError(
                    f"{record.info['unit']} has no fault that silently corrupts a result{where}"
                )
            faults_and_areas += [(info, share * area / len(records)) for info, share in silent]
    faults_and_areas.sort(key=lambda pair: SEVERITIES.index(str(pair[0].severity)))
    faults = [info for info, _ in faults_and_areas]
    fault_areas = np.array([area for _, area in faults_and_areas])
    factors = np.array([oversample.get(str(info.severity), 1.0) for info in faults])
    cumulative_chances = np.cumsum(fault_areas * factors)
    return Population(
        faults=faults,
        cumulative_chances=cumulative_chances,
        weights=cumulative_chances[-1] / fault_areas.sum() / factors,
    )
