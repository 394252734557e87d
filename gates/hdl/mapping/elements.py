"""The elements of a flattened design: operations, memories and asynchronous loads.

`flatten.py` creates them, and `lowering.py` turns them into gates. Each element carries the
`Location` at which the user wrote it. The faults of its gates are reported under that location, and
so is any error about it.

A *bit* is the number that `rtlil.py` has given to one bit of a wire, and a `Signal` lists bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stuckat.gates.hdl.mapping.rtlil import Cell, Memory, Signal
from stuckat.gates.hdl.source.bit_names import Shape


class Location(NamedTuple):
    """A source line within one instance of the design. It prints as file:line."""

    instance: str  # the instance's path, which is empty for the top module
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def inside(self, name: str) -> str:
        """Return the hierarchical name of something that is called `name` in this instance."""
        return f"{self.instance}.{name}" if self.instance else name


@dataclass(slots=True, kw_only=True, eq=False)
class Operation:
    """One word-level operation on wire bits.

    Attributes:
        kind: The kind of an `rtlil.Cell`, such as `$add`, or one of these:

            $gate      one gate, which stays exactly as it was written
            $function  a library cell's `Function`, with an input for each of its variables
            $dff       plain flip-flops, with no enable and no asynchronous load
            $dlatch    latches, as Yosys has them
            $read      a read port of a memory
            $write     a write port of a memory
            $refused   something that we cannot simulate; an error only if an output depends on it
        inputs: The bits on each input pin, by the pin's name.
        output: The bits that it drives.
        location: Where it is in the RTL.
        parameters: Further values that depend on the kind, such as `A_SIGNED`.
        in_library_cell: Whether it is part of a library cell, whose gates must stay even if a pin
            of the cell is tied to a constant.
    """

    kind: str
    inputs: dict[str, Signal]
    output: Signal
    location: Location
    parameters: Mapping[str, Any]
    in_library_cell: bool = False


@dataclass(slots=True, kw_only=True, eq=False)
class Storage:
    """A memory in one instance, with its initial contents and its write ports.

    Attributes:
        memory: Its declaration.
        location: Where it is declared.
        word_shape: The type of one word, from which its bits are named.
        refusal: If we cannot simulate its writes, the location and the reason for the error.
        contents: The `$meminit_v2` cells that give its initial values.
        writes: Its `$write` operations. Where two write the same bit, the later one wins.
    """

    memory: Memory
    location: Location
    word_shape: Shape
    refusal: tuple[Location, str] | None = None
    contents: list[Cell] = field(default_factory=list)
    writes: list[Operation] = field(default_factory=list)


class AsyncLoad(NamedTuple):
    """An asynchronous set or reset of a register.

    Attributes:
        signal: The bit that triggers the load.
        level: The level of `signal` at which the load is active.
        values: The bits that are loaded.
        state: The bits that the register's flip-flops drive.
        location: Where the register is in the RTL.
    """

    signal: int
    level: int
    values: Signal
    state: Signal
    location: Location
