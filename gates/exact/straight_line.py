"""Compile part of a netlist, with one fault or none, to straight-line vector code.

The fault simulator in `gates/simulate/` interprets a table of gates. But sending a model's matmuls
through a unit runs the same few gates billions of times, so this module turns each gate into an
instruction instead. `step.py` says how the compiled code is used for a dot product.

The code works on rows of memory as wide as the CPU's SIMD registers. Each holds one net's value in
256 or 512 separate simulations. The rows of the inputs come first, then three for the fault's site,
then those of the outputs, and then those of the nets that one piece passes to a later one. The
site's rows are:

    ACTS     an input, which is 1 in the simulations in which the fault acts
    BEFORE   an input: the value that drove the site in the cycle before
    NOW      an output: the value that drives the site

Only a fault with a memory, which is a transition fault, uses the last two.

A *piece* is a function of about 500 instructions. The code is cut into pieces because LLVM is slow
on longer functions, and so that a new fault needs only one piece to be compiled again.

The *early* pieces hold the gates that do not depend on certain inputs, and the *late* pieces hold
the rest. If only those inputs change, only the late pieces need to run again.
"""

import functools
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stuckat.core.files.atomic import digest
from stuckat.gates.exact.instructions import TERNARY_WORDS, Piece, declarations, function_body
from stuckat.gates.exact.logic import FORMS, Logic
from stuckat.gates.exact.schedule import by_stage, free_values_early
from stuckat.gates.jit.compiler import Library, Memory, target_cpu
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist

SITE_ROWS = 3
ACTS, BEFORE, NOW = range(-SITE_ROWS, 0)  # counted from the first output row

_INSTRUCTIONS_IN_A_PIECE = 500
_VERSION = "5"  # part of the cache's key: change it whenever a piece would compile to other code


def _compile_pieces(
    pieces: Sequence[Piece], words: int, title: str | None = None
) -> tuple[Library, list[int]]:
    """Compile pieces into one library, and return it with the address of each piece's function."""

    def source() -> str:
        lines = [declarations(words)]
        for number, piece in enumerate(pieces):
            lines.append(f"define void @piece{number}(ptr %rows) nounwind {{")
            lines += [*function_body(piece, words), "}"]
        return "\n".join(lines)

    library = Library(
        digest(_VERSION, json.dumps([words, pieces])), source, optimise=False, title=title
    )
    return library, [library.address(f"piece{number}") for number in range(len(pieces))]


class Header(NamedTuple):
    """What a `Program.table` holds before the addresses of its pieces.

    Attributes:
        early: How many of the pieces are early.
        pieces: How many there are in all.
        probe: If the fault has a memory, the address of a function that sets only the row NOW, and
            otherwise 0. It serves a kernel that needs that row to fill the row BEFORE.
        probed: The piece just before which the probe can be called, if there is a probe.
        idle: For a fault with a memory, the value that drives its site while all input rows are 0.
    """

    early: int
    pieces: int
    probe: int = 0
    probed: int = 2**64 - 1
    idle: int = 0


class Program:
    """Compiled code that computes the output rows from the input rows.

    Attributes:
        pieces: The functions' addresses. Call each in turn with the rows' address.
        libraries: These keep the machine code in memory.
        rows: How many rows of memory the code needs.
        table: For a kernel to read: a `Header`, and then `pieces`.
    """

    def __init__(
        self, header: Header, pieces: Sequence[int], libraries: Sequence[Library], rows: int
    ) -> None:
        self.pieces, self.libraries, self.rows = pieces, libraries, rows
        self.table = Memory.of(np.array([*header, *pieces], np.uint64))


class _Draft:
    """A piece that is being described, whose values are numbered as `Piece` says.

    Args:
        loads: The rows that its gates read, as in `Piece`.
        first_output: The first output row.
        fault_type: The type of the fault in it, if it has one.
    """

    def __init__(
        self, loads: Sequence[tuple[int, int]], first_output: int, fault_type: int | None
    ) -> None:
        self._first_output, self._acts = first_output, 2 + len(loads)
        self._type = None if fault_type is None else FAULT_TYPES[fault_type]
        site_rows = (first_output + ACTS, 0), (first_output + BEFORE, 0)
        self._loads = [*loads, *(site_rows if self._type else ())]
        self._gates: list[tuple[str, Sequence[int]]] = []
        self._driver_stores: list[tuple[int, int, int]] = []

    def add(self, kind: str, pins: Sequence[int]) -> int:
        """Add a gate, and return its value."""
        self._gates.append((kind, pins))
        return 1 + len(self._loads) + len(self._gates)

    def shown(self, now: int) -> int:
        """Add the fault's site, which the value `now` drives, and return what its readers see."""
        assert self._type
        has_memory, before, errors = self._type.has_memory, self._acts + 1, []
        if has_memory:
            self._driver_stores.append((self._first_output + NOW, now, 0))
        for old, new in itertools.product(range(1 + has_memory), range(2)):
            if self._type.shows[old][new] != new:
                case = [(now, new), (before, old)][: 1 + has_memory]
                pins = [value if level else self.add("not", [value]) for value, level in case]
                errors.append(self.add("and", [self._acts, *pins]))
        return self.add("xor", [now, *errors])

    def finished(self, stores: Sequence[tuple[int, int, int]]) -> list[Piece]:
        """Return the piece, and then its probe if it has a fault with a memory."""
        piece = Piece(self._loads, self._gates, [*self._driver_stores, *stores])
        if self._driver_stores:
            return [piece, piece._replace(stores=self._driver_stores)]
        return [piece]


class StraightCode:
    """The logic between some nets of a netlist, ready to compile with any one fault.

    Args:
        netlist: The circuit. Flip-flops between the inputs and the outputs are treated as wires.
        inputs: The net in each input row, or None for a row that is not used.
        outputs: The net for each output row.
        tied: Nets that hold a constant, with their values. A fault may still lie on them.
        folded: More such nets, which are compiled away, along with the gates that read only them.
            No fault may lie on any of those.
        late_inputs: The inputs that the early pieces do not depend on.

    Attributes:
        words: The 64-bit words in a row of memory.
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
        folded: Mapping[int, int],
        late_inputs: Collection[int],
    ) -> None:
        self._netlist, self._outputs, self._tied = netlist, outputs, tied
        self._input_rows = {net: row for row, net in enumerate(inputs) if net is not None}
        self.words = TERNARY_WORDS if "+avx512f" in target_cpu()[1] else TERNARY_WORDS // 2
        self.first_output = len(inputs) + SITE_ROWS
        self._folded, order = dict(folded), list(tied)
        for net in by_stage(netlist, outputs, [*self._input_rows, *tied, *folded]):
            pins = netlist.fanin[net]
            if pins and all(pin in self._folded for pin in pins):
                values = (self._folded[pin] for pin in pins)
                self._folded[net] = Logic(0).gate(netlist.kinds[net], values)
            else:
                order.append(net)
        self._late = set(late_inputs)
        for net in order:
            if not self._late.isdisjoint(self._pins(net)):
                self._late.add(net)
        early = self._cut([net for net in order if net not in self._late])
        self._early = len(early)
        self._nets_in_piece = early + self._cut([net for net in order if net in self._late])
        self._piece_of = {
            net: index for index, nets in enumerate(self._nets_in_piece) for net in nets
        }
        self._row_of, self.rows = self._assign_rows()
        self._inverted = self._inverted_nets(order)

    def _cut(self, nets: Sequence[int]) -> list[list[int]]:
        """Order gates, and divide them evenly among one or more pieces."""
        order = free_values_early({net: self._pins(net) for net in nets})
        gates_per_instruction = 2 if self.words == TERNARY_WORDS else 1  # roughly
        count = max(1, round(len(order) / gates_per_instruction / _INSTRUCTIONS_IN_A_PIECE))
        return [
            order[index * len(order) // count : (index + 1) * len(order) // count]
            for index in range(count)
        ]

    def _inverted_nets(self, order: Sequence[int]) -> set[int]:
        """Find the nets that `instructions.py` computes inverted. They are stored that way."""
        inverted: set[int] = set()
        for net in order:
            if pins := self._pins(net):
                is_xor, invert_pins, invert_result = FORMS[self._netlist.kinds[net]]
                flipped = sum((pin in inverted) != invert_pins for pin in pins)
                if (flipped % 2 if is_xor else flipped == len(pins)) != invert_result:
                    inverted.add(net)
        return inverted

    def _pins(self, net: int) -> Sequence[int]:
        return () if net in self._tied else self._netlist.fanin[net]

    def _assign_rows(self) -> tuple[dict[int, int], int]:
        """Assign a row to each net that later pieces read, and reuse it after the last of them.

        A row that passes a net from an early piece to a late one is never reused, since the late
        pieces may run again.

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
                if not index < self._early <= last_reader[net]:
                    freed[last_reader[net]].append(row_of[net])
            free += freed[index]
        return row_of, used

    def _piece(self, index: int, fault: Fault | None = None) -> list[Piece]:
        """Describe one piece, as `_Draft.finished` does. `fault` must be on one of its gates."""
        nets, row_of, inverted = self._nets_in_piece[index], self._row_of, self._inverted
        # An output that is also an input belongs to no piece, so the last piece copies it.
        last = len(self._nets_in_piece) - 1
        outputs = [net for net in self._outputs if self._piece_of.get(net, last) == index]
        read = [*(pin for net in nets for pin in self._pins(net)), *outputs]
        outside = dict.fromkeys(net for net in read if self._piece_of.get(net) != index)
        loaded = [net for net in outside if net not in self._folded]
        loads = [(row_of[net], int(net in inverted)) for net in loaded]
        draft = _Draft(loads, self.first_output, fault.type if fault else None)
        value = self._folded | {net: number for number, net in enumerate(loaded, start=2)}
        for net in nets:
            kind, pins = self._netlist.kinds[net], [value[pin] for pin in self._pins(net)]
            if net in self._tied:
                kind, pins = "buf", [self._tied[net]]
            faulty_pin = fault.pin if fault and fault.gate == net else None
            if faulty_pin is not None and faulty_pin != GATE_OUTPUT:
                pins[faulty_pin] = draft.shown(pins[faulty_pin])
            value[net] = draft.add(kind, pins)
            if faulty_pin == GATE_OUTPUT:
                value[net] = draft.shown(value[net])
        stores = [(row_of[net], value[net], int(net in inverted)) for net in nets if net in row_of]
        rows = enumerate(self._outputs, self.first_output)
        stores += [(row, value[net], 0) for row, net in rows if net in outputs]
        return draft.finished(stores)

    def _overwriting(self, row: int, fault_type: int) -> list[Piece]:
        """Describe a piece that replaces a row by what it shows under a fault."""
        draft = _Draft([(row, 0)], self.first_output, fault_type)
        return draft.finished([(row, draft.shown(2), 0)])

    @functools.cached_property
    def _idle_values(self) -> dict[int, int]:
        """The value of every net while all input rows are 0."""
        values, logic = dict.fromkeys(self._input_rows, 0) | self._folded | {**self._tied}, Logic(0)
        for net in itertools.chain.from_iterable(self._nets_in_piece):
            if net not in self._tied:
                pins = (values[pin] for pin in self._netlist.fanin[net])
                values[net] = logic.gate(self._netlist.kinds[net], pins)
        return values

    @functools.cached_property
    def fault_free(self) -> Program:
        """The program without a fault, compiled on first use."""
        pieces = [self._piece(index)[0] for index in range(len(self._nets_in_piece))]
        title = f"{self._netlist.unit}: compiling its gates, once"
        library, addresses = _compile_pieces(pieces, self.words, title)
        return Program(Header(self._early, len(pieces)), addresses, [library], self.rows)

    def _spliced(self, faulty: Sequence[Piece], start: int, stop: int, net: int) -> Program:
        """Return the fault-free program with a faulty piece in place of the pieces `start:stop`.

        `faulty` is what `_Draft.finished` returned, for a site that `net` drives. A piece that
        replaces none is early unless that net is late.
        """
        library, (address, *probe) = _compile_pieces(faulty, self.words)
        pieces = list(self.fault_free.pieces)
        pieces[start:stop] = [address]
        is_early = start == stop and start <= self._early and net not in self._late
        header = Header(self._early + is_early, len(pieces))
        if probe:
            header = header._replace(probe=probe[0], probed=start, idle=self._idle_values[net])
        return Program(header, pieces, [*self.fault_free.libraries, library], self.rows)

    def with_fault(self, fault: Fault) -> Program:
        """Compile the program with a fault on a gate's output or pin, or on an input net.

        A fault that lies outside this logic gives the fault-free program. One on an input net
        overwrites that net's row, which must therefore be filled again before the next run.
        """
        gate = fault.gate
        assert gate not in self._folded
        if gate in self._piece_of:
            index = self._piece_of[gate]
            net = gate if fault.pin == GATE_OUTPUT else self._netlist.fanin[gate][fault.pin]
            return self._spliced(self._piece(index, fault), index, index + 1, net)
        if gate in self._input_rows and fault.pin == GATE_OUTPUT:
            index = self._early if gate in self._late else 0
            faulty = self._overwriting(self._input_rows[gate], fault.type)
            return self._spliced(faulty, index, index, gate)
        return self.fault_free

    def with_faulty_output(self, bit: int, fault_type: int) -> Program:
        """Compile the program with a fault on the branch into `outputs[bit]`."""
        net, end = self._outputs[bit], len(self._nets_in_piece)
        # The row must be overwritten just once for each time that it is written.
        index = self._early if self._piece_of.get(net, end) < self._early else end
        faulty = self._overwriting(self.first_output + bit, fault_type)
        return self._spliced(faulty, index, index, net)
