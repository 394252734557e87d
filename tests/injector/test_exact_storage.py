"""Exact mode on caches and register files.

Exact mode picks out the few operands that land in the faulty array, and passes them through a small
circuit that it has derived from the netlist. These tests compare the circuit with simulating the
whole netlist cycle by cycle. They compare the rest with `storage_oracle.py`, which pushes every
value through.
"""

import functools
import itertools
import math

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import stuckat
from exact_rigs import faults_from_every_stage, input_vectors, matmul_of
from rigs import DB, Calling, checkpointed, fault_on, filled, gpt2, on_chip, train, whole_numbers
from storage_oracle import faulty_product, gate_level_array
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.injector.exact import storage, transfer
from stuckat.injector.exact.storage import capacity_of, first_address, simulate_storage
from stuckat.injector.faults import look_up, source_of
from stuckat.injector.hardware import unit_of
from support import netlist_of

SMALLEST = {"register_file_bytes": 128, "cache_bytes": 512}  # Every value meets the faulty array.
NEGATING_CELL = "regfile.69d105.n3063.sa1"  # holds the sign bit of one register at 1
# Faults on ports, each with what it does to a load's patterns, written out without any gates.
PORT_FAULTS = {
    ("regfile", "wdata", 31, 1): lambda load: load | 1 << 31,
    ("regfile", "wdata", 30, 1): lambda load: load | 1 << 30,  # makes huge values, Inf and NaN
    ("regfile", "raddr", 2, 0): lambda load: load[np.arange(32) & ~4],
    ("cache", "wdata", 31, 1): lambda load: load | (np.arange(256) % 4 == 1) << 15,
    ("cache", "wdata", 6, 0): lambda load: load & ~((np.arange(256) % 4 == 0) << 6),
}


@functools.cache  # Looking up an ID that has no signature is slow.
def unit_with(identifier):
    return unit_of(*source_of(look_up(identifier, DB, "exact")))


def errors_in(shape, results):
    """Spread `simulate_storage`'s errors over an array of the output's shape."""
    errors = np.zeros(shape)
    if results is not None:
        assert len(set(zip(*results.elements, strict=True))) == results.elements.shape[1]
        errors[*results.elements] = results.errors()
    return errors


def assert_matches_oracle(identifier, array, a, b, chip, core=0, key=""):
    """Compare exact mode with the oracle on `a @ b`, and return how many outputs are wrong."""
    unit, healthy = unit_with(identifier), (a.double() @ b.double()).numpy()
    address = first_address(key, b.shape[2], b.shape[1], capacity_of(unit, chip))
    expected = faulty_product(a, b, identifier.split(".")[0], array, chip, core, address)
    results = simulate_storage(unit, matmul_of(a, b), chip, (core, 0, 0), key=key)
    errors = errors_in(healthy.shape, results)
    np.testing.assert_allclose(healthy + errors, expected, rtol=1e-9, atol=1e-11)
    return np.count_nonzero(errors)


@st.composite
def cases(draw):
    """Draw a fault, a chip and a matmul, with tiles both longer and shorter than the storage."""
    sizes = [draw(st.integers(1, most)) for most in (3, 5, 5)]
    capacities = {
        name: least + draw(st.sampled_from([0, 4, 128, 1000])) for name, least in SMALLEST.items()
    }
    batch, m, n, k = (draw(st.integers(1, most)) for most in (2, 11, 11, 70))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    a, b = (torch.randn(batch, size, k, generator=generator) for size in (m, n))
    a, b = (side.mT.contiguous().mT if draw(st.booleans()) else side for side in (a, b))
    return draw(st.sampled_from(list(PORT_FAULTS))), a, b.mT, stuckat.Chip(*sizes, **capacities)


@settings(max_examples=60)
@given(cases(), st.integers(0, 2), st.sampled_from("abc"))
def test_the_errors_are_those_of_pushing_every_value_through(case, core, key):
    fault, a, b, chip = case
    assert_matches_oracle(fault_on(*fault), PORT_FAULTS[fault], a, b, chip, core % chip.cores, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_operands_of_every_format_match_the_oracle(dtype):
    generator, fault = torch.Generator().manual_seed(0), ("cache", "wdata", 6, 0)
    a, b = torch.randn(2, 2, 21, 21, generator=generator, dtype=torch.float64).to(dtype)
    chip = stuckat.Chip(2, 8, 4, cache_bytes=700)
    assert assert_matches_oracle(fault_on(*fault), PORT_FAULTS[fault], a, b.mT, chip) > 50


@pytest.mark.slow
@pytest.mark.parametrize("chip", [stuckat.Chip(), stuckat.Chip.h100(), stuckat.Chip.a100()])
@pytest.mark.parametrize("fault", [("regfile", "raddr", 2, 0), ("cache", "wdata", 31, 1)])
def test_chips_with_real_capacities_match_the_oracle(chip, fault):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 1, 120 if chip.cores == 1 else 288, 576, generator=generator)
    assert assert_matches_oracle(fault_on(*fault), PORT_FAULTS[fault], a, b.mT, chip)


@pytest.mark.slow
def test_operands_come_back_from_a_faulty_register_file_as_they_do_in_a_naive_simulator():
    netlist, chip = netlist_of("regfile"), stuckat.Chip(1, 2, 2, register_file_bytes=160)
    a, b, exposed = whole_numbers(1, 2, 10), whole_numbers(1, 10, 2, seed=1), 0
    for row in faults_from_every_stage("regfile", 5):
        array = gate_level_array(netlist, fault_of(row["id"]))
        exposed += bool(assert_matches_oracle(row["id"], array, a, b, chip))
    assert exposed >= 2


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["cache", "cache_secded"])
def test_a_cache_gives_back_what_the_fast_engine_does(unit):
    netlist, exposed = netlist_of(unit), 0
    written = np.random.default_rng(0).integers(0, 2**16, (300, 256), np.uint16)
    # The cache has 64 lines of four values. 64 cycles fill them, and 64 more read them back.
    line, engine = np.arange(128) % 64, FastEngine(netlist)
    signatures = DB.signatures.filter(
        (pc.field("unit") == unit) & (pc.field("wrong") > 0)
    ).to_pandas()
    for identifier in signatures.groupby("stage")["id"].first()[::2]:
        cache, actual = unit_with(identifier), written.copy()
        if len(cache.reached):
            actual[:, cache.reached] = cache.read_back(written[:, cache.sources], threads=2)
        for load in (
            255,
            299,
        ):  # the last lane of a full group of loads, and one of a partial group
            bits = input_vectors(
                netlist,
                128,
                wdata=written[load].view(np.uint64)[line],
                set=line % 16,
                tag=line // 16,
                victim=line // 16,
            )
            (outputs,) = engine.simulate([bits], fault_of(identifier))
            expected = to_words(outputs[64:, :64])
            assert np.array_equal(actual[load].view(np.uint64), expected), identifier
        exposed += not np.array_equal(actual, written)
    assert exposed >= 3


def share_of_negated_operands(identifier, chip, m, n, k, keys):
    """Multiply matrices of ones, where each negated factor lowers an output by 2."""
    matmul, unit = matmul_of(torch.ones(m, k), torch.ones(k, n)), unit_with(identifier)
    results = [simulate_storage(unit, matmul, chip, (0, 0, 0), key=str(key)) for key in range(keys)]
    negated = sum(-result.errors().sum() / 2 for result in results if result)
    return negated / (keys * 2 * m * n * k)


@pytest.mark.parametrize(
    ("fault", "chip", "share"),
    [
        (NEGATING_CELL, stuckat.Chip(), 1 / 16384),
        (NEGATING_CELL, stuckat.Chip(register_file_bytes=4096), 1 / 1024),
        (NEGATING_CELL, stuckat.Chip.h100(), 1 / (132 * 65536)),  # an H100's registers, in all
        (fault_on("regfile", "wdata", 31, 1), stuckat.Chip(), 32 / 16384),
        (fault_on("cache", "wdata", 31, 1), stuckat.Chip.h100(), 64 / (132 * 131072)),
        (fault_on("cache", "wdata", 31, 1), stuckat.Chip.a100(), 64 / (108 * 98304)),
    ],
)
def test_a_fault_meets_the_share_of_the_operands_that_its_cells_have_of_the_storage(
    fault, chip, share
):
    found = share_of_negated_operands(fault, chip, 528, 864, 577, keys=30)
    assert found == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize("shape", [(1, 16, 64), (16, 16, 8), (3, 5, 40)])
def test_a_matmul_that_fills_little_of_the_storage_meets_the_same_share_on_average(shape):
    chip = stuckat.Chip(register_file_bytes=12000)
    found = share_of_negated_operands(NEGATING_CELL, chip, *shape, keys=4000)
    assert found == pytest.approx(1 / 3000, rel=0.15)


def assert_same_results(found, expected):
    np.testing.assert_array_equal(found.elements, expected.elements)
    np.testing.assert_array_equal(found.sums, expected.sums)


@pytest.mark.parametrize("fault", [("regfile", "raddr", 2, 0), ("cache", "wdata", 31, 1)])
@pytest.mark.parametrize("core", [0, 4])
def test_the_parts_of_a_matmul_together_give_the_results_of_the_whole(fault, core):
    unit, chip = (
        unit_with(fault_on(*fault)),
        stuckat.Chip(5, 8, 4, register_file_bytes=900, cache_bytes=900),
    )
    a, b = whole_numbers(3, 37, 19), whole_numbers(3, 19, 14, seed=1)
    whole = errors_in((3, 37, 14), simulate_storage(unit, matmul_of(a, b), chip, (core, 0, 0)))
    assert whole.any()
    for matrix, (top, end) in itertools.product(range(3), [(0, 8), (8, 32), (32, 37)]):
        part, first_tile = matmul_of(a[matrix, top:end], b[matrix]), (matrix * 5 + top // 8) * 4
        results = simulate_storage(unit, part, chip, (core, 0, 0), first_tile)
        assert np.array_equal(errors_in((1, end - top, 14), results)[0], whole[matrix, top:end])


@pytest.mark.parametrize("change", ["gathered", "short runs", "threads"])
@pytest.mark.parametrize("fault", [("regfile", "raddr", 2, 0), ("cache", "wdata", 31, 1)])
def test_the_results_do_not_depend_on_how_the_work_is_done(fault, change, monkeypatch):
    unit, chip = (
        unit_with(fault_on(*fault)),
        stuckat.Chip(2, 8, 4, register_file_bytes=400, cache_bytes=900),
    )
    a, b = torch.randn(2, 3, 70, 37, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = simulate_storage(unit, matmul_of(a, b.mT), chip, (1, 0, 0))
    if change == "gathered":
        monkeypatch.setattr(storage, "is_readable", lambda matmul: False)
    elif change == "short runs":
        monkeypatch.setattr(storage, "_VALUES_AT_ONCE", 1000)
    else:
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same_results(simulate_storage(unit, matmul_of(a, b.mT), chip, (1, 0, 0)), expected)


@pytest.mark.parametrize(
    ("layer", "shape", "waits"),
    [(nn.Linear(40, 30), (50, 40), 3), (nn.Conv1d(6, 8, 3, padding=1), (4, 6, 20), 4)],
)
def test_a_matmul_on_another_device_moves_few_values_once_and_gives_the_same_bits(
    layer, shape, waits, monkeypatch
):
    """The CPU stands in for a GPU. A convolution's input gradient needs a second transfer."""
    layer, x = filled(layer), whole_numbers(*shape).abs().add(1).requires_grad_()
    outcomes, moved, fetch = [], [], transfer.fetch
    chip = stuckat.Chip(2, 8, 4, register_file_bytes=2000)

    def counting_fetch(tensors):
        moved.append(sum(tensor.numel() for tensor in tensors))
        return fetch(tensors)

    for is_remote in (False, True):
        if is_remote:
            monkeypatch.setattr(transfer, "is_local", lambda tensor: False)
            monkeypatch.setattr(transfer, "fetch", counting_fetch)
        with stuckat.inject(layer, NEGATING_CELL, chip=chip) as run:
            y = layer(x)
            tensors = (y, *torch.autograd.grad(y, [x, layer.weight], y.detach().abs()))
        outcomes.append(([tensor.tolist() for tensor in tensors], run.events.to_pylist()))
    assert outcomes[0] == outcomes[1]
    assert [row["outcome"] for row in outcomes[0][1]] == ["hit"] * 3
    assert len(moved) == waits
    assert 0 < max(moved) < x.numel() / 3


def test_errors_are_added_to_the_bias_and_reach_a_convolutions_patches():
    """With the smallest register file, a sign bit that is stuck at 0 reaches every operand."""
    options = {"fault": fault_on("regfile", "wdata", 31, 0), "chip": stuckat.Chip(**SMALLEST)}
    layer, x = filled(nn.Conv2d(4, 6, 3, padding=1, groups=2)), whole_numbers(2, 4, 5, 5)
    with stuckat.inject(layer, **options):
        found = layer(x)
    expected = functional.conv2d(x.abs(), layer.weight.abs(), layer.bias, padding=1, groups=2)
    assert torch.equal(found, expected)


def test_an_output_that_is_not_finite_without_the_fault_keeps_its_value():
    a, b = torch.tensor([[math.inf, -1], [math.nan, -1], [1, -1]]), torch.ones(2, 1)
    fault, chip = fault_on("regfile", "wdata", 31, 0), stuckat.Chip(**SMALLEST)
    found, _ = on_chip(torch.mm, fault, a, b, chip=chip)
    torch.testing.assert_close(found, torch.tensor([[math.inf], [math.nan], [2]]), equal_nan=True)


def test_matched_mode_flips_one_bit_of_each_sum_that_exact_mode_gets_wrong():
    a, b = torch.rand(2, 64, 64, generator=torch.Generator().manual_seed(0)).add(1).mul(8).floor()
    fault, chip = DB.signature(NEGATING_CELL), stuckat.Chip(register_file_bytes=4000)
    exact, _ = on_chip(torch.mm, fault, a, b, chip=chip)
    matched, _ = on_chip(torch.mm, fault, a, b, chip=chip, mode="matched", profile="flip")
    flipped = (matched.view(torch.int32) ^ (a @ b).view(torch.int32)).numpy().view(np.uint32)
    is_wrong = (exact != a @ b).numpy()
    assert np.array_equal(flipped != 0, is_wrong)
    # The change is added to torch's value, so a flip that gives a tiny number loses its low bits.
    is_exact = (matched != 0).numpy() & is_wrong
    assert is_exact.sum() > 100
    assert np.mean(np.bitwise_count(flipped[is_exact]) == 1) > 0.9


@pytest.mark.slow
def test_a_fault_that_the_code_corrects_leaves_training_bit_identical():
    cells = DB.signatures.filter(
        (pc.field("unit") == "cache_secded") & (pc.field("stage") == "data_cells")
    )
    with pytest.warns(UserWarning, match="changed nothing"):
        losses, events, weights = train(cells["id"][0].as_py(), chip=stuckat.Chip(**SMALLEST))
    assert (losses, weights) == train()[::2]
    assert set(events["outcome"].to_pylist()) == {"masked"}


def test_a_run_whose_values_never_reach_the_faulty_array_is_told_so():
    chip = stuckat.Chip(register_file_bytes=1 << 30)
    with pytest.warns(UserWarning, match="REACHED NOTHING.*smaller register_file_bytes"):
        _, events = on_chip(torch.mm, NEGATING_CELL, torch.ones(2, 2), torch.ones(2, 2), chip=chip)
    assert events["outcome"].to_pylist() == ["not_reached"]


def test_a_fault_that_shows_only_when_a_value_is_overwritten_is_replayed_by_default():
    fault, ones = DB.signature("regfile.69d105.n3253.sa1"), torch.ones(16, 16)  # a stuck hold line
    assert fault["wrong"]
    assert [stuckat.FaultSite(one).mode for one in (fault, NEGATING_CELL)] == ["replay", "exact"]
    with pytest.warns(UserWarning, match="changed nothing.*overwriting.*mode='replay'"):
        on_chip(torch.mm, fault, ones, ones, chip=stuckat.Chip(**SMALLEST))


def outcomes_of_small_matmuls(steps, **options):
    """Run a matmul that fills a quarter of the register file, once in each step."""
    model, x = Calling(torch.mm), torch.ones(16, 128)
    with stuckat.inject(model, NEGATING_CELL, **options) as run:
        for _ in range(steps):
            model(x, x.T)
    return run.events["outcome"].to_pylist()


def test_a_small_matmul_meets_the_cell_in_its_share_of_the_steps_which_the_seed_decides():
    outcomes = outcomes_of_small_matmuls(400)
    assert outcomes.count("hit") == pytest.approx(100, abs=25)
    assert outcomes_of_small_matmuls(40, first_step=360) == outcomes[360:]
    assert outcomes_of_small_matmuls(40, seed=1) != outcomes[:40]


@pytest.mark.slow
def test_a_recomputed_forward_pass_meets_the_same_cells():
    options = {"chip": stuckat.Chip(register_file_bytes=1024), "steps": range(2)}
    losses, events, weights = train(NEGATING_CELL, **options)
    assert "hit" in events["outcome"].to_pylist()
    assert train(NEGATING_CELL, model=checkpointed(gpt2()), **options)[::2] == (losses, weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*REACHED NOTHING")  # The model's own matmul is too small.
def test_the_probe_finds_a_cell_of_an_h100_in_some_steps_and_not_in_others():
    """A probe gives a core 62 tiles of 384 values, so each of 16,384 registers holds one or two.

    The fault changes a negative value, which 45% are. Every second step has a second probe.
    """
    held = 62 * 384 / 16384
    missed = (2 - held) * 0.55 + (held - 1) * 0.55**2
    model, alarms = nn.Linear(2, 2), []
    with (
        stuckat.detect.watch(model, detectors=["probe"], on_alarm=alarms.append),
        stuckat.inject(model, NEGATING_CELL, chip=stuckat.Chip.h100(), place=(300, 0, 0)),
    ):
        for _ in range(200):
            model(torch.ones(1, 2))
    assert len(alarms) == pytest.approx(200 * (1 - (missed + missed**2) / 2), abs=20)


def test_the_events_tell_chips_with_different_capacities_apart():
    ones, chip = torch.ones(16, 16), stuckat.Chip(register_file_bytes=128)
    _, events = on_chip(torch.mm, NEGATING_CELL, ones, ones, chip=chip)
    assert events["chip"].to_pylist() == ["1x16x16,register_file_bytes=128"]
