"""Sum dot products through a unit's faulty gates, with the kernel that suits their number.

A few outputs go to `speculation.py`, and more to `chains.py`. Both give the same bits, so the
estimates of cost in this module decide only the speed. If a fault acts in few operations, the dot
products that have none of them are left out.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import uniform
from stuckat.gates.exact.acting import ALWAYS, Acting, Draw, Duty, Once, hit
from stuckat.gates.exact.arithmetic import keeps_subnormals
from stuckat.gates.exact.chains import CHUNK_BYTES, Patterns, Tasks, chain_kernel
from stuckat.gates.exact.speculation import TRIGGERS, speculation_kernel
from stuckat.gates.exact.step import Job, Layout, scratch
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.jit.compiler import address_of

Sums = NDArray[np.uint32]  # (2, outputs) bit patterns: the faulty sums, then the fault-free ones

_LEAST_WINDOW = 4  # speculation never pays if an output has fewer lanes than this
_OUTPUTS_FOR_THREADS = 4  # with fewer, a second thread saves less time than it takes to wake
_DATA_CACHE_BYTES = 48 * 1024  # passes that run together should about fit in the fastest cache
_COST_BY_OUTPUTS = 1.3  # the time of a pass that is filled by outputs, if one by blocks takes 1
_COST_OF_A_TRIGGER = 1.4  # the time of a round with trigger bits, if one without takes 1
_TRIAL_OUTPUTS, _TRIAL_LENGTH = 4, 512  # the dot products on which speculation is tried out
_MOST_SHARE_HIT = 0.7  # if a fault acts in more of the dot products, picking those saves no time
_FEW_OUTPUTS = 2  # nor does picking one from this many
_NO_NUMBERS = np.zeros(0, np.int64)


class _Work(NamedTuple):
    """Some dot products to sum. `FaultyGates.faulty_sums` describes the fields."""

    blocks: Indices
    output_lanes: Indices
    operands: tuple[Patterns, Patterns]
    length: int
    draw: Draw
    numbers: Indices
    starts: NDArray[np.uint32] | None = None
    is_part: bool = False  # whether many of the blocks may hold no output


class _Speculation(NamedTuple):
    """How to speculate under one fault."""

    kernel: Callable[..., None]
    rows: int  # the rows of memory for each thread
    trigger: int
    most_outputs: int  # with more than this in a task, speculating takes longer than chains do


def _most_speculated(layout: Layout, rounds_per_step: float) -> int:
    """Estimate the most outputs in a task for which speculation is faster than chains.

    A guess costs more, beside the gates, if a step has only one product. It also costs more if the
    arithmetic is not exact, because the fault-free sums are then speculated too.
    """
    products = layout.arithmetic.products
    window = _LEAST_WINDOW * (2 if products == 1 else 1) * (1 if layout.is_exact else 3)
    return layout.lanes // (window if rounds_per_step < 0.04 * products else 2 * window)


def _numbered(draw: Draw, numbers: Indices | None, count: int) -> Indices:
    """Return the numbers of `count` dot products as a kernel takes them, if it needs them."""
    if not draw.is_intermittent:
        return _NO_NUMBERS
    if numbers is None:
        return np.arange(count)
    assert numbers.shape == (count,)
    return np.ascontiguousarray(numbers, np.int64)


@functools.lru_cache(maxsize=64)
def _rarity_at(chance: float) -> int:
    # A dot product in which the fault never acts is left out, so a trial needs no lower chance.
    return round(-math.log2(max(chance, 1 / _TRIAL_LENGTH)))


def _rarity(acting: Acting) -> int:
    """Return about -log2 of the share of a trial's steps in which a fault is to act."""
    return _rarity_at(acting.chance if isinstance(acting, Duty) else float(acting is None))


def _is_worth_picking(acting: Duty | Once, outputs: int, steps: int) -> bool:
    """Tell whether it saves time to find the outputs in which a fault acts, and sum only those."""
    if isinstance(acting, Once):
        return outputs > _FEW_OUTPUTS or acting.operation < 0
    return 1 - (1 - acting.chance) ** steps <= _MOST_SHARE_HIT


def _without_unused_blocks(work: _Work) -> _Work:
    """Keep only the blocks that hold an output, and renumber the lanes to match."""
    blocks, lanes = np.divmod(work.output_lanes, SIDE * SIDE)
    is_used = np.zeros(len(work.blocks), bool)
    is_used[blocks] = True
    lanes += (is_used.cumsum()[blocks] - 1) * (SIDE * SIDE)
    return work._replace(blocks=work.blocks[is_used], output_lanes=lanes)


class FaultyGates:
    """A unit's gates with one fault, ready to sum dot products.

    For a transition fault, the cycle before a step is the same dot product's previous step. Before
    the first step, the operands, the sum and the control bits were all 0. If the layout has idle
    steps, the cycle before the first of them had the same inputs as it has.

    Args:
        code: The gates, from `step_code`.
        faulty: The same gates with the fault, which have the same rows of inputs and outputs.
        layout: How to drive the gates.
    """

    def __init__(self, code: StraightCode, faulty: Program, layout: Layout) -> None:
        self._code, self._faulty, self._layout = code, faulty, layout
        self._tables = faulty.table.address, code.fault_free.table.address
        self._rows = max(code.rows, faulty.rows)
        self._products = layout.arithmetic.products
        self._needs_subnormals = layout.needs_subnormals
        self._may_speculate = layout.lanes // _LEAST_WINDOW
        self._speculation = functools.cache(self._try_speculation)

    @functools.cached_property
    def _on_gates_alone(self) -> "FaultyGates":
        """The same unit, but with its fault-free sums from the gates too."""
        return FaultyGates(self._code, self._faulty, self._layout._replace(is_exact=False))

    def steps(self, length: int) -> int:
        """Count the steps of a dot product with `length` products, idle ones included."""
        return -(-length // self._products) + self._layout.extra_steps

    def _run(
        self,
        kernel: Callable[..., None],
        threads: int,
        rows: int,
        work: _Work,
        sums: NDArray[np.uint32],
        *more: int,
    ) -> None:
        """Call a kernel with a `Job`, a `Draw` and `more`, and `rows` rows for each thread."""
        blocks, output_lanes, (a, b), length, draw, numbers, starts, _ = work
        stride, steps = a.shape[1], -(-length // self._products)
        assert b.shape[1] == stride >= steps * self._products
        assert 8 * a.itemsize == 8 * b.itemsize == self._layout.number_bits
        assert stride * a.itemsize % CHUNK_BYTES == 0
        job = Job(
            *self._tables,
            address_of(blocks),
            address_of(output_lanes),
            len(output_lanes),
            address_of(a),
            address_of(b),
            stride,
            steps,
            scratch.reserve((threads * rows + 1) * self._code.words),
            rows,
            address_of(sums),
            0 if numbers is _NO_NUMBERS else address_of(numbers),
            starts is not None,
        )
        kernel(threads, *job, *draw, *more)

    def _try_speculation(self, rarity: int) -> _Speculation:
        """Try each set of trigger bits on random operands, and keep the one that is fastest.

        The fault acts in one of `2**rarity` steps.
        """
        layout = self._layout
        kernel, rows = speculation_kernel(layout)
        rows += self._rows
        steps = -(-_TRIAL_LENGTH // self._products)
        length = steps * self._products
        shape = 2, _TRIAL_OUTPUTS, length + -length % CHUNK_BYTES
        values = 4 * uniform(0, "trigger bits", math.prod(shape)).reshape(shape) - 2
        a, b = (
            fmt.encode(numbers).astype(f"u{layout.number_bits // 8}")
            for fmt, numbers in zip(layout.arithmetic.formats, values, strict=True)
        )
        block, sums = np.zeros((1, 2), np.int64), np.empty(2, np.uint32)
        draw = Draw.of(Duty(2.0**-rarity, key=0), steps)
        costs = dict.fromkeys(TRIGGERS, 0.0)  # in rounds for each step
        for trigger in TRIGGERS:
            for row in range(_TRIAL_OUTPUTS):
                lanes = np.array([row * SIDE + row], np.int64)
                work = _Work(block, lanes, (a, b), length, draw, numbers=lanes)
                self._run(kernel, 1, rows, work, sums, 1, trigger)
                rounds = scratch.report / (steps * _TRIAL_OUTPUTS)
                costs[trigger] += rounds * (_COST_OF_A_TRIGGER if trigger else 1)
        trigger = min(costs, key=costs.__getitem__)
        return _Speculation(kernel, rows, trigger, _most_speculated(layout, costs[trigger]))

    def _chains(self, work: _Work, threads: int) -> Sums:
        """Do as `_output_sums`, with the kernel of `chains.py`."""
        if work.is_part:
            work = _without_unused_blocks(work)
        layout, count, lanes = self._layout, len(work.blocks), work.output_lanes
        block_passes, output_passes = -(-count // layout.words), -(-len(lanes) // layout.lanes)
        by_blocks = block_passes <= _COST_BY_OUTPUTS * output_passes
        passes = block_passes if by_blocks else output_passes
        kernel, rows = chain_kernel(layout, by_blocks=by_blocks)
        rows += self._rows
        together = max(1, _DATA_CACHE_BYTES // (8 * layout.words * self._rows))
        # Each thread gets equally many groups.
        groups = min(passes, -(-passes // (together * threads)) * threads)
        # This kernel takes and gives an entry for every lane of the blocks.
        if work.starts is None:
            sums = np.empty((2, count * SIDE * SIDE), np.uint32)
            fault_free = count if layout.is_exact else groups
        else:
            sums, fault_free = np.zeros((1, count * SIDE * SIDE), np.uint32), 0
            sums[0, lanes] = work.starts
        if work.draw.is_intermittent:
            numbers = np.zeros(count * SIDE * SIDE, np.int64)
            numbers[lanes] = work.numbers
            work = work._replace(numbers=numbers)
        threads = max(1, min(threads, groups + fault_free))
        tasks = Tasks(count, passes, groups, fault_free, rows)
        self._run(kernel, threads, rows * together, work, sums, *tasks)
        return sums.take(lanes, axis=1)

    def _output_sums(self, work: _Work, threads: int, rarity: int) -> Sums:
        """Sum all of the work's outputs. If it has `starts`, only the faulty sums are valid."""
        if self._needs_subnormals and not keeps_subnormals():
            return self._on_gates_alone._output_sums(work, threads, rarity)
        lanes = work.output_lanes
        share, team = len(lanes), 1  # the outputs in a task of speculation, and its threads
        if share >= _OUTPUTS_FOR_THREADS:
            # Without exact arithmetic, half of the threads run the fault-free gates.
            is_split = not self._layout.is_exact and work.starts is None
            groups = -(-threads // 2) if is_split else threads
            share, team = -(-share // groups), threads
        if work.length and 0 < share <= self._may_speculate:
            kernel, rows, trigger, most_outputs = self._speculation(rarity)
            if share <= most_outputs:
                sums = np.empty((2, len(lanes)), np.uint32)
                if work.starts is not None:
                    sums[0] = work.starts
                self._run(kernel, team, rows, work, sums, share, trigger)
                return sums
        return self._chains(work, threads)

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        acting: Acting = None,
        numbers: Indices | None = None,
    ) -> Sums:
        """Compute a tiling's outputs with the fault and without, each starting from 0.

        An output in which the fault never acts may be left out, and then both its sums are 0.

        Args:
            tiling: The outputs.
            operands: The bit patterns of A's and B's operand rows, in the order that the tiling
                lists them, followed by rows of zeros up to `Tiling.padded_rows`. Each row is padded
                with zeros to a whole step and to a multiple of CHUNK_BYTES. They are only read.
            length: The number of products in a dot product.
            threads: The most threads to use.
            acting: The operations in which the fault acts: see `acting.marks`, with `self.steps`.
            numbers: The number of each output's dot product. By default they count from 0.
        """
        blocks, lanes = tiling.blocks, tiling.output_lanes
        if acting is None:
            work = _Work(blocks, lanes, operands, length, ALWAYS, _NO_NUMBERS)
            return self._output_sums(work, threads, 0)
        steps = self.steps(length)
        draw = Draw.of(acting, steps)
        work = _Work(blocks, lanes, operands, length, draw, _numbered(draw, numbers, len(lanes)))
        if not draw.is_intermittent:
            return self._output_sums(work, threads, 0)
        if _is_worth_picking(acting, len(lanes), steps):
            outputs = hit(acting, work.numbers, steps, threads)
            if len(outputs) < len(lanes):
                sums = np.zeros((2, len(lanes)), np.uint32)
                if len(outputs):
                    some = lanes[outputs], operands, length, draw, work.numbers[outputs]
                    picked = _Work(blocks, *some, is_part=True)
                    sums[:, outputs] = self._output_sums(picked, threads, _rarity(acting))
                return sums
        return self._output_sums(work, threads, _rarity(acting))

    def faulty_sums(
        self,
        blocks: Indices,
        lanes: Indices,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
        acting: Acting = None,
        numbers: Indices | None = None,
    ) -> NDArray[np.uint32]:
        """Compute only the faulty sums of some lanes, none of which is left out.

        Args:
            blocks: (blocks, 2) groups of operand rows, as in `Tiling`.
            lanes: Distinct lanes of those blocks.
            operands: As for `sums`.
            length: The number of products in a dot product.
            threads: The most threads to use.
            starts: The bit pattern that each lane's sum starts from. By default they are 0.
            acting: As for `sums`.
            numbers: The number of each lane's dot product. By default they count from 0.
        """
        draw = Draw.of(acting, self.steps(length))
        starts = np.zeros(len(lanes), np.uint32) if starts is None else starts
        lanes, numbers = np.ascontiguousarray(lanes, np.int64), _numbered(draw, numbers, len(lanes))
        work = _Work(
            blocks, lanes, operands, length, draw, numbers, starts, len(lanes) < len(blocks)
        )
        sums: NDArray[np.uint32] = self._output_sums(work, threads, _rarity(acting))[0]
        return sums

    def lane_sums(
        self,
        blocks: Indices,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
        acting: Acting = None,
        numbers: Indices | None = None,
    ) -> NDArray[np.uint32]:
        """Compute the (blocks * 64,) `faulty_sums` of every lane of some blocks."""
        lanes = np.arange(len(blocks) * SIDE * SIDE)
        return self.faulty_sums(blocks, lanes, operands, length, threads, starts, acting, numbers)
