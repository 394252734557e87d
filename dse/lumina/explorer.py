"""The `lumina` method of search, which decides what kind of move comes next.

Each objective, such as the time per token, is a sum of *parts*, such as the time spent on main
memory. A *bottleneck* is a large part. The method proposes four kinds of design:

- A *probe* changes parameters of the starting design, to measure their effect. Probes come first.
- A *move* changes a promising design, the *base*, so as to shrink one of its bottlenecks.
- An *undo* takes back one change of a move that made the area too large.
- A *remeasure* tries one change of a move alone, after the move was badly predicted.

A parameter is either a *size*, such as the number of cores, or a choice of protection. A design's
*point* is its objectives divided by the goal's bounds, so values under 1 reach the goal.
`search/loop.py` runs the generator `lumina`, and evaluates what it yields.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stuckat.dse.design.dependency_map import Part
from stuckat.dse.design.evaluation import AREA
from stuckat.dse.design.space import SIZES, Design, describe_changes
from stuckat.dse.gpu.layer import PHASES
from stuckat.dse.lumina import strategy
from stuckat.dse.lumina.memory import Memory
from stuckat.dse.lumina.sensitivities import Grid, Indices, Sensitivities
from stuckat.dse.search.goal import SHORT_NAMES
from stuckat.dse.search.loop import Move, Moves, Problem

_MOVES_OFFERED = 4  # A language model, if there is one, chooses among this many of the best moves.
_MIN_RELIEF = 0.05  # A move must be predicted to remove more than this share of its bottleneck.
_LARGE_ERROR = 0.15  # A prediction that is off by more than this share calls for a remeasure.
# A probe raises a size if the parts that depend on it are more than this share of the time, and
# otherwise lowers it. The shares of the time to first token and the time per token are added.
_PROBE_UP_SHARE = 0.1


@dataclass(slots=True)
class _Probe:
    """Changes to the start that share one evaluation, and the parts that they affect."""

    changes: dict[str, Any] = field(default_factory=dict)
    parts: set[Part] = field(default_factory=set)


class _Explorer:
    """The state of one search. `base`, `parent` and `last` are indices into `Memory.steps`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._goal = problem, problem.goal
        self._grid = Grid(problem.space)
        self._memory = Memory(self._grid, problem.goal)

    def next_move(self) -> Move | None:
        """Choose the next design to evaluate, or give None if no useful move is left."""
        self._memory.catch_up(self._problem.steps)
        if self._memory.steps[-1].move.kind in ("start", "probe") and (probe := self._next_probe()):
            return probe
        return self._correction() or self._best_move()

    def _sensitivities(self, base: int) -> Sensitivities:
        results = [step.result for step in self._memory.steps]
        return Sensitivities(
            self._grid, self._problem.edges, self._goal.tracked, results, self._memory.indices, base
        )

    def _design_at(self, base: int, target: Indices) -> Design:
        return self._grid.design(self._memory.steps[base].result.design, target)

    def _describe(self, base: int, target: Indices) -> str:
        """Say how the design at the indices `target` differs from the base."""
        base_design = self._memory.steps[base].result.design
        return describe_changes(self._design_at(base, target), base_design)

    def _move(self, base: int, target: Indices, kind: str, reason: str) -> Move:
        """Make the move from the base to the design at `target`, with its predicted figures."""
        values, _ = self._sensitivities(base).predict(target[np.newaxis])
        return Move(
            design=self._design_at(base, target),
            kind=kind,
            reason=reason,
            parent=self._memory.steps[base].number,
            predicted=dict(zip(self._goal.tracked, values[0].tolist(), strict=True)),
        )

    def _values_to_probe(self, name: str, affected: set[Part]) -> list[Any]:
        """Choose the values to try: every other value for a protection, and one for a size."""
        start = self._memory.steps[0].result
        others = [value for value in self._problem.space[name] if value != start.design[name]]
        if name not in SIZES:
            return others
        time_share = sum(
            start.parts[objective][part] / start.values[objective]
            for objective, part in affected
            if objective in PHASES
        )
        aim = start.design[name] * (1.5 if time_share > _PROBE_UP_SHARE else 0.6)
        return [min(others, key=lambda value: abs(np.log(value / aim)))]

    def _probe_designs(self) -> list[Design]:
        """Plan the probes. Parameters can share a probe if they affect different parts."""
        start, edges = self._memory.steps[0].result, self._problem.edges
        parts = [(name, part) for name in self._goal.tracked for part in start.parts[name]]
        probes: list[_Probe] = []
        for name in self._problem.space:
            # A part that is missing from `edges` may depend on any parameter.
            affected = {part for part in parts if part not in edges or name in edges[part]}
            for value in self._values_to_probe(name, affected):
                for probe in probes:
                    if name not in probe.changes and probe.parts.isdisjoint(affected):
                        break
                else:
                    probe = _Probe()
                    probes.append(probe)
                probe.changes[name] = value
                probe.parts |= affected
        return [{**start.design, **probe.changes} for probe in probes]

    def _next_probe(self) -> Move | None:
        start = self._memory.steps[0]
        for design in self._probe_designs():
            if self._memory.is_new(self._grid.indices([design]))[0]:
                changes = describe_changes(design, start.result.design)
                reason = f"measure the sensitivities: {changes}"
                return Move(design=design, kind="probe", reason=reason, parent=start.number)
        return None

    def _correction(self) -> Move | None:
        """Follow up on the last step, if it was a move that went wrong."""
        memory, last = self._memory, len(self._memory.steps) - 1
        parent = memory.parent_of(last)
        if memory.steps[last].move.kind != "move" or parent is None:
            return None
        before, after = memory.indices[parent], memory.indices[last]
        # Each row selects one of the parameters that the move changed.
        one_change = np.eye(len(before), dtype=np.bool_)[before != after]
        one_undone = np.where(one_change, before, after)
        one_made = np.where(one_change, after, before)
        return self._undo(last, one_undone) or self._remeasure(parent, last, one_made)

    def _undo(self, last: int, designs: Indices) -> Move | None:
        """If the last design is too large, undo the change that is predicted to cost most area.

        `designs` are the last design with each change undone in turn. The undo is made only if its
        result is predicted to reach the goal.
        """
        area_column = self._goal.tracked.index(AREA)
        designs = designs[self._memory.is_new(designs)]
        if self._memory.points[last, area_column] <= 1 or not len(designs):
            return None
        values, _ = self._sensitivities(last).predict(designs)
        points = values / self._goal.corner
        smallest = points[:, area_column].argmin()
        if not (points[smallest] < 1).all():
            return None
        change = self._describe(last, designs[smallest])
        reason = f"over the area's limit, so undo the change that cost most: {change}"
        return self._move(last, designs[smallest], "undo", reason)

    def _remeasure(self, parent: int, last: int, designs: Indices) -> Move | None:
        """If the last move missed both its prediction and the goal, try its largest change alone.

        `designs` are the parent with each of the move's changes made in turn.
        """
        memory, grid = self._memory, self._grid
        error = memory.prediction_error(last)
        missed = error > _LARGE_ERROR and (memory.points[last] >= 1).any()
        designs = designs[memory.is_new(designs)]
        if not missed or not len(designs):
            return None
        offsets = grid.features(designs) - grid.features(memory.indices[[parent]])
        target = designs[np.abs(offsets).sum(axis=1).argmax()]
        reason = (
            f"the prediction was off by {error:.0%}, so measure its largest change alone: "
            f"{self._describe(parent, target)}"
        )
        return self._move(parent, target, "remeasure", reason)

    def _best_move(self) -> Move | None:
        """Find the first base and bottleneck that a move can relieve, and choose such a move."""
        memory, problem, goal, grid = self._memory, self._problem, self._goal, self._grid
        step_count = len(memory.steps)
        for base in memory.bases():
            targets = strategy.candidate_moves(grid, memory.indices[base], problem.seed, step_count)
            targets = targets[memory.is_new(targets) & memory.permits(base, targets)]
            result, sensitivities = memory.steps[base].result, self._sensitivities(base)
            values, growths = sensitivities.predict(targets)
            is_lower = values < [result.values[name] for name in goal.tracked]
            for bottleneck in strategy.bottlenecks(grid, problem.edges, goal, result, step_count):
                # A useful move changes a parameter that the bottleneck depends on, shrinks the
                # bottleneck, and lowers the whole objective that it is a part of.
                objective, _ = bottleneck
                is_relevant = np.isin(grid.names, list(problem.edges.get(bottleneck, grid.names)))
                is_useful = (targets != memory.indices[base])[:, is_relevant].any(axis=1)
                is_useful &= growths[:, sensitivities.parts.index(bottleneck)] < -_MIN_RELIEF
                is_useful &= is_lower[:, goal.tracked.index(objective)]
                if is_useful.any():
                    points, front = values[is_useful] / goal.corner, memory.points[memory.front()]
                    order = strategy.rank_moves(points, front, len(goal.objectives))
                    best = targets[is_useful][order[: _MOVES_OFFERED if problem.adviser else 1]]
                    return self._choose(base, best, bottleneck)
        return None

    def _choose(self, base: int, targets: Indices, bottleneck: Part) -> Move:
        """Let the language model choose among the best moves. With no answer, take the first."""
        base_result, moves = self._memory.steps[base].result, []
        for target in targets:
            reason = strategy.reason_for(base_result, self._design_at(base, target), bottleneck)
            moves.append(self._move(base, target, "move", reason))
        if self._problem.adviser is None or len(moves) == 1:
            return moves[0]

        def figures(values: dict[str, float]) -> str:
            return ", ".join(
                f"{SHORT_NAMES[name]} {values[name] / self._goal.reference[name]:.0%}"
                for name in self._goal.tracked
            )

        # A language model reads this text, so a change of its wording may change the search.
        question = (
            "We are designing a GPU. Its figures are shares of an A100's, and lower is better. "
            f"The design now has {figures(base_result.values)}. Relieve one "
            "bottleneck at a time, and pay for what you add with a cut. Which move is best?"
        )
        offered = sorted(moves, key=lambda move: move.reason)  # This order hides our own ranking.
        options = [f"{move.reason}; predicted {figures(move.predicted or {})}" for move in offered]
        choice, outcome = self._problem.adviser(question, options)
        return replace(moves[0] if choice is None else offered[choice], llm=outcome)


def lumina(problem: Problem) -> Moves:
    """Yield the method's moves. Results are read from `problem.steps`, not from `send`."""
    explorer = _Explorer(problem)
    while move := explorer.next_move():
        yield move
