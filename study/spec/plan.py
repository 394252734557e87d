"""Expand a `Spec` into its numbered runs, each with a fault, a sampling weight and its conditions.

A spec has *sweeps*, which are groups of runs, and a sweep's *axes* are the settings that it varies.
A sweep is either a *grid*, which names its faults, or a *sample*, which draws them at random. A
sampled fault runs under every value of a *paired* axis, and under one value of each other axis.

The same spec and database always give the same runs, which is what lets a study be resumed. Each
random draw takes a `purpose` string. That string is part of the draw's seed, and must not change.
`run/campaign.py` trains the runs.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from stuckat.core.chip import parse_chip
from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words, uniform, uniform_list
from stuckat.gates.netlist.fault_models import fault_model_named
from stuckat.injector.faults import GateFault, look_up
from stuckat.signatures_db.database import Database, all_records, find_fault
from stuckat.signatures_db.storage.record import USER_FAMILY
from stuckat.study.spec.population import FaultInfo, fault_info, population_of
from stuckat.study.spec.reading import MAX_RUNS, Spec, Sweep, errors_located_at
from stuckat.study.spec.settings import (
    BIT_FLIP,
    CHIP_AXES,
    DEFAULT_CHIP,
    DEFAULT_PLACE,
    RANDOM,
    REPLAY_AXES,
    Conditions,
    site_of,
)

Combination = dict[str, Any]  # maps the name of an axis to one of its values
_Draw = tuple[FaultInfo, float, Combination]  # a fault, its weight, and the values drawn with it


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """One planned run with a fault.

    Attributes:
        number: Its position in the whole study, from 0.
        sweep: The name of its sweep.
        draw: The index of its fault among the sweep's faults. Runs that share a draw are not
            independent.
        weight: How much the run counts in an estimated share of faults. This is 1 unless the sweep
            draws some severity classes more often than they occur.
        fault_info: The fault's unit, stage and severity.
        near_critical: The sweep's bound on the paths that its faults lie on, if it has one.
        conditions: The fault, and where and when it acts.
    """

    number: int
    sweep: str
    draw: int
    weight: float
    fault_info: FaultInfo
    near_critical: float | None
    conditions: Conditions


def _combinations(axes: Mapping[str, Sequence[Any]]) -> list[Combination]:
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise OptionError(f"its axes make {count:,} combinations; the limit is {MAX_RUNS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _conditions(fault: str, combination: Combination, seed: int) -> Conditions:
    """Make a run's conditions: clear the axes that its mode ignores, and draw a random place."""
    conditions = Conditions(fault=fault, **combination)
    cleared: Combination = dict.fromkeys(CHIP_AXES if conditions.replays else REPLAY_AXES)
    if conditions.replays:
        return dataclasses.replace(conditions, **cleared)
    chip, place = conditions.chip or DEFAULT_CHIP, conditions.place or DEFAULT_PLACE
    if place == RANDOM:
        layout = parse_chip(chip)
        sizes = layout.cores, layout.rows, layout.cols
        shares = uniform_list(seed, f"place of {fault} {conditions.site_seed}", 3)
        place = ",".join(str(int(share * size)) for share, size in zip(shares, sizes, strict=True))
    return dataclasses.replace(conditions, chip=chip, place=place, **cleared)


def _named_fault(identifier: str, db: Database) -> FaultInfo:
    """Describe a fault that a grid names, whether or not it has a signature."""
    if identifier == BIT_FLIP:
        return FaultInfo(fault=BIT_FLIP)
    fault = look_up(identifier, db, "exact")
    if not isinstance(fault, GateFault):
        return fault_info({key: fault[key] for key in ("id", "unit", "stage", "severity")})
    record, gate_fault = find_fault(db, identifier)
    # The record is of another model if no fault of this one was simulated. It then has no such row.
    row = pc.index(record.faults["id"], record.class_id(gate_fault)).as_py()
    stage = record.faults["stage"][row].as_py() if row >= 0 else None
    return FaultInfo(fault=identifier, unit=record.info["unit"], stage=stage)


def _permutation(count: int, seed: int, purpose: str) -> list[int]:
    order: list[int] = np.argsort(random_words(seed, purpose, count), kind="stable").tolist()
    return order


def _sample(sweep: Sweep, db: Database, seed: int) -> Iterator[_Draw]:
    """Draw a sweep's faults, each with one combination of the axes that are not paired.

    Every combination is used equally often, give or take one. The sample is stratified: the faults
    of one format are drawn at evenly spaced quantiles of its population, so that every severity
    class gets its share, and are then shuffled among the combinations.
    """
    unpaired = {axis: values for axis, values in sweep.axes.items() if axis not in sweep.paired}
    combinations = _combinations(unpaired)
    order = _permutation(len(combinations), seed, f"{sweep.name} cells")
    indices = sorted(order[draw % len(combinations)] for draw in range(sweep.sample))
    # A draw runs in one format, or in all the sweep's formats if that axis is paired.
    all_formats = sweep.axes.get("format", (Conditions().format,))
    by_formats: dict[tuple[str, ...], list[Combination]] = defaultdict(list)
    for index in indices:
        combination = combinations[index]
        formats = (combination["format"],) if "format" in combination else all_formats
        by_formats[formats].append(combination)
    model = fault_model_named(sweep.fault_model)
    for formats, group in by_formats.items():
        population, *others = (
            population_of(db, sweep.units, fmt, sweep.oversample, model, sweep.near_critical)
            for fmt in formats
        )
        if any(other.faults != population.faults for other in others):
            raise OptionError(
                "format cannot be paired, since a family has another unit for each format; "
                "give the units' full names"
            )
        purpose, count = f"{sweep.name} {formats}", len(group)
        strata = _permutation(count, seed, purpose)
        quantiles = np.add(strata, uniform(seed, f"{purpose} at", count)) / count
        site_seeds = (random_words(seed, f"{purpose} sites", count) % 1_000_000).tolist()
        for combination, quantile, site_seed in zip(group, quantiles, site_seeds, strict=True):
            info, weight = population.draw(quantile)
            yield info, weight, combination | {"site_seed": site_seed}


def _runs_of(sweep: Sweep, db: Database, seed: int, first_number: int) -> Iterator[Run]:
    # Each fault runs under every one of these combinations.
    repeats = _combinations(
        {axis: sweep.axes[axis] for axis in sweep.paired} if sweep.sample else sweep.axes
    )
    count = first_number + (sweep.sample or len(sweep.faults)) * len(repeats)
    if count > MAX_RUNS:
        raise OptionError(f"it brings the study to {count:,} runs; the limit is {MAX_RUNS:,}")
    draws: Iterable[_Draw]
    if sweep.sample:
        draws = _sample(sweep, db, seed)
    else:
        draws = ((_named_fault(identifier, db), 1.0, {}) for identifier in sweep.faults)
    numbers = itertools.count(first_number)
    for draw, (info, weight, drawn_values) in enumerate(draws):
        variants = (_conditions(info.fault, drawn_values | repeat, seed) for repeat in repeats)
        # Combinations that differ only in axes that their mode ignores are one run.
        for conditions in dict.fromkeys(variants):
            yield Run(
                number=next(numbers),
                sweep=sweep.name,
                draw=draw,
                weight=weight,
                fault_info=info,
                near_critical=sweep.near_critical,
                conditions=conditions,
            )


def plan(spec: Spec, db: Database) -> list[Run]:
    """List the runs of a spec, whose faults are looked up in `db`.

    Raises:
        StudyError: A fault or a unit is unknown, or cannot run in a mode that the spec asks for.
    """
    runs: list[Run] = []
    units = [record.info for record in all_records(db)]
    clocked = {row["unit"] for row in units if row["family"] == USER_FAMILY and row["flip_flops"]}
    for number, sweep in enumerate(spec.sweeps, start=1):
        with errors_located_at(f"{spec.path}, [[sweep]] {number}"):
            sweep_runs = list(_runs_of(sweep, db, spec.seed, len(runs)))
            # `site_of` raises if a fault cannot run under its conditions. For a sample, it is
            # enough to try one run of each unit, mode and duty, unless a user's unit is clocked.
            examples = {}
            for run in sweep_runs:
                are_alike = sweep.sample and run.fault_info.unit not in clocked
                source = run.fault_info.unit if are_alike else run.fault_info.fault
                examples[source, run.conditions.mode, run.conditions.duty] = run.conditions
            for conditions in examples.values():
                site_of(conditions, db)
        runs += sweep_runs
    return runs
