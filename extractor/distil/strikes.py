"""Merge the strikes on each site of a transient fault into one signature, and count their fates.

A *strike* is a transient fault in one cycle, and is followed for a fixed number of cycles, the
*horizon* (see `gates/simulate/strike_plan.py`). In a *round*, every site of a batch is struck once.

`StrikeTally` lays the rounds end to end, as if they were one long stimulus with a pause after each,
and hands that to an ordinary `Tally`. So errors, alarms and witnesses follow the same rules as for
a permanent fault. What a round added to the totals then tells the fate of each of its strikes.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stuckat.extractor.distil.columns import as_float32, as_lists, distil, shapes, worst_outcomes
from stuckat.extractor.distil.reduction import DETECTED, SILENT
from stuckat.extractor.distil.tally import Tally
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.marks import NEVER, Counts, first_lanes, last_lanes
from stuckat.gates.simulate.strike_plan import StrikePlan

_FATES = ("seen", "silent", "detected", "latent", "cut_off")


class Fates:
    """What became of the strikes on each of a batch's sites.

    Args:
        sites: The number of sites.
        strikes: How many strikes each gets.

    Attributes:
        counts: For each fate, the (sites,) counts of the strikes that had it.
        latency: (2, sites): the sum and the largest of the latencies of the strikes that were seen.
        lifetime: The same for the lifetimes of all strikes.
    """

    def __init__(self, sites: int, strikes: int) -> None:
        self._strikes = strikes
        self.counts = {fate: np.zeros(sites, np.int64) for fate in _FATES}
        self.latency, self.lifetime = np.zeros((2, 2, sites), np.int64)

    @classmethod
    def without_clock(cls, tally: Tally) -> "Fates":
        """Read the fates off a finished tally, in which every vector was a strike of its own."""
        fates = cls(len(tally.outcomes), tally.vectors)
        fates.counts["seen"] = tally.outcomes.sum(axis=1)
        fates.counts["silent"] = tally.outcomes[:, SILENT].copy()
        fates.counts["detected"] = tally.outcomes[:, DETECTED].copy()
        return fates

    def columns(self) -> dict[str, pa.Array]:
        """Build the columns about strikes, for every site, masked or not."""
        seen = self.counts["seen"]
        return {
            "strikes": pa.repeat(self._strikes, len(seen)),
            **{f"strikes_{fate}": pa.array(counts) for fate, counts in self.counts.items()},
            "latency_mean": as_float32(self.latency[0] / np.where(seen, seen, np.nan)),
            "latency_max": pa.array(self.latency[1], mask=seen == 0),
            "lifetime_mean": as_float32(self.lifetime[0] / self._strikes),
            "lifetime_max": pa.array(self.lifetime[1]),
        }


class StrikeTally:
    """What the strikes on a batch of sites in a clocked unit have done so far.

    Args:
        netlist: The unit.
        sites: The transient faults, without their cycles.
        plan: When they strike.
        vectors: The length of the stimulus.
        alarm_window: How many cycles after an error an alarm still counts as its detection.

    Attributes:
        tally: The totals over all the strikes on each site.
        fates: What became of those strikes.
    """

    def __init__(
        self,
        netlist: Netlist,
        sites: Sequence[Fault],
        plan: StrikePlan,
        vectors: int,
        alarm_window: int,
    ) -> None:
        self._netlist, self._sites, self._plan = netlist, sites, plan
        self.tally = Tally(netlist, len(sites), plan.seed, alarm_window, timed=True)
        self.fates = Fates(len(sites), plan.strikes)
        # The rounds lie this far apart, so that no alarm can answer an error of the round before.
        self._spacing = -(-(vectors + alarm_window) // BLOCK) * BLOCK
        # For each position of the grid, the strikes that made a result there wrong.
        self._hits = np.zeros_like(self.tally.footprint)
        self._strikes_wrong = np.zeros(len(sites), np.int64)  # those that did so anywhere

    def add_round(self, turn: int, blocks: Iterable[Responses]) -> Iterator[Responses]:
        """Add the next round to the totals.

        Args:
            turn: The round's number.
            blocks: The strikes' responses, for every block that the round's span touches.

        Yields:
            Each block's responses, with only the flips that are read and within the horizon.
        """
        tally, horizon, offset = self.tally, self._plan.horizon, turn * self._spacing
        silent, alarms = tally.silent(), tally.outcomes[:, DETECTED].copy()
        cycles, footprint = self._plan.cycles(turn, self._sites), tally.footprint.copy()
        first_wrong, last_alive = np.full(len(cycles), NEVER), cycles - 1
        for simulated in blocks:
            responses, block = self._plan.within_horizon(simulated, cycles), simulated.block
            moved = dataclasses.replace(block, start=offset + block.start)
            read = tally.add(dataclasses.replace(responses, block=moved), offset + cycles + horizon)
            first_wrong = np.minimum(first_wrong, block.start + first_lanes(tally.changed))
            assert responses.in_state is not None
            last_alive = np.maximum(last_alive, block.start + last_lanes(responses.in_state))
            yield dataclasses.replace(read, block=block)

        # The cycles with a wrong state need not start at once: a gated clock's edge comes later.
        lifetime = last_alive + 1 - cycles
        is_seen, is_cut_off = first_wrong < NEVER, lifetime == horizon
        is_silent = tally.silent() > silent
        is_detected = (tally.outcomes[:, DETECTED] > alarms) & ~is_silent
        marks = is_seen, is_silent, is_detected, is_cut_off & ~is_seen, is_cut_off
        for fate, mark in zip(_FATES, marks, strict=True):
            self.fates.counts[fate] += mark
        latency = np.where(is_seen, first_wrong - cycles, 0)
        for totals, values in ((self.fates.latency, latency), (self.fates.lifetime, lifetime)):
            totals[:] = totals[0] + values, np.maximum(totals[1], values)
        self._hits += tally.footprint > footprint
        self._strikes_wrong += (tally.footprint > footprint).any(axis=1)

    def distil(self, exposed: Counts) -> dict[str, Any]:
        """Build the measured columns for the sites at these indices, once the tally is finished."""
        netlist, tally, strikes = self._netlist, self.tally, self._plan.strikes
        sites = [self._sites[index] for index in exposed]
        vectors = tally.witnesses.vectors[exposed, worst_outcomes(tally.outcomes[exposed])]
        is_witness = vectors >= 0
        turns, cycles = np.divmod(vectors, self._spacing)
        struck = np.zeros_like(vectors)
        for turn in np.unique(turns[is_witness]).tolist():
            struck = np.where(turns == turn, self._plan.cycles(turn, sites)[:, np.newaxis], struck)

        columns = distil(netlist, tally, exposed, sites)
        fields = [pa.array(cycles[is_witness]), columns["witnesses"].flatten().field("output")]
        witnesses, sizes = (
            pa.StructArray.from_arrays(fields, ["vector", "output"]),
            is_witness.sum(1),
        )
        hits = self._hits[exposed].reshape(-1, *netlist.grid)
        return columns | {
            "activation": self.fates.counts["seen"][exposed] / strikes,
            "density": shapes(netlist, sites, hits, np.full(netlist.grid, strikes))["density"],
            "strikes_wrong": pa.array(self._strikes_wrong[exposed]),
            "witnesses": as_lists(sizes, witnesses),
            "witness_strikes": as_lists(sizes, struck[is_witness]),
        }
