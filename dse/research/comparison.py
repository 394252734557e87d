"""Run several methods of search on the same problem, and score each against the true front.

This is the work of `stuckat dse compare`. The true front is the Pareto front of all designs. Each
method runs once for each seed, on local cores or a cluster. A search is scored after each *budget*,
which is a number of evaluations. The scores are how many of its designs beat the A100, and their
hypervolume: the volume between those designs and the goal's bounds. Scores can be saved in a
folder, so that an interrupted comparison resumes.
"""

import contextlib
import functools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.files.atomic import check_folder, digest
from stuckat.core.files.outputs import FileKind, OutputFile, has_json_lines
from stuckat.core.workers.cluster import LostTask, Workers
from stuckat.core.workers.progress import print_status, progress
from stuckat.dse.design.dependency_map import qualitative_map
from stuckat.dse.design.evaluation import WHOLE, Evaluation
from stuckat.dse.design.evaluator import model_parts
from stuckat.dse.design.space import A100, SIZES, Design
from stuckat.dse.gpu.layer import Model
from stuckat.dse.research.front import all_designs
from stuckat.dse.search.goal import Goal, Limits
from stuckat.dse.search.loop import START, Move, Problem, Step, search
from stuckat.dse.search.methods import (
    OURS,
    PLAN_BY_BUDGET,
    REQUIRED_PACKAGES,
    max_budget,
    method_named,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Contest:
    """The problem that every method is given.

    Attributes:
        model: The GPU model, with its workload.
        start: The design that each search starts from.
        limits: Upper bounds on the two times and the area.
        totals_only: Hide the breakdown of each objective, to mimic a simulator that has none.
    """

    model: Model
    start: Design
    limits: Limits
    totals_only: bool = False

    def goal(self) -> Goal:
        """Give the goal of beating this model's A100, within the limits."""
        return Goal(reference=all_designs(self.model).evaluate(A100).values, limits=self.limits)


class _Task(NamedTuple):
    """One search, which is scored after each of several numbers of evaluations."""

    method: str
    seed: int
    budgets: Sequence[int]


# For each of a task's budgets: the number of designs that beat the A100, and the hypervolume.
Scores = list[tuple[int, float]]

_SCORES_FILE = FileKind(
    "a search's scores from `stuckat dse compare`",
    lambda path: has_json_lines(path, ["version", "scores", "checksum"]),
)


def _run_task(contest: Contest, task: _Task) -> Scores:
    model, goal = contest.model, contest.goal()
    uses_parts = task.method == OURS

    def evaluate(design: Design) -> Evaluation:
        result = all_designs(model).evaluate(design)
        if contest.totals_only:
            parts = {objective: {WHOLE: value} for objective, value in result.values.items()}
            return replace(result, parts=parts)
        return replace(result, parts=model_parts(model, design)) if uses_parts else result

    edges = qualitative_map(model) if uses_parts else {}
    problem = Problem(space=SIZES, goal=goal, edges=edges, seed=task.seed, budget=max(task.budgets))
    start = Step(1, Move(design=contest.start, kind=START), evaluate(contest.start))
    steps = [start, *search(method_named(task.method), problem, evaluate, [start])]
    results = [step.result for step in steps]
    return [
        (sum(map(goal.is_better, results[:budget])), goal.volume(results[:budget]))
        for budget in task.budgets
    ]


def _plan_tasks(methods: Sequence[str], seeds: int, budgets: Sequence[int]) -> list[_Task]:
    """List the searches to run.

    One long search serves all budgets, unless the method's choices depend on the budget.
    """
    tasks: list[_Task] = []
    for name in methods:
        # A method skips the budgets that are too large for it. That raises an error only if there
        # is one method, and every budget is too large.
        method_named(name, min(budgets) if len(methods) == 1 else 0)
        feasible = [budget for budget in budgets if budget <= max_budget(name)]
        if not feasible:
            continue
        groups = [[budget] for budget in feasible] if name in PLAN_BY_BUDGET else [feasible]
        tasks += [_Task(name, seed, group) for group in groups for seed in range(seeds)]
    return tasks


@functools.cache
def _code_digest(method: str) -> str:
    """Hash the code that a method's scores depend on: all of `dse`, and its library's version."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return digest(*sources, version(REQUIRED_PACKAGES.get(method, "numpy")))


def _scores_file(folder: Path, contest: Contest, task: _Task) -> OutputFile:
    """Name a task's file by a hash of all that its scores depend on, so that none is ever stale."""
    key = digest(_code_digest(task.method), str((contest, tuple(task))))[:24]
    return OutputFile(folder / f"{task.method}-{key}.json", _SCORES_FILE)


def _encode_scores(scores: Scores, path: Path) -> str:
    # The checksum covers the file's name too, so that a copy of another search's file is rejected.
    checksum = digest(path.name, json.dumps(scores))
    return json.dumps({"version": 1, "scores": scores, "checksum": checksum})


def _read_scores(path: Path) -> Scores | None:
    """Read a task's saved scores, or give None if they are missing or have been altered."""
    if not _SCORES_FILE.matches(path):
        return None
    with contextlib.suppress(ValueError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored == json.loads(_encode_scores(stored["scores"], path)):
            return [(int(count), float(volume)) for count, volume in stored["scores"]]
    print_status(f"{path} has been altered, so its search will run again")
    return None


def _all_scores(
    workers: Workers, contest: Contest, tasks: Sequence[_Task], folder: Path | None
) -> Iterator[tuple[_Task, Scores]]:
    """Yield each task with its scores: first the saved ones, then the others as they finish."""
    pending = []
    for task in tasks:
        if folder:
            output = _scores_file(folder, contest, task)
            if (saved := _read_scores(output.path)) is not None:
                yield task, saved
                continue
            output.check()
        pending.append(task)
    with progress(f"searches ({len(pending):,})", len(pending)) as advance:
        for index, scores in workers.run(functools.partial(_run_task, contest), pending):
            task = pending[index]
            if isinstance(scores, LostTask):
                raise ToolError(f"{task.method} could not run: {scores.reason}")
            if folder:
                output = _scores_file(folder, contest, task)
                with output.draft() as draft:
                    draft.write_text(_encode_scores(scores, output.path))
            yield task, scores
            advance(1)


def compare(
    workers: Workers,
    contest: Contest,
    methods: Sequence[str],
    seeds: int,
    budgets: Sequence[int],
    folder: Path | None = None,
) -> list[dict[str, Any]]:
    """Score each method at each budget.

    Args:
        workers: The processes that run the searches.
        contest: The problem.
        methods: Names in `METHODS`.
        seeds: The number of searches by each method. Their seeds count from 0.
        budgets: The numbers of evaluations after which to score.
        folder: Where to save each search's scores. A search that is saved there is not run again.

    Returns:
        A row for each budget and method. `better` is the mean number of designs that beat the A100.
        `hypervolume` is the mean hypervolume, as a share of the true front's, and `error` is its
        standard error. `better_least` and `hypervolume_least` are the lowest of any seed.

    Raises:
        OptionError: No design at all reaches the goal.
        ToolError: A worker could not run a search.
    """
    tasks = _plan_tasks(methods, seeds, budgets)
    if folder:
        check_folder(folder)
    true_volume = all_designs(contest.model).volume(contest.goal())
    if not true_volume:
        raise OptionError("no design meets the limits and beats the A100 in the other objectives")
    # The key is a budget and a method's index, which is the order of the rows.
    results: dict[tuple[int, int], dict[int, tuple[int, float]]] = defaultdict(dict)
    for task, scores in _all_scores(workers, contest, tasks, folder):
        for budget, (better, volume) in zip(task.budgets, scores, strict=True):
            results[budget, methods.index(task.method)][task.seed] = better, volume / true_volume
    rows = []
    for (budget, method_index), by_seed in sorted(results.items()):
        counts, volumes = zip(*(by_seed[seed] for seed in range(seeds)), strict=True)
        rows.append(
            {
                "budget": budget,
                "method": methods[method_index],
                "seeds": seeds,
                "better": statistics.fmean(counts),
                "better_least": min(counts),
                "hypervolume": statistics.fmean(volumes),
                "error": statistics.stdev(volumes) / seeds**0.5 if seeds > 1 else None,
                "hypervolume_least": min(volumes),
            }
        )
    return rows
