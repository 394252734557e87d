"""Sum a few dot products through a unit's compiled gates, with many steps at once.

When a model decodes one token, a faulty unit has only one or two outputs in a matmul. Giving each a
lane (see `step.py`) would leave hundreds of lanes idle. So each output gets a *window* of lanes
instead, one for each of its next steps. But a step needs the sum that the step before it gives, so
the sums are guessed, and the guesses are checked, in *rounds*:

1. Guess the sum before each step, by the CPU's own fault-free arithmetic (see `arithmetic.py`).
   After each step, add the error that the fault made in that step in the last round.
2. Run the gates on all lanes at once.
3. The window's first guess is a known sum, so the first lane's result is right. If the second
   lane's guess has exactly those bits, its result is right too, and so on. The next round starts
   from the first lane whose guess was wrong, with the right sum in place of that guess.

**Every result therefore comes from the gates, run on the right sum. The guesses decide only how
many rounds it takes.** Most faults' errors hardly depend on the low bits of the sum, and need a few
rounds. At worst, each round settles one step. The gates that do not depend on the sum, which are
half of a tensor core, run only once for each window.

A fault in a shifter or an adder is different: whether it errs in a step depends on the sum's bits
at or just below the error's own leading bit. Those are its *trigger* bits. If they are known, a
round adds a step's error only if they are as they were when that error was seen.
`dot_products.py` finds a fault's trigger bits by trying each of `TRIGGERS` once.

A transition fault also needs the value that drove its site in the step before. That is not guessed:
the gates are run up to the site, and each lane takes the value from the lane before it. It is right
if that lane's guess was, so the argument above still holds.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from stuckat.gates.exact.acting import ALWAYS, WORD_STEPS, Draw, draw_marks
from stuckat.gates.exact.arithmetic import Factors, as_patterns, as_singles
from stuckat.gates.exact.step import SUM_ROWS, Job, Layout, each_piece, header_of, transpose_bits
from stuckat.gates.exact.straight_line import ACTS, BEFORE, NOW
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.vectors import Vector, VectorVariable

# A round guesses at most this many steps ahead, plus a multiple of the steps that the last round
# settled. A fault whose errors cannot be guessed then wastes little time on guessing.
_LEAST_LOOKAHEAD, _LOOKAHEAD_PER_STEP = 6, 8
# The bits of a lane's entry in `_Memory.controls`. After the unit's two control inputs, they say
# whether the fault acts, whether the lane opens a window, and if so what drove the site before it.
_VALID, _FIRST, _ACTS, _OPENS, _HISTORY = range(5)
# Masks of trigger bits, in which bit _ERROR_BIT has the weight of the error. They are no bit at
# all, that bit alone, and that bit with those that can carry into it.
_ERROR_BIT = 4
TRIGGERS = (0, 0b10000, 0b11111)


class _Memory(NamedTuple):
    """A thread's arrays of 32-bit numbers. Each has an entry for every lane or every output."""

    operands: Array  # (32-bit parts of a step's operands, lanes)
    factors: Array  # (lanes, 2, fields, products): the same operands, decoded for the guesses
    controls: Array
    guesses: Array  # the sum that each lane is given
    fault_free: Array  # in FP32, the sum that the CPU's arithmetic made of that guess
    results: Array  # the sum that the gates made of it
    errors: Array  # in FP32, the last `fault_free - results` that was not 0
    causes: Array  # in FP32, the guess that gave that error
    totals: Array  # for each output, its last sum that is known to be right
    healthy: Array  # for each output, its fault-free sum so far
    settled: Array  # for each output, how many of the window's steps are known to be right
    lookahead: Array  # for each output, how many steps the next round guesses
    history: Array  # for each output, what drove the fault's site in the step before the window


def _numbers_per_lane(layout: Layout) -> list[int]:
    """List how many numbers each of the arrays of `_Memory` has for a lane."""
    factors = 2 * layout.arithmetic.fields * layout.arithmetic.products
    return [layout.sum_row // 32, factors] + [1] * (len(_Memory._fields) - 2)


class _Windows:
    """Emits the code for one task: some outputs, which share the lanes equally.

    Args:
        flow: The kernel that is being written.
        job: Its arguments.
        layout: The unit.
        width: The lanes in each output's window.
    """

    def __init__(self, flow: Flow, job: Job, layout: Layout, width: Value) -> None:
        self._flow, self._job, self._layout, self._width = flow, job, layout, width
        self._arithmetic = layout.arithmetic
        start, arrays = job.own_scratch(layout.words).numbers(32), []
        for size in _numbers_per_lane(layout):
            arrays.append(start)
            start += size * layout.lanes
        self.memory, self.rows = _Memory(*arrays), start.vectors(layout.words)
        self._site = self.rows + layout.output_row

    def _field(self, lane: Value, side: int, field: int) -> Array:
        """Find one field of a lane's decoded numbers from A (side 0) or B (side 1)."""
        fields, products = self._arithmetic.fields, self._arithmetic.products
        return self.memory.factors + ((lane * 2 + side) * fields + field) * products

    def _factors(self, lane: Value) -> list[Factors]:
        together, fields = self._arithmetic.together, range(self._arithmetic.fields)

        def numbers(side: int, k: int) -> list[Vector]:
            return [Vector.load(self._field(lane, side, field) + k, together) for field in fields]

        parts = range(0, self._arithmetic.products, together)
        return [(numbers(0, k), numbers(1, k)) for k in parts]

    def _sum_variable(self, singles: Vector) -> VectorVariable:
        return VectorVariable(self._flow, singles, singles=self._arithmetic.uses_fpu)

    def _load_lane(self, lane: Value, numbers: list[Array]) -> None:
        """Give a lane one step's numbers from A and from B, for the gates and for the guesses."""
        layout, arithmetic = self._layout, self._arithmetic
        size = 32 if layout.step_bits % 32 == 0 else layout.number_bits
        for side, source in enumerate(numbers):
            for index in range(layout.step_bits // size):
                part, bit = divmod(side * layout.step_bits + index * size, 32)
                target = self.memory.operands + (lane + part * layout.lanes)
                target.numbers(size)[bit // size] = source.numbers(size)[index]
            for k in range(0, arithmetic.products, arithmetic.together):
                patterns = Vector.load(source + k, arithmetic.together)
                for field, vector in enumerate(arithmetic.decode(patterns, side)):
                    vector.store(self._field(lane, side, field) + k)

    def load(self, output: Value, tiling_lane: Value, start: Value, count: Value) -> None:
        """Fill an output's window with `count` steps from `start` on, idle steps included.

        If the CPU's arithmetic is exact, this also adds those steps to the fault-free sum.
        """
        flow, job, layout, memory = self._flow, self._job, self._layout, self.memory
        products, rows = (
            self._arithmetic.products,
            [job.operand_row(tiling_lane, i) for i in (0, 1)],
        )
        zeros = flow.buffer(products, bits=layout.number_bits)
        for place in range(products):
            zeros[place] = 0
        healthy = self._sum_variable(Vector.load(memory.healthy + output, 1))
        with flow.each(count) as index:
            # An idle step before the dot product wraps around to a very large number.
            lane, step = output * self._width + index, start + index - layout.idle
            is_valid, has_operands = job.steps > step, job.steps + int(layout.holds_operands) > step
            k = step.at_most(job.steps - 1) * products
            self._load_lane(lane, [(row + k).either(has_operands, zeros) for row in rows])
            first = (is_valid & step.equals(0)).choose(1 << _FIRST, 0)
            memory.controls[lane] = first | is_valid.choose(1 << _VALID, 0)
            # No error is known yet.
            memory.fault_free[lane] = memory.results[lane] = memory.errors[lane] = 0
            if layout.is_exact:
                with flow.when(is_valid & job.has_starts.equals(0)):
                    healthy.value = self._arithmetic.add(flow, self._factors(lane), healthy.value)
        healthy.value.store(memory.healthy + output)
        memory.settled[output], memory.lookahead[output] = 0, count
        memory.controls[output * self._width] |= memory.history[output] << _HISTORY | 1 << _OPENS

    def mark(self, output: Value, draw: Draw, number: Value, start: Value, count: Value) -> None:
        """Mark the lanes of a loaded window in which an intermittent fault acts."""
        flow, stop = self._flow, start + count
        with flow.each((stop + WORD_STEPS - 1) // WORD_STEPS, start=start // WORD_STEPS) as word:
            marks = draw_marks(flow, draw, number.broadcast(1), word, stop).total()
            with flow.each_set_bit(marks) as bit:
                index = word * WORD_STEPS + bit - start  # An earlier step wraps around.
                with flow.when(count > index):
                    self.memory.controls[output * self._width + index] |= 1 << _ACTS

    def _transpose(self, source: Array, target: Array) -> None:
        """Turn a 32-bit number for each lane into 32 rows of memory, or the reverse."""
        words = self._layout.words
        transpose_bits(self._flow, source.vectors(words), target.vectors(words), 32)

    def _run_gates(self, program: Array, *, late: bool) -> None:
        """Run the early or the late gates, and fill the row BEFORE when they come to the site."""
        flow, header, words = self._flow, header_of(program), self._layout.words
        with each_piece(flow, program, early=not late, late=late) as (index, piece):
            with flow.when(index.equals(header.probed)):
                flow.call(header.probe, self.rows)
                # Lane `i` is bit `i // size` of 32-bit number `i % size` in a row.
                size, controls = 2 * words, self.memory.controls.vectors(words)
                now = Vector.load((self._site + NOW).numbers(32), size)
                moved = now.picked([2 * size - 1, *range(size - 1)], now << 1)
                moved.store((self._site + BEFORE).numbers(32))
                self._site[BEFORE] = self._site[BEFORE] & ~controls[_OPENS] | controls[_HISTORY]
            flow.call(piece, self.rows)

    def run_early_gates(self, program: Array, is_intermittent: Value, start: Value) -> None:
        """Run the gates that do not depend on the sums, for the windows from step `start` on."""
        flow, layout, memory = self._flow, self._layout, self.memory
        with flow.each(layout.sum_row // 32) as part:
            self._transpose(memory.operands + part * layout.lanes, self.rows + part * 32)
        self._site[ACTS] = 2**64 - 1
        has_memory = header_of(program).probe > 0
        # Only a unit with idle steps has control inputs.
        with flow.when(is_intermittent | has_memory | bool(layout.idle)):
            self._transpose(memory.controls, memory.controls)
            controls = memory.controls.vectors(layout.words)
            for bit in (_VALID, _FIRST):
                self.rows[layout.control_row + bit] = controls[bit]
            with flow.when(is_intermittent):
                self._site[ACTS] = controls[_ACTS]
            if layout.idle:
                # The cycle before had the same inputs, so there is no transition from it.
                with flow.when(has_memory & start.equals(0)):
                    self._site[ACTS] &= ~controls[_OPENS]
        self._run_gates(program, late=False)

    def remember(self, output: Value, count: Value) -> None:
        """Keep what drove the fault's site in the last step of an output's settled window."""
        lane, size = output * self._width + count - 1, 2 * self._layout.words
        now = (self._site + NOW).numbers(32)
        self.memory.history[output] = now[lane % size] >> lane // size & 1

    def run_late_gates(self, program: Array) -> None:
        """Turn the guesses into results."""
        self._transpose(self.memory.guesses, self.rows + self._layout.sum_row)
        self._run_gates(program, late=True)
        self._transpose(self.rows + self._layout.output_row, self.memory.results)

    def _result(self, lane: Value) -> Value:
        """Read a lane's result. The rows above a narrow sum's bits hold other nets."""
        return self.memory.results[lane] & (1 << self._arithmetic.result.width) - 1

    def _triggered(self, lane: Value, error: Vector, total: Vector, trigger: Value) -> Vector:
        """Predict a lane's error for the sum `total`, given its error for the last round's sum."""
        memory = self.memory
        before = as_singles(Vector.load(memory.guesses + lane, 1), self._arithmetic.result).word()
        is_new = (error.is_finite_single() & ~error.equals(0)).any()
        known = memory.errors[lane] = is_new.choose(error.word(), memory.errors[lane])
        cause = memory.causes[lane] = is_new.choose(before, memory.causes[lane])
        places_down = ((cause >> 23 & 0xFF) - (known >> 23 & 0xFF)).at_most(63)
        bits, now = trigger << 23 - _ERROR_BIT >> places_down & 0x7FFFFF, total.word()
        changed = ((now ^ cause) & bits).equals(0).choose(known, 0)
        return Vector.of(((now ^ before) & bits).equals(0).choose(error.word(), changed))

    def guess(self, output: Value, start: Value, count: Value, trigger: Value | None) -> None:
        """Guess the sums before an output's next steps, starting from its last right sum."""
        flow, memory, arithmetic = self._flow, self.memory, self._arithmetic
        settled, fmt, window = memory.settled[output], arithmetic.result, output * self._width
        stop = (settled + memory.lookahead[output]).at_most(count)
        total = self._sum_variable(as_singles(Vector.load(memory.totals + output, 1), fmt))
        with flow.each(window + stop, start=window + settled) as lane:
            expected = Vector.load(memory.fault_free + lane, 1)
            actual = as_singles(Vector.of(self._result(lane)), fmt)
            error = predicted = expected.minus_single(actual)
            if trigger is not None:
                predicted = self._triggered(lane, error, total.value, trigger)
            as_patterns(total.value, fmt).store(memory.guesses + lane)
            if self._layout.idle:
                with flow.when((lane - window + start).equals(self._layout.idle)):
                    total.value = Vector.of(flow.word(0))  # `first` is 1 in this step.
            fault_free = arithmetic.add(flow, self._factors(lane), total.value)
            fault_free.store(memory.fault_free + lane)
            total.value = arithmetic.rounded(fault_free.minus_single(predicted))
            with flow.when((~error.is_finite_single()).any()):
                # Expect Inf or NaN from the gates again, unless it came from a sum that was not
                # finite in the last round and is finite now.
                recovered = ~expected.is_finite_single() & fault_free.is_finite_single()
                total.value = recovered.choose(fault_free, actual)
        with flow.when(count > settled):
            # Converting a narrow NaN to FP32 and back may change its bits.
            memory.guesses[window + settled] = memory.totals[output]

    def check(self, output: Value, count: Value, is_open: Array) -> None:
        """Settle an output's steps up to the first wrong guess. If there is one, set `is_open`."""
        flow, memory = self._flow, self.memory
        settled, window = memory.settled[output], output * self._width
        with flow.when(count > settled):
            step = flow.variable(settled + 1)

            def is_right() -> Value:
                lane = window + step[0]
                return (count > step[0]) & memory.guesses[lane].equals(self._result(lane - 1))

            with flow.repeat_while(is_right):
                step[0] += 1
            memory.totals[output] = self._result(window + step[0] - 1)
            memory.settled[output] = step[0]
            memory.lookahead[output] = (step[0] - settled) * _LOOKAHEAD_PER_STEP + _LEAST_LOOKAHEAD
            is_open[0] |= (count > step[0]).choose(1, 0)


def _speculate(
    flow: Flow, job: Job, draw: Draw, share: Value, trigger: Value, *, layout: Layout
) -> None:
    """The kernel. A task sums `share` outputs, on the faulty gates or on the fault-free ones."""
    width, groups = flow.word(layout.lanes) // share, (job.outputs + share - 1) // share
    windows = _Windows(flow, job, layout, width)
    memory, steps = windows.memory, job.steps + layout.extra_steps
    tasks = groups if layout.is_exact else (job.has_starts > 0).choose(groups, groups * 2)
    with job.each_task(flow, layout, tasks) as task:
        is_faulty, first = groups > task, task % groups * share
        program = job.faulty.either(is_faulty, job.fault_free)
        outputs = (job.outputs - first).at_most(share)
        has_trigger, rounds = (is_faulty & (trigger > 0)).choose(1, 0), flow.variable(0)
        is_intermittent = is_faulty & draw.is_intermittent
        with flow.each(outputs) as output:
            memory.totals[output] = memory.healthy[output] = 0
            with flow.when(job.has_starts > 0):
                memory.totals[output] = job.sums[first + output]
            memory.history[output] = header_of(program).idle
        with flow.each((steps + width - 1) // width) as window:
            start = window * width
            count = (steps - start).at_most(width)
            with flow.each(outputs) as output:
                windows.load(output, job.output_lanes[first + output], start, count)
                with flow.when(is_intermittent):
                    windows.mark(output, draw, job.numbers[first + output], start, count)
            windows.run_early_gates(program, is_intermittent, start)
            is_open = flow.variable(1)
            with flow.repeat_while(lambda: is_open[0] > 0):
                for case in flow.cases(has_trigger, (0, 1)):
                    with flow.each(outputs) as output:
                        windows.guess(output, start, count, trigger if case else None)
                windows.run_late_gates(program)
                is_open[0], rounds[0] = 0, rounds[0] + 1
                with flow.each(outputs) as output:
                    windows.check(output, count, is_open)
            with flow.each(outputs) as output:
                windows.remember(output, count)
        with flow.when(is_faulty):
            job.scratch[2] = rounds[0]
        with flow.each(outputs) as output:
            job.sums[is_faulty.choose(0, job.outputs) + first + output] = memory.totals[output]
            if layout.is_exact:
                healthy = layout.arithmetic.finished(Vector.load(memory.healthy + output, 1))
                healthy.store(job.sums + (job.outputs + first + output))


@functools.cache
def speculation_kernel(layout: Layout) -> tuple[Callable[..., None], int]:
    """Return the prepared kernel, and the rows of memory that a thread needs besides the gates'.

    The kernel takes a `Job`, a `Draw`, the number of outputs in a task, and one of `TRIGGERS`. It
    writes (2, outputs) sums, and reports how many rounds one of the faulty tasks took.
    """
    # The results are transposed from SUM_ROWS rows, which may reach beyond the gates' memory.
    rows = 32 * sum(_numbers_per_lane(layout)) + SUM_ROWS
    kernel = Kernel(functools.partial(_speculate, layout=layout))
    return kernel.prepared(Job.example(layout), ALWAYS, 0, 0), rows
