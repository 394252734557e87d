"""One whole search, as `stuckat dse explore` runs it.

`explore` opens the search's log, and resumes from the evaluations that are in it. It then runs the
method of search, through `loop.py`, until the budget of evaluations is spent. Each evaluation, or
*step*, is logged at once, so the search may be stopped at any time. The result is a `Trajectory`,
which holds the settings and the steps. `goal_of` and `best_designs` read it, for the terminal and
the report.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import digest
from stuckat.core.workers.progress import print_status, progress
from stuckat.dse.design.dependency_map import qualitative_map
from stuckat.dse.design.evaluation import OBJECTIVES, PERFORMANCE
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import A100, PARAMETERS, SIZES, Design, describe_changes
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.lumina.advice import check_endpoint, map_from_llm
from stuckat.dse.search.goal import Goal, Limits
from stuckat.dse.search.loop import REFERENCE, START, Move, Problem, Step, search
from stuckat.dse.search.methods import OURS, PLAN_BY_BUDGET, method_named
from stuckat.dse.search.repeatability import check_repeatable
from stuckat.dse.search.trajectory import ADVISER_SETTING, Trajectory, open_log

# Raise this number when a change to the code alters any design's figures. Earlier logs are then
# refused, so that old and new figures are never mixed in one search.
_RECIPE = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Exploration:
    """The search that a user asks for.

    Attributes:
        evaluator: Gives each design's figures.
        method: A name in `METHODS`.
        seed: Seeds the method's random choices.
        start: The design that the method starts from.
        limits: The user's upper bounds on the objectives.
        protection: Whether to search the protection against faults too. The risk `sdc` is then an
            objective, beside the two times and the area.
        llm_model: The name of the language model that advises the search, if one does.
    """

    evaluator: Evaluator
    method: str
    seed: int
    start: Design
    limits: Limits
    protection: bool
    llm_model: str | None = None

    def settings(self, budget: int) -> dict[str, Any]:
        """Give every setting that decides which designs a search of `budget` evaluations tries.

        Each line of the log stores the settings, and a search resumes only if they are unchanged.
        The keys are plain words, because the error message quotes those that differ.
        """
        model = self.evaluator.model
        settings = {
            "method": self.method,
            "seed": self.seed,
            "budget": budget if self.method in PLAN_BY_BUDGET else None,
            "start": describe_changes(self.start, A100),
            "limits": self.limits,
            "objectives": OBJECTIVES if self.protection else PERFORMANCE,
            "workload": dataclasses.asdict(model.workload),
            "model": "simulator" if self.evaluator.simulator else model.name,
            "simulator": self.evaluator.simulator,
            "release's model": digest(str((_RECIPE, model.fitted)))[:8],
            "database or studies": self.evaluator.reliability.digest,
        }
        if self.llm_model is not None:
            settings[ADVISER_SETTING] = self.llm_model
        return settings


def goal_of(trajectory: Trajectory) -> Goal:
    """Rebuild a search's goal from its settings and its first step, which is always the A100.

    Raises:
        OptionError: The trajectory is empty, or its settings are not those of a search.
    """
    try:
        limits = {
            name: (float(limit[0]), bool(limit[1]))
            for name, limit in trajectory.settings["limits"].items()
        }
        objectives = tuple(trajectory.settings["objectives"])
        if not set(limits) <= set(OBJECTIVES) or objectives not in (OBJECTIVES, PERFORMANCE):
            raise ValueError
        return Goal(
            reference=trajectory.steps[0].result.values, objectives=objectives, limits=limits
        )
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        raise OptionError("this log holds no search; `stuckat dse explore` writes one") from None


def explore(
    exploration: Exploration, budget: int, out: Path, llm: Endpoint | None = None
) -> Trajectory:
    """Run a search, or resume it, and give all its steps.

    Args:
        exploration: The search to run.
        budget: The number of evaluations in all, including those already in the log.
        out: The log's path.
        llm: A language model that advises the `lumina` method.

    Raises:
        OptionError: `out` holds something else, or the simulator has changed since it was written.
        ToolError: The simulator fails, or the language model does not answer a first question.
    """
    method, settings = method_named(exploration.method, budget), exploration.settings(budget)
    evaluator = exploration.evaluator
    if llm and exploration.method != OURS:
        raise OptionError(f"only {OURS} can use an LLM, but the method is {exploration.method}")
    opening_moves = [Move(design=exploration.start, kind=START, reason="the start")]
    if exploration.start != A100:
        reference = Move(design=A100, kind=REFERENCE, reason="the A100, to compare with")
        opening_moves.insert(0, reference)
    with open_log(out, settings) as (steps, append_to_log):
        if llm and len(steps) < budget:
            check_endpoint(llm)
        if steps:
            source = "the simulator" if evaluator.simulator else "the GPU model"
            print_status(
                f"{len(steps):,} evaluations are already in {out}; repeating one to check {source}"
            )
            check_repeatable(steps, evaluator, source, out)
        with progress("evaluations", max(budget - len(steps), 1)) as advance:

            def record(step: Step) -> None:
                steps.append(step)
                append_to_log(step, goal_of(Trajectory(settings, steps)).is_better(step.result))
                advance(1)

            for move in opening_moves[len(steps) : budget]:
                record(Step(len(steps) + 1, move, evaluator(move.design)))
            if len(steps) < budget:
                model = evaluator.model
                problem = Problem(
                    space=PARAMETERS if exploration.protection else SIZES,
                    goal=goal_of(Trajectory(settings, steps)),
                    edges=map_from_llm(llm, model) if llm else qualitative_map(model),
                    seed=exploration.seed,
                    budget=budget,
                    adviser=llm.choose if llm else None,
                )
                for step in search(method, problem, evaluator, list(steps)):
                    record(step)
    if len(steps) < budget:
        print_status(
            f"{exploration.method} has no new design to offer after {len(steps):,} evaluations"
        )
    return Trajectory(settings, steps)


def best_designs(trajectory: Trajectory, count: int) -> list[Step]:
    """Choose up to `count` steps from a search's Pareto front, to show to the user.

    First comes the best overall, which has the smallest product of its objectives. Then comes the
    best in each objective, and then the rest by that product. If any designs are under the goal's
    bound in every objective, only those are chosen.
    """
    goal, steps = goal_of(trajectory), trajectory.steps
    results = [step.result for step in steps]
    front, points = goal.front(results), goal.points(results)
    front = [index for index in front if (points[index] < 1).all()] or front
    if not front:
        return []
    best_in_each = [
        front[points[front, objective].argmin()] for objective in range(len(goal.objectives))
    ]
    by_product = sorted(front, key=lambda index: points[index].prod())
    distinct = list(dict.fromkeys([by_product[0], *best_in_each, *by_product]))
    return [steps[index] for index in distinct[:count]]
