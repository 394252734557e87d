"""The loop of a search: a method proposes designs, and the loop evaluates them.

A method is a generator function. It takes a `Problem`, yields a `Move` for each design that it
wants to try, and is sent that design's `Evaluation`. A search has a *budget* of evaluations, and
only a new design counts against it. `exploration.py` and `research/comparison.py` both run their
searches through the function `search`.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

from stuckat.dse.design.dependency_map import DependencyMap
from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.design.space import Design, Space, design_key
from stuckat.dse.search.goal import Goal

# The kinds of move that open a search, before the method is asked.
START = "start"  # The design that the search starts from.
REFERENCE = "reference"  # The A100, if it is not the start.

_MAX_REPEATS = 20_000  # The search ends if a method proposes this many known designs in a row.

# An adviser, such as a language model, is given a question and its options. It returns the index of
# the chosen option (None if it chose none), and an outcome such as "answered" or "timeout".
Adviser = Callable[[str, Sequence[str]], tuple[int | None, str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    """A design that a method proposes, with what the log should say about it.

    Attributes:
        design: The design to evaluate.
        kind: "move" for an ordinary proposal, or `START` or `REFERENCE`. The `lumina` method also
            has "probe", "undo" and "remeasure", which `lumina/explorer.py` explains.
        reason: Why the method chose it, in words.
        parent: The number of the step whose design it changes.
        predicted: The value that the method expects for each objective.
        llm: If an adviser was meant to choose this move, the outcome of asking it.
    """

    design: Design
    kind: str = "move"
    reason: str = ""
    parent: int | None = None
    predicted: dict[str, float] | None = None
    llm: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """One evaluation of a search: its `number`, counted from 1, its `move` and its `result`."""

    number: int
    move: Move
    result: Evaluation


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """All that a method may know about a search.

    Attributes:
        space: The parameters that it may change, and their values.
        goal: The objectives and the limits.
        edges: The parameters that each term of an objective depends on. Only `lumina` reads it.
        seed: Seeds the method's random choices.
        budget: The number of evaluations in all, including those already made.
        adviser: A language model that chooses among moves. Only `lumina` asks it.
        steps: The start, and every step since. `search` keeps this list up to date.
    """

    space: Space
    goal: Goal
    edges: DependencyMap
    seed: int
    budget: int
    adviser: Adviser | None = None
    steps: list[Step] = field(default_factory=list)


Moves = Generator[Move, Evaluation, None]
Method = Callable[[Problem], Moves]


def search(
    method: Method, problem: Problem, evaluate: Callable[[Design], Evaluation], done: Sequence[Step]
) -> Iterator[Step]:
    """Run a method until the budget is spent or it has no new design, and yield each new step.

    A design that has been evaluated is only looked up. So a seeded method resumes without any saved
    state: it proposes the same designs again, at no cost, until it reaches a new one.

    Args:
        method: Proposes the designs.
        problem: What the method is told. Its `steps` are overwritten.
        evaluate: Gives a design's figures.
        done: The steps so far. They must include the start.
    """
    problem.steps[:] = [step for step in done if step.move.kind != REFERENCE]
    known = {design_key(step.result.design): step.result for step in done}
    moves = method(problem)
    result, repeats = None, 0
    while len(known) < problem.budget and repeats < _MAX_REPEATS:
        try:
            move = next(moves) if result is None else moves.send(result)
        except StopIteration:
            return
        repeats += 1
        key = design_key(move.design)
        result = known.get(key)
        if result is None:
            known[key] = result = evaluate(move.design)
            new_step = Step(len(known), move, result)
            problem.steps.append(new_step)
            repeats = 0
            yield new_step
        elif repeats == 1 and all(step.result is not result for step in problem.steps):
            # The A100 (step 1) is hidden from the method unless it is the start. The method has now
            # proposed the A100 by itself, so that step joins the ones that the method can see.
            problem.steps.append(Step(1, move, result))
