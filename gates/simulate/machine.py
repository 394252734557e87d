"""The bit-parallel interpreter on which all fast simulation runs.

The machine's memory is an array of *rows*, each of which holds one signal as a *plane*: a string
of bits, each of which (a *lane*) belongs to a separate simulation (see `bits.py`).

A *program* is a table of *steps*, each `(target row, left row, right row, truth table)`. A step
computes one two-input function in every lane: where the two rows hold the bits `l` and `r`, the
target gets bit `2 * l + r` of the truth table. `lanes.py`, `cones.py` and `steps.py` write
programs for netlists and their faults.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import ALL_LANES, WORDS, Words

Step = tuple[int, int, int, int]
Program = NDArray[np.int32]  # (steps, 4)

# Truth tables. The first four ignore the right row, and AND_NOT is `left & ~right`.
ZERO, ONE, COPY, NOT = 0b0000, 0b1111, 0b1100, 0b0011
AND, OR, XOR, AND_NOT = 0b1000, 0b1110, 0b0110, 0b0100

# Every truth table is an XOR of some of the terms 1, `right`, `left` and `left & right`. For each
# table, these four words are all ones if it has that term, and 0 if not.
TERMS = ALL_LANES * np.array(
    [
        [(truth & cases).bit_count() % 2 for cases in (0b0001, 0b0011, 0b0101, 0b1111)]
        for truth in range(16)
    ],
    np.uint64,
)

# For each kind of gate: the truth table that combines its pins, and then ONE if the gate inverts
# its result, or 0 if not. The second value is XORed into the truth table of the gate's last step.
OPERATIONS = {
    "zero": (ZERO, 0),
    "one": (ONE, 0),
    "buf": (COPY, 0),
    "not": (COPY, ONE),
    "and": (AND, 0),
    "nand": (AND, ONE),
    "or": (OR, 0),
    "nor": (OR, ONE),
    "xor": (XOR, 0),
    "xnor": (XOR, ONE),
}


def gate_steps(kind: str, target: int, pins: Sequence[int]) -> list[Step]:
    """Write the steps that compute one gate.

    Args:
        kind: The gate's kind, as a `Netlist` names it. An input takes no steps.
        target: The row for the result, which must not be one of `pins`.
        pins: The rows that hold the values on the gate's pins.
    """
    if kind == "input":
        return []
    truth, invert = OPERATIONS[kind]
    left, *others = pins or [target]
    steps = []
    for right in others[:-1]:  # A gate with more than two pins accumulates in its target.
        steps.append((target, left, right, truth))
        left = target
    return [*steps, (target, left, others[-1] if others else left, truth ^ invert)]


def as_program(steps: Sequence[Step]) -> Program:
    """Pack steps into the (steps, 4) table that a machine runs."""
    return np.array(steps, dtype=np.int32).reshape(-1, 4)


def reuse_rows(netlist: Netlist) -> NDArray[np.int32]:
    """Assign a row to each net, and reuse a row once the last reader of its net has run.

    A few hundred rows then serve thousands of gates, and stay in the CPU's cache. The assignment
    is also valid for any subset of the gates, run in order. Input bit `n` always has row `n`, and
    a row is never reused if an output reads it. The netlist must have no clock.
    """
    rows = list(range(netlist.input_bits))
    never_freed = {*rows, *netlist.output_nets}
    free: list[int] = []
    used = len(rows)
    for gate in range(netlist.input_bits, len(netlist)):
        if not free:
            free.append(used)
            used += 1
        rows.append(free.pop())
        for net in dict.fromkeys(netlist.fanin[gate]):
            if netlist.readers[net][-1][0] == gate and net not in never_freed:
                free.append(rows[net])
    return np.array(rows, dtype=np.int32)


def new_rows(*shape: int, words: int = WORDS) -> Words:
    """Allocate zeroed planes of the shape `(*shape, words)`, starting on a 64-byte cache line."""
    size = math.prod(shape) * words
    raw = np.zeros(size + 8, np.uint64)
    start = -raw.ctypes.data % 64 // 8
    return raw[start : start + size].reshape(*shape, words)


def _apply(truth: int, left: Value, right: Value) -> Value:
    """Compute a truth table as an OR of its minterms, which LLVM then simplifies."""
    minterms = (~left & ~right, ~left & right, left & ~right, left & right)
    chosen = (minterm for bit, minterm in enumerate(minterms) if truth >> bit & 1)
    return functools.reduce(operator.or_, chosen, left & 0)


def _switch_step(flow: Flow, step: Array, memory: Array, words: int) -> None:
    """Emit kernel code that runs one step, by a switch to the code for its own truth table."""
    target, left, right = ((memory + step[field] * words).vectors(8) for field in range(3))
    for truth in flow.cases(step[3], range(16)):
        for part in range(words // 8):
            target[part] = _apply(truth, left[part], right[part])


def polynomial(terms: Sequence[Value], left: Value, right: Value) -> Value:
    """Compute the function of two vectors that has these four terms, in the order of `TERMS`."""
    return (terms[0] ^ right & terms[1]) ^ left & (terms[2] ^ right & terms[3])


def run_step(step: Array, memory: Array, terms: Array, words: int) -> None:
    """Emit kernel code that runs one step on rows of `words` words, without a branch.

    A switch on the truth table is often mispredicted, which costs more than all the logic of a
    narrow row. `terms` is the table `TERMS`.
    """
    size = min(words, 8)
    target, left, right = ((memory + step[field] * words).vectors(size) for field in range(3))
    factors = [terms[step[3] * 4 + term].broadcast(size) for term in range(4)]
    for part in range(words // size):
        target[part] = polynomial(factors, left[part], right[part])


@Kernel
def _run(
    flow: Flow,
    program: Array,
    steps: Value,
    memory: Array,
    passes: Value,
    inputs: Array,
    input_rows: Value,
    outputs: Array,
    output_rows: Array,
    output_count: Value,
    terms: Array,
    *,
    words: int,
) -> None:
    """Run the passes of `Machine.run`."""
    rows = memory.vectors(words)
    with flow.each(passes) as pass_number:
        with flow.each(input_rows) as row:
            rows[row] = inputs.vectors(words)[pass_number * input_rows + row]
        with flow.each(steps) as index:
            step = program + index * 4
            if words < WORDS:
                run_step(step, memory, terms, words)
            else:
                _switch_step(flow, step, memory, words)
        with flow.each(output_count) as index:
            outputs.vectors(words)[pass_number * output_count + index] = rows[output_rows[index]]


class Machine:
    """A program and its memory, for use by one thread. Rows keep their values between passes.

    Args:
        program: The (steps, 4) table of steps.
        rows: How many rows of memory to allocate.
        outputs: The rows that `run` returns.
        words: The words in a row: 1, or a multiple of 8.

    Attributes:
        memory: The (rows, words) planes, which start as zeros. Callers may read and write them.
        program: The table of steps.
    """

    def __init__(
        self,
        program: Program,
        rows: int,
        outputs: Sequence[int] | NDArray[np.int64] = (),
        words: int = WORDS,
    ) -> None:
        self.memory = new_rows(rows, words=words)
        self.program = np.ascontiguousarray(program, dtype=np.int32)
        self._outputs = np.array(outputs, dtype=np.int32)
        assert max(self.program[:, :3].max(initial=0), self._outputs.max(initial=0)) < rows

    def run(self, inputs: Words, outputs: Words | None = None) -> Words:
        """Run the program once for each set of inputs.

        Args:
            inputs: (passes, input rows, words) planes. Each pass first copies its planes into the
                first rows of memory.
            outputs: An array to write the result into, or None for a new one.

        Returns:
            The output rows after each pass, (passes, outputs, words).
        """
        passes, input_rows, words = inputs.shape
        if outputs is None:
            outputs = new_rows(passes, len(self._outputs), words=words)
        assert input_rows <= len(self.memory)
        assert words == self.memory.shape[1]
        assert outputs.shape == (passes, len(self._outputs), words)
        _run(
            self.program,
            len(self.program),
            self.memory,
            passes,
            inputs,
            input_rows,
            outputs,
            self._outputs,
            len(self._outputs),
            TERMS,
            words=words,
        )
        return outputs
