"""The GPU model, against measured A100s, LLMCompass, and bounds that are worked out by hand."""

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

designs = st.fixed_dictionaries({name: st.sampled_from(own) for name, own in SIZES.items()})
A, B = (24, 64, 4, 32, 16, 128, 40, 6), (18, 96, 4, 32, 16, 128, 40, 6)


def totals(design, model=None):
    parts = model_parts(model or Model(), {**A100, **design})
    return np.array([sum(own.values()) for own in parts.values()])


def rows_in(name):
    return list(csv.DictReader((outside_data("gpu") / name).read_text().splitlines()))


def test_the_constants_are_a_fit_to_the_operators_alone():
    timed = fit_gpu.read_timed(outside_data("gpu") / "a100_operators.csv")
    fitted, ours = (dataclasses.asdict(each) for each in (fit_gpu.fit(timed), Fitted()))
    assert ours == pytest.approx(fitted, rel=0.01)


def test_the_layer_that_was_not_fitted_is_predicted():
    found = json.loads(run("dse", "evaluate", "--tp", 4, "--json").stdout)
    for key, phase, within in (("ttft_s", "prefill", 0.05), ("tpot_s", "decode", 0.1)):
        rows = [row for row in rows_in("a100_gpt3_layer.csv") if phase in row["operator"]]
        assert found[key] == pytest.approx(sum(float(row["seconds"]) for row in rows), rel=within)
    assert found["area_mm2"] == pytest.approx(700.4, rel=0.002)


def test_llmcompass_is_never_far():
    for row in rows_in("llmcompass_predictions.csv"):
        model = Model(workload=Workload(tp=int(row["tp"])))
        ratios = totals({name: int(row[name]) for name in SIZES}, model)
        ratios /= [float(row[key]) for key in ("ttft_s", "tpot_s", "area_mm2")]
        assert np.abs(np.log(ratios)).max() < np.log(1.2), row["design"]


@pytest.mark.parametrize("sizes", [A, B])
def test_luminas_designs_beat_the_a100(sizes):
    assert (totals(dict(zip(SIZES, sizes, strict=True))) < totals({})).all()


def test_the_full_die_has_its_published_area():
    full = {"cores": 128, "global_buffer_mb": 48, "mem_channels": 6}
    assert totals(full)[2] == pytest.approx(826.8, rel=0.002)


@given(designs)
def test_no_design_outruns_its_peak_rates_or_its_roofline(design):
    tiles, roofline = totals(design), totals(design, Model(tiled=False))
    weights = 12 * 12288**2 / 8
    elements = design["cores"] * design["sublanes"] * design["systolic_dim"] ** 2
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
    plain = Model(tiled=False)
    assert totals(small, plain)[0] == totals(wide, plain)[0]
    assert totals(small)[0] > 1.4 * totals(wide)[0]
    huge = {"cores": 1, "sublanes": 1, "systolic_dim": 128, "sram_kb": 32}
    assert totals(huge)[0] > 5 * totals(huge, plain)[0]


@given(designs)
def test_all_designs_at_once_give_what_each_gives_alone(design):
    whole = all_designs(Model())
    assert whole.values[..., 0].size == 4_741_632
    assert list(whole.evaluate(design).values.values()) == pytest.approx(totals(design), rel=1e-12)


def test_the_true_front_dominates_every_better_design_and_none_of_its_own():
    whole = all_designs(Model())
    goal = Goal(reference=whole.evaluate(A100).values)
    front = goal.points(whole.front(goal))
    flat = whole.values.reshape(-1, 3) / goal.corner
    assert all((front <= each).all(axis=1).any() for each in flat[(flat < 1).all(axis=1)][::20])
    assert all((front <= each).all(axis=1).sum() == 1 for each in front)
    samples = np.random.default_rng(0).uniform(low := front.min(axis=0), 1, (20_000, 1, 3))
    share = (front <= samples).all(axis=2).any(axis=1).mean()
    assert whole.volume(goal) == pytest.approx(share * np.prod(1 - low), rel=0.03)


@pytest.mark.parametrize("model", [Model(), Model(tiled=False), Model(workload=Workload(tp=1))])
def test_tracing_misses_no_edge_that_a_perturbation_finds(model):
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
def test_bad_input_is_named(options, message):
    result = run("dse", "evaluate", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_design_past_the_reticle_says_so():
    assert "does not fit the reticle" in run("dse", "evaluate", "--set", "cores=256").stdout
    assert "reticle" not in run("dse", "evaluate").stdout


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_no_all_reduce_is_faster_than_a_devices_links(devices):
    workload = dataclasses.replace(Workload(), tp=devices)
    reduced = 2 * workload.batch * workload.prompt * workload.width * 2  # bytes, in two of them
    least = 2 * (devices - 1) / devices * reduced / (12 * 25e9)
    assert model_parts(Model(workload=workload), A100)["ttft_s"]["links"] >= least
