"""The GPU model's times and areas, its dependency map, and its true Pareto front.

The two times are those to the first token and per output token. The dependency map says which
parameters each term of a time or of the area depends on.

The model is compared with measured A100s, with the simulator LLMCompass, and with bounds that
follow from its peak rates. The tests that need outside data skip without `STUCKAT_TEST_DATA`.
"""

import csv
import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fit_gpu
from stuckat.dse.design.dependency_map import confirmed_edges, traced_map
from stuckat.dse.design.evaluator import model_parts
from stuckat.dse.design.space import A100, SIZES
from stuckat.dse.gpu.hardware import Fitted
from stuckat.dse.gpu.layer import Model
from stuckat.dse.gpu.workload import Workload
from stuckat.dse.research.front import all_designs
from stuckat.dse.search.goal import Goal
from support import outside_data, run

designs = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in SIZES.items()})
# The designs A and B of the Lumina paper (arXiv 2603.05904), in the order of `SIZES`.
LUMINA_DESIGNS = [(24, 64, 4, 32, 16, 128, 40, 6), (18, 96, 4, 32, 16, 128, 40, 6)]


def totals(design, model=None):
    """Give the two times and the area of the A100, with the changes in `design`."""
    parts = model_parts(model or Model(), {**A100, **design})
    return np.array([sum(amounts.values()) for amounts in parts.values()])


def outside_rows(name):
    return list(csv.DictReader((outside_data("gpu") / name).read_text().splitlines()))


def test_the_constants_are_those_that_fit_the_measured_operators():
    timed = fit_gpu.read_timed(outside_data("gpu") / "a100_operators.csv")
    refitted = dataclasses.asdict(fit_gpu.fit(timed))
    assert dataclasses.asdict(Fitted()) == pytest.approx(refitted, rel=0.01)


def test_the_model_predicts_a_measured_layer_that_it_was_not_fitted_to():
    figures = json.loads(run("dse", "evaluate", "--tp", 4, "--json").stdout)
    for key, phase, within in (("ttft_s", "prefill", 0.05), ("tpot_s", "decode", 0.1)):
        rows = [row for row in outside_rows("a100_gpt3_layer.csv") if phase in row["operator"]]
        assert figures[key] == pytest.approx(sum(float(row["seconds"]) for row in rows), rel=within)
    assert figures["area_mm2"] == pytest.approx(700.4, rel=0.002)


def test_the_model_is_within_a_fifth_of_every_llmcompass_prediction():
    for row in outside_rows("llmcompass_predictions.csv"):
        model = Model(workload=Workload(tp=int(row["tp"])))
        ratios = totals({name: int(row[name]) for name in SIZES}, model)
        ratios /= [float(row[key]) for key in ("ttft_s", "tpot_s", "area_mm2")]
        assert np.abs(np.log(ratios)).max() < np.log(1.2), row["design"]


@pytest.mark.parametrize("sizes", LUMINA_DESIGNS)
def test_luminas_designs_beat_the_a100(sizes):
    assert (totals(dict(zip(SIZES, sizes, strict=True))) < totals({})).all()


def test_the_full_die_has_its_published_area():
    full = {"cores": 128, "global_buffer_mb": 48, "mem_channels": 6}
    assert totals(full)[2] == pytest.approx(826.8, rel=0.002)


@given(designs)
def test_no_design_outruns_its_peak_rates_or_its_roofline(design):
    tiles, roofline = totals(design), totals(design, Model(tiled=False))
    weights = 12 * 12288**2 / 8  # One device's share of a GPT-3 layer.
    elements = design["cores"] * design["sublanes"] * design["systolic_dim"] ** 2
    # Prefill multiplies each weight by 8 prompts of 2,048 tokens, and decoding reads its 2 bytes.
    assert roofline[0] > weights * 8 * 2048 / elements / 1.41e9
    assert roofline[1] > weights * 2 / (design["mem_channels"] * 409.6e9)
    assert (tiles >= roofline * (1 - 1e-9)).all()


@given(designs, st.sampled_from(["links", "mem_channels", "global_buffer_mb", "vector_width"]))
def test_more_of_a_resource_costs_area_and_no_time(design, name):
    before, after = totals(design), totals({**design, name: 2 * design[name]})
    assert (after[:2] <= before[:2] * 1.01).all()
    assert after[2] > before[2]


def test_only_the_tiled_model_charges_for_a_small_sram_or_a_huge_array():
    small, wide = {"sram_kb": 32, "systolic_dim": 32}, {"systolic_dim": 32}
    roofline = Model(tiled=False)
    assert totals(small, roofline)[0] == totals(wide, roofline)[0]
    assert totals(small)[0] > 1.4 * totals(wide)[0]
    huge = {"cores": 1, "sublanes": 1, "systolic_dim": 128, "sram_kb": 32}
    assert totals(huge)[0] > 5 * totals(huge, roofline)[0]


@given(designs)
def test_the_table_of_all_designs_agrees_with_a_single_evaluation(design):
    table = all_designs(Model())
    assert table.values[..., 0].size == 4_741_632
    assert list(table.evaluate(design).values.values()) == pytest.approx(totals(design), rel=1e-12)


def test_the_true_front_dominates_every_better_design_and_has_the_sampled_hypervolume():
    table = all_designs(Model())
    goal = Goal(reference=table.evaluate(A100).values)
    front = goal.points(table.front(goal))
    flat = table.values.reshape(-1, 3) / goal.corner
    better = flat[(flat < 1).all(axis=1)]
    assert all((front <= point).all(axis=1).any() for point in better[::20])
    # No point of the front is dominated by another.
    assert all((front <= point).all(axis=1).sum() == 1 for point in front)
    low = front.min(axis=0)
    samples = np.random.default_rng(0).uniform(low, 1, (20_000, 1, 3))
    share = (front <= samples).all(axis=2).any(axis=1).mean()
    assert table.volume(goal) == pytest.approx(share * np.prod(1 - low), rel=0.03)


@pytest.mark.parametrize("model", [Model(), Model(tiled=False), Model(workload=Workload(tp=1))])
def test_tracing_finds_every_dependency_that_changing_a_parameter_shows(model):
    edges = traced_map(model)
    tested = confirmed_edges(model, dict.fromkeys(edges, frozenset(SIZES)))
    assert tested == confirmed_edges(model, edges)
    assert tested["ttft_s", "links"] == ({"links"} if model.workload.tp > 1 else set())
    assert tested["area_mm2", "sram"] == {"cores", "sram_kb"}
    assert ("sram_kb" in tested["ttft_s", "memory"]) == model.tiled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "core=64"], "the nearest are cores"),
        (["--set", "cores=0"], "cores must be a whole number from 1"),
        (["--set", "cores"], "NAME=VALUE"),
        (["--set", "cores=4", "--set", "cores=8"], "cores is given twice"),
        (["--set", "protect_alus=secded"], "choose from none, duplication"),
        (["--tp", 5], "heads (96) must be a multiple of tp (5)"),
        (["--workload", "gpt3"], "unknown workload"),
    ],
)
def test_a_bad_design_or_workload_is_refused_with_the_reason(options, message):
    result = run("dse", "evaluate", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_evaluate_warns_of_a_design_that_does_not_fit_the_reticle():
    assert "does not fit the reticle" in run("dse", "evaluate", "--set", "cores=256").stdout
    assert "reticle" not in run("dse", "evaluate").stdout


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_no_all_reduce_is_faster_than_a_devices_links(devices):
    workload = dataclasses.replace(Workload(), tp=devices)
    # A layer has two all-reduces, of numbers with two bytes each. An A100 has 12 links of 25 GB/s.
    reduced_bytes = 2 * workload.batch * workload.prompt * workload.width * 2
    least_s = 2 * (devices - 1) / devices * reduced_bytes / (12 * 25e9)
    assert model_parts(Model(workload=workload), A100)["ttft_s"]["links"] >= least_s
