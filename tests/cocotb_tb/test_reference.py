"""Tests of the reference engine, which simulates faults in Verilator, and of finding Verilator.

The engine is compared with `naive_outputs`, a simple simulator that only the tests use.
"""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.cocotb_tb import statements
from stuckat.cocotb_tb.lanes import to_module
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.cocotb_tb.verilator import compiler, toolchain
from stuckat.core.errors import ToolError
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.verilog import NET, to_wires
from support import (
    every_fault,
    make_netlist,
    naive_outputs,
    netlist_of,
    numbers,
    random_bits,
    random_netlist,
    stimulus_of,
)


@pytest.mark.slow
@pytest.mark.parametrize("clocked", [False, True])
def test_every_fault_in_verilator_matches_a_naive_simulator(clocked, monkeypatch):
    # As in a large design, the gates are cut into several tasks and compiled in two parts.
    monkeypatch.setattr(statements, "_STATEMENTS_PER_TASK", 8)
    monkeypatch.setattr(compiler, "_SMALLEST_PART_BYTES", 1)
    netlist = random_netlist(3, clocked=clocked)
    faults, bits = every_fault(netlist), random_bits(3, 20, netlist.input_bits)
    expected = {fault: naive_outputs(netlist, bits, fault) for fault in [None, *faults]}
    with verilator_engine(netlist, faults, jobs=2) as engine:
        for fault, expected_outputs in expected.items():
            assert np.array_equal(
                np.vstack(list(engine.simulate([bits[:7], bits[7:]], fault))), expected_outputs
            )
        # `observe` reads single vectors: for each fault, the last of the 20 and an earlier one.
        for group in engine.share_replays(faults):
            trials = [(fault, vector) for fault in group for vector in (19, fault.gate % 19)]
            faulty = numbers([expected[fault][vector] for fault, vector in trials])
            healthy = numbers([expected[None][vector] for _, vector in trials])
            readings = engine.observe(trials, stimulus_of(bits))
            assert readings == list(zip(faulty, healthy, strict=True))


def run_in_python(module, bits, slot, width):
    """Run the tasks of `to_module`'s Verilog in one lane, with the fault in `slot` switched on."""
    tasks = []
    for body in re.findall(r"task automatic \w+;\n(.*?)endtask", module, re.DOTALL):
        lines = [line.strip().replace("64'd", "") for line in body.splitlines() if " = " in line]
        tasks.append(compile("\n".join(lines), "task", "exec"))
    values = dict.fromkeys(re.findall(r"longint unsigned (n\w+);", module), 0)
    values |= {"acting": Counter({slot: 1}), "keep_state": 1, "outputs": [0] * width}
    for values["inputs"] in bits.tolist():
        for task in tasks:
            exec(task, {}, values)
            for local in [name for name in values if name.startswith("t")]:
                del values[local]
        yield [word & 1 for word in values["outputs"]]


@given(seed=st.integers(0, 10**6), clocked=st.booleans(), per_task=st.integers(1, 40))
def test_the_statements_mean_what_the_gates_do_however_they_are_cut(seed, clocked, per_task):
    netlist = random_netlist(seed, clocked=clocked, size=60)
    faults, bits = every_fault(netlist)[seed % 41 :: 41], random_bits(seed, 6, netlist.input_bits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statements, "_STATEMENTS_PER_TASK", per_task)
        module = to_module(netlist, faults)
    for slot, fault in enumerate([None, *faults]):
        outputs = list(run_in_python(module, bits, slot, len(netlist.output_nets)))
        assert outputs == naive_outputs(netlist, bits, fault).tolist()


def test_a_pin_of_a_very_wide_gate_can_be_stuck():
    netlist = make_netlist(1024, [("xnor", *range(1024))], [1024])
    fault, bits = Fault(gate=1024, pin=700, type=1), random_bits(0, 8, 1024)
    outputs = list(run_in_python(to_module(netlist, [fault]), bits, 1, 1))
    assert outputs == naive_outputs(netlist, bits, fault).tolist()


def sites_in(wires):
    """Name each net, and each pin that reads a net with several readers, from the Verilog alone."""
    nets_of = {wire: NET.findall(expression) for wire, expression in wires.items()}
    reads = Counter(itertools.chain.from_iterable(nets_of.values()))
    for wire, nets in nets_of.items():
        if NET.fullmatch(wire):
            yield wire
            yield from (f"{wire}p{pin}" for pin, net in enumerate(nets) if reads[net] > 1)
        elif reads[nets[0]] > 1:  # The branch into an output or a flip-flop is a wire of its own.
            yield wire


@pytest.mark.parametrize("unit", ["fma_bf16", "regfile"])
def test_the_sites_found_in_the_verilog_are_those_of_the_fault_list(unit):
    """A site is a net or pin that can be stuck. Each has two faults, so `[::2]` takes one."""
    netlist = netlist_of(unit)
    sites = sites_in(to_wires(netlist, lanes=1))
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
