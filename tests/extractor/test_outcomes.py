"""The outcomes of errors under valid flags and an alarm window, against a plain Python oracle.

Most tests hand a tally made-up outputs, so that errors and alarms can be rare, and can fall on the
edges of the blocks of 2,048 cycles in which faults are simulated.
"""

import dataclasses
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from outcome_oracle import (
    ERROR,
    FLAG,
    GO_N,
    LANES,
    OK,
    READY,
    WIDTH,
    WORST_FIRST,
    flagged_netlist,
    flips_read,
    judge,
    output_ports,
)

from stuckat.extractor.campaign import run_campaign, run_on_cluster
from stuckat.extractor.distil.columns import distil
from stuckat.extractor.distil.tally import Tally
from stuckat.extractor.extract import extract
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault, FaultList, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import BLOCK, to_planes
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.masks import errors_of
from support import (
    make_netlist,
    naive_outputs,
    netlist_of,
    numbers,
    random_bits,
    stimulus_of,
    user_revision,
)


def check_row(row, golden, faulty, window):
    outcomes, own_alarms = judge(golden, faulty, window)
    counts = Counter(outcomes.values())
    assert {name: row.get(name) or 0 for name in WORST_FIRST} == {n: counts[n] for n in WORST_FIRST}
    assert row["activation"] == len(outcomes) / len(golden)
    worst = min(counts, key=WORST_FIRST.index)
    assert row["outcome"] == worst
    cycles = [cycle for cycle, outcome in outcomes.items() if outcome == worst]
    first = (own_alarms if worst == "detected" else cycles)[:3]
    stored = [(witness["vector"], int(witness["output"], 16)) for witness in row["witnesses"]]
    assert stored == list(zip(first, numbers(faulty[first]), strict=True))

    flips = flips_read(golden, faulty)
    assert row["wrong_valid"] == flips[:, [LANES, LANES + 1, GO_N]].any(axis=1).sum()
    results, healthy = flips[:, :16].reshape(-1, 8), golden[:, :16].reshape(-1, 8)
    assert row["wrong"] == results.any(axis=1).sum()
    assert row["rises"] == (results & (healthy == 0)).sum(axis=0).tolist()
    assert row["falls"] == (results & (healthy == 1)).sum(axis=0).tolist()
    assert row["zeroed"] == (healthy[:, :7].any(axis=1) & ~(healthy ^ results)[:, :7].any(1)).sum()
    assert row["footprint"] == results.any(axis=1).reshape(-1, 2).sum(axis=0).tolist()
    if 0 < row["wrong"] <= 128:
        masks = Counter(numbers(results[results.any(axis=1)]))
        stored = [(int(entry["mask"], 16), entry["count"]) for entry in row["masks"]]
        assert stored == sorted(masks.items(), key=lambda item: (-item[1], item[0]))[:6]
    if row["wrong"]:
        reads = golden[:, LANES : LANES + 2].sum(axis=0)[np.array(row["footprint"]) > 0].sum()
        assert row["density"] == pytest.approx(row["wrong"] / reads)


def tally_rows(golden, faulty_runs, window):
    """Distil made-up outputs, and return a row for each run, or None if nothing exposed it."""
    netlist = make_netlist(WIDTH, [], [], output_ports=output_ports(range(WIDTH)))
    tally = Tally(netlist, len(faulty_runs), 0, window)
    for block in stimulus_of(golden).blocks():
        cycles = slice(block.start, block.start + block.vectors)
        flips = np.stack([to_planes(faulty[cycles] ^ golden[cycles]) for faulty in faulty_runs])
        # An engine may leave anything in the lanes past the last vector.
        flips |= ~to_planes(np.ones((block.vectors, 1), np.uint8))
        tally.add(Responses.ungrouped(block, block.planes, flips))
    tally.finish()
    exposed = np.flatnonzero(tally.outcomes.any(axis=1))
    faults = [Fault(0, OUTPUT_PORT, 0)] * len(exposed)
    rows = pa.table(distil(netlist, tally, exposed, faults)).to_pylist()
    return [dict(zip(exposed.tolist(), rows, strict=True)).get(n) for n in range(len(faulty_runs))]


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**32),
    cycles=st.sampled_from([70, BLOCK, BLOCK + 1, 3 * BLOCK - 5, 5 * BLOCK + 64]),
    window=st.sampled_from([0, 1, 2, 63, 64, 65, 700, BLOCK - 1, BLOCK, 2 * BLOCK + 9]),
    false_alarms=st.sampled_from([0, 0.0003, 0.05]),
)
def test_random_errors_and_alarms_are_judged_as_the_oracle_does(seed, cycles, window, false_alarms):
    rng = np.random.default_rng(seed)
    golden = random_bits(seed, cycles, WIDTH)
    golden[:, [ERROR, OK]] = (rng.random((cycles, 2)) < false_alarms) ^ np.array([False, True])
    runs = []
    for _ in range(12):
        rates = np.repeat(rng.choice([0, 0.0001, 0.001, 0.02], 4), [LANES, FLAG - LANES, 1, 2])
        runs.append(golden ^ (rng.random((cycles, WIDTH)) < rates))
    runs.append(golden ^ np.eye(WIDTH, dtype=np.uint8)[READY])
    for row, faulty in zip(tally_rows(golden, runs, window), runs, strict=True):
        if row is None:
            assert not flips_read(golden, faulty).any()
        else:
            check_row(row, golden, faulty, window)


@pytest.mark.parametrize("window", [1, 64, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 3])
def test_an_alarm_counts_up_to_the_last_cycle_of_the_window_and_no_later(window):
    golden = np.zeros((4 * BLOCK + 7, WIDTH), np.uint8)
    golden[:, OK] = 1
    end, runs, expected = len(golden), [], []
    cases = [(end - window - 1, None, "silent"), (end - window, None, "undecided")]
    cases += [(end - window, end - 1, "detected"), (BLOCK, BLOCK - 1, "silent")]
    for error in (0, BLOCK - 1, BLOCK):
        cases += [(error, error + window, "detected"), (error, error + window + 1, "silent")]
    for error, alarm, outcome in cases:
        runs.append(golden.copy())
        runs[-1][error, READY] = 1
        if alarm is not None:
            runs[-1][alarm, ERROR] = 1
        expected.append(outcome)
    assert [row["outcome"] for row in tally_rows(golden, runs, window)] == expected


def campaign(netlist, bits, window, jobs=1):
    faults = FaultList(netlist)
    chosen, engine = np.arange(len(faults.collapsed)), FastEngine(netlist)
    stimulus = stimulus_of(bits)
    return run_campaign(engine, faults, chosen, stimulus, seed=0, jobs=jobs, alarm_window=window)


@pytest.mark.parametrize(("seed", "clocked", "window"), [(1, False, 0), (2, True, 0), (3, True, 2)])
def test_signatures_of_a_random_circuit_with_valid_flags_match_the_oracle(seed, clocked, window):
    netlist = flagged_netlist(seed, clocked=clocked)
    bits = random_bits(seed, 40 if clocked else 2100, netlist.input_bits)
    golden, (signatures, masked) = naive_outputs(netlist, bits), campaign(netlist, bits, window)
    for identifier in masked["id"].to_pylist():
        assert not flips_read(golden, naive_outputs(netlist, bits, fault_of(identifier))).any()
    behaviours = set()
    for row in signatures.to_pylist():
        faulty = naive_outputs(netlist, bits, fault_of(row["id"]))
        check_row(row, golden, faulty, window)
        behaviours.add((row["behaviour"], flips_read(golden, faulty).tobytes()))
    assert len(behaviours) == len(dict(behaviours)) == len({flips for _, flips in behaviours}) > 10


def test_late_alarms_do_not_depend_on_jobs_or_on_a_cluster():
    class Workers:
        def run(self, work, tasks):
            return [(index, work(task)) for index, task in enumerate(tasks)]

    netlist = flagged_netlist(2, clocked=True, size=300)
    bits = random_bits(0, BLOCK + 50, netlist.input_bits)
    alone = campaign(netlist, bits, 3)
    assert alone != campaign(netlist, bits, 0)
    assert alone == campaign(netlist, bits, 3, jobs=2)
    chosen = np.arange(len(FaultList(netlist).collapsed))
    assert alone == run_on_cluster(
        Workers(), netlist, chosen, stimulus_of(bits), seed=0, alarm_window=3
    )


def test_replay_gets_only_the_masks_of_results_that_are_read():
    netlist = flagged_netlist(1, clocked=False)
    bits = random_bits(0, 500, netlist.input_bits)
    record = extract(user_revision(netlist), stimulus_of(bits), sample=None, confirmed=False)
    golden, database = naive_outputs(netlist, bits), Database([record])
    identifiers = record.signatures["id"].filter(record.signatures["wrong"].to_numpy() > 0)
    assert len(identifiers) > 10
    for identifier in identifiers.to_pylist()[::5]:
        flips = flips_read(golden, naive_outputs(netlist, bits, fault_of(identifier)))
        results = flips[:, :16].reshape(-1, 8)
        errors = errors_of(database.signature(identifier))
        stored = dict(zip(errors.masks.tolist(), errors.counts.tolist(), strict=True))
        assert stored == Counter(numbers(results[results.any(axis=1)]))


def test_severity_is_measured_on_the_vectors_that_are_read():
    plain = netlist_of("fma_e5m2")
    flag = Port(name="read", nets=(0,), role="valid:y")  # the lowest bit of operand a
    flagged = dataclasses.replace(plain, outputs=(*plain.outputs, flag))
    bits = random_bits(0, 400, plain.input_bits)
    bits[:, [6, 14]] = 0  # This keeps the factors finite.

    def severities(netlist, vectors):
        rows = campaign(netlist, vectors, 0)[0].to_pylist()
        return {(row["site"], row["stuck_at"]): row["severity"] for row in rows}

    found, expected = severities(flagged, bits), severities(plain, bits[bits[:, 0] == 1])
    shared = found.keys() & expected.keys()
    assert len({found[fault] for fault in shared}) > 20
    assert all(found[fault] == expected[fault] for fault in shared)
