"""Compile part of a netlist, with one fault or none, to straight-line vector code.

The fault simulator in `gates/simulate/` interprets a table of gates. But sending a model's matmuls
through a unit runs the same few gates billions of times, so this module turns each gate into an
instruction instead. `chains.py` calls the compiled code once for each step of a dot product.

The code works on rows of memory, each of which holds one net's value in 512 separate simulations.
The rows of the inputs come first, then those of the outputs, and then those of the nets that one
piece passes to a later one.

A *piece* is a function of about 500 instructions. The code is cut into pieces because LLVM is slow
on longer functions, and so that a new fault needs only one piece to be compiled again.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stuckat.core.files.atomic import digest
from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.schedule import by_stage, free_values_early
from stuckat.gates.exact.ternary import cover
from stuckat.gates.jit.compiler import Library, target_cpu
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist

WORDS = 8  # the 64-bit words in a row of memory, which fill one 512-bit register

_INSTRUCTIONS_IN_A_PIECE = 500
_VERSION = "4"  # part of the cache's key: change it whenever a piece would compile to other code
_ROW, _HALF_ROW = (f"<{words} x i64>" for words in (WORDS, WORDS // 2))
_ONES = "splat (i64 -1)"
_TERNARY = "@llvm.x86.avx512.pternlog.q.512"
# Without AVX-512, a piece runs its instructions twice, once on each half of the rows.
_BOTH_HALVES = """define void @piece{number}(ptr %rows) nounwind {{
call void @half{number}(ptr %rows)
%upper = getelementptr i8, ptr %rows, i64 32
call void @half{number}(ptr %upper)
ret void
}}"""


class Piece(NamedTuple):
    """The gates of one function, with the rows that it loads and stores.

    Its values are numbered in order: 0 and 1 for the constants, then the loads, then the gates.
    """

    loads: Sequence[int]  # the rows to load
    gates: Sequence[tuple[str, Sequence[int]]]  # each gate's kind, and the values on its pins
    stores: Sequence[tuple[int, int]]  # (row, value) pairs


def _has_ternary() -> bool:
    """Tell whether the CPU has AVX-512's instruction for any function of three inputs."""
    return "+avx512f" in target_cpu()[1]


def _instructions(piece: Piece, *, ternary: bool) -> list[str]:
    """Write the LLVM IR for the body of a piece.

    Without AVX-512 (`ternary` is false), the instructions work on half a row, so that the values
    fit in the CPU's narrower registers.
    """
    logic, vector = Logic(len(piece.loads)), _ROW if ternary else _HALF_ROW
    literals = [0, 1, *range(2, 2 * logic.first, 2)]
    for kind, pins in piece.gates:
        literals.append(logic.gate(kind, (literals[pin] for pin in pins)))
    stores: dict[int, list[tuple[int, int]]] = {}
    for row, value in piece.stores:
        stores.setdefault(literals[value] >> 1, []).append((row, literals[value]))
    wanted = [literals[value] for _, value in piece.stores]
    functions = cover(logic, wanted) if ternary else {}
    if functions:
        computed = free_values_early({literal: reads for literal, (reads, _) in functions.items()})
    else:
        computed = [2 * node for node in logic.needed(wanted) if node >= logic.first]
    lines: list[str] = []

    def emit(text: str) -> str:
        lines.append(f"%v{len(lines)} = {text}")
        return f"%v{len(lines) - 1}"

    def address(row: int) -> str:
        return emit(f"getelementptr {_ROW}, ptr %rows, i64 {row}")

    def value_of(literal: int) -> str:
        """Return a literal's name in the IR. An input is loaded when it is first used."""
        if literal not in names and literal ^ 1 not in names:
            row = address(piece.loads[literal // 2 - 1])
            names[literal & ~1] = emit(f"load {vector}, ptr {row}")
        return names.get(literal) or emit(f"xor {vector} {names[literal ^ 1]}, {_ONES}")

    names = {0: "zeroinitializer"}
    for literal in [*(2 * node for node in stores if node < logic.first), *computed]:
        if literal in functions:
            leaves, truth = functions[literal]
            padded = (leaves * 3)[:3]  # the truth table ignores the repeated inputs
            inputs = "".join(f"{_ROW} {value_of(leaf)}, " for leaf in padded)
            names[literal] = emit(f"call {_ROW} {_TERNARY}({inputs}i32 {truth})")
        elif literal >> 1 >= logic.first:
            is_xor, left, right = logic.nodes[literal >> 1]
            operation = "xor" if is_xor else "and"
            names[literal] = emit(f"{operation} {vector} {value_of(left)}, {value_of(right)}")
        for row, stored in stores.get(literal >> 1, ()):
            lines.append(f"store {vector} {value_of(stored)}, ptr {address(row)}")
    return lines


def _compile_pieces(pieces: Sequence[Piece], title: str | None = None) -> tuple[Library, list[int]]:
    """Compile pieces into one library, and return it with the address of each piece's function."""
    ternary = _has_ternary()

    def source() -> str:
        lines = [f"declare {_ROW} {_TERNARY}({_ROW}, {_ROW}, {_ROW}, i32)"] if ternary else []
        for number, piece in enumerate(pieces):
            name = f"piece{number}" if ternary else f"half{number}"
            lines.append(f"define void @{name}(ptr %rows) nounwind {{")
            lines += [*_instructions(piece, ternary=ternary), "ret void", "}"]
            if not ternary:
                lines.append(_BOTH_HALVES.format(number=number))
        return "\n".join(lines)

    library = Library(digest(_VERSION, json.dumps(pieces)), source, optimise=False, title=title)
    return library, [library.address(f"piece{number}") for number in range(len(pieces))]


class Program(NamedTuple):
    """Compiled code that computes the output rows from the input rows."""

    pieces: Sequence[int]  # the functions' addresses; call each in turn with the rows' address
    libraries: tuple[Library, ...]  # these keep the machine code in memory


class StraightCode:
    """The logic between some nets of a netlist, ready to compile with any one fault.

    Args:
        netlist: The circuit. Flip-flops between the inputs and the outputs are treated as wires.
        inputs: The net in each input row, or None for a row that is not used.
        outputs: The net for each output row.
        tied: Nets that hold a constant, with their values.

    Attributes:
        first_output: The first output row.
        rows: How many rows of memory the code needs.

    Raises:
        NetlistError: The logic has a feedback loop.
    """

    def __init__(
        self,
        netlist: Netlist,
        inputs: Sequence[int | None],
        outputs: Sequence[int],
        tied: Mapping[int, int],
    ) -> None:
        self._netlist, self._outputs, self._tied = netlist, outputs, tied
        self._input_rows = {net: row for row, net in enumerate(inputs) if net is not None}
        self.first_output = len(inputs)
        order = [*tied, *by_stage(netlist, outputs, [*self._input_rows, *tied])]
        order = free_values_early({net: self._pins(net) for net in order})
        gates_per_instruction = 2 if _has_ternary() else 1  # roughly
        count = max(1, round(len(order) / gates_per_instruction / _INSTRUCTIONS_IN_A_PIECE))
        self._nets_in_piece = [
            order[index * len(order) // count : (index + 1) * len(order) // count]
            for index in range(count)
        ]
        self._piece_of = {
            net: index for index, nets in enumerate(self._nets_in_piece) for net in nets
        }
        self._row_of, self.rows = self._assign_rows()

    def _pins(self, net: int) -> Sequence[int]:
        return () if net in self._tied else self._netlist.fanin[net]

    def _assign_rows(self) -> tuple[dict[int, int], int]:
        """Assign a row to each net that later pieces read, and reuse it after the last of them.

        Returns:
            The row of each of those nets and of each input, and the number of rows in all.
        """
        last_reader = {
            pin: index for net, index in self._piece_of.items() for pin in self._pins(net)
        }
        row_of, used = dict(self._input_rows), self.first_output + len(self._outputs)
        free: list[int] = []
        freed: list[list[int]] = [[] for _ in self._nets_in_piece]
        for index, nets in enumerate(self._nets_in_piece):
            for net in (net for net in nets if last_reader.get(net, index) > index):
                row_of[net] = free.pop() if free else used
                used = max(used, row_of[net] + 1)
                freed[last_reader[net]].append(row_of[net])
            free += freed[index]
        return row_of, used

    def _piece(self, index: int, fault: Fault | None = None) -> Piece:
        """Describe one piece. `fault` must be on one of its gates."""
        nets = self._nets_in_piece[index]
        # An output that is also an input belongs to no piece, so the first piece copies it.
        outputs = [net for net in self._outputs if self._piece_of.get(net, 0) == index]
        read = [*(pin for net in nets for pin in self._pins(net)), *outputs]
        loaded = list(dict.fromkeys(net for net in read if self._piece_of.get(net) != index))
        value = {net: number for number, net in enumerate([*loaded, *nets], start=2)}
        gates = []
        for net in nets:
            kind, pins = self._netlist.kinds[net], [value[pin] for pin in self._pins(net)]
            if fault and fault.gate == net and fault.pin == GATE_OUTPUT:
                kind, pins = "buf", [fault.stuck_at]
            elif net in self._tied:
                kind, pins = "buf", [self._tied[net]]
            elif fault and fault.gate == net:
                pins[fault.pin] = fault.stuck_at
            gates.append((kind, pins))
        stores = [(self._row_of[net], value[net]) for net in nets if net in self._row_of]
        rows = enumerate(self._outputs, self.first_output)
        stores += [(row, value[net]) for row, net in rows if net in outputs]
        return Piece([self._row_of[net] for net in loaded], gates, stores)

    @functools.cached_property
    def fault_free(self) -> Program:
        """The program without a fault, compiled on first use."""
        pieces = [self._piece(index) for index in range(len(self._nets_in_piece))]
        library, addresses = _compile_pieces(
            pieces, f"{self._netlist.unit}: compiling its gates, once"
        )
        return Program(addresses, (library,))

    def _spliced(self, piece: Piece, start: int, stop: int) -> Program:
        """Return the fault-free program with `piece` in place of the pieces `start:stop`."""
        library, (address,) = _compile_pieces([piece])
        addresses = list(self.fault_free.pieces)
        addresses[start:stop] = [address]
        return Program(addresses, (*self.fault_free.libraries, library))

    def with_fault(self, fault: Fault) -> Program:
        """Compile the program with a fault on a gate's output or pin, or on an input net.

        A fault that lies outside this logic gives the fault-free program.
        """
        if fault.gate in self._piece_of:
            index = self._piece_of[fault.gate]
            return self._spliced(self._piece(index, fault), index, index + 1)
        if fault.gate in self._input_rows and fault.pin == GATE_OUTPUT:
            force_input = Piece([], [], [(self._input_rows[fault.gate], fault.stuck_at)])
            return self._spliced(force_input, 0, 0)
        return self.fault_free

    def with_stuck_output(self, bit: int, stuck_at: int) -> Program:
        """Compile the program with `outputs[bit]` overwritten by `stuck_at` at the end."""
        end = len(self._nets_in_piece)
        return self._spliced(Piece([], [], [(self.first_output + bit, stuck_at)]), end, end)
