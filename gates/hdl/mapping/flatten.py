"""Flattening a design's hierarchy into one set of operations on wire bits.

The compiler slang, within Yosys, has elaborated the design, and `rtlil.py` has read its modules and
numbered every wire bit. `FlatDesign` joins those modules, and `lowering.py` then turns its
operations into gates. Each operation keeps its instance and source line.

Library cells are replaced by their functions. A register with an enable, or with an asynchronous
set or reset (a *load*), becomes plain flip-flops and multiplexers. Whatever we cannot simulate is
only marked as `$refused`, since it is an error only if an output depends on it.
"""

import bisect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stuckat.gates.hdl.mapping.cells import (
    FALSE,
    STATE,
    TRUE,
    FlipFlop,
    Function,
    LibraryCell,
    single_gate,
    variables,
)
from stuckat.gates.hdl.mapping.elaborate import LOAD_WIRE, Elaborated
from stuckat.gates.hdl.mapping.elements import AsyncLoad, Location, Operation, Storage
from stuckat.gates.hdl.mapping.rtlil import (
    FIRST_BIT,
    ONE,
    Cell,
    Memory,
    Module,
    RtlilDesign,
    Signal,
    Wire,
    X,
)
from stuckat.gates.hdl.mapping.scopes import Scopes
from stuckat.gates.hdl.source.bit_names import Array, Shape, width_of

_REGISTERS = ("$dff", "$dffe", "$aldff", "$aldffe")
# The cells that slang writes for Verilog's gate primitives, with the kind of gate that each is.
_GATE_OF_CELL = {"$not": "not", "$buf": "buf"} | {
    f"${prefix}{kind}": kind for kind in ("and", "or", "xor", "xnor") for prefix in ("", "reduce_")
}
_INVERSE = {"and": "nand", "or": "nor", "xor": "xnor"}


def _latch_functions(latch: FlipFlop) -> tuple[Function, Function]:
    """Return the enable and the data of a library's latch. A set or a reset opens it too."""
    if latch.load == FALSE:
        return latch.clock, latch.next_state
    data: Function = ("and", ("not", latch.load), latch.next_state)
    if latch.loaded == TRUE:
        data = ("or", latch.load, latch.next_state)
    elif latch.loaded != FALSE:
        data = ("or", ("and", latch.load, latch.loaded), data)
    return ("or", latch.clock, latch.load), data


class FlatDesign:
    """A whole design, in which each bit is driven by an operation, copies a bit, or is undriven.

    Args:
        design: The modules that slang wrote.
        elaborated: The sources that they came from, and what pyslang found in those.
        library: The Liberty cells and the user-defined primitives, by name.

    Attributes:
        drivers: For each bit that an operation drives, that operation.
        copies: For each bit that an assignment or a port connection drives, the bit that it copies.
        conflicts: For each bit with several drivers, the locations of the drivers, where known.
        wires: The wires that the user named, each with the location of its declaration.
        state_names: The name of each bit that a flip-flop or a latch drives.
        initial: The value of each bit that has one at time 0.
        loads: The asynchronous sets and resets.
        top_location: Where the top module is declared.
        ports: The top module's ports, in the order of its header.
    """

    def __init__(
        self, design: RtlilDesign, elaborated: Elaborated, library: Mapping[str, LibraryCell]
    ) -> None:
        self.drivers: dict[int, Operation] = {}
        self.copies: dict[int, int] = {}
        self.conflicts: dict[int, list[Location]] = {}
        self.wires: list[tuple[Wire, Location]] = []
        self.state_names: dict[int, str] = {}
        self.initial: dict[int, int] = {}
        self.loads: list[AsyncLoad] = []
        self._design, self._staged, self._library = design, elaborated.staged, library
        self._declarations = elaborated.declarations
        self._scopes = Scopes(self._staged)
        self._locations: dict[tuple[str, str], Location] = {}
        top = design.modules[design.top]
        self.top_location = self.location("", top.source)
        self.ports = self._scopes.ports(top)
        self._inputs = {
            bit for wire in self.ports if wire.direction == "input" for bit in wire.bits
        }
        # `_add` copies these two attributes into each new operation. They are set anew for each
        # cell.
        self._location = self.top_location
        self._in_library_cell = False
        instances: list[tuple[Module, str, Location | None]] = [(top, "", None)]
        for module, instance, cell_location in instances:  # Each module appends its instances.
            instances += self._add_module(module, instance, cell_location)
        if self._declarations.refusals:
            for module, instance, cell_location in instances:
                self._refuse_waiting_variables(module, instance, cell_location)

    def location(self, instance: str, source: str) -> Location:
        """Turn a position in our copy of the sources into a location in the user's file.

        Args:
            instance: The path of the instance, which is empty for the top module.
            source: The position as slang reports it: file:line.column.
        """
        file, _, position = source.partition(":")
        line = position.partition(".")[0]
        key = (instance, f"{file}:{line}")
        if key not in self._locations:
            path = self._staged.origins.get(file, Path("-D"))
            self._locations[key] = Location(instance, path, int(line or 0))
        return self._locations[key]

    def take_initial_values(self, other: RtlilDesign) -> None:
        """Add the initial values from `other`: the same design, elaborated without its hierarchy.

        slang loses the initial values within interfaces when it keeps the hierarchy.
        """
        wires = other.modules[other.top].wires.values()
        values = {wire.name: wire.initial for wire in wires if wire.initial}
        for wire, location in self.wires:
            self._set_initial(wire.bits, values.get(location.inside(wire.name), ()))

    def _set_initial(self, bits: Signal, values: Signal) -> None:
        """Record the initial values of some bits, except those that are X or Z."""
        for bit, value in zip(bits, values, strict=False):
            if value <= ONE:
                self.initial[bit] = value

    def _claim(self, bit: int, location: Location | None) -> bool:
        """Whether a bit is still free to be driven. If it has a driver, record the conflict."""
        if bit not in self.drivers and bit not in self.copies and bit not in self._inputs:
            return bit >= FIRST_BIT
        if bit not in self.conflicts:
            self.conflicts[bit] = [self.drivers[bit].location] if bit in self.drivers else []
        if location:
            self.conflicts[bit].append(location)
        return False

    def _copy(self, target: Signal, value: Signal) -> None:
        for bit, source in zip(target, value, strict=True):
            if self._claim(bit, self.drivers[source].location if source in self.drivers else None):
                self.copies[bit] = source

    def _add(
        self, kind: str, inputs: dict[str, Signal], output: Signal, /, **parameters: Any
    ) -> Operation:
        """Add an operation at the current location, as the driver of its output bits."""
        operation = Operation(
            kind=kind,
            inputs=inputs,
            output=output,
            location=self._location,
            parameters=parameters,
            in_library_cell=self._in_library_cell,
        )
        for bit in output:
            if self._claim(bit, self._location):
                self.drivers[bit] = operation
        return operation

    def _mux(
        self, usual: Signal, other: Signal, choice: Signal, level: int, output: Signal
    ) -> Signal:
        """Drive `output` with `other` while `choice` is at `level`, and else with `usual`."""
        low, high = (usual, other) if level else (other, usual)
        return self._add("$mux", {"A": low, "B": high, "S": choice}, output).output

    def _add_register(self, ports: Mapping[str, Signal], parameters: Mapping[str, Any]) -> Signal:
        """Add a register as plain flip-flops and multiplexers; return the flip-flops' bits.

        `ports` and `parameters` are those of one of Yosys's register cells.
        """
        data, state = ports["D"], ports["Q"]
        width, load = len(state), None
        if "EN" in ports:
            level = parameters["EN_POLARITY"]
            data = self._mux(state, data, ports["EN"], level, self._design.new_bits(width))
        if "ALOAD" in ports:
            # A multiplexer after the flip-flops shows the loaded value at once, and one before
            # them stores it at the next clock edge.
            values, trigger, level = ports["AD"], ports["ALOAD"], parameters["ALOAD_POLARITY"]
            state = self._design.new_bits(width)
            self._mux(state, values, trigger, level, ports["Q"])
            data = self._mux(data, values, trigger, level, self._design.new_bits(width))
            self.loads.append(AsyncLoad(trigger[0], level, values, state, self._location))
            load = trigger[0], level
        inputs = {"D": data, "CLK": ports["CLK"]}
        rising = parameters["CLK_POLARITY"]
        self._add("$dff", inputs, state, rising=rising, q_bits=ports["Q"], load=load)
        return state

    def _add_library_cell(self, cell: Cell, model: LibraryCell, name: str) -> None:
        """Replace `cell`, the instance called `name`, by the logic of its library `model`."""
        self._in_library_cell = True
        pins = {pin: cell.ports.get(pin) or self._design.new_bits(1) for pin in model.pins}
        for pin, bits in pins.items():
            if not cell.ports.get(pin) and model.pins[pin] == "input":
                self._add("$refused", {}, bits, reason=f"pin {pin} of {name!r} is not connected")

        def compute(function: Function, output: Signal) -> Signal:
            """Drive `output` with a function of the cell's pins."""
            inputs = {pin: pins[pin] for pin in variables(function)}
            if kind := single_gate(function):
                bits = [bit for pin in inputs for bit in inputs[pin]]
                return self._add("$gate", {"A": bits}, output, kind=kind).output
            return self._add("$function", inputs, output, function=function).output

        def internal(function: Function) -> Signal:
            """Return a bit that holds a function's value, adding an operation only if needed."""
            if function in (FALSE, TRUE):
                return [int(function == TRUE)]
            if single_gate(function) == "buf":
                return pins[variables(function)[0]]
            return compute(function, self._design.new_bits(1))

        flip_flop = model.flip_flop
        if flip_flop and flip_flop.transparent:
            pins[STATE] = self._design.new_bits(1)
            enable, data = _latch_functions(flip_flop)
            ports = {"EN": internal(enable), "D": internal(data)}
            self._add("$dlatch", ports, pins[STATE], EN_POLARITY=1)
            self.state_names[pins[STATE][0]] = name
        elif flip_flop:
            pins[STATE] = self._design.new_bits(1)
            ports = {"CLK": internal(flip_flop.clock), "D": internal(flip_flop.next_state)}
            level = 1
            if flip_flop.load != FALSE:
                level = single_gate(flip_flop.load) != "not"
                load = internal(flip_flop.load if level else ("not", flip_flop.load))
                ports |= {"ALOAD": load, "AD": internal(flip_flop.loaded)}
            parameters = {"CLK_POLARITY": 1, "ALOAD_POLARITY": level}
            (state,) = self._add_register(ports | {"Q": pins[STATE]}, parameters)
            self.state_names[state] = name
        if flip_flop and flip_flop.initial:
            self._set_initial(pins[STATE], [ONE])
        output_pins = [pin for pin in pins if model.pins.get(pin) == "output"]
        # A primitive whose definition we could not read has no pins, but its output comes first.
        for pin in output_pins or list(cell.ports)[:1]:
            if pin not in model.outputs:
                reason = f"{name!r}, a {cell.kind[1:]}, {model.flaw}"
                if model.pins.get(pin) != "input":
                    self._add("$refused", {}, cell.ports.get(pin, ()), reason=reason)
            elif model.outputs[pin] == STATE:
                self._copy(pins[pin], pins[STATE])
            else:
                compute(model.outputs[pin], pins[pin])

    def _add_instance(self, cell: Cell, module: Module, name: str) -> None:
        """Connect the ports of `cell`, the instance of `module` that is called `name`."""
        is_empty = module.is_black_box or not module.cells
        for pin, outer in cell.ports.items():
            wire = module.wires[f"\\{pin}"]
            if wire.direction == "input":
                self._copy(wire.bits[: len(outer)], outer)
            elif is_empty:
                definition = cell.kind[1:].rpartition(f"${self._design.top[1:]}.")[0]
                reason = f"{name!r} is a black box: give a model of {definition or cell.kind[1:]}"
                self._add("$refused", {}, outer, reason=reason)
            else:
                self._copy(outer, wire.bits[: len(outer)])

    def _is_unassigned(self, cell: Cell, module: Module) -> bool:
        """Whether a cell is only slang's way of filling a variable that nothing assigns with X."""
        if cell.kind != "$buf" or set(cell.ports["A"]) != {X}:
            return False
        wire = next(wire for wire in module.wires.values() if cell.ports["Y"][0] in wire.bits)
        return not self._scopes.is_assigned_x(module, wire)

    def _is_second_output(self, cell: Cell) -> bool:
        """Whether a `$connect` cell is for a further output of a `buf` or `not` primitive.

        slang writes that connection backwards, as if the further output drove the first.
        """
        if len(cell.ports["Y"]) != 1:
            return False
        driver = self.drivers.get(cell.ports["Y"][0])
        return (
            driver is not None
            and driver.kind == "$gate"
            and len(driver.inputs["A"]) == 1
            and cell.ports["A"][0] >= FIRST_BIT
        )

    def _add_cell(
        self, cell: Cell, storages: Mapping[str, Storage], names: "_FlipFlopNamer"
    ) -> None:
        """Add a word-level cell. Cells that print or check an assertion are dropped."""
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
                bisect.insort(storage.writes, port, key=lambda write: write.parameters["id"])
            else:
                assert not cell.parameters["CLK_ENABLE"]
                self._add("$read", {"ADDR": inputs["ADDR"]}, inputs["DATA"], storage=storage)
        elif cell.kind == "$connect" and self._is_second_output(cell):
            self._copy(inputs["A"], inputs["Y"])
        elif cell.kind in ("$buf", "$connect"):
            self._copy(inputs["Y"], inputs["A"])
        elif cell.kind not in ("$print", "$check"):
            if cell.kind == "$dlatch":
                cell.parameters["block"] = cell.source.partition("-")[0].rpartition(".")[0]
                self.state_names.update(zip(inputs["Q"], names.of_register(cell), strict=True))
            output = inputs.pop("Q" if "Q" in inputs else "Y", ())
            self._add(cell.kind, inputs, output, **cell.parameters)

    def _add_primitive(self, cell: Cell, previous: Operation | None) -> Operation:
        """Add a cell that slang wrote for a gate primitive, such as Verilog's `nand`.

        `previous` is the AND, OR or XOR that was just added for the same primitive, if any.
        """
        kind, output = _GATE_OF_CELL[cell.kind], cell.ports["Y"]
        pins = [bit for pin in "AB" for bit in cell.ports.get(pin, ())]
        if previous and kind == "not" and pins == list(previous.output):
            # slang writes a NAND or a NOR as a gate and then an inverter, which are joined here.
            kind, pins = _INVERSE[previous.parameters["kind"]], list(previous.inputs["A"])
        if len(pins) == 1:
            kind = "not" if kind in ("not", "nand", "nor", "xnor") else "buf"
        return self._add("$gate", {"A": pins}, output, kind=kind)

    def _refusal(self, instance: str, declared: Wire | Memory) -> tuple[Location, str] | None:
        """If a variable is written by a block that waits, return where and why it is refused."""
        refusal = self._declarations.refusals.get(declared.source)
        if not refusal:
            return None
        location = self.location(instance, refusal.position)
        return location, f"{location.inside(declared.name)!r} {refusal.why}"

    def _refuse_waiting_variables(
        self, module: Module, instance: str, cell_location: Location | None
    ) -> None:
        """Mark as refused the variables that are written by a block that waits.

        A wait is, for example, a second `@(posedge clk)` within the block. slang ignores it, so the
        logic that slang made for these variables is wrong.
        """
        for wire in module.wires.values():
            if wire.name and (refusal := self._refusal(instance, wire)):
                for bit in wire.bits:
                    for table in (self.drivers, self.copies, self.conflicts):
                        table.pop(bit, None)
                location, reason = refusal
                self._location, self._in_library_cell = cell_location or location, False
                self._add("$refused", {}, wire.bits, reason=reason)

    def _shape(self, location: Location, name: str, width: int) -> Shape:
        """Return a variable's declared array or struct type, if it has one of this width."""
        shape = self._declarations.shapes.get(location.inside(name))
        return shape if width_of(shape) == width else None

    def _storage(self, memory: Memory, instance: str, cell_location: Location | None) -> Storage:
        location = cell_location or self.location(instance, memory.source)
        whole = self._shape(location, memory.name, memory.width * len(memory.addresses))
        plain = Array(memory.width - 1, 0, None) if memory.width > 1 else None
        return Storage(
            memory=memory,
            location=location,
            word_shape=whole.element if isinstance(whole, Array) else plain,
            refusal=self._refusal(instance, memory),
        )

    def _add_module(
        self, module: Module, instance: str, cell_location: Location | None
    ) -> Iterator[tuple[Module, str, Location | None]]:
        """Add a module's own logic, and yield the arguments with which to add its instances.

        Args:
            module: The module.
            instance: The path of its instance.
            cell_location: Within the Verilog model of a library cell, this is where the cell is
                instantiated, and all of the model's gates are reported there. Elsewhere it is None.
        """
        module_location = cell_location or self.location(instance, module.source)
        names = _FlipFlopNamer(
            module,
            Location(instance, module_location.file, module_location.line),
            in_library_cell=bool(cell_location),
        )
        for wire in module.wires.values():
            self._set_initial(wire.bits, wire.initial)
            if wire.name and not cell_location and LOAD_WIRE not in wire.name:
                wire.shape = self._shape(module_location, wire.name, len(wire.bits))
                self.wires.append((wire, self.location(instance, wire.source or module.source)))
        storages = {
            key: self._storage(memory, instance, cell_location)
            for key, memory in module.memories.items()
        }
        last_primitive: tuple[str, Operation] | None = None  # its source, and its gate
        dissolved = {} if cell_location else self._scopes.of_cells(module)
        for cell in module.cells:
            owner = module_location.inside(dissolved[cell]) if cell in dissolved else instance
            self._in_library_cell = bool(cell_location)
            self._location = cell_location or self.location(owner, cell.source or module.source)
            child = self._design.modules.get(cell.kind)
            if cell.kind[0] != "$":  # It is an instance of a module or of a library cell.
                path = instance if cell_location else module_location.inside(cell.name)
                if cell.kind[1:] in self._library and (not child or child.is_black_box):
                    self._add_library_cell(cell, self._library[cell.kind[1:]], path)
                    continue
                assert child, f"slang left {cell.kind} undefined"
                self._add_instance(cell, child, path)
                is_cell = self._scopes.is_library_cell(child)
                yield child, path, self._location if is_cell or cell_location else None
            elif cell.kind in _GATE_OF_CELL and cell.source and "-" not in cell.source:
                # An expression's source is a range, with a "-". A gate primitive's is one point.
                previous = None
                if last_primitive:
                    source, gate = last_primitive
                    if source == cell.source and gate.parameters["kind"] in _INVERSE:
                        previous = gate
                last_primitive = cell.source, self._add_primitive(cell, previous)
            elif not self._is_unassigned(cell, module):
                self._add_cell(cell, storages, names)


class _FlipFlopNamer:
    """Names a module's flip-flops after the bits of the variables that they drive.

    Within the model of a library cell, they take the name of the cell's instance instead.
    """

    def __init__(self, module: Module, module_location: Location, *, in_library_cell: bool) -> None:
        self._wires = list(module.wires.values())  # in the order of their bits
        self._module_location, self._in_library_cell = module_location, in_library_cell

    def of_register(self, cell: Cell) -> list[str]:
        """Return a name for each flip-flop of a register cell."""
        if self._in_library_cell:
            return [self._module_location.instance] * len(cell.ports["Q"])
        names = []
        for index, bit in enumerate(cell.ports["Q"]):
            after = bisect.bisect(self._wires, bit, key=lambda wire: wire.bits.start)
            wire = self._wires[after - 1]
            unnamed = f"{cell.name.removeprefix('$driver$')}[{index}]"
            name = wire.bit_name(bit - wire.bits.start) if wire.name else unnamed
            names.append(self._module_location.inside(name))
        return names
