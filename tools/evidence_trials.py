"""Measure how often an alarm's evidence leads to the right RTL stage, for `screening_tables.py`.

A trial puts one random fault at a random place of a simulated chip, and trains a small BF16 model
there under `watch`. If that raises an alarm, the saved files are examined as `stuckat screen` does.
The ranking is not told the fault's unit.
"""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

import stuckat
from page_tables import Rows
from stuckat.core.chip import Chip, Place, parse_chip
from stuckat.core.files.atomic import scratch_folder
from stuckat.core.seeds import uniform
from stuckat.core.workers.progress import progress
from stuckat.detect.checks.names import DEFAULT
from stuckat.detect.evidence.positions import pattern_of
from stuckat.detect.evidence.replay import RIGHT, Kernel
from stuckat.detect.evidence.stages import candidates_for, ranking_of
from stuckat.detect.evidence.verdict import Examination, dot_products_in, examined, fitting_units
from stuckat.detect.screening.circuits import circuit_of, why_not_screenable
from stuckat.detect.screening.confidence import CLEAR, NO_MATCH, UNCLEAR
from stuckat.signatures_db.database import current_units
from stuckat.signatures_db.storage.record import UnitRecord, fault_labels

UNITS, STORAGE = ("fma_bf16", "systolic_bf16", "tensor_h100_bf16"), ("cache", "regfile")
CHIPS = ("1x16x16", "h100")
SEED, STEPS, WIDTH, TOKENS = 2, 5, 256, 128
# How many alarming faults each unit gives: on each chip under the default checks, and on the first
# chip under the checksum alone, for an arithmetic unit and for storage.
DEFAULT_FAULTS, CHECKSUM_FAULTS, STORAGE_FAULTS = 17, 6, 4
FIRST, POOLED = "first alarm", "all alarms"
EVERY_FAULT, NOT_THE_FAULT, NOT_THE_UNIT = "all", "all but the true fault", "other units only"

Ranking = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One fault that raised an alarm.

    Attributes:
        unit: The fault's unit.
        stage: Its stage.
        chip: The chip's name.
        tries: How many faults were drawn to find it.
        files: What each of its files of evidence showed.
        rankings: The ranking for each amount of evidence and each set of candidates.
    """

    unit: str
    stage: str
    chip: str
    tries: int
    files: list[dict[str, Any]]
    rankings: dict[tuple[str, str], Ranking]


@functools.cache
def _records() -> dict[str, UnitRecord]:
    return current_units(stuckat.open_db())


@functools.cache
def _population(unit: str) -> tuple[list[str], list[str], list[int]]:
    """List the ID, stage and weight of each of a unit's faults.

    One element of a systolic array stands for all, as among the candidates. The true fault then has
    the ID under which it is a candidate, so that it can be left out.
    """
    record = _records()[unit]
    faults = record.fault_list
    if why_not_screenable(record):
        numbers, weights = faults.collapsed, faults.weights
    else:
        numbers, weights = circuit_of(record).unlike_faults(faults)
    labels = fault_labels(record.netlist, faults, numbers)
    return labels["id"].to_pylist(), labels["stage"].to_pylist(), weights.tolist()


@functools.cache
def _largest_stages(unit: str) -> list[str]:
    sizes = Counter[str]()
    for _, stage, weight in zip(*_population(unit), strict=True):
        sizes[stage] += weight
    return [stage for stage, _ in sizes.most_common()]


def train(
    fault: str,
    chip: Chip,
    place: Place,
    detectors: Sequence[str],
    seed: int,
    folder: Path,
    duty: float = 1,
) -> list[Path]:
    """Train on the faulty chip, and return the files of evidence in the order of their alarms."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with (
        warnings.catch_warnings(action="ignore"),  # Many faults change nothing, and say so.
        stuckat.inject(
            model, fault, optimizer=optimizer, mode="exact", chip=chip, place=place, duty=duty
        ),
        stuckat.detect.watch(model, optimizer, detectors, seed=seed, evidence=folder) as monitor,
    ):
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(TOKENS, WIDTH).bfloat16()).square().mean().backward()
            optimizer.step()
    return [Path(alarm.evidence) for alarm in monitor.alarms if alarm.evidence]


def _rankings(files: Sequence[Examination], fault: str) -> dict[str, Ranking]:
    """Rank the stages from some files, with each set of candidates."""
    windows = [window for file in files for window in file.wrong_windows]
    if not windows:
        raise SystemExit(f"FP64 finds nothing wrong in the evidence of an alarm about {fault}")
    groups = dot_products_in(windows)
    records = fitting_units(list(_records().values()), groups)
    candidates = candidates_for(records, groups, lambda _: None)
    neighbours = pattern_of([window.positions for window in windows]).neighbours
    names = candidates.faults["id"]
    left_out = {
        EVERY_FAULT: pc.is_null(names),
        NOT_THE_FAULT: pc.equal(names, fault),
        NOT_THE_UNIT: pc.starts_with(names, fault.split(".")[0]),
    }
    return {
        name: ranking_of(candidates.only(~marks.to_numpy()), groups, neighbours=neighbours, most=3)
        for name, marks in left_out.items()
    }


def _trials_of(
    unit: str, chip_name: str, detectors: Sequence[str], *, pools: bool
) -> Iterator[Trial]:
    """Draw faults without end, each stuck pin being as likely, and yield those that alarm."""
    (names, stages, weights), chip, tries = _population(unit), parse_chip(chip_name), 0
    for number in itertools.count():
        draws = uniform(SEED, f"evidence {unit} {chip_name} {len(detectors)}", 4, 4 * number)
        index = int(np.searchsorted(np.cumsum(weights), draws[0] * sum(weights)))
        core, row, column = (draws[1:] * (chip.cores, chip.rows, chip.cols)).astype(int).tolist()
        tries += 1
        with scratch_folder() as folder:
            paths = train(names[index], chip, (core, row, column), detectors, number, folder)
            files = [examined(path, Kernel(), torch.device("cpu")) for path in paths]
            if not files:
                continue
            amounts = {FIRST: _rankings(files[:1], names[index])}
            if pools:
                amounts[POOLED] = _rankings(files, names[index]) if files[1:] else amounts[FIRST]
        yield Trial(
            unit=unit,
            stage=stages[index],
            chip=chip_name,
            tries=tries,
            files=[file.summary for file in files],
            rankings={
                (amount, name): ranking
                for amount, rankings in amounts.items()
                for name, ranking in rankings.items()
            },
        )
        tries = 0


@functools.cache
def _trials(units: tuple[str, ...] = UNITS, *, checksum_only: bool = False) -> list[Trial]:
    detectors: Sequence[str] = DEFAULT
    chips, count = list(CHIPS), DEFAULT_FAULTS
    if checksum_only:
        detectors, chips = ("checksum",), chips[:1]
        count = STORAGE_FAULTS if units == STORAGE else CHECKSUM_FAULTS
    trials = []
    with progress("faults that alarm", len(units) * len(chips) * count) as advance:
        for unit, chip in itertools.product(units, chips):
            endless = _trials_of(unit, chip, detectors, pools=not checksum_only)
            for trial in itertools.islice(endless, count):
                trials.append(trial)
                advance(1)
    return trials


def _hits(trials: Sequence[Trial], key: tuple[str, str] | None, places: int) -> int:
    """Count the trials whose stage is in the first `places` of a ranking, or else by its size."""

    def stages(trial: Trial) -> list[str]:
        if key is None:
            return _largest_stages(trial.unit)
        return [suspect["stage"] for suspect in trial.rankings[key]["stages"]]

    return sum(trial.stage in stages(trial)[:places] for trial in trials)


def _ranking_cells(trials: Sequence[Trial], key: tuple[str, str]) -> Iterator[object]:
    yield from (len(trials), _hits(trials, key, 1), _hits(trials, key, 3))
    for confidence in (CLEAR, UNCLEAR, NO_MATCH):
        alike = [trial for trial in trials if trial.rankings[key]["confidence"] == confidence]
        yield len(alike) if confidence == NO_MATCH else f"{_hits(alike, key, 1)} of {len(alike)}"


def _rankings_table(trials: Sequence[Trial], amounts: Sequence[str]) -> Rows:
    right = "Right stage first", "In top three", "Right when `clear`", "Right when `unclear`"
    yield "Candidates", "Evidence", "Faults", *right, "`no match`"
    for name, amount in itertools.product((EVERY_FAULT, NOT_THE_FAULT, NOT_THE_UNIT), amounts):
        yield name, amount, *_ranking_cells(trials, (amount, name))
    hits = _hits(trials, None, 1), _hits(trials, None, 3)
    yield "guess the unit's largest stages", "none", len(trials), *hits, "-", "-", "-"


def default_table() -> Rows:
    """The rankings under the default checks."""
    return _rankings_table(_trials(), (FIRST, POOLED))


def checksum_table() -> Rows:
    """The rankings under the checksum alone, whose dot products are the model's own."""
    return _rankings_table(_trials(checksum_only=True), (FIRST,))


def units_table() -> Rows:
    """How often the right stage is first under the default checks, for each unit and chip."""
    yield (
        *("Unit", "Chip", "Faults drawn", "Alarmed", "First alarm", "All alarms"),
        *("All alarms, true fault left out", "Largest stage"),
    )
    keys = (FIRST, EVERY_FAULT), (POOLED, EVERY_FAULT), (POOLED, NOT_THE_FAULT), None
    for unit, chip in itertools.product(UNITS, CHIPS):
        trials = [trial for trial in _trials() if (trial.unit, trial.chip) == (unit, chip)]
        drawn = sum(trial.tries for trial in trials)
        yield f"`{unit}`", f"`{chip}`", drawn, len(trials), *(_hits(trials, key, 1) for key in keys)


def storage_table() -> Rows:
    """What the ranking says of faults in storage, which are never among its candidates."""
    yield "Unit", "Faults", *(f"`{confidence}`" for confidence in (NO_MATCH, UNCLEAR, CLEAR))
    for unit in STORAGE:
        trials = [trial for trial in _trials(STORAGE, checksum_only=True) if trial.unit == unit]
        counts = Counter(trial.rankings[FIRST, EVERY_FAULT]["confidence"] for trial in trials)
        yield f"`{unit}`", len(trials), counts[NO_MATCH], counts[UNCLEAR], counts[CLEAR]


def verdicts_table() -> Rows:
    """The verdicts on the files of all the trials."""
    trials = [*_trials(), *_trials(checksum_only=True), *_trials(STORAGE, checksum_only=True)]
    files = [file for trial in trials for file in trial.files]
    yield "Check", "Files", "Recorded device judged wrong", "Healthy CPU judged right in the replay"
    for check in sorted({file["check"] for file in files}):
        alike = [file for file in files if file["check"] == check]
        wrong = sum(file["wrong_outputs"] > 0 for file in alike)
        yield f"`{check}`", len(alike), wrong, sum(file["replay"] == RIGHT for file in alike)
