"""The search for a verdict on every fault, with the cheapest means first."""

import time
from collections.abc import Iterable

import numpy as np

from stuckat.core.workers.parallel import Advance
from stuckat.gates.atpg.circuit import Circuit, Indices, Sites
from stuckat.gates.atpg.detection import LANES, Detector, as_planes, first_lanes, vectors_in
from stuckat.gates.atpg.miter import Encoder, Miter
from stuckat.gates.atpg.patterns import Patterns
from stuckat.gates.simulate.bits import Bits, Words


class Search:
    """The verdicts and vectors found so far, with the means to find more."""

    def __init__(
        self,
        circuit: Circuit,
        sites: Sites[Indices],
        patterns: Patterns,
        advance: Advance,
        deadline: float,
    ) -> None:
        self.circuit, self.sites, self.patterns = circuit, sites, patterns
        self.detector = Detector(circuit, sites)
        self.advance, self.deadline = advance, deadline
        count = len(sites.node)
        self.open = np.arange(count)
        self.stems = circuit.nodes.stem[sites.node]
        self.vector_of = np.full(count, -1)
        self.untestable = np.zeros(count, np.bool_)
        self.reach = np.zeros(count, np.int64)
        self.vectors: list[Bits] = []

    def simulate(self, planes: Words) -> int:
        reach, lanes = self.detector.run(planes, self.open)
        self.reach[self.open] = np.maximum(self.reach[self.open], reach)
        detected = reach == len(self.circuit)
        if not detected.any():
            return 0
        useful, index = np.unique(first_lanes(lanes[detected]), return_inverse=True)
        self.vector_of[self.open[detected]] = len(self.vectors) + index
        self.vectors += list(vectors_in(planes, useful))
        self.open = self.open[~detected]
        self.advance(len(index))
        return len(index)

    def running(self) -> bool:
        return len(self.open) > 0 and time.monotonic() < self.deadline

    def try_vectors(self, chunks: Iterable[Bits]) -> None:
        for chunk in chunks:
            for start in range(0, len(chunk), LANES):
                if not self.running():
                    return
                self.simulate(as_planes(chunk[start : start + LANES]))

    def try_random(self) -> None:
        while self.running():
            found = self.simulate(self.patterns.uniform())
            for _ in range(8):
                found += self.simulate(self.patterns.biased())
                if self.vectors:
                    parents = [
                        self.vectors[
                            -1 - self.patterns.below(1 + self.patterns.below(len(self.vectors)))
                        ]
                        for _ in range(64)
                    ]
                    found += self.simulate(self.patterns.mutated(as_planes(np.array(parents))))
            if found < 2:
                return

    def solve(self, conflicts: int) -> None:
        if not self.running():
            return
        encoder = Encoder(self.circuit, self.sites)
        for fault in self.open.tolist():
            if not self.running():
                return
            if self.vector_of[fault] >= 0:
                continue
            with Miter(encoder, int(self.stems[fault])) as miter:
                assumptions = miter.require(encoder.conditions(fault))
                for forward, backward in ((10, 100), (100, 1000), (1 << 30, 1 << 30)):
                    miter.extend_forward(0, forward)
                    miter.extend_backward(backward)
                    answer = miter.solve(assumptions, conflicts)
                    if answer is False:
                        break
                if answer is False:
                    self.untestable[fault] = True
                    self.open = self.open[self.open != fault]
                    self.advance(1)
                elif answer:
                    vector = miter.solution(vectors_in(self.patterns.uniform(), np.array([0]))[0])
                    planes = as_planes(vector[np.newaxis])
                    self.simulate(planes)
                    assert self.vector_of[fault] >= 0
                    while self.simulate(self.patterns.mutated(planes)):
                        pass
