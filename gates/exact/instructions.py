"""Write the vector instructions for a few hundred gates, as LLVM's intermediate representation.

`straight_line.py` cuts a unit's gates into pieces, and this module turns each into the body of a
function. The gates are simplified, and become three-input instructions on a CPU with AVX-512, or
two-input instructions on any other.

A gate is so cheap that every other instruction counts. So two jobs are not left to LLVM, which
does them poorly on such code. Each value is computed plain or inverted, whichever needs no NOT
instruction. And the values that do not fit in registers are chosen by looking ahead.

As in `logic.py`, a *literal* is `2 * node`, plus 1 if the node's value is inverted.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.schedule import free_values_early
from stuckat.gates.exact.ternary import cover

TERNARY_WORDS = 8  # the 64-bit words in one of AVX-512's registers

_TERNARY = "@llvm.x86.avx512.pternlog.q.512"


class Piece(NamedTuple):
    """The gates of one function, with the rows that it loads and stores.

    Its values are numbered in order: 0 and 1 for the constants, then the loads, then the gates.
    """

    loads: Sequence[tuple[int, int]]  # each row to load, and 1 if it holds its value inverted
    gates: Sequence[tuple[str, Sequence[int]]]  # each gate's kind, and the values on its pins
    stores: Sequence[tuple[int, int, int]]  # (row, value, 1 if it is to be stored inverted)


# An instruction's input literals, and what it does: "and", "or", "xor", or a truth table.
Instruction = tuple[Sequence[int], str | int]


def _two_input_instructions(logic: Logic, wanted: Sequence[int]) -> dict[int, Instruction]:
    """Choose an instruction for each node, and list them by the literal that each computes.

    An AND may invert one of its inputs at no cost. If it would have to invert both, an OR computes
    the node's inverse instead.
    """
    instructions: dict[int, Instruction] = {}
    computed = {node: 2 * node for node in range(logic.first)}
    for node in logic.needed(wanted):
        if node < logic.first:
            continue
        is_xor, *literals = logic.nodes[node]
        inputs = [computed[literal >> 1] for literal in literals]
        inverted = sum(ours != theirs for ours, theirs in zip(literals, inputs, strict=True))
        if is_xor:
            computed[node] = 2 * node + inverted % 2
            instructions[computed[node]] = inputs, "xor"
        else:
            computed[node] = 2 * node + inverted // 2
            instructions[computed[node]] = (inputs, "or") if inverted == 2 else (literals, "and")
    return instructions


class _Writer:
    """Writes a function's body, and keeps track of which nodes are in registers.

    Loads and stores are volatile, so that LLVM keeps them as they are written.

    Args:
        words: The 64-bit words in a row of memory, and in a register.
        uses: For each node, the numbers of the instructions that read it, latest first.
        rows: For each input node, its row of memory.
    """

    def __init__(self, words: int, uses: dict[int, list[int]], rows: Mapping[int, int]) -> None:
        self.vector, self._uses = f"<{words} x i64>", uses
        self.lines: list[str] = []
        self._registers: dict[int, tuple[str, int]] = {}  # node: (name in the IR, literal)
        self._copies = {node: ("%rows", row, 2 * node) for node, row in rows.items()}
        self._free_slots: list[int] = []
        self.slots = 0  # how many values the stack must be able to hold

    def emit(self, text: str) -> str:
        """Add an instruction, and return the name of its result."""
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def _address(self, base: str, row: int) -> str:
        return self.emit(f"getelementptr {self.vector}, ptr {base}, i64 {row}")

    def read(self, literal: int) -> str:
        """Return a literal's name in the IR, after loading or inverting its node if need be."""
        node = literal >> 1
        if node == 0:
            return f"splat (i64 {-literal})"
        if node not in self._registers:
            base, row, stored = self._copies[node]
            loaded = self.emit(f"load volatile {self.vector}, ptr {self._address(base, row)}")
            self._registers[node] = loaded, stored
        name, held = self._registers[node]
        return name if held == literal else self.emit(f"xor {self.vector} {name}, splat (i64 -1)")

    def define(self, literal: int, text: str) -> None:
        """Add the instruction that computes a literal."""
        self._registers[literal >> 1] = self.emit(text), literal

    def store(self, literal: int, row: int, base: str = "%rows") -> None:
        name = self.read(literal)
        self.lines.append(f"store volatile {self.vector} {name}, ptr {self._address(base, row)}")
        if literal > 1 and self._registers[literal >> 1][1] == literal:
            self._copies.setdefault(literal >> 1, (base, row, literal))

    def release(self, now: int, registers: int) -> None:
        """Forget the values that are not needed after instruction `now`, and evict any too many.

        The value to go is the one that is next needed latest. One that is in memory already counts
        as further off, because it needs no store.
        """

        def distance(node: int) -> int:
            return (self._uses[node][-1] - now) * (4 if node in self._copies else 1)

        for node in list(self._registers):
            uses = self._uses[node]
            while uses and uses[-1] <= now:
                uses.pop()
            if not uses:
                del self._registers[node]
                base, slot, _ = self._copies.get(node, ("", 0, 0))
                if base == "%stack":
                    self._free_slots.append(slot)
        while len(self._registers) > registers:
            node = max(self._registers, key=distance)
            if node not in self._copies:
                slot = self._free_slots.pop() if self._free_slots else self.slots
                self.slots = max(self.slots, slot + 1)
                self.store(self._registers[node][1], slot, "%stack")
            del self._registers[node]


def declarations(words: int) -> str:
    """Return the IR that must come before the functions that `function_body` writes."""
    vector = f"<{words} x i64>"
    ternary = f"declare {vector} {_TERNARY}({vector}, {vector}, {vector}, i32)"
    return ternary if words == TERNARY_WORDS else ""


def function_body(piece: Piece, words: int) -> list[str]:
    """Write the lines of IR that compute a piece on the rows of `words` words at `%rows`."""
    logic = Logic(len(piece.loads))
    literals = [0, 1, *(2 * node + inverted for node, (_, inverted) in enumerate(piece.loads, 1))]
    for kind, pins in piece.gates:
        literals.append(logic.gate(kind, (literals[pin] for pin in pins)))
    stores: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for row, value, inverted in piece.stores:
        stores[literals[value] >> 1].append((literals[value] ^ inverted, row))
    wanted = [literal for targets in stores.values() for literal, _ in targets]
    is_ternary = words == TERNARY_WORDS
    instructions = cover(logic, wanted) if is_ternary else _two_input_instructions(logic, wanted)
    computes = {literal >> 1: literal for literal in instructions}
    reads = {
        node: [source >> 1 for source in instructions[literal][0]]
        for node, literal in computes.items()
    }
    order = [*(node for node in stores if node < logic.first), *free_values_early(reads)]
    uses: dict[int, list[int]] = defaultdict(list)
    for index, node in reversed(list(enumerate(order))):
        for source in reads.get(node, ()):
            uses[source].append(index)
    writer = _Writer(words, uses, {node: row for node, (row, _) in enumerate(piece.loads, 1)})
    vector = writer.vector
    for index, node in enumerate(order):
        if node in computes:
            inputs, operation = instructions[computes[node]]
            names = [writer.read(literal) for literal in inputs]
            if isinstance(operation, int):
                # The truth table ignores the inputs that are repeated to make up three.
                arguments = "".join(f"{vector} {name}, " for name in (names * 3)[:3])
                text = f"call {vector} {_TERNARY}({arguments}i32 {operation})"
            else:
                text = f"{operation} {vector} {', '.join(names)}"
            writer.define(computes[node], text)
        for literal, row in stores.get(node, ()):
            writer.store(literal, row)
        # A few registers are left for the next instruction's inputs.
        writer.release(index, 29 if is_ternary else 15)
    return [f"%stack = alloca {vector}, i32 {writer.slots}", *writer.lines, "ret void"]
