"""The conversion between packed vectors and planes, against NumPy's `unpackbits`.

A packed array has a row of bits for each input vector. Its transpose has a row (a *plane*) for each
signal, with one bit (a *lane*) for each vector.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stuckat.gates.simulate.transpose import packed_to_planes, planes_to_packed
from support import random_bits


@given(st.sampled_from([1, 63, 2048, 2049]), st.integers(1, 200))
def test_planes_hold_each_bit_of_the_vectors_and_give_them_back(vectors, width):
    bits = random_bits(width, vectors, width)
    packed = np.packbits(bits, axis=1, bitorder="little")
    planes = packed_to_planes(packed, width)
    lanes = np.unpackbits(planes.view(np.uint8), axis=1, bitorder="little")
    assert np.array_equal(lanes[:, :vectors], bits.T)
    assert not lanes[:, vectors:].any()
    assert np.array_equal(planes_to_packed(planes, packed.shape[1])[:vectors], packed)
