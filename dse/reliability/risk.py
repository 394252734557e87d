"""The chance that one defect lies where it silently harms training. docs/reliability.md says why.

Every uncertain figure is an array: its expected value, and then seeded draws from its posterior.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv

from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.files.atomic import digest
from stuckat.core.seeds import uniform
from stuckat.dse.design.space import (
    A100,
    ARITHMETIC,
    CHECKSUMS,
    DUPLICATION,
    NONE,
    SECDED,
    Design,
    gpu_of,
)
from stuckat.dse.gpu.hardware import Gpu, Numbers
from stuckat.dse.reliability.evidence import FEATURES, Evidence, kind_of
from stuckat.signatures_db.analysis.area import GATE_AREA, SRAM_BIT_AREA, area_of
from stuckat.signatures_db.database import Database, current_units, records_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

Draws = NDArray[np.float64]

UNITS = {"arrays": "systolic_fp16", "alus": "fma_fp32"}  # a user may name others
CHECKSUM_TIME = 0.02  # of a step: amid the figures of benchmarks/detectors.py

_STORAGE_UNITS = ("regfile", "cache", "cache_parity", "cache_secded")
_DRAWS = 400
_PRIOR_FAULTS = 2  # how much a kind's estimate leans on the kinds around it
_REGISTER_BITS = 2048 * 8  # for each lane
_SHARED_STAGE = "ports"  # which the two copies of a duplicated unit have in common
_SPREAD = {"row": 1, "column": 1, "patch": 2, "periodic": 2}  # the dimensions that a shape spans


def amounts(gpu: Gpu) -> dict[str, Numbers]:
    """Count each part's multipliers, or its bits of data."""
    return {
        "arrays": gpu.elements,
        "alus": gpu.cores * gpu.lanes,
        "registers": gpu.cores * gpu.lanes * _REGISTER_BITS,
        "sram": gpu.cores * gpu.sram_kb * 2**13,
        "buffer": gpu.global_buffer_mb * 2**23,
    }


def _share(hits: Numbers, misses: Numbers, purpose: str) -> Draws:
    draws = betaincinv(hits, misses, np.append(0.5, uniform(0, purpose, _DRAWS)))
    shares: Draws = np.append(np.ravel(hits / (hits + misses))[0], draws[1:])
    return shares


def _count(expected: float, seen: float, purpose: str) -> Draws:
    """Blur a figure that rests on so many sampled faults."""
    draws: Draws = np.append(1, gammaincinv(seen, uniform(0, purpose, _DRAWS)) / seen)
    return expected * draws


def _parameters(record: UnitRecord) -> dict[str, int]:
    given = record.info["parameters"]
    return {each["name"]: int(each["value"]) for each in given if each["value"].isdecimal()}


def _amount_in(record: UnitRecord) -> int:
    """Give what `amounts` counts, for the RTL as it was simulated."""
    own, family = _parameters(record), record.info["family"]
    if family in STORAGE_FAMILIES:
        return own["DataBits"] * (own.get("Registers") or own["Ways"] * own["Sets"])
    grid = int(record.info["grid_rows"] * record.info["grid_columns"])
    return grid * (own["Products"] if family == "tensor" else 1)


@dataclass(frozen=True, slots=True)
class Risk:
    """Relative to the A100's."""

    parts: dict[str, float]
    low: float
    high: float


class Reliability:
    def __init__(self, db: Database, evidence: Evidence, units: Mapping[str, str] = UNITS) -> None:
        self._units, self._known, self._evidence = {**UNITS, **units}, current_units(db), evidence
        for part, name in self._units.items():
            if name not in self._known:
                raise unknown_name("unit", name, self._known)
            if self._known[name].info["family"] in STORAGE_FAMILIES:
                raise OptionError(f"{name} is storage, and the {part} need a unit that computes")
        self._harm = functools.cache(self._harm_of)
        self._silent = functools.cache(self._silent_of)
        self._per_amount = functools.cache(self._per_amount_of)
        self._reference = sum(self._absolute(A100).values(), np.zeros(1))
        if not self._reference.all():
            raise OptionError("no fault of these units is silent, so there is no risk to compare")

    def unused(self, db: Database) -> list[str]:
        """Give a database's units if it has none that a GPU is made of here."""
        own = sorted({each.info["unit"] for each in records_of(db).values()})
        return [] if {*own} & {*self._units.values(), *_STORAGE_UNITS} else own

    def reference_over(self, other: "Reliability") -> float:
        """Give the risk of an A100 of these units, over that of one of the other's."""
        return float(self._reference[0] / other._reference[0])

    @property
    def digest(self) -> str:
        infos = (self._known[each].info for each in (*self._units.values(), *_STORAGE_UNITS))
        keys = "unit", "revision", "stimulus_digest", "sampled"
        return digest(str(self._evidence), *(str(info[key]) for info in infos for key in keys))[:16]

    def _record(self, part: str, protection: str) -> UnitRecord:
        if part in ARITHMETIC:
            return self._known[self._units[part]]
        if protection in (NONE, DUPLICATION):
            return self._known["regfile" if part == "registers" else "cache"]
        return self._known[f"cache_{protection}"]

    def _growth(self, part: str, protection: str) -> float:
        """Give a part's size over its unprotected size."""
        if protection == DUPLICATION:
            return 2.0
        if protection in (NONE, CHECKSUMS):
            return 1.0
        coded, plain = self._record(part, protection), self._known["cache"]
        return float(coded.info["gates"] / plain.info["gates"])

    def area_factor(self, part: str, protection: str) -> float:
        """Give a part's area over its area with the A100's protection."""
        return self._growth(part, protection) / self._growth(
            part, NONE if part in ARITHMETIC else SECDED
        )

    def _harm_of(self, kind: str) -> Draws:
        """Give a kind's chance of harm. Its prior is that of the wider kind, and at last a half."""
        hits, faults = self._evidence.harm_for(kind)
        wider = kind.rpartition("/")[0]
        prior = np.clip(self._harm(wider), 0.01, 0.99) if wider else 0.5
        misses = faults - hits + _PRIOR_FAULTS * (1 - prior)
        return _share(hits + _PRIOR_FAULTS * prior, misses, f"harm {kind}")

    def _silent_of(self, record: UnitRecord, shared: bool) -> dict[tuple[str, str], Draws]:
        """Give the share of a unit's area whose faults are silent, by their kind and shape."""
        columns = [*FEATURES, "outcome", "shape", "stage"]
        areas, shares = area_of(record), defaultdict(list)
        for row, area in zip(record.signatures.select(columns).to_pylist(), areas, strict=True):
            if row["outcome"] == "silent" and (row["stage"] == _SHARED_STAGE or not shared):
                shares[kind_of(record, row), row["shape"]].append(area)
        found = {}
        for key, own in shares.items():
            total, purpose = sum(own), f"sites {record.name} {shared} {key}"
            seen = total**2 / np.square(own).sum() / max(1 - record.probability, 1e-9)
            found[key] = _count(total, seen, purpose)
        return found

    def _missed(self, record: UnitRecord) -> Draws:
        """Give the share of harmful faults that the checks miss: in the nearest units studied."""
        hits, runs = self._evidence.found_for(record.info["unit"])
        return _share(runs - hits + 1, hits + 1, "missed")

    def _per_amount_of(self, part: str, protection: str, side: float) -> Draws:
        record, total = self._record(part, protection), np.zeros(1 + _DRAWS)
        for (kind, shape), share in self._silent(record, protection == DUPLICATION).items():
            # In a wider array than the study's, each further row's worth is another chance of harm.
            reach = (side / self._evidence.side_for(kind)) ** (_SPREAD.get(shape, 0) if side else 0)
            total -= share * np.expm1(reach * np.log1p(-np.minimum(self._harm(kind), 1 - 1e-12)))
        if part in ARITHMETIC:
            size = record.info["gates"] * GATE_AREA / _amount_in(record)
        else:
            size = SRAM_BIT_AREA * (
                1 if protection == DUPLICATION else self._growth(part, protection)
            )
        risk: Draws = total * size * (self._missed(record) if protection == CHECKSUMS else 1)
        return risk

    def _absolute(self, design: Design) -> dict[str, Draws]:
        return {
            part: amount
            * self._per_amount(
                part, design[f"protect_{part}"], design["systolic_dim"] * (part == "arrays")
            )
            for part, amount in amounts(gpu_of(design)).items()
        }

    def risk(self, design: Design) -> Risk:
        parts = {part: each / self._reference for part, each in self._absolute(design).items()}
        total = sum(parts.values(), np.zeros(1))
        low, high = np.quantile(total[1:], [0.025, 0.975]).tolist()
        expected = {part: float(each[0]) for part, each in parts.items()}
        return Risk(expected, min(low, float(total[0])), max(high, float(total[0])))

    def extrapolated(self, design: Design) -> dict[str, float]:
        """Give how many times one array or memory is as large as the RTL that was simulated."""
        whole, cores = amounts(gpu_of(design)), design["cores"]
        copies = {"arrays": cores * design["sublanes"], "sram": cores, "buffer": 1}
        copies["registers"] = copies["arrays"]
        factors = {
            part: whole[part] / count / _amount_in(self._record(part, design[f"protect_{part}"]))
            for part, count in copies.items()
        }
        return {part: each for part, each in factors.items() if each > 1}
