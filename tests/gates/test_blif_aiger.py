"""The readers of BLIF and AIGER files, against Yosys's own readers and against bad input."""

import random

import numpy as np
import pytest
from hypothesis import given, settings

from fuzzing import bad_files
from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.built_in_synthesis import run_yosys
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.aiger import read_aiger
from stuckat.gates.netlist.blif import read_blif
from stuckat.gates.netlist.graph import MAX_GATES
from stuckat.gates.simulate.bits import from_ints, split_ports
from support import naive_outputs, numbers, random_bits, run

# A two-bit counter that starts at 2, and adds `step` in each cycle.
COUNTER_BLIF = """\
# a comment
.model counter
.inputs step[1] clk \\
  step[0]
.outputs q[0] q[1]
.subckt half a=q[0] b=step[0] s=d0 c=carry
.cname low
.names q[1] step[1] carry d1
100 1
010 1
001 1
111 1
.latch d0 q[0] re clk 0
.latch d1 q[1] re clk 1
.end
.model half
.inputs a b
.outputs s c
.names a b s
00 0
11 0
.names a b c
11 1
.end
"""
# A flip-flop that starts at 1, and toggles while `go` is 1.
TOGGLE_AAG = """\
aag 5 1 1 1 3
2
4 10 1
4
6 4 2
8 5 3
10 9 7
i0 go
l0 state
o0 y
c
anything
"""
TOGGLE_AIG = b"aig 5 1 1 1 3\n10 1\n4\n\x02\x02\x03\x02\x01\x02i0 go\nl0 state\no0 y\nc\n\xff\0"


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_blif(path) if name.endswith("blif") else read_aiger(path)


def test_a_blif_counter_has_its_buses_its_clock_its_first_value_and_its_own_gates(tmp_path):
    netlist, clock, initialised = read(tmp_path, "counter.blif", COUNTER_BLIF)
    assert numbers(naive_outputs(netlist, from_ints([1, 1, 3, 2, 0], 2))) == [2, 3, 0, 3, 1]
    assert (clock, initialised) == ("clk", {"q[0]", "~q[1]"})
    assert [(port.name, port.width) for port in netlist.inputs] == [("step", 2)]
    gates = {
        name: (kind, netlist.stages[stage].name, netlist.stages[stage].source)
        for name, kind, stage in zip(netlist.names, netlist.kinds, netlist.stage_of, strict=True)
    }
    assert gates["d0"] == ("xor", "low", "counter.blif:19")
    assert gates["d1"] == ("xor", "counter", "counter.blif:8")
    assert netlist.gate_count == 7  # three gates, two flip-flops, and two inverters for the 1


def test_both_versions_of_an_aiger_file_give_one_netlist(tmp_path):
    text = read(tmp_path, "t.aag", TOGGLE_AAG).netlist
    assert text.digest == read(tmp_path, "t.aig", TOGGLE_AIG).netlist.digest
    assert numbers(naive_outputs(text, from_ints([0, 1, 1, 0, 1], 1))) == [1, 1, 0, 1, 1]
    assert [port.name for port in (*text.inputs, *text.outputs)] == ["go", "y"]
    assert text.kinds.count("and") == 3


def test_ports_with_a_gap_in_their_indices_stay_single_bits(tmp_path):
    text = ".inputs a[0] a[2] b[3] b[4]\n.outputs y\n.names a[0] b[4] y\n11 1\n.end"
    assert [port.name for port in read(tmp_path, "t.blif", text).netlist.inputs] == [
        "a[0]",
        "a[2]",
        "b",
    ]


def test_a_cover_with_more_rows_than_a_gate_has_pins_is_split(tmp_path):
    rows = "".join(f"{value:011b} 1\n" for value in range(2048) if value % 3)
    names = " ".join(f"a[{bit}]" for bit in reversed(range(11)))
    text = f".inputs {names}\n.outputs y\n.names {names} y\n{rows}.end\n"
    netlist = read(tmp_path, "t.blif", text).netlist
    assert max(map(len, netlist.fanin)) == 1024
    outputs = numbers(naive_outputs(netlist, from_ints(range(2048), 11)))
    assert outputs == [int(value % 3 > 0) for value in range(2048)]


def random_blif(rng):
    """Write a circuit with covers of every shape, flip-flops, and instances of a second model."""

    def cover(nets, output):
        inputs = rng.sample(nets, rng.randint(1, min(4, len(nets))))
        rows = {"".join(rng.choices("0011-", k=len(inputs))) for _ in range(rng.randint(1, 4))}
        value = rng.choice("01")
        return "\n".join(
            [f".names {' '.join(inputs)} {output}", *(f"{row} {value}" for row in sorted(rows))]
        )

    nets = [f"i{n}" for n in range(6)] + [f"q{n}" for n in range(6)]
    lines = [".names zero", ".names one\n1"]
    for n in range(60):
        if n % 10:
            lines.append(cover([*nets, "zero", "one"], f"n{n}"))
        else:
            lines.append(f".subckt part a={rng.choice(nets)} b={rng.choice(nets)} y=n{n}")
        nets.append(f"n{n}")
    lines += [f".latch {rng.choice(nets[12:])} q{n} re clk {n % 2}" for n in range(6)]
    rng.shuffle(lines)
    top = [".model top", f".inputs clk {' '.join(nets[:6])}", f".outputs {' '.join(nets[6:])}"]
    part = [
        ".model part",
        ".inputs a b",
        ".outputs y",
        cover(["a", "b"], "t"),
        cover(["a", "b", "t"], "y"),
    ]
    return "\n".join([*top, *lines, ".end", *part, ".end\n"])


def random_aag(rng):
    """Write a graph of 6 inputs, 6 latches and 150 ANDs, with 40 outputs."""

    def literal(below):
        return rng.randrange(2 * below)

    lines = ["aag 162 6 6 40 150", *(str(2 * n) for n in range(1, 7))]
    lines += [f"{2 * n} {literal(163)} {n % 2}" for n in range(7, 13)]
    lines += [str(literal(163)) for _ in range(40)]
    lines += [f"{2 * n} {literal(n)} {literal(n)}" for n in range(13, 163)]
    names = [f"i{n} in{n}" for n in range(6)] + [f"o{n} out{n}" for n in range(40)]
    return "\n".join([*lines, *names, ""])


def as_yosys_reads_it(folder, *commands):
    """Have Yosys read a file and write it as Verilog, and map that Verilog to a netlist."""
    log = run_yosys([*commands, "write_verilog -noattr oracle.v"], folder)
    assert log.returncode == 0, log.stdout
    return map_design(Sources(files=(folder / "oracle.v",), top="top", resets=())).netlist


def port_values(netlist):
    """Run a netlist on inputs that depend only on their names, and return its outputs by name."""
    columns = [random_bits(list(port.name.encode()), 100, 1) for port in netlist.inputs]
    outputs = split_ports(netlist.outputs, naive_outputs(netlist, np.hstack(columns)))
    values = {port.name: numbers(bits) for port, bits in outputs}
    assert sum(len(set(column)) == 2 for column in values.values()) > 10
    return values


@pytest.mark.parametrize("seed", range(3))
def test_a_random_blif_file_acts_as_yosys_reads_it(tmp_path, seed):
    ours = read(tmp_path, "t.blif", random_blif(random.Random(seed))).netlist
    assert port_values(ours) == port_values(as_yosys_reads_it(tmp_path, "read_blif t.blif"))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_aiger_file_acts_as_yosys_reads_it_and_as_yosys_writes_it_in_binary(
    tmp_path, seed
):
    ours = read(tmp_path, "t.aag", random_aag(random.Random(seed))).netlist
    commands = ["read_aiger -module_name top -clk_name clk t.aag", "write_aiger -symbols t.aig"]
    expected = port_values(as_yosys_reads_it(tmp_path, *commands))
    assert port_values(ours) == expected
    assert port_values(read_aiger(tmp_path / "t.aig").netlist) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("010 1", "01 1", ":10: a row of this table .* 3 inputs"),
        ("010 1", "010 0", ":10: the rows of one table must all end in 1, or all in 0"),
        ("c=carry", "c=d1", ":8: 'd1' has several drivers"),
        ("c=carry", "z=carry", ":6: 'z=carry' must connect a port of 'half'"),
        (" c=carry", "", ":8: nothing drives 'carry'"),
        ("a=q[0]", "a=d1", "combinational loop: .*d1"),
        ("half a=", "$_DFFE_PP_ a=", ":6: '._DFFE_PP_' is not defined; in Yosys, run"),
        (".names a b c\n11 1", ".subckt half a=a b=b c=c", ":22: 'half' holds itself"),
        (".cname low", ".gate nand2 a=x", ":7: .gate names a library's cell"),
        ("re clk 1", "fe clk 1", ":14: this .latch has another clock or edge than .* line 13"),
        ("re clk 1", "ah clk 1", ":14: this .latch is not of type re or fe"),
        ("re clk 1", "re carry 1", ":14: the clock 'carry' is no input"),
        ("re clk 1", "re clk 7", ":14: write .latch INPUT OUTPUT"),
        ("b=step[0]", "b=clk", ":19: the clock 'clk' is read as data"),
        ("c\n11 1\n.end\n", "c\n", "does not finish with .end"),
    ],
)
def test_a_bad_blif_file_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(NetlistError, match=message):
        read(tmp_path, "t.blif", COUNTER_BLIF.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOGGLE_AAG.replace("1 1 1 3", "1 1 1 3 0 1"), ":1: the file has constraints"),
        (TOGGLE_AAG.replace("1 1 1 3", "1 1 1 2"), ":7: .* counts may be too small"),
        (TOGGLE_AAG.replace("1 1 1 3", f"1 1 1 {MAX_GATES}"), "the limit is 500,000"),
        (TOGGLE_AAG.replace("6 4 2", "6 4 10"), "combinational loop: n. -> n. -> n."),
        (TOGGLE_AAG.replace("6 4 2", "6 4 12"), ":5: the literal 12 is larger"),
        (TOGGLE_AAG.replace("6 4 2", "7 4 2"), ":5: the literal 7 is defined, so must be even"),
        (TOGGLE_AAG.replace("4 10 1", "4 10 6"), ":3: a latch starts at 0, at 1, or"),
        (TOGGLE_AIG[:23], "cut short"),
        (TOGGLE_AIG.replace(b"\x03", b"\x7f"), "an AND are damaged"),
        ("module t; endmodule", ":1: an AIGER file starts with"),
    ],
)
def test_a_bad_aiger_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(NetlistError, match=message):
        read(tmp_path, "t.aig", content)


def test_models_that_double_at_each_level_are_refused_before_they_are_expanded(tmp_path):
    twice = ".model m{0}\n.inputs a\n.outputs y\n.subckt m{1} a=a y=t\n.subckt m{1} a=t y=y\n.end\n"
    text = "".join(twice.format(level, level + 1) for level in range(60))
    with pytest.raises(NetlistError, match="the limit is 500,000"):
        read(tmp_path, "t.blif", text + ".model m60\n.inputs a\n.outputs y\n.conn a y\n.end")


BLIF_WORDS = [*"01- \n\\=#", ".names ", ".latch ", ".subckt half ", ".end\n", ".model ", ".exdc\n"]
BLIF_WORDS += [".inputs ", ".outputs ", ".clock ", ".conn ", ".blackbox\n", "clk ", "NIL ", "d0 "]
AIGER_WORDS = [*"01234789 \nc", "aag ", "aig ", "i0 ", "b0 ", "o1 y\n", "99999999999", "\x7f"]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("t.blif", bad_files(COUNTER_BLIF, BLIF_WORDS)),
        ("t.aag", bad_files(TOGGLE_AAG, AIGER_WORDS)),
        ("t.aig", bad_files(TOGGLE_AIG, AIGER_WORDS)),
    ],
    ids=["blif", "aag", "aig"],
)
def test_any_bytes_give_a_netlist_or_a_netlist_error(tmp_path, name, files):
    @settings(max_examples=300)
    @given(files)
    def check(content):
        try:
            netlist = read(tmp_path, name, content).netlist
        except NetlistError:
            return
        outputs = naive_outputs(netlist, random_bits(0, 2, netlist.input_bits))
        assert outputs.shape == (2, len(netlist.output_nets))

    check()


def test_the_commands_take_both_formats_and_note_only_the_unknown_first_values(tmp_path):
    blif, aiger = tmp_path / "counter.blif", tmp_path / "toggle.aig"
    blif.write_text(COUNTER_BLIF.replace("clk 0", "clk 3"))
    aiger.write_bytes(TOGGLE_AIG)
    result = run("extract", blif, aiger, "--no-confirm", "--vectors", 64, "--out", tmp_path / "db")
    notes = [line for line in result.output.splitlines() if "assumed to start" in line]
    assert result.exit_code == 0
    assert [note.rpartition(": ")[2] for note in notes] == ["q"]
    assert "counter: 1 flip-flop was" in notes[0]
