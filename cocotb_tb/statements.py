"""Writing a netlist's wires as Verilog statements that take little time to compile.

Verilator and g++ spend more time on a statement or a variable than on an operator. So two things
are done to the text, neither of which changes an operator or its operands:

- A net that has one reader is written inside that reader's expression.
- The statements are cut into tasks. A net that only its own task reads is held in a local
  variable of that task, which is used again for another net after its last reader.

The other nets, and the flip-flops' input pins, are variables of the module. `lanes.py` writes that
module around the tasks.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stuckat.gates.netlist.verilog import KEEP_STATE, NET, Wires

WORD = "longint unsigned"  # every variable's type, which Verilator reads faster than `reg [63:0]`
OUTPUT_BITS = "outputs"  # the module must declare this array, with a word for each output bit

_LONGEST_NESTED = 200  # in pieces of text, which limits how deeply Verilator and g++ must recurse
_STATEMENTS_PER_TASK = 5000  # at most


class _Statement(NamedTuple):
    """An assignment to `wire`. Its expression is in pieces, and each odd one is a net's name."""

    wire: str
    pieces: list[str]


def _nested(wires: Wires) -> Iterator[_Statement]:
    """Yield the wires in order, with most nets that have one reader moved into that reader."""
    split = {wire: NET.split(expression) for wire, expression in wires.items()}
    reads = Counter(net for pieces in split.values() for net in pieces[1::2])
    moved: dict[str, list[str]] = {}
    for wire, own in split.items():
        pieces = own[:1]
        for net, text in zip(own[1::2], own[2::2], strict=True):
            if inner := moved.pop(net, None):
                pieces[-1] += "(" + inner[0]
                pieces += inner[1:]
                pieces[-1] += ")" + text
            else:
                pieces += (net, text)
        # A flip-flop stays in its place, since it must be read before its input pin is assigned.
        if reads.get(wire) == 1 and len(pieces) < _LONGEST_NESTED and KEEP_STATE not in wires[wire]:
            moved[wire] = pieces
        else:
            yield _Statement(wire, pieces)


def _task_body(
    statements: Sequence[_Statement], numbers: range, last_read: dict[str, int], shared: list[str]
) -> str:
    """Write some statements, and the declarations of their local variables.

    Args:
        statements: All the statements.
        numbers: The indices of those that belong to this task.
        last_read: For each net, the index of the last statement that reads it.
        shared: The module's variables, to which those that the task assigns are added.
    """
    held_in: dict[str, str] = {}  # the local variable of each net that is still to be read
    variables: list[str] = []
    free: list[str] = []
    lines = []
    for number in numbers:
        wire, pieces = statements[number]
        value = "".join([held_in.get(piece, piece) for piece in pieces])
        for net in pieces[1::2]:
            if last_read[net] == number and net in held_in:
                free.append(held_in.pop(net))
        if wire.startswith("o"):
            target = f"{OUTPUT_BITS}[{wire[1:]}]"
        elif wire.endswith("]"):  # an element of one of the module's arrays
            target = wire
        elif last_read.get(wire, -1) in numbers:
            if not free:
                variables.append(f"t{len(variables)}")
                free.append(variables[-1])
            target = held_in[wire] = free.pop()
        else:
            target = wire
            shared.append(wire)
        lines.append(f"    {target} = {value};")
    declarations = [f"    {WORD} {variable};" for variable in variables]
    return "\n".join(declarations + lines)


def to_tasks(wires: Wires) -> tuple[str, list[str]]:
    """Turn 64-bit wires into tasks that evaluate each of them once, in their order.

    Returns:
        The declarations of the module's variables and tasks, and the tasks' names in the order in
        which they must be called.
    """
    statements = list(_nested(wires))
    last_read = {net: at for at, (_, pieces) in enumerate(statements) for net in pieces[1::2]}
    # An even number of equal tasks keeps two compilers equally busy.
    count = 2 * math.ceil(len(statements) / (2 * _STATEMENTS_PER_TASK))
    bounds = [len(statements) * task // count for task in range(count + 1)]
    shared: list[str] = []
    bodies = {
        f"gates{task}": _task_body(statements, range(*ends), last_read, shared)
        for task, ends in enumerate(itertools.pairwise(bounds))
    }
    lines = [f"  {WORD} {name};" for name in shared]
    lines += [f"  task automatic {name};\n{body}\n  endtask" for name, body in bodies.items()]
    return "\n".join(lines), list(bodies)
