"""The fourth objective: worked out by hand, and moved by the database and by studies."""

import json

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import spearmanr

from stuckat import open_db
from stuckat.core.study_tables import COVERAGE, RUNS, write_runs
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import A100, PARAMETERS
from stuckat.dse.gpu.layer import Model
from stuckat.dse.reliability.evidence import (
    Evidence,
    _effective_runs,
    harm_class,
    published,
    read_evidence,
)
from stuckat.dse.reliability.risk import Reliability
from stuckat.signatures_db.database import current_units
from support import run

# Three copies and a vote, so that few faults show.
VOTED = """
module copy(input [7:0] a, b, output [15:0] y); assign y = a * b; endmodule
module voted(input [7:0] a, b, output [15:0] y);
  wire [15:0] p, q, r;
  copy u0(a, b, p); copy u1(a, b, q); copy u2(a, b, r);
  assign y = p & q | q & r | p & r;
endmodule
"""


@pytest.fixture(scope="module")
def evaluator():
    return Evaluator(model=Model(), reliability=Reliability(open_db(), published()))


def sdc_parts(*options):
    result = run("dse", "evaluate", "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["parts"]["sdc"]


def silent_gates(unit, shape=None):
    """The gates that a unit's silent faults stand for."""
    db = open_db()
    [info] = [row for row in db.units.to_pylist() if row["unit"] == unit]
    rows = db.signatures.select(["unit", "outcome", "shape", "weight", "probability"]).to_pylist()
    own = [row for row in rows if (row["unit"], row["outcome"]) == (unit, "silent")]
    sites = sum(row["weight"] / row["probability"] for row in own if shape in (None, row["shape"]))
    return info["gates"] * sites / info["faults"]


def test_with_equal_harm_the_risk_is_that_of_the_silent_gates():
    evidence = Evidence(harm={}, found={"systolic_bf16": (89, 98)}, side=16)
    reliability = Reliability(open_db(), evidence)
    parts = reliability.risk(A100).parts
    arrays = 108 * 4 * 256 / 16 * silent_gates("systolic_fp16")
    assert parts["arrays"] / parts["alus"] == pytest.approx(
        arrays / 13824 / silent_gates("fma_fp32")
    )
    checked = reliability.risk({**A100, "protect_arrays": "checksums"}).parts
    assert checked["arrays"] == pytest.approx(0.1 * parts["arrays"])
    # In arrays twice as wide, a row's or a column's fault has two chances of a half.
    wide = reliability.risk({**A100, "systolic_dim": 32, "sublanes": 1}).parts
    lines = sum(silent_gates("systolic_fp16", each) for each in ("row", "column"))
    more = 0.5 * lines + 0.875 * silent_gates("systolic_fp16", "periodic")
    assert wide["arrays"] / parts["arrays"] == pytest.approx(
        1 + more / silent_gates("systolic_fp16")
    )


def test_it_is_not_area_in_disguise(evaluator):
    rng = np.random.default_rng(0)
    designs = [
        {n: own[rng.integers(len(own))] for n, own in PARAMETERS.items()} for _ in range(300)
    ]
    area, sdc = np.array([[evaluator(e).values[k] for k in ("area_mm2", "sdc")] for e in designs]).T
    assert spearmanr(area, sdc).statistic < 0.8
    for change in ({"protect_arrays": "duplication"}, {"systolic_dim": 8, "mem_channels": 12}):
        values = evaluator({**A100, **change}).values
        assert values["area_mm2"] > 710
        assert values["sdc"] < 0.6
    bare = evaluator({**A100, "protect_buffer": "none"}).values
    assert bare["area_mm2"] < 690
    assert bare["sdc"] > 1.05


def test_the_interval_holds_the_value_and_sizes_past_the_rtl_are_flagged(evaluator):
    found = evaluator({**A100, "protect_arrays": "checksums"})
    assert 0 < found.sdc_interval[0] < found.values["sdc"] < found.sdc_interval[1] < 1
    assert found.values["ttft_s"] == pytest.approx(1.02 * evaluator(A100).values["ttft_s"])
    assert found.extrapolated["arrays"] == 16 * 16 / (4 * 4)
    assert found.extrapolated["buffer"] == 40 * 2**20 / (4 * 16 * 8)
    assert "arrays" not in evaluator({**A100, "systolic_dim": 4}).extrapolated


def test_another_database_changes_the_protection_that_is_chosen(tmp_path):
    (source := tmp_path / "voted.v").write_text(VOTED)
    extract = "extract", source, "--top", "voted", "--all", "--vectors", 500, "--no-confirm"
    assert run(*extract, "--out", tmp_path / "db").exit_code == 0

    def cheapest(*options):
        best = json.loads(run("dse", "protect", "--at-most", "sdc=50%", "--json", *options).stdout)[
            0
        ]
        return best["protect_arrays"], best["protect_alus"]

    assert cheapest() == ("checksums", "none")
    assert cheapest("--db", tmp_path / "db", "--unit", "arrays=voted")[1] == "duplication"
    said = run("dse", "evaluate", "--db", tmp_path / "db", "--unit", "arrays=voted").stderr
    assert "an A100 made of these units, whose risk is 0." in said
    assert "--unit arrays=voted" in run("dse", "protect", "--db", tmp_path / "db").stderr


def write_study(folder, outcome, found=None, faults=None, scored=999, **conditions):
    db = open_db()
    plain = {"mode": "exact", "nan_check": False, "rate": 1.0, "phase": "all", "layer": "all"}
    plain |= {"chip": "1x16x16", "stage": "any", "outcome": outcome, "activations": 1} | conditions
    faults = faults or [db.sample(unit="fma_bf16", seed=at).id for at in range(60)]
    rows = [plain | {"fault": fault} for fault in faults]
    write_runs(folder / "runs.parquet", pa.Table.from_pylist(rows, RUNS))
    if found is not None:
        row = plain | {"unit": "systolic_fp16", "detector": "recommended", "harmful_runs": scored}
        row |= {"harmful": found, "harmful_low": found - 0.03, "harmful_high": found + 0.03}
        table = pa.Table.from_pylist([row], COVERAGE)
        write_runs(folder / "coverage.parquet", table)
    return "--study", folder


def test_a_study_sets_the_harm_and_its_scorecard_the_coverage(tmp_path):
    grim = sdc_parts(*write_study(tmp_path / "a", "crashed"))
    mild = sdc_parts(*(study := write_study(tmp_path / "b", "unchanged", found=0.25)))
    assert grim["buffer"] < sdc_parts()["buffer"] < mild["buffer"]
    checked = sdc_parts(*study, "--set", "protect_arrays=checksums")
    assert checked["arrays"] == pytest.approx(0.75 * mild["arrays"], rel=0.01)
    replayed = run("dse", "evaluate", *write_study(tmp_path / "c", "crashed", mode="replay"))
    assert "no run of these studies has a permanent signature in exact mode" in replayed.stderr


def faults_of(unit, kind):
    record = current_units(open_db())[unit]
    return [row["id"] for row in record.signatures.to_pylist() if harm_class(record, row) == kind]


def test_a_studys_chip_does_not_rescale_the_published_harm(tmp_path):
    # A study of storage says nothing of the arithmetic, whatever the size of its arrays.
    faults = faults_of("regfile", "storage/major/often")[:1]
    parts = sdc_parts(*write_study(tmp_path, "crashed", faults=faults, chip="1x2x2"))
    usual = sdc_parts()
    assert parts["arrays"] / parts["alus"] == pytest.approx(usual["arrays"] / usual["alus"])


def test_one_run_does_not_outweigh_the_published_ones_and_twenty_stand_alone(tmp_path):
    faults = faults_of("fma_bf16", kind := "arithmetic/catastrophic/often")
    study = write_study(tmp_path / "one", "unchanged", found=1.0, faults=faults[:1], scored=1)
    assert sdc_parts(*study)["alus"] == pytest.approx(sdc_parts()["alus"], rel=0.05)
    # One more fault that the checks found is added to the published 8 of 8.
    checked = sdc_parts(*study, "--set", "protect_arrays=checksums")
    assert checked["arrays"] == pytest.approx(sdc_parts(*study)["arrays"] / 11)
    write_study(tmp_path / "twenty", "unchanged", faults=faults[:20], chip="1x4x4")
    evidence = read_evidence([tmp_path / "twenty"], open_db())
    assert (evidence.harm[kind], evidence.side_for(kind)) == ((0, 20), pytest.approx(4))


def test_weighted_runs_count_for_as_few_as_their_interval_says():
    row = {"harmful": 1.0, "harmful_runs": 42, "harmful_high": 1.0}
    assert _effective_runs(row | {"harmful_low": 0.025 ** (1 / 8)}) == 8
    assert _effective_runs(row | {"harmful_low": 0.025 ** (1 / 42)}) == 42


def test_limits_that_no_protection_keeps_fail():
    result = run("dse", "protect", "--at-most", "sdc=1%", "--at-most", "area=100%")
    assert result.exit_code == 1
    assert "no protection of this design meets the limits" in result.stderr
