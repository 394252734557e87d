"""The rewrites that let Yosys read a design, checked by the outputs of the mapped netlist.

Each test states the outputs that its Verilog should give, and runs the netlist on the naive
simulator in `support.py`.
"""

import numpy as np
import pytest

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.mapping import elaborate
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.simulate.bits import from_ints
from support import naive_outputs, numbers


def nested(expression):
    return "(" * 20 + expression + ")" * 20


def netlist_of_text(folder, text, name="top.sv"):
    (folder / name).write_text(text)
    return map_design(Sources(files=(folder / name,))).netlist


def netlist_of_body(folder, body, name="top.sv"):
    text = f"module top #(parameter P = 1) (input [1:0] a, output reg [1:0] y);\n{body}\nendmodule"
    return netlist_of_text(folder, text, name)


def truth_table(netlist):
    """Return the output y for a = 0, 1, 2 and 3."""
    return numbers(naive_outputs(netlist, from_ints(range(4), 2)))


@pytest.mark.parametrize(
    "body",
    [
        f"always @* begin y = a; repeat {nested('3')} y = y - 1; end",
        f"always @* begin y = a + 1; if (a == 1) $finish{nested('0')}; end",
        f'always @* begin y = a + 1; if (a == 1) $error("%d", {nested("a")}); end',
        f"""always @* y = a + 1 + $test$plusargs{nested('"fast"')};""",
        f"""always @* case {nested("a")} // synopsys full_case
              0: y = 1; 1: y = 2; 2: y = 3;
            endcase""",
        f"""wire [1:0] late; always @* y = late + 1;
            specify $setuphold(posedge a[0], a, {nested("1")}, 1, , , , , late); endspecify""",
    ],
    ids=["repeat", "finish", "error", "plusargs", "full_case", "specify"],
)
def test_parentheses_may_nest_to_any_depth(tmp_path, body):
    assert truth_table(netlist_of_body(tmp_path, body)) == [1, 2, 3, 0]


def test_ports_follow_the_header_after_deeply_nested_parameters(tmp_path):
    text = f"""module top #(parameter P = {nested("1")}) (y, b, a);
        input a, b; output y; assign y = a & ~b;
    endmodule"""
    assert [port.name for port in netlist_of_text(tmp_path, text).inputs] == ["b", "a"]


def test_code_within_a_string_is_not_rewritten(tmp_path):
    code = "always @(posedge c, posedge r, posedge s) if (r) ; else if (s) ; else ;"
    body = f'localparam Text = "{code}"; always @* y = $bits(Text) == {8 * len(code)} ? ~a : a;'
    assert truth_table(netlist_of_body(tmp_path, body)) == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("top.sv", 'always @* begin y = a; if (a == 1) $fatal(1, "one"); end'),
        ("top.v", "wire [1:0] logic = a; always @* y = logic;"),
    ],
    ids=["a check of a signal", "a keyword as a name"],
)
def test_yosys_reads_a_design_only_once(tmp_path, monkeypatch, name, body):
    runs, run_yosys = [], elaborate.run_yosys

    def counted(passes, folder):
        runs.append(passes)
        return run_yosys(passes, folder)

    monkeypatch.setattr(elaborate, "run_yosys", counted)
    assert truth_table(netlist_of_body(tmp_path, body, name)) == [0, 1, 2, 3]
    assert len(runs) == 1


CHECKED_PARAMETER = """function int checked(int p); if (p > {limit}) $error("too big");
    return p; endfunction
    localparam Step = checked(P); always @* y = a + checked(a) + Step;"""


def test_a_failed_check_in_a_constant_function_refuses_the_design(tmp_path):
    with pytest.raises(NetlistError, match=r"top\.sv:2: \$error encountered: too big"):
        netlist_of_body(tmp_path, CHECKED_PARAMETER.format(limit=0))


def test_a_function_that_checks_a_parameter_may_also_be_called_on_a_signal(tmp_path):
    netlist = netlist_of_body(tmp_path, CHECKED_PARAMETER.format(limit=1))
    assert truth_table(netlist) == [1, 3, 1, 3]


@pytest.mark.parametrize(
    "body",
    ['always @* if (a) $display("a") y = a;', "(* keep wire w; always @* y = a;", "specify"],
)
def test_removing_a_construct_does_not_hide_that_it_was_never_closed(tmp_path, body):
    with pytest.raises(NetlistError, match="expected"):
        netlist_of_body(tmp_path, body)


def test_comparing_a_variable_with_x_does_not_count_as_driving_it(tmp_path):
    with pytest.raises(NetlistError, match="nothing drives 'w'"):
        netlist_of_body(tmp_path, "logic w; always @* y = w == 1'bx ? a : w;")


def test_a_set_and_a_reset_may_be_tested_by_comparisons(tmp_path):
    text = """module top (input clk, r, s, d, output reg q);
        always @(posedge clk, negedge r, posedge s) begin : register
          if (r == 1'b0) q <= 0; else if (s == 1) q <= 1; else q <= d;
        end
    endmodule"""
    # Each row gives r, s and d for one cycle.
    rows = np.array([[1, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], dtype=np.uint8)
    assert numbers(naive_outputs(netlist_of_text(tmp_path, text), rows)) == [0, 1, 0, 1, 1]
