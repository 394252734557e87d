"""Measure severity: the largest error that a fault leaves in whole dot products.

One wrong result says little about a matmul, because later additions may repeat the error or swamp
it. So severity is measured on finished sums, and is relative to their typical size. It is infinite
if a sum stops being finite, and NaN if the input vectors hold no dot product. A transient fault
strikes each dot product only once. `campaign.py` picks the measure for its unit with
`severity_for`, and stores the result in the `severity` column.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import FORMATS, Format
from stuckat.core.seeds import random_words
from stuckat.extractor.distil.wrong_results import wrong_results
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import valid_bits
from stuckat.gates.simulate.bits import BLOCK, Words, to_bytes, to_words
from stuckat.gates.simulate.engine import Engine, Responses
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import planes_to_packed

DOT_PRODUCTS = 64  # the most that are measured; for an array, the most tiles
STRUCK_STEPS = (
    4  # A transient fault is tried in this many steps of each dot product, one at a time.
)
PRODUCTS = 64  # the length of a dot product, for a unit whose sum is fed back from outside

_MAX_READ_VECTORS = 1 << 20  # With valid flags, dot products are drawn from this many read vectors.

Floats = NDArray[np.float64]


def _worst_relative_error(fmt: Format, faulty: Floats, golden: Floats, scale: Floats) -> Floats:
    """Return the largest `abs(faulty - golden) / scale` of each fault.

    `faulty` has the shape (faults, results), and `golden` and `scale` have the shape (results,).

    A result is left out if its fault-free value is not finite, or its scale is 0 or not finite.
    """
    usable = np.isfinite(golden) & np.isfinite(scale) & (scale > 0)
    if not usable.any():
        return np.full(len(faulty), np.nan)
    # Without a floor on the scale, an error in the last bit of a sum that underflows would look
    # huge.
    scale = np.maximum(scale[usable], fmt.smallest_normal)
    errors = np.abs(faulty[:, usable] - golden[usable]) / scale
    worst: Floats = np.where(np.isnan(errors), np.inf, errors).max(axis=1)
    return worst


def _vectors_read(engine: Engine, stimulus: Stimulus) -> Stimulus | None:
    """Keep the vectors on which an unclocked unit's result is read, or give None if it never is."""
    result = engine.netlist.output_bits("result")[0]
    flags = [flag for flag in valid_bits(engine.netlist) if result in flag.data_bits]
    if not flags:
        return stimulus
    bits, active = [flag.bit for flag in flags], [flag.active for flag in flags]
    kept, count = [], 0
    for inputs, outputs in zip(stimulus.chunks(), engine.simulate(stimulus.chunks()), strict=True):
        if count < _MAX_READ_VECTORS:
            kept.append(to_bytes(inputs[(outputs[:, bits] == active).all(axis=1)]))
            count += len(kept[-1])
    return Stimulus(kept, width=stimulus.width, origin="reads", packed=True) if count else None


class Severity:
    """A measure of severity. This base class measures nothing, as storage has no dot products.

    A subclass overrides one of the two methods, and the other goes on returning NaN.
    """

    def errors_in(self, responses: Responses) -> Floats:
        """Return each fault's severity, as far as the outputs for one block of vectors show it."""
        return np.full(len(responses.active), np.nan)

    def errors_of(self, faults: Sequence[Fault]) -> Floats:
        """Return each fault's severity, from simulations that are run just for this measure."""
        return np.full(len(faults), np.nan)


class _FeedbackSeverity(Severity):
    """Severity for an FMA or a tensor core, whose result is fed back as its next addend.

    Each dot product takes its factors from a run of consecutive vectors, and the faulty unit sums
    it starting at 0. Its typical size is the square root of the sum of its squared products.
    """

    def __init__(self, engine: Engine, stimulus: Stimulus, seed: int) -> None:
        self._engine, netlist = engine, engine.netlist
        (self._addend,) = netlist.ports_with("addend")
        steps = min(-(-PRODUCTS // len(netlist.ports_with("a"))), stimulus.vectors)
        runs = stimulus.vectors // steps
        # Cut the stimulus into equal stretches, and draw one run from each.
        edges = np.arange(min(runs, DOT_PRODUCTS) + 1) * runs // min(runs, DOT_PRODUCTS)
        draws = random_words(seed, "dot products", len(edges) - 1) >> np.uint64(1)
        starts = (edges[:-1] + draws.astype(np.int64) % np.diff(edges)) * steps
        rows = stimulus.rows((np.arange(steps)[:, np.newaxis] + starts).ravel())
        self._vectors = rows.reshape(steps, len(starts), -1)

        def factors(role: str) -> Floats:
            ports = netlist.ports_with(role)
            return np.stack(
                [FORMATS[str(port.format)].decode(to_words(rows[:, port.nets])) for port in ports]
            )

        a, b = factors("a"), factors("b")
        with np.errstate(invalid="ignore"):
            self._scale = np.sqrt(((a * b) ** 2).reshape(-1, len(starts)).sum(axis=0))
        self._golden = self._sums([None])[0]

    def _sums(self, faults: Sequence[Fault | None]) -> Floats:
        """Return the value of every dot product under each fault, (faults, dot products)."""
        bits = self._engine.accumulate(faults, self._vectors, self._addend)
        patterns = to_words(bits.reshape(-1, self._addend.width)).reshape(len(faults), -1)
        return self._engine.netlist.result_format.decode(patterns)

    def errors_of(self, faults: Sequence[Fault]) -> Floats:
        fmt = self._engine.netlist.result_format
        return _worst_relative_error(fmt, self._sums(faults), self._golden, self._scale)


class _StrikeSeverity(_FeedbackSeverity):
    """Severity for a transient fault in such a unit: that of one strike in a dot product.

    The steps are cut into equal stretches, and each site draws the step of a strike from each.
    """

    def __init__(self, engine: Engine, stimulus: Stimulus, seed: int) -> None:
        super().__init__(engine, stimulus, seed)
        steps = len(self._vectors)
        count = min(STRUCK_STEPS, steps)
        draws = random_words(seed, "struck steps", len(engine.netlist) * count) % np.uint64(steps)
        offsets = draws.astype(np.int64).reshape(-1, count)
        self._struck_steps = (np.arange(count) * steps + offsets) // count  # (nets, count)

    def errors_of(self, faults: Sequence[Fault]) -> Floats:
        steps = self._struck_steps[[fault.gate for fault in faults]].tolist()
        strikes = [
            fault._replace(cycle=step)
            for fault, own_steps in zip(faults, steps, strict=True)
            for step in own_steps
        ]
        worst: Floats = super().errors_of(strikes).reshape(len(faults), -1).max(axis=1)
        return worst


class _ArraySeverity(Severity):
    """Severity for a systolic array, from the finished sums that it shows between tiles.

    The sums appear in each pause, in which the input `valid` is 0, once the last operands have
    passed through the array. Their typical size is the root mean square of the fault-free sums in
    the same pause. A pause is left out if its sums are split between two blocks of vectors.

    Only the first `most_tiles` pauses are measured, or all if that is None.
    """

    def __init__(self, netlist: Netlist, stimulus: Stimulus, most_tiles: int | None) -> None:
        self._netlist, self._result_bits = netlist, np.array(netlist.result_words)
        self._references: dict[int, tuple[Words, Floats]] = {}  # by a block's first cycle
        (valid,) = netlist.ports_with("valid")
        latency = len(netlist.ports_with("a")) + len(netlist.ports_with("b"))
        flags = itertools.chain.from_iterable(bits[:, valid.nets[0]] for bits in stimulus.chunks())
        # By a block's first cycle: for each of its pauses, the cycles that show finished sums.
        self._pauses: dict[int, list[range]] = {}
        cycle, tiles = 0, 0
        for busy, run in itertools.groupby(flags):
            start, cycle = cycle, cycle + sum(1 for _ in run)
            if not busy and start > 0 and cycle >= start + latency:
                pause = range(start + latency - 1, cycle)[: netlist.grid[0]]
                self._pauses.setdefault(pause.start // BLOCK * BLOCK, []).append(pause)
                tiles += 1
            if tiles == most_tiles:
                break

    def _reference(self, responses: Responses) -> tuple[Words, Floats]:
        """Return what one block's errors are measured against, which is the same in every batch.

        Returns:
            The fault-free results' bit patterns, (columns, BLOCK), and the typical size of the sums
            in each cycle, (BLOCK,). That size is 0 in the cycles that are not measured.
        """
        block, fmt = responses.block, self._netlist.result_format
        if block.start in self._references:
            return self._references[block.start]
        words = [planes_to_packed(responses.golden[bits], 8) for bits in self._result_bits]
        patterns, scales = np.stack(words).view(np.uint64)[..., 0], np.zeros(BLOCK)
        for pause in self._pauses[block.start]:
            if pause.stop <= block.start + block.vectors:
                lanes = slice(pause.start - block.start, pause.stop - block.start)
                scale = np.sqrt(np.mean(fmt.decode(patterns[:, lanes].ravel()) ** 2))
                if 0 < scale < np.inf:
                    scales[lanes] = max(scale, fmt.smallest_normal)
        if len(self._references) < DOT_PRODUCTS:  # Memory must not grow with the stimulus.
            self._references[block.start] = patterns, scales
        return patterns, scales

    def errors_in(self, responses: Responses) -> Floats:
        block = responses.block
        if block.start not in self._pauses:
            return super().errors_in(responses)
        patterns, scales = self._reference(responses)
        if not scales.any():
            return super().errors_in(responses)
        fmt, worst = self._netlist.result_format, np.zeros(len(responses.active))
        found = wrong_results(responses, self._result_bits, scales > 0)
        for faults, columns, lanes, masks in found:
            golden = patterns[columns, lanes]
            errors = np.abs(fmt.decode(golden ^ masks) - fmt.decode(golden)) / scales[lanes]
            np.maximum.at(worst, faults, np.where(np.isnan(errors), np.inf, errors))
        return worst


def severity_for(
    engine: Engine, stimulus: Stimulus, seed: int, model: FaultModel = STUCK_AT
) -> Severity:
    """Choose the measure that fits a fault model, and the ports of the engine's netlist.

    `seed` chooses which runs of the stimulus become dot products.
    """
    netlist = engine.netlist
    addend_formats = [port.format for port in netlist.ports_with("addend")]
    if addend_formats and not netlist.flip_flops and addend_formats == [netlist.result_format.name]:
        read = _vectors_read(engine, stimulus)
        measure = _FeedbackSeverity if model.is_permanent else _StrikeSeverity
        return measure(engine, read, seed) if read else Severity()
    if netlist.ports_with("valid") and netlist.flip_flops:
        # A strike may fall in any tile, and spoils only that one.
        return _ArraySeverity(netlist, stimulus, DOT_PRODUCTS if model.is_permanent else None)
    return Severity()
