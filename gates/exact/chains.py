"""Sum many dot products through a unit's compiled gates, one in each lane.

A *chain* is the steps (see `step.py`) of a whole dot product, and a *pass* runs one chain in every
lane. A row of memory holds one bit of many numbers, so the operands must be transposed. An *operand
row* is a row of A or a column of B, and a *slot* is a place for one among those that a pass reads.

1. The slots are read in *chunks*, each as wide as a row of memory. One chunk of 64 slots makes a
   *square*, which is transposed so that each word holds the same bit of all 64.
2. A *segment* is the fewest consecutive chunks that hold a whole number of steps. A segment's
   squares are transposed together.
3. For each step, the transposed words are copied to the gates' input rows.

The lanes are filled in one of two ways:

- *By blocks* (see `tiling.py`). The 64 lanes of a word are the dot products of 8 rows of A with 8
  columns of B, so they need only 16 slots. A's bits are repeated along the block's rows, and B's
  down its columns.
- *By outputs*. Each lane has two slots of its own. That is eight times as much to transpose, but no
  lane is wasted when the outputs share few rows, as on a chip with many cores.

The steps in which an intermittent fault acts are drawn for 64 steps at a time, as a word for each
lane. Those words make one more square, whose rows are the steps once it is transposed.

A unit's code is longer than the CPU's cache of decoded instructions, and decoding it takes longer
than running it. So a thread runs a few passes together, and calls each piece of the code for all of
them before it goes on to the next.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.acting import ALWAYS, WORD_STEPS, Draw, draw_marks
from stuckat.gates.exact.arithmetic import sum_block
from stuckat.gates.exact.step import SUM_ROWS, Job, Layout, each_piece, header_of, transpose_bits
from stuckat.gates.exact.straight_line import ACTS, BEFORE, NOW
from stuckat.gates.exact.tiling import SIDE
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value

Patterns = NDArray[np.unsignedinteger[Any]]

CHUNK_BYTES = 64  # the size of the widest chunk; each operand row is padded to a multiple of it

_SQUARE = 64  # the rows of memory that a square takes
_ALL_LANES = 2**64 - 1


class Tasks(NamedTuple):
    """What the kernel is to compute, beyond what a `Job` says. Threads take one task at a time.

    The sums are written as (1 or 2, blocks * 64), in the order of a `Tiling`'s lanes.
    """

    blocks: Any  # how many blocks there are
    passes: Any  # how many passes cover them
    groups: Any  # the first tasks, which each run an equal share of the passes on the faulty gates
    # How many more tasks compute the fault-free sums, if they are wanted. If the layout is exact
    # there is one for each block, and otherwise one for each group.
    fault_free: Any
    pass_rows: Any  # the rows of a thread's scratch memory that one pass takes


class _Loader:
    """Emits the code that brings one pass's operands to the gates' input rows.

    Attributes:
        chunks: The chunks in a segment.
        steps: The steps in a segment.
        rows: The rows of memory that a segment's squares take.
    """

    def __init__(self, layout: Layout, *, by_blocks: bool) -> None:
        self._layout, self._by_blocks = layout, by_blocks
        common = math.gcd(layout.step_bits, layout.lanes)
        self.chunks, self.steps = layout.step_bits // common, layout.lanes // common
        self._slots = SIDE * layout.words if by_blocks else layout.lanes  # for each operand
        self._squares = 2 * self._slots // _SQUARE  # for each chunk
        self.rows = self.chunks * self._squares * _SQUARE

    def transpose(
        self, flow: Flow, job: Job, first: Value, count: Value, segment: Value, squares: Array
    ) -> None:
        """Fill the squares with one segment of `count` blocks or outputs, from `first` on."""
        words, start = self._layout.words, segment * self.chunks
        chunks_in_row = job.stride * self._layout.number_bits // self._layout.lanes
        with flow.each((chunks_in_row - start).at_most(self.chunks)) as chunk:
            slots = squares + chunk * (2 * self._slots)
            with flow.each(count) as index:
                for side in (0, 1):
                    targets = slots + side * self._slots
                    if not self._by_blocks:
                        row = job.operand_row(job.output_lanes[first + index], side)
                        targets[index] = row.vectors(words)[start + chunk]
                        continue
                    group = job.operand_row((first + index) * (SIDE * SIDE), side)
                    for offset in range(SIDE):
                        row = group + job.stride * offset
                        targets[index * SIDE + offset] = row.vectors(words)[start + chunk]
            with flow.each(self._squares) as number:
                is_used = flow.word(1) > 0 if self._by_blocks else count > number % words * _SQUARE
                with flow.when(is_used):
                    square = slots + number * _SQUARE
                    transpose_bits(flow, square, square, _SQUARE)

    def load_step(self, flow: Flow, squares: Array, step: Value, rows: Array) -> None:
        """Copy the operands of one of the segment's steps from the squares to the input rows."""
        words, step_bits, lanes = self._layout.words, self._layout.step_bits, self._layout.lanes
        square_words = _SQUARE * words
        with flow.each(step_bits // 8) as byte:
            bit = step * step_bits + byte * 8
            # Bit `i` of a chunk is in word `i // 64` of row `i % 64` of each of its squares.
            chunk = squares.words() + bit // lanes * (self._squares * square_words)
            source = chunk + (bit % 64 * words + bit % lanes // 64)
            for side, offset in np.ndindex(2, 8):
                target = rows + (byte * 8 + (side * step_bits + offset))
                square, slot = divmod(side * self._slots, _SQUARE)
                origin = source + (square * square_words + offset * words)
                if self._by_blocks:
                    bits = origin.numbers(self._slots)[slot // self._slots]
                    target[0] = bits.bytes_as_words(words) if side else bits.bits_as_bytes(words)
                else:
                    target[0] = flow.vector([origin[word * square_words] for word in range(words)])


class _Pass(NamedTuple):
    """One pass's share of the work, and its memory."""

    first: Value  # its first block or output
    size: Value  # how many of those it has
    numbers: Array  # a square of the numbers of its lanes' dot products
    marks: Array  # a square of the steps in which the fault acts
    squares: Array  # the operands' squares
    rows: Array  # the gates' memory


class _Group:
    """Emits the code for some passes that run together.

    Args:
        flow: The kernel that is being written.
        job: Its arguments.
        tasks: More of them.
        draw: In which operations the fault acts.
        layout: The unit.
        by_blocks: Whether the lanes are filled by blocks or by outputs.
        memory: The thread's scratch memory.
        number: Which of the groups this is.
    """

    def __init__(
        self,
        flow: Flow,
        job: Job,
        tasks: Tasks,
        draw: Draw,
        layout: Layout,
        *,
        by_blocks: bool,
        memory: Array,
        number: Value,
    ) -> None:
        self._flow, self._job, self._tasks, self._layout = flow, job, tasks, layout
        self._draw, self._by_blocks, self._memory = draw, by_blocks, memory
        self._loader = _Loader(layout, by_blocks=by_blocks)
        self._first = number * tasks.passes // tasks.groups
        self._count = (number + 1) * tasks.passes // tasks.groups - self._first

    @contextlib.contextmanager
    def _each_pass(self) -> Iterator[_Pass]:
        most = self._layout.words if self._by_blocks else self._layout.lanes
        in_all = self._tasks.blocks if self._by_blocks else self._job.outputs
        with self._flow.each(self._count) as index:
            first = (self._first + index) * most
            numbers = self._memory + index * self._tasks.pass_rows
            marks, squares = numbers + _SQUARE, numbers + 2 * _SQUARE
            size = (in_all - first).at_most(most)
            yield _Pass(first, size, numbers, marks, squares, squares + self._loader.rows)

    @contextlib.contextmanager
    def _each_lane(self, part: _Pass) -> Iterator[tuple[Value, Value]]:
        """Loop over a pass's lanes that are in use, with the number that a `Tiling` gives each."""
        block = SIDE * SIDE
        with self._flow.each(part.size * block if self._by_blocks else part.size) as lane:
            if self._by_blocks:
                yield lane, part.first * block + lane
            else:
                yield lane, self._job.output_lanes[part.first + lane]

    @contextlib.contextmanager
    def _each_sum(self, part: _Pass, sums: Array) -> Iterator[tuple[Array, Array]]:
        """Find each lane's sum in `sums`, and in the sum's rows while they are transposed."""
        with self._each_lane(part) as (lane, index):
            numbers = (part.rows + self._layout.sum_row).numbers(32)
            yield sums + index, numbers + (lane % 32 * (2 * self._layout.words) + lane // 32)

    def start(self, program: Array, sums: Array) -> None:
        """Give each lane its initial sum, its site's history and its dot product's number."""
        flow, layout = self._flow, self._layout
        with self._each_pass() as part:
            total, site = part.rows + layout.sum_row, part.rows + layout.output_row
            with flow.each(SUM_ROWS) as row:
                total[row] = 0
            with flow.when(self._job.has_starts > 0):
                with self._each_sum(part, sums) as (outside, inside):
                    inside[0] = outside[0]
                transpose_bits(flow, total, total, SUM_ROWS)
            site[NOW] = (flow.word(0) - header_of(program).idle).broadcast(layout.words)
            with flow.when(self._draw.is_intermittent), self._each_lane(part) as (lane, index):
                (part.numbers + lane % _SQUARE).words()[lane // _SQUARE] = self._job.numbers[index]

    def _load_operands(self, part: _Pass, step: Value) -> None:
        """Fill the operands' rows for a step. One before the first product has wrapped around."""
        flow, job, layout, loader = self._flow, self._job, self._layout, self._loader
        with flow.when((job.steps > step) & (step % loader.steps).equals(0)):
            loader.transpose(flow, job, part.first, part.size, step // loader.steps, part.squares)
        has_operands = (job.steps + int(layout.holds_operands) > step) & (job.steps > 0)
        with flow.when(has_operands):
            loader.load_step(
                flow, part.squares, step.at_most(job.steps - 1) % loader.steps, part.rows
            )
        if layout.idle:
            with flow.when(~has_operands), flow.each(layout.sum_row) as row:
                part.rows[row] = 0

    def _load_site(self, part: _Pass, program: Array, step: Value, steps: Value) -> None:
        """Fill the input rows of the fault's site, for one of `steps`, idle ones included."""
        flow, site = self._flow, part.rows + self._layout.output_row
        site[BEFORE], site[ACTS] = site[NOW], _ALL_LANES
        with flow.when(self._draw.is_intermittent):
            with flow.when((step % WORD_STEPS).equals(0)):
                with flow.each(_SQUARE) as row:
                    numbers, word = part.numbers[row], step // WORD_STEPS
                    part.marks[row] = draw_marks(flow, self._draw, numbers, word, steps)
                transpose_bits(flow, part.marks, part.marks, _SQUARE)
            site[ACTS] = part.marks[step % WORD_STEPS]
        if self._layout.idle:
            # The cycle before had the same inputs, so there is no transition from it.
            with flow.when(step.equals(0) & (header_of(program).probe > 0)):
                site[ACTS] = 0

    def run(self, program: Array) -> None:
        """Run every lane's chain."""
        flow, layout = self._flow, self._layout
        steps = self._job.steps + layout.extra_steps
        with flow.each(steps) as step:
            with self._each_pass() as part:
                added = step - layout.idle
                self._load_operands(part, added)
                self._load_site(part, program, step, steps)
                is_valid = self._job.steps > added
                for row, is_set in enumerate((is_valid, is_valid & added.equals(0))):
                    bits = is_set.choose(_ALL_LANES, 0)
                    part.rows[layout.control_row + row] = bits.broadcast(layout.words)
            pieces = each_piece(flow, program, early=True, late=True)
            with pieces as (_, piece), self._each_pass() as part:
                flow.call(piece, part.rows)
            with self._each_pass() as part:
                for bit in range(layout.arithmetic.result.width):
                    part.rows[layout.sum_row + bit] = part.rows[layout.output_row + bit]

    def finish(self, sums: Array) -> None:
        """Write out each lane's sum."""
        with self._each_pass() as part:
            total = part.rows + self._layout.sum_row
            transpose_bits(self._flow, total, total, SUM_ROWS)
            with self._each_sum(part, sums) as (outside, inside):
                outside[0] = inside[0]


def _sum_chains(
    flow: Flow, job: Job, draw: Draw, tasks: Tasks, *, layout: Layout, by_blocks: bool
) -> None:
    """The kernel. A task is a group of passes, or one block of the CPU's own arithmetic."""
    memory = job.own_scratch(layout.words)
    with job.each_task(flow, layout, tasks.groups + tasks.fault_free) as task:
        is_faulty = tasks.groups > task
        number = is_faulty.choose(task, task - tasks.groups)
        sums = job.sums + is_faulty.choose(0, tasks.blocks * (SIDE * SIDE))
        if layout.is_exact:
            with flow.when(~is_faulty):
                lane = number * (SIDE * SIDE)
                rows = job.operand_row(lane, 0), job.operand_row(lane, 1)
                sum_block(flow, layout.arithmetic, rows, job.stride, job.steps, sums + lane)
        with flow.when(is_faulty | (not layout.is_exact)):
            program = job.faulty.either(is_faulty, job.fault_free)
            ours = draw._replace(kind=is_faulty.choose(draw.kind, ALWAYS.kind))
            group = _Group(
                flow, job, tasks, ours, layout, by_blocks=by_blocks, memory=memory, number=number
            )
            group.start(program, sums)
            group.run(program)
            group.finish(sums)


@functools.cache
def chain_kernel(layout: Layout, *, by_blocks: bool) -> tuple[Callable[..., None], int]:
    """Return the prepared kernel, and the rows of memory that a pass needs besides the gates' own.

    The kernel takes a `Job`, a `Draw` and its `Tasks`.
    """
    body = functools.partial(_sum_chains, layout=layout, by_blocks=by_blocks)
    kernel = Kernel(body).prepared(Job.example(layout), ALWAYS, Tasks(*[0] * len(Tasks._fields)))
    return kernel, 2 * _SQUARE + _Loader(layout, by_blocks=by_blocks).rows
