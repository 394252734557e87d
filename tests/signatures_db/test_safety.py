"""The metrics of ISO 26262, on designs that are small enough to count their faults one by one.

A net has 2 faults at its driver and, if it has several readers, 2 more on the branch to each. The
designs get every possible input, so a fault that is not exposed is untestable.
"""

import csv
import dataclasses
import itertools
import json

import numpy as np
import pyarrow as pa
import pytest

from stuckat.extractor.extract import extract
from stuckat.gates.netlist.graph import Port, Stage
from stuckat.signatures_db.analysis.blocks import coverage, rank_blocks
from stuckat.signatures_db.analysis.fault_classes import FaultClass
from stuckat.signatures_db.analysis.safety import METRICS, safety_metrics, summarise_sample
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.report.safety import metric_percent
from stuckat.signatures_db.storage.merging import add_records
from support import make_netlist, run, stimulus_of, user_revision

AND = ("and", 0, 1)


def record_of(gates, outputs, *, stages=None, vectors=None, proved=False):
    """Extract a circuit with the inputs 0 and 1. `outputs` maps each role to a net."""
    ports = tuple(Port(name=str(role), nets=(net,), role=role) for role, net in outputs.items())
    netlist = make_netlist(2, gates, [], output_ports=ports)
    if stages:
        names = list(dict.fromkeys(["ports", *stages]))
        netlist = dataclasses.replace(
            netlist,
            stages=tuple(Stage(name=name, source="toy.v:1") for name in names),
            stage_of=(0, 0, *map(names.index, stages)),
        )
    bits = np.array(vectors or list(itertools.product((0, 1), repeat=2)), np.uint8)
    record = extract(user_revision(netlist), stimulus_of(bits), sample=None, confirmed=False)
    if proved:
        statuses = record.faults["status"].to_pylist()
        verdicts = ["untestable" if status == "masked" else None for status in statuses]
        return record.with_proofs(pa.array(verdicts, pa.string()))
    return record


def lockstep(**options):
    """Two AND gates and a comparator, with 22 faults.

    Violating (6): the two inputs' own nets, and the branch from the first gate to the output.
    Detected, with a path to data (6): the first gate's pins and its output.
    Detected, with none (9): the second gate's 6, the comparator's pin, and the alarm stuck at 1.
    Untestable (1): the alarm stuck at 0.
    """
    stages = ["main", "shadow", "compare"]
    return record_of([AND, AND, ("xor", 2, 3)], {"data": 2, "alarm": 4}, stages=stages, **options)


def check(row, faults, groups, **metrics):
    assert row["faults"] == row["sampled"] == faults
    for group in ("safe", "detected", "latent", "violating", "undecided", "unexposed"):
        assert row[group] * faults == pytest.approx(groups.get(group, 0)), group
    for name, (worst, best) in metrics.items():
        assert (row[name], row[f"{name}_best"]) == pytest.approx((worst, best)), name
        assert row[f"{name}_low"] == row[name] == row[f"{name}_high"]


def design_row(record):
    return safety_metrics(record, "instance").to_pylist()[0]


def test_every_fault_of_an_unprotected_gate_is_violating():
    row = design_row(record_of([AND], {"data": 2}))
    check(row, 6, {"violating": 6}, spfm=(0, 0), lfm=(None, None), dc=(0, 0))


def test_a_fault_that_a_poor_stimulus_misses_is_not_taken_for_safe():
    # The one vector 1, 1 exposes only the three faults that are stuck at 0.
    row = design_row(record_of([AND], {"data": 2}, vectors=[(1, 1)]))
    check(row, 6, {"violating": 3, "unexposed": 3}, spfm=(0, 1 / 2), lfm=(0, 1), dc=(0, 0))


def test_only_a_fault_with_no_path_to_data_is_safe():
    # The OR gate drives a status flag, and has 6 faults. The inputs' nets and the AND gate have 10.
    row = design_row(record_of([AND, ("or", 0, 1)], {"data": 2, None: 3}))
    check(row, 16, {"safe": 6, "violating": 10}, spfm=(6 / 16, 6 / 16), lfm=(1, 1), dc=(0, 0))


@pytest.mark.parametrize(("role", "is_credited"), [(None, False), ("corrected", True)])
def test_a_changed_flag_earns_credit_only_if_it_reports_corrections(role, is_credited):
    # The data is gate 2 while input 1 is high, which it never is here. The flag shows gate 2.
    gates = [("not", 0), ("and", 2, 1), ("xor", 3, 3)]
    outputs = {"data": 3, "alarm": 4, role: 2}
    row = design_row(record_of(gates, outputs, vectors=[(0, 0), (1, 0)]))
    assert (row["latent"] > 0) == is_credited


def test_lockstep_detects_both_copies_and_its_stuck_alarm_is_latent():
    groups, same = {"violating": 6, "detected": 15}, {"spfm": (16 / 22,) * 2, "dc": (1 / 2,) * 2}
    check(design_row(lockstep()), 22, groups | {"unexposed": 1}, lfm=(15 / 16, 1), **same)
    check(design_row(lockstep(proved=True)), 22, groups | {"latent": 1}, lfm=(15 / 16,) * 2, **same)


def test_each_fault_counts_in_the_block_where_it_lies():
    _, ports, main, *others = safety_metrics(lockstep(proved=True), "instance").to_pylist()
    shadow, compare = sorted(others, key=lambda row: row["instance"], reverse=True)
    assert (ports["instance"], main["instance"]) == ("ports", "main")
    check(ports, 4, {"violating": 4}, spfm=(0, 0))
    check(main, 8, {"violating": 2, "detected": 6}, spfm=(3 / 4,) * 2, lfm=(1, 1), dc=(3 / 4,) * 2)
    check(shadow, 6, {"detected": 6}, spfm=(1, 1), dc=(None, None))
    check(compare, 4, {"detected": 3, "latent": 1}, lfm=(3 / 4, 3 / 4))


def test_parity_covers_what_lies_between_its_encoder_and_its_checker():
    # Gate 2 is the parity bit, 3 and 4 stand for storage, and 5 and 6 check it. Gate 7 reads it.
    gates = [("xor", 0, 1), ("buf", 0), ("buf", 1), ("xor", 3, 4), ("xor", 5, 2), ("xor", 3, 4)]
    # Violating: the inputs' own nets (4), and gate 7 with its pins (6). Detected, with a path to
    # data: the buffers with their pins (8). Detected, with none: gates 2 and 5 with their pins
    # (12), and the alarm stuck at 1. The alarm stuck at 0 is latent.
    row = design_row(record_of(gates, {"data": 7, "alarm": 6}, proved=True))
    groups = {"violating": 10, "detected": 21, "latent": 1}
    check(row, 32, groups, spfm=(22 / 32,) * 2, lfm=(21 / 22,) * 2, dc=(8 / 18,) * 2)


def test_triple_redundancy_hides_its_faults_so_they_are_latent():
    voter = [("and", 2, 3), ("and", 3, 4), ("and", 2, 4), ("or", 5, 6, 7)]
    # Violating: the inputs' own nets (4), the output (2), and the voter's AND gates stuck at 1 (3).
    # The rest is masked by the vote: the copies (18), the voter's pins (12) and its ANDs at 0 (3).
    unproved, proved = (
        design_row(record_of([AND] * 3 + voter, {"data": 8}, proved=proved)) for proved in (0, 1)
    )
    check(unproved, 42, {"violating": 9, "unexposed": 33}, spfm=(0, 33 / 42), lfm=(0, 1))
    check(proved, 42, {"violating": 9, "latent": 33}, spfm=(33 / 42,) * 2, lfm=(0, 0), dc=(0, 0))


def test_coverage_of_testable_faults_leaves_out_only_the_untestable_ones():
    plain, proved = lockstep(), lockstep(proved=True)
    assert coverage(plain)["testable_coverage"] is None
    assert coverage(proved)["coverage"] < coverage(proved)["testable_coverage"] == 1
    assert rank_blocks(plain, "instance")["testable_coverage"].null_count == 4
    assert rank_blocks(proved, "instance")["testable_coverage"].to_pylist() == [1] * 4
    aborted = coverage(plain.with_proofs(pa.repeat("aborted", plain.info["collapsed"])))
    assert (aborted["testable_coverage"], aborted["undetected_aborted"]) == (aborted["coverage"], 1)


@pytest.mark.slow
def test_the_bundled_caches_rank_as_their_protection_does():
    rows = {r.info["unit"]: design_row(r) for r in bundled_records() if "cache" in r.info["unit"]}
    plain, parity, secded = rows["cache"], rows["cache_parity"], rows["cache_secded"]
    assert plain["spfm_best_high"] < 0.2
    assert plain["dc_best"] == 0
    for protected in (parity, secded):
        assert 0.9 < protected["dc_low"] < protected["spfm"] < protected["spfm_best_high"] < 1
    # Parity raises its alarm for a stuck cell, while SECDED corrects the cell without one.
    assert secded["lfm_best_high"] < 0.1 < 0.9 < parity["lfm_low"]


@pytest.mark.parametrize(("violating", "size"), [(0.3, 40), (0.01, 300), (0.05, 1900)])
def test_an_interval_holds_the_true_metric_in_95_of_100_samples(violating, size):
    rng = np.random.default_rng(0)
    weights = rng.choice([1, 2, 3, 40], 2000, p=[0.7, 0.15, 0.14, 0.01])
    # Large classes of equivalent faults are more likely to be violating, which is the hard case.
    is_violating = rng.random(2000) < violating * np.where(weights == 40, 3, 1)
    classes = np.where(is_violating, FaultClass.VIOLATING, FaultClass.DETECTED)
    collapsed = np.arange(2000).repeat(weights)
    truth, held, widths = 1 - weights[is_violating].sum() / weights.sum(), [], []
    for _ in range(300):
        sampled = rng.permutation(2000) < size
        sample = summarise_sample(np.zeros_like(collapsed), collapsed, classes, sampled)
        _, (low,), (high,) = sample.share(*METRICS["spfm"])
        held.append(low <= truth <= high)
        widths.append(high - low)
    assert np.mean(held) >= 0.95
    assert np.mean(widths) < 6 * np.sqrt((1 - size / 2000) / size)


def test_a_metric_is_never_rounded_up_to_a_target():
    assert [metric_percent(share) for share in (0.98999, 0.99, 0.29)] == [
        "98.99%",
        "99.00%",
        "29.00%",
    ]


def test_the_terminal_the_page_and_the_csv_show_the_same_figures(tmp_path):
    database, table, page = tmp_path / "db", tmp_path / "safety.csv", tmp_path / "report.html"
    add_records(database, [lockstep(proved=True)])
    for _ in range(2):  # The second run replaces the first one's file.
        assert run("db", "safety", "--db", database, "--out", table).exit_code == 0
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["scope"] for row in rows] == ["design"] + ["instance"] * 4
    assert (float(rows[0]["spfm"]), rows[0]["instance"], rows[1]["lfm"]) == (16 / 22, "", "")
    assert json.loads(run("db", "safety", "--db", database, "--json").stdout)[0]["dc"] == 0.5
    run("db", "report", "--db", database, "--out", page)
    for text in (run("db", "safety", "--db", database).stdout, page.read_text()):
        assert all(words in text for words in ("72.72%", "93.75%", "50.00%", "certify nothing"))
    assert "the coverage of testable faults is 100.00%" in page.read_text()
    assert "testable_coverage" in run("db", "summary", "--db", database).stdout
    assert "untestable" in run("db", "list", "--undetected", "--db", database).stdout


def test_the_csv_replaces_no_other_file(tmp_path):
    (tmp_path / "mine.csv").write_text("unit,spfm\n")
    refused = run("db", "safety", "--unit", "fma_e4m3", "--out", tmp_path / "mine.csv")
    assert (refused.exit_code, (tmp_path / "mine.csv").read_text()) == (2, "unit,spfm\n")
    assert "db safety --out" in run("db", "report", "--out", tmp_path / "new.csv").stderr
