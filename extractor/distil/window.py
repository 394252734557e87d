"""Judge each error again by the alarms that follow it, for `--alarm-window`.

An error in cycle `t` has the *window* of cycles `t` to `t + window`. It is

- detected, if the fault raises an alarm in the window that the fault-free design does not;
- silent, if the whole window lies within the stimulus, and no alarm is raised in it;
- *undecided* otherwise: the stimulus ended too soon, or the alarm was raised anyway.

The kernel in `reduction.py` judges each cycle by itself, and leaves each fault's errors and alarms
as *planes*, with one bit (a *lane*) for each cycle of a block. A window may span any number of
blocks, so the errors that are still waiting for an alarm are kept until their windows have closed.
"""

from collections import deque

import numpy as np

from stuckat.extractor.distil.witnesses import WITNESSES, Witnesses
from stuckat.gates.simulate.bits import BLOCK, WORDS, Words
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.marks import Counts, count_lanes, first_lanes, lanes_below


def _followed_by(planes: Words, cycles: int) -> Words:
    """Mark each lane that is marked itself, or has a marked lane at most `cycles` after it."""
    marks, reached, cycles = planes.copy(), 0, min(cycles, BLOCK - 1)
    while reached < cycles:
        step = min(reached + 1, cycles - reached)
        words, bits = divmod(step, 64)
        later = marks[:, words:]
        shifted = later >> np.uint64(bits)
        shifted[:, :-1] |= later[:, 1:] << np.uint64(64 - bits)
        marks[:, : WORDS - words] |= shifted
        reached += step
    return marks


class _ErrorsWithoutAlarm:
    """Counts each fault's errors that have no alarm in their window."""

    def __init__(self, faults: int, window: int) -> None:
        self._window = window
        self._closed = np.zeros(faults, np.int64)  # the errors of blocks whose windows all closed
        self._open: deque[tuple[int, Words]] = deque()  # each later block's first cycle and errors

    def add(self, start: int, errors: Words, alarms: Words) -> Words:
        """Add the block that begins in cycle `start`. Return its errors with no alarm so far."""
        while self._open and self._open[0][0] + BLOCK + self._window <= start:
            self._closed += count_lanes(self._open.popleft()[1])
        # Whatever earlier error an alarm of this block can answer, its first alarm answers too.
        earliest_answered = start + first_lanes(alarms) - self._window
        for earlier_start, earlier_errors in self._open:
            earlier_errors &= lanes_below(earliest_answered - earlier_start)
        waiting = errors & ~_followed_by(alarms, self._window)
        self._open.append((start, waiting))
        return waiting

    def before(self, cycle: int) -> Counts:
        """Count those before `cycle`, which is at most one window before the last block's end."""
        counts = self._closed.copy()
        for start, errors in self._open:
            counts += count_lanes(errors & lanes_below(cycle - start))
        return counts


class AlarmWindow:
    """Follows the errors of a batch of faults through their windows.

    Args:
        faults: The number of faults.
        outputs: The number of output bits.
        window: How many cycles late an alarm may come.

    Attributes:
        witnesses: Each fault's first errors that have had no alarm so far. After `finish`, these
            are its first silent errors.
    """

    def __init__(self, faults: int, outputs: int, window: int) -> None:
        self._window, self._cycles = window, 0
        self._undetected = _ErrorsWithoutAlarm(faults, window)
        self._silent = _ErrorsWithoutAlarm(faults, window)
        self.witnesses = Witnesses((faults,), outputs)

    def add(
        self,
        responses: Responses,
        errors: Words,
        own_alarms: Words,
        alarms: Words,
        ends: Counts | None = None,
    ) -> None:
        """Add the next block. Each of the planes has the shape (faults, WORDS).

        Args:
            responses: The simulator's responses.
            errors: The cycles in which data is wrong.
            own_alarms: The cycles with an alarm that the fault-free design does not raise.
            alarms: The cycles in which any alarm is raised.
            ends: For each fault, the cycle before which its run ends, if the stimulus goes on.
        """
        start = responses.block.start
        self._cycles = start + responses.block.vectors
        self._undetected.add(start, errors, own_alarms)
        if ends is not None:
            errors = errors & lanes_below(ends - self._window - start)
        waiting = self._silent.add(start, errors, alarms).copy()
        # An alarm that answers a witness answers all the errors between the two as well. So the
        # witnesses that replace it are in this block, whose outputs are still at hand.
        vectors = self.witnesses.vectors
        vectors[vectors >= (start + first_lanes(alarms) - self._window)[:, np.newaxis]] = -1
        for slot in range(WITNESSES):
            lanes = first_lanes(waiting)
            (faults,) = np.nonzero((vectors[:, slot] < 0) & (lanes < BLOCK))
            vectors[faults, slot] = start + lanes[faults]
            waiting[faults] &= ~lanes_below(lanes[faults] + 1)
        self.witnesses.store_outputs(responses)

    def silent(self) -> Counts:
        """Count each fault's errors whose whole window has passed so far with no alarm."""
        return self._silent.before(self._cycles - self._window)

    def finish(self) -> tuple[Counts, Counts]:
        """Return each fault's counts of silent and of undecided errors, after the last block."""
        first_cut_short = self._cycles - self._window
        self.witnesses.vectors[self.witnesses.vectors >= first_cut_short] = -1
        silent = self.silent()
        return silent, self._undetected.before(self._cycles) - silent
