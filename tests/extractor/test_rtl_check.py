"""The check of a user's netlist against their RTL, and what the database records about it.

Verilator is the oracle. The tests also confirm that running the RTL there cannot start a command,
call C or write a file.
"""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from stuckat.cocotb_tb.user_rtl.preparation import disarmed
from support import ROOT, run

DESIGNS = ROOT / "tests" / "designs"


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract(tmp_path, text, *options):
    (tmp_path / "top.sv").write_text(text)
    return run("extract", "top.sv", "--sample", 1, "--out", "db", *options)


def verdict():
    return stuckat.open_db("db").units["rtl_check"][0].as_py()


# Synthesis ignores a sensitivity list, and a simulator obeys it.
INCOMPLETE_SENSITIVITY = """module top (input [1:0] s, input a, b, output reg y, output z);
    wire [2:0] v = {a, b, a}; assign z = v[s];
    always @(a) y = a & b;
endmodule"""


@pytest.mark.slow
def test_a_late_difference_fails_the_check_even_if_another_output_is_x(tmp_path):
    # With s = 3, z reads past the end of v, and is X. In the last row only b changes, which the
    # sensitivity list misses.
    rows = ["3,0,0"] * 3000 + ["3,1,1", "3,1,0"]
    (tmp_path / "in.csv").write_text("\n".join(["s,a,b", *rows]))
    result = extract(tmp_path, INCOMPLETE_SENSITIVITY, "--stimulus", "in.csv")
    assert result.exit_code == 1
    assert (
        "On vector 3001 (s = 0x3, a = 0x1, b = 0x0), y is 0x0 in the netlist and 0x1 in Verilator"
    ) in result.stderr
    assert not (tmp_path / "db").exists()

    assert (
        extract(tmp_path, INCOMPLETE_SENSITIVITY, "--stimulus", "in.csv", "--no-confirm").exit_code
        == 0
    )
    assert "Netlist of top: not compared" in run("db", "summary", "--db", "db").stdout


@pytest.mark.slow
def test_an_x_and_a_write_out_of_range_do_not_fail_the_check(tmp_path):
    text = """module top (input clk, rst, input [3:0] a, d, output logic [3:0] y, z, sum);
        reg [3:0] m [8];
        always @(posedge clk) m[a] <= d;
        assign y = m[d[2:0]], z = m[a];
        always @(posedge clk) sum <= rst ? 0 : sum + z;
    endmodule"""
    assert extract(tmp_path, text, "--vectors", 600).exit_code == 0
    assert re.fullmatch(
        r"agrees .* 600 vectors, apart from outputs that are X .* in \d+ of them", verdict()
    )


@pytest.mark.slow
def test_a_difference_before_the_reset_does_not_fail_the_check_and_one_after_it_does(tmp_path):
    # Only synthesis obeys this attribute, so Verilator starts q at 0 and the netlist at 1.
    text = """module top (input clk, rst, d, output y, z);
        (* init = 1'b1 *) reg q, kept;
        always @(posedge clk) begin q <= !rst && d; kept <= kept; end
        assign y = q, z = kept;
    endmodule"""
    assert extract(tmp_path, text, "--vectors", 50, "--role", "z=ignore").exit_code == 0
    assert verdict().endswith("not yet reset in 1 of them")
    assert "On vector 4 " in extract(tmp_path, text, "--vectors", 50).stderr


@pytest.mark.slow
def test_reading_rtl_runs_no_command_and_writes_no_file(tmp_path):
    ran = tmp_path / "ran"
    text = (DESIGNS / "runs_a_command.v").read_text().replace("ran.txt", f"{ran}1")
    # Synthesis skips all the statements below, so only Verilator could run them.
    more = f"""
        `define RUN(name) $sys``name("touch {ran}2")
        initial $display(`RUN(tem), $fopen("{ran}3", "w"));
        initial $display($c("system(\\"touch {ran}4\\")"));
        initial begin $dumpfile("{ran}5"); $dumpvars; end
        final $display("%d", $system("touch {ran}6"));
        `ifndef VERILATOR
          assert property (@(posedge a[3]) a[0] ##[1:3] a[1][*2] |=> @(negedge a[2]) a[0]);
        `endif
    endmodule"""
    text = text.replace("opened.txt", f"{ran}7").replace("endmodule", more)
    assert extract(tmp_path, text, "--vectors", 16).exit_code == 0
    assert verdict() == "agrees with the RTL on 16 vectors"
    assert not list(tmp_path.glob("ran*"))


@pytest.mark.slow
def test_rtl_cannot_call_c_and_a_design_that_was_not_checked_says_so(tmp_path):
    text = f"""module top (input a, output y); assign y = ~a;
        import "DPI-C" function int system(string command);
        initial $display(system("touch {tmp_path}/ran"));
    endmodule"""
    assert extract(tmp_path, text, "--vectors", 16).exit_code == 0
    assert not (tmp_path / "ran").exists()
    summary = run("db", "summary", "--db", "db").stdout
    assert "Netlist of top: not compared: Verilator could not run the RTL" in summary


# Random sequences of these try to hide a system task, a directive or an import from `disarmed`,
# the function that removes from RTL whatever could run a command.
HOSTILE_PIECES = [
    "$system",
    "$c",
    "$",
    "`",
    "systemc_header",
    "import",
    '"',
    "\\",
    " ",
    "\n",
    "/",
    "*",
    ";",
]


@given(st.lists(st.lists(st.sampled_from(HOSTILE_PIECES), max_size=12), min_size=40, max_size=40))
def test_no_way_of_quoting_leaves_a_dangerous_word(samples):
    for pieces in samples:
        text = disarmed("".join(pieces))
        assert not re.search(r'\$(?!stuckat_)\w|`|\bimport\s*"|/[/*]', text), pieces


def test_state_without_a_reset_is_counted_in_the_summary_and_the_database():
    options = ["--sample", 1, "--vectors", 10, "--no-confirm", "--out", "db"]
    note = "8 flip-flops were assumed to start at 0, having no reset or initial value: s"
    assert note in run("extract", DESIGNS / "no_reset_x.v", *options).stdout
    assert note in run("db", "summary", "--db", "db").stdout
    assert stuckat.open_db("db").units["notes"].to_pylist() == [[note]]


def test_state_with_an_initial_value_or_behind_a_reset_register_is_not_counted(tmp_path):
    text = """module top (input clk, rst_n, a, output [5:0] y);
        reg first, second, low = 0, high = 1, free; reg m [2];
        initial m[0] = 0;
        always @(posedge clk) begin
          first <= rst_n & a; second <= first; low <= low ^ a; high <= high ^ a; free <= a;
          m[a] <= free;
        end
        assign y = {first, second, low, high, free, m[a]};
    endmodule"""
    (report,) = json.loads(extract(tmp_path, text, "--no-confirm", "--json").stdout)
    assert re.fullmatch("2 flip-flops were assumed .*: free, m", *report["notes"])


@pytest.mark.slow
def test_flip_flops_that_are_primitives_do_not_race(tmp_path):
    # Verilator gives a primitive a blocking assignment, so a ring of them has no safe order.
    text = """primitive flip_flop (output reg q, input d, clk);
        table 0 r : ? : 0; 1 r : ? : 1; ? f : ? : -; * ? : ? : -; endtable
    endprimitive
    module register (output q, input d, clk); wire stored;
        flip_flop (stored, d, clk); buf (q, stored);
    endmodule
    module top (input clk, rst, input [7:0] d, output [7:0] y, output [1:0] z);
        wire [7:0] next = rst ? 0 : y * y + d;
        for (genvar i = 0; i < 8; i++) register bits (y[i], next[i], clk);
        flip_flop pair [1:0] (z, {z[0], y[7]}, clk);
    endmodule"""
    assert extract(tmp_path, text, "--vectors", 100).exit_code == 0
    assert verdict() == "agrees with the RTL on 100 vectors"


@pytest.mark.slow
def test_what_verilator_simulates_against_the_standard_is_corrected(tmp_path):
    (tmp_path / "w.hex").write_text("11 22 33 44 55 66 77 88")
    (tmp_path / "rows.hex").write_text("@1 5 6 7 8 @0 1 2 3 4")
    text = """module top (input clk, input [2:0] i, input signed [2:0] s, input [7:0] d,
        output logic [31:0] lanes, output logic [7:0] down, bits, first, second,
        output logic [0:7] up, output [23:0] words);
        always @(posedge clk) lanes[i * 8 +: 8] <= d;
        always_comb begin down = 0; down[i -: 3] = d; up = 0; up[i +: 3] = d; end
        always_comb begin bits = 0; bits[s] = 1; end
        always @(posedge clk) #1 first = second + d;
        always @(posedge clk) if (i == 0) second = #1 0; else second = #1 first;
        reg [7:0] few [4], backwards [8], rows [2][4];
        initial begin
          $readmemh("w.hex", few); $readmemh("w.hex", backwards, 7, 0); $readmemh("rows.hex", rows);
        end
        assign words = {few[i[1:0]], backwards[i], rows[i[2]][i[1:0]]};
    endmodule"""
    assert extract(tmp_path, text, "--vectors", 300).exit_code == 0
    assert verdict() == "agrees with the RTL on 300 vectors"
