"""Turning a flat design's operations into gates.

Operations share a part when they are on one line of one instance and meet at a net with no name.
So every named net survives, and so does logic that was written twice.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stuckat.gates.hdl.mapping import memory
from stuckat.gates.hdl.mapping.circuit import Circuit, Part, Word
from stuckat.gates.hdl.mapping.flatten import Flat, Operation, Place, Storage
from stuckat.gates.hdl.mapping.operators import WILDCARD, UnsupportedError, build
from stuckat.gates.hdl.mapping.rtlil import ANY, FIRST_BIT, ONE, ZERO, Signal, X, Z
from stuckat.gates.hdl.source.bit_names import selector
from stuckat.gates.netlist.ordering import walk_back

_STATE = ("$dff", "$write")
_ALONE = (*_STATE, "$gate", "$read", "$refused", "$dlatch")


class Clocking(NamedTuple):
    clock: int  # a node
    rising: bool
    place: Place


class Lowered:
    """The gates of a design. A node of kind "refused" has its message in `refusals`."""

    def __init__(self, flat: Flat, unit: str) -> None:
        self.circuit = Circuit(unit, flat.top_place)
        self.refusals: dict[int, str] = {}
        self.clocks: dict[int, list[Clocking]] = {}  # by flip-flop
        self.memory_bits: set[int] = set()
        self.initialised: set[int] = set()  # the flip-flops that the source gives an initial value
        # The flip-flops that a simulator may change before the first clock edge: those with an
        # asynchronous load, and a library's, whose model may store the inverse.
        self.unsettled: set[int] = set()
        self.nodes: dict[int, int] = {ZERO: 0, ONE: 1, ANY: WILDCARD}  # by source bit
        self._flat = flat
        self._sources: dict[int, int] = {}
        self._early: dict[int, int] = {}  # wires for bits that were read before they were made
        self._storages: dict[Storage, memory.Words] = {}
        self._wires = sorted(flat.wires, key=lambda named: named[0].bits.start)
        self._starts = [wire.bits.start for wire, _ in self._wires]
        self._named = self._choose_names()
        self._initial = {self.source(bit): value for bit, value in flat.initial.items()}

        for wire in flat.ports:
            for bit in wire.bits if wire.direction == "input" else ():
                self._define(bit, self.circuit.add("input"))
        outputs = [bit for wire in flat.ports if wire.direction == "output" for bit in wire.bits]
        order = walk_back(
            self._drivers_of(outputs), self._reads, lambda op: op.kind in _STATE, allow_loops=True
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
        for bit, node in self._early.items():
            self.circuit.pins[node] = (self.nodes[bit],)
        self.circuit.finish_building()

    def source(self, bit: int) -> int:
        """Follow copies to the bit that has a driver, or should have just one."""
        copies, conflicts = self._flat.copies, self._flat.conflicts
        path: dict[int, None] = {}
        while bit in copies and bit not in conflicts and bit not in path:
            path[bit] = None
            bit = self._sources.get(bit, copies[bit])
        self._sources.update(dict.fromkeys(path, bit))
        return bit

    def _choose_names(self) -> dict[int, int]:
        """For each source bit, the named bit that is nearest to its driver."""
        own = [bit for wire, _ in self._flat.wires for bit in wire.bits]
        named, is_named, copies = {}, set(own), self._flat.copies
        for bit in own:
            if copies.get(bit) not in is_named or self.source(bit) == bit:
                named[self.source(bit)] = bit
        return named | {bit: bit for bit in own if bit in named}

    def _describe(self, bit: int) -> tuple[str, Place] | None:
        """Give a source bit's name, and where that is declared."""
        if bit < FIRST_BIT or bit not in self._named:
            return None
        bit = self._named[bit]
        wire, place = self._wires[bisect.bisect(self._starts, bit) - 1]
        return place.inside(wire.bit_name(bit - wire.bits.start)), place

    def _define(self, bit: int, node: int) -> None:
        self.nodes[bit] = node
        if node > 1 and node not in self.circuit.names and (named := self._describe(bit)):
            self.circuit.names[node] = named[0]

    def _drivers_of(self, bits: Signal) -> Iterator[Operation]:
        drivers = self._flat.drivers
        return (drivers[bit] for bit in map(self.source, bits) if bit in drivers)

    def _reads(self, operation: Operation) -> list[Operation]:
        found = [op for bits in operation.inputs.values() for op in self._drivers_of(bits)]
        if operation.kind == "$read":
            found += operation.parameters["storage"].writes
        return list(dict.fromkeys(found))

    def _partition(self, order: Sequence[Operation]) -> dict[Operation, int]:
        leaders = {operation: operation for operation in order}

        def leader(operation: Operation) -> Operation:
            while leaders[operation] is not operation:
                leaders[operation] = leaders[leaders[operation]]
                operation = leaders[operation]
            return operation

        seen, alone = set(), set()
        for operation in order:
            inputs = [tuple(map(self.source, bits)) for bits in operation.inputs.values()]
            key = (operation.kind, operation.place, *inputs)
            if operation.kind in _ALONE or key in seen:  # a second copy, even on the same line
                alone.add(operation)
                continue
            seen.add(key)
            unnamed = [bit for bits in inputs for bit in bits if bit not in self._named]
            for driver in dict.fromkeys(self._drivers_of(unnamed)):
                if driver in alone or driver.kind in _ALONE:
                    continue
                if driver.place == operation.place:
                    leaders[leader(driver)] = leader(operation)
        numbers: dict[Operation, int] = {}
        for operation in order:
            if (first := leader(operation)) not in numbers:
                is_rom = first.kind == "$read" and not first.parameters["storage"].writes
                optimised = is_rom or first.kind not in _ALONE
                part = Part(first.place, optimised, as_written=first.kind == "$gate")
                numbers[first] = self.circuit.start_part(part)
        return {operation: numbers[leader(operation)] for operation in order}

    def _refuse(self, place: Place, why: str) -> int:
        node = self.circuit.add("refused")
        self.refusals[node] = f"{place}: {why}"
        return node

    def _called(self, bit: int) -> str:
        named = self._describe(self.source(bit))
        return repr(named[0]) if named else "a net"

    def _node(self, read: int) -> int:
        bit, c = self.source(read), self.circuit
        if bit in self.nodes and bit not in self._flat.conflicts:
            return self.nodes[bit]
        if bit == X:
            return c.shared("x")
        here = c.parts[c.part].place
        if bit == Z:
            at = bisect.bisect(self._starts, read) - 1
            wire, place = self._wires[at]
            if read in wire.bits:
                return self._tri_state(place, repr(place.inside(wire.name)))
            return self._tri_state(here, "a net")
        name, place = self._describe(bit) or ("", here)
        called = repr(name) if name else "a net inside this cell"
        if bit in self._flat.conflicts:
            places = " and ".join(dict.fromkeys(map(str, self._flat.conflicts[bit])))
            where = f" (see {places})" if places else ""
            return self._refuse(place, f"{called} has several drivers{where}; keep one")
        if bit in self._flat.copies:
            return self._refuse(place, f"combinational loop: {name} -> {name}")
        if bit not in self._flat.drivers:
            why = f"nothing drives {called}, and an output depends on it; drive it or tie it off"
            return self._refuse(place, why)
        if bit not in self._early:
            self._early[bit] = c.add("wire")
        return self._early[bit]

    def _tri_state(self, place: Place, called: str) -> int:
        return self._refuse(place, f"{called} is tri-state (Z); use a multiplexer instead")

    def word(self, bits: Signal) -> Word:
        return [self._node(bit) for bit in bits]

    def _flip_flop(self, name: str, initial: int | None) -> int:
        """Give the node that shows its value. One that starts at 1 stores the inverse."""
        c = self.circuit
        node = c.add("dff")
        c.names[node] = f"~{name}" if initial else name
        if initial is not None:
            self.initialised.add(node)
        if initial:
            node = c.add("not", node)
            c.names[node] = name
        return node

    def _state_name(self, register: Operation, bit: int) -> str:
        """A library's flip-flop goes by its instance's name only if it drives no named net."""
        net = self._describe(bit) if register.in_library_cell else None
        return net[0] if net else self._flat.state_names[bit]

    def _store(self, shown: int, value: int, clocks: list[Clocking]) -> int:
        c = self.circuit
        node, value = (shown, value) if c.kinds[shown] == "dff" else (shown - 1, c.not_(value))
        c.pins[node], self.clocks[node] = (value,), clocks
        return node

    def _words_of(self, storage: Storage) -> memory.Words:
        if storage not in self._storages:
            c, declared = self.circuit, storage.memory
            if declared.addresses.start < 0:
                raise UnsupportedError(f"the memory {declared.name!r}, with negative addresses,")
            words = {index: [0] * declared.width for index in declared.addresses if storage.writes}
            given: dict[tuple[int, int], int] = {}
            for index, bit, value in memory.initial_bits(storage):
                if index not in words:
                    words[index] = [c.shared("x")] * declared.width
                words[index][bit] = given[index, bit] = value
            if storage.writes:
                reader, name = c.part, storage.place.inside(declared.name)
                c.start_part(Part(storage.place, optimised=False))
                for index, word in words.items():
                    for bit in range(declared.width):
                        element = f"{name}[{index}]{selector(storage.word_shape, bit)}"
                        word[bit] = self._flip_flop(element, given.get((index, bit)))
                c.part = reader
            self._storages[storage] = words
        return self._storages[storage]

    def _holds(self, read: int, result: int) -> bool:
        """Whether a `$select`'s input is its own result, come back through other branches."""
        waiting = [self.source(read)]
        for bit in waiting:
            driver = self._flat.drivers.get(bit)
            if bit not in self.nodes and driver and driver.kind == "$select":
                lane = driver.inputs["B"][bit - driver.output[0] :: len(driver.output)]
                waiting += [each for each in map(self.source, lane) if each not in waiting]
        return result in waiting

    def _latch(self, place: Place, bit: int) -> int:
        advice = "assign it on every path, or use a flip-flop"
        return self._refuse(place, f"{self._called(bit)} is a latch; {advice}")

    def _branch_values(self, select: Operation) -> Word:
        """A variable that keeps its value is a latch; where no `unique case` item matches, X."""
        values, width = [], len(select.output)
        last = len(select.inputs["B"]) - width if select.parameters["open_ended"] else math.inf
        for at, bit in enumerate(select.inputs["B"]):
            if self.source(bit) in self.nodes or not self._holds(bit, select.output[at % width]):
                values.append(self._node(bit))
            else:
                values.append(self._node(X) if at >= last else self._latch(select.place, bit))
        return values

    def _operands(self, operation: Operation) -> dict[str, Word]:
        inputs = operation.inputs
        if operation.kind == "$case" and {X, Z} & set(inputs["B"]):
            raise UnsupportedError("a case item with X or Z in it (`casez` takes `?`)")
        if operation.kind == "$select":
            return {"S": self.word(inputs["S"]), "B": self._branch_values(operation)}
        pins = {pin: self.word(bits) for pin, bits in inputs.items()}
        if operation.in_library_cell and operation.kind != "$dlatch":
            for pin, bits in inputs.items():
                own = [bit < FIRST_BIT and operation.kind != "$function" for bit in bits]
                tied = zip(pins[pin], own, strict=True)
                pins[pin] = [node if mine else self.circuit.tie(node) for node, mine in tied]
        return pins

    def _result(self, operation: Operation) -> Word:
        c, settings, place = self.circuit, operation.parameters, operation.place
        kind, output = operation.kind, operation.output
        if kind == "$dff":
            return [
                self._flip_flop(self._state_name(operation, bit), self._initial.get(q))
                for bit, q in zip(output, settings["shown"], strict=True)
            ]
        if kind == "$refused":
            return [self._refuse(place, settings["why"])] * len(output)
        read = {bit for bits in operation.inputs.values() for bit in bits}
        if kind in ("$eqx", "$nex") and read & {X, Z}:
            return [int(kind == "$nex")] + [0] * (len(output) - 1)
        if kind in ("$tribuf", "$_TBUF_") or (kind == "$mux" and Z in read):
            return [self._tri_state(place, self._called(bit)) for bit in output]
        pins = self._operands(operation)
        if kind == "$gate":
            return [c.add(settings["kind"], *pins["A"])]
        if kind == "$dlatch":
            if pins["EN"] == [settings["EN_POLARITY"]]:
                return pins["D"]
            return [self._latch(place, bit) for bit in output]
        if kind == "$read":
            storage = settings["storage"]
            if storage.refusal:
                return [self._refuse(*storage.refusal)] * len(output)
            if not storage.writes and not storage.contents:
                why = f"nothing writes the memory {place.inside(storage.memory.name)!r}"
                return [self._refuse(storage.place, why)] * len(output)
            words = self._words_of(storage)
            return memory.read(c, words, pins["ADDR"], len(output))
        return build(c, kind, pins, len(output), settings)

    def _lower(self, operation: Operation, parts: dict[Operation, int]) -> None:
        if operation.kind == "$write":
            return
        self.circuit.part = parts[operation]
        try:
            result = self._result(operation)
        except UnsupportedError as error:
            why = f"{error} cannot be mapped to gates"
            result = [self._refuse(operation.place, why)] * len(operation.output)
        for bit, node in zip(operation.output, result, strict=True):
            if self._flat.drivers.get(bit) is operation:
                self._define(bit, node)

    def _clocking(self, operation: Operation) -> Clocking:
        (clock,) = self.word(operation.inputs["CLK"])
        return Clocking(clock, bool(operation.parameters["rising"]), operation.place)

    def _connect_state(self, order: Sequence[Operation], parts: dict[Operation, int]) -> None:
        loaded = {bit for load in self._flat.loads for bit in load.state}
        for operation in order:
            if operation.kind == "$dff":
                self.circuit.part = parts[operation]
                clocks = [self._clocking(operation)]
                for bit, value in zip(operation.output, operation.inputs["D"], strict=True):
                    if self._flat.drivers.get(bit) is operation:
                        node = self._store(self.nodes[bit], self._node(value), clocks)
                        if operation.in_library_cell or bit in loaded:
                            self.unsettled.add(node)
        for storage, words in self._storages.items():
            after = {index: word.copy() for index, word in words.items()}
            shared: dict[Place, int] = {}  # a loop over bytes or bits needs only one decoder
            for port in storage.writes:
                self.circuit.part = shared.setdefault(port.place, parts[port])
                pins = (self.word(port.inputs[pin]) for pin in ("ADDR", "EN", "DATA"))
                memory.write(self.circuit, after, *pins)
            clocks = list(dict.fromkeys(map(self._clocking, storage.writes)))
            for index, word in words.items() if storage.writes else ():
                for shown, value in zip(word, after[index], strict=True):
                    self.memory_bits.add(self._store(shown, value, clocks))
