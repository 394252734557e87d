"""A design's risk: the chance that it has a defect which silently harms training.

Defects are taken to be rare, and equally likely in any area of gates or bits. So each of a GPU's
five parts adds `size * silent share * harm * missed` to the risk. In that product:

- `size` is the part's area.
- `silent share` is the share of that area in which a fault gives wrong results without an alarm. It
  comes from the signature database, which records what each fault of a simulated unit did.
- `harm` is the chance that such a fault harms training. `evidence.py` gives it for each *harm
  class*, which is a group of similar faults.
- `missed` is the share of the harmful faults that checksums miss, or 1 without checksums.

`Evaluator` reports the sum, divided by the A100's, as the objective `sdc`.

Every uncertain figure here is a `Draws` array, so that arithmetic carries the uncertainty along.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.files.atomic import digest
from stuckat.core.seeds import uniform
from stuckat.dse.design.space import (
    A100,
    ARITHMETIC_PARTS,
    CHECKSUMS,
    DUPLICATION,
    NONE,
    SECDED,
    Design,
    gpu_of,
)
from stuckat.dse.gpu.hardware import Gpu, Numbers
from stuckat.dse.reliability.evidence import CLASS_COLUMNS, Evidence, harm_class
from stuckat.signatures_db.analysis.area import GATE_AREA, SRAM_BIT_AREA, area_of
from stuckat.signatures_db.database import Database, current_units, records_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

# Shape (1 + _DRAWS,): a figure's expected value, and then seeded draws from its posterior.
Draws = NDArray[np.float64]

# The units that the arithmetic parts are made of, unless the user names others with `--unit`.
DEFAULT_UNITS = {"arrays": "systolic_fp16", "alus": "fma_fp32"}
# The share that checksums add to a time. This is a fixed estimate. The overhead that
# benchmarks/detectors.py measures on a CPU is smaller for large models, and larger for tiny ones.
CHECKSUM_OVERHEAD = 0.02

_STORAGE_UNITS = ("regfile", "cache", "cache_parity", "cache_secded")
_DRAWS = 400
# A harm class's rate of harm is pulled toward that of the wider class that contains it, its parent,
# with a prior worth this many faults.
_PRIOR_FAULTS = 2
_REGISTER_BITS_PER_LANE = 2048 * 8  # Each lane of a vector unit has 2 KiB of registers.
_SHARED_STAGE = "ports"  # The two copies of a duplicated unit share this stage, so it is unchecked.
# A fault's shape says which of an array's results go wrong together. For each shape, this is the
# number of the array's dimensions along which the errors spread.
_SHAPE_DIMENSIONS = {"row": 1, "column": 1, "patch": 2, "periodic": 2}


def amounts(gpu: Gpu) -> dict[str, Numbers]:
    """Count the multipliers in each arithmetic part of a GPU, and the data bits in each memory."""
    return {
        "arrays": gpu.elements,
        "alus": gpu.cores * gpu.lanes,
        "registers": gpu.cores * gpu.lanes * _REGISTER_BITS_PER_LANE,
        "sram": gpu.cores * gpu.sram_kb * 2**13,
        "buffer": gpu.global_buffer_mb * 2**23,
    }


def _amount_in_rtl(record: UnitRecord) -> int:
    """Count the multipliers, or the data bits, in a unit as it was simulated."""
    parameters = {
        parameter["name"]: int(parameter["value"])
        for parameter in record.info["parameters"]
        if parameter["value"].isdecimal()
    }
    family = record.info["family"]
    if family in STORAGE_FAMILIES:
        words = parameters.get("Registers") or parameters["Ways"] * parameters["Sets"]
        return parameters["DataBits"] * words
    elements = int(record.info["grid_rows"] * record.info["grid_columns"])
    return elements * parameters["Products"] if family == "tensor" else elements


def _beta_draws(hits: Numbers, misses: Numbers, purpose: str) -> Draws:
    """Give a share with the distribution Beta(hits, misses), seeded by the text `purpose`.

    `hits` and `misses` are numbers, or are themselves `Draws`.
    """
    # The first quantile only holds the place of the expected value.
    draws = betaincinv(hits, misses, np.append(0.5, uniform(0, purpose, _DRAWS)))
    expected = np.ravel(hits / (hits + misses))[0]
    shares: Draws = np.append(expected, draws[1:])
    return shares


def _gamma_draws(expected: float, sample_size: float, purpose: str) -> Draws:
    """Draw around `expected`, with the relative error of a count of `sample_size` events."""
    quantiles = uniform(0, purpose, _DRAWS)
    factors: Draws = np.append(1, gammaincinv(sample_size, quantiles) / sample_size)
    return expected * factors


@dataclass(frozen=True, slots=True)
class Risk:
    """A design's risk, as a multiple of the A100's.

    Attributes:
        parts: The expected risk of each part of the GPU.
        low: The lower end of the 95% interval of their sum.
        high: Its upper end.
    """

    parts: dict[str, float]
    low: float
    high: float


class Reliability:
    """The risk of any design, and the area of its protection, according to one database.

    In its methods, a `part` is a key of `amounts`, and a `protection` is one of the values in
    `PROTECTIONS`.

    Args:
        db: The signatures. A unit that it lacks is taken from the bundled database.
        evidence: The harm that faults do, and the share of them that the checks find.
        units: The units that "arrays" and "alus" are made of, where they are not the defaults.

    Raises:
        UnknownNameError: No database has one of `units`.
        OptionError: One of `units` is storage, or no fault of any unit is silent.
    """

    def __init__(
        self, db: Database, evidence: Evidence, units: Mapping[str, str] = DEFAULT_UNITS
    ) -> None:
        self._units = {**DEFAULT_UNITS, **units}
        self._records = current_units(db)
        self._evidence = evidence
        for part, name in self._units.items():
            if name not in self._records:
                raise unknown_name_error("unit", name, self._records)
            if self._records[name].info["family"] in STORAGE_FAMILIES:
                raise OptionError(f"{name} is storage, but the {part} need an arithmetic unit")
        # These caches belong to the instance, so that they are freed with it.
        self._harm = functools.cache(self._compute_harm)
        self._silent_shares = functools.cache(self._compute_silent_shares)
        self._risk_per_amount = functools.cache(self._compute_risk_per_amount)
        self._a100_risk = sum(self._absolute_risks(A100).values(), np.zeros(1))
        if not self._a100_risk.all():
            raise OptionError("no fault of these units is silent, so there is no risk to compare")

    def risk(self, design: Design) -> Risk:
        """Give a design's risk, relative to an A100 that is made of the same units."""
        parts = {
            part: draws / self._a100_risk for part, draws in self._absolute_risks(design).items()
        }
        total = sum(parts.values(), np.zeros(1))
        low, high = np.quantile(total[1:], [0.025, 0.975]).tolist()
        expected = {part: float(draws[0]) for part, draws in parts.items()}
        return Risk(expected, min(low, float(total[0])), max(high, float(total[0])))

    def area_factor(self, part: str, protection: str) -> float:
        """Give a part's area with `protection`, divided by its area with the A100's protection."""
        a100_protection = NONE if part in ARITHMETIC_PARTS else SECDED
        return self._size_factor(part, protection) / self._size_factor(part, a100_protection)

    def extrapolated(self, design: Design) -> dict[str, float]:
        """For each part, divide the size of one array or memory by that of the simulated RTL.

        Parts that are no larger than the RTL are left out.
        """
        totals = amounts(gpu_of(design))
        cores, sublanes = design["cores"], design["cores"] * design["sublanes"]
        instances = {"arrays": sublanes, "sram": cores, "buffer": 1, "registers": sublanes}
        factors = {}
        for part, count in instances.items():
            record = self._record(part, design[f"protect_{part}"])
            factors[part] = totals[part] / count / _amount_in_rtl(record)
        return {part: factor for part, factor in factors.items() if factor > 1}

    def units_if_unused(self, db: Database) -> list[str]:
        """List a database's units if the GPU uses none of them. Otherwise give an empty list."""
        names = sorted({record.info["unit"] for record in records_of(db).values()})
        used = {*self._units.values(), *_STORAGE_UNITS}
        return names if used.isdisjoint(names) else []

    def a100_risk_over(self, other: "Reliability") -> float:
        """Divide the A100's risk with this object's units by its risk with `other`'s units."""
        return float(self._a100_risk[0] / other._a100_risk[0])

    @property
    def digest(self) -> str:
        """A hash of the evidence and the units, by which a resumed search notices a change."""
        infos = (self._records[name].info for name in (*self._units.values(), *_STORAGE_UNITS))
        keys = "unit", "revision", "stimulus_digest", "sampled"
        return digest(str(self._evidence), *(str(info[key]) for info in infos for key in keys))[:16]

    def _record(self, part: str, protection: str) -> UnitRecord:
        """Choose the simulated unit whose signatures are used for a part."""
        if part in ARITHMETIC_PARTS:
            return self._records[self._units[part]]
        if protection in (NONE, DUPLICATION):
            return self._records["regfile" if part == "registers" else "cache"]
        # No register file was simulated with parity or SECDED, so registers use the cache too.
        return self._records[f"cache_{protection}"]

    def _size_factor(self, part: str, protection: str) -> float:
        """Give a part's size with `protection`, divided by its size without any."""
        if protection == DUPLICATION:
            return 2.0
        if protection in (NONE, CHECKSUMS):
            return 1.0
        coded, plain = self._record(part, protection), self._records["cache"]
        return float(coded.info["gates"] / plain.info["gates"])

    def _compute_harm(self, fault_class: str) -> Draws:
        """Give the chance that a fault of a harm class harms training.

        The prior is the chance in the parent class, or one half for a class without a parent.
        """
        hits, faults = self._evidence.harm_for(fault_class)
        parent = fault_class.rpartition("/")[0]
        prior = np.clip(self._harm(parent), 0.01, 0.99) if parent else 0.5
        misses = faults - hits + _PRIOR_FAULTS * (1 - prior)
        return _beta_draws(hits + _PRIOR_FAULTS * prior, misses, f"harm {fault_class}")

    def _compute_silent_shares(
        self, record: UnitRecord, duplicated: bool
    ) -> dict[tuple[str, str], Draws]:
        """Give the share of a unit's area whose faults are silent, by harm class and shape.

        In a duplicated unit, only the faults that both copies share stay silent.
        """
        columns = [*CLASS_COLUMNS, "outcome", "shape", "stage"]
        signatures = record.signatures.select(columns).to_pylist()
        areas_by_group = defaultdict(list)
        for row, area in zip(signatures, area_of(record), strict=True):
            if row["outcome"] == "silent" and (row["stage"] == _SHARED_STAGE or not duplicated):
                areas_by_group[harm_class(record, row), row["shape"]].append(area)
        shares = {}
        for group, areas in areas_by_group.items():
            total = sum(areas)
            # This is the effective size of a weighted sample. It grows without bound as the sample
            # comes to hold all of the unit's faults.
            sample_size = total**2 / np.square(areas).sum() / max(1 - record.probability, 1e-9)
            purpose = f"sites {record.name} {duplicated} {group}"
            shares[group] = _gamma_draws(total, sample_size, purpose)
        return shares

    def _missed_share(self, record: UnitRecord) -> Draws:
        """Give the share of a unit's harmful faults that the checks miss, with a uniform prior."""
        hits, runs = self._evidence.found_for(record.info["unit"])
        return _beta_draws(runs - hits + 1, hits + 1, "missed")

    def _compute_risk_per_amount(self, part: str, protection: str, side: float) -> Draws:
        """Give the risk of one multiplier or bit. `side` is the arrays' width, or 0 if no array."""
        record = self._record(part, protection)
        silent_shares = self._silent_shares(record, protection == DUPLICATION)
        harmful_share = np.zeros(1 + _DRAWS)
        for (fault_class, shape), share in silent_shares.items():
            # In an array n times as wide as the study's, a fault that spreads along a row or a
            # column has n chances of harm, and one that spreads along both has n squared.
            dimensions = _SHAPE_DIMENSIONS.get(shape, 0) if side else 0
            chances = (side / self._evidence.side_for(fault_class)) ** dimensions
            harm = np.minimum(self._harm(fault_class), 1 - 1e-12)
            any_harm = -np.expm1(chances * np.log1p(-harm))  # 1 - (1 - harm) ** chances
            harmful_share += share * any_harm
        if part in ARITHMETIC_PARTS:
            size = record.info["gates"] * GATE_AREA / _amount_in_rtl(record)
        elif protection == DUPLICATION:
            size = SRAM_BIT_AREA  # What stays silent is shared, so the second copy adds nothing.
        else:
            size = SRAM_BIT_AREA * self._size_factor(part, protection)
        missed = self._missed_share(record) if protection == CHECKSUMS else 1
        risk: Draws = harmful_share * size * missed
        return risk

    def _absolute_risks(self, design: Design) -> dict[str, Draws]:
        """Give each part's risk, as the area in which a defect would do silent harm."""
        risks = {}
        for part, amount in amounts(gpu_of(design)).items():
            side = design["systolic_dim"] if part == "arrays" else 0
            risks[part] = amount * self._risk_per_amount(part, design[f"protect_{part}"], side)
        return risks
