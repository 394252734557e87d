"""The bit-parallel machine that all fast simulation runs on.

Its memory is an array of planes, called rows. A program is a table of steps, each
`(target row, left row, right row, truth table)`, where bit `2 * left + right` of the truth table
is the result.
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
from stuckat.gates.simulate.bits import WORDS, Words

Step = tuple[int, int, int, int]
Program = NDArray[np.int32]  # (steps, 4)

ZERO, ONE, COPY, NOT = 0b0000, 0b1111, 0b1100, 0b0011  # these read at most the left row
AND, OR, XOR, AND_NOT = 0b1000, 0b1110, 0b0110, 0b0100

# How a kind of gate combines its pins, and what then inverts the result.
_OPERATIONS = {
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
    """Compute one gate into row `target`, which must not be one of the rows in `pins`."""
    if kind == "input":
        return []
    truth, invert = _OPERATIONS[kind]
    left, *others = pins or [target]
    steps = []
    for right in others[:-1]:  # a wide gate accumulates in its own row
        steps.append((target, left, right, truth))
        left = target
    return [*steps, (target, left, others[-1] if others else left, truth ^ invert)]


def as_program(steps: Sequence[Step]) -> Program:
    return np.array(steps, dtype=np.int32).reshape(-1, 4)


def reuse_rows(netlist: Netlist) -> NDArray[np.int32]:
    """Give each net a row, handing a row on once its net's last reader has run.

    A few hundred rows then serve thousands of gates, and stay in the CPU's cache. The choice
    holds for any subset of the gates, run in order. Input bit `n` keeps row `n`, and the
    nets that outputs and flip-flops read keep theirs to the end.
    """
    rows = list(range(netlist.input_bits))
    stored = (netlist.fanin[flip_flop][0] for flip_flop in netlist.flip_flops)
    kept = {*rows, *netlist.output_nets, *stored}
    free: list[int] = []
    used = len(rows)
    for gate in range(netlist.input_bits, len(netlist)):
        if not free:
            free.append(used)
            used += 1
        rows.append(free.pop())
        for net in dict.fromkeys(netlist.fanin[gate]):
            if netlist.readers[net][-1][0] == gate and net not in kept:
                free.append(rows[net])
    return np.array(rows, dtype=np.int32)


def new_rows(*shape: int, words: int = WORDS) -> Words:
    """Give zeroed planes, `(*shape, words)`, that start on a cache line."""
    size = math.prod(shape) * words
    raw = np.zeros(size + 8, np.uint64)
    start = -raw.ctypes.data % 64 // 8
    return raw[start : start + size].reshape(*shape, words)


def _apply(truth: int, left: Value, right: Value) -> Value:
    """Spell a truth table out, for LLVM to simplify."""
    cases = (~left & ~right, ~left & right, left & ~right, left & right)
    chosen = (case for bit, case in enumerate(cases) if truth >> bit & 1)
    return functools.reduce(operator.or_, chosen, left & 0)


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
    *,
    words: int,
) -> None:
    rows = memory.vectors(words)
    with flow.each(passes) as turn:
        with flow.each(input_rows) as row:
            rows[row] = inputs.vectors(words)[turn * input_rows + row]
        with flow.each(steps) as index:
            step = program + index * 4
            target, left, right = ((memory + step[at] * words).vectors(8) for at in range(3))
            for truth in flow.cases(step[3], range(16)):
                for part in range(words // 8):
                    target[part] = _apply(truth, left[part], right[part])
        with flow.each(output_count) as index:
            outputs.vectors(words)[turn * output_count + index] = rows[output_rows[index]]


class Machine:
    """A program with its memory, for one thread. Rows keep their values between passes."""

    def __init__(
        self, program: Program, rows: int, outputs: Sequence[int] = (), words: int = WORDS
    ) -> None:
        self.memory = new_rows(rows, words=words)
        self.program = np.ascontiguousarray(program, dtype=np.int32)
        self._outputs = np.array(outputs, dtype=np.int32)
        assert max(self.program[:, :3].max(initial=0), self._outputs.max(initial=0)) < rows

    def run(self, inputs: Words, outputs: Words | None = None) -> Words:
        """For each of `inputs`, (passes, rows, words): load the first rows, and run the program.

        Returns the output rows after each pass, (passes, outputs, words), in `outputs` if given.
        """
        passes, input_rows, words = inputs.shape
        if outputs is None:
            outputs = new_rows(passes, len(self._outputs), words=words)
        assert input_rows <= len(self.memory)
        assert words == self.memory.shape[1]
        assert outputs.shape == (passes, len(self._outputs), words)
        _run(
            *(self.program, len(self.program), self.memory),
            *(passes, inputs, input_rows),
            *(outputs, self._outputs, len(self._outputs)),
            words=words,
        )
        return outputs
