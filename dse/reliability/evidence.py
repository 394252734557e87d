"""What studies say of faults: how often each kind does harm, and how often the checks find it."""

import importlib.resources
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.special import betaincinv

from stuckat.core.chip import chip_from
from stuckat.core.errors import StudyError
from stuckat.core.runs import COVERAGE, ERROR, UNCHANGED, read_runs
from stuckat.signatures_db.database import Database, find_fault
from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

Row = Mapping[str, Any]
Tally = tuple[float, int]  # so many of so many

FEATURES = ["severity", "error_max", "nans", "infs", "activation"]  # of a signature
_OFTEN = 0.01
_ENOUGH = 20  # a study's faults of one kind, from which on the published ones are left out
_PERMANENT = {"mode": "exact", "nan_check": False, "rate": 1.0, "phase": "all", "layer": "all"}


def _total(tallies: Sequence[Tally]) -> Tally:
    return sum(hits for hits, _ in tallies), sum(count for _, count in tallies)


def _nearest(found: Mapping[str, Tally], unit: str) -> tuple[int, Tally]:
    """Add up the tallies of the unit, or else of its family, or else of all units that compute.

    The first result is 0, 1 or 2 for those, and 3 if there is none.
    """
    family = unit.rpartition("_")[0]
    circles = (
        [name for name in found if name == unit],
        [name for name in found if name.rpartition("_")[0] == family],
        [name for name in found if not name.startswith(STORAGE_FAMILIES)],
    )
    for distance, names in enumerate(circles):
        if names:
            return distance, _total([found[name] for name in names])
    return len(circles), (0, 0)


def _filled_up(own: Tally, published: Tally) -> Tally:
    """Add published faults, at their own rate, until there are enough or none is left."""
    added = min(published[1], max(_ENOUGH - own[1], 0))
    return own[0] + added * published[0] / max(published[1], 1), own[1] + added


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    harm: dict[str, Tally]  # by `kind_of`: faults that changed or crashed a run
    found: dict[str, Tally]  # by unit: harmful faults that the recommended checks found
    side: float  # of the arrays that the harm was measured on

    def kinds_within(self, kind: str) -> list[str]:
        """Give the measured kinds that a kind holds, as `storage` holds `storage/minor/often`."""
        return [key for key in self.harm if f"{key}/".startswith(f"{kind}/")]

    def harm_for(self, kind: str) -> Tally:
        return _total([self.harm[key] for key in self.kinds_within(kind)])

    def side_for(self, kind: str) -> float:
        return self.side

    def found_for(self, unit: str) -> Tally:
        """Give the tally of the nearest units that were studied."""
        return _nearest(self.found, unit)[1]


@dataclass(frozen=True, slots=True, kw_only=True)
class _WithStudies(Evidence):
    """A user's studies, filled up from the published runs. `found` and `side` are the latter's."""

    sides: dict[str, list[float]]  # by kind: the side that each fault in `harm` was measured on
    found_in_studies: dict[str, Tally]

    def side_for(self, kind: str) -> float:
        """A kind without faults takes its harm from the wider kind, and so its side too."""
        if sides := [side for key in self.kinds_within(kind) for side in self.sides[key]]:
            return statistics.geometric_mean(sides)
        return self.side_for(kind.rpartition("/")[0]) if kind else self.side

    def found_for(self, unit: str) -> Tally:
        own_distance, own = _nearest(self.found_in_studies, unit)
        distance, tally = _nearest(self.found, unit)
        return _filled_up(own, tally) if own_distance <= distance else tally


def kind_of(record: UnitRecord, signature: Row) -> str:
    """Give `group/severity/activation`. Without a severity, its largest error stands in."""
    size = signature["severity"]
    if size is None:
        broken = signature["nans"] or signature["infs"]
        size = float("inf") if broken else signature["error_max"]
    group = "storage" if record.info["family"] in STORAGE_FAMILIES else "arithmetic"
    often = "often" if signature["activation"] >= _OFTEN else "seldom"
    return f"{group}/{severity_class(size) or 'unrated'}/{often}"


def _faults_by_kind(runs: Sequence[Row], db: Database) -> dict[str, list[list[Row]]]:
    """Give the runs of each fault, under its kind."""
    by_fault, by_kind = defaultdict(list), defaultdict(list)
    for row in runs:
        by_fault[row["fault"]].append(row)
    for fault, rows in by_fault.items():
        signature = {key: db.signature(fault)[key] for key in FEATURES}
        by_kind[kind_of(find_fault(db, fault)[0], signature)].append(rows)
    return dict(sorted(by_kind.items()))


def _harm(faults: Sequence[Sequence[Row]]) -> Tally:
    """A study oversamples only by severity, so within a kind its faults need no weights."""
    shares = [statistics.fmean(row["outcome"] != UNCHANGED for row in runs) for runs in faults]
    return round(sum(shares), 3), len(shares)


def _side(runs: Sequence[Row]) -> float:
    return round(statistics.geometric_mean(chip_from(row["chip"]).rows for row in runs), 3)


def _worth(row: Row) -> int:
    """Give the most equal runs whose exact interval would be as wide as that of weighted ones."""
    share, runs = row["harmful"], int(row["harmful_runs"])
    for count in range(runs, 1, -1):
        hits, misses = share * count, (1 - share) * count
        low = betaincinv(hits, misses + 1, 0.025) if hits else 0
        high = betaincinv(hits + 1, misses, 0.975) if misses else 1
        if high - low >= row["harmful_high"] - row["harmful_low"] - 1e-9:
            return count
    return 1


def _found(coverage: Sequence[Row]) -> dict[str, Tally]:
    """Take each unit's figures on the chip with the most cores, which is the most like a GPU."""
    by_unit, found = defaultdict(list), {}
    for row in coverage:
        usable = (row["detector"], row["mode"], row["nan_check"]) == ("recommended", "exact", False)
        if usable and row["harmful_runs"] and row["unit"]:
            by_unit[row["unit"]].append((chip_from(row["chip"]).cores, row))
    for unit, own in sorted(by_unit.items()):
        rows = [row for cores, row in own if cores == max(each for each, _ in own)]
        hits = sum(row["harmful"] * _worth(row) for row in rows)
        found[unit] = round(hits, 3), sum(map(_worth, rows))
    return found


def _is_usable(row: Row) -> bool:
    permanent = all(row[key] == value for key, value in _PERMANENT.items()) and not row["stop"]
    return bool(permanent and row["stage"] and row["outcome"] != ERROR and row["activations"])


def _usable(runs: Sequence[Row]) -> list[Row]:
    if not (usable := [row for row in runs if _is_usable(row)]):
        raise StudyError(
            "no run of these studies has a permanent signature in exact mode, in all phases and "
            "layers and without the NaN check, which is what harm is measured on"
        )
    return usable


def evidence_of(runs: Sequence[Row], coverage: Sequence[Row], db: Database) -> Evidence:
    usable = _usable(runs)
    harm = {kind: _harm(faults) for kind, faults in _faults_by_kind(usable, db).items()}
    return Evidence(harm=harm, found=_found(coverage), side=_side(usable))


def published() -> Evidence:
    stored = json.loads((importlib.resources.files(__package__) / "published.json").read_bytes())
    harm, found = ({k: tuple(v) for k, v in stored[name].items()} for name in ("harm", "found"))
    return Evidence(harm=harm, found=found, side=stored["side"])


def read_evidence(studies: Sequence[Path], db: Database) -> Evidence:
    """Take the studies' figures, and the published ones where the studies have few faults."""
    ours = published()
    if not studies:
        return ours
    runs, coverage = [], []
    for folder in studies:
        runs += read_runs(folder / "runs.parquet").to_pylist()
        if (path := folder / "coverage.parquet").exists():
            coverage += read_runs(path, COVERAGE).to_pylist()
    harm = dict(ours.harm)
    sides = {kind: [ours.side] * count for kind, (_, count) in harm.items()}
    for kind, faults in _faults_by_kind(_usable(runs), db).items():
        harm[kind] = _filled_up(_harm(faults), ours.harm.get(kind, (0, 0)))
        sides[kind] = [*map(_side, faults), *[ours.side] * (harm[kind][1] - len(faults))]
    return _WithStudies(
        harm=harm, found=ours.found, side=ours.side, sides=sides, found_in_studies=_found(coverage)
    )
