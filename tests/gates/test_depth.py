"""The longest path through each fault site, against a list of every path of a small circuit."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from stuckat.gates.netlist.depth import critical_depth, site_depths
from stuckat.gates.netlist.fault_models import TRANSITION
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, FaultList
from support import random_netlist


def paths_to(netlist, net):
    """Yield each path that ends at a net, as its length in gates and the places that it passes."""
    if netlist.kinds[net] == "dff" or not netlist.fanin[net]:
        yield 0, [(net, GATE_OUTPUT)]
        return
    for pin, source in enumerate(netlist.fanin[net]):
        for length, places in paths_to(netlist, source):
            yield length + 1, [*places, (net, pin), (net, GATE_OUTPUT)]


@given(st.integers(0, 10**6), st.booleans())
def test_a_sites_depth_is_the_length_of_the_longest_path_through_it(seed, clocked):
    netlist = random_netlist(seed, clocked=clocked, size=16)
    ends = [(net, (bit, OUTPUT_PORT)) for bit, net in enumerate(netlist.output_nets)]
    ends += [(netlist.fanin[gate][0], (gate, 0)) for gate in netlist.flip_flops]
    longest = Counter()
    for net, end in ends:
        for length, places in paths_to(netlist, net):
            longest |= Counter(dict.fromkeys([*places, end], length))
    fault_list = FaultList(netlist, TRANSITION)
    sites = zip(fault_list.gates.tolist(), fault_list.pins.tolist(), strict=True)
    assert site_depths(netlist, fault_list).tolist() == [longest[site] for site in sites]
    assert critical_depth(netlist) == max(longest.values(), default=0)
