"""What a library cell does: its pins, the Boolean function of each output, and its state.

`liberty.py` and `primitives.py` read cells into this form, and `flatten.py` puts them into the
design wherever they are instantiated.
"""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# A Boolean expression: either a pin's name, or a tuple of "not", "and", "or" or "xor" and its
# operands, such as ("and", "A", ("not", "B")).
Function = str | tuple["Function", ...]
TRUE: Function = ("and",)  # An AND of no operands is 1, and an OR of none is 0.
FALSE: Function = ("or",)
# The name by which a `Function` reads the cell's flip-flop or latch. No pin's name has a space.
STATE = " state"
_WIDEST_GATE = 10  # `single_gate` builds a truth table for at most this many variables


@dataclass(frozen=True, slots=True, kw_only=True)
class FlipFlop:
    """The flip-flop or latch in a library cell, described by functions of the cell's pins.

    Attributes:
        clock: The flip-flop is clocked when this rises.
        next_state: The value that it stores at that edge.
        load: While this is 1, the flip-flop is set or reset asynchronously.
        loaded: The value that it then takes.
        initial: Its value at time 0.
        transparent: It is a latch, which passes `next_state` for as long as `clock` is 1.
    """

    clock: Function
    next_state: Function
    load: Function = FALSE
    loaded: Function = FALSE
    initial: int = 0
    transparent: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class LibraryCell:
    """A cell of a Liberty file, or a user-defined primitive.

    Attributes:
        pins: The direction of each pin, "input" or "output", by name.
        outputs: The function of each output pin that we can simulate.
        flip_flop: The cell's flip-flop or latch, if it has one. Functions read its value as
            `STATE`. A clock gate is a latch, with an output that reads both it and the clock.
        flaw: Why an output is missing from `outputs`, as a phrase that follows the cell's name in
            the error message.
    """

    pins: Mapping[str, str]
    outputs: Mapping[str, Function] = field(default_factory=dict)
    flip_flop: FlipFlop | None = None
    flaw: str = "has no function in its library"


def joined(kind: str, operands: Sequence[Function]) -> Function:
    """Join operands by "and", "or" or "xor". A single operand is returned as it is."""
    return operands[0] if len(operands) == 1 else (kind, *operands)


def variables(function: Function) -> list[str]:
    """List the names that a function reads, once each and in order of appearance."""
    if isinstance(function, str):
        return [function]
    return list(dict.fromkeys(name for operand in function[1:] for name in variables(operand)))


def _evaluate(function: Function, values: Mapping[str, bool]) -> bool:
    if isinstance(function, str):
        return values[function]
    operands = [_evaluate(operand, values) for operand in function[1:]]
    if function[0] == "xor":
        return functools.reduce(operator.xor, operands)
    return {"not": not all(operands), "and": all(operands), "or": any(operands)}[str(function[0])]


@functools.cache
def single_gate(function: Function) -> str | None:
    """If a single gate computes `function`, return its kind, such as "nand". Else return None."""
    names = variables(function)
    if not 0 < len(names) <= _WIDEST_GATE:
        return None
    rows = list(itertools.product((False, True), repeat=len(names)))
    table = [_evaluate(function, dict(zip(names, row, strict=True))) for row in rows]
    for plain, inverted, results in (
        ("and", "nand", [all(row) for row in rows]),
        ("or", "nor", [any(row) for row in rows]),
        ("xor", "xnor", [sum(row) % 2 == 1 for row in rows]),
    ):
        if table == results:
            return plain if len(names) > 1 else "buf"
        if table == [not result for result in results]:
            return inverted if len(names) > 1 else "not"
    return None
