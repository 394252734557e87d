"""Fault coverage and the ranking of blocks, against naive simulation of a small random netlist.

A block is an instance in a design, or one line of its source. Blocks are ranked by their silent
errors, which are wrong outputs that come with no alarm. The naive simulator takes one fault at a
time.
"""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest

from stuckat.extractor.extract import extract
from stuckat.gates.netlist.faults import OUTPUT_PORT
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

# The netlist's gates are dealt out to six source lines, in three instances.
STAGES = tuple(Stage(name=f"u{line // 2}", source=f"top.v:{line + 9}") for line in range(6))
RANDOM_NETLIST = random_netlist(7, clocked=False, size=40, plain=8)
NETLIST = dataclasses.replace(
    RANDOM_NETLIST, stages=STAGES, stage_of=tuple(net % 6 for net in range(len(RANDOM_NETLIST)))
)
BITS = random_bits(0, 50, NETLIST.input_bits)


def extracted(sample=None, seed=0):
    revision = user_revision(NETLIST)
    return extract(revision, stimulus_of(BITS), sample=sample, seed=seed, confirmed=False)


@pytest.mark.parametrize(("by", "column"), [("instance", "instance"), ("line", "source")])
def test_the_figures_of_a_block_match_naive_simulation_of_its_faults(by, column):
    # For each fault, find whether any vector exposes it, the share of vectors with a silent error,
    # and the mean number of bits that it flips.
    golden, faults_by_block = naive_outputs(NETLIST, BITS), defaultdict(list)
    for fault in every_fault(NETLIST):
        faulty = naive_outputs(NETLIST, BITS, fault)
        flips = (faulty != golden)[:, NETLIST.output_bits("data")].sum(axis=1)
        silent = np.mean((flips > 0) & (faulty[:, NETLIST.output_bits("alarm")[0]] == 0))
        bits = flips[flips > 0].mean() if silent else np.nan
        stage = STAGES[
            (NETLIST.output_nets[fault.gate] if fault.pin == OUTPUT_PORT else fault.gate) % 6
        ]
        key = stage.name if by == "instance" else stage.source
        faults_by_block[key].append(((faulty != golden).any(), silent, bits))
    total = sum(silent for faults in faults_by_block.values() for _, silent, _ in faults)
    rows = rank_blocks(extracted(), by).to_pylist()
    assert len(rows) == len(faults_by_block)
    assert total > 1
    for row in rows:
        faults = np.array(faults_by_block[row[column]])
        assert row["faults"] == row["sampled"] == len(faults)
        figures = [row[name] for name in ("coverage", "silent_rate", "bits")]
        assert figures == pytest.approx(np.nanmean(faults, axis=0))
        assert row["share"] == pytest.approx(faults[:, 1].sum() / total)
        assert row["catastrophic"] is None
    assert [row["share"] for row in rows] == sorted((row["share"] for row in rows), reverse=True)


def test_an_instance_spans_its_source_lines():
    rows = rank_blocks(extracted(), "instance").to_pylist()
    assert {row["instance"]: row["source"] for row in rows}["u0"] == "top.v:9-10"


def test_the_interval_from_a_sample_contains_the_true_coverage_about_19_times_in_20():
    exact = coverage(extracted())
    assert 0.2 < exact["coverage_low"] == exact["coverage"] == exact["coverage_high"] < 0.95
    intervals = [coverage(extracted(sample=40, seed=seed)) for seed in range(60)]
    contains_truth = [
        interval["coverage_low"] <= exact["coverage"] <= interval["coverage_high"]
        for interval in intervals
    ]
    assert sum(contains_truth) >= 53
    assert max(interval["coverage_high"] - interval["coverage_low"] for interval in intervals) < 0.3


def test_in_an_fma_rounding_is_ranked_as_more_severe_than_alignment():
    (fma,) = (record for record in bundled_records() if record.info["unit"] == "fma_bf16")
    rows = rank_blocks(fma, "instance", "severity").to_pylist()
    order = [row["instance"] for row in rows]
    assert order.index("round") < order.index("align")
    assert rows[0]["catastrophic"] == max(row["catastrophic"] or 0 for row in rows) > 0.1


@pytest.mark.parametrize("order", ["share", "severity"])
def test_asking_for_a_few_blocks_gives_the_start_of_the_whole_ranking(order):
    (fma,) = (record for record in bundled_records() if record.info["unit"] == "fma_bf16")
    whole = rank_blocks(fma, "line", order)
    assert len(whole) > 3
    assert rank_blocks(fma, "line", order, most=3).equals(whole.slice(0, 3))
