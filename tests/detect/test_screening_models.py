"""Screening for transition faults, and its verdicts on marginal and transient ones.

Screening's simulator is compared with `inject` in exact mode, which runs the faulty gates
with other code.
"""

import functools
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stuckat
from evidence_rigs import CPU, on_faulty_chip, product_of, saved, screen
from stuckat.core.chip import Chip
from stuckat.detect.evidence.stages import cross_checked
from stuckat.detect.screening import dictionary as dictionaries
from stuckat.detect.screening.candidates import candidates, rotating_vectors
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.confidence import ExactMatch, confidence_in
from stuckat.detect.screening.device import Matmul, run_vectors
from stuckat.detect.screening.proofs import settle
from stuckat.detect.screening.reference import reference_kernel
from stuckat.detect.screening.repeats import duty_limits
from stuckat.detect.screening.selection import exposure
from stuckat.detect.screening.vectors import Vectors, differ
from stuckat.detect.screening.verdict import screened
from stuckat.gates.netlist.fault_models import STUCK_AT, TRANSITION
from stuckat.gates.netlist.faults import FaultList, fault_id
from stuckat.signatures_db.database import current_units
from support import run

SYSTOLIC_STAGES = "accumulator", "readout", "operand_a"
RECORDS = current_units(stuckat.open_db())
STUCK, SLOW, FLIP = (f"fma_bf16.9ee4f1.n1246.{suffix}" for suffix in ("sa1", "stf", "flip"))


@functools.cache
def bare_dictionary(unit, model=STUCK_AT):
    """Return the dictionary of a unit, on a few vectors that were not chosen for its faults."""

    def unchosen(circuit, *_):
        some = candidates(circuit, seed=1, block=0).take(np.arange(40))
        return Vectors.concatenate([rotating_vectors(circuit.arithmetic), some])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dictionaries, "_cached", lambda _, search: search())
        patch.setattr(dictionaries, "choose_vectors", unchosen)
        return dictionaries.dictionary_of(RECORDS[unit], model=model)


def verdict_on(fault, *model, **options):
    matmul = Matmul()
    with reference_kernel(matmul), stuckat.inject(matmul, fault, mode="exact", **options):
        return screened(bare_dictionary("fma_bf16", *model), matmul, CPU, 16, runs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "stage"),
    [("fma_bf16", "align"), *(("systolic_bf16", stage) for stage in SYSTOLIC_STAGES)],
)
def test_exact_mode_gives_the_values_that_are_predicted_for_a_transition_fault(unit, stage):
    dictionary, matmul = bare_dictionary(unit), Matmul()
    circuit, vectors = circuit_of(dictionary.record), dictionary.vectors
    fault_list = FaultList(dictionary.record.netlist, TRANSITION)
    stages = np.array([each.kind for each in dictionary.record.netlist.stages])
    numbers = fault_list.collapsed[stages[fault_list.stages(fault_list.collapsed)] == stage]
    faults = fault_list.faults(np.random.default_rng(0).choice(numbers, 64))
    first, later = (circuit.sums(faults, vectors, first_tile=flag) for flag in (True, False))
    # Prefer a fault that depends on the tile before, and then one that shows often.
    row = np.lexsort(((later != dictionary.healthy).sum(1), (first != later).any(1)))[-1]
    assert stage != "accumulator" or (first[row] != later[row]).any()
    identifier = fault_id(dictionary.record.name, faults[row])
    with reference_kernel(matmul), stuckat.inject(matmul, identifier, place=(0, 4, 4)):
        readings = run_vectors(dictionary, matmul, CPU, 32, lambda _: None)
    for sums, tile in ((first, (0, 0)), (later, (0, 1))):
        predicted = dictionary.arithmetic.on_device(sums[row], dictionary.healthy, readings.usual)
        assert any(
            (at[0] // 16, at[1] // 16) == tile and not differ(predicted, values).any()
            for at, values in readings.values.items()
        )


@pytest.mark.slow
def test_no_vector_exposes_a_transition_fault_that_was_proved_invisible():
    record = RECORDS["fma_e5m2"]
    circuit, fault_list = circuit_of(record), FaultList(record.netlist, TRANSITION)
    faults = fault_list.faults(fault_list.collapsed[::5])
    settlement = settle(circuit, faults, is_ieee=True)
    visible = exposure(circuit, faults, candidates(circuit, seed=5, block=0)).any(axis=1)
    assert settlement.proved.sum() > 5
    assert settlement.shown.mean() > 0.5
    assert not (settlement.proved & visible).any()


@pytest.mark.slow
@pytest.mark.parametrize("model", [STUCK_AT, TRANSITION], ids=str)
def test_a_transition_fault_repeats_and_is_known_as_one_whatever_the_vectors(model):
    verdict = verdict_on(SLOW, model)
    assert (verdict["fault_model"], verdict["errors"]) == (model.name, "repeat")
    matches = {(match["fault_model"], match["stage"]) for match in verdict["exact_matches"]}
    assert matches == {("transition", "normalise")}
    assert (verdict["confidence"] == "clear") == (verdict["stages"][0]["stage"] == "normalise")
    suffixes = {suspect["id"][-3:] for suspect in verdict["signatures"]}
    assert suffixes <= ({"str", "stf"} if model == TRANSITION else {"sa0", "sa1"})


@pytest.mark.parametrize(("fault", "duty"), [(STUCK, 0.9), (SLOW, 0.1), (FLIP, 1)])
def test_the_errors_of_a_marginal_or_transient_fault_vary_and_settle_no_stage(fault, duty):
    verdict = verdict_on(fault, duty=duty)
    assert verdict["result"] in ("failed", "differs")
    assert (verdict["errors"], verdict["confidence"]) == ("vary", "unclear")
    assert (verdict["diagnosed"], verdict["duty"]) == (None, None)


class ChangingMatmul(Matmul):
    """A matmul that lets `alter(result, run)` change its result, where runs are counted from 0."""

    def __init__(self, alter):
        super().__init__()
        self.alter, self.calls = alter, itertools.count()

    def forward(self, a, b):
        result = a @ b
        self.alter(result, next(self.calls) // len(bare_dictionary("fma_bf16").vectors))
        return result


@pytest.mark.parametrize(
    ("alter", "runs", "errors", "positions"),
    [
        (lambda y, _: y[3, 5].fill_(77), 1, None, 1),
        (lambda y, _: y[3, 5].fill_(77), 2, "repeat", 1),
        (lambda y, run: y[3, run].fill_(77), 3, "move", 3),
        (lambda y, run: y[3, 5].fill_(77 + run), 2, "vary", 1),
        (lambda y, run: run == 1 and y[3, 5].fill_(77), 3, "vary", 1),
    ],
)
def test_the_verdict_says_how_the_errors_of_several_runs_compare(alter, runs, errors, positions):
    verdict = screened(bare_dictionary("fma_bf16"), ChangingMatmul(alter), CPU, 16, runs=runs)
    assert (verdict["result"], verdict["errors"]) == ("failed", errors)
    assert verdict["wrong_positions"] == positions
    assert verdict["confidence"] != "clear"


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.sampled_from([2, 4, 16]), st.integers(1, 4), st.integers(1, 9))
def test_the_least_used_unit_meets_a_defect_of_the_stated_duty_19_times_in_20(
    cores, side, sixteens, runs
):
    dictionary, size = bare_dictionary("fma_bf16"), 16 * sixteens
    limits = duty_limits(dictionary, Chip(cores, side, side), size, runs)
    tiles = np.bincount(np.arange((size // side) ** 2) % cores, minlength=cores).min()
    assert limits["operations"] == tiles * runs * len(dictionary.vectors) * 32
    if tiles:
        assert (1 - limits["worst_case"]) ** (tiles * runs) == pytest.approx(0.05)
        assert (1 - limits["best_case"]) ** limits["operations"] == pytest.approx(0.05)
    else:
        assert limits["worst_case"] is limits["best_case"] is None


@pytest.mark.filterwarnings("ignore:the fault .* changed nothing")
def test_a_defect_that_is_too_rare_passes_and_the_verdict_says_how_rare():
    command = "screen", "--fault", STUCK, "--size=16", "--runs=1", "--json"
    result = run(*command, "--duty=1e-9")
    (verdict,) = json.loads(result.stdout)
    assert (result.exit_code, verdict["result"], verdict["runs"]) == (0, "passed", 1)
    assert verdict["duty"]["operations"] == 256 * 32
    assert 1e-9 < verdict["duty"]["best_case"] < verdict["duty"]["worst_case"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fault-model", "transient"], "leaves no defect behind"),
        (["--duty", 0.5], "give --fault too"),
        (["--fault", STUCK, "--duty", 0], "--duty"),
        (["--fault", STUCK, "--duty", "nan"], "duty"),
        (["--fault", FLIP, "--duty", 0.5], "is transient"),
        (["--runs", 0], "--runs"),
        ([".", "--runs", 2], "leave out --runs"),
    ],
)
def test_bad_options_get_one_message(options, message):
    result = run("screen", *options)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.slow
def test_evidence_of_a_transition_fault_is_traced_among_those_faults(tmp_path):
    path = saved(tmp_path, on_faulty_chip(product_of(torch.bfloat16, (96, 32, 96)), SLOW))
    _, (default,) = screen(path, "--unit", "fma_bf16")
    assert "try --fault-model transition" in default["ranking"]["note"]
    assert "does not clear it. This fits a marginal or transient fault" in default["conclusion"]
    _, (verdict,) = screen(path, "--unit", "fma_bf16", "--fault-model", "transition")
    ranking = verdict["ranking"]
    assert (ranking["confidence"], ranking["stages"][0]["stage"]) == ("clear", "normalise")
    assert ranking["signatures"][0]["match"] == 1


def ranking(stage, match):
    best = [{"stage": stage, "match": match}]
    return {"confidence": "clear", "note": "", "stages": best, "signatures": best}


@pytest.mark.parametrize(
    ("rival", "varies", "confidence"),
    [
        (ranking("add", 0.9), False, "unclear"),
        (ranking("align", 0.9), False, "clear"),
        (ranking("add", 0.7), False, "clear"),
        (ranking("add", 0.7), True, "unclear"),
    ],
)
def test_signs_of_another_kind_of_defect_make_a_stage_unclear(rival, varies, confidence):
    groups = [[SimpleNamespace(varies=varies)]]
    checked = cross_checked(ranking("align", 0.8), {TRANSITION: rival}, groups)
    assert checked["confidence"] == confidence


def test_a_stage_is_clear_only_if_every_exact_match_lies_in_it():
    def confidence(*stages):
        matches = [ExactMatch(fault_model="transition", stage=s, faults=1, id="") for s in stages]
        return confidence_in("add", matches)["confidence"]

    assert confidence("add") == "clear"
    assert confidence() == confidence("align") == confidence("add", "align") == "unclear"
