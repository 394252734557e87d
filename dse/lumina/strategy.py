"""The strategy engine: the bottleneck to relieve, the legal moves, and which would gain most."""

from collections.abc import Iterator

import numpy as np

from stuckat.core.seeds import uniform
from stuckat.dse.design.evaluation import AREA, WHOLE, Evaluation
from stuckat.dse.design.space import SIZES, Design, changes
from stuckat.dse.design.structure import Map, Part
from stuckat.dse.lumina.sensitivities import Grid, Places
from stuckat.dse.search.goal import SHORT, Goal, Points, hypervolume, shortfall

_DRAWN, _MOST_CHANGES = 1200, 4
_FACTORS = (0.25, 0.5, 2, 4)
_SCORED = 64  # moves whose gain in hypervolume is computed


def _choices(grid: Grid, name: str, at: int) -> list[int]:
    """A size moves by one step, or to about a quarter, a half, twice or four times itself."""
    values = grid.space[name]
    near = set(range(len(values)))
    if name in SIZES:
        scaled = (np.abs(np.log(np.array(values) / values[at] / e)).argmin() for e in _FACTORS)
        near &= {at - 1, at + 1, *map(int, scaled)}
    return sorted(near - {at})


def legal_moves(grid: Grid, base: Places, seed: int, number: int) -> Places:
    """Give every change of one parameter, and a seeded sample of the changes of up to four."""
    width = len(base)
    draws = uniform(seed, f"moves {number}", _DRAWN * (2 * width + 1)).reshape(_DRAWN, -1)
    counts = 2 + draws[:, -1:] * (_MOST_CHANGES - 1) // 1
    changed = draws[:, :width].argsort(axis=1) < counts
    drawn, singles = np.tile(base, (_DRAWN, 1)), []
    for at, name in enumerate(grid.names):
        choices = np.array(_choices(grid, name, int(base[at])))
        picks = choices[(draws[:, width + at] * len(choices)).astype(np.intp)]
        drawn[:, at] = np.where(changed[:, at], picks, base[at])
        singles.append(np.where(np.arange(width) == at, choices[:, np.newaxis], base))
    moves = np.vstack([*singles, drawn])
    distinct: Places = moves[np.unique(grid.keys(moves), return_index=True)[1]]
    return distinct


def ranked(predicted: Points, front: Points, objectives: int) -> Places:
    """Put first the moves that would add most to the front, and then those nearest the goal."""
    order = np.argsort(shortfall(predicted), kind="stable")
    own, front = predicted[order, :objectives], front[:, :objectives]
    inside = (predicted[order] < 1).all(axis=1)
    # How far a point would have to get worse, in every objective, for the front to dominate it.
    lead = (front - own[:, np.newaxis]).max(axis=2).min(axis=1, initial=1.0)
    merit = np.where(inside, lead * np.prod(1 - own, axis=1), 0)
    gains = np.zeros(len(order))
    volume = hypervolume(front)
    for at in np.argsort(-merit, kind="stable")[:_SCORED].tolist():
        if merit[at] > 0:
            gains[at] = hypervolume(np.vstack([front, own[at]])) - volume
    best: Places = order[np.argsort(-gains.round(12), kind="stable")]
    return best


def bottlenecks(grid: Grid, edges: Map, goal: Goal, base: Evaluation, turn: int) -> Iterator[Part]:
    """Give each objective's largest part that a parameter can change, and then its second largest.

    The objectives take turns at being first.
    """
    names, first = set(grid.names), turn % len(goal.watched)
    for rank in range(2):
        for objective in goal.watched[first:] + goal.watched[:first]:
            parts = base.parts[objective]
            movable = [e for e in parts if parts[e] and edges.get((objective, e), names) & names]
            movable.sort(key=parts.__getitem__, reverse=True)
            yield from ((objective, part) for part in movable[rank : rank + 1])


def reason_for(base: Evaluation, design: Design, bottleneck: Part) -> str:
    """Name the bottleneck that a move is aimed at, what it adds, and the cuts that pay for that."""
    old, (objective, part) = base.design, bottleneck
    changed = {name for name in design if design[name] != old[name]}
    cuts = {name for name in changed if name in SIZES and design[name] < old[name]}
    added, cut = (
        changes({**old, **{name: design[name] for name in own}}, old)
        for own in (changed - cuts, cuts)
    )
    link = "paid for by" if changed & SIZES.keys() - cuts and objective != AREA else "and"
    doing = f"{added}, {link} {cut}" if added and cut else added or f"cut {cut}"
    if part == WHOLE:
        return f"to lower {SHORT[objective]}: {doing}"
    share = base.parts[objective][part] / base.values[objective]
    return f"{share:.0%} of {SHORT[objective]} is {part}: {doing}"
