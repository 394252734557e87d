"""A clocked unit runs in exact mode only if it is a plain pipeline of a multiply-add.

Exact mode sends a model's own operands through the faulty gates. A unit that is unfit for it can
only be *replayed*, which copies recorded errors into a tensor. The designs wrap our E5M2 FMA in
delays, feedback and wrong arithmetic. The sums of exact mode are checked against ml_dtypes.
"""

import ml_dtypes
import numpy as np
import pytest
import torch

import stuckat
from stuckat.extractor.user_design import loading
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.signatures_db.database import records_of
from support import ROOT, run

NOT_FMA = ROOT / "tests" / "designs" / "clocked_not_fma.sv"
PIPELINE = """
module delay #(parameter N = 0) (input clk, clear, input [7:0] d, output [7:0] q);
  if (N == 0) assign q = d;
  else begin
    reg [8*N-1:0] r;
    always @(posedge clk) r <= clear ? 0 : {{r, d}};
    assign q = r[8*N-1 -: 8];
  end
endmodule
module unit (input clk, {ports} input [7:0] a, b, c, output [7:0] y);
  wire [7:0] a_q, b_q, c_q, sum;
  reg [1:0] synchronised;
  always @(posedge clk) synchronised <= {{synchronised, {reset}}};
  wire clear = synchronised[1];
  delay #({a}) delay_a (clk, clear, a, a_q);
  delay #({b}) delay_b (clk, clear, b, b_q);
  delay #({c}) delay_c (clk, clear, c, c_q);
  fma #(.ExpBits(5), .ManBits(2)) core (.a_i({factor}), .b_i(b_q), .c_i({addend}), .y_o(sum));
  delay #({y}) delay_y (clk, clear, {result}, y);
endmodule
"""
# The values for PIPELINE's fields. `a`, `b`, `c` and `y` are the cycles of delay on those ports.
# `ports` declares more inputs, and `reset` is the condition that clears the delays. `factor` and
# `addend` are the expressions that the FMA takes as a and c, and `result` is the one that goes to
# y.
PLAIN = {"a": 0, "b": 0, "c": 0, "y": 1, "ports": "", "reset": "1'b0"}
PLAIN |= {"factor": "a_q", "addend": "c_q", "result": "sum"}
RESET = {"ports": "rst_n,", "reset": "!rst_n"}


def extract(folder, fmt, *arguments):
    formats = [f"--format={port}={fmt}" for port in "abcy"]
    options = ["--sample=40", "--no-confirm", "--jobs=1", "--out", folder / "db"]
    return run("extract", *arguments, *formats, *options)


def extract_pipeline(folder, *options, **changes):
    (folder / "unit.sv").write_text(PIPELINE.format(**PLAIN | changes))
    sources = built_in_unit("fma_e5m2").sources
    return extract(folder, "e5m2", folder / "unit.sv", *sources, "--vectors=1024", *options)


def assert_is_only_replayed(folder, reason):
    """Check that a fault can be injected only by copying the errors of single results.

    Exact mode and the profile "chain" both compute whole dot products, so both must be refused.
    """
    fault = stuckat.open_db(folder / "db").sample()
    for options in ({"mode": "exact"}, {"profile": "chain"}):
        with pytest.raises(stuckat.StuckatError, match=reason):
            stuckat.FaultSite(fault, **options)
    site = stuckat.FaultSite(fault)
    assert (site.mode, site.profile) == ("replay", "mask")


@pytest.mark.parametrize("options", [[], ["-D", "COMB"]])
def test_a_multiplier_that_ignores_its_addend_is_refused_with_or_without_a_clock(tmp_path, options):
    result = extract(tmp_path, "bf16", NOT_FMA, *options)
    assert result.exit_code == 2
    assert "does not compute a * b + addend" in result.stderr


def test_a_tied_enable_does_not_hide_wrong_arithmetic(tmp_path):
    result = extract_pipeline(tmp_path, "--tie=en=1", ports="en,", result="en ? sum ^ 8'h80 : y")
    assert "does not compute a * b + addend" in result.stderr


def test_exact_mode_refuses_wrong_arithmetic_that_extraction_did_not_check(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "check_arithmetic", lambda *_: None)
    assert extract(tmp_path, "bf16", NOT_FMA, "--vectors=256").exit_code == 0
    assert_is_only_replayed(tmp_path, r"does not compute a \* b \+ addend")


def test_exact_mode_refuses_wrong_arithmetic_that_the_stimulus_does_not_show(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c\n" + "3f80,4000,0\n" * 4)
    result = extract(tmp_path, "bf16", NOT_FMA, "--stimulus", tmp_path / "in.csv")
    assert "exact mode will not run it" in result.stderr
    assert_is_only_replayed(tmp_path, "does not compute")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"addend": "c_q == 0 ? 8'b0 : y"}, "more than a pipeline"),
        ({"a": 1}, "takes a and b from both 1 and 2 cycles before"),
        ({"c": 1}, "takes c from an earlier cycle than the factors"),
        ({"a": 1, "b": 1, "c": 1, "factor": "a_q | a"}, "depends on earlier operands"),
    ],
    ids=["accumulator", "earlier factor", "earlier addend", "two cycles"],
)
def test_a_unit_that_remembers_earlier_operands_is_only_replayed(tmp_path, changes, reason):
    assert extract_pipeline(tmp_path, **changes).exit_code == 0
    assert_is_only_replayed(tmp_path, reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"a": 2, "b": 2, "c": 2, "y": 9, **RESET}, {"a": 2, "b": 2, "c": 0, "y": 0}],
    ids=["one stage", "eleven stages and a reset", "late addend"],
)
def test_a_real_pipeline_runs_in_exact_mode_with_right_sums(tmp_path, changes):
    result = extract_pipeline(tmp_path, **changes)
    assert result.exit_code == 0
    assert "will not run" not in result.stderr
    db = stuckat.open_db(tmp_path / "db")
    assert stuckat.FaultSite(db.sample()).mode == "exact"

    # The fault holds the result's sign bit at 1, which makes every partial sum negative.
    generator = torch.Generator().manual_seed(0)
    model = torch.nn.Linear(5, 1, bias=False).requires_grad_(False)
    model.weight[:] = torch.randint(1, 5, (1, 5), generator=generator)
    x = torch.randint(1, 5, (8, 5), generator=generator)
    healthy = faulty = np.zeros(8)
    for product in (x * model.weight).numpy().T:
        healthy, faulty = (
            (total + product).astype(ml_dtypes.float8_e5m2).astype(float)
            for total in (healthy, faulty)
        )
        faulty = -np.abs(faulty)
    expected = model(x.float()).numpy().ravel() + faulty - healthy
    (record,) = records_of(db).values()
    fault = f"{record.name}.n{record.netlist.result_nets[-1]}.sa1"
    with stuckat.inject(model, fault, db=db, chip=stuckat.Chip(1, 1, 1)):
        np.testing.assert_array_equal(model(x.float()).numpy().ravel(), expected)
