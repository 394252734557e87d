"""Checking a unit's RTL, and its netlist, against the unit's independent model."""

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
from stuckat.gates.hdl.built_in_units import Design
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import from_words, to_words
from stuckat.gates.simulate.fast import FastEngine

RTL_VECTORS = 10_000
# The other families' models are slower, and their vectors far wider.
_NETLIST_VECTORS = {"fma": 1_000_000}


class Model(Protocol):
    """What the module `<family>_model` offers."""

    def suites(self, design: Design, vectors: int, seed: int) -> dict[str, Columns]:
        """Give named inputs, corner cases and `vectors` random rows; each starts from state 0."""

    def expected(self, design: Design, inputs: Columns) -> Columns:
        """Give the right outputs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    unit: str
    check: str
    vectors: int
    failure: str | None


def _model(design: Design) -> Model:
    require_extra("rtl", "gmpy2")
    model: Model = importlib.import_module(f"stuckat.cocotb_tb.models.{design.family}")
    return model


def _check(design: Design, name: str, inputs: Columns, failure: str | None) -> Check:
    vectors = len(inputs[design.inputs[0].port])
    return Check(unit=design.name, check=name, vectors=vectors, failure=failure)


def check_rtl(design: Design, *, seed: int, vectors: int = RTL_VECTORS) -> list[Check]:
    """Run the cocotb regression in Verilator, with a fresh simulator for each suite."""
    model, simulator = _model(design), build_rtl(design)
    checks = []
    with progress(f"{design.name}: cocotb regression"), tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch) / "suite.json"
        for name, inputs in model.suites(design, vectors, seed).items():
            right = model.expected(design, inputs)
            outputs = {bus.port: right[bus.port] for bus in design.outputs}
            suite.write_text(json.dumps([inputs, outputs]))
            settings = {"suite": str(suite), "clock": design.clock}
            (failure,) = Bench(simulator, "stuckat.cocotb_tb.bench_regression", settings).finish()
            checks.append(_check(design, f"RTL, {name}", inputs, failure))
    return checks


def _check_every_input(design: Design, engine: FastEngine) -> Check:
    from stuckat.cocotb_tb.models.fma import fma_table

    table = fma_table(FORMATS[design.format])
    b, c = np.indices(table.shape[1:], dtype=np.uint64).reshape(2, -1)
    checked, failure = 0, None
    for a, expected in enumerate(table.reshape(len(table), -1)):
        vectors = from_words(np.uint64(a) | b << np.uint64(8) | c << np.uint64(16), 24)
        got = to_words(next(engine.simulate([vectors])))
        checked += len(got)
        if not np.array_equal(got, expected):
            inputs = to_columns(design.inputs, engine.netlist.inputs, vectors)
            failure = describe_mismatch(inputs, {"y_o": got.tolist()}, {"y_o": expected.tolist()})
            break
    return Check(unit=design.name, check="netlist, every input", vectors=checked, failure=failure)


def check_netlist(design: Design, netlist: Netlist, *, seed: int) -> list[Check]:
    """Check the gates on the fast engine: on every input for an 8-bit FMA, else on the suites."""
    model, engine = _model(design), FastEngine(netlist)
    with progress(f"{design.name}: checking the netlist"):
        if design.family == "fma" and FORMATS[design.format].width == 8:
            return [_check_every_input(design, engine)]
        checks = []
        vectors = _NETLIST_VECTORS.get(design.family, RTL_VECTORS)
        for name, inputs in model.suites(design, vectors, seed).items():
            (outputs,) = engine.simulate([to_vectors(design.inputs, netlist.inputs, inputs)])
            got = to_columns(design.outputs, netlist.outputs, outputs)
            failure = describe_mismatch(inputs, got, model.expected(design, inputs))
            checks.append(_check(design, f"netlist, {name}", inputs, failure))
        return checks
