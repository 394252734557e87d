"""Simulate one batch of faults, and measure what each of them does.

`campaign.py` picks one of two measurements for a unit, and calls it for every batch.

- Most faults run through the whole stimulus once. That includes a transient fault in a unit without
  a clock, where every vector is a *strike* of its own.
- In a clocked unit, a transient fault is simulated once for each of its strikes. In each *round*,
  every site of the batch is struck once (see `gates/simulate/strike_plan.py`).
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.workers.parallel import Advance
from stuckat.extractor.distil.columns import as_float32, as_lists, distil
from stuckat.extractor.distil.severity import severity_for
from stuckat.extractor.distil.strikes import Fates, StrikeTally
from stuckat.extractor.distil.tally import Tally
from stuckat.gates.netlist.fault_models import FaultModel
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import BLOCK, WORDS
from stuckat.gates.simulate.engine import Engine, Responses
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import StrikePlan


class Measured(NamedTuple):
    """What a batch of faults did.

    Attributes:
        exposed: The indices, in the batch, of the faults that changed an output.
        columns: The measured columns of their signatures. It is empty if there are none.
        fates: For transient faults, the columns about strikes, with a row for every fault.
    """

    exposed: NDArray[np.int64]
    columns: dict[str, Any]
    fates: dict[str, pa.Array]


class SinglePass:
    """Measures faults that run through the stimulus once. The arguments are `run_campaign`'s.

    Attributes:
        trials: For each fault, how many steps `measure` reports to its progress bar.
    """

    def __init__(
        self, engine: Engine, model: FaultModel, stimulus: Stimulus, seed: int, alarm_window: int
    ) -> None:
        self._engine, self._model, self._stimulus = engine, model, stimulus
        self._seed, self._alarm_window = seed, alarm_window
        self._severity = severity_for(engine, stimulus, seed, model)
        self.trials = stimulus.vectors

    def measure(self, batch: list[Fault], advance: Advance) -> Measured:
        """Simulate a batch that the engine made, and distil its signatures."""
        netlist = self._engine.netlist
        tally = Tally(netlist, len(batch), self._seed, self._alarm_window)
        worst = np.full(len(batch), np.nan)
        for responses in self._engine.responses(batch, self._stimulus):
            worst = np.fmax(worst, self._severity.errors_in(tally.add(responses)))
            advance(len(batch) * responses.block.vectors)
        tally.finish()
        exposed = np.flatnonzero(tally.outcomes.any(axis=1))
        fates = {} if self._model.is_permanent else Fates.without_clock(tally).columns()
        if len(exposed) == 0:
            return Measured(exposed, {}, fates)
        faults = [batch[index] for index in exposed]
        columns = distil(netlist, tally, exposed, faults)
        columns["severity"] = as_float32(np.fmax(worst[exposed], self._severity.errors_of(faults)))
        if not self._model.is_permanent:
            witnesses = columns["witnesses"]
            sizes = witnesses.value_lengths().to_numpy()
            columns["witness_strikes"] = as_lists(sizes, witnesses.flatten().field("vector"))
        return Measured(exposed, columns, fates)


class Rounds:
    """Measures transient faults in a clocked unit. Its methods are those of `SinglePass`."""

    def __init__(
        self,
        engine: Engine,
        model: FaultModel,
        stimulus: Stimulus,
        plan: StrikePlan,
        alarm_window: int,
    ) -> None:
        self._engine, self._stimulus, self._plan = engine, stimulus, plan
        self._alarm_window = alarm_window
        self._severity = severity_for(engine, stimulus, plan.seed, model)
        self._fault_free = Stimulus(
            engine.simulate(stimulus.chunks()),
            width=len(engine.netlist.output_nets),
            origin="outputs",
        )
        self.trials = plan.strikes

    def _responses(self, turn: int, sites: Sequence[Fault]) -> Iterator[Responses]:
        """Simulate a round, and yield the responses for each block that its span touches.

        An engine may leave out the blocks in which none of a batch's strikes has any effect. They
        are filled in, so that no column depends on the engine or on the rest of the batch.
        """
        span = self._plan.span(turn)
        simulated = self._engine.responses(self._plan.round(turn, sites), self._stimulus)
        latest = next(simulated, None)
        for start in range(span.start - span.start % BLOCK, span.stop, BLOCK):
            while latest and latest.block.start < start:
                latest = next(simulated, None)
            if latest and latest.block.start == start:
                yield latest
            else:
                block, golden = self._stimulus.block(start), self._fault_free.block(start).planes
                no_flips = np.zeros((len(sites), 0, WORDS), np.uint64)
                quiet = Responses.ungrouped(block, golden, no_flips)
                yield dataclasses.replace(quiet, in_state=new_rows(len(sites)))

    def measure(self, batch: list[Fault], advance: Advance) -> Measured:
        plan, vectors = self._plan, self._stimulus.vectors
        strikes = StrikeTally(self._engine.netlist, batch, plan, vectors, self._alarm_window)
        worst = np.full(len(batch), np.nan)
        for turn in range(plan.strikes):
            for responses in strikes.add_round(turn, self._responses(turn, batch)):
                worst = np.fmax(worst, self._severity.errors_in(responses))
            advance(len(batch))
        strikes.tally.finish()
        exposed = np.flatnonzero(strikes.tally.outcomes.any(axis=1))
        if len(exposed) == 0:
            return Measured(exposed, {}, strikes.fates.columns())
        columns = {**strikes.distil(exposed), "severity": as_float32(worst[exposed])}
        return Measured(exposed, columns, strikes.fates.columns())
