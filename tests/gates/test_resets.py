"""Which ports are taken for resets, at which level, and when the user is asked."""

import dataclasses
import itertools
import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import OptionError
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.user_design.loading import check_design, load_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.graph import Port
from stuckat.gates.netlist.port_settings import read_settings
from support import ROOT, naive_outputs, numbers, random_bits, random_netlist, run

DESIGNS = ROOT / "tests" / "designs"
ACCUMULATOR = """module top (input clk, {ports}, input [3:0] a, output reg [7:0] s);
  {more}
  always @(posedge clk) if ({test}) s <= 0; else s <= s + a;
endmodule"""


def accumulator(folder, ports, test, more=""):
    (folder / "top.sv").write_text(ACCUMULATOR.format(ports=ports, test=test, more=more))
    return folder / "top.sv"


def loaded(path, *resets, **ports):
    """Load and check a design, as `extract` does with no stimulus file."""
    source = path if path.suffix == ".bench" else Sources(files=(path,), resets=resets or None)
    design = load_design(source, read_settings(**ports))
    stimulus = make_stimulus(design.revision, vectors=600)
    return check_design(design, stimulus, against_rtl=False).netlist, next(stimulus.chunks())


def levels(path, *resets, **ports):
    netlist, _ = loaded(path, *resets, **ports)
    return {p.name: int(p.role == "reset") for p in netlist.inputs if "reset" in (p.role or "")}


def extract(path, *options):
    out = path.parent / "db"
    return run("extract", path, *options, "--no-confirm", "--jobs=1", "--json", "--out", out)


@pytest.mark.parametrize(
    ("name", "resets", "coverage"),
    [
        ("reset_polarity_inverted.v", ["rst_n=0"], 0.9567),
        ("reset_registered.v", ["npu_rst_n=0"], 1.0),
        ("reset_second.v", ["rst_n=0", "acc_rst=1"], 0.9916),
    ],
)
def test_inferred_resets_give_the_results_of_named_ones(tmp_path, name, resets, coverage):
    path = tmp_path / name
    path.write_text((DESIGNS / name).read_text())
    inferred, named = (
        json.loads(extract(path, "--all", "--vectors=2048", *options).stdout)[0]
        for options in ([], [f"--reset={reset}" for reset in resets])
    )
    assert inferred == named
    assert inferred["coverage"] == pytest.approx(coverage, abs=1e-4)


NAMES = {
    0: "rst_n rst_ni resetn aresetn nrst n_rst rst_b npu_rst_n reset_reg_N HRESETn nRST coreRstN "
    "i_rst_l sysresetn por_n wrst_n rst2_n RSTn rst_test_mode_ni rst_data_n",
    1: "rst reset acc_rst softReset wb_rst_i io_reset srst RST0 cpureset rst_sync por",
}
NO_RESETS = "first burst awburst worst isFirst bursts rstart vapor port"


@pytest.mark.parametrize("level", [0, 1])
def test_a_reset_is_known_by_many_names_and_other_words_are_not(tmp_path, level):
    resets, others = NAMES[level].split(), NO_RESETS.split()
    ports = [*resets, *others]
    blocks = "".join(
        f"always @(posedge clk) y[{at}] <= {port} == {level} ? 0 : y[{at}] ^ a;\n"
        for at, port in enumerate(ports)
    )
    (tmp_path / "top.sv").write_text(
        f"""module top (input clk, a, {", ".join(ports)}, input [7:0] reset_vector,
          output reg [{len(ports) - 1}:0] y, output reg [7:0] pc);
          {blocks} always @(posedge clk) pc <= {resets[0]} == {level} ? reset_vector : pc + 1;
        endmodule"""
    )
    assert levels(tmp_path / "top.sv") == dict.fromkeys(resets, level)


@st.composite
def designs(draw):
    """A datapath with an enable and a mask, whose reset is known by how it was written."""
    level, is_marked = draw(st.integers(0, 1)), draw(st.booleans())
    name = draw(st.sampled_from(NAMES[0 if is_marked else 1].split()))
    depth, stage_is_async = draw(st.sampled_from([0, 0, 1, 2, 7])), draw(st.booleans())
    edge, signal, lines = ("negedge", "posedge")[level], name, []
    for at in range(depth):
        events = f" or {edge} {name}" * stage_is_async
        first = f"if ({'!' * (1 - level)}{name}) r{at} <= {level}; else" * stage_is_async
        lines.append(f"reg r{at}; always @(posedge clk{events}) {first} r{at} <= {signal};")
        signal = f"r{at}"
    events = f" or {edge} {signal}" * draw(st.booleans())
    cleared = draw(st.sampled_from(["v <= 0;", "v <= 1; s <= 5;", "v <= 0; s <= 0; p <= 0;"]))
    upper = draw(st.sampled_from(["12'h0", "12'hfff", "12'h5a5"]))
    enable = draw(st.sampled_from(["", "if (en)"]))
    text = f"""module top (input clk, {name}, en, keep, input [3:0] a,
      output reg v, output reg [3:0] s, output reg [15:0] p, q);
      {" ".join(lines)}
      always @(posedge clk{events})
        if ({"!" * (1 - level)}{signal}) begin {cleared} end
        else begin v <= en; {enable} s <= s + a; {enable} p <= {{{upper}, a & {{4{{keep}}}}}}; end
      always @(posedge clk) q <= keep ? p : 0;
    endmodule"""
    return text, name, level, is_marked


@settings(max_examples=30, derandomize=True, deadline=None)
@given(designs())
def test_a_reset_is_found_or_asked_for_and_never_wrong(tmp_path_factory, design):
    text, name, level, is_marked = design
    path = tmp_path_factory.mktemp("design") / "top.sv"
    path.write_text(text)
    try:
        found = levels(path)
    except OptionError as error:
        found = str(error)
    if is_marked != level:  # the name fits
        assert found == {name: level}
    elif is_marked or found != {name: level}:
        assert f"`--reset {name}={level}`" in found


@pytest.mark.parametrize(
    ("ports", "test", "more", "expected"),
    [
        ("npu_rst_n, ce", "ce && !npu_rst_n", "", {"npu_rst_n": 0}),
        (
            "rst_n, scan_rst_n, test",
            "test ? !scan_rst_n : !rst_n",
            "",
            {"rst_n": 0, "scan_rst_n": 0},
        ),
        ("restart", "q", "reg q; always @(posedge clk) q <= restart;", {"restart": 1}),
        ("rst, unread_rst", "rst", "", {"rst": 1}),
    ],
)
def test_a_reset_is_found_behind_conditions_and_registers(tmp_path, ports, test, more, expected):
    assert levels(accumulator(tmp_path, ports, test, more)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("begin r <= go ? a : 0; s <= r + 1; end", {}),
        ("if (go) begin r <= a; s <= r[1:0]; end", {}),
        ("begin r <= a; s <= rst ? a : {s[2:0], s[3] ^ r[0]}; end", {"rst": 1}),
    ],
    ids=["mask", "enable", "seed"],
)
def test_a_mask_or_an_enable_is_no_reset_and_loading_a_seed_is(tmp_path, body, expected):
    (tmp_path / "top.sv").write_text(
        f"""module top (input clk, go, rst, input [3:0] a, output reg [3:0] s);
          reg [3:0] r; always @(posedge clk) {body} endmodule"""
    )
    assert levels(tmp_path / "top.sv") == expected


def test_a_load_that_is_called_preset_is_not_taken_for_a_reset(tmp_path):
    (tmp_path / "top.sv").write_text("""module top (input clk, rst, preset, input [3:0] a,
        output reg [3:0] y); always @(posedge clk) y <= rst ? 0 : preset ? a : y + 1; endmodule""")
    with pytest.raises(OptionError, match="cannot tell how to drive preset"):
        levels(tmp_path / "top.sv")


def test_a_seed_that_is_loaded_at_the_other_level_than_the_names_is_a_doubt(tmp_path):
    (tmp_path / "top.sv").write_text(
        """module top (input clk, rst_n, input [3:0] seed, output reg [3:0] s);
          always @(posedge clk) s <= rst_n ? seed : {s[2:0], s[3] ^ s[2]}; endmodule"""
    )
    with pytest.raises(OptionError, match="--reset rst_n=1"):
        loaded(tmp_path / "top.sv")


DEBOUNCER = "reg [7:0] n; always @(posedge clk) n <= rst ? n + (n < 200) : 0;"


@pytest.mark.parametrize(
    ("ports", "test", "more", "doubted", "others"),
    [
        ("rst_n", "rst_n", "", "rst_n", {}),
        ("rst_n, acc_rst", "!rst_n || acc_rst ^ s[0]", "", "acc_rst", {"rst_n": 0}),
        ("rst", "n > 2", DEBOUNCER, "rst", {}),
        ("enable", "!enable", "", "enable", {}),
        ("rst_n, softresetreq", "!rst_n || softresetreq", "", "softresetreq", {"rst_n": 0}),
        ("rst, res_n", "rst || !res_n", "", "res_n", {"rst": 1}),
        ("\\rst_n[0] ", "\\rst_n[0] ", "", "rst_n[0]", {}),
    ],
    ids=["conflict", "no evidence", "debounced", "enable", "within a word", "res", "escaped"],
)
def test_a_doubt_is_refused_with_options_that_work(tmp_path, ports, test, more, doubted, others):
    path = accumulator(tmp_path, ports, test, more)
    result = extract(path)
    assert result.exit_code == 2
    assert not (tmp_path / "db").exists()
    found = []
    for choice in re.findall("`(.*?)`", result.stderr):
        assert extract(path, *shlex.split(choice), "--vectors=8").exit_code == 0
        if "none" not in choice:
            found.append(levels(path, *shlex.split(choice)[1::2]))
    assert found == [others | {doubted: 0}, others | {doubted: 1}, *[others] * len(others)]


def test_nothing_is_asked_where_the_role_makes_no_difference(tmp_path):
    path, rows = accumulator(tmp_path, "rst_n", "rst_n"), tmp_path / "in.csv"
    rows.write_text("rst_n,a\n0,3\n1,3\n0,3\n")
    assert run("simulate", path, "--stimulus", rows).stdout.split() == ["s", "00", "03", "00"]
    for option in (f"--stimulus={rows}", "--tie=rst_n=0", "--role=rst_n=reset"):
        assert extract(path, option, "--vectors=3").exit_code == 0


@pytest.mark.parametrize(("port", "resets"), [("clear", []), ("zap", []), ("acc_rst", ["rst_n=0"])])
def test_a_port_that_looks_like_a_reset_is_not_random_without_a_word(
    tmp_path, capsys, port, resets
):
    path = accumulator(tmp_path, f"rst_n, {port}", f"!rst_n || {port}")
    assert levels(path, *resets) == {"rst_n": 0}
    said = capsys.readouterr().err
    assert f"{port} is driven at random" in said
    assert f"`--reset rst_n=0 --reset {port}=1`" in said


def test_a_bus_of_resets_is_not_driven_at_random(tmp_path):
    path = accumulator(tmp_path, "input [1:0] rst_n", "rst_n != 3")
    with pytest.raises(OptionError, match="rst_n looks like 2 resets in one port"):
        loaded(path)
    assert levels(path, tie=["rst_n=3"]) == {}


BENCH = """INPUT({0})\nINPUT(a)\nOUTPUT(r)\nq = DFF(d)\nr = DFF(e)\nx = XOR(q, a)\ny = XOR(q, r)
d = NOR({0}, x)\ne = NOR({0}, y)"""


def test_a_bench_circuits_reset_needs_its_name(tmp_path, capsys):
    path = tmp_path / "toggle.bench"
    path.write_text(BENCH.format("RESET"))
    assert levels(path) == {"RESET": 1}
    assert levels(path, role=["RESET=data"]) == {}
    path.write_text(BENCH.format("G0"))
    assert levels(path) == {}
    assert "`--role G0=reset`" in capsys.readouterr().err
    path.write_text(BENCH.format("RESET_N"))
    with pytest.raises(OptionError, match="`--role RESET_N=reset` if it is active high"):
        loaded(path)


@pytest.mark.parametrize(
    ("depth", "test", "cycles"), [(2, "q[1]", 4), (12, "q[11]", 4), (12, "&q", 16)]
)
def test_a_pulse_is_as_long_as_the_reset_needs_to_act(tmp_path, depth, test, cycles):
    delay = f"reg [{depth - 1}:0] q; always @(posedge clk) q <= {{q, rst}};"
    netlist, bits = loaded(accumulator(tmp_path, "rst", test, delay))
    starts = (0, 256, 512)
    assert np.flatnonzero(bits[:, 0]).tolist() == [at + n for at in starts for n in range(cycles)]
    bits[:, 1:] = (1, 0, 0, 0)  # it counts, so a reset shows as a fall to 0 from below the top
    sums = numbers(naive_outputs(netlist, bits[128:300]))
    assert any(0 < before < 255 and after == 0 for before, after in itertools.pairwise(sums))


@given(st.integers(0, 10_000))
def test_what_a_level_forces_holds_in_any_simulation(seed):
    netlist = random_netlist(seed, clocked=True)
    every_net = Port(name="all", nets=tuple(range(len(netlist))))
    netlist, bits = dataclasses.replace(netlist, outputs=(every_net,)), random_bits(seed, 40, 6)
    forcing, held = Forcing.of(netlist), {net: seed >> net & 1 for net in range(4)}
    bits[10:, list(held)] = list(held.values())
    known = {**forcing.constants, **forcing.held(held)}
    assert (naive_outputs(netlist, bits)[20:, list(known)] == list(known.values())).all()


def test_a_reset_that_a_register_only_copies_goes_by_its_name():
    netlist = load_design(Sources(files=(DESIGNS / "no_reset_x.v",)), {}).revision.netlist
    assert {port.name: port.role for port in netlist.inputs} == {"rst": "reset", "a": None}
