"""The input vectors (the stimulus) that each family of units gets.

They come from a *trace*: recorded *tiles* of matmul operands, each with 4 rows of A and 4 columns
of B over 64 indices of the inner dimension. Each unit is simulated on its stimulus, and its inputs
and outputs are compared with the trace's operands and with NumPy's arithmetic.
"""

import numpy as np
import pytest
import torch

import stuckat
from stuckat.core.formats import FORMATS
from stuckat.core.trace import read_trace
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.stimulus.selection import BUNDLED_TRACE, make_stimulus
from stuckat.gates.netlist.faults import FaultList, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import split_ports, to_words
from stuckat.gates.simulate.fast import FastEngine
from support import make_netlist, netlist_of, run, stimulus_for, user_revision

TILES = read_trace(BUNDLED_TRACE).tiles
TILE_CYCLES = 76  # an array takes a tile's 64 products, and then pauses for 12 cycles


def port_values(ports, bits):
    """Return each port's values: floats if it holds one number, and otherwise integers."""
    return {
        port.name: FORMATS[port.format].decode(to_words(port_bits))
        if port.format and FORMATS[port.format].width == port.width
        else to_words(port_bits)
        for port, port_bits in split_ports(ports, bits)
    }


def simulate(unit, **options):
    """Run a unit on its stimulus, and return the values on its inputs and on its outputs."""
    netlist = netlist_of(unit)
    bits = np.vstack(list(stimulus_for(unit, **options).chunks()))
    (outputs,) = FastEngine(netlist).simulate([bits])
    return port_values(netlist.inputs, bits), port_values(netlist.outputs, outputs)


@pytest.mark.parametrize(
    ("unit", "steps", "tolerance"), [("fma_fp32", 64, 1e-5), ("tensor_h100_bf16", 4, 0.02)]
)
def test_each_addend_is_the_sum_that_the_vector_before_it_gives(unit, steps, tolerance):
    """`steps` is how many vectors the unit takes for one dot product of length 64."""
    inputs, outputs = simulate(unit)
    c, y = inputs["c"].reshape(-1, steps), outputs["y"].reshape(-1, steps)
    assert (
        np.abs(y[:, :-1] - c[:, 1:]).max(axis=1) <= tolerance * np.abs(y).max(axis=1)
    ).mean() > 0.99
    assert np.array_equal(c[:4, 0], TILES.c[range(4), 0, range(4)])


def test_an_array_shows_each_tiles_product_at_the_end_of_its_pause():
    _, outputs = simulate("systolic_bf16", file=BUNDLED_TRACE, vectors=TILE_CYCLES * 5)
    shown = np.stack([outputs[f"y{column}"] for column in range(4)], axis=1).reshape(
        5, TILE_CYCLES, 4
    )
    a, b = (torch.tensor(operand[:5]).bfloat16().double().numpy() for operand in (TILES.a, TILES.b))
    assert (np.abs(shown[:, -4:] - a @ b) <= 1e-5 * (np.abs(a) @ np.abs(b))).all()


def test_an_arrays_severity_is_its_worst_finished_result_over_the_tiles_rms():
    netlist = netlist_of("systolic_e5m2")
    stimulus = stimulus_for("systolic_e5m2", vectors=TILE_CYCLES * 3)
    engine, fault_list = FastEngine(netlist), FaultList(netlist)
    chosen = np.arange(0, len(fault_list.collapsed), 7001)

    def finished_sums(fault):
        outputs = port_values(netlist.outputs, next(engine.simulate(stimulus.chunks(), fault)))
        return (
            np.stack(list(outputs.values()), axis=1)
            .reshape(3, TILE_CYCLES, 4)[:, -4:]
            .reshape(3, 16)
        )

    golden = finished_sums(None)
    rms = np.sqrt((golden**2).mean(axis=1))
    rows = run_campaign(engine, fault_list, chosen, stimulus, seed=0, jobs=1)[0].to_pylist()
    for row in rows:
        errors = np.abs(finished_sums(fault_of(row["id"])) - golden).T / rms
        worst = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()
        assert row["severity"] == pytest.approx(worst)
    assert len({row["severity"] for row in rows}) > 3


def test_the_caches_traffic_is_that_of_one_consistent_memory():
    inputs, outputs = simulate("cache")
    assert np.array_equal(outputs["rdata"], inputs["wdata"])
    assert 0.7 < outputs["hit"].mean() < 0.8
    assert len(set(zip(inputs["set"], inputs["victim"], strict=True))) == 64


@pytest.mark.parametrize("unit", ["fma_fp16", "fma_e4m3", "fma_e5m2", "tensor_h100_e4m3"])
def test_scaling_keeps_operands_within_a_narrow_formats_range(unit):
    inputs, outputs = simulate(unit)
    b = inputs.get("b", inputs.get("b0"))
    assert (b == 0).mean() < 0.1
    assert np.isfinite(outputs["y"]).mean() > 0.99


@pytest.mark.slow
def test_a_users_own_trace_drives_every_family_and_is_named_in_the_database(tmp_path):
    model = torch.nn.Linear(20, 3)  # every inner dimension is shorter than a tile
    with stuckat.record(model, tmp_path / "mine.arrow", tiles=40, description="a small layer"):
        model(torch.rand(9, 20, requires_grad=True) + 1).square().sum().backward()
    units = ["fma_fp32", "tensor_h100_e5m2", "systolic_e5m2", "cache", "regfile"]
    options = ["--sample", 20, "--no-confirm", "--stimulus", tmp_path / "mine.arrow"]
    assert run("extract", *units, *options, "--out", tmp_path / "db").exit_code == 0
    stored = stuckat.open_db(tmp_path / "db").units
    assert all(
        "mine.arrow" in origin and "a small layer" in origin
        for origin in stored["stimulus"].to_pylist()
    )
    inputs, _ = simulate("fma_fp32", file=tmp_path / "mine.arrow")
    # Each tile gives 4 x 4 dot products.
    assert len(inputs["a"]) == 16 * read_trace(tmp_path / "mine.arrow").tiles.length.sum()
    assert (inputs["a"] * inputs["b"] != 0).all()  # the tiles' padding is left out


def test_random_stimulus_follows_the_seed_and_grows_by_appending():
    short, long, other = (
        simulate("fma_bf16", vectors=vectors, seed=seed)[0]["a"]
        for vectors, seed in ((100, 1), (5000, 1), (100, 2))
    )
    assert np.array_equal(short, long[:100])
    assert not np.array_equal(short, other)


@pytest.mark.parametrize("vectors", [None, 500])
@pytest.mark.parametrize("products", [3, 48, 100, 300])
def test_every_operand_of_a_users_dot_product_gets_values_of_its_own(products, vectors):
    width = 8 * products
    ports = [
        Port(
            name=role,
            nets=tuple(range(index * width, (index + 1) * width)),
            role=role,
            format="e4m3",
        )
        for index, role in enumerate("ab")
    ]
    result = Port(name="y", nets=tuple(range(8)), role="result", format="e4m3")
    netlist = make_netlist(2 * width, [], [], input_ports=tuple(ports), output_ports=(result,))
    bits = next(make_stimulus(user_revision(netlist), vectors=vectors).chunks())
    numbers = np.packbits(bits, axis=1, bitorder="little") & 0x7F
    assert (numbers != 0).mean(axis=0).min() > 0.7
    assert len(np.unique(numbers, axis=1).T) == 2 * products
