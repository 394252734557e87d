"""The probe: it reaches every unit of any chip, and a healthy device always passes it.

Its reach is compared with a plain count of the units that dealing out the tiles uses, and with
stuck gates on simulated chips. `NEGATING` is a stuck gate that makes a unit's sums negative.
"""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import stuckat
from stuckat.detect import watch
from stuckat.detect.checks import probe as probing
from stuckat.detect.checks.budget import DEFAULT_UNITS
from stuckat.detect.checks.reach import shapes_that_reach
from studies import EXPLODING, NEGATING

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
for_each_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


def score(dtype, shape=(26, 32), seed=0, device="cpu"):
    outcome = probing.probe(
        dtype, torch.device(device), shape, seed, (0, 0), probing.ResultMemory()
    )
    return float(outcome.score)


def cores_with_a_whole_tile(shape, cores, rows, cols):
    """Deal a matmul's tiles to the cores one by one, and mark each core that gets a whole one."""
    height, width = shape
    bottoms, rights = np.meshgrid(
        np.arange(0, height, rows) + rows, np.arange(0, width, cols) + cols, indexing="ij"
    )
    whole_tiles = np.flatnonzero((bottoms <= height) & (rights <= width))
    return np.bincount(whole_tiles % cores, minlength=cores) > 0


@st.composite
def chips(draw):
    """Draw a limit on the units, and a chip within it whose cores often divide into rows evenly."""
    units = draw(st.sampled_from([1, 100, 5000, 16896, DEFAULT_UNITS]))
    rows = draw(st.integers(1, min(1024, units)))
    cols = draw(st.integers(1, min(1024, units // rows)))
    most, tiles_in_a_row = units // (rows * cols), 1
    for _, width in shapes_that_reach(units)[: draw(st.integers(0, 4))]:
        if (multiple := np.lcm(tiles_in_a_row, -(-width // cols))) <= most:
            tiles_in_a_row = int(multiple)
    return units, most // tiles_in_a_row * tiles_in_a_row, rows, cols


@given(chips())
@example((DEFAULT_UNITS, DEFAULT_UNITS, 1, 1))
@example((DEFAULT_UNITS, 170, 1, 1000))
@example((DEFAULT_UNITS, 1, 1024, 256))
def test_the_shapes_give_every_core_of_any_chip_a_whole_tile(chip):
    units, *layout = chip
    used = [cores_with_a_whole_tile(shape, *layout) for shape in shapes_that_reach(units)]
    assert np.any(used, axis=0).all()


def test_the_main_shape_alone_is_enough_if_the_width_of_a_tile_is_a_power_of_two():
    main = shapes_that_reach(DEFAULT_UNITS)[0]
    for rows in (3, 8, 100, 128, 513, 1024):
        for cols in 2 ** np.arange(11):
            if cores := DEFAULT_UNITS // (rows * cols):
                assert cores_with_a_whole_tile(main, cores, rows, cols).all()
    assert not cores_with_a_whole_tile(main, 170, 1, 1000).all()


def first_alarm_step(layout, steps=8, **options):
    """Put a fault into a chip's very last unit, and return the step of the probe's first alarm."""
    model = nn.Linear(2, 2)
    place = tuple(size - 1 for size in layout)
    with (
        watch(model, None, "probe", on_alarm=id, **options) as monitor,
        stuckat.inject(model, NEGATING, chip=stuckat.Chip(*layout), place=place),
    ):
        for _ in range(steps):
            model(torch.ones(2))
    return monitor.alarms[0].step if monitor.alarms else None


@pytest.mark.filterwarnings("ignore:the fault")
@pytest.mark.parametrize(
    "layout", [(528, 8, 4), (432, 16, 16), (8, 128, 128), (4, 256, 256), (1, 1024, 256)], ids=str
)
def test_a_fault_in_the_last_unit_of_a_large_chip_is_found_at_once(layout):
    assert first_alarm_step(layout, steps=2) is not None


@pytest.mark.filterwarnings("ignore:the fault")
def test_a_core_that_the_main_shape_misses_is_reached_by_a_later_one():
    assert first_alarm_step((170, 1, 1000)) in (3, 5, 7)


@pytest.mark.filterwarnings("ignore:the fault")
def test_units_sets_the_size_of_the_chips_that_are_reached():
    assert first_alarm_step((2048, 32, 32), steps=2) is None
    assert first_alarm_step((2048, 32, 32), steps=2, units=2048 * 32 * 32) is not None


@for_each_dtype
@given(seed=st.integers(0, 2**32), shape=st.tuples(st.integers(1, 60), st.integers(1, 300)))
def test_a_healthy_cpu_passes(dtype, seed, shape):
    assert score(dtype, shape, seed) <= 1


@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
@pytest.mark.parametrize("order", [1, -1])
def test_a_device_that_truncates_every_sum_and_flushes_tiny_results_passes(
    dtype, order, monkeypatch
):
    def truncated(values, kind):
        near = values.to(kind)
        return torch.where(near.abs() > values.abs(), near.nextafter(torch.zeros_like(near)), near)

    def multiply(a, b, out):
        total = torch.zeros(out.shape)
        for k in range(a.shape[1])[::order]:
            total = truncated(
                total.double() + a[:, k, None].double() * b[k].double(), torch.float32
            )
        return truncated(total * (total.abs() >= torch.finfo(dtype).tiny), dtype)

    monkeypatch.setattr(torch, "mm", multiply)
    assert 0.02 < max(score(dtype, seed=seed) for seed in range(20)) <= 1


@for_each_dtype
@pytest.mark.parametrize("where", [(0, 0), (38, 299), (14, 22)])
@pytest.mark.parametrize("error", [1e6, -1e6, torch.nan])
def test_one_wrong_output_is_found_wherever_it_is(dtype, where, error, monkeypatch):
    multiply = torch.mm

    def wrong(a, b, out):
        multiply(a, b, out=out)[where] += error
        return out

    monkeypatch.setattr(torch, "mm", wrong)
    assert score(dtype, (39, 300)) > 1


def test_cancelling_terms_reveal_an_error_far_below_the_precision_of_bf16(monkeypatch):
    def wrong(a, b, out):
        a, b = a.double(), b.double()
        return (a @ b + 2.0**-14 * (a.abs() @ b.abs())).bfloat16()

    monkeypatch.setattr(torch, "mm", wrong)
    assert min(score(torch.bfloat16, seed=seed) for seed in range(10)) > 10


@pytest.mark.cuda
@for_each_dtype
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_a_healthy_gpu_passes(dtype, precision):
    torch.set_float32_matmul_precision(precision)
    try:
        for seed, shape in enumerate([*shapes_that_reach(DEFAULT_UNITS), (8192, 1024)] * 10):
            assert score(dtype, shape, seed, "cuda") <= 1
    finally:
        torch.set_float32_matmul_precision("highest")


def probed_at_a_nan(duty, nan_steps, *, scaler=None, seed=0):
    """Train with NaN gradients in some steps. Return the alarms, and the probes in each step."""
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=bool(scaler))
    scaler, counts = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    fault = {"chip": stuckat.Chip(1, 1, 1), "duty": duty or 1, "rate": float(bool(duty))}
    with (
        warnings.catch_warnings(action="ignore"),  # The model's own matmuls are never hit.
        mock.patch("stuckat.detect.checks.schedule.probe", wraps=probing.probe) as counted,
        watch(model, optimizer, "probe", on_alarm=id, units=64) as monitor,
        stuckat.inject(model, EXPLODING, optimizer=optimizer, seed=seed, **fault),
    ):
        for step in range(3):
            counted.reset_mock()
            optimizer.zero_grad()
            loss = model(torch.ones(1, 4)).sum() * (torch.nan if step in nan_steps else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            counts.append(counted.call_count)
    return [(alarm.detector, alarm.step) for alarm in monitor.alarms], counts


def test_a_marginal_fault_that_the_usual_probes_miss_is_found_at_a_nan():
    def found(nan_steps):
        runs = (probed_at_a_nan(5e-6, nan_steps, seed=seed)[0] for seed in range(6))
        return sum(("probe", 2) in alarms for alarms in runs)

    assert found([]) < 3 < found([2])


def test_a_nan_on_healthy_hardware_is_no_alarm_and_repeats_the_probe_only_once():
    alarms, counts = probed_at_a_nan(None, [1, 2])
    assert alarms == []
    assert max(counts[0], counts[2]) <= 2 < 16 < counts[1]


def test_an_overflow_that_a_loss_scaler_skips_does_not_repeat_the_probe():
    assert max(probed_at_a_nan(None, [1], scaler=torch.amp.GradScaler("cpu"))[1]) <= 2
