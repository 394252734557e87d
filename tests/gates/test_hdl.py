"""Mapping a user's Verilog and SystemVerilog to gates (`gates.hdl.mapping`).

Small designs are mapped, and their netlists run in a naive gate-by-gate simulator. The expected
values are written out here, or come from a few lines of Python. The tests also check the names and
source lines that gates keep, and the message for each thing that cannot be simulated.
"""

import itertools
import re
from collections import Counter

import numpy as np
import pytest

from stuckat.core.errors import NetlistError, OptionError
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.graph import PORT_STAGE
from stuckat.gates.simulate.bits import from_ints, split_ports
from support import ROOT, naive_outputs, numbers

DESIGNS = ROOT / "tests" / "designs"
LIBERTY = {"liberty": (DESIGNS / "cells.lib",)}
MODELS = {"cell_models": (DESIGNS / "cells.v",)}


@pytest.fixture
def map_text(tmp_path):
    """Return a function that writes some RTL to a file and maps it."""

    def write_and_map(text, name="top.sv", **options):
        (tmp_path / name).write_text(text)
        return map_design(Sources(files=(tmp_path / name,), **options))

    return write_and_map


def map_file(name, **options):
    """Map one of the files in tests/designs."""
    return map_design(Sources(files=(DESIGNS / name,), **options))


def outputs(netlist, **columns):
    """Simulate a netlist. Each input and output port has a list, with a number for each cycle."""
    bits = np.hstack([from_ints(columns[port.name], port.width) for port in netlist.inputs])
    ports = split_ports(netlist.outputs, naive_outputs(netlist, bits))
    return {port.name: numbers(part) for port, part in ports}


def gates_per_line(netlist):
    """Count the gates that come from each source line, keyed by (instance, "file:line")."""
    stages = (netlist.stages[stage] for stage in netlist.stage_of[netlist.input_bits :])
    return Counter((stage.name, stage.source) for stage in stages)


def input_roles(netlist):
    return {port.name: port.role for port in netlist.inputs if port.role}


def test_a_struct_from_a_package_is_one_port():
    assert outputs(map_file("package_import.sv").netlist, pair=[0xF9]) == {"sum": [0x18]}


def test_a_memory_write_shows_in_the_next_cycle_and_its_bits_have_names():
    netlist = map_file("small_ram.v").netlist
    actual = outputs(netlist, write=[1, 0, 0, 0], address=[2, 2, 1, 2], data=[0xA5, 0, 0, 0])
    assert actual == {"word": [0, 0xA5, 0, 0xA5]}
    stored = {f"words[{word}][{bit}]" for word in range(4) for bit in range(8)}
    assert {netlist.names[net] for net in netlist.flip_flops} == stored


def test_an_asynchronous_reset_acts_in_the_same_cycle(capsys):
    result = map_file("async_reset.v")
    actual = outputs(result.netlist, rst_n=[1, 1, 1, 0, 1], step=[3] * 5)
    assert actual == {"total": [0, 3, 6, 0, 0]}
    assert (result.top, result.clock) == ("async_reset", "clk")
    assert input_roles(result.netlist) == {"rst_n": "reset_n"}
    stderr = capsys.readouterr().err
    assert "the clock is clk" in stderr
    assert "rst_n is a reset, active low" in stderr


def test_gates_keep_their_instance_and_line_and_constants_fold_across_instances(map_text):
    netlist = map_text("""module alu (input [3:0] a, b, input on, output [3:0] y);
        wire [3:0] sum = a + b;
        assign y = on ? sum : a * b;
    endmodule
    module top (input [3:0] a, b, output [3:0] y, z);
        for (genvar i = 0; i < 1; i++) begin : lane alu u_alu (a, b, 1'b1, y); end
        assign z = y ^ a;
    endmodule""").netlist
    assert set(gates_per_line(netlist)) == {("lane[0].u_alu", "top.sv:2"), ("top", "top.sv:7")}
    assert gates_per_line(netlist)["top", "top.sv:7"] == 4
    assert netlist.names[netlist.outputs[0].nets[3]] == "lane[0].u_alu.sum[3]"
    assert netlist.names[:2] == ("a[0]", "a[1]")
    assert {netlist.stages[stage].name for stage in netlist.stage_of[:8]} == {PORT_STAGE}


def test_instances_with_an_interface_port_and_no_modport_keep_their_paths(map_text):
    netlist = map_text("""interface link; logic [1:0] d; endinterface
    module leaf (input [1:0] a, link out);
        always_comb if (a[0]) out.d = a + 1; else out.d = ~a;
    endmodule
    module top (input [1:0] a, b, output [3:0] y);
        link p (), q (); leaf one (a, p); leaf two (b, q);
        assign y = {p.d, q.d};
    endmodule""").netlist
    assert set(gates_per_line(netlist)) == {("one", "top.sv:3"), ("two", "top.sv:3")}
    assert len(set(gates_per_line(netlist).values())) == 1


def test_copies_made_on_purpose_stay_apart_even_on_one_line(map_text):
    netlist = map_text("""module top (input clk, input [3:0] a, b, output [3:0] y, output alarm);
        logic [2:0][3:0] r;
        always @(posedge clk) for (int i = 0; i < 3; i++) r[i] <= a & b;
        assign y = r[0] & r[1] | r[0] & r[2] | r[1] & r[2];
        assign alarm = (a[0] ^ b[0]) != (a[0] ^ b[0]);
    endmodule""").netlist
    assert len({netlist.fanin[net][0] for net in netlist.flip_flops}) == 12
    assert gates_per_line(netlist)["top", "top.sv:5"] == 3


def test_primitives_stay_as_written_and_ports_follow_the_header(map_text):
    netlist = map_text(
        """module top (y, c, b, a); input a, b, c; output y;
        (* src = "other.v:9.1" *) not (p, a); not (q, p); buf (r, q);
        nand (s, r, b, c); nor (t, s, 1'b0); xnor (y, t, t); endmodule""",
        "top.v",
    ).netlist
    assert [port.name for port in netlist.inputs] == ["c", "b", "a"]
    written = ["not", "not", "buf", "nand", "zero", "nor", "xnor"]
    assert sorted(netlist.kinds[3:]) == sorted(written)
    assert len(netlist.fanin[netlist.kinds.index("nand")]) == 3
    assert set(gates_per_line(netlist)) == {("top", "top.v:2"), ("top", "top.v:3")}


@pytest.mark.parametrize("cells", [LIBERTY, MODELS], ids=["liberty", "models"])
def test_library_cells_keep_their_gates_on_the_line_that_instantiates_them(cells):
    result = map_file("structural.v", **cells)
    netlist = result.netlist
    assert (result.clock, input_roles(netlist)) == ("ck", {"rn": "reset_n", "sn": "reset_n"})
    counts = gates_per_line(netlist)
    cell_lines = (7, 8, 9, 10, 11, 13, 14, 15)
    assert set(counts) == {("structural", f"structural.v:{line}") for line in cell_lines}
    for line, gates in {7: 1, 8: 1, 10: 2, 14: 1, 15: 1}.items():
        assert counts["structural", f"structural.v:{line}"] == gates
    assert len(netlist.fanin[netlist.names.index("n3")]) == 3

    # Compare with a Python model of structural.v. Each reset is idle in 80% of the cycles.
    rows = np.random.default_rng(0).random((200, 4)) < [0.8, 0.8, 0.5, 0.5]
    state, expected = 0, []
    for rn, sn, a, b in rows.tolist():
        q = rn and (state or not sn)
        qn, n3 = sn and not q, not (a and b)
        expected.append([not ((a and n3 and q) or qn), q, qn])
        state = n3 ^ q if rn and sn else q
    assert naive_outputs(netlist, rows.astype(np.uint8))[:, :3].tolist() == expected


@pytest.mark.parametrize(
    ("cell", "cells", "message"),
    [
        ("ODD odd (.A(a), .Y(y))", LIBERTY, "'odd', a ODD, has a function that we cannot read"),
        ("INV open (.Y(y))", LIBERTY, "pin A of 'open' is not connected"),
    ],
)
def test_a_cell_that_cannot_be_simulated_is_refused_where_it_is_used(
    map_text, cell, cells, message
):
    with pytest.raises(NetlistError, match=rf"top\.sv:2: {message}"):
        map_text(f"module top (input a, output y);\n{cell}; endmodule", **cells)


def test_initial_values_and_a_rom_are_honoured():
    netlist = map_file("registers.sv").netlist
    idle = {port.name: [0] * 3 for port in netlist.inputs}
    actual = outputs(netlist, **idle | {"rst_n": [1] * 3, "address": [2, 5, 3], "other": [1, 6, 3]})
    assert actual["started"] == [0b0110, 0b1100, 0b1000]
    assert (actual["square"], actual["stored"]) == ([4, 0x19, 0], [1, 6, 3])
    assert actual["linked"][0] == 9 * 3 % 16


def test_x_becomes_zero_with_a_note(map_text, capsys):
    netlist = map_text("""module top (input [1:0] s, output logic y, z, w);
        assign y = s[0] ? 1'b1 : 1'bx, w = 'x;
        always_comb unique case (s) 0: z = 1; 3: z = 1; endcase
    endmodule""").netlist
    assert outputs(netlist, s=[0, 1, 2, 3]) == {"y": [0, 1, 0, 1], "z": [1, 0, 0, 1], "w": [0] * 4}
    assert re.search(r"X .* becomes 0, at .*top\.sv:2.*top\.sv:3", capsys.readouterr().err)


def test_a_vector_whose_bits_read_its_lower_bits_is_not_a_loop(map_text):
    netlist = map_text("""module top (input [3:0] a, output [4:0] c);
        assign c = {(c[3:0] & a) | (~c[3:0] & ~a), 1'b1};
    endmodule""").netlist
    # Bit 0 is 1, and each further bit says whether the bit below it equals that bit of a.
    chains = (
        itertools.accumulate(bits, int.__eq__, initial=1)
        for bits in from_ints(range(16), 4).tolist()
    )
    assert outputs(netlist, a=range(16))["c"] == numbers(chains)


COUNTER = """module top (input clk, {port}, mask, output reg [1:0] y);
    always @(posedge clk) if ({condition}) y <= 0; else y <= y + mask; endmodule"""


@pytest.mark.parametrize(
    ("port", "condition", "resets", "expected"),
    [
        ("rst", "!rst", None, {"rst": "reset_n"}),
        ("restart", "restart", None, {"restart": "reset"}),
        ("rst_n", "rst_n ^ y[0]", None, {"rst_n": "reset_n"}),
        ("go", "go ^ y[0]", None, {}),
        ("rst", "rst", (), {}),
        ("go", "!go", ("go",), {"go": "reset_n"}),
        ("rst", "rst", ("mask=0",), {"mask": "reset_n"}),
    ],
)
def test_the_level_of_a_reset_comes_from_the_option_the_logic_or_the_name(
    map_text, port, condition, resets, expected
):
    """`resets` holds the values of `--reset`: None infers the resets, and () says there are none.

    `expected` gives each reset's role, which is "reset" if active high and "reset_n" if active low.
    """
    netlist = map_text(COUNTER.format(port=port, condition=condition), resets=resets).netlist
    assert input_roles(netlist) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resets": ("go",)}, "write go=0 or go=1"),
        ({"resets": ("gone",)}, "unknown input port 'gone'; choose from go, mask"),
        ({"clocks": ("go",)}, "clocked by 'clk', not by 'go'"),
        ({"top": "tip"}, "'tip' is not a module.*could be top"),
        ({"parameters": ("Width=3",)}, "'Width' does not exist"),
    ],
)
def test_an_option_that_does_not_fit_the_design_is_refused(map_text, options, message):
    with pytest.raises(OptionError, match=message):
        map_text(COUNTER.format(port="go", condition="go ^ y[0]"), **options)


def test_several_candidates_for_the_top_are_listed(map_text):
    text = "".join(f"module {name} (input a, output y); assign y = a; endmodule\n" for name in "pq")
    with pytest.raises(OptionError, match="top: p, q"):
        map_text(text)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("latch.v", r"latch\.v:2: 'held' is a latch"),
        ("loop.v", r"loop\.v:2: combinational loop: back -> y -> back"),
        ("missing_cell.v", r"missing_cell\.v:2: unknown module 'vendor_dff_x1'"),
    ],
)
def test_a_refusal_names_the_signal_and_the_users_file_and_line(name, message):
    with pytest.raises(NetlistError, match=f"^{re.escape(str(DESIGNS))}/{message}"):
        map_file(name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("always_comb if (a) begin if (b) y = 1; end else y = 0;", "2: 'y' is a latch"),
        ("wire w; assign w = a, w = b, y = w;", "2: 'w' has several drivers"),
        ("wire w; assign y = w & a;", "2: nothing drives 'w'"),
        ("logic w; assign y = w & a;", "2: nothing drives 'w'"),
        ("logic m[2]; assign y = m[a];", "2: nothing writes the memory 'm'"),
        ("assign y = a ? b : 1'bz;", "2: 'y' is tri-state"),
        ("tri1 w; assign y = w;", "2: `tri1 w` has no gates"),
        ("assign y = a +;", "2: expected expression"),
        ("hollow u (a, y);", "2: 'u' is a black box: give a model of hollow"),
        ("always @(posedge c) y <= a ^ c;", "2: the clock 'c' is read as data"),
        ("reg r; always @(posedge c) r <= a; always @(posedge b) y <= r;", "2: .*'c', but .*'b'"),
        (
            "always @(posedge c, posedge a) if (a) y <= b; else y <= 0;",
            "2: .*asynchronously from 'b'",
        ),
        ("initial y = $random; always @(posedge c) y <= a;", r"2: .*\$random"),
        ('reg m[2]; initial $readmemh("no.hex", m); assign y = m[a];', "2: .*'no.hex'"),
        ('`include "absent.svh"', "2: 'absent.svh'.*-I"),
        ('if (1) $error("too wide");', "2: .*too wide"),
        ("// synopsys translate_off", "2: translate_off is never ended"),
    ],
)
def test_what_cannot_be_simulated_is_refused(map_text, body, message):
    text = f"module top (input a, b, c, output logic y);\n{body}\nendmodule\n"
    with pytest.raises(NetlistError, match=rf"top\.sv:{message}"):
        map_text(text + "module hollow (input a, output y); endmodule", top="top")


def test_an_inout_port_is_refused(map_text):
    with pytest.raises(NetlistError, match=r"top\.sv:1: 'pad' is an inout"):
        map_text("module top (inout pad, output y); assign y = pad; endmodule")


@pytest.mark.parametrize(
    "body",
    [
        "reg [63:0] m[1<<24]; always @(posedge c) m[a] <= b; assign y = m[b];",
        "assign y = a * b;",
        "reg [600000:0] r; always @(posedge c) r <= {r, a}; assign y = r[600000];",
    ],
)
def test_a_huge_design_is_refused_before_its_gates_are_made(map_text, monkeypatch, body):
    # `_checked_order` runs once the gates are made, so a design that gets that far fails the test.
    monkeypatch.setattr("stuckat.gates.hdl.mapping.flow._checked_order", None)
    with pytest.raises(NetlistError, match="the limit is 500,000"):
        map_text(f"module top (input c, input [999:0] a, b, output [999:0] y); {body} endmodule")


def write_awkward_design(folder, *, encode, comment):
    """Write a design with escaped names, macros, an include and two files of the same name.

    `comment` goes into its comments, and `encode` turns each file's text into bytes.
    """
    texts = {
        "one/top.sv": f"""`include "sub dir/width.svh" // {comment} \\
            module \\t;op #(parameter Step = 1) (input [`W-1:0] \\a"b , output [`W-1:0] \\y[0] );
              /* {comment} */ leaf \\u.0 (\\a"b + Step + amounts::Extra, \\y[0] );
              // pragma translate_off
              not for synthesis
              // pragma translate_on
            endmodule""",
        "two/top.sv": "module leaf (input [`W-1:0] a, output [`W-1:0] y);"
        "assign y = `FLIP(a); endmodule",
        "last.sv": "package amounts; localparam Extra = `EXTRA; endpackage",
        "inc/sub dir/width.svh": "`define W 70\n`define FLIP(v) /* all\n */ ~ // of \\\n v\n",
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(text))
    return Sources(
        files=tuple(folder / name for name in list(texts)[:3]),
        include_dirs=(folder / "inc",),
        defines=("EXTRA=4", 'UNUSED="; !touch gotcha #"'),
        parameters=("Step=(1 + 2)",),
    )


def test_digests_ignore_paths_and_encodings_but_not_the_text_of_an_include(tmp_path):
    plain = map_design(write_awkward_design(tmp_path / "plain", encode=str.encode, comment="é"))
    assert (plain.top, plain.netlist.unit) == ("t;op", "t_op")
    assert outputs(plain.netlist, **{'a"b': [1 << 69]}) == {"y[0]": [(1 << 69) - 1 - 7]}
    assert {name for name, _ in gates_per_line(plain.netlist)} == {"t;op", "u.0"}

    def windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    sources = write_awkward_design(tmp_path / "a; 'b\"\n$é", encode=windows, comment="é")
    moved = map_design(sources)
    assert (moved.netlist.digest, moved.source_digest) == (
        plain.netlist.digest,
        plain.source_digest,
    )
    latin = write_awkward_design(
        tmp_path / "latin", encode=lambda text: text.encode("latin-1"), comment="ÿ µ"
    )
    assert map_design(latin).netlist.digest == plain.netlist.digest

    header = sources.include_dirs[0] / "sub dir" / "width.svh"
    header.write_bytes(header.read_bytes() + b"`define MORE")
    assert map_design(sources).source_digest != plain.source_digest


def test_verilog_2001_may_use_systemverilogs_keywords_as_names(map_text):
    text = "module top (input logic, priority, output do); assign do = logic & priority; endmodule"
    assert outputs(map_text(text, "top.v").netlist, logic=[1, 1], priority=[0, 1]) == {"do": [0, 1]}


@pytest.mark.parametrize(
    "header",
    [
        "(* full_case *) case (s)",
        "(* parallel_case, full_case *)\n casez (s)",
        "(* full_case *) (* parallel_case *) case (s)",
        "case (s) // synopsys parallel_case full_case\n",
        "case (s) /* the state */ /* synthesis full_case */",
    ],
)
def test_a_full_case_makes_no_latch_and_keeps_a_value_assigned_before_it(map_text, header):
    text = f"""module top (input [1:0] s, output reg y, z);
        always @* begin z = 1; {header} 0: y = 1; 1: {{y, z}} = 0; 2: y = 1; endcase end
    endmodule"""
    actual = outputs(map_text(text, "top.v").netlist, s=[0, 1, 2, 3])
    assert actual == {"y": [1, 0, 1, 0], "z": [1, 0, 1, 1]}


def test_repeat_loops_nest_and_a_final_block_may_print(map_text):
    netlist = map_text("""module top (input [3:0] a, output reg [3:0] y);
        always @* begin y = a; repeat (2) repeat (1 + 2) y = y + 1; repeat (0) y = 0; end
        final $display("repeat (2)");
    endmodule""").netlist
    assert outputs(netlist, a=[1, 12]) == {"y": [7, 2]}


def test_a_register_with_a_set_and_a_reset_may_be_a_whole_branch_of_a_generate(map_text):
    netlist = map_text("""module top #(parameter P = 1) (input clk, r, s, d, output reg q);
        if (P) always @(posedge clk or posedge r or posedge s)
            if (r) q <= 0; else if (s) q <= 1; else q <= d;
        else always @(posedge clk) q <= d;
    endmodule""").netlist
    actual = outputs(netlist, r=[0, 0, 1, 0, 0], s=[0, 0, 0, 1, 0], d=[1, 0, 1, 0, 0])
    assert actual == {"q": [0, 1, 0, 1, 1]}


def test_files_and_instances_with_the_same_name_stay_apart(tmp_path):
    texts = {
        "add/unit.v": "module add (input a, b, output y); assign y = a ^ b; endmodule",
        "mul/unit.v": "module mul (input a, b, output y); assign y = a & b; endmodule",
        "top.v": "module top (input a, b, output x, y, z); assign z = a | b;\n"
        "add top (a, b, x); mul ports (a, b, y); endmodule",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    netlist = map_design(Sources(files=tuple(tmp_path / name for name in texts))).netlist
    assert set(gates_per_line(netlist)) == {
        ("top", "top.v:1"),
        ("top.top", "add/unit.v:1"),
        ("top.ports", "mul/unit.v:1"),
    }


@pytest.mark.parametrize(
    ("name", "is_reset"), [("wb_rst_i", True), ("cpu_reset", True), ("first", False)]
)
def test_a_reset_may_have_any_prefix_and_a_missing_one_is_noted(map_text, capsys, name, is_reset):
    netlist = map_text(f"""module top (input clk, {name}, a, output reg [3:0] y, output reg z);
        always @(posedge clk) begin z <= a; y <= {name} ? 0 : y + 1; end
    endmodule""").netlist
    assert input_roles(netlist) == ({name: "reset"} if is_reset else {})
    assert ("no reset was found" in capsys.readouterr().err) != is_reset
