"""Tests of our Python model of the tensor cores, and of their netlists.

Both are compared with worked examples, and with MMA-Sim, which is Microsoft's bit-accurate
model of NVIDIA's tensor cores. Every number is given as its bit pattern.
"""

import importlib
import sys
import types

import numpy as np
import pytest
import torch

from stuckat.cocotb_tb.models import tensor as tensor_model
from stuckat.cocotb_tb.verilator.rtl_ports import to_columns, to_vectors
from stuckat.core.dtypes import DTYPES
from stuckat.gates.hdl.built_in_units import built_in_units
from stuckat.gates.simulate.fast import FastEngine
from support import netlist_of

DESIGNS = {name: design for name, design in built_in_units().items() if design.family == "tensor"}
NAN, MINUS_ZERO = 0x7FFFFFFF, 0x80000000


@pytest.fixture(scope="module")
def nvidia():
    """Import MMA-Sim without its FP64 unit, which would compile a C++ extension."""
    pytest.importorskip("mmasim")
    sys.modules.setdefault("mmasim.arithmetic.fma", types.ModuleType("fma"))
    return importlib.import_module("mmasim.nv_ptx")


def from_mmasim(nvidia, design, inputs):
    products, dtype = design.parameters["Products"], DTYPES[design.format]
    kind = design.format.replace("fp16", "f16")
    if "h100" in design.name:
        instruction = nvidia.WGMMA("Hopper", f"m64n8k{products}.f32.{kind}.{kind}")
    else:
        instruction = nvidia.MMA("Ampere", f"m16n8k{products}.f32.{kind}.{kind}.f32")

    def tensor_of(port, dtype, count):
        rows = (word.to_bytes(count * dtype.itemsize, "little") for word in inputs[port])
        return torch.frombuffer(bytearray(b"".join(rows)), dtype=dtype).view(-1, count)

    a, b = (tensor_of(port, dtype, products) for port in ("a_i", "b_i"))
    results = instruction.dpa(a, b, tensor_of("c_i", torch.float32, 1)[:, 0])
    return results.numpy().view(np.uint32).tolist()


def from_netlist(design, inputs):
    netlist = netlist_of(design.name)
    (outputs,) = FastEngine(netlist).simulate([to_vectors(design.inputs, netlist.inputs, inputs)])
    return to_columns(design.outputs, netlist.outputs, outputs)["y_o"]


@pytest.mark.slow
@pytest.mark.parametrize("unit", DESIGNS)
def test_a_tensor_core_gives_mmasims_bits_on_corner_cases_and_random_operands(nvidia, unit):
    design = DESIGNS[unit]
    for inputs in tensor_model.suites(design, 2000, seed=1).values():
        expected = from_mmasim(nvidia, design, inputs)
        assert NAN in expected
        assert tensor_model.expected(design, inputs)["y_o"] == expected
        # Only the units in the bundled database have their netlists checked here. The command
        # `stuckat verify` checks the other netlists against our model.
        if design.bundled:
            assert from_netlist(design, inputs) == expected


@pytest.mark.parametrize(
    ("unit", "a", "b", "c", "y"),
    [
        ("tensor_h100_bf16", 0x7F80, 0x0000, 0, NAN),  # Inf * 0
        ("tensor_h100_fp16", 0x3C00, 0x3C00, 0xFFC00001, NAN),  # a negative NaN with a payload
        ("tensor_h100_bf16", 0x9A00, 0x1A00, 0, 0),  # -2 ** -150 is below the subnormals
        ("tensor_h100_bf16", 0x9A80, 0x1A00, 0, MINUS_ZERO | 1),  # -2 ** -149 is the smallest one
        ("tensor_h100_e4m3", 0x80, 0x00, MINUS_ZERO, 0),
    ],
)
def test_a_tensor_core_has_one_nan_and_no_negative_zero(unit, a, b, c, y):
    """Each case is `y = a * b + c`, with all the other products 0. `c` and `y` are FP32."""
    inputs = {"a_i": [a], "b_i": [b], "c_i": [c]}
    assert tensor_model.expected(DESIGNS[unit], inputs)["y_o"] == [y]
    assert from_netlist(DESIGNS[unit], inputs) == [y]
