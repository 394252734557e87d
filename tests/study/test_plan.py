"""How a spec becomes a list of runs: grids, samples, paired axes and weights.

A grid names its faults, and a sample draws them at random. An axis is a setting that a sweep
varies, and a sampled fault runs under every value of a paired axis. A run's weight corrects for
faults that are oversampled, which means drawn more often than they occur.
"""

from collections import Counter

import pyarrow.compute as pc
import pytest

from rigs import DB
from stuckat import Chip
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from stuckat.study.spec.settings import site_of
from studies import MASKED, NEGATING


def planned(tmp_path, text):
    (tmp_path / "spec.toml").write_text(text)
    return plan(read_spec(tmp_path / "spec.toml"), DB)


def test_a_grid_runs_every_fault_under_every_combination_once(tmp_path):
    text = f"""[[sweep]]
    faults = ["{MASKED}", "{NEGATING}"]
    chip = ["1x4x4", "h100"]
    rate = [0.5, 1]"""
    cells = [
        (run.fault_info.fault, run.conditions.chip, run.conditions.rate)
        for run in planned(tmp_path, text)
    ]
    assert len(cells) == len(set(cells)) == 8


def test_an_axis_that_a_mode_ignores_does_not_multiply_its_runs(tmp_path):
    text = f"""[[sweep]]
    faults = ["{DB.sample("fma_bf16")}"]
    mode = ["exact", "replay"]
    chip = ["1x4x4", "h100"]
    density = [0.1, 0.2, 0.3]"""
    modes = Counter(run.conditions.mode for run in planned(tmp_path, text))
    assert modes == {"exact": 2, "replay": 3}


def test_a_sample_uses_its_combinations_evenly_and_paired_runs_differ_in_one_axis(tmp_path):
    text = """[[sweep]]
    sample = 60
    units = ["fma", "tensor_h100"]
    format = ["fp16", "fp8"]
    start = [0, 5, 9]
    place = "random"
    nan_check = [false, true]
    paired = ["nan_check"]"""
    runs = planned(tmp_path, text)
    assert set(Counter((run.conditions.format, run.conditions.start) for run in runs).values()) == {
        20
    }
    for off, on in zip(runs[::2], runs[1::2], strict=True):
        assert (off.conditions.nan_check, on.conditions.nan_check) == (False, True)
        assert (off.draw, off.fault_info, off.conditions.place) == (
            on.draw,
            on.fault_info,
            on.conditions.place,
        )
    formats = {(run.conditions.format, run.fault_info.unit.rsplit("_")[-1]) for run in runs}
    assert formats == {("fp16", "fp16"), ("fp8", "e4m3"), ("fp8", "e5m2")}
    assert len({run.conditions.place for run in runs}) > 45
    assert runs == planned(tmp_path, text) != planned(tmp_path, f"seed = 1\n{text}")


def test_weights_undo_oversampling(tmp_path):
    text = """[[sweep]]
    sample = 4000
    units = { fma_bf16 = 1, tensor_h100_bf16 = 3 }
    oversample = { catastrophic = 20, minor = 0.2 }"""
    runs = planned(tmp_path, text)
    totals = Counter()
    for unit, area in (("fma_bf16", 1), ("tensor_h100_bf16", 3)):
        [info] = DB.units.filter((pc.field("unit") == unit) & pc.field("current")).to_pylist()
        sites = info["faults"]
        for row in DB.signatures.filter(pc.field("revision") == info["revision"]).to_pylist():
            # The fault's part of the area: the number of equivalent faults ("weight"), over its
            # chance of being in the database ("probability") and the unit's number of faults.
            share = area * row["weight"] / row["probability"] / sites
            totals.update({"all": share, unit: share, "worst": share * (row["severity"] >= 100)})
    worst = [run for run in runs if run.fault_info.severity == "catastrophic"]
    assert len(worst) > 0.4 * len(runs)
    in_the_fma = [run for run in runs if "fma" in run.fault_info.unit]
    for name, subset in ("worst", worst), ("fma_bf16", in_the_fma):
        estimate = sum(run.weight for run in subset) / sum(run.weight for run in runs)
        assert estimate == pytest.approx(totals[name] / totals["all"], rel=0.03)


def test_a_chips_capacities_reach_its_runs_and_tell_them_apart(tmp_path):
    text = f"""[[sweep]]
    faults = ["{NEGATING}"]
    chip = ["h100", "H100, cache_bytes = 1024"]
    place = "random"
    """
    usual, small = (run.conditions for run in planned(tmp_path, text))
    assert (usual.chip, small.chip) == ("h100", "h100,cache_bytes=1024")
    assert site_of(small, DB).chip == Chip(528, 8, 4, cache_bytes=1024)
    assert usual.place == small.place
