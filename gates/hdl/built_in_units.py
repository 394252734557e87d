"""The built-in units, read from their manifest, `rtl/units.toml`.

Each entry of the manifest becomes a `BuiltInDesign`, which names the unit's RTL sources, parameters
and ports. `built_in_synthesis.py` maps a `BuiltInDesign` to gates, and `cocotb_tb/` builds its RTL
in Verilator.
"""

import dataclasses
import functools
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stuckat.rtl
from stuckat.core.errors import unknown_name_error
from stuckat.core.files.atomic import digest

RTL_FOLDER = Path(stuckat.rtl.__file__).resolve().parent


@dataclass(frozen=True, slots=True, kw_only=True)
class Bus:
    """A port of a built-in unit's RTL.

    Attributes:
        port: Its name in the RTL, such as `a_i`.
        columns: A name for each of the values that it holds side by side, lowest first, such as
            `a0` and `a1`. Each value becomes a port of the netlist, and a column in a CSV of input
            or output vectors.
        role: What the values mean, as a `Port.role` such as "addend" or "result".
        format: The name of their number format, or None for plain bits.
    """

    port: str
    columns: tuple[str, ...]
    role: str | None
    format: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class BuiltInDesign:
    """A built-in unit: RTL sources with their parameters chosen.

    Attributes:
        name: The unit's name, such as `fma_bf16`.
        family: The name of the group of units that share its RTL, such as `fma`.
        format: The number format of the operands, or of the stored data.
        top: The name of the top module.
        sources: The SystemVerilog files.
        parameters: The values of the top module's parameters.
        inputs: The input ports, without the clock.
        outputs: The output ports.
        clock: The clock's port, or None for a unit without a clock.
        bundled: By the name of a fault model, how many of its faults are sampled for the database
            that is installed with stuckat. That database lacks the models that are left out.
    """

    name: str
    family: str
    format: str
    top: str
    sources: tuple[Path, ...]
    parameters: Mapping[str, int]
    inputs: tuple[Bus, ...]
    outputs: tuple[Bus, ...]
    clock: str | None = None
    bundled: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def driven_ports(self) -> list[str]:
        """The names of the RTL's inputs, with the clock last."""
        return [bus.port for bus in self.inputs] + ([self.clock] if self.clock else [])

    def source_digest(self) -> str:
        """Hash everything that synthesis reads, apart from the files' paths and line endings."""
        buses = [dataclasses.astuple(bus) for bus in self.inputs + self.outputs]
        texts = [source.read_bytes().replace(b"\r\n", b"\n") for source in self.sources]
        return digest(json.dumps([self.top, self.parameters, self.clock, buses]), *texts)

    def copy_sources(self, folder: Path) -> list[str]:
        """Copy the sources into the `folder` in which a tool will run.

        The tool's script then needs only bare file names, and no path from the user's machine.

        Returns:
            The arguments, for Yosys or Verilator, that set the parameters and name the copies.
        """
        for source in self.sources:
            (folder / source.name).write_bytes(source.read_bytes())
        parameters = [f"-G{name}={value:d}" for name, value in self.parameters.items()]
        return [*parameters, *(source.name for source in self.sources)]


def _bus(port: Mapping[str, str], unit: Mapping[str, Any]) -> Bus:
    """Build a `Bus` from the manifest's entries for a family's port and for one of its units."""
    stem = port["name"][: -len("_i")]
    slices = range(unit["parameters"][port["count"]]) if "count" in port else [""]
    return Bus(
        port=port["name"],
        columns=tuple(f"{stem}{index}" for index in slices),
        role=port.get("role"),
        format=unit["format"] if port.get("format") == "unit" else port.get("format"),
    )


@functools.cache
def built_in_units() -> dict[str, BuiltInDesign]:
    """Return every built-in unit by name, in the manifest's order."""
    manifest = tomllib.loads((RTL_FOLDER / "units.toml").read_text(encoding="utf-8"))
    designs = {}
    for name, unit in manifest["units"].items():
        family = manifest["families"][unit["family"]]
        unused = unit.get("unused", ())
        buses = [_bus(port, unit) for port in family["ports"] if port["name"] not in unused]
        designs[name] = BuiltInDesign(
            name=name,
            family=unit["family"],
            format=unit["format"],
            top=family["top"],
            sources=tuple(RTL_FOLDER / source for source in family["sources"]),
            parameters=unit["parameters"],
            inputs=tuple(bus for bus in buses if bus.port.endswith("_i")),
            outputs=tuple(bus for bus in buses if bus.port.endswith("_o")),
            clock=family.get("clock"),
            bundled=unit.get("bundled", {}),
        )
    return designs


def built_in_unit(name: str) -> BuiltInDesign:
    """Return the built-in unit with this name, or raise `UnknownNameError`."""
    units = built_in_units()
    if name not in units:
        raise unknown_name_error("unit", name, units)
    return units[name]
