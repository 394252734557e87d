"""The order in which the SAT solver is asked about the faults of one stem.

Proofs and tests are found fastest by opposite means, and it is not known which a fault needs:

- Most untestable faults are so for a local reason. So the window of the miter (see `miter.py`)
  starts small, and grows until it has no solution or covers everything.
- A test is hard to find when the solver has to run a multiplier backwards. So it first starts from
  a *hint*, such as the test of a neighbouring fault, and may change only a few of its fields.

A fault is called untestable only when its own conditions, with no input fixed, have no solution.
"""

import time
from collections.abc import Iterator, Mapping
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
_WINDOW_SHARE = 4  # A window, which can only give a proof, gets the conflicts divided by this.
_HINT_CONFLICTS = 500  # at most, for a call in which some inputs are fixed
_CONFLICTS_PER_HINT = 2_000  # One more hint is tried for each so many conflicts of the budget.
_CONFLICTS_AT_ONCE = 20_000  # The solver cannot be interrupted, so the clock is read this often.


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """The undecided faults of one stem.

    Attributes:
        stem: The node that they lead to.
        reach: The last node that any of them has changed in simulation, or 0 if there is none.
        hints: For the index of each fault, vectors that may be close to a test for it. The last of
            them supplies the bits that a test leaves open.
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
        fields: For each input bit, a label that the bits of one field share (see `patterns.py`).
        corners: Values for some input bits, which are worth trying on any hard fault.
        seed: Chooses which fields of a hint may change.
        conflicts: The most conflicts in one call of the solver.
        deadline: The `time.monotonic()` after which no more calls are made.
    """

    encoder: Encoder
    fields: Indices
    corners: list[dict[int, int]]
    seed: int
    conflicts: int
    deadline: float

    def answer(self, question: Question) -> Answer:
        """Decide as many of a stem's faults as the budget allows."""
        answer = Answer()
        if time.monotonic() >= self.deadline:
            return answer
        with Miter(self.encoder, question.stem) as miter:
            undecided = {
                fault: miter.require(self.encoder.conditions(fault)) for fault in question.hints
            }
            for _ in _grow(miter, question.reach):
                for fault, conditions in list(undecided.items()):
                    if self._solve(miter, conditions, self.conflicts // _WINDOW_SHARE) is False:
                        answer.untestable.append(fault)
                        del undecided[fault]
                if not undecided:
                    return answer
            while undecided:
                fault = min(undecided)
                conditions, hints = undecided.pop(fault), question.hints[fault]
                testable = self._try_hints(
                    miter, fault, conditions, [*answer.vectors[-1:], *hints]
                ) or self._solve(miter, conditions, self.conflicts)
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

    def _solve(self, miter: Miter, assumptions: list[int], conflicts: int) -> bool | None:
        conflicts = max(conflicts, 1)
        while conflicts > 0 and time.monotonic() < self.deadline:
            solvable = miter.solve(assumptions, min(conflicts, _CONFLICTS_AT_ONCE))
            if solvable is not None:
                return solvable
            conflicts -= _CONFLICTS_AT_ONCE
        return None

    def _try_hints(
        self, miter: Miter, fault: int, conditions: list[int], hints: list[Bits]
    ) -> bool:
        """Look for a test with some inputs fixed, and tell whether the solver now holds one."""
        hints = [hints[0], np.zeros_like(hints[0]), *hints[1:]]
        budget = min(self.conflicts, _HINT_CONFLICTS)
        for attempt in range(max(2, self.conflicts // _CONFLICTS_PER_HINT)):
            fixed = _fix(miter, dict(enumerate(hints[attempt % len(hints)].tolist())))
            # The fields start fixed. Whenever that leaves no solution, some of those that the
            # solver blames are set free, in a random order and more of them each time.
            purpose = f"atpg {fault} {self.conflicts} {attempt}"
            rank, step = uniform_list(self.seed, purpose, len(self.fields)), 0
            while (solvable := self._solve(miter, [*conditions, *fixed], budget)) is False:
                blamed = {self.fields[fixed[literal]] for literal in miter.core() & fixed.keys()}
                if not blamed:
                    return False
                freed = set(sorted(blamed, key=rank.__getitem__)[: 1 << step // 4])
                fixed = {key: bit for key, bit in fixed.items() if self.fields[bit] not in freed}
                step += 1
            if solvable:
                return True
        return any(
            self._solve(miter, [*conditions, *_fix(miter, corner)], budget)
            for corner in self.corners
        )


def _fix(miter: Miter, values: Mapping[int, int]) -> dict[int, int]:
    """Return the assumptions that give some input bits their values, each with its bit."""
    variables = miter.input_variables().items()
    return {var if values[bit] else -var: bit for bit, var in variables if bit in values}


def _grow(miter: Miter, reach: int) -> Iterator[None]:
    """Grow the window until it is whole, and pause at each size on the way."""
    windows = [(0, forward, backward) for forward, backward in _LOCAL_WINDOWS]
    for last_node, forward, backward in [*windows, (reach, _PAST_REACH, _ALL), (0, _ALL, _ALL)]:
        # Faults that have never inverted their stem are probably unable to.
        miter.extend_forward(last_node, forward if reach or forward == _ALL else 0)
        miter.extend_backward(backward)
        if miter.is_whole:
            return
        yield
