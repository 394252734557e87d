"""Severity: the largest error that a fault leaves in whole dot products, over their typical size.

It is infinite if a result stops being finite, and NaN if the stimulus holds no dot product.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import FORMATS, Format
from stuckat.core.seeds import random_words
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import WORDS, Bits, Words, to_words
from stuckat.gates.simulate.engine import Engine, Responses
from stuckat.gates.simulate.stimulus import Stimulus

DOT_PRODUCTS = 64
PRODUCTS = 64  # in each, for a unit whose sum is fed back from outside

Floats = NDArray[np.float64]


def _worst(fmt: Format, faulty: Floats, golden: Floats, scale: Floats) -> Floats:
    """Reduce (faults, results), leaving out results that have no size or no finite value."""
    usable = np.isfinite(golden) & np.isfinite(scale) & (scale > 0)
    if not usable.any():
        return np.full(len(faulty), np.nan)
    # Without a floor, one step of a subnormal would be catastrophic for a sum that underflows.
    scale = np.maximum(scale[usable], fmt.smallest_normal)
    errors = np.abs(faulty[:, usable] - golden[usable]) / scale
    worst: Floats = np.where(np.isnan(errors), np.inf, errors).max(axis=1)
    return worst


class Severity:
    """A unit's measure fills in one of these two methods. Storage has no dot products."""

    def errors_in(self, responses: Responses) -> Floats:
        """Give each fault's severity as far as one block of the campaign shows it."""
        return np.full(len(responses.active), np.nan)

    def errors_of(self, faults: Sequence[Fault]) -> Floats:
        """Give each fault's severity in simulations of its own."""
        return np.full(len(faults), np.nan)


class _FedBack(Severity):
    """Runs of consecutive vectors, summed from 0 through the faulty unit.

    A dot product's typical size is the root of the sum of its squared products.
    """

    def __init__(self, engine: Engine, stimulus: Stimulus, seed: int) -> None:
        self._engine, netlist = engine, engine.netlist
        (self._addend,) = netlist.ports_with("addend")
        steps = min(-(-PRODUCTS // len(netlist.ports_with("a"))), stimulus.vectors)
        runs = stimulus.vectors // steps
        # One run from each of equal stretches of the stimulus.
        edges = np.arange(min(runs, DOT_PRODUCTS) + 1) * runs // min(runs, DOT_PRODUCTS)
        draws = random_words(seed, "dot products", len(edges) - 1) >> np.uint64(1)
        starts = (edges[:-1] + draws.astype(np.int64) % np.diff(edges)) * steps
        rows = stimulus.rows((np.arange(steps)[:, np.newaxis] + starts).ravel())
        self._vectors = rows.reshape(steps, len(starts), -1)
        a, b = (
            np.stack(
                [
                    FORMATS[str(port.format)].decode(to_words(rows[:, port.nets]))
                    for port in netlist.ports_with(role)
                ]
            )
            for role in "ab"
        )
        with np.errstate(invalid="ignore"):
            self._scale = np.sqrt(((a * b) ** 2).reshape(-1, len(starts)).sum(axis=0))
        self._golden = self._sums([None])[0]

    def _sums(self, faults: Sequence[Fault | None]) -> Floats:
        bits = self._engine.accumulate(faults, self._vectors, self._addend)
        patterns = to_words(bits.reshape(-1, self._addend.width)).reshape(len(faults), -1)
        return self._engine.netlist.result_format.decode(patterns)

    def errors_of(self, faults: Sequence[Fault]) -> Floats:
        fmt = self._engine.netlist.result_format
        return _worst(fmt, self._sums(faults), self._golden, self._scale)


class _ReadOut(Severity):
    """The results that an array shows once its last operands have passed through.

    Their typical size is the root mean square of the right results in the same pause.
    """

    def __init__(self, netlist: Netlist, stimulus: Stimulus) -> None:
        self._netlist = netlist
        (valid,) = netlist.ports_with("valid")
        latency = len(netlist.ports_with("a")) + len(netlist.ports_with("b"))
        flags = itertools.chain.from_iterable(bits[:, valid.nets[0]] for bits in stimulus.chunks())
        self._pauses: list[range] = []
        cycle = 0
        for busy, run in itertools.groupby(flags):
            start, cycle = cycle, cycle + sum(1 for _ in run)
            if not busy and start > 0 and cycle >= start + latency:
                self._pauses.append(range(start + latency - 1, cycle)[: netlist.grid[0]])
            if len(self._pauses) == DOT_PRODUCTS:
                break

    def _values(self, planes: Words, lanes: NDArray[np.int64]) -> Floats:
        """Decode (faults, output bits, WORDS) at some lanes, into (faults, results)."""
        shifts = (lanes % 64).astype(np.uint64)
        bits: Bits = (planes[..., lanes // 64] >> shifts & np.uint64(1)).astype(np.uint8)
        words = bits[:, np.array(self._netlist.result_words)].swapaxes(2, 3)
        patterns = to_words(words.reshape(-1, words.shape[-1])).reshape(len(planes), -1)
        return self._netlist.result_format.decode(patterns)

    def errors_in(self, responses: Responses) -> Floats:
        block, worst = responses.block, super().errors_in(responses)
        # A clocked unit's faults each have a group of their own, and are always active.
        faulty = responses.flips.reshape(len(worst), -1, WORDS) ^ responses.golden
        for pause in self._pauses:
            if block.start <= pause.start and pause.stop <= block.start + block.vectors:
                lanes = np.array(pause) - block.start
                (golden,) = self._values(responses.golden[np.newaxis], lanes)
                scale = np.full_like(golden, np.sqrt(np.mean(golden**2)))
                values = self._values(faulty, lanes)
                worst = np.fmax(worst, _worst(self._netlist.result_format, values, golden, scale))
        return worst


def severity_for(engine: Engine, stimulus: Stimulus, seed: int) -> Severity:
    """Choose the measure that fits a unit's ports."""
    netlist = engine.netlist
    sums = [port.format for port in netlist.ports_with("addend")]
    if sums and not netlist.flip_flops and sums == [netlist.result_format.name]:
        return _FedBack(engine, stimulus, seed)
    if netlist.ports_with("valid") and netlist.flip_flops:
        return _ReadOut(netlist, stimulus)
    return Severity()
