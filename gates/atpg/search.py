"""The search for a verdict on every fault, with the cheapest means first.

Simulating a block of vectors costs about a hundredth of one call of the solver. So the search
simulates random vectors, and mutations of those that detected hard faults, until that stops paying.
The solver then takes the faults that are left, in rounds with a growing budget. Each vector that it
finds is mutated too, since the faults next to a hard one need nearly the same vector.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import random_words
from stuckat.core.workers.parallel import Advance, map_processes
from stuckat.gates.atpg.circuit import Circuit, Indices, Sites
from stuckat.gates.atpg.detection import LANES, Detector, as_planes, first_lanes, vectors_in
from stuckat.gates.atpg.miter import Encoder
from stuckat.gates.atpg.patterns import Patterns, product_corners
from stuckat.gates.atpg.solving import Answer, Question, Solver
from stuckat.gates.simulate.bits import Bits, Words

# Random search ends when so many turns detect no more than this share of the undecided faults.
_TURNS, _LEAST_YIELD = 64, 0.01
_PATIENCE = 8  # the fruitless blocks of mutations after which a vector from the solver is left
_PARENTS = 16  # the vectors that are mutated in one block
_NEIGHBOURS, _HINTS = (
    16,
    6,
)  # the faults on each side of a hard one, and the vectors taken of theirs
_FIRST_CONFLICTS = 3_000  # at most, in the first round
_CONFLICTS_GROWTH = 7  # from one round to the next
# The stems that are solved side by side, before their vectors are simulated. The result depends on
# this number, which therefore cannot follow the number of cores.
_STEMS_AT_ONCE = 16
_SECONDS_WORTH_FORKING = 0.1


class Findings(NamedTuple):
    """What is known about some faults.

    Attributes:
        vectors: (vectors, input bits) bits.
        vector_of: For each fault, the index of a vector that detects it, or -1.
        untestable: For each fault, whether it has been proved untestable.
    """

    vectors: Bits
    vector_of: Indices
    untestable: NDArray[np.bool_]


class Search:
    """The verdicts and vectors found so far, with the means to find more.

    Args:
        circuit: The circuit.
        sites: Its faults, sorted by their stems.
        patterns: The source of random vectors.
        advance: Is told how many more faults have been decided.
        deadline: The `time.monotonic()` at which to stop.

    Attributes:
        vectors: Each vector that was the first to detect some fault.
        vector_of: For each fault, the index of a vector that detects it, or -1.
        untestable: For each fault, whether it has been proved untestable.
    """

    def __init__(
        self,
        circuit: Circuit,
        sites: Sites[Indices],
        patterns: Patterns,
        advance: Advance,
        deadline: float,
    ) -> None:
        self._circuit, self._sites, self._patterns = circuit, sites, patterns
        self._advance, self._deadline = advance, deadline
        count = len(sites.node)
        self._undecided = np.arange(count)
        self._reach = np.zeros(count, np.int64)  # the greatest `Outcome.reach` of each fault
        self._stems = circuit.nodes.stem[sites.node]
        # Gates that are close in the netlist's order are mostly close in the circuit too.
        self._by_gate = np.argsort(circuit.gate_order[sites.node], kind="stable")
        self._position = np.argsort(self._by_gate)
        self._detector = Detector(circuit, sites)
        self.vectors: list[Bits] = []
        self.vector_of = np.full(count, -1)
        self.untestable = np.zeros(count, np.bool_)

    def findings(self) -> Findings:
        """Return what has been found so far."""
        vectors = np.array(self.vectors, np.uint8).reshape(-1, self._circuit.inputs)
        return Findings(vectors, self.vector_of, self.untestable)

    def _is_running(self) -> bool:
        return len(self._undecided) > 0 and time.monotonic() < self._deadline

    def _simulate(self, planes: Words) -> int:
        """Keep those of some vectors that detect undecided faults, and count these faults."""
        faults = self._undecided
        reach, lanes = self._detector.run(planes, faults)
        self._reach[faults] = np.maximum(self._reach[faults], reach)
        detected = reach == len(self._circuit)
        if not detected.any():
            return 0
        useful, index = np.unique(first_lanes(lanes[detected]), return_inverse=True)
        self.vector_of[faults[detected]] = len(self.vectors) + index
        self.vectors += list(vectors_in(planes, useful))
        self._undecided = faults[~detected]
        self._advance(len(index))
        return len(index)

    def try_vectors(self, chunks: Iterable[Bits]) -> None:
        """Simulate given vectors, even after the deadline."""
        for chunk in chunks:
            for start in range(0, len(chunk), LANES):
                if not len(self._undecided):
                    return
                self._simulate(as_planes(chunk[start : start + LANES]))

    def _recent_vectors(self) -> Words:
        """Draw some of the vectors, and mostly late ones, which detected the hardest faults."""
        below, vectors = self._patterns.below, self.vectors
        if not vectors:
            return self._patterns.uniform()
        return as_planes(
            np.array([vectors[-1 - below(1 + below(len(vectors)))] for _ in range(_PARENTS)])
        )

    def try_random(self) -> None:
        """Simulate random vectors until they detect too few faults to be worth their time."""
        patterns = self._patterns
        while True:
            found = 0
            for turn in range(_TURNS):
                if not self._is_running():
                    return
                found += self._simulate(patterns.biased() if turn % 8 else patterns.uniform())
                found += self._simulate(patterns.mutated(self._recent_vectors()))
            if found <= _LEAST_YIELD * len(self._undecided):
                return

    def _try_solution(self, vector: Bits) -> None:
        """Simulate a vector from the solver, and then mutations of it and of their successors."""
        planes, start, idle = as_planes(vector[np.newaxis]), len(self.vectors), 0
        if not self._simulate(planes):
            return
        while idle < _PATIENCE and self._is_running():
            idle += 1
            if self._simulate(self._patterns.mutated(planes)):
                planes, idle = as_planes(np.array(self.vectors[start:][-_PARENTS:])), 0

    def _hints(self, fault: int) -> list[Bits]:
        """List vectors that detect faults close to this one, with the latest found first."""
        position = self._position[fault]
        close = self._by_gate[max(0, position - _NEIGHBOURS) : position + _NEIGHBOURS]
        indices = np.unique(self.vector_of[close])[::-1][:_HINTS]
        random = vectors_in(self._patterns.uniform(), np.zeros(1, np.int64))
        return [*(self.vectors[index] for index in indices if index >= 0), *random]

    def _question(self, stem: int) -> Question:
        faults = self._undecided[self._stems[self._undecided] == stem]
        hints = {fault: self._hints(fault) for fault in faults.tolist()}
        return Question(stem=stem, reach=int(self._reach[faults].max()), hints=hints)

    def _solve_round(self, solver: Solver, jobs: int) -> None:
        """Ask the solver once about every stem that still has an undecided fault at its turn."""

        def work(question: Question, _: Advance) -> Answer:
            return solver.answer(question)

        # Neighbouring stems often need the same vector, so they should not be solved side by side.
        priority = random_words(solver.seed, "atpg stems", len(self._circuit))
        waiting, worth_forking = (
            np.unique(self._stems[self._undecided]),
            solver.conflicts > _FIRST_CONFLICTS,
        )
        waiting = waiting[np.argsort(priority[waiting], kind="stable")]
        while len(waiting) and self._is_running():
            stems, waiting = waiting[:_STEMS_AT_ONCE], waiting[_STEMS_AT_ONCE:]
            questions = [self._question(stem) for stem in stems.tolist()]
            started = time.monotonic()
            answers = map_processes(work, questions, self._advance, jobs if worth_forking else 1)
            worth_forking = time.monotonic() - started > _SECONDS_WORTH_FORKING
            proved = [fault for answer in answers for fault in answer.untestable]
            self.untestable[proved] = True
            self._undecided = self._undecided[~self.untestable[self._undecided]]
            self._advance(len(proved))
            for answer in answers:
                for vector in answer.vectors:
                    self._try_solution(vector)
            waiting = waiting[np.isin(waiting, self._stems[self._undecided])]

    def solve(self, *, seed: int, jobs: int, conflicts: int) -> None:
        """Give the undecided faults to the solver. `generate_tests` documents the arguments."""
        if not self._is_running():
            return
        encoder, budgets = Encoder(self._circuit, self._sites), [conflicts]
        while budgets[0] > _FIRST_CONFLICTS:
            budgets.insert(0, budgets[0] // _CONFLICTS_GROWTH)
        corners = product_corners(self._patterns.netlist)
        for budget in budgets:
            solver = Solver(
                encoder=encoder,
                fields=self._patterns.fields,
                corners=corners,
                seed=seed,
                conflicts=budget,
                deadline=self._deadline,
            )
            before = len(self.vectors)
            self._solve_round(solver, jobs)
            if len(self.vectors) > before:
                self.try_random()
