"""`generate_tests`: a verdict for every fault, and vectors that detect all the testable ones."""

import enum
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.workers.parallel import Advance, map_threads
from stuckat.core.workers.progress import progress
from stuckat.gates.atpg.circuit import Circuit, Indices, Sites
from stuckat.gates.atpg.compaction import compacted
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.atpg.patterns import Patterns
from stuckat.gates.atpg.reading import with_unread_data_cleared
from stuckat.gates.atpg.search import Search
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
        vector_of: For each fault, the index of a vector that detects it, or -1.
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

    block_of, lanes = np.divmod(tests.vector_of, BLOCK)
    for block, start in enumerate(range(0, len(tests.vectors), BLOCK)):
        vectors = tests.vectors[start : start + BLOCK]
        stimulus = Stimulus([vectors], width=netlist.input_bits, origin="the generated vectors")
        members = np.flatnonzero(block_of == block).tolist()
        lane_of = {faults[index]: int(lanes[index]) for index in members}
        batches = engine.batches(list(lane_of), jobs)
        map_threads(check, [(batch, stimulus, lane_of) for batch in batches], lambda _: None, jobs)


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
) -> Tests:
    """Find a vector that detects each fault, or prove that there is none.

    Data that a valid flag qualifies detects a fault only while the flag is active.

    Args:
        netlist: A netlist without flip-flops. For a clocked one, see `scan.py`.
        faults: Any of its faults, collapsed or not.
        seed: Chooses the random vectors. Unless the time limit is reached, the result depends only
            on the seed and the solver's version, and not on `jobs` or the machine's speed.
        jobs: How many cores to use.
        conflicts: A fault is aborted when one call of the solver on it reaches this many conflicts.
        time_limit: After this many seconds the search stops, and the faults left are aborted.
        compact: Whether to spend time on making the vectors few.
        known: Vectors to try first.

    Raises:
        OptionError: The netlist has flip-flops.
        ToolError: The solver is needed, and is not installed.
    """
    check_unclocked(netlist)
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    netlist, faults = with_unread_data_cleared(netlist, faults)
    circuit = Circuit(netlist)
    sites = circuit.sites(faults)
    order = np.argsort(circuit.nodes.stem[sites.node], kind="stable")
    sites = Sites(*(field[order] for field in sites))
    patterns = Patterns(netlist, seed)
    with progress(f"{netlist.unit}: generating tests", len(faults)) as advance:
        search = Search(circuit, sites, patterns, advance, deadline)
        if known is not None:
            search.try_vectors(known.chunks())
        search.try_random()
        search.solve(seed=seed, jobs=jobs, conflicts=conflicts)
    vectors = np.array(search.vectors, np.uint8).reshape(-1, netlist.input_bits)
    vector_of = search.vector_of
    if compact and len(vectors):
        with progress(f"{netlist.unit}: compacting", int((vector_of >= 0).sum())) as advance:
            vectors, vector_of = compacted(
                search.detector, patterns, vectors, vector_of, advance=advance, deadline=deadline
            )
    timed_out = time.monotonic() >= deadline
    given_order: Indices = np.argsort(order)
    vector_of, untestable = vector_of[given_order], search.untestable[given_order]
    verdicts = tuple(
        Verdict.DETECTED if vector >= 0 else Verdict.UNTESTABLE if proved else Verdict.ABORTED
        for vector, proved in zip(vector_of.tolist(), untestable.tolist(), strict=True)
    )
    tests = Tests(vectors=vectors, verdicts=verdicts, vector_of=vector_of, timed_out=timed_out)
    _confirm(netlist, faults, tests, jobs)
    return tests
