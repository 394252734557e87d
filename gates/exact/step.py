"""A unit's compiled gates as one step of a dot product, and what the kernels that run them share.

The gates' code (see `straight_line.py`) works on *rows of memory*, each of which holds one signal.
Each bit position in a row is a *lane*, a simulation of its own. A *step* runs the gates once, and
adds one or more products to each lane's sum. The first rows of memory are:

    the bits of one step's numbers from A, and then those of as many numbers from B
    the bits of the sum so far
    the control bit `valid`, which is 1 if this step's products are to be added
    the control bit `first`, which is 1 in the step that starts a new sum
    the three rows of the fault's site
    the bits of the next sum, which are the code's outputs

The operands and the sum are each padded to a multiple of 32 rows.

Two kernels drive the gates. `chains.py` gives each lane an output of the matmul. If there are only
a few outputs, `speculation.py` gives each lane a step.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from stuckat.gates.exact.arithmetic import Arithmetic, each_task
from stuckat.gates.exact.straight_line import SITE_ROWS, Header, StraightCode
from stuckat.gates.exact.tiling import SIDE
from stuckat.gates.jit.compiler import Memory, address_of
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.machine import new_rows

SUM_ROWS = 32  # the rows of memory that are set aside for a sum, however narrow it is


class Layout(NamedTuple):
    """All that a kernel must know about a unit when it is compiled.

    Attributes:
        arithmetic: What the gates compute without a fault, exactly or nearly.
        is_exact: Whether `arithmetic` gives exactly the bits of those gates.
        words: The 64-bit words in a row of memory.
        number_bits: The bits that each number of an operand takes.
        idle: How many idle steps come before a dot product, and how many after it. In those, the
            operands are zeros and `valid` is 0.
        holds_operands: Whether one more step follows the last product directly, with `valid` at 0
            and the last operands still on the inputs.
    """

    arithmetic: Arithmetic
    is_exact: bool
    words: int
    number_bits: int
    idle: int
    holds_operands: bool = False

    @property
    def needs_subnormals(self) -> bool:
        """Whether the fault-free sums would be wrong if the CPU flushed subnormals to zero."""
        return self.is_exact and self.arithmetic.uses_fpu

    @property
    def lanes(self) -> int:
        return 64 * self.words

    @property
    def step_bits(self) -> int:
        """The bits that a step takes from each operand."""
        return self.arithmetic.products * self.number_bits

    @property
    def sum_row(self) -> int:
        return 2 * self.step_bits + -2 * self.step_bits % 32

    @property
    def control_row(self) -> int:
        return self.sum_row + SUM_ROWS

    @property
    def output_row(self) -> int:
        return self.control_row + 2 + SITE_ROWS

    @property
    def extra_steps(self) -> int:
        """The steps of a dot product that add no product."""
        return 2 * self.idle + self.holds_operands


def step_code(
    netlist: Netlist,
    operands: Sequence[int | None],
    total: Sequence[int],
    outputs: Sequence[int],
    *,
    controls: Sequence[int | None] = (None, None),
    folded: Mapping[int, int] | None = None,
) -> StraightCode:
    """Arrange a unit's gates in the rows of memory that this module's docstring lays out.

    The unit's resets, if it has any, are held idle.

    Args:
        netlist: The unit.
        operands: The nets of A's numbers and then of B's, or None for a bit of padding.
        total: The nets of the sum so far.
        outputs: The nets of the next sum.
        controls: The nets `valid` and `first`, if the unit has them.
        folded: Nets that hold a constant whatever the fault, with their values.

    Raises:
        NetlistError: The gates have a feedback loop.
    """
    inputs = [*operands, *[None] * (-len(operands) % 32)]
    inputs += [*total, *[None] * (SUM_ROWS - len(total)), *controls]
    return StraightCode(netlist, inputs, outputs, netlist.idle_resets, folded or {}, total)


class Job(NamedTuple):
    """The arguments of either kernel. A caller gives each array by its address."""

    faulty: Any  # the `Program.table` of the faulty gates
    fault_free: Any  # and that of the fault-free ones
    blocks: Any  # (blocks, 2), as in `Tiling`
    output_lanes: Any  # (outputs,), as in `Tiling`
    outputs: Any
    a: Any  # A's operand rows
    b: Any  # B's operand rows
    stride: Any  # the numbers from one operand row to the next
    steps: Any  # the steps in a dot product, not counting idle ones
    # The first row of `scratch` has two shared counters, from which each thread draws its own
    # number and its tasks, and a word for the kernel's report. Each thread then has `scratch_rows`.
    scratch: Any
    scratch_rows: Any
    sums: Any  # receives the faulty sums, and then the fault-free ones
    # The number of each dot product, in the order of `sums`. Only an intermittent fault needs them.
    numbers: Any
    # If true, the faulty sums start from what `sums` holds, and no fault-free ones are wanted.
    has_starts: Any

    @classmethod
    def example(cls, layout: Layout) -> "Job":
        """Return a job with the right types, to compile a kernel for."""
        words, numbers, sums = (Memory(0, size, None) for size in (8, layout.number_bits // 8, 4))
        return cls(words, words, words, words, 0, numbers, numbers, 0, 0, words, 0, sums, words, 0)

    def own_scratch(self, words: int) -> Array:
        """Emit the code by which a thread claims its rows of `scratch`."""
        thread = self.scratch.atomic_fetch_increment()
        rows: Array = self.scratch.vectors(words) + (thread * self.scratch_rows + 1)
        return rows

    def each_task(self, flow: Flow, layout: Layout, tasks: Value) -> AbstractContextManager[Value]:
        """Emit a loop over this thread's share of the tasks."""
        return each_task(flow, self.scratch + 1, tasks, needs_subnormals=layout.needs_subnormals)

    def operand_row(self, lane: Value, side: int) -> Array:
        """Emit the code that finds the row of A (side 0) or B (side 1) for a `Tiling`'s lane."""
        return operand_row(self.blocks, (self.a, self.b), self.stride, lane, side)


def operand_row(
    blocks: Array, operands: tuple[Array, Array], stride: Value, lane: Value, side: int
) -> Array:
    """Do as `Job.operand_row`, for a kernel with other arguments."""
    group = blocks[lane // (SIDE * SIDE) * 2 + side]
    return operands[side] + (group * SIDE + (lane if side else lane // SIDE) % SIDE) * stride


def header_of(program: Array) -> Any:
    """Emit the code that reads the `Header` of a `Program.table`."""
    return Header._make(program[index] for index in range(len(Header._fields)))


@contextmanager
def each_piece(
    flow: Flow, program: Array, *, early: bool, late: bool
) -> Iterator[tuple[Value, Value]]:
    """Loop over the index and address of a `Program.table`'s early pieces, late pieces, or both."""
    header = header_of(program)
    stop = header.pieces if late else header.early
    with flow.each(stop, start=0 if early else header.early) as index:
        yield index, program[index + len(Header._fields)]


def transpose_bits(flow: Flow, source: Array, target: Array, side: int) -> None:
    """Emit code that transposes the squares of `side` x `side` bits in `side` rows of memory.

    `side` is 32 or 64. The squares lie side by side: bit `j` of number `i` in row `r` of `source`
    becomes bit `r` of number `i` in row `j` of `target`, which may be `source`.
    """
    # A round of swaps exchanges the off-diagonal quarters of every square of side 2 * shift. Up to
    # three rounds are done on a few rows at a time, which stay in registers meanwhile.
    for spacing, count, origin in ((8, side // 8, source), (1, 8, target)):
        with flow.each(side // count) as group:
            first = group if spacing > 1 else group * count
            rows = [origin[first + index * spacing] for index in range(count)]
            for distance in (distance for distance in (4, 2, 1) if distance < count):
                shift = distance * spacing
                low_halves = (2**64 - 1) // (2**shift + 1)  # such as 0x0F0F...0F for a shift of 4
                for upper in (upper for upper in range(count) if not upper & distance):
                    swapped = ((rows[upper] >> shift) ^ rows[upper + distance]) & low_halves
                    rows[upper] ^= swapped << shift
                    rows[upper + distance] ^= swapped
            for index, row in enumerate(rows):
                target[first + index * spacing] = row


class _Scratch(threading.local):
    """Working memory that each calling thread keeps between calls.

    The page faults of fresh memory would take longer than a small matmul does.
    """

    def __init__(self) -> None:
        self._words = memoryview(b"")

    def reserve(self, size: int) -> int:
        """Give the address of at least `size` words, on a cache line. The first two are zeros."""
        words = self._words
        if len(words) < size:
            array = new_rows(size, words=1).ravel()
            self._words, self._address = array.data, address_of(array)
        else:
            words[0] = words[1] = 0
        return self._address

    @property
    def report(self) -> int:
        """The third word, as the last kernel left it."""
        return self._words[2]


scratch = _Scratch()
