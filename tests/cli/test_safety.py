"""`--role PORT=valid` and `--alarm-window`, from Verilog to a confirmed database."""

import json
import re

import pytest

import stuckat
from stuckat.gates.netlist.faults import OUTPUT_PORT, fault_of
from support import ROOT, run

LOCKSTEP = [ROOT / "tests/designs/alarm_one_cycle_late.v", "--role", "err=alarm"]
MULTIPLIER = [ROOT / "tests/designs/valid_ignored.v", "--role", "out_valid=valid"]
# The flag `v` qualifies `y`, and the alarm comes two cycles after an error in `y`.
CHECKED_REGISTER = """\
INPUT(d)
INPUT(go)
OUTPUT(y)
OUTPUT(v)
OUTPUT(err)
y = DFF(d)
copy = DFF(d)
v = DFF(go)
differ = XOR(y, copy)
late = DFF(differ)
err = DFF(late)
"""


def extracted(folder, *options):
    result = run("extract", *options, "--all", "--jobs", 1, "--json", "--out", folder)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)[0], stuckat.open_db(folder)


@pytest.mark.slow
def test_a_registered_comparator_covers_its_core_only_with_a_window(tmp_path):
    def silent_in_core(database):
        rows = database.signatures.to_pylist()
        return [fault_of(row["id"]) for row in rows if row["instance"] == "m" and row["silent"]]

    options = [*LOCKSTEP, "--vectors", 2500, "--no-confirm"]
    assert len(silent_in_core(extracted(tmp_path / "prompt", *options)[1])) > 1000
    report, database = extracted(tmp_path / "late", *options, "--alarm-window", 1)
    assert [fault.pin for fault in silent_in_core(database)] == [OUTPUT_PORT] * 32
    # Only an error in the very last cycle is left without its alarm.
    assert set(database.signatures["undecided"].to_pylist()) == {0, 1}
    assert report["safety"]["spfm"] > 0.98
    assert run("db", "check", "--db", tmp_path / "late", "--jobs", 1).exit_code == 0


@pytest.mark.slow
def test_a_multiplier_that_is_never_read_has_no_silent_fault(tmp_path):
    options = [*MULTIPLIER, "--vectors", 300, "--no-confirm"]
    report, database = extracted(tmp_path / "idle", *options, "--tie", "in_valid=0")
    # All that is left is the flag stuck at 1, before and after its flip-flop.
    rows = database.signatures.select(["stuck_at", "wrong", "silent", "wrong_valid"]).to_pylist()
    assert sorted(tuple(row.values()) for row in rows) == [(1, 0, 299, 299), (1, 0, 300, 300)]
    assert any("never activates out_valid" in note for note in report["notes"])
    shown = run("db", "show", database.signatures["id"][0], "--db", tmp_path / "idle").stdout
    assert re.search(r"valid flags +one is wrong on \d+ vectors", shown)

    report, _ = extracted(tmp_path / "busy", *options)
    assert report["coverage"] > 0.9
    assert not any("never activates" in note for note in report["notes"])


@pytest.fixture
def register(tmp_path):
    (tmp_path / "register.bench").write_text(CHECKED_REGISTER)
    return [tmp_path / "register.bench", "--role", "v=valid", "--vectors", 40]


@pytest.mark.slow
def test_verilator_confirms_late_alarms_and_gives_the_same_signatures(tmp_path, register):
    options = [*register, "--role", "err=alarm", "--alarm-window", 2]
    _, fast = extracted(tmp_path / "fast", *options)
    _, reference = extracted(tmp_path / "reference", *options, "--engine", "verilator")
    assert fast.signatures == reference.signatures
    assert all(fast.signatures["confirmed"].to_pylist())
    outcomes = {(row["net"], row["site"][0], row["status"]) for row in fast.faults.to_pylist()}
    assert {("y", "n", "detected"), ("y", "o", "silent"), ("v", "n", "silent")} <= outcomes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alarm-window", 1], "register has no alarm"),
        (["--role", "err=alarm", "--alarm-window", 40], "the stimulus has only 40 cycles"),
        (["--role", "err=alarm", "--alarm-window", 10**9], "from 0 to 250,000 cycles"),
    ],
)
def test_a_window_that_can_mean_nothing_is_refused(tmp_path, register, options, message):
    result = run("extract", *register, *options, "--no-confirm", "--out", tmp_path / "db")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "db").exists()


def test_a_design_without_a_clock_takes_no_window(tmp_path):
    (tmp_path / "gate.bench").write_text(
        "INPUT(a)\nOUTPUT(y)\nOUTPUT(e)\ny = NOT(a)\ne = AND(a, y)"
    )
    options = ["--role", "e=alarm", "--alarm-window", 1, "--no-confirm", "--out", tmp_path / "db"]
    assert "gate has no clock" in run("extract", tmp_path / "gate.bench", *options).stderr
