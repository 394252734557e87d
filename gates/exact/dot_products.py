"""Sum dot products through a unit's faulty gates, with the kernel that suits their number.

A few outputs go to `speculation.py`, and more to `chains.py`. Both give the same bits, so the
estimates of cost in this module decide only the speed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import uniform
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


class FaultyGates:
    """A unit's gates with one fault, ready to sum dot products.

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

    @functools.cached_property
    def _on_gates_alone(self) -> "FaultyGates":
        """The same unit, but with its fault-free sums from the gates too."""
        return FaultyGates(self._code, self._faulty, self._layout._replace(is_exact=False))

    def _run(
        self,
        kernel: Callable[..., None],
        threads: int,
        rows: int,
        blocks: Indices,
        output_lanes: Indices,
        operands: tuple[Patterns, Patterns],
        length: int,
        sums: NDArray[np.uint32],
        *more: int,
    ) -> None:
        """Call a kernel with a `Job` and `more`, and `rows` rows of memory for each thread."""
        a, b = operands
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
        )
        kernel(threads, *job, *more)

    @functools.cached_property
    def _speculation(self) -> _Speculation:
        """Try each set of trigger bits on random operands, and keep the one that is fastest."""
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
        costs = dict.fromkeys(TRIGGERS, 0.0)  # in rounds for each step
        for trigger in TRIGGERS:
            for row in range(_TRIAL_OUTPUTS):
                lanes = np.array([row * SIDE + row], np.int64)
                self._run(kernel, 1, rows, block, lanes, (a, b), length, sums, 1, trigger)
                rounds = scratch.report / (steps * _TRIAL_OUTPUTS)
                costs[trigger] += rounds * (_COST_OF_A_TRIGGER if trigger else 1)
        trigger = min(costs, key=costs.__getitem__)
        return _Speculation(kernel, rows, trigger, _most_speculated(layout, costs[trigger]))

    def _chains(
        self,
        blocks: Indices,
        output_lanes: Indices,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
    ) -> NDArray[np.uint32]:
        """Run the kernel of `chains.py`.

        Returns:
            Without `starts`, the (2, blocks * 64) faulty and fault-free sums, of which only the
            output lanes are sure to be set. With `starts`, the faulty sum in every lane.
        """
        layout, count = self._layout, len(blocks)
        block_passes = -(-count // layout.words)
        output_passes = -(-len(output_lanes) // layout.lanes)
        by_blocks = starts is not None or block_passes <= _COST_BY_OUTPUTS * output_passes
        passes = block_passes if by_blocks else output_passes
        kernel, rows = chain_kernel(layout, by_blocks=by_blocks)
        rows += self._rows
        together = max(1, _DATA_CACHE_BYTES // (8 * layout.words * self._rows))
        # Each thread gets equally many groups.
        groups = min(passes, -(-passes // (together * threads)) * threads)
        if starts is None:
            sums = np.empty((2, count * SIDE * SIDE), np.uint32)
            fault_free = count if layout.is_exact else groups
        else:
            sums, fault_free = starts.copy(), 0
        threads = max(1, min(threads, groups + fault_free))
        tasks = Tasks(count, passes, groups, fault_free, rows, has_starts=starts is not None)
        rows *= together
        self._run(kernel, threads, rows, blocks, output_lanes, operands, length, sums, *tasks)
        return sums

    def sums(
        self, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
    ) -> Sums:
        """Compute a tiling's outputs with the fault and without, each starting from 0.

        Args:
            tiling: The outputs.
            operands: The bit patterns of A's and B's operand rows, in the order that the tiling
                lists them, followed by rows of zeros up to `Tiling.padded_rows`. Each row is padded
                with zeros to a whole step and to a multiple of CHUNK_BYTES. They are only read.
            length: The number of products in a dot product.
            threads: The most threads to use.
        """
        if self._needs_subnormals and not keeps_subnormals():
            return self._on_gates_alone.sums(tiling, operands, length, threads)
        blocks, lanes = tiling.blocks, tiling.output_lanes
        share, team = len(lanes), 1  # the outputs in a task of speculation, and its threads
        if share >= _OUTPUTS_FOR_THREADS:
            # Without exact arithmetic, half of the threads run the fault-free gates.
            groups = threads if self._layout.is_exact else -(-threads // 2)
            share, team = -(-share // groups), threads
        if length and 0 < share <= self._may_speculate:
            kernel, rows, trigger, most_outputs = self._speculation
            if share <= most_outputs:
                sums = np.empty((2, len(lanes)), np.uint32)
                self._run(kernel, team, rows, blocks, lanes, operands, length, sums, share, trigger)
                return sums
        return self._chains(blocks, lanes, operands, length, threads).take(lanes, axis=1)

    def lane_sums(
        self,
        blocks: Indices,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        starts: NDArray[np.uint32] | None = None,
    ) -> NDArray[np.uint32]:
        """Compute the (blocks * 64,) faulty sums in every lane of some blocks.

        Args:
            blocks: (blocks, 2) groups of operand rows, as in `Tiling`.
            operands: As for `sums`.
            length: The number of products in a dot product.
            threads: The most threads to use.
            starts: The bit patterns that the sums start from. By default they are 0.
        """
        if self._layout.is_exact:
            return self._on_gates_alone.lane_sums(blocks, operands, length, threads, starts)
        if starts is None:
            starts = np.zeros(len(blocks) * SIDE * SIDE, np.uint32)
        return self._chains(blocks, np.zeros(0, np.int64), operands, length, threads, starts)
