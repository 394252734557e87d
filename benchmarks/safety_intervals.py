"""Measure how often the intervals of the safety metrics hold the true value.

Every fault of a unit is simulated, which gives each metric exactly, for the whole design and for
each block. Random samples of those faults then give the intervals that `--sample` would have given.

    python benchmarks/safety_intervals.py
"""

import sys
from typing import Any

import numpy as np

from stuckat.cli.output import print_table
from stuckat.core.reports.spelling import percent
from stuckat.extractor.extract import extract
from stuckat.extractor.revisions import bundled_netlists, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.signatures_db.analysis.blocks import Blocks
from stuckat.signatures_db.analysis.fault_classes import classify
from stuckat.signatures_db.analysis.safety import METRICS, summarise_sample

UNITS = ("cache_parity", "cache_secded", "fma_bf16")
VECTORS = 2048
SAMPLE_SIZES = (200, 2000)
DRAWS = 400
LEAST_MEAN = 0.95  # the least share of all intervals that must hold the true value


def shares_held(
    blocks: np.ndarray, collapsed: np.ndarray, classes: np.ndarray, size: int
) -> np.ndarray:
    """For each metric of each block, return the share of the samples whose interval holds it.

    A metric that is exactly 0 or 1 is left out, since every interval holds it. So is one for which
    fewer than a quarter of the samples give an interval.
    """
    rng = np.random.default_rng(0)
    whole = summarise_sample(blocks, collapsed, classes, np.ones(len(classes), bool))
    truth = np.array([whole.share(*metric)[0] for metric in METRICS.values()])
    held, given = np.zeros((2, *truth.shape))
    for _ in range(DRAWS):
        sample = summarise_sample(blocks, collapsed, classes, rng.permutation(len(classes)) < size)
        _, low, high = np.swapaxes([sample.share(*metric) for metric in METRICS.values()], 0, 1)
        held += (low <= truth) & (truth <= high)
        given += ~np.isnan(low)
    counted = (truth > 0) & (truth < 1) & (given >= DRAWS / 4)
    return np.asarray(held[counted] / given[counted])


def main() -> int:
    """Print a row for each unit, size of sample and scope. Return 1 if one misses `LEAST_MEAN`."""
    rows: list[dict[str, Any]] = []
    for unit in UNITS:
        revision = revision_of(built_in_unit(unit), bundled_netlists())
        stimulus = make_stimulus(revision, vectors=VECTORS)
        record = extract(revision, stimulus, sample=None, confirmed=False)
        collapsed, (classes, _) = record.fault_list.classes, classify(record)
        scopes = {"design": np.zeros_like(collapsed), "blocks": Blocks(record, "instance").of_fault}
        for size in SAMPLE_SIZES:
            for scope, blocks in scopes.items():
                held = shares_held(blocks, collapsed, classes, size)
                figures = {"metrics": len(held), "mean": held.mean(), "lowest": held.min()}
                rows.append({"unit": unit, "sample": size, "scope": scope, **figures})
    print_table(rows, list(rows[0]), mean=percent, lowest=percent)
    return int(any(row["mean"] < LEAST_MEAN for row in rows))


if __name__ == "__main__":
    sys.exit(main())
