"""The objective `sdc`, which is a design's risk of silent corruption.

The tests compare the risk with figures that they compute directly from the database. They also
check that it follows the design's protection, a user's own units, and a user's studies.

The risk is a sum over five *parts* of the GPU, such as its systolic arrays. A fault is *silent* if
it gives a wrong result without an alarm. Its *class* groups it with faults that do similar harm.
"""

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

# Three copies of a multiplier and a majority vote, so that few faults reach the output.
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
    """Give the risk of each part, as `stuckat dse evaluate` prints it with these options."""
    result = run("dse", "evaluate", "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["parts"]["sdc"]


def silent_gates(unit, shape=None):
    """Estimate how many of a unit's gates have silent faults, of one `shape` if it is given."""
    db = open_db()
    [info] = [row for row in db.units.to_pylist() if row["unit"] == unit]
    rows = db.signatures.select(["unit", "outcome", "shape", "weight", "probability"]).to_pylist()
    silent = [row for row in rows if (row["unit"], row["outcome"]) == (unit, "silent")]
    sites = sum(
        row["weight"] / row["probability"] for row in silent if shape in (None, row["shape"])
    )
    return info["gates"] * sites / info["faults"]


def test_if_all_faults_are_equally_harmful_the_risk_follows_the_silent_gates():
    # With no measured harm, every fault's chance of harm is the prior's, one half. The checks found
    # 89 of 98 faults, and their prior adds one hit and one miss, so they miss 10 in 100.
    evidence = Evidence(harm={}, found={"systolic_bf16": (89, 98)}, side=16)
    reliability = Reliability(open_db(), evidence)
    parts = reliability.risk(A100).parts
    # An A100 has 108 * 4 arrays of 256 elements, and 13,824 lanes. The RTL array has 16 elements.
    arrays = 108 * 4 * 256 / 16 * silent_gates("systolic_fp16")
    assert parts["arrays"] / parts["alus"] == pytest.approx(
        arrays / 13824 / silent_gates("fma_fp32")
    )
    checked = reliability.risk({**A100, "protect_arrays": "checksums"}).parts
    assert checked["arrays"] == pytest.approx(0.1 * parts["arrays"])
    # In arrays twice as wide, a fault of a row or a column has two chances of harm, which raises
    # its risk by 50%. A periodic fault has four chances, which raise it by 87.5%.
    wide = reliability.risk({**A100, "systolic_dim": 32, "sublanes": 1}).parts
    rows_and_columns = sum(silent_gates("systolic_fp16", shape) for shape in ("row", "column"))
    added = 0.5 * rows_and_columns + 0.875 * silent_gates("systolic_fp16", "periodic")
    assert wide["arrays"] / parts["arrays"] == pytest.approx(
        1 + added / silent_gates("systolic_fp16")
    )


@pytest.mark.slow
def test_the_risk_does_not_simply_follow_the_area(evaluator):
    rng = np.random.default_rng(0)
    designs = [
        {name: values[rng.integers(len(values))] for name, values in PARAMETERS.items()}
        for _ in range(300)
    ]
    figures = [evaluator(design).values for design in designs]
    areas, risks = [row["area_mm2"] for row in figures], [row["sdc"] for row in figures]
    assert spearmanr(areas, risks).statistic < 0.8
    # These changes make the A100 larger and safer. Removing the buffer's error-correcting code
    # makes it smaller and less safe.
    for change in ({"protect_arrays": "duplication"}, {"systolic_dim": 8, "mem_channels": 12}):
        values = evaluator({**A100, **change}).values
        assert values["area_mm2"] > 710
        assert values["sdc"] < 0.6
    unprotected = evaluator({**A100, "protect_buffer": "none"}).values
    assert unprotected["area_mm2"] < 690
    assert unprotected["sdc"] > 1.05


def test_the_interval_contains_the_risk_and_parts_larger_than_the_rtl_are_reported(evaluator):
    result = evaluator({**A100, "protect_arrays": "checksums"})
    assert 0 < result.sdc_interval[0] < result.values["sdc"] < result.sdc_interval[1] < 1
    assert result.values["ttft_s"] == pytest.approx(1.02 * evaluator(A100).values["ttft_s"])
    assert result.extrapolated["arrays"] == 16 * 16 / (4 * 4)
    assert result.extrapolated["buffer"] == 40 * 2**20 / (4 * 16 * 8)
    assert "arrays" not in evaluator({**A100, "systolic_dim": 4}).extrapolated


@pytest.mark.slow
def test_another_database_changes_the_protection_that_is_chosen(tmp_path):
    source = tmp_path / "voted.v"
    source.write_text(VOTED)
    extract = "extract", source, "--top", "voted", "--all", "--vectors", 500, "--no-confirm"
    assert run(*extract, "--out", tmp_path / "db").exit_code == 0

    def cheapest(*options):
        result = run("dse", "protect", "--at-most", "sdc=50%", "--json", *options)
        best = json.loads(result.stdout)[0]
        return best["protect_arrays"], best["protect_alus"]

    assert cheapest() == ("checksums", "none")
    assert cheapest("--db", tmp_path / "db", "--unit", "arrays=voted")[1] == "duplication"
    stderr = run("dse", "evaluate", "--db", tmp_path / "db", "--unit", "arrays=voted").stderr
    assert "an A100 made of these units, whose risk is 0." in stderr
    assert "--unit arrays=voted" in run("dse", "protect", "--db", tmp_path / "db").stderr


def write_study(folder, outcome, found=None, faults=None, scored=999, **conditions):
    """Write the tables of a made-up study, and give the options that read it.

    Args:
        folder: The study's folder.
        outcome: The outcome of every run.
        found: The share of harmful faults that the checks found. Without it, there is no coverage.
        faults: The fault of each run. The default is 60 faults of `fma_bf16`.
        scored: The number of harmful runs on which `found` was measured.
        **conditions: Other values for the columns of every row.
    """
    db = open_db()
    common = {"mode": "exact", "nan_check": False, "rate": 1.0, "phase": "all", "layer": "all"}
    common |= {"fault_model": "stuck-at", "duty": 1.0}
    common |= {"chip": "1x16x16", "stage": "any", "outcome": outcome, "activations": 1} | conditions
    faults = faults or [db.sample(unit="fma_bf16", seed=seed).id for seed in range(60)]
    rows = [common | {"fault": fault} for fault in faults]
    write_runs(folder / "runs.parquet", pa.Table.from_pylist(rows, RUNS))
    if found is not None:
        row = common | {"unit": "systolic_fp16", "detector": "recommended", "harmful_runs": scored}
        row |= {"harmful": found, "harmful_low": found - 0.03, "harmful_high": found + 0.03}
        table = pa.Table.from_pylist([row], COVERAGE)
        write_runs(folder / "coverage.parquet", table)
    return "--study", folder


@pytest.mark.slow
def test_a_users_study_sets_the_harm_and_the_share_that_checks_miss(tmp_path):
    harmful = sdc_parts(*write_study(tmp_path / "a", "crashed"))
    study = write_study(tmp_path / "b", "unchanged", found=0.25)
    harmless = sdc_parts(*study)
    # The A100's parts add up to 1, so more harm in arithmetic leaves the buffer a smaller share.
    assert harmful["buffer"] < sdc_parts()["buffer"] < harmless["buffer"]
    checked = sdc_parts(*study, "--set", "protect_arrays=checksums")
    assert checked["arrays"] == pytest.approx(0.75 * harmless["arrays"], rel=0.01)
    replayed = run("dse", "evaluate", *write_study(tmp_path / "c", "crashed", mode="replay"))
    assert "no run of these studies has a permanent signature in exact mode" in replayed.stderr


def faults_of(unit, fault_class):
    record = current_units(open_db())[unit]
    return [
        row["id"] for row in record.signatures.to_pylist() if harm_class(record, row) == fault_class
    ]


def test_a_studys_chip_does_not_rescale_the_published_harm(tmp_path):
    # A study of storage says nothing of the arithmetic, whatever the size of its arrays.
    faults = faults_of("regfile", "storage/major/often")[:1]
    parts = sdc_parts(*write_study(tmp_path, "crashed", faults=faults, chip="1x2x2"))
    default = sdc_parts()
    assert parts["arrays"] / parts["alus"] == pytest.approx(default["arrays"] / default["alus"])


@pytest.mark.slow
def test_one_fault_does_not_outweigh_the_published_ones_but_twenty_replace_them(tmp_path):
    fault_class = "arithmetic/catastrophic/often"
    faults = faults_of("fma_bf16", fault_class)
    study = write_study(tmp_path / "one", "unchanged", found=1.0, faults=faults[:1], scored=1)
    assert sdc_parts(*study)["alus"] == pytest.approx(sdc_parts()["alus"], rel=0.05)
    # One more fault that the checks found is added to the published 8 of 8. With the prior,
    # the checks then miss 1 fault in 11.
    checked = sdc_parts(*study, "--set", "protect_arrays=checksums")
    assert checked["arrays"] == pytest.approx(sdc_parts(*study)["arrays"] / 11)
    write_study(tmp_path / "twenty", "unchanged", faults=faults[:20], chip="1x4x4")
    evidence = read_evidence([tmp_path / "twenty"], open_db())
    assert (evidence.harm[fault_class], evidence.side_for(fault_class)) == (
        (0, 20),
        pytest.approx(4),
    )


def test_weighted_runs_count_as_the_equal_runs_that_give_the_same_interval():
    # If n of n runs are hits, the exact 95% interval begins at 0.025 ** (1 / n).
    row = {"harmful": 1.0, "harmful_runs": 42, "harmful_high": 1.0}
    assert _effective_runs(row | {"harmful_low": 0.025 ** (1 / 8)}) == 8
    assert _effective_runs(row | {"harmful_low": 0.025 ** (1 / 42)}) == 42


def test_protect_fails_if_no_protection_meets_the_limits():
    result = run("dse", "protect", "--at-most", "sdc=1%", "--at-most", "area=100%")
    assert result.exit_code == 1
    assert "no protection of this design meets the limits" in result.stderr
