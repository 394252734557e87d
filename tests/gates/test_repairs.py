"""Resets, initial values and assignments that Yosys reads only once they are rewritten.

The expected values come from the CSV files in `tests/designs`, and from Verilator, which gets the
source without the repairs.
"""

import csv

import numpy as np
import pytest

from stuckat.core.errors import NetlistError
from stuckat.extractor.user_design.loading import load_design
from stuckat.extractor.user_design.rtl_check import compare_with_rtl
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from support import ROOT, random_bits, run, stimulus_of

DESIGNS = ROOT / "tests" / "designs"


def map_body(folder, body):
    header = "module top (input clk, rst, clear, input [3:0] d, output logic [3:0] q, r);"
    (folder / "top.sv").write_text(f"{header}\n{body}\nendmodule\n")
    return map_design(Sources(files=(folder / "top.sv",)))


@pytest.mark.parametrize(
    "name",
    [
        "async_last",
        "async_or_sync",
        "async_ternary",
        "dc_ports",
        "dead_oob2",
        "init_nba",
        "init_reads_net",
        "lut_real",
        "mixed_assign",
        "readmem_copy",
    ],
)
def test_a_design_gives_the_last_column_of_its_csv_file(name):
    vectors = DESIGNS / f"{name}.csv"
    result = run("simulate", DESIGNS / f"{name}.sv", "--stimulus", vectors)
    assert result.stdout.split() == [row[-1] for row in csv.reader(vectors.read_text().split())]


@pytest.mark.slow
def test_every_unusual_form_agrees_with_verilator():
    resets = ("rst=1", "rst_n=0", "set=1")
    design = load_design(Sources(files=(DESIGNS / "unusual_forms.sv",), resets=resets), {})
    netlist = design.revision.netlist
    bits = random_bits(0, 1000, netlist.input_bits)
    for net, idle in netlist.idle_resets.items():
        bits[:, net] = idle ^ (np.random.default_rng(net).random(1000) < 0.1)
    assert design.mapped.notes == []
    assert design.mapped.asynchronous == {"rst": 1, "rst_n": 0, "set": 1}
    assert compare_with_rtl(design, stimulus_of(bits)) == "agrees with the RTL on 1,000 vectors"


def test_a_rewritten_reset_has_the_gates_and_the_lines_of_the_plain_form(tmp_path):
    block = "assign r = d; always @(posedge clk or posedge rst)\n{}\nelse q <= q\n+ d;"
    plain, joined = (
        map_body(tmp_path, block.format(test)).netlist
        for test in ("if (rst) q <= 0; else if (clear) q <= 0;", "if (rst || clear) q <= 0;")
    )
    assert sorted(joined.kinds) == sorted(plain.kinds)
    assert set(joined.stages) == set(plain.stages)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "always @(posedge clk or posedge rst) begin q <= d; r <= r + d; if (rst) q <= 0; end",
            "'r' is not reset, yet is also written at each edge of 'rst'",
        ),
        (
            "assign r = d; always @(posedge clk or posedge rst) q <= !rst ? 0 : d;",
            r"'q\[.\]' is loaded asynchronously from 'd",
        ),
        (
            "wire any = rst | clear; always @(posedge clk or posedge rst) q <= any ? 0 : d;",
            ".*name each asynchronous signal in the block",
        ),
        ("initial begin q <= 1; r <= q; end", ".*use `=` in an initial block"),
        ("initial begin q <= 1; q = 2; end", ".*use `=` in an initial block"),
        ("logic [3:0] s = d; assign q = s;", ".*an initial value must be constant"),
        ("always @(posedge clk) begin q[0] = d[0]; q[3:1] <= q[2:0]; end", ".*use `<=` for every"),
        ("always @(posedge clk) begin q <= d; if (rst) q = 0; end", ".*use `<=` for every"),
        ("initial q = $rtoi(1.5 * r); initial r = 2;", r".*\$rtoi"),
    ],
)
def test_a_block_that_no_repair_would_keep_the_meaning_of_is_refused(tmp_path, body, message):
    with pytest.raises(NetlistError, match=rf"top\.sv:2: {message}"):
        map_body(tmp_path, body)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("disable_loop.sv", ":3: `disable` cannot be mapped to gates; leave a loop with `break`"),
        ("force_mem.sv", ":4: `force` cannot be mapped to gates"),
        ("hier_ref.sv", ":3: hierarchical reference .* through a port"),
    ],
)
def test_a_statement_without_gates_is_refused_by_its_name(name, message):
    with pytest.raises(NetlistError, match=message):
        map_design(Sources(files=(DESIGNS / name,)))


@pytest.mark.parametrize(("value", "flip_flops"), [(0, 2), (12, 4)])
def test_bits_that_only_a_reset_writes_are_stored_unless_they_stay_at_zero(
    tmp_path, value, flip_flops
):
    block = f"always @(posedge clk or posedge rst) if (rst) q <= {value}; else q[1:0] <= d[1:0];"
    netlist = map_body(tmp_path, f"initial q = 0; assign r = d; {block}").netlist
    assert len(netlist.flip_flops) == flip_flops
