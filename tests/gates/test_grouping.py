"""The batches of a clocked netlist's faults, and the cones of logic that they run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, FaultList
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.steps import StepTable
from support import every_fault, make_netlist, netlist_of, random_netlist


def cone_of(table, faults):
    return table.cone(table.faulty_steps(faults)[1])


def test_a_cone_passes_through_flip_flops_and_leaves_out_what_only_feeds_it():
    # Input 0 reaches the first output two cycles later. Input 1 goes to both outputs.
    netlist = make_netlist(2, [("dff", 0), ("dff", 2), ("and", 3, 1), ("not", 1)], [4, 5])
    table = StepTable(netlist)
    cone = cone_of(table, [Fault(0, GATE_OUTPUT, 1)])
    assert np.isin(table.outputs, cone).tolist() == [True, False]
    assert len(cone) == 7  # the input, two steps for each flip-flop, the AND gate and the output


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([10, 150, 600]), st.integers(1, 5))
def test_every_fault_is_in_one_batch_and_every_core_gets_a_share(seed, size, jobs):
    netlist = random_netlist(seed, clocked=True, size=size)
    faults = every_fault(netlist)
    batches = FastEngine(netlist).batches(faults, jobs)
    assert sorted(fault for batch in batches for fault in batch) == sorted(faults)
    assert max(map(len, batches)) <= min(len(faults) / jobs + 512, 2048)


def test_faults_far_apart_on_a_long_shift_register_share_a_batch():
    netlist = make_netlist(1, [("dff", net) for net in range(20_000)], [20_000])
    faults = [Fault(net, GATE_OUTPUT, 0) for net in range(0, 6000, 3)]
    assert len(FastEngine(netlist).batches(faults, 1)) == 1


def test_no_faults_make_no_batches():
    assert FastEngine(random_netlist(0, clocked=True)).batches([], 1) == []


@pytest.mark.parametrize(("unit", "share"), [("systolic_bf16", 0.2), ("cache_secded", 0.35)])
def test_the_batches_of_a_unit_run_a_small_share_of_its_logic(unit, share):
    """The share is of the steps that full batches, each on the whole netlist, would run."""
    netlist = netlist_of(unit)
    listed, table = FaultList(netlist), StepTable(netlist)
    faults = listed.faults(listed.collapsed[::3])
    steps = sum(len(cone_of(table, batch)) for batch in FastEngine(netlist).batches(faults, 1))
    assert steps < share * len(table) * len(faults) / 2048
