"""The parts of a design that Yosys drops or misreads: memory files, waits, macros, names and X.

Each design is mapped and run on the naive simulator in `support.py`. The expected values are worked
out from the Verilog standard. A *wait* is a delay, an event control or a `wait` statement within a
block, such as `#5` or a second `@(posedge clk)`.
"""

import contextlib
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzing import bad_files
from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.slang import ParsedDesign
from stuckat.gates.hdl.source.staging import stage
from stuckat.gates.simulate.bits import from_ints, split_ports
from support import ROOT, naive_outputs, numbers

DESIGNS = ROOT / "tests" / "designs"


def map_file(name):
    return map_design(Sources(files=(DESIGNS / name,)))


def map_text(folder, text, top="top", **others):
    """Map `text` as top.sv. A keyword such as `w_hex` gives the content of the file w.hex."""
    for name, content in others.items():
        (folder / name.replace("_", ".")).write_text(content)
    (folder / "top.sv").write_text(text)
    return map_design(Sources(files=(folder / "top.sv",), top=top))


def outputs(netlist, **columns):
    bits = np.hstack([from_ints(columns[port.name], port.width) for port in netlist.inputs])
    ports = split_ports(netlist.outputs, naive_outputs(netlist, bits))
    return {port.name: numbers(part) for port, part in ports}


def lines_of(netlist):
    """Return the source lines of the gates, without the inputs and the constants."""
    gates = (net for net in range(len(netlist)) if netlist.fanin[net])
    return {netlist.stages[netlist.stage_of[net]].source for net in gates}


def test_a_memory_file_fills_two_dimensions_row_by_row():
    assert outputs(map_file("readmem_2d.sv").netlist, a=range(4)) == {"y": [0x11, 0x22, 0x33, 0x44]}


BOUNDS = st.tuples(st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=12)
@given(st.lists(BOUNDS, min_size=1, max_size=3), st.integers(-2, 3), st.booleans())
def test_a_memory_file_goes_from_the_lowest_index_to_the_highest(
    tmp_path_factory, bounds, surplus, is_memory
):
    """`bounds` gives [left:right] for each dimension of the array.

    The file has `surplus` more words than the array has elements, or fewer if that is negative.
    """
    elements = list(itertools.product(*(range(min(pair), max(pair) + 1) for pair in bounds)))
    words = list(range(1, max(len(elements) + surplus, 1) + 1))
    declared = "".join(f"[{left}:{right}]" for left, right in bounds)
    selects = "".join(f"[a[{2 * axis} +: 2]]" for axis in range(len(bounds)))
    # Yosys keeps an array that is used as a whole as one wide variable, and not as a memory.
    read = f"m{selects};" if is_memory else f"n{selects}; wire [7:0] n {declared} = m;"
    netlist = map_text(
        tmp_path_factory.mktemp("rom"),
        f"""module top (input [5:0] a, output [7:0] y); reg [7:0] m {declared};
            initial $readmemh("w.hex", m); assign y = {read} endmodule""",
        w_hex="\n".join(f"{word:x}" for word in words),
    ).netlist
    addresses = [
        sum(index << 2 * axis for axis, index in enumerate(indices)) for indices in elements
    ]
    assert outputs(netlist, a=addresses)["y"] == [*words, 0, 0][: len(elements)]


def test_each_instance_loads_its_own_file_into_its_own_shape(tmp_path):
    netlist = map_text(
        tmp_path,
        """module rom #(parameter File = "", Columns = 2) (input [2:0] a, output [3:0] y);
            reg [3:0] m [2][Columns];
            initial begin m[0][1] = 15; $readmemb(File, m); end
            assign y = m[a[2]][a[1:0]];
        endmodule
        module top (input [2:0] a, output [3:0] y, z);
            rom #("p.mem", 2) p (a, y); rom #("q.mem", 3) q (a, z);
        endmodule""",
        p_mem="1 10 // a comment\n11 1_00",
        q_mem="@1 101 110 111 @0 1",
    ).netlist
    actual = outputs(netlist, a=[0, 1, 4, 5, 6])
    assert actual == {"y": [1, 2, 3, 4, 0], "z": [1, 15, 5, 6, 7]}


def test_a_load_that_a_parameter_turns_off_needs_no_file_and_a_gap_is_noted_as_x(tmp_path):
    mapped = map_text(
        tmp_path,
        """module rom #(parameter File = "", Hex = 1) (input [1:0] a, output [7:0] y);
            reg [7:0] m [2][2];
            initial if (File == "") m[0][0] = 7;
              else if (Hex) $readmemh(File, m); else $readmemb(File, m);
            assign y = m[a[1]][a[0]];
        endmodule
        module top (input [1:0] a, output [7:0] y, z);
            rom #("w.hex") loaded (a, y); rom empty (2'd0, z);
        endmodule""",
        w_hex="a b c",
    )
    assert outputs(mapped.netlist, a=range(4)) == {"y": [10, 11, 12, 0], "z": [7] * 4}
    assert "a word never loaded" in mapped.notes[0]


@pytest.mark.parametrize(
    ("call", "content", "message"),
    [
        ('"w.hex", m', "1 2g", "'2g' is not a number"),
        ('"w.hex", m', "@2 1", "the address 0x2 is outside the array"),
        ('"none.hex", m', "", "failed to open file 'none.hex'"),
    ],
)
def test_a_bad_memory_file_is_refused_with_the_line_that_loads_it(tmp_path, call, content, message):
    text = f"""module top (input a, output [7:0] y); reg [7:0] m [2][2];
        initial $readmemh({call}); assign y = m[a][0]; endmodule"""
    with pytest.raises(NetlistError, match=rf"top\.sv:2:.* {message}"):
        map_text(tmp_path, text, w_hex=content)


@settings(max_examples=100)
@given(
    bad_files("@1 a_b 0x // two\n@0 /* first */ 12 3", [*"@_xzg?-\n;", "@ffffffffff", "/*", "//"])
)
def test_any_memory_file_gives_only_assignments_of_numbers_or_an_error(tmp_path_factory, content):
    folder = tmp_path_factory.mktemp("memory")
    (folder / "w.hex").write_bytes(content)
    (folder / "t.sv").write_text(
        'module t; reg [7:0] m [2][2]; initial $readmemh("w.hex", m); endmodule'
    )
    with contextlib.suppress(NetlistError):
        staged = stage(Sources(files=(folder / "t.sv",)))
        staged.write(folder)
        (edit,) = memory_file_edits(ParsedDesign(folder, staged.files), staged)
        assignments = edit.text.rpartition("begin")[2]
        assert re.fullmatch(r"(?: m \[[01]\]\[[01]\] = 8'h[0-9a-fxz]+;)* +end end", assignments)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("intra_event.sv", r":3: 'q' is written by a block that waits at `repeat\(2\)"),
        ("two_waits.sv", r":4: 'q' is written by a block that waits at `@\(posedge clk\)`"),
        ("init_delay.sv", ":3: 'go' is written after `#1000000` in an initial block"),
    ],
)
def test_a_wait_is_refused_and_never_dropped(name, message):
    with pytest.raises(NetlistError, match=message):
        map_file(name)


WAITING = """module top (input clk, d, output y); reg q, other; reg m [2]; assign y = {read};
    {body}
endmodule"""


@pytest.mark.parametrize(
    ("body", "read"),
    [
        ("always begin @(posedge clk); q <= d; end", "q"),
        ("task tick; @(posedge clk); endtask always @(posedge clk) begin tick; q <= d; end", "q"),
        ("always @(posedge clk) {other, q} <= @(negedge clk) {d, d};", "q"),
        ("always @(posedge clk) begin @(posedge clk); m[d] <= 1; end", "m[d]"),
        ("initial begin q = 0; repeat (3) begin q = ~q; #5; end end", "q ^ d"),
        ("initial q = #5 1;", "q ^ d"),
        ("initial #5 {>>{q, other}} = 2'b11;", "q ^ d"),
        ("always @(posedge clk) begin wait (other); q <= d; end", "q"),
        ("initial begin wait (d); q = 1; end", "q ^ d"),
        ("initial begin m[0] = 0; @(posedge clk) m[1] = 1; end", "m[d]"),
        ("struct packed {logic a, b;} s; initial #2 s.b = 1;", "s[0] ^ d"),
    ],
)
def test_every_form_of_wait_is_refused(tmp_path, body, read):
    """`body` writes a variable after a wait, and `read` is the expression for the output y."""
    with pytest.raises(NetlistError, match=r"top\.sv:2: '[qms]' is written"):
        map_text(tmp_path, WAITING.format(body=body, read=read))


@pytest.mark.parametrize(
    "body",
    [
        "initial begin q = 1; #5 other = 1; @(posedge clk) $display(q); end",
        "initial #0 q = 1;",
        "localparam Slow = 0; initial begin if (Slow) #10; q = 1; end",
        "always begin @(d); q = d | ~d; end",
        "initial q = 1; always @(posedge clk) #1 q <= #2 1;",
        "initial q = 1; if (0) always @(posedge clk) @(posedge clk) q <= d;",
        "initial q = 1; endmodule module bench (input clk); reg q; initial @(clk) q = 1;",
    ],
)
def test_a_wait_that_no_output_depends_on_is_accepted(tmp_path, body):
    netlist = map_text(tmp_path, WAITING.format(body=body, read="q ^ d")).netlist
    assert outputs(netlist, **{port.name: [0, 1] for port in netlist.inputs}) == {"y": [1, 0]}


def test_a_macros_gates_are_on_the_line_that_uses_it():
    assert lines_of(map_file("macro_line.sv").netlist) == {"macro_line.sv:5", "macro_line.sv:6"}


def test_macros_expand_as_text_and_each_inclusion_sees_its_own(tmp_path):
    netlist = map_text(
        tmp_path,
        """`define W 4
        `define NEG -1
        `define PORT(name) output [`W-1:0] name``_o
        `define TWO_LINES(a) (a + \\
            a)
        module top (input [`W-1:0] \\a+b , `PORT(x), `PORT(y), `PORT(z));
          `define TARGET x_o
          `include "step.svh"
          `define TARGET y_o
          `undef NEG
          `define NEG `W'd2
          `include "step.svh"
          assign z_o = `TWO_LINES(
            \\a+b ) ^ `W'h9;
        endmodule""",
        step_svh="// one line\nassign `TARGET = \\a+b -`NEG;",
    ).netlist
    assert outputs(netlist, **{"a+b": [5]}) == {"x_o": [6], "y_o": [3], "z_o": [10 ^ 9]}
    assert lines_of(netlist) == {"step.svh:2", "top.sv:13"}


def test_verilog_2001_with_macros_may_use_systemverilogs_keywords_as_names(tmp_path):
    (tmp_path / "old.v").write_text("""`define STEP 1
        module top (input [1:0] priority, input bit, output [3:0] do);
          wire [3:0] type = priority + bit; assign do = type + `STEP;
        endmodule""")
    netlist = map_design(Sources(files=(tmp_path / "old.v",))).netlist
    assert outputs(netlist, priority=[3], bit=[1]) == {"do": [5]}


def test_an_unknown_macro_is_refused_on_its_line(tmp_path):
    with pytest.raises(NetlistError, match=r"top\.sv:2: unknown macro .*`WIDTH.*-D"):
        map_text(tmp_path, "module top (input a, output y);\nassign y = `WIDTH; endmodule")


def test_an_arrays_nets_have_their_elements_names():
    netlist = map_file("array_names.v").netlist
    kinds = dict(zip(netlist.names, netlist.kinds, strict=True))
    named = {name: kind for name, kind in kinds.items() if name.startswith("arr")}
    assert named == {"arr[0][0]": "and", "arr[0][1]": "and", "arr[1][0]": "xor", "arr[1][1]": "xor"}


@pytest.mark.parametrize("stored", [False, True], ids=["nets", "flip-flops"])
@pytest.mark.parametrize(
    ("declaration", "bits"),
    [
        ("logic [0:1] v [3:2]", ["[3][0]", "[3][1]", "[2][0]", "[2][1]"]),
        ("logic [5:4] v [1:2]", ["[1][4]", "[1][5]", "[2][4]", "[2][5]"]),
        ("logic [1:0][0:1] v", ["[0][0]", "[0][1]", "[1][0]", "[1][1]"]),
        ("logic v [2][1:0]", ["[0][0]", "[0][1]", "[1][0]", "[1][1]"]),
        ("logic [0:0] v [4]", ["[0][0]", "[1][0]", "[2][0]", "[3][0]"]),
        ("struct packed {logic p; logic [2:0] q;} v", [".p", ".q[0]", ".q[1]", ".q[2]"]),
        ("struct {logic p, q;} v [2]", ["[0].p", "[0].q", "[1].p", "[1].q"]),
    ],
)
def test_each_bit_is_named_as_the_source_selects_it(tmp_path, declaration, bits, stored):
    write = "always @(posedge clk) v{} <= a[{}];" if stored else "assign v{} = ~a[{}];"
    netlist = map_text(
        tmp_path,
        f"""module leaf (input clk, input [3:0] a, output [3:0] y);
            if (1) begin {declaration};
              {" ".join(write.format(bit, index) for index, bit in enumerate(bits))}
              assign y = {{{", ".join(f"v{bit}" for bit in bits)}}};
            end
        endmodule
        module top (input clk, input [3:0] a, output [3:0] y);
            for (genvar i = 2; i < 3; i++) begin : lane leaf \\u.1 (clk, a, y); end
        endmodule""",
    ).netlist
    source_of = {netlist.names[net]: netlist.fanin[net] for net in netlist.output_nets}
    (port,) = (port for port in netlist.inputs if port.name == "a")
    expected = {
        f"lane[2].u.1.genblk1.v{bit}": (port.nets[index],) for index, bit in enumerate(bits)
    }
    assert source_of == expected


@pytest.mark.parametrize("rows", ["[1:2]", "[2:1]"])
def test_a_memorys_cells_have_their_elements_names(tmp_path, rows):
    netlist = map_text(
        tmp_path,
        f"""module top (input clk, input [1:0] a, output y); logic [4:5] m {rows}[0:1];
            initial m[1][0][5] = 1;
            always @(posedge clk) m[a][a[0]] <= a; assign y = ^m[a][a[1]];
        endmodule""",
    ).netlist
    cells = {f"m[{row}][{column}][{bit}]" for row in (1, 2) for column in (0, 1) for bit in (4, 5)}
    # The one cell that starts at 1 stores the inverse.
    expected = cells - {"m[1][0][5]"} | {"~m[1][0][5]"}
    assert {netlist.names[net] for net in netlist.flip_flops} == expected


def test_an_implicit_net_is_named():
    (note,) = map_file("implicit_net.sv").notes
    assert re.search(r"not declared .* prod \(implicit_net\.sv:3\)$", note)


@pytest.mark.parametrize(
    ("body", "can_be_x"),
    [
        ("assign y = v[s];", False),
        ("assign y = s < 3 ? m[s] : 0;", False),
        ("assign y = s < 4 ? m[s] : 0;", True),
        ("assign y = a == 0 ? 0 : v / a;", False),
        ("assign y = v / (a - 32'hdeadbeef);", True),
        ("always_comb case (s) 0, 3: y = 1; 1, 2: y = v[0]; default: y = 'x; endcase", False),
        ("always_comb case (s) 0, 3: y = 1; 1: y = v[0]; default: y = 'x; endcase", True),
        ("logic unread; assign unread = m[s], y = v[0];", False),
        ("always @(posedge clk) y <= m[s];", True),
    ],
)
def test_the_note_on_x_comes_only_where_one_can_occur(tmp_path, body, can_be_x):
    text = f"""module top (input clk, input [1:0] s, input [3:0] v, input [31:0] a, output logic y);
        wire m [3]; assign m[0] = v[0], m[1] = v[1], m[2] = v[2];
        {body} endmodule"""
    notes = map_text(tmp_path, text).notes
    expected = ["0, at top.sv:3"] if can_be_x else []
    assert [note.partition(" becomes ")[2] for note in notes] == expected
