"""Lowering: turning a flat design's word-level operations into gates.

`LoweredDesign` takes a `FlatDesign`, and builds a `Circuit` for the operations that the outputs
depend on. `flow.py` then checks that circuit, and has the logic optimiser ABC shrink it.

ABC optimises each *part*, or group of gates, by itself. This module decides what the parts are.
Two operations share a part if they are on the same line of the same instance, and one reads the
other through a net that has no name. So every named net survives optimisation, and so does logic
that was written twice on purpose.

A *bit* is a wire bit of the flat design, and a *node* is a gate of the circuit. Assignments and
port connections make one bit a copy of another, and a *source bit* is where such copies start.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stuckat.gates.hdl.mapping import memory
from stuckat.gates.hdl.mapping.circuit import Circuit, Part, Word
from stuckat.gates.hdl.mapping.elements import Location, Operation, Storage
from stuckat.gates.hdl.mapping.flatten import FlatDesign
from stuckat.gates.hdl.mapping.latches import LatchInputs
from stuckat.gates.hdl.mapping.operators import WILDCARD, UnsupportedError, build
from stuckat.gates.hdl.mapping.rtlil import ANY, FIRST_BIT, ONE, ZERO, Signal, X, Z
from stuckat.gates.hdl.source.bit_names import selector
from stuckat.gates.netlist.ordering import topological_order

LATCH_ADVICE = "assign it on every path, or use a flip-flop"
_STATE_KINDS = ("$dff", "$write")
# An operation of one of these kinds always has a part to itself.
_UNMERGED_KINDS = (*_STATE_KINDS, "$gate", "$read", "$refused", "$dlatch")


class Clocking(NamedTuple):
    """How a flip-flop is clocked.

    Attributes:
        clock: The node of the clock signal.
        rising: Whether the rising edge is the active one.
        location: The source line of the register, or of the write to a memory.
        load: The node that triggers its asynchronous set or reset, if any, and its active level.
    """

    clock: int
    rising: bool
    location: Location
    load: tuple[int, int] | None = None


class LoweredDesign:
    """The gates of a design, all of which are built when this object is created.

    Args:
        flat: The flattened design.
        unit: The design's name, for messages.

    Attributes:
        circuit: The gates.
        outputs: The nodes of all the output bits, in port order.
        nodes: The node of each source bit that has been built (see `source`).
        refusals: The error message for each node of kind "refused".
        clocks: How each flip-flop is clocked. For a memory's bit, each port that writes it counts.
        latch_blocks: For a latch, the file:line in our copies at which its `always` block starts.
        memory_bits: The flip-flops that belong to memories.
        initialised: The flip-flops to which the RTL gives an initial value.
        unknown_at_start: The flip-flops that a simulator may change before the first clock edge.
            They are those with an asynchronous load, and the flip-flops and latches of library
            cells, whose Verilog model may store the inverse.

    Raises:
        NetlistError: The design is too large.
    """

    def __init__(self, flat: FlatDesign, unit: str) -> None:
        self.circuit = Circuit(unit, flat.top_location)
        self.refusals: dict[int, str] = {}
        self.clocks: dict[int, list[Clocking]] = {}
        self.latch_blocks: dict[int, str] = {}
        self.memory_bits: set[int] = set()
        self.initialised: set[int] = set()
        self.unknown_at_start: set[int] = set()
        self.nodes: dict[int, int] = {ZERO: 0, ONE: 1, ANY: WILDCARD}
        self._flat = flat
        self._sources: dict[int, int] = {}  # a cache for `source`
        # A bit that is read before its driver is built gets a "wire" node, connected at the end.
        self._placeholders: dict[int, int] = {}
        self._memory_words: dict[Storage, memory.Words] = {}
        self._wires = sorted(flat.wires, key=lambda entry: entry[0].bits.start)
        self._wire_starts = [wire.bits.start for wire, _ in self._wires]
        self._named_bit = self._choose_names()
        self._latch_inputs = LatchInputs(
            self.circuit,
            self.source,
            self._node,
            lambda bit: None if bit in self._named_bit else flat.drivers.get(bit),
        )
        self._initial = {self.source(bit): value for bit, value in flat.initial.items()}

        for wire in flat.ports:
            if wire.direction == "input":
                for bit in wire.bits:
                    self._define(bit, self.circuit.add("input"))
        outputs = [bit for wire in flat.ports if wire.direction == "output" for bit in wire.bits]
        # A loop among whole words need not be a loop among their bits, so it is allowed here.
        order = topological_order(
            self._drivers_of(outputs),
            self._reads,
            lambda operation: operation.kind in _STATE_KINDS,
            allow_loops=True,
        )
        for operation in order:
            if operation.kind == "$read":
                memory.check_memory_size(unit, operation.parameters["storage"])
        parts = self._partition(order)
        for operation in order:
            self._lower(operation, parts)
        self._connect_state(order, parts)
        self.circuit.part = 0
        self.outputs = self.word(outputs)
        for bit, node in self._placeholders.items():
            self.circuit.pins[node] = (self.nodes[bit],)
        self.circuit.finish_building()

    def source(self, bit: int) -> int:
        """Follow a chain of copies back to its start, the *source bit*.

        The search also stops at a bit with several drivers, and where the copies form a loop.
        """
        copies, conflicts = self._flat.copies, self._flat.conflicts
        path: dict[int, None] = {}
        while bit in copies and bit not in conflicts and bit not in path:
            path[bit] = None
            bit = self._sources.get(bit, copies[bit])
        self._sources.update(dict.fromkeys(path, bit))
        return bit

    def _choose_names(self) -> dict[int, int]:
        """For each source bit, choose the named copy of it that is nearest to its driver."""
        named_bits = [bit for wire, _ in self._flat.wires for bit in wire.bits]
        has_name = set(named_bits)
        chosen = {}
        for bit in named_bits:
            if self._flat.copies.get(bit) not in has_name or self.source(bit) == bit:
                chosen[self.source(bit)] = bit
        # A source bit that has a name of its own keeps it.
        return chosen | {bit: bit for bit in named_bits if bit in chosen}

    def _name_and_location(self, bit: int) -> tuple[str, Location] | None:
        """Return a source bit's hierarchical name and where that is declared, if it has one."""
        if bit < FIRST_BIT or bit not in self._named_bit:
            return None
        bit = self._named_bit[bit]
        wire, location = self._wires[bisect.bisect(self._wire_starts, bit) - 1]
        return location.inside(wire.bit_name(bit - wire.bits.start)), location

    def _define(self, bit: int, node: int) -> None:
        """Record a source bit's node, and give the node the bit's name unless it has one."""
        self.nodes[bit] = node
        if node > 1 and node not in self.circuit.names and (named := self._name_and_location(bit)):
            self.circuit.names[node] = named[0]

    def _drivers_of(self, bits: Signal) -> Iterator[Operation]:
        drivers = self._flat.drivers
        return (drivers[bit] for bit in map(self.source, bits) if bit in drivers)

    def _reads(self, operation: Operation) -> list[Operation]:
        """List the operations that an operation reads. A read port reads the write ports."""
        drivers = [
            driver for bits in operation.inputs.values() for driver in self._drivers_of(bits)
        ]
        if operation.kind == "$read":
            drivers += operation.parameters["storage"].writes
        return list(dict.fromkeys(drivers))

    def _partition(self, order: Sequence[Operation]) -> dict[Operation, int]:
        """Group the operations into parts of the circuit, and return each one's part."""
        # This is a union-find structure: operations with the same leader are in the same part.
        leaders = {operation: operation for operation in order}

        def leader(operation: Operation) -> Operation:
            while leaders[operation] is not operation:
                leaders[operation] = leaders[leaders[operation]]
                operation = leaders[operation]
            return operation

        seen, alone = set(), set()
        for operation in order:
            inputs = [tuple(map(self.source, bits)) for bits in operation.inputs.values()]
            key = (operation.kind, operation.location, *inputs)
            # A second copy of an operation stays apart from the first, even on the same line.
            if operation.kind in _UNMERGED_KINDS or key in seen:
                alone.add(operation)
                continue
            seen.add(key)
            unnamed = [bit for bits in inputs for bit in bits if bit not in self._named_bit]
            for driver in dict.fromkeys(self._drivers_of(unnamed)):
                if driver in alone or driver.kind in _UNMERGED_KINDS:
                    continue
                if driver.location == operation.location:
                    leaders[leader(driver)] = leader(operation)
        numbers: dict[Operation, int] = {}
        for operation in order:
            first = leader(operation)
            if first not in numbers:
                is_rom = first.kind == "$read" and not first.parameters["storage"].writes
                optimised = is_rom or first.kind not in _UNMERGED_KINDS
                part = Part(first.location, optimised, as_written=first.kind == "$gate")
                numbers[first] = self.circuit.start_part(part)
        return {operation: numbers[leader(operation)] for operation in order}

    def _refuse(self, location: Location, reason: str) -> int:
        """Add a node in place of something that we cannot simulate, and record its message."""
        node = self.circuit.add("refused")
        self.refusals[node] = f"{location}: {reason}"
        return node

    def _quoted_name(self, bit: int) -> str:
        named = self._name_and_location(self.source(bit))
        return repr(named[0]) if named else "a net"

    def _node(self, read_bit: int) -> int:
        """Return the node that holds a bit's value, or a "refused" node that says why none does."""
        bit, circuit = self.source(read_bit), self.circuit
        if bit in self.nodes and bit not in self._flat.conflicts:
            return self.nodes[bit]
        if bit == X:
            return circuit.shared("x")
        here = circuit.parts[circuit.part].location
        if bit == Z:
            wire, location = self._wires[bisect.bisect(self._wire_starts, read_bit) - 1]
            if read_bit in wire.bits:
                return self._tri_state(location, repr(location.inside(wire.name)))
            return self._tri_state(here, "a net")
        name, location = self._name_and_location(bit) or ("", here)
        quoted_name = repr(name) if name else "a net inside this cell"
        if bit in self._flat.conflicts:
            locations = " and ".join(dict.fromkeys(map(str, self._flat.conflicts[bit])))
            where = f" (see {locations})" if locations else ""
            return self._refuse(location, f"{quoted_name} has several drivers{where}; keep one")
        if bit in self._flat.copies:
            return self._refuse(location, f"combinational loop: {name} -> {name}")
        if bit not in self._flat.drivers:
            reason = (
                f"nothing drives {quoted_name}, and an output depends on it; drive it or tie it off"
            )
            return self._refuse(location, reason)
        if bit not in self._placeholders:
            self._placeholders[bit] = circuit.add("wire")
        return self._placeholders[bit]

    def _tri_state(self, location: Location, quoted_name: str) -> int:
        return self._refuse(location, f"{quoted_name} is tri-state (Z); use a multiplexer instead")

    def word(self, bits: Signal) -> Word:
        """Return the node of each of these bits."""
        return [self._node(bit) for bit in bits]

    def _add_flip_flop(self, name: str, initial: int | None) -> int:
        """Add a flip-flop, with its input still open, and return the node that holds its value.

        A netlist's flip-flops all start at 0. So one whose `initial` value is 1 stores the inverse,
        and the node that is returned is an inverter, added right after it.
        """
        circuit = self.circuit
        node = circuit.add("dff")
        circuit.names[node] = f"~{name}" if initial else name
        if initial is not None:
            self.initialised.add(node)
        if initial:
            node = circuit.add("not", node)
            circuit.names[node] = name
        return node

    def _state_name(self, register: Operation, bit: int) -> str:
        """Name a flip-flop after its variable.

        In a library cell, it takes the name of the net that it drives, or else the instance's name.
        """
        net = self._name_and_location(bit) if register.in_library_cell else None
        return net[0] if net else self._flat.state_names[bit]

    def _connect_flip_flop(self, output: int, value: int) -> int:
        """Make a flip-flop store `value`, and return the flip-flop's own node.

        `output` is the node that `_add_flip_flop` returned for it.
        """
        circuit = self.circuit
        node = output
        if circuit.kinds[output] != "dff":
            # The flip-flop stores the inverse, and `output` is the inverter right after it.
            node, value = output - 1, circuit.not_(value)
        circuit.pins[node] = (value,)
        return node

    def _words_of(self, storage: Storage) -> memory.Words:
        """Return a memory's words, which are flip-flops, or constants for a ROM.

        They are built when the memory is first read.
        """
        if storage not in self._memory_words:
            circuit, declared = self.circuit, storage.memory
            if declared.addresses.start < 0:
                raise UnsupportedError(f"the memory {declared.name!r}, with negative addresses,")
            # A ROM has only the words that are loaded, so that any other word reads as X.
            words = {index: [0] * declared.width for index in declared.addresses if storage.writes}
            initial: dict[tuple[int, int], int] = {}
            for index, bit, value in memory.initial_bits(storage):
                if index not in words:
                    words[index] = [circuit.shared("x")] * declared.width
                words[index][bit] = initial[index, bit] = value
            if storage.writes:
                reader_part, name = circuit.part, storage.location.inside(declared.name)
                circuit.start_part(Part(storage.location, optimised=False))
                for index, word in words.items():
                    for bit in range(declared.width):
                        element = f"{name}[{index}]{selector(storage.word_shape, bit)}"
                        word[bit] = self._add_flip_flop(element, initial.get((index, bit)))
                circuit.part = reader_part
            self._memory_words[storage] = words
        return self._memory_words[storage]

    def _feeds_back(self, input_bit: int, result: int) -> bool:
        """Whether an input of a `$select` is its `result`, directly or through other selects."""
        reached = [self.source(input_bit)]
        for bit in reached:
            driver = self._flat.drivers.get(bit)
            if bit not in self.nodes and driver and driver.kind == "$select":
                choices = driver.inputs["B"][bit - driver.output[0] :: len(driver.output)]
                reached += [source for source in map(self.source, choices) if source not in reached]
        return result in reached

    def _latch(self, location: Location, bit: int) -> int:
        return self._refuse(location, f"{self._quoted_name(bit)} is a latch; {LATCH_ADVICE}")

    def _add_latch(self, latch: Operation, index: int) -> int:
        """Add the latch for one bit of an operation, and return the node that holds its value."""
        circuit, bit = self.circuit, latch.output[index]
        assert latch.parameters["EN_POLARITY"], "slang's latches are open at 1"
        data, enable = self._latch_inputs.of(latch.inputs["D"][index], latch.inputs["EN"][0], bit)
        output = self._add_flip_flop(self._state_name(latch, bit), self._initial.get(bit))
        node = self._connect_flip_flop(output, data)
        circuit.kinds[node], circuit.pins[node] = "latch", (*circuit.pins[node], enable)
        if "block" in latch.parameters:
            self.latch_blocks[node] = latch.parameters["block"]
        if latch.in_library_cell:
            self.unknown_at_start.add(node)
        return output

    def _branch_values(self, select: Operation) -> Word:
        """Return the nodes among which a `$select` chooses.

        A branch in which a variable keeps its old value makes a latch, which is refused. The one
        exception is the missing default of a `unique` or full `case`, where the value is X.
        """
        values, width = [], len(select.output)
        last_branch_start = len(select.inputs["B"]) - width
        for index, bit in enumerate(select.inputs["B"]):
            result = select.output[index % width]
            if self.source(bit) in self.nodes or not self._feeds_back(bit, result):
                values.append(self._node(bit))
            elif select.parameters["open_ended"] and index >= last_branch_start:
                values.append(self._node(X))
            else:
                values.append(self._latch(select.location, bit))
        return values

    def _operands(self, operation: Operation) -> dict[str, Word]:
        """Return the nodes on each input pin of an operation."""
        inputs = operation.inputs
        if operation.kind == "$case" and {X, Z} & set(inputs["B"]):
            raise UnsupportedError("a case item with X or Z in it (`casez` takes `?`)")
        if operation.kind == "$select":
            return {"S": self.word(inputs["S"]), "B": self._branch_values(operation)}
        pins = {pin: self.word(bits) for pin, bits in inputs.items()}
        if operation.in_library_cell and operation.kind != "$dlatch":
            # A constant on a library cell's pin must not fold the cell's gates away. Only a
            # constant that is written inside the cell's Verilog model may do so.
            for pin, bits in inputs.items():
                for index, bit in enumerate(bits):
                    is_in_model = bit < FIRST_BIT and operation.kind != "$function"
                    if not is_in_model:
                        pins[pin][index] = self.circuit.tie(pins[pin][index])
        return pins

    def _result(self, operation: Operation) -> Word:
        """Build an operation's gates, and return the node of each of its output bits."""
        circuit, parameters, location = self.circuit, operation.parameters, operation.location
        kind, output = operation.kind, operation.output
        if kind == "$dff":
            return [
                self._add_flip_flop(self._state_name(operation, bit), self._initial.get(q_bit))
                for bit, q_bit in zip(output, parameters["q_bits"], strict=True)
            ]
        if kind == "$refused":
            return [self._refuse(location, parameters["reason"])] * len(output)
        input_bits = {bit for bits in operation.inputs.values() for bit in bits}
        if kind in ("$eqx", "$nex") and input_bits & {X, Z}:
            # No signal of a netlist is ever X or Z, so `===` with either is always false.
            return [int(kind == "$nex")] + [0] * (len(output) - 1)
        if kind in ("$tribuf", "$_TBUF_") or (kind == "$mux" and Z in input_bits):
            return [self._tri_state(location, self._quoted_name(bit)) for bit in output]
        pins = self._operands(operation)
        if kind == "$gate":
            return [circuit.add(parameters["kind"], *pins["A"])]
        if kind == "$dlatch":
            if pins["EN"] == [parameters["EN_POLARITY"]]:
                return pins["D"]  # A latch that is always open is only a wire.
            return [self._add_latch(operation, index) for index in range(len(output))]
        if kind == "$read":
            storage = parameters["storage"]
            if storage.refusal:
                return [self._refuse(*storage.refusal)] * len(output)
            if not storage.writes and not storage.contents:
                reason = f"nothing writes the memory {location.inside(storage.memory.name)!r}"
                return [self._refuse(storage.location, reason)] * len(output)
            words = self._words_of(storage)
            return memory.read(circuit, words, pins["ADDR"], len(output))
        return build(circuit, kind, pins, len(output), parameters)

    def _lower(self, operation: Operation, parts: dict[Operation, int]) -> None:
        """Build one operation in its part. `_connect_state` builds memory writes later."""
        if operation.kind == "$write":
            return
        self.circuit.part = parts[operation]
        try:
            result = self._result(operation)
        except UnsupportedError as error:
            reason = f"{error} cannot be mapped to gates"
            result = [self._refuse(operation.location, reason)] * len(operation.output)
        for bit, node in zip(operation.output, result, strict=True):
            if self._flat.drivers.get(bit) is operation:
                self._define(bit, node)

    def _clocking(self, operation: Operation) -> Clocking:
        (clock,) = self.word(operation.inputs["CLK"])
        load = operation.parameters.get("load")
        load = load and (self._node(load[0]), int(load[1]))
        return Clocking(clock, bool(operation.parameters["rising"]), operation.location, load)

    def _connect_state(self, order: Sequence[Operation], parts: dict[Operation, int]) -> None:
        """Connect the input of every flip-flop, now that the logic before it is built."""
        loaded = {bit for load in self._flat.loads for bit in load.state}
        for operation in order:
            if operation.kind == "$dff":
                self.circuit.part = parts[operation]
                clocks = [self._clocking(operation)]
                for bit, value in zip(operation.output, operation.inputs["D"], strict=True):
                    if self._flat.drivers.get(bit) is operation:
                        node = self._connect_flip_flop(self.nodes[bit], self._node(value))
                        self.clocks[node] = clocks
                        if operation.in_library_cell or bit in loaded:
                            self.unknown_at_start.add(node)
        for storage, words in self._memory_words.items():
            if not storage.writes:
                continue
            next_words = {index: word.copy() for index, word in words.items()}
            # A loop over bytes or bits gives many write ports on one line. They share a part, so
            # that they share one address decoder.
            part_of_line: dict[Location, int] = {}
            writers: dict[tuple[int, int], dict[Clocking, None]] = {}  # by address and bit
            for port in storage.writes:
                self.circuit.part = part_of_line.setdefault(port.location, parts[port])
                pins = (self.word(port.inputs[pin]) for pin in ("ADDR", "EN", "DATA"))
                written = memory.write(self.circuit, next_words, *pins)
                clocking = self._clocking(port)
                for place in written:
                    writers.setdefault(place, {})[clocking] = None
            unwritten = [self._clocking(storage.writes[0])]
            for index, word in words.items():
                for bit, (output, value) in enumerate(zip(word, next_words[index], strict=True)):
                    node = self._connect_flip_flop(output, value)
                    self.clocks[node] = list(writers.get((index, bit), unwritten))
                    self.memory_bits.add(node)
