"""Regenerating the bundled database, which is the one that is installed with stuckat.

A fresh run must reproduce the rows that ship, and no change to the RTL may lose a signature's ID.
"""

import dataclasses

import pytest
import torch

import stuckat
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.extractor import bundle
from stuckat.extractor.extract import extract
from stuckat.extractor.revisions import bundled_netlists, revision_of
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT, TRANSIENT, TRANSITION
from stuckat.signatures_db.storage.folder import read_records
from support import edited

DESIGN = dataclasses.replace(
    built_in_unit("fma_e5m2"), bundled={"stuck-at": 50}
)  # samples only 50 faults


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.slow
def test_regenerating_a_unit_from_nothing_gives_its_bundled_rows(tmp_path):
    design = built_in_unit("fma_e5m2")
    bundle.regenerate([design], tmp_path / "db", tmp_path / "work", jobs=2, models=[STUCK_AT])
    (fresh,) = read_records(tmp_path / "db")
    stored = stuckat.open_db().signatures.to_pylist()
    assert fresh.signatures.to_pylist() == [row for row in stored if row["unit"] == "fma_e5m2"]


@pytest.mark.slow
def test_one_model_is_regenerated_without_the_others_and_resumes(monkeypatch, tmp_path):
    design = dataclasses.replace(DESIGN, bundled=dict.fromkeys(FAULT_MODELS, 20))
    extracted = []

    def unconfirmed(*arguments, model, **options):
        extracted.append(model)
        return extract(*arguments, model=model, confirmed=False, **options)

    monkeypatch.setattr(bundle, "extract", unconfirmed)
    monkeypatch.setattr(bundle, "_verify", lambda *_: None)
    monkeypatch.setattr(bundle, "revision_of", lambda *_: revision_of(DESIGN, bundled_netlists()))
    parts, whole, work = tmp_path / "parts", tmp_path / "whole", tmp_path / "work"
    for model in (TRANSIENT, STUCK_AT, TRANSITION):
        bundle.regenerate([design], parts, work, jobs=1, models=[model])
    bundle.regenerate([design], whole, work, jobs=1)
    assert extracted == [TRANSIENT, STUCK_AT, TRANSITION]
    assert contents(parts) == contents(whole)
    assert len([name for name in contents(parts) if name.startswith("stimulus")]) == 1

    bundle.prove_bundle(parts, work, jobs=1, models=[TRANSIENT])
    assert [record.is_proved for record in read_records(parts)] == [False, False, True]

    changed = edited(design, tmp_path / "rtl", "fma_add.sv", "endmodule", "endmodule // changed")
    with pytest.raises(OptionError, match="its stuck-at faults must be extracted again too"):
        bundle.regenerate([changed], parts, work, jobs=1, models=[TRANSITION])


@pytest.mark.slow
def test_units_that_are_extracted_side_by_side_give_the_same_files(monkeypatch, tmp_path):
    designs = [DESIGN, dataclasses.replace(built_in_unit("fma_e4m3"), bundled={"stuck-at": 60})]
    monkeypatch.setattr(bundle, "check_rtl", lambda *_, **__: [])
    monkeypatch.setattr(bundle, "check_netlist", lambda *_, **__: [])
    for jobs in (1, 2):
        bundle.regenerate(designs, tmp_path / f"db{jobs}", tmp_path / f"work{jobs}", jobs=jobs)
    assert contents(tmp_path / "db1") == contents(tmp_path / "db2")


@pytest.mark.slow
def test_no_id_is_lost_when_the_rtl_or_the_sample_changes(monkeypatch, tmp_path):
    db, work = tmp_path / "db", tmp_path / "work"
    bundle.regenerate([DESIGN], db, work, jobs=2)
    first_contents, old_ids = contents(db), stuckat.open_db(db).signatures["id"].to_pylist()

    # An unchanged unit needs neither Yosys nor simulation.
    with monkeypatch.context() as patch:
        patch.delattr("stuckat.gates.hdl.built_in_synthesis.synthesise")
        patch.delattr(bundle, "extract")
        bundle.regenerate([DESIGN], db, work, jobs=2)
    assert contents(db) == first_contents

    # A revision keeps its proofs.
    bundle.prove_bundle(db, work, jobs=1)
    proved_contents = contents(db)
    bundle.regenerate([DESIGN], db, work, jobs=2)
    assert contents(db) == proved_contents != first_contents

    # A smaller sample and broken RTL are both refused, and leave the database as it was.
    with monkeypatch.context() as patch:
        patch.setattr(bundle, "check_netlist", lambda *_, **__: [])
        with pytest.raises(CheckFailedError, match="would lose their signatures"):
            bundle.regenerate(
                [dataclasses.replace(DESIGN, bundled={"stuck-at": 10})], db, work, jobs=2
            )
        broken = edited(
            DESIGN, tmp_path / "broken", "fma_round.sv", "(sticky_i || mantissa_i[0])", "1'b1"
        )
        with pytest.raises(CheckFailedError, match="fma_e5m2 fails"):
            bundle.regenerate([broken], db, work, jobs=2)
    assert contents(db) == proved_contents

    # Equivalent RTL with other gates adds a revision, and the old IDs still work.
    rewritten = edited(
        DESIGN,
        tmp_path / "rtl",
        "fma_add.sv",
        "? ~raw[SumBits-1:0]",
        "? addend_i - product[SumBits-1:0]",
    )
    bundle.regenerate([rewritten], db, work, jobs=2)
    both = stuckat.open_db(db)
    assert both.units["current"].to_pylist() == [True, False]
    assert all(both.signature(identifier).id == identifier for identifier in old_ids)
    assert all(both.sample(seed=seed).id not in old_ids for seed in range(20))
    model = torch.nn.Linear(16, 16)
    with stuckat.inject(model, old_ids[0], db=both, density=1.0) as run:
        model(torch.ones(16, 16))
    assert run.events["elements"][0].as_py() > 0
