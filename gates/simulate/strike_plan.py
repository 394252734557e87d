"""When each site of a clocked netlist is struck, and for how long each strike is followed.

A *strike* is a transient fault in one cycle. Each is a simulation of its own, which ends after a
fixed number of cycles, the *horizon*. So that all strikes get the whole horizon, none falls in the
last cycles of the stimulus. None falls while a reset is asserted either. The other cycles are
*eligible*.

The eligible cycles are cut into as many equal stretches as a site has strikes, and each site draws
its own cycle from each stretch. The strikes in one stretch are a *round*. If all sites shared their
cycles, they would share the luck of those cycles too, and an interval over sites would hide it.

The extractor measures the strikes that a plan gives, and replay simulates the same ones again.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.core.seeds import uniform
from stuckat.gates.netlist.fault_models import FaultModel
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.marks import lanes_below
from stuckat.gates.simulate.stimulus import Stimulus

DEFAULT_STRIKES = 32
DEFAULT_HORIZON = 1024

Cycles = NDArray[np.int64]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class StrikePlan:
    """The strikes on every site of one netlist, under one stimulus. `plan_strikes` makes one.

    Attributes:
        strikes: How many strikes each site gets.
        horizon: For how many cycles a strike is followed, its own cycle included.
        seed: Chooses the cycles.
        run_starts: The first cycle of each run of eligible cycles.
        before_run: How many eligible cycles come before each run, and then how many there are.
    """

    strikes: int
    horizon: int
    seed: int
    run_starts: Cycles
    before_run: Cycles

    def _cycles_at(self, turn: int, positions: NDArray[np.float64]) -> Cycles:
        """Return the cycles at some positions, from 0 to below 1, within a round's stretch."""
        eligible = int(self.before_run[-1])
        # In integers, so that a position just below 1 cannot be rounded into the next stretch.
        ranks = (turn * eligible + (positions * eligible).astype(np.int64)) // self.strikes
        runs = self.before_run.searchsorted(ranks, side="right") - 1
        cycles: Cycles = self.run_starts[runs] + ranks - self.before_run[runs]
        return cycles

    def cycles(self, turn: int, sites: Sequence[Fault]) -> Cycles:
        """Return each site's cycle in round `turn`, which does not depend on the other sites."""
        gates = np.array([site.gate for site in sites])
        first, count = int(gates.min()), int(np.ptp(gates)) + 1
        positions = uniform(self.seed, f"strikes of round {turn}", count, first)
        return self._cycles_at(turn, positions[gates - first])

    def round(self, turn: int, sites: Sequence[Fault]) -> list[Fault]:
        """Return each site's strike in round `turn`."""
        cycles = self.cycles(turn, sites).tolist()
        return [site._replace(cycle=cycle) for site, cycle in zip(sites, cycles, strict=True)]

    def span(self, turn: int) -> range:
        """Return the cycles in which a strike of round `turn`, on any site, may be followed."""
        first, last = self._cycles_at(turn, np.array([0, 1 - 2.0**-40])).tolist()
        return range(first, last + self.horizon)

    def within_horizon(self, responses: Responses, cycles: Cycles) -> Responses:
        """Drop from a block's responses what lies outside the horizons of strikes in `cycles`."""
        lanes = cycles - responses.block.start
        followed = lanes_below(lanes + self.horizon) & ~lanes_below(lanes)
        in_state = None if responses.in_state is None else responses.in_state & followed
        return dataclasses.replace(responses, active=responses.active & followed, in_state=in_state)


def has_timed_strikes(netlist: Netlist, model: FaultModel) -> bool:
    """Whether a model's faults need a `StrikePlan`. Without a clock, every vector is a strike."""
    return not model.is_permanent and bool(netlist.flip_flops)


def _eligible_runs(netlist: Netlist, stimulus: Stimulus, end: int) -> tuple[Cycles, Cycles]:
    """Return the starts and the stops of the runs of cycles before `end` that have no reset."""
    resets = netlist.idle_resets
    if not resets:
        return np.array([0]), np.array([end])
    edges, was_idle = [], False
    for block in stimulus.blocks():
        idle = np.arange(block.start, block.start + block.vectors) < end
        for net, level in resets.items():
            idle &= block.packed[:, net // 8] >> net % 8 & 1 == level
        edges.append(block.start + np.flatnonzero(np.diff(idle, prepend=was_idle)))
        was_idle = bool(idle[-1])
    starts, stops = np.concatenate([*edges, np.full(int(was_idle), end)]).reshape(-1, 2).T
    return starts, stops


def plan_strikes(
    netlist: Netlist,
    stimulus: Stimulus,
    seed: int,
    *,
    strikes: int | None = None,
    horizon: int | None = None,
    alarm_window: int = 0,
) -> StrikePlan:
    """Plan the strikes on a clocked netlist.

    Args:
        netlist: The unit.
        stimulus: Its input vectors.
        seed: Chooses the cycles.
        strikes: How many each site gets, by default `DEFAULT_STRIKES`. If no more cycles than that
            are eligible, each of them is struck once.
        horizon: For how many cycles each is followed. The default is `DEFAULT_HORIZON` plus the
            alarm window, but at most half of the stimulus.
        alarm_window: How many cycles after an error an alarm still counts as its detection.

    Raises:
        OptionError: No cycle is eligible, or the horizon ends before any alarm window does.
    """
    horizon = horizon or min(DEFAULT_HORIZON + alarm_window, -(-stimulus.vectors // 2))
    if horizon > stimulus.vectors:
        raise OptionError(
            f"--horizon {horizon}: the stimulus of {netlist.unit} has only {stimulus.vectors:,} "
            "cycles; give a shorter horizon or a longer stimulus"
        )
    if alarm_window >= horizon:
        raise OptionError(
            f"--alarm-window {alarm_window}: a strike is followed for only {horizon:,} cycles, so "
            "no error could be found silent; give a shorter window or a longer --horizon"
        )
    end = stimulus.vectors - horizon + 1
    starts, stops = _eligible_runs(netlist, stimulus, end)
    if len(starts) == 0:
        raise OptionError(
            f"{netlist.unit} is in reset in all of the {end:,} cycles that could be struck; check "
            "the reset's active level, or give a longer stimulus or a shorter --horizon"
        )
    before_run = np.append(0, np.cumsum(stops - starts))
    return StrikePlan(
        strikes=min(strikes or DEFAULT_STRIKES, int(before_run[-1])),
        horizon=horizon,
        seed=seed,
        run_starts=starts,
        before_run=before_run,
    )
