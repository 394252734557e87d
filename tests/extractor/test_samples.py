"""The kernels that keep a sample of each fault's wrong results, and find its commonest masks."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.extractor.distil.commonest import COMMONEST_MASKS, commonest_masks
from stuckat.extractor.distil.subsample import SUBSAMPLE, Sample, add_to_sample
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.simulate.bits import BLOCK, WORDS, to_planes

SEEDED = settings(max_examples=60, deadline=None, derandomize=True)
SEEDS = st.integers(0, 2**32)


@SEEDED
@given(seed=SEEDS, words=st.integers(1, 3), variety=st.sampled_from([1, 3, 12, 500]))
def test_the_commonest_masks_are_those_that_counting_and_sorting_give(seed, words, variety):
    rng = np.random.default_rng(seed)
    sizes = np.array([0, 1, rng.integers(SUBSAMPLE), SUBSAMPLE, 7])
    values = rng.integers(0, 2**64, variety, np.uint64)
    entries = rng.choice(values, (len(sizes), SUBSAMPLE, 2 + words))
    faults = np.array([3, 0, 2, 1])
    masks, counts = commonest_masks(Sample(2 + words, sizes * 0, sizes, entries), faults)
    for fault, found, found_counts in zip(faults, masks, counts, strict=True):
        numbers = [int.from_bytes(entry[2:], "little") for entry in entries[fault, : sizes[fault]]]
        expected = sorted(Counter(numbers).items(), key=lambda pair: (-pair[1], pair[0]))
        assert expected[:COMMONEST_MASKS] == [
            (int.from_bytes(mask, "little"), count)
            for mask, count in zip(found, found_counts, strict=True)
            if count
        ]


@Kernel
def offer(flow, sample, wrong, level_planes, levels, start):
    """Offer a block to the sample of fault 0. An entry's last field is the number of its vector."""

    def describe(entry, word, lane):
        entry[0] = levels[word * 64 + lane]
        entry[sample.fields - 1] = start + word * 64 + lane

    add_to_sample(flow, sample, flow.word(0), wrong.vectors(WORDS)[0], level_planes, describe)


@SEEDED
@given(seed=SEEDS, fields=st.integers(3, 5), shares=st.lists(st.floats(0, 1), max_size=6))
def test_a_sample_is_all_results_from_the_lowest_level_at_which_they_fit(seed, fields, shares):
    rng = np.random.default_rng(seed)
    wrong = rng.random((len(shares), BLOCK)) < np.array(shares)[:, np.newaxis] ** 4
    levels = (rng.geometric(0.5, wrong.shape) - 1).astype(np.uint8)
    sample = Sample(fields, *np.zeros((2, 1), np.int64), np.zeros((SUBSAMPLE, fields), np.uint64))
    for block, (is_wrong, level) in enumerate(zip(wrong, levels, strict=True)):
        planes = to_planes(level[:, np.newaxis] >= np.arange(48))
        offer(sample, to_planes(is_wrong[:, np.newaxis]), planes, level, block * BLOCK)
    candidates = (np.flatnonzero(wrong & (levels >= lowest)) for lowest in range(48))
    expected = next(vectors for vectors in candidates if len(vectors) <= SUBSAMPLE)
    assert sample.entries[: sample.sizes[0], -1].tolist() == expected.tolist()
