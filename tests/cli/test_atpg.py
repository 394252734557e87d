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


@pytest.fixture(autouse=True)
def _designs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "redundant.bench").write_text(REDUNDANT)
    (tmp_path / "clocked.bench").write_text(CLOCKED)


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


def test_a_tied_input_makes_more_faults_untestable():
    result = _atpg("redundant.bench", "--tie", "a=0", "--out", "v.csv", "--json")
    assert json.loads(result.stdout)["untestable"] > 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["clocked.bench"], "give --scan"),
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
