"""The exploration engine: probe, then move, and refine when a move goes wrong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stuckat.dse.design.evaluation import AREA
from stuckat.dse.design.space import SIZES, Design, changes
from stuckat.dse.design.structure import Part
from stuckat.dse.gpu.layer import PHASES
from stuckat.dse.lumina import strategy
from stuckat.dse.lumina.memory import SURPRISE, Memory
from stuckat.dse.lumina.sensitivities import Grid, Places, Sensitivities
from stuckat.dse.search.goal import SHORT
from stuckat.dse.search.loop import Move, Moves, Problem

_OFFERED = 4  # moves that an adviser chooses among
_RELIEF = 0.05  # the least share of its bottleneck that a move must be predicted to remove
_WORTH_ADDING = 0.1  # the share of a time from which a resource is probed upwards


class _Explorer:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._goal = problem, problem.goal
        self._grid = Grid(problem.space)
        self._memory = Memory(self._grid, problem.goal)

    def _sensitivities(self, base: int) -> Sensitivities:
        results, places = [each.result for each in self._memory.steps], self._memory.places
        watched, edges = self._goal.watched, self._problem.edges
        return Sensitivities(self._grid, edges, watched, results, places, base)

    def _move(self, base: int, places: Places, kind: str, reason: str) -> Move:
        step = self._memory.steps[base]
        design = self._grid.design(step.result.design, places)
        values = self._sensitivities(base).predict(places[np.newaxis])[0][0].tolist()
        predicted = dict(zip(self._goal.watched, values, strict=True))
        return Move(
            design=design, kind=kind, reason=reason, parent=step.number, predicted=predicted
        )

    def _probes(self) -> list[Design]:
        """Change each parameter once. Those that share no part on the map share an evaluation."""
        start, edges = self._memory.steps[0].result, self._problem.edges
        parts = [(name, part) for name in self._goal.watched for part in start.parts[name]]
        probes: list[tuple[dict[str, object], set[tuple[str, str]]]] = []
        for name, values in self._problem.space.items():
            touched = {part for part in parts if name in edges.get(part, {name})}
            others = [each for each in values if each != start.design[name]]
            if name in SIZES:
                share = sum(start.parts[o][p] / start.values[o] for o, p in touched if o in PHASES)
                aim = start.design[name] * (1.5 if share > _WORTH_ADDING else 0.6)
                others = [min(others, key=lambda each: abs(np.log(each / aim)))]
            for value in others:
                free = (each for each in probes if name not in each[0] and not each[1] & touched)
                if (probe := next(free, None)) is None:
                    probes.append(probe := ({}, set()))
                probe[0][name] = value
                probe[1].update(touched)
        return [{**start.design, **own} for own, _ in probes]

    def _probe(self) -> Move | None:
        start = self._memory.steps[0]
        for design in self._probes():
            if self._memory.is_new(self._grid.places([design]))[0]:
                reason = f"measure the sensitivities: {changes(design, start.result.design)}"
                return Move(design=design, kind="probe", reason=reason, parent=start.number)
        return None

    def _singles(self, parent: int, last: int) -> Iterator[tuple[Places, Places]]:
        """Give each change of a move: made alone, and undone alone."""
        before, after = self._memory.places[[parent, last]]
        for at in np.flatnonzero(before != after).tolist():
            one = np.arange(len(before)) == at
            yield np.where(one, after, before), np.where(one, before, after)

    def _refinement(self) -> Move | None:
        memory, last = self._memory, len(self._memory.steps) - 1
        step = memory.steps[last]
        if step.move.kind != "move" or (parent := memory.parent_of(last)) is None:
            return None
        alone, undone = map(np.array, zip(*self._singles(parent, last), strict=True))
        column = self._goal.watched.index(AREA)
        if memory.points[last, column] > 1 and (new := memory.is_new(undone)).any():
            predicted = self._sensitivities(last).predict(undone[new])[0] / self._goal.corner
            if (predicted[at := predicted[:, column].argmin()] < 1).all():
                what = changes(
                    self._grid.design(step.result.design, undone[new][at]), step.result.design
                )
                reason = f"over the area's limit, so undo the change that cost most: {what}"
                return self._move(last, undone[new][at], "undo", reason)
        missed = memory.surprise(last) > SURPRISE and (memory.points[last] >= 1).any()
        if missed and (new := memory.is_new(alone)).any():
            features = self._grid.features(alone[new]) - self._grid.features(
                memory.places[[parent]]
            )
            places = alone[new][np.abs(features).sum(axis=1).argmax()]
            old = memory.steps[parent].result.design
            reason = (
                f"the prediction was off by {memory.surprise(last):.0%}, so measure its largest "
                f"change alone: {changes(self._grid.design(old, places), old)}"
            )
            return self._move(parent, places, "remeasure", reason)
        return None

    def _advised(self, base: int, best: Places, bottleneck: Part) -> Move:
        old, moves = self._memory.steps[base].result, []
        for places in best:
            reason = strategy.reason_for(old, self._grid.design(old.design, places), bottleneck)
            moves.append(self._move(base, places, "move", reason))
        if self._problem.adviser is None or len(moves) == 1:
            return moves[0]

        def figures(values: dict[str, float]) -> str:
            names, reference = self._goal.watched, self._goal.reference
            return ", ".join(f"{SHORT[e]} {values[e] / reference[e]:.0%}" for e in names)

        question = (
            "We are designing a GPU. Its figures are shares of an A100's, and lower is better. "
            f"The design now has {figures(self._memory.steps[base].result.values)}. Relieve one "
            "bottleneck at a time, and pay for what you add with a cut. Which move is best?"
        )
        listed = sorted(moves, key=lambda each: each.reason)  # which hides our own ranking
        options = [f"{each.reason}; predicted {figures(each.predicted or {})}" for each in listed]
        at, how = self._problem.adviser(question, options)
        return replace(moves[0] if at is None else listed[at], llm=how)

    def _best_move(self) -> Move | None:
        memory, problem, goal = self._memory, self._problem, self._goal
        for base in memory.bases():
            moves = strategy.legal_moves(
                self._grid, memory.places[base], problem.seed, len(memory.steps)
            )
            moves = moves[memory.is_new(moves) & memory.permits(base, moves)]
            result, sensitivities = memory.steps[base].result, self._sensitivities(base)
            values, growths = sensitivities.predict(moves)
            lower = values < [result.values[name] for name in goal.watched]
            names, turn = self._grid.names, len(memory.steps)
            for bottleneck in strategy.bottlenecks(self._grid, problem.edges, goal, result, turn):
                levers = np.isin(names, list(problem.edges.get(bottleneck, names)))
                relieves = growths[:, sensitivities.parts.index(bottleneck)] < -_RELIEF
                relieves &= (moves != memory.places[base])[:, levers].any(axis=1)
                if (own := relieves & lower[:, goal.watched.index(bottleneck[0])]).any():
                    front, count = memory.points[memory.front()], len(goal.objectives)
                    order = strategy.ranked(values[own] / goal.corner, front, count)
                    best = moves[own][order[: _OFFERED if problem.adviser else 1]]
                    return self._advised(base, best, bottleneck)
        return None

    def next_move(self) -> Move | None:
        self._memory.catch_up(self._problem.steps)
        probing = self._memory.steps[-1].move.kind in ("start", "probe")
        return (self._probe() if probing else None) or self._refinement() or self._best_move()


def lumina(problem: Problem) -> Moves:
    explorer = _Explorer(problem)
    while move := explorer.next_move():
        yield move
