"""Looking signatures up by ID, and drawing them at random.

A signature is the record of what one fault did. Equivalent faults form a class and share one
signature, whose `weight` is the size of the class. A fault has no signature if it was not sampled,
or if it is masked: no input vector exposed it.

Look-ups are checked against the netlist's own fault list. The frequencies of seeded draws are
compared with the weights and areas in the tables. The fixture `small_db` has 300 sampled faults in
each of two units.
"""

from collections import Counter

import pyarrow.compute as pc
import pytest

import stuckat
from stuckat.gates.netlist.faults import FaultList, fault_id, fault_of
from stuckat.signatures_db.analysis.area import area_of, gpu_shares
from stuckat.signatures_db.database import bundled_records
from support import every_fault, netlist_of


@pytest.fixture(scope="module")
def bundled():
    return stuckat.open_db()


def test_the_faults_table_lists_every_class_once_with_its_status(small_db):
    db = stuckat.open_db(small_db)
    for unit in db.units.to_pylist():
        rows = db.faults.filter(pc.field("unit") == unit["unit"]).to_pylist()
        status = Counter(row["status"] for row in rows)
        assert len({row["id"] for row in rows}) == len(rows) == unit["collapsed"]
        assert sum(row["weight"] for row in rows) == unit["faults"]
        assert status["masked"] + status["silent"] == 300 == len(rows) - status["unsampled"]
        assert {row["probability"] for row in rows} == {300 / len(rows)}
    columns = ["id", "stage", "instance", "site", "stuck_at", "weight", "probability"]
    silent = db.faults.filter(pc.field("status") == "silent")
    assert silent.select(columns).to_pylist() == db.signatures.select(columns).to_pylist()


def test_any_member_of_a_class_finds_its_signature(bundled):
    netlist = netlist_of("fma_e5m2")
    fault_list, ids = FaultList(netlist), set(bundled.signatures["id"].to_pylist())
    pairs = [(fault, fault_list.representative(fault)) for fault in every_fault(netlist)]
    member, representative = next(
        (a, b) for a, b in pairs if a != b and fault_id(netlist.name, b) in ids
    )
    assert fault_of(bundled.signature(fault_id(netlist.name, member)).id) == representative


@pytest.mark.parametrize(
    "mistype",
    [
        lambda id: id[:-1],
        lambda id: id.upper(),
        lambda id: id.replace("fma_", "fam_"),
        lambda id: id.replace(".n", "n"),
        lambda id: id[:9] + id[10:],
    ],
)
def test_a_mistyped_id_gets_the_right_one_as_a_near_match(bundled, mistype):
    correct_id = bundled.sample("fma_bf16", seed=3).id
    with pytest.raises(LookupError, match=f"nearest signatures are .*{correct_id}"):
        bundled.signature(mistype(correct_id))


@pytest.mark.parametrize(
    ("status", "reason"), [("masked", "no vector"), ("unsampled", "not sampled")]
)
def test_a_fault_without_a_signature_says_why(bundled, status, reason):
    faults = next(
        record for record in bundled_records() if record.info["unit"] == "fma_bf16"
    ).faults
    with pytest.raises(LookupError, match=reason):
        bundled.signature(faults.filter(pc.field("status") == status)["id"][0].as_py())


@pytest.mark.parametrize("unit", ["fma_fp32", "fma_bf16"])
def test_an_id_that_a_database_lacks_falls_back_to_the_bundled_one(small_db, bundled, unit):
    db, fault = stuckat.open_db(small_db), bundled.sample(unit)
    assert fault.id not in db.signatures["id"].to_pylist()
    assert db.signature(fault.id) == fault


def test_a_fault_that_is_masked_in_a_database_is_not_taken_from_the_bundled_one(small_db, bundled):
    db = stuckat.open_db(small_db)
    masked = db.faults.filter(pc.field("status") == "masked")["id"]
    exposed_in_bundled = masked.filter(pc.is_in(masked, bundled.signatures["id"]))[0].as_py()
    with pytest.raises(LookupError, match="no vector"):
        db.signature(exposed_in_bundled)


def test_sampling_is_seeded_and_follows_the_sites_that_signatures_stand_for(small_db):
    db = stuckat.open_db(small_db)
    # A signature represents `weight / probability` faults, and is drawn in proportion to that.
    drawn = [db.sample(seed=seed) for seed in range(600)]
    assert drawn[7] == db.sample(seed=7)
    rows = db.signatures.to_pylist()
    total = sum(row["weight"] / row["probability"] for row in rows)
    for in_group in (lambda row: row["unit"] == "fma_bf16", lambda row: row["weight"] > 1):
        share = sum(row["weight"] / row["probability"] for row in rows if in_group(row)) / total
        assert sum(map(in_group, drawn)) / 600 == pytest.approx(share, abs=0.06)


def test_sampling_by_area_follows_each_units_share_and_how_much_of_it_is_silent(bundled):
    shares = {"fma_e5m2": 1.0, "regfile": 3.0}
    expected = {
        record.info["unit"]: shares[record.info["unit"]] * area_of(record).sum()
        for record in bundled_records()
        if record.info["unit"] in shares
    }
    drawn = [bundled.sample(area=shares, seed=seed) for seed in range(300)]
    in_regfile = [signature for signature in drawn if signature["unit"] == "regfile"]
    assert {signature["unit"] for signature in drawn} == set(shares)
    assert len(in_regfile) / 300 == pytest.approx(
        expected["regfile"] / sum(expected.values()), abs=0.07
    )
    assert 2.7 < expected["regfile"] < 3.3
    in_cells = sum(signature["stage"] == "cells" for signature in in_regfile) / len(in_regfile)
    assert in_cells == pytest.approx(0.7, abs=0.08)  # Storage cells take 70% of an SRAM's area.


def test_the_gpu_holds_only_the_units_that_such_a_chip_has(bundled):
    shares = gpu_shares(bundled_records())
    assert sum(shares.values()) == pytest.approx(1)
    drawn = {bundled.sample(area=True, seed=seed)["unit"] for seed in range(60)}
    assert {"regfile", "tensor_h100_bf16"} <= drawn <= set(shares)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "fma_bf61"}, "unknown unit.*fma_bf16"),
        ({"unit": "fma_bf16", "stage": "mult"}, "unknown stage.*multiply"),
        ({"area": {"regfil": 1}}, "unknown unit"),
        ({"area": {"regfile": -1}}, "0 or more"),
        ({"unit": "cache", "area": True}, "none that has an area"),
    ],
)
def test_sampling_refuses_what_it_cannot_draw(bundled, options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        bundled.sample(**options)
