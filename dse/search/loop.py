"""One search: a method proposes designs, and each new one costs an evaluation of the budget."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.design.space import Design, Space, key_of
from stuckat.dse.design.structure import Map
from stuckat.dse.search.goal import Goal

START, REFERENCE = "start", "reference"  # kinds of move that no method makes
_MOST_REPEATS = 20_000  # in a row, after which a method has nothing new to offer

# Given a question and some options, gives the index of one or None, and how the asking went.
Adviser = Callable[[str, Sequence[str]], tuple[int | None, str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    design: Design
    kind: str = "move"
    reason: str = ""
    parent: int | None = None  # the number of the evaluation that it starts from
    predicted: dict[str, float] | None = None  # by objective
    llm: str | None = None  # how asking the adviser went


@dataclass(frozen=True, slots=True)
class Step:
    number: int  # from 1
    move: Move
    result: Evaluation


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """All that a method may know."""

    space: Space
    goal: Goal
    edges: Map
    seed: int
    budget: int
    adviser: Adviser | None = None
    steps: list[Step] = field(default_factory=list)  # the start, and all since


Moves = Generator[Move, Evaluation, None]
Method = Callable[[Problem], Moves]


def search(
    method: Method, problem: Problem, evaluate: Callable[[Design], Evaluation], done: Sequence[Step]
) -> Iterator[Step]:
    """Go on from the steps that are done, which hold the start, and give each new one.

    A design that has been evaluated is looked up for nothing. So a method that keeps its own state
    resumes by proposing the same designs again.
    """
    problem.steps[:] = [each for each in done if each.move.kind != REFERENCE]
    known = {key_of(each.result.design): each.result for each in done}
    moves, result, repeats = method(problem), None, 0
    while len(known) < problem.budget and repeats < _MOST_REPEATS:
        try:
            move = next(moves) if result is None else moves.send(result)
        except StopIteration:
            return
        repeats += 1
        if (result := known.get(key := key_of(move.design))) is None:
            known[key] = result = evaluate(move.design)
            problem.steps.append(step := Step(len(known), move, result))
            repeats = 0
            yield step
        elif repeats == 1 and all(each.result is not result for each in problem.steps):
            problem.steps.append(Step(1, move, result))  # it has come upon the reference by itself
