"""Exact mode, which sends a matmul's operands through faulty gates, on a user's own unit.

A pipelined multiply-add is compared with the tests' naive simulator. A unit with an extra input, or
with feedback, must be refused.
"""

import numpy as np
import pytest

import stuckat
from exact_rigs import as_tensor, input_vectors, matmul_of, random_operands
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import to_words
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.faults import look_up, source_of
from stuckat.injector.hardware import unit_of
from support import naive_outputs, run

# An FMA between two stages of registers. Tests may add ports to it, or change its addend.
MAC = """
module mac(input clk, rst_n, input [7:0] a, input [15:0] b, c, {ports} output reg [15:0] y);
  reg [23:0] factors;
  wire [15:0] sum;
  fma #(.ExpBits(5), .ManBits(10)) core (
    .a_i({{factors[23:16], 8'b0}}), .b_i(factors[15:0]), .c_i({addend}), .y_o(sum));
  always @(posedge clk or negedge rst_n)
    if (!rst_n) {{factors, y}} <= 0;
    else begin factors <= {{a, b}}; y <= sum; end
endmodule
"""


def extract_mac(folder, *options, ports="", addend="c"):
    """Run `stuckat extract` on a variant of `MAC` in `folder`, and open the resulting database."""
    (folder / "mac.v").write_text(MAC.format(ports=ports, addend=addend))
    formats = [f"--format={setting}" for setting in ("a=e5m2", "b=fp16", "c=fp16", "y=fp16")]
    command = [
        "extract",
        folder / "mac.v",
        *built_in_unit("fma_fp16").sources,
        *formats,
        *options,
        "--sample=50",
        "--vectors=200",
        "--no-confirm",
    ]
    assert run(*command, "--out", folder / "db").exit_code == 0
    return stuckat.open_db(folder / "db")


@pytest.mark.slow
def test_a_users_pipelined_unit_is_given_each_step_until_it_settles(tmp_path):
    db = extract_mac(tmp_path)
    (a, a_bits), (b, b_bits) = (
        random_operands("e5m2", (2, 3), 1),
        random_operands("fp16", (3, 1), 2),
    )
    identifiers, exposed = db.faults["id"].to_pylist()[::900], 0
    for identifier in identifiers:
        record, _ = source_of(look_up(identifier, db, "exact"))
        netlist, expected = record.netlist, np.zeros(2, np.uint64)
        for row, k in np.ndindex(2, 3):
            # Hold the inputs for three cycles, so that they pass both stages of registers.
            bits = input_vectors(
                netlist, 3, a=a_bits[row, k], b=b_bits[k, 0], c=expected[row], rst_n=1
            )
            expected[row] = to_words(naive_outputs(netlist, bits, fault_of(identifier)))[-1]
        matmul = matmul_of(as_tensor(a, "e5m2"), as_tensor(b, "fp16"))
        sums = multiplied(
            unit_of(record, identifier), matmul, stuckat.Chip(1, 1, 1), (0, 0, 0)
        ).sums
        np.testing.assert_array_equal(
            sums[0], expected.astype(np.uint16).view(np.float16), identifier
        )
        exposed += not np.array_equal(*sums, equal_nan=True)
    assert exposed > len(identifiers) / 3
    assert stuckat.FaultSite(db.sample(), mode="replay").profile == "chain"


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (
            {"ports": "input negate,", "addend": "c ^ negate"},
            "no values for negate; fix them with --tie",
        ),
        ({"addend": "c ^ y"}, "more than a pipeline"),
    ],
)
def test_a_users_unit_of_another_shape_is_refused_and_replays_its_masks(tmp_path, design, message):
    fault = extract_mac(tmp_path, **design).sample()
    for options in ({"mode": "exact"}, {"profile": "chain"}):
        with pytest.raises(stuckat.StuckatError, match=message):
            stuckat.FaultSite(fault, **options)
    assert stuckat.FaultSite(fault).profile == "mask"
