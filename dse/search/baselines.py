"""The methods that ours is held against. Each knows the goal, and sees only the objectives."""

import itertools
import math
import random
import warnings
from collections.abc import Sequence

import numpy as np

from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.search.goal import is_front, shortfall
from stuckat.dse.search.loop import Method, Move, Moves, Problem

MOST_BAYES = 100  # evaluations: a Gaussian process is too slow for more

_ANTS, _EVAPORATION = 10, 0.2
_PATIENCE = 30  # neighbours in a row that are no better, after which a climb starts anew


def _move(problem: Problem, places: Sequence[int]) -> Move:
    chosen = zip(problem.space.items(), places, strict=True)
    own = {name: values[int(at)] for (name, values), at in chosen}
    return Move(design={**problem.steps[0].result.design, **own})


def _start(problem: Problem) -> list[int]:
    design = problem.steps[0].result.design
    return [values.index(design[name]) for name, values in problem.space.items()]


def _sizes(problem: Problem) -> list[int]:
    return [len(each) for each in problem.space.values()]


def _below(chance: random.Random, count: int) -> int:
    """Python promises only `random()` to stay the same in every release."""
    return int(chance.random() * count)


def _neighbour(chance: random.Random, places: Sequence[int], sizes: Sequence[int]) -> list[int]:
    at, moved = _below(chance, len(places)), list(places)
    step = 1 - 2 * _below(chance, 2)
    moved[at] += step if 0 <= places[at] + step < sizes[at] else -step
    return moved


def _logs(problem: Problem, result: Evaluation) -> list[float]:
    return list(np.log(np.maximum(problem.goal.points([result])[0], 1e-9)))


def grid(problem: Problem) -> Moves:
    """Take evenly spaced values, as many as the budget allows, in a seeded order."""
    sizes, chance = _sizes(problem), random.Random(problem.seed)
    levels = [1] * len(sizes)
    while math.prod(levels) < problem.budget and levels != sizes:
        spare = [at for at in range(len(sizes)) if levels[at] < sizes[at]]
        levels[min(spare, key=lambda at: (levels[at], chance.random()))] += 1
    axes = [
        [(2 * i + 1) * n // (2 * k) for i in range(k)] for k, n in zip(levels, sizes, strict=True)
    ]
    for places in sorted(itertools.product(*axes), key=lambda _: chance.random()):
        yield _move(problem, places)


def random_search(problem: Problem) -> Moves:
    chance = random.Random(problem.seed)
    while True:
        yield _move(problem, [_below(chance, size) for size in _sizes(problem)])


def random_walk(problem: Problem) -> Moves:
    chance, places = random.Random(problem.seed), _start(problem)
    while True:
        yield _move(problem, places := _neighbour(chance, places, _sizes(problem)))


def hill_climbing(problem: Problem) -> Moves:
    """Climb a weighted sum, with a penalty outside the goal. At a peak, draw new weights."""
    chance, sizes, places = random.Random(problem.seed), _sizes(problem), _start(problem)
    here = np.array(_logs(problem, problem.steps[0].result))
    weights, failures = np.ones(len(here)), 0
    while True:
        tried = _neighbour(chance, places, sizes)
        if failures >= 4 * _PATIENCE:
            tried = _neighbour(chance, tried, sizes)
        logs = np.array(_logs(problem, (yield _move(problem, tried))))
        old, new = (weights @ each + np.maximum(each, 0).sum() for each in (here, logs))
        places, here, failures = (tried, logs, 0) if new < old else (places, here, failures + 1)
        if failures and not failures % _PATIENCE:
            weights = np.array([-math.log(1 - chance.random()) for _ in here])


def ant_colony(problem: Problem) -> Moves:
    """Ants pick each value by its pheromone, which the best designs so far lay."""
    chance, sizes = random.Random(problem.seed), _sizes(problem)
    trails = [np.ones(size) for size in sizes]
    seen = {tuple(_start(problem)): problem.steps[0].result}
    while True:
        points, paths = problem.goal.points(list(seen.values())), list(seen)
        leading = is_front(points) & (points < 1).all(axis=1)
        best = np.lexsort((shortfall(points), ~leading))[: max(leading.sum(), len(seen) // 50, 1)]
        for at, trail in enumerate(trails):
            laid = np.bincount([paths[each][at] for each in best], minlength=len(trail)) / len(best)
            trail[:] = np.maximum((1 - _EVAPORATION) * trail + len(trail) * laid, 0.5)
        totals = [np.cumsum(each) for each in trails]
        for _ in range(_ANTS):
            places = tuple(int(e.searchsorted(chance.random() * e[-1])) for e in totals)
            seen[places] = yield _move(problem, places)


def nsga2(problem: Problem) -> Moves:
    """pymoo's, on the values' indices, with the goal as a constraint."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem as Theirs
    from pymoo.core.termination import NoTermination
    from pymoo.operators.crossover.sbx import SBX
    from pymoo.operators.mutation.pm import PM
    from pymoo.operators.repair.rounding import RoundingRepair

    chance, sizes, count = (
        random.Random(problem.seed),
        _sizes(problem),
        len(problem.goal.objectives),
    )
    size = min(max(round(problem.budget**0.5), 6), 100)
    first = [_start(problem), *([_below(chance, e) for e in sizes] for _ in range(size - 1))]
    whole = {"prob": 1.0, "eta": 3.0, "vtype": float, "repair": RoundingRepair()}
    algorithm = NSGA2(size, np.array(first), crossover=SBX(**whole), mutation=PM(**whole))
    theirs = Theirs(len(sizes), count, n_ieq_constr=1, xl=0, xu=np.array(sizes) - 1, vtype=int)
    algorithm.setup(theirs, termination=NoTermination(), seed=problem.seed % 2**32)
    while (offspring := algorithm.ask()) is not None and len(offspring):
        logs = []
        for places in offspring.get("X"):
            logs.append(_logs(problem, (yield _move(problem, places))))
        offspring.set(F=np.array(logs)[:, :count], G=np.max(logs, axis=1, keepdims=True))
        algorithm.tell(infills=offspring)


def bayes(problem: Problem) -> Moves:
    """Optuna's Gaussian-process sampler, on the values' indices, with the goal as a constraint."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    count, sizes = (
        len(problem.goal.objectives),
        dict(zip(problem.space, _sizes(problem), strict=True)),
    )
    with warnings.catch_warnings(action="ignore"):  # that these options are experimental
        sampler = optuna.samplers.GPSampler(
            seed=problem.seed % 2**32,
            deterministic_objective=True,
            constraints_func=lambda trial: [trial.user_attrs["worst"]],
        )
    study = optuna.create_study(directions=["minimize"] * count, sampler=sampler)
    study.enqueue_trial(dict(zip(sizes, _start(problem), strict=True)))
    for _ in range(2 * MOST_BAYES):  # it may repeat a design
        trial = study.ask()
        places = [trial.suggest_int(name, 0, size - 1) for name, size in sizes.items()]
        logs = _logs(problem, (yield _move(problem, places)))
        trial.set_user_attr("worst", max(logs))
        study.tell(trial, logs[:count])


BASELINES: dict[str, Method] = {
    "grid": grid,
    "random": random_search,
    "walk": random_walk,
    "hill": hill_climbing,
    "nsga2": nsga2,
    "ants": ant_colony,
    "bayes": bayes,
}
