"""Seven standard methods of search, with which the `lumina` method is compared.

Each is a generator function, which yields a design and is sent its evaluation (see `loop.py`). A
baseline knows the goal, which is an upper bound on each objective. It sees each design's total
times and area, but not their breakdown. It represents a design by its *indices*: an index into each
parameter's list of values.
"""

import itertools
import math
import random
import warnings
from collections.abc import Sequence

import numpy as np

from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.search.goal import is_front, shortfall
from stuckat.dse.search.loop import Method, Move, Moves, Problem

MAX_BAYES_BUDGET = 100  # The Gaussian process is too slow for more evaluations.

_ANTS = 10  # The designs in one round of the ant colony.
_EVAPORATION = 0.2  # The share of its pheromone that a value loses in each round.
_PATIENCE = 30  # A climb is at a peak after this many neighbours in a row were no better.


def _move_to(problem: Problem, indices: Sequence[int]) -> Move:
    """Propose the design at these indices. Parameters outside the space keep the start's values."""
    design = dict(problem.steps[0].result.design)
    for (name, values), index in zip(problem.space.items(), indices, strict=True):
        design[name] = values[int(index)]
    return Move(design=design)


def _start_indices(problem: Problem) -> list[int]:
    design = problem.steps[0].result.design
    return [values.index(design[name]) for name, values in problem.space.items()]


def _value_counts(problem: Problem) -> list[int]:
    return [len(values) for values in problem.space.values()]


def _random_index(rng: random.Random, count: int) -> int:
    """Replace `randrange`, since only `random()` gives the same numbers in every Python version."""
    return int(rng.random() * count)


def _random_indices(rng: random.Random, counts: Sequence[int]) -> list[int]:
    return [_random_index(rng, count) for count in counts]


def _neighbour(rng: random.Random, indices: Sequence[int], counts: Sequence[int]) -> list[int]:
    """Move one random parameter one step up or down. At the end of its values, turn back."""
    parameter = _random_index(rng, len(indices))
    step = 1 - 2 * _random_index(rng, 2)
    moved = list(indices)
    moved[parameter] += step if 0 <= indices[parameter] + step < counts[parameter] else -step
    return moved


def _log_point(problem: Problem, result: Evaluation) -> list[float]:
    """Give log(value / bound) for each objective. If all are negative, the goal is reached."""
    return list(np.log(np.maximum(problem.goal.points([result])[0], 1e-9)))


def grid(problem: Problem) -> Moves:
    """Try a grid of evenly spaced values, just fine enough for the budget, in a seeded order."""
    counts, rng = _value_counts(problem), random.Random(problem.seed)
    levels = [1] * len(counts)  # How many of each parameter's values the grid has.
    while math.prod(levels) < problem.budget and levels != counts:
        refinable = [axis for axis in range(len(counts)) if levels[axis] < counts[axis]]
        coarsest = min(refinable, key=lambda axis: (levels[axis], rng.random()))
        levels[coarsest] += 1
    # Cut each parameter's values into equal stretches, and take the middle of each.
    axes = [
        [(2 * stretch + 1) * count // (2 * level) for stretch in range(level)]
        for level, count in zip(levels, counts, strict=True)
    ]
    for indices in sorted(itertools.product(*axes), key=lambda _: rng.random()):
        yield _move_to(problem, indices)


def random_search(problem: Problem) -> Moves:
    """Draw each design uniformly from the whole space."""
    rng = random.Random(problem.seed)
    while True:
        yield _move_to(problem, _random_indices(rng, _value_counts(problem)))


def random_walk(problem: Problem) -> Moves:
    """Walk from the start, one step in one parameter at a time, whatever the results."""
    rng, indices = random.Random(problem.seed), _start_indices(problem)
    while True:
        indices = _neighbour(rng, indices, _value_counts(problem))
        yield _move_to(problem, indices)


def hill_climbing(problem: Problem) -> Moves:
    """Step to any neighbour that lowers a weighted sum of the objectives.

    The sum has a penalty outside the goal. At a peak the weights are drawn again, so that the climb
    goes on toward another part of the front.
    """
    rng, counts = random.Random(problem.seed), _value_counts(problem)
    indices = _start_indices(problem)
    point = np.array(_log_point(problem, problem.steps[0].result))
    weights, failures = np.ones(len(point)), 0
    while True:
        candidate = _neighbour(rng, indices, counts)
        if failures >= 4 * _PATIENCE:  # New weights have not helped, so look two steps away.
            candidate = _neighbour(rng, candidate, counts)
        result = yield _move_to(problem, candidate)
        new_point = np.array(_log_point(problem, result))
        old_cost, new_cost = (
            weights @ logs + np.maximum(logs, 0).sum() for logs in (point, new_point)
        )
        if new_cost < old_cost:
            indices, point, failures = candidate, new_point, 0
        else:
            failures += 1
            if failures % _PATIENCE == 0:
                weights = np.array([-math.log(1 - rng.random()) for _ in point])


def ant_colony(problem: Problem) -> Moves:
    """Draw each parameter's value in proportion to its pheromone, which the best designs lay."""
    rng = random.Random(problem.seed)
    pheromones = [np.ones(count) for count in _value_counts(problem)]
    results = {tuple(_start_indices(problem)): problem.steps[0].result}
    while True:
        # The best designs are those that reach the goal and are on the Pareto front. If they are
        # under 2% of all designs so far, those nearest to the goal are added.
        points = problem.goal.points(list(results.values()))
        leading = is_front(points) & (points < 1).all(axis=1)
        best_count = max(leading.sum(), len(results) // 50, 1)
        best = np.array(list(results))[np.lexsort((shortfall(points), ~leading))[:best_count]]
        for parameter, pheromone in enumerate(pheromones):
            laid = np.bincount(best[:, parameter], minlength=len(pheromone)) / len(best)
            pheromone[:] = np.maximum((1 - _EVAPORATION) * pheromone + len(pheromone) * laid, 0.5)
        running_totals = [np.cumsum(pheromone) for pheromone in pheromones]
        for _ in range(_ANTS):
            indices = tuple(
                int(totals.searchsorted(rng.random() * totals[-1])) for totals in running_totals
            )
            results[indices] = yield _move_to(problem, indices)


def nsga2(problem: Problem) -> Moves:
    """Run pymoo's genetic algorithm NSGA-II, with the goal as a constraint."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem as PymooProblem
    from pymoo.core.termination import NoTermination
    from pymoo.operators.crossover.sbx import SBX
    from pymoo.operators.mutation.pm import PM
    from pymoo.operators.repair.rounding import RoundingRepair

    rng, counts = random.Random(problem.seed), _value_counts(problem)
    objective_count = len(problem.goal.objectives)
    population_size = min(max(round(problem.budget**0.5), 6), 100)
    population = [_start_indices(problem)]
    population += [_random_indices(rng, counts) for _ in range(population_size - 1)]
    # pymoo's operators work on real numbers, so their results are rounded to indices.
    settings = {"prob": 1.0, "eta": 3.0, "vtype": float, "repair": RoundingRepair()}
    algorithm = NSGA2(
        population_size, np.array(population), crossover=SBX(**settings), mutation=PM(**settings)
    )
    pymoo_problem = PymooProblem(
        len(counts), objective_count, n_ieq_constr=1, xl=0, xu=np.array(counts) - 1, vtype=int
    )
    algorithm.setup(pymoo_problem, termination=NoTermination(), seed=problem.seed % 2**32)
    while (offspring := algorithm.ask()) is not None and len(offspring):
        points = []
        for indices in offspring.get("X"):
            result = yield _move_to(problem, indices)
            points.append(_log_point(problem, result))
        # F holds the objectives, and G a constraint that is met where it is at most 0.
        offspring.set(
            F=np.array(points)[:, :objective_count], G=np.max(points, axis=1, keepdims=True)
        )
        algorithm.tell(infills=offspring)


def bayes(problem: Problem) -> Moves:
    """Run Optuna's Bayesian optimisation with a Gaussian process, with the goal as a constraint."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    objective_count = len(problem.goal.objectives)
    counts = dict(zip(problem.space, _value_counts(problem), strict=True))
    with warnings.catch_warnings(action="ignore"):  # Optuna calls these options experimental.
        sampler = optuna.samplers.GPSampler(
            seed=problem.seed % 2**32,
            deterministic_objective=True,
            constraints_func=lambda trial: [trial.user_attrs["worst"]],
        )
    study = optuna.create_study(directions=["minimize"] * objective_count, sampler=sampler)
    study.enqueue_trial(dict(zip(counts, _start_indices(problem), strict=True)))
    # A repeated design spends no budget, so the sampler gets more trials than the largest budget.
    for _ in range(2 * MAX_BAYES_BUDGET):
        trial = study.ask()
        indices = [trial.suggest_int(name, 0, count - 1) for name, count in counts.items()]
        result = yield _move_to(problem, indices)
        point = _log_point(problem, result)
        trial.set_user_attr("worst", max(point))
        study.tell(trial, point[:objective_count])


BASELINES: dict[str, Method] = {
    "grid": grid,
    "random": random_search,
    "walk": random_walk,
    "hill": hill_climbing,
    "nsga2": nsga2,
    "ants": ant_colony,
    "bayes": bayes,
}
