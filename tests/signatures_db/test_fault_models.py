"""A database that holds several fault models of one unit, and the commands that read it.

The fixture `mixed` has all three models of a multiply-add. `pipeline` has the transient faults of a
circuit so small that what becomes of each strike can be worked out by hand.
"""

import json
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import stuckat
from stuckat.signatures_db.storage.folder import read_records
from support import ROOT, run

MODELS = ("stuck-at", "transition", "transient")
SUFFIXES = {"stuck-at": {"sa0", "sa1"}, "transition": {"str", "stf"}, "transient": {"flip"}}
QUICK = ["--sample", 60, "--vectors", 200, "--no-confirm", "--jobs", 1]
# `x` reaches `y` through two flip-flops. A third, `idle`, keeps its value, and nothing reads it.
PIPELINE = """INPUT(x)
OUTPUT(y)
first = DFF(x)
second = DFF(first)
idle = DFF(idle)
y = NOT(second)
"""


def extract(out, model, *more, unit="fma_e5m2"):
    result = run("extract", unit, *QUICK, "--fault-model", model, "--out", out, *more)
    assert result.exit_code == 0, result.stderr
    return result


def suffixes_in(ids):
    return {identifier.rpartition(".")[2] for identifier in ids}


def rows_of(*arguments):
    result = run("db", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "db"
    for model in MODELS:
        extract(path, model)
    return path


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "pipe.bench").write_text(PIPELINE)
    extract(folder / "db", "transient", unit=folder / "pipe.bench")
    return folder / "db"


@pytest.mark.parametrize("model", MODELS)
def test_every_table_draw_and_listing_keeps_to_one_model(mixed, model):
    db = stuckat.open_db(mixed, fault_model=model)
    assert db.units["fault_model"].to_pylist() == [model]
    for table in (db.signatures, db.faults):
        assert suffixes_in(table["id"].to_pylist()) == SUFFIXES[model]
        assert table["stuck_at"].null_count == (0 if model == "stuck-at" else len(table))
    drawn = stuckat.open_db(mixed).sample(fault_model=model, seed=3)
    assert drawn == db.sample(seed=3) == stuckat.open_db(mixed).signature(drawn.id)
    assert drawn["fault_model"] == model
    options = ["--db", mixed] + ([] if model == "stuck-at" else ["--fault-model", model])
    for command in ("list", "export"):
        assert [row["id"] for row in rows_of(command, *options)] == db.signatures["id"].to_pylist()
    assert [row["signatures"] for row in rows_of("summary", *options)] == [len(db.signatures)]


def test_extracting_one_model_leaves_the_others_even_if_they_shared_its_files(mixed, tmp_path):
    path = shutil.copytree(mixed, tmp_path / "db")
    assert len(list(path.glob("stimulus.*"))) == len(list(path.glob("gates.*"))) == 1
    before = {record.key: record for record in read_records(mixed)}
    extract(path, "stuck-at", "--vectors", 100)
    assert len(list(path.glob("stimulus.*"))) == 2
    stuck_at, *others = read_records(path)
    assert (stuck_at.load_stimulus().vectors, len(others)) == (100, 2)
    for record in others:
        old = before[record.key]
        assert (record.info, record.load_stimulus().digest) == (
            old.info,
            old.info["stimulus_digest"],
        )
        assert record.signatures.to_pylist() == old.signatures.to_pylist()
        assert record.masked.equals(old.masked)
    assert [row["passed"] for row in rows_of("check", "--db", path, "--jobs", 1)] == [True] * 3


def test_a_released_database_gains_a_model_and_keeps_its_own(tmp_path):
    released = ROOT / "tests" / "released" / "samples" / "1" / "database"
    path = shutil.copytree(released, tmp_path / "db")
    extract(path, "transition")
    old, new = (stuckat.open_db(folder) for folder in (released, path))
    assert set(old.signatures["fault_model"].to_pylist()) == {"stuck-at"}
    assert (new.units, new.faults) == (old.units, old.faults)
    assert new.signatures.to_pylist() == old.signatures.to_pylist()
    assert run("db", "check", "--db", path, "--jobs", 1).exit_code == 0


@pytest.mark.parametrize("command", ["summary", "list", "blocks", "export"])
def test_asking_for_a_model_that_is_not_there_names_those_that_are(pipeline, command):
    result = run("db", command, "--db", pipeline)
    assert result.exit_code == 2
    assert "no stuck-at faults, only transient ones" in result.stderr


@pytest.mark.parametrize("command", [("db", "safety"), ("dse", "evaluate")])
def test_what_covers_only_stuck_at_faults_refuses_a_database_without_them(pipeline, mixed, command):
    result = run(*command, "--db", mixed, "--db", pipeline)
    assert (result.exit_code, "has no stuck-at faults, and" in result.stderr) == (2, True)


def test_an_export_of_one_model_does_not_replace_that_of_another(mixed, tmp_path):
    export = ["db", "export", "--db", mixed, "--replay-only", "--out", tmp_path / "shared"]
    assert run(*export, "--fault-model", "transient").exit_code == 0
    assert "is an export of transient faults" in run(*export).stderr
    assert [record.model.name for record in read_records(tmp_path / "shared")] == ["transient"]


def test_extraction_names_the_models_that_an_edit_of_the_design_left_behind(pipeline, tmp_path):
    path, design = shutil.copytree(pipeline, tmp_path / "db"), tmp_path / "pipe.bench"
    design.write_text(PIPELINE)
    assert "another netlist" not in extract(path, "stuck-at", unit=design).stderr
    design.write_text(PIPELINE.replace("NOT", "BUFF"))
    assert ".transient is of another netlist" in extract(path, "stuck-at", unit=design).stderr


def test_an_id_of_a_model_that_was_not_extracted_says_how_to_extract_it(pipeline):
    (record,) = read_records(pipeline)
    with pytest.raises(LookupError, match="--fault-model transition"):
        stuckat.open_db(pipeline).signature(f"{record.name}.n0.str")
    with pytest.raises(LookupError, match="unknown signature"):
        stuckat.open_db(pipeline).signature(f"{record.name}.n900.str")


@pytest.mark.parametrize("model", ["stuck-at", "transition"])
def test_near_critical_draws_and_listings_take_only_long_paths(mixed, model):
    db = stuckat.open_db(mixed, fault_model=model)
    depths = dict(zip(*(db.faults[name].to_pylist() for name in ("id", "depth")), strict=True))
    least = 0.97 * max(depths.values())
    expected = {name for name in db.signatures["id"].to_pylist() if depths[name] >= least}
    assert 0 < len(expected) < len(db.signatures) / 1.5
    listed = rows_of("list", "--db", mixed, "--fault-model", model, "--near-critical", 0.97)
    assert {row["id"] for row in listed} == expected
    assert {db.sample(near_critical=0.97, seed=seed).id for seed in range(20)} <= expected
    with pytest.raises(stuckat.StuckatError, match="share from 0 to 1"):
        db.sample(near_critical=90)


def test_the_summary_of_strikes_is_what_the_circuit_must_give(pipeline):
    # Of the five nets, `idle` never shows. The others show after 2, 1, 0 and 0 cycles.
    (summary,) = rows_of("summary", "--db", pipeline, "--fault-model", "transient")
    expected = {
        "silent_rate": 4 / 5,
        "state_silent_rate": 2 / 3,
        "latent_rate": 1 / 5,
        "cut_off_rate": 1 / 5,
        "masked_rate": 0,
        "latency": 3 / 4,
        "lifetime": (2 + 1 + summary["horizon"]) / 5,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    lines = rows_of("blocks", "--db", pipeline, "--fault-model", "transient", "--by", "line")
    by_line = {row["source"].rpartition(":")[2]: row for row in lines}
    assert [by_line[line]["latency"] for line in "345"] == [1, 0, None]
    assert [by_line[line]["silent_rate"] for line in "345"] == [1, 1, 0]


def test_the_interval_of_a_units_vulnerability_covers_the_true_one(tmp_path):
    def summary(*options):
        arguments = ["--vectors", 64, "--no-confirm", "--jobs", 1, "--fault-model", "transient"]
        run("extract", "fma_e5m2", *arguments, *options, "--out", tmp_path / "db")
        return rows_of("summary", "--db", tmp_path / "db", "--fault-model", "transient")[0]

    sampled, whole = summary("--sample", 100), summary("--all")
    assert whole["silent_rate_low"] == whole["silent_rate_high"]
    assert sampled["silent_rate_low"] < whole["silent_rate"] < sampled["silent_rate_high"]
    table = stuckat.open_db(tmp_path / "db", fault_model="transient").signatures
    silent = pc.sum(table["strikes_silent"]).as_py()
    assert np.isclose(whole["silent_rate"], silent / (64 * whole["faults"]))


def transient_summary(folder, netlist, *options):
    (folder / "design.bench").write_text(netlist)
    extract(folder / "db", "transient", *options, unit=folder / "design.bench")
    return rows_of("summary", "--db", folder / "db", "--fault-model", "transient")[0]


def test_one_strike_on_each_site_does_not_make_the_vulnerability_exact(tmp_path):
    gated = "INPUT(x)\nINPUT(on)\nOUTPUT(y)\nq = DFF(x)\ny = AND(q, on)\n"
    truth = transient_summary(tmp_path, gated, "--strikes", 1000)["silent_rate"]
    for seed in range(3):
        summary = transient_summary(tmp_path, gated, "--strikes", 1, "--seed", seed)
        assert summary["silent_rate_low"] < truth < summary["silent_rate_high"]


def test_strikes_whose_alarm_window_passes_the_horizon_are_not_taken_for_harmless(tmp_path):
    checked = PIPELINE + "OUTPUT(alarm)\nalarm = XOR(x, x)\n"
    options = ["--role", "alarm=alarm", "--alarm-window", 3, "--horizon"]
    short, long = (transient_summary(tmp_path, checked, *options, cycles) for cycles in (4, 40))
    assert short["silent_rate"] < long["silent_rate"] <= short["silent_rate_high"]
    assert short["silent_rate"] + short["undecided_rate"] == pytest.approx(long["silent_rate"])
    assert long["undecided_rate"] == 0


@pytest.mark.parametrize(
    ("model", "shown", "reported", "absent"),
    [
        ("transition", "its longest path has", "--near-critical", "Vulnerability"),
        ("transient", "inverted for one cycle", "Vulnerability", "--near-critical"),
    ],
)
def test_show_and_report_describe_a_model_in_its_own_terms(
    mixed, tmp_path, model, shown, reported, absent
):
    fault = stuckat.open_db(mixed).sample(fault_model=model)
    assert shown in run("db", "show", fault.id, "--db", mixed).stdout
    out = tmp_path / "report.html"
    assert run("db", "report", "--db", mixed, "--fault-model", model, "--out", out).exit_code == 0
    page = out.read_text()
    assert reported in page
    assert fault.id.removeprefix("fma_e5m2.9efe99.") in page
    assert [text for text in (absent, ".sa0", "ISO 26262") if text in page] == []
