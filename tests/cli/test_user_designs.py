"""A user's own design files, taken through the command line as far as an injection.

The designs are small ones written here, whose results are known, and two blocks of the Ibex
processor. `stuckat extract` records each fault's errors as a signature. Unless a test passes
`--no-confirm`, it also checks the signatures in Verilator, which is then the oracle.
"""

import importlib.resources
import json
import re

import numpy as np
import pytest
import torch

import stuckat
from stuckat.extractor import extract
from stuckat.extractor.stimulus.selection import BUNDLED_TRACE
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.signatures_db.storage.folder import read_records
from support import run

ACCUMULATOR = """\
module adder #(parameter W = 4) (input [W-1:0] a, b, output [W-1:0] y);
  assign y = a + b;  // gr\xf6\xdfe
endmodule
module acc #(parameter W = 4) (
  input ck, rst_n, \\hold! , input [W-1:0] step, output reg [W-1:0] total, output odd);
  wire [W-1:0] next;
  adder #(W) u_add (.a(total), .b(step), .y(next));
  always @(posedge ck or negedge rst_n)
    if (!rst_n) total <= 0;
    else if (!\\hold! ) total <= next;
  assign odd = total[0];
endmodule
"""
FMA_WRAPPER = """\
module my_fma (input logic [7:0] a, b, c, input logic subtract, output logic odd, logic [7:0] y);
  fma #(.ExpBits(5), .ManBits(2)) core (.a_i(a), .b_i(b), .c_i(c ^ {subtract, 7'd0}), .y_o(y));
  assign odd = ^y;
endmodule
"""
# This computes a | (a & b), which equals a, so some of its faults can never show.
REDUNDANT_BENCH = "INPUT(a)\nINPUT(b)\nOUTPUT(y)\nboth = AND(a, b)\ny = OR(a, both)\n"


@pytest.fixture(autouse=True)
def design_files(tmp_path, monkeypatch):
    """Run each test in a folder that holds the three designs above."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my rtl").mkdir()
    (tmp_path / "my rtl" / "acc.v").write_bytes(ACCUMULATOR.replace("\n", "\r\n").encode())
    (tmp_path / "my_fma.sv").write_text(FMA_WRAPPER)
    (tmp_path / "small.bench").write_text(REDUNDANT_BENCH)


@pytest.mark.slow
def test_a_wide_clocked_design_is_extracted_confirmed_ranked_and_simulated(tmp_path):
    design = ["my rtl/acc.v", "-G", "W=70", "--tie", "hold!=0"]
    result = run("extract", *design, "--sample", 200, "--vectors", 600, "--out", "db", "--json")
    (report,) = json.loads(result.stdout)
    assert report["confirmed"] == report["signatures"] > 150
    assert report["rtl_check"] == "agrees with the RTL on 600 vectors"
    assert {row["instance"]: row["source"] for row in report["instances"]}["u_add"] == "acc.v:2"
    assert "holds your netlist" in result.stderr

    (record,) = read_records(tmp_path / "db")
    (bits,) = record.load_stimulus().chunks()
    reset_cycles = [start + cycle for start in (0, 256, 512) for cycle in range(4)]
    assert np.flatnonzero(bits[:, 0] == 0).tolist() == reset_cycles
    assert run("db", "check", "--db", "db").exit_code == 0

    (tmp_path / "in.csv").write_text(f"rst_n,step\n1,{2**69 + 1:x}\n1,2\n1,0\n0,0\n")
    command = ["simulate", *design, "--stimulus", "in.csv"]
    totals = [f"{total:018x},{total & 1}" for total in (0, 2**69 + 1, 2**69 + 3, 0)]
    for engine in ("fast", "verilator"):
        assert run(*command, "--engine", engine).stdout.split() == ["total,odd", *totals]

    # With rst_n stuck at 1, the reset in the last row has no effect.
    faults = [row for row in record.faults.to_pylist() if row["net"] == "rst_n"]
    (fault,) = (row["id"] for row in faults if (row["site"], row["stuck_at"]) == ("n0", 1))
    assert run(*command, "--signature", fault, "--db", "db").stdout.split()[-1] == totals[2]

    # Another parameter or tie gives another netlist, which the fault does not belong to.
    for old, new in (("W=70", "W=71"), ("hold!=0", "hold!=1")):
        changed = [new if argument == old else argument for argument in command]
        assert "other sources" in run(*changed, "--signature", fault, "--db", "db").stderr


def test_a_users_fma_gets_real_operands_and_severities_and_is_injected():
    command = ["extract", "my_fma.sv", *built_in_unit("fma_e5m2").sources, "--no-confirm"]
    command += [f"--format={port}=e5m2" for port in "abcy"] + ["--out", "db"]
    assert "does not compute a * b + addend" in run(*command, "--tie", "subtract=1").stderr
    assert run(*command, "--tie", "subtract=0").exit_code == 0
    database = stuckat.open_db("db")
    assert "GPT-2" in database.units["stimulus"][0].as_py()
    rows = database.signatures.to_pylist()
    assert all(row["severity"] is not None for row in rows)
    # A fault that never makes y wrong can still corrupt the parity output, which counts as silent.
    assert {row["outcome"] for row in rows if row["wrong"] == 0} == {"silent"}

    model = torch.nn.Linear(16, 16)
    with stuckat.inject(model, database.sample("my_fma", stage="round"), density=1) as injection:
        model(torch.randn(16, 16))
    assert injection.events["elements"][0].as_py() > 200


def test_integer_results_get_error_sizes(tmp_path):
    ports = ["--format", "y=uint4", "--top", "adder"]
    run("extract", "my rtl/acc.v", *ports, "--vectors", 100, "--no-confirm", "--out", "db")
    database = stuckat.open_db("db")
    (record,) = read_records(tmp_path / "db")
    top_bit_stuck_low = f"{record.name}.n{record.netlist.output_nets[3]}.sa0"
    assert database.signature(top_bit_stuck_low)["error_max"] == 1  # A sum of 8 becomes 0.
    assert 8 / 15 < database.signature(top_bit_stuck_low)["error_median"] < 1
    assert "uint4 results" in run("db", "show", top_bit_stuck_low, "--db", "db").stdout
    with pytest.raises(stuckat.StuckatError, match="no floating-point result"):
        stuckat.inject(torch.nn.Linear(2, 2), top_bit_stuck_low, db=database)


def test_alarms_of_either_polarity_detect_alike_and_the_wrong_polarity_is_refused(tmp_path):
    def extract_duplicated_gate(gate, role):
        """Extract two copies of an AND gate, which `gate` compares to drive the alarm."""
        copies = "INPUT(a)\nINPUT(b)\nOUTPUT(y)\nOUTPUT(flag)\ny = AND(a, b)\nz = AND(a, b)\n"
        (tmp_path / "twins.bench").write_text(f"{copies}flag = {gate}(y, z)")
        options = ["--role", f"flag={role}", "--no-confirm", "--json", "--out", "db"]
        return run("extract", "twins.bench", *options)

    for gate, role in (("XOR", "alarm"), ("XNOR", "alarm_n")):
        (report,) = json.loads(extract_duplicated_gate(gate, role).stdout)
        # Of the 22 faults, 6 are silent: the comparison cannot see a stuck a, a stuck b, or a y
        # that is stuck only on its way to the output port.
        assert (report["detected"], report["silent"], report["notes"]) == (15 / 22, 6 / 22, [])

    mistaken = extract_duplicated_gate("XNOR", "alarm")
    assert mistaken.exit_code == 2
    assert re.search("on 100% of the vectors without a fault.* alarm_n", mistaken.stderr)

    # An OR of the two copies is 1 on a quarter of the vectors, even without a fault.
    (noisy,) = json.loads(extract_duplicated_gate("OR", "alarm").stdout)
    assert re.search(r"raises its alarm on 2\d% of the vectors", noisy["notes"][0])


def test_ports_with_several_lanes_are_not_taken_for_an_fma_and_an_unused_clock_is_dropped(tmp_path):
    ports = "input clk, input [15:0] a, b, c, output [15:0] y"
    (tmp_path / "lanes.v").write_text(f"module lanes ({ports}); assign y = a ^ b ^ c; endmodule")
    formats = [f"--format={port}=e4m3" for port in "abcy"]
    printed = run("extract", "lanes.v", *formats, "--vectors", 99, "--no-confirm", "--out", "db")
    assert "32 gates, 160 faults" in printed.stdout
    assert set(stuckat.open_db("db").signatures["shape"].to_pylist()) == {"element"}


def test_coverage_is_printed_and_undetected_faults_are_listed_by_name():
    printed = run("extract", "small.bench", "--no-confirm", "--out", "db").stdout
    assert "Fault coverage: 75.00% (6 of 8)" in printed
    undetected = json.loads(run("db", "list", "--undetected", "--db", "db", "--json").stdout)
    assert {(row["net"], row["stuck_at"]) for row in undetected} == {("both", 0), ("b", 1)}
    assert "small.bench:4" in run("db", "list", "--undetected", "--db", "db").stdout
    ranked = run("db", "blocks", "--db", "db", "--by", "line", "--limit", 1).stdout
    assert re.fullmatch(r"instance .*\nsmall +small.bench:5 .*\n", ranked)


def test_a_port_name_that_looks_like_a_formula_is_escaped_in_the_csv(tmp_path):
    (tmp_path / "odd.bench").write_text("INPUT(-a)\nOUTPUT(@y)\n@y = NOT(-a)\n")
    (tmp_path / "in.csv").write_text("'-a\n1\n")
    assert run("simulate", "odd.bench", "--stimulus", "in.csv").stdout == "'@y\n0\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a design"),
        (["none.v"], "none.v does not exist"),
        (["my rtl"], "my rtl is not a file"),
        (["fma_bf16", "-G", "ManBits=3"], "describe Verilog files"),
        (["fma_bf16", "--tie", "c=0"], "one design of your own"),
        (["small.bench", "./small.bench"], "two designs are named small"),
        (["small.bench", "--stimulus", BUNDLED_TRACE], "with --format"),
        (["small.bench", "--all"], "at most 7 faults fit in memory"),
    ],
)
def test_a_bad_design_gets_one_message(arguments, message, monkeypatch):
    monkeypatch.setattr(extract, "MAX_RESPONSE_BITS", 7)
    result = run("extract", *arguments, "--no-confirm", "--out", "db")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def ibex_arguments(*files):
    """Return the arguments of `extract` for some files of the lowRISC IP that comes with Ibex."""
    ip = importlib.resources.files("pythondata_cpu_ibex") / "system_verilog/vendor/lowrisc_ip/ip"
    return [*(ip / file for file in files), "-I", ip / "prim/rtl", "--json", "--out", "db"]


@pytest.mark.slow
def test_the_secded_decoder_of_ibex_is_confirmed_and_its_alarm_detects_most_errors():
    design = ibex_arguments("prim/rtl/prim_secded_39_32_dec.sv")
    (report,) = json.loads(run("extract", *design, "--role", "err_o=alarm", "--all").stdout)
    assert report["confirmed"] == report["signatures"] > 0.9 * report["collapsed"]
    assert report["rtl_check"].startswith("agrees")
    rows = stuckat.open_db("db").signatures.to_pylist()
    assert sum(row["detected"] for row in rows) > 10 * sum(row["silent"] for row in rows) > 0


@pytest.mark.slow
def test_the_ram_of_ibex_is_confirmed_and_its_cells_are_fault_sites():
    design = ibex_arguments(
        "prim_generic/rtl/prim_generic_ram_1p.sv", "prim/rtl/prim_ram_1p_pkg.sv"
    )
    sizes = ["-G", "Depth=4", "-G", "Width=8", "--vectors", 500, "--all"]
    (report,) = json.loads(run("extract", *design, *sizes).stdout)
    assert report["confirmed"] == report["signatures"] > 0.8 * report["collapsed"]
    assert report["rtl_check"].startswith("agrees")
    faults = stuckat.open_db("db").faults.to_pylist()
    silent = {row["net"] for row in faults if row["status"] == "silent"}
    assert {f"mem[{word}][{bit}]" for word in range(4) for bit in range(8)} <= silent
