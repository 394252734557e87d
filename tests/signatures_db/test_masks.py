"""The XOR masks that replay draws from, in a full database and in an export for sharing.

A mask is the XOR of a wrong result and the right one. Replay is the mode of injection that copies a
fault's recorded errors into a tensor, and with `profile="mask"` those errors are masks. A full
database finds the masks from its netlists. An export has no netlists, and stores a sample of the
masks.

A full database's masks are compared with naive simulation, and an export's with the full ones.
"""

from collections import Counter

import numpy as np
import pytest
import torch

import stuckat
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db import masks
from stuckat.signatures_db.masks import errors_of
from stuckat.signatures_db.signature import record_of
from support import naive_outputs, numbers, run


def all_masks(signature):
    errors = errors_of(signature)
    return errors.masks, errors.counts


def export(database, out):
    assert run("db", "export", "--db", database, "--replay-only", "--out", out).exit_code == 0
    return stuckat.open_db(out)


def test_a_signatures_masks_are_those_of_naive_simulation(small_db):
    signature = stuckat.open_db(small_db).sample("fma_bf16", stage="align")
    netlist, (bits,) = record_of(signature).netlist, record_of(signature).load_stimulus().chunks()
    flips = naive_outputs(netlist, bits) ^ naive_outputs(netlist, bits, fault_of(signature.id))
    assert dict(zip(*all_masks(signature), strict=True)) == Counter(filter(None, numbers(flips)))


def test_an_export_for_replay_holds_no_netlist_and_injects_as_its_source_does(small_db, tmp_path):
    full, shared = stuckat.open_db(small_db), export(small_db, tmp_path / "shared")
    kinds = {file.name.split(".")[0] for file in (tmp_path / "shared").iterdir()}
    assert kinds == {"units", "signatures", "masked", "masks"}
    full_rows, shared_rows = (
        db.signatures.drop(["witnesses", "behaviour"]) for db in (full, shared)
    )
    assert full_rows.equals(shared_rows)
    model, batch, outputs = torch.nn.Linear(16, 16), torch.randn(16, 16), []
    for database in (full, shared):
        with stuckat.inject(model, database.sample("fma_bf16"), density=1, profile="mask"):
            outputs.append(model(batch).view(torch.int32))
    assert torch.equal(*outputs)
    with pytest.warns(UserWarning, match="replays its bit masks, since its database is for replay"):
        assert stuckat.FaultSite(shared.sample("fma_bf16")).profile == "mask"
    with pytest.raises(stuckat.StuckatError, match="has no netlist"):
        stuckat.FaultSite(shared.sample("fma_bf16"), mode="exact")
    assert not torch.equal(outputs[0], model(batch).view(torch.int32))

    for command in (["summary"], ["check"], ["show", shared.sample()]):
        assert run("db", *command, "--db", tmp_path / "shared").exit_code == 0
    for command in (["blocks"], ["list", "--undetected"]):
        assert "for replay only" in run("db", *command, "--db", tmp_path / "shared").stderr
    with pytest.raises(LookupError, match="the nearest signatures are"):
        shared.signature(shared.sample().id + "1")


def test_an_export_samples_the_wrong_results_without_bias(small_db, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "KEPT_RESULTS", 100)
    full, shared = stuckat.open_db(small_db), export(small_db, tmp_path / "shared")
    errors = []
    for row in [row for row in full.signatures.to_pylist() if row["wrong"] > 200][::5]:
        exact, sampled = (
            dict(zip(*all_masks(database.signature(row["id"])), strict=True))
            for database in (full, shared)
        )
        assert 60 < sum(sampled.values()) < 140
        commonest = max(exact, key=exact.get)
        errors.append(
            sampled.get(commonest, 0) / sum(sampled.values()) - exact[commonest] / row["wrong"]
        )
    assert len(errors) > 5
    assert abs(np.mean(errors)) < 0.04


def test_an_export_never_replaces_its_source(own_db):
    refused = run("db", "export", "--db", own_db, "--replay-only", "--out", own_db)
    assert "would lose its netlists" in refused.stderr
    assert list(own_db.glob("gates.*"))
