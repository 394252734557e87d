"""`extract --prove` and `make prove`: the verdicts are right, and a database keeps them.

The oracle is exhaustive simulation by the tests' naive simulator.
"""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pytest

import stuckat
from stuckat.core.errors import CheckFailedError
from stuckat.extractor import bundle, proofs
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import from_words
from stuckat.signatures_db.storage.folder import read_records
from stuckat.signatures_db.storage.writing import write_records
from support import naive_outputs, run

# `y` equals `a`, so `both` is redundant, and `z` is 1 for only one of the 64 inputs.
LOGIC = "".join(f"INPUT({name})\n" for name in "abcdef") + (
    "OUTPUT(y)\nOUTPUT(z)\nboth = AND(a, b)\ny = OR(a, both)\nz = AND(a, b, c, d, e, f)\n"
)


@pytest.fixture(autouse=True)
def design(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logic.bench").write_text(LOGIC)


def extract(*options, design="logic.bench"):
    result = run("extract", design, "--vectors=3", "--no-confirm", "--out=db", "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)[0]


def stored_proofs(folder="db"):
    faults = stuckat.open_db(folder).faults
    return dict(zip(faults["id"].to_pylist(), faults["proof"].to_pylist(), strict=True))


def true_proofs(record):
    every_pair = np.indices((64, 64), np.uint64).T.ravel()
    bits = from_words(every_pair, 6)
    healthy = naive_outputs(record.netlist, bits)
    return {
        identifier: "untestable"
        if (naive_outputs(record.netlist, bits, fault_of(identifier)) == healthy).all()
        else "testable"
        for identifier in record.faults["id"].to_pylist()
    }


def test_the_verdicts_are_those_of_exhaustive_simulation(tmp_path):
    report = extract("--all", "--prove")
    (record,) = read_records(tmp_path / "db")
    truth = true_proofs(record)
    testable = list(truth.values()).count("testable")
    assert stored_proofs() == truth
    assert len(record.signatures) < testable == record.info["testable"] < len(truth)
    assert report["testable_coverage"] == pytest.approx(len(record.signatures) / testable)
    assert run("db", "check", "--db=db").exit_code == 0


@pytest.mark.parametrize(
    ("model", "stuck_at_faults"),
    [("transition", "--all"), ("transition", "--sample=9"), ("transient", "--sample=20")],
)
def test_the_other_models_get_the_same_verdicts_from_a_search_and_from_stuck_at_ones(
    model, stuck_at_faults, tmp_path
):
    # `w` is always 1, so it never rises. `both` can rise, but nothing shows it. Nothing reads `u`.
    more = "OUTPUT(w)\nnot_c = NOT(c)\nw = OR(c, not_c)\nv = AND(d, c, not_c)\nu = XOR(v, e)\n"
    (tmp_path / "logic.bench").write_text(LOGIC + more)
    extract(stuck_at_faults, "--prove")
    extract("--all", "--fault-model", model)
    records = {str(record.model): record for record in read_records(tmp_path / "db")}
    truth = list(true_proofs(records[model]).values())
    deduced = proofs.prove(records[model], unsampled=True, jobs=1, stuck_at=records["stuck-at"])
    assert deduced.proofs.to_pylist() == truth
    assert "untestable" in truth
    extract("--all", "--prove", "--fault-model", model)
    assert stuckat.open_db("db", fault_model=model).faults["proof"].to_pylist() == truth


def test_a_revision_keeps_its_verdicts_when_it_or_another_unit_is_extracted(tmp_path):
    extract("--all", "--prove")
    before = stored_proofs()
    extract("--sample=5", "--seed=1")
    (tmp_path / "other.bench").write_text(LOGIC)
    extract("--all", design="other.bench")
    assert stored_proofs().items() > before.items()
    assert [record.is_proved for record in read_records(tmp_path / "db")] == [True, False]
    assert run("db", "check", "--db=db").exit_code == 0

    (tmp_path / "logic.bench").write_text(LOGIC.replace("OR(", "XOR("))
    extract("--all")
    assert not list((tmp_path / "db").glob("proofs.*"))


def test_an_export_keeps_the_verdicts_of_its_masked_faults(tmp_path):
    extract("--all", "--prove")
    assert run("db", "export", "--replay-only", "--db=db", "--out=shared").exit_code == 0
    (full,), (shared,) = (read_records(tmp_path / name) for name in ("db", "shared"))
    assert shared.masked == full.masked
    assert not list((tmp_path / "shared").glob("proofs.*"))
    assert run("db", "check", "--db=shared").exit_code == 0


def test_a_proof_that_contradicts_a_signature_is_never_stored_and_fails_the_check(tmp_path):
    extract("--all", "--prove")
    (record,) = read_records(tmp_path / "db")
    wrong = pa.repeat("untestable", record.info["collapsed"])
    with pytest.raises(CheckFailedError, match="proved untestable, but it has a test"):
        record.with_proofs(wrong)
    write_records(tmp_path / "db", [dataclasses.replace(record, load_proofs=lambda: wrong)])
    result = run("db", "check", "--db=db")
    assert result.exit_code == 1
    assert "but it has a test" in result.output


def test_a_fault_behind_a_flip_flop_is_untestable_only_if_no_state_shows_it(tmp_path):
    # The flip-flop never leaves 0, so `z` needs a state that only a scan chain can set.
    (tmp_path / "state.bench").write_text(
        "INPUT(a)\nINPUT(b)\nOUTPUT(y)\nOUTPUT(z)\nboth = AND(a, b)\ny = OR(a, both)\n"
        "next = AND(q, a)\nq = DFF(next)\nz = AND(q, b)\n"
    )
    extract("--all", "--prove", design="state.bench")
    rows = stuckat.open_db("db").faults.to_pylist()
    stems = {(row["net"], row["stuck_at"]): row for row in rows if row["site"][1:].isdigit()}
    assert stems["both", 0]["proof"] == "untestable"
    assert (stems["z", 0]["status"], stems["z", 0]["proof"]) == ("masked", "testable")


def test_proving_a_bundle_decides_the_unsampled_faults_too_and_resumes(tmp_path, monkeypatch):
    extract("--sample=4")
    bundle.prove_bundle(tmp_path / "db", tmp_path / "work", jobs=1)
    (record,) = read_records(tmp_path / "db")
    assert stored_proofs() == true_proofs(record)
    monkeypatch.delattr(bundle, "prove")
    bundle.prove_bundle(tmp_path / "db", tmp_path / "work", jobs=1)
    assert stored_proofs() == true_proofs(record)
