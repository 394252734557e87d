"""Dot products through straight-line code: a lane is one output, and a step adds some products.

The code's inputs are | numbers of A | as many of B | the sum | valid | first |, and its outputs are
the next sum. The 64 lanes of a word are 8 lines of A by 8 of B, so only 64 lines of each are turned
into bits for 512 lanes, and two instructions spread those over a row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.compiler import Kernel
from stuckat.gates.exact.straight import WORDS, Program, StraightCode
from stuckat.gates.exact.tiling import SIDE, Indices
from stuckat.gates.jit import Array, Flow, Value
from stuckat.gates.machine import new_rows
from stuckat.gates.transpose import transpose_square

Patterns = NDArray[np.unsignedinteger[Any]]

LINE_BYTES = 8 * WORDS  # a line's length in memory must be a multiple of this

_SQUARE = 64  # rows: 512 bits of each of 64 lines
_ALL = 2**64 - 1


class _Job(NamedTuple):
    programs: Any  # (programs, pieces): addresses, or 0
    program_count: Any
    pieces: Any
    groups: Any  # (passes, 2, WORDS): for each word, its group of lines in A, and in B
    passes: Any
    a: Any  # (lines, line_rows) rows
    b: Any
    line_rows: Any
    steps: Any
    products: Any  # in a step
    number_bits: Any
    segment_steps: Any  # those that one square for each product feeds
    segments: Any
    sum_bits: Any
    idle: Any  # steps before and after, with zeros as operands and without valid
    scratch: Any  # for each thread: its squares, then the code's rows
    scratch_rows: Any
    counters: Any  # of the threads that have begun, and the tasks taken
    sums: Any  # (programs, passes, 64, WORDS)


def _gather(flow: Flow, job: _Job, groups: Array, segment: Value, squares: Array) -> None:
    """Turn a segment of 64 lines of each operand into words that hold one bit of every line."""
    start = segment * job.products
    left = job.line_rows - start
    with flow.each(2) as side, flow.each((left > job.products).choose(job.products, left)) as part:
        square = squares + (side * job.products + part) * _SQUARE
        source = job.a.either(side.equals(0), job.b).vectors(WORDS) + (start + part)
        with flow.each(_SQUARE) as line:
            number = groups[side * WORDS + (line >> 3)] * SIDE + (line & SIDE - 1)
            square[line] = source[number * job.line_rows]
        transpose_square(flow, square, 1)


def _load(flow: Flow, job: _Job, squares: Array, step: Value, rows: Array) -> None:
    planes = job.products * job.number_bits
    with flow.each(planes) as plane:
        bit = step * planes + plane
        at = (bit & ~511 & _ALL) + (bit & 63) * WORDS + (bit >> 6 & WORDS - 1)
        rows[plane] = squares.words()[at].bits_as_bytes()
        rows[planes + plane] = (squares + job.products * _SQUARE).words()[at].bytes_as_words()


@Kernel
def _run(flow: Flow, job: _Job) -> None:
    squares = job.scratch.vectors(WORDS) + job.counters.take_a_number() * job.scratch_rows
    rows = squares + job.products * 2 * _SQUARE
    operand_rows = job.products * job.number_bits * 2
    total = rows + operand_rows
    controls = total + job.sum_bits

    def step(program: Array, valid: int, first: Value) -> None:
        controls[0], controls[1] = flow.word(valid).broadcast(WORDS), first.broadcast(WORDS)
        with flow.each(job.pieces) as piece, flow.when(program[piece] > 0):
            flow.call(program[piece], rows)
        with flow.each(job.sum_bits) as bit:
            total[bit] = controls[bit + 2]

    def clear(count: Value) -> None:
        with flow.each(count) as row:
            rows[row] = 0

    def idle(program: Array) -> None:
        with flow.each(job.idle):
            clear(operand_rows)
            step(program, 0, flow.word(0))

    with flow.each_shared(job.counters + 1, job.passes * job.program_count) as task:
        program = job.programs + task // job.passes * job.pieces
        groups = job.groups + task % job.passes * (2 * WORDS)
        clear(operand_rows + job.sum_bits)
        idle(program)
        with flow.each(job.segments) as segment:
            _gather(flow, job, groups, segment, squares)
            done = segment * job.segment_steps
            left = job.steps - done
            with flow.each((left > job.segment_steps).choose(job.segment_steps, left)) as at:
                _load(flow, job, squares, at, rows)
                step(program, _ALL, (done + at).equals(0).choose(_ALL, 0))
        idle(program)
        sums = job.sums.vectors(WORDS) + task * _SQUARE
        with flow.each(job.sum_bits) as bit:
            sums[bit] = total[bit]
        transpose_square(flow, sums, 1)


class Chains(NamedTuple):
    code: StraightCode
    products: int  # in a step
    sum_bits: int
    idle: int

    def sums(
        self,
        programs: Sequence[Program],
        operands: tuple[Patterns, Patterns],
        length: int,
        blocks: Indices,
        threads: int,
    ) -> NDArray[np.uint32]:
        """Sum `length` products from zero, for each program: (programs, blocks * SIDE * SIDE).

        The operands are lines, with zeros after `length` up to a whole step and LINE_BYTES.
        """
        a, b = operands
        steps, passes = -(-length // self.products), -(-len(blocks) // WORDS)
        assert a.dtype == b.dtype
        assert a.shape[1] == b.shape[1] >= steps * self.products
        assert a.strides[0] % LINE_BYTES == 0
        assert (blocks.max(axis=0) < (len(a) // SIDE, len(b) // SIDE)).all()
        groups = np.zeros((passes * WORDS, 2), np.int64)
        groups[: len(blocks)] = blocks
        table = np.zeros((len(programs), max(len(each.pieces) for each in programs)), np.uint64)
        for row, program in zip(table, programs, strict=True):
            row[: len(program.pieces)] = program.pieces
        threads = min(threads, passes * len(programs))
        scratch = new_rows(threads, 2 * self.products * _SQUARE + self.code.rows, words=WORDS)
        sums = np.zeros((len(programs), passes, _SQUARE, WORDS), np.uint64)
        segment_steps = LINE_BYTES // a.itemsize
        job = _Job(
            programs=table,
            program_count=len(programs),
            pieces=table.shape[1],
            groups=groups.reshape(passes, WORDS, 2).swapaxes(1, 2).copy(),
            passes=passes,
            a=a.view(np.uint64),
            b=b.view(np.uint64),
            line_rows=a.strides[0] // LINE_BYTES,
            steps=steps,
            products=self.products,
            number_bits=8 * a.itemsize,
            segment_steps=segment_steps,
            segments=-(-steps // segment_steps),
            sum_bits=self.sum_bits,
            idle=self.idle,
            scratch=scratch,
            scratch_rows=scratch.shape[1],
            counters=np.zeros(2, np.uint64),
            sums=sums,
        )
        _run.on_threads(threads, job)
        by_word = sums.swapaxes(2, 3).astype(np.uint32, order="C")
        return by_word.reshape(len(programs), -1)[:, : len(blocks) * SIDE * SIDE]
