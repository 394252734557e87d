import dataclasses
from collections import defaultdict

import numpy as np
import pytest

from stuckat.extractor.extract import extract
from stuckat.gates.netlist.faults import OUTPUT
from stuckat.gates.netlist.graph import Stage
from stuckat.signatures_db.analysis.blocks import coverage, rank_blocks
from stuckat.signatures_db.database import bundled_records
from support import (
    every_fault,
    naive_outputs,
    random_bits,
    random_netlist,
    stimulus_of,
    user_revision,
)

STAGES = tuple(Stage(name=f"u{line // 2}", source=f"top.v:{line + 9}") for line in range(6))
PLAIN = random_netlist(7, clocked=False, size=40, plain=8)
NETLIST = dataclasses.replace(
    PLAIN, stages=STAGES, stage_of=tuple(net % 6 for net in range(len(PLAIN)))
)
BITS = random_bits(0, 50, NETLIST.input_bits)


def record(sample=None, seed=0):
    revision = user_revision(NETLIST)
    return extract(revision, stimulus_of(BITS), sample=sample, seed=seed, confirmed=False)


@pytest.mark.parametrize(("by", "column"), [("instance", "instance"), ("line", "source")])
def test_each_blocks_figures_match_naive_simulation_of_its_own_faults(by, column):
    golden, seen = naive_outputs(NETLIST, BITS), defaultdict(list)
    for fault in every_fault(NETLIST):
        faulty = naive_outputs(NETLIST, BITS, fault)
        flips = (faulty != golden)[:, NETLIST.output_bits("data")].sum(axis=1)
        silent = np.mean((flips > 0) & (faulty[:, NETLIST.output_bits("alarm")[0]] == 0))
        bits = flips[flips > 0].mean() if silent else np.nan
        stage = STAGES[(NETLIST.output_nets[fault.gate] if fault.pin == OUTPUT else fault.gate) % 6]
        key = stage.name if by == "instance" else stage.source
        seen[key].append(((faulty != golden).any(), silent, bits))
    total = sum(silent for faults in seen.values() for _, silent, _ in faults)
    rows = rank_blocks(record(), by).to_pylist()
    assert len(rows) == len(seen)
    assert total > 1
    for row in rows:
        faults = np.array(seen[row[column]])
        assert row["faults"] == row["sampled"] == len(faults)
        figures = [row[name] for name in ("coverage", "silent_rate", "bits")]
        assert figures == pytest.approx(np.nanmean(faults, axis=0))
        assert row["share"] == pytest.approx(faults[:, 1].sum() / total)
        assert row["catastrophic"] is None
    assert [row["share"] for row in rows] == sorted((row["share"] for row in rows), reverse=True)


def test_an_instance_spans_its_source_lines():
    rows = rank_blocks(record(), "instance").to_pylist()
    assert {row["instance"]: row["source"] for row in rows}["u0"] == "top.v:9-10"


def test_a_samples_interval_holds_the_true_coverage_about_19_times_in_20():
    exact = coverage(record())
    assert 0.2 < exact["coverage_low"] == exact["coverage"] == exact["coverage_high"] < 0.95
    intervals = [coverage(record(sample=40, seed=seed)) for seed in range(60)]
    held = [
        each["coverage_low"] <= exact["coverage"] <= each["coverage_high"] for each in intervals
    ]
    assert sum(held) >= 53
    assert max(each["coverage_high"] - each["coverage_low"] for each in intervals) < 0.3


def test_an_fmas_rounding_is_ranked_as_more_severe_than_its_alignment():
    (fma,) = (each for each in bundled_records() if each.info["unit"] == "fma_bf16")
    rows = rank_blocks(fma, "instance", "severity").to_pylist()
    order = [row["instance"] for row in rows]
    assert order.index("round") < order.index("align")
    assert rows[0]["catastrophic"] == max(row["catastrophic"] or 0 for row in rows) > 0.1
