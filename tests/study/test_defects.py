"""Studies of other defects than permanent stuck-at faults: other models, and duties below 1."""

import json
import re

import fault_model_tables
import pyarrow.parquet as pq
import pytest

from stuckat import open_db
from stuckat.core.errors import StudyError
from stuckat.dse.reliability.evidence import read_evidence
from stuckat.gates.netlist.depth import critical_depth
from stuckat.signatures_db.database import current_units
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from studies import NEGATING, in_process, own_spec, rows_of
from support import run

SLOW = NEGATING.replace(".sa1", ".stf")
SWEEPS = f"""
[detect]
clean_runs = 2
false_alarm = 0.5
rerun_every = 2
checksums = 3

[[sweep]]
name = "grid"
faults = ["{NEGATING}", "{SLOW}"]
format = "fp32"
chip = "1x2x2"
start = 20
duty = [0.02, 1]
"""


def planned(tmp_path, text):
    (tmp_path / "spec.toml").write_text(f'[[sweep]]\nsample = 20\nunits = "fma"\n{text}')
    return plan(read_spec(tmp_path / "spec.toml"), open_db())


def study(folder, function="train_with_reruns", sweeps=SWEEPS):
    spec = own_spec(folder, function, sweeps)
    spec.write_text(spec.read_text().replace("steps = 12", "steps = 26"))
    with in_process(pytest.MonkeyPatch()):
        return run("study", "run", spec, "--out", folder / "out", "--json")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defects")
    result = study(folder)
    assert result.exit_code == 0, result.stderr
    return folder / "out", json.loads(result.stdout)


@pytest.mark.parametrize(
    ("line", "suffixes"),
    [
        ("", {"sa0", "sa1"}),
        ('fault_model = "transition"', {"str", "stf"}),
        ('fault_model = "transient"', {"flip"}),
    ],
)
def test_a_sample_keeps_to_one_model(tmp_path, line, suffixes):
    assert {run.fault_info.fault.split(".")[-1] for run in planned(tmp_path, line)} == suffixes


def test_a_near_critical_sample_has_only_faults_on_long_paths(tmp_path):
    db = open_db(fault_model="transition")
    longest = critical_depth(current_units(db)["fma_bf16"].netlist)

    def shortest(line):
        runs = planned(tmp_path, f'fault_model = "transition"\n{line}')
        return min(db.signature(run.fault_info.fault)["depth"] for run in runs)

    assert shortest("") < 0.97 * longest <= shortest("near_critical = 0.97")


def test_paired_duties_have_the_faults_places_and_seeds_of_the_sweep_without_them(tmp_path):
    def draws(runs):
        return [
            (run.conditions.fault, run.conditions.place, run.conditions.site_seed) for run in runs
        ]

    paired = planned(tmp_path, 'place = "random"\nduty = [1, 1e-6]\npaired = ["duty"]')
    assert [run.conditions.duty for run in paired] == [1, 1e-6] * 20
    assert draws(paired[::2]) == draws(paired[1::2]) == draws(planned(tmp_path, 'place = "random"'))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('fault_model = ["stuck-at", "transition"]', "a sweep of its own"),
        ('fault_model = "delay"', "unknown fault model"),
        ('fault_model = "transient"\nduty = [0.5, 1]', "duty is for permanent faults"),
        ("duty = 0", "duty"),
        ("near_critical = 90", "near_critical"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, message):
    with pytest.raises(StudyError, match=message):
        planned(tmp_path, line)


@pytest.mark.slow
def test_the_tables_the_summary_and_the_report_keep_the_defects_apart(finished):
    out, summary = finished
    defects = [("stuck-at", 0.02), ("stuck-at", 1), ("transition", 0.02), ("transition", 1)]
    coverage = pq.read_table(out / "coverage.parquet", filters=[("detector", "=", "probe")])
    for rows in (rows_of(out), summary, coverage.to_pylist()):
        assert [(row["fault_model"], row["duty"]) for row in rows] == defects
    page = (out / "report.html").read_text()
    assert len(set(re.findall("<h3>Faults found in .*</h3>", page))) == 4
    assert "transition faults at duty 0.02" in page
    assert "over all the fault models and duties together" in page
    assert pq.read_schema(out / "runs.parquet").metadata[b"version"] == b"2"


@pytest.mark.slow
def test_the_rerun_finds_only_the_marginal_faults_and_changes_no_run(finished, tmp_path):
    out, _ = finished
    rows = pq.read_table(out / "detections.parquet", filters=[("detector", "=", "rerun")])
    found = {row["run"]: row["step"] is not None for row in rows.to_pylist()}
    assert found == {None: False, 0: True, 1: False, 2: True, 3: False}
    assert study(tmp_path, "train", SWEEPS[SWEEPS.index("[[sweep]]") :]).exit_code == 0
    for row, unwatched in zip(rows_of(out), rows_of(tmp_path / "out"), strict=True):
        assert row | {"twins": None} == unwatched | {"twins": None}


def test_a_function_that_cannot_be_run_again_is_refused(tmp_path):
    result = study(tmp_path, "train")
    assert result.exit_code == 2
    assert "run.forward_backward" in result.stderr


@pytest.mark.slow
def test_the_design_explorer_counts_only_the_permanent_stuck_at_run(finished, tmp_path):
    fault = open_db().sample("fma_fp32").id
    permanent = {"fault": fault, "fault_model": "stuck-at", "duty": 1.0}

    def evidence(keeps):
        for name in ("runs.parquet", "coverage.parquet"):
            table = pq.read_table(finished[0] / name)
            rows = [row | {"fault": fault, "stage": "add"} for row in table.to_pylist()]
            pq.write_table(table.from_pylist(list(filter(keeps, rows))), tmp_path / name)
        return read_evidence([tmp_path], open_db())

    assert evidence(bool) == evidence(lambda row: permanent.items() <= row.items())
    with pytest.raises(StudyError, match="stuck-at fault at a duty of 1"):
        evidence(lambda row: not permanent.items() <= row.items())


@pytest.mark.slow
def test_a_transient_strikes_any_micro_batch_in_its_first_step_and_after_an_evaluation(tmp_path):
    sweep = f"""[[sweep]]
    faults = ["{NEGATING.replace(".sa1", ".flip")}"]
    format = "fp32"
    phase = "fwd_outputs"
    start = 7
    stop = 9
    site_seed = {list(range(16))}"""
    spec = own_spec(tmp_path, "train_in_parts", sweep)  # It evaluates after steps 3, 7 and 11.
    with in_process(pytest.MonkeyPatch()):
        result = run("study", "run", spec, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    struck = (tmp_path / "struck.txt").read_text().splitlines()
    assert set(struck) == {f"{step} {part}" for step in (7, 8) for part in range(4)}
    assert {(row["activations"], row["perplexity"]) for row in rows_of(tmp_path / "out")} == {
        (2, 2)
    }


@pytest.mark.slow
def test_the_published_page_has_the_figures_of_the_published_specs_runs():
    for name in fault_model_tables.STUDIES:
        runs = plan(read_spec(fault_model_tables.PUBLISHED / f"{name}.toml"), open_db())
        rows = [row for row in fault_model_tables.published(name) if row["run"] is not None]
        assert [(row["fault"], row["duty"], row["site_seed"]) for row in rows] == [
            (run.conditions.fault, run.conditions.duty, run.conditions.site_seed) for run in runs
        ]
    page = fault_model_tables.PAGE.read_text()
    assert page == fault_model_tables.with_current_tables(page), "run `make figures`"
