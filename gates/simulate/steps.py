"""One clock cycle of a netlist as a table of steps, and programs that run a part of that table.

A *step* computes a two-input function, given as a truth table, from the results of two other steps
(see `machine.py`). From first to last, the table has:

- a *port* step for each input bit, which computes nothing and is given its value from outside;
- the steps of each gate, in the netlist's order. An input copies its port, and a gate with more
  than two pins takes one step for each further pin;
- an *output* step for each output bit, which copies the net that drives it;
- a *next-state* step for each flip-flop, which copies the net on its data pin.

A flip-flop's own step, its *state* step, copies its next-state step. That one comes later in the
table, so it still holds what the previous cycle left there.

Every fault site is thus an operand or the result of exactly one step, and while a fault is armed
(see `effects.py`) it is just another truth table for that step. In an unrolled netlist
(`unrolling.py`), one fault changes several steps in this way.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, fault_fields
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.effects import ARMED_BY, HAS_MEMORY, INVERTS
from stuckat.gates.simulate.machine import COPY, ONE, OPERATIONS, ZERO, Program

Indices = NDArray[np.int64]

_OPERATIONS = OPERATIONS | {"input": (COPY, 0), "dff": (COPY, 0)}
_RIGHT = 0b1010  # the truth table that copies the right operand


@Kernel
def _search(
    flow: Flow, first_edge: Array, targets: Array, reached: Array, queue: Array, seeds: Value
) -> None:
    """Mark all that is reachable from the first `seeds` nodes of `queue`, which are marked."""
    head, tail = flow.variable(0), flow.variable(seeds)
    with flow.repeat_while(lambda: tail[0] > head[0]):
        with flow.each_in_group(first_edge, queue[head[0]]) as edge:
            queue[tail[0]] = target = targets[edge]
            tail[0] += reached[target] ^ 1
            reached[target] = 1
        head[0] += 1


class _Edges:
    """A directed graph on `nodes` nodes, with an edge from each of `sources` to its target."""

    def __init__(self, nodes: int, sources: Indices, targets: Indices) -> None:
        self._nodes = nodes
        self._first_edge = np.append(0, np.cumsum(np.bincount(sources, minlength=nodes)))
        self._targets = targets[np.argsort(sources, kind="stable")]

    def reachable(self, seeds: Indices) -> Indices:
        """List the seeds and all nodes that a path from one of them leads to, in rising order."""
        seeds = np.unique(seeds)
        reached, queue = np.zeros(self._nodes, np.bool_), np.empty(self._nodes + 1, np.int64)
        reached[seeds], queue[: len(seeds)] = True, seeds
        _search(self._first_edge, self._targets, reached, queue, len(seeds))
        return np.flatnonzero(reached)


@Kernel
def _assign_rows(
    flow: Flow, program: Array, steps: Value, fixed: Value, scratch: Array, values: Value
) -> None:
    """Replace the numbers of values in a program with rows, which are reused when they fall free.

    The values below `fixed` keep their numbers. A step's target is never one of its operands.
    `scratch` has three zeroed words for each of the `values`.
    """
    last_use, row_of, free = (scratch + values * part for part in range(3))
    with flow.each(steps) as index:
        for field in range(3):
            last_use[program[index * 4 + field]] = index
    with flow.each(fixed) as value:
        row_of[value], last_use[value] = value, steps
    used, free_count = flow.variable(fixed), flow.variable(0)
    with flow.each(steps) as index:
        step = program + index * 4
        with flow.when(step[0] >= fixed):
            with flow.when(free_count[0].equals(0)):
                free[0], free_count[0] = used[0], 1
                used[0] += 1
            free_count[0] -= 1
            row_of[step[0]] = free[free_count[0]]
        for field in range(3):
            value = step[field]
            step[field] = row_of[value]
            with flow.when(last_use[value].equals(index)):
                free[free_count[0]], last_use[value] = row_of[value], steps
                free_count[0] += 1


class Part(NamedTuple):
    """A program that runs some steps of the table.

    Attributes:
        program: Those steps, in order, with rows of memory as their targets and operands.
        rows: How many rows it uses.
        given: The other steps whose results it needs, in rising order. It expects them in its first
            rows.
        kept_rows: The rows that hold the results which the caller asked to keep.
    """

    program: Program
    rows: int
    given: Indices
    kept_rows: Indices


class Changes(NamedTuple):
    """What some faults do to a table's steps. Each array has one entry for each change.

    Attributes:
        owners: The index of the fault.
        steps: The step that it changes.
        inverting: A truth table of that step's operands, which is 1 where the fault inverts the
            step's result if it is armed.
        arming: A truth table of the same operands, which is 1 where this change is armed for the
            next cycle.
    """

    owners: Indices
    steps: Indices
    inverting: Indices
    arming: Indices


class StepTable:
    """The steps of one cycle of a netlist.

    Args:
        netlist: A circuit of logic and plain flip-flops.
        twins: If that is an unrolled netlist, this lists the faults in it that a fault stands for.

    Attributes:
        operands: (steps, 2): the steps that each one reads, left and then right.
        truths: (steps,) truth tables.
        ports: The port step of each input bit.
        states: The state step of each flip-flop.
        outputs: The output step of each output bit.
        next_states: The next-state step of each flip-flop.
        sources: `ports` and then `states`. Their values decide all others in the same cycle.
    """

    def __init__(
        self, netlist: Netlist, twins: Callable[[Fault], list[Fault]] | None = None
    ) -> None:
        self._twins = twins
        inputs, flip_flops = netlist.input_bits, np.array(netlist.flip_flops, np.int64)
        pin_counts = np.fromiter(map(len, netlist.fanin), np.int64, len(netlist))
        first_pin = np.cumsum(pin_counts) - pin_counts
        # A gate without pins reads the next gate's, and ignores it. The 0 serves the last gate.
        pin_nets = np.fromiter(itertools.chain(*netlist.fanin, [0]), np.int64)
        step_counts = np.maximum(pin_counts - 1, 1)
        self._last_step = inputs + np.cumsum(step_counts) - 1
        self._first_step = self._last_step + 1 - step_counts
        self.ports, self.states = np.arange(inputs), self._last_step[flip_flops]
        self.outputs = self._last_step[-1] + 1 + np.arange(len(netlist.output_nets))
        self.next_states = self.outputs[-1] + 1 + np.arange(len(flip_flops))
        self.sources = np.append(self.ports, self.states)

        gate = np.repeat(np.arange(len(netlist)), step_counts)
        step = inputs + np.arange(len(gate))
        position = step - self._first_step[gate]
        pin_steps = self._last_step[pin_nets]
        left = np.where(position == 0, pin_steps[first_pin[gate]], step - 1)
        right = pin_steps[first_pin[gate] + position + (pin_counts[gate] > 1)]
        truth, invert = np.array([_OPERATIONS[kind] for kind in netlist.kinds]).T
        copied = np.append(
            self._last_step[list(netlist.output_nets)], pin_steps[first_pin[flip_flops]]
        )
        self.operands = np.column_stack(
            [np.concatenate([self.ports, side, copied]) for side in (left, right)]
        )
        self.operands[self._last_step[pin_counts == 0]] = 0
        self.operands[self._last_step[:inputs]] = self.ports[:, np.newaxis]
        self.operands[self.states] = self.next_states[:, np.newaxis]
        self.truths = np.full(len(self), COPY)
        self.truths[step] = truth[gate]
        self.truths[self._last_step] ^= invert

        # A flip-flop's pin is read by its next-state step.
        self._first_step[flip_flops] = self.next_states
        self._is_source = np.zeros(len(self), np.bool_)
        self._is_source[self.sources] = True
        readers, read = np.arange(len(self)).repeat(2), self.operands.ravel()
        # A state step has nothing to copy unless its next-state step runs too.
        self._forward = _Edges(
            len(self), np.append(read, self.states), np.append(readers, self.next_states)
        )
        in_cycle = ~self._is_source[readers]
        self._backward = _Edges(len(self), readers[in_cycle], read[in_cycle])

    def __len__(self) -> int:
        return len(self.operands)

    def faulty_steps(self, faults: Sequence[Fault]) -> Changes:
        """List the changes that faults make: at least one for each fault, in the faults' order."""
        if self._twins is None:
            return Changes(np.arange(len(faults)), *self._changed_steps(faults))
        twins = list(map(self._twins, faults))
        # A fault without twins can reach no output. It gets a change that changes nothing.
        placeholder = [Fault(0, GATE_OUTPUT, 0)]
        steps, inverting, arming = self._changed_steps(
            [twin for own in twins for twin in own or placeholder]
        )
        counts = np.array([len(own) for own in twins])
        owners = np.repeat(np.arange(len(faults)), np.maximum(counts, 1))
        return Changes(owners, steps, np.where(counts[owners] > 0, inverting, ZERO), arming)

    def _changed_steps(self, faults: Sequence[Fault]) -> tuple[Indices, Indices, Indices]:
        """Return the last three fields of `Changes`, for faults of the table's own netlist."""
        gate, pin, types, _ = fault_fields(faults)
        steps = self.outputs[0] + gate  # for a fault on an output, `gate` is the output bit
        on_stem, on_pin = pin == GATE_OUTPUT, (pin != GATE_OUTPUT) & (pin != OUTPUT_PORT)
        steps[on_stem] = self._last_step[gate[on_stem]]
        steps[on_pin] = self._first_step[gate[on_pin]] + np.maximum(pin[on_pin] - 1, 0)
        # These are truth tables of the step's operands: the value that drives the site, whether
        # the armed fault inverts it, and whether the step's result follows the site.
        truths, sides = self.truths[steps], [pin == 0, on_pin]
        driver = np.select(sides, [COPY, _RIGHT], truths)
        inverted = (driver ^ ONE) * INVERTS[types, 0] | driver * INVERTS[types, 1]
        follows_left = ((truths ^ truths >> 2) & 0b0011) * 0b0101
        follows_right = ((truths ^ truths >> 1) & 0b0101) * 0b0011
        follows = np.select(sides, [follows_left, follows_right], ONE)
        arming = np.where(HAS_MEMORY[types], driver ^ ONE * (1 - ARMED_BY[types]), ONE)
        return steps, inverted & follows, arming

    def cone(self, steps: Indices) -> Indices:
        """List the steps that a change in these can disturb, in this cycle or in any later one."""
        return self._forward.reachable(steps)

    def needed_for(self, steps: Indices) -> Indices:
        """List the steps that compute these from the `sources` of the same cycle."""
        needed = self._backward.reachable(steps)
        return needed[~self._is_source[needed]]

    def part(self, steps: Indices, kept: Indices) -> Part:
        """Write the program for some steps.

        Args:
            steps: The steps to run, in rising order.
            kept: The steps whose results must stay in memory after a pass. Those of next-state
                steps always do.
        """
        read = np.append(self.operands[steps], kept)
        # The kernel's values are the given steps, then the ones that stay, and then the others.
        value_of = np.full(len(self), -1, np.int32)
        value_of[steps] = 0
        given = np.unique(read[value_of[read] < 0])
        staying = np.union1d(kept[value_of[kept] == 0], steps[steps > self.outputs[-1]])
        fixed = np.append(given, staying)
        value_of[steps] = len(fixed) + np.arange(len(steps))
        value_of[fixed] = np.arange(len(fixed))
        program = np.empty((len(steps), 4), np.int32)
        program[:, 0], program[:, 3] = value_of[steps], self.truths[steps]
        program[:, 1:3] = value_of[self.operands[steps]]
        values = len(fixed) + len(steps)
        _assign_rows(program, len(steps), len(fixed), np.zeros(3 * values, np.int32), values)
        rows = max(len(fixed), int(program[:, 0].max(initial=0)) + 1)
        return Part(program, rows, given, value_of[kept].astype(np.int64))
