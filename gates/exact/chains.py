"""Sum dot products through a unit's compiled gates, 512 dot products at a time.

The gates' code (see `straight_line.py`) works on *rows of memory* of 512 bits, each of which holds
one signal. Each bit position is a *lane*, and computes one output of a matmul. A *step* runs the
gates once and adds one or more products to each lane's sum, and a *chain* is the steps of a whole
dot product. `multiplier.py` and `systolic.py` supply the code. Its first rows of memory must be:

- the bits of one step's numbers from A, and then those of as many numbers from B;
- the bits of the sum so far;
- the control bit `valid`, which is 1 if this step's products are to be added;
- the control bit `first`, which is 1 in the step that starts a new sum;
- the bits of the next sum, which are the code's outputs.

A row of memory holds one bit of many numbers, so the operands must be transposed, and the layout of
the lanes makes that cheap. An *operand row* is a row of A or a column of B. The 64 lanes of a word
are one *block* (see `tiling.py`): the dot products of 8 rows of A with 8 columns of B. The 512
lanes are 8 blocks, and so read only 64 operand rows from each of A and B.

1. Those operand rows are read in *chunks* of 512 bits. One chunk of all 64 makes a *square*, which
   is transposed so that each word holds the same bit of every operand row.
2. If a step adds `p` products, then `p` consecutive chunks make a *segment*, which therefore holds
   a whole number of steps. A segment's squares are transposed together.
3. For each step, two instructions spread each transposed word over a row of memory. A's bits are
   repeated along each block's rows, and B's down its columns.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.straight_line import WORDS, Program, StraightCode
from stuckat.gates.exact.tiling import SIDE, Indices
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.transpose import transpose_square

Patterns = NDArray[np.unsignedinteger[Any]]

CHUNK_BYTES = 8 * WORDS  # the size of a chunk; each operand row is padded to a multiple of it

_SQUARE = 64  # the rows of memory that a square takes
_ALL_LANES = 2**64 - 1


class _Job(NamedTuple):
    """The kernel's arguments. The fields without a comment are as in `Chains`."""

    programs: Any  # for each program, how many functions it has, and then their addresses
    program_count: Any  # 1 or 2
    blocks: Any  # (block_count, 2), as in `Tiling`
    block_count: Any
    a: Any  # A's operand rows
    b: Any  # B's operand rows
    row_chunks: Any  # the chunks in an operand row
    steps: Any  # the steps in a chain, not counting idle ones
    products: Any
    number_bits: Any  # the bits in one number of an operand
    sum_bits: Any
    idle: Any
    holds_operands: Any
    # The first row of `scratch` has two shared counters, from which each thread draws its own
    # number and its tasks. Each thread then has `scratch_rows` rows: its squares, followed by the
    # memory of the compiled gates.
    scratch: Any
    scratch_rows: Any
    sums: Any  # receives the (programs, blocks, 64) results
    has_starts: Any  # if true, `sums` arrives with each lane's initial sum, which is otherwise 0


def _transpose_segment(
    flow: Flow, job: _Job, first_block: Value, segment: Value, squares: Array
) -> None:
    """Fill the squares, A's and then B's, with one segment of 8 blocks' operands, transposed.

    If there are fewer than 8 blocks from `first_block` on, the last one is repeated.
    """
    start = segment * job.products
    with flow.each(2) as side, flow.each((job.row_chunks - start).at_most(job.products)) as part:
        square = squares + (side * job.products + part) * _SQUARE
        source = job.a.either(side.equals(0), job.b).vectors(WORDS) + (start + part)
        with flow.each(_SQUARE) as slot:
            block = (first_block + (slot >> 3)).at_most(job.block_count - 1)
            operand_row = job.blocks[block * 2 + side] * SIDE + (slot & SIDE - 1)
            square[slot] = source[operand_row * job.row_chunks]
        transpose_square(flow, square, 1)


def _load_step(flow: Flow, job: _Job, squares: Array, step: Value, rows: Array) -> None:
    """Spread one step's operands from the segment's squares over the code's input rows."""
    operand_bits = job.products * job.number_bits
    with flow.each(operand_bits >> 3) as byte:
        bit = step * operand_bits + byte * 8
        # The segment's bit `bit` is in square `bit // 512`, row `bit % 64`, word `bit // 64 % 8`.
        a = squares.words() + ((bit >> 9 << 9) + (bit & 63) * WORDS + (bit >> 6 & WORDS - 1))
        b = a + job.products * (_SQUARE * WORDS)
        for offset in range(8):
            rows[byte * 8 + offset] = a[offset * WORDS].bits_as_bytes()
            rows[byte * 8 + offset + operand_bits] = b[offset * WORDS].bytes_as_words()


@Kernel
def _sum_chains(flow: Flow, job: _Job) -> None:
    """Run every program on every block. A thread takes one program and 8 blocks at a time."""
    squares = job.scratch.vectors(WORDS) + (
        job.scratch.atomic_fetch_increment() * job.scratch_rows + 1
    )
    rows = squares + job.products * 2 * _SQUARE
    operand_bits = job.products * job.number_bits * 2
    total = rows + operand_bits
    controls = total + job.sum_bits
    passes, steps_per_segment = (
        (job.block_count + WORDS - 1) >> 3,
        flow.word(512) // job.number_bits,
    )

    def step(program: Array, valid: int, first: Value) -> None:
        """Set the control inputs, run the gates, and feed the next sum back as the sum."""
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
            clear(operand_bits)
            step(program, 0, flow.word(0))

    with flow.each_shared(job.scratch + 1, passes * job.program_count) as task:
        program = job.programs + (task >= passes).choose(job.programs[0] + 1, 0)
        first_block = task % passes * WORDS
        sums = job.sums + (task // passes * job.block_count + first_block) * 64
        words = (job.block_count - first_block).at_most(WORDS)
        clear(operand_bits + job.sum_bits)
        with flow.when(job.has_starts > 0):
            with flow.each(words) as word, flow.each(64) as lane:
                squares.words()[lane * WORDS + word] = sums[word * 64 + lane]
            transpose_square(flow, squares, 1)
            with flow.each(job.sum_bits) as bit:
                total[bit] = squares[bit]
        idle(program)
        with flow.each((job.steps + steps_per_segment - 1) // steps_per_segment) as segment:
            _transpose_segment(flow, job, first_block, segment, squares)
            done = segment * steps_per_segment
            with flow.each((job.steps - done).at_most(steps_per_segment)) as index:
                _load_step(flow, job, squares, index, rows)
                step(program, _ALL_LANES, (done + index).equals(0).choose(_ALL_LANES, 0))
        with flow.when(job.holds_operands > 0):
            step(program, 0, flow.word(0))
        idle(program)
        # Transpose the sums from one row for each bit to one number for each lane.
        with flow.each(_SQUARE) as bit:
            squares[bit] = 0
            with flow.when(job.sum_bits > bit):
                squares[bit] = total[bit]
        transpose_square(flow, squares, 1)
        with flow.each(words) as word, flow.each(64) as lane:
            sums[word * 64 + lane] = squares.words()[lane * WORDS + word]


class _Scratch(threading.local):
    """Working memory that each calling thread keeps between calls.

    The page faults of fresh memory would take longer than a small matmul does.
    """

    def __init__(self) -> None:
        self.rows = new_rows(0, words=WORDS)


_scratch = _Scratch()


class Chains(NamedTuple):
    """A unit's gates, and how to drive them through a dot product.

    Attributes:
        code: The gates, with the inputs and outputs that this module's docstring lays out.
        products: How many products one step adds.
        sum_bits: The width of the sum.
        idle: How many idle steps come before the chain, and how many after it. In those, the
            operands are zeros and `valid` is 0.
        holds_operands: Whether one more step follows the last product directly, with `valid` at 0
            and the last operands still on the inputs.
    """

    code: StraightCode
    products: int
    sum_bits: int
    idle: int
    holds_operands: bool = False

    def sums(
        self,
        programs: Sequence[Program],
        operands: tuple[Patterns, Patterns],
        length: int,
        blocks: Indices,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
    ) -> NDArray[np.uint32]:
        """Compute every dot product of some blocks, with each of one or two programs.

        Args:
            programs: Programs compiled from `code`, such as a faulty one and the fault-free one.
            operands: The bit patterns of A's and B's operand rows, in the order that a `Tiling`
                lists them, followed by rows of zeros up to `Tiling.padded_rows`. Each row is padded
                with zeros to a whole step and to a whole chunk.
            length: The number of products in a dot product.
            blocks: (blocks, 2) groups of operand rows, as in `Tiling`.
            threads: The most threads to use.
            starts: The (blocks * 64,) patterns that the sums start from. By default they are 0.

        Returns:
            The bit patterns of the sums, (programs, blocks * 64).
        """
        a, b = operands
        steps = -(-length // self.products)
        assert a.strides == b.strides
        assert a.shape[1] >= steps * self.products
        assert a.strides[0] % CHUNK_BYTES == 0
        threads = min(threads, -(-len(blocks) // WORDS) * len(programs))
        rows = 2 * self.products * _SQUARE + self.code.rows
        if len(_scratch.rows) <= threads * rows:
            _scratch.rows = new_rows(threads * rows + 1, words=WORDS)
        _scratch.rows[0] = 0
        sums = np.empty((len(programs), len(blocks) * SIDE * SIDE), np.uint32)
        if starts is not None:
            sums[:] = starts
        table = [word for program in programs for word in (len(program.pieces), *program.pieces)]
        job = _Job(
            programs=np.array(table, np.uint64),
            program_count=len(programs),
            blocks=blocks,
            block_count=len(blocks),
            a=a,
            b=b,
            row_chunks=a.strides[0] // CHUNK_BYTES,
            steps=steps,
            products=self.products,
            number_bits=8 * a.itemsize,
            sum_bits=self.sum_bits,
            idle=self.idle,
            holds_operands=self.holds_operands,
            scratch=_scratch.rows,
            scratch_rows=rows,
            sums=sums,
            has_starts=starts is not None,
        )
        _sum_chains.on_threads(threads, job)
        return sums
