"""Flattening a design into operations on wire bits, each with its instance and source line."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stuckat.gates.hdl.mapping.cells import (
    FALSE,
    STATE,
    TRUE,
    Function,
    LibraryCell,
    single_gate,
    variables,
)
from stuckat.gates.hdl.mapping.elaborate import LOAD_WIRE, Elaborated
from stuckat.gates.hdl.mapping.rtlil import (
    FIRST_BIT,
    ONE,
    Cell,
    Design,
    Memory,
    Module,
    Signal,
    Wire,
    X,
)
from stuckat.gates.hdl.mapping.scopes import Scopes
from stuckat.gates.hdl.source.bit_names import Array, Shape, width_of

_REGISTERS = ("$dff", "$dffe", "$aldff", "$aldffe")
_PRIMITIVES = {"$not": "not", "$buf": "buf"} | {
    f"${prefix}{kind}": kind for kind in ("and", "or", "xor", "xnor") for prefix in ("", "reduce_")
}
_INVERSE = {"and": "nand", "or": "nor", "xor": "xnor"}


class Place(NamedTuple):
    instance: str  # empty for the top
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def inside(self, name: str) -> str:
        return f"{self.instance}.{name}" if self.instance else name


@dataclass(slots=True, kw_only=True, eq=False)
class Operation:
    """A `Cell` with its inputs apart from its output, or one of these kinds:

    $gate      one gate, exactly as it was written
    $function  a library cell's `Function`, with an input for each variable
    $refused   what we cannot simulate; it matters only if an output depends on it
    """

    kind: str
    inputs: dict[str, Signal]
    output: Signal
    place: Place
    parameters: Mapping[str, Any]
    in_library_cell: bool = False


@dataclass(slots=True, kw_only=True, eq=False)
class Storage:
    memory: Memory
    place: Place
    word_shape: Shape
    refusal: tuple[Place, str] | None = None  # where and why, if we cannot simulate its writes
    contents: list[Cell] = field(default_factory=list)
    writes: list[Operation] = field(default_factory=list)  # the last has priority


class Load(NamedTuple):
    """An asynchronous set or reset."""

    signal: int
    level: int
    values: Signal
    state: Signal
    place: Place


class Flat:
    """A whole design. Each bit is driven by an operation, or copies another bit, or is undriven."""

    def __init__(
        self, design: Design, elaborated: Elaborated, library: Mapping[str, LibraryCell]
    ) -> None:
        self.drivers: dict[int, Operation] = {}
        self.copies: dict[int, int] = {}
        self.conflicts: dict[int, list[Place]] = {}  # bits with several drivers
        self.wires: list[tuple[Wire, Place]] = []  # those that the user named
        self.state_names: dict[int, str] = {}
        self.initial: dict[int, int] = {}  # the values of the bits that have one at time 0
        self.loads: list[Load] = []
        self._design, self._staged, self._library = design, elaborated.staged, library
        self._declared = elaborated.declarations
        self._scopes = Scopes(self._staged)
        self._places: dict[tuple[str, str], Place] = {}
        top = design.modules[design.top]
        self.top_place = self.place("", top.source)
        self.ports = self._scopes.ports(top)
        self._inputs = {
            bit for wire in self.ports if wire.direction == "input" for bit in wire.bits
        }
        waiting: list[tuple[Module, str, Place | None]] = [(top, "", None)]
        for module, instance, cell_place in waiting:
            waiting += self._add_module(module, instance, cell_place)
        for module, instance, cell_place in waiting if self._declared.refusals else ():
            self._refuse_waiting_variables(module, instance, cell_place)

    def place(self, instance: str, source: str) -> Place:
        file, _, position = source.partition(":")
        line = position.partition(".")[0]
        if (key := (instance, f"{file}:{line}")) not in self._places:
            path = self._staged.origins.get(file, Path("-D"))
            self._places[key] = Place(instance, path, int(line or 0))
        return self._places[key]

    def take_initial_values(self, other: Design) -> None:
        """Add those of the same design, elaborated without its hierarchy."""
        wires = other.modules[other.top].wires.values()
        values = {wire.name: wire.initial for wire in wires if wire.initial}
        for wire, place in self.wires:
            self._start(wire.bits, values.get(place.inside(wire.name), ()))

    def _start(self, bits: Signal, values: Signal) -> None:
        self.initial.update(pair for pair in zip(bits, values, strict=False) if pair[1] <= ONE)

    def _claim(self, bit: int, place: Place | None) -> bool:
        if bit not in self.drivers and bit not in self.copies and bit not in self._inputs:
            return bit >= FIRST_BIT
        known = [self.drivers[bit].place] if bit in self.drivers else []
        self.conflicts.setdefault(bit, known).extend([place] if place else [])
        return False

    def _copy(self, target: Signal, value: Signal) -> None:
        for bit, source in zip(target, value, strict=True):
            if self._claim(bit, self.drivers[source].place if source in self.drivers else None):
                self.copies[bit] = source

    def _add(
        self, kind: str, inputs: dict[str, Signal], output: Signal, /, **parameters: Any
    ) -> Operation:
        operation = Operation(
            kind=kind,
            inputs=inputs,
            output=output,
            place=self._here,
            parameters=parameters,
            in_library_cell=self._in_cell,
        )
        for bit in output:
            if self._claim(bit, self._here):
                self.drivers[bit] = operation
        return operation

    def _mux(self, usual: Signal, other: Signal, choice: Signal, level: int, to: Signal) -> Signal:
        low, high = (usual, other) if level else (other, usual)
        return self._add("$mux", {"A": low, "B": high, "S": choice}, to).output

    def _add_register(self, ports: Mapping[str, Signal], settings: Mapping[str, Any]) -> Signal:
        """Make a register of plain flip-flops and gates; give the flip-flops' own bits."""
        data, state = ports["D"], ports["Q"]
        width = len(state)
        if "EN" in ports:
            level = settings["EN_POLARITY"]
            data = self._mux(state, data, ports["EN"], level, self._design.new_bits(width))
        if "ALOAD" in ports:
            # The load shows at once, and the next edge stores it.
            load = ports["AD"], ports["ALOAD"], settings["ALOAD_POLARITY"]
            state = self._design.new_bits(width)
            self._mux(state, *load, ports["Q"])
            data = self._mux(data, *load, self._design.new_bits(width))
            self.loads.append(Load(load[1][0], load[2], load[0], state, self._here))
        inputs = {"D": data, "CLK": ports["CLK"]}
        self._add("$dff", inputs, state, rising=settings["CLK_POLARITY"], shown=ports["Q"])
        return state

    def _add_library_cell(self, cell: Cell, model: LibraryCell, name: str) -> None:
        self._in_cell = True
        pins = {pin: cell.ports.get(pin) or self._design.new_bits(1) for pin in model.pins}
        for pin, bits in pins.items():
            if not cell.ports.get(pin) and model.pins[pin] == "input":
                self._add("$refused", {}, bits, why=f"pin {pin} of {name!r} is not connected")

        def compute(function: Function, output: Signal) -> Signal:
            inputs = {pin: pins[pin] for pin in variables(function)}
            if kind := single_gate(function):
                bits = [bit for pin in inputs for bit in inputs[pin]]
                return self._add("$gate", {"A": bits}, output, kind=kind).output
            return self._add("$function", inputs, output, function=function).output

        def internal(function: Function) -> Signal:
            if function in (FALSE, TRUE):
                return [int(function == TRUE)]
            if single_gate(function) == "buf":
                return pins[variables(function)[0]]
            return compute(function, self._design.new_bits(1))

        if flip_flop := model.flip_flop:
            pins[STATE] = self._design.new_bits(1)
            ports = {"CLK": internal(flip_flop.clock), "D": internal(flip_flop.next_state)}
            level = 1
            if flip_flop.load != FALSE:
                level = single_gate(flip_flop.load) != "not"
                load = internal(flip_flop.load if level else ("not", flip_flop.load))
                ports |= {"ALOAD": load, "AD": internal(flip_flop.loaded)}
            settings = {"CLK_POLARITY": 1, "ALOAD_POLARITY": level}
            (state,) = self._add_register(ports | {"Q": pins[STATE]}, settings)
            self.state_names[state] = name
            self._start(pins[STATE], [ONE] if flip_flop.initial else [])
        # A primitive whose definition we could not read has its output first.
        for pin in [pin for pin in pins if model.pins.get(pin) == "output"] or [*cell.ports][:1]:
            if pin not in model.outputs:
                why = f"{name!r}, a {cell.kind[1:]}, {model.flaw}"
                if model.pins.get(pin) != "input":
                    self._add("$refused", {}, cell.ports.get(pin, ()), why=why)
            elif model.outputs[pin] == STATE:
                self._copy(pins[pin], pins[STATE])
            else:
                compute(model.outputs[pin], pins[pin])

    def _add_instance(self, cell: Cell, module: Module, name: str) -> None:
        is_empty = module.is_black_box or not module.cells
        for pin, outer in cell.ports.items():
            wire = module.wires[f"\\{pin}"]
            if wire.direction == "input":
                self._copy(wire.bits[: len(outer)], outer)
            elif is_empty:
                definition = cell.kind[1:].rpartition(f"${self._design.top[1:]}.")[0]
                why = f"{name!r} is a black box: give a model of {definition or cell.kind[1:]}"
                self._add("$refused", {}, outer, why=why)
            else:
                self._copy(outer, wire.bits[: len(outer)])

    def _is_unassigned(self, cell: Cell, module: Module) -> bool:
        if cell.kind != "$buf" or set(cell.ports["A"]) != {X}:
            return False
        wire = next(wire for wire in module.wires.values() if cell.ports["Y"][0] in wire.bits)
        return not self._scopes.is_assigned_x(module, wire)

    def _is_second_output(self, cell: Cell) -> bool:
        """slang connects the further outputs of a `buf` or a `not` to the first, backwards."""
        if len(cell.ports["Y"]) != 1 or not (driver := self.drivers.get(cell.ports["Y"][0])):
            return False
        return (
            driver.kind == "$gate"
            and len(driver.inputs["A"]) == 1
            and cell.ports["A"][0] >= FIRST_BIT
        )

    def _add_cell(self, cell: Cell, storages: Mapping[str, Storage], names: "_Names") -> None:
        inputs = dict(cell.ports)
        if cell.kind in _REGISTERS:
            state = self._add_register(cell.ports, cell.parameters)
            self.state_names.update(zip(state, names.of_register(cell), strict=True))
        elif cell.kind in ("$meminit_v2", "$memwr_v2", "$memrd_v2"):
            storage = storages[cell.parameters["MEMID"]]
            if cell.kind == "$meminit_v2":
                storage.contents.append(cell)
            elif cell.kind == "$memwr_v2":
                assert cell.parameters["CLK_ENABLE"]
                rising = cell.parameters["CLK_POLARITY"]
                port = self._add("$write", inputs, (), rising=rising, id=cell.parameters["PORTID"])
                bisect.insort(storage.writes, port, key=lambda each: each.parameters["id"])
            else:
                assert not cell.parameters["CLK_ENABLE"]
                self._add("$read", {"ADDR": inputs["ADDR"]}, inputs["DATA"], storage=storage)
        elif cell.kind == "$connect" and self._is_second_output(cell):
            self._copy(inputs["A"], inputs["Y"])
        elif cell.kind in ("$buf", "$connect"):
            self._copy(inputs["Y"], inputs["A"])
        elif cell.kind not in ("$print", "$check"):
            output = inputs.pop("Q" if "Q" in inputs else "Y", ())
            self._add(cell.kind, inputs, output, **cell.parameters)

    def _add_primitive(self, cell: Cell, last: Operation | None) -> Operation:
        kind, output = _PRIMITIVES[cell.kind], cell.ports["Y"]
        pins = [bit for pin in "AB" for bit in cell.ports.get(pin, ())]
        if last and kind == "not" and pins == list(last.output):
            # slang writes a NAND or a NOR as two cells in a row.
            kind, pins = _INVERSE[last.parameters["kind"]], list(last.inputs["A"])
        if len(pins) == 1:
            kind = "not" if kind in ("not", "nand", "nor", "xnor") else "buf"
        return self._add("$gate", {"A": pins}, output, kind=kind)

    def _refusal(self, instance: str, declared: Wire | Memory) -> tuple[Place, str] | None:
        if not (refusal := self._declared.refusals.get(declared.source)):
            return None
        place = self.place(instance, refusal.position)
        return place, f"{place.inside(declared.name)!r} {refusal.why}"

    def _refuse_waiting_variables(
        self, module: Module, instance: str, cell_place: Place | None
    ) -> None:
        """Replace the logic that slang made by dropping a wait."""
        for wire in module.wires.values():
            if wire.name and (refusal := self._refusal(instance, wire)):
                for bit in wire.bits:
                    for known in (self.drivers, self.copies, self.conflicts):
                        known.pop(bit, None)
                self._here, self._in_cell = cell_place or refusal[0], False
                self._add("$refused", {}, wire.bits, why=refusal[1])

    def _shape(self, place: Place, name: str, width: int) -> Shape:
        shape = self._declared.shapes.get(place.inside(name))
        return shape if width_of(shape) == width else None

    def _storage(self, memory: Memory, instance: str, cell_place: Place | None) -> Storage:
        place = cell_place or self.place(instance, memory.source)
        whole = self._shape(place, memory.name, memory.width * len(memory.addresses))
        plain = Array(memory.width - 1, 0, None) if memory.width > 1 else None
        return Storage(
            memory=memory,
            place=place,
            word_shape=whole.element if isinstance(whole, Array) else plain,
            refusal=self._refusal(instance, memory),
        )

    def _add_module(
        self, module: Module, instance: str, cell_place: Place | None
    ) -> Iterator[tuple[Module, str, Place | None]]:
        """Add a module's own logic, and yield its instances. A cell's model is all in one place."""
        home = cell_place or self.place(instance, module.source)
        names = _Names(module, Place(instance, home.file, home.line), in_cell=bool(cell_place))
        for wire in module.wires.values():
            self._start(wire.bits, wire.initial)
            if wire.name and not cell_place and LOAD_WIRE not in wire.name:
                wire.shape = self._shape(home, wire.name, len(wire.bits))
                self.wires.append((wire, self.place(instance, wire.source or module.source)))
        storages = {
            key: self._storage(memory, instance, cell_place)
            for key, memory in module.memories.items()
        }
        primitive: tuple[str, Operation] | None = None
        dissolved = {} if cell_place else self._scopes.of_cells(module)
        for cell in module.cells:
            owner = home.inside(dissolved[cell]) if cell in dissolved else instance
            self._in_cell = bool(cell_place)
            self._here = cell_place or self.place(owner, cell.source or module.source)
            child = self._design.modules.get(cell.kind)
            if cell.kind[0] != "$":
                path = instance if cell_place else home.inside(cell.name)
                if cell.kind[1:] in self._library and (not child or child.is_black_box):
                    self._add_library_cell(cell, self._library[cell.kind[1:]], path)
                    continue
                assert child, f"slang left {cell.kind} undefined"
                self._add_instance(cell, child, path)
                is_cell = self._scopes.is_library_cell(child)
                yield child, path, self._here if is_cell or cell_place else None
            elif cell.kind in _PRIMITIVES and cell.source and "-" not in cell.source:
                same = primitive and primitive[0] == cell.source
                last = primitive[1] if primitive and same else None
                last = last if last and last.parameters["kind"] in _INVERSE else None
                primitive = cell.source, self._add_primitive(cell, last)
            elif not self._is_unassigned(cell, module):
                self._add_cell(cell, storages, names)


class _Names:
    """Names a module's flip-flops after the bits of the variables that they drive."""

    def __init__(self, module: Module, home: Place, *, in_cell: bool) -> None:
        self._wires = list(module.wires.values())  # in the order of their bits
        self._home, self._in_cell = home, in_cell

    def of_register(self, cell: Cell) -> list[str]:
        if self._in_cell:
            return [self._home.instance] * len(cell.ports["Q"])
        names = []
        for index, bit in enumerate(cell.ports["Q"]):
            wire = self._wires[bisect.bisect(self._wires, bit, key=lambda w: w.bits.start) - 1]
            unnamed = f"{cell.name.removeprefix('$driver$')}[{index}]"
            name = wire.bit_name(bit - wire.bits.start) if wire.name else unnamed
            names.append(self._home.inside(name))
        return names
