"""`stuckat simulate` with transition, transient and marginal faults, against a naive simulator."""

import dataclasses

import numpy as np
import pytest

from stuckat.cli.simulate import _acting_cycles
from stuckat.core import seeds
from stuckat.gates.netlist.bench import read_bench
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import BLOCK
from support import naive_outputs, random_bits, run

DESIGNS = {
    "logic": "INPUT(a)\nINPUT(b)\nOUTPUT(y)\nd = XOR(a, b)\ny = NOT(d)\n",
    "clocked": "INPUT(a)\nINPUT(b)\nOUTPUT(y)\nq = DFF(d)\nd = XOR(a, q)\ny = XOR(b, q)\n",
}
BITS = random_bits(0, BLOCK + 100, 2)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in DESIGNS.items():
        (tmp_path / f"{name}.bench").write_text(text)
    np.savetxt("in.csv", BITS, "%d", ",", header="a,b", comments="")


def _fault_on_d(tmp_path, design, suffix):
    netlist = read_bench(tmp_path / f"{design}.bench")
    # The command gives the output a role, which is part of the revision.
    outputs = tuple(dataclasses.replace(port, role="data") for port in netlist.outputs)
    netlist = dataclasses.replace(netlist, outputs=outputs)
    return netlist, f"{netlist.name}.n{netlist.names.index('d')}.{suffix}"


def _outputs(design, *options):
    result = run("simulate", f"{design}.bench", "--stimulus=in.csv", *options)
    assert result.exit_code == 0, result.stderr
    return np.array([[int(cell)] for cell in result.stdout.split()[1:]])


@pytest.mark.parametrize(
    ("design", "suffix", "cycle"),
    [
        ("logic", "str", None),
        ("clocked", "stf", None),
        ("logic", "flip", None),
        ("logic", "flip", len(BITS) - 1),
        ("clocked", "flip", 0),
        ("clocked", "flip", BLOCK),
    ],
)
def test_a_fault_of_any_model_acts_as_in_the_naive_simulator(design, suffix, cycle, tmp_path):
    netlist, identifier = _fault_on_d(tmp_path, design, suffix)
    fault, options = fault_of(identifier), []
    if cycle is not None:
        fault, options = fault._replace(cycle=cycle), ["--at", cycle]
    outputs = _outputs(design, "--fault", identifier, *options)
    assert np.array_equal(outputs, naive_outputs(netlist, BITS, fault))
    assert not np.array_equal(outputs, naive_outputs(netlist, BITS))


@pytest.mark.parametrize(
    ("design", "suffix", "engine"),
    [
        ("logic", "sa1", "fast"),
        ("logic", "stf", "fast"),
        ("clocked", "str", "fast"),
        pytest.param("clocked", "str", "verilator", marks=pytest.mark.slow),
    ],
)
def test_a_marginal_fault_acts_in_the_cycles_of_its_seed(design, suffix, engine, tmp_path):
    netlist, identifier = _fault_on_d(tmp_path, design, suffix)
    acts = _acting_cycles(0.25, 7)(0, len(BITS))
    assert acts.mean() == pytest.approx(0.25, abs=0.04)
    assert not np.array_equal(acts, _acting_cycles(0.25, 8)(0, len(BITS)))
    outputs = _outputs(design, "--fault", identifier, "--duty=0.25", "--seed=7", "--engine", engine)
    assert np.array_equal(outputs, naive_outputs(netlist, BITS, fault_of(identifier), acts))


def test_a_site_that_only_another_model_has_is_refused(tmp_path):
    branch = _fault_on_d(tmp_path, "clocked", "flip")[1].replace(".flip", "p1.flip")
    result = run("simulate", "clocked.bench", "--stimulus=in.csv", "--fault", branch, "--at=0")
    assert result.exit_code == 2
    assert "has no transient fault at n3p1" in result.stderr


def test_the_rows_in_which_a_marginal_fault_acted_are_counted(tmp_path):
    _, identifier = _fault_on_d(tmp_path, "logic", "sa0")
    for duty, count in ((1, "2,148"), (1e-9, "0")):
        options = ["--stimulus=in.csv", "--fault", identifier, "--duty", duty]
        assert f"acted in {count} of 2,148 rows" in run("simulate", "logic.bench", *options).stderr


def test_a_duty_of_one_in_a_billion_takes_that_share_of_the_random_words(monkeypatch):
    words = np.array([0, int(0.999e-9 * 2**64), int(1.001e-9 * 2**64), 2**64 - 1], np.uint64)
    monkeypatch.setattr(seeds, "random_words", lambda *_: words)
    assert _acting_cycles(1e-9, 0)(0, 4).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("flip", [], "give that cycle with --at"),
        ("flip", ["--at", len(BITS)], f"give a cycle from 0 to {len(BITS) - 1}"),
        ("flip", ["--at=1", "--duty=0.5"], "--duty is for a permanent fault"),
        ("str", ["--at=1"], "--at is for a transient fault"),
        ("sa0", ["--seed=1"], "give --duty too"),
        ("sa0", ["--duty=0"], "above 0 and at most 1"),
        ("sa0", ["--duty=nan"], "above 0 and at most 1"),
        ("sa0", ["--duty=50"], "above 0 and at most 1"),
        (None, ["--at=0"], "name the fault with --fault"),
        (None, ["--duty=0.5"], "name the fault with --fault"),
    ],
)
def test_options_that_do_not_suit_the_fault_get_one_error(suffix, options, message, tmp_path):
    fault = ["--fault", _fault_on_d(tmp_path, "clocked", suffix)[1]] if suffix else []
    result = run("simulate", "clocked.bench", "--stimulus=in.csv", *fault, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
