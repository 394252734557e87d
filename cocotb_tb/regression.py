"""Checking a built-in unit's RTL, and its netlist, against a Python model of the unit.

The command `stuckat verify` runs these checks, and they also run when the bundled database is
regenerated. `models/` has a model for each family of units, such as `fma`. Each model also gives
its test inputs, as named lists called suites. The RTL runs in Verilator, and the netlist runs on
stuckat's own simulator, the fast engine.
"""

import importlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from stuckat.cocotb_tb.verilator.build import build_rtl
from stuckat.cocotb_tb.verilator.rtl_ports import Columns, describe_mismatch, to_columns, to_vectors
from stuckat.cocotb_tb.verilator.runner import Bench
from stuckat.core.extras import require_extra
from stuckat.core.formats import FORMATS
from stuckat.core.workers.progress import progress
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import from_words, to_words
from stuckat.gates.simulate.fast import FastEngine

RTL_VECTORS = 10_000
# How many random vectors a netlist is checked on, by family. The other families get only
# `RTL_VECTORS`, because their models are slower and their vectors are far wider.
_NETLIST_VECTORS = {"fma": 1_000_000}


class Model(Protocol):
    """The functions that each family's module in `models/` provides."""

    def suites(self, design: BuiltInDesign, vectors: int, seed: int) -> dict[str, Columns]:
        """Return test inputs by name: corner cases, and `vectors` random rows drawn from `seed`.

        Each suite starts with every flip-flop at 0.
        """

    def expected(self, design: BuiltInDesign, inputs: Columns) -> Columns:
        """Return the outputs that `design` must give for `inputs`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    """The result of one check of a unit.

    Attributes:
        unit: The unit's name.
        check: What was checked, such as "RTL, corner cases".
        vectors: How many vectors or cycles were run.
        failure: A description of the first wrong output, or None if the check passed.
    """

    unit: str
    check: str
    vectors: int
    failure: str | None


def _model(design: BuiltInDesign) -> Model:
    require_extra("rtl", "gmpy2")
    model: Model = importlib.import_module(f"stuckat.cocotb_tb.models.{design.family}")
    return model


def _result(design: BuiltInDesign, name: str, inputs: Columns, failure: str | None) -> Check:
    vectors = len(inputs[design.inputs[0].port])
    return Check(unit=design.name, check=name, vectors=vectors, failure=failure)


def check_rtl(design: BuiltInDesign, *, seed: int, vectors: int = RTL_VECTORS) -> list[Check]:
    """Run each of the model's suites on a unit's RTL, in a fresh Verilator simulator.

    Args:
        design: The built-in unit.
        seed: Chooses the random inputs.
        vectors: The number of random vectors or cycles.
    """
    model, simulator = _model(design), build_rtl(design)
    checks = []
    with progress(f"{design.name}: cocotb regression"), tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch) / "suite.json"
        for name, inputs in model.suites(design, vectors, seed).items():
            expected = model.expected(design, inputs)
            outputs = {bus.port: expected[bus.port] for bus in design.outputs}
            suite.write_text(json.dumps([inputs, outputs]))
            settings = {"suite": str(suite), "clock": design.clock}
            (failure,) = Bench(simulator, "stuckat.cocotb_tb.bench_regression", settings).finish()
            checks.append(_result(design, f"RTL, {name}", inputs, failure))
    return checks


def _check_every_input(design: BuiltInDesign, engine: FastEngine) -> Check:
    """Check an 8-bit FMA's netlist on all 2**24 inputs, one value of `a` at a time."""
    from stuckat.cocotb_tb.models.fma import fma_table

    table = fma_table(FORMATS[design.format])
    b, c = np.indices(table.shape[1:], dtype=np.uint64).reshape(2, -1)
    checked, failure = 0, None
    for a, expected in enumerate(table.reshape(len(table), -1)):
        vectors = from_words(np.uint64(a) | b << np.uint64(8) | c << np.uint64(16), 24)
        actual = to_words(next(engine.simulate([vectors])))
        checked += len(actual)
        if not np.array_equal(actual, expected):
            inputs = to_columns(design.inputs, engine.netlist.inputs, vectors)
            failure = describe_mismatch(
                inputs, {"y_o": actual.tolist()}, {"y_o": expected.tolist()}
            )
            break
    return Check(unit=design.name, check="netlist, every input", vectors=checked, failure=failure)


def check_netlist(design: BuiltInDesign, netlist: Netlist, *, seed: int) -> list[Check]:
    """Run the model's suites on a unit's netlist. An 8-bit FMA gets every possible input instead.

    Args:
        design: The built-in unit.
        netlist: Its gates.
        seed: Chooses the random inputs.
    """
    model, engine = _model(design), FastEngine(netlist)
    with progress(f"{design.name}: checking the netlist"):
        if design.family == "fma" and FORMATS[design.format].width == 8:
            return [_check_every_input(design, engine)]
        checks = []
        vectors = _NETLIST_VECTORS.get(design.family, RTL_VECTORS)
        for name, inputs in model.suites(design, vectors, seed).items():
            (outputs,) = engine.simulate([to_vectors(design.inputs, netlist.inputs, inputs)])
            actual = to_columns(design.outputs, netlist.outputs, outputs)
            failure = describe_mismatch(inputs, actual, model.expected(design, inputs))
            checks.append(_result(design, f"netlist, {name}", inputs, failure))
        return checks
