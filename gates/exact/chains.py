"""Dot products through straight-line code: a lane is one output, and a step adds some products.

The code's inputs are | numbers of A | as many of B | the sum | valid | first |, and its outputs are
the next sum. The 64 lanes of a word are 8 lines of A by 8 of B, so only 64 lines of each are turned
into bits for 512 lanes, and two instructions spread those over a row.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.straight import WORDS, Program, StraightCode
from stuckat.gates.exact.tiling import SIDE, Indices
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.transpose import transpose_square

Patterns = NDArray[np.unsignedinteger[Any]]

LINE_BYTES = 8 * WORDS  # a line's length in memory must be a multiple of this

_SQUARE = 64  # rows: 512 bits of each of 64 lines
_ALL = 2**64 - 1


class _Job(NamedTuple):
    programs: Any  # each one's count of pieces, then their addresses
    program_count: Any
    blocks: Any
    block_count: Any
    a: Any  # (lines, line_rows) rows
    b: Any
    line_rows: Any
    steps: Any
    products: Any  # in a step
    number_bits: Any
    sum_bits: Any
    idle: Any  # steps before and after, with zeros as operands and without valid
    holds: Any  # a further idle step comes right after the last product, with its operands
    scratch: Any  # a row of counters; then for each thread, its squares and the code's rows
    scratch_rows: Any
    sums: Any  # (programs, blocks, 64)
    has_starts: Any  # `sums` holds what each lane starts from, which is otherwise zero


def _gather(flow: Flow, job: _Job, first: Value, segment: Value, squares: Array) -> None:
    """Turn a segment of 64 lines of each operand into words that hold one bit of every line."""
    start = segment * job.products
    with flow.each(2) as side, flow.each((job.line_rows - start).at_most(job.products)) as part:
        square = squares + (side * job.products + part) * _SQUARE
        source = job.a.either(side.equals(0), job.b).vectors(WORDS) + (start + part)
        with flow.each(_SQUARE) as line:
            block = (first + (line >> 3)).at_most(job.block_count - 1)
            number = job.blocks[block * 2 + side] * SIDE + (line & SIDE - 1)
            square[line] = source[number * job.line_rows]
        transpose_square(flow, square, 1)


def _load(flow: Flow, job: _Job, squares: Array, step: Value, rows: Array) -> None:
    planes = job.products * job.number_bits
    with flow.each(planes >> 3) as byte:
        bit = step * planes + byte * 8
        a = squares.words() + ((bit >> 9 << 9) + (bit & 63) * WORDS + (bit >> 6 & WORDS - 1))
        b = a + job.products * (_SQUARE * WORDS)
        for at in range(8):
            rows[byte * 8 + at] = a[at * WORDS].bits_as_bytes()
            rows[byte * 8 + at + planes] = b[at * WORDS].bytes_as_words()


@Kernel
def _run(flow: Flow, job: _Job) -> None:
    squares = job.scratch.vectors(WORDS) + (job.scratch.take_a_number() * job.scratch_rows + 1)
    rows = squares + job.products * 2 * _SQUARE
    operand_rows = job.products * job.number_bits * 2
    total = rows + operand_rows
    controls = total + job.sum_bits
    passes, in_a_segment = (job.block_count + WORDS - 1) >> 3, flow.word(512) // job.number_bits

    def step(program: Array, valid: int, first: Value) -> None:
        controls[0], controls[1] = flow.word(valid).broadcast(WORDS), first.broadcast(WORDS)
        with flow.each(program[0]) as piece:
            flow.call(program[piece + 1], rows)
        with flow.each(job.sum_bits) as bit:
            total[bit] = controls[bit + 2]

    def clear(count: Value) -> None:
        with flow.each(count) as row:
            rows[row] = 0

    def idle(program: Array) -> None:
        with flow.each(job.idle):
            clear(operand_rows)
            step(program, 0, flow.word(0))

    with flow.each_shared(job.scratch + 1, passes * job.program_count) as task:
        program = job.programs + (task >= passes).choose(job.programs[0] + 1, 0)
        first = task % passes * WORDS
        sums = job.sums + (task // passes * job.block_count + first) * 64
        words = (job.block_count - first).at_most(WORDS)
        clear(operand_rows + job.sum_bits)
        with flow.when(job.has_starts > 0):
            with flow.each(words) as word, flow.each(64) as lane:
                squares.words()[lane * WORDS + word] = sums[word * 64 + lane]
            transpose_square(flow, squares, 1)
            with flow.each(job.sum_bits) as bit:
                total[bit] = squares[bit]
        idle(program)
        with flow.each((job.steps + in_a_segment - 1) // in_a_segment) as segment:
            _gather(flow, job, first, segment, squares)
            done = segment * in_a_segment
            with flow.each((job.steps - done).at_most(in_a_segment)) as at:
                _load(flow, job, squares, at, rows)
                step(program, _ALL, (done + at).equals(0).choose(_ALL, 0))
        with flow.when(job.holds > 0):
            step(program, 0, flow.word(0))
        idle(program)
        with flow.each(_SQUARE) as bit:
            squares[bit] = 0
            with flow.when(job.sum_bits > bit):
                squares[bit] = total[bit]
        transpose_square(flow, squares, 1)
        with flow.each(words) as word, flow.each(64) as lane:
            sums[word * 64 + lane] = squares.words()[lane * WORDS + word]


class _Scratch(threading.local):
    """Fresh memory would cost more in page faults than a small matmul takes."""

    def __init__(self) -> None:
        self.rows = new_rows(0, words=WORDS)


_scratch = _Scratch()


class Chains(NamedTuple):
    code: StraightCode
    products: int  # in a step
    sum_bits: int
    idle: int
    holds: bool = False  # the last operands stay on the inputs for one step without valid

    def sums(
        self,
        programs: Sequence[Program],
        operands: tuple[Patterns, Patterns],
        length: int,
        blocks: Indices,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
    ) -> NDArray[np.uint32]:
        """Sum `length` products in one or two programs: (programs, blocks * 64).

        The operands are a tiling's padded lines, with zeros after `length` up to a whole step and
        LINE_BYTES. The accumulators begin at zero, or at the (blocks * 64) patterns of `starts`.
        """
        a, b = operands
        steps = -(-length // self.products)
        assert a.strides == b.strides
        assert a.shape[1] >= steps * self.products
        assert a.strides[0] % LINE_BYTES == 0
        threads = min(threads, -(-len(blocks) // WORDS) * len(programs))
        rows = 2 * self.products * _SQUARE + self.code.rows
        if len(_scratch.rows) <= threads * rows:
            _scratch.rows = new_rows(threads * rows + 1, words=WORDS)
        _scratch.rows[0] = 0
        sums = np.empty((len(programs), len(blocks) * SIDE * SIDE), np.uint32)
        if starts is not None:
            sums[:] = starts
        table = [word for each in programs for word in (len(each.pieces), *each.pieces)]
        job = _Job(
            programs=np.array(table, np.uint64),
            program_count=len(programs),
            blocks=blocks,
            block_count=len(blocks),
            a=a,
            b=b,
            line_rows=a.strides[0] // LINE_BYTES,
            steps=steps,
            products=self.products,
            number_bits=8 * a.itemsize,
            sum_bits=self.sum_bits,
            idle=self.idle,
            holds=self.holds,
            scratch=_scratch.rows,
            scratch_rows=rows,
            sums=sums,
            has_starts=starts is not None,
        )
        _run.on_threads(threads, job)
        return sums
