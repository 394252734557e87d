"""Which ports are taken for resets, at which active level, and when the user is asked instead.

Each design is written with known resets, which inference must either find or ask about, and never
get wrong. Constant propagation and reset pulses are checked in a naive gate-by-gate simulator.
"""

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
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import Port
from stuckat.gates.netlist.port_settings import read_settings
from support import ROOT, naive_outputs, numbers, random_bits, random_netlist, run

DESIGNS = ROOT / "tests" / "designs"
ACCUMULATOR = """module top (input clk, {ports}, input [3:0] a, output reg [7:0] s);
  {extra_logic}
  always @(posedge clk) if ({condition}) s <= 0; else s <= s + a;
endmodule"""


def accumulator(folder, ports, condition, extra_logic=""):
    """Write an accumulator that has these further ports, and is cleared on `condition`."""
    text = ACCUMULATOR.format(ports=ports, condition=condition, extra_logic=extra_logic)
    (folder / "top.sv").write_text(text)
    return folder / "top.sv"


def load(path, *resets, **ports):
    """Load and check a design, as `extract` does when it has no stimulus file.

    `resets` are the values of `--reset`, and `ports` those of the port options. The result is the
    netlist, and the bits of its generated stimulus.
    """
    source = path if path.suffix == ".bench" else Sources(files=(path,), resets=resets or None)
    design = load_design(source, read_settings(**ports))
    stimulus = make_stimulus(design.revision, vectors=600)
    return check_design(design, stimulus, against_rtl=False).netlist, next(stimulus.chunks())


def reset_levels(path, *resets, **ports):
    """Load a design, and return the active level of each port that is taken for a reset."""
    netlist, _ = load(path, *resets, **ports)
    resets = [port for port in netlist.inputs if "reset" in (port.role or "")]
    return {port.name: int(port.role == "reset") for port in resets}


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
    """`coverage` is the share of the design's faults that the vectors are expected to expose."""
    path = tmp_path / name
    path.write_text((DESIGNS / name).read_text())
    inferred, named = (
        json.loads(extract(path, "--all", "--vectors=2048", *options).stdout)[0]
        for options in ([], [f"--reset={reset}" for reset in resets])
    )
    assert inferred == named
    assert inferred["coverage"] == pytest.approx(coverage, abs=1e-4)


# Names of resets, by the active level that they suggest.
RESET_NAMES = {
    0: "rst_n rst_ni resetn aresetn nrst n_rst rst_b npu_rst_n reset_reg_N HRESETn nRST coreRstN "
    "i_rst_l sysresetn por_n wrst_n rst2_n RSTn rst_test_mode_ni rst_data_n",
    1: "rst reset acc_rst softReset wb_rst_i io_reset srst RST0 cpureset rst_sync por",
}
OTHER_NAMES = "first burst awburst worst isFirst bursts rstart vapor port"


@pytest.mark.parametrize("level", [0, 1])
def test_the_usual_names_of_resets_are_recognised_and_similar_words_are_not(tmp_path, level):
    resets, others = RESET_NAMES[level].split(), OTHER_NAMES.split()
    ports = [*resets, *others]
    blocks = "".join(
        f"always @(posedge clk) y[{bit}] <= {port} == {level} ? 0 : y[{bit}] ^ a;\n"
        for bit, port in enumerate(ports)
    )
    (tmp_path / "top.sv").write_text(
        f"""module top (input clk, a, {", ".join(ports)}, input [7:0] reset_vector,
          output reg [{len(ports) - 1}:0] y, output reg [7:0] pc);
          {blocks} always @(posedge clk) pc <= {resets[0]} == {level} ? reset_vector : pc + 1;
        endmodule"""
    )
    assert reset_levels(tmp_path / "top.sv") == dict.fromkeys(resets, level)


@st.composite
def designs(draw):
    """Draw a datapath with an enable, a mask and one reset, which may be registered first.

    Returns its text, the reset's name, its true active level, and whether the name marks it as
    active low. The name is drawn independently of the level, so it can mislead.
    """
    level, is_named_low = draw(st.integers(0, 1)), draw(st.booleans())
    name = draw(st.sampled_from(RESET_NAMES[0 if is_named_low else 1].split()))
    depth, stage_is_async = draw(st.sampled_from([0, 0, 1, 2, 7])), draw(st.booleans())
    edge, signal, lines = ("negedge", "posedge")[level], name, []
    negation = "" if level else "!"
    for stage in range(depth):
        events = f" or {edge} {name}" if stage_is_async else ""
        first = f"if ({negation}{name}) r{stage} <= {level}; else" if stage_is_async else ""
        lines.append(f"reg r{stage}; always @(posedge clk{events}) {first} r{stage} <= {signal};")
        signal = f"r{stage}"
    events = f" or {edge} {signal}" if draw(st.booleans()) else ""
    cleared = draw(st.sampled_from(["v <= 0;", "v <= 1; s <= 5;", "v <= 0; s <= 0; p <= 0;"]))
    upper = draw(st.sampled_from(["12'h0", "12'hfff", "12'h5a5"]))
    enable = draw(st.sampled_from(["", "if (en)"]))
    text = f"""module top (input clk, {name}, en, keep, input [3:0] a,
      output reg v, output reg [3:0] s, output reg [15:0] p, q);
      {" ".join(lines)}
      always @(posedge clk{events})
        if ({negation}{signal}) begin {cleared} end
        else begin v <= en; {enable} s <= s + a; {enable} p <= {{{upper}, a & {{4{{keep}}}}}}; end
      always @(posedge clk) q <= keep ? p : 0;
    endmodule"""
    return text, name, level, is_named_low


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(designs())
def test_a_reset_is_found_or_asked_for_and_never_wrong(tmp_path_factory, design):
    text, name, level, is_named_low = design
    path = tmp_path_factory.mktemp("design") / "top.sv"
    path.write_text(text)
    try:
        outcome = reset_levels(path)
    except OptionError as error:
        outcome = str(error)
    level_of_name = 0 if is_named_low else 1
    if level == level_of_name:
        assert outcome == {name: level}
    elif is_named_low or outcome != {name: level}:
        # A misleading name such as `rst_n` must lead to a question. With one that marks no level,
        # such as `rst`, finding the true level is fine too.
        assert f"`--reset {name}={level}`" in outcome


@pytest.mark.parametrize(
    ("ports", "condition", "extra_logic", "expected"),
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
def test_a_reset_is_found_behind_conditions_and_registers(
    tmp_path, ports, condition, extra_logic, expected
):
    """`expected` gives the active level of each port that must be taken for a reset."""
    assert reset_levels(accumulator(tmp_path, ports, condition, extra_logic)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("begin r <= go ? a : 0; s <= r + 1; end", {}),
        ("if (go) begin r <= a; s <= r[1:0]; end", {}),
        ("begin r <= a; s <= rst ? a : {s[2:0], s[3] ^ r[0]}; end", {"rst": 1}),
    ],
    ids=["mask", "enable", "seed"],
)
def test_a_port_that_loads_a_seed_is_a_reset_but_a_mask_or_an_enable_is_not(
    tmp_path, body, expected
):
    (tmp_path / "top.sv").write_text(
        f"""module top (input clk, go, rst, input [3:0] a, output reg [3:0] s);
          reg [3:0] r; always @(posedge clk) {body} endmodule"""
    )
    assert reset_levels(tmp_path / "top.sv") == expected


def test_a_load_that_is_called_preset_is_not_taken_for_a_reset(tmp_path):
    (tmp_path / "top.sv").write_text("""module top (input clk, rst, preset, input [3:0] a,
        output reg [3:0] y); always @(posedge clk) y <= rst ? 0 : preset ? a : y + 1; endmodule""")
    with pytest.raises(OptionError, match="cannot tell how to drive preset"):
        reset_levels(tmp_path / "top.sv")


def test_the_user_is_asked_if_a_port_named_active_low_loads_a_seed_while_high(tmp_path):
    (tmp_path / "top.sv").write_text(
        """module top (input clk, rst_n, input [3:0] seed, output reg [3:0] s);
          always @(posedge clk) s <= rst_n ? seed : {s[2:0], s[3] ^ s[2]}; endmodule"""
    )
    with pytest.raises(OptionError, match="--reset rst_n=1"):
        load(tmp_path / "top.sv")


# This counts the cycles for which rst has been high, so it is cleared while rst is low.
DEBOUNCER = "reg [7:0] n; always @(posedge clk) n <= rst ? n + (n < 200) : 0;"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ports", "condition", "extra_logic", "doubted", "other_resets"),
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
def test_a_doubtful_reset_is_refused_and_each_suggested_option_works(
    tmp_path, ports, condition, extra_logic, doubted, other_resets
):
    """`doubted` is the port that the error asks about, and `other_resets` are not in doubt."""
    path = accumulator(tmp_path, ports, condition, extra_logic)
    result = extract(path)
    assert result.exit_code == 2
    assert not (tmp_path / "db").exists()
    outcomes = []
    for choice in re.findall("`(.*?)`", result.stderr):
        assert extract(path, *shlex.split(choice), "--vectors=8").exit_code == 0
        if "none" not in choice:
            outcomes.append(reset_levels(path, *shlex.split(choice)[1::2]))
    expected = [other_resets | {doubted: 0}, other_resets | {doubted: 1}]
    if other_resets:  # The third choice names only the other resets, or is `--reset none`.
        expected.append(other_resets)
    assert outcomes == expected


def test_nothing_is_asked_if_a_csv_or_a_port_setting_decides_how_the_port_is_driven(tmp_path):
    path, rows = accumulator(tmp_path, "rst_n", "rst_n"), tmp_path / "in.csv"
    rows.write_text("rst_n,a\n0,3\n1,3\n0,3\n")
    assert run("simulate", path, "--stimulus", rows).stdout.split() == ["s", "00", "03", "00"]
    for option in (f"--stimulus={rows}", "--tie=rst_n=0", "--role=rst_n=reset"):
        assert extract(path, option, "--vectors=3").exit_code == 0


@pytest.mark.parametrize(("port", "resets"), [("clear", []), ("zap", []), ("acc_rst", ["rst_n=0"])])
def test_a_note_names_a_port_that_looks_like_a_reset_but_gets_random_bits(
    tmp_path, capsys, port, resets
):
    path = accumulator(tmp_path, f"rst_n, {port}", f"!rst_n || {port}")
    assert reset_levels(path, *resets) == {"rst_n": 0}
    stderr = capsys.readouterr().err
    assert f"{port} is driven at random" in stderr
    assert f"`--reset rst_n=0 --reset {port}=1`" in stderr


def test_a_bus_of_resets_is_not_driven_at_random(tmp_path):
    path = accumulator(tmp_path, "input [1:0] rst_n", "rst_n != 3")
    with pytest.raises(OptionError, match="rst_n looks like 2 resets in one port"):
        load(path)
    assert reset_levels(path, tie=["rst_n=3"]) == {}


# Two flip-flops, both cleared while the input whose name is filled in is 1.
BENCH = """INPUT({0})\nINPUT(a)\nOUTPUT(r)\nq = DFF(d)\nr = DFF(e)\nx = XOR(q, a)\ny = XOR(q, r)
d = NOR({0}, x)\ne = NOR({0}, y)"""


def test_a_reset_of_a_bench_circuit_is_inferred_only_if_it_is_named_like_one(tmp_path, capsys):
    path = tmp_path / "toggle.bench"
    path.write_text(BENCH.format("RESET"))
    assert reset_levels(path) == {"RESET": 1}
    assert reset_levels(path, role=["RESET=data"]) == {}
    path.write_text(BENCH.format("G0"))
    assert reset_levels(path) == {}
    assert "`--role G0=reset`" in capsys.readouterr().err
    path.write_text(BENCH.format("RESET_N"))
    with pytest.raises(OptionError, match="`--role RESET_N=reset` if it is active high"):
        load(path)


@pytest.mark.parametrize(
    ("depth", "condition", "cycles"), [(2, "q[1]", 4), (12, "q[11]", 4), (12, "&q", 16)]
)
def test_a_pulse_is_as_long_as_the_reset_needs_to_act(tmp_path, depth, condition, cycles):
    """`rst` passes through a shift register q of `depth` bits, and `condition` clears the sum.

    `cycles` is the expected length of each reset pulse.
    """
    delay = f"reg [{depth - 1}:0] q; always @(posedge clk) q <= {{q, rst}};"
    netlist, bits = load(accumulator(tmp_path, "rst", condition, delay))
    starts = (0, 256, 512)
    assert np.flatnonzero(bits[:, 0]).tolist() == [
        start + cycle for start in starts for cycle in range(cycles)
    ]
    # With a = 1 the sum counts up, so a reset shows as a fall to 0 from a value below 255.
    bits[:, 1:] = (1, 0, 0, 0)
    sums = numbers(naive_outputs(netlist, bits[128:300]))
    assert any(0 < before < 255 and after == 0 for before, after in itertools.pairwise(sums))


@given(st.integers(0, 10_000))
def test_nets_that_are_forced_by_held_inputs_have_those_values_in_simulation(seed):
    netlist = random_netlist(seed, clocked=True)
    every_net = Port(name="all", nets=tuple(range(len(netlist))))
    netlist, bits = dataclasses.replace(netlist, outputs=(every_net,)), random_bits(seed, 40, 6)
    propagator, held = ConstantPropagator.of(netlist), {net: seed >> net & 1 for net in range(4)}
    # Four inputs are held from cycle 10, and the flip-flops have until cycle 20 to settle.
    bits[10:, list(held)] = list(held.values())
    known = {**propagator.constants, **propagator.forced_nets(held)}
    assert (naive_outputs(netlist, bits)[20:, list(known)] == list(known.values())).all()


def test_a_reset_that_a_register_only_copies_is_recognised_by_its_name():
    netlist = load_design(Sources(files=(DESIGNS / "no_reset_x.v",)), {}).revision.netlist
    assert {port.name: port.role for port in netlist.inputs} == {"rst": "reset", "a": None}
