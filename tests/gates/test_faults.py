"""The fault list, fault IDs, and the checks that a `Netlist` makes on creation.

Collapsing puts equivalent faults in a *class*. One of them represents the class, and the class's
*weight* is its number of faults. For small circuits, the expected lists are written out in full.
For random circuits, equivalent faults must give the same outputs in a naive gate-by-gate simulator.

`make_netlist(2, [("and", 0, 1)], [2])` has two inputs (nets 0 and 1), an AND gate of those (net 2),
and net 2 as its output.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.fault_models import (
    FLIP,
    SLOW_TO_FALL,
    SLOW_TO_RISE,
    STUCK_AT,
    TRANSIENT,
    TRANSITION,
)
from stuckat.gates.netlist.faults import (
    GATE_OUTPUT,
    OUTPUT_PORT,
    Fault,
    FaultList,
    fault_id,
    split_id,
)
from support import (
    every_fault,
    make_netlist,
    naive_outputs,
    random_bits,
    random_netlist,
)


def test_an_and_gate_has_six_faults_in_four_classes():
    fault_list = FaultList(make_netlist(2, [("and", 0, 1)], [2]))
    assert len(fault_list) == 6
    assert dict(zip(fault_list.faults(fault_list.collapsed), fault_list.weights, strict=True)) == {
        Fault(0, GATE_OUTPUT, 1): 1,
        Fault(1, GATE_OUTPUT, 1): 1,
        Fault(2, GATE_OUTPUT, 0): 3,
        Fault(2, GATE_OUTPUT, 1): 1,
    }


def test_an_output_that_also_feeds_a_gate_is_a_branch():
    # Net 1 drives both output bit 0 and pin 0 of gate 2, so "o0" and "n2p0" can be stuck
    # separately.
    sites = {fault.site for fault in every_fault(make_netlist(1, [("not", 0), ("not", 1)], [1, 2]))}
    assert sites == {"n0", "n1", "n2", "n2p0", "o0"}


def test_only_buffers_and_inverters_merge_transition_faults():
    fault_list = FaultList(make_netlist(2, [("and", 0, 1), ("not", 2)], [3]), TRANSITION)
    assert (len(fault_list), len(fault_list.collapsed)) == (8, 6)
    slow_and = Fault(2, GATE_OUTPUT, SLOW_TO_RISE)
    assert fault_list.representative(slow_and) == Fault(3, GATE_OUTPUT, SLOW_TO_FALL)
    assert fault_list.representative(Fault(2, GATE_OUTPUT, 0)) is None


def test_every_net_has_one_transient_fault_and_no_branch_has_any():
    fault_list = FaultList(make_netlist(1, [("not", 0), ("not", 1)], [1, 2]), TRANSIENT)
    assert [fault.site for fault in fault_list.faults(fault_list.collapsed)] == ["n0", "n1", "n2"]


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([STUCK_AT, TRANSITION]))
def test_a_fault_behaves_as_its_representative_does(seed, clocked, model):
    netlist = random_netlist(seed, clocked=clocked, size=12)
    fault_list, bits = FaultList(netlist, model), random_bits(seed, 24, netlist.input_bits)
    for fault in every_fault(netlist, model):
        representative = fault_list.representative(fault)
        if representative != fault:
            expected = naive_outputs(netlist, bits, representative)
            assert np.array_equal(naive_outputs(netlist, bits, fault), expected)
    assert fault_list.weights.sum() == len(fault_list)


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (Fault(12, GATE_OUTPUT, 0), "n12.sa0"),
        (Fault(4, 1, 1), "n4p1.sa1"),
        (Fault(0, OUTPUT_PORT, 1), "o0.sa1"),
        (Fault(4, 1, SLOW_TO_RISE), "n4p1.str"),
        (Fault(0, OUTPUT_PORT, SLOW_TO_FALL), "o0.stf"),
        (Fault(12, GATE_OUTPUT, FLIP), "n12.flip"),
    ],
)
def test_an_id_spells_its_fault_and_reads_back(fault, text):
    assert fault_id("my.unit.3fa9c1", fault) == f"my.unit.3fa9c1.{text}"
    assert split_id(f"my.unit.3fa9c1.{text}") == ("my.unit.3fa9c1", fault)


def test_the_revision_of_a_known_netlist_never_changes():
    assert make_netlist(2, [("and", 0, 1)], [2]).name == "toy.2bab73"
    assert make_netlist(2, [("and", 1, 0)], [2]).name != "toy.2bab73"


@pytest.mark.parametrize(
    ("gates", "outputs", "message"),
    [
        ([("and", 0, 2)], [2], "does not precede"),
        ([("and", 0, -1)], [2], "does not precede"),
        ([("dff", 3)], [2], "does not precede"),
        ([("mux", 0, 1)], [2], "'mux' gate"),
        ([("not", 0, 1)], [2], "with 2 pins"),
        ([("not", 0)], [3], "needs outputs"),
    ],
)
def test_a_malformed_netlist_is_refused(gates, outputs, message):
    with pytest.raises(NetlistError, match=message):
        make_netlist(2, gates, outputs)
