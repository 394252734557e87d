"""Straight-line vector code for part of a netlist, with one fault or none.

The code works on rows of 512 lanes: | inputs | outputs | nets that pass between pieces |. It is cut
into pieces, since LLVM is slow on long blocks, and so that a fault costs one piece to compile.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stuckat.core.files.atomic import digest
from stuckat.gates.exact.logic import Logic
from stuckat.gates.exact.schedule import by_stage, eagerly
from stuckat.gates.exact.ternary import cover
from stuckat.gates.jit.compiler import Library, target_cpu
from stuckat.gates.netlist.faults import STEM, Fault
from stuckat.gates.netlist.graph import Netlist

WORDS = 8

_INSTRUCTIONS_IN_A_PIECE = 500
_VERSION = "4"  # of the code that a piece becomes, for the cache
_ROW, _HALF_ROW = (f"<{words} x i64>" for words in (WORDS, WORDS // 2))
_ONES = "splat (i64 -1)"
_TERNARY = "@llvm.x86.avx512.pternlog.q.512"
_BOTH_HALVES = """define void @piece{number}(ptr %rows) nounwind {{
call void @half{number}(ptr %rows)
%upper = getelementptr i8, ptr %rows, i64 32
call void @half{number}(ptr %upper)
ret void
}}"""


class Piece(NamedTuple):
    """Values are numbered: 0 and 1 for the constants, then the loads, then the gates."""

    loads: Sequence[int]  # rows
    gates: Sequence[tuple[str, Sequence[int]]]  # kinds, and the values on their pins
    stores: Sequence[tuple[int, int]]  # rows, and their values


def _has_ternary() -> bool:
    return "+avx512f" in target_cpu()[1]


def _instructions(piece: Piece, *, ternary: bool) -> list[str]:
    """Without AVX-512 they are for half a row, which fits the registers that there are."""
    logic, vector = Logic(len(piece.loads)), _ROW if ternary else _HALF_ROW
    literals = [0, 1, *range(2, 2 * logic.first, 2)]
    for kind, pins in piece.gates:
        literals.append(logic.gate(kind, (literals[pin] for pin in pins)))
    stores: dict[int, list[tuple[int, int]]] = {}
    for row, value in piece.stores:
        stores.setdefault(literals[value] >> 1, []).append((row, literals[value]))
    wanted = [literals[value] for _, value in piece.stores]
    functions = cover(logic, wanted) if ternary else {}
    computed = eagerly({each: reads for each, (reads, _) in functions.items()}) or [
        2 * node for node in logic.needed(wanted) if node >= logic.first
    ]
    lines: list[str] = []

    def emit(text: str) -> str:
        lines.append(f"%v{len(lines)} = {text}")
        return f"%v{len(lines) - 1}"

    def address(row: int) -> str:
        return emit(f"getelementptr {_ROW}, ptr %rows, i64 {row}")

    def value_of(literal: int) -> str:
        if literal not in names and literal ^ 1 not in names:
            row = address(piece.loads[literal // 2 - 1])
            names[literal & ~1] = emit(f"load {vector}, ptr {row}")
        return names.get(literal) or emit(f"xor {vector} {names[literal ^ 1]}, {_ONES}")

    names = {0: "zeroinitializer"}
    for literal in [*(2 * node for node in stores if node < logic.first), *computed]:
        if literal in functions:
            leaves, truth = functions[literal]
            inputs = "".join(f"{_ROW} {value_of(leaf)}, " for leaf in (leaves * 3)[:3])
            names[literal] = emit(f"call {_ROW} {_TERNARY}({inputs}i32 {truth})")
        elif literal >> 1 >= logic.first:
            is_xor, left, right = logic.nodes[literal >> 1]
            operation = "xor" if is_xor else "and"
            names[literal] = emit(f"{operation} {vector} {value_of(left)}, {value_of(right)}")
        for row, stored in stores.get(literal >> 1, ()):
            lines.append(f"store {vector} {value_of(stored)}, ptr {address(row)}")
    return lines


def _compiled(pieces: Sequence[Piece], title: str | None = None) -> tuple[Library, list[int]]:
    ternary = _has_ternary()

    def source() -> str:
        lines = [f"declare {_ROW} {_TERNARY}({_ROW}, {_ROW}, {_ROW}, i32)"] * ternary
        for number, piece in enumerate(pieces):
            name = f"piece{number}" if ternary else f"half{number}"
            lines.append(f"define void @{name}(ptr %rows) nounwind {{")
            lines += [*_instructions(piece, ternary=ternary), "ret void", "}"]
            lines += [] if ternary else [_BOTH_HALVES.format(number=number)]
        return "\n".join(lines)

    library = Library(digest(_VERSION, json.dumps(pieces)), source, optimise=False, title=title)
    return library, [library.address(f"piece{number}") for number in range(len(pieces))]


class Program(NamedTuple):
    pieces: Sequence[int]  # the addresses of functions, to be called in turn with the rows
    libraries: tuple[Library, ...]  # which own the code


class StraightCode:
    """The logic from `inputs`, each a net or None for an unused row, to the nets `outputs`.

    A flip-flop on the way is taken for a wire. The nets in `tied` hold a constant.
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
        order = eagerly({net: self._pins(net) for net in order})
        count = max(1, round(len(order) / (1 + _has_ternary()) / _INSTRUCTIONS_IN_A_PIECE))
        self._nets = [
            order[at * len(order) // count : (at + 1) * len(order) // count] for at in range(count)
        ]
        self._piece_of = {net: at for at, nets in enumerate(self._nets) for net in nets}
        self._row_of, self.rows = self._place_nets()

    def _pins(self, net: int) -> Sequence[int]:
        return () if net in self._tied else self._netlist.fanin[net]

    def _place_nets(self) -> tuple[dict[int, int], int]:
        """Give a row to each net that a later piece reads, and hand it on after the last."""
        last = {pin: at for net, at in self._piece_of.items() for pin in self._pins(net)}
        row_of, used = dict(self._input_rows), self.first_output + len(self._outputs)
        free: list[int] = []
        freed: list[list[int]] = [[] for _ in self._nets]
        for at, nets in enumerate(self._nets):
            for net in (net for net in nets if last.get(net, at) > at):
                row_of[net] = free.pop() if free else used
                used = max(used, row_of[net] + 1)
                freed[last[net]].append(row_of[net])
            free += freed[at]
        return row_of, used

    def _piece(self, at: int, fault: Fault | None = None) -> Piece:
        nets = self._nets[at]
        # The first piece also passes on the inputs that are outputs too.
        given = [net for net in self._outputs if self._piece_of.get(net, 0) == at]
        read = [*(pin for net in nets for pin in self._pins(net)), *given]
        loaded = list(dict.fromkeys(net for net in read if self._piece_of.get(net) != at))
        value = {net: number for number, net in enumerate([*loaded, *nets], start=2)}
        gates = []
        for net in nets:
            kind, pins = self._netlist.kinds[net], [value[pin] for pin in self._pins(net)]
            if fault and fault.gate == net and fault.pin == STEM:
                kind, pins = "buf", [fault.stuck_at]
            elif net in self._tied:
                kind, pins = "buf", [self._tied[net]]
            elif fault and fault.gate == net:
                pins[fault.pin] = fault.stuck_at
            gates.append((kind, pins))
        stores = [(self._row_of[net], value[net]) for net in nets if net in self._row_of]
        rows = enumerate(self._outputs, self.first_output)
        stores += [(row, value[net]) for row, net in rows if net in given]
        return Piece([self._row_of[net] for net in loaded], gates, stores)

    @functools.cached_property
    def fault_free(self) -> Program:
        pieces = [self._piece(at) for at in range(len(self._nets))]
        library, addresses = _compiled(pieces, f"{self._netlist.unit}: compiling its gates, once")
        return Program(addresses, (library,))

    def _with(self, piece: Piece, start: int, stop: int) -> Program:
        library, (address,) = _compiled([piece])
        addresses = list(self.fault_free.pieces)
        addresses[start:stop] = [address]
        return Program(addresses, (*self.fault_free.libraries, library))

    def with_fault(self, fault: Fault) -> Program:
        """Take a fault on a stem or a pin. One that lies elsewhere in the netlist does nothing."""
        if fault.gate in self._piece_of:
            at = self._piece_of[fault.gate]
            return self._with(self._piece(at, fault), at, at + 1)
        if fault.gate in self._input_rows and fault.pin == STEM:
            return self._with(Piece([], [], [(self._input_rows[fault.gate], fault.stuck_at)]), 0, 0)
        return self.fault_free

    def with_stuck_output(self, bit: int, stuck_at: int) -> Program:
        end = len(self._nets)
        return self._with(Piece([], [], [(self.first_output + bit, stuck_at)]), end, end)
