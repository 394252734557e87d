"""`stuckat dse explore`: a search with its log, from which it resumes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import digest
from stuckat.core.workers.progress import progress, say
from stuckat.dse.design.evaluation import OBJECTIVES, PERFORMANCE, Evaluation
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import A100, SIZES, VALUES, Design, changes
from stuckat.dse.design.structure import qualitative_map
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.lumina.advice import check_endpoint, read_map
from stuckat.dse.search.goal import Goal, Limits
from stuckat.dse.search.loop import REFERENCE, START, Move, Problem, Step, search
from stuckat.dse.search.methods import BY_BUDGET, OURS, method_named
from stuckat.dse.search.repeating import check_repeatable
from stuckat.dse.search.trajectory import ADVISER, Trajectory, continued

_RECIPE = 1  # raise it when the model gives other figures for a design, so that none are mixed


@dataclass(frozen=True, slots=True, kw_only=True)
class Exploration:
    evaluator: Evaluator
    method: str
    seed: int
    start: Design
    limits: Limits
    protection: bool  # is searched too, with the silent corruption as a fourth objective
    llm_model: str | None = None  # the name of the language model that advises it

    def settings(self, budget: int) -> dict[str, Any]:
        model = self.evaluator.model
        return {
            "method": self.method,
            "seed": self.seed,
            "budget": budget if self.method in BY_BUDGET else None,
            "start": changes(self.start, A100),
            "limits": self.limits,
            "objectives": OBJECTIVES if self.protection else PERFORMANCE,
            "workload": dataclasses.asdict(model.workload),
            "model": "simulator" if self.evaluator.simulator else model.name,
            "simulator": self.evaluator.simulator,
            "release's model": digest(str((_RECIPE, model.fitted)))[:8],
            "database or studies": self.evaluator.reliability.digest,
        } | ({} if self.llm_model is None else {ADVISER: self.llm_model})


def goal_of(trajectory: Trajectory) -> Goal:
    """The first evaluation is always the A100's."""
    try:
        limits = {
            key: (float(e[0]), bool(e[1])) for key, e in trajectory.settings["limits"].items()
        }
        objectives = tuple(trajectory.settings["objectives"])
        if not {*limits} <= {*OBJECTIVES} or objectives not in (OBJECTIVES, PERFORMANCE):
            raise ValueError
        return Goal(
            reference=trajectory.steps[0].result.values, objectives=objectives, limits=limits
        )
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        raise OptionError("this log holds no search; `stuckat dse explore` writes one") from None


def explore(own: Exploration, budget: int, out: Path, llm: Endpoint | None = None) -> Trajectory:
    method, settings = method_named(own.method, budget), own.settings(budget)
    model = own.evaluator.model
    if llm and own.method != OURS:
        raise OptionError(f"only {OURS} can use an LLM, and the method is {own.method}")
    openings = [Move(design=own.start, kind=START, reason="the start")]
    if own.start != A100:
        openings.insert(0, Move(design=A100, kind=REFERENCE, reason="the A100, to compare with"))
    with continued(out, settings) as (steps, log):
        if llm and len(steps) < budget:
            check_endpoint(llm)
        if steps:
            source = "the simulator" if own.evaluator.simulator else "the GPU model"
            say(f"{len(steps):,} evaluations are already in {out}; repeating one to check {source}")
            check_repeatable(steps, own.evaluator, source, out)
        with progress("evaluations", max(budget - len(steps), 1)) as advance:

            def record(step: Step) -> None:
                steps.append(step)
                log(step, goal_of(Trajectory(settings, steps)).is_better(step.result))
                advance(1)

            for move in openings[len(steps) : budget]:
                record(Step(len(steps) + 1, move, own.evaluator(move.design)))
            if len(steps) < budget:
                problem = Problem(
                    space=VALUES if own.protection else SIZES,
                    goal=goal_of(Trajectory(settings, steps)),
                    edges=read_map(llm, model) if llm else qualitative_map(model),
                    seed=own.seed,
                    budget=budget,
                    adviser=llm.choose if llm else None,
                )
                for step in search(method, problem, own.evaluator, list(steps)):
                    record(step)
    if len(steps) < budget:
        say(f"{own.method} has no new design to offer after {len(steps):,} evaluations")
    return Trajectory(settings, steps)


def best_designs(trajectory: Trajectory, most: int) -> list[Step]:
    """Give some of the front: the best in each objective, and then the best all round."""
    goal, steps = goal_of(trajectory), trajectory.steps
    results: list[Evaluation] = [each.result for each in steps]
    front, points = goal.front(results), goal.points(results)
    front = [at for at in front if (points[at] < 1).all()] or front
    if not front:
        return []
    extremes = [min(front, key=lambda at: points[at, own]) for own in range(len(goal.objectives))]
    rounded = sorted(front, key=lambda at: points[at].prod())
    return [steps[at] for at in list(dict.fromkeys([rounded[0], *extremes, *rounded]))[:most]]
