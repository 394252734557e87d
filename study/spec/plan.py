"""From a spec to its runs. The same spec and database always give the same ones."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from stuckat.core.chip import chip_from
from stuckat.core.errors import OptionError
from stuckat.core.seeds import few_uniform, random_words, uniform
from stuckat.injector.site import GateFault, look_up
from stuckat.signatures_db.database import Database, find_fault
from stuckat.study.spec.population import Member, member_of, population_of
from stuckat.study.spec.reading import MAX_RUNS, Spec, Sweep, within
from stuckat.study.spec.settings import (
    BIT_FLIP,
    DEFAULT_CHIP,
    IN_REPLAY,
    ON_A_CHIP,
    RANDOM,
    Conditions,
    site_of,
)

Cell = dict[str, Any]  # a value of each of some axes


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    number: int
    sweep: str
    draw: int  # runs of a sweep that share one are the same fault, and not independent
    weight: float
    member: Member
    conditions: Conditions


def _cells(axes: Mapping[str, Sequence[Any]]) -> list[Cell]:
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise OptionError(f"its axes make {count:,} combinations; the limit is {MAX_RUNS:,}")
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def _conditions(fault: str, cell: Cell, seed: int) -> Conditions:
    """Keep what has a meaning in the cell's mode, and draw a place that is left to chance."""
    conditions = Conditions(fault=fault, **cell)
    if conditions.replays:
        return dataclasses.replace(conditions, **dict.fromkeys(ON_A_CHIP))  # type: ignore[arg-type]
    name, place = conditions.chip or DEFAULT_CHIP, conditions.place or "0,0,0"
    if place == RANDOM:
        sizes = dataclasses.astuple(chip_from(name))
        shares = few_uniform(seed, f"place of {fault} {conditions.site_seed}", 3)
        place = ",".join(str(int(a * b)) for a, b in zip(shares, sizes, strict=True))
    unused: Cell = dict.fromkeys(IN_REPLAY)
    return dataclasses.replace(conditions, chip=name, place=place, **unused)


def _listed(identifier: str, db: Database) -> Member:
    if identifier == BIT_FLIP:
        return Member(fault=BIT_FLIP)
    fault = look_up(identifier, db, "exact")
    if not isinstance(fault, GateFault):
        return member_of({key: fault[key] for key in ("id", "unit", "stage", "severity")})
    record, found = find_fault(db, identifier)
    chosen = record.class_id(found)
    stage = record.faults["stage"][pc.index(record.faults["id"], chosen).as_py()].as_py()
    return Member(fault=identifier, unit=record.info["unit"], stage=stage)


def _shuffled(count: int, seed: int, purpose: str) -> list[int]:
    order: list[int] = np.argsort(random_words(seed, purpose, count), kind="stable").tolist()
    return order


def _sampled(sweep: Sweep, db: Database, seed: int) -> Iterator[tuple[Member, float, Cell]]:
    """Deal the cells out evenly, and give each a fault. Those of a format are evenly spaced along
    its population, so every class gets its share, and then shuffled among the cells."""
    cells = _cells({key: each for key, each in sweep.axes.items() if key not in sweep.paired})
    order = _shuffled(len(cells), seed, f"{sweep.name} cells")
    dealt = [cells[at] for at in sorted(order[at % len(cells)] for at in range(sweep.sample))]
    by_formats: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for cell in dealt:
        formats = sweep.axes.get("format", (Conditions().format,))
        by_formats[(cell["format"],) if "format" in cell else formats].append(cell)
    for formats, own in by_formats.items():
        first, *others = (
            population_of(db, sweep.units, each, sweep.oversample) for each in formats
        )
        if any(each.members != first.members for each in others):
            raise OptionError(
                "format cannot be paired, since a family's units differ by format; name whole units"
            )
        purpose = f"{sweep.name} {formats}"
        shares = np.add(
            _shuffled(len(own), seed, purpose), uniform(seed, f"{purpose} at", len(own))
        )
        seeds = random_words(seed, f"{purpose} sites", len(own)) % 1_000_000
        for cell, share, site_seed in zip(own, shares / len(own), seeds.tolist(), strict=True):
            yield *first.at(share), cell | {"site_seed": site_seed}


def _runs(sweep: Sweep, db: Database, seed: int, first: int) -> Iterator[Run]:
    repeated = _cells(
        {key: sweep.axes[key] for key in sweep.paired} if sweep.sample else sweep.axes
    )
    if (count := first + (sweep.sample or len(sweep.faults)) * len(repeated)) > MAX_RUNS:
        raise OptionError(f"it brings the study to {count:,} runs; the limit is {MAX_RUNS:,}")
    listed: Iterator[tuple[Member, float, Cell]] = ((_listed(e, db), 1.0, {}) for e in sweep.faults)
    numbers = itertools.count(first)
    for draw, (member, weight, cell) in enumerate(
        _sampled(sweep, db, seed) if sweep.sample else listed
    ):
        every = (_conditions(member.fault, cell | each, seed) for each in repeated)
        for conditions in dict.fromkeys(every):
            yield Run(
                number=next(numbers),
                sweep=sweep.name,
                draw=draw,
                weight=weight,
                member=member,
                conditions=conditions,
            )


def plan(spec: Spec, db: Database) -> list[Run]:
    """List the runs, and check that each kind of fault site among them can be made."""
    runs: list[Run] = []
    for number, sweep in enumerate(spec.sweeps, start=1):
        with within(f"{spec.path}, [[sweep]] {number}"):
            own = list(_runs(sweep, db, spec.seed, len(runs)))
            kinds = {}
            for run in own:
                fault = run.member.unit if sweep.sample else run.member.fault
                kinds[fault, run.conditions.mode] = run.conditions
            for conditions in kinds.values():
                site_of(conditions, db)
        runs += own
    return runs
