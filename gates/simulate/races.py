"""Finding the faults whose effect depends on delays, in a netlist with clock gates or latches.

A fault in a clock gate can make an edge come while the data is changing, and a latch that is stuck
open can close a loop. What real hardware then does depends on its timing. The engines follow the
rule of `netlist/clocking.py`, and the extractor counts such faults in a note.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from stuckat.gates.netlist.clocking import clock_faults
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import from_planes
from stuckat.gates.simulate.clocked import ClockedSimulator
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.unrolling import unroll_by_steps


def racing_faults(netlist: Netlist, faults: Sequence[Fault], stimulus: Stimulus) -> list[Fault]:
    """List those of `faults` that cause a race, or keep a loop running, on some of the vectors."""
    suspects = list(itertools.compress(faults, clock_faults(netlist, faults)))
    if not suspects:
        return []
    all_state = not all(fault.model.is_permanent for fault in suspects)
    unrolled = unroll_by_steps(netlist, show_races=True, all_state=all_state)
    simulator, racing = ClockedSimulator.of_unrolled(unrolled), set[Fault]()
    for batch in simulator.batches(suspects, 1):
        for responses in simulator.responses(batch, stimulus):
            # A healthy latch closes late when its reset ends, and that is no race.
            raised = from_planes(responses.flips & ~responses.golden, responses.block.vectors)
            rows = np.flatnonzero(raised.any(axis=0))
            racing.update(batch[n - 1] for n in responses.first_flip.searchsorted(rows, "right"))
    return [fault for fault in suspects if fault in racing]
