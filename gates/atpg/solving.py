"""The order in which the SAT solver is asked about the faults of one stem.

Proofs and tests are found fastest by opposite means, and it is not known which a fault needs:

- Most untestable faults are so for a local reason. So the window of the miter (see `miter.py`)
  starts small, and grows until it has no solution or covers everything.
- A test is hard to find when the solver has to run multipliers backwards. So it first keeps the
  vector that came nearest in simulation, and may change only a few of that vector's numbers.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stuckat.core.seeds import uniform_list
from stuckat.gates.atpg.circuit import Indices
from stuckat.gates.atpg.miter import Encoder, Miter
from stuckat.gates.simulate.bits import Bits

_ALL = 1 << 62
# How many more nodes each local window takes in, after the stem and before it.
_LOCAL_WINDOWS = ((8, 60), (40, 400), (200, 2000))
_PAST_REACH = 100  # the nodes that the next window has beyond where simulation lost the effect
_LOCAL_SHARE = 4  # A call that cannot settle the matter both ways gets this share of the conflicts.
_NEAR_CONFLICTS = 500
_CONFLICTS_PER_ATTEMPT = 2000
_CONFLICTS_AT_ONCE = 20_000  # The solver cannot be interrupted, so the clock is read this often.


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """The undecided faults of one stem.

    Attributes:
        stem: The node that they lead to.
        reach: The last node that any of them has changed in simulation, or 0 if there is none.
        hints: For the index of each fault, vectors that may be close to a test for it.
    """

    stem: int
    reach: int
    hints: dict[int, list[Bits]]


@dataclass(slots=True)
class Answer:
    """The faults of a `Question` that were proved untestable, and vectors for some others."""

    untestable: list[int] = field(default_factory=list)
    vectors: list[Bits] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Solver:
    """Answers questions about one circuit. An answer does not depend on the earlier ones.

    Attributes:
        encoder: The circuit and its faults.
        numbers: For each input bit, a label that the bits of one number or port share.
        seed: Chooses which numbers of a near miss may change.
        conflicts: The most conflicts in one call of the solver.
        deadline: The `time.monotonic()` after which no more calls are made.
    """

    encoder: Encoder
    fields: Indices
    seed: int
    conflicts: int
    deadline: float = math.inf

    def answer(self, question: Question) -> Answer:
        """Decide as many of a stem's faults as the budget allows."""
        answer = Answer()
        with Miter(self.encoder, question.stem) as miter:
            undecided = {
                fault: miter.require(self.encoder.conditions(fault)) for fault in question.hints
            }
            for _ in self._grow(miter, question.reach):
                for fault, conditions in list(undecided.items()):
                    if self._solve(miter, conditions, self.conflicts // _LOCAL_SHARE) is False:
                        answer.untestable.append(fault)
                        del undecided[fault]
                if not undecided:
                    return answer
            for fault, hints in question.hints.items():
                if fault not in undecided:
                    continue
                conditions = undecided.pop(fault)
                testable = self._decide(miter, fault, conditions, [*answer.vectors[-1:], *hints])
                if testable is False:
                    answer.untestable.append(fault)
                elif testable:
                    model, vector = miter.model(), hints[-1].copy()
                    for bit, variable in miter.input_variables().items():
                        vector[bit] = variable in model
                    answer.vectors.append(vector)
                    undecided = {
                        other: needs
                        for other, needs in undecided.items()
                        if not model.issuperset(needs)
                    }
        return answer

    def _grow(self, miter: Miter, reach: int) -> Iterator[None]:
        """Grow the window until it is whole, and pause at each size on the way."""
        windows = [(0, forward, backward) for forward, backward in _LOCAL_WINDOWS]
        for last_node, forward, backward in [*windows, (reach, _PAST_REACH, _ALL), (0, _ALL, _ALL)]:
            # Faults that have never inverted their stem are probably unable to.
            miter.extend_forward(last_node, forward if reach or forward == _ALL else 0)
            miter.extend_backward(backward)
            if miter.is_whole:
                return
            yield

    def _solve(self, miter: Miter, assumptions: list[int], conflicts: int) -> bool | None:
        conflicts = max(conflicts, 1)
        while conflicts > 0 and time.monotonic() < self.deadline:
            solvable = miter.solve(assumptions, min(conflicts, _CONFLICTS_AT_ONCE))
            if solvable is not None:
                return solvable
            conflicts -= _CONFLICTS_AT_ONCE
        return None

    def _solve_near(
        self, miter: Miter, conditions: list[int], vector: Bits, purpose: str
    ) -> bool | None:
        """Look for a test that shares most of its fields with a vector.

        The fields start fixed. Whenever that leaves no solution, some of those that the solver
        blames are set free. `purpose` seeds the choice among them.
        """
        fixed = {
            variable if vector[bit] else -variable: int(self.fields[bit])
            for bit, variable in miter.input_variables().items()
        }
        rank = dict(zip(fixed.values(), uniform_list(self.seed, purpose, len(fixed)), strict=True))
        step = 0
        while fixed:
            solvable = self._solve(
                miter, [*conditions, *fixed], min(self.conflicts, _NEAR_CONFLICTS)
            )
            if solvable is not False:
                return solvable
            blamed = {fixed[literal] for literal in miter.core() if literal in fixed}
            if not blamed:
                return False
            freed = set(sorted(blamed, key=rank.__getitem__)[: 1 << step // 4])
            fixed = {literal: label for literal, label in fixed.items() if label not in freed}
            step += 1
        return None

    def _decide(
        self, miter: Miter, fault: int, conditions: list[int], starts: list[Bits]
    ) -> bool | None:
        """Tell whether a fault has a test, with a whole miter and some vectors to start from."""
        starts = [starts[0], np.zeros_like(starts[0]), *starts[1:]]
        for attempt in range(max(2, self.conflicts // _CONFLICTS_PER_ATTEMPT)):
            vector = starts[attempt % len(starts)]
            purpose = f"atpg {fault} {self.conflicts} {attempt}"
            if (testable := self._solve_near(miter, conditions, vector, purpose)) is not None:
                return testable
        return self._solve(miter, conditions, self.conflicts)
