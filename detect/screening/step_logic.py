"""One step of a dot product, with extra gates that tell the test generator what a matmul can do.

The test generator in `gates/atpg/` may set every input as it likes, and counts any changed output
bit. A matmul is weaker in both ways. It cannot put just any value into the running sum, and its
result does not show which NaN a sum is, or the sign of a zero. `constrained_step` wraps a step's
logic in gates that say so, for `proofs.py`.

The step's inputs and outputs are those that `circuits.py` describes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from stuckat.core.formats import Format
from stuckat.detect.screening.vectors import Arithmetic
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine

# The sets of steps in which a fault may be detected. The first two each hold every step of a vector
# up to a fault's first error, so a fault that is untestable in either shows in no vector.
#
#   any_nan   The old sum may be any NaN, and a change from one NaN to another is no error.
#   one_nan   The old sum may be only the healthy unit's NaN, and a change to another is an error.
#   simple    The step adds its products to a finite sum, so a vector is easily built around it.
Steps = Literal["any_nan", "one_nan", "simple"]


class _Gates:
    """A copy of a step's logic, with a buffer on each input and output, to which gates are added.

    The added gates read the inputs before their buffers, so no fault of the step reaches them.
    """

    def __init__(self, step: Netlist) -> None:
        offset = step.input_bits
        self.kinds = ["input"] * offset + ["buf"] * offset + list(step.kinds[offset:])
        self.fanin: list[tuple[int, ...]] = [()] * offset + [(net,) for net in range(offset)]
        self.fanin += [tuple(pin + offset for pin in pins) for pins in step.fanin[offset:]]
        self.outputs = [self.add("buf", net + offset) for net in step.output_nets]

    def add(self, kind: str, *pins: int) -> int:
        self.kinds.append(kind)
        self.fanin.append(pins)
        return len(self.kinds) - 1

    def all_of(self, *nets: int) -> int:
        return self.add("and", self.add("one"), self.add("one"), *nets)

    def any_of(self, *nets: int) -> int:
        return self.add("or", self.add("zero"), self.add("zero"), *nets)

    def none_of(self, *nets: int) -> int:
        return self.add("not", self.any_of(*nets))

    def equals(self, nets: Sequence[int], value: int) -> int:
        ones = [net for bit, net in enumerate(nets) if value >> bit & 1]
        return self.all_of(*ones, self.none_of(*(net for net in nets if net not in ones)))

    def is_nan(self, number: Sequence[int], fmt: Format) -> int:
        mantissa, exponent = number[: fmt.man_bits], number[fmt.man_bits : -1]
        return self.all_of(*exponent, (self.any_of if fmt.has_inf else self.all_of)(*mantissa))


def _own_nan(step: Netlist) -> int:
    """Return the bits of a unit's NaN. An input of all ones is a NaN in every format."""
    outputs = next(FastEngine(step).simulate([np.ones((1, step.input_bits), np.uint8)]))
    return int(to_words(outputs)[0])


def _is_reachable(gates: _Gates, step: Netlist, unit: Arithmetic, steps: Steps) -> int:
    """Add gates that are true for every old sum that a screening vector can give, and a few more.

    A finite sum is a multiple of the smallest product, since rounding only clears its low bits, and
    it is less than twice `unit.length` of the largest.
    """
    operand, fmt = unit.operand, unit.accumulator
    old_sum = range(step.input_bits - fmt.width, step.input_bits)
    mantissa, exponent = old_sum[: fmt.man_bits], old_sum[fmt.man_bits : -1]
    quantum = 2 * (1 - operand.bias - operand.man_bits)  # log2 of the smallest product
    bound = 2 * unit.length * operand.largest**2
    top = int(math.log2(min(bound, fmt.largest))) + fmt.bias
    finite = []
    for field in range(top + 1):
        zeros = quantum - (max(field, 1) - fmt.bias - fmt.man_bits)
        if zeros <= fmt.man_bits or field == 0:
            low_bits = gates.none_of(*mantissa[: max(zeros, 0)])
            finite.append(gates.all_of(gates.equals(exponent, field), low_bits))
    is_nan = gates.is_nan(old_sum, fmt)
    cases = [gates.all_of(gates.any_of(*finite), gates.none_of(is_nan))]
    if steps != "simple":
        cases.append(is_nan if steps == "any_nan" else gates.equals(old_sum, _own_nan(step)))
        if fmt.has_inf and (operand.has_inf or bound > fmt.largest):
            cases.append(gates.all_of(*exponent, gates.none_of(*mantissa)))
    return gates.any_of(*cases)


def _is_driven_rightly(gates: _Gates, step: Netlist, unit: Arithmetic, steps: Steps) -> int:
    """Add gates that are true if the controls `valid` and `first` are set as in a vector."""
    valid = 2 * unit.products * unit.operand.width
    first, magnitude = valid + 1, range(valid + 2, step.input_bits - 1)
    cases = [gates.all_of(valid, gates.none_of(first))]
    if steps != "simple":
        idle = gates.none_of(*range(first + 1))
        cases += [idle, gates.all_of(valid, first, gates.none_of(*magnitude))]
    return gates.any_of(*cases)


def constrained_step(
    step: Netlist, unit: Arithmetic, faults: Iterable[Fault], steps: Steps
) -> tuple[Netlist, list[Fault]]:
    """Wrap a step's logic, so that a fault is detected only if it changes the value of a real sum.

    Args:
        step: The logic, from `Circuit.steps`.
        unit: Its number formats.
        faults: Faults of `step`.
        steps: The steps in which a fault may be detected. In all others, the outputs are 0.

    Returns:
        A netlist with the same inputs, and the same faults in its numbering.
    """
    gates, fmt = _Gates(step), unit.accumulator
    allowed = gates.all_of(
        _is_reachable(gates, step, unit, steps), _is_driven_rightly(gates, step, unit, steps)
    )
    *magnitude, sign = gates.outputs
    is_nan = gates.add("zero") if steps == "one_nan" else gates.is_nan(gates.outputs, fmt)
    is_number = gates.none_of(is_nan)
    value = [gates.all_of(net, is_number) for net in magnitude]
    value += [gates.all_of(sign, is_number, gates.any_of(*magnitude)), is_nan]
    outputs = tuple(gates.all_of(net, allowed) for net in value)
    netlist = Netlist(
        unit=step.unit,
        kinds=tuple(gates.kinds),
        fanin=tuple(gates.fanin),
        stage_of=(0,) * len(gates.kinds),
        stages=(Stage(name="step"),),
        inputs=step.inputs,
        outputs=(Port(name="value", nets=outputs, role="data"),),
    )
    return netlist, [
        Fault(gates.outputs[fault.gate], GATE_OUTPUT, fault.stuck_at)
        if fault.pin == OUTPUT_PORT
        else fault._replace(gate=fault.gate + step.input_bits)
        for fault in faults
    ]
