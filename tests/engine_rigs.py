"""Helpers for the tests of the two engines."""

import random
from typing import NamedTuple

import numpy as np

from stuckat.gates.netlist.fault_models import TRANSIENT
from stuckat.gates.simulate.bits import from_planes
from support import every_fault, stimulus_of


class Run(NamedTuple):
    """The output bits of each cycle, and whether each cycle leaves the state wrong."""

    outputs: np.ndarray
    in_state: np.ndarray


def campaign_runs(engine, faults, bits, jobs=1):
    """Simulate faults in batches, and rebuild each fault's `Run` from the responses."""
    stimulus, (healthy,) = stimulus_of(bits), engine.simulate([bits])
    runs = {fault: Run(healthy.copy(), np.zeros(len(bits), np.uint8)) for fault in faults}
    batches = engine.batches(list(runs), jobs)
    assert sorted(fault for batch in batches for fault in batch) == sorted(runs)
    for batch in batches:
        for responses in engine.responses(batch, stimulus):
            count = responses.block.vectors
            cycles = slice(responses.block.start, responses.block.start + count)
            for index, fault in enumerate(batch):
                group = np.searchsorted(responses.first_fault, index, side="right") - 1
                rows, planes = (
                    slice(*responses.first_flip[group : group + 2]),
                    responses.golden.copy(),
                )
                planes[responses.bit_of[rows]] ^= responses.flips[rows] & responses.active[index]
                runs[fault].outputs[cycles] = from_planes(planes, count)
                if responses.in_state is not None:
                    runs[fault].in_state[cycles] = from_planes(responses.in_state[[index]], count).T
    return runs


def strikes_on(netlist, cycles, seed):
    """Draw a strike for every net, each in one of `cycles`."""
    rng = random.Random(seed)
    return [fault._replace(cycle=rng.choice(cycles)) for fault in every_fault(netlist, TRANSIENT)]


def marked(cycles):
    """Turn an array that marks cycles, or None, into the `acts` of an engine."""
    return None if cycles is None else lambda first, count: cycles[first : first + count]
