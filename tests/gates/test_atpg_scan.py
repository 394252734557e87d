"""The scan view, against simulation of the clocked netlist itself."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import OptionError
from stuckat.gates.atpg.generation import generate_tests
from stuckat.gates.atpg.scan import scan_faults, scan_view
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, FaultList
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import from_ints
from stuckat.gates.simulate.fast import FastEngine
from support import every_fault, make_netlist, naive_outputs, random_bits, random_netlist

SEEDS = st.integers(0, 10**6)


def _run_with_state_fed_back(view, cycles, fault):
    """Simulate a view cycle by cycle, with `scan_out` as the next `scan_in`."""
    rows, state = [], [0] * view.inputs[-1].width
    for inputs in cycles.tolist():
        outputs = naive_outputs(view, np.array([inputs + state]), fault)[0].tolist()
        rows.append(outputs[: -len(state)])
        state = outputs[-len(state) :]
    return rows


@pytest.mark.slow
@settings(max_examples=8)
@given(seed=SEEDS)
def test_a_view_with_its_state_fed_back_acts_as_the_netlist_under_every_fault(seed):
    netlist, cycles = random_netlist(seed, clocked=True, size=15), random_bits(seed, 8, 6)
    names = tuple(f"w{-net % 7}" for net in range(len(netlist)))  # which reorder the flip-flops
    netlist = dataclasses.replace(netlist, names=names)
    view, faults = scan_view(netlist), every_fault(netlist)
    for fault, twin in zip(faults, scan_faults(netlist, faults), strict=True):
        expected = naive_outputs(netlist, cycles, fault).tolist()
        assert _run_with_state_fed_back(view, cycles, twin) == expected
    assert set(scan_faults(netlist, faults)) == set(every_fault(view))
    assert len(FaultList(view).collapsed) == len(FaultList(netlist).collapsed)


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=SEEDS)
def test_scan_verdicts_agree_with_trying_every_input_in_every_state(seed):
    netlist = random_netlist(seed, clocked=True)
    view, faults = scan_view(netlist), scan_faults(netlist, every_fault(netlist))
    vectors = from_ints(range(2**view.input_bits), view.input_bits)
    golden = naive_outputs(view, vectors)
    assert list(generate_tests(view, faults, seed=seed, jobs=1, compact=False).verdicts) == [
        "untestable" if np.array_equal(naive_outputs(view, vectors, fault), golden) else "detected"
        for fault in faults
    ]


def test_no_fault_that_shows_behind_a_clock_gate_or_a_latch_is_called_untestable():
    gates = [
        ("clock",),  # 3
        ("not", 3),
        ("and", 0, 1),  # 5, which is redundant in the enable `x0 | x0 & x1`
        ("or", 0, 5),
        ("latch", 6, 4),
        ("and", 3, 7),  # 8, the gated clock
        ("dff_rise", 2, 8),
        ("dff_fall", 9, 3, 1),
        ("latch", 10, 8),
    ]
    netlist, cycles = make_netlist(3, gates, [9, 11]), random_bits(0, 200, 3)
    view, faults = scan_view(netlist), every_fault(netlist)
    assert [port.name for port in view.inputs] == ["x", "scan_in", "scan_clock"]
    assert [port.name for port in view.outputs] == ["y", "scan_out", "scan_control"]
    tests = generate_tests(view, scan_faults(netlist, faults), seed=0, jobs=1)
    untestable = {f for f, v in zip(faults, tests.verdicts, strict=True) if v == "untestable"}
    engine = FastEngine(netlist)
    (golden,) = engine.simulate([cycles])
    shown = {f for f in faults if not np.array_equal(next(engine.simulate([cycles], f)), golden)}
    assert Fault(7, GATE_OUTPUT, 1) in shown
    assert Fault(5, GATE_OUTPUT, 0) in untestable
    assert not shown & untestable


def test_the_bits_of_a_register_are_in_order_in_the_scan_ports():
    netlist = make_netlist(1, [("dff", 0), ("dff", 1), ("dff", 2), ("dff", 3)], [4])
    view = scan_view(dataclasses.replace(netlist, names=("x", "q[10]", "r", "~q[9]", "q[0]")))
    assert [view.names[net] for net in view.inputs[-1].nets] == ["q[0]", "~q[9]", "q[10]", "r"]
    assert [view.names[net] for net in view.outputs[-1].nets] == ["~q[9]", "r", "x", "q[10]"]


def test_the_scan_ports_do_not_take_the_name_of_another_port():
    ports = (Port(name="Scan_In", nets=(0,)),)
    view = scan_view(make_netlist(1, [("dff", 0)], [1], input_ports=ports))
    assert [port.name for port in view.inputs] == ["Scan_In", "scan_in_"]


def test_a_clocked_netlist_is_refused_without_its_view():
    with pytest.raises(OptionError, match="give --scan"):
        generate_tests(make_netlist(1, [("dff", 0)], [1]), [], seed=0, jobs=1)
