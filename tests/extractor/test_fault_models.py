"""Extracting transition and transient faults from end to end.

`test_strikes.py` has the columns about strikes. Here are severity, depth, the agreement of the two
engines, confirmation in Verilator, and the command's options.
"""

import dataclasses
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from outcome_oracle import flagged_netlist, flips_read

import stuckat
from stuckat.core.errors import CheckFailedError
from stuckat.core.formats import FORMATS
from stuckat.extractor.confirm import confirm
from stuckat.extractor.extract import extract
from stuckat.gates.netlist.fault_models import FAULT_MODELS, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.masks import errors_of
from support import (
    make_netlist,
    naive_outputs,
    netlist_of,
    numbers,
    random_bits,
    run,
    stimulus_for,
    stimulus_of,
    user_revision,
)


def extracted(netlist, stimulus, model, sample=None, **options):
    options = {"confirmed": False, **options}
    return extract(user_revision(netlist), stimulus, sample=sample, model=model, **options)


@pytest.mark.parametrize("clocked", [False, True])
def test_transition_signatures_and_their_masks_match_naive_simulation(clocked):
    netlist = flagged_netlist(3, clocked=clocked)
    bits = random_bits(0, 40 if clocked else 2100, netlist.input_bits)
    record, golden = extracted(netlist, stimulus_of(bits), TRANSITION), naive_outputs(netlist, bits)
    database = Database([record], TRANSITION)
    assert len(record.signatures) > 20
    for index, row in enumerate(record.signatures.to_pylist() + record.masked.to_pylist()):
        flips = flips_read(golden, naive_outputs(netlist, bits, fault_of(row["id"])))
        assert row.get("activation", 0) == flips.any(axis=1).mean()
        assert row["strikes"] is None
        if row.get("wrong") and index % 5 == 0:
            errors, results = errors_of(database.signature(row["id"])), flips[:, :16].reshape(-1, 8)
            masks = dict(zip(errors.masks.tolist(), errors.counts.tolist(), strict=True))
            assert masks == Counter(numbers(results[results.any(axis=1)]))


def test_a_transition_signature_has_the_depth_of_its_site():
    # y = ((x0 ^ x1) ^ x2) ^ x3
    gates = [("xor", 0, 1), ("xor", 4, 2), ("xor", 5, 3)]
    netlist = make_netlist(4, gates, [], output_ports=(Port(name="y", nets=(6,), role="data"),))
    record = extracted(netlist, stimulus_of(random_bits(0, 64, 4)), TRANSITION)
    depths = {row["site"]: row["depth"] for row in record.signatures.to_pylist()}
    assert depths == {"n0": 3, "n1": 3, "n2": 2, "n3": 1, "n4": 3, "n5": 3, "n6": 3}
    assert record.info["depth"] == 3


class DotProducts:
    """Three dot products of four steps on an E5M2 multiply-add, summed by the naive simulator."""

    def __init__(self):
        self.netlist = netlist_of("fma_e5m2")
        (bits,) = stimulus_for("fma_e5m2", vectors=12).chunks()
        self.stimulus, self.steps = stimulus_of(bits), bits.reshape(3, 4, 24).swapaxes(0, 1)
        products = self.decode(bits[:, :8]) * self.decode(bits[:, 8:16])
        self.sizes = np.linalg.norm(products.reshape(3, 4), axis=1).clip(2.0**-14)
        self.golden = self.sums(None, ())

    def decode(self, bits):
        return FORMATS["e5m2"].decode(np.array(numbers(bits), np.uint64))

    def sums(self, fault, steps):
        """Sum with a fault that acts in `steps`. The unit is idle before the first step."""
        before, total = np.zeros((3, 24), np.uint8), np.zeros((3, 8), np.uint8)
        for index, step in enumerate(self.steps):
            now = np.hstack([step[:, :16], total])
            pairs = np.stack([before, now], axis=1).reshape(6, 24)
            total = naive_outputs(self.netlist, pairs, fault if index in steps else None)[1::2]
            before = now
        return self.decode(total)

    def severity(self, fault, steps):
        errors = np.abs(self.sums(fault, steps) - self.golden) / self.sizes
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()


@pytest.mark.parametrize("model", [TRANSITION, TRANSIENT], ids=str)
def test_severity_follows_exact_mode(model, monkeypatch):
    monkeypatch.setattr("stuckat.extractor.distil.severity.PRODUCTS", 4)
    sums, severities = DotProducts(), set()
    # A permanent fault acts in every step, and a transient one in each step in turn.
    trials = [range(4)] if model.is_permanent else [[step] for step in range(4)]
    record = extracted(sums.netlist, sums.stimulus, model, sample=60 if model.is_permanent else 16)
    for row in record.signatures.to_pylist():
        expected = max(sums.severity(fault_of(row["id"]), steps) for steps in trials)
        assert row["severity"] == pytest.approx(expected, rel=1e-6)
        severities.add(expected)
    assert len(severities) > 4


def test_a_strike_in_any_tile_of_an_array_has_a_severity():
    # A 1 x 1 array that shows its operand `a` a cycle late. Only the last of 100 tiles is not zero.
    inputs = (
        Port(name="valid", nets=(0,), role="valid"),
        Port(name="a", nets=tuple(range(1, 9)), role="a", format="e5m2"),
        Port(name="b", nets=tuple(range(9, 17)), role="b", format="e5m2"),
    )
    result = Port(name="y", nets=tuple(range(17, 25)), role="result", format="e5m2")
    gates = [("dff", net) for net in range(1, 9)]
    netlist = make_netlist(17, gates, [], input_ports=inputs, output_ports=(result,))
    bits = np.zeros((100, 4, 17), np.uint8)
    bits[:, 0, 0], bits[-1, :, 3:7] = 1, 1  # 0x3c is 1.0
    record = extracted(
        netlist, stimulus_of(bits.reshape(-1, 17)), TRANSIENT, strikes=399, horizon=2
    )
    severities = {row["site"]: row["severity"] for row in record.signatures.to_pylist()}
    assert (severities["n17"], severities["n24"]) == (0.25, 2)  # the lowest bit, and the sign


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "clocked"), [(TRANSITION, False), (TRANSIENT, False), (TRANSIENT, True)], ids=str
)
def test_both_engines_give_identical_rows_and_a_false_witness_is_caught(model, clocked):
    netlist, stimulus = flagged_netlist(3, clocked=clocked), stimulus_of(random_bits(0, 24, 6))
    options = {"strikes": 3, "alarm_window": 1} if clocked else {}
    fast = extracted(netlist, stimulus, model, confirmed=True, **options)
    in_verilator = extracted(netlist, stimulus, model, engine="verilator", **options)
    assert len(fast.signatures) > 10
    assert pc.all(fast.signatures["confirmed"]).as_py()
    assert fast.masked == in_verilator.masked
    assert fast.signatures.drop_columns("confirmed") == in_verilator.signatures.drop_columns(
        "confirmed"
    )

    rows = fast.signatures.to_pylist()
    if clocked and not model.is_permanent:  # A strike after its witness cannot have caused it.
        rows[-1]["witness_strikes"][0] = rows[-1]["witnesses"][0]["vector"] + 1
    else:
        rows[-1]["witnesses"][0]["output"] = f"{int(rows[-1]['witnesses'][0]['output'], 16) ^ 1:x}"
    faults = fast.fault_list.faults(fast.fault_list.collapsed)
    with pytest.raises(CheckFailedError, match=f"^{rows[-1]['id']}.* is not confirmed"):
        confirm(netlist, stimulus, pa.Table.from_pylist(rows), faults, jobs=1)


@pytest.mark.slow
def test_each_model_is_added_beside_the_others_and_passes_the_audit(tmp_path):
    options = ["regfile", "--sample", 30, "--vectors", 300, "--no-confirm", "--jobs", 1]
    for name, model in FAULT_MODELS.items():
        own = [] if model.is_permanent else ["--strikes", 5, "--horizon", 100]
        result = run("extract", *options, "--fault-model", name, *own, "--out", tmp_path)
        assert result.exit_code == 0
    for name in FAULT_MODELS:
        database = stuckat.open_db(tmp_path, fault_model=name)
        assert {fault_of(ID).model.name for ID in database.signatures["id"].to_pylist()} == {name}
    (unit,) = database.units.to_pylist()
    assert (unit["strikes"], unit["horizon"]) == (5, 100)
    assert run("db", "check", "--db", tmp_path, "--jobs", 1).exit_code == 0

    # A struck cell is inverted whatever it holds, even if it was only seen to flip one way.
    cells = database.signatures.filter(pc.field("stage") == "cells")["id"].to_pylist()
    directions = {dataclasses.astuple(errors_of(database.signature(ID)))[2:4] for ID in cells}
    assert directions == {(0, 0)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["regfile", "--strikes", 4], "are for --fault-model transient"),
        (["fma_e5m2", "--fault-model", "transient", "--horizon", 4], "every vector is a strike"),
        (["regfile", "--fault-model", "transient", "--horizon", 9000], "has only 8,192 cycles"),
    ],
)
def test_options_about_strikes_are_refused_where_they_mean_nothing(arguments, message, tmp_path):
    result = run("extract", *arguments, "--out", tmp_path / "db")
    assert (result.exit_code, (tmp_path / "db").exists()) == (2, False)
    assert message in result.stderr
