"""The built-in units, as `rtl/units.toml` describes them."""

import dataclasses
import functools
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stuckat.rtl
from stuckat.core.errors import unknown_name
from stuckat.core.files.atomic import digest

RTL_FOLDER = Path(stuckat.rtl.__file__).resolve().parent


@dataclass(frozen=True, slots=True, kw_only=True)
class Bus:
    """An RTL port. Its equal slices, lowest first, are the netlist's ports and a CSV's columns."""

    port: str
    columns: tuple[str, ...]
    role: str | None
    format: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Design:
    """RTL sources with their parameters chosen."""

    name: str
    family: str
    format: str  # of the operands, or of the stored data
    top: str
    sources: tuple[Path, ...]
    parameters: Mapping[str, int]
    inputs: tuple[Bus, ...]
    outputs: tuple[Bus, ...]
    clock: str | None = None
    bundled: int = 0  # how many of its faults the bundled database samples

    @property
    def driven_ports(self) -> list[str]:
        """The RTL's inputs, with the clock last."""
        return [bus.port for bus in self.inputs] + ([self.clock] if self.clock else [])

    def source_digest(self) -> str:
        """Hash all that synthesis reads; paths and line endings do not count."""
        buses = [dataclasses.astuple(bus) for bus in self.inputs + self.outputs]
        texts = [source.read_bytes().replace(b"\r\n", b"\n") for source in self.sources]
        return digest(json.dumps([self.top, self.parameters, self.clock, buses]), *texts)

    def copy_sources(self, folder: Path) -> list[str]:
        """Copy the sources to where a tool runs, so that no user's path enters its script.

        Returns the arguments that name them and set the parameters, for Yosys or Verilator.
        """
        for source in self.sources:
            (folder / source.name).write_bytes(source.read_bytes())
        parameters = [f"-G{name}={value:d}" for name, value in self.parameters.items()]
        return [*parameters, *(source.name for source in self.sources)]


def _bus(port: Mapping[str, str], unit: Mapping[str, Any]) -> Bus:
    stem = port["name"][: -len("_i")]
    slices = range(unit["parameters"][port["count"]]) if "count" in port else [""]
    return Bus(
        port=port["name"],
        columns=tuple(f"{stem}{index}" for index in slices),
        role=port.get("role"),
        format=unit["format"] if port.get("format") == "unit" else port.get("format"),
    )


@functools.cache
def built_in_units() -> dict[str, Design]:
    manifest = tomllib.loads((RTL_FOLDER / "units.toml").read_text(encoding="utf-8"))
    designs = {}
    for name, unit in manifest["units"].items():
        family = manifest["families"][unit["family"]]
        unused = unit.get("unused", ())
        buses = [_bus(port, unit) for port in family["ports"] if port["name"] not in unused]
        designs[name] = Design(
            name=name,
            family=unit["family"],
            format=unit["format"],
            top=family["top"],
            sources=tuple(RTL_FOLDER / source for source in family["sources"]),
            parameters=unit["parameters"],
            inputs=tuple(bus for bus in buses if bus.port.endswith("_i")),
            outputs=tuple(bus for bus in buses if bus.port.endswith("_o")),
            clock=family.get("clock"),
            bundled=unit.get("bundled", 0),
        )
    return designs


def built_in_unit(name: str) -> Design:
    units = built_in_units()
    if name not in units:
        raise unknown_name("unit", name, units)
    return units[name]
