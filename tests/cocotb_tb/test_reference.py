"""Tests of the reference engine, which simulates faults in Verilator, and of finding Verilator.

The engine is compared with `naive_outputs`, a simple simulator that only the tests use.
"""

import numpy as np
import pytest

from stuckat.cocotb_tb import instrument
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.cocotb_tb.verilator import toolchain
from stuckat.core.errors import ToolError
from stuckat.gates.netlist.verilog import to_verilog
from support import (
    every_fault,
    naive_outputs,
    netlist_of,
    numbers,
    random_bits,
    random_netlist,
    stimulus_of,
)


@pytest.mark.slow
@pytest.mark.parametrize("clocked", [False, True])
def test_every_fault_in_verilator_matches_a_naive_simulator(clocked):
    netlist = random_netlist(3, clocked=clocked)
    faults, bits = every_fault(netlist), random_bits(3, 20, netlist.input_bits)
    expected = {fault: naive_outputs(netlist, bits, fault) for fault in [None, *faults]}
    with verilator_engine(netlist, faults) as engine:
        for fault, expected_outputs in expected.items():
            assert np.array_equal(
                np.vstack(list(engine.simulate([bits[:7], bits[7:]], fault))), expected_outputs
            )
        # `observe` reads single vectors: for each fault, the last of the 20 and an earlier one.
        for group in engine.share_replays(faults):
            trials = [(fault, vector) for fault in group for vector in (19, fault.gate % 19)]
            expected_outputs = numbers([expected[fault][vector] for fault, vector in trials])
            assert engine.observe(trials, stimulus_of(bits)) == expected_outputs


@pytest.mark.parametrize("unit", ["fma_bf16", "regfile"])
def test_the_sites_found_in_the_verilog_are_those_of_the_fault_list(unit):
    """A site is a net or pin that can be stuck. Each has two faults, so `[::2]` takes one."""
    netlist = netlist_of(unit)
    sites = instrument.list_sites(to_verilog(netlist))
    assert sorted(sites) == sorted(fault.site for fault in every_fault(netlist)[::2])


def test_a_missing_prerequisite_is_named_with_its_fix(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: None if name == "g++" else name)
    with pytest.raises(ToolError, match=r"needs g\+\+.*apt install g\+\+"):
        toolchain.find_verilator.__wrapped__()


def test_an_old_verilator_on_the_path_is_passed_over(monkeypatch, tmp_path):
    old = tmp_path / "verilator"
    old.write_text("#!/bin/sh\necho Verilator 5.006 2023-01-22\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert toolchain.find_verilator.__wrapped__().version == toolchain.INSTALLED
