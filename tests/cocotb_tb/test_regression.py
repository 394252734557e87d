"""Tests of the command `stuckat verify` and of Verilator's lint.

Both must pass the built-in units, and fail copies in which a bug was put. `stuckat verify` compares
each unit with its Python model. The tensor cores are also compared with results recorded on real
GPUs.
"""

import csv
import json

import pytest

from stuckat.cocotb_tb.verilator.build import build_rtl, lint
from stuckat.cocotb_tb.verilator.runner import Bench
from stuckat.core.errors import ToolError
from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units
from support import edited, outside_data, quick_only_for, run

UNITS = list(built_in_units())


@pytest.mark.parametrize("unit", UNITS)
def test_the_rtl_is_lint_clean(unit):
    lint(built_in_unit(unit))


def test_lint_refuses_a_width_mismatch(tmp_path):
    design = edited(
        built_in_unit("fma_e5m2"), tmp_path, "fma_add.sv", "SumBits'(subtract_i)", "2'd1"
    )
    with pytest.raises(ToolError, match="WIDTH"):
        lint(design)


@pytest.mark.parametrize("unit", quick_only_for(UNITS, lambda unit: unit == "fma_bf16"))
def test_the_rtl_and_the_netlist_match_the_model(unit):
    result = run("verify", unit, "--json")
    assert result.exit_code == 0, result.output
    vectors = {row["check"]: row["vectors"] for row in json.loads(result.stdout) if row["passed"]}
    assert vectors["RTL, corner cases"] > 0
    assert vectors["RTL, random operands"] > 0
    if unit in ("fma_e4m3", "fma_e5m2"):
        assert vectors["netlist, every input"] == 2**24
    else:
        assert vectors["netlist, random operands"] >= (10**6 if unit.startswith("fma") else 2000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "file", "old", "new"),
    [
        ("fma_e5m2", "fma_round.sv", "(sticky_i || mantissa_i[0])", "1'b1"),  # ties go up
        ("fma_bf16", "fma_align.sv", "= |lost", "= lost[0]"),  # most of the sticky bit is lost
        ("regfile", "regfile.sv", "address_i(raddr_i)", "address_i(waddr_i)"),
    ],
)
def test_a_broken_unit_fails_verify(monkeypatch, tmp_path, unit, file, old, new):
    """Each case puts a bug into a unit, by replacing `old` with `new` in one of its RTL files."""
    monkeypatch.setitem(
        built_in_units(), unit, edited(built_in_unit(unit), tmp_path, file, old, new)
    )
    result = run("verify", unit)
    assert result.exit_code == 1
    assert f"{unit} (RTL, random operands)" in result.stderr
    assert f"{unit} (netlist, " in result.stderr
    assert "but the model gives" in result.stderr


def test_a_bench_that_runs_no_test_is_an_error():
    """Python's `json` module serves as a bench that has no cocotb test in it."""
    with pytest.raises(ToolError, match="before any test finished"):
        Bench(build_rtl(built_in_unit("fma_e5m2")), "json", {}).finish()


@pytest.mark.slow
@pytest.mark.parametrize("unit", [unit for unit in UNITS if unit.startswith("tensor")])
def test_the_tensor_core_rtl_reproduces_a_real_gpu(unit):
    path = outside_data("tensor-core") / f"{unit.removeprefix('tensor_')}.csv"
    recorded = [int(row["y"], 16) for row in csv.DictReader(path.read_text().splitlines())]
    result = run("simulate", unit, "--stimulus", path, "--engine", "verilator")
    assert len(recorded) == 2000
    assert [int(line, 16) for line in result.stdout.split()[1:]] == recorded
