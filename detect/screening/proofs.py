"""Settle the faults that the chosen vectors leave: find each a vector, or prove that it has none.

A vector is the pair of operands of one dot product, which a unit sums in several steps. The test
generator is asked for a single step in which a fault changes the sum (see `step_logic.py`).

- If there is none, then by induction the fault changes no vector's sum.
- If there is one, it is put into the middle of a vector. The products before it build the old sum
  that it needs, and those after it bring the error out. Simulation decides whether that worked.

A fault for which neither succeeds is *undecided*.

In any one step, a transition fault either does nothing or acts as a stuck-at fault at its site. So
the generator is asked about that stuck-at fault, and a proof for it holds for the transition fault.
The step before is left to chance, so more transition faults stay undecided.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stuckat.core.workers.progress import without_progress
from stuckat.detect.screening.candidates import vectors_around
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.selection import exposure, fewest_that_expose
from stuckat.detect.screening.step_logic import Steps, constrained_step
from stuckat.detect.screening.vectors import Marks, Vectors
from stuckat.gates.atpg.generation import Verdict, generate_tests
from stuckat.gates.netlist.fault_models import FAULT_TYPES, STUCK_AT
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import Bits, to_words

_CONFLICTS = 20_000  # the solver's limit for each fault in each round
# Each round draws new steps for the faults that are left.
_ROUNDS: tuple[Steps, ...] = ("any_nan", "one_nan", "simple", "simple", "simple", "simple")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settlement:
    """What became of some faults. Those that are neither `shown` nor `proved` are undecided.

    Attributes:
        vectors: New vectors.
        shown: Marks the faults that one of them exposes.
        proved: Marks the faults that no vector can expose.
    """

    vectors: Vectors
    shown: Marks
    proved: Marks


def _vectors_with(circuit: Circuit, steps: Bits) -> Vectors:
    """Build vectors around some steps, which are given as the input bits of a step's logic."""
    unit = circuit.arithmetic
    width, count = unit.operand.width, 2 * unit.products
    operands = to_words(steps[:, : count * width].reshape(-1, width)).reshape(-1, 2, unit.products)
    old_sums = to_words(steps[:, -unit.accumulator.width :])
    a, b = operands.astype(np.uint32).transpose(1, 0, 2)
    return vectors_around(circuit, a, b, old_sums.astype(np.uint32))


def _as_stuck_at(fault: Fault) -> Fault:
    """Return the stuck-at fault that a fault acts as, in the steps where it changes its site."""
    shows = FAULT_TYPES[fault.type].shows
    (value,) = {row[now] for row in shows for now in (0, 1) if row[now] != now}
    return fault._replace(type=STUCK_AT.types[value])


def settle(circuit: Circuit, faults: Sequence[Fault], *, is_ieee: bool) -> Settlement:
    """Seek a vector for each fault, or a proof that no vector of the usual length exposes it.

    Args:
        circuit: The unit.
        faults: Some of its faults.
        is_ieee: Whether the healthy unit is known to round its sums, and to treat NaNs and zeros,
            as ours do. If not, a proof must hold for every bit of the sum, whatever the old sum.

    Raises:
        ToolError: The SAT solver is not installed.
    """
    unit = circuit.arithmetic
    shown, proved = np.zeros((2, len(faults)), np.bool_)
    found = [Vectors.independent(*np.zeros((2, 0, unit.length), np.uint32))]
    for turn, steps in enumerate(_ROUNDS):
        left = np.flatnonzero(~shown & ~proved)
        open_faults, tried = [faults[index] for index in left.tolist()], []
        for step, local in circuit.steps(open_faults):
            # A fault that lies outside the step's logic cannot change a sum.
            proved[left[[row for row, fault in local.items() if fault is None]]] = True
            inside = {row: fault for row, fault in local.items() if fault}
            netlist, sought = step, list(map(_as_stuck_at, inside.values()))
            if turn or is_ieee:
                netlist, sought = constrained_step(step, unit, sought, steps)
            with without_progress():
                tests = generate_tests(
                    netlist, sought, seed=turn, jobs=1, conflicts=_CONFLICTS, compact=False
                )
            if turn == 0 or (is_ieee and steps != "simple"):
                proved[left[list(inside)]] = [v == Verdict.UNTESTABLE for v in tests.verdicts]
            tried.append(tests.vectors)
        if sum(map(len, tried)):
            pool = _vectors_with(circuit, np.vstack(tried))
            marks = exposure(circuit, open_faults, pool)
            shown[left] = marks.any(axis=1)
            found.append(pool.take(fewest_that_expose(marks)))
    assert not (shown & proved).any()
    return Settlement(vectors=Vectors.concatenate(found), shown=shown, proved=proved)
