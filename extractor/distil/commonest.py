"""The kernel that finds the commonest XOR masks in each fault's sample of wrong results.

A *mask* is a wrong result XOR the right one. `subsample.py` keeps the samples, and `columns.py`
stores the masks that this kernel picks. The kernel counts equal masks in a small hash table, which
is several times quicker than sorting every sample in NumPy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.extractor.distil.subsample import SUBSAMPLE, Sample
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import Words

COMMONEST_MASKS = 6  # how many masks a signature lists

_SLOT_BITS = (4 * SUBSAMPLE - 1).bit_length()  # The hash table is at most a quarter full.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Multiplying by it mixes every bit of a word into the top bits.


@Kernel
def _pick(
    flow: Flow,
    sample: Sample[Array, Value],
    faults: Array,
    fault_count: Value,
    slots: Array,
    counts: Array,
    top_entries: Array,
    top_counts: Array,
) -> None:
    """List each fault's commonest masks.

    Args:
        flow: The kernel that is being written.
        sample: The samples of all faults.
        faults: The indices of the faults to look at.
        fault_count: The length of `faults`.
        slots: Room for the hash table. A slot holds 0, or 1 more than the index of an entry.
        counts: Room for a count for each entry. Only the first entry with a mask gets its count.
        top_entries: Receives (faults, COMMONEST_MASKS) indices of entries, the commonest first.
        top_counts: Receives their counts. It must start as zeros, which mark unused places.
    """
    words = sample.fields - 2
    with flow.each(fault_count) as row:
        size = sample.sizes[faults[row]]
        masks = sample.entries + (faults[row] * sample.fields * SUBSAMPLE + 2)
        best, best_counts = top_entries + row * COMMONEST_MASKS, top_counts + row * COMMONEST_MASKS

        def is_less(entry: Value, other: Value, masks: Array = masks) -> Value:
            """Compare two entries' masks as numbers, whose last word is the most significant."""
            less = flow.variable(0)
            with flow.each(words) as word:
                left, right = (masks[index * sample.fields + word] for index in (entry, other))
                less[0] = left.equals(right).choose(less[0], (right > left).choose(1, 0))
            return less[0] > 0

        with flow.each(1 << _SLOT_BITS) as slot:
            slots[slot] = 0
        with flow.each(size) as entry:
            mixed = flow.variable(0)
            with flow.each(words) as word:
                mixed[0] = (mixed[0] ^ masks[entry * sample.fields + word]) * _GOLDEN_RATIO
            probe, searching = flow.variable(mixed[0] >> 64 - _SLOT_BITS), flow.variable(1)
            counts[entry] = 0
            with flow.repeat_while(lambda: searching[0] > 0):
                first = (slots[probe[0]] > 0).choose(slots[probe[0]] - 1, entry)
                with flow.when(~(is_less(entry, first) | is_less(first, entry))):
                    slots[probe[0]], searching[0] = first + 1, 0
                    counts[first] += 1
                probe[0] = (probe[0] + 1) % (1 << _SLOT_BITS)

        # Sort by insertion. An entry moves down the list, and swaps with each one that it beats.
        with (
            flow.each(size) as entry,
            flow.when((counts[entry] > 0) & (counts[entry] >= best_counts[COMMONEST_MASKS - 1])),
        ):
            held, count = flow.variable(entry), flow.variable(counts[entry])
            with flow.each(COMMONEST_MASKS) as place:
                rival, rival_count = best[place], best_counts[place]
                wins_tie = count[0].equals(rival_count) & is_less(held[0], rival)
                wins = (count[0] > rival_count) | wins_tie
                best[place], held[0] = wins.choose(held[0], rival), wins.choose(rival, held[0])
                best_counts[place] = wins.choose(count[0], rival_count)
                count[0] = wins.choose(rival_count, count[0])


def commonest_masks(
    sample: Sample[Any, int], faults: NDArray[np.int64]
) -> tuple[Words, NDArray[np.int16]]:
    """Find the commonest masks of the faults at these indices, by falling count and rising value.

    Returns:
        The masks, (faults, COMMONEST_MASKS, words), and their counts, (faults, COMMONEST_MASKS).
        If a fault has fewer masks, the spare places have a count of 0 and any mask.
    """
    entries, counts = np.zeros((2, len(faults), COMMONEST_MASKS), np.int16)
    slots, entry_counts = np.empty(1 << _SLOT_BITS, np.int16), np.empty(SUBSAMPLE, np.int16)
    _pick(sample, faults, len(faults), slots, entry_counts, entries, counts)
    return sample.entries[faults[:, np.newaxis], entries, 2:], counts
