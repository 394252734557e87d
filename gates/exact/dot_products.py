"""Sum dot products through a unit's faulty gates, with the kernel that suits their number."""

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.arithmetic import keeps_subnormals
from stuckat.gates.exact.chains import CHUNK_BYTES, Patterns, Tasks, chain_kernel
from stuckat.gates.exact.speculation import speculation_kernel
from stuckat.gates.exact.step import Job, Layout, scratch
from stuckat.gates.exact.straight_line import Program, StraightCode
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling

Sums = NDArray[np.uint32]  # (2, outputs) bit patterns: the faulty sums, then the fault-free ones
_Lanes = tuple[Indices, Indices]  # a tiling's blocks, and its output lanes

# Speculation pays if each output gets a window of at least this many lanes. A step of one product
# has few gates, beside which its guesses cost more.
_LEAST_WINDOW, _LEAST_WINDOW_FOR_ONE_PRODUCT = 8, 24
_OUTPUTS_FOR_THREADS = 4  # with fewer, a second thread saves less time than it takes to wake
_DATA_CACHE_BYTES = 32 * 1024  # the passes that run together should fit in the CPU's fastest cache
_COST_BY_OUTPUTS = 1.3  # the time of a pass that is filled by outputs, if one by blocks takes 1


class FaultyGates:
    """A unit's gates with one fault, ready to sum dot products.

    Args:
        code: The gates, from `step_code`.
        faulty: A program that was compiled from `code`.
        layout: How to drive the gates.
    """

    def __init__(self, code: StraightCode, faulty: Program, layout: Layout) -> None:
        self._code, self._layout, self._programs = code, layout, (faulty, code.fault_free)
        self._products, self._speculation = layout.arithmetic.products, speculation_kernel(layout)
        self._needs_subnormals = layout.needs_subnormals
        least_window = _LEAST_WINDOW if self._products > 1 else _LEAST_WINDOW_FOR_ONE_PRODUCT
        self._most_speculated = layout.lanes // least_window

    def _job(
        self,
        lanes: _Lanes,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        rows: int,
        sums: NDArray[np.uint32],
    ) -> Job:
        """Gather either kernel's arguments, with `rows` rows of memory for each thread."""
        (blocks, output_lanes), (a, b) = lanes, operands
        stride, steps = a.shape[1], -(-length // self._products)
        assert b.shape[1] == stride >= steps * self._products
        assert stride * a.itemsize % CHUNK_BYTES == 0
        assert 8 * a.itemsize == 8 * b.itemsize == self._layout.number_bits
        memory = scratch.reserve((threads * rows + 1) * self._code.words)
        faulty, fault_free = self._programs
        return Job(
            faulty.table, fault_free.table, blocks, output_lanes, len(output_lanes),
            a, b, stride, steps, memory, rows, sums,
        )  # fmt: skip

    def _chains(
        self,
        layout: Layout,
        lanes: _Lanes,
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
        blocks, outputs = map(len, lanes)
        block_passes, output_passes = -(-blocks // layout.words), -(-outputs // layout.lanes)
        by_blocks = starts is not None or block_passes <= _COST_BY_OUTPUTS * output_passes
        passes = block_passes if by_blocks else output_passes
        kernel, rows = chain_kernel(layout, by_blocks=by_blocks)
        rows += self._code.rows
        together = max(1, _DATA_CACHE_BYTES // (8 * layout.words * self._code.rows))
        # Each thread gets equally many groups.
        groups = min(passes, -(-passes // (together * threads)) * threads)
        if starts is None:
            sums = np.empty((2, blocks * SIDE * SIDE), np.uint32)
            fault_free = blocks if layout.is_exact else groups
        else:
            sums, fault_free = starts.copy(), 0
        threads = max(1, min(threads, groups + fault_free))
        job = self._job(lanes, operands, length, threads, together * rows, sums)
        tasks = Tasks(blocks, passes, groups, fault_free, rows, has_starts=starts is not None)
        kernel.on_threads(threads, job, tasks)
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
        layout, (kernel, rows) = self._layout, self._speculation
        if self._needs_subnormals and not keeps_subnormals():
            layout = layout._replace(is_exact=False)
            kernel, rows = speculation_kernel(layout)
        lanes, outputs = (tiling.blocks, tiling.output_lanes), len(tiling.output_lanes)
        if outputs < _OUTPUTS_FOR_THREADS:
            share, threads = outputs, 1
        else:  # Without exact arithmetic, half of the threads run the fault-free gates.
            groups = threads if layout.is_exact else -(-threads // 2)
            share = -(-outputs // groups)
        if not (0 < share <= self._most_speculated and length):
            sums = self._chains(layout, lanes, operands, length, threads)
            return sums.take(tiling.output_lanes, axis=1)
        sums = np.empty((2, outputs), np.uint32)
        job = self._job(lanes, operands, length, threads, rows + self._code.rows, sums)
        kernel.on_threads(threads, job, share)
        return sums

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
        if starts is None:
            starts = np.zeros(len(blocks) * SIDE * SIDE, np.uint32)
        lanes = blocks, np.zeros(0, np.int64)
        return self._chains(
            self._layout._replace(is_exact=False), lanes, operands, length, threads, starts
        )
