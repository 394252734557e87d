"""Turn the changes of a waveform's signals into one *sample* of the ports for each vector.

A *time step* is all the changes that a waveform records for one time. A sample holds the values at
the end of one time step, and is taken when the next step turns out to end the vector:

- With a clock, that is a step in which the clock has its active edge. So an input that changes in
  the same step counts for the next cycle, as it does when a flip-flop drives it.
- Without a clock, it is a step in which an input changes. The outputs have settled by then.

An asynchronous reset acts even if no edge sees it, so such a pulse is given a sample of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.extractor.stimulus.waveform.interface import Interface
from stuckat.extractor.stimulus.waveform.pieces import WaveformError, damaged_error
from stuckat.extractor.stimulus.waveform.scopes import Match, ambiguous_error
from stuckat.gates.simulate.bits import BLOCK, Bits, from_ints, from_words

# pywellen gives a value as an integer, or as text if any bit is other than 0 and 1.
Value = int | str
UNKNOWN, ABSENT = 2, 3  # the levels of a bit that is X or Z, and of one that is not compared

_LEVEL_OF_LETTER = np.full(256, UNKNOWN, np.uint8)
_LEVEL_OF_LETTER[list(b"01lh")] = (0, 1, 0, 1)  # `l` and `h` are VHDL's weak 0 and 1.
_WEAK: dict[Value, Value] = {"l": 0, "h": 1}


@dataclass(frozen=True, slots=True, kw_only=True)
class Samples:
    """Consecutive samples.

    Attributes:
        levels: (samples, bits) of 0, 1, `UNKNOWN` or `ABSENT`, for the bits of `Interface.sampled`.
        times: For each sample, the time at which its vector ended, in the waveform's ticks.
        added: How many of the samples were added for pulses of an asynchronous reset.
    """

    levels: Bits
    times: NDArray[np.uint64]
    added: int


class EnoughSamples(Exception):  # noqa: N818 (it is not an error)
    """Raised to stop pywellen, once the samples that were asked for have been taken."""


def _levels(values: Sequence[Value], width: int) -> Bits:
    """Unpack one signal's values into (values, width) levels."""
    texts = {row: value for row, value in enumerate(values) if isinstance(value, str)}
    numbers: Any = [0 if isinstance(value, str) else value for value in values] if texts else values
    if width <= 64:
        levels = from_words(np.array(numbers, np.uint64), width)
    else:
        levels = from_ints(numbers, width)
    if texts:
        letters = np.frombuffer("".join(texts.values()).encode(), np.uint8)
        levels[list(texts)] = _LEVEL_OF_LETTER[letters].reshape(-1, width)[:, ::-1]
    return levels


class Sampler:
    """Takes the changes of the ports' signals in order of time, and passes on samples.

    Args:
        path: The waveform's file, for messages.
        interface: The design's ports.
        matches: The scopes that have the ports. They must all give the same samples.
        spell_time: Gives a time in words, with its unit.
        emit: Receives the samples, up to BLOCK at a time.
        most: How many samples to take before raising `EnoughSamples`, or None for all.
    """

    def __init__(
        self,
        path: Path,
        interface: Interface,
        matches: Sequence[Match],
        *,
        spell_time: Callable[[int], str],
        emit: Callable[[Samples], None],
        most: int | None,
    ) -> None:
        self._path, self._interface, self._matches = path, interface, matches
        self._spell_time, self._emit, self._most = spell_time, emit, most
        self.signals = {key: signal for match in matches for key, signal in match.signals.items()}
        self._widths = {key: int(signal.bitwidth) for key, signal in self.signals.items()}
        sources = matches[0].sources
        self._inputs = {key for (port, _), (key, _) in sources.items() if port in interface.inputs}
        self._clocks = {
            match.sources[clock, 0][0]: clock for match in matches for clock in interface.clocks
        }
        self._resets = {
            sources[port, 0][0]: level for port, level in interface.asynchronous.items()
        }
        self._edge = (1, 0) if interface.falling_edge else (0, 1)

        # The values at the end of the last time step, and the changes in the current one.
        self._values: dict[str, Value] = {key: "x" * width for key, width in self._widths.items()}
        self._changes: dict[str, Value] = {}
        self._time = -1
        self._edges = 0
        self._sampled_resets: set[str] = set()  # those whose current pulse is in some sample
        self._gap_start: int | None = None
        self.count = 0

        # The samples that are not yet passed on.
        self._rows: list[tuple[Value, ...]] = []
        self._times: list[int] = []
        self._uncompared: list[int] = []
        self._added = 0

    def change(self, time: int, signal_id: object, value: Value) -> None:
        """Take one change. pywellen calls this."""
        if time != self._time:
            if time < self._time:
                raise damaged_error(self._path, f"its time goes back to {self._spell_time(time)}")
            self._end_step()
            self._time = time
        self._changes[str(signal_id)] = value

    def finish(self) -> None:
        """Take the last sample, and pass on all that remain."""
        self._end_step()
        if not self._clocks:
            self._sample_if_driven()
        self._flush()

    def _end_step(self) -> None:
        changes, values = self._changes, self._values
        if self._clocks:
            if not changes.keys().isdisjoint(self._clocks):
                self._follow_clock()
            if self._resets and not changes.keys().isdisjoint(self._resets):
                self._follow_resets()
        elif any(changes[key] != values[key] for key in self._inputs.intersection(changes)):
            self._sample_if_driven()
        values.update(changes)
        changes.clear()

    def _sample_if_driven(self) -> None:
        """Take a sample, unless all inputs are unknown, as they are after `$dumpoff`."""
        values = [self._values[key] for key in self._inputs]
        if any(isinstance(value, int) or not {*value}.isdisjoint("01lh") for value in values):
            self._sample()

    def _follow_clock(self) -> None:
        """Take a sample if the clock has its active edge in this time step."""
        edges = []
        for key in self._clocks:
            before = self._values[key]
            after = self._changes.get(key, before)
            before, after = _WEAK.get(before, before), _WEAK.get(after, after)
            edges.append((before, after) == self._edge)
            if isinstance(after, str) and self._edges and self._gap_start is None:
                self._gap_start = self._time
        if not any(edges):
            return
        if not all(edges):
            raise self._different_clocks_error(edges)
        if self._gap_start is not None:
            raise WaveformError(
                f"{self._path} has a gap: its clock becomes X or Z at "
                f"{self._spell_time(self._gap_start)}, as it does after $dumpoff, and later runs "
                "again. The design's state cannot be followed across that. Record without a gap, "
                f"or extract from the cycles before it with --vectors {self.count}"
            )
        # A simulator with only 0 and 1 sees no edge on a reset that is active from the start, so
        # it resets nothing until the clock's first edge.
        self._edges += 1
        self._sample(compared=self._edges > 1 or not self._active_resets())

    def _different_clocks_error(self, edges: Sequence[bool]) -> WaveformError:
        if len(self._matches) > 1:
            return ambiguous_error(self._path, self._interface.unit, self._matches)
        names = list(self._clocks.values())
        moving, resting = names[edges.index(True)], names[edges.index(False)]
        return WaveformError(
            f"{self._path}: at {self._spell_time(self._time)}, the clock {moving} has an edge and "
            f"{resting} has none. They are simulated as one clock, so drive them alike, or take a "
            "module that includes the gate or the divider between them"
        )

    def _active_resets(self) -> set[str]:
        return {key for key, level in self._resets.items() if self._values[key] == level}

    def _follow_resets(self) -> None:
        """Take a sample if an asynchronous reset ends in this time step, and no sample has it."""
        changed = self._active_resets().intersection(self._changes)
        ending = {key for key in changed if self._changes[key] != self._values[key]}
        if ending - self._sampled_resets:
            self._added += 1
            self._sample(compared=False)
        self._sampled_resets -= ending

    def _sample(self, *, compared: bool = True) -> None:
        if self._resets:
            self._sampled_resets |= self._active_resets()
        if not compared:
            self._uncompared.append(len(self._rows))
        self._rows.append(tuple(self._values.values()))
        self._times.append(self._time)
        self.count += 1
        if len(self._rows) == BLOCK or self.count == self._most:
            self._flush()
        if self.count == self._most:
            raise EnoughSamples

    def _columns(self, match: Match) -> list[int]:
        """For each bit of a sample, find its column among all the signals' bits. -1 is for none."""
        starts = dict(zip(self._widths, np.cumsum([0, *self._widths.values()]), strict=False))
        sources = (
            match.sources.get((port, position))
            for ports in (self._interface.inputs, self._interface.outputs, self._interface.tied)
            for port, names in ports.items()
            for position in range(len(names))
        )
        return [int(starts[source[0]]) + source[1] if source else -1 for source in sources]

    def _flush(self) -> None:
        if not self._rows:
            return
        by_signal = zip(zip(*self._rows, strict=True), self._widths.values(), strict=True)
        absent = np.full((len(self._rows), 1), ABSENT, np.uint8)
        table = np.hstack([*(_levels(values, width) for values, width in by_signal), absent])
        levels, *others = (table[:, self._columns(match)] for match in self._matches)
        for other in others:
            if ((levels != other) & (levels != ABSENT) & (other != ABSENT)).any():
                raise ambiguous_error(self._path, self._interface.unit, self._matches)
        start = sum(map(len, self._interface.inputs.values()))
        end = start + sum(map(len, self._interface.outputs.values()))
        levels[self._uncompared, start:end] = ABSENT
        times = np.array(self._times, np.uint64)
        self._emit(Samples(levels=levels, times=times, added=self._added))
        self._rows, self._times, self._uncompared, self._added = [], [], [], 0
