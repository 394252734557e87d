"""`generate_tests`: a verdict for every fault, and vectors that detect all the testable ones."""

import enum
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.workers.parallel import Advance, map_threads
from stuckat.core.workers.progress import progress
from stuckat.gates.atpg.circuit import Circuit, Indices, Sites
from stuckat.gates.atpg.compaction import chained, compacted
from stuckat.gates.atpg.detection import Detector
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.atpg.pairs import Frames, as_pairs, launch_conditions
from stuckat.gates.atpg.patterns import Patterns
from stuckat.gates.atpg.reading import with_unread_data_cleared
from stuckat.gates.atpg.search import Findings, Search
from stuckat.gates.netlist.faults import Fault, fault_id
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK, Bits
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus


class Verdict(enum.StrEnum):
    """What is known about a fault."""

    DETECTED = "detected"  # a vector makes it change an output that is read
    UNTESTABLE = "untestable"  # the solver has proved that no vector does
    ABORTED = "aborted"  # the search gave up, so it may be either


@dataclass(frozen=True, slots=True, kw_only=True)
class Tests:
    """The result of test generation.

    Attributes:
        vectors: The test vectors, as (vectors, input bits) bits.
        verdicts: The verdict on each fault, in the order in which the faults were given.
        vector_of: For each fault, the index of a vector that detects it, or -1. For a
            transition fault that is the capture vector, and the one before it is the launch vector.
        timed_out: Whether the time limit cut the search or the compaction short.
    """

    __test__ = False  # Its name would make pytest collect it.

    vectors: Bits
    verdicts: tuple[Verdict, ...]
    vector_of: NDArray[np.int64]
    timed_out: bool


def check_unclocked(netlist: Netlist) -> None:
    """Raise `OptionError` if a netlist has a clock, and so can only be tested in its scan view."""
    if netlist.flip_flops or netlist.clock is not None:
        raise OptionError(
            f"{netlist.unit} has flip-flops or latches, and tests are generated only for logic "
            "without a clock; give --scan to treat them as inputs and outputs"
        )


def _need_pairs(faults: Sequence[Fault]) -> bool:
    return bool(faults) and faults[0].model.has_memory


def _confirm(netlist: Netlist, faults: Sequence[Fault], tests: Tests, jobs: int) -> None:
    """Check with the extractor's simulator that each detected fault's own vector detects it."""
    engine = FastEngine(netlist)

    def check(work: tuple[list[Fault], Stimulus, dict[Fault, int]], _: Advance) -> None:
        batch, stimulus, lane_of = work
        (responses,) = engine.responses(batch, stimulus)
        group = np.arange(len(responses.first_fault) - 1)
        seen = np.zeros((len(group), responses.flips.shape[1]), np.uint64)
        flips = responses.flips
        has_flips = np.diff(responses.first_flip) > 0
        seen[has_flips] = np.bitwise_or.reduceat(flips, responses.first_flip[:-1][has_flips])
        word, bit = np.divmod([lane_of[fault] for fault in batch], 64)
        lanes = seen[group.repeat(np.diff(responses.first_fault)), word]
        lanes &= responses.active[np.arange(len(batch)), word]
        for index in np.flatnonzero(lanes >> bit.astype(np.uint64) & 1 == 0):
            raise CheckFailedError(
                f"the vector that was generated for {fault_id(netlist.name, batch[index])} does "
                "not detect it in simulation; this is a bug in stuckat, so please report it"
            )

    # The blocks overlap if a capture vector must be in the same one as its launch vector.
    overlap = int(_need_pairs(faults))
    block_of, lanes = np.divmod(tests.vector_of - overlap, BLOCK - overlap)
    for block, start in enumerate(range(0, len(tests.vectors) - overlap, BLOCK - overlap)):
        vectors = tests.vectors[start : start + BLOCK]
        stimulus = Stimulus([vectors], width=netlist.input_bits, origin="the generated vectors")
        members = np.flatnonzero(block_of == block).tolist()
        lane_of = {faults[index]: int(lanes[index]) + overlap for index in members}
        batches = engine.batches(list(lane_of), jobs)
        map_threads(check, [(batch, stimulus, lane_of) for batch in batches], lambda _: None, jobs)


class _Generator:
    """Finds tests in one netlist. `generate_tests` documents the arguments."""

    def __init__(
        self,
        netlist: Netlist,
        *,
        seed: int,
        jobs: int,
        conflicts: int,
        deadline: float,
        compact: bool,
    ) -> None:
        self.circuit = Circuit(netlist)
        self._unit, self._patterns = netlist.unit, Patterns(netlist, seed)
        self._seed, self._jobs, self._conflicts = seed, jobs, conflicts
        self._deadline, self._compact = deadline, compact

    def _search(self, sites: Sites[Indices], known: Iterable[Bits], title: str) -> Findings:
        with progress(f"{self._unit}: {title}", len(sites.node)) as advance:
            search = Search(self.circuit, sites, self._patterns, advance, self._deadline)
            search.try_vectors(known)
            search.try_random()
            search.solve(seed=self._seed, jobs=self._jobs, conflicts=self._conflicts)
        return search.findings()

    def _compacted(
        self,
        method: Callable[..., tuple[Bits, Indices]],
        sites: Sites[Indices],
        vectors: Bits,
        vector_of: Indices,
        detected: int,
    ) -> tuple[Bits, Indices]:
        detector, patterns = Detector(self.circuit, sites), self._patterns
        with progress(f"{self._unit}: compacting", detected) as advance:
            return method(
                detector, patterns, vectors, vector_of, advance=advance, deadline=self._deadline
            )

    def single_vectors(self, sites: Sites[Indices], known: Stimulus | None) -> Findings:
        """Find one vector for each fault. The faults must be sorted by their stems."""
        vectors, vector_of, untestable = self._search(sites, _chunks(known), "generating tests")
        if self._compact and (detected := int((vector_of >= 0).sum())):
            vectors, vector_of = self._compacted(compacted, sites, vectors, vector_of, detected)
        return Findings(vectors, vector_of, untestable)

    def free_pairs(
        self, captures: Sites[Indices], launches: Sites[Indices], known: Stimulus | None
    ) -> Findings:
        """Find a capture vector and, apart from it, a launch vector for each fault."""
        vectors, capture_of, untestable = self._search(captures, _chunks(known), "generating tests")
        # Nearly every fault is launched by the capture vector of its site's other fault.
        left, at_hand = np.flatnonzero(~untestable), itertools.chain([vectors], _chunks(known))
        found = self._search(launches.take(left), at_hand, "finding launch vectors")
        untestable[left] = found.untestable
        launch_of = np.full(len(capture_of), -1)
        launch_of[left] = np.where(found.vector_of < 0, -1, len(vectors) + found.vector_of)
        capture_of[launch_of < 0] = -1
        vectors = np.concatenate([vectors, found.vectors])
        if not self._compact or not (detected := int((capture_of >= 0).sum())):
            return Findings(*as_pairs(vectors, launch_of, capture_of), untestable)
        both = Sites(*map(np.concatenate, zip(captures, launches, strict=True)))
        vector_of = np.concatenate([capture_of, launch_of])
        return Findings(*self._compacted(chained, both, vectors, vector_of, detected), untestable)


def _chunks(stimulus: Stimulus | None) -> Iterable[Bits]:
    return () if stimulus is None else stimulus.chunks()


def generate_tests(
    netlist: Netlist,
    faults: Sequence[Fault],
    *,
    seed: int,
    jobs: int,
    conflicts: int = DEFAULT_CONFLICTS,
    time_limit: float | None = None,
    compact: bool = True,
    known: Stimulus | None = None,
    launch_on_capture: bool = False,
) -> Tests:
    """Find a vector that detects each fault, or prove that there is none.

    A transition fault needs two vectors in a row, so for those the order of the vectors matters.
    Data that a valid flag qualifies detects a fault only while the flag is active.

    Args:
        netlist: A netlist without flip-flops. For a clocked one, see `scan.py`.
        faults: Any of its faults of one model, collapsed or not. None of them may have a cycle.
        seed: Chooses the random vectors. Unless the time limit is reached, the result depends only
            on the seed and the solver's version, and not on `jobs` or the machine's speed.
        jobs: How many cores to use.
        conflicts: A fault is aborted when one call of the solver on it reaches this many conflicts.
        time_limit: After this many seconds the search stops, and the faults left are aborted.
        compact: Whether to spend time on making the vectors few.
        known: Vectors to try first, whatever the time limit. Launch-on-capture does not use them.
        launch_on_capture: Whether the state in a transition fault's capture vector must be the one
            that its launch vector leaves. `netlist` must then be the scan view of a netlist with
            plain flip-flops. The vectors are then whole pairs, as they are without `compact`.

    Raises:
        OptionError: The netlist has flip-flops.
        ToolError: The solver is needed, and is not installed.
    """
    check_unclocked(netlist)
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    netlist, faults = with_unread_data_cleared(netlist, faults)
    frames = Frames(netlist) if launch_on_capture and _need_pairs(faults) else None
    generator = _Generator(
        frames.netlist if frames else netlist,
        seed=seed,
        jobs=jobs,
        conflicts=conflicts,
        deadline=deadline,
        compact=compact,
    )
    circuit = generator.circuit
    sites = circuit.sites(frames.in_second(faults) if frames else faults)
    order = np.argsort(circuit.nodes.stem[sites.node], kind="stable")
    if frames:
        nets, values = launch_conditions(netlist, faults)
        sites = sites._replace(launched=circuit.literals(frames.first[nets], values))
        vectors, vector_of, untestable = generator.single_vectors(sites.take(order), None)
        vectors, vector_of = frames.split(vectors, vector_of)
    elif _need_pairs(faults):
        launches = circuit.goals(circuit.literals(*launch_conditions(netlist, faults))[order])
        vectors, vector_of, untestable = generator.free_pairs(sites.take(order), launches, known)
    else:
        vectors, vector_of, untestable = generator.single_vectors(sites.take(order), known)
    timed_out = time.monotonic() >= deadline
    given_order: Indices = np.argsort(order)
    vector_of, untestable = vector_of[given_order], untestable[given_order]
    verdicts = tuple(
        Verdict.DETECTED if vector >= 0 else Verdict.UNTESTABLE if proved else Verdict.ABORTED
        for vector, proved in zip(vector_of.tolist(), untestable.tolist(), strict=True)
    )
    tests = Tests(vectors=vectors, verdicts=verdicts, vector_of=vector_of, timed_out=timed_out)
    _confirm(netlist, faults, tests, jobs)
    return tests
