"""Measure screening on transition, marginal and transient faults, for `screening_tables.py`.

No fault here had a part in the choice of vectors. The first table simulates the gates directly. The
others inject each fault into a simulated chip in exact mode, which has its own simulator.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import nn

import evidence_trials
import stuckat
from page_tables import Rows
from stuckat.core.chip import Chip
from stuckat.core.dtypes import DTYPES
from stuckat.core.files.atomic import scratch_folder
from stuckat.core.seeds import random_words
from stuckat.core.workers.progress import progress
from stuckat.detect.checks.names import DEFAULT
from stuckat.detect.evidence.positions import pattern_of
from stuckat.detect.evidence.replay import Kernel
from stuckat.detect.evidence.stages import best_match, candidates_for, cross_checked, ranking_of
from stuckat.detect.evidence.verdict import Examination, dot_products_in, examined
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.confidence import CLEAR, NO_MATCH
from stuckat.detect.screening.device import Matmul
from stuckat.detect.screening.diagnosis import Diagnoser
from stuckat.detect.screening.dictionary import FaultDictionary, dictionary_of, sample_of
from stuckat.detect.screening.reference import reference_kernel
from stuckat.detect.screening.repeats import REPEAT, duty_limits
from stuckat.detect.screening.vectors import Marks, differ
from stuckat.detect.screening.verdict import PASSED, screened
from stuckat.gates.netlist.fault_models import STUCK_AT, TRANSIENT, TRANSITION, FaultModel
from stuckat.gates.netlist.faults import FaultList, fault_of
from stuckat.signatures_db.database import current_units
from stuckat.signatures_db.storage.record import UnitRecord, fault_labels

UNITS = ("fma_bf16", "systolic_bf16", "tensor_h100_bf16")
CHIP_UNITS = UNITS[:1]  # for the last two tables, whose trials take seconds each
SEED, CPU = 3, torch.device("cpu")
# For each unit, how many faults the tables take, in their order. The last counts those that alarm.
TRANSITION_FAULTS, DUTY_FAULTS, CHIP_FAULTS, ALARMING_FAULTS = 1000, 10, 10, 10
DUTIES = (1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
DEFAULT_SIZE, DEFAULT_RUNS = 256, 2  # those of `stuckat screen` on a CPU


class Defect(NamedTuple):
    """A kind of defect: a fault model, and the share of operations in which its fault acts."""

    model: FaultModel
    duty: float = 1

    def __str__(self) -> str:
        return str(self.model) + (f", duty {self.duty:g}" if self.duty < 1 else "")


DEFECTS = Defect(TRANSITION), Defect(STUCK_AT, 0.9), Defect(TRANSITION, 0.1), Defect(TRANSIENT)


class Drawn(NamedTuple):
    """A fault's ID and its stage."""

    id: str
    stage: str


def share(count: int, total: int) -> str:
    """Write a share as a percentage, with Clopper and Pearson's 95% interval."""
    if not total:
        return "-"
    low, high = binomtest(count, total).proportion_ci()
    digits = int(total >= 500)
    return f"{count / total:.{digits}%} ({100 * low:.{digits}f} to {100 * high:.{digits}f})"


@functools.cache
def _records() -> dict[str, UnitRecord]:
    return current_units(stuckat.open_db())


@functools.cache
def _dictionary(unit: str, model: FaultModel) -> FaultDictionary:
    return dictionary_of(_records()[unit], model=model)


@functools.cache
def _unseen_faults(unit: str, model: FaultModel) -> list[Drawn]:
    """List in a random order a unit's collapsed faults that are not in its dictionary."""
    netlist = _records()[unit].netlist
    fault_list = FaultList(netlist, model)
    order = random_words(SEED, f"{unit} {model}", len(fault_list.collapsed)).argsort()
    labels = fault_labels(netlist, fault_list, fault_list.collapsed[order])
    seen = (
        set(sample_of(_records()[unit], model)[0]["id"].to_pylist())
        if model.is_permanent
        else set()
    )
    faults = map(Drawn, labels["id"].to_pylist(), labels["stage"].to_pylist())
    return [fault for fault in faults if fault.id not in seen]


def _screened_directly(dictionary: FaultDictionary, drawn: list[Drawn]) -> tuple[Marks, int]:
    """Mark the faults that some vectors expose, and count those whose stage is ranked first."""
    circuit, faults = circuit_of(dictionary.record), [fault_of(fault.id) for fault in drawn]
    unit, healthy = dictionary.arithmetic, dictionary.healthy
    sums, usual = circuit.sums(faults, dictionary.vectors), unit.in_order(dictionary.vectors)
    exposed = unit.shown(sums, healthy, usual).sum(axis=1) > 0
    diagnoser = Diagnoser.of_dictionary(dictionary, usual, np.ones(len(usual), np.bool_))
    right = 0
    for row in np.flatnonzero(exposed).tolist():
        values = unit.on_device(sums[row], healthy, usual)
        _, stages = diagnoser.ranked(values, spread=circuit.spreads(faults[row]), most=1)
        right += [suspect.stage for suspect in stages] == [drawn[row].stage]
    return exposed, right


def transition_table() -> Rows:
    """How many transition faults each model's vectors expose, and how many get the right stage."""
    yield "Unit", "`--fault-model`", "Faults", "Exposed", "Right stage first"
    totals = {model: Counter[str]() for model in (STUCK_AT, TRANSITION)}

    def cells(counts: Counter[str]) -> tuple[str, str, str]:
        faults, exposed = counts["faults"], counts["exposed"]
        return f"{faults:,}", share(exposed, faults), share(counts["right"], exposed)

    for unit, model in itertools.product(UNITS, totals):
        drawn = _unseen_faults(unit, TRANSITION)[:TRANSITION_FAULTS]
        exposed, right = _screened_directly(_dictionary(unit, model), drawn)
        counts = Counter(faults=len(drawn), exposed=int(exposed.sum()), right=right)
        totals[model] += counts
        yield f"`{unit}`", f"`{model}`", *cells(counts)
    for model, counts in totals.items():
        yield "all", f"`{model}`", *cells(counts)


class _EveryVector(nn.Module):
    """Computes each vector as often as one unit does in a default screening, in a single call."""

    def __init__(self, dictionary: FaultDictionary) -> None:
        super().__init__()
        fmt, vectors = dictionary.arithmetic.operand, dictionary.vectors
        self._a, self._b = (
            torch.from_numpy(fmt.decode(side)).to(DTYPES[fmt.name])
            for side in (vectors.a, vectors.b)
        )

    def forward(self) -> torch.Tensor:
        rows = self._a[:, None].repeat(1, DEFAULT_SIZE // Chip().rows * DEFAULT_RUNS, 1)
        columns = self._b[:, None].repeat(1, DEFAULT_SIZE // Chip().cols, 1)
        return torch.bmm(rows, columns.mT)


def duty_table() -> Rows:
    """How many marginal defects a default screening catches, with their own model's vectors."""
    models, caught = (STUCK_AT, TRANSITION), Counter[tuple[FaultModel, float]]()
    with progress("marginal defects", len(UNITS) * len(models) * DUTY_FAULTS) as advance:
        for unit, model in itertools.product(UNITS, models):
            module = _EveryVector(_dictionary(unit, model))
            healthy = module().float().numpy()
            for seed, fault in enumerate(_unseen_faults(unit, model)[:DUTY_FAULTS]):
                for duty in DUTIES:
                    options: dict[str, Any] = {
                        "mode": "exact",
                        "chip": Chip(1, 1, 1),
                        "duty": duty,
                        "seed": seed,
                    }
                    with stuckat.inject(module, fault.id, **options):
                        caught[model, duty] += bool(differ(module().float().numpy(), healthy).any())
                advance(1)
    yield "Duty", "Stuck-at faults caught", "Transition faults caught"
    for duty in DUTIES:
        yield f"{duty:g}", *(share(caught[m, duty], len(UNITS) * DUTY_FAULTS) for m in models)


def limits_table() -> Rows:
    """The duties that a default screening states after a pass."""
    yield "Unit", "Operations", "Worst-case duty", "Best-case duty"
    for unit in UNITS:
        limits = duty_limits(_dictionary(unit, STUCK_AT), Chip(), DEFAULT_SIZE, DEFAULT_RUNS)
        duties = (f"{limits[case]:.2g}" for case in ("worst_case", "best_case"))
        yield f"`{unit}`", f"{limits['operations']:,}", *duties


def _place(number: int) -> tuple[int, int, int]:
    return 0, 5 * number % 16, 3 * number % 16


def _stage_cells(counts: Counter[str]) -> tuple[object, ...]:
    return share(counts["right"], counts["found"]), counts["clear"], counts["misled"]


def _count_stage(counts: Counter[str], ranking: dict[str, Any], stage: str) -> None:
    is_right = [suspect["stage"] for suspect in ranking["stages"][:1]] == [stage]
    is_clear = ranking["confidence"] == CLEAR
    counts.update(found=1, right=is_right, clear=is_clear, misled=is_clear and not is_right)


_STAGE_COLUMNS = "Right stage first", "`clear`", "`clear` and wrong"


def verdicts_table() -> Rows:
    """What the whole command says of each kind of defect, with the stuck-at vectors."""
    yield "Defect", "Screened", "Found", "Errors `repeat`", *_STAGE_COLUMNS
    for defect in DEFECTS:
        counts, matmul = Counter[str](), Matmul()
        with progress(f"screening: {defect}", len(CHIP_UNITS) * CHIP_FAULTS) as advance:
            for unit, number in itertools.product(CHIP_UNITS, range(CHIP_FAULTS)):
                fault = _unseen_faults(unit, defect.model)[number]
                options: dict[str, Any] = {
                    "mode": "exact",
                    "place": _place(number),
                    "duty": defect.duty,
                }
                with reference_kernel(matmul), stuckat.inject(matmul, fault.id, **options):
                    verdict = screened(
                        _dictionary(unit, STUCK_AT), matmul, CPU, 32, runs=DEFAULT_RUNS
                    )
                if verdict["result"] != PASSED:
                    counts.update(repeat=verdict["errors"] == REPEAT)
                    _count_stage(counts, verdict, fault.stage)
                advance(1)
        screened_count = len(CHIP_UNITS) * CHIP_FAULTS
        yield defect, screened_count, counts["found"], counts["repeat"], *_stage_cells(counts)


def _ranking(files: Sequence[Examination], unit: str) -> dict[str, Any]:
    """Rank the stages as the command does, but try transition faults only where they matter.

    They never change the order of the stages, and only ever make a clear ranking unclear.
    """
    windows = [window for file in files for window in file.wrong_windows]
    groups = dot_products_in(windows)
    neighbours = pattern_of([window.positions for window in windows]).neighbours

    def ranked(model: FaultModel) -> dict[str, Any]:
        candidates = candidates_for([_records()[unit]], groups, lambda _: None, model)
        return ranking_of(candidates, groups, neighbours=neighbours)

    ranking = ranked(STUCK_AT)
    if ranking["confidence"] != CLEAR or best_match(ranking) == 1:
        return ranking
    return cross_checked(ranking, {TRANSITION: ranked(TRANSITION)}, groups)


def _alarming(unit: str, defect: Defect) -> Iterator[tuple[Drawn, dict[str, Any]]]:
    """Yield the faults that raise an alarm, each with the ranking from all its alarms."""
    for number, fault in enumerate(_unseen_faults(unit, defect.model)):
        with scratch_folder() as folder:
            paths = evidence_trials.train(
                fault.id, Chip(), _place(number), DEFAULT, number, folder, defect.duty
            )
            if paths:
                yield fault, _ranking([examined(path, Kernel(), CPU) for path in paths], unit)


def evidence_table() -> Rows:
    """What an alarm's evidence, ranked among stuck-at faults, says of each kind of defect."""
    yield "Defect", "Alarmed", "`no match`", *_STAGE_COLUMNS
    for defect in DEFECTS:
        counts = Counter[str]()
        with progress(f"evidence: {defect}", len(CHIP_UNITS) * ALARMING_FAULTS) as advance:
            for unit in CHIP_UNITS:
                for fault, ranking in itertools.islice(_alarming(unit, defect), ALARMING_FAULTS):
                    counts.update(unmatched=ranking["confidence"] == NO_MATCH)
                    _count_stage(counts, ranking, fault.stage)
                    advance(1)
        yield defect, counts["found"], counts["unmatched"], *_stage_cells(counts)
