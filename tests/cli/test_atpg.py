"""`stuckat atpg`, and its files as the input of the other commands."""

import csv
import json

import pytest

import stuckat
from support import run

# `y` is just `a`, so the gate `t` is redundant. The input `c` is an output too.
REDUNDANT = """INPUT(a)
INPUT(b)
INPUT(c)
OUTPUT(y)
OUTPUT(z)
OUTPUT(c)
t = AND(a, b)
y = OR(a, t)
z = XOR(b, c)
"""
CLOCKED = "INPUT(a)\nOUTPUT(y)\nq = DFF(d)\nd = XOR(a, q)\ny = AND(a, q)\n"
# After a cycle in which `d` is 1, `q` and `d` stay 1. So launch-on-capture sees no fall of `d`, of
# its pin from `a`, or of the stem and the two branches of `q`.
STICKY = "INPUT(a)\nOUTPUT(y)\nq = DFF(d)\nd = OR(a, q)\ny = AND(a, q)\n"


@pytest.fixture(autouse=True)
def _designs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "redundant.bench").write_text(REDUNDANT)
    (tmp_path / "clocked.bench").write_text(CLOCKED)
    (tmp_path / "sticky.bench").write_text(STICKY)


def _atpg(*arguments):
    return run("atpg", *arguments, "--jobs", 1)


def _rows(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize(
    ("design", "untestable"),
    [
        (["redundant.bench"], 2),
        (["clocked.bench", "--scan"], 0),
        # `z` is read only while `c` is 1, so its pin from `c` cannot be seen to be stuck at 1.
        (["redundant.bench", "--role=c=valid:z"], 3),
        (["redundant.bench", "--role=c=valid_n:z,y"], 3),
    ],
)
def test_extraction_with_the_vectors_exposes_exactly_the_detected_faults(
    design, untestable, tmp_path
):
    counts = json.loads(_atpg(*design, "--out", "v.csv", "--verdicts", "f.csv", "--json").stdout)
    verdicts = _rows((tmp_path / "f.csv").read_text())
    detected = {row["id"] for row in verdicts if row["verdict"] == "detected"}
    assert counts == {
        "faults": len(verdicts),
        "detected": len(detected),
        "untestable": untestable,
        "aborted": 0,
        "vectors": len(_rows((tmp_path / "v.csv").read_text())),
    }
    options = ["--stimulus", "v.csv", "--all", "--no-confirm", "--jobs", 1, "--out", "db"]
    assert run("extract", *design, *options).exit_code == 0
    faults = stuckat.open_db("db").faults.to_pylist()
    assert {fault["id"] for fault in faults if fault["status"] != "masked"} == detected
    assert {(row["id"], row["net"]) for row in verdicts} == {(f["id"], f["net"]) for f in faults}

    row = next(row for row in reversed(verdicts) if row["vector"])
    healthy, faulty = (
        _rows(run("simulate", *design, "--stimulus", "v.csv", *fault).stdout)[int(row["vector"])]
        for fault in ([], ["--fault", row["id"]])
    )
    assert healthy != faulty


@pytest.mark.parametrize(
    ("design", "model", "scheme", "untestable"),
    [
        # `t` and its pin from `a` are slow to rise unseen, and its pin from `b` is never seen.
        (["redundant.bench"], "transition", [], 4),
        (["clocked.bench", "--scan"], "transient", [], 0),
        (["sticky.bench", "--scan"], "transition", [], 0),
        (["sticky.bench", "--scan"], "transition", ["--scheme=launch-on-capture"], 5),
    ],
)
def test_the_tests_of_the_other_models_expose_every_fault_that_is_claimed(
    design, model, scheme, untestable, tmp_path
):
    files = ["--fault-model", model, "--out=v.csv", "--verdicts=f.csv"]
    counts = json.loads(_atpg(*design, *files, *scheme, "--json").stdout)
    assert list(counts) == ["faults", "detected", "untestable", "aborted", "vectors"]
    assert (counts["untestable"], counts["aborted"]) == (untestable, 0)
    detected = [row for row in _rows((tmp_path / "f.csv").read_text()) if row["vector"]]
    options = ["--stimulus=v.csv", "--fault-model", model, "--all", "--no-confirm", "--jobs=1"]
    assert run("extract", *design, *options, "--out=db").exit_code == 0
    exposed = stuckat.open_db("db", fault_model=model).signatures["id"].to_pylist()
    assert len(detected) == counts["detected"]
    assert {row["id"] for row in detected} <= set(exposed)
    assert scheme or len(exposed) == len(detected)

    healthy, faulty = (
        _rows(run("simulate", *design, "--stimulus=v.csv", *fault).stdout)
        for fault in ([], ["--fault", detected[-1]["id"]])
    )
    assert healthy[int(detected[-1]["vector"])] != faulty[int(detected[-1]["vector"])]


def test_a_tied_input_makes_more_faults_untestable():
    result = _atpg("redundant.bench", "--tie", "a=0", "--out", "v.csv", "--json")
    assert json.loads(result.stdout)["untestable"] > 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["clocked.bench"], "give --scan"),
        (["clocked.bench", "--fault-model=transition"], "give --scan"),
        (["clocked.bench", "--scan", "--scheme=enhanced-scan"], "give --fault-model transition"),
        (
            ["redundant.bench", "--fault-model=transition", "--scheme=enhanced-scan"],
            "no flip-flops",
        ),
        (["clocked.bench", "redundant.bench"], "takes one design"),
        (["redundant.bench", "--verdicts", "./v.csv"], "give two files"),
        (["redundant.bench", "--verdicts", "redundant.bench", "--force"], "which it reads"),
    ],
)
def test_bad_input_gets_one_error_and_writes_nothing(arguments, message, tmp_path):
    result = _atpg(*arguments, "--out", "v.csv")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "v.csv").exists()


def test_only_its_own_files_are_replaced_without_force(tmp_path):
    command = ["redundant.bench", "--out", "v.csv", "--verdicts", "f.csv"]
    assert [_atpg(*command).exit_code for _ in range(2)] == [0, 0]
    stimulus = "a,b,c\n0x1,0x0,0x1\n"
    (tmp_path / "v.csv").write_text(stimulus)
    assert "--force" in _atpg(*command).stderr
    assert (tmp_path / "v.csv").read_text() == stimulus
    assert _atpg(*command, "--force").exit_code == 0


def test_aborted_faults_are_counted_and_come_with_advice(tmp_path):
    inputs = [f"x{bit}" for bit in range(12)]
    lines = [f"INPUT({name})" for name in inputs] + ["OUTPUT(y)", "y = XOR(p, q)"]
    lines += [f"p = XOR({', '.join(inputs)})", f"q = XOR({', '.join((inputs * 5)[::5])})"]
    (tmp_path / "parity.bench").write_text("\n".join(lines))
    result = _atpg("parity.bench", "--conflicts", 1, "--out", "v.csv", "--json")
    assert json.loads(result.stdout)["aborted"] > 0
    assert "Raise --conflicts" in result.stderr


def test_scan_vectors_are_not_taken_for_cycles_nor_a_scan_view_for_a_design_at_work():
    assert _atpg("clocked.bench", "--scan", "--out", "v.csv").exit_code == 0
    command = ["extract", "clocked.bench", "--stimulus=v.csv", "--no-confirm", "--out=db"]
    assert "give --scan" in run(*command).stderr
    assert run(*command, "--scan").exit_code == 0
    result = run("db", "safety", "--db=db")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "without --scan" in result.stderr
