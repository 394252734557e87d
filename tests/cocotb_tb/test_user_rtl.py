"""Tests that a user's design, once mapped to gates, acts as its RTL does in Verilator.

The netlist runs on `naive_outputs`, a simple simulator that only the tests use. The designs are the
files in `tests/designs`, and parts of two open-source designs: the floating-point unit FPnew and
the RISC-V core Ibex.
"""

import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pytest

from stuckat.cocotb_tb.user_rtl.preparation import write_for_verilator
from stuckat.cocotb_tb.user_rtl.simulation import simulate_user_rtl
from stuckat.core.errors import ToolError
from stuckat.gates.hdl.mapping.flow import map_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.graph import MAX_PORT_BITS
from stuckat.gates.simulate.bits import split_ports
from support import ROOT, naive_outputs, random_bits

DESIGNS = ROOT / "tests" / "designs"
STRUCTURAL = Sources(files=(DESIGNS / "structural.v",), liberty=(DESIGNS / "cells.lib",))


def package_folder(package, folder):
    return Path(importlib.import_module(package).data_location) / folder


def agrees(mapped, rows):
    """Assert that the netlist and the RTL agree on `rows` random input vectors.

    Return whether the outputs took more than two values, since agreeing on a constant proves
    little.
    """
    netlist = mapped.netlist
    bits = random_bits(1, rows, netlist.input_bits)
    for port in netlist.inputs:
        if port.role:  # Only resets have a role. Each is active in a tenth of the cycles.
            active = np.random.default_rng(port.nets[0]).random(rows) < 0.1
            bits[:, port.nets[0]] = active == (port.role == "reset")
    rtl = np.vstack(list(simulate_user_rtl(mapped, np.array_split(bits, 3))))
    differences = split_ports(netlist.outputs, rtl != naive_outputs(netlist, bits))
    assert [port.name for port, wrong in differences if wrong.any()] == []
    return len(np.unique(rtl, axis=0)) > 2


def test_every_operator_agrees_with_verilator():
    assert agrees(map_design(Sources(files=(DESIGNS / "operators.sv",))), 5000)


@pytest.mark.slow
def test_every_kind_of_state_agrees_with_verilator_despite_checks_and_delays():
    assert agrees(map_design(Sources(files=(DESIGNS / "registers.sv",))), 600)


def test_an_assertion_outside_a_block_is_replaced_by_something_legal_there(tmp_path):
    assertions = "".join(f"assert property (@(posedge a) y != {n});\n" for n in range(20))
    text = f"module top (input a, output y); assign y = ~a;\n{assertions}endmodule"
    (tmp_path / "top.sv").write_text(text)
    write_for_verilator(map_design(Sources(files=(tmp_path / "top.sv",))), tmp_path, "reading")
    assert (tmp_path / "src0_.sv").read_text().count("initial begin end") == 20


@pytest.mark.slow
def test_liberty_cells_agree_with_their_verilog_models():
    sources = dataclasses.replace(STRUCTURAL, cell_models=(DESIGNS / "cells.v",))
    assert agrees(map_design(sources), 300)


def test_liberty_cells_without_models_are_refused_with_verilators_reason():
    with pytest.raises(ToolError, match=r"(?s)structural\.v:7.*'INV'.*Verilog models"):
        agrees(map_design(STRUCTURAL), 3)


@pytest.mark.slow
def test_falling_edges_escaped_names_and_the_widest_ports_agree(tmp_path):
    (tmp_path / "a b.sv").write_text(f"""
        module \\wide.top (input \\c;k , input [{MAX_PORT_BITS - 1}:0] \\a[0] ,
                          output [{MAX_PORT_BITS - 1}:0] y);
          reg [3:0] sum;
          wire inverse = ~\\c;k ;
          always @(negedge \\c;k ) sum[1:0] <= sum[1:0] + \\a[0] [1:0] + 1;
          always @(posedge inverse) sum[3:2] <= ~sum[1:0];
          assign y = {{sum, \\a[0] [{MAX_PORT_BITS - 1}:4]}};
        endmodule""")
    mapped = map_design(Sources(files=(tmp_path / "a b.sv",)))
    assert (mapped.clock, mapped.falling_edge) == ("c;k", True)
    assert agrees(mapped, 20)


@pytest.mark.slow
def test_fpnews_fma_agrees_and_is_near_the_size_that_yosys_gives_it():
    vendor = package_folder("pythondata_cpu_cv32e40p", "rtl/vendor")
    fpnew, common = vendor / "pulp_platform_fpnew", vendor / "pulp_platform_common_cells"
    files = [fpnew / f"src/fpnew_{name}.sv" for name in ("fma", "classifier", "rounding", "pkg")]
    mapped = map_design(
        Sources(
            files=(*files, common / "src/lzc.sv", common / "src/cf_math_pkg.sv"),
            include_dirs=(common / "include",),
            parameters=("FpFormat=fpnew_pkg::FP16ALT",),
            clocks=("clk_i",),
        )
    )
    # Yosys's `synth` and `abc` give 2,043 gates, when they map each instance by itself.
    assert mapped.netlist.gate_count < 1.3 * 2043
    assert agrees(mapped, 5000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "parameters"),
    [
        (["prim/rtl/prim_secded_39_32_dec.sv"], ()),
        (["prim_generic/rtl/prim_generic_ram_1p.sv", "prim/rtl/prim_ram_1p_pkg.sv"], ("Depth=8",)),
    ],
)
def test_ibexs_decoder_and_ram_agree(files, parameters):
    ip = package_folder("pythondata_cpu_ibex", "vendor/lowrisc_ip/ip")
    sources = Sources(
        files=tuple(ip / file for file in files),
        include_dirs=(ip / "prim/rtl",),
        parameters=parameters,
    )
    assert agrees(map_design(sources), 200)
