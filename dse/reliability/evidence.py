"""What studies measured about faults: how often they harm training, and how often checks find them.

A study trains a model many times, each time with one fault. Harm is counted by *harm class*, a path
such as "arithmetic/major/often". The path gives the kind of unit, the severity of the fault's
errors, and how often the fault makes an output wrong. The *parent* of a class is its path without
the last name, such as "arithmetic/major".

The figures come from our published studies, or from a user's studies. Where a user's studies have
few faults, published ones are added. `Reliability` in `risk.py` turns the figures into a design's
risk.
"""

import importlib.resources
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.special import betaincinv

from stuckat.core.chip import parse_chip
from stuckat.core.errors import StudyError
from stuckat.core.study_tables import COVERAGE, ERROR, UNCHANGED, is_permanent_stuck_at, read_runs
from stuckat.signatures_db.database import Database, find_fault
from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

Row = Mapping[str, Any]
# (hits, faults), where a hit is a fault that did harm, or one that the checks found. Hits may be
# fractional, since a fault can have several runs with different results.
Tally = tuple[float, int]

# The columns of a signature that `harm_class` reads.
CLASS_COLUMNS = ["severity", "error_max", "nans", "infs", "activation"]
_OFTEN = 0.01  # A fault is in an "often" class if it corrupts at least this share of the vectors.
_ENOUGH_FAULTS = 20  # A user's tally of this many faults is used without the published ones.
# Harm is measured only on runs with these settings. The model's own operands go through the faulty
# gates (exact mode), in every step, phase and layer, and no check for NaN skips a bad step.
_PERMANENT_FAULT = {
    "mode": "exact",
    "nan_check": False,
    "rate": 1.0,
    "phase": "all",
    "layer": "all",
}


def _total(tallies: Sequence[Tally]) -> Tally:
    return sum(hits for hits, _ in tallies), sum(faults for _, faults in tallies)


def _nearest_tally(by_unit: Mapping[str, Tally], unit: str) -> tuple[int, Tally]:
    """Add up the tallies of those studied units that are most like `unit`.

    Returns:
        A distance, and the tally. The distance is 0 for the unit itself, 1 for units that differ
        only in their format, 2 for all arithmetic units, and 3 if there is none of those.
    """
    family = unit.rpartition("_")[0]
    candidates = (
        [name for name in by_unit if name == unit],
        [name for name in by_unit if name.rpartition("_")[0] == family],
        [name for name in by_unit if not name.startswith(STORAGE_FAMILIES)],
    )
    for distance, names in enumerate(candidates):
        if names:
            return distance, _total([by_unit[name] for name in names])
    return len(candidates), (0, 0)


def _filled_up(user_tally: Tally, published_tally: Tally) -> Tally:
    """Add published faults to a user's tally, until it has `_ENOUGH_FAULTS` or they run out.

    The added faults are hits at the published rate, so a few runs cannot overturn that rate.
    """
    hits, faults = user_tally
    published_hits, published_faults = published_tally
    added = min(published_faults, max(_ENOUGH_FAULTS - faults, 0))
    return hits + added * published_hits / max(published_faults, 1), faults + added


# A search's log stores a hash of the `repr` of the next two classes. If a class or a field is
# renamed, earlier searches can no longer resume.
@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """The measured harm of faults, and the measured coverage of the checks.

    Attributes:
        harm: For each harm class, how many of its faults changed or crashed a run.
        found: For each unit, how many of its harmful faults the recommended checks found.
        side: The number of rows in each core's array of units, in the runs that measured the harm.
    """

    harm: dict[str, Tally]
    found: dict[str, Tally]
    side: float

    def classes_within(self, parent: str) -> list[str]:
        """List the measured classes that are `parent` itself, or whose paths begin with it."""
        return [name for name in self.harm if f"{name}/".startswith(f"{parent}/")]

    def harm_for(self, fault_class: str) -> Tally:
        """Count the harmful faults of a harm class, including those of the classes within it."""
        return _total([self.harm[name] for name in self.classes_within(fault_class)])

    def side_for(self, fault_class: str) -> float:
        """Give the side of the arrays on which a harm class was measured."""
        return self.side

    def found_for(self, unit: str) -> Tally:
        """Count the harmful faults that the checks found, in the studied units most like `unit`."""
        return _nearest_tally(self.found, unit)[1]


@dataclass(frozen=True, slots=True, kw_only=True)
class _WithStudies(Evidence):
    """Evidence from a user's studies, with published faults added where the studies have few.

    `harm` already combines the two. `found` and `side` are the published figures alone.

    Attributes:
        sides: For each harm class, the side of the arrays that each of its faults ran on.
        found_in_studies: Like `found`, but from the user's studies.
    """

    sides: dict[str, list[float]]
    found_in_studies: dict[str, Tally]

    def side_for(self, fault_class: str) -> float:
        sides = [side for name in self.classes_within(fault_class) for side in self.sides[name]]
        if sides:
            return statistics.geometric_mean(sides)
        # A class without faults takes its harm from its parent, so it takes the parent's side too.
        return self.side_for(fault_class.rpartition("/")[0]) if fault_class else self.side

    def found_for(self, unit: str) -> Tally:
        user_distance, user_tally = _nearest_tally(self.found_in_studies, unit)
        published_distance, published_tally = _nearest_tally(self.found, unit)
        if user_distance <= published_distance:
            return _filled_up(user_tally, published_tally)
        return published_tally


def harm_class(record: UnitRecord, signature: Row) -> str:
    """Give a signature's harm class, such as "storage/minor/seldom".

    Args:
        record: The signature's unit.
        signature: Its values in `CLASS_COLUMNS`. If it has no severity, as in storage, its largest
            relative error is used instead.
    """
    error = signature["severity"]
    if error is None:
        is_non_finite = signature["nans"] or signature["infs"]
        error = float("inf") if is_non_finite else signature["error_max"]
    group = "storage" if record.info["family"] in STORAGE_FAMILIES else "arithmetic"
    frequency = "often" if signature["activation"] >= _OFTEN else "seldom"
    return f"{group}/{severity_class(error) or 'unrated'}/{frequency}"


def _faults_by_class(runs: Sequence[Row], db: Database) -> dict[str, list[list[Row]]]:
    """Group runs by their fault, and then the faults by their harm class."""
    runs_by_fault, faults_by_class = defaultdict(list), defaultdict(list)
    for run in runs:
        runs_by_fault[run["fault"]].append(run)
    for fault, fault_runs in runs_by_fault.items():
        record, _ = find_fault(db, fault)
        signature = {column: db.signature(fault)[column] for column in CLASS_COLUMNS}
        faults_by_class[harm_class(record, signature)].append(fault_runs)
    return dict(sorted(faults_by_class.items()))


def _harm_tally(faults: Sequence[Sequence[Row]]) -> Tally:
    """Count the harmful faults of one class. A fault counts by its share of harmful runs.

    A study draws faults of some severities more often than others. That needs no correction here,
    because all the faults of a class have the same severity.
    """
    shares = [statistics.fmean(run["outcome"] != UNCHANGED for run in runs) for runs in faults]
    return round(sum(shares), 3), len(shares)


def _mean_side(runs: Sequence[Row]) -> float:
    """Give the geometric mean of the side of the arrays in these runs' chips."""
    return round(statistics.geometric_mean(parse_chip(run["chip"]).rows for run in runs), 3)


def _effective_runs(row: Row) -> int:
    """Give the number of unweighted runs that a row of a study's coverage table is worth.

    A study weights its runs, because it draws some faults more often than others. Weighted runs
    carry less information than their number suggests. The result is the largest number of runs
    whose exact 95% interval, at the row's share of hits, is at least as wide as the row's interval.
    """
    share, runs = row["harmful"], int(row["harmful_runs"])
    for count in range(runs, 1, -1):
        hits, misses = share * count, (1 - share) * count
        low = betaincinv(hits, misses + 1, 0.025) if hits else 0
        high = betaincinv(hits + 1, misses, 0.975) if misses else 1
        if high - low >= row["harmful_high"] - row["harmful_low"] - 1e-9:
            return count
    return 1


def _found_by_unit(coverage: Sequence[Row]) -> dict[str, Tally]:
    """Count, from studies' coverage tables, the harmful faults that the recommended checks found.

    Each unit's figures are taken from the chip with the most cores, which is the most like a GPU.
    """
    rows_by_unit = defaultdict(list)
    for row in coverage:
        settings = row["detector"], row["mode"], row["nan_check"]
        is_usable = settings == ("recommended", "exact", False) and is_permanent_stuck_at(row)
        if is_usable and row["harmful_runs"] and row["unit"]:
            rows_by_unit[row["unit"]].append(row)
    tallies = {}
    for unit, unit_rows in sorted(rows_by_unit.items()):
        most_cores = max(parse_chip(row["chip"]).cores for row in unit_rows)
        rows = [row for row in unit_rows if parse_chip(row["chip"]).cores == most_cores]
        hits = sum(row["harmful"] * _effective_runs(row) for row in rows)
        tallies[unit] = round(hits, 3), sum(map(_effective_runs, rows))
    return tallies


def _is_usable(run: Row) -> bool:
    """Tell whether a run had a permanent stuck gate that corrupted a result, and an outcome."""
    is_permanent = all(run[key] == value for key, value in _PERMANENT_FAULT.items())
    if not is_permanent or run["stop"] or not is_permanent_stuck_at(run):
        return False
    # Only a fault from the signature database has a stage.
    return bool(run["stage"] and run["outcome"] != ERROR and run["activations"])


def _usable_runs(runs: Sequence[Row]) -> list[Row]:
    usable = [run for run in runs if _is_usable(run)]
    if not usable:
        raise StudyError(
            "no run of these studies has a permanent signature in exact mode. Harm is measured "
            "only on such runs, with a stuck-at fault at a duty of 1 in all phases and layers, and "
            "the NaN check off"
        )
    return usable


def evidence_of(runs: Sequence[Row], coverage: Sequence[Row], db: Database) -> Evidence:
    """Count the evidence in some studies, adding none of ours. This makes `published.json`.

    Args:
        runs: Rows of the studies' `runs.parquet`.
        coverage: Rows of their `coverage.parquet`.
        db: A database with the signatures of their faults.

    Raises:
        StudyError: No run has a permanent fault in exact mode.
    """
    usable = _usable_runs(runs)
    harm = {name: _harm_tally(faults) for name, faults in _faults_by_class(usable, db).items()}
    return Evidence(harm=harm, found=_found_by_unit(coverage), side=_mean_side(usable))


def published() -> Evidence:
    """Read the evidence of our published studies, which ships with the package."""
    stored = json.loads((importlib.resources.files(__package__) / "published.json").read_bytes())
    return Evidence(
        harm={name: tuple(tally) for name, tally in stored["harm"].items()},
        found={unit: tuple(tally) for unit, tally in stored["found"].items()},
        side=stored["side"],
    )


def read_evidence(studies: Sequence[Path], db: Database) -> Evidence:
    """Read a user's studies, and add published faults wherever the studies have few.

    Args:
        studies: The studies' folders. With none, the result is the published evidence.
        db: A database with the signatures of their faults.

    Raises:
        StudyError: No run has a permanent fault in exact mode.
    """
    default = published()
    if not studies:
        return default
    runs, coverage = [], []
    for folder in studies:
        runs += read_runs(folder / "runs.parquet").to_pylist()
        if (path := folder / "coverage.parquet").exists():
            coverage += read_runs(path, COVERAGE).to_pylist()
    harm = dict(default.harm)
    sides = {name: [default.side] * count for name, (_, count) in harm.items()}
    for name, faults in _faults_by_class(_usable_runs(runs), db).items():
        harm[name] = _filled_up(_harm_tally(faults), default.harm.get(name, (0, 0)))
        added_faults = harm[name][1] - len(faults)
        sides[name] = list(map(_mean_side, faults)) + [default.side] * added_faults
    return _WithStudies(
        harm=harm,
        found=default.found,
        side=default.side,
        sides=sides,
        found_in_studies=_found_by_unit(coverage),
    )
