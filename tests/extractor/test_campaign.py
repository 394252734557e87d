"""The columns of the table that `run_campaign` gives, with a row (a signature) for each fault.

Each column is compared with the same figure, worked out in plain NumPy from the outputs of the
naive simulator in `support.py`. `docs/reference/database.md` says what the columns mean. In these
tests, `golden` is the fault-free outputs, and a *masked* fault is one that changes no output.
"""

import math
import os
import statistics
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from stuckat.extractor.campaign import run_campaign, run_on_cluster
from stuckat.gates.netlist.faults import FaultList, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.segments import FaultFreeRun
from support import (
    make_netlist,
    naive_outputs,
    netlist_of,
    numbers,
    random_bits,
    random_netlist,
    stimulus_for,
    stimulus_of,
)

WORST_FIRST = ["silent", "detected", "undecided", "corrected"]
NUMPY_TYPES = {
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "bf16": ml_dtypes.bfloat16,
}


def decode(bits, name):
    """Decode each row of bits as a number in the format `name`."""
    packed = np.packbits(np.ascontiguousarray(bits), axis=1, bitorder="little")
    with np.errstate(invalid="ignore"):
        return np.ascontiguousarray(packed).view(NUMPY_TYPES[name])[:, 0].astype(float)


def campaign(netlist, stimulus, *, step=1, seed=0, jobs=1):
    """Simulate every `step`-th collapsed fault, and return the signatures and the masked faults."""
    fault_list = FaultList(netlist)
    chosen = np.arange(0, len(fault_list.collapsed), step)
    return run_campaign(FastEngine(netlist), fault_list, chosen, stimulus, seed=seed, jobs=jobs)


def check_outcomes(row, netlist, golden, faulty):
    """Check a signature's outcome, its counts of vectors and its witnesses (example vectors)."""
    exposed = (golden != faulty).any(axis=1)
    data_bits = netlist.output_bits("result") + netlist.output_bits("data")
    wrong = (golden != faulty)[:, data_bits].any(axis=1)
    alarm = faulty[:, netlist.output_bits("alarm")].any(axis=1)
    expected = golden[:, netlist.output_bits("alarm")].any(axis=1)
    names = np.select([wrong & ~alarm, alarm & ~expected, wrong], WORST_FIRST[:3], "corrected")
    counts = Counter(names[exposed].tolist())
    assert row["activation"] == exposed.mean()
    assert all(row[name] == counts[name] for name in ("silent", "detected", "corrected"))
    assert row["undecided"] == (counts["undecided"] if expected.any() else None)
    assert row["outcome"] == min(counts, key=WORST_FIRST.index)
    first = np.flatnonzero(exposed & (names == row["outcome"]))[:3]
    stored = [(witness["vector"], int(witness["output"], 16)) for witness in row["witnesses"]]
    assert stored == list(zip(first, numbers(faulty[first]), strict=True))


def check_results(row, netlist, bits, golden, faulty):
    """Check the columns about results that have a number format."""
    name, width = netlist.result_format.name, netlist.result_format.width
    rows, columns = netlist.grid
    healthy, actual = (
        outputs[:, : columns * width].reshape(-1, width) for outputs in (golden, faulty)
    )
    flips = healthy != actual
    wrong = flips.any(axis=1)
    assert row["wrong"] == wrong.sum()
    assert row["rises"] == (flips & (healthy == 0)).sum(axis=0).tolist()
    assert row["falls"] == (flips & (healthy == 1)).sum(axis=0).tolist()
    assert row["multiplicity"] == np.bincount(flips.sum(axis=1), minlength=width + 1)[1:].tolist()
    before, after = decode(healthy, name), decode(actual, name)
    for column, test in (("zeroed", lambda x: x == 0), ("nans", np.isnan), ("infs", np.isinf)):
        assert row[column] == (test(after) & ~test(before)).sum()
    row_of = bits[:, 0] + 2 * bits[:, 1] if rows == 4 else np.zeros(len(bits))
    by_row = [
        wrong.reshape(-1, columns)[row_of == grid_row].sum(axis=0) for grid_row in range(rows)
    ]
    assert row["footprint"] == np.ravel(by_row).tolist()

    masks = Counter(numbers(flips[wrong]))
    stored = [(int(entry["mask"], 16), entry["count"]) for entry in row["masks"]]
    finite = wrong & np.isfinite(before) & np.isfinite(after)
    floor = float(ml_dtypes.finfo(NUMPY_TYPES[name]).smallest_normal)
    pairs = zip(before[finite].tolist(), after[finite].tolist(), strict=True)
    with np.errstate(over="ignore"):
        errors = [float(np.float32(abs(y - x) / max(abs(x), floor))) for x, y in pairs]
    if wrong.sum() <= 128:  # up to 128 wrong results are kept, so the subsample has them all
        assert row["subsample"] == wrong.sum()
        assert stored == sorted(masks.items(), key=lambda item: (-item[1], item[0]))[:6]
        assert row["error_max"] == max(errors, default=None)
        assert row["error_median"] == (pytest.approx(statistics.median(errors)) if errors else None)
    else:
        assert 30 < row["subsample"] <= 128
        assert all(count <= masks[mask] for mask, count in stored)
        assert row["error_max"] in [*errors, None]


def check_plain_bits(row, netlist, bits, golden, faulty):
    """Check the columns about results that have no number format."""
    healthy, actual = (outputs[:, netlist.output_bits("data")] for outputs in (golden, faulty))
    flips = healthy != actual
    wrong = flips.any(axis=1)
    assert row["wrong"] == wrong.sum()
    assert row["bits"] == np.flatnonzero(flips.any(axis=0)).tolist()
    assert row["rises"] == (flips & (healthy == 0)).sum(axis=0)[row["bits"]].tolist()
    assert row["falls"] == (flips & (healthy == 1)).sum(axis=0)[row["bits"]].tolist()
    assert row["multiplicity"] == np.bincount(flips.sum(axis=1))[1:].tolist()
    assert row["result_format"] is row["zeroed"] is row["error_max"] is None
    masks = Counter(numbers(flips[wrong]))
    stored = [(int(entry["mask"], 16), entry["count"]) for entry in row["masks"]]
    assert all(count <= masks[mask] for mask, count in stored)
    if wrong.sum() <= 128:
        assert stored == sorted(masks.items(), key=lambda item: (-item[1], item[0]))[:6]


def check_campaign(netlist, bits, step=1):
    """Run a campaign on the vectors `bits`, and check every signature and masked fault."""
    signatures, masked = campaign(netlist, stimulus_of(bits), step=step)
    golden, behaviours = naive_outputs(netlist, bits), set()
    for identifier in masked["id"].to_pylist():
        assert np.array_equal(naive_outputs(netlist, bits, fault_of(identifier)), golden)
    for row in signatures.to_pylist():
        faulty = naive_outputs(netlist, bits, fault_of(row["id"]))
        check_outcomes(row, netlist, golden, faulty)
        check = check_results if netlist.result_numbers else check_plain_bits
        check(row, netlist, bits, golden, faulty)
        behaviours.add((row["behaviour"], faulty.tobytes()))
    # Two faults have the same `behaviour` hash if and only if they give the same outputs.
    assert (
        len(behaviours)
        == len(dict(behaviours))
        == len({response for _, response in behaviours})
        > 10
    )
    assert len(signatures) + len(masked) == math.ceil(len(FaultList(netlist).collapsed) / step)


@pytest.mark.parametrize(
    ("seed", "clocked", "vectors", "plain"),
    [
        (1, False, 60, 0),
        (2, False, 2500, 0),
        (3, True, 90, 0),
        (4, False, 2100, 9),
        (5, False, 100, 150),
        (6, True, 70, 70),
    ],
)
def test_signatures_of_a_random_circuit_match_naive_simulation(seed, clocked, vectors, plain):
    """`plain` is how many output bits have no number format. With 0, the results are E5M2."""
    netlist = random_netlist(seed, clocked=clocked, plain=plain)
    check_campaign(netlist, random_bits(seed, vectors, netlist.input_bits))


@pytest.mark.parametrize("unit", ["fma_e4m3", "fma_bf16"])
def test_signatures_of_an_fma_match_naive_simulation(unit):
    netlist = netlist_of(unit)
    check_campaign(netlist, random_bits(0, 2100, netlist.input_bits), step=61)


@pytest.mark.slow
def test_severity_is_the_worst_error_of_a_dot_product_over_its_typical_size():
    netlist = netlist_of("fma_e5m2")
    # This makes 3 dot products of 64 steps. A vector has 24 bits: 8 each of a, b and the addend.
    stimulus = stimulus_for("fma_e5m2", vectors=192)
    (bits,) = stimulus.chunks()
    products = (decode(bits[:, :8], "e5m2") * decode(bits[:, 8:16], "e5m2")).reshape(3, 64)

    def dot_products(fault):
        total = np.zeros((3, 8), np.uint8)
        for step in bits.reshape(3, 64, 24).swapaxes(0, 1):
            total = naive_outputs(netlist, np.hstack([step[:, :16], total]), fault)
        return decode(total, "e5m2")

    sizes = np.linalg.norm(products, axis=1).clip(2.0**-14)
    golden, severities = dot_products(None), []
    for row in campaign(netlist, stimulus, step=97)[0].to_pylist():
        errors = np.abs(dot_products(fault_of(row["id"])) - golden) / sizes
        severities.append(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
        assert row["severity"] == pytest.approx(severities[-1], rel=1e-6)
    assert len(set(severities)) > 5


def test_a_flip_of_the_last_subnormal_bit_is_not_catastrophic_in_a_sum_that_underflows():
    netlist = netlist_of("fma_e5m2")
    bits = np.zeros((64, 24), np.uint8)
    bits[:, [0, 8]] = 1  # each product is 2**-32
    rows = campaign(netlist, stimulus_of(bits))[0].to_pylist()
    (row,) = (row for row in rows if (row["site"], row["stuck_at"]) == ("n16", 1))
    # Net 16 is the addend's lowest bit, worth 2**-16. E5M2's smallest normal number is 2**-14.
    assert row["severity"] == 2.0**-16 / 2.0**-14


def test_the_subsample_is_spread_over_the_whole_stimulus():
    # Net 16 is the lowest bit of c. With all inputs 0, sticking it at 1 gives the mask 0x01. In the
    # last quarter of the vectors c is -0, and the mask is 0x81.
    netlist = netlist_of("fma_e5m2")
    bits = np.zeros((40_000, 24), np.uint8)
    bits[30_000:, 23] = 1
    step = FaultList(netlist).collapsed.tolist().index(33)  # 33 = 2 * 16 + 1 is fault n16.sa1
    shares = []
    for seed in range(20):
        table = campaign(netlist, stimulus_of(bits), step=step, seed=seed)[0]
        (row,) = (row for row in table.to_pylist() if row["site"] == "n16")
        counts = {entry["mask"]: entry["count"] for entry in row["masks"]}
        shares.append(counts["81"] / row["subsample"])
    assert len(set(shares)) > 10
    assert np.mean(shares) == pytest.approx(0.25, abs=0.04)


def test_lanes_past_the_last_vector_do_not_affect_the_behaviour_hash():
    # With both inputs at 1, an input stuck at 0 acts like the output stuck at 1. The simulator pads
    # its block of vectors with zeros (the unused lanes), on which those faults would differ.
    netlist = make_netlist(
        2, [("xor", 0, 1)], [], output_ports=(Port(name="y", nets=(2,), role="data"),)
    )
    signatures, _ = campaign(netlist, stimulus_of(np.ones((3, 2), np.uint8)))
    assert (len(signatures), len(signatures["behaviour"].unique())) == (3, 1)


def test_rows_do_not_depend_on_threads_or_on_the_other_faults():
    netlist = netlist_of("fma_e4m3")
    stimulus = stimulus_for("fma_e4m3", vectors=5000)
    every, some = campaign(netlist, stimulus, jobs=3)[0], campaign(netlist, stimulus, step=7)[0]
    rows = {row["id"]: row for row in every.drop_columns("probability").to_pylist()}
    assert len(some) > 200
    assert all(row == rows[row["id"]] for row in some.drop_columns("probability").to_pylist())


class InProcessWorkers:
    """Stands in for a cluster, and finishes its tasks last to first."""

    def run(self, work, tasks):
        assert len(tasks) > 1
        return reversed([(index, work(task)) for index, task in enumerate(tasks)])


@pytest.mark.parametrize("clocked", [False, True])
def test_a_cluster_gives_the_same_rows_in_the_same_order(clocked):
    netlist = random_netlist(2, clocked=clocked, size=700)
    stimulus = stimulus_of(random_bits(0, 50, netlist.input_bits))
    chosen = np.arange(len(FaultList(netlist).collapsed))
    tables = run_on_cluster(InProcessWorkers(), netlist, chosen, stimulus, seed=0)
    assert tables == campaign(netlist, stimulus)


def test_the_fault_free_run_is_made_once_for_all_workers(monkeypatch, tmp_path):
    make = FaultFreeRun.__init__

    def logged(*arguments):
        with (tmp_path / "runs").open("a") as log:
            print(os.getpid(), file=log)
        make(*arguments)

    monkeypatch.setattr(FaultFreeRun, "__init__", logged)
    netlist = random_netlist(2, clocked=True, size=400)
    campaign(netlist, stimulus_of(random_bits(0, 50, netlist.input_bits)), jobs=2)
    assert (tmp_path / "runs").read_text().split() == [str(os.getpid())]
