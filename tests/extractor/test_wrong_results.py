"""The list of a block's wrong results, against the outputs of the naive simulator."""

import numpy as np
import pytest

from stuckat.extractor.distil.wrong_results import wrong_results
from stuckat.gates.simulate.bits import BLOCK, to_words
from stuckat.gates.simulate.fast import FastEngine
from support import every_fault, naive_outputs, random_bits, random_netlist, stimulus_of


# Without a clock, faults share groups, and there are too many wrong results to be found at once.
@pytest.mark.parametrize(("clocked", "vectors"), [(False, 2000), (True, 70)])
def test_every_wrong_result_on_the_chosen_vectors_is_listed_with_its_mask(clocked, vectors):
    netlist = random_netlist(1, clocked=clocked, size=16)
    engine, bits = FastEngine(netlist), random_bits(0, vectors, netlist.input_bits)
    chosen = (np.arange(BLOCK) % 3 > 0) & (np.arange(BLOCK) < vectors)
    (batch,) = engine.batches(every_fault(netlist), 1)
    (responses,) = engine.responses(batch, stimulus_of(bits))
    masks = np.zeros((len(batch), 2, vectors), np.uint64)
    for faults, columns, lanes, found in wrong_results(
        responses, np.array(netlist.result_words), chosen
    ):
        assert found.all()
        np.add.at(masks, (faults, columns, lanes), found)
    assert masks.any()
    golden = naive_outputs(netlist, bits)
    for fault, by_column in zip(batch, masks, strict=True):
        flips = (naive_outputs(netlist, bits, fault) ^ golden) * chosen[:vectors, np.newaxis]
        expected = [to_words(flips[:, column]) for column in netlist.result_words]
        assert np.array_equal(by_column, expected), fault
