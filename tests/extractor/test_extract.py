"""Extracting a unit from end to end.

There are two fault simulators: our own fast engine, and the reference engine in Verilator. They
must give the same rows. *Confirmation* runs a few vectors for each fault again in Verilator, and it
must fail when either engine is broken on purpose.
"""

import os
import sys
import uuid

import pyarrow as pa
import pytest

import stuckat
from stuckat.cocotb_tb import lanes
from stuckat.core.errors import CheckFailedError
from stuckat.extractor import confirm
from stuckat.extractor.extract import extract
from stuckat.extractor.revisions import revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.activation import PathsToStems
from stuckat.signatures_db.database import bundled_records
from support import SMALL, resized, run


@pytest.mark.slow
def test_both_engines_give_identical_rows_for_a_whole_fp8_unit(tmp_path):
    for engine in ("fast", "verilator"):
        options = ["--all", "--vectors", 40, "--engine", engine, "--out", tmp_path / engine]
        assert run("extract", "fma_e5m2", *options).exit_code == 0
    fast, in_verilator = (stuckat.open_db(tmp_path / engine) for engine in ("fast", "verilator"))
    assert len(fast.signatures) > 1000
    assert all(fast.signatures["confirmed"].to_pylist())
    assert "unsampled" not in fast.faults["status"].to_pylist()
    for table in ("signatures", "faults", "units"):
        assert getattr(fast, table).equals(getattr(in_verilator, table))


@pytest.mark.slow
@pytest.mark.parametrize("unit", SMALL)
def test_both_engines_give_identical_rows_for_a_clocked_unit(unit):
    revision = revision_of(resized(unit), [])
    stimulus = make_stimulus(revision, vectors=80)
    fast, in_verilator = (
        extract(revision, stimulus, sample=60, engine=engine, confirmed=engine == "fast")
        for engine in ("fast", "verilator")
    )
    assert len(fast.signatures) > 20
    assert fast.signatures.drop_columns("confirmed").equals(
        in_verilator.signatures.drop_columns("confirmed")
    )


@pytest.mark.slow
def test_an_injection_that_does_not_take_effect_fails_confirmation(monkeypatch, tmp_path):
    switched_wires = lanes.switched_wires
    monkeypatch.setattr(lanes, "switched_wires", lambda netlist, _: switched_wires(netlist, []))
    monkeypatch.setattr(lanes, "digest", lambda *parts: f"without injection {parts}")
    result = run("extract", "fma_e5m2", "--sample", 20, "--vectors", 64, "--out", tmp_path / "db")
    assert result.exit_code == 1
    assert "Error: fma_e5m2." in result.stderr
    assert "in Verilator the fault has no effect" in result.stderr
    assert not (tmp_path / "db").exists()


@pytest.mark.slow
def test_a_wrong_fast_engine_fails_confirmation_and_the_fault_is_named(monkeypatch, tmp_path):
    activation_steps = PathsToStems.activation_steps

    def with_a_fault_misplaced(self, faults, *rows):
        faults = [fault._replace(gate=1) if fault.site == "n0" else fault for fault in faults]
        return activation_steps(self, faults, *rows)

    monkeypatch.setattr(PathsToStems, "activation_steps", with_a_fault_misplaced)
    result = run("extract", "fma_e5m2", "--all", "--vectors", 64, "--out", tmp_path / "db")
    assert result.exit_code == 1
    assert ".n0.sa" in result.stderr
    assert "is not confirmed" in result.stderr


@pytest.mark.slow
def test_confirming_in_several_builds_reaches_the_last_signature(monkeypatch):
    monkeypatch.setattr(confirm, "FAULTS_PER_BUILD", 7)
    revision = revision_of(built_in_unit("fma_e5m2"), bundled_records())
    stimulus = make_stimulus(revision, vectors=64)
    rows = extract(revision, stimulus, sample=30, confirmed=False).signatures.to_pylist()
    rows[-1]["witnesses"][0]["output"] = f"{int(rows[-1]['witnesses'][0]['output'], 16) ^ 1:x}"
    assert len(rows) > 14
    sampled = [fault_of(row["id"]) for row in rows]
    with pytest.raises(CheckFailedError, match=rows[-1]["id"]):
        confirm.confirm(revision.netlist, stimulus, pa.Table.from_pylist(rows), sampled, jobs=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_with_two_cores_the_simulator_is_built_once_and_in_another_process(monkeypatch, tmp_path):
    to_module, builders = lanes.to_module, tmp_path / "builders"

    def noting_the_process(*arguments):
        with builders.open("a") as file:
            print(os.getpid(), file=file)
        return to_module(*arguments)

    monkeypatch.setattr(lanes, "to_module", noting_the_process)
    key = uuid.uuid4().hex  # so that the cache does not have the simulator yet
    monkeypatch.setattr(lanes, "digest", lambda *parts: key + str(parts[:2]))
    revision = revision_of(built_in_unit("fma_e5m2"), bundled_records())
    record = extract(revision, make_stimulus(revision, vectors=64), sample=30, jobs=2)
    assert len(record.masked) > 0
    assert all(record.signatures["confirmed"].to_pylist())
    (builder,) = builders.read_text().split()
    assert int(builder) != os.getpid()


def test_no_confirm_marks_rows_unconfirmed(small_db):
    db = stuckat.open_db(small_db)
    assert set(db.signatures["confirmed"].to_pylist()) == {False}
    assert db.units["confirmed_by"].null_count == len(db.units)


def test_a_larger_sample_keeps_the_smaller_one(small_db, tmp_path):
    options = ["--sample", 400, "--vectors", 500, "--no-confirm", "--seed", 5]
    run("extract", "fma_e4m3", "fma_bf16", *options, "--out", tmp_path)
    smaller, larger = (stuckat.open_db(folder).signatures["id"] for folder in (small_db, tmp_path))
    assert set(smaller.to_pylist()) < set(larger.to_pylist())
