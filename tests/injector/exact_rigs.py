"""Operands, faults and comparisons that the tests of exact mode share.

Exact mode sends a matmul's operands through the gates of a faulty unit. A *pattern* is the bits of
a number, held as an unsigned integer. A *place* is a unit's (core, row, column) on the chip.
"""

import os
import re

import ml_dtypes
import numpy as np
import torch

import stuckat
from rigs import DB
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.gates.exact.acting import marks
from stuckat.gates.exact.chains import CHUNK_BYTES
from stuckat.gates.exact.multiplier import FeedbackUnit
from stuckat.gates.exact.tiling import Cells, tiling_of
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import from_words, to_words
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.faults import look_up, source_of
from stuckat.injector.hardware import unit_of
from stuckat.intercept.matmuls import Matmul, MatmulOutput, operands_of
from stuckat.signatures_db.database import current_units
from support import naive_outputs, netlist_of

M, K, N = 17, 33, 5  # (M, K) @ (K, N); the odd sizes make the last tiles incomplete
NUMPY_TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
# The compute units that are compared with Verilator. Set STUCKAT_EVERY_UNIT to compare them all.
UNITS = ["fma_bf16", "fma_e4m3", "systolic_bf16", "tensor_h100_bf16"]
if os.environ.get("STUCKAT_EVERY_UNIT"):
    UNITS = [unit for unit in current_units(DB) if not re.match("cache|reg", unit)]


def matmul_of(a, b):
    """Describe `a @ b` as the injector sees it, with no output tensor."""
    return Matmul(*operands_of(a, b), MatmulOutput(tensor=torch.empty(0)))


def random_operands(fmt, shape, seed):
    """Draw values of several sizes in a format, with zeros and a subnormal among them.

    Returns the values and their bit patterns.
    """
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(-3, 2, shape)
    values[rng.random(shape) < 0.05] = 0
    values[0, 0] = float(ml_dtypes.finfo(NUMPY_TYPES[fmt]).smallest_subnormal)
    values = values.astype(NUMPY_TYPES[fmt])
    return values, values.view(f"u{values.itemsize}").astype(np.uint64)


def as_tensor(values, fmt):
    """Convert NumPy values to a tensor of the same format."""
    torch_names = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    dtype = getattr(torch, torch_names.get(fmt, np.dtype(NUMPY_TYPES[fmt]).name))
    return torch.from_numpy(values.astype(np.float32)).to(dtype)


def faults_from_every_stage(unit, count):
    """Pick `count` of a unit's faults, from each stage of its RTL in turn, exposed or not.

    Each is returned as a dict of its "id", "stage" and "instance".
    """
    rows = current_units(DB)[unit].faults.select(["id", "stage", "instance"]).to_pandas()
    rows = rows.sample(frac=1, random_state=0)
    rows["turn"] = rows.groupby("stage").cumcount()
    return rows.sort_values("turn", kind="stable")[:count].to_dict("records")


def input_vectors(netlist, count, **ports):
    """Build `count` input vectors from the values of some ports. The other ports are 0."""
    bits = np.zeros((count, netlist.input_bits), np.uint8)
    for port in netlist.inputs:
        values = np.broadcast_to(ports.get(port.name, 0), count).astype(np.uint64)
        bits[:, port.nets] = from_words(values, port.width)
    return bits


def exact_mode_sums(identifier, a, b, chip, place, healthy):
    """Return exact mode's faulty and fault-free patterns for `a @ b`, as (2, M, N).

    Outputs that the fault does not reach take their values from `healthy`.
    """
    unit = unit_of(*source_of(look_up(identifier, DB, "exact")))
    results, sums = multiplied(unit, matmul_of(a, b), chip, place), np.stack([healthy] * 2)
    if results:
        narrow = results.sums.astype(NUMPY_TYPES[unit.result.name])
        sums[:, *results.elements[1:]] = narrow.view(f"u{narrow.itemsize}")
    return sums


def packed(unit, tiling, a, b):
    """Lay out (batch, rows, k) patterns of A and of B transposed as `unit.sums` takes them."""
    itemsize, length = max(fmt.width for fmt in unit.formats) // 8, a.shape[-1]
    padded_length = length + -length % unit.products
    padded_length += -padded_length % (CHUNK_BYTES // itemsize)
    operands = []
    for side, patterns in enumerate((a, b)):
        rows = np.zeros((tiling.padded_rows(side), padded_length), f"u{itemsize}")
        needed = patterns[*tiling.operand_rows[side]]
        rows[: len(needed), :length] = needed
        rows.flags.writeable = False
        operands.append(rows)
    return tuple(operands)


class GaussianMatmul:
    """A matmul of Gaussian operands on a chip of one-cell cores, for a unit with a fault."""

    def __init__(self, netlist, fault, shape, k, seed=0):
        (cores, m, n), rng = shape, np.random.default_rng(seed)
        self.netlist, self.fault, self.k = netlist, fault, k
        self.unit = FeedbackUnit(netlist, fault)
        self.tiling = tiling_of(stuckat.Chip(cores, 1, 1), 0, Cells((0,), (0,)), (1, m, n))
        a, b = (
            fmt.encode(rng.normal(size=(1, rows, k)))
            for fmt, rows in zip(self.unit.formats, (m, n), strict=True)
        )
        self.operands = packed(self.unit, self.tiling, a, b)
        self.factors = a[0, self.tiling.elements[1]], b[0, self.tiling.elements[2]]
        self.outputs, self.steps = len(self.factors[0]), -(-k // self.unit.products)

    def sums(self, acting, threads=1, carry=None):
        return self.unit.sums(self.tiling, self.operands, self.k, threads, carry, acting)

    def vectors(self):
        """Return the (steps, outputs, bits) inputs of every operation, with addends of zero."""
        netlist, products, steps = self.netlist, self.unit.products, []
        factors = [np.pad(rows, ((0, 0), (0, -self.k % products))) for rows in self.factors]
        for step in range(self.steps):
            ports = {
                port.name: rows[:, k]
                for role, rows in zip("ab", factors, strict=True)
                for k, port in enumerate(netlist.ports_with(role), step * products)
            }
            steps.append(input_vectors(netlist, self.outputs, **ports))
        return np.array(steps)

    def naive_sums(self, acts):
        """Sum with the fault in the operations that the (outputs, steps) `acts` mark."""
        netlist, vectors = self.netlist, self.vectors()
        addend, result = netlist.ports_with("addend")[0].nets, netlist.output_bits("result")
        before, sums = np.zeros_like(vectors[0]), 0
        for now, acts_now in zip(vectors, acts.T, strict=True):
            now[:, addend] = sums
            pairs = np.stack([before, now], axis=1).reshape(2 * self.outputs, -1)
            in_pairs = np.column_stack([acts_now & False, acts_now]).ravel()
            before, sums = now, naive_outputs(netlist, pairs, self.fault, in_pairs)[1::2, result]
        return to_words(sums)

    def assert_equals_naive(self, acting, threads):
        acts = marks(acting, np.arange(self.outputs), self.steps)
        expected = np.array([self.naive_sums(acts), self.naive_sums(acts & False)])
        actual = self.sums(acting, threads)
        is_left_out = ~acts.any(axis=1) & ~actual.any(axis=0)
        assert np.array_equal(actual, np.where(is_left_out, 0, expected))


def _merge_nans(patterns, fmt):
    """Give all NaNs one pattern, since exact mode keeps a NaN's bits only in an FP32 result."""
    dtype = np.dtype(NUMPY_TYPES[fmt])
    is_nan = np.isnan(patterns.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32))
    return patterns if fmt == "fp32" else np.where(is_nan, 1 << 40, patterns)


def assert_matches_reference(unit, fault_count, simulate, places_of):
    """Compare exact mode with the faulty netlist in Verilator, bit for bit, on one matmul.

    Args:
        unit: The name of a bundled unit.
        fault_count: How many faults to try.
        simulate: `simulate(engine, faults, a, b)` returns the (M, N) patterns under each fault.
        places_of: `places_of(netlist, row)` lists the places at which a fault may lie. Exact mode
            must match at one of them.
    """
    netlist, rows = netlist_of(unit), faults_from_every_stage(unit, fault_count)
    fmt, faults = netlist.operand_format, [fault_of(row["id"]) for row in rows]
    (a, a_bits), (b, b_bits) = random_operands(fmt, (M, K), 1), random_operands(fmt, (K, N), 2)
    with verilator_engine(netlist, faults) as engine:
        healthy, *faulty_sums = simulate(engine, [None, *faults], a_bits, b_bits)
    chip, tensors = stuckat.Chip(1, *netlist.grid), (as_tensor(a, fmt), as_tensor(b, fmt))
    result_format = netlist.result_format.name
    for row, faulty in zip(rows, faulty_sums, strict=True):
        expected = _merge_nans(np.stack([faulty, healthy]), result_format)
        by_place = (
            exact_mode_sums(row["id"], *tensors, chip, place, healthy)
            for place in places_of(netlist, row)
        )
        assert any(
            np.array_equal(_merge_nans(sums, result_format), expected) for sums in by_place
        ), row
    assert sum(not np.array_equal(faulty, healthy) for faulty in faulty_sums) > len(rows) / 2
