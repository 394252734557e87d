"""Choose a bottleneck, list the moves that could relieve it, and rank them.

A *bottleneck* is a large part of one objective, such as main memory's part of the time per token. A
*move* changes a few parameters of an evaluated design. A parameter is either a *size*, such as the
number of cores, or a choice of protection. A design's *point* is its objectives divided by the
goal's bounds, so values under 1 reach the goal.

`explorer.py` calls these functions for each move, with the predictions from `sensitivities.py`. The
Lumina paper (arXiv 2603.05904) calls this the strategy engine.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import uniform
from stuckat.dse.design.dependency_map import DependencyMap, Part
from stuckat.dse.design.evaluation import AREA, WHOLE, Evaluation
from stuckat.dse.design.space import SIZES, Design, describe_changes
from stuckat.dse.lumina.sensitivities import Grid, Indices
from stuckat.dse.search.goal import SHORT_NAMES, Goal, Points, hypervolume, shortfall

_SAMPLED_MOVES = 1200  # How many moves that change several parameters are drawn for each step.
_MAX_CHANGES = 4  # The most parameters that one move changes.
_SIZE_FACTORS = (0.25, 0.5, 2, 4)
_SCORED_MOVES = 64  # Hypervolumes are slow, so only this many moves have their gain computed.


def _next_values(grid: Grid, name: str, index: int) -> list[int]:
    """List the indices that a parameter may move to from `index`.

    A protection may take any other value. A size moves to a neighbouring value, or to the value
    nearest to a quarter, a half, twice or four times its current one.
    """
    values = grid.space[name]
    reachable = set(range(len(values)))
    if name in SIZES:
        ratios = np.array(values) / values[index]
        scaled = [int(np.abs(np.log(ratios / factor)).argmin()) for factor in _SIZE_FACTORS]
        reachable &= {index - 1, index + 1, *scaled}
    return sorted(reachable - {index})


def candidate_moves(grid: Grid, base: Indices, seed: int, step_count: int) -> Indices:
    """List every move that changes one parameter, and a sample of those that change two to four.

    Args:
        grid: The design space.
        base: The design to move from.
        seed: The search's seed.
        step_count: The number of steps so far, so that each step draws another sample.

    Returns:
        The distinct designs that the moves lead to, with shape (moves, parameters).
    """
    width = len(base)
    # Each sampled move uses one row of random numbers. The first `width` choose which parameters
    # change, the next `width` choose their new values, and the last chooses how many change.
    draws = uniform(seed, f"moves {step_count}", _SAMPLED_MOVES * (2 * width + 1))
    draws = draws.reshape(_SAMPLED_MOVES, -1)
    change_counts = 2 + np.floor(draws[:, -1:] * (_MAX_CHANGES - 1))
    is_changed = draws[:, :width].argsort(axis=1) < change_counts
    sampled_moves, single_moves = np.tile(base, (_SAMPLED_MOVES, 1)), []
    for parameter, name in enumerate(grid.names):
        choices = np.array(_next_values(grid, name, int(base[parameter])))
        picks = choices[(draws[:, width + parameter] * len(choices)).astype(np.intp)]
        sampled_moves[:, parameter] = np.where(is_changed[:, parameter], picks, base[parameter])
        single_moves.append(np.where(np.arange(width) == parameter, choices[:, np.newaxis], base))
    moves = np.vstack([*single_moves, sampled_moves])
    _, first_rows = np.unique(grid.keys(moves), return_index=True)
    distinct: Indices = moves[first_rows]
    return distinct


def rank_moves(predicted: Points, front: Points, objective_count: int) -> NDArray[np.intp]:
    """Order moves by the hypervolume that each would add, and then by nearness to the goal.

    Args:
        predicted: The point that each move is expected to reach.
        front: The points of the Pareto front so far.
        objective_count: How many leading columns are objectives. The others only have limits.

    Returns:
        The rows of `predicted`, best first.
    """
    order = np.argsort(shortfall(predicted), kind="stable")
    points, front = predicted[order, :objective_count], front[:, :objective_count]
    in_goal = (predicted[order] < 1).all(axis=1)
    # A point's lead is how much worse it could get, in every objective at once, before the front
    # dominated it. A cheap estimate of its gain is the lead multiplied by the volume it dominates.
    leads = (front - points[:, np.newaxis]).max(axis=2).min(axis=1, initial=1.0)
    estimates = np.where(in_goal, leads * np.prod(1 - points, axis=1), 0)
    gains = np.zeros(len(order))
    volume = hypervolume(front)
    for row in np.argsort(-estimates, kind="stable")[:_SCORED_MOVES].tolist():
        if estimates[row] > 0:
            gains[row] = hypervolume(np.vstack([front, points[row]])) - volume
    best_first: NDArray[np.intp] = order[np.argsort(-gains.round(12), kind="stable")]
    return best_first


def bottlenecks(
    grid: Grid, edges: DependencyMap, goal: Goal, base: Evaluation, step_count: int
) -> Iterator[Part]:
    """Yield the largest part of each objective, and then the second largest of each.

    A part is passed over if no parameter of the search can change it.

    Args:
        grid: The design space.
        edges: The parameters that each part depends on.
        goal: Names the objectives.
        base: The design whose bottlenecks are wanted.
        step_count: The number of steps so far. It rotates which objective comes first.
    """
    names, first = set(grid.names), step_count % len(goal.tracked)
    for rank in range(2):
        for objective in goal.tracked[first:] + goal.tracked[:first]:
            amounts = base.parts[objective]
            changeable = [
                part
                for part, amount in amounts.items()
                if amount and edges.get((objective, part), names) & names
            ]
            changeable.sort(key=amounts.__getitem__, reverse=True)
            if rank < len(changeable):
                yield objective, changeable[rank]


def reason_for(base: Evaluation, design: Design, bottleneck: Part) -> str:
    """Explain a move from `base` to `design` that is aimed at `bottleneck`.

    An example is "37% of ttft is links: links 12 → 24, paid for by cores 108 → 96". The log stores
    this text and a language model is shown it, so its wording must not change.
    """
    before = base.design
    objective, part = bottleneck
    changed = {name for name in design if design[name] != before[name]}
    cuts = {name for name in changed if name in SIZES and design[name] < before[name]}
    additions = changed - cuts  # Larger sizes, and any change of protection.

    def describe(names: set[str]) -> str:
        return describe_changes({**before, **{name: design[name] for name in names}}, before)

    if additions and cuts:
        grows_a_size = not additions.isdisjoint(SIZES)
        link = "paid for by" if grows_a_size and objective != AREA else "and"
        action = f"{describe(additions)}, {link} {describe(cuts)}"
    elif additions:
        action = describe(additions)
    else:
        action = f"cut {describe(cuts)}"
    if part == WHOLE:
        return f"to lower {SHORT_NAMES[objective]}: {action}"
    share = base.parts[objective][part] / base.values[objective]
    return f"{share:.0%} of {SHORT_NAMES[objective]} is {part}: {action}"
